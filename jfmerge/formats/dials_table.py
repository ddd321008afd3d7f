"""The msgpack container of a DIALS reflection table."""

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
        unpacker = msgpack.Unpacker(
            stream, strict_map_key=False, max_buffer_size=_LARGEST_COLUMN_BYTES, read_size=1 << 20
        )
        try:
            unpacker.read_array_header()
            unpacker.skip()  # The name of the format.
            unpacker.skip()  # Its version, which so far concerns only the shoeboxes.
            for _ in range(unpacker.read_map_header()):
                if (key := _text(unpacker.unpack())) == "data":
                    columns = _read_columns(unpacker, wanted)
                else:
                    entries[key] = unpacker.unpack()
        except msgpack.OutOfData as error:
            raise UnusableError("the reflection table is truncated") from error
        stream.read()  # A decompressor verifies its checksum only at the end.
    if wrong := [name for name, column in columns.items() if len(column) != entries["nrows"]]:
        raise UnusableError(f"the reflection table is damaged: {wrong[0]} has the wrong length")
    identifiers = {key: _text(text) for key, text in entries.get("identifiers", {}).items()}
    return DialsTable(entries["nrows"], identifiers, columns)


def _read_columns(unpacker: Any, wanted: Collection[str]) -> Rows:
    columns: Rows = {}
    for _ in range(unpacker.read_map_header()):
        name = _text(unpacker.unpack())
        if name not in wanted:
            unpacker.skip()
            continue
        type_name, (_, content) = unpacker.unpack()
        if _text(type_name) not in _COLUMN_TYPES:
            raise UnusableError(f"the column {name} has the unexpected type {type_name}")
        columns[name] = np.frombuffer(content, _COLUMN_TYPES[_text(type_name)])
    return columns


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
