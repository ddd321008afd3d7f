"""The CPU as a device: NumPy arrays, and compiled kernels that run on a pool of threads.

Long arrays go through the kernels of `cpu_arrays` and `cpu_sort`, and short ones through NumPy.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jfmerge.compute import cpu_arrays, cpu_sort
from jfmerge.compute.cpu_pool import launch
from jfmerge.compute.device import Device, Grouping, Record
from jfmerge.compute.host_memory import HostMemory
from jfmerge.compute.host_pool import POOL
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.compute.kernel_source import COUNTED_AT_ONCE, KernelSource
from jfmerge.compute.threads import in_threads, thread_count
from jfmerge.records.arrays import F64, I32, I64

# The heads of the words, as the loops of `cpu_compiler` read them.
_ITEM_HEAD, _COUNT_HEAD, _SUM_HEAD = (struct.Struct(f"{words}q").pack for words in (1, 4, 9))
_NONE = np.empty(0, np.int32)

_TASKS_PER_THREAD = 8
_ROWS_PER_PART = 1 << 10
_MOST_SEGMENT_PARTS = 256
# Threads that write to one cache line, or to the next, slow each other down.
_GAP_BYTES = 128


class Cpu(Device):
    name = "cpu"
    xp = np
    sort_bytes = 17
    group_bytes = 0

    def __init__(self) -> None:
        self.memory = HostMemory()

    def describe(self) -> str:
        return f"CPU, {thread_count()} thread{'s' * (thread_count() > 1)}"

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        flat = np.ascontiguousarray(array).reshape(-1)
        return flat if flat.flags.aligned else flat.copy()

    def upload_columns(self, columns: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
        return [cpu_arrays.joined(self, x) if len(x) > 1 else self.upload(x[0]) for x in columns]

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def empty(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        return POOL.empty(size, dtype)

    def zeros(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        cpu_arrays.clear(self, array := self.empty(size, dtype))
        return array

    def join(self, records: Sequence[Record]) -> Record:
        if len(records) == 1:
            return records[0]
        return type(records[0])(*self.upload_columns(list(zip(*records, strict=True))))

    def gather(self, column: NDArray[Any], rows: I32) -> NDArray[Any]:
        return cpu_arrays.gathered(self, column, rows)

    def where(self, mask: NDArray[Any]) -> I32:
        if not cpu_arrays.suits(mask):
            return super().where(mask)
        return cpu_arrays.flagged(self, mask, runs=False)[:-1]

    def segment_starts(self, first_of_segment: NDArray[Any]) -> I32:
        if not cpu_arrays.suits(first_of_segment):
            return super().segment_starts(first_of_segment)
        return cpu_arrays.flagged(self, first_of_segment, runs=False)

    def run_starts(self, values: NDArray[Any]) -> I32:
        if not cpu_arrays.suits(values) or values.dtype.kind == "f":
            return super().run_starts(values)
        return cpu_arrays.flagged(self, values, runs=True)

    def cumsum(self, counts: I32) -> I32:
        if not cpu_arrays.suits(counts) or counts.dtype.kind == "f":
            return super().cumsum(counts)
        return cpu_arrays.sums_before(self, counts)

    def extremes(self, values: NDArray[Any]) -> tuple[Any, Any]:
        if not cpu_arrays.suits(values):
            return values.min().item(), values.max().item()
        return cpu_arrays.extremes(self, values)

    def histogram(self, values: NDArray[Any], count: int) -> I64:
        if not cpu_arrays.suits(values) or values.dtype.kind == "f":
            return np.bincount(values, minlength=count)[:count]
        return cpu_arrays.histogram(self, values, count)

    def sort_order(self, keys: I64) -> I32:
        return cpu_sort.sort_order(self, np.ascontiguousarray(keys, np.int64))

    def unique(self, keys: I64) -> tuple[I64, I32]:
        if not cpu_arrays.suits(keys) or keys.dtype.kind == "f":
            return super().unique(keys)
        return cpu_arrays.distinct(self, keys)

    def group_by(self, keys: I32, count: int) -> Grouping:
        return Grouping(self, len(keys), count, (np.ascontiguousarray(keys, np.int32), _NONE))

    def segments(self, starts: I32, rows: int) -> Grouping:
        starts = np.ascontiguousarray(starts, np.int32)
        return Grouping(self, int(rows), len(starts) - 1, (_NONE, starts))

    def earlier_equal(self, keys: I32, count: int, reach: int) -> I32:
        return cpu_sort.earlier_equal(self, keys, count, reach)

    def grams(self, matrix: F64, columns: int, starts: I64) -> F64:
        products = self.empty((len(starts) - 1) * columns**2, np.float64).reshape(
            -1, columns, columns
        )
        rows, edges = matrix.reshape(-1, columns), (starts - starts[0]).tolist()

        # The threads share one iterator, with the longest runs first, so that they end together.
        waiting = iter(np.argsort(starts[:-1] - starts[1:]).tolist())

        def multiply(_: int) -> None:
            for n in waiting:
                run = rows[edges[n] : edges[n + 1]]
                # Unlike `matmul`, this lets go of the GIL for a small product too.
                np.dot(run.T, run, out=products[n])

        in_threads(multiply, range(min(len(products), thread_count())))
        return products.ravel()

    def run_items(self, source: KernelSource, items: int, args: tuple[Any, ...]) -> None:
        threads = thread_count()
        tasks = min(items // source.items_per_task, _TASKS_PER_THREAD * threads * (threads > 1))
        launch(source, tasks or 1, _ITEM_HEAD(items) + _words(source, args))

    def run_sums(self, source: KernelSource, grouping: Grouping, args: tuple[Any, ...]) -> F64:
        keys, starts = grouping.arrays
        rows, count, terms = grouping.rows, grouping.keys, source.terms
        size, words = count * terms, _words(source, args)

        def add(parts: int, tasks: int, keys: I32, sums: F64) -> None:
            columns = id(keys), len(keys), id(starts), len(starts), id(sums), len(sums)
            launch(source, tasks, _SUM_HEAD(rows, count, parts, *columns) + words)

        if len(starts):
            parts = _segment_parts(rows)
            sums, owners = self.empty(size + parts * terms, np.float64), np.empty(parts, np.int32)
            add(parts, parts, owners, sums)
            if parts > 1:
                _add_spares(self, terms, terms, owners, sums)
            return sums[:size]
        parts = _private_parts(rows, count)
        # Where there are fewer parts than threads, several threads share the keys of each.
        shares = min(thread_count(), rows // (4 * _ROWS_PER_PART)) // parts
        private = self.empty(parts * (size + _GAP_BYTES // 8), np.float64)
        add(parts, parts * max(shares, 1), keys, private)
        if parts == 1:
            return private[:size]
        sums = self.empty(size, np.float64)
        _add_parts(self, -(-size // _CELLS_AT_ONCE), parts, private, sums)
        return sums

    def run_counts(self, source: KernelSource, rows: int, cells: int, args: tuple[Any, ...]) -> I64:
        tasks = max(min(rows // max(_ROWS_PER_PART, 2 * cells), thread_count()), 1)
        private = self.empty(tasks * (cells + COUNTED_AT_ONCE + _GAP_BYTES // 4), np.int32)
        launch(
            source,
            tasks,
            _COUNT_HEAD(rows, cells, id(private), len(private)) + _words(source, args),
        )
        counts = self.empty(cells, np.int64)
        _add_counts(self, -(-cells // _CELLS_AT_ONCE), tasks, private, counts)
        return counts

    def sum_bytes(self, rows: int, keys: int, terms: int) -> int:
        parts, size = _private_parts(rows, keys), 8 * terms * keys
        by_keys = parts * (size + _GAP_BYTES) + size * (parts > 1)
        return max(by_keys, size + _segment_parts(rows) * (8 * terms + 4))


def _words(source: KernelSource, args: tuple[Any, ...]) -> bytes:
    return source.packer.pack(args, np.ndarray, id, id(_NONE))


def _segment_parts(rows: int) -> int:
    """Returns into how many ranges of rows a sum over segments is split.

    The number depends only on the data, so the threads cannot change the rounding. It is a power of
    two, which divides evenly among the usual numbers of threads.
    """
    return 1 << (min(rows // _ROWS_PER_PART, _MOST_SEGMENT_PARTS) // 2).bit_length()


def _private_parts(rows: int, keys: int) -> int:
    """As `_segment_parts`, for parts that each have sums for all keys, which must be worth it."""
    rows_per_key = rows // max(keys, 1)
    worthwhile = max(min(rows_per_key // 8, 16), min(rows_per_key // 64, 64))
    return min(1 << (worthwhile // 2).bit_length(), _segment_parts(rows))


_CELLS_AT_ONCE = 64


@ItemKernel
def _add_spares(term: int, terms: int, owners: I32, sums: F64) -> None:
    spares = sums.size - owners.size * terms
    for part in range(owners.size):
        if owners[part] >= 0:
            sums[int(owners[part]) * terms + term] += sums[spares + part * terms + term]


def _add_cells(item: int, parts: int, partial: NDArray[Any], totals: NDArray[Any]) -> None:
    first, stride = item * _CELLS_AT_ONCE, partial.size // parts
    stop = min(first + _CELLS_AT_ONCE, totals.size)
    for cell in range(first, stop):
        totals[cell] = partial[cell]
    for part in range(1, parts):
        for cell in range(first, stop):
            totals[cell] += partial[part * stride + cell]


@LongItemKernel
def _add_parts(item: int, parts: int, partial: F64, sums: F64) -> None:
    _add_cells(item, parts, partial, sums)


@LongItemKernel
def _add_counts(item: int, parts: int, partial: I32, counts: I64) -> None:
    _add_cells(item, parts, partial, counts)
