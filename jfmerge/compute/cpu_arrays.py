"""Copying, gathering and scanning long arrays on all the CPU's threads.

A kernel here serves every type of element, since each kernel more is one more to compile. All
results are exact, so they do not depend on how the arrays are divided.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import CountKernel, HeavyItemKernel, ItemKernel
from jfmerge.compute.threads import thread_count
from jfmerge.records.arrays import I16, I32, I64, U8

# For less than this, NumPy on one thread has finished before a kernel has begun.
_LEAST_ELEMENTS = 1 << 15
_LEAST_BYTES = 1 << 18
_ELEMENTS_PER_PART = 1 << 12
_PARTS_PER_THREAD = 4

_TYPES = {np.dtype(code) for code in ("?", "u1", "i2", "i4", "i8", "f4", "f8")}


class _Bits(NamedTuple):
    """An array's elements as integers of the same width. The other three fields are empty."""

    one: U8
    two: I16
    four: I32
    eight: I64


_NO_BITS = _Bits(*(np.empty(0, kind) for kind in ("u1", "i2", "i4", "i8")))


def suits(array: NDArray[Any]) -> bool:
    """Returns whether an array is long enough for these kernels, and of a kind that they take."""
    return array.size >= _LEAST_ELEMENTS and _is_plain(array)


def _is_plain(array: NDArray[Any]) -> bool:
    return array.dtype in _TYPES and array.strides == (array.itemsize,)


def _bits(array: NDArray[Any]) -> _Bits:
    fields: list[Any] = list(_NO_BITS)
    place = array.itemsize.bit_length() - 1
    fields[place] = array.view(fields[place].dtype)
    return _Bits._make(fields)


def _magnitude_bits(array: NDArray[Any]) -> int:
    """Returns the mask of a float's bits without its sign, or 0 for whole numbers."""
    return (1 << (8 * array.itemsize - 1)) - 1 if array.dtype.kind == "f" else 0


def _part_count(size: int) -> int:
    return max(min(size // _ELEMENTS_PER_PART, _PARTS_PER_THREAD * thread_count()), 1)


def _element(values: _Bits, i: int) -> int:
    if values.eight.size > 0:
        return int(values.eight[i])
    if values.four.size > 0:
        return int(values.four[i])
    if values.two.size > 0:
        return int(values.two[i])
    return int(values.one[i])


def clear(device: Device, array: NDArray[Any]) -> None:
    if array.nbytes < _LEAST_BYTES:
        array.fill(0)
    else:
        _copy(device, _NO_BITS.one, array.reshape(-1))


def joined(device: Device, pieces: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Returns the pieces concatenated and flattened."""
    kind = np.result_type(*{piece.dtype for piece in pieces})
    whole, start = device.empty(sum(piece.size for piece in pieces), kind), 0
    for piece in pieces:
        target = whole[start : (start := start + piece.size)]
        if piece.nbytes >= _LEAST_BYTES and piece.dtype == kind and _is_plain(piece):
            _copy(device, piece.view(np.uint8), target)
        else:
            target[:] = piece.reshape(-1)
    return whole


def _copy(device: Device, source: U8, target: NDArray[Any]) -> None:
    parts = _part_count(target.nbytes // 16)
    _copy_bytes(device, parts, parts, source, target.view(np.uint8))


@HeavyItemKernel
def _copy_bytes(part: int, parts: int, source: U8, target: U8) -> None:
    """Without a source it writes zeros."""
    start, stop = target.size * part // parts, target.size * (part + 1) // parts
    if source.size > 0:
        for i in range(start, stop):
            target[i] = source[i]
    else:
        for i in range(start, stop):
            target[i] = 0


def gathered(device: Device, column: NDArray[Any], rows: I32) -> NDArray[Any]:
    """Returns `column.take(rows)`."""
    if not (suits(rows) and rows.dtype == np.int32 and _is_plain(column)):
        return column.take(rows)
    taken, parts = device.empty(len(rows), column.dtype), _part_count(len(rows))
    strays = np.zeros(parts, np.int64)
    _gather(device, parts, rows, _bits(column), _bits(taken), strays)
    if strays.any():
        raise IndexError(f"a row is out of bounds for a column of {len(column)}")
    return taken


def _gather_range(
    start: int, stop: int, rows: I32, column: NDArray[Any], taken: NDArray[Any]
) -> int:
    strays = 0
    for i in range(start, stop):
        row = int(rows[i])
        if row < 0:
            row += column.size
        if row >= 0 and row < column.size:
            taken[i] = column[row]
        else:
            strays += 1
    return strays


@HeavyItemKernel
def _gather(part: int, rows: I32, column: _Bits, taken: _Bits, strays: I64) -> None:
    start, stop = rows.size * part // strays.size, rows.size * (part + 1) // strays.size
    if taken.eight.size > 0:
        strays[part] = _gather_range(start, stop, rows, column.eight, taken.eight)
    elif taken.four.size > 0:
        strays[part] = _gather_range(start, stop, rows, column.four, taken.four)
    elif taken.two.size > 0:
        strays[part] = _gather_range(start, stop, rows, column.two, taken.two)
    else:
        strays[part] = _gather_range(start, stop, rows, column.one, taken.one)


class _Flags(NamedTuple):
    values: _Bits
    size: int
    mask: int
    """The bits of a value that count, which leaves out the sign of −0.0."""
    runs: int
    """Whether a value is compared with the one before it, and not with 0."""


def flagged(device: Device, values: NDArray[Any], runs: bool) -> I32:
    """Returns the positions of the values that are not 0 or begin a run, and then the size."""
    flags = _Flags(_bits(values), len(values), _magnitude_bits(values) or -1, runs)
    parts = _part_count(len(values))
    before = np.zeros(parts + 1, np.int64)
    _count_flags(device, parts, flags, before[1:])
    positions = device.empty(int(before.cumsum(out=before)[-1]) + 1, np.int32)
    _list_flags(device, parts, flags, before, positions)
    positions[-1] = len(values)
    return positions


def _flag(flags: _Flags, i: int) -> int:
    """Row 0 always begins a run, and is left to the caller then."""
    value = _element(flags.values, i) & flags.mask
    if flags.runs > 0:
        return int(value != _element(flags.values, i - 1))
    return int(value != 0)


@HeavyItemKernel
def _count_flags(part: int, flags: _Flags, counts: I64) -> None:
    count = flags.runs * int(part == 0)
    start, stop = flags.size * part // counts.size, flags.size * (part + 1) // counts.size
    for i in range(start + count, stop):
        count += _flag(flags, i)
    counts[part] = count


@HeavyItemKernel
def _list_flags(part: int, flags: _Flags, before: I64, positions: I32) -> None:
    i = flags.size * part // (before.size - 1)
    place, end = int(before[part]), int(before[part + 1])
    if part == 0 and flags.runs > 0:
        positions[0] = 0
        place += 1
        i += 1
    # Every position is written, and stays if it is flagged. A branch would be mispredicted.
    while place < end:
        positions[place] = i
        place += _flag(flags, i)
        i += 1


def sums_before(device: Device, counts: NDArray[Any]) -> I32:
    """Returns the result of `Device.cumsum`."""
    parts, bits = _part_count(len(counts)), _bits(counts)
    before, sums = np.zeros(parts + 1, np.int64), device.empty(len(counts) + 1, np.int32)
    _add_up(device, parts, bits, len(counts), before[1:], _NO_BITS.four)
    _add_up(device, parts, bits, len(counts), before.cumsum()[:-1], sums[1:])
    sums[0] = 0
    return sums


@HeavyItemKernel
def _add_up(part: int, counts: _Bits, size: int, totals: I64, sums: I32) -> None:
    total = int(totals[part])
    for i in range(size * part // totals.size, size * (part + 1) // totals.size):
        total += _element(counts, i)
        if sums.size > 0:
            sums[i] = total
    totals[part] = total


def extremes(device: Device, values: NDArray[Any]) -> tuple[Any, Any]:
    parts, bits, mask = _part_count(len(values)), _bits(values), _magnitude_bits(values)
    found = np.empty(2 * parts, np.int64)
    _find_extremes(device, parts, bits, len(values), mask, found)
    ends = [_ordered(int(each), mask) for each in (found.min(), found.max())]
    width = _NO_BITS[values.itemsize.bit_length() - 1].dtype
    least, greatest = np.array(ends, width).view(values.dtype).tolist()
    return least, greatest


def _ordered(bits: int, magnitude: int) -> int:
    """Turns a float's bits into an integer that has the same order, and back."""
    return bits ^ ((bits >> 63) & magnitude)


@HeavyItemKernel
def _find_extremes(part: int, values: _Bits, size: int, magnitude: int, found: I64) -> None:
    parts = found.size // 2
    least = _ordered(_element(values, 0), magnitude)
    greatest = least
    for i in range(size * part // parts, size * (part + 1) // parts):
        value = _ordered(_element(values, i), magnitude)
        least = min(least, value)
        greatest = max(greatest, value)
    found[2 * part] = least
    found[2 * part + 1] = greatest


def histogram(device: Device, values: NDArray[Any], count: int) -> I64:
    return _count_values(device, len(values), count, _bits(values))


@CountKernel
def _count_values(i: int, values: _Bits) -> int:
    """The CPU's loop leaves out the cells that a histogram does not have."""
    return _element(values, i)


def distinct(device: Device, keys: I64) -> tuple[I64, I32]:
    """Returns the result of `Device.unique`."""
    order = device.sort_order(keys)
    starts = device.run_starts(ordered := gathered(device, keys, order))
    values = gathered(device, ordered, starts[:-1])
    del ordered
    position = device.empty(len(keys), np.int32)
    _number_runs(device, len(values), order, starts, position)
    return values, position


@ItemKernel
def _number_runs(run: int, order: I32, starts: I32, position: I32) -> None:
    for at in range(int(starts[run]), int(starts[run + 1])):
        position[order[at]] = run
