"""The orientation block of an MTZ batch header, and the geometry that it stands for."""

from dataclasses import dataclass

import numpy as np

from jfmerge.formats.sweep_checks import one_if_constant, unit
from jfmerge.records.arrays import F64, I64
from jfmerge.records.geometry import rotate
from jfmerge.records.sweep import Geometry

INTEGERS = 29
FLOATS = 156

# Positions among the integers.
MISSET_SETS = 10
CRYSTAL = 12
DATA_TYPE = 14
SCAN_AXIS_NUMBER = 15
GONIOSTAT_AXES = 17
DETECTORS = 19
DATASET = 20

# Positions among the floats.
CELL = slice(0, 6)
U_BY_COLUMNS = slice(6, 15)
MISSETS_AT_START = slice(15, 18)
MISSETS_AT_END = slice(18, 21)
DATUM = slice(33, 36)
PHI_START = 36
PHI_END = 37
SCAN_AXIS = slice(38, 41)
BATCH_SCALE = 43
PHI_RANGE = 47
FIRST_AXIS = slice(59, 62)
GONIOSTAT = slice(59, 68)
IDEAL_SOURCE = slice(80, 83)
SOURCE = slice(83, 86)
WAVELENGTH = 86
X_START = 113
X_LIMIT = 114
Y_LIMIT = 116

# The Cambridge frame has the beam along x and the rotation axis along z.
CAMBRIDGE_AXIS = np.array([0.0, 0.0, 1.0])
CAMBRIDGE_SOURCE = np.array([-1.0, 0.0, 0.0])


@dataclass(frozen=True, eq=False)
class BatchHeaders:
    numbers: I64
    """(n,) ascending."""
    integers: I64
    """(n, INTEGERS)"""
    floats: F64
    """(n, FLOATS)"""

    def take(self, selection: slice) -> "BatchHeaders":
        return BatchHeaders(
            self.numbers[selection], self.integers[selection], self.floats[selection]
        )


def b_matrices(cells: F64) -> F64:
    """(n, 3, 3) B of Busing and Levy (1967), in 1/Å, from (n, 6) cells. NaN for a bad cell."""
    lengths, angles = cells[:, :3], np.radians(cells[:, 3:])
    cos, sin = np.cos(angles), np.sin(angles)
    volume = np.sqrt(1 - (cos**2).sum(axis=1) + 2 * cos.prod(axis=1))
    star = sin / (lengths * volume[:, None])
    following, last = [1, 2, 0], [2, 0, 1]
    cos_star = (cos[:, following] * cos[:, last] - cos) / (sin[:, following] * sin[:, last])
    sin_star = np.sqrt(1 - cos_star**2)
    b = np.zeros((len(cells), 3, 3))
    b[:, 0, 0] = star[:, 0]
    b[:, 0, 1] = star[:, 1] * cos_star[:, 2]
    b[:, 0, 2] = star[:, 2] * cos_star[:, 1]
    b[:, 1, 1] = star[:, 1] * sin_star[:, 2]
    b[:, 1, 2] = -star[:, 2] * sin_star[:, 1] * cos[:, 0]
    b[:, 2, 2] = 1 / lengths[:, 2]
    return b


def geometry_candidates(batches: BatchHeaders) -> list[Geometry]:
    """What the headers of one sweep may mean, the documented convention first."""
    if not batches.floats[:, U_BY_COLUMNS].any():
        return []
    ub = one_if_constant(_orientations(batches))
    if ub.ndim == 3:
        # A batch without a header has the orientation of the one before it.
        ub = np.repeat(ub, np.diff(batches.numbers, append=batches.numbers[-1] + 1), axis=0)
    first = batches.floats[0]
    axis = next(v for v in (first[SCAN_AXIS], first[FIRST_AXIS], CAMBRIDGE_AXIS) if v.any())
    sources = [v for v in (first[SOURCE], first[IDEAL_SOURCE], CAMBRIDGE_SOURCE) if v.any()]
    # The source vector should point against the beam, but some programs write the beam itself.
    beams = [sign * unit(v) for v in sources for sign in (-1, 1)]
    settings = [(ub, unit(axis)), *_at_datum(batches, ub)]
    return [Geometry(turned, about, beam) for turned, about in settings for beam in beams]


def _at_datum(batches: BatchHeaders, ub: F64) -> list[tuple[F64, F64]]:
    """UB and the scan axis with the goniostat's axes at their datum angles, if it has any.

    The axes are listed from the base to the crystal, and the scan's angles count from its datum.
    """
    integers, floats = batches.integers[0], batches.floats[0]
    count, scanned = integers[GONIOSTAT_AXES], integers[SCAN_AXIS_NUMBER]
    if not (1 <= scanned <= count <= 3 and floats[DATUM][:count].any()):
        return []
    turn, axes = np.eye(3), unit(floats[GONIOSTAT].reshape(3, 3)[:count])
    carried = []
    for axis, angle in zip(axes, floats[DATUM], strict=False):
        carried.append(turn @ axis)
        turn = turn @ rotate(np.eye(3), axis, angle).T
    return [(turn @ ub, carried[scanned - 1])]


def _orientations(batches: BatchHeaders) -> F64:
    """(n, 3, 3) UB with MOSFLM's missetting angles applied: about x, then y, then z."""
    floats, sets = batches.floats, batches.integers[:, MISSET_SETS, None]
    start, end = floats[:, MISSETS_AT_START], floats[:, MISSETS_AT_END]
    missets = np.select([sets == 1, sets == 2], [start, (start + end) / 2], 0.0)
    u = floats[:, U_BY_COLUMNS].reshape(-1, 3, 3).transpose(0, 2, 1)
    reciprocal_axes = (u @ b_matrices(floats[:, CELL])).transpose(0, 2, 1)
    for axis, angles in zip(np.eye(3), missets.T, strict=True):
        reciprocal_axes = rotate(reciprocal_axes, axis, angles[:, None])
    return np.ascontiguousarray(reciprocal_axes.transpose(0, 2, 1))
