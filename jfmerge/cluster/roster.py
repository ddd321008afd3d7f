"""The workers that have announced themselves, and which of them can take a job."""

import time
from collections.abc import Mapping
from typing import Any

from distributed import Scheduler

from jfmerge.cluster.matching import cluster_versions

Facts = Mapping[str, Any]

# How long a worker that has joined may take to say what it is.
_HELLO_SECONDS = 30.0
# Heartbeats are at most five seconds apart.
_SILENT_SECONDS = 8.0


class Roster:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.facts: dict[str, Facts] = {}
        self._silent_since = dict.fromkeys(scheduler.workers, time.monotonic())
        self._gpu_left = -float("inf")

    def joined(self, address: str) -> None:
        self._silent_since[address] = time.monotonic()

    def announced(self, address: str, facts: Facts) -> None:
        self._silent_since.pop(address, None)
        self.facts[address] = facts

    def left(self, address: str) -> None:
        self._silent_since.pop(address, None)
        if self.facts.pop(address, {}).get("device") == "gpu":
            self._gpu_left = time.monotonic()

    def is_settling(self) -> bool:
        """Whether some worker has yet to say what it is."""
        return any(time.monotonic() - t < _HELLO_SECONDS for t in self._silent_since.values())

    def usable(self, device: str) -> list[str]:
        """CPU jobs go to GPU workers only where there are no others."""
        running = {worker.address for worker in self._scheduler.running}
        alike = [
            address
            for address, facts in self.facts.items()
            if address in running
            and facts["versions"] == cluster_versions()
            and not facts["problem"]
        ]
        own_kind = [address for address in alike if self.facts[address]["device"] == device]
        return own_kind or (alike if device == "cpu" else [])

    def responsive(self, addresses: list[str]) -> list[str]:
        """Dask gives up a worker only after minutes of silence. It gets no job meanwhile."""
        workers, now = self._scheduler.workers, time.time()
        return [each for each in addresses if now - workers[each].last_seen < _SILENT_SECONDS]

    def automatic_device(self, patience: float) -> str | None:
        """None while that is not clear. A GPU worker that is restarting still counts."""
        if self.usable("gpu"):
            return "gpu"
        undecided = self.is_settling() or time.monotonic() - self._gpu_left < patience
        return None if undecided or not self.usable("cpu") else "cpu"

    def why_none(self, device: str | None) -> str:
        if not self.facts:
            return "the cluster has no worker"
        if problem := next(filter(None, (own["problem"] for own in self.facts.values())), None):
            return f"a worker of the cluster cannot run jobs: {problem}"
        if not self.usable("cpu"):
            return "no worker of the cluster is running with the scheduler's versions"
        reasons = sorted({facts["why_no_gpu"] for facts in self.facts.values()} - {None})
        detail = f" ({'; '.join(reasons)})" if reasons and device == "gpu" else ""
        return f"no worker of the cluster can use a GPU{detail}"

    def memory(self, address: str) -> Mapping[str, Any]:
        """By device, as `Controller.status` gave it at the last heartbeat."""
        worker = self._scheduler.workers.get(address)
        return worker.metrics.get("jfmerge", {}) if worker else {}
