"""Workers on this machine. Each has a nanny, which restarts it when it dies."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Nanny

from jfmerge.cluster.address import Address
from jfmerge.cluster.connection import IGNORE_INTERRUPTS, dask_cuda_for
from jfmerge.cluster.network import LOCAL_HOST, check_exposure, check_free, check_host, is_loopback
from jfmerge.cluster.racing import first_of
from jfmerge.cluster.scratch import preload_file
from jfmerge.cluster.worker_options import WorkerOptions
from jfmerge.compute.device import gpu_count, gpu_problem
from jfmerge.errors import ResourceError, first_cause
from jfmerge.records.checks import check_choice, check_range

log = logging.getLogger(__name__)

_START_SECONDS = 120
_FIRST_PAUSE = 1
_LONGEST_PAUSE = 600
# Names must differ, but two containers can have the same host name and process number.
_COMMAND = os.urandom(3).hex()
# A worker that ends in good order races with its own stop queue, and Dask logs a traceback.
_NO_FALSE_ALARM = (
    "import logging\nlogging.getLogger('distributed.nanny').addFilter("
    "lambda record: record.funcName != 'watch_stop_q')\n"
)


@dataclass(frozen=True)
class Crew:
    """How many workers of each kind."""

    gpu: int
    cpu: int


def crew_for(device: str, workers: int | None, more_cpu_workers: int = 0) -> Crew:
    """By default a worker for each card, or else one CPU worker, whose threads use every core."""
    check_choice("--device", device, ("auto", "cpu", "gpu"))
    check_range("--workers", workers, 0, 1000)
    check_range("--cpu-workers", more_cpu_workers, 0, 1000)
    if workers == 0:
        return Crew(0, more_cpu_workers)
    if device == "auto" and (problem := gpu_problem()):
        log.info("taking the CPU, since %s", problem)
        device = "cpu"
    if device == "cpu":
        return Crew(0, (workers or 1) + more_cpu_workers)
    dask_cuda_for(workers or 1)
    return Crew(workers or gpu_count(), more_cpu_workers)


def name_prefix(slurm_job: str) -> str:
    """By this the cluster knows the workers of a job that it submitted."""
    return f"slurm{slurm_job}-"


def check_listening(scheduler: Address, host: str | None) -> None:
    """Workers listen for each other, by default on the network that their scheduler is on."""
    allowed = scheduler.tls is not None or scheduler.insecure
    check_exposure("the scheduler's host", scheduler.host, allowed=allowed)
    if host is not None:
        check_host("--host", host)
        check_exposure("--host", host, allowed=allowed)
        check_free("--host", host, 0)


def nanny_settings(scheduler: Address, host: str | None, scratch: Path) -> dict[str, Any]:
    return {
        # Given none, Dask takes the one interface that leads to the scheduler.
        "host": host or (LOCAL_HOST if is_loopback(scheduler.host) else None),
        "dashboard": False,
        "dashboard_address": f"{LOCAL_HOST}:0",
        "security": scheduler.security("worker"),
        "local_directory": str(scratch),
        "nthreads": 1,
        # jfmerge evicts by itself. Blocks share arrays, so Dask would overrate them.
        "memory_limit": 0,
        "preload": [preload_file(scratch, IGNORE_INTERRUPTS + _NO_FALSE_ALARM)],
        "death_timeout": _START_SECONDS,
    }


class LocalWorkers:
    def __init__(
        self,
        scheduler: Address,
        crew: Crew,
        options: WorkerOptions,
        host: str | None,
        scratch: Path,
    ) -> None:
        self._scheduler, self._crew, self._options, self._host = scheduler, crew, options, host
        self._scratch = scratch
        self._nannies: list[Nanny] = []

    @property
    def names(self) -> list[str]:
        return [nanny.name for nanny in self._nannies]

    async def start(self) -> None:
        self._nannies = self._prepare()
        # A nanny cannot be closed while it starts, so each is waited for.
        for outcome in await asyncio.gather(*self._nannies, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise ResourceError(f"a worker did not start: {first_cause(outcome)}") from outcome

    async def one_ended(self) -> None:
        """For good: its nanny has given up too."""
        await first_of(*(nanny.finished() for nanny in self._nannies))

    async def keep(self, stop: asyncio.Event) -> None:
        await asyncio.gather(*(self._keep(at, stop) for at in range(len(self._nannies))))

    async def close(self) -> None:
        await asyncio.gather(*map(_close, self._nannies))

    async def _keep(self, at: int, stop: asyncio.Event) -> None:
        pause = _FIRST_PAUSE
        while True:
            await first_of(stop.wait(), self._nannies[at].finished())
            await first_of(stop.wait(), asyncio.sleep(pause))
            if stop.is_set():
                return
            log.warning("worker %s has ended; starting it again", self._nannies[at].name)
            try:
                self._nannies[at] = self._prepare()[at]
                await self._nannies[at]
                pause = _FIRST_PAUSE
            # A card that has failed raises anything, and the other workers must go on.
            except Exception as error:
                log.error("a worker did not start: %s", first_cause(error))
                pause = min(4 * pause, _LONGEST_PAUSE)

    def _prepare(self) -> list[Nanny]:
        nannies = _nannies(self._scheduler, self._crew, self._host, self._scratch)
        for nanny in nannies:
            nanny.env |= self._options.environment(len(nannies))
        return nannies


def _nannies(scheduler: Address, crew: Crew, host: str | None, scratch: Path) -> list[Nanny]:
    if crew == Crew(0, 0):
        return []
    settings = nanny_settings(scheduler, host, scratch)
    job = os.environ.get("SLURM_JOB_ID")
    name = f"{name_prefix(job) if job else ''}{socket.gethostname()}-{_COMMAND}"
    nannies: list[Nanny] = []
    if crew.gpu:
        # It prepares a nanny for every card, and starts none until awaited.
        on_cards = dask_cuda_for(crew.gpu).CUDAWorker(
            str(scheduler),
            name=f"{name}-gpu",
            resources="GPU=1",
            device_memory_limit=None,
            **settings,
        )
        nannies += on_cards.nannies[: crew.gpu]
    no_card = {"CUDA_VISIBLE_DEVICES": ""}
    for number in range(crew.cpu):
        nannies.append(Nanny(str(scheduler), name=f"{name}-cpu-{number}", env=no_card, **settings))
    return nannies


async def _close(nanny: Nanny) -> None:
    # The worker has been killed by then, and the system is slow to take it away.
    with suppress(TimeoutError):
        await nanny.close()
