"""Opening an HDF5 file, and telling its damage from a mistake in this program."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py

from jfmerge.formats.file_content import SeekableContent, blamed_on, damage


def load_filters() -> None:
    """Bitshuffle, LZ4 and others, which importing the package registers."""
    import hdf5plugin  # noqa: F401


def open_hdf5(path: Path, content: BinaryIO | None = None) -> AbstractContextManager[Any]:
    load_filters()
    return _opened(path, content)


@contextmanager
def _opened(path: Path, content: BinaryIO | None, **options: Any) -> Iterator[Any]:
    with blamed_on(path):
        try:
            with h5py.File(content or path, "r", **options) as file:
                yield file
        except (KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            # h5py gives HDF5's errors Python's types, so only their origin tells them apart.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith("h5py"):
                raise
            raise damage(error) from error


def open_content(content: SeekableContent, **options: Any) -> AbstractContextManager[Any]:
    """Without the filters, which are slow to load. Links in a compressed file lead nowhere."""
    stream = None if content.decompressed is None else content.open()
    return _opened(content.path, stream, **options)


def open_stream_of_hdf5(path: Path, stream: BinaryIO) -> AbstractContextManager[Any]:
    """Takes no lock, which could make the file's writer fail. Links to other files lead nowhere.

    HDF5's own `locking=False` would clash with any thread that has the file open as usual.
    """
    return _opened(path, stream)
