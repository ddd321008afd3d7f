"""The Dask actor that holds one stage's blocks on one worker, and runs the steps on them.

An actor is called directly, without the scheduler, which would take several times as long over a
task for each block and step.
"""

import asyncio
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import inf
from typing import Any
from weakref import WeakValueDictionary

from distributed import Actor, BaseActorFuture, Future

from jfmerge.cluster.block_messages import Message
from jfmerge.cluster.block_orders import BlockId, Call, Drop, Pickled, Send
from jfmerge.cluster.messages import ask
from jfmerge.cluster.worker_plugin import JobWorkerPlugin, this_worker
from jfmerge.compute.admission import run_admitted
from jfmerge.compute.blocks import declares
from jfmerge.compute.claims import Claimant
from jfmerge.compute.controller import controller_of
from jfmerge.compute.device import DeviceName
from jfmerge.errors import JfmergeError, LostWorkerError

POLL_SECONDS = 0.2
# Long enough for another jfmerge process on the card to evict its idle blocks.
_GRACE_SECONDS = 0.9
# An evicted block is read back when it is sent, so an actor sends only this much at a time.
_MOST_BYTES_SENT = 128 << 20
# So much may arrive before the worker's memory is looked at, which delays the sender.
_BYTES_BETWEEN_LOOKS = 16 << 20

LOCAL_ACTORS: "WeakValueDictionary[str, BlockActor]" = WeakValueDictionary()
"""The actors of this process by their keys, for a stage to call its own worker's directly."""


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


class BlockActor:
    """Its methods are coroutines, since Dask runs all other actors' methods on a single thread.

    Each takes one argument, because Dask spends as long on an argument as on the rest of a call.
    """

    def __init__(self, addresses: dict[str, str], device: DeviceName, claimant: Claimant) -> None:
        """`addresses` has the worker of each of the stage's actors by its key, in their order."""
        self._plugin = plugin = this_worker()
        self._device, self._addresses = device, addresses
        self._client = plugin.worker.client
        check = plugin.watch_actor(key := plugin.worker.get_current_task())
        self._claimant = replace(claimant, check=check, on_crowded=MoveIfCrowded(plugin, device))
        self._actors: list[Actor] = []
        self._futures: list[Future[Any]] = []
        self._blocks: dict[BlockId, Any] = {}
        self._arrived = threading.Condition()
        self._sending: deque[tuple[int, int, BaseActorFuture[None]]] = deque()
        self._thread, self._rounds = ThreadPoolExecutor(1, "jfmerge-blocks"), 0
        self._bytes_arrived = 0
        LOCAL_ACTORS[str(key)] = self

    async def carry_out(self, message: Message) -> Message:
        """Returns the results that go back to the stage, or else the first error.

        The message has the number of earlier messages, and the orders.
        """
        # All of the actors exist by now. One whose future looked unfinished would wait for that
        # instead of reporting a broken connection.
        if not self._actors:
            self._futures = [Future(key, self._client, "memory") for key in self._addresses]  # type: ignore[arg-type]
            with self._client.as_current():
                self._actors = [
                    Actor(BlockActor, address, key, self._plugin.worker)
                    for key, address in self._addresses.items()
                ]
        work = self._thread.submit(self._carry_out, message)
        return await asyncio.wrap_future(work)

    async def receive(self, block: Message) -> None:
        """Takes a block from another actor, and answers once there is room for another."""
        assert block.name is not None
        with self._arrived:
            self._blocks[block.name] = block.value()
            self._arrived.notify()
        self._bytes_arrived += block.nbytes
        # A GPU's blocks arrive in host memory, as if they had been evicted.
        if self._device == "cpu" and self._bytes_arrived >= _BYTES_BETWEEN_LOOKS:
            size, self._bytes_arrived = block.nbytes, 0
            await asyncio.to_thread(self._step, _receive_block, [size], False)

    def _carry_out(self, message: Message) -> Message:
        try:
            rounds_before, orders = message.value()
            # Dask makes an empty actor, if a lost worker comes back at the same address.
            if rounds_before != self._rounds:
                raise LostWorkerError(f"the worker {self._plugin.worker.address} was restarted")
            self._rounds += 1
            results = []
            for order in orders:
                if isinstance(order, Drop):
                    del self._blocks[order.block]
                elif isinstance(order, Send):
                    self._send(order)
                elif order.result is None:
                    results.append(self._call(order))
                else:
                    self._blocks[order.result] = self._call(order)
            self._wait_until_sent()
            return Message(results, trim=True)
        except Exception as error:
            if not isinstance(error, JfmergeError):
                error.add_note(f"On {self._plugin.worker.address}:\n{traceback.format_exc()}")
            self._blocks.clear()
            self._plugin.restart_if_gpu_is_lost()
            return Message(error.with_traceback(None))

    def _call(self, call: Call) -> Any:
        args = [self._block(arg) if isinstance(arg, BlockId) else arg for arg in call.args]
        if not call.is_step:
            return call.function(*args)
        args = [pickle.loads(arg.content) if isinstance(arg, Pickled) else arg for arg in args]
        return self._step(call.function, args, call.result is not None)

    def _step(self, step: Callable[..., Any], args: list[Any], keep: bool) -> Any:
        return run_admitted(controller_of(self._device), self._claimant, step, args, keep)

    def _send(self, order: Send) -> None:
        self._wait_until_sent(but_bytes=_MOST_BYTES_SENT)
        message = Message(self._block(order.block), order.block)
        sending = self._actors[order.worker].receive(message)
        self._sending.append((order.worker, message.nbytes, sending))

    def _block(self, name: BlockId) -> Any:
        """Returns a block, after waiting for it if another worker sends it."""
        while True:
            with self._arrived:
                if self._arrived.wait_for(lambda: name in self._blocks, POLL_SECONDS):
                    return self._blocks[name]
            self._claimant.check()
            while self._sending and self._first_has_arrived(POLL_SECONDS / 100):
                pass

    def _wait_until_sent(self, but_bytes: int = 0) -> None:
        """This cannot deadlock, since a block is received whatever its worker's orders wait for."""
        while sum(size for _, size, _ in self._sending) > but_bytes:
            if not self._first_has_arrived(POLL_SECONDS):
                self._claimant.check()

    def _first_has_arrived(self, seconds: float) -> bool:
        """Waits for the earliest block that is on its way. Raises if it cannot be delivered."""
        worker, _, sending = self._sending[0]
        try:
            sending.result(seconds)
        except TimeoutError:
            return False
        except OSError as error:
            address = [*self._addresses.values()][worker]
            raise LostWorkerError(f"lost contact with {address}") from error
        self._sending.popleft()
        return True


@declares(lambda size: size)
def _receive_block(size: int) -> None:
    """Does nothing. Its admission evicts idle blocks until the next block of this size fits."""
