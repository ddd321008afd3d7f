"""The blocks of a large job on several workers, as the stage that drives them sees them.

Each worker has an actor for the stage (`block_actor`). A `map` or a shuffle is only noted, and goes
out with the next `collect`, as one message to each worker. If a worker is lost, new actors on the
workers that are left make the blocks again.

A job of one block, or on one worker, runs its steps in the stage's own thread.
"""

import asyncio
import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count, starmap
from typing import Any, TypeVar

from dask.base import annotate
from distributed import Actor, Future, get_client, secede, wait

from jfmerge.cluster.block_actor import LOCAL_ACTORS, POLL_SECONDS, BlockActor
from jfmerge.cluster.block_messages import Message
from jfmerge.cluster.block_orders import (
    BlockId,
    Call,
    Drop,
    Event,
    Pickled,
    Planner,
    history_of_live_blocks,
)
from jfmerge.cluster.messages import SPAN, ask, cluster_faults, tell
from jfmerge.cluster.worker_plugin import JobWorkerPlugin
from jfmerge.compute.blocks import Blocks
from jfmerge.compute.buffers import Resident
from jfmerge.compute.claims import Claimant
from jfmerge.compute.device import DeviceName
from jfmerge.errors import LostWorkerError
from jfmerge.pipeline.context import Executor
from jfmerge.pipeline.output.log import stamped
from jfmerge.records.reflections import MemorySource

Value = TypeVar("Value")

# Added to a job's priority. A worker starts tasks strictly by priority, so an actor behind a stage
# that waits for a slot would keep the stage that has the slot from ever finishing.
_ACTOR_PRIORITY = 1e14
_MOST_LOSSES_IN_A_STEP = 3
_EVENTS_BEFORE_PRUNING = 1000


class WorkerExecutor(Executor):
    """The executor of a stage that runs as a Dask task."""

    def __init__(
        self,
        plugin: JobWorkerPlugin,
        claimant: Claimant,
        device: DeviceName,
        peers: int,
        priority: float,
        log: Callable[[str], None],
    ) -> None:
        """`peers` counts the workers that are offered the stage's role, this one included."""
        super().__init__(device, claimant)
        self.workers, self.place = peers, f"on {peers} Dask worker{'s' * (peers > 1)}"
        self.plugin, self.priority, self.log = plugin, priority, log
        self._driver: _Driver | None = None

    @property
    def is_in_demand(self) -> bool:
        return self.device == "gpu" and len(self.plugin.stages) > 1

    def blocks(self, items: Sequence[Value], shared: object = None) -> Blocks[Value]:
        if min(len(items), self.workers) < 2:
            return super().blocks(items)
        if self._driver is None:
            tell(self.plugin.worker, "shares_blocks", job=self.claimant.job)
            # As `worker_client` does, but without waiting for a free thread afterwards.
            secede()
            self._driver = _Driver(self, len(items))
        if isinstance(shared, MemorySource):
            self._driver.share(shared)
        return RemoteBlocks(self._driver, items)

    def close(self) -> None:
        """Frees the blocks now. Tracebacks would keep them until the next garbage collection."""
        if self._driver is not None:
            self._driver.dismiss_actors()


class RemoteBlocks(Blocks[Value]):
    """Blocks that actors hold."""

    def __init__(self, driver: "_Driver", blocks: Sequence[Any]) -> None:
        """Each block is a `_Handle`, or a small value that travels with the first step."""
        super().__init__(blocks)
        self._driver = driver

    def _apply(self, step: Callable[..., Any], calls: list[list[Any]], keep: bool) -> list[Any]:
        calls = self._driver.pickled(calls)
        if keep:
            return self._driver.make(step, enumerate(calls), is_step=True)
        return self._driver.collect(step, calls)

    def _shuffled(self) -> list[Any]:
        # Each part is taken out where its block lies, so only the part travels.
        size, make = len(self), self._driver.make
        pairs = ((m, (block, n)) for n in range(size) for m, block in enumerate(self._blocks))
        parts = make(Resident.part, pairs)
        return make(Resident.listed, ((n, parts[n * size : (n + 1) * size]) for n in range(size)))

    def _listed(self) -> Any:
        return self._driver.make(Resident.listed, [(0, self._blocks)])[0]


class _Handle:
    """A block that is dropped when the stage no longer refers to it."""

    def __init__(self, name: BlockId, dropped: deque[Drop]) -> None:
        self.name, self._dropped = name, dropped

    def __del__(self) -> None:
        # This may run in any thread and at any time, so it takes no lock.
        self._dropped.append(Drop(self.name))


class _Driver:
    """Notes all that a stage does with its blocks, and has actors carry it out."""

    def __init__(self, executor: WorkerExecutor, most_workers: int) -> None:
        self._executor, self._most_workers = executor, most_workers
        self._client = get_client()
        self._history: list[Event] = []
        self._events: list[Event] = []
        """What the stage has done since the last `collect`."""
        self._longest_history = _EVENTS_BEFORE_PRUNING
        self._dropped: deque[Drop] = deque()
        self._shared: dict[int, _Handle] = {}
        self._shared_values: list[object] = []
        self._numbers, self._lock = count(), threading.RLock()
        self._actors: _Actors | None = None

    def share(self, value: object) -> None:
        """Sends a large argument to each worker once, instead of with every step that takes it."""
        # Another object could take the id of one that has been freed.
        self._shared_values.append(value)
        (self._shared[id(value)],) = self.make(_itself, [(0, [value])])

    def pickled(self, calls: Sequence[Sequence[Any]]) -> list[list[Any]]:
        """Returns a step's arguments with all but the blocks pickled, each of them once.

        The stage may change an array before the step runs, or runs again.
        """
        known: dict[int, _Handle | Pickled] = {**self._shared}
        for arg in (arg for args in calls for arg in args if id(arg) not in known):
            is_block = isinstance(arg, _Handle)
            known[id(arg)] = arg if is_block else Pickled(pickle.PickleBuffer(pickle.dumps(arg, 5)))
        return [[known[id(arg)] for arg in args] for args in calls]

    def make(
        self,
        function: Callable[..., Any],
        placed_args: Iterable[tuple[int, Sequence[Any]]],
        is_step: bool = False,
    ) -> list[_Handle]:
        """Returns a new block for each position and its arguments. Nothing runs yet."""
        with self._lock:
            self._note_drops()
            calls = [
                Call(function, _named(args), position, BlockId(next(self._numbers)), is_step)
                for position, args in placed_args
            ]
            self._events.append(calls)
        return [_Handle(call.result, self._dropped) for call in calls if call.result]

    def collect(self, step: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Returns the step's result for each list of arguments. Raises the first error."""
        self._executor.claimant.check()
        calls = [Call(step, _named(args), n, None, True) for n, args in enumerate(arguments)]
        with self._lock:
            self._note_drops()
            for _ in range(_MOST_LOSSES_IN_A_STEP):
                try:
                    return self._run(calls)
                except LostWorkerError as error:
                    # It is this worker's own loss, if the check raises.
                    self._executor.claimant.check()
                    self._executor.log(stamped(f"making the blocks again: {error}"))
                    # The scheduler needs a moment to miss a worker that has died.
                    time.sleep(POLL_SECONDS)
        raise LostWorkerError(f"workers kept dying in {step.__name__.strip('_')}")

    def dismiss_actors(self) -> None:
        actors, self._actors = self._actors, None
        if actors is not None:
            actors.dismiss()

    def _run(self, calls: list[Call]) -> list[Any]:
        try:
            with cluster_faults():
                events = self._events
                if self._actors is None:
                    self._actors = _Actors(self._executor, self._workers())
                    self._actors.wait_until_started()
                    events = self._history + events
                results = self._actors.run(events, calls)
        except BaseException:
            # They have carried out some of their orders, and nobody knows which.
            self.dismiss_actors()
            raise
        self._history += self._events
        self._events = []
        # A search has many steps, and each event holds its arguments.
        if len(self._history) > self._longest_history:
            self._history = history_of_live_blocks(self._history)
            self._longest_history = 2 * len(self._history) + _EVENTS_BEFORE_PRUNING
        return results

    def _workers(self) -> list[str]:
        where = {"address": self._executor.plugin.worker.address, "device": self._executor.device}
        if not (addresses := ask(self._client, "peers", **where)):
            raise LostWorkerError("no worker is left for the job's blocks")
        return list(addresses[: self._most_workers])

    def _note_drops(self) -> None:
        while self._dropped:
            self._events.append(self._dropped.popleft())


class _Actors:
    """One actor on each of some workers. They are of no more use once one of them has failed."""

    def __init__(self, executor: WorkerExecutor, addresses: Sequence[str]) -> None:
        self._client, self._check = get_client(), executor.claimant.check
        claimant = Claimant(executor.claimant.job, executor.claimant.limits)
        # Dask would answer an equal key with an old actor.
        self._addresses = {f"blocks-{claimant.job}-{uuid.uuid4().hex}": each for each in addresses}
        with annotate(span=SPAN):
            self._futures: list[Future[Any]] = [
                self._client.submit(
                    BlockActor,
                    self._addresses,
                    executor.device,
                    claimant,
                    actor=True,
                    key=key,
                    workers=[address],
                    priority=executor.priority + _ACTOR_PRIORITY,
                )
                for key, address in self._addresses.items()
            ]
        self._actors = [Actor(BlockActor, address, key) for key, address in self._addresses.items()]
        self._planner, self._own_address = Planner(len(addresses)), executor.plugin.worker.address
        self._rounds = [0] * len(addresses)

    def wait_until_started(self) -> None:
        async def start() -> None:
            with self._client.as_current():
                await self._all([wait(self._futures)])
            if not all(future.status == "finished" for future in self._futures):
                raise LostWorkerError("a worker could not take the job's blocks")

        self._client.sync(start)

    def run(self, events: Sequence[Event], calls: list[Call]) -> list[Any]:
        """Carries out the events, and returns the results of the calls after them."""
        orders = self._planner.orders([*events, calls])
        # The first worker is the stage's own, whose steps would hold up the messages to the others.
        busy = {
            worker: Message((self._rounds[worker], own))
            for worker, own in reversed(list(enumerate(orders)))
            if own
        }

        async def carry_out() -> list[list[Any]]:
            return await self._all(starmap(self._results, busy.items()))

        answers = zip(busy, self._client.sync(carry_out), strict=True)
        results = {worker: iter(answer) for worker, answer in answers}
        return [next(results[call.position % len(orders)]) for call in calls]

    def dismiss(self) -> None:
        with suppress(LostWorkerError), cluster_faults():
            self._client.cancel(self._futures)

    async def _results(self, worker: int, orders: Message) -> list[Any]:
        key, address = [*self._addresses.items()][worker]
        lost = f"lost contact with {address}"
        if self._futures[worker].status != "finished":
            raise LostWorkerError(lost)
        actor: Any = self._actors[worker]
        if address == self._own_address:
            actor = LOCAL_ACTORS.get(key, actor)
            # The calls to the other workers leave within two turns of the event loop.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        try:
            answer: Message = await actor.carry_out(orders)
        except OSError as error:
            raise LostWorkerError(lost) from error
        if answer.is_error:
            raise answer.value()
        self._rounds[worker] += 1
        # Unpickled here, while the other workers' answers are still on their way.
        return list(answer.value())

    async def _all(self, awaitables: Iterable[Awaitable[Value]]) -> list[Value]:
        """Returns the results. Raises the first error, or if a worker or the job has ended."""
        tasks = [asyncio.ensure_future(each) for each in awaitables]
        together = asyncio.gather(*tasks)
        try:
            while not (await asyncio.wait([together], timeout=POLL_SECONDS))[0]:
                self._check()
                if gone := set(self._addresses.values()) - set(await self._client.nthreads()):
                    raise LostWorkerError(f"the worker {min(gone)} died or retired")
                if any(future.status not in ("pending", "finished") for future in self._futures):
                    raise LostWorkerError("the cluster lost some of the job's blocks")
            return together.result()
        finally:
            together.cancel()
            for task in tasks:
                task.cancel()


def _named(args: Sequence[Any]) -> list[Any]:
    return [arg.name if isinstance(arg, _Handle) else arg for arg in args]


def _itself(value: Value) -> Value:
    return value
