"""Kernels: inner loops that are written once, as functions of an index, and run on either device.

A kernel's body may use arithmetic, `if`, `for`, `while`, tuples, other plain functions, numeric
constants and the names in `kernel_source.MATH_FUNCTIONS`. Its annotations are its compiled
signature: `int`, `float`, an array type from `records.arrays` (of one dimension, with `.size`), or
a NamedTuple of those.

Inside a body, `float()` and `int()` widen to 64 bits. Wrap every array element in one of them
before keeping it in a variable, because on the GPU a variable keeps the type of its first value.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec

from numpy.typing import NDArray

from jfmerge.compute.kernel_source import KernelSource, float_bits
from jfmerge.records.arrays import F32, F64, I32, I64

if TYPE_CHECKING:
    from jfmerge.compute.device import Device, Grouping

P = ParamSpec("P")

# So many rows take about as long as a read from memory.
_AHEAD = 48

KERNELS: list[KernelSource] = []
"""Every kernel that has been imported."""


class ItemKernel(Generic[P]):
    """Decorates a body that is called as `body(i, ...)` for each item i, in parallel.

    No two items may write the same element. Run it as `kernel(device, items, ...)`.
    """

    def __init__(self, body: Callable[Concatenate[int, P], None]) -> None:
        self.source = KernelSource(body)
        KERNELS.append(self.source)

    def __call__(self, device: Device, items: int, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if items > 0:
            device.run_items(self.source, int(items), args)


class LongItemKernel(ItemKernel[P]):
    """An `ItemKernel` whose items each run a long loop, so that 16 are worth a CPU thread."""

    def __init__(self, body: Callable[Concatenate[int, P], None]) -> None:
        super().__init__(body)
        self.source.items_per_task = 16


class HeavyItemKernel(ItemKernel[P]):
    """An `ItemKernel` whose items each take so long that a CPU thread is worth using for one."""

    def __init__(self, body: Callable[Concatenate[int, P], None]) -> None:
        super().__init__(body)
        self.source.items_per_task = 1


class SumKernel(Generic[P]):
    """Decorates a body that returns a tuple of floats for row i, to be summed over each key's rows.

    The order of addition is fixed. Run it as `kernel(grouping, ...)`.
    """

    def __init__(self, body: Callable[Concatenate[int, P], tuple[float, ...]]) -> None:
        self.source = KernelSource(body)
        KERNELS.append(self.source)

    def __call__(self, grouping: Grouping, /, *args: P.args, **kwargs: P.kwargs) -> F64:
        """Returns the sums, of shape (terms, keys), in host memory."""
        sums = grouping.device.download(self.on_device(grouping, *args, **kwargs))
        return sums.reshape(grouping.keys, self.source.terms).T

    def on_device(self, grouping: Grouping, /, *args: P.args, **kwargs: P.kwargs) -> F64:
        """Returns the sums on the device, without waiting for them: [key × terms + term]."""
        return grouping.device.run_sums(self.source, grouping, args)


class CountKernel(Generic[P]):
    """Decorates a body that returns the cell of a histogram for row i, or −1 to leave it out.

    Run it as `kernel(device, rows, cells, ...)`.
    """

    def __init__(self, body: Callable[Concatenate[int, P], int]) -> None:
        self.source = KernelSource(body)
        KERNELS.append(self.source)

    def __call__(
        self, device: Device, rows: int, cells: int, /, *args: P.args, **kwargs: P.kwargs
    ) -> I64:
        """Returns the number of rows in each cell, in host memory."""
        return device.download(device.run_counts(self.source, int(rows), int(cells), args))


def value_or(column: F32, i: int, fallback: float) -> float:
    """For kernels: returns element i of an optional column, or `fallback` if it is empty."""
    if column.size == 0:
        return fallback
    return float(column[i])


def prefetch(column: NDArray[Any], i: int) -> None:
    """For kernels: asks a CPU to fetch element i, which need not exist. A GPU does nothing."""


def row_ahead(rows: I32, at: int) -> int:
    """For kernels that go through `rows` in order: returns the one that is worth prefetching."""
    return int(rows[min(at + _AHEAD, int(rows.size) - 1)])


def binary_exponent(value: float) -> int:
    """For kernels: returns ⌊log₂ |value|⌋ without a logarithm. It is −1023 for 0, and 1024 for
    infinity and NaN.
    """
    return ((float_bits(value) >> 52) & 0x7FF) - 1023


def mix_hash(state: int, value: int) -> int:
    """For kernels: returns a 32-bit hash of a hash and a value. Products stay below 2⁶³."""
    mixed = ((state ^ value) + 0x3C6EF372) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return mixed ^ (mixed >> 16)
