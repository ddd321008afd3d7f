"""The CPU: NumPy arrays, and compiled kernels that run on threads."""

import threading
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.cpu_code import Loop, load_loop
from jfmerge.compute.device import Device, Grouping, Record
from jfmerge.compute.host_memory import HostMemory
from jfmerge.compute.radix_sort import sort_by_bits
from jfmerge.compute.source import KernelSource
from jfmerge.compute.threads import in_threads, thread_count
from jfmerge.records.arrays import F64, I32, I64

_ROWS_PER_SUM = 1 << 16
_MOST_SUMS = 32
_GRAM_ROWS = 1 << 11
_LEAST_FOR_RADIX = 1 << 15


class Cpu(Device):
    name = "cpu"
    xp = np
    sort_bytes = 16
    group_bytes = 0

    def __init__(self) -> None:
        self.memory = HostMemory()
        self._loops: dict[KernelSource, Loop] = {}
        self._lock = threading.Lock()

    def describe(self) -> str:
        return f"CPU, {thread_count()} thread{'s' * (thread_count() > 1)}"

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        flat = np.ascontiguousarray(array).reshape(-1)
        return flat if flat.flags.aligned else flat.copy()

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def sort_order(self, keys: I64) -> I32:
        if len(keys) == 0:
            return np.empty(0, np.int32)
        row_bits = len(keys).bit_length()
        if (bits := int(keys.max()).bit_length() + row_bits) > 63:
            return np.argsort(keys, kind="stable").astype(np.int32)
        # Sorting plain values is vectorised and ten times as fast as a stable argsort.
        packed = keys << row_bits
        packed |= np.arange(len(keys), dtype=np.int32)
        if len(keys) < _LEAST_FOR_RADIX:
            packed.sort()
        else:
            packed = sort_by_bits(self, packed, row_bits, bits)
        packed &= (1 << row_bits) - 1
        return packed.astype(np.int32)

    def group_by(self, keys: I32, count: int) -> Grouping:
        return Grouping(self, count, (np.ascontiguousarray(keys, np.int32),))

    def take(self, record: Record, rows: I32) -> Record:
        wide = rows.astype(np.intp)
        return type(record)(*in_threads(lambda column: column.take(wide), record))

    def gram(self, matrix: F64) -> F64:
        slabs = [matrix[row : row + _GRAM_ROWS] for row in range(0, len(matrix), _GRAM_ROWS)]
        products = in_threads(lambda slab: slab.T @ slab, slabs)
        return sum(products, np.zeros((matrix.shape[1],) * 2))

    def run_items(self, source: KernelSource, items: int, args: tuple[Any, ...]) -> None:
        loop, words = self._loop(source), source.packer.pack(args, np.ndarray, _address)
        tasks = min(-(-items // source.items_per_task), 2 * thread_count())
        in_threads(lambda span: loop(*span, words, 0, 0), _spans(items, tasks))

    def run_sums(self, source: KernelSource, grouping: Grouping, args: tuple[Any, ...]) -> F64:
        loop, words = self._loop(source), source.packer.pack(args, np.ndarray, _address)
        (keys,) = grouping.arrays

        def add_span(span: tuple[int, int]) -> F64:
            sums = np.zeros((grouping.keys, source.terms))
            loop(*span, words, _address(keys), _address(sums))
            return sums

        spans = _spans(len(keys), _private_sums(len(keys), grouping.keys))
        total, *others = in_threads(add_span, spans)
        for sums in others:
            total += sums
        return total

    def sum_bytes(self, rows: int, keys: int, terms: int) -> int:
        return 8 * terms * keys * _private_sums(rows, keys)

    def _loop(self, source: KernelSource) -> Loop:
        with self._lock:
            if source not in self._loops:
                self._loops[source] = load_loop(source)
            return self._loops[source]


def _private_sums(rows: int, keys: int) -> int:
    """A power of two, which divides evenly among the usual numbers of threads."""
    return 1 << (min(rows // max(_ROWS_PER_SUM, 8 * keys), _MOST_SUMS) // 2).bit_length()


def _spans(items: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(items * part // count for part in range(count + 1)))


def _address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)
