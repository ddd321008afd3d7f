"""A shadow continues where it cannot be seen: across gaps, and under spots and leaks."""

from typing import NamedTuple

import numpy as np

from jfmerge.beamstop.cells import CELL, Counts, Grid, cell_counts, cell_of, pooled
from jfmerge.beamstop.pixels import Pixels, is_bright
from jfmerge.compute.device import Device
from jfmerge.compute.images import grow, label
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F32, U8, Mask

_MOST_STEPS = 64
_GLARE_COUNTS = 8.0
_LARGEST_SPECK = 64


class _Cover(NamedTuple):
    mask: U8
    expected: F32
    glare: U8
    """By cell."""
    near: U8
    """By cell."""


def bridge(device: Device, grid: Grid, pixels: Pixels, mask: U8, edges: Mask) -> U8:
    """Adds the hidden pixels that lie between two shadowed ones. `edges` holds the mask's cells."""
    counts = cell_counts(device, grid, pixels.observed, pixels.expected, device.empty(0, np.uint8))
    bright = device.empty(edges.size, np.uint8)
    _mark_glare(device, edges.size, pooled(device, grid, counts, _GLARE_COUNTS), bright)
    # At its rim a leak only makes up for the shadow, and looks like plain background.
    glare = grow(device, bright.view(np.bool_).reshape(edges.shape), 1)
    near = grow(device, edges, _MOST_STEPS // (2 * CELL))
    cover = _Cover(mask, pixels.expected, *(im.reshape(-1).view(np.uint8) for im in (glare, near)))
    bridged = device.empty(len(mask), np.uint8)
    _bridge(device, len(mask), grid, cover, bridged)
    return bridged


def tidy(device: Device, grid: Grid, mask: U8, largest_hole: float) -> None:
    """Removes specks and fills holes, in place. A holder may enclose a large clear area."""
    image = mask.reshape(grid.rows, grid.columns)
    rows, columns = (np.flatnonzero(device.download(image.any(axis=axis))) for axis in (1, 0))
    if len(rows):
        window = image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        _flip_small(device, window, 1, _LARGEST_SPECK)
        _flip_small(device, window, 0, largest_hole)


def _flip_small(device: Device, image: U8, value: int, largest: float) -> None:
    """Regions of this value; clear ones only if they are enclosed."""
    labels, count = label(device, image == value, diagonals=value == 1)
    eligible = device.xp.ones(count + 1, np.uint8)
    eligible[0] = 0
    if value == 0:
        eligible[device.xp.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = 0
    candidates = device.where(eligible[labels])
    region = labels.reshape(-1)[candidates]
    small = device.upload(device.histogram(region, count + 1) <= largest)
    flipped = candidates[small[region]]
    image[flipped // image.shape[1], flipped % image.shape[1]] = 1 - value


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
