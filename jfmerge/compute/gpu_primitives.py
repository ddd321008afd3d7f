"""The GPU's gathers, groupings, selections, histograms and final sums, each as a launch or two.

CuPy has them all, but as several operations, and each costs the host more than the card.
"""

import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import F64, I32, I64

BLOCK_THREADS = 128
# As in the struct `Columns`.
_COLUMNS_AT_ONCE = 24
_ROWS_PER_THREAD = 16
_TILE_THREADS, _MOST_TILES = 256, 1024
# As in `gram_tiles`.
_GRAM_THREADS, _GRAM_TILE = 256, 64

SOURCE = Path(__file__).with_suffix(".cu").read_text(encoding="utf-8")


def gather(columns: Sequence[NDArray[Any]], rows: I32) -> list[NDArray[Any]]:
    """Returns these rows of each column. A column's elements have 1, 2, 4 or 8 bytes."""
    if rows.dtype != np.int32 or any(each.itemsize > 8 or each.ndim != 1 for each in columns):
        raise TypeError("a gather takes 1-D columns of plain numbers, and int32 rows")
    rows, count = cupy.ascontiguousarray(rows), len(rows)
    if count and any(len(each) == 0 for each in columns):
        raise IndexError("rows cannot be taken from an empty column")
    taken = [cupy.ndarray(count, each.dtype) for each in columns]
    for first in range(0, len(columns) if count else 0, _COLUMNS_AT_ONCE):
        own = [cupy.ascontiguousarray(each) for each in columns[first : first + _COLUMNS_AT_ONCE]]
        pairs = zip(own, taken[first:], strict=False)
        words = b"".join([struct.pack("QQq", a.data.ptr, b.data.ptr, a.itemsize) for a, b in pairs])
        described = by_value(words.ljust(24 * _COLUMNS_AT_ONCE, b"\0"))
        _kernel("gather")((blocks_for(count), len(own)), (BLOCK_THREADS,), (count, rows, described))
    return taken


def sorted_by_key(keys: I32, count: int) -> tuple[I32, I32]:
    """Returns the rows in the order of their keys, and the (count + 1,) starts of the keys."""
    keys = cupy.ascontiguousarray(keys, np.int32)
    # The sort comes first, so that the result is not held beside its scratch memory.
    wide = cupy.argsort(keys)
    order, starts = cupy.ndarray(len(keys), np.int32), cupy.ndarray(count + 1, np.int32)
    args = len(keys), int(count), keys, wide, order, starts
    _kernel("find_starts")((blocks_for(max(len(keys), count + 1)),), (BLOCK_THREADS,), args)
    return order, starts


def earlier_equal(keys: I32, reach: int) -> I32:
    """Returns `Device.earlier_equal`."""
    keys, earlier = cupy.ascontiguousarray(keys, np.int32), cupy.ndarray(len(keys), np.int32)
    if len(keys):
        args = len(keys), int(reach), keys, cupy.argsort(keys), earlier
        _kernel("link_neighbours")((blocks_for(len(keys)),), (BLOCK_THREADS,), args)
    return earlier


def histogram(values: NDArray[Any], count: int) -> I64:
    """Returns `Device.histogram` of bytes or of signed whole numbers, on the card."""
    counts = cupy.zeros(count, np.int64)
    if len(values):
        args = len(values), int(count), values.itemsize, cupy.ascontiguousarray(values), counts
        blocks = blocks_for(-(-len(values) // _ROWS_PER_THREAD))
        _kernel("count_values")((blocks,), (BLOCK_THREADS,), args)
    return counts


def flagged_rows(values: Any, of_runs: bool, with_end: bool) -> I32:
    """Returns the rows whose values are not 0, or else begin a run, and perhaps their number."""
    values = cupy.ascontiguousarray(values).ravel()
    rows = len(values)
    if rows == 0:
        return cupy.zeros(int(with_end), np.int32)
    if values.dtype.kind == "f":
        # Adding 0 leaves one zero of the two, so that equal numbers have equal bits.
        values = values + 0
    tile = -(-rows // (_MOST_TILES * _TILE_THREADS)) * _TILE_THREADS
    flags = by_value(struct.pack("Qqqqq", values.data.ptr, values.itemsize, of_runs, rows, tile))
    counts = cupy.ndarray(-(-rows // tile), np.int32)
    launch = (len(counts),), (_TILE_THREADS,)
    _kernel("count_flags")(*launch, (flags, counts))
    count = int(counts.get().sum())
    places = cupy.ndarray(count + with_end, np.int32)
    _kernel("place_flags")(*launch, (flags, counts, count if with_end else -1, places))
    return places


def extremes(values: NDArray[Any]) -> tuple[Any, Any]:
    """Returns `Device.extremes` of floats, bytes or signed whole numbers."""
    values, is_real = cupy.ascontiguousarray(values), values.dtype.kind == "f"
    blocks = min(blocks_for(-(-values.size // _ROWS_PER_THREAD)), _MOST_TILES // 2)
    # Each warp leaves its own least and greatest.
    found = cupy.ndarray(2 * blocks * BLOCK_THREADS // 32, np.float64 if is_real else np.int64)
    kernel = _kernel("real_extremes" if is_real else "whole_extremes")
    kernel((blocks,), (BLOCK_THREADS,), (values.size, values.itemsize, values, found))
    on_host = found.get()
    return on_host.min().item(), on_host.max().item()


def added_parts(partial: F64, keys: int, parts: int, terms: int) -> F64:
    """Returns flat (keys, parts, terms) sums added over their parts, in a fixed order."""
    sums = cupy.ndarray(keys * terms, np.float64)
    args = len(sums), parts, terms, partial, sums
    _kernel("add_parts")((blocks_for(32 * len(sums)),), (BLOCK_THREADS,), args)
    return sums


def grams(matrix: F64, columns: int, starts: I64) -> F64:
    """Returns `Device.grams`, for which cuBLAS has no single call, as the runs differ in length."""
    runs, tiles = len(starts) - 1, -(-int(columns) // _GRAM_TILE)
    products = cupy.ndarray(runs * int(columns) ** 2, np.float64)
    if runs:
        args = int(columns), matrix, cupy.ascontiguousarray(starts, np.int64), products
        _kernel("gram_tiles")((runs, tiles, tiles), (_GRAM_THREADS,), args)
    return products


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


def by_value(words: bytes) -> NDArray[Any]:
    """Returns bytes as the array of one element that CuPy passes to a kernel by value."""
    return np.frombuffer(words, _opaque_type(len(words)))


@cache
def _opaque_type(size: int) -> np.dtype[Any]:
    return np.dtype(f"V{size}")


@cache
def _kernel(name: str) -> Any:
    return _module().get_function(name)


@cache
def _module() -> Any:
    return cupy.RawModule(code=SOURCE)
