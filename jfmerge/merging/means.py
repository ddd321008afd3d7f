"""The weighted mean of every unique reflection, and of its I(+) and I(−), after outlier rejection.

M = Σ w I / Σ w and σ(M) = 1 / √Σ w, with w = 1 / σ′². The variance σ′² depends on M (`weights.py`),
so the mean is iterated. The outlier tests are in `outliers.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jfmerge.compute.blocks import row_bytes
from jfmerge.compute.kernel import ItemKernel
from jfmerge.compute.kernel_source import column_types
from jfmerge.merging.outliers import (
    any_far_from_mean,
    reject_by_wilson,
    reject_from_median,
    widen_discordant,
)
from jfmerge.merging.rejection_codes import KEPT, SYSTEMATICALLY_ABSENT
from jfmerge.merging.unique_reflections import Fulls, UniqueBlock, UniqueReflections
from jfmerge.merging.weights import (
    NoiseModel,
    Weights,
    WilsonCells,
    quotient,
    set_variances,
    weighted_sums,
)
from jfmerge.records.arrays import F32, F64, I32, U8


class Means(NamedTuple):
    """One row per unique reflection. A weight is an inverse variance, and 0 without fulls."""

    mean: F64
    weight: F64
    plus: F64
    plus_weight: F64
    plus_count: I32
    minus: F64
    minus_weight: F64
    minus_count: I32
    discordant: U8
    """1 where two fulls contradict each other, and their variances were raised."""


@dataclass(frozen=True, eq=False)
class WeightedBlock:
    """A block with the weights and means that one scaling model and one noise model give."""

    block: UniqueBlock
    cells: WilsonCells
    model: NoiseModel
    weights: Weights
    means: Means


def means_bytes(block: UniqueBlock) -> int:
    """Returns the memory that `compute_means` allocates."""
    return len(block.unique) * row_bytes(Weights) + len(block.uniques.key) * row_bytes(Means)


def compute_means(
    block: UniqueBlock, cells: WilsonCells, factor: F32, model: NoiseModel
) -> WeightedBlock:
    """Scales the fulls, rejects outliers and returns the block with its weights and means.

    `factor` is on the device, and has the correction that multiplies each full.
    """
    device, count = block.device, len(block.uniques.key)
    model = device.upload_record(model)
    kinds = column_types(Weights)[1:]
    weights = Weights(factor, *(device.empty(len(factor), kind) for kind in kinds))
    means = device.empty_record(Means, count)
    _mean_of_unique(device, count, block.uniques, block.fulls, cells.cell, model, weights, means)
    return WeightedBlock(block, cells, model, weights, means)


@ItemKernel
def _mean_of_unique(
    u: int,
    uniques: UniqueReflections,
    fulls: Fulls,
    cell: I32,
    model: NoiseModel,
    weights: Weights,
    means: Means,
) -> None:
    first, middle, stop = int(uniques.first[u]), int(uniques.first_minus[u]), int(uniques.stop[u])
    code = SYSTEMATICALLY_ABSENT if uniques.absent[u] != 0 else KEPT
    for i in range(first, stop):
        weights.value[i] = fulls.intensity[i] * weights.factor[i]
        weights.rejection[i] = code

    mean, count = _iterated_mean(fulls, weights, model, first, stop)
    left = count
    if count >= 3 and any_far_from_mean(weights, first, stop, mean, 0.5 * model.outlier_sigmas):
        left -= reject_from_median(uniques, u, fulls, weights, model, mean)
    if left > 0 and left < 3:
        limit = model.wilson_limit[cell[u]] * uniques.epsilon[u]
        limit *= 2.0 if uniques.centric[u] != 0 else 1.0
        left -= reject_by_wilson(fulls, weights, model, first, stop, left, limit)
    if left < count:
        mean, count = _iterated_mean(fulls, weights, model, first, stop)

    set_variances(fulls, weights, model, first, stop, mean)
    plus, plus_weight, plus_count = weighted_sums(weights, first, middle)
    minus, minus_weight, minus_count = weighted_sums(weights, middle, stop)
    means.mean[u] = quotient(plus + minus, plus_weight + minus_weight)
    means.plus[u] = quotient(plus, plus_weight)
    means.plus_count[u] = plus_count
    means.minus[u] = quotient(minus, minus_weight)
    means.minus_count[u] = minus_count
    means.discordant[u] = 0
    if count == 2:
        widening = widen_discordant(uniques, u, weights, model, mean, plus_count == 1)
        if widening > 0.0:
            plus_weight /= widening
            minus_weight /= widening
            means.discordant[u] = 1
    means.weight[u] = plus_weight + minus_weight
    means.plus_weight[u] = plus_weight
    means.minus_weight[u] = minus_weight


def _iterated_mean(
    fulls: Fulls, weights: Weights, model: NoiseModel, first: int, stop: int
) -> tuple[float, int]:
    """Returns the mean with the weights of zero intensity, improved once with its own weights, and
    the number of its fulls.
    """
    top = 0.0
    bottom = 0.0
    for i in range(first, stop):
        if weights.rejection[i] == KEPT:
            factor = float(weights.factor[i])
            weight = 1.0 / (factor * factor * fulls.v0[i])
            top += weight * weights.value[i]
            bottom += weight
    set_variances(fulls, weights, model, first, stop, quotient(top, bottom))
    top, bottom, count = weighted_sums(weights, first, stop)
    return quotient(top, bottom), count
