"""A shadow continues where it cannot be seen: across gaps, and under spots and leaks."""

from typing import NamedTuple

import numpy as np

from jfmerge.beamstop.cells import CELL, Counts, Grid, cell_counts, cell_of, pooled
from jfmerge.beamstop.pixels import Pixels, is_bright
from jfmerge.compute.device import Device
from jfmerge.compute.images import grow
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F32, U8, Mask

_MOST_STEPS = 64
_GLARE_COUNTS = 8.0


class _Cover(NamedTuple):
    mask: U8
    expected: F32
    glare: U8
    """By cell."""
    near: U8
    """By cell."""


def glaring_cells(device: Device, grid: Grid, pixels: Pixels) -> Mask:
    """(cell rows, cell columns) under a leak or a spot."""
    counts = cell_counts(device, grid, pixels.observed, pixels.expected, device.empty(0, np.uint8))
    bright = device.empty(len(counts.observed), np.uint8)
    _mark_glare(device, len(bright), pooled(device, grid, counts, _GLARE_COUNTS), bright)
    # At its rim a leak only makes up for the shadow, and looks like plain background.
    return grow(device, bright.view(np.bool_).reshape(grid.cell_rows, grid.cell_columns), 1)


def bridge(device: Device, grid: Grid, pixels: Pixels, mask: U8, glare: Mask, edges: Mask) -> U8:
    """Adds the hidden pixels that lie between two shadowed ones. `edges` holds the mask's cells."""
    near = grow(device, edges, _MOST_STEPS // (2 * CELL))
    cover = _Cover(mask, pixels.expected, *(im.reshape(-1).view(np.uint8) for im in (glare, near)))
    bridged = device.empty(len(mask), np.uint8)
    _bridge(device, len(mask), grid, cover, bridged)
    return bridged


@ItemKernel
def _mark_glare(cell: int, boxes: Counts, bright: U8) -> None:
    bright[cell] = int(is_bright(float(boxes.observed[cell]), float(boxes.expected[cell])))


def _is_hidden(grid: Grid, cover: _Cover, i: int) -> bool:
    return bool(cover.expected[i] <= 0 or cover.glare[cell_of(grid, i)] != 0)


def _ends_in_shadow(grid: Grid, cover: _Cover, start: int, down: int, right: int) -> bool:
    row = start // grid.columns
    column = start - row * grid.columns
    for _step in range(_MOST_STEPS):
        row += down
        column += right
        if row < 0 or column < 0 or row >= grid.rows or column >= grid.columns:
            return False
        if cover.mask[row * grid.columns + column] != 0:
            return True
        if not _is_hidden(grid, cover, row * grid.columns + column):
            return False
    return False


@ItemKernel
def _bridge(i: int, grid: Grid, cover: _Cover, bridged: U8) -> None:
    bridged[i] = cover.mask[i]
    if cover.near[cell_of(grid, i)] == 0 or cover.mask[i] != 0 or not _is_hidden(grid, cover, i):
        return
    for down in range(3):
        for right in range(-2, 3):
            if (
                (down > 0 or right > 0)
                and _ends_in_shadow(grid, cover, i, down, right)
                and _ends_in_shadow(grid, cover, i, -down, -right)
            ):
                bridged[i] = 1
                return
