"""Checks on what a header says about a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import gemmi
import numpy as np
from numpy.typing import ArrayLike

from jfmerge.formats.file_content import UnusableError, damage
from jfmerge.records import limits
from jfmerge.records.arrays import F64
from jfmerge.records.geometry import geometry_predicts
from jfmerge.records.rows import Rows
from jfmerge.records.source import Notice
from jfmerge.records.sweep import Cell, Geometry, Sweep
from jfmerge.records.sweep_check import is_cell
from jfmerge.records.symbols import known_group


def checked_cell(values: ArrayLike) -> Cell:
    if not is_cell(values):
        raise UnusableError(f"{np.asarray(values).tolist()} is not a unit cell")
    a, b, c, alpha, beta, gamma = np.asarray(values, np.float64).tolist()
    limits.check_cell_size((a, b, c))
    return a, b, c, alpha, beta, gamma


def checked_frame_count(frames: float) -> int:
    limits.FRAMES.check(frames)
    if not frames >= 1 or frames != int(frames):
        raise UnusableError(f"a sweep cannot have {frames} frames")
    return int(frames)


def checked_shape(slow: float, fast: float) -> tuple[int, int] | None:
    """Of the detector, where a header knows it."""
    if not (slow >= 1 and fast >= 1):
        return None
    limits.PIXELS.check(float(slow) * float(fast))
    return int(slow), int(fast)


def checked_group(symbol: str, cell: Cell) -> gemmi.SpaceGroup:
    if (group := known_group(symbol, cell)) is None:
        raise UnusableError(f"the space group {symbol!r} is not known")
    return group


def group_of_operators(triplets: Sequence[str]) -> tuple[list[gemmi.Op], gemmi.SpaceGroup | None]:
    """The group is None where they make no setting that has a name."""
    try:
        operators = [gemmi.Op("".join(text.split())) for text in triplets]
        if any(abs(op.det_rot()) != gemmi.Op.DEN**3 for op in operators):
            raise UnusableError("a symmetry operator is not a rotation")
        group = gemmi.find_spacegroup_by_ops(gemmi.GroupOps(operators)) if operators else None
    except (RuntimeError, ValueError, TypeError) as error:
        raise damage(error, "list of symmetry operators") from error
    return operators, group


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
    numbers = (sweep.wavelength, sweep.start_angle, sweep.oscillation, sweep.first_frame)
    for name, value in zip(
        ("wavelength", "start", "frame width", "first frame"), numbers, strict=True
    ):
        if not abs(value) < 1e9:
            raise UnusableError(f"{value} cannot be the {name} of a sweep")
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
