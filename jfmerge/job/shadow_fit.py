"""Whether frames, or a mask, are of the detector on which the reflections were measured."""

from dataclasses import dataclass
from pathlib import Path

import gemmi
import numpy as np

from jfmerge.errors import InputError
from jfmerge.records.arrays import F64, I64
from jfmerge.records.detector import Detector
from jfmerge.records.rows import Rows, join_rows, take_rows
from jfmerge.records.source import Notice, RowSource
from jfmerge.records.sweep import Cell, Sweep, frame_offsets

_SAMPLE_FRAMES = 8
_ROWS_PER_FRAME = 250
# The median miss in scattering angle, as a part of that angle. Refinement changes a header's
# geometry by less than the first.
_DOUBTFUL = 0.02
_WRONG = 0.1
_MOST_OUTSIDE = 0.02
_MOST_UNKNOWN = 0.01
_LEAST_REACH = 0.6


@dataclass(frozen=True)
class MaskSubject:
    path: Path
    shape: tuple[int, ...]
    detector: Detector | None
    is_ready: bool
    """A user's own mask is only warned of: its pixels can be right where its geometry is not."""


@dataclass(frozen=True)
class _Objection:
    cause: str
    miss: float = np.inf
    """Infinite where the pixels themselves do not fit."""


def check_fit(
    source: RowSource, cell: Cell | None, subject: MaskSubject
) -> tuple[list[bool], list[Notice]]:
    """Which sweeps the mask holds for. Raises InputError if it is none."""
    objections: dict[int, _Objection | None] = {}
    per_frame, offsets = source.rows_per_frame(), frame_offsets(source.sweeps)
    for n, sweep in enumerate(source.sweeps):
        if len(lit := offsets[n] + np.flatnonzero(per_frame[offsets[n] : offsets[n + 1]])):
            name = sweep.name or f"sweep {n + 1}"
            objections[n] = _object(sweep, name, _sample(source, lit), cell or sweep.cell, subject)
    found = {n: each for n, each in objections.items() if each is not None}
    left_out = {n for n, each in found.items() if each.miss > _WRONG}
    if subject.is_ready and left_out == objections.keys():
        left_out = {n for n in left_out if np.isinf(found[n].miss)}
    if left_out and left_out == objections.keys():
        nearest = min(found.values(), key=lambda each: each.miss)
        what = "this mask does" if subject.is_ready else "these frames do"
        advice = "; check --beam-position and --distance" * bool(np.isfinite(nearest.miss))
        raise InputError(
            f"{subject.path}: {what} not match the reflections: {nearest.cause}{advice}"
        )
    notices = []
    for code, sweeps, outcome in (
        ("mask_not_applied", left_out, "the mask is not used on"),
        ("mask_geometry", found.keys() - left_out, "check that the mask lies right on"),
    ):
        if sweeps:
            worst = max((found[n] for n in sorted(sweeps)), key=lambda each: each.miss)
            numbers = ", ".join(str(n + 1) for n in sorted(sweeps))
            notices.append(
                Notice(code, f"{subject.path}: {worst.cause}; {outcome} sweep {numbers}")
            )
    return [n not in left_out for n in range(len(source.sweeps))], notices


def _sample(source: RowSource, frames: I64) -> Rows:
    chosen = np.unique(frames[np.linspace(0, len(frames) - 1, _SAMPLE_FRAMES).astype(int)])
    parts = [source.read(frame, frame + 1) for frame in chosen.tolist()]
    every = [slice(None, None, len(part["h"]) // _ROWS_PER_FRAME + 1) for part in parts]
    return join_rows(list(map(take_rows, parts, every)))


def _object(
    sweep: Sweep, name: str, rows: Rows, cell: Cell, subject: MaskSubject
) -> _Objection | None:
    known = np.isfinite(rows["x"] + rows["y"]) if {"x", "y"} <= rows.keys() else np.zeros(1, bool)
    if known.mean() < 1 - _MOST_UNKNOWN:
        return _Objection(f"those of {name} lack detector positions")
    rows, (slow, fast) = take_rows(rows, known), subject.shape
    x, y = rows["x"].astype(np.float64), rows["y"].astype(np.float64)
    size, own = f"{fast} × {slow} pixels", sweep.detector_shape
    reach = f"{size}, but the reflections of {name} reach {x.max():.0f}, {y.max():.0f}"
    # MTZ headers give the limits of the positions, which programs count from 0 or from 1.
    if own and np.abs(np.subtract(own, subject.shape)).max() > 1:
        return _Objection(f"{size}, against {own[1]} × {own[0]} for {name}")
    if np.mean((x < 0) | (y < 0) | (x > fast) | (y > slow)) > _MOST_OUTSIDE:
        return _Objection(reach)
    if (detector := subject.detector) is None:
        is_short = own is None and min(x.max() / fast, y.max() / slow) < _LEAST_REACH
        return _Objection(reach, _DOUBTFUL) if is_short else None

    hkl = np.column_stack([rows[index] for index in "hkl"]).astype(np.int32)
    inverse_d = gemmi.UnitCell(*cell).calculate_1_d2_array(hkl) ** 0.5
    sine = (sweep.wavelength or detector.wavelength) / 2 * inverse_d
    bragg = 2 * np.arcsin(np.clip(sine, 1e-9, 1))
    miss, exchanged = (_miss(detector, *axes, bragg) for axes in ((x, y), (y, x)))
    cause = f"the geometry misses the scattering angles of {name} by {miss:.0%}"
    if exchanged < miss / 3:
        cause += ", but fits with fast and slow exchanged"
    return None if miss < _DOUBTFUL else _Objection(cause, miss)


def _miss(detector: Detector, x: F64, y: F64, bragg: F64) -> float:
    along_fast, along_slow = np.multiply(detector.pixel_size, np.column_stack([x, y])).T
    rays = np.outer(along_fast, detector.fast_axis) + np.outer(along_slow, detector.slow_axis)
    rays += detector.origin
    angle = np.arccos(np.clip(rays @ detector.beam / np.linalg.norm(rays, axis=1), -1, 1))
    return float(np.median(np.abs(angle / bragg - 1)))
