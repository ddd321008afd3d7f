"""Many buffers in one system call. After each call a thread may wait 5 ms for the GIL."""

import os
from collections.abc import Callable, Iterable
from typing import Any

# Linux and macOS take 1024.
_MOST_BUFFERS = 512


def write_at(descriptor: int, buffers: Iterable[Any], position: int) -> None:
    """Writes contiguous buffers one after another. Raises OSError."""
    if not _transfer(os.pwritev, descriptor, buffers, position):
        raise OSError("the file takes no more data")


def read_at(descriptor: int, buffers: Iterable[Any], position: int) -> bool:
    """Fills contiguous buffers one after another. False if the file ends first."""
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
