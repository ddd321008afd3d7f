"""The number of threads, a pool of them for Python functions, and BLAS on one thread.

Work is divided according to its size alone, so the number of threads never changes a result.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from threadpoolctl import LibController, ThreadpoolController

from jfmerge.compute.address_space import BLAS_BYTES, require_address_space

Item = TypeVar("Item")
Value = TypeVar("Value")

_BLAS_LOCK = threading.Lock()
_USUAL_THREADS: dict[str, tuple[LibController, int]] = {}
_blas_users = 0


class _ThreadState(threading.local):
    limited: list[LibController] | None = None
    """The libraries that an enclosing `serial_blas` of this thread has limited."""


_THIS_THREAD = _ThreadState()


def available_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def thread_count() -> int:
    """Returns the size of the pool: JFMERGE_THREADS, OMP_NUM_THREADS, or the cores, up to 32 of
    them.
    """
    # Dask's nannies set OMP_NUM_THREADS, so that workers do not fight over the cores.
    for variable in ("JFMERGE_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(variable, "")).isdecimal() and int(text) > 0:
            return int(text)
    return min(available_cores(), 32)


def in_threads(function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Returns `function(item)` for each item, in order. The function must not call `in_threads`."""
    work, function = list(items), serial_blas()(function)
    if len(work) < 2 or thread_count() == 1:
        return [function(item) for item in work]
    return list(_pool().map(function, work))


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limits BLAS to one thread, since it rounds differently with different numbers of threads.

    OpenBLAS has one setting for the whole process, so the last thread to leave restores it. Other
    libraries have a setting for each thread, so every thread that enters sets it.
    """
    global _blas_users
    require_address_space(BLAS_BYTES * (1 + min(_blas_users, thread_count())), "for BLAS")
    outer, libraries = _THIS_THREAD.limited, _blas_libraries("scipy.linalg" in sys.modules)
    if libraries is outer:
        yield
        return
    with _BLAS_LOCK:
        for library in libraries:
            _USUAL_THREADS.setdefault(library.filepath, (library, library.num_threads))
            _set_threads(library, 1)
        _blas_users += 1
    try:
        _THIS_THREAD.limited = libraries
        yield
    finally:
        _THIS_THREAD.limited = outer
        with _BLAS_LOCK:
            _blas_users -= 1
            while _USUAL_THREADS and not _blas_users:
                _set_threads(*_USUAL_THREADS.popitem()[1])


def _set_threads(library: LibController, count: int) -> None:
    if library.num_threads == count:
        return
    # Newer threadpoolctl ignores, without a word, all but the first thread that set OpenBLAS.
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(count)
    release(force=True)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="jfmerge")


@cache
def _blas_libraries(_with_scipy: bool) -> list[LibController]:
    """SciPy brings a second BLAS, which is found only once it is loaded."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
