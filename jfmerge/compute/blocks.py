"""Map over blocks, then add: the one pattern that the science is written against.

Blocks are never changed in place, so a lost one can be made again from the steps that made it.
Each step declares its memory (`steps.declares`). `admission.blocks` runs them behind the admission
controller, and `cluster.remote_blocks` as Dask tasks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, TypeVar

from jfmerge.compute.steps import run_step

Block = TypeVar("Block")
Held = TypeVar("Held", covariant=True)
Value = TypeVar("Value")


@dataclass(frozen=True)
class Each:
    """An argument that has its own value for each block."""

    values: Sequence[Any]


def arguments_for(block: int, args: Sequence[Any]) -> list[Any]:
    return [arg.values[block] if isinstance(arg, Each) else arg for arg in args]


class Blocks(Protocol[Held]):
    def __len__(self) -> int: ...

    def first(self) -> Blocks[Held]:
        """The first block alone, for work that needs a device but is done only once."""

    def each(self) -> Each:
        """These blocks as an argument to a step on other blocks."""

    def map(self, step: Callable[..., Value], *args: Any) -> Blocks[Value]:
        """New blocks `step(block, *args)`, which stay where they were made."""

    def collect(self, step: Callable[..., Value], *args: Any) -> list[Value]:
        """`step(block, *args)` of each block, brought here in block order."""

    def shuffle(self) -> Blocks[list[Any]]:
        """Each of n blocks is n parts; new block j is the list of everyone's part j."""


class LocalBlocks(Blocks[Block]):
    """Blocks in this process, with no regard for memory."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def first(self) -> LocalBlocks[Block]:
        return LocalBlocks(self._blocks[:1])

    def each(self) -> Each:
        return Each(self._blocks)

    def map(self, step: Callable[..., Value], *args: Any) -> LocalBlocks[Value]:
        return LocalBlocks(self.collect(step, *args))

    def collect(self, step: Callable[..., Value], *args: Any) -> list[Value]:
        return [
            run_step(step, block, *arguments_for(n, args)) for n, block in enumerate(self._blocks)
        ]

    def shuffle(self) -> LocalBlocks[list[Any]]:
        return LocalBlocks([list(parts) for parts in zip(*self.each().values, strict=True)])


def total(blocks: Blocks[Any], step: Callable[..., Value], *args: Any) -> Value:
    """The sum of a step's results, added in block order."""
    return add_all(blocks.collect(step, *args))


def add_all(values: Sequence[Value]) -> Value:
    """Added in their order. Tuples are added item by item."""
    return reduce(_add, values)


def _add(left: Any, right: Any) -> Any:
    if not isinstance(left, tuple):
        return left + right
    return getattr(left, "_make", tuple)(map(_add, left, right))
