"""The host's threads. Work is cut by its size alone, so their number never changes a result."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Value = TypeVar("Value")

_BLAS_LOCK = threading.Lock()
_BLAS_LIMITS: list[Any] = []


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def thread_count() -> int:
    # Dask's nannies set OMP_NUM_THREADS, so that workers do not fight over the cores.
    for variable in ("JFMERGE_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(variable, "")).isdecimal() and int(text) > 0:
            return int(text)
    return min(available_cores(), 32)


def in_threads(function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Results in the order of the items. The function must not call this again."""
    work = list(items)
    if len(work) < 2 or thread_count() == 1:
        return [function(item) for item in work]
    return list(_pool().map(function, work))


@contextmanager
def serial_blas() -> Iterator[None]:
    """BLAS rounds differently with different numbers of threads; inside this it has one.

    The setting is the whole process's, so the last to leave restores it.
    """
    with _BLAS_LOCK:
        _BLAS_LIMITS.append(
            _blas_libraries("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")
        )
    try:
        yield
    finally:
        with _BLAS_LOCK:
            _BLAS_LIMITS.pop().restore_original_limits()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="jfmerge")


@cache
def _blas_libraries(_with_scipy: bool) -> ThreadpoolController:
    """SciPy brings a second BLAS, which is found only once it is loaded."""
    return ThreadpoolController()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
