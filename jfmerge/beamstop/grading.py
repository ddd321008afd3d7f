"""The value of each masked pixel: shadow, partly transmitting, or given back to a reflection."""

from typing import NamedTuple

import numpy as np

from jfmerge.beamstop.cells import Counts, Grid, cell_counts, cell_of, pooled
from jfmerge.beamstop.pixels import Pixels
from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import I16, U8, Mask
from jfmerge.records.detector import CLEAR, SHADOW, TRANSMITTING

_OPAQUE = 0.4
_BOX_COUNTS = 400.0
# Wide enough to count a penumbra with the shadow that it belongs to.
_BOX_REACH = 2
_SPOT_COUNTS = 25
_SPOT_NEIGHBOURS = 2
_UNSHADED = 0.9


class _Spots(NamedTuple):
    peak: I16
    least: float
    brightest: float
    around: Counts


def grade(
    device: Device,
    grid: Grid,
    pixels: Pixels,
    mask: U8,
    counts: Counts,
    glare: Mask,
    peak: I16,
    gain: float,
) -> U8:
    """Flat mask values, from a mask of 0 and 1, the `counts` of all cells, and spots' peaks."""
    masked = cell_counts(device, grid, pixels.observed, pixels.expected, mask & pixels.plain)
    for image in masked:
        image *= ~glare.reshape(-1)
    behind = pooled(device, grid, masked, _BOX_COUNTS, _BOX_REACH)
    around = pooled(device, grid, counts, _BOX_COUNTS, _BOX_REACH)
    spots = _Spots(peak, _SPOT_COUNTS * gain, float(peak.max()), around)
    values = device.empty(len(mask), np.uint8)
    _grade(device, len(mask), grid, mask, behind, spots, values)
    return values


def _is_recorded(grid: Grid, spots: _Spots, row: int, column: int) -> bool:
    """A reflection shows that a pixel is clear only if it cannot have come through the shadow.

    Strong ones do pass an arm, a penumbra or a thin stop, and are exactly those that must go.
    """
    if row < 1 or column < 1 or row >= grid.rows - 1 or column >= grid.columns - 1:
        return False
    i = row * grid.columns + column
    if spots.peak[i] < spots.least:
        return False
    cell = cell_of(grid, i)
    passed = (spots.around.observed[cell] + 3.0) / max(spots.around.expected[cell], 1.0)
    if passed < _UNSHADED and float(spots.peak[i]) < 2.0 * passed * spots.brightest:
        return False
    strong = 0
    for down in range(-1, 2):
        for right in range(-1, 2):
            strong += int(spots.peak[i + down * grid.columns + right] >= spots.least)
    return strong > _SPOT_NEIGHBOURS


@ItemKernel
def _grade(i: int, grid: Grid, mask: U8, behind: Counts, spots: _Spots, values: U8) -> None:
    values[i] = CLEAR
    if mask[i] == 0:
        return
    row = i // grid.columns
    column = i - row * grid.columns
    for down in range(-1, 2):
        for right in range(-1, 2):
            if _is_recorded(grid, spots, row + down, column + right):
                return
    cell = cell_of(grid, i)
    values[i] = TRANSMITTING if behind.observed[cell] > _OPAQUE * behind.expected[cell] else SHADOW
