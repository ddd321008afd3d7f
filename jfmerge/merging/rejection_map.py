"""Where on the detector the outliers lie."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite

import numpy as np

from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.weighing import WeighedBlock
from jfmerge.records.arrays import F32, I32, I64, U8
from jfmerge.scaling.fates import KEPT, OUTLIER, WILSON_OUTLIER

_SIDE = 48
_CELLS = 2 * _SIDE * _SIDE
# No detector has so many pixels on a side; such a position is a placeholder.
_FARTHEST = 65536.0


@dataclass(frozen=True, eq=False)
class RejectionMap:
    """Counts in square cells, the first of which begins at pixel (0, 0)."""

    cell_pixels: int
    fulls: I64
    """(slow, fast): the fulls that were merged or rejected as outliers."""
    outliers: I64


def map_rejections(weighed: WeighedBlock) -> RejectionMap | None:
    """Cells are a power of two wide, so that those of any two blocks nest."""
    device, fulls, fate = weighed.block.device, weighed.block.fulls, weighed.weights.fate
    if len(fate) == 0:
        return None
    cells = device.empty(len(fate), np.int32)
    _farthest_pixels(device, len(fate), fulls.x, fulls.y, fate, cells)
    farthest = int(cells.max())
    if farthest < 0:
        return None
    size = 1 << (farthest // _SIDE).bit_length()
    _detector_cells(device, len(fate), fulls.x, fulls.y, fate, size, cells)
    kept, outliers = device.histogram(cells, _CELLS).reshape(2, _SIDE, _SIDE)
    return RejectionMap(size, kept + outliers, outliers)


def join_maps(maps: Iterable[RejectionMap | None]) -> RejectionMap | None:
    """Their sum, without the empty cells beyond the last full."""
    parts = [part for part in maps if part is not None]
    if not parts:
        return None
    size = max(part.cell_pixels for part in parts)
    fulls, outliers = np.zeros((2, _SIDE, _SIDE), np.int64)
    for part in parts:
        cell = np.arange(_SIDE) * part.cell_pixels // size
        np.add.at(fulls, np.ix_(cell, cell), part.fulls)
        np.add.at(outliers, np.ix_(cell, cell), part.outliers)
    slow, fast = (used.max() + 1 for used in np.nonzero(fulls))
    return RejectionMap(size, fulls[:slow, :fast], outliers[:slow, :fast])


@ItemKernel
def _farthest_pixels(i: int, x: F32, y: F32, fate: U8, pixel: I32) -> None:
    """−1 for a full that does not count."""
    pixel[i] = -1
    judged = fate[i] == KEPT or fate[i] == OUTLIER or fate[i] == WILSON_OUTLIER
    if judged and isfinite(float(x[i]) + float(y[i])):
        farthest = max(float(x[i]), float(y[i]))
        if min(float(x[i]), float(y[i])) >= 0.0 and farthest < _FARTHEST:
            pixel[i] = int(farthest)


@ItemKernel
def _detector_cells(i: int, x: F32, y: F32, fate: U8, size: int, cells: I32) -> None:
    if cells[i] < 0:
        cells[i] = _CELLS
    else:
        row = int(y[i]) // size + (0 if fate[i] == KEPT else _SIDE)
        cells[i] = row * _SIDE + int(x[i]) // size
