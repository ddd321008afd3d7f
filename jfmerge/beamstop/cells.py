"""Counts in cells of a few pixels, and in boxes of cells that grow until they expect enough."""

from typing import NamedTuple

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F32, F64, U8

CELL = 4
"""Pixels along a side."""
MOST_REACH = 16
"""Cells from the middle of a box to its edge."""


class Grid(NamedTuple):
    rows: int
    columns: int
    cell_rows: int
    cell_columns: int


class Counts(NamedTuple):
    """Flat, one for each cell."""

    observed: F64
    expected: F64


def grid_of(shape: tuple[int, int]) -> Grid:
    return Grid(*shape, -(-shape[0] // CELL), -(-shape[1] // CELL))


def cell_of(grid: Grid, pixel: int) -> int:
    """For kernels."""
    row = pixel // grid.columns
    return row // CELL * grid.cell_columns + (pixel - row * grid.columns) // CELL


def cell_counts(device: Device, grid: Grid, observed: F32, expected: F32, within: U8) -> Counts:
    """Over the pixels that are not 0 in `within`, or over all if it is empty."""
    counts = device.empty_record(Counts, grid.cell_rows * grid.cell_columns)
    _add_cell(device, len(counts.observed), grid, observed, expected, within, counts)
    return counts


def pooled(device: Device, grid: Grid, counts: Counts, wanted: float, reach: int = 0) -> Counts:
    """Over the smallest box about each cell, from `reach` up, that expects `wanted` counts.

    In a gap the box grows to the modules beside it, which joins a shadow across the gap.
    """
    tables = Counts(*(_summed_areas(device, grid, image) for image in counts))
    boxes = device.empty_record(Counts, len(counts.observed))
    _grow_box(device, len(boxes.observed), grid, tables, wanted, reach, boxes)
    return boxes


def _summed_areas(device: Device, grid: Grid, image: F64) -> F64:
    """Crow (1984), SIGGRAPH 18, 207. A row and a column of zeros come first."""
    table = device.xp.zeros((grid.cell_rows + 1, grid.cell_columns + 1))
    table[1:, 1:] = image.reshape(grid.cell_rows, -1).cumsum(axis=1).cumsum(axis=0)
    return table.reshape(-1)


@ItemKernel
def _add_cell(
    cell: int, grid: Grid, observed: F32, expected: F32, within: U8, counts: Counts
) -> None:
    top = cell // grid.cell_columns * CELL
    left = cell % grid.cell_columns * CELL
    seen = 0.0
    due = 0.0
    for row in range(top, min(top + CELL, grid.rows)):
        for column in range(left, min(left + CELL, grid.columns)):
            i = row * grid.columns + column
            if within.size == 0 or within[i] != 0:
                seen += float(observed[i])
                due += float(expected[i])
    counts.observed[cell] = seen
    counts.expected[cell] = due


def _box_sum(table: F64, grid: Grid, row: int, column: int, reach: int) -> float:
    top = max(row - reach, 0) * (grid.cell_columns + 1)
    bottom = min(row + reach + 1, grid.cell_rows) * (grid.cell_columns + 1)
    left = max(column - reach, 0)
    right = min(column + reach + 1, grid.cell_columns)
    inside = table[bottom + right] - table[bottom + left] - table[top + right] + table[top + left]
    return max(inside, 0.0)


@ItemKernel
def _grow_box(
    cell: int, grid: Grid, tables: Counts, wanted: float, least: int, boxes: Counts
) -> None:
    row = cell // grid.cell_columns
    column = cell - row * grid.cell_columns
    reach = least
    while reach < MOST_REACH and _box_sum(tables.expected, grid, row, column, reach) < wanted:
        reach += 1 + reach // 4
    boxes.observed[cell] = _box_sum(tables.observed, grid, row, column, reach)
    boxes.expected[cell] = _box_sum(tables.expected, grid, row, column, reach)
