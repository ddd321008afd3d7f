"""The admission controller, which lets a step start only when its memory is there.

A process has one controller for each device. Nothing that holds memory ever waits: a running step
has all that it needs, and an idle block is evicted by whoever needs its place. So jobs cannot
deadlock. The controllers of different processes coordinate through the ledger.
"""

import atexit
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

import psutil

from jfmerge.compute.buffers import Buffer, buffers_on
from jfmerge.compute.claims import Claimant, Limits
from jfmerge.compute.device import Device, DeviceName
from jfmerge.compute.hardware import get_device
from jfmerge.compute.ledger import EXPIRY_SECONDS, Ledger, LedgerLine
from jfmerge.errors import BusyError, TooLargeError
from jfmerge.records.checks import size_text

_POLL_SECONDS = 0.05
_REPORT_SECONDS = 1.0
_UPKEEP_SECONDS = 0.2
# Long enough for the next job of a queue to find the memory pool still filled.
_IDLE_SECONDS = 5.0


@dataclass(eq=False)
class Request:
    """One step's request for memory. All sizes are in bytes."""

    claimant: Claimant
    step: str
    buffers: Collection[Buffer]
    """The arrays of its blocks, which must be on the device while it runs."""
    allocates: int
    alone: bool = False
    """Set for the retry after a failed allocation, which waits until no other step runs."""
    arrived: float = field(default_factory=time.time)
    need: int = 0
    """What it allocates, plus those of its buffers that must be brought back to the device."""
    room: float = inf
    """What it could allocate within the memory limits, once it has started."""
    waits_for: str | None = None
    """What holds it up, in words."""
    is_crowded: bool = False
    """Whether it is other processes that hold it up, and not this process's own jobs."""
    lacks_memory: bool = False
    """Whether the device has too little for it, so that it waits for more than its turn."""
    blocking_pid: int | None = None
    """The jfmerge process whose promise, or whose earlier request, holds it up."""

    is_withdrawn: bool = False
    """Whether the claimant ended the wait by raising from `on_crowded`."""

    @cached_property
    def peak(self) -> int:
        return self.allocates + sum(buffer.nbytes for buffer in self.buffers)


class _Shortfall(NamedTuple):
    """The bytes by which a request exceeds each of the three limits."""

    job: float
    worker: float
    device: float


class Controller:
    """Admits the steps of this process to one device, in the order of their arrival."""

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device, self.memory, self.limits = device, device.memory, limits
        self._buffers = buffers_on(device.name)
        self._ledger = Ledger(self.memory.identity)
        self._changed = threading.Condition()
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._steps_started = 0
        self._last_step: float | None = None
        self._stopped = threading.Event()
        self._upkeep = threading.Thread(target=self._keep_up, name="jfmerge-memory", daemon=True)
        self._upkeep.start()

    def close(self) -> None:
        self._stopped.set()
        self._upkeep.join()

    def refuse_if_too_large(self, request: Request) -> None:
        """Raises TooLargeError if no amount of waiting could make the request fit."""
        if request.peak <= min(self.memory.total, self._limit_for(request) or inf):
            return
        bounds = {
            f"all the {self.memory.place()}": self.memory.total,
            "the worker's memory limit": self.limits.memory_limit or inf,
            "the job's memory limit": request.claimant.limits.memory_limit or inf,
        }
        name, bound = min(bounds.items(), key=lambda item: item[1])
        error = TooLargeError(
            f"too large: {request.step} needs {size_text(request.peak)}, more than {name}, "
            f"{size_text(bound)} ({self.state_text()})"
        )
        error.excess, error.step = request.peak / bound, request.step
        raise error

    def _limit_for(self, request: Request) -> int | None:
        """Returns the lower of the worker's and the job's memory limit, if there is any."""
        limits = (self.limits.memory_limit, request.claimant.limits.memory_limit)
        return min(filter(None, limits), default=None)

    @contextmanager
    def admitted(self, request: Request) -> Iterator[None]:
        """Waits until the request is first and fits. Inside, its buffers are not evicted."""
        try:
            self._wait(request)
            if request.room == inf:
                yield
            else:
                with self.memory.caching_within(int(request.room)):
                    yield
        finally:
            with self._changed:
                if request in self._waiting:
                    self._waiting.remove(request)
                elif request in self._running:
                    self._running.remove(request)
                    for buffer in request.buffers:
                        buffer.pins -= 1
                self._last_step = time.monotonic()
                self._publish()
                self._changed.notify_all()

    def evict_idle(self) -> None:
        """Evicts every block that no running step uses."""
        with self._changed:
            self._evict(self._evictable(()), inf)

    def forget(self, job: str) -> None:
        """Frees the blocks of a job that has ended, whoever still refers to them."""
        self._buffers.forget(job)

    def state_text(self) -> str:
        return f"{size_text(self.memory.free())} of {size_text(self.memory.total)} free"

    def status(self) -> dict[str, Any]:
        """Returns the state of the memory in bytes, and the waiting steps.

        "room" is what a step could have if this process's jobs let go of everything. The method
        takes no lock, because an eviction can hold that for long.
        """
        buffers, now, free = self._buffers.all(), time.time(), self.memory.free()
        return {
            "total": self.memory.total,
            "limit": self.limits.memory_limit,
            "free": free,
            "room": self._room(free, self._ledger.others()),
            "reserved": self._reserved(),
            "resident": sum(buffer.nbytes for buffer in buffers if buffer.array is not None),
            "evicted": sum(buffer.nbytes for buffer in buffers if buffer.array is None),
            "waiting": [
                {
                    "job": request.claimant.job,
                    "step": request.step,
                    "bytes": request.peak,
                    "seconds": now - request.arrived,
                    "waits_for": request.waits_for,
                }
                for request in list(self._waiting)
                if request.waits_for
            ],
        }

    def _wait(self, request: Request) -> None:
        claimant, timeout = request.claimant, request.claimant.limits.busy_timeout
        timeout = self.limits.busy_timeout if timeout is None else timeout
        told: str | None = None
        waited, last, next_report = 0.0, time.monotonic(), 0.0
        with self._changed:
            self._waiting.append(request)
            self._waiting.sort(key=lambda each: each.arrived)
        try:
            while True:
                claimant.check()
                with self._changed:
                    if self._try_to_admit(request):
                        return
                    first = self._waiting[0]
                    if told:
                        self._changed.wait(_POLL_SECONDS)
                # The time for which this process was suspended does not count.
                now = time.monotonic()
                waited, last = waited + min(now - last, EXPIRY_SECONDS), now
                is_over = timeout is not None and waited > timeout
                if request.is_crowded and (now >= next_report or is_over):
                    next_report = now + _REPORT_SECONDS
                    self._report_crowding(request, first)
                if is_over:
                    raise BusyError(
                        f"busy: {self._wait_text(request)} for {timeout:g} s; run the job again "
                        "when that has ended, or raise --busy-timeout"
                    )
                if not told or (request.is_crowded and request.waits_for != told):
                    told = request.waits_for
                    claimant.on_wait(self._wait_text(request))
        finally:
            if told:
                claimant.on_wait(None)

    def _wait_text(self, request: Request) -> str:
        return (
            f"{request.step} needs {size_text(request.peak)} of {self.memory.place()} "
            f"({self.state_text()}) and is held up by {request.waits_for}"
        )

    def _report_crowding(self, request: Request, first: Request) -> None:
        """This reads the table of processes, so it is called seldom and without the lock."""
        try:
            request.claimant.on_crowded(request.peak)
        except Exception:
            request.is_withdrawn = True
            raise
        text = self._other_processes_text(first.blocking_pid)
        if first is not request:
            text = f"job {first.claimant.job}, which came first and waits for {text}"
        request.waits_for = text

    def _other_processes_text(self, blocking_pid: int | None) -> str:
        """Names the process that holds a step up, and every stopped one that may keep blocks."""
        ours = [entry.pid for entry in self._ledger.others(with_idle=True)]
        pid = blocking_pid
        if pid is None:
            use = self.memory.use_by_process()
            # In a container the driver gives the pids of the host, which mean nothing here.
            others = filter(psutil.pid_exists, use.keys() - {os.getpid()})
            pid = max(others, key=use.__getitem__, default=None)
        if pid in ours or blocking_pid is not None:
            text = "another jfmerge process" + (f" ({_process_text(pid)})" if pid else "")
        else:
            text = "another program" + (f" (the largest is {_process_text(pid)})" if pid else "")
        if stopped := [str(each) for each in ours if each != pid and _is_stopped(each)]:
            text += f", and perhaps by a stopped jfmerge process (pid {', '.join(stopped)})"
        return text

    def _try_to_admit(self, request: Request) -> bool:
        """Starts the request if it can, evicting blocks if that helps, or notes why it cannot."""
        if (first := self._waiting[0]) is not request:
            request.is_crowded = first.is_crowded
            if not request.is_crowded:
                request.waits_for = f"job {first.claimant.job}, which came first"
            return False
        absent = sum(buffer.nbytes for buffer in request.buffers if buffer.array is None)
        request.need = request.allocates + absent
        while True:
            with self._ledger.locked():
                others = self._ledger.others()
                # Only a limit needs the list of all buffers, which is slow to make.
                resident = self._resident() if self._limit_for(request) else []
                promised, free = sum(entry.promised for entry in others), self.memory.free()
                short = self._shortfall(request, resident, free - promised)
                earlier = [entry for entry in others if entry.waiting_since < request.arrived]
                must_wait = bool(earlier or (request.alone and (self._running or promised)))
                if max(short) <= 0 and not must_wait:
                    request.room = request.need - max(short.job, short.worker)
                    self._start(request)
                    return True
            if must_wait or not self._make_room(request, short):
                break
        request.lacks_memory = short.device > 0 or request.alone
        request.is_crowded = (
            bool(earlier) or not self._running or request.peak > self._room(free, others)
        )
        if request.is_crowded:
            request.blocking_pid = _blocking_pid(earlier, others, short.device)
            # What this process has cached may be what another needs in order to finish.
            self.memory.release()
        else:
            request.waits_for = f"job {self._running[0].claimant.job}"
        self._publish()
        return False

    def _shortfall(self, request: Request, resident: list[Buffer], available: int) -> _Shortfall:
        job, wanted = request.claimant.job, request.need + self._reserved()
        own = request.need + sum(each.need for each in self._running if each.claimant.job == job)
        own += sum(buffer.nbytes for buffer in resident if buffer.job == job)
        held = sum(buffer.nbytes for buffer in resident)

        def beyond(limit: int | None, total: int) -> float:
            # A step that is within the limit must be able to run, at least on its own.
            return (
                total - max(self.memory.usable(limit, total - request.need), request.peak)
                if limit
                else -inf
            )

        return _Shortfall(
            job=beyond(request.claimant.limits.memory_limit, own),
            worker=beyond(self.limits.memory_limit, wanted + held),
            device=wanted - available,
        )

    def _room(self, free: int, others: list[LedgerLine]) -> int:
        declared = sum(buffer.nbytes for buffer in self._resident()) + self._reserved()
        room = min(free + self.memory.held(declared), self.memory.total)
        room -= sum(entry.promised for entry in others)
        return max(min(room, self.limits.memory_limit or room), 0)

    def _make_room(self, request: Request, short: _Shortfall) -> bool:
        """Evicts idle blocks for the request, and returns whether it evicted any."""
        idle = self._evictable(request.buffers)
        if short.job > 0:
            idle = [buffer for buffer in idle if buffer.job == request.claimant.job]
        lacking = short.job if short.job > 0 else max(short)
        # Where a running step must end first, evicting now would only have to be undone.
        if not idle or (self._running and sum(buffer.nbytes for buffer in idle) < lacking):
            return False
        self._evict(idle, lacking)
        return True

    def _start(self, request: Request) -> None:
        self._waiting.remove(request)
        self._running.append(request)
        self._steps_started += 1
        for buffer in request.buffers:
            buffer.pins += 1
            buffer.used = self._steps_started
        self._publish()

    def _reserved(self) -> int:
        return sum(request.need for request in list(self._running))

    def _resident(self) -> list[Buffer]:
        return [buffer for buffer in self._buffers.all() if buffer.array is not None]

    def _evictable(self, spared: Collection[Buffer]) -> list[Buffer]:
        """Blocks are used in a cycle, so the most recently used one is evicted first."""
        idle = [each for each in self._resident() if each.pins == 0 and each not in spared]
        return sorted(idle, key=lambda buffer: -(buffer.used or inf))

    def _evict(self, buffers: list[Buffer], lacking: float) -> None:
        for buffer in buffers:
            if lacking <= 0:
                break
            buffer.evict(self.device)
            lacking -= buffer.nbytes
            # Eviction can be slow, and meanwhile it keeps the upkeep thread from renewing our line.
            self._publish()
        self.memory.release()

    def _publish(self) -> None:
        first = self._waiting[0] if self._waiting else None
        # A step that only waits for its turn must hold up no other. Or busy processes, once in a
        # queue, would keep each other there for ever, at one step for each poll.
        since = first.arrived if first and first.is_crowded and first.lacks_memory else None
        self._ledger.write(self._reserved(), since)

    def _keep_up(self) -> None:
        """Renews our line in the ledger, and frees memory for processes that wait for it.

        Other processes cannot evict this one's blocks themselves.
        """
        while not self._stopped.wait(_UPKEEP_SECONDS):
            # A fault of the device or the disk is for the next step to meet and report.
            with suppress(Exception), self._changed:
                if self._running or self._waiting:
                    self._publish()
                if self._last_step is None:
                    continue
                own = self._waiting[0].arrived if self._waiting else inf
                if any(entry.waiting_since < own for entry in self._ledger.others()):
                    self.evict_idle()
                elif not self._running and time.monotonic() - self._last_step > _IDLE_SECONDS:
                    self.memory.release()
                    self._last_step = time.monotonic() if self._buffers.all() else None


def _blocking_pid(
    earlier: list[LedgerLine], others: list[LedgerLine], lacking: float
) -> int | None:
    """Returns the pid of the process that came first, or of the largest promise in the way."""
    if earlier:
        return min(earlier, key=lambda entry: entry.waiting_since).pid
    promises = [entry for entry in others if entry.promised]
    if promises and lacking <= sum(entry.promised for entry in promises):
        return max(promises, key=lambda entry: entry.promised).pid
    return None


def _process_text(pid: int) -> str:
    try:
        return f"pid {pid}, {psutil.Process(pid).name()}{', stopped' * _is_stopped(pid)}"
    except psutil.Error:
        return f"pid {pid}"


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


_CONTROLLERS: dict[DeviceName, Controller] = {}
_MAKING = threading.Lock()


def controller_of(device: DeviceName) -> Controller:
    """Returns this process's controller of a device, which is made on first use."""
    with _MAKING:
        if device not in _CONTROLLERS:
            _CONTROLLERS[device] = Controller(get_device(device), Limits.of_this_process())
            atexit.register(_CONTROLLERS[device].close)
        return _CONTROLLERS[device]


def existing_controllers() -> dict[DeviceName, Controller]:
    return dict(_CONTROLLERS)


os.register_at_fork(after_in_child=_CONTROLLERS.clear)
