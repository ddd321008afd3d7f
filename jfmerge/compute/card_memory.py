"""A card's memory, behind CuPy's pool. Arrays are set aside in host memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy
from numpy.typing import NDArray

from jfmerge.compute.memory import Memory

# For what the pool does not see: kernels as they are loaded, and the workspace of cuBLAS.
_HEADROOM = 128 << 20
_FAILED_ALLOCATIONS = (
    "cudaErrorMemoryAllocation",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "_ALLOC_FAILED",
    # cuBLAS says this when it has no room for its handle.
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "bad_alloc",
)


class CardMemory(Memory):
    kind = "GPU memory"

    def __init__(self, card: Any) -> None:
        self._card, self._pool = card, cupy.get_default_memory_pool()
        properties = cupy.cuda.runtime.getDeviceProperties(card.id)
        self.identity = f"card-{bytes(properties['uuid']).hex()}"
        self.total = int(properties["totalGlobalMem"])

    def free(self) -> int:
        try:
            return max(int(self._card.mem_info[0]) + self.cached() - _HEADROOM, 0)
        except RuntimeError as error:
            # The first call makes the context, for which a full card has no room.
            if self.ran_out(error):
                return 0
            raise

    def cached(self) -> int:
        with self._card:
            return int(self._pool.free_bytes())

    def release(self) -> None:
        if self.cached():
            with self._card:
                self._pool.free_all_blocks()

    def set_aside(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        copy = cupy.asnumpy(array)
        return lambda: copy

    def ran_out(self, error: Exception) -> bool:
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
            return None if self.ran_out(error) else str(error)
        return None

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
