"""Opening files that may be compressed, reading text, JSON and TOML, and naming a file in errors.

A reader raises `UnusableError` with the cause alone. `blamed_on` turns that, and any error of the
system, into one `InputError` that names the file.
"""

import bz2
import io
import json
import lzma
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from isal import igzip, isal_zlib

from jfmerge.errors import (
    NO_ROOM,
    InputError,
    JfmergeError,
    ResourceError,
    UnwritableError,
    raise_on_shortage,
    resource_shortage,
)
from jfmerge.records import limits
from jfmerge.records.arrays import U8
from jfmerge.records.text import decode_text
from jfmerge.store.bulk_io import map_slices, read_at
from jfmerge.store.files import input_stamp

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": igzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_ENDINGS = (".gz", ".bz2", ".xz")
_UNPACK = "; unpack it first (gzip, bzip2 and xz are read as they are)"
_UNSUPPORTED_PACKING = {
    rb"\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ\x00": "the file is compressed twice; unpack it once",
    rb"PK\x03\x04": "this is a zip archive" + _UNPACK,
    rb"7z\xbc\xaf": "this is a 7-Zip archive" + _UNPACK,
    rb"(?s:.{257})ustar[\0 ]": "this is a tar archive" + _UNPACK,
    rb"\x28\xb5\x2f\xfd": "the file is compressed with zstd" + _UNPACK,
    rb"\x04\x22\x4d\x18": "the file is compressed with lz4" + _UNPACK,
    rb"\x1f\x9d": "the file is compressed as .Z" + _UNPACK,
    rb"\xff\xfe|\xfe\xff|(?:[\t-~]\0){8}": "this is UTF-16 text; save it as UTF-8",
}
_PIECE_BYTES, _FIRST_PIECE_BYTES = 1 << 20, 1 << 25
# A huge page, which only one thread at a time can fill.
_PAGE_BYTES = 2 << 20


class UnusableError(Exception):
    """The cause for which a file cannot be used. `blamed_on` adds the file's name."""


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turns any failure to read `path` into one error whose message names the file and
    the cause.
    """
    try:
        yield
    except (UnusableError, limits.LimitError) as error:
        raise_on_shortage(path, error)
        raise InputError(f"{path}: {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except IsADirectoryError as error:
        raise InputError(f"{path}: this is a folder, not a file") from error
    except PermissionError as error:
        raise InputError(f"{path}: no permission to read it") from error
    except BlockingIOError as error:
        raise InputError(f"{path}: another program has locked it for writing") from error
    except EOFError as error:
        raise InputError(f"{path}: the compressed file is truncated") from error
    except MemoryError as error:
        raise ResourceError(f"{path}: not enough memory to read it") from error
    except (OSError, isal_zlib.error, lzma.LZMAError) as error:  # type: ignore[misc]
        raise_on_shortage(path, error)
        # Only the system's errors have a number; gzip, bzip2 and HDF5 raise theirs without.
        if reason := getattr(error, "errno", None) and getattr(error, "strerror", None):
            raise InputError(f"{path}: cannot be read: {reason}") from error
        raise InputError(f"{path}: {damage(error)}") from error


def damage(error: Exception, what: str = "file") -> UnusableError:
    """Returns a library's complaint about a file's content as an error of one line."""
    return UnusableError(f"the {what} is damaged or truncated ({' '.join(str(error).split())})")


@contextmanager
def written_to(path: str | Path) -> Iterator[None]:
    """Turns any failure to write into one error that names `path`.

    Where these contexts are nested, a full disk is reported by the outermost. The message then
    names the user's folder, and not the hidden file that was being written.
    """
    try:
        yield
    except OSError as error:
        if lack := resource_shortage(error):
            raise ResourceError(f"cannot write to {path}: {lack}") from error
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise UnwritableError(f"cannot write to {path}: {reason}") from error
    except JfmergeError as error:
        if isinstance(cause := error.__cause__, OSError) and cause.errno in NO_ROOM:
            raise ResourceError(f"cannot write to {path}: {resource_shortage(cause)}") from cause
        raise


def open_stream(path: Path) -> BinaryIO:
    """Returns a stream of the file's content, decompressed if it is gzip, bzip2 or xz."""
    if decompressor := _decompressor(path):
        return io.BufferedReader(_BoundedReader(decompressor(path), path))
    return path.open("rb")


def fill_from(stream: Any, out: U8) -> bool:
    """Fills an array from `open_stream`, on several threads if it can. Returns False at the end."""
    if isinstance(stream.raw, _BoundedReader):
        return stream.readinto(out) == len(out)
    start = stream.seek(len(out), io.SEEK_CUR) - len(out)

    def fill(part: slice) -> bool:
        return read_at(stream.fileno(), [out[part]], start + part.start)

    return all(map_slices(fill, len(out), _PAGE_BYTES))


def most_bytes(path: Path) -> int:
    """Returns an upper bound on the decompressed size, for checking the lengths in headers."""
    size = path.stat().st_size
    return max(limits.EXPANSION * size, limits.FREE_EXPANSION) if _decompressor(path) else size


def refuse_unsupported_packing(head: bytes) -> None:
    """Refuses archives, UTF-16 and unsupported compression, by the first bytes of the file."""
    for pattern, cause in _UNSUPPORTED_PACKING.items():
        if re.match(pattern, head):
            raise UnusableError(cause)


class SeekableContent:
    """A file's decompressed content, for formats that need random access.

    A compressed file is held in memory. Any other is read from the disk.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.decompressed: bytes | None = None
        self._stamp = input_stamp(path)[:2]
        if _decompressor(path):
            with open_stream(path) as stream:
                self.decompressed = stream.read()

    def open(self) -> BinaryIO:
        if self.decompressed is None:
            return self.path.open("rb")
        return io.BytesIO(self.decompressed)

    def read(self, start: int, size: int) -> bytes | memoryview:
        """Returns a part that lies within the content. Several threads may call this at once."""
        if self.decompressed is not None:
            return memoryview(self.decompressed)[start : start + size]
        with self.open() as file:
            file.seek(start)
            part = file.read(size)
        if len(part) < size or input_stamp(self.path)[:2] != self._stamp:
            raise UnusableError("the file was changed while it was read")
        return part


def read_text(path: Path, limit: limits.Limit | None = None) -> str:
    """Returns the text of a file, with every line ending in a line feed. `limit` bounds
    its size.
    """
    if limit:
        limit.check(path.stat().st_size)
    with open_stream(path) as stream:
        refuse_unsupported_packing(stream.peek(512))  # type: ignore[attr-defined]
        text = decode_text(stream.read())
    if limit:
        limit.check(len(text))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # DOS editors mark the end of a file with this character.
    return text.removesuffix("\x1a")


def read_ascii(path: Path) -> bytes:
    """Returns the text as ASCII for gemmi, with a ? for any other character.

    No value that jfmerge uses holds such a character.
    """
    return read_text(path).encode("ascii", "replace")


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file."""
    try:
        return json.loads(read_text(path, limits.JSON_BYTES), strict=False)
    except (ValueError, RecursionError) as error:
        raise UnusableError(f"the file is truncated, or is not JSON ({error})") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Returns the settings in a TOML file, with keys in lower case and with _ for -.

    Tables and repeated keys are refused.
    """
    with blamed_on(path):
        if path.is_char_device():
            raise UnusableError("this is a device; give a regular file")
        text = read_text(path, limits.SETTINGS_BYTES)
        try:
            content = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UnusableError(f"not a TOML file: {error}{_toml_advice(text, error)}") from error
        values: dict[str, Any] = {}
        for written, value in content.items():
            if isinstance(value, dict):
                raise UnusableError(f"{written!r} is a table; write its keys without a heading")
            if (name := written.strip().lower().replace("-", "_")) in values:
                raise UnusableError(f"{name} is given twice")
            values[name] = value
        return values


def _toml_advice(text: str, error: Exception) -> str:
    """Returns the line at fault and a hint at the usual mistake, to follow the parser's message."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip()[:120]
    if "\xa0" in line:
        return f": {line!r}; type a plain space for the no-break one"
    if "\\" in line:
        return f": {line!r}; write a path with /, or in single quotes"
    return f": {line!r}; write key = value, with text in straight quotes, and true in lower case"


def plain_name(path: Path) -> Path:
    """Returns the path without the ending that a compressor adds, such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in _ENDINGS else path


def find_file(wanted: Path) -> Path | None:
    """Returns the file of this name, or None.

    It may also be compressed, or named in another letter case.
    """
    for ending in ("", *_ENDINGS):
        if (exact := Path(f"{wanted}{ending}")).is_file():
            return exact
    found, name = [], wanted.name.casefold()
    # A folder may let its files be read without letting itself be listed.
    with suppress(PermissionError):
        found = [x for x in wanted.parent.iterdir() if plain_name(x).name.casefold() == name]
    found = sorted(filter(Path.is_file, found))
    if len(found) > 1:
        raise InputError(f"{found[0]}, {found[1]}: either could be meant as {wanted.name}")
    return found[0] if found else None


class _BoundedReader(io.RawIOBase):
    """A decompressor's output, which fails once it exceeds `most_bytes`."""

    def __init__(self, source: Any, path: Path) -> None:
        self._source, self._path, self._most = source, path, most_bytes(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._piece(min(len(buffer), _PIECE_BYTES))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        # A gzip file ends with its size, and the first piece is not copied. Any size is safe.
        with self._path.open("rb") as file:
            file.seek(max(file.seek(0, io.SEEK_END) - 4, 0))
            likely = int.from_bytes(file.read(4), "little")
        whole = io.BytesIO(self._piece(min(likely, _FIRST_PIECE_BYTES)))
        whole.seek(0, io.SEEK_END)
        while piece := self._piece(_PIECE_BYTES):
            whole.write(piece)
        return whole.getvalue()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._source.seek(offset, whence)

    def close(self) -> None:
        self._source.close()
        super().close()

    def _piece(self, size: int) -> bytes:
        piece = self._source.read(size)
        if self._source.tell() > self._most:
            raise limits.LimitError(
                f"the compressed file expands to over {limits.EXPANSION} times its size, which is "
                "the limit; if it is sound, unpack it first"
            )
        return piece


def _decompressor(path: Path) -> Callable[[Path], Any] | None:
    """Returns the function that opens this compressed file, or None for a plain file."""
    # Reading the first bytes of a pipe would consume them.
    if path.is_fifo():
        return None
    with path.open("rb") as file:
        start = file.read(6)
    return next((use for magic, use in _DECOMPRESSORS.items() if start.startswith(magic)), None)
