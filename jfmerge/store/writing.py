"""Writing the observations of a store.

Call `begin_store`, then `write_input` or `link_input` for each input, in any order and from any
process, and then `finish_store`. Until then the store is marked as incomplete, and is refused.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.errors import InputError, read_error
from jfmerge.records.arrays import I32
from jfmerge.records.rows import (
    COLUMNS,
    PIECE_ROWS,
    REQUIRED_COLUMNS,
    Piece,
    Reading,
    Rows,
    row_count,
)
from jfmerge.records.sweep import Sweep, frame_offsets
from jfmerge.store.bulk_io import map_in_threads, one_in_background
from jfmerge.store.checkpoints import CHECKPOINTS
from jfmerge.store.files import remove_path
from jfmerge.store.observations import (
    FRAME_RUNS,
    INPUT_PREFIX,
    RESULT_PREFIX,
    InputFile,
    InputRecord,
    Store,
    check_unfinished,
    encode_sweep,
    input_node,
    is_store,
    write_root,
)
from jfmerge.store.results import link_group
from jfmerge.store.zarr_nodes import (
    PARTIAL_PREFIX,
    ArrayWriter,
    UnusableStoreError,
    group_document,
    move_group,
    partial_folder,
    read_metadata,
    refusing,
    reporting_full_disk,
    write_arrays,
    write_metadata,
)

_RUN_AXES = ("run", "frame_and_length")
_UB_AXES = ("ub_row", "ub_column")


def begin_store(path: Path | str) -> None:
    """Starts an empty store in a new or empty folder, or in place of an earlier store."""
    store = Path(path)
    try:
        with reporting_full_disk(store):
            # Never its parent, which may be a staging folder that was taken from this task.
            store.mkdir(exist_ok=True)
            if not is_store(store) and any(
                not child.name.startswith(PARTIAL_PREFIX) for child in store.iterdir()
            ):
                raise InputError(f"{store} holds files and is not a store; choose another path")
            write_root(store, None)
            for prefix in (INPUT_PREFIX, RESULT_PREFIX, CHECKPOINTS, PARTIAL_PREFIX):
                for directory in store.glob(f"{prefix}*/"):
                    shutil.rmtree(directory)
    except OSError as error:
        raise InputError(f"cannot create the store {store}: {error}") from error


def write_input(
    path: Path | str,
    index: int,
    reading: Reading,
    files: Sequence[Path],
    on_stored: Callable[[Rows], None] = lambda _: None,
) -> InputRecord:
    """Stores one input, a piece at a time, and returns its record.

    It replaces an earlier attempt at the same index. `files` are those that `reading` comes from.
    `on_stored` is given the rows of each piece, in the order and with the frames that are stored.
    """
    store = Path(path)
    with refusing(store):
        check_unfinished(store)
    # Taken before the rows, so that a file that changes meanwhile looks newer than the store.
    stamps = tuple(_stamp(file) for file in files)
    label = str(files[0]) if files else f"input {index}"
    with reporting_full_disk(store), partial_folder(store) as group:
        rows = _RowWriter(group, reading.sweeps, label, on_stored)
        dropped: Counter[str] = Counter()
        with one_in_background() as run:
            for piece in reading.pieces:
                # The next piece is read while this one is written.
                run(partial(rows.append, piece), row_count(piece.rows))
                dropped.update({reason: int(count) for reason, count in piece.dropped.items()})
        checksums = rows.finish()
        sweeps = []
        for number, sweep in enumerate(reading.sweeps):
            encoded, arrays = encode_sweep(sweep, f"sweep-{number}-")
            sweeps.append(encoded)
            frame = f"sweep-{number}-frame"
            axes = {name: [frame, *_UB_AXES][: each.ndim] for name, each in arrays.items()}
            checksums |= write_arrays(group, arrays, axes)
        attributes = {
            "format": reading.format,
            "sweeps": sweeps,
            "dropped": dict(sorted(dropped.items())),
            "notices": [asdict(notice) for notice in reading.notices],
            "arrays": checksums,
        }
        checksum = write_metadata(group, group_document(attributes))
        move_group(group, input_node(store, index))
    return InputRecord(
        index=index,
        format=reading.format,
        sweeps=reading.sweeps,
        rows=rows.count,
        columns=tuple(rows.columns),
        dropped=dict(sorted(dropped.items())),
        notices=reading.notices,
        files=stamps,
        checksum=checksum,
    )


def link_input(path: Path | str, index: int, earlier: Store, record: InputRecord) -> InputRecord:
    """Takes an input from another store, after checking it there, and returns its new record.

    The two stores then share its files, if the file system has hard links.
    """
    store = Path(path)
    earlier.verify(record.index)
    with refusing(store), reporting_full_disk(store), partial_folder(store) as group:
        check_unfinished(store)
        link_group(input_node(earlier.path, record.index), group)
        move_group(group, input_node(store, index))
    return replace(record, index=index)


def finish_store(path: Path | str, records: Iterable[InputRecord]) -> None:
    """Writes the completion record. `records` holds every input from 0 up, in any order."""
    store = Path(path)
    ordered = sorted(records, key=lambda record: record.index)
    indices = [record.index for record in ordered]
    with refusing(store), reporting_full_disk(store):
        check_unfinished(store)
        written = len(list(store.glob(f"{INPUT_PREFIX}*/")))
        if not indices or indices != list(range(written)):
            raise UnusableStoreError(
                f"it is incomplete, with {written} inputs and records {indices}"
            )
        for record in ordered:
            read_metadata(input_node(store, record.index), record.checksum)
        for abandoned in store.glob(f"{PARTIAL_PREFIX}*"):
            remove_path(abandoned)
        entries = [
            {
                "checksum": record.checksum,
                "frames": sum(sweep.frames for sweep in record.sweeps),
                "rows": record.rows,
                "columns": record.columns,
                "files": [asdict(file) for file in record.files],
            }
            for record in ordered
        ]
        write_root(store, entries)


class _RowWriter:
    """Appends pieces to the columns. Each is sorted by frame, so a frame range is one run of it."""

    def __init__(
        self, group: Path, sweeps: Sequence[Sweep], label: str, on_stored: Callable[[Rows], None]
    ) -> None:
        self._group, self._sweeps, self._label, self._on_stored = group, sweeps, label, on_stored
        self._offsets = frame_offsets(sweeps)
        self._runs = ArrayWriter(group / FRAME_RUNS, np.int64, _RUN_AXES, (2,))
        self.columns: dict[str, ArrayWriter] = {}
        self.count = 0

    def append(self, piece: Piece) -> None:
        if not self.columns:
            self._create_columns({*REQUIRED_COLUMNS, *piece.rows})
        self._check_shape(piece)
        frame = piece.rows["frame"]
        if (count := len(frame)) == 0:
            return
        frames, offset = self._sweeps[piece.sweep].frames, int(self._offsets[piece.sweep])
        # A larger piece is stored as several, so that its size changes nothing in the store.
        starts = range(0, count, PIECE_ROWS)
        parts = [frame[start : start + PIECE_ROWS] for start in starts]
        if all(map_in_threads(_ascends, (frame[at : at + PIECE_ROWS + 1] for at in starts), count)):
            self._check_frames(piece.sweep, frame[[0, -1]])
            order, edges = None, np.arange(frames + 1, dtype=frame.dtype)
            counts = [np.diff(np.searchsorted(part, edges)) for part in parts]
        else:
            self._check_frames(piece.sweep, frame)
            # NumPy's stable sort is a radix sort for keys of up to 16 bits.
            orders = [
                part.astype(np.min_scalar_type(frames)).argsort(kind="stable") for part in parts
            ]
            order = np.concatenate(list(map(np.add, orders, starts)))
            counts = list(map(np.bincount, parts))

        def append(name: str) -> NDArray[Any]:
            values = piece.rows[name] if order is None else piece.rows[name].take(order)
            values = values + offset if name == "frame" and offset else values
            self.columns[name].append(values)
            return values

        stored = map_in_threads(append, self.columns, count)
        self._on_stored(dict(zip(self.columns, stored, strict=True)))
        for own in counts:
            occupied = np.flatnonzero(own)
            self._runs.append(np.stack([occupied + offset, own[occupied]], axis=1))
        self.count += count

    def finish(self) -> dict[str, str]:
        if not self.columns:
            self._create_columns(set(REQUIRED_COLUMNS))
        writers = self.columns | {FRAME_RUNS: self._runs}
        checksums = map_in_threads(ArrayWriter.finish, writers.values(), self.count)
        return dict(zip(writers, checksums, strict=True))

    def _create_columns(self, names: set[str]) -> None:
        self.columns = {
            name: ArrayWriter(self._group / name, dtype, ["row"])
            for name, dtype in COLUMNS.items()
            if name in names
        }

    def _check_shape(self, piece: Piece) -> None:
        """Raises ValueError for a piece that shows a mistake in a reader, rather than in a file."""
        found = {name: (values.dtype.type, values.shape) for name, values in piece.rows.items()}
        shape = (row_count(piece.rows),)
        expected = {name: (COLUMNS[name], shape) for name in self.columns}
        if found != expected:
            raise ValueError(f"a piece of {self._label} has the columns {found}, not {expected}")
        if not 0 <= piece.sweep < len(self._sweeps):
            raise ValueError(f"{self._label} has no sweep {piece.sweep}")

    def _check_frames(self, number: int, frame: I32) -> None:
        sweep = self._sweeps[number]
        for extreme in (int(frame.min()), int(frame.max())):
            if not 0 <= extreme < sweep.frames:
                first = sweep.first_frame
                raise InputError(
                    f"{self._label} has a reflection on frame {first + extreme}, outside its "
                    f"sweep of frames {first} to {first + sweep.frames - 1}"
                )


def _ascends(values: I32) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _stamp(file: Path) -> InputFile:
    try:
        status = file.stat()
    except OSError as error:
        raise read_error(error, f"cannot read {file}: {error.strerror}") from error
    return InputFile(file.name, status.st_size, status.st_mtime_ns)
