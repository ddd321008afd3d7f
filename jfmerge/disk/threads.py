"""Threads for work on files. Those of the kernels must not wait for a disk."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from jfmerge.compute.threads import thread_count

Item = TypeVar("Item")
Value = TypeVar("Value")

# More only contend for the page cache and the GIL.
_MOST_THREADS = 8
_LEAST_ROWS = 1 << 17


def side_by_side(
    function: Callable[[Item], Value], items: Iterable[Item], rows: int
) -> list[Value]:
    """Results in order. However it ends, no call is still running, so files can be removed.

    `rows` is the length of the arrays at stake; for short ones threads cost more than they save.
    """
    work = list(items)
    threads = min(len(work), thread_count(), _MOST_THREADS)
    if threads < 2 or rows < _LEAST_ROWS:
        return [function(item) for item in work]
    # NumPy's error state is part of the context.
    context = copy_context()
    with ThreadPoolExecutor(threads, "jfmerge-files") as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), work))
