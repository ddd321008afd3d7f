"""The host's memory, within the limit of this process's control group.

Blocks that do not fit are evicted to scratch files in TMPDIR.
"""

import ctypes
import hashlib
import os
import tempfile
import threading
import time
import tracemalloc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from jfmerge.compute.device import Memory
from jfmerge.compute.host_pool import POOL
from jfmerge.errors import ResourceError

_SCRATCH_FILE_BYTES = 256 << 20
_MOST_BYTES_PER_SECOND = 32 << 30
_STALE_SHARE = 1 / 32
_CACHED_SHARE = 1 / 8
_CGROUPS = Path("/sys/fs/cgroup")
# By version: the limit, the use, and the statistics that count what the kernel can drop.
_CGROUP_FILES = {
    2: ("memory.max", "memory.current", ("active_file", "inactive_file")),
    1: (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


class HostMemory(Memory):
    kind = "host memory"

    def __init__(self) -> None:
        installed = int(psutil.virtual_memory().total)
        # SLURM and containers kill at their limit, whatever the machine has free.
        self.total, self._group, self._version = min(
            [(installed, None, 0), *_group_limits()], key=lambda limit: limit[0]
        )
        self.identity = f"host-{hashlib.sha256(str(self._group).encode()).hexdigest()[:12]}"
        self._scratch: Callable[[], _ScratchFile | None] = lambda: None
        self._lock = threading.Lock()
        self._reading = -inf, 0

    def free(self) -> int:
        """Reading the system's files takes longer than many a step. So a recent reading serves,
        less what could have been allocated since, for as long as that is a small part of it.
        """
        (then, free), now = self._reading, time.monotonic()
        if (gone := (now - then) * _MOST_BYTES_PER_SECOND) < free * _STALE_SHARE:
            return free - int(gone)
        free = self._read_free()
        # Only the pool can use what it has cached, so that is kept small and not counted.
        if POOL.cached() > free * _CACHED_SHARE:
            POOL.release()
            free = self._read_free()
        self._reading = now, free
        return free

    def _read_free(self) -> int:
        free = int(psutil.virtual_memory().available)
        if self._group is not None:
            _, in_use, droppable = _CGROUP_FILES[self._version]
            with suppress(OSError, ValueError):
                used = int((self._group / in_use).read_text())
                words = (self._group / "memory.stat").read_text().split()
                used -= sum(int(words[words.index(name) + 1]) for name in droppable)
                free = min(free, self.total - used)
        return free

    def cached(self) -> int:
        return POOL.cached()

    def release(self) -> None:
        POOL.release()
        self._reading = -inf, 0
        # glibc keeps freed arrays of up to 32 MB; other C libraries have no such call.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    @contextmanager
    def caching_within(self, size: int) -> Iterator[None]:
        if POOL.cached() > size * _CACHED_SHARE:
            POOL.release()
        yield

    def spill(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        try:
            with self._lock:
                scratch = self._scratch()
                if scratch is None or scratch.size > _SCRATCH_FILE_BYTES:
                    scratch = _ScratchFile()
                    self._scratch = weakref.ref(scratch)
                return scratch.append(array)
        except OSError as error:
            raise ResourceError(
                f"blocks that do not fit in memory cannot be written to {tempfile.gettempdir()}: "
                f"{error.strerror}; set TMPDIR to a disk with room"
            ) from error

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def lost(self) -> str | None:
        return None

    def use_by_process(self) -> dict[int, int]:
        processes = psutil.process_iter(["memory_info"])
        return {each.pid: use.rss for each in processes if (use := each.info["memory_info"])}

    @contextmanager
    def measuring(self) -> Iterator[Callable[[], int]]:
        tracemalloc.start()
        try:
            yield lambda: tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class _ScratchFile:
    """A file of evicted arrays. Having no name, it vanishes with its last array or process."""

    def __init__(self) -> None:
        self._descriptor, name = tempfile.mkstemp(prefix="jfmerge-blocks-")
        weakref.finalize(self, os.close, self._descriptor)
        Path(name).unlink()
        self.size = 0

    def append(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        start, shape, dtype = self.size, array.shape, array.dtype
        unwritten = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        while len(unwritten):
            written = os.pwrite(self._descriptor, unwritten.data, self.size)
            unwritten, self.size = unwritten[written:], self.size + written
        return lambda: self._read(start, np.empty(shape, dtype))

    def _read(self, start: int, array: NDArray[Any]) -> NDArray[Any]:
        unread = array.reshape(-1).view(np.uint8)
        while len(unread):
            if not (count := os.preadv(self._descriptor, [unread.data], start)):
                raise ResourceError("a block that was evicted to disk has been cut short")
            unread, start = unread[count:], start + count
        return array


def _group_limits() -> Iterator[tuple[int, Path | None, int]]:
    """Yields the limit in bytes, the folder and the version of each of our control groups."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        version, root = (1, _CGROUPS / "memory") if controllers else (2, _CGROUPS)
        own = Path(name.lstrip("/"))
        for group in (root / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):
                yield int((group / _CGROUP_FILES[version][0]).read_text()), group, version
