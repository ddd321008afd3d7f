"""The CPU's long arrays, in huge pages that are used again.

A job allocates five times as much as it ever holds, and a fresh page costs more than a pass over
it. The C library could be told to keep its pages, but that would change the program that calls us.

The pool holds little more than the most that its arrays have taken at once since it was released.
"""

import mmap
import os
import threading
import tracemalloc
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jfmerge.errors import address_space_limit

_LEAST_BYTES = 1 << 17
_ALIGNMENT = 128
_PAGE = 2 << 20
_REGION_BYTES = 1 << 30
_SPARE_BYTES = _TOUCHED_AT_ONCE = 8 * _PAGE


class _Region:
    """A mapping that is handed out from its start, so that the same pages serve again."""

    def __init__(self, size: int) -> None:
        self.size = -(-size // _PAGE) * _PAGE
        self.memory = mmap.mmap(-1, self.size + _PAGE, mmap.MAP_PRIVATE)
        with suppress(OSError):
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.origin = -np.frombuffer(self.memory, np.uint8).ctypes.data % _PAGE
        self.gaps = [(0, self.size)]
        """Where each unused range begins and ends, in order."""
        self.touched = bytearray(self.size // _PAGE)

    def used(self) -> int:
        return self.size - sum(stop - start for start, stop in self.gaps)

    def unused_pages(self) -> int:
        return sum(self.touched.count(1, -(-a // _PAGE), b // _PAGE) for a, b in self.gaps)

    def claim(self, size: int) -> int | None:
        """Returns the start of the first gap that is wide enough, or None."""
        for n, (start, stop) in enumerate(self.gaps):
            if stop - start >= size:
                self.gaps[n : n + 1] = [(start + size, stop)] * (start + size < stop)
                return start
        return None

    def touch(self, start: int, stop: int) -> bool:
        """Notes that a range is in use, and returns whether any of its pages is fresh."""
        first, end = start // _PAGE, -(-stop // _PAGE)
        has_fresh = 0 in self.touched[first:end]
        self.touched[first:end] = b"\1" * (end - first)
        return has_fresh

    def give_up(self, start: int, stop: int) -> None:
        low = high = bisect(self.gaps, (start, stop))
        if low > 0 and self.gaps[low - 1][1] == start:
            low, start = low - 1, self.gaps[low - 1][0]
        if high < len(self.gaps) and self.gaps[high][0] == stop:
            high, stop = high + 1, self.gaps[high][1]
        self.gaps[low:high] = [(start, stop)]

    def drop_pages(self, wanted: int) -> int:
        """Returns up to this many unused pages to the system, the last first, and says how many."""
        dropped = 0
        for start, stop in reversed(self.gaps):
            first = -(-start // _PAGE)
            end = self.touched.rfind(1, first, stop // _PAGE) + 1
            while end > first and dropped < wanted:
                begin = max(self.touched.rfind(0, first, end) + 1, first, end - wanted + dropped)
                place = self.origin + begin * _PAGE
                self.memory.madvise(mmap.MADV_DONTNEED, place, (end - begin) * _PAGE)
                self.touched[begin:end] = bytes(end - begin)
                dropped, end = dropped + end - begin, self.touched.rfind(1, first, begin) + 1
        return dropped


class HostPool:
    def __init__(self) -> None:
        self._regions: list[_Region] = []
        # Arrays can die in any thread and at any time, even while this thread holds the lock.
        self._dead: deque[tuple[_Region, int, int]] = deque()
        self._most_used = 0
        self.lock = threading.Lock()
        self.serves_many_jobs = False
        """Set by a worker, which then sees to it that the pool is released when it is idle."""
        self.serves_a_command = False
        """Set by `jfmerge run`, whose process ends with its job."""

    def empty(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        """Returns an uninitialised array, whose memory comes back when it and its views die."""
        length = -(-int(size) * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT
        # Regions would use up a limited address space, and tracemalloc would not see the arrays.
        if length < _LEAST_BYTES or address_space_limit() or tracemalloc.is_tracing():
            return np.empty(size, dtype)
        with self.lock:
            self._collect()
            try:
                region, start = self._claim(length)
            except OSError:
                # NumPy needs less than a region, and otherwise raises the right error.
                return np.empty(size, dtype)
            if region.touch(start, start + length):
                self._drop_beyond(self._most_used + _SPARE_BYTES)
        array = np.frombuffer(region.memory, dtype, size, region.origin + start)
        weakref.finalize(array, self._dead.append, (region, start, start + length)).atexit = False
        return array

    def empty_for_files(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        """Returns an array for data on their way to or from a file.

        It comes from the pool only in jfmerge's own processes, where a merge uses its pages again.
        """
        is_own = self.serves_many_jobs or self.serves_a_command
        return self.empty(size, dtype) if is_own else np.empty(size, dtype)

    @contextmanager
    def touching(self, most: int) -> Iterator[None]:
        """Fetches up to so many bytes of fresh pages in another thread, until the context ends."""
        has_ended = threading.Event()

        def touch() -> None:
            held: list[NDArray[Any]] = []
            while (len(held) + 1) * _TOUCHED_AT_ONCE <= most and not has_ended.is_set():
                held.append(self.empty(_TOUCHED_AT_ONCE, np.uint8))
                held[-1][:: mmap.PAGESIZE] = 0

        with ThreadPoolExecutor(1, "jfmerge-pages") as thread:
            try:
                if most >= _TOUCHED_AT_ONCE and not address_space_limit():
                    thread.submit(touch)
                yield
            finally:
                has_ended.set()

    def cached(self) -> int:
        """Returns the bytes that `release` would give back."""
        with self.lock:
            self._collect()
            return _PAGE * sum(region.unused_pages() for region in self._regions)

    def release(self, keep_a_few: bool = False) -> None:
        """Gives unused pages back. The few that it can keep are enough for a small job."""
        with self.lock:
            self._collect()
            self._drop_beyond(self._used() + _SPARE_BYTES if keep_a_few else 0)
            self._regions = [each for each in self._regions if each.used() or 1 in each.touched]
            self._most_used = self._used()

    def _claim(self, length: int) -> tuple[_Region, int]:
        for region in self._regions:
            if (start := region.claim(length)) is not None:
                self._most_used = max(self._most_used, self._used())
                return region, start
        self._regions.append(_Region(max(length, _REGION_BYTES)))
        return self._claim(length)

    def _collect(self) -> None:
        while self._dead:
            region, start, stop = self._dead.popleft()
            region.give_up(start, stop)

    def _drop_beyond(self, allowed: int) -> None:
        pages = (self._held() - allowed) // _PAGE
        for region in reversed(self._regions):
            pages -= region.drop_pages(pages)

    def _used(self) -> int:
        return sum(region.used() for region in self._regions)

    def _held(self) -> int:
        return _PAGE * sum(region.touched.count(1) for region in self._regions)


POOL = HostPool()
os.register_at_fork(
    before=POOL.lock.acquire, after_in_parent=POOL.lock.release, after_in_child=POOL.lock.release
)
