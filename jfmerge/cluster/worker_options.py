"""How a worker process is set up: its threads, its jobs at once, its limits and its allocator.

A launcher passes these settings to its workers in their environment.
"""

import ctypes
import os
from dataclasses import dataclass

from jfmerge.compute.claims import MOST_BUSY_TIMEOUT
from jfmerge.compute.threads import available_cores
from jfmerge.errors import InputError
from jfmerge.records.checks import check_range, parse_size

BESIDE_GPU = "jfmerge-beside-gpu"
"""The Dask resource of a CPU worker that was started together with GPU workers.

It shows that the cluster is meant to have a GPU, also while its GPU workers start or are down.
"""
CARD_PREFIX = "jfmerge-card-"
"""The two workers that one command has started on a card have a Dask resource that begins so."""
MOST_SECONDS = 1e9

_MOST_THREADS = 32
# One computes while the other reads or writes. More only contend for the interpreter lock.
_JOBS_AT_ONCE = 2
_CORES_FOR_A_CPU_WORKER = 4
_CORES_FOR_A_PAIR = 12
_LEAST_CPU_WORKERS, _MOST_CPU_WORKERS = 2, 4

# The numbers of mallopt's parameters in glibc.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_LARGEST_REUSED = 32 << 20
_MOST_KEPT = 256 << 20
_GROWTH = 64 << 20


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """The command line's settings. None leaves one to the environment, or else to its default."""

    memory_limit: str | None = None
    busy_timeout: float | None = None
    jobs_per_worker: int | None = None
    threads: int | None = None
    cores: int | None = None
    """The cores that the workers of this machine share."""

    def __post_init__(self) -> None:
        if self.memory_limit is not None:
            parse_size("--memory-limit", self.memory_limit)
        check_range("--busy-timeout", self.busy_timeout, 0, MOST_BUSY_TIMEOUT)
        check_range("--jobs-per-worker", self.jobs_per_worker, 1, 1000)
        check_range("--threads", self.threads, 1, 1000)
        check_range("--cores", self.cores, 1, 100_000)

    def cpu_workers_beside(self, gpu_workers: int) -> int:
        """Returns how many CPU workers read and write for so many GPU workers by default."""
        cores = self.cores or available_cores()
        by_cores = min(max(cores // _CORES_FOR_A_CPU_WORKER, _LEAST_CPU_WORKERS), _MOST_CPU_WORKERS)
        return min(max(by_cores, gpu_workers), cores // 2) if gpu_workers else 0

    def allow_pairs_on(self, cards: int) -> bool:
        """Returns whether each card may get two workers. They would double a worker's limits."""
        variables = map(os.environ.get, ("JFMERGE_MEMORY_LIMIT", "JFMERGE_JOBS"))
        is_limited = any([self.memory_limit, self.jobs_per_worker, *variables])
        return not is_limited and (self.cores or available_cores()) >= _CORES_FOR_A_PAIR * cards

    def environment(self, workers: int) -> dict[str, str]:
        """Returns the variables for a worker, on a machine where so many workers merge.

        Those divide all the cores among them. Each CPU worker beside GPU workers gets as many
        threads as these, since both kinds use them in short bursts, for which a job waits.
        """
        share = min(max((self.cores or available_cores()) // workers, 1), _MOST_THREADS)
        threads = self.threads or _whole_number_in("JFMERGE_THREADS") or share
        values = {
            "JFMERGE_MEMORY_LIMIT": self.memory_limit,
            "JFMERGE_BUSY_TIMEOUT": self.busy_timeout,
            "JFMERGE_JOBS": self.jobs_per_worker or jobs_at_once(),
            "JFMERGE_THREADS": threads,
        }
        return {name: str(value) for name, value in values.items() if value is not None}

    def flags(self) -> list[str]:
        """Returns the same settings as arguments of `jfmerge worker`."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]


def jobs_at_once() -> int:
    """Returns how many jobs a worker runs at a time."""
    if text := os.environ.get("JFMERGE_JOBS"):
        if not (jobs := _whole_number_in("JFMERGE_JOBS")):
            raise InputError(f"JFMERGE_JOBS must be a whole number above 0, not {text!r}")
        return jobs
    return _JOBS_AT_ONCE


def reuse_freed_arrays() -> None:
    """Tells the C allocator of this process to keep freed memory for a while.

    Clearing a new page costs more than a pass over it. This matters most on Dask's workers, which
    are set to return everything beyond 64 kB at once.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
        # Without this the heap of a thread is unmapped as soon as it is empty.
        mallopt(_TOP_PAD, _GROWTH)


def _whole_number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
