"""The least-squares problem of the corrections: residuals, weights and the gradient.

The fit minimises χ² = Σ weight × (residual − change of the table − shift of the mean)² over the
fulls, with residual = I / M − 1 and weight = M² / σ′², lowered by Huber's loss. The mean M of each
unique reflection is free, and I(+) and I(−) may differ by as much as the shell's anomalous signal
makes likely. Centring within the reflection eliminates both exactly.
"""

from dataclasses import dataclass
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import Blocks, declares
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.merging.means import Means, WeightedBlock
from jfmerge.merging.rejection_codes import KEPT
from jfmerge.merging.unique_reflections import UniqueBlock, UniqueReflections, is_held_out
from jfmerge.merging.weights import NoiseModel, Weights, bijvoet_variance
from jfmerge.records.arrays import F32, F64, I32, I64
from jfmerge.records.sweep import part_of_frames
from jfmerge.scaling.correction_table import (
    FullCells,
    LocatedBlock,
    fill_table,
    parameter_sum_bytes,
    sum_by_parameter,
    table_sum,
)

_HUBER_LIMIT = 2.0
# A mean weaker than this many σ would put more of its own noise than signal into the derivative.
_MIN_MEAN_STRENGTH = 2.0
TINY = 1e-300


class Residuals(NamedTuple):
    """The residuals of a block's fulls, and what centres them."""

    weight: F32
    residual: F32
    """By full: its weight, which is 0 if it is not fitted, and I / M − 1."""
    coupling: F32
    """By unique reflection: 1 where I(+) and I(−) must agree. It falls toward 0 as anomalous
    signal outgrows noise.
    """
    mate_weight: F64
    centre: F32
    """(unique reflections, 2) for I(+) and I(−): the sum of the weights, and how much of the
    residuals goes once the means have moved to their best.
    """


@dataclass(frozen=True, eq=False)
class FitBlock:
    """A block with the residuals of its fulls under the current model."""

    located: LocatedBlock
    residuals: Residuals


def residual_bytes(block: UniqueBlock) -> int:
    """Returns the memory that `residuals_of` allocates."""
    return 8 * len(block.unique) + 28 * len(block.uniques.key)


def residuals_of(weighted: WeightedBlock, held_out: int) -> Residuals:
    """Returns the residuals. Weak, single, held-out and ice-ring reflections get no weight."""
    block, device = weighted.block, weighted.block.device
    fulls, count = len(block.unique), len(block.uniques.key)
    out = Residuals(
        weight=device.empty(fulls, np.float32),
        residual=device.empty(fulls, np.float32),
        coupling=device.empty(count, np.float32),
        mate_weight=device.empty(2 * count, np.float64),
        centre=device.empty(2 * count, np.float32),
    )
    _residuals(
        device,
        count,
        block.uniques,
        weighted.weights,
        weighted.means,
        weighted.model,
        held_out,
        out,
    )
    return out


@declares(lambda fit: fit.located.block.by_frame.sum_bytes(2))
def fitted_by_frame(fit: FitBlock) -> F64:
    """Returns (2, frames): the number of fulls that are fitted, and the sum of their weights."""
    return _weight_terms(fit.located.block.by_frame, fit.residuals.weight)


def _gradient_bytes(fit: FitBlock, *_: Any) -> int:
    located = fit.located
    return 8 * (len(located.block.unique) + len(located.cells.place)) + parameter_sum_bytes(located)


@declares(_gradient_bytes)
def gradient(fit: FitBlock, change: F64, with_residuals: bool) -> F64:
    """Returns −½ ∂χ² / ∂parameter, once `change` is added to the parameters.

    Without the residuals this is minus the normal matrix times `change`.
    """
    located, block, device = fit.located, fit.located.block, fit.located.block.device
    of_fulls = device.empty(len(block.unique), np.float64)
    _gradient_of_fulls(
        device,
        len(block.uniques.key),
        block.uniques,
        located.full_cells,
        fit.residuals,
        fill_table(device, located.cells, change),
        float(with_residuals),
        of_fulls,
    )
    return sum_by_parameter(located, of_fulls)


@ItemKernel
def _residuals(
    u: int,
    uniques: UniqueReflections,
    weights: Weights,
    means: Means,
    model: NoiseModel,
    held_out: int,
    out: Residuals,
) -> None:
    middle = int(uniques.first_minus[u])
    mean = float(means.mean[u])
    fitted = mean * sqrt(means.weight[u]) > _MIN_MEAN_STRENGTH and uniques.on_ice_ring[u] == 0
    fitted = (
        fitted and means.discordant[u] == 0 and not is_held_out(int(uniques.hash_code[u]), held_out)
    )
    fitted = fitted and means.plus_count[u] + means.minus_count[u] > 1
    coupling, inverse_mean = 1.0, 0.0
    if fitted:
        precision = means.plus_weight[u] * means.minus_weight[u] / means.weight[u]
        coupling = 1.0 / (1.0 + bijvoet_variance(uniques, u, model, mean) * precision)
        inverse_mean = 1.0 / mean
    plus_mean = means.plus[u] - coupling * (means.plus[u] - mean)
    minus_mean = means.minus[u] - coupling * (means.minus[u] - mean)
    plus, plus_weight, minus, minus_weight = 0.0, 0.0, 0.0, 0.0
    for i in range(int(uniques.first[u]), int(uniques.stop[u])):
        weight, residual = 0.0, 0.0
        if fitted and weights.rejection[i] == KEPT:
            variance = float(weights.variance[i])
            stray = weights.value[i] - (plus_mean if i < middle else minus_mean)
            weight = mean * mean / variance
            if stray * stray > _HUBER_LIMIT * _HUBER_LIMIT * variance:
                weight *= _HUBER_LIMIT * sqrt(variance) / abs(stray)
            residual = weights.value[i] * inverse_mean - 1.0
        out.weight[i] = weight
        out.residual[i] = residual
        # The sums are of the weights as they were stored, so that centring with them is exact.
        weight = float(out.weight[i])
        of_plus = weight if i < middle else 0.0
        plus += of_plus * residual
        plus_weight += of_plus
        minus += (weight - of_plus) * residual
        minus_weight += weight - of_plus
    plus, minus = mate_centres(plus, plus_weight, minus, minus_weight, coupling)
    out.coupling[u] = coupling
    out.mate_weight[2 * u] = plus_weight
    out.mate_weight[2 * u + 1] = minus_weight
    out.centre[2 * u] = plus
    out.centre[2 * u + 1] = minus


def mate_of(uniques: UniqueReflections, u: int, i: int) -> int:
    """For kernels: returns where the Friedel mate of full `i` is in `Residuals.centre`."""
    return 2 * u + (0 if i < uniques.first_minus[u] else 1)


def mate_centres(
    plus: float, plus_weight: float, minus: float, minus_weight: float, coupling: float
) -> tuple[float, float]:
    """For kernels: returns the means of I(+) and I(−), drawn toward their joint mean.

    `plus` and `minus` are weighted sums.
    """
    joint = coupling * (plus + minus) / (plus_weight + minus_weight + TINY)
    return (
        joint + (1.0 - coupling) * plus / (plus_weight + TINY),
        joint + (1.0 - coupling) * minus / (minus_weight + TINY),
    )


@ItemKernel
def _gradient_of_fulls(
    u: int,
    uniques: UniqueReflections,
    full_cells: FullCells,
    rows: Residuals,
    change: F64,
    keep: float,
    out: F64,
) -> None:
    first = int(uniques.first[u])
    middle = int(uniques.first_minus[u])
    stop = int(uniques.stop[u])
    # Centred in double precision: whatever is left over would move the overall scale and B.
    plus, minus = 0.0, 0.0
    for i in range(first, stop):
        miss = rows.weight[i] * (keep * rows.residual[i] - table_sum(full_cells, i, change))
        out[i] = miss
        of_plus = miss if i < middle else 0.0
        plus += of_plus
        minus += miss - of_plus
    plus, minus = mate_centres(
        plus, rows.mate_weight[2 * u], minus, rows.mate_weight[2 * u + 1], float(rows.coupling[u])
    )
    for i in range(first, stop):
        out[i] -= rows.weight[i] * (plus if i < middle else minus)


@SumKernel
def _weight_terms(i: int, weight: F32) -> tuple[float, float]:
    return 1.0 if weight[i] > 0.0 else 0.0, float(weight[i])


def scale_families(blocks: Blocks[WeightedBlock], offsets: I64, held_out: int) -> I32:
    """Returns a label for each sweep. Sweeps with different labels cannot be put on one scale.

    Sweeps share a label if a chain of common strong reflections joins them.
    """
    sweeps = len(offsets) - 1
    links = blocks.collect(_links, part_of_frames(offsets), sweeps, held_out)
    return connected_parts(np.array(np.divmod(np.concatenate(links), sweeps)), sweeps)


def connected_parts(links: I64, nodes: int) -> I32:
    """Returns the connected part of each node, given (2, n) links. Parts count by their first node.

    SciPy has this, but takes longer to import than a job of a few sweeps to scale.
    """
    root = np.arange(nodes)
    while np.not_equal(*(ends := root[links])).any():
        np.minimum.at(root, ends.max(axis=0), ends.min(axis=0))
        for _ in range(nodes.bit_length()):
            root = root[root]
    return np.unique(root, return_inverse=True)[1].astype(np.int32)


@declares(lambda weighted, *_: residual_bytes(weighted.block) + 64 * len(weighted.block.unique))
def _links(weighted: WeightedBlock, sweep_of_frame: I32, sweeps: int, held_out: int) -> I64:
    """Returns the distinct pairs of a fitted full's sweep and the first sweep of its reflection."""
    block, device = weighted.block, weighted.block.device
    pairs = device.empty(len(block.unique), np.int64)
    _link_fulls(
        device,
        len(block.uniques.key),
        block.uniques,
        block.fulls.frame,
        residuals_of(weighted, held_out).weight,
        device.upload(sweep_of_frame),
        sweeps,
        pairs,
    )
    return device.download(device.unique(pairs)[0])


@ItemKernel
def _link_fulls(
    u: int,
    uniques: UniqueReflections,
    frame: I32,
    weight: F32,
    sweep_of_frame: I32,
    sweeps: int,
    pairs: I64,
) -> None:
    earliest = sweeps
    for i in range(int(uniques.first[u]), int(uniques.stop[u])):
        if weight[i] > 0.0:
            earliest = min(earliest, int(sweep_of_frame[frame[i]]))
    for i in range(int(uniques.first[u]), int(uniques.stop[u])):
        pairs[i] = earliest * sweeps + sweep_of_frame[frame[i]] if weight[i] > 0.0 else 0
