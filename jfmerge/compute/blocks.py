"""Blocks of data and the steps that run on them.

The science maps a step over all blocks and adds up the small results in block order. A step is a
plain function that takes a block, and that declares how much memory it needs. Blocks are never
changed in place, so a lost one can be made again by the steps that made it.

`LocalBlocks` runs steps directly, `admission.AdmittedBlocks` once their memory is there, and
`cluster.remote_blocks` in actors on several workers.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, is_dataclass
from functools import reduce
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from jfmerge.compute.kernel_source import column_types
from jfmerge.compute.threads import serial_blas

Held = TypeVar("Held", covariant=True)
Value = TypeVar("Value")
P = ParamSpec("P")


@dataclass(frozen=True)
class Declaration:
    """What `declares` attaches to a step."""

    allocates: Callable[..., float]
    load: Callable[..., Any] | None
    store: Callable[..., Any] | None


def declares(
    allocates: Callable[..., float],
    *,
    load: Callable[..., Any] | None = None,
    store: Callable[..., Any] | None = None,
) -> Callable[[Callable[P, Value]], Callable[P, Value]]:
    """Returns a decorator that declares a step's memory, so that it is admitted before it
    allocates.

    `allocates(block, *args)` returns the most bytes that the step holds beyond its arguments. The
    arrays that it sees may have only their shape and type. Uploads of the arguments are added for
    it.

    A step leaves files to two functions, which run while other work has the card. `load(block,
    *args)` returns the step's first argument, and `store(result, *args)` takes its result. On the
    CPU the declared bytes must cover these two as well.
    """

    def attach(step: Callable[P, Value]) -> Callable[P, Value]:
        vars(step)["declaration"] = Declaration(allocates, load, store)
        return step

    return attach


def declaration_of(step: Callable[..., Any]) -> Declaration:
    if "declaration" not in vars(step):
        raise TypeError(f"the step {step.__qualname__} does not declare its memory")
    return vars(step)["declaration"]


@serial_blas()
def run_step(step: Callable[..., Value], block: Any, *args: Any) -> Value:
    """Returns the result of a step with its `load` and `store`, without waiting for memory."""
    declared = declaration_of(step)
    result = step(declared.load(block, *args) if declared.load else block, *args)
    return declared.store(result, *args) if declared.store else result


def row_bytes(kind: type[tuple[Any, ...]]) -> int:
    """Returns the bytes of one row of a NamedTuple of columns."""
    return sum(np.dtype(dtype).itemsize for dtype in column_types(kind))


def array_bytes(value: Any) -> int:
    """Returns the bytes of all arrays in a value, looking into tuples, lists, dicts and
    dataclasses.
    """
    if (size := getattr(value, "nbytes", None)) is not None:
        return int(size)
    if isinstance(value, tuple | list):
        return sum(map(array_bytes, value))
    if isinstance(value, dict):
        return sum(map(array_bytes, value.values()))
    return array_bytes(vars(value)) if is_dataclass(value) else 0


@dataclass(frozen=True)
class Each:
    """An argument of a step that has a different value for each block."""

    values: Sequence[Any]


class Blocks(ABC, Generic[Held]):
    """A sequence of blocks, wherever they are held. A subclass decides where the steps run."""

    def __init__(self, blocks: Sequence[Any]) -> None:
        self._blocks = blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def first(self) -> Blocks[Held]:
        """Returns the first block alone, for work that needs a device but is done only once."""
        return self._holding(self._blocks[:1])

    def each(self) -> Each:
        """Returns these blocks as an argument for a step on other blocks, one to one."""
        return Each(self._blocks)

    def for_all(self, count: int) -> Each:
        """Returns the first block as an argument for a step on each of `count` other blocks."""
        return Each([self._blocks[0]] * count)

    def gathered(self) -> Blocks[list[Held]]:
        """Returns one block that is the list of all of these, for a step that joins them."""
        return self._holding([self._listed()])

    def map(self, step: Callable[..., Value], *args: Any) -> Blocks[Value]:
        """Returns the new blocks `step(block, *args)`, which stay where they were made."""
        return self._holding(self._apply(step, self._calls(args), keep=True))

    def collect(self, step: Callable[..., Value], *args: Any) -> list[Value]:
        """Returns `step(block, *args)` for each block, in block order and in this process."""
        return self._apply(step, self._calls(args), keep=False)

    def shuffle(self) -> Blocks[list[Any]]:
        """Given n blocks of n parts each, returns n blocks, the j-th listing every j-th part."""
        return self._holding(self._shuffled())

    @abstractmethod
    def _apply(self, step: Callable[..., Any], calls: list[list[Any]], keep: bool) -> list[Any]:
        """Runs the step on each list of arguments, and returns new blocks if `keep`, or else
        values.
        """

    @abstractmethod
    def _shuffled(self) -> list[Any]: ...

    @abstractmethod
    def _listed(self) -> Any: ...

    def _calls(self, args: Sequence[Any]) -> list[list[Any]]:
        return [
            [block, *(arg.values[n] if isinstance(arg, Each) else arg for arg in args)]
            for n, block in enumerate(self._blocks)
        ]

    def _holding(self, blocks: Sequence[Any]) -> Blocks[Any]:
        other = copy(self)
        other._blocks = blocks
        return other


class LocalBlocks(Blocks[Held]):
    """Blocks in this process, whose steps run without regard for memory."""

    def _apply(self, step: Callable[..., Any], calls: list[list[Any]], keep: bool) -> list[Any]:
        return [run_step(step, *args) for args in calls]

    def _shuffled(self) -> list[Any]:
        return [list(parts) for parts in zip(*self._blocks, strict=True)]

    def _listed(self) -> Any:
        return list(self._blocks)


def total(blocks: Blocks[Any], step: Callable[..., Value], *args: Any) -> Value:
    """Returns the sum of a step's results over the blocks, added in block order."""
    return add_all(blocks.collect(step, *args))


def add_all(values: Sequence[Value]) -> Value:
    """Returns the sum of the values, added in their order. Tuples are added item by item."""
    return reduce(_add, values)


def _add(left: Any, right: Any) -> Any:
    if not isinstance(left, tuple):
        return left + right
    return getattr(left, "_make", tuple)(map(_add, left, right))
