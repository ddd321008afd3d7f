"""Observations that a caller holds in memory."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from jfmerge.errors import InputError
from jfmerge.records import limits
from jfmerge.records.geometry import geometry_predicts
from jfmerge.records.rows import COLUMNS, REQUIRED_COLUMNS, Rows, row_count, take_rows
from jfmerge.records.source import PIECE_ROWS, Notice, Piece, Reading
from jfmerge.records.sweep import Recording, Sweep
from jfmerge.records.sweep_check import checked_sweep


class Reflections:
    """One sweep and its rows, as arrays of one length named as in `records.rows`.

    Arrays that already have their column's type are used in place and never changed.
    """

    def __init__(self, sweep: Sweep, **columns: ArrayLike) -> None:
        columns = {name: values for name, values in columns.items() if values is not None}
        if unknown := sorted(set(columns) - set(COLUMNS)):
            raise InputError(f"unknown columns {unknown}; the columns are {list(COLUMNS)}")
        if missing := [name for name in REQUIRED_COLUMNS if name not in columns]:
            raise InputError(f"the columns {missing} are missing")
        self.sweep = sweep = checked_sweep(sweep)
        if sweep.recording != Recording.FULLS and "partiality" not in columns:
            raise InputError("partials need the column partiality")
        self.rows: Rows = {name: _as_column(name, values) for name, values in columns.items()}
        lengths = {name: len(column) for name, column in self.rows.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"the columns differ in length: {lengths}")
        frame = self.rows["frame"]
        if len(frame) == 0:
            raise InputError("the arrays hold no reflections")
        limits.check_indices(*(self.rows[name] for name in "hkl"))
        if frame.min() < 0 or frame.max() >= sweep.frames:
            raise InputError(
                f"frame runs from {frame.min()} to {frame.max()}, but a sweep of {sweep.frames} "
                f"frames has 0 to {sweep.frames - 1}"
            )

    def __len__(self) -> int:
        return row_count(self.rows)

    def reading(self, piece_rows: int = PIECE_ROWS) -> Reading:
        pieces = (
            Piece(0, take_rows(self.rows, slice(start, start + piece_rows)))
            for start in range(0, len(self), piece_rows)
        )
        sweep = self.sweep
        if sweep.geometry is None or geometry_predicts(sweep, sweep.geometry, self.rows):
            return Reading("arrays", (sweep,), pieces)
        message = "the geometry does not predict the reflections, so they are scaled without it"
        notices = (Notice("geometry_unusable", message),)
        return Reading("arrays", (replace(sweep, geometry=None),), pieces, notices)


def _as_column(name: str, values: ArrayLike) -> np.ndarray:
    if np.ma.is_masked(values):
        values = np.ma.filled(np.ma.asarray(values, np.float64), np.nan)
    given = np.asarray(values)
    if given.ndim != 1 or given.dtype.kind not in "biuf":
        raise InputError(f"column {name} must be a one-dimensional array of numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        column = np.ascontiguousarray(given, COLUMNS[name])
    if column.dtype != given.dtype and column.dtype.kind != "f" and (column != given).any():
        raise InputError(f"column {name} must hold whole numbers that fit {column.dtype}")
    return column
