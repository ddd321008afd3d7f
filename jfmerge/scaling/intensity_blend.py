"""Choosing the I/σ at which summed intensities take over from profile-fitted ones.

The best crossover differs between integrators and crystals. So each of seven is tried, and the one
with the least Σ |I − mean| / σ is taken. `preparation.profile_share` is the blend itself.
"""

from dataclasses import replace
from math import inf, sqrt

import numpy as np

from jfmerge.compute.blocks import Blocks, declares, total
from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.means import Means, WeightedBlock
from jfmerge.merging.unique_reflections import Fulls, UniqueReflections
from jfmerge.merging.weights import Weights
from jfmerge.records.arrays import F32, F64
from jfmerge.scaling.correction_table import LocatedBlock
from jfmerge.scaling.measurements import profile_share
from jfmerge.scaling.residuals import Residuals, mate_centres, mate_of, residual_bytes, residuals_of

# I/σ from counting alone, at which a full takes half of each kind.
_CROSSOVERS = np.array([7.5, 15.0, 30.0, 60.0, 120.0, 240.0, inf])


def best_crossover(weighted: Blocks[WeightedBlock], held_out: int) -> float:
    """Returns the crossover, in I/σ, at which equivalent fulls agree best."""
    return float(_CROSSOVERS[total(weighted, _disagreement, held_out).argmin()])


@declares(lambda located, _: 8 * len(located.block.unique))
def with_crossover(located: LocatedBlock, crossover: float) -> LocatedBlock:
    """Returns the block with its intensities blended anew at this crossover."""
    block, count = located.block, len(located.block.unique)
    intensity, share = (block.device.empty(count, np.float32) for _ in range(2))
    _blend_fulls(block.device, count, block.fulls, crossover, intensity, share)
    fulls = block.fulls._replace(intensity=intensity, profile_share=share)
    return replace(located, block=replace(block, fulls=fulls))


def _trial_bytes(weighted: WeightedBlock, _: int) -> int:
    return residual_bytes(weighted.block) + 3 * len(weighted.block.uniques.key) * _CROSSOVERS.nbytes


@declares(_trial_bytes)
def _disagreement(weighted: WeightedBlock, held_out: int) -> F64:
    block, device = weighted.block, weighted.block.device
    count = len(block.uniques.key)
    losses = device.empty(count * len(_CROSSOVERS), np.float64)
    _unique_losses(
        device,
        count,
        block.uniques,
        block.fulls,
        weighted.weights,
        weighted.means,
        residuals_of(weighted, held_out),
        device.upload(_CROSSOVERS),
        device.empty(2 * len(losses), np.float64),
        losses,
    )
    return device.download(losses.reshape(-1, len(_CROSSOVERS)).sum(axis=0))


def _share_at(fulls: Fulls, i: int, crossover: float) -> float:
    intensity = float(fulls.intensity[i])
    return profile_share(intensity, fulls.v0[i] + fulls.v1[i] * max(intensity, 0.0), crossover)


def _change(fulls: Fulls, i: int, crossover: float) -> float:
    return (_share_at(fulls, i, crossover) - fulls.profile_share[i]) * fulls.profile_excess[i]


@ItemKernel
def _blend_fulls(i: int, fulls: Fulls, crossover: float, intensity: F32, share: F32) -> None:
    intensity[i] = fulls.intensity[i] + _change(fulls, i, crossover)
    share[i] = _share_at(fulls, i, crossover)


@ItemKernel
def _unique_losses(
    u: int,
    uniques: UniqueReflections,
    fulls: Fulls,
    weights: Weights,
    means: Means,
    rows: Residuals,
    crossovers: F64,
    centres: F64,
    losses: F64,
) -> None:
    """Gives Σ |I − mean| / σ of one unique reflection at each crossover."""
    first, stop, count = int(uniques.first[u]), int(uniques.stop[u]), crossovers.size
    plus, minus, mean = 2 * u * count, (2 * u + 1) * count, means.mean[u]
    for n in range(count):
        centres[plus + n] = 0.0
        centres[minus + n] = 0.0
        losses[u * count + n] = 0.0
    for i in range(first, stop):
        mate, pull = mate_of(uniques, u, i) * count, float(rows.weight[i]) * weights.factor[i]
        if pull > 0.0:
            for n in range(count):
                centres[mate + n] += pull * _change(fulls, i, crossovers[n])
    plus_weight, minus_weight = rows.mate_weight[2 * u], rows.mate_weight[2 * u + 1]
    for n in range(count):
        of_plus, of_minus = mate_centres(
            centres[plus + n],
            plus_weight,
            centres[minus + n],
            minus_weight,
            float(rows.coupling[u]),
        )
        centres[plus + n] = of_plus + rows.centre[2 * u] * mean
        centres[minus + n] = of_minus + rows.centre[2 * u + 1] * mean
    for i in range(first, stop):
        if rows.weight[i] > 0.0:
            mate, miss = mate_of(uniques, u, i) * count, rows.residual[i] * mean
            factor, precision = float(weights.factor[i]), 1.0 / sqrt(float(weights.variance[i]))
            for n in range(count):
                moved = miss + factor * _change(fulls, i, crossovers[n])
                losses[u * count + n] += abs(moved - centres[mate + n]) * precision
