"""The CPU: NumPy arrays, and kernels compiled by Numba and run on threads."""

import sys
import threading
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.device import Device, Grouping, Record
from jfmerge.compute.host_memory import HostMemory
from jfmerge.compute.source import KernelSource
from jfmerge.compute.threads import in_threads, serial_blas, thread_count
from jfmerge.records.arrays import F64, I32, I64

_ROWS_PER_SUM = 1 << 16
_MOST_SUMS = 32
_GRAM_ROWS = 1 << 11

# Kernels allocate nothing; without Numba's runtime they also skip its reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

_ITEM_LOOP = """\
def loop(start, stop, {arguments}):
    for i in range(start, stop):
        body(i, {arguments})
"""

_SUM_LOOP = """\
def loop(start, stop, keys, sums, {arguments}):
    for i in range(start, stop):
        key = keys[i]
        if key >= 0:
            values = body(i, {arguments})
            for term in range({terms}):
                sums[key, term] += values[term]
"""


class Cpu(Device):
    name = "cpu"
    xp = np
    sort_bytes = 12
    group_bytes = 0

    def __init__(self) -> None:
        self.memory = HostMemory()
        self._loops: dict[KernelSource, Callable[..., None]] = {}
        self._lock = threading.Lock()

    def describe(self) -> str:
        return f"CPU, {thread_count()} thread{'s' * (thread_count() > 1)}"

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        flat = np.ascontiguousarray(array).reshape(-1)
        # Numba would compile every kernel again for read-only arrays.
        return flat if flat.flags.writeable and flat.flags.aligned else flat.copy()

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def sort_order(self, keys: I64) -> I32:
        if len(keys) == 0:
            return np.empty(0, np.int32)
        row_bits = len(keys).bit_length()
        if int(keys.max()).bit_length() + row_bits > 63:
            return np.argsort(keys, kind="stable").astype(np.int32)
        # Sorting plain values is vectorised and ten times as fast as a stable argsort.
        packed = keys << row_bits
        packed |= np.arange(len(keys), dtype=np.int32)
        packed.sort()
        packed &= (1 << row_bits) - 1
        return packed.astype(np.int32)

    def group_by(self, keys: I32, count: int) -> Grouping:
        return Grouping(self, count, (keys,))

    def take(self, record: Record, rows: I32) -> Record:
        wide = rows.astype(np.intp)
        return type(record)(*in_threads(lambda column: column.take(wide), record))

    def gram(self, matrix: F64) -> F64:
        slabs = [matrix[row : row + _GRAM_ROWS] for row in range(0, len(matrix), _GRAM_ROWS)]
        with serial_blas():
            products = in_threads(lambda slab: slab.T @ slab, slabs)
        return sum(products, np.zeros((matrix.shape[1],) * 2))

    def run_items(self, source: KernelSource, items: int, args: tuple[Any, ...]) -> None:
        loop = self._loop(source)
        tasks = min(items // source.items_per_task + 1, 2 * thread_count())
        in_threads(lambda span: loop(*span, *args), _spans(items, tasks))

    def run_sums(self, source: KernelSource, grouping: Grouping, args: tuple[Any, ...]) -> F64:
        loop = self._loop(source)
        (keys,) = grouping.arrays

        def add_span(span: tuple[int, int]) -> F64:
            sums = np.zeros((grouping.keys, source.terms))
            loop(*span, keys, sums, *args)
            return sums

        spans = _spans(len(keys), _private_sums(len(keys), grouping.keys))
        total, *others = in_threads(add_span, spans)
        for sums in others:
            total += sums
        return total

    def sum_bytes(self, rows: int, keys: int, terms: int) -> int:
        return 8 * terms * keys * _private_sums(rows, keys)

    def _loop(self, source: KernelSource) -> Callable[..., None]:
        with self._lock:
            if source not in self._loops:
                self._loops[source] = _compile(source)
            return self._loops[source]


def _private_sums(rows: int, keys: int) -> int:
    """A power of two, which divides evenly among the usual numbers of threads."""
    return 1 << (min(rows // max(_ROWS_PER_SUM, 8 * keys), _MOST_SUMS) // 2).bit_length()


def _spans(items: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(items * part // count for part in range(count + 1)))


def _compile(source: KernelSource) -> Callable[..., None]:
    """Numba's cache follows a function's file, so each loop gets a file named by its digest."""
    template = _SUM_LOOP if source.terms else _ITEM_LOOP
    arguments = ", ".join(f"arg_{name}" for name, _ in source.parameters)
    text = template.format(arguments=arguments, terms=source.terms)
    path = source.cached_file(".py", lambda: text)
    inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    module = sys.modules[path.stem] = ModuleType(path.stem)
    module.__dict__["body"] = inline(source.rebuilt({}, inline))
    exec(compile(text, path, "exec"), module.__dict__)
    return numba.njit(cache=True, **_OPTIONS)(module.loop)
