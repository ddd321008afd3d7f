"""The layout of the table of corrections: its places for frames, directions and pixels.

The direction is that of the diffracted beam in the crystal's frame, and a pixel is a cell of a
coarse grid on the detector. `correction_table.py` says how the table is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, inf, isfinite
from typing import NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.kernel import LongItemKernel
from jfmerge.merging.unique_reflections import Fulls, UniqueBlock
from jfmerge.records.arrays import F64, I32, I64
from jfmerge.records.sweep import Sweep, frame_offsets, middle_angles, part_of_frames, rotate
from jfmerge.symmetry.indices import cube_cell, reciprocal_vector

_STRONG = 5.0
RUN_LENGTH = 128
"""How many fulls in a row one item takes, in kernels that reduce all fulls to a few numbers."""


class Extent(NamedTuple):
    """The range of resolution and of detector positions that the table must cover."""

    spot_area: F64
    """(2, 2) the least and the largest (slow, fast) position; infinite without positions."""
    max_inverse_d2: float
    strong_inverse_d2: float
    strong_fulls: float
    has_both_intensities: bool

    @property
    def pivot(self) -> float:
        """The mean 1/d² of the strong fulls, which decide the scales."""
        return self.strong_inverse_d2 / self.strong_fulls


class _Runs(NamedTuple):
    largest: F64
    """(runs, 6) the largest −y, −x, y, x, 1/d² and |profile excess|."""
    sums: F64
    """(runs, 2) the sum of 1/d² of the strong fulls, and their number."""


@declares(lambda block: len(block.unique))
def block_extent(block: UniqueBlock) -> Extent | None:
    """Returns the extent of a block's fulls, or None if it has none."""
    device, count = block.device, -(-len(block.unique) // RUN_LENGTH)
    if count == 0:
        return None
    runs = _Runs(device.empty(6 * count, np.float64), device.empty(2 * count, np.float64))
    _extent_of_run(device, count, block.fulls, block.unique, block.uniques.inverse_d2, runs)
    largest, sums = device.download_record(
        _Runs(runs.largest.reshape(6, -1).max(axis=1), runs.sums.reshape(2, -1).sum(axis=1))
    )
    area = np.array([-largest[:2], largest[2:4]])
    return Extent(area, float(largest[4]), float(sums[0]), float(sums[1]), bool(largest[5]))


@LongItemKernel
def _extent_of_run(run: int, fulls: Fulls, unique: I32, inverse_d2: F64, out: _Runs) -> None:
    low_y, low_x, high_y, high_x = inf, inf, -inf, -inf
    outermost, excess, strong_inverse_d2, strong = 0.0, 0.0, 0.0, 0.0
    for i in range(run * RUN_LENGTH, min((run + 1) * RUN_LENGTH, unique.size)):
        y, x, intensity = float(fulls.y[i]), float(fulls.x[i]), float(fulls.intensity[i])
        if isfinite(y):
            low_y, high_y = min(low_y, y), max(high_y, y)
        if isfinite(x):
            low_x, high_x = min(low_x, x), max(high_x, x)
        outermost = max(outermost, inverse_d2[unique[i]])
        excess = max(excess, abs(float(fulls.profile_excess[i])))
        variance = fulls.v0[i] + fulls.v1[i] * abs(intensity)
        # The weak count a little, for data that have nothing else.
        weight = 1e-6 + (1.0 if intensity * intensity > _STRONG * _STRONG * variance else 0.0)
        strong_inverse_d2 += weight * inverse_d2[unique[i]]
        strong += weight
    runs = out.sums.size // 2
    out.largest[run] = -low_y
    out.largest[runs + run] = -low_x
    out.largest[2 * runs + run] = high_y
    out.largest[3 * runs + run] = high_x
    out.largest[4 * runs + run] = outermost
    out.largest[5 * runs + run] = excess
    out.sums[run] = strong_inverse_d2
    out.sums[runs + run] = strong


def join_extents(extents: Sequence[Extent | None]) -> Extent:
    areas, limits, sums, counts, both = zip(*filter(None, extents), strict=True)
    area = np.array([np.min(areas, axis=0)[0], np.max(areas, axis=0)[1]])
    return Extent(area, max(limits), sum(sums), sum(counts), any(both))


# The grid on the detector.

_CELLS_ACROSS = 64
# (slow pixels, gap, fast pixels, gap) of one module: PILATUS, EIGER, EIGER2 and JUNGFRAU.
_MODULE_SIZES = ((195, 17, 487, 7), (514, 37, 1030, 10), (512, 38, 1028, 12), (514, 36, 1030, 8))
# Modules along each side of any other detector. Six also fits CCD mosaics of 2 × 2 and 3 × 3.
_OTHER_MODULES = 6


class GridAxis(NamedTuple):
    """One direction of the grid. Cell n begins at pixel origin + (skipped + n) × cell_size."""

    origin: float
    cell_size: float
    skipped: int
    cells: int
    cells_per_module: int

    @property
    def extent(self) -> tuple[float, float, int]:
        """Where the first cell starts, the size of a cell, and their number."""
        return self.origin + self.skipped * self.cell_size, self.cell_size, self.cells

    def module_of_cells(self) -> I64:
        modules = (np.arange(self.cells) + self.skipped) // self.cells_per_module
        return modules - modules[0]


@dataclass(frozen=True)
class DetectorGrid:
    """Cells over the part of a detector that has reflections, aligned with its modules."""

    first_cell: int
    slow: GridAxis
    fast: GridAxis

    @property
    def cells(self) -> tuple[int, int]:
        return self.slow.cells, self.fast.cells


def detector_grid(first_cell: int, shape: tuple[int, int] | None, area: F64) -> DetectorGrid | None:
    """Returns the grid for a detector of (slow, fast) pixels, or None without spot positions.

    `area` is `Extent.spot_area`, and `first_cell` is where the grid begins in the table.
    """
    low, high = area
    if not (high > low).all():
        return None
    if shape is None or (high > np.multiply(shape, 1.02)).any():
        slow, fast = (
            _grid_axis(a, b - a, _OTHER_MODULES, a, b) for a, b in zip(low, high, strict=True)
        )
    else:
        # The borders between equal parts of the detector lie within the gaps between its modules.
        sides = zip(shape, _module_counts(shape), low, high, strict=True)
        slow, fast = (
            _grid_axis(0, size, count, max(a, 0), min(b, size)) for size, count, a, b in sides
        )
    return DetectorGrid(first_cell, slow, fast)


def _grid_axis(origin: float, size: float, modules: int, low: float, high: float) -> GridAxis:
    per_module = ceil(_CELLS_ACROSS * size / max(high - low, size / 100) / modules - 1e-6)
    cell_size = size / (modules * per_module)
    skipped = floor((low - origin) / cell_size)
    cells = max(ceil((high - origin) / cell_size - 1e-6) - skipped, 2)
    return GridAxis(float(origin), float(cell_size), skipped, cells, per_module)


def _module_counts(shape: tuple[int, int]) -> tuple[int, int]:
    for slow, slow_gap, fast, fast_gap in _MODULE_SIZES:
        down, down_left = divmod(shape[0] + slow_gap, slow + slow_gap)
        across, across_left = divmod(shape[1] + fast_gap, fast + fast_gap)
        if down_left == across_left == 0:
            return down, across
    return _OTHER_MODULES, _OTHER_MODULES


# The places in the table.

CUBE_SIDE = 32
DIRECTION_CELLS = 6 * CUBE_SIDE**2


class Lookup(NamedTuple):
    """What places a full in the table. A first cell is −1 where a sweep lacks what it needs."""

    sweep: I32
    axes: F64
    incident: F64
    """By frame: its sweep; a*, b*, c* at rotation angle 0; and the incident wave vector, turned
    back with the crystal to that angle. The other fields go by sweep.
    """
    first_direction: I32
    first_pixel: I32
    slow: F64
    fast: F64
    """(sweeps, 3) where the first cell starts, the size of a cell, and their number."""


@dataclass(frozen=True, eq=False)
class TableLayout:
    """Where each part of the table lies: scales, B factors, directions and then detector grids."""

    frames: int
    pivot: float
    """The 1/d² at which decay changes nothing, so that it hardly trades against scale."""
    grids: tuple[DetectorGrid, ...]
    size: int
    lookup: Lookup


def lay_out(sweeps: Sequence[Sweep], pivot: float, spot_area: F64) -> TableLayout:
    """Returns the table's layout. Sweeps whose detectors have the same shape share a grid."""
    offsets = frame_offsets(sweeps)
    frames, sweep_of = int(offsets[-1]), part_of_frames(offsets)
    size, first_direction = 2 * frames, np.full(len(sweeps), -1, np.int32)
    axes, (beam, spindle) = np.zeros((frames, 3, 3)), np.zeros((2, len(sweeps), 3))
    for n, sweep in enumerate(sweeps):
        if sweep.geometry is not None and sweep.wavelength > 0 and sweep.oscillation != 0:
            first_direction[n], size = size, size + DIRECTION_CELLS
            axes[offsets[n] : offsets[n + 1]] = sweep.geometry.ub.swapaxes(-1, -2)
            beam[n], spindle[n] = sweep.geometry.beam / sweep.wavelength, sweep.geometry.axis
    angles = np.concatenate([middle_angles(sweep, np.arange(sweep.frames)) for sweep in sweeps])
    incident = rotate(beam[sweep_of], spindle[sweep_of], -angles)

    grids: dict[tuple[int, int] | None, DetectorGrid] = {}
    for shape in dict.fromkeys(sweep.detector_shape for sweep in sweeps):
        if grid := detector_grid(size, shape, spot_area):
            grids[shape] = grid
            size += grid.slow.cells * grid.fast.cells
    first_pixel, (slow, fast) = np.full(len(sweeps), -1, np.int32), np.ones((2, len(sweeps), 3))
    for n, sweep in enumerate(sweeps):
        if grid := grids.get(sweep.detector_shape):
            first_pixel[n], slow[n], fast[n] = grid.first_cell, grid.slow.extent, grid.fast.extent
    lookup = Lookup(sweep_of, axes, incident, first_direction, first_pixel, slow, fast)
    return TableLayout(frames, pivot, tuple(grids.values()), size, lookup)


def direction_place(lookup: Lookup, fulls: Fulls, i: int) -> int:
    """For kernels: returns the place of the diffracted beam of full `i`, or −1 if unknown."""
    frame = int(fulls.frame[i])
    first = int(lookup.first_direction[lookup.sweep[frame]])
    x, y, z = reciprocal_vector(
        lookup.axes, frame, int(fulls.h[i]), int(fulls.k[i]), int(fulls.l[i])
    )
    x += lookup.incident[3 * frame]
    y += lookup.incident[3 * frame + 1]
    z += lookup.incident[3 * frame + 2]
    if first >= 0 and x * x + y * y + z * z > 0.0:
        return first + cube_cell(x, y, z, CUBE_SIDE)
    return -1


def pixel_place(lookup: Lookup, fulls: Fulls, i: int) -> int:
    """For kernels: returns the place of the spot of full `i`, or −1 if unknown."""
    sweep = int(lookup.sweep[fulls.frame[i]])
    if lookup.first_pixel[sweep] < 0 or not isfinite(float(fulls.x[i]) + fulls.y[i]):
        return -1
    cell = _cell_along(lookup.slow, sweep, float(fulls.y[i])) * int(lookup.fast[3 * sweep + 2])
    return lookup.first_pixel[sweep] + cell + _cell_along(lookup.fast, sweep, float(fulls.x[i]))


def _cell_along(side: F64, sweep: int, position: float) -> int:
    cell = (position - side[3 * sweep]) / side[3 * sweep + 1]
    return int(min(max(cell, 0.0), side[3 * sweep + 2] - 1.0))
