"""The bytes of a file that may be compressed, and errors that name it."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from jfmerge.errors import NO_ROOM, InputError, JfmergeError, ResourceError

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}


class UnusableError(Exception):
    """Why a file cannot be used. `blamed_on` adds the file's name."""


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while reading into one message that names the file."""
    try:
        yield
    except JfmergeError:
        raise
    except UnusableError as error:
        raise InputError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except IsADirectoryError as error:
        raise InputError(f"{path}: this is a folder, not a reflection file") from error
    except PermissionError as error:
        raise InputError(f"{path}: no permission to read it") from error
    except EOFError as error:
        raise InputError(f"{path}: the compressed file is truncated") from error
    except MemoryError as error:
        raise ResourceError(f"{path}: not enough memory to read it") from error
    except Exception as error:
        # Damage surfaces from zlib, HDF5, msgpack or NumPy as nearly any type.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{path}: the file is damaged or truncated ({cause})") from error


@contextmanager
def written_to(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind: type[JfmergeError] = ResourceError if error.errno in NO_ROOM else InputError
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise kind(f"cannot write to {path}: {reason}") from error


def open_stream(path: Path) -> BinaryIO:
    """The decompressed content, to be read from start to end."""
    decompressor = _decompressor(path)
    return decompressor(path) if decompressor else path.open("rb")


class SeekableContent:
    """The decompressed content, for formats that jump about. Only compressed files are held."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.decompressed: bytes | None = None
        if _decompressor(path):
            with open_stream(path) as stream:
                self.decompressed = stream.read()

    def open(self) -> BinaryIO:
        if self.decompressed is None:
            return self.path.open("rb")
        return io.BytesIO(self.decompressed)


def _decompressor(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        start = file.read(6)
    return next((use for magic, use in _DECOMPRESSORS.items() if start.startswith(magic)), None)
