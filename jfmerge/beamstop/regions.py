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
_DARK = 0.55
_AGAINST_RIM = 0.8
_BOX_DEFICIT = 3.0
_REGION_DEFICIT = 8.0
_REGION_PIXELS = 400
_JOIN_CELLS = 2
_PIECE_DEFICIT = 4.5
_PIECE_CELLS = 16
_PIECE_ROUNDS = 4


def shadowed_cells(
    device: Device, grid: Grid, counts: Counts, beam: tuple[int, int] | None
) -> Mask:
    """(cell rows, cell columns). A small region counts only if it lies at the direct beam."""
    dim = device.empty(len(counts.observed), np.uint8)
    _mark_dim(device, len(dim), pooled(device, grid, counts, BOX_COUNTS), dim)
    image = dim.view(np.bool_).reshape(grid.cell_rows, grid.cell_columns)
    # The dilation only connects.
    labels, count = label(device, grow(device, image, _JOIN_CELLS), diagonals=True)
    if count == 0:
        return image
    region = device.xp.where(image, labels, np.int32(0)).reshape(-1)
    sums = _region_sums(device.group_by(labels.reshape(-1) - 1, count), dim, counts)
    cells, observed, expected, rim_observed, rim_expected = sums
    # A background that merely fades more than the model knows is nearly as dim beside the region.
    distinct = observed * rim_expected < _AGAINST_RIM * rim_observed * expected
    likely = (cells * CELL**2 >= _REGION_PIXELS) & (distinct | (observed < _DARK * expected))
    if beam is not None and (at_beam := int(labels[beam[0] // CELL, beam[1] // CELL])):
        likely[at_beam - 1] = True
    possible = np.flatnonzero(expected - observed > _PIECE_DEFICIT * np.sqrt(expected) / 2)
    deficits = np.zeros(count)
    deficits[possible] = [deficit(observed[n], expected[n]) for n in possible]

    def cells_of(regions: Mask) -> Mask:
        return device.upload(np.append(False, regions))[region].reshape(image.shape)

    kept = likely & (deficits >= _REGION_DEFICIT)
    # A faint arm falls into pieces, and each needs less proof than a shadow on its own.
    for _ in range(_PIECE_ROUNDS):
        reached = region[device.where(grow(device, cells_of(kept), _PIECE_CELLS) & image)]
        pieces = (device.histogram(reached, count + 1)[1:] > 0) & (deficits >= _PIECE_DEFICIT)
        if not (pieces & ~kept).any():
            break
        kept |= pieces
    return cells_of(kept)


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
def _region_sums(cell: int, dim: U8, counts: Counts) -> tuple[float, float, float, float, float]:
    """Cells, and counts observed and expected, in a region; then the counts on its rim."""
    observed = float(counts.observed[cell])
    expected = float(counts.expected[cell])
    if dim[cell] == 0:
        return 0.0, 0.0, 0.0, observed, expected
    return 1.0, observed, expected, 0.0, 0.0
