"""Small patches of a mask that differ from all around them."""

from typing import NamedTuple

import numpy as np

from jfmerge.beamstop.cells import Grid
from jfmerge.compute.device import Device
from jfmerge.compute.images import label
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.records.arrays import I32, U8

_SPECK_PIXELS = 64
_SPECK_COUNTS = 50


class _Window(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


def fill_holes(device: Device, grid: Grid, mask: U8, largest: float) -> None:
    """In place, up to this many pixels: a holder may enclose a large clear area."""
    _flip_small(device, grid, mask, 0, largest)


def drop_specks(device: Device, grid: Grid, mask: U8, counts_per_pixel: float) -> None:
    """Masked and clear ones, in place. Chance makes larger ones where there are fewer counts."""
    largest = max(_SPECK_PIXELS, _SPECK_COUNTS / counts_per_pixel)
    for value in (1, 0):
        _flip_small(device, grid, mask, value, largest)


def _flip_small(device: Device, grid: Grid, mask: U8, value: int, largest: float) -> None:
    """Patches of this value, 0 or 1; clear ones only if they are enclosed."""
    image = mask.reshape(grid.rows, grid.columns)
    rows, columns = (np.flatnonzero(device.download(image.max(axis=axis))) for axis in (1, 0))
    if len(rows) == 0:
        return
    part = image[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    window = _Window(int(rows[0]), int(columns[0]), *part.shape)
    labels, count = label(device, part == value, diagonals=value == 1)
    if count == 0:
        return
    patch = labels.reshape(-1)
    patch -= 1
    area, on_border = _patch_sums(device.group_by(patch, count), window)
    small = (area <= largest) & ((on_border == 0) | (value == 1))
    if small.any():
        _flip(device, len(patch), grid, window, patch, device.upload(small.view(np.uint8)), mask)


@SumKernel
def _patch_sums(i: int, window: _Window) -> tuple[float, float]:
    row = i // window.columns
    column = i - row * window.columns
    if row == 0 or column == 0 or row == window.rows - 1 or column == window.columns - 1:
        return 1.0, 1.0
    return 1.0, 0.0


@ItemKernel
def _flip(i: int, grid: Grid, window: _Window, patch: I32, small: U8, mask: U8) -> None:
    if patch[i] >= 0 and small[patch[i]] != 0:
        pixel = (window.top + i // window.columns) * grid.columns + window.left + i % window.columns
        mask[pixel] = 1 - int(mask[pixel])
