"""The table of corrections, and the cells of it that apply to each full.

The logarithm of the factor that divides a full is the sum of four entries of one flat table:

  scale[frame] + B[frame] × (pivot − 1/d²) / 2 + absorption[direction] + response[pixel]

`table_layout.py` gives each frame, direction and pixel a place. A block's table has cells only for
the frames and for the places that its fulls lie in, since a thin wedge sees few directions. It is
filled on the device, with the basis functions of `correction_terms.py` times their parameters.
"""

from dataclasses import dataclass
from math import exp
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.device import Device, Grouping
from jfmerge.compute.kernel import ItemKernel, LongItemKernel, SumKernel
from jfmerge.merging.thin_shells import count_up_to
from jfmerge.merging.unique_reflections import Fulls, UniqueBlock
from jfmerge.records.arrays import F32, F64, I32, I64, U8
from jfmerge.scaling.table_layout import (
    RUN_LENGTH,
    Lookup,
    TableLayout,
    direction_place,
    pixel_place,
)

# The cells of each term are summed in parts, which with the parameters give about this many sums.
_PARTIAL_SUMS = 1 << 14
_LEAST_PARTS = 8


class Bases(NamedTuple):
    """The basis functions of all terms, with one row per term in the order of their places."""

    first_place: I32
    stop_place: I32
    first_parameter: I32
    width: I32
    offset: I64
    """Where the term's (places, width) basis starts in `values`."""
    values: F32
    term_of_parameter: I32


class TableCells(NamedTuple):
    """The cells of a table, and which of them each term fills."""

    place: I32
    first_term: I32
    stop_term: I32
    """By cell: its place in the layout, and the terms that add to it."""
    first_cell: I32
    stop_cell: I32
    """By term."""
    bases: Bases


class FullCells(NamedTuple):
    """For each full, its cells in the table."""

    frame: I32
    b_derivative: F32
    """(pivot − 1/d²) / 2, the factor of the frame's B."""
    surfaces: I32
    """(fulls, 2) its direction and its pixel; −1 where one is not known."""
    frames: int


@dataclass(frozen=True, eq=False)
class LocatedBlock:
    """A block with the table cells of its fulls, grouped by cell for sums."""

    block: UniqueBlock
    cells: TableCells
    full_cells: FullCells
    by_surface: Grouping
    """Groups the elements of `FullCells.surfaces`."""


def _locating_bytes(block: UniqueBlock, layout: TableLayout, _: Bases) -> int:
    fulls = len(block.unique)
    cells = min(2 * (fulls + layout.frames), layout.size)
    return fulls * (12 + 2 * block.device.group_bytes) + 5 * layout.size + 48 * cells


@declares(_locating_bytes)
def locate_block(block: UniqueBlock, layout: TableLayout, bases: Bases) -> LocatedBlock:
    """Returns the block with its table's cells, and those of each full."""
    device, count = block.device, len(block.unique)
    full_cells = FullCells(
        frame=block.fulls.frame,
        b_derivative=device.empty(count, np.float32),
        surfaces=device.empty(2 * count, np.int32),
        frames=layout.frames,
    )
    occupied = device.zeros(layout.size, np.uint8)
    occupied[: 2 * layout.frames] = 1
    _place_fulls(
        device,
        count,
        block.fulls,
        block.unique,
        block.uniques.inverse_d2,
        layout.pivot,
        device.upload_record(layout.lookup),
        full_cells,
        occupied,
    )
    cell_of_place = device.empty(layout.size, np.int32)
    cells = cells_at(device, device.where(occupied), bases, cell_of_place)
    _renumber(device, 2 * count, cell_of_place, full_cells.surfaces)
    by_surface = device.group_by(full_cells.surfaces, len(cells.place))
    return LocatedBlock(block, cells, full_cells, by_surface)


def cells_at(device: Device, places: I32, bases: Bases, cell_of_place: I32) -> TableCells:
    """Returns the cells of a table for these ascending places, which are on the device.

    Their numbers are written into `cell_of_place`.
    """
    sizes = len(places), len(places), len(bases.width), len(bases.width)
    first_term, stop_term, first_cell, stop_cell = (device.empty(n, np.int32) for n in sizes)
    cells = TableCells(
        places, first_term, stop_term, first_cell, stop_cell, device.upload_record(bases)
    )
    _match_terms(device, max(sizes), cells, cell_of_place)
    return cells


@ItemKernel
def _match_terms(n: int, cells: TableCells, cell_of_place: I32) -> None:
    """Finds the terms of cell n, and the cells of term n."""
    bases = cells.bases
    if n < cells.place.size:
        cell_of_place[cells.place[n]] = n
        cells.first_term[n] = count_up_to(bases.stop_place, int(cells.place[n]))
        cells.stop_term[n] = count_up_to(bases.first_place, int(cells.place[n]))
    if n < bases.width.size:
        cells.first_cell[n] = count_up_to(cells.place, int(bases.first_place[n]) - 1)
        cells.stop_cell[n] = count_up_to(cells.place, int(bases.stop_place[n]) - 1)


@ItemKernel
def _place_fulls(
    i: int,
    fulls: Fulls,
    unique: I32,
    inverse_d2: F64,
    pivot: float,
    lookup: Lookup,
    out: FullCells,
    occupied: U8,
) -> None:
    out.b_derivative[i] = 0.5 * (pivot - inverse_d2[unique[i]])
    out.surfaces[2 * i] = direction_place(lookup, fulls, i)
    out.surfaces[2 * i + 1] = pixel_place(lookup, fulls, i)
    for at in range(2 * i, 2 * i + 2):
        # Items that meet here all write the same. Place 0 is a frame's, and so is marked already.
        place = max(int(out.surfaces[at]), 0)
        if occupied[place] == 0:
            occupied[place] = 1


@ItemKernel
def _renumber(at: int, cell_of_place: I32, surfaces: I32) -> None:
    if surfaces[at] >= 0:
        surfaces[at] = cell_of_place[surfaces[at]]


# From the parameters to the fulls, and back.


class _Applied(NamedTuple):
    parameters: F64
    trend: F64


def fill_table(device: Device, cells: TableCells, parameters: F64) -> F64:
    """Returns the table for these parameters, on the device.

    Any values beyond the parameters are added to the first cells, which are the frames' scales.
    """
    table = device.empty(len(cells.place), np.float64)
    _fill_cell(device, len(table), cells, device.upload(parameters), table)
    return table


def basis_row(cells: TableCells, cell: int, term: int) -> int:
    """For kernels: returns where a term's basis functions at a cell start in `Bases.values`."""
    bases = cells.bases
    return bases.offset[term] + int(cells.place[cell] - bases.first_place[term]) * bases.width[term]


@ItemKernel
def _fill_cell(cell: int, cells: TableCells, parameters: F64, table: F64) -> None:
    bases = cells.bases
    # Four sums, since an addition to one would have to wait for the addition before.
    a, b, c, d = 0.0, 0.0, 0.0, 0.0
    if bases.term_of_parameter.size + cell < parameters.size:
        a += parameters[bases.term_of_parameter.size + cell]
    for term in range(int(cells.first_term[cell]), int(cells.stop_term[cell])):
        row, width = basis_row(cells, cell, term), int(bases.width[term])
        first = int(bases.first_parameter[term])
        for n in range(0, width - 3, 4):
            a += bases.values[row + n] * parameters[first + n]
            b += bases.values[row + n + 1] * parameters[first + n + 1]
            c += bases.values[row + n + 2] * parameters[first + n + 2]
            d += bases.values[row + n + 3] * parameters[first + n + 3]
        for n in range(width - width % 4, width):
            a += bases.values[row + n] * parameters[first + n]
    table[cell] = (a + b) + (c + d)


def table_sum(full_cells: FullCells, i: int, table: F64) -> float:
    """For kernels: returns the sum of the table's four entries for full `i`."""
    frame = int(full_cells.frame[i])
    value = table[frame] + table[full_cells.frames + frame] * full_cells.b_derivative[i]
    if full_cells.surfaces[2 * i] >= 0:
        value += table[full_cells.surfaces[2 * i]]
    if full_cells.surfaces[2 * i + 1] >= 0:
        value += table[full_cells.surfaces[2 * i + 1]]
    return float(value)


@declares(lambda located, *_: 4 * len(located.block.unique) + 8 * len(located.cells.place))
def correction_factors(located: LocatedBlock, parameters: F64, frame_scale: F64, trend: F64) -> F32:
    """Returns the factor that multiplies each full, on the device.

    `frame_scale` is a further scale of each frame. `trend` is a polynomial in `b_derivative` that
    is subtracted from the table's sum.
    """
    device = located.block.device
    applied = device.upload_record(_Applied(np.append(parameters, np.log(frame_scale)), trend))
    table = fill_table(device, located.cells, applied.parameters)
    factor = device.empty(len(located.block.unique), np.float32)
    _factors(device, len(factor), located.full_cells, table, applied.trend, factor)
    return factor


@ItemKernel
def _factors(i: int, full_cells: FullCells, table: F64, trend: F64, factor: F32) -> None:
    removed = 0.0
    for power in range(trend.size):
        removed = removed * full_cells.b_derivative[i] + trend[power]
    factor[i] = exp(removed - table_sum(full_cells, i, table))


def parameter_sum_bytes(located: LocatedBlock) -> int:
    """Returns the memory that `sum_by_parameter` allocates."""
    parts = 8 * (_PARTIAL_SUMS + (_LEAST_PARTS + 1) * len(located.cells.bases.term_of_parameter))
    return located.block.by_frame.sum_bytes(2) + located.by_surface.sum_bytes(1) + parts


def sum_by_parameter(located: LocatedBlock, values: F64) -> F64:
    """Returns Σ value × ∂ `table_sum` / ∂ parameter over the fulls, in host memory."""
    device = located.block.device
    by_cell = _surface_terms.on_device(located.by_surface, values)
    by_frame = _frame_terms.on_device(
        located.block.by_frame, values, located.full_cells.b_derivative
    )
    parameters = len(located.cells.bases.term_of_parameter)
    sums = device.empty(max(_PARTIAL_SUMS // parameters, _LEAST_PARTS) * parameters, np.float64)
    _sum_part(device, len(sums), located.cells, by_frame, by_cell, columns_per_item(device), sums)
    return device.download(sums).reshape(-1, parameters).sum(axis=0)


def columns_per_item(device: Device) -> int:
    """Returns how many parameters of a row one item takes: a power of 2, which changes no result.

    A CPU thread is fastest on whole rows, while a card needs many items.
    """
    return 1 if device.name == "gpu" else 1 << 20


@SumKernel
def _surface_terms(at: int, values: F64) -> tuple[float]:
    return (float(values[at >> 1]),)


@SumKernel
def _frame_terms(i: int, values: F64, b_derivative: F32) -> tuple[float, float]:
    return float(values[i]), values[i] * b_derivative[i]


@LongItemKernel
def _sum_part(
    item: int, cells: TableCells, by_frame: F64, by_cell: F64, span: int, sums: F64
) -> None:
    """Sums one part of a term's cells for `span` parameters, if the item is the first of them."""
    bases, parameters = cells.bases, cells.bases.term_of_parameter.size
    part = item // parameters
    term = int(bases.term_of_parameter[item - part * parameters])
    column = item - part * parameters - bases.first_parameter[term]
    if column & (span - 1) != 0:
        return
    first = int(cells.first_cell[term])
    count = int(cells.stop_cell[term]) - first
    parts, frames = sums.size // parameters, by_frame.size // 2
    columns = min(span, bases.width[term] - column)
    for n in range(columns):
        sums[item + n] = 0.0
    for cell in range(first + count * part // parts, first + count * (part + 1) // parts):
        row, value = basis_row(cells, cell, term) + column, float(by_cell[cell])
        if cell < 2 * frames:
            value = float(by_frame[2 * cell if cell < frames else 2 * (cell - frames) + 1])
        for n in range(columns):
            sums[item + n] += value * bases.values[row + n]


# The trend of the surfaces with resolution.

_SHELLS = 32
_DEGREE = 4


def _trend_bytes(located: LocatedBlock, *_: Any) -> int:
    return 24 * _SHELLS * len(located.block.unique) // RUN_LENGTH + 8 * len(located.cells.place)


@declares(_trend_bytes)
def trend_sums(located: LocatedBlock, parameters: F64, max_inverse_d2: float) -> F64:
    """Returns (3, shells): the fulls, and the sums of their `b_derivative` and `table_sum`."""
    block, device = located.block, located.block.device
    runs = -(-len(block.unique) // RUN_LENGTH)
    sums = device.zeros(runs * 3 * _SHELLS, np.float64)
    _trend_of_run(
        device,
        runs,
        located.full_cells,
        fill_table(device, located.cells, parameters),
        block.unique,
        block.uniques.inverse_d2,
        (_SHELLS - 0.001) / max_inverse_d2,
        sums,
    )
    return device.download(sums.reshape(runs, 3, _SHELLS).sum(axis=0))


def fit_trend(sums: F64) -> F64:
    """Returns the trend of the surfaces with resolution, as coefficients for `np.polyval`.

    Any function of resolution is the same for all fulls of a reflection, so the data say nothing
    about it. What the smooth surfaces have of it is an accident of their bases, and is taken out.
    The modules keep theirs, since it follows from steps that the data do show.
    """
    count, b_derivative, value = sums[:, sums[0] > 0]
    degree = min(_DEGREE, len(count) // 4)
    return np.polyfit(b_derivative / count, value / count, degree, w=np.sqrt(count))


@LongItemKernel
def _trend_of_run(
    run: int,
    full_cells: FullCells,
    table: F64,
    unique: I32,
    inverse_d2: F64,
    shells_per_inverse_d2: float,
    sums: F64,
) -> None:
    for i in range(run * RUN_LENGTH, min((run + 1) * RUN_LENGTH, unique.size)):
        at = run * 3 * _SHELLS + int(inverse_d2[unique[i]] * shells_per_inverse_d2)
        sums[at] += 1.0
        sums[at + _SHELLS] += full_cells.b_derivative[i]
        sums[at + 2 * _SHELLS] += table_sum(full_cells, i, table)
