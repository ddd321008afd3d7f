"""The shadow's edge, pixel by pixel: the outline that best trades evidence against its length.

A threshold on pooled counts would move an edge by a good part of the box. Here each pixel gives
its own evidence z, and u between 0 and 1 minimises Σ λ |∇u| − z u. That is convex, and u > ½ is
the best outline (Chan, Esedoḡlu and Nikolova (2006), SIAM J. Appl. Math. 66, 1632). It is solved in
a band about the rough edge, by the iteration of Chambolle and Pock (2011), J. Math. Imaging Vis.
40, 120.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.beamstop.cells import CELL, Grid, cell_of
from jfmerge.beamstop.pixels import Pixels
from jfmerge.compute.device import Device
from jfmerge.compute.images import grow, shrink
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F32, I32, U8, Mask

EDGE_RATIO = 0.78
"""Counts at this share of their expectation favour neither 60 % transmission nor 100 %."""

_LENGTH_COST = 1.0
_MOST_EVIDENCE = 3.0
_ITERATIONS = 100
_STEP = 0.5
_DUAL_STEP = 1 / (8 * _STEP)
_AREA = CELL * CELL
_CERTAIN = 100.0


class Band(NamedTuple):
    """The pixels near an edge, cell by cell. A missing neighbour is the pixel itself."""

    left: I32
    right: I32
    up: I32
    down: I32
    evidence: F32
    inside: F32
    ahead: F32
    """`inside`, extrapolated by its last step."""
    flow_right: F32
    flow_down: F32


class _Cells(NamedTuple):
    chosen: I32
    """The cells of the band."""
    slot: I32
    """Each cell's place among those, or −1."""
    rough: U8
    free: U8
    """0 on the band's rim, which stays as it is in `rough`."""


def trace_edges(
    device: Device, grid: Grid, pixels: Pixels, rough: Mask, measured: Mask, reach: int
) -> U8:
    """Flat, 1 in the shadow. Cells further than `reach` from the edge of `rough` keep its value.

    It spreads into gaps, so only its `measured` cells say how deep inside it a cell lies.
    """
    free = grow(device, rough, reach) & ~shrink(device, rough & measured, reach)
    chosen = device.where(grow(device, free, 1))
    slot = device.xp.full(rough.size, -1, np.int32)
    slot[chosen] = device.xp.arange(len(chosen), dtype=np.int32)
    cells = _Cells(chosen, slot, *(image.reshape(-1).view(np.uint8) for image in (rough, free)))
    size = len(chosen) * _AREA
    band = device.empty_record(Band, size)
    _start(device, size, grid, cells, pixels, band)
    for _ in range(_ITERATIONS):
        _update_flows(device, size, band)
        _update_inside(device, size, band)
    mask = device.empty(grid.rows * grid.columns, np.uint8)
    _paint(device, len(mask), grid, cells, pixels, band.inside, mask)
    return mask


def _place(grid: Grid, cells: _Cells, pixels: Pixels, row: int, column: int, missing: int) -> int:
    """Of a pixel in the band. An outline costs nothing along a gap, so gaps are left out."""
    if row < 0 or column < 0 or row >= grid.rows or column >= grid.columns:
        return missing
    slot = int(cells.slot[row // CELL * grid.cell_columns + column // CELL])
    if slot < 0 or pixels.expected[row * grid.columns + column] <= 0:
        return missing
    return slot * _AREA + row % CELL * CELL + column % CELL


def _evidence(pixels: Pixels, i: int) -> float:
    """For a shadow, in standard deviations, so that one cost of length suits any exposure."""
    if pixels.plain[i] == 0:
        return 0.0
    expected = float(pixels.expected[i])
    lacking = (EDGE_RATIO * expected - float(pixels.observed[i])) / sqrt(expected)
    # A single count is many standard deviations where few are expected; it must keep its weight.
    most = _MOST_EVIDENCE * max(1.0, 1.0 / sqrt(expected))
    return min(max(lacking, -most), most) * float(pixels.trust[i])


@ItemKernel
def _start(n: int, grid: Grid, cells: _Cells, pixels: Pixels, band: Band) -> None:
    cell = int(cells.chosen[n // _AREA])
    row = cell // grid.cell_columns * CELL + n % _AREA // CELL
    column = cell % grid.cell_columns * CELL + n % CELL
    inside = float(cells.rough[cell])
    band.inside[n] = inside
    band.ahead[n] = inside
    band.flow_right[n] = 0.0
    band.flow_down[n] = 0.0
    band.evidence[n] = 0.0
    band.left[n] = n
    band.right[n] = n
    band.up[n] = n
    band.down[n] = n
    if _place(grid, cells, pixels, row, column, -1) < 0:
        return
    band.left[n] = _place(grid, cells, pixels, row, column - 1, n)
    band.right[n] = _place(grid, cells, pixels, row, column + 1, n)
    band.up[n] = _place(grid, cells, pixels, row - 1, column, n)
    band.down[n] = _place(grid, cells, pixels, row + 1, column, n)
    if cells.free[cell] == 0:
        band.evidence[n] = _CERTAIN * (inside - 0.5)
    else:
        band.evidence[n] = _evidence(pixels, row * grid.columns + column)


@ItemKernel
def _update_flows(n: int, band: Band) -> None:
    here = float(band.ahead[n])
    right = float(band.flow_right[n]) + _DUAL_STEP * (float(band.ahead[band.right[n]]) - here)
    down = float(band.flow_down[n]) + _DUAL_STEP * (float(band.ahead[band.down[n]]) - here)
    share = _LENGTH_COST / max(sqrt(right * right + down * down), _LENGTH_COST)
    band.flow_right[n] = right * share
    band.flow_down[n] = down * share


@ItemKernel
def _update_inside(n: int, band: Band) -> None:
    pull = float(band.evidence[n]) + float(band.flow_right[n]) + float(band.flow_down[n])
    if band.left[n] != n:
        pull -= float(band.flow_right[band.left[n]])
    if band.up[n] != n:
        pull -= float(band.flow_down[band.up[n]])
    before = float(band.inside[n])
    after = min(max(before + _STEP * pull, 0.0), 1.0)
    band.inside[n] = after
    band.ahead[n] = 2.0 * after - before


@ItemKernel
def _paint(i: int, grid: Grid, cells: _Cells, pixels: Pixels, inside: F32, mask: U8) -> None:
    cell = cell_of(grid, i)
    mask[i] = 0
    if cells.slot[cell] >= 0:
        place = _place(grid, cells, pixels, i // grid.columns, i % grid.columns, -1)
        if place >= 0 and inside[place] > 0.5:
            mask[i] = 1
    elif cells.rough[cell] != 0 and pixels.expected[i] > 0:
        mask[i] = 1
