"""Copies between the host's memory and a card's.

The driver copies pageable memory on one thread, at 4 to 10 GB/s. Several threads, each with a
pinned buffer and a stream of its own, reach 30 to 40.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from itertools import accumulate
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from jfmerge.compute.host_pool import POOL
from jfmerge.compute.threads import available_cores
from jfmerge.records.arrays import U8

_PART_BYTES = 4 << 20
_MOST_THREADS = 8
_SHARED_BYTES, _ALIGNMENT = 1 << 18, 16

Part = tuple[int, U8]
"""An address on the card, and the bytes on the host that belong there."""


class Transfers:
    """The copies to and from one card. They keep their place in the order of the kernels."""

    def __init__(self, card: Any) -> None:
        self._card = card
        self._own = threading.local()

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        """Returns a contiguous array on the card, flattened."""
        if array.nbytes > _PART_BYTES:
            return self.upload_columns([[array]])[0]
        uploaded = cupy.ndarray(array.size, array.dtype)
        _send_small(uploaded.data.ptr, array)
        return uploaded

    def upload_together(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns arrays on the card, flattened. Small ones share one allocation and one copy."""
        if len(arrays) < 2 or not 0 < sum(array.nbytes for array in arrays) <= _SHARED_BYTES:
            return [self.upload(np.ascontiguousarray(array)) for array in arrays]
        parts = [array.tobytes() + bytes(-array.nbytes % _ALIGNMENT) for array in arrays]
        memory: Any = self.upload(np.frombuffer(b"".join(parts), np.uint8)).data
        starts = accumulate(map(len, parts), initial=0)
        return [
            cupy.ndarray(array.size, array.dtype, memory + start)
            for array, start in zip(arrays, starts, strict=False)
        ]

    def upload_columns(self, columns: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
        """Returns each column, which is given in pieces of one type, joined on the card."""
        uploaded, parts, size = [], [], 0
        for pieces in columns:
            if any(piece.dtype != pieces[0].dtype for piece in pieces):
                raise TypeError("the pieces of a column are copied as bytes, so need one type")
            uploaded.append(cupy.empty(sum(piece.size for piece in pieces), pieces[0].dtype))
            address = uploaded[-1].data.ptr
            for piece in pieces:
                parts += _parts(address, np.ascontiguousarray(piece))
                address += piece.nbytes
            size += uploaded[-1].nbytes
        if size > _PART_BYTES:
            self._in_threads(self._send, parts)
        else:
            for part in parts:
                _send_small(*part)
        return uploaded

    def download(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns copies of the arrays in host memory."""
        if sum(array.nbytes for array in arrays) <= _PART_BYTES:
            return [cupy.asnumpy(array) for array in arrays]
        sources = [cupy.ascontiguousarray(array) for array in arrays]
        copies = [POOL.empty_for_files(x.size, x.dtype).reshape(x.shape) for x in arrays]
        pairs = zip(sources, copies, strict=True)
        self._in_threads(self._fetch, [x for on, to in pairs for x in _parts(on.data.ptr, to)])
        return copies

    def _in_threads(self, copy: Callable[[int, U8], None], parts: list[Part]) -> None:
        def copy_all(own: list[Part]) -> None:
            # Not in the pool's initialiser, whose failure on a full card would break it for good.
            if not hasattr(self._own, "stream"):
                self._prepare_thread()
            for part in own:
                copy(*part)

        # The threads' streams do not wait for the kernels that still use this memory.
        cupy.cuda.get_current_stream().synchronize()
        shares = [parts[n::_MOST_THREADS] for n in range(min(len(parts), _MOST_THREADS))]
        futures = [self._threads.submit(copy_all, share) for share in shares]
        try:
            for future in futures:
                future.result()
        finally:
            # After an error or Ctrl-C the arrays are freed, and no copy may still be under way.
            wait(futures)

    def _send(self, address: int, part: U8) -> None:
        self._own.pinned[: len(part)] = part
        self._copy(address, self._own.address, len(part), runtime.memcpyHostToDevice)

    def _fetch(self, address: int, part: U8) -> None:
        self._copy(self._own.address, address, len(part), runtime.memcpyDeviceToHost)
        part[:] = self._own.pinned[: len(part)]

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        runtime.memcpyAsync(target, source, size, kind, self._own.stream.ptr)
        self._own.stream.synchronize()

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(min(_MOST_THREADS, available_cores()), "jfmerge-copy")

    def _prepare_thread(self) -> None:
        self._card.use()
        memory = cupy.cuda.alloc_pinned_memory(_PART_BYTES)
        self._own.pinned, self._own.address = np.frombuffer(memory, np.uint8), memory.ptr
        self._own.stream = cupy.cuda.Stream(non_blocking=True)


def _send_small(address: int, array: NDArray[Any]) -> None:
    # The driver has read pageable memory when this returns, so nothing need wait.
    if array.size:
        kind, stream = runtime.memcpyHostToDevice, cupy.cuda.get_current_stream().ptr
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, kind, stream)


def _parts(address: int, array: NDArray[Any]) -> list[Part]:
    raw = array.reshape(-1).view(np.uint8)
    return [(address + n, raw[n : n + _PART_BYTES]) for n in range(0, len(raw), _PART_BYTES)]
