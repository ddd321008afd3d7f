"""What the scheduler knows of jfmerge's workers, and which of them are offered which tasks.

Every task asks for one Dask resource, its role: `gpu`, `cpu` or `auto`. The registry gives each
role to the workers that suit it now, and Dask places the tasks among those.

A stage also asks for a `slot`. Dask would bind it to a busy worker at once, where it might wait
beside an idle one. So a full worker shows no slot, and the stages wait on the scheduler.
"""

import asyncio
import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState

from jfmerge.cluster.compatibility import PLENTY, ROLES, cluster_versions, resource_name
from jfmerge.cluster.worker_options import BESIDE_GPU, CARD_PREFIX
from jfmerge.compute.device import DeviceName

# How long a worker that has joined may take to announce itself.
_ANNOUNCE_SECONDS = 30.0
# Workers report every second.
_SILENT_SECONDS = 8.0
# About what a block of the default size needs.
_LEAST_ROOM = 1 << 30


@dataclass(eq=False)
class _Worker:
    facts: Mapping[str, Any]
    memory: Mapping[str, Any] = field(default_factory=dict)
    last_heard: float = field(default_factory=time.monotonic)
    lacked: int = 0
    """The bytes that other processes denied one of its steps, until it has that much room."""

    @property
    def can_work(self) -> bool:
        return not self.facts["problem"] and self.facts["versions"] == cluster_versions()

    @property
    def room(self) -> int:
        return self.memory.get(self.facts["device"], {}).get("room", 0)


class WorkerRegistry:
    def __init__(self, scheduler: Scheduler, gpu_patience: float) -> None:
        """For `gpu_patience` seconds, `auto` waits for a GPU worker that has left to come back."""
        self._scheduler, self._gpu_patience = scheduler, gpu_patience
        self._workers: dict[str, _Worker] = {}
        self._joined = dict.fromkeys(scheduler.workers, time.monotonic())
        self._gpu_last_seen = -float("inf")
        self._offers: dict[str, list[str]] = {role: [] for role in ROLES}
        self._resources: dict[str, dict[str, float]] = {}
        self._full: set[str] = set()
        self._resolved: dict[str, str] = {}
        self._waiting: dict[Hashable, list[tuple[Any, int, Any]]] = {}
        """A heap of priorities, arrivals and keys for each kind of task that waits for a worker."""
        self._arrivals = count()

    def describe(self) -> list[dict[str, Any]]:
        """Returns each worker's address, the facts that it announced, and its memory by device."""
        return [
            {"address": address, **worker.facts, "memory": worker.memory}
            for address, worker in self._workers.items()
        ]

    def device_of(self, address: str) -> DeviceName:
        return self._workers[address].facts["device"]

    def offered(self, role: str) -> list[str]:
        """Returns the addresses of the workers on which Dask may place tasks of this role."""
        return self._offers[role]

    def one_for_each_card(self, addresses: Iterable[str]) -> list[str]:
        """Leaves out the later worker of each pair. Blocks would gain nothing by going to both."""
        first: dict[str, str] = {}
        for address in addresses:
            resources = getattr(self._scheduler.workers.get(address), "resources", ())
            card = next((name for name in resources if name.startswith(CARD_PREFIX)), address)
            first.setdefault(card, address)
        return list(first.values())

    def has_worker_for(self, role: str) -> bool:
        """Returns whether a worker that is neither paused nor retiring is offered the role."""
        running = {worker.address for worker in self._scheduler.running}
        return not running.isdisjoint(self._offers[role])

    def is_settling(self) -> bool:
        """Returns whether a worker has joined and has yet to announce itself."""
        return any(time.monotonic() - t < _ANNOUNCE_SECONDS for t in self._joined.values())

    def known_as(self, address: str) -> str:
        """Returns the scheduler's name for a worker, whose own address may hold a host name."""
        if address in self._scheduler.workers:
            return address
        if address not in self._resolved:
            self._resolved[address] = self._scheduler.coerce_address(address)
        return self._resolved[address]

    def joined(self, address: str) -> None:
        self._joined[address] = time.monotonic()

    def announced(self, address: str, facts: Mapping[str, Any], memory: Mapping[str, Any]) -> None:
        if self._joined.pop(address, None) is not None and facts["device"] == "gpu":
            self.expect_gpu()
        self._workers[address] = _Worker(facts, memory)
        # The worker has just registered every role that it could take.
        self._resources.pop(address, None)
        self._full.discard(address)
        if facts["slots"]:
            amounts = {resource_name("slot"): facts["slots"], resource_name("shared"): PLENTY}
            self._scheduler.add_resources(address, amounts)
        self.update()

    def reported(self, address: str, memory: Mapping[str, Any] | None = None) -> None:
        if worker := self._workers.get(address):
            worker.last_heard, worker.memory = time.monotonic(), memory or worker.memory
            worker.lacked = 0 if worker.room >= worker.lacked else worker.lacked

    def crowded(self, address: str, needed: int, memory: Mapping[str, Any]) -> None:
        """Notes that other processes hold the memory which a step on this worker needs."""
        self.reported(address, memory)
        if worker := self._workers.get(address):
            worker.lacked = needed
            self.update()

    def left(self, address: str) -> None:
        for table in (self._joined, self._workers, self._resources):
            table.pop(address, None)
        self._full.discard(address)
        self.update()

    def waits(self, task: TaskState) -> None:
        """Notes that no worker can take a task now.

        Looking through all such tasks for each free slot would take minutes for a thousand inputs.
        """
        if resources := task.resource_restrictions:
            needs = frozenset(resources.items()), frozenset(task.worker_restrictions or ())
            entry = task.priority or (), next(self._arrivals), task.key
            heappush(self._waiting.setdefault(needs, []), entry)

    def expect_gpu(self) -> None:
        self._gpu_last_seen = time.monotonic()

    def update(self) -> None:
        """Works out the offers again, and tells Dask of those that have changed."""
        able = [address for address, worker in self._workers.items() if worker.can_work]
        gpu = [address for address in able if self.device_of(address) == "gpu"]
        cpu = [address for address in able if self.device_of(address) == "cpu"] or gpu
        if gpu:
            self.expect_gpu()
        # CPU workers that were started beside GPU workers must not take their place in silence.
        known = self._scheduler.workers
        has_cards = any(BESIDE_GPU in known[each].resources for each in cpu if each in known)
        gpu_may_come = has_cards or time.monotonic() - self._gpu_last_seen < self._gpu_patience
        auto = gpu or ([] if gpu_may_come or self.is_settling() else cpu)
        self._offers = {"gpu": self._best(gpu), "cpu": self._best(cpu), "auto": self._best(auto)}
        for address in able:
            resources = {resource_name(r): PLENTY * (address in self._offers[r]) for r in ROLES}
            if resources != self._resources.get(address):
                self._resources[address] = resources
                self._scheduler.add_resources(address, resources)
                self._place_waiting_tasks(address)
        self.count_slots(able)

    def count_slots(self, addresses: Iterable[str] | None = None) -> None:
        """Shows or hides the slots of these workers, by default of those that were full."""
        slot = resource_name("slot")
        for address in list(self._full if addresses is None else addresses):
            if address not in self._workers or address not in self._scheduler.workers:
                continue
            worker = self._scheduler.workers[address]
            slots = min(self._workers[address].facts["slots"], worker.nthreads)
            stages = sum(slot in (task.resource_restrictions or ()) for task in worker.processing)
            if (is_full := stages >= slots) != (address in self._full):
                self._full ^= {address}
                self._scheduler.add_resources(address, {slot: 0 if is_full else slots})
                if not is_full:
                    # Not now, since Dask is in the middle of a transition.
                    asyncio.get_running_loop().call_soon(self._place_waiting_tasks, address)

    def why_none(self, role: str) -> str:
        """Returns the reason that no worker is offered the role, for an error message."""
        facts = [worker.facts for worker in self._workers.values()]
        if not facts:
            return "the cluster has no worker"
        if problem := self.problem():
            return f"a worker of the cluster cannot run jobs: {problem}"
        if not self._offers["cpu"]:
            return "no worker of the cluster is running with the scheduler's versions"
        if self._offers[role]:
            return "every suitable worker of the cluster is paused or retiring"
        reasons = sorted({each["why_no_gpu"] for each in facts} - {None})
        return "no worker of the cluster can use a GPU" + f" ({'; '.join(reasons)})" * bool(reasons)

    def problem(self) -> str | None:
        """Returns the reason that some worker takes no jobs, if there is such a worker."""
        return next(filter(None, (each.facts["problem"] for each in self._workers.values())), None)

    def _best(self, addresses: list[str]) -> list[str]:
        """Leaves out workers that are silent or short of memory, as long as others are not."""
        now, workers = time.monotonic(), self._workers
        heard = [each for each in addresses if now - workers[each].last_heard < _SILENT_SECONDS]
        most = max((workers[each].room for each in heard), default=0)

        def is_outdone(worker: _Worker) -> bool:
            return any(worker.room < need <= most for need in (worker.lacked, _LEAST_ROOM))

        return [each for each in heard if not is_outdone(workers[each])] or addresses

    def _place_waiting_tasks(self, address: str) -> None:
        """Dask by itself looks at the tasks that no worker could take only when a worker joins."""
        scheduler = self._scheduler
        while (worker := scheduler.workers.get(address)) and worker in scheduler.running:
            heads = filter(None, map(self._first_waiting, list(self._waiting)))
            fitting = [task for task in heads if worker in (scheduler.valid_workers(task) or ())]
            if not fitting:
                return
            first = min(fitting, key=lambda task: task.priority or ())
            scheduler.transitions({first.key: "processing"}, f"jfmerge-resources-{time.time()}")
            if first.state == "no-worker":
                return

    def _first_waiting(self, needs: Hashable) -> TaskState | None:
        heap = self._waiting[needs]
        while heap:
            task = self._scheduler.tasks.get(heap[0][-1])
            if task is not None and task.state == "no-worker":
                return task
            heappop(heap)
        del self._waiting[needs]
        return None
