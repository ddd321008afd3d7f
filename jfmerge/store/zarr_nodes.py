"""The bytes of a Zarr v3 store: the metadata of groups and arrays, and each array's one shard.

Metadata are strict JSON. The SHA-256 of a node's zarr.json is recorded by its parent, or in a
`seal` of its own. An array is one shard of uncompressed chunks, cut along the first axis, each with
a CRC-32C.

The files are written and read here, not through the zarr package. That package is slow to import,
reads a missing chunk as the fill value, and cannot notice two valid chunks that changed places.
"""

import errno
import hashlib
import json
import math
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jfmerge.compute.host_pool import POOL
from jfmerge.errors import NO_ROOM, InputError, ResourceError, resource_shortage
from jfmerge.records.arrays import U8
from jfmerge.store.bulk_io import map_in_threads, read_at, write_at
from jfmerge.store.checksums import crc, joined_crc

METADATA = "zarr.json"
Json = dict[str, Any]

_NOT_FINITE = "$float"
PARTIAL_PREFIX = ".partial-"

CHUNK_VALUES = 1 << 15
_CRC_BYTES = 4
_CHUNKS_AT_ONCE = 32
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_FILL_VALUES = {"b": False, "i": 0, "u": 0, "f": "NaN", "c": ["NaN", "NaN"]}
_USUAL_ADVICE = "ingest the reflections again"


# Errors


class UnusableStoreError(Exception):
    """Why a store cannot be used. `refusing` adds which store it is and what to do."""

    def __init__(self, cause: str, advice: str = _USUAL_ADVICE) -> None:
        super().__init__(cause)
        self.advice = advice


@contextmanager
def refusing(store: Path) -> Iterator[None]:
    """Turns a fault in reading a store into an InputError, or a ResourceError, that names the
    store.
    """
    try:
        yield
    except (UnusableStoreError, OSError) as error:
        if lack := resource_shortage(error):
            raise ResourceError(f"the store {store} cannot be read: {lack}") from error
        cause = str(error)
        if isinstance(error, FileNotFoundError):
            cause = f"it is incomplete, {error.filename} is missing"
        advice = error.advice if isinstance(error, UnusableStoreError) else _USUAL_ADVICE
        raise InputError(f"the store {store} cannot be used: {cause}; {advice}") from error


@contextmanager
def reporting_full_disk(store: Path) -> Iterator[None]:
    """Turns a lack of room or of other resources into a ResourceError that names the store."""
    try:
        yield
    except OSError as error:
        if (lack := resource_shortage(error)) is None:
            raise
        failure = "no room to write" if error.errno in NO_ROOM else "cannot write"
        raise ResourceError(f"{failure} the store {store}: {lack}") from error


# Metadata


def group_document(attributes: Mapping[str, Any]) -> Json:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def write_metadata(node: Path, document: Json) -> str:
    """Writes a node's zarr.json, and returns its SHA-256 for the parent to record."""
    return _write_json(node, encode_json(document))


def write_sealed_group(node: Path, record: Json) -> None:
    """Writes the zarr.json of a group whose attributes are the record and its seal."""
    plain = _plain(record)
    plain["seal"] = hashlib.sha256(_compact(plain)).hexdigest()
    (node / METADATA).write_bytes(_compact(group_document(plain)))


def read_metadata(node: Path, checksum: str) -> Json:
    """Returns a node's zarr.json. Raises UnusableError unless it has the SHA-256 `checksum`."""
    text = (node / METADATA).read_bytes()
    if hashlib.sha256(text).hexdigest() != checksum:
        raise _altered(node)
    return _decode_json(text)


def read_unchecked_attributes(node: Path) -> Json:
    """Returns the attributes of a group whose checksum no parent records. See `check_seal`."""
    try:
        document = _decode_json((node / METADATA).read_bytes())
        if (document["zarr_format"], document["node_type"]) == (3, "group"):
            return dict(document["attributes"])
    except (ValueError, KeyError, TypeError):
        pass
    raise _altered(node)


def sealed(record: Json) -> Json:
    """Returns the record with a further key, `seal`: the SHA-256 of the rest."""
    return {**record, "seal": checksum_of(record)}


def check_seal(node: Path, record: Any) -> Json:
    """Returns a sealed record without its seal. Raises UnusableError if it was altered."""
    if isinstance(record, dict):
        content = {key: value for key, value in record.items() if key != "seal"}
        if record.get("seal") == checksum_of(content):
            return content
    raise _altered(node)


def checksum_of(value: Any) -> str:
    """Returns the SHA-256 of a value as compact JSON."""
    return hashlib.sha256(encode_json(value)).hexdigest()


def _write_json(node: Path, text: bytes) -> str:
    (node / METADATA).write_bytes(text)
    return hashlib.sha256(text).hexdigest()


def _altered(node: Path) -> UnusableStoreError:
    return UnusableStoreError(f"the metadata in {node / METADATA} were altered")


def encode_json(value: Any) -> bytes:
    """Returns compact JSON. Arrays become lists, and NaN and infinities `{"$float": ...}`."""
    return _compact(_plain(value))


def _compact(plain: Any) -> bytes:
    # Seals hash this text, so its spelling is part of the format.
    return json.dumps(plain, allow_nan=False, separators=(",", ":")).encode()


def _decode_json(text: bytes) -> Any:
    return json.loads(
        text, object_hook=lambda item: float(item[_NOT_FINITE]) if _NOT_FINITE in item else item
    )


def _plain(value: Any) -> Any:
    if isinstance(value, (str, int)) or value is None:
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else {_NOT_FINITE: repr(value)}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        # JSON would turn other keys into strings without a word.
        if not all(isinstance(key, str) and key != _NOT_FINITE for key in value):
            raise TypeError(f"keys must be strings other than {_NOT_FINITE}: {list(value)}")
        return {key: _plain(item) for key, item in value.items()}
    return value


# Groups that appear whole or not at all


def partial_path(store: Path) -> Path:
    """Returns a name that no other writer uses, and that readers of the store ignore."""
    return store / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"


@contextmanager
def partial_folder(store: Path) -> Iterator[Path]:
    """Yields a new folder to write a group in, and removes it unless it was moved away.

    Each writer has its own, since a worker that was given up for dead may still be writing.
    """
    (directory := partial_path(store)).mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def move_group(staged: Path, target: Path) -> None:
    """Renames a finished group into place, replacing any group that is there."""
    while True:
        try:
            staged.rename(target)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        # Deleting it in place would show half a directory. Another writer may move it first.
        with partial_folder(target.parent) as discarded, suppress(FileNotFoundError):
            target.rename(discarded / target.name)


# Arrays


class ArrayWriter:
    """Appends rows to a new array, holding less than one chunk between calls."""

    def __init__(
        self,
        node: Path,
        dtype: DTypeLike,
        dimensions: Sequence[str],
        row_shape: tuple[int, ...] = (),
    ) -> None:
        """`dimensions` names each axis. xarray opens no array without them."""
        self._dimensions = dimensions
        self._dtype = np.dtype(dtype).newbyteorder("<")
        if self._dtype.kind not in _FILL_VALUES:
            raise TypeError(f"{node.name} must hold numbers, not {self._dtype}")
        node.mkdir()
        self._node = node
        self._shard = _shard_path(node, 1 + len(row_shape))
        self._row_shape = row_shape
        row_values = max(1, math.prod(row_shape))
        self._chunk_rows = max(1, CHUNK_VALUES // row_values)
        self._chunk_bytes = self._chunk_rows * row_values * self._dtype.itemsize
        self._rows = 0
        self._pending = b""
        self._checksums: list[int] = []

    def append(self, values: NDArray[Any]) -> None:
        self._rows += len(values)
        data = _bytes_of(values.astype(self._dtype, order="C", casting="equiv", copy=False))
        size = self._chunk_bytes
        room = size - len(self._pending)
        self._pending += data[:room].tobytes()
        if len(self._pending) == size:
            stop = len(data) - (len(data) - room) % size
            self._write([self._pending, *data[room:stop].reshape(-1, size)])
            self._pending = data[stop:].tobytes()

    def finish(self) -> str:
        """Writes the rest, and returns the SHA-256 of the metadata, which list the chunks' CRCs."""
        if not self._checksums:
            # Zarr's chunks are all of one size, so only a lone chunk can go without padding.
            self._chunk_rows, self._chunk_bytes = self._rows, len(self._pending)
        if self._chunk_bytes:
            last = [self._pending.ljust(self._chunk_bytes, b"\0")] if self._pending else []
            self._write(last, _shard_index(len(self._checksums) + len(last), self._chunk_bytes))
        return _write_json(self._node, _compact(self._document()))

    def _write(self, chunks: list[Any], index: bytes = b"") -> None:
        stride = self._chunk_bytes + _CRC_BYTES
        with self._shard.open("r+b" if self._checksums else "wb", buffering=0) as shard:
            # A few at a time, which are then still in the processor's cache when they are written.
            for first in range(0, len(chunks), _CHUNKS_AT_ONCE):
                position, own = (
                    len(self._checksums) * stride,
                    chunks[first : first + _CHUNKS_AT_ONCE],
                )
                self._checksums += (checksums := list(map(crc, own)))
                write_at(shard.fileno(), _in_turn(own, np.array(checksums, "<u4")), position)
            write_at(shard.fileno(), [index], len(self._checksums) * stride)

    def _document(self) -> Json:
        chunk = [max(1, length) for length in (self._chunk_rows, *self._row_shape)]
        shard = [chunk[0] * max(1, len(self._checksums)), *chunk[1:]]
        sharding = {
            "chunk_shape": chunk,
            "codecs": _CODECS,
            "index_codecs": _CODECS,
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self._rows, *self._row_shape],
            "data_type": self._dtype.name,
            "fill_value": _FILL_VALUES[self._dtype.kind],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": {"crc32c": self._checksums},
            # Last, for `without_dimension_names`.
            "dimension_names": self._dimensions,
        }


class StoredArray:
    """An array with verified metadata. Each chunk is verified whenever it is read."""

    def __init__(self, node: Path, checksum: str) -> None:
        document = read_metadata(node, checksum)
        self._shape = document["shape"]
        self._dtype = np.dtype(document["data_type"]).newbyteorder("<")
        self._shard = _shard_path(node, len(self._shape))
        self._checksums = document["attributes"]["crc32c"]
        self._row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        chunk_rows = document["codecs"][0]["configuration"]["chunk_shape"][0]
        self._chunk_bytes = chunk_rows * self._row_bytes

    def files(self) -> list[Path]:
        """Returns the paths of the metadata and, unless the array is empty, of the shard."""
        return [self._shard.with_name(METADATA), *[self._shard] * bool(self._checksums)]

    def check_shard(self) -> None:
        """Checks that the shard is there, with the right length and index. Reads no chunk."""
        if self._checksums:
            with self._shard.open("rb") as shard:
                self._check_index(shard)

    def check_chunks(self) -> None:
        """Checks the checksum of every chunk, holding only a few chunks in memory."""
        if self._checksums:
            chunks = len(self._checksums)
            scratch = np.empty(min(chunks, _CHUNKS_AT_ONCE) * self._chunk_bytes, np.uint8)
            with self._shard.open("rb") as shard:
                for first in range(0, chunks, _CHUNKS_AT_ONCE):
                    self._read_chunks(shard, first, scratch[: (chunks - first) * self._chunk_bytes])

    def read(self) -> NDArray[Any]:
        values = POOL.empty_for_files(math.prod(self._shape), self._dtype).reshape(self._shape)
        self.read_into(values, [(0, len(values))])
        return values

    def read_into(self, out: NDArray[Any], ranges: Iterable[tuple[int, int]]) -> None:
        """Fills a contiguous array with the rows start ≤ row < stop of each range in turn."""
        if out.dtype != self._dtype:
            raise UnusableStoreError(f"{self._shard} holds {self._dtype}, not {out.dtype}")
        if out.size == 0:
            return
        unfilled, size = _bytes_of(out), self._chunk_bytes
        scratch, in_scratch = np.empty(size, np.uint8), None
        with self._shard.open("rb") as shard:
            self._check_index(shard)
            for start, stop in ranges:
                position, end = start * self._row_bytes, stop * self._row_bytes
                while position < end:
                    chunk, skip = divmod(position, size)
                    count = min(size - skip, end - position)
                    if count == size:
                        count *= min((end - position) // size, _CHUNKS_AT_ONCE)
                        self._read_chunks(shard, chunk, unfilled[:count])
                    else:
                        if in_scratch != chunk:
                            self._read_chunks(shard, chunk, scratch)
                            in_scratch = chunk
                        unfilled[:count] = scratch[skip : skip + count]
                    unfilled = unfilled[count:]
                    position += count
        if len(unfilled):
            raise UnusableStoreError(f"{self._shard} holds fewer rows than were recorded")

    def _check_index(self, shard: BinaryIO) -> None:
        index = _shard_index(len(self._checksums), self._chunk_bytes)
        shard.seek(len(self._checksums) * (self._chunk_bytes + _CRC_BYTES))
        if shard.read(len(index) + 1) != index:
            raise UnusableStoreError(f"{self._shard} was truncated or altered")

    def _read_chunks(self, shard: BinaryIO, first: int, out: U8) -> None:
        chunks = out.reshape(-1, self._chunk_bytes)
        buffers = _in_turn(chunks, stored := np.zeros(len(chunks), "<u4"))
        if not read_at(shard.fileno(), buffers, first * (self._chunk_bytes + _CRC_BYTES)):
            raise UnusableStoreError(f"{self._shard} was truncated or altered")
        listed = self._checksums[first : first + len(chunks)]
        if stored.tolist() == listed and crc(out) == joined_crc(listed, self._chunk_bytes):
            return
        for number, (chunk, behind) in enumerate(zip(chunks, stored, strict=True), first):
            if not crc(chunk) == behind == self._checksums[number]:
                raise UnusableStoreError(
                    f"chunk {number} of {self._shard} was altered (wrong checksum)"
                )


def write_arrays(
    group: Path,
    arrays: Mapping[str, NDArray[Any]],
    dimensions: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, str]:
    """Writes arrays into a group, and returns the checksum of each.

    An array that `dimensions` does not list gets dimensions of its own, NAME_dim_0 and so on.
    """

    def write(name: str) -> str:
        values = arrays[name]
        axes = (dimensions or {}).get(name) or [f"{name}_dim_{n}" for n in range(values.ndim)]
        writer = ArrayWriter(group / name, values.dtype, axes, values.shape[1:])
        writer.append(values)
        return writer.finish()

    rows = max(map(len, arrays.values()), default=0)
    return dict(zip(arrays, map_in_threads(write, arrays, rows), strict=True))


def without_dimension_names(metadata: bytes) -> bytes:
    """Returns the zarr.json of an array as version 0.1.0 wrote it for the same values."""
    before, found, _ = metadata.rpartition(b',"dimension_names":')
    return before + b"}" if found else metadata


def _shard_path(node: Path, dimensions: int) -> Path:
    return node / ("c" + ".0" * dimensions)


def _shard_index(chunks: int, chunk_bytes: int) -> bytes:
    """Returns the offset and length of every chunk, as the sharding codec appends them."""
    index = np.full((chunks, 2), chunk_bytes + _CRC_BYTES, "<u8")
    index[:, 0] *= np.arange(chunks, dtype=np.uint64)
    data = index.tobytes()
    return data + _crc_bytes(crc(data))


def _in_turn(chunks: Iterable[Any], checksums: NDArray[Any]) -> list[Any]:
    """Returns the buffers of a run of chunks as a shard has them, each followed by its checksum."""
    return [*chain.from_iterable(zip(chunks, checksums.reshape(-1, 1), strict=True))]


def _bytes_of(values: NDArray[Any]) -> U8:
    return values.reshape(-1).view(np.uint8)


def _crc_bytes(checksum: int) -> bytes:
    return checksum.to_bytes(_CRC_BYTES, "little")
