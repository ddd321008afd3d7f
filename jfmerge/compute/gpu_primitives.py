"""The GPU's gathers, groupings, histograms and final sums, each as one launch.

CuPy has them all, but as several operations, and each costs the host more than the card.
"""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import F64, I32, I64

BLOCK_THREADS = 128
# As in the struct `Columns`.
_COLUMNS_AT_ONCE = 24
_ROWS_PER_COUNTING_THREAD = 16

SOURCE = """
struct Columns { struct { const char* from; char* to; long long width; } each[24]; };

template <typename T> __device__ void copy(const char* from, long long row, char* to, long long i) {
  ((T*)to)[i] = ((const T*)from)[row];
}

extern "C" __global__ void gather(long long count, const int* rows, Columns columns) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= count) return;
  auto column = columns.each[blockIdx.y];
  if (column.width == 8) copy<long long>(column.from, rows[i], column.to, i);
  else if (column.width == 4) copy<int>(column.from, rows[i], column.to, i);
  else if (column.width == 2) copy<short>(column.from, rows[i], column.to, i);
  else copy<char>(column.from, rows[i], column.to, i);
}

extern "C" __global__ void find_starts(long long rows, long long count, const int* keys,
                                       const long long* sorted, int* order, int* starts) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < rows) order[i] = sorted[i];
  if (i > count) return;
  long long low = 0, high = rows;
  while (low < high) {
    long long middle = (low + high) / 2;
    if (keys[sorted[middle]] < i) low = middle + 1; else high = middle;
  }
  starts[i] = low;
}

extern "C" __global__ void link_neighbours(long long rows, long long reach, const int* keys,
                                           const long long* sorted, int* earlier) {
  long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (at >= rows) return;
  long long row = sorted[at], before = at > 0 ? sorted[at - 1] : -1;
  earlier[row] = at > 0 && keys[before] == keys[row] && row - before <= reach ? before : -1;
}

// Each block of threads counts the first cells for itself, since most rows can fall into a few.
extern "C" __global__ void count_values(long long rows, long long count, long long width,
                                        const unsigned char* values, unsigned long long* counts) {
  __shared__ unsigned own[256];
  for (int cell = threadIdx.x; cell < 256; cell += blockDim.x) own[cell] = 0;
  __syncthreads();
  long long step = gridDim.x * (long long)blockDim.x;
  for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < rows; i += step) {
    long long value = width == 1 ? values[i] : width == 2 ? ((const short*)values)[i]
        : width == 4 ? ((const int*)values)[i] : ((const long long*)values)[i];
    if (value < 0 || value >= count) continue;
    if (value < 256) atomicAdd(own + value, 1u); else atomicAdd(counts + value, 1ull);
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < 256; cell += blockDim.x)
    if (own[cell]) atomicAdd(counts + cell, (unsigned long long)own[cell]);
}

extern "C" __global__ void add_parts(long long count, long long parts, long long terms,
                                     const double* partial, double* sums) {
  long long i = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  if (i >= count) return;
  double total = 0;
  for (long long part = threadIdx.x % 32; part < parts; part += 32)
    total += partial[(i / terms * parts + part) * terms + i % terms];
  for (unsigned distance = 16; distance > 0; distance /= 2)
    total += __shfl_down_sync(0xffffffffu, total, distance);
  if (threadIdx.x % 32 == 0) sums[i] = total;
}
"""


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
    order, starts = cupy.ndarray(len(keys), np.int32), cupy.ndarray(count + 1, np.int32)
    args = len(keys), int(count), keys, cupy.argsort(keys), order, starts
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
        blocks = blocks_for(-(-len(values) // _ROWS_PER_COUNTING_THREAD))
        _kernel("count_values")((blocks,), (BLOCK_THREADS,), args)
    return counts


def added_parts(partial: F64, keys: int, parts: int, terms: int) -> F64:
    """Returns flat (keys, parts, terms) sums added over their parts, in a fixed order."""
    sums = cupy.ndarray(keys * terms, np.float64)
    args = len(sums), parts, terms, partial, sums
    _kernel("add_parts")((blocks_for(32 * len(sums)),), (BLOCK_THREADS,), args)
    return sums


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


def by_value(words: bytes) -> NDArray[Any]:
    """Returns bytes as the array of one element that CuPy passes to a kernel by value."""
    return np.frombuffer(words, f"V{len(words)}")


@cache
def _kernel(name: str) -> Any:
    return _module().get_function(name)


@cache
def _module() -> Any:
    return cupy.RawModule(code=SOURCE)
