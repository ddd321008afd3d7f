"""Reading the observations in a store.

The root group has the format version and the completion record, which lists each input's checksum.
The group `input-N` has one input: its sweeps as attributes, and one array for each column. `Store`,
at the end, puts the inputs together as one source of rows.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jfmerge.compute.host_pool import POOL
from jfmerge.errors import raise_on_shortage
from jfmerge.records.arrays import F64, I64
from jfmerge.records.atomic import replacing
from jfmerge.records.rows import COLUMNS, Notice, Rows, absent_value, join_rows
from jfmerge.records.sweep import Geometry, Recording, Sweep, in_folder
from jfmerge.store.bulk_io import map_in_threads
from jfmerge.store.files import input_stamp
from jfmerge.store.zarr_nodes import (
    METADATA,
    Json,
    StoredArray,
    UnusableStoreError,
    check_seal,
    checksum_of,
    encode_json,
    group_document,
    partial_path,
    read_metadata,
    read_unchecked_attributes,
    refusing,
    sealed,
)

FORMAT_VERSION = 1
INPUT_PREFIX = "input-"
RESULT_PREFIX = "result-"
FRAME_RUNS = "frame_runs"
"""(runs, 2): the frame and the length of each run of rows on one frame, in stored order."""

_VERSION_KEY = "jfmerge_format_version"


# The root group


def is_store(path: Path | str) -> bool:
    """Returns whether jfmerge began a store here, be it complete, damaged or of a newer version."""
    metadata = Path(path) / METADATA
    try:
        return metadata.is_file() and f'"{_VERSION_KEY}"'.encode() in metadata.read_bytes()
    except OSError as error:
        raise_on_shortage(path, error)
        return False


def input_node(store: Path, index: int) -> Path:
    return store / f"{INPUT_PREFIX}{index}"


def write_root(store: Path, inputs: list[Json] | None, source: Json | None = None) -> None:
    """Marks the store as complete with these inputs, or with None as incomplete.

    A store of results only has no inputs, but the digest and path of its `source`.
    """
    completion = None if inputs is None else sealed({"inputs": inputs})
    attributes = {_VERSION_KEY: FORMAT_VERSION, "completion": completion}
    if source is not None:
        attributes["source"] = sealed(source)
    with replacing(store / METADATA, partial_path(store)) as new:
        new.write_bytes(encode_json(group_document(attributes)))


def check_unfinished(store: Path) -> None:
    if _read_attributes(store).get("completion") is not None:
        raise UnusableStoreError("it is finished, so its inputs cannot change")


def read_completion(store: Path) -> list[Json]:
    """Returns one entry for each input, with the checksum that covers everything in that input."""
    completion = _read_attributes(store).get("completion")
    if completion is None:
        if source := read_source(store):
            raise UnusableStoreError(
                f"it holds only the results of a job that read the store {source['path']}",
                advice="name that store instead",
            )
        raise UnusableStoreError("it is incomplete, with no completion record")
    return check_seal(store, completion)["inputs"]


def read_source(store: Path) -> Json | None:
    """Returns the digest and path of the source of a store of results only, or else None."""
    source = _read_attributes(store).get("source")
    return None if source is None else check_seal(store, source)


def content_digest(entries: list[Json]) -> str:
    """Returns `Store.digest` for the entries of a completion record."""
    return checksum_of([entry["checksum"] for entry in entries])


def _read_attributes(store: Path) -> Json:
    if not is_store(store):
        raise UnusableStoreError(
            "it is not a jfmerge store" if store.exists() else "it does not exist"
        )
    attributes = read_unchecked_attributes(store)
    version = attributes.get(_VERSION_KEY)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnusableStoreError(
            f"it has format version {version} and needs a newer jfmerge, "
            f"as this one reads up to version {FORMAT_VERSION}"
        )
    if version != FORMAT_VERSION:
        raise UnusableStoreError(
            f"its metadata were altered: there is no format version {version!r}"
        )
    return attributes


# The group of one input


def encode_sweep(sweep: Sweep, prefix: str) -> tuple[Json, dict[str, F64]]:
    """Returns a sweep's attributes and its per-frame arrays, which the attributes name."""
    attributes = {each.name: getattr(sweep, each.name) for each in fields(sweep)}
    # Without it version 0.1.0 can read the store too.
    if not sweep.friedel_mates_lost:
        del attributes["friedel_mates_lost"]
    if not sweep.data_set:
        del attributes["data_set"]
    arrays = {}

    def as_array(name: str, values: F64) -> str:
        arrays[prefix + name] = np.asarray(values, np.float64)
        return prefix + name

    if (geometry := sweep.geometry) is not None:
        ub = as_array("ub", geometry.ub) if geometry.ub.ndim == 3 else geometry.ub
        attributes["geometry"] = {"ub": ub, "axis": geometry.axis, "beam": geometry.beam}
    if sweep.mosaicity is not None:
        attributes["mosaicity"] = as_array("mosaicity", sweep.mosaicity)
    return attributes, arrays


def decode_sweep(attributes: Json, read_array: Callable[[str], F64]) -> Sweep:
    """Returns the sweep that `encode_sweep` gave these attributes for."""

    def array(value: Any) -> F64:
        return read_array(value) if isinstance(value, str) else np.array(value, np.float64)

    decoders: dict[str, Callable[[Any], Any]] = {
        "cell": tuple,
        "recording": Recording,
        "geometry": lambda parts: Geometry(**{key: array(part) for key, part in parts.items()}),
        "mosaicity": array,
        "detector_shape": tuple,
    }
    if unknown := sorted(set(attributes) - {each.name for each in fields(Sweep)}):
        raise UnusableStoreError(f"its sweeps have {unknown}, which need a newer jfmerge")
    decoded = {
        name: decode(attributes[name])
        for name, decode in decoders.items()
        if attributes[name] is not None
    }
    return Sweep(**(attributes | decoded))


@dataclass(frozen=True)
class InputFile:
    """A file that an input was read from, as it was at that time."""

    name: str
    size: int
    mtime_ns: int


@dataclass(frozen=True, eq=False, kw_only=True)
class InputRecord:
    """All that the store records of one input, apart from its rows."""

    index: int
    format: str
    sweeps: tuple[Sweep, ...]
    rows: int
    columns: tuple[str, ...]
    dropped: Mapping[str, int]
    notices: tuple[Notice, ...]
    files: tuple[InputFile, ...]
    checksum: str
    """The SHA-256 of the group's metadata, which covers all its content, but not `files`."""


class StoredInput:
    """One input of a store, given its entry in the completion record."""

    def __init__(self, store: Path, index: int, entry: Json) -> None:
        self._index, self._entry = index, entry
        self._node = input_node(store, index)
        self._attributes = read_metadata(self._node, entry["checksum"])["attributes"]

    def array(self, name: str) -> StoredArray:
        return StoredArray(self._node / name, self._attributes["arrays"][name])

    def arrays(self) -> list[StoredArray]:
        return [self.array(name) for name in self._attributes["arrays"]]

    def record(self) -> InputRecord:
        attributes = self._attributes
        return InputRecord(
            index=self._index,
            format=attributes["format"],
            sweeps=tuple(
                decode_sweep(sweep, lambda name: self.array(name).read())
                for sweep in attributes["sweeps"]
            ),
            rows=self._entry["rows"],
            columns=tuple(self._entry["columns"]),
            dropped=attributes["dropped"],
            notices=tuple(Notice(**notice) for notice in attributes["notices"]),
            files=tuple(InputFile(**file) for file in self._entry["files"]),
            checksum=self._entry["checksum"],
        )

    def rows_per_frame(self) -> I64:
        frame, length = self.array(FRAME_RUNS).read().T
        counts = np.zeros(self._entry["frames"], np.int64)
        np.add.at(counts, frame, length)
        return counts

    def row_ranges(self, first: int, stop: int) -> list[tuple[int, int]]:
        """Returns the (start, stop) of the rows on frames first ≤ frame < stop, at most one a
        piece.
        """
        frame, length = self.array(FRAME_RUNS).read().T
        wanted = (frame >= first) & (frame < stop)
        changes = np.flatnonzero(np.diff(wanted, prepend=False, append=False))
        edges = np.concatenate([[0], np.cumsum(length)])[changes].tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))


# The whole store

# So many inputs are slow to read, and are often scaled several times.
_MANY_INPUTS = 8


class _Contents(NamedTuple):
    """What a store's completion record says, and the stamp of the file that it was read from."""

    stamp: list[int]
    entries: list[Json]
    offsets: list[int]
    """The first frame of each input, followed by the total."""
    columns: list[str]


@dataclass(frozen=True)
class Store:
    """A finished store as a `RowSource`. It returns what was written, or raises InputError.

    Make one with `open`.
    """

    path: Path
    digest: str
    """A hash of the observations and sweeps. It does not cover paths, file times or results."""
    folders: tuple[str, ...] = field(default=(), compare=False)
    """For each input, what a job puts before the names of its sweeps. It is not stored."""
    _contents: list[_Contents] = field(default_factory=list, init=False, repr=False, compare=False)
    _held: list[list[Rows]] = field(default_factory=list, init=False, repr=False, compare=False)

    @classmethod
    def open(cls, path: Path | str) -> Self:
        """Returns the store, having checked all metadata and that every file has its length.

        Chunks are checked when they are read.
        """
        # Workers need not share this process's working directory.
        location = Path(path).absolute()
        with refusing(location):
            store = cls(location, content_digest(read_completion(location)))
            for stored in store._stored_inputs():
                for array in stored.arrays():
                    array.check_shard()
        return store

    @classmethod
    def just_written(
        cls, path: Path, records: Sequence[InputRecord], folders: Sequence[str] = ()
    ) -> Self:
        """Returns the store that was finished with these inputs, without reading it back."""
        store = cls(
            path.absolute(), checksum_of([record.checksum for record in records]), tuple(folders)
        )
        vars(store)["inputs"] = tuple(records)
        return store

    def hold(self, pieces: list[Rows]) -> None:
        """Keeps all rows in memory, as `write_input` gave them, for the next read of all frames.

        That read takes them over, and so needs no disk. Those of many inputs stay for later reads.
        Without pieces, this lets go of any.
        """
        self._held[:] = [pieces] if pieces else []

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the cached inputs, whose per-frame geometry would travel with every task.
        return type(self), (self.path, self.digest, self.folders)

    @cached_property
    def inputs(self) -> tuple[InputRecord, ...]:
        with refusing(self.path):
            return tuple(stored.record() for stored in self._stored_inputs())

    @cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        inputs = zip(self.inputs, self.folders or [""] * len(self.inputs), strict=True)
        return tuple(x for record, folder in inputs for x in in_folder(record.sweeps, folder))

    @cached_property
    def rows(self) -> int:
        return sum(record.rows for record in self.inputs)

    @property
    def dropped(self) -> Mapping[str, int]:
        total: Counter[str] = Counter()
        for record in self.inputs:
            total.update(record.dropped)
        return dict(total)

    @property
    def notices(self) -> tuple[Notice, ...]:
        return tuple(notice for record in self.inputs for notice in record.notices)

    def rows_per_frame(self) -> I64:
        with refusing(self.path):
            self._checked_contents()
            return self._rows_per_frame.copy()

    @cached_property
    def _rows_per_frame(self) -> I64:
        return np.concatenate([stored.rows_per_frame() for stored in self._stored_inputs()])

    def verify(self, index: int | None = None) -> None:
        """Checks every chunk of input `index`, or of all inputs. Raises InputError."""
        with refusing(self.path):
            entries = self._checked_contents().entries
            for number in range(len(entries)) if index is None else [index]:
                arrays = StoredInput(self.path, number, entries[number]).arrays()
                map_in_threads(StoredArray.check_chunks, arrays, entries[number]["rows"])

    def read(self, first: int, stop: int) -> Rows:
        """Returns the rows on frames first ≤ frame < stop, numbered straight through all sweeps.

        They are ordered by input, then piece, then frame, and then as the reader gave them.
        """
        with refusing(self.path):
            _, entries, offsets, names = self._checked_contents()
            if unknown := sorted(set(names) - set(COLUMNS)):
                raise UnusableStoreError(
                    f"it has the columns {unknown}, which need a newer jfmerge"
                )
            if first <= 0 and stop >= offsets[-1]:
                with suppress(IndexError):
                    pieces = self._held.pop()
                    whole = join_rows(pieces, partial(map_in_threads, rows=self.rows), release=True)
                    self.hold([whole] if len(entries) >= _MANY_INPUTS else [])
                    return whole
            inputs = range(
                bisect_right(offsets, first, 1) - 1, bisect_left(offsets, stop, hi=len(entries))
            )
            parts, total = [], 0
            for index in inputs if first < stop else ():
                stored, offset = StoredInput(self.path, index, entries[index]), offsets[index]
                ranges = stored.row_ranges(first - offset, stop - offset)
                count = sum(end - start for start, end in ranges)
                parts.append((stored, entries[index], ranges, offset, slice(total, total + count)))
                total += count
            kinds = {name: kind for name, kind in COLUMNS.items() if name in names}
            rows = {name: POOL.empty_for_files(total, kind) for name, kind in kinds.items()}

            def fill(name: str) -> None:
                column = rows[name]
                for stored, entry, ranges, offset, place in parts:
                    if name in entry["columns"]:
                        stored.array(name).read_into(column[place], ranges)
                    else:
                        column[place] = absent_value(name)
                    if name == "frame" and offset:
                        column[place] += offset

            map_in_threads(fill, rows, total // max(len(parts), 1))
            return rows

    def _checked_contents(self) -> _Contents:
        """Returns the completion record, which is read again only if its file has changed."""
        stamp = input_stamp(self.path / METADATA)
        if not self._contents or self._contents[0].stamp != stamp:
            entries = read_completion(self.path)
            if content_digest(entries) != self.digest:
                raise UnusableStoreError("it was replaced by another store after it was opened")
            offsets = [0, *accumulate(entry["frames"] for entry in entries)]
            names = {name for entry in entries for name in entry["columns"]}
            self._contents[:] = [_Contents(stamp, entries, offsets, sorted(names))]
        return self._contents[0]

    def _stored_inputs(self) -> list[StoredInput]:
        entries = self._checked_contents().entries
        return [StoredInput(self.path, index, entry) for index, entry in enumerate(entries)]
