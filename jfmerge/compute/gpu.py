"""The GPU as a device: CuPy arrays, kernels compiled by NVRTC, and the card's memory.

Importing this module needs CuPy but no card, so that kernels can be compiled ahead of time.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from math import inf
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from cupy.cuda import compiler
from numpy.typing import DTypeLike, NDArray

from jfmerge.compute import gpu_primitives as primitives
from jfmerge.compute.device import Device, Grouping, Memory, Record
from jfmerge.compute.gpu_primitives import BLOCK_THREADS, blocks_for, by_value
from jfmerge.compute.kernel_cache import find_code, machine_code, save_code
from jfmerge.compute.kernel_source import KernelSource
from jfmerge.compute.nvidia import device_uuid, memory_by_process
from jfmerge.compute.transfers import Transfers
from jfmerge.records.arrays import F64, I32, I64

_address = attrgetter("data.ptr")
_ROWS_PER_WARP = 512


# For what the pool does not see: kernels as they are loaded, and the workspace of cuBLAS.
_HEADROOM = 128 << 20
# Under a limit, for those and for the rounding of some hundred arrays to pages of 2 MiB.
_BESIDE_THE_POOL = 320 << 20
_RECENT_SECONDS = 0.02
_FAILED_ALLOCATIONS = (
    "cudaErrorMemoryAllocation",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "_ALLOC_FAILED",
    # cuBLAS says this when it has no room for its handle.
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "bad_alloc",
)


class Gpu(Device):
    name = "gpu"
    xp = cupy
    memory: "CardMemory"
    sort_bytes = 33
    group_bytes = 25

    def __init__(self) -> None:
        # CuPy calls this interface experimental, so its version is bounded.
        compiler._set_kernel_cache_backend(_CupyCache())
        self._kernels: dict[KernelSource, Any] = {}
        self._card = cupy.cuda.Device()
        self._transfers = Transfers(self._card)
        self.memory = CardMemory(self._card, self._transfers)

    def describe(self) -> str:
        return f"{self.memory.card_name}, {self.memory.total / 2**30:.0f} GiB"

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        if isinstance(array, cupy.ndarray):
            return array.ravel()
        return self._transfers.upload(np.ascontiguousarray(array))

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        return self._transfers.upload_together(arrays)

    def upload_columns(self, columns: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
        return self._transfers.upload_columns(columns)

    def download(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._transfers.download([array])[0]

    def download_record(self, record: Record) -> Record:
        return type(record)(*self._transfers.download(record))

    def sort_order(self, keys: I64) -> I32:
        return cupy.argsort(keys).astype(np.int32)

    def group_by(self, keys: I32, count: int) -> Grouping:
        return Grouping(self, len(keys), count, primitives.sorted_by_key(keys, count))

    def segments(self, starts: I32, rows: int) -> Grouping:
        return Grouping(self, rows, len(starts) - 1, (cupy.empty(0, np.int32), starts))

    def empty(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        return cupy.ndarray(size, dtype)

    def take(self, record: Record, rows: I32) -> Record:
        return type(record)(*primitives.gather(record, rows))

    def where(self, mask: NDArray[Any]) -> I32:
        return primitives.flagged_rows(mask, of_runs=False, with_end=False)

    def segment_starts(self, first_of_segment: NDArray[Any]) -> I32:
        return primitives.flagged_rows(first_of_segment, of_runs=False, with_end=True)

    def run_starts(self, values: NDArray[Any]) -> I32:
        return primitives.flagged_rows(values, of_runs=True, with_end=True)

    def extremes(self, values: NDArray[Any]) -> tuple[Any, Any]:
        return primitives.extremes(values)

    def earlier_equal(self, keys: I32, count: int, reach: int) -> I32:
        return primitives.earlier_equal(keys, reach)

    def histogram(self, values: NDArray[Any], count: int) -> I64:
        return self.download(primitives.histogram(values, count))

    def grams(self, matrix: F64, columns: int, starts: I64) -> F64:
        return primitives.grams(matrix, columns, starts)

    def run_items(self, source: KernelSource, items: int, args: tuple[Any, ...]) -> None:
        self._launch(source, items, args, (np.int64(items),))

    def run_sums(self, source: KernelSource, grouping: Grouping, args: tuple[Any, ...]) -> F64:
        order, starts = grouping.arrays
        if grouping.keys == 0:
            return cupy.zeros(0)
        warps = int(grouping.rows // (grouping.keys * _ROWS_PER_WARP) + 1)
        sums = cupy.ndarray(grouping.keys * warps * source.terms, np.float64)
        head = (np.int64(grouping.keys), np.int64(warps), order, starts, sums)
        self._launch(source, grouping.keys * warps * 32, args, head)
        return (
            sums
            if warps == 1
            else primitives.added_parts(sums, int(grouping.keys), warps, source.terms)
        )

    def run_counts(self, source: KernelSource, rows: int, cells: int, args: tuple[Any, ...]) -> I64:
        counts = cupy.zeros(cells, np.int64)
        if rows > 0:
            self._launch(source, rows, args, (np.int64(rows), counts))
        return counts

    def sum_bytes(self, rows: int, keys: int, terms: int) -> int:
        return 8 * terms * (2 * keys + rows // _ROWS_PER_WARP)

    def _launch(
        self, source: KernelSource, threads: int, args: tuple[Any, ...], head: tuple[Any, ...]
    ) -> None:
        words = source.packer.pack(args, cupy.ndarray, _address, 0)
        self._entry(source)((blocks_for(threads),), (BLOCK_THREADS,), (*head, by_value(words)))

    def _entry(self, source: KernelSource) -> Any:
        if source not in self._kernels:
            kind = self.architecture
            code = machine_code(code_name(source, kind), lambda: compile_kernel(source, kind))
            module = cupy.cuda.Module()
            module.load(code)
            self._kernels[source] = module.get_function(f"entry_{source.name}")
        return self._kernels[source]

    @cached_property
    def architecture(self) -> str:
        return str(self._card.compute_capability)


class CardMemory(Memory):
    """The memory of a card or MIG slice, behind CuPy's pool. Blocks are evicted to the host."""

    kind = "GPU memory"

    def __init__(self, card: Any, transfers: Transfers) -> None:
        self._transfers = transfers
        self._card, self._pool = card, cupy.get_default_memory_pool()
        self._reading = -inf, 0, 0
        properties = cupy.cuda.runtime.getDeviceProperties(card.id)
        self.uuid = device_uuid(card.id)
        self.identity = f"card-{self.uuid.hex}"
        self.card_name = properties["name"].decode()
        self.total = int(properties["totalGlobalMem"])

    def free(self) -> int:
        """To ask the driver takes as long as a small step, so on a card that is mostly free a
        recent answer serves.
        """
        then, free, pooled = self._reading
        if time.monotonic() - then < _RECENT_SECONDS and free > self.total / 2:
            return free - max(int(self._pool.total_bytes()) - pooled, 0)
        try:
            free = max(int(self._card.mem_info[0]) + self.cached() - _HEADROOM, 0)
        except RuntimeError as error:
            # The first call makes the context, for which a full card has no room.
            if self.is_out_of_memory(error):
                return 0
            raise
        self._reading = time.monotonic(), free, int(self._pool.total_bytes())
        return free

    def cached(self) -> int:
        with self._card:
            return int(self._pool.free_bytes())

    def held(self, declared: int) -> int:
        with self._card:
            return int(self._pool.used_bytes())

    def release(self) -> None:
        if self.cached():
            with self._card:
                self._pool.free_all_blocks()
        self._reading = -inf, 0, 0

    def usable(self, limit: int, held: int) -> int:
        usable = limit - min(_BESIDE_THE_POOL, limit // 6)
        if held + self.cached() > usable:
            self.release()
            # What is still cached lies between arrays, in pieces that the driver cannot take back.
            usable -= min(self.cached(), limit // 12)
        return usable

    @contextmanager
    def caching_within(self, size: int) -> Iterator[None]:
        most, outer = self._pool.used_bytes() + size, cupy.cuda.get_allocator()

        def allocate(wanted: int) -> Any:
            # Most arrays find their place in the cache, so it is given up ahead only for long ones.
            if self._pool.total_bytes() + wanted > most + min(most // 16, _BESIDE_THE_POOL // 4):
                self._pool.free_all_blocks()
            memory = outer(wanted)
            if self._pool.total_bytes() > most:
                self._pool.free_all_blocks()
            return memory

        with cupy.cuda.using_allocator(allocate):
            yield

    def spill(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        (copy,) = self._transfers.download([array])
        return lambda: copy

    def is_out_of_memory(self, error: Exception) -> bool:
        failed = isinstance(error, MemoryError) or any(
            name in str(error) for name in _FAILED_ALLOCATIONS
        )
        if failed:
            # CuPy reads, and so clears, the runtime's last error whenever a call fails.
            with suppress(RuntimeError):
                cupy.cuda.runtime.getDeviceProperties(-1)
        return failed

    def lost(self) -> str | None:
        try:
            self._card.synchronize()
        except RuntimeError as error:
            return None if self.is_out_of_memory(error) else str(error)
        return None

    def use_by_process(self) -> dict[int, int]:
        return memory_by_process(self.uuid)

    @contextmanager
    def measuring(self) -> Iterator[Callable[[], int]]:
        start = most = self._pool.used_bytes()

        def allocate(size: int) -> Any:
            nonlocal most
            pointer = self._pool.malloc(size)
            most = max(most, self._pool.used_bytes())
            return pointer

        with cupy.cuda.using_allocator(allocate):
            yield lambda: int(most - start)


def code_name(source: KernelSource, architecture: str) -> str:
    """Returns the name of a kernel's file in the cache, for a compute capability such as "90"."""
    return (
        f"{source.name}_{source.digest_with('gpu_compiler')}_{_versions()}_sm{architecture}.cubin"
    )


def compile_kernel(source: KernelSource, architecture: str) -> bytes:
    """Returns a kernel's machine code (a cubin) for a compute capability. It needs no card."""
    from jfmerge.compute.gpu_compiler import compile_without_card, cuda_source

    return compile_without_card(cuda_source(source), architecture)


@cache
def _versions() -> str:
    """Only CUDA's major version counts, since a driver runs all code of that version."""
    return f"cupy{cupy.__version__}_cuda{cupy.cuda.driver.get_build_version() // 1000}"


class _CupyCache:
    """Saves CuPy's own kernels with jfmerge's, so that they too can be compiled ahead and shared.

    The names that CuPy gives already identify the source, the compiler and the card.
    """

    def load(self, name: str) -> bytes | None:
        return find_code(f"cupy_{name}")

    def save(self, name: str, cubin: bytes, source: str) -> None:
        save_code(f"cupy_{name}", cubin)
