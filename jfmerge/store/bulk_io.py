"""Reading and writing large arrays quickly: many buffers in one system call, and columns in
threads.

After each system call a thread may wait 5 ms for the GIL, so the number of calls matters. The
threads are not those of the kernels, which must not wait for a disk.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

from jfmerge.compute.threads import thread_count

Item = TypeVar("Item")
Value = TypeVar("Value")

# More only contend for the page cache and the GIL.
_MOST_THREADS = 16
_LEAST_ROWS = 1 << 17
# Threads start only when all others are busy, and most of them wait for a disk.
_POOL_THREADS = 128
# A slice of a few columns stays in a core's cache, and its temporary arrays are reused.
_SLICE_ROWS = 1 << 16
# Linux and macOS take 1024.
_MOST_BUFFERS = 512


def write_at(descriptor: int, buffers: Iterable[Any], position: int) -> None:
    """Writes contiguous buffers one after another. Raises OSError."""
    if not _transfer(os.pwritev, descriptor, buffers, position):
        raise OSError("the file takes no more data")


def read_at(descriptor: int, buffers: Iterable[Any], position: int) -> bool:
    """Fills contiguous buffers one after another. Returns False if the file ends first."""
    return _transfer(os.preadv, descriptor, buffers, position)


def _transfer(
    call: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    buffers: Iterable[Any],
    position: int,
) -> bool:
    views = [view.cast("B") for buffer in buffers if (view := memoryview(buffer)).nbytes]
    done = 0
    while done < len(views):
        count = call(descriptor, views[done : done + _MOST_BUFFERS], position)
        if count == 0:
            return False
        position += count
        while done < len(views) and count >= len(views[done]):
            count -= len(views[done])
            done += 1
        if count:
            views[done] = views[done][count:]
    return True


def map_in_threads(
    function: Callable[[Item], Value], items: Iterable[Item], rows: int, most: int = _MOST_THREADS
) -> list[Value]:
    """Returns `function` of each item, in order. When it returns or raises, no call is running.

    `rows` is the length of the arrays that the calls work on. For short ones no threads are used,
    since they would cost more than they save. At `most` so many are used.
    """
    threads = min(thread_count(), most) if rows >= _LEAST_ROWS else 1
    return share_out(function, items, threads)


def map_slices(
    function: Callable[[slice], Value],
    rows: int,
    size: int = _SLICE_ROWS,
    most: int = _MOST_THREADS,
) -> list[Value]:
    """Returns `function` of consecutive slices of so many rows, as `map_in_threads` does.

    There is one slice even of no rows.
    """
    starts = range(0, max(rows, 1), size)
    return map_in_threads(function, (slice(at, min(at + size, rows)) for at in starts), rows, most)


def share_out(
    function: Callable[[Item], Value], items: Iterable[Item], threads: int
) -> list[Value]:
    """Returns `function` of each item, from this thread and up to `threads` − 1 others.

    The function may call this again. Of several errors, that of the first item is raised.
    """
    waiting = deque(enumerate(items))
    if min(threads, len(waiting)) < 2:
        return [function(item) for _, item in waiting]
    values: list[Any] = [None] * len(waiting)
    errors: dict[int, Exception] = {}

    def work() -> None:
        while not errors:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            try:
                values[number] = function(item)
            except Exception as error:
                errors[number] = error

    helpers: list[Future[None]] = []
    try:
        helpers.extend(in_background(work) for _ in range(min(threads, len(values)) - 1))
        work()
    finally:
        waiting.clear()
        begun = [helper for helper in helpers if not helper.cancel()]
        wait(begun)
    for helper in begun:
        helper.result()
    if errors:
        raise errors[min(errors)]
    return values


def in_background(call: Callable[[], Value]) -> Future[Value]:
    """Begins a call in another thread. Calls begin in the order in which they were given."""
    # NumPy's error state is part of the context.
    return _pool().submit(copy_context().run, call)


@contextmanager
def beside(call: Callable[[], Value]) -> Iterator[Future[Value]]:
    """Runs a call in another thread during the block, which does not end before the call has."""
    begun = in_background(call)
    try:
        yield begun
    finally:
        wait([begun])


@contextmanager
def one_in_background() -> Iterator[Callable[[Callable[[], object], int], None]]:
    """Gives `run(call, rows)`, which waits for the call before and begins this one in a thread.

    `rows` is as in `map_in_threads`. When the block ends, no call is running, and the error of an
    earlier call is raised in place of any later one.
    """
    running: list[Future[object]] = []

    def finish() -> None:
        if running:
            wait(running)
            running.pop().result()

    def run(call: Callable[[], object], rows: int) -> None:
        finish()
        if thread_count() < 2 or rows < _LEAST_ROWS:
            call()
        else:
            running.append(in_background(call))

    try:
        yield run
    finally:
        finish()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_POOL_THREADS, "jfmerge-files")


os.register_at_fork(after_in_child=_pool.cache_clear)
