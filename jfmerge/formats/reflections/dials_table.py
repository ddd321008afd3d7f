"""The container of a DIALS reflection table (.refl): a msgpack map with a block for each column."""

import io
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from jfmerge.compute.host_pool import POOL
from jfmerge.formats.files import UnusableError, damage, fill_from, most_bytes, open_stream
from jfmerge.records import limits
from jfmerge.records.rows import Rows
from jfmerge.records.text import decode_text

_COLUMN_TYPES: dict[str, np.dtype[Any]] = {
    "int": np.dtype("<i4"),
    "std::size_t": np.dtype("<u8"),
    "double": np.dtype("<f8"),
    "vec3<double>": np.dtype(("<f8", 3)),
    "cctbx::miller::index<>": np.dtype(("<i4", 3)),
}
_KINDS = {
    "miller_index": "cctbx::miller::index<>",
    "xyzcal.px": "vec3<double>",
    **dict.fromkeys(("id", "flags", "partial_id", "panel"), "int std::size_t"),
}
"""The types that a column may have, for those that are not doubles."""
# The bytes allowed for a name or for the list of identifiers. Columns do not pass through msgpack.
_LARGEST_OBJECT = 1 << 20
_SHORT_ARRAY = 0x90
# msgpack's markers of binary data and of text, which older tables use, and the size of the length.
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}


@dataclass(frozen=True, eq=False)
class DialsTable:
    """The columns of a reflection table."""

    rows: int
    identifiers: dict[int, str]
    """The identifier of the experiment that each value of the id column stands for."""
    columns: Rows


def read_table(path: Path, wanted: Collection[str]) -> DialsTable:
    """Returns the wanted columns of a table.

    The rest are skipped, since shoeboxes can be very large.
    """
    entries: dict[str, Any] = {}
    columns: Rows = {}
    most = most_bytes(path)
    with open_stream(path) as stream:
        # It must not read ahead, since the columns are read from the stream to save copies.
        unpacker = msgpack.Unpacker(
            stream, raw=True, strict_map_key=False, max_buffer_size=_LARGEST_OBJECT, read_size=1
        )
        try:
            unpacker.read_array_header()
            unpacker.skip()  # The name of the format.
            unpacker.skip()  # Its version, which so far concerns only the shoeboxes.
            for _ in range(unpacker.read_map_header()):
                if (key := _text(unpacker.unpack())) == "data":
                    columns = _read_columns(unpacker, stream, wanted, most)
                else:
                    entries[key] = unpacker.unpack()
                if key == "nrows" and isinstance(entries[key], int):
                    limits.ROWS.check(entries[key])
        except msgpack.OutOfData as error:
            raise UnusableError("the reflection table is truncated") from error
        # msgpack raises TypeError for a key that is a list or a map.
        except (msgpack.UnpackException, ValueError, TypeError) as error:
            raise damage(error, "reflection table") from error
        # A decompressor verifies its checksum only at the end.
        if stream.read(1):
            raise UnusableError("more data follow the reflection table; give each file separately")
    rows, identifiers = entries.get("nrows"), entries.get("identifiers", {})
    if not (isinstance(rows, int) and isinstance(identifiers, dict)):
        raise UnusableError("the reflection table is damaged: it lacks nrows or identifiers")
    if wrong := [name for name, column in columns.items() if len(column) != rows]:
        raise UnusableError(f"the reflection table is damaged: {wrong[0]} has the wrong length")
    return DialsTable(rows, {key: _text(text) for key, text in identifiers.items()}, columns)


def _read_columns(unpacker: Any, stream: Any, wanted: Collection[str], most: int) -> Rows:
    columns: Rows = {}
    for _ in range(unpacker.read_map_header()):
        name = _text(unpacker.unpack())
        if name not in wanted:
            _skip(unpacker, stream, most)
            continue
        unpacker.read_array_header()
        if (type_name := _text(unpacker.unpack())) not in _KINDS.get(name, "double").split():
            raise UnusableError(f"the column {name} has the unexpected type {type_name!r}")
        unpacker.read_array_header()
        unpacker.skip()  # The number of rows.
        if (size := _binary_size(stream, most)) is None:
            content = unpacker.unpack()
        elif not fill_from(stream, content := POOL.empty_for_files(size, np.uint8)):
            raise msgpack.OutOfData
        columns[name] = np.frombuffer(content, _COLUMN_TYPES[type_name])
    return columns


def _skip(unpacker: Any, stream: Any, most: int) -> None:
    """Skips one msgpack object without loading its binary data."""
    objects = 1
    while objects:
        objects -= 1
        marker = stream.peek(1)[:1]
        if marker and marker[0] & 0xF0 == _SHORT_ARRAY:
            objects += unpacker.read_array_header()
        elif (size := _binary_size(stream, most)) is None:
            unpacker.skip()
        elif size:
            # A seek beyond the end would not fail.
            stream.seek(size - 1, io.SEEK_CUR)
            if not stream.read(1):
                raise msgpack.OutOfData


def _binary_size(stream: Any, most: int) -> int | None:
    """Reads the header of binary data and returns their length, or None if none come next."""
    marker = stream.peek(1)[:1]
    if not marker or marker[0] not in _LENGTH_BYTES:
        return None
    header = stream.read(1 + _LENGTH_BYTES[marker[0]])
    size = int.from_bytes(header[1:], "big")
    if len(header) <= _LENGTH_BYTES[marker[0]] or size > most:
        raise msgpack.OutOfData
    return size


def _text(value: object) -> str:
    if not isinstance(value, bytes):
        raise UnusableError("the reflection table is damaged: a name is not text")
    return decode_text(value)
