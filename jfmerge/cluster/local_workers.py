"""Starts Dask workers on this machine, each under a nanny that restarts it when it dies.

`LocalWorkers` are those of `jfmerge cluster` and `jfmerge worker`. `local_cluster` gives them a
private scheduler, for a command with `--workers N`.

GPU workers are plain nannies with dask-cuda's preload. Its own launchers do not look for MIG
slices, and ask a slice's parent card for its memory, which NVML can refuse.
"""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Nanny, Security, Worker, WorkerPlugin
from distributed.comm.addressing import get_address_host

from jfmerge.cluster.folders import preload_file, private_scratch
from jfmerge.cluster.network import LOCAL_HOST, is_loopback
from jfmerge.cluster.security import OwnerOnly, owners_are_known
from jfmerge.cluster.watchdog import Watchdog, patient_tcp
from jfmerge.cluster.worker_options import BESIDE_GPU, CARD_PREFIX, WorkerOptions
from jfmerge.compute.device import DeviceName
from jfmerge.compute.hardware import gpu_problem, visible_gpus
from jfmerge.compute.nvidia import cores_near, has_nvidia_card, shareable_bytes
from jfmerge.errors import JfmergeError, ResourceError, first_cause
from jfmerge.pipeline.interrupts import interrupts_held
from jfmerge.records.checks import check_choice, check_range

log = logging.getLogger(__name__)

LOOPBACK: dict[str, Any] = {
    "host": LOCAL_HOST,
    "protocol": "tcp",
    "dashboard_address": f"{LOCAL_HOST}:0",
    "worker_dashboard_address": f"{LOCAL_HOST}:0",
}
"""Arguments of a `LocalCluster`, whose HTTP servers would otherwise bind every interface."""

_START_SECONDS = 120
# Room for four jobs of several blocks, and for two contexts.
_BYTES_FOR_A_PAIR = 30 << 30
_FIRST_PAUSE = 1
_LONGEST_PAUSE = 600
# Names must differ, but two containers can have the same host name and process number.
_COMMAND = os.urandom(3).hex()
_PRELOAD = """
import logging, signal, sys
# Ctrl-C reaches the whole process group, but it is for the launcher to close the workers.
signal.signal(signal.SIGINT, signal.SIG_IGN)
# A worker that ends in good order races with its own stop queue, and Dask logs a traceback.
logging.getLogger("distributed.nanny").addFilter(lambda record: record.funcName != "watch_stop_q")
# If it is closed during a task, as after a second Ctrl-C, that task's client outlives its loop.
def hook(lost, usual=sys.unraisablehook):
    if getattr(lost.object, "__qualname__", "") != "Client.__del__":
        usual(lost)
sys.unraisablehook = hook
"""
# Without a dashboard nobody reads Dask's measurements of itself, and they cost CPU time.
_UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}
# Even without a dashboard a scheduler serves its logs and tasks, to any user.
_NO_PAGES: dict[str, Any] = {"distributed.scheduler.http.routes": []}


@dataclass(frozen=True)
class WorkerPlan:
    """The workers to start: one on each of `gpus`, and so many CPU workers."""

    gpus: Sequence[str]
    """Entries of CUDA_VISIBLE_DEVICES."""
    cpu_workers: int
    options: WorkerOptions
    paired: Sequence[str] = ()
    """Those of `gpus` that get a second worker."""

    def with_pairs(self) -> "WorkerPlan":
        """Returns the plan with a second worker on each large card, if there are cores for them.

        A queue of jobs is held up by a worker's interpreter lock long before its card is busy.
        """
        if not self.options.allow_pairs_on(len(self.gpus)):
            return self
        large = [gpu for gpu in self.gpus if shareable_bytes(gpu) >= _BYTES_FOR_A_PAIR]
        return replace(self, paired=large)


def plan_workers(
    device: str, workers: int | None, cpu_workers: int | None, options: WorkerOptions
) -> WorkerPlan:
    """Returns the workers that `--device`, `--workers` and `--cpu-workers` ask for.

    The default is a worker for each GPU with a few CPU workers that read and write, or else one
    CPU worker whose threads use every core.
    """
    check_choice("--device", device, ("auto", "cpu", "gpu"))
    check_range("--workers", workers, 0, 1000)
    check_range("--cpu-workers", cpu_workers, 0, 1000)
    if workers == 0:
        return WorkerPlan([], cpu_workers or 0, options)
    if device == "auto" and (problem := gpu_problem()):
        device = "cpu"
        if has_nvidia_card() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            log.warning(
                "this machine has an NVIDIA card, but the workers take the CPU, since %s; "
                "with --device gpu this is an error",
                problem,
            )
        else:
            log.info("taking the CPU, since %s", problem)
    if device == "cpu":
        return WorkerPlan([], (workers or 1) + (cpu_workers or 0), options)
    gpus = gpus_for_workers(workers)
    if cpu_workers is None:
        cpu_workers = options.cpu_workers_beside(len(gpus))
    return WorkerPlan(gpus, cpu_workers, options)


def gpus_for_workers(workers: int | None) -> list[str]:
    """Returns a GPU for each of so many workers, or by default all of them."""
    if problem := gpu_problem():
        raise ResourceError(f"no GPU can be used: {problem}")
    if not (find_spec("dask_cuda") and find_spec("pynvml")):
        raise ResourceError("GPU workers need dask-cuda (install the extra cuda12 or cuda13)")
    gpus = visible_gpus()
    if (workers or 1) > len(gpus):
        raise ResourceError(
            f"each GPU worker needs its own card or MIG slice, and there are {workers or 1} "
            f"workers for {len(gpus)}; use fewer workers or --device cpu"
        )
    return gpus[:workers]


def name_prefix(slurm_job: str) -> str:
    """Returns how the names of a SLURM job's workers begin, by which the cluster knows them."""
    return f"slurm{slurm_job}-"


def nanny_settings(
    scheduler: str, security: Security, host: str | None, scratch: Path
) -> dict[str, Any]:
    """Returns the arguments that all the nannies of a command have in common."""
    return {
        "scheduler_ip": scheduler,
        # Given none, Dask takes the one interface that leads to the scheduler.
        "host": host or (LOCAL_HOST if is_loopback(get_address_host(scheduler)) else None),
        "dashboard": False,
        "dashboard_address": f"{LOCAL_HOST}:0",
        "security": security,
        "local_directory": str(scratch),
        # jfmerge evicts by itself. Dask could only pause the worker, or kill it.
        "memory_limit": 0,
        "preload": [preload_file(scratch, _PRELOAD)],
        "death_timeout": _START_SECONDS,
    }


def nanny_arguments(plan: WorkerPlan, common: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the arguments of each worker's nanny, those of the GPU workers first."""
    job = os.environ.get("SLURM_JOB_ID")
    name = f"{name_prefix(job) if job else ''}{socket.gethostname()}-{_COMMAND}"
    merging = len(plan.gpus) or plan.cpu_workers

    def worker(device: str, number: int, gpu: str) -> dict[str, Any]:
        environment = plan.options.environment(merging) | {"CUDA_VISIBLE_DEVICES": gpu}
        # The spare task thread starts the actors of jobs whose stages are on other workers.
        threads = int(environment["JFMERGE_JOBS"]) + 1
        own = {"name": f"{name}-{device}-{number}", "env": environment, "nthreads": threads}
        return common | own

    gpu_workers = [
        worker("gpu", number, gpu)
        | {
            "resources": {"GPU": 1}
            | ({f"{CARD_PREFIX}{name}-{gpu}": 1} if gpu in plan.paired else {}),
            "preload": [*common["preload"], "dask_cuda.initialize"],
            "preload_argv": ["--create-cuda-context"],
            "plugins": [_BindToCores(cores)] if (cores := cores_near(gpu)) else [],
        }
        for number, gpu in enumerate([*plan.gpus, *plan.paired])
    ]
    return gpu_workers + [
        worker("cpu", number, "") | {"resources": {BESIDE_GPU: 1} if plan.gpus else None}
        for number in range(plan.cpu_workers)
    ]


class _BindToCores(WorkerPlugin):
    """Keeps a GPU worker on the cores near its card."""

    def __init__(self, cores: set[int]) -> None:
        self.cores = cores

    def setup(self, worker: Worker) -> None:
        # It only serves speed, and a sandbox may refuse it.
        with suppress(OSError):
            os.sched_setaffinity(0, self.cores)


class LocalWorkers:
    """The nannies of one command, which run in its event loop."""

    def __init__(self, plan: WorkerPlan, settings: dict[str, Any]) -> None:
        self._arguments = nanny_arguments(plan, settings)
        self._nannies: list[Nanny] = []

    @property
    def names(self) -> list[str]:
        return [each["name"] for each in self._arguments]

    async def start(self) -> None:
        """Starts the workers side by side, and waits until all have joined."""
        self._nannies = [Nanny(**each) for each in self._arguments]
        # A nanny cannot be closed while it starts, so each is waited for.
        for outcome in await asyncio.gather(*self._nannies, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise ResourceError(f"a worker did not start: {first_cause(outcome)}") from outcome

    async def keep(
        self,
        stop: asyncio.Event,
        before_restart: Callable[[str | None], Awaitable[None]] | None = None,
    ) -> None:
        """Replaces each nanny that ends, until `stop` is set.

        `before_restart` gets the last address of the worker, or None if it failed to start. It may
        wait, and what it raises sets `stop` and is raised from here.
        """
        keeping = (self._keep(at, stop, before_restart) for at in range(len(self._nannies)))
        for error in filter(None, await asyncio.gather(*keeping, return_exceptions=True)):
            raise error

    async def close(self) -> None:
        await asyncio.gather(*map(_close, self._nannies))

    async def _keep(
        self,
        at: int,
        stop: asyncio.Event,
        before_restart: Callable[[str | None], Awaitable[None]] | None,
    ) -> None:
        pause = _FIRST_PAUSE
        address: str | None = await _last_address(self._nannies[at], stop)
        while True:
            await first_completed(stop.wait(), asyncio.sleep(pause))
            if before_restart is not None and not stop.is_set():
                try:
                    await first_completed(stop.wait(), before_restart(address))
                except Exception:
                    stop.set()
                    raise
            if stop.is_set():
                return
            log.warning("worker %s has ended; starting it again", self.names[at])
            try:
                self._nannies[at] = Nanny(**self._arguments[at])
                await self._nannies[at]
            # A card that has failed raises anything, and the other workers must go on.
            except Exception as error:
                log.error("a worker did not start: %s", first_cause(error))
                pause, address = min(4 * pause, _LONGEST_PAUSE), None
            else:
                log.info("worker %s is back", self.names[at])
                pause, address = _FIRST_PAUSE, await _last_address(self._nannies[at], stop)


async def _last_address(nanny: Nanny, stop: asyncio.Event) -> str:
    """Waits for the nanny's end or for `stop`, and returns where its worker last listened."""
    ended = asyncio.ensure_future(first_completed(stop.wait(), nanny.finished()))
    address = ""
    # The address changes with each restart, and a closed nanny has forgotten it.
    while not ended.done():
        address = nanny.worker_address or address
        await asyncio.wait([ended], timeout=_FIRST_PAUSE)
    return address


async def _close(nanny: Nanny) -> None:
    # The worker has been killed by then, and the system is slow to take it away.
    with suppress(TimeoutError):
        await nanny.close()


async def first_completed(*awaitables: Awaitable[object]) -> None:
    """Waits for the first to complete, cancels the others, and raises what it raised."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


@contextmanager
def local_cluster(
    device: DeviceName, workers: int | None, cpu_workers: int | None = None
) -> Iterator[Client]:
    """Gives a client of a new cluster that admits only this user, and closes it afterwards.

    GPU workers get the default number of CPU workers beside them, unless `cpu_workers` is given.
    Without `workers`, it has those that a plain `jfmerge cluster` starts for one card.
    """
    plan = plan_workers(device, workers or 1, cpu_workers, WorkerOptions())
    plan = plan if workers else plan.with_pairs()
    with dask.config.set(_UNWATCHED | patient_tcp()), ExitStack() as stack:
        # Dask cannot close a cluster that is starting.
        with interrupts_held(at_most=1):
            scratch = stack.enter_context(private_scratch())
            # A worker that is restarted sets the variables again.
            stack.enter_context(_environment_restored())
            with (
                _environment_restored(),
                ThreadPoolExecutor(1, initializer=_block_ctrl_c) as thread,
            ):
                cluster = thread.submit(_start_cluster, plan, scratch, stack).result()
            client = stack.enter_context(Client(cluster, set_as_default=False))
        yield client


def _start_cluster(plan: WorkerPlan, scratch: Path, stack: ExitStack) -> LocalCluster:
    """Starts a scheduler and the workers, and leaves it to `stack` to close them."""
    try:
        # Keys that only these processes hold serve where the system does not name a socket's user.
        security = OwnerOnly() if owners_are_known() else Security.temporary()
        protocol = "tcp" if isinstance(security, OwnerOnly) else "tls"
        scheduler = {"dashboard": False, "local_directory": str(scratch), "plugins": [Watchdog()]}
        common = {"security": security, "silence_logs": logging.CRITICAL}
        settings: dict[str, Any] = LOOPBACK | common | {"protocol": protocol}
        with dask.config.set(_NO_PAGES):
            cluster = LocalCluster(n_workers=0, scheduler_kwargs=scheduler, **settings)
        stack.callback(cluster.close)
        nannies = nanny_settings(cluster.scheduler_address, security, None, scratch)
        workers = LocalWorkers(plan, nannies | common)
        stack.callback(cluster.sync, workers.close)
        cluster.sync(workers.start)
    except JfmergeError:
        raise
    # Dask's settings can raise anything.
    except Exception as error:
        raise ResourceError(f"the workers did not start: {first_cause(error)}") from error
    return cluster


def _block_ctrl_c() -> None:
    """Blocks SIGINT in this thread, and so in the workers that it starts until they ignore it."""
    # Starting the tracker later would lift the block.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Removes variables like OMP_NUM_THREADS=1, which nannies set in this process for workers."""
    names = {"PYTHONHASHSEED", *dask.config.get("distributed.nanny.pre-spawn-environ")}
    unset = names - os.environ.keys()
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
