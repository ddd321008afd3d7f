"""A grid of cells over the part of a detector that has reflections, aligned with its modules."""

from dataclasses import dataclass
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from jfmerge.records.arrays import F64, I64

_CELLS_ACROSS = 64
# (slow pixels, gap, fast pixels, gap) of one module: PILATUS, EIGER, EIGER2 and JUNGFRAU.
_MODULE_SIZES = ((195, 17, 487, 7), (514, 37, 1030, 10), (512, 38, 1028, 12), (514, 36, 1030, 8))
# Along each side of other detectors. It fits CCD mosaics of 2 × 2 and 3 × 3.
_OTHER_MODULES = 6


class Side(NamedTuple):
    """One direction of the grid. Cell n covers pixels (n + skipped … + 1) × cell_size + origin."""

    origin: float
    cell_size: float
    skipped: int
    cells: int
    cells_per_module: int

    def module_of_cells(self) -> I64:
        modules = (np.arange(self.cells) + self.skipped) // self.cells_per_module
        return modules - modules[0]


@dataclass(frozen=True)
class Face:
    first_cell: int
    slow: Side
    fast: Side

    @property
    def cells(self) -> tuple[int, int]:
        return self.slow.cells, self.fast.cells


def make_face(first_cell: int, shape: tuple[int, int] | None, area: F64) -> Face | None:
    """`area` is the least and the largest (slow, fast) position. None without positions."""
    low, high = area
    if not (high > low).all():
        return None
    if shape is None or (high > np.multiply(shape, 1.02)).any():
        slow, fast = (_side(a, b - a, _OTHER_MODULES, a, b) for a, b in zip(low, high, strict=True))
    else:
        # Equal parts of the whole face meet within the gaps between its modules.
        sides = zip(shape, _module_counts(shape), low, high, strict=True)
        slow, fast = (_side(0, size, count, max(a, 0), min(b, size)) for size, count, a, b in sides)
    return Face(first_cell, slow, fast)


def _side(origin: float, size: float, modules: int, low: float, high: float) -> Side:
    per_module = ceil(_CELLS_ACROSS * size / max(high - low, size / 100) / modules - 1e-6)
    cell_size = size / (modules * per_module)
    skipped = floor((low - origin) / cell_size)
    cells = max(ceil((high - origin) / cell_size - 1e-6) - skipped, 2)
    return Side(float(origin), float(cell_size), skipped, cells, per_module)


def _module_counts(shape: tuple[int, int]) -> tuple[int, int]:
    for slow, slow_gap, fast, fast_gap in _MODULE_SIZES:
        down, down_left = divmod(shape[0] + slow_gap, slow + slow_gap)
        across, across_left = divmod(shape[1] + fast_gap, fast + fast_gap)
        if down_left == across_left == 0:
            return down, across
    return _OTHER_MODULES, _OTHER_MODULES
