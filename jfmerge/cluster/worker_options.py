"""What the workers that a command starts are told, through their environment."""

import os
from dataclasses import dataclass

from jfmerge.admission.claims import MOST_BUSY_TIMEOUT
from jfmerge.compute.threads import available_cores
from jfmerge.records.checks import check_range, parse_size

MOST_SECONDS = 1e9
_MOST_THREADS = 32


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """None leaves a setting to the environment, or else to its default."""

    memory_limit: str | None = None
    busy_timeout: float | None = None
    jobs_per_worker: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.memory_limit is not None:
            parse_size("--memory-limit", self.memory_limit)
        check_range("--busy-timeout", self.busy_timeout, 0, MOST_BUSY_TIMEOUT)
        check_range("--jobs-per-worker", self.jobs_per_worker, 1, 1000)
        check_range("--threads", self.threads, 1, 1000)

    def environment(self, workers: int) -> dict[str, str]:
        """For each of so many workers on this machine."""
        share = min(max(available_cores() // workers, 1), _MOST_THREADS)
        values = {
            "JFMERGE_MEMORY_LIMIT": self.memory_limit,
            "JFMERGE_BUSY_TIMEOUT": self.busy_timeout,
            "JFMERGE_JOBS": self.jobs_per_worker,
            "JFMERGE_THREADS": self.threads or os.environ.get("JFMERGE_THREADS") or share,
        }
        return {name: str(value) for name, value in values.items() if value is not None}

    def flags(self) -> list[str]:
        """The same settings for `jfmerge worker`."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
