"""Turns the steps of a job into a list of orders for each of the workers that hold its blocks.

A step's call on block n runs on worker n modulo the number of workers, and its result stays there.
All the lists follow one sequence of steps, so workers never wait for each other in a circle.
"""

from collections.abc import Callable, Sequence
from pickle import PickleBuffer
from typing import Any, NamedTuple


class BlockId(NamedTuple):
    """Stands for a block among the arguments of a call."""

    number: int


class Pickled(NamedTuple):
    """Any other argument of a step, as it was when the stage named the step."""

    content: PickleBuffer
    """Unlike bytes, it is not copied into the message for each worker."""


class Call(NamedTuple):
    """Calls a function, once the blocks among its arguments are on the worker."""

    function: Callable[..., Any]
    args: Sequence[Any]
    position: int
    """The place of its block in the sequence of blocks, which decides the worker."""
    result: BlockId | None
    """None for a result that goes back to the stage."""
    is_step: bool
    """Whether it waits for its memory. The other functions only rearrange blocks."""

    @property
    def needs(self) -> list[BlockId]:
        return [arg for arg in self.args if isinstance(arg, BlockId)]


class Send(NamedTuple):
    """Gives another worker a copy of a block."""

    block: BlockId
    worker: int


class Drop(NamedTuple):
    """Frees a block."""

    block: BlockId


Order = Call | Send | Drop
Event = list[Call] | Drop
"""What a stage has done: a step on some blocks, or letting go of a block."""


class Planner:
    """Knows which workers have which blocks, if they carry out all the orders that it gives."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._holders: dict[BlockId, list[int]] = {}

    def orders(self, events: Sequence[Event]) -> list[list[Order]]:
        """Returns each worker's orders for the events that follow those of the last call."""
        orders: list[list[Order]] = [[] for _ in range(self._workers)]
        for event in _without_unused_calls(events):
            if isinstance(event, Drop):
                for worker in self._holders.pop(event.block, ()):
                    orders[worker].append(event)
                continue
            # Every worker sends before it waits, or they would take turns.
            for call in event:
                worker = call.position % self._workers
                for block in call.needs:
                    if worker not in (holders := self._holders[block]):
                        orders[holders[0]].append(Send(block, worker))
                        holders.append(worker)
            for call in event:
                orders[worker := call.position % self._workers].append(call)
                if call.result is not None:
                    self._holders[call.result] = [worker]
        return orders


def _without_unused_calls(events: Sequence[Event]) -> list[Event]:
    """Leaves out the calls whose blocks are dropped before anything that is kept has used them."""
    unused: set[BlockId] = set()
    kept: list[Event] = []
    for event in reversed(events):
        if isinstance(event, Drop):
            unused.add(event.block)
            kept.append(event)
        else:
            kept.append(calls := [call for call in event if call.result not in unused])
            unused.difference_update(*(call.needs for call in calls))
    return kept[::-1]


def history_of_live_blocks(events: Sequence[Event]) -> list[Event]:
    """Returns those of all a stage's events that new actors would have to repeat."""
    kept = _without_unused_calls(events)
    made = {call.result for event in kept if not isinstance(event, Drop) for call in event}
    return [event for event in kept if (event.block in made if isinstance(event, Drop) else event)]
