"""Where each full stands in the table of corrections.

The logarithm of a full's systematic factor is the sum of four entries of one flat table:
scale[frame] + decay[frame] × (pivot − 1/d²) / 2 + absorption[direction] + response[pixel].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, isfinite
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Grouping
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F32, F64, I32
from jfmerge.records.geometry import middle_angles, rotate
from jfmerge.records.sweep import Sweep
from jfmerge.scaling.fulls import Fulls
from jfmerge.scaling.groups import GroupBlock
from jfmerge.symmetry.directions import cube_cell
from jfmerge.symmetry.indices import reciprocal_vector

CUBE_SIDE = 32
DIRECTION_CELLS = 6 * CUBE_SIDE**2

_FACE_CELLS = 64
# (fast pixels, gap, slow pixels, gap) of one module: PILATUS, EIGER, EIGER2 and JUNGFRAU.
_MODULE_SIZES = ((487, 7, 195, 17), (1030, 10, 514, 37), (1028, 12, 512, 38), (1030, 8, 514, 36))
# For other detectors. It fits CCD mosaics of 2 × 2 and 3 × 3.
_OTHER_MODULES = (6, 6)


@dataclass(frozen=True)
class Face:
    """A grid of cells over one detector. Pairs are (slow, fast)."""

    first_cell: int
    pixels: tuple[float, float]
    modules: tuple[int, int]

    @property
    def cells(self) -> tuple[int, int]:
        """A whole number per module. Equal parts of the face meet within the gaps."""
        slow, fast = (count * -(-_FACE_CELLS // count) for count in self.modules)
        return slow, fast


class _Lookup(NamedTuple):
    """One row per frame. A first cell is −1 where the sweep lacks what the term needs."""

    axes: F64
    """a*, b*, c* at rotation angle 0."""
    incident: F64
    """The incident wave vector, turned back with the crystal to angle 0."""
    first_direction: I32
    first_pixel: I32
    rows: I32
    columns: I32
    rows_per_pixel: F64
    columns_per_pixel: F64


@dataclass(frozen=True, eq=False)
class Layout:
    frames: int
    pivot: float
    """The 1/d² at which decay changes nothing, so that it hardly trades against scale."""
    first_direction: tuple[int | None, ...]
    """By sweep."""
    faces: tuple[Face, ...]
    size: int
    lookup: _Lookup


class Places(NamedTuple):
    """One row per full; a cell is −1 where it is not known."""

    frame: I32
    lever: F32
    """(pivot − 1/d²) / 2"""
    direction: I32
    pixel: I32
    frames: int


@dataclass(frozen=True, eq=False)
class PlacedBlock:
    block: GroupBlock
    places: Places
    by_direction: Grouping
    by_pixel: Grouping


def lay_out(sweeps: Sequence[Sweep], pivot: float, reach: tuple[float, float] | None) -> Layout:
    """`reach` is the largest (slow, fast) position of any full, for detectors of unknown size."""
    frames = sum(sweep.frames for sweep in sweeps)
    size = 2 * frames
    directions: list[int | None] = []
    for sweep in sweeps:
        oriented = sweep.geometry is not None and sweep.wavelength > 0 and sweep.oscillation != 0
        directions.append(size if oriented else None)
        size += DIRECTION_CELLS * oriented
    faces: dict[tuple[float, float] | None, Face] = {}
    for sweep in sweeps if reach else ():
        shape = sweep.detector_shape or reach
        if shape is not None and shape not in faces:
            faces[shape] = Face(size, shape, _modules(shape))
            size += int(np.prod(faces[shape].cells))
    each = [
        _sweep_lookup(sweep, first, faces.get(sweep.detector_shape or reach))
        for sweep, first in zip(sweeps, directions, strict=True)
    ]
    lookup = _Lookup(*(np.concatenate(columns) for columns in zip(*each, strict=True)))
    return Layout(frames, pivot, tuple(directions), tuple(faces.values()), size, lookup)


def pixel_reach(block: GroupBlock) -> F64:
    """The largest (slow, fast) position in the block, or 0 without positions."""
    xp, fulls = block.device.xp, block.fulls
    if len(fulls.x) == 0:
        return np.zeros(2)
    return np.array([float(xp.where(xp.isfinite(at), at, 0).max()) for at in (fulls.y, fulls.x)])


def place_block(block: GroupBlock, layout: Layout) -> PlacedBlock:
    device, count = block.device, len(block.group)
    places = Places(
        frame=block.fulls.frame,
        lever=device.empty(count, np.float32),
        direction=device.empty(count, np.int32),
        pixel=device.empty(count, np.int32),
        frames=layout.frames,
    )
    lookup = device.upload_record(layout.lookup)
    _place_fulls(
        device,
        count,
        block.fulls,
        block.group,
        block.groups.inverse_d2,
        layout.pivot,
        lookup,
        places,
    )
    return PlacedBlock(
        block,
        places,
        device.group_by(places.direction, layout.size),
        device.group_by(places.pixel, layout.size),
    )


def correction_factors(placed: PlacedBlock, table: F64) -> F32:
    """What multiplies each full, on the device."""
    device = placed.block.device
    factor = device.empty(len(placed.places.frame), np.float32)
    _factors(device, len(factor), placed.places, device.upload(table), factor)
    return factor


def table_sum(places: Places, i: int, table: F64) -> float:
    """For kernels."""
    frame = int(places.frame[i])
    value = table[frame] + table[places.frames + frame] * places.lever[i]
    if places.direction[i] >= 0:
        value += table[places.direction[i]]
    if places.pixel[i] >= 0:
        value += table[places.pixel[i]]
    return float(value)


def _modules(shape: tuple[float, float]) -> tuple[int, int]:
    for fast, fast_gap, slow, slow_gap in _MODULE_SIZES:
        down, down_left = divmod(shape[0] + slow_gap, slow + slow_gap)
        across, across_left = divmod(shape[1] + fast_gap, fast + fast_gap)
        if down_left == across_left == 0:
            return int(down), int(across)
    return _OTHER_MODULES


def _sweep_lookup(sweep: Sweep, first_direction: int | None, face: Face | None) -> _Lookup:
    axes, incident = np.zeros((sweep.frames, 3, 3)), np.zeros((sweep.frames, 3))
    if first_direction is not None and sweep.geometry is not None:
        axes[:] = np.swapaxes(sweep.geometry.ub, -1, -2)
        angles = middle_angles(sweep, np.arange(sweep.frames))
        incident = rotate(
            sweep.geometry.beam[None] / sweep.wavelength, sweep.geometry.axis, -angles
        )
    face = face or Face(-1, (1, 1), (1, 1))
    return _Lookup(
        axes,
        incident,
        np.full(sweep.frames, -1 if first_direction is None else first_direction, np.int32),
        np.full(sweep.frames, face.first_cell, np.int32),
        np.full(sweep.frames, face.cells[0], np.int32),
        np.full(sweep.frames, face.cells[1], np.int32),
        np.full(sweep.frames, face.cells[0] / face.pixels[0]),
        np.full(sweep.frames, face.cells[1] / face.pixels[1]),
    )


@ItemKernel
def _place_fulls(
    i: int, fulls: Fulls, group: I32, inverse_d2: F64, pivot: float, lookup: _Lookup, places: Places
) -> None:
    frame = int(fulls.frame[i])
    places.lever[i] = 0.5 * (pivot - inverse_d2[group[i]])
    places.direction[i] = -1
    places.pixel[i] = -1
    x, y, z = reciprocal_vector(
        lookup.axes, frame, int(fulls.h[i]), int(fulls.k[i]), int(fulls.l[i])
    )
    x += lookup.incident[3 * frame]
    y += lookup.incident[3 * frame + 1]
    z += lookup.incident[3 * frame + 2]
    if lookup.first_direction[frame] >= 0 and x * x + y * y + z * z > 0.0:
        places.direction[i] = lookup.first_direction[frame] + cube_cell(x, y, z, CUBE_SIDE)
    row = fulls.y[i] * lookup.rows_per_pixel[frame]
    column = fulls.x[i] * lookup.columns_per_pixel[frame]
    if lookup.first_pixel[frame] >= 0 and isfinite(row + column):
        cell = int(min(max(row, 0.0), lookup.rows[frame] - 1.0)) * lookup.columns[frame]
        cell += int(min(max(column, 0.0), lookup.columns[frame] - 1.0))
        places.pixel[i] = lookup.first_pixel[frame] + cell


@ItemKernel
def _factors(i: int, places: Places, table: F64, factor: F32) -> None:
    factor[i] = exp(-table_sum(places, i, table))
