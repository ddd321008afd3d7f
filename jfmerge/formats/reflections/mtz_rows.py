"""Converting the columns of an unmerged MTZ file to rows, by the conventions of its writer."""

from dataclasses import dataclass

import numpy as np

from jfmerge.formats.checks import whole_numbers
from jfmerge.formats.mtz import measured_indices
from jfmerge.formats.reflections.rows import (
    applied_factor,
    plausible_partiality,
    to_detector_units,
    typed_rows,
)
from jfmerge.formats.reflections.sweeps import wrap_degrees
from jfmerge.records.arrays import F32, F64, I32, I64, U8, Mask
from jfmerge.records.rows import FIRST_PART, LAST_PART, OVERLOADED, REJECTED, Rows

Columns = dict[str, F32]

PARTIAL = 256  # Added to ISYM.
_FLAG_OVERLOAD = 16


@dataclass(frozen=True, eq=False)
class Conventions:
    """What the program that wrote this file meant by its columns."""

    partials: bool
    scale_divides: bool
    x_is_slow: bool
    first_centre: float
    """The value of XDET and YDET at the centre of the first pixel."""
    inverses: I32 | None
    """The matrices that undo M/ISYM, or None if the file has no symmetry numbers."""
    firsts: I64
    """The first batch of each sweep."""
    starts: F64
    """The ROT at which each sweep starts, which can be ahead of its own batch headers."""
    widths: F64
    """The degrees per frame of each sweep."""


def converted_rows(conventions: Conventions, columns: Columns) -> Rows:
    """Returns typed rows, with the `sweep` of each, and the count of `rejected` ones left out."""
    sweep = np.searchsorted(conventions.firsts[1:], columns["BATCH"], side="right")
    rows = locations(columns, conventions.inverses, conventions.firsts[sweep])
    rows |= _intensities(columns, conventions)
    if "XDET" in columns and "YDET" in columns:
        fast, slow = ("YDET", "XDET") if conventions.x_is_slow else ("XDET", "YDET")
        shift = 0.5 - conventions.first_centre
        rows |= {"x": columns[fast] + shift, "y": columns[slow] + shift}
    if "ROT" in columns:
        rows["delta_phi"] = _delta_phi(columns["ROT"], sweep, rows["frame"], conventions)
    flag, rejected = _whole_or_zero(columns, "FLAG"), 0
    if conventions.partials:
        rows["flags"] = _partial_flags(columns, flag)
    rows = typed_rows(rows) | {"sweep": sweep.astype(np.int32)}
    if not conventions.partials and (rejected := int(np.count_nonzero(flag))):
        kept = np.flatnonzero(flag == 0)
        rows = {name: column.take(kept) for name, column in rows.items()}
    return rows | {"rejected": np.array([rejected])}


def locations(columns: Columns, inverses: I32 | None, first_frame: int | I64) -> Rows:
    """Returns the measured indices of the rows, and their frames from 0."""
    stored = [whole_numbers(columns[name], np.int32, "index") for name in "HKL"]
    isym = symmetry_numbers(columns)
    h, k, l = stored if inverses is None else measured_indices(stored, isym, inverses)
    return {"h": h, "k": k, "l": l, "frame": columns["BATCH"].astype(np.int64) - first_frame}


def symmetry_numbers(columns: Columns) -> I32:
    return whole_numbers(columns["M/ISYM"], np.int32, "M/ISYM") & (PARTIAL - 1)


def _whole_or_zero(columns: Columns, label: str) -> I64:
    """Returns a column as integers, with 0 where it or its value is missing."""
    if (values := columns.get(label)) is None:
        return np.zeros(len(columns["I"]), np.int64)
    return np.where(np.isnan(values), 0, values).astype(np.int64)


def _intensities(columns: Columns, conventions: Conventions) -> Rows:
    """Returns intensities and sigmas in detector units, with their correction and partiality."""
    rows: Rows = {"intensity": columns["I"], "sigma": columns["SIGI"]}
    if "IPR" in columns:
        rows |= {"profile_intensity": columns["IPR"], "profile_sigma": columns["SIGIPR"]}
    ones = np.ones(len(columns["I"]), np.float32)
    lp, qe, scale = (
        applied_factor(columns[label]) if label in columns else ones
        for label in ("LP", "QE", "SCALEUSED")
    )
    rows["correction"] = lp / qe * (1 / scale if conventions.scale_divides else scale)
    applied = rows["correction"].astype(np.float64)
    if conventions.partials:
        equal_share = 1 / np.maximum(_part_numbers(columns)[0], 1)
        fraction = np.clip(np.nan_to_num(columns.get("FRACTIONCALC", equal_share)), 0, 1)
        rows["partiality"] = np.where(_is_partial(columns), fraction, 1)
    else:
        rows["partiality"] = plausible_partiality(columns.get("FRACTIONCALC", ones))
        applied /= rows["partiality"]
    to_detector_units(rows, applied)
    return rows


def _delta_phi(rot: F32, sweep: I64, frame: I64, conventions: Conventions) -> F64:
    """Returns the degrees from the middle of each row's frame to its ROT."""
    starts, widths = conventions.starts, conventions.widths
    return wrap_degrees(rot - starts[sweep] - (frame + 0.5) * widths[sweep])


def _is_partial(columns: Columns) -> Mask:
    return columns["M/ISYM"] >= PARTIAL


def _part_numbers(columns: Columns) -> tuple[I64, I64]:
    """Returns the number of parts of each row's reflection, and which part the row is.

    MPART is 100 × parts + part, or 10 × parts + part in old files.
    """
    mpart = _whole_or_zero(columns, "MPART")
    return np.divmod(np.maximum(mpart, 0), np.where(mpart < 100, 10, 100))


def _partial_flags(columns: Columns, flag: I64) -> U8:
    parts, part = _part_numbers(columns)
    full = ~_is_partial(columns)
    return (
        FIRST_PART * (full | (part == 1))
        + LAST_PART * (full | ((part == parts) & (parts > 0)))
        + OVERLOADED * (flag & _FLAG_OVERLOAD != 0)
        + REJECTED * (flag & ~_FLAG_OVERLOAD != 0)
    ).astype(np.uint8)
