"""The fit's view of a group block: a relative residual and a weight for each full.

The fit minimises Σ weight × (residual − correction − shift of the group's mean)². Centring within
each group eliminates the means exactly.
"""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.corrections.places import PlacedBlock, Places, table_sum
from jfmerge.merging.weighing import Means, NoiseModel, WeighedBlock, Weights, bijvoet_variance
from jfmerge.records.arrays import F32, F64, I32
from jfmerge.scaling.fates import KEPT
from jfmerge.scaling.groups import Groups, is_held_out

_HUBER_LIMIT = 2.0
# A mean weaker than this many σ would put more of its own noise than signal into the derivative.
_LEAST_MEAN_STRENGTH = 2.0


class Residuals(NamedTuple):
    """One row per full. The weight is 0 for a full that is not fitted."""

    weight: F32
    residual: F32
    share: F32
    """Its part of the weight of its segment."""
    segment: I32
    """Fulls that are compared: 2 × group, + 1 for I(−) where the hands are kept apart."""


@dataclass(frozen=True, eq=False)
class FitBlock:
    placed: PlacedBlock
    residuals: Residuals


def fit_block(weighed: WeighedBlock, placed: PlacedBlock, held_out: int) -> FitBlock:
    block = weighed.block
    out = block.device.empty_record(Residuals, len(block.group))
    count = len(block.groups.key)
    _residuals(
        block.device,
        count,
        block.groups,
        weighed.weights,
        weighed.means,
        weighed.model,
        held_out,
        out,
    )
    return FitBlock(placed, out)


def fit_tally(fit: FitBlock) -> F64:
    """(2, frames): the fulls that are fitted, and the sum of their weights."""
    return _tally_weights(fit.placed.block.by_frame, fit.residuals.weight)


def pull_on_cells(fit: FitBlock, change: F64, with_residuals: bool) -> F64:
    """Half the descent direction of χ², by table cell, once `change` is added to the table.

    Without the residuals this is minus the normal matrix times `change`.
    """
    placed, block = fit.placed, fit.placed.block
    device = block.device
    pull = device.empty(len(block.group), np.float64)
    _pulls(
        device,
        len(block.groups.key),
        block.groups,
        placed.places,
        fit.residuals,
        device.upload(change),
        float(with_residuals),
        pull,
    )
    cells = _pull_terms(placed.by_direction, pull, placed.places.lever)[0]
    cells = cells + _pull_terms(placed.by_pixel, pull, placed.places.lever)[0]
    cells[: 2 * placed.places.frames] = _pull_terms(
        block.by_frame, pull, placed.places.lever
    ).ravel()
    return cells


@ItemKernel
def _residuals(
    g: int,
    groups: Groups,
    weights: Weights,
    means: Means,
    model: NoiseModel,
    held_out: int,
    out: Residuals,
) -> None:
    first = int(groups.first[g])
    middle = int(groups.first_minus[g])
    stop = int(groups.stop[g])
    mean = float(means.mean[g])
    fitted = mean * sqrt(means.weight[g]) > _LEAST_MEAN_STRENGTH and groups.on_ice_ring[g] == 0
    fitted = fitted and means.discordant[g] == 0 and not is_held_out(int(groups.lot[g]), held_out)
    level = mean if fitted else 0.0
    # Hands stay apart where their true difference would exceed the noise of the measured one.
    both = means.plus_weight[g] * means.minus_weight[g]
    if bijvoet_variance(groups, g, model, mean) * both > means.weight[g]:
        _segment_residuals(weights, first, middle, 2 * g, float(means.plus[g]), level, out)
        _segment_residuals(weights, middle, stop, 2 * g + 1, float(means.minus[g]), level, out)
    else:
        _segment_residuals(weights, first, stop, 2 * g, mean, level, out)


def _segment_residuals(
    weights: Weights,
    first: int,
    stop: int,
    segment: int,
    centre: float,
    level: float,
    out: Residuals,
) -> None:
    total = 0.0
    shift = 0.0
    count = 0
    for i in range(first, stop):
        out.weight[i] = 0.0
        out.residual[i] = 0.0
        out.share[i] = 0.0
        out.segment[i] = segment
        if level > 0.0 and weights.fate[i] == KEPT:
            deviation = weights.value[i] - centre
            reach = _HUBER_LIMIT * sqrt(float(weights.variance[i]))
            out.weight[i] = level * level / weights.variance[i] * reach / max(abs(deviation), reach)
            total += out.weight[i]
            shift += out.weight[i] * deviation
            count += 1
    for i in range(first, stop):
        if count < 2:
            out.weight[i] = 0.0
        elif out.weight[i] > 0.0:
            out.residual[i] = (weights.value[i] - centre - shift / total) / level
            out.share[i] = out.weight[i] / total


@ItemKernel
def _pulls(
    g: int, groups: Groups, places: Places, rows: Residuals, change: F64, keep: float, pull: F64
) -> None:
    first = int(groups.first[g])
    stop = int(groups.stop[g])
    split = int(groups.first_minus[g]) if (rows.segment[stop - 1] & 1) != 0 else stop
    _segment_pulls(places, rows, first, split, change, keep, pull)
    _segment_pulls(places, rows, split, stop, change, keep, pull)


def _segment_pulls(
    places: Places, rows: Residuals, first: int, stop: int, change: F64, keep: float, pull: F64
) -> None:
    # Centred in double precision: whatever is left over would move the overall scale and B.
    top = 0.0
    bottom = 1e-300
    for i in range(first, stop):
        pull[i] = 0.0
        if rows.weight[i] > 0.0:
            pull[i] = keep * rows.residual[i] - table_sum(places, i, change)
            top += rows.weight[i] * pull[i]
            bottom += rows.weight[i]
    for i in range(first, stop):
        pull[i] = rows.weight[i] * (pull[i] - top / bottom)


@SumKernel
def _pull_terms(i: int, pull: F64, lever: F32) -> tuple[float, float]:
    return float(pull[i]), pull[i] * lever[i]


@SumKernel
def _tally_weights(i: int, weight: F32) -> tuple[float, float]:
    return 1.0 if weight[i] > 0.0 else 0.0, float(weight[i])
