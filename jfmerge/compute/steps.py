"""A step on a block declares its memory, so that it can be admitted before it allocates."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jfmerge.compute.arguments import column_types
from jfmerge.compute.threads import serial_blas

P = ParamSpec("P")
Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Declaration:
    allocates: Callable[..., float]
    load: Callable[..., Any] | None
    store: Callable[..., Any] | None


def declares(
    allocates: Callable[..., float],
    *,
    load: Callable[..., Any] | None = None,
    store: Callable[..., Any] | None = None,
) -> Callable[[Callable[P, Value]], Callable[P, Value]]:
    """`allocates(block, *args)` gives the most bytes that the step holds beyond its arguments.

    It may see arrays that have only their shape and type. Uploads of the arguments are counted for
    it. Files are left to two functions, which run while other work has the card:
    `load(block, *args)` gives the step its first argument, and `store(result, *args)` takes its
    result. On the CPU the bytes declared must cover them too.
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
    """The step with its files, and without admission."""
    declared = declaration_of(step)
    result = step(declared.load(block, *args) if declared.load else block, *args)
    return declared.store(result, *args) if declared.store else result


def row_bytes(kind: type[tuple[Any, ...]]) -> int:
    """Of one row of a NamedTuple of columns."""
    return sum(np.dtype(dtype).itemsize for dtype in column_types(kind))


def array_bytes(value: Any) -> int:
    """Of the arrays in tuples, lists, dictionaries and dataclasses."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return sum(map(array_bytes, value))
    return int(getattr(value, "nbytes", 0))
