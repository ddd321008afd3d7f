"""Checks on what a header says about a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jfmerge.formats.file_content import UnusableError
from jfmerge.records.arrays import F64
from jfmerge.records.geometry import geometry_predicts
from jfmerge.records.rows import Rows
from jfmerge.records.source import Notice
from jfmerge.records.sweep import Cell, Geometry, Sweep
from jfmerge.records.sweep_check import MOST_FRAMES, is_cell


def checked_cell(values: ArrayLike) -> Cell:
    if not is_cell(values):
        raise UnusableError(f"{np.asarray(values).tolist()} is not a unit cell")
    a, b, c, alpha, beta, gamma = np.asarray(values, np.float64).tolist()
    return a, b, c, alpha, beta, gamma


def checked_frame_count(frames: float) -> int:
    if not 1 <= frames <= MOST_FRAMES or frames != int(frames):
        raise UnusableError(f"a sweep cannot have {frames} frames")
    return int(frames)


def cell_of_axes(axes: F64) -> F64:
    """(..., 6) cells from (..., 3, 3) real-space axes in rows."""
    lengths = np.linalg.norm(axes, axis=-1)
    directions = axes / lengths[..., None]
    cosines = (directions[..., [1, 0, 0], :] * directions[..., [2, 2, 1], :]).sum(axis=-1)
    return np.concatenate([lengths, np.degrees(np.arccos(cosines))], axis=-1)


def unit(vector: ArrayLike) -> F64:
    """NaN for a vector of no length, which then fails the diffraction condition."""
    given = np.asarray(vector, np.float64)
    return given / np.linalg.norm(given, axis=-1, keepdims=True)


def one_if_constant(ub: F64) -> F64:
    """(3, 3) where the matrix is the same on every frame."""
    constant = ub.ndim == 3 and np.abs(ub - ub[0]).max() <= 1e-6 * np.abs(ub[0]).max()
    return ub[0].copy() if constant else ub


def sweep_name(path: Path, index: int, sweeps: int) -> str:
    return path.name if sweeps == 1 else f"{path.name}:{index + 1}"


def with_tested_geometry(
    sweep: Sweep, candidates: Sequence[Geometry], sample: Rows
) -> tuple[Sweep, list[Notice]]:
    """The sweep with the first candidate that meets the diffraction condition, or a notice."""
    for geometry in candidates:
        if np.isfinite(geometry.ub).all() and geometry_predicts(sweep, geometry, sample):
            return replace(sweep, geometry=geometry), []
    if candidates:
        code, cause = "geometry_unusable", "the geometry does not predict the reflections"
    else:
        code, cause = "geometry_missing", "the file gives no crystal orientation"
    notice = Notice(code, f"{sweep.name}: {cause}, so the sweep is scaled without geometry")
    return replace(sweep, geometry=None), [notice]


def gathered(
    tested: Iterable[tuple[Sweep, list[Notice]]],
) -> tuple[tuple[Sweep, ...], tuple[Notice, ...]]:
    """The sweeps of a file, and one notice of each kind however many sweeps it concerns."""
    sweeps = []
    by_code: dict[str, list[Notice]] = {}
    for sweep, notices in tested:
        sweeps.append(sweep)
        for notice in notices:
            by_code.setdefault(notice.code, []).append(notice)
    return tuple(sweeps), tuple(
        Notice(code, first.message + (f" (likewise {len(more)} more)" if more else ""))
        for code, (first, *more) in by_code.items()
    )
