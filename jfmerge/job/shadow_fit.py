"""Whether frames, or a mask, are of the detector on which the reflections were measured."""

from dataclasses import dataclass
from pathlib import Path

import gemmi
import numpy as np

from jfmerge.errors import InputError
from jfmerge.records.arrays import F64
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


@dataclass(frozen=True)
class MaskSubject:
    path: Path
    shape: tuple[int, ...]
    detector: Detector | None
    is_ready: bool
    """A user's own mask is only warned of: its pixels can be right where its geometry is not."""


def check_fit(source: RowSource, cell: Cell | None, subject: MaskSubject) -> list[Notice]:
    """Raises InputError where the mask cannot be laid on the reflections."""
    notices, per_frame = [], source.rows_per_frame()
    for sweep, first in zip(source.sweeps, frame_offsets(source.sweeps), strict=False):
        lit = first + np.flatnonzero(per_frame[first : first + sweep.frames])
        if len(lit):
            chosen = np.unique(lit[np.linspace(0, len(lit) - 1, _SAMPLE_FRAMES).astype(int)])
            parts = [source.read(frame, frame + 1) for frame in chosen.tolist()]
            every = [slice(None, None, len(part["h"]) // _ROWS_PER_FRAME + 1) for part in parts]
            rows = join_rows(list(map(take_rows, parts, every)))
            notices += _check_sweep(sweep, rows, cell or sweep.cell, subject)
    return notices[:1]


def _check_sweep(sweep: Sweep, rows: Rows, cell: Cell, subject: MaskSubject) -> list[Notice]:
    name = sweep.name or "the arrays"
    what = f"{subject.path}: {'this mask' if subject.is_ready else 'these frames'}"
    known = np.isfinite(rows["x"] + rows["y"]) if {"x", "y"} <= rows.keys() else np.zeros(1, bool)
    if known.mean() < 1 - _MOST_UNKNOWN:
        raise InputError(
            f"{what} cannot be used: the reflections of {name} lack detector positions"
        )
    rows, (slow, fast) = take_rows(rows, known), subject.shape
    x, y = rows["x"].astype(np.float64), rows["y"].astype(np.float64)
    other = f"{what} cannot be of the detector of {name}: {fast} × {slow} pixels"
    # MTZ headers give the limits of the positions, which programs count from 0 or from 1.
    if sweep.detector_shape and np.abs(np.subtract(sweep.detector_shape, subject.shape)).max() > 1:
        raise InputError(f"{other}, against {sweep.detector_shape[1]} × {sweep.detector_shape[0]}")
    if np.mean((x < 0) | (y < 0) | (x > fast) | (y > slow)) > _MOST_OUTSIDE:
        raise InputError(f"{other}, but its reflections reach {x.max():.0f}, {y.max():.0f}")
    if (detector := subject.detector) is None:
        return []

    hkl = np.column_stack([rows[index] for index in "hkl"]).astype(np.int32)
    sine = (
        (sweep.wavelength or detector.wavelength)
        / 2
        * gemmi.UnitCell(*cell).calculate_1_d2_array(hkl) ** 0.5
    )
    bragg = 2 * np.arcsin(np.clip(sine, 1e-9, 1))
    miss, exchanged = (_miss(detector, *axes, bragg) for axes in ((x, y), (y, x)))
    if miss < _DOUBTFUL:
        return []
    cause = (
        f"the geometry misses the scattering angles of {name} by {miss:.0%}"
        + ", but fits with fast and slow exchanged" * bool(exchanged < miss / 3)
    )
    if miss > _WRONG and not subject.is_ready:
        raise InputError(
            f"{what} do not match the reflections: {cause}; give the frames of this sweep, or "
            "correct --beam-position and --distance"
        )
    return [Notice("mask_geometry", f"{subject.path}: {cause}; check that the mask lies right")]


def _miss(detector: Detector, x: F64, y: F64, bragg: F64) -> float:
    along_fast, along_slow = np.multiply(detector.pixel_size, np.column_stack([x, y])).T
    rays = np.outer(along_fast, detector.fast_axis) + np.outer(along_slow, detector.slow_axis)
    rays += detector.origin
    angle = np.arccos(np.clip(rays @ detector.beam / np.linalg.norm(rays, axis=1), -1, 1))
    return float(np.median(np.abs(angle / bragg - 1)))
