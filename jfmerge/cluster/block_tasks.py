"""The blocks of a large job as Dask tasks, which a stage submits from within its own task.

A Dask step costs more than a pass over a block, so a job of one block, or on one worker, runs its
steps in the stage's own thread.
"""

import operator
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import Any, TypeVar
from weakref import WeakSet

from distributed import (
    Client,
    Future,
    KilledWorker,
    Reschedule,
    get_client,
    secede,
    wait,
)
from distributed.client import ClosedClientError, FutureCancelledError, FuturesCancelledError
from distributed.comm.core import CommClosedError

from jfmerge.cluster.compatibility import resource_name
from jfmerge.cluster.messages import ask, tell
from jfmerge.cluster.worker_plugin import JobWorkerPlugin, this_worker
from jfmerge.compute.admission import run_admitted
from jfmerge.compute.blocks import Blocks
from jfmerge.compute.buffers import Resident
from jfmerge.compute.claims import Claimant, Limits
from jfmerge.compute.controller import controller_of
from jfmerge.compute.device import DeviceName
from jfmerge.errors import JfmergeError, LostWorkerError
from jfmerge.pipeline.context import Executor
from jfmerge.records.reflections import MemorySource

Value = TypeVar("Value")

BLOCK_PRIORITY = 1e14
"""Added to a job's priority. A worker starts tasks strictly by priority, so a block behind a stage
that waits for a slot would keep the stage that has the slot from ever finishing."""

_POLL_SECONDS = 0.2
# Long enough for another jfmerge process on the card to evict its idle blocks.
_GRACE_SECONDS = 0.9
_FROM_FUTURE = ...
# Each step that reads or writes files holds a block in host memory.
_AT_FILES = threading.Semaphore(3)


class MoveElsewhere(LostWorkerError):
    """Other processes hold this worker's memory, and another worker has room."""


class MoveIfCrowded:
    """A `Claimant.on_crowded` that raises MoveElsewhere if another worker has room for the step."""

    def __init__(self, plugin: JobWorkerPlugin, device: DeviceName) -> None:
        self._plugin, self._device = plugin, device
        self._since = self._last = -inf

    def __call__(self, needed: int) -> None:
        now, worker = time.monotonic(), self._plugin.worker
        self._since, self._last = now if now - self._last > 2 * _GRACE_SECONDS else self._since, now
        if now - self._since < _GRACE_SECONDS or self._device != self._plugin.device:
            return
        memory = self._plugin.memory()
        if ask(worker.client, "should_move", address=worker.address, needed=needed, memory=memory):
            raise MoveElsewhere(f"moving from {worker.address}, whose memory other processes hold")


class WorkerExecutor(Executor):
    """The executor of a stage that runs as a Dask task."""

    def __init__(
        self,
        plugin: JobWorkerPlugin,
        claimant: Claimant,
        device: DeviceName,
        peers: int,
        priority: float,
    ) -> None:
        """`peers` counts the workers that are offered the stage's role, this one included."""
        super().__init__(device, claimant)
        self.workers, self.place = peers, f"on {peers} Dask worker{'s' * (peers > 1)}"
        self._plugin, self._priority = plugin, priority + BLOCK_PRIORITY
        self._submitter: Submitter | None = None

    def blocks(self, items: Sequence[Value], shared: object = None) -> Blocks[Value]:
        if min(len(items), self.workers) < 2:
            return super().blocks(items)
        if self._submitter is None:
            tell(self._plugin.worker, "shares_blocks", job=self.claimant.job)
            # As `worker_client` does, but without waiting for a free thread afterwards.
            secede()
            self._submitter = Submitter(get_client(), self.claimant, self.device, self._priority)
        if isinstance(shared, MemorySource):
            self._submitter.share(shared)
        return RemoteBlocks(self._submitter, items)

    def close(self) -> None:
        if self._submitter is not None:
            self._submitter.release()


class RemoteBlocks(Blocks[Value]):
    """Blocks as Dask futures. If a worker dies, the scheduler makes its blocks again."""

    def __init__(self, submitter: "Submitter", blocks: Sequence[Any]) -> None:
        """Each block is a future, or a small value that travels with the first step."""
        super().__init__(blocks)
        self._submitter = submitter

    def _apply(self, step: Callable[..., Any], calls: list[list[Any]], keep: bool) -> list[Any]:
        futures = self._submitter.steps(step, calls, keep)
        return futures if keep else self._submitter.gather(futures)

    def _shuffled(self) -> list[Any]:
        # Each part is taken out where its block lies, so only the part travels.
        count, submit = len(self), self._submitter.submit
        pairs = [(n, m) for n in range(count) for m in range(count) if m != n]
        parts = iter(submit("shuffle", [(Resident.part, self._blocks[m], n) for n, m in pairs]))
        # New block n takes old block n whole, and so is made beside it. By their parts alone,
        # Dask would give one worker more of the new blocks, and every later step would wait for it.
        calls = [
            (_join_parts, n, block, *islice(parts, count - 1))
            for n, block in enumerate(self._blocks)
        ]
        return submit("shuffle", calls)

    def _listed(self) -> Any:
        return self._submitter.submit("gather", [(Resident.listed, *self._blocks)])[0]


def _join_parts(number: int, block: Resident, *others: Resident) -> Resident:
    return Resident.listed(*others[:number], block.part(number), *others[number:])


class Submitter:
    """Submits tasks to the workers that are offered a device's role, and waits for them."""

    def __init__(
        self, client: Client, claimant: Claimant, device: DeviceName, priority: float
    ) -> None:
        self._client, self._claimant, self._device = client, claimant, device
        self._placement: dict[str, Any] = {
            "resources": {resource_name(device): 1},
            "priority": priority,
        }
        self._shared: dict[int, Future[Any]] = {}
        self._futures: WeakSet[Future[Any]] = WeakSet()

    def release(self) -> None:
        """Frees the blocks now. Tracebacks would keep them until the next garbage collection."""
        for future in [*self._futures, *self._shared.values()]:
            future.release()

    def share(self, value: object) -> None:
        """Sends a large argument once, instead of with every step that takes it."""
        (self._shared[id(value)],) = self._client.scatter([_Shared(value)], hash=False)

    def steps(
        self, step: Callable[..., Any], calls: Sequence[Sequence[Any]], keep: bool
    ) -> list[Future[Any]]:
        """Submits a step once for each list of arguments, behind the admission controller."""
        claimant, tasks = self._claimant, []
        for given in calls:
            args = [self._shared.get(id(arg), arg) for arg in given]
            plain = [_FROM_FUTURE if isinstance(arg, Future) else arg for arg in args]
            call = _Step(step, plain, keep, self._device, claimant.job, claimant.limits)
            tasks.append([call, *(arg for arg in args if isinstance(arg, Future))])
        return self.submit(step.__name__.strip("_"), tasks)

    def submit(self, name: str, tasks: Sequence[Sequence[Any]]) -> list[Future[Any]]:
        """Submits tasks, each a function followed by its arguments, as one graph."""
        if not tasks:
            return []
        # Dask would answer an equal key with an old result.
        keys = [f"{name}-{uuid.uuid4().hex}" for _ in tasks]
        with _cluster_faults():
            futures = self._client.map(
                operator.call, *zip(*tasks, strict=True), key=keys, pure=False, **self._placement
            )
        self._futures.update(futures)
        return futures

    def gather(self, futures: list[Future[Any]]) -> list[Any]:
        """Returns the results in order. Raises the first error, or if the job is cancelled."""
        with _cluster_faults():
            while not all(future.done() for future in futures):
                self._claimant.check()
                if failed := [future for future in futures if future.status == "error"]:
                    failed[0].result()
                with suppress(TimeoutError), self._client.as_current():
                    wait(futures, _POLL_SECONDS)
            return list(self._client.gather(futures))


@dataclass(frozen=True, eq=False)
class _Shared:
    value: Any


@dataclass(frozen=True, eq=False)
class _Step:
    """Hides plain arguments from Dask, which would search and rebuild every tuple among them."""

    step: Callable[..., Any]
    args: list[Any]
    keep: bool
    device: DeviceName
    job: str
    limits: Limits

    def __call__(self, *held: Any) -> Any:
        values = (item.value if isinstance(item, _Shared) else item for item in held)
        args = [next(values) if arg is _FROM_FUTURE else arg for arg in self.args]
        plugin = this_worker()
        key = plugin.worker.get_current_task()
        with _TaskThread() as thread:
            claimant = Claimant(
                self.job,
                self.limits,
                check=lambda: plugin.check(key),
                on_wait=lambda _: thread.give_up(),
                on_files=thread.give_up_for_files,
                on_crowded=MoveIfCrowded(plugin, self.device),
            )
            controller = controller_of(self.device)
            try:
                return run_admitted(controller, claimant, self.step, args, self.keep)
            except MoveElsewhere:
                raise Reschedule from None
            except JfmergeError:
                plugin.failure_is_reported(key)
                raise


class _TaskThread(ExitStack):
    """A step's place in the worker's thread pool, which it gives up to wait or to use files."""

    _is_held = True

    def give_up(self) -> None:
        if self._is_held:
            self._is_held = False
            secede()

    def give_up_for_files(self) -> None:
        if self._is_held:
            self.enter_context(_AT_FILES)
            self.give_up()


@contextmanager
def _cluster_faults() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        step = str(error.task).rpartition("-")[0]
        raise LostWorkerError(f"workers kept dying in {step}") from error
    # `gather` raises the first kind and `wait` the second, which is no subclass of it.
    except (FutureCancelledError, FuturesCancelledError) as error:
        raise LostWorkerError("the cluster lost a part of the job and cancelled it") from error
    except (ClosedClientError, CommClosedError) as error:
        raise LostWorkerError(f"the cluster lost a part of the job ({error})") from error
