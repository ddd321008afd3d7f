"""The msgpack container of a DIALS reflection table."""

import io
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from jfmerge.formats.file_content import UnusableError, open_stream
from jfmerge.records.rows import Rows

_COLUMN_TYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype("?"),
    "int": np.dtype("<i4"),
    "std::size_t": np.dtype("<u8"),
    "double": np.dtype("<f8"),
    "vec3<double>": np.dtype(("<f8", 3)),
    "cctbx::miller::index<>": np.dtype(("<i4", 3)),
}
_LARGEST_COLUMN_BYTES = 2**32 - 1
_SHORT_ARRAY = 0x90
# msgpack's markers of binary data and of text, which older tables use, and the size of the length.
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}


@dataclass(frozen=True, eq=False)
class DialsTable:
    rows: int
    identifiers: dict[int, str]
    """The experiment that each value of the id column stands for."""
    columns: Rows


def read_table(path: Path, wanted: Collection[str]) -> DialsTable:
    """Only the wanted columns are kept; the shoeboxes can outweigh all the others."""
    entries: dict[str, Any] = {}
    columns: Rows = {}
    with open_stream(path) as stream:
        # It must not read ahead, since the columns are taken from the stream, without its copies.
        unpacker = msgpack.Unpacker(
            stream, strict_map_key=False, max_buffer_size=_LARGEST_COLUMN_BYTES, read_size=1
        )
        try:
            unpacker.read_array_header()
            unpacker.skip()  # The name of the format.
            unpacker.skip()  # Its version, which so far concerns only the shoeboxes.
            for _ in range(unpacker.read_map_header()):
                if (key := _text(unpacker.unpack())) == "data":
                    columns = _read_columns(unpacker, stream, wanted)
                else:
                    entries[key] = unpacker.unpack()
        except msgpack.OutOfData as error:
            raise UnusableError("the reflection table is truncated") from error
        stream.read()  # A decompressor verifies its checksum only at the end.
    if wrong := [name for name, column in columns.items() if len(column) != entries["nrows"]]:
        raise UnusableError(f"the reflection table is damaged: {wrong[0]} has the wrong length")
    identifiers = {key: _text(text) for key, text in entries.get("identifiers", {}).items()}
    return DialsTable(entries["nrows"], identifiers, columns)


def _read_columns(unpacker: Any, stream: Any, wanted: Collection[str]) -> Rows:
    columns: Rows = {}
    for _ in range(unpacker.read_map_header()):
        name = _text(unpacker.unpack())
        if name not in wanted:
            _skip(unpacker, stream)
            continue
        unpacker.read_array_header()
        if (type_name := _text(unpacker.unpack())) not in _COLUMN_TYPES:
            raise UnusableError(f"the column {name} has the unexpected type {type_name}")
        unpacker.read_array_header()
        unpacker.skip()  # The number of rows.
        if (size := _binary_size(stream)) is None:
            content = unpacker.unpack()
        elif stream.readinto(content := np.empty(size, np.uint8)) < size:
            raise msgpack.OutOfData
        columns[name] = np.frombuffer(content, _COLUMN_TYPES[type_name])
    return columns


def _skip(unpacker: Any, stream: Any) -> None:
    marker = stream.peek(1)[:1]
    if marker and marker[0] & 0xF0 == _SHORT_ARRAY:
        for _ in range(unpacker.read_array_header()):
            _skip(unpacker, stream)
    elif (size := _binary_size(stream)) is None:
        unpacker.skip()
    elif size:
        # A seek beyond the end would not fail.
        stream.seek(size - 1, io.SEEK_CUR)
        if not stream.read(1):
            raise msgpack.OutOfData


def _binary_size(stream: Any) -> int | None:
    """If a run of bytes comes next, passes its header and gives its length."""
    marker = stream.peek(1)[:1]
    if not marker or marker[0] not in _LENGTH_BYTES:
        return None
    header = stream.read(1 + _LENGTH_BYTES[marker[0]])
    if len(header) <= _LENGTH_BYTES[marker[0]]:
        raise msgpack.OutOfData
    return int.from_bytes(header[1:], "big")


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
