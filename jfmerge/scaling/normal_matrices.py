"""The normal matrices Jᵀ W J of the corrections, for four folds of the unique reflections.

They serve to cross-validate the terms and to precondition the solver (`joint_fit.py`), so a sample
of the unique reflections is enough. The solution itself rests on every full.

The sampled fulls of each normal block and fold are cut into slabs of whole unique reflections. The
rows of J are formed for a few slabs at a time, and are centred so that their product eliminates
the means.
"""

from collections.abc import Iterator
from math import sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.compute.threads import thread_count
from jfmerge.merging.unique_reflections import UniqueReflections
from jfmerge.records.arrays import F32, F64, I32, I64, U8
from jfmerge.scaling.correction_table import FullCells, TableCells, basis_row, columns_per_item
from jfmerge.scaling.correction_terms import NormalBlocks
from jfmerge.scaling.residuals import TINY, FitBlock, Residuals

FOLDS = 4
SAMPLE = 600
"""The fulls per parameter that cross-validation needs."""
_DRAW_BITS = 16
_SLAB_ROWS = 1024
# Stands for a curvature of 0, so that the gradient can be divided by its root.
_LEAST = 1e-100
# How many slabs are formed at once changes no result. A CPU thread keeps its own in its cache.
_SLABS_PER_THREAD, _SLABS_ON_A_CARD = 4, 256
# To find a full's cells is worth it only for some columns at once.
_SPANS_TO_FILL = 4


class Sampling(NamedTuple):
    """The sample of each of some normal blocks that share no frame."""

    first_parameter: I32
    width: I32
    of_frame: I32
    shares: F64
    """The share of the unique reflections that each normal block samples."""
    first_slab: I64
    """Where the slabs of each normal block and fold begin, and where the last end."""
    rows: float
    """How many fulls they take from one block of data, on average."""
    most_at_once: float
    """A limit on the rows that are formed at once, which keeps a small job's memory small."""
    columns: int
    """One more than the parameters of the widest."""
    folds: int


class FoldEquations(NamedTuple):
    """The normal equations of a sampling, flat and in host memory.

    χ² of a normal block's fold is xᵀ matrix x − 2 right · x, plus a constant.
    """

    sampling: Sampling
    matrix: F64
    """(normal blocks, folds, columns, columns)"""
    whole: F64
    """Its sum over the folds."""
    right: F64
    """(normal blocks, folds, columns)"""


class _Sample(NamedTuple):
    """Sampled fulls in the order of their slabs. A segment has those of one unique reflection."""

    full: I32
    slab: I64


class _Slabs(NamedTuple):
    """The slabs from `first` up to `stop`. A group is one fold of one normal block."""

    first: int
    stop: int
    first_group: int
    columns: int
    first_of_group: I64


def plan_sampling(
    normal_blocks: NormalBlocks,
    fitted_per_frame: F64,
    per_parameter: int,
    blocks: int = 1,
    folds: int = FOLDS,
) -> Sampling:
    """Returns a sample of about `per_parameter` fulls per parameter, over all `blocks` of data.

    One fold is enough for a matrix that only preconditions.
    """
    present = np.maximum(np.bincount(normal_blocks.of_frame, fitted_per_frame), 1)
    rows = np.minimum(per_parameter * normal_blocks.width, present)
    slabs = np.ceil(rows / (blocks * folds * _SLAB_ROWS)).astype(np.int64)
    largest = np.minimum(SAMPLE * normal_blocks.width, present).sum() / blocks
    return Sampling(
        first_parameter=normal_blocks.first_parameter,
        width=normal_blocks.width,
        of_frame=normal_blocks.of_frame,
        shares=rows / present,
        first_slab=np.append(0, slabs.repeat(folds).cumsum()),
        rows=float(rows.sum() / blocks),
        most_at_once=float(largest / 3 + _SLAB_ROWS),
        columns=int(normal_blocks.width.max()) + 1,
        folds=folds,
    )


def fold_equations(sampling: Sampling, sums: F64, parameters: F64) -> FoldEquations:
    """Returns the equations, given the `normal_matrices` that were formed at these parameters."""
    columns = np.arange(sampling.columns)
    now = parameters.take(sampling.first_parameter[:, None] + columns, mode="clip")
    # This adds the gradient to matrix × parameters.
    now[:, -1] = 1
    right = sums @ now[:, None, :, None]
    return FoldEquations(sampling, sums.ravel(), sums.sum(axis=1).ravel(), right.ravel())


def _rows_at_once(fit: FitBlock, sampling: Sampling) -> int:
    on_card = fit.located.block.device.name == "gpu"
    slabs = _SLABS_ON_A_CARD if on_card else _SLABS_PER_THREAD * thread_count()
    return int(min(slabs * _SLAB_ROWS, sampling.most_at_once))


def _matrix_bytes(fit: FitBlock, plan: list[Sampling]) -> float:
    """Returns the memory for drawing and sorting the sample, for the rows and products of the slabs
    that are formed at once, and for the results.
    """
    block = fit.located.block
    fulls, most, results = len(block.unique), 0.0, 0
    largest_slab = 3 * _SLAB_ROWS + 8 * fulls / max(len(block.uniques.key), 1)
    for sampling in plan:
        # Whole unique reflections are drawn, so the count scatters by more than its square root.
        sample = min(sampling.rows + 30 * sqrt(sampling.rows), fulls)
        rows = min(max(_rows_at_once(fit, sampling), largest_slab), sample)
        products = min(sampling.first_slab[-1] * sampling.columns, rows + sampling.columns)
        design = 8 * sampling.columns * (rows + products)
        drawing = 10 * fulls + sample * (24 + block.device.sort_bytes)
        most = max(most, drawing, 12 * sample + design)
        results += 8 * sampling.folds * len(sampling.shares) * sampling.columns**2
    return most + results


@declares(_matrix_bytes)
def normal_matrices(fit: FitBlock, plan: list[Sampling]) -> tuple[F64, ...]:
    """Returns (normal blocks, folds, columns, columns) for each sampling.

    The last column is the gradient, −½ ∂χ² / ∂parameter. A narrower block is padded with zeros.
    """
    return tuple(_matrices(fit, sampling) for sampling in plan)


def _matrices(fit: FitBlock, sampling: Sampling) -> F64:
    located, block, device = fit.located, fit.located.block, fit.located.block.device
    columns, first_slab = sampling.columns, sampling.first_slab
    on_device = device.upload_record(sampling)
    sample = _drawn(fit, on_device)
    slab_starts = device.xp.searchsorted(sample.slab, device.xp.arange(first_slab[-1] + 1))
    starts = device.download(slab_starts)
    batches = list(_batches(starts, _rows_at_once(fit, sampling), columns))
    most_rows = max(starts[stop] - starts[first] for first, stop in batches)
    buffer = device.empty(int(most_rows) * columns, np.float64)
    sums = device.zeros((len(first_slab) - 1) * columns**2, np.float64)
    span = columns_per_item(device)
    wide = _SPANS_TO_FILL * span
    for first, stop in batches:
        own = slice(starts[first], starts[stop])
        part = _Sample(sample.full[own], sample.slab[own])
        rows = len(part.full)
        items = rows * -(-columns // wide)
        _fill_row(device, items, part, on_device, located.cells, located.full_cells, wide, buffer)
        items = rows * -(-(columns - 1) // span)
        _centre_segment(
            device, items, part, block.unique, block.uniques, fit.residuals, columns, span, buffer
        )
        products = device.grams(buffer, columns, slab_starts[first : stop + 1])
        low, high = first_slab.searchsorted([first, stop - 1], "right") - 1
        items = (high + 1 - low) * columns * -(-columns // span)
        slabs = _Slabs(first, stop, low, columns, on_device.first_slab)
        _add_slabs(device, items, slabs, span, products, sums)
        del products
    return device.download(sums).reshape(-1, sampling.folds, columns, columns)


def _batches(starts: I64, rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """Yields ranges of one or more slabs, whose fulls and whose products have up to `rows` rows."""
    first = 0
    while first < len(starts) - 1:
        stop = int(starts.searchsorted(starts[first] + rows, "right")) - 1
        stop = max(min(stop, first + rows // columns), first + 1)
        yield first, stop
        first = stop


def _drawn(fit: FitBlock, sampling: Sampling) -> _Sample:
    block, device = fit.located.block, fit.located.block.device
    slab, taken = (device.empty(len(block.unique), kind) for kind in (np.int64, np.uint8))
    _draw(
        device,
        len(slab),
        block.unique,
        block.uniques.hash_code,
        block.fulls.frame,
        fit.residuals.weight,
        sampling,
        taken,
        slab,
    )
    fulls = device.where(taken)
    sample = _Sample(fulls, device.gather(slab, fulls))
    return device.take(sample, device.sort_order(sample.slab))


@ItemKernel
def _draw(
    i: int,
    unique: I32,
    hash_code: I64,
    frame: I32,
    weight: F32,
    sampling: Sampling,
    taken: U8,
    slab: I64,
) -> None:
    normal_block = int(sampling.of_frame[frame[i]])
    code = int(hash_code[unique[i]])
    drawn = (code >> 3) & ((1 << _DRAW_BITS) - 1)
    taken[i] = 0
    if drawn < sampling.shares[normal_block] * (1 << _DRAW_BITS) and weight[i] > 0.0:
        group = normal_block * sampling.folds + (code >> 1) % sampling.folds
        slabs = sampling.first_slab[group + 1] - sampling.first_slab[group]
        taken[i] = 1
        slab[i] = sampling.first_slab[group] + (code >> (3 + _DRAW_BITS)) % slabs


@LongItemKernel
def _fill_row(
    item: int,
    sample: _Sample,
    sampling: Sampling,
    cells: TableCells,
    full_cells: FullCells,
    span: int,
    design: F64,
) -> None:
    """Sets `span` columns of a row to the derivatives of a full's `table_sum` by its normal block's
    parameters.
    """
    spans = (sampling.columns + span - 1) // span
    at = item // spans
    left = (item - at * spans) * span
    right = min(left + span, sampling.columns)
    i, bases, start = int(sample.full[at]), cells.bases, at * sampling.columns
    frame = int(full_cells.frame[i])
    normal_block = int(sampling.of_frame[frame])
    first = int(sampling.first_parameter[normal_block])
    for column in range(left, right):
        design[start + column] = 0.0
    for entry in range(4):
        cell = frame + entry * full_cells.frames
        if entry >= 2:
            cell = int(full_cells.surfaces[2 * i + entry - 2])
        factor = float(full_cells.b_derivative[i]) if entry == 1 else 1.0
        if cell >= 0:
            for term in range(int(cells.first_term[cell]), int(cells.stop_term[cell])):
                column = bases.first_parameter[term] - first
                if column >= 0 and column < sampling.width[normal_block]:
                    row, width = basis_row(cells, cell, term), int(bases.width[term])
                    for n in range(max(left - column, 0), min(right - column, width)):
                        design[start + column + n] = factor * bases.values[row + n]


@LongItemKernel
def _centre_segment(
    item: int,
    sample: _Sample,
    unique: I32,
    uniques: UniqueReflections,
    rows: Residuals,
    columns: int,
    span: int,
    design: F64,
) -> None:
    """Turns some columns of a segment into rows whose product is its share of the normal matrix.

    As in Welford's variance, the first row of each Friedel mate keeps the running mean, and each
    later row becomes its weighted difference from that. The two means are then mixed by the
    Cholesky factor of what χ² has left: their difference, and their differences from fulls outside
    the normal block. The last column gets the values whose product with the others is the gradient.
    """
    spans = (columns + span - 2) // span
    first = item // spans
    u, slab = int(unique[sample.full[first]]), int(sample.slab[first])
    if first > 0 and _is_in_segment(sample, unique, max(first - 1, 0), u, slab):
        return
    left = (item - first * spans) * span
    count = min(span, columns - 1 - left)
    middle = first
    stop = first
    while _is_in_segment(sample, unique, stop, u, slab):
        middle += 1 if sample.full[stop] < uniques.first_minus[u] else 0
        stop += 1
    plus, plus_score = _contrasts(sample, rows, first, middle, columns, left, count, design)
    minus, minus_score = _contrasts(sample, rows, middle, stop, columns, left, count, design)
    plus_score -= plus * rows.centre[2 * u]
    minus_score -= minus * rows.centre[2 * u + 1]

    all_plus, all_minus = rows.mate_weight[2 * u] + TINY, rows.mate_weight[2 * u + 1] + TINY
    tie = rows.coupling[u] * all_plus * all_minus / (all_plus + all_minus)
    plus_share, minus_share = plus / all_plus, minus / all_minus
    upper = sqrt(max(plus * (1.0 - plus_share) + tie * plus_share * plus_share, _LEAST))
    mixed = -tie * plus_share * minus_share / upper
    lower = minus * (1.0 - minus_share) + tie * minus_share * minus_share - mixed * mixed
    lower = sqrt(max(lower, _LEAST))
    one, other = first * columns + left, middle * columns + left
    if min(middle - first, stop - middle) == 0:
        # With one mate alone there is one mean, and nothing is mixed.
        only = upper if middle == stop else lower
        for n in range(count):
            design[one + n] *= only
        if left == 0:
            design[one + columns - 1] = (plus_score + minus_score) / only
        return
    for n in range(count):
        design[one + n] = upper * design[one + n] + mixed * design[other + n]
        design[other + n] *= lower
    if left == 0:
        design[one + columns - 1] = plus_score / upper
        design[other + columns - 1] = (minus_score - mixed * plus_score / upper) / lower


def _is_in_segment(sample: _Sample, unique: I32, at: int, u: int, slab: int) -> bool:
    if at >= sample.full.size:
        return False
    return unique[sample.full[at]] == u and sample.slab[at] == slab


def _contrasts(
    sample: _Sample,
    rows: Residuals,
    first: int,
    stop: int,
    columns: int,
    left: int,
    count: int,
    design: F64,
) -> tuple[float, float]:
    """Runs Welford's steps on one mate's rows, and returns Σ weight and Σ weight × residual."""
    total, score, mean = 0.0, 0.0, first * columns + left
    for at in range(first, stop):
        weight = float(rows.weight[sample.full[at]])
        residual = float(rows.residual[sample.full[at]])
        if at > first:
            share, own = weight / (total + weight), at * columns + left
            size = sqrt(total * share)
            for n in range(count):
                difference = design[own + n] - design[mean + n]
                design[mean + n] += share * difference
                design[own + n] = size * difference
            if left == 0:
                design[own + columns - 1] = size * (residual - score / total)
        total += weight
        score += weight * residual
    return total, score


@LongItemKernel
def _add_slabs(item: int, slabs: _Slabs, span: int, products: F64, sums: F64) -> None:
    """Adds `span` elements of one row of the slabs' products to those of their group."""
    columns, spans = slabs.columns, (slabs.columns + span - 1) // span
    group, row = slabs.first_group + item // (spans * columns), item // spans % columns
    left = item % spans * span
    target = (group * columns + row) * columns + left
    first, stop = slabs.first_of_group[group], slabs.first_of_group[group + 1]
    for slab in range(max(first, slabs.first), min(stop, slabs.stop)):
        source = ((slab - slabs.first) * columns + row) * columns + left
        for n in range(min(span, columns - left)):
            sums[target + n] += products[source + n]
