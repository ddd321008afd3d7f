"""From a file's columns to the rows and pieces of `records`."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.file_content import UnusableError
from jfmerge.records import limits
from jfmerge.records.arrays import F32, Mask
from jfmerge.records.rows import COLUMNS, Rows, take_rows
from jfmerge.records.source import PIECE_ROWS, Piece

INVALID = "invalid"
REJECTED_BY_INTEGRATOR = "rejected_by_integrator"

_NAMES = {"h": "index", "k": "index", "l": "index", "frame": "frame number"}
_MEASURED = ("intensity", "sigma", "profile_intensity", "profile_sigma")


def whole_numbers(values: NDArray[Any], dtype: type[np.generic], what: str) -> NDArray[Any]:
    """Cast, refusing what the cast would round or wrap."""
    cast = np.ascontiguousarray(values, dtype)
    if cast.dtype != values.dtype and (wrong := cast != values).any():
        if what == "index":
            limits.check_indices(values[wrong])
        raise UnusableError(f"{values[wrong].flat[0]:g} is not a valid {what}")
    return cast


def typed_rows(columns: Rows) -> Rows:
    """Contiguous columns of the types that `records.rows` gives them."""
    return {
        name: np.ascontiguousarray(values, COLUMNS[name])
        if COLUMNS[name] is np.float32
        else whole_numbers(values, COLUMNS[name], _NAMES.get(name, name))
        for name, values in columns.items()
    }


def located(*columns: NDArray[Any]) -> Mask:
    """The rows with a number in each of the columns that say which reflection they are, and where.

    A row without cannot be stored. Any other fault of a row is found and counted by the scaling.
    """
    known = np.isfinite(columns[0])
    for column in columns[1:]:
        known &= np.isfinite(column)
    return known


def applied_factor(values: NDArray[Any]) -> F32:
    """A factor that a file says it has applied, or 1 where it cannot be one."""
    return np.where((values > 1e-12) & (values < 1e12), values, 1).astype(np.float32)


def recorded_fraction(values: NDArray[Any]) -> F32:
    """The partiality of a full that was already extrapolated; 1 where none is given."""
    return np.where((values > 0) & (values < 1), values, 1).astype(np.float32)


def to_detector_units(rows: Rows, factor: NDArray[Any]) -> None:
    """Divide every intensity and sigma by a factor that the file had applied."""
    for name in _MEASURED:
        if name in rows:
            rows[name] = rows[name] / factor


def pieces_by_sweep(rows: Rows, sweep: NDArray[Any], dropped: Mapping[str, int]) -> Iterator[Piece]:
    """Split rows by sweep and size. The first piece, which may be empty, carries `dropped`."""
    counts = {reason: int(count) for reason, count in dropped.items() if count}
    if len(sweep) == 0:
        yield Piece(0, rows, counts)
        return
    if (sweep[1:] < sweep[:-1]).any():
        order = np.argsort(sweep, kind="stable")
        rows, sweep = take_rows(rows, order), sweep[order]
    edges = [0, *(np.flatnonzero(np.diff(sweep)) + 1).tolist(), len(sweep)]
    for first, stop in pairwise(edges):
        for start in range(first, stop, PIECE_ROWS):
            part = take_rows(rows, slice(start, min(start + PIECE_ROWS, stop)))
            yield Piece(int(sweep[first]), part, counts)
            counts = {}
