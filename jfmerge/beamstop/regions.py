"""Where there is a shadow at all: regions of cells whose deficit cannot be chance."""

from math import log, sqrt

import numpy as np

from jfmerge.beamstop.cells import CELL, Counts, Grid, pooled
from jfmerge.compute.device import Device
from jfmerge.compute.images import grow, label
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.records.arrays import U8, Mask

BOX_COUNTS = 150.0

_DIM = 0.75
_BOX_DEFICIT = 3.0
_REGION_DEFICIT = 8.0
_REGION_PIXELS = 400
_JOIN_CELLS = 2


def shadowed_cells(device: Device, grid: Grid, counts: Counts, beam_cell: int | None) -> Mask:
    """(cell rows, cell columns). A small region counts only if it lies at the direct beam."""
    dim = device.empty(len(counts.observed), np.uint8)
    _mark_dim(device, len(dim), pooled(device, grid, counts, BOX_COUNTS), dim)
    image = dim.view(np.bool_).reshape(grid.cell_rows, grid.cell_columns)
    # The dilation only connects.
    labels, count = label(device, grow(device, image, _JOIN_CELLS), diagonals=True)
    if count == 0:
        return image
    region = device.xp.where(image, labels, np.int32(0)).reshape(-1)
    cells, observed, expected = _region_sums(device.group_by(region - 1, count), counts)
    large = cells * CELL**2 >= _REGION_PIXELS
    if beam_cell is not None and (at_beam := int(labels.reshape(-1)[beam_cell])):
        large[at_beam - 1] = True
    kept = np.zeros(count + 1, bool)
    for n in np.flatnonzero(large):
        kept[n + 1] = deficit(observed[n], expected[n]) >= _REGION_DEFICIT
    return device.upload(kept)[region].reshape(image.shape)


def deficit(observed: float, expected: float) -> float:
    """How far Poisson counts fall short, in standard deviations: the root of their deviance."""
    if observed >= expected:
        return 0.0
    surprise = expected - observed + observed * log(max(observed, 1e-9) / expected)
    return sqrt(2.0 * max(surprise, 0.0))


@ItemKernel
def _mark_dim(cell: int, boxes: Counts, dim: U8) -> None:
    observed = float(boxes.observed[cell])
    expected = float(boxes.expected[cell])
    dim[cell] = 0
    if observed < _DIM * expected and deficit(observed, expected) > _BOX_DEFICIT:
        dim[cell] = 1


@SumKernel
def _region_sums(cell: int, counts: Counts) -> tuple[float, float, float]:
    return 1.0, float(counts.observed[cell]), float(counts.expected[cell])
