"""The CPU as a device: NumPy arrays, and compiled kernels that run on a pool of threads.

A kernel's machine code is loaded with llvmlite alone, because Numba is slow to import and is needed
only to compile. The radix sort at the end serves `Cpu.sort_order`.
"""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.device import Device, Grouping, Record
from jfmerge.compute.host_memory import HostMemory
from jfmerge.compute.kernel import HeavyItemKernel
from jfmerge.compute.kernel_cache import machine_code
from jfmerge.compute.kernel_source import KernelSource
from jfmerge.compute.threads import in_threads, thread_count
from jfmerge.records.arrays import F64, I32, I64

Loop = Callable[[int, int, bytes, int, int], None]
"""A compiled kernel. It takes the first item, the end, the packed arguments, and two addresses:
those of the keys and of the sums.
"""

_ROWS_PER_SUM = 1 << 16
_MOST_SUMS = 32
_GRAM_ROWS = 1 << 11
_LEAST_FOR_RADIX = 1 << 15


# Numba's functions return a status, and first take pointers for a result and an exception.
_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    *(ctypes.c_void_p,) * 2,
    *(ctypes.c_int64,) * 2,
    ctypes.c_char_p,
    *(ctypes.c_int64,) * 2,
)


# With this few bits to a radix digit, the places being written to stay in the processor's cache.
_MOST_DIGIT_BITS = 11
_PARTS = 16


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
        return Grouping(self, len(keys), count, (np.ascontiguousarray(keys, np.int32),))

    def segments(self, starts: I32, rows: int) -> Grouping:
        count = len(starts) - 1
        return self.group_by(np.arange(count, dtype=np.int32).repeat(np.diff(starts)), count)

    def take(self, record: Record, rows: I32) -> Record:
        wide = rows.astype(np.intp)
        return type(record)(*in_threads(lambda column: column.take(wide), record))

    def earlier_equal(self, keys: I32, count: int, reach: int) -> I32:
        parts = min(max(len(keys) // (4 * max(reach, count)), 1), 2 * thread_count())
        earlier, latest = self.empty(len(keys), np.int32), self.empty(parts * count, np.int32)
        _link_by_table(self, parts, keys, count, reach, latest, earlier)
        return earlier

    def gram(self, matrix: F64) -> F64:
        slabs = [matrix[row : row + _GRAM_ROWS] for row in range(0, len(matrix), _GRAM_ROWS)]
        products = in_threads(lambda slab: slab.T @ slab, slabs)
        return sum(products, np.zeros((matrix.shape[1],) * 2))

    def grams(self, matrix: F64, columns: int, starts: I64) -> F64:
        products = np.empty((len(starts) - 1, columns, columns))
        rows, edges = matrix.reshape(-1, columns), (starts - starts[0]).tolist()

        def multiply(span: tuple[int, int]) -> None:
            for n in range(*span):
                run = rows[edges[n] : edges[n + 1]]
                np.matmul(run.T, run, out=products[n])

        in_threads(multiply, _spans(len(products), min(len(products), 2 * thread_count())))
        return products.ravel()

    def run_items(self, source: KernelSource, items: int, args: tuple[Any, ...]) -> None:
        run = self._bound_loop(source, args)
        tasks = min(-(-items // source.items_per_task), 2 * thread_count())
        in_threads(lambda span: run(span, 0, 0), _spans(items, tasks))

    def run_sums(self, source: KernelSource, grouping: Grouping, args: tuple[Any, ...]) -> F64:
        run = self._bound_loop(source, args)
        (keys,) = grouping.arrays

        def add_span(span: tuple[int, int]) -> F64:
            sums = np.zeros(grouping.keys * source.terms)
            run(span, _address(keys), _address(sums))
            return sums

        spans = _spans(len(keys), _partial_sum_count(len(keys), grouping.keys))
        total, *others = in_threads(add_span, spans)
        for sums in others:
            total += sums
        return total

    def run_counts(self, source: KernelSource, rows: int, cells: int, args: tuple[Any, ...]) -> I64:
        run = self._bound_loop(source, args)

        def count_span(span: tuple[int, int]) -> I64:
            counts = np.zeros(cells, np.int64)
            run(span, 0, _address(counts))
            return counts

        total, *others = in_threads(count_span, _spans(rows, _partial_sum_count(rows, cells)))
        return sum(others, total)

    def sum_bytes(self, rows: int, keys: int, terms: int) -> int:
        return 8 * terms * keys * _partial_sum_count(rows, keys)

    def _bound_loop(
        self, source: KernelSource, args: tuple[Any, ...]
    ) -> Callable[[tuple[int, int], int, int], None]:
        """Returns a kernel's `Loop` with its arguments filled in.

        The function keeps their arrays alive. When one thread's task fails, the caller lets go of
        the arrays while other threads are still writing to their addresses.
        """
        with self._lock:
            if source not in self._loops:
                self._loops[source] = load_loop(source)
        loop, words = self._loops[source], source.packer.pack(args, np.ndarray, _address)

        def run(span: tuple[int, int], keys: int, sums: int, _alive: Any = args) -> None:
            loop(*span, words, keys, sums)

        return run


def _partial_sum_count(rows: int, keys: int) -> int:
    """Returns into how many ranges of rows a sum is split.

    The number depends only on the data, so the threads cannot change the rounding. It is a power of
    two, which divides evenly among the usual numbers of threads.
    """
    return 1 << (min(rows // max(_ROWS_PER_SUM, 8 * keys), _MOST_SUMS) // 2).bit_length()


def _spans(items: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(items * part // count for part in range(count + 1)))


def _address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def code_name(source: KernelSource) -> str:
    """Returns the name of a kernel's file in the cache, for this processor."""
    return f"{source.name}_{source.digest_with('cpu_compiler')}_{_processor_digest()}.o"


def compile_kernel(source: KernelSource) -> bytes:
    """Returns a kernel's machine code for this processor, as it is saved in the cache."""
    from jfmerge.compute.cpu_compiler import object_code

    return object_code(source)


def load_loop(source: KernelSource) -> Loop:
    """Returns a kernel as a function that releases the GIL. One thread at a time may load."""
    symbol, _, code = machine_code(code_name(source), lambda: compile_kernel(source)).partition(
        b"\n"
    )
    llvm = _llvm()
    # An engine of its own, since two kernels can have symbols of the same name.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = _SIGNATURE(engine.get_function_address(symbol.decode()))
    unused = ctypes.create_string_buffer(16)

    def loop(
        start: int, stop: int, words: bytes, keys: int, sums: int, _keep: Any = engine
    ) -> None:
        if function(unused, unused, start, stop, words, keys, sums) > 0:
            raise RuntimeError(f"the kernel {source.name} failed")

    return loop


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@cache
def _processor_digest() -> str:
    """Identifies the kind of processor, since machines of different kinds can share a cache."""
    llvm = _llvm()
    facts = [
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    ]
    facts += [os.environ.get(f"NUMBA_CPU_{name}", "") for name in ("NAME", "FEATURES")]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:8]


def sort_by_bits(device: Device, values: I64, low: int, high: int) -> I64:
    """Returns non-negative values sorted by their bits low ≤ n < high. It may overwrite `values`.

    This is a stable radix sort, which on millions of keys is several times as fast as NumPy's sort.
    """
    passes = -(-(high - low) // _MOST_DIGIT_BITS)
    bits, spare = -(-(high - low) // max(passes, 1)), np.empty_like(values)
    for shift in range(low, low + passes * bits, max(bits, 1)):
        places = np.zeros(_PARTS << bits, np.int64)
        _count_digits(device, _PARTS, values, shift, bits, places)
        by_digit = places.reshape(_PARTS, -1).T
        by_digit[:] = (by_digit.cumsum() - by_digit.ravel()).reshape(by_digit.shape)
        _scatter_by_digit(device, _PARTS, values, shift, bits, places, spare)
        values, spare = spare, values
    return values


@HeavyItemKernel
def _count_digits(part: int, values: I64, shift: int, bits: int, counts: I64) -> None:
    for i in range(values.size * part // _PARTS, values.size * (part + 1) // _PARTS):
        counts[(part << bits) + ((values[i] >> shift) & ((1 << bits) - 1))] += 1


@HeavyItemKernel
def _scatter_by_digit(part: int, values: I64, shift: int, bits: int, places: I64, out: I64) -> None:
    for i in range(values.size * part // _PARTS, values.size * (part + 1) // _PARTS):
        value = int(values[i])
        at = (part << bits) + ((value >> shift) & ((1 << bits) - 1))
        place = int(places[at])
        out[place] = value
        places[at] = place + 1


@HeavyItemKernel
def _link_by_table(part: int, keys: I32, count: int, reach: int, latest: I32, earlier: I32) -> None:
    parts = latest.size // count
    first = keys.size * part // parts
    for at in range(part * count, (part + 1) * count):
        latest[at] = -1
    for row in range(max(first - reach, 0), keys.size * (part + 1) // parts):
        at = part * count + keys[row]
        if row >= first:
            earlier[row] = int(latest[at]) if row - latest[at] <= reach else -1
        latest[at] = row
