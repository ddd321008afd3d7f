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
from jfmerge.scaling.residuals import Residuals, mate_centres, residual_bytes, residuals_of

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
    return residual_bytes(weighted.block) + len(weighted.block.uniques.key) * _CROSSOVERS.nbytes


@declares(_trial_bytes)
def _disagreement(weighted: WeightedBlock, held_out: int) -> F64:
    block, device = weighted.block, weighted.block.device
    losses = device.empty(len(block.uniques.key) * len(_CROSSOVERS), np.float64)
    _unique_losses(
        device,
        len(losses),
        block.uniques,
        block.fulls,
        weighted.weights,
        weighted.means,
        residuals_of(weighted, held_out),
        device.upload(_CROSSOVERS),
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
    item: int,
    uniques: UniqueReflections,
    fulls: Fulls,
    weights: Weights,
    means: Means,
    rows: Residuals,
    crossovers: F64,
    losses: F64,
) -> None:
    """Gives Σ |I − mean| / σ of one unique reflection at one crossover."""
    u = item // crossovers.size
    crossover = float(crossovers[item % crossovers.size])
    first = int(uniques.first[u])
    middle = int(uniques.first_minus[u])
    stop = int(uniques.stop[u])
    plus, minus, loss = 0.0, 0.0, 0.0
    for i in range(first, stop):
        if rows.weight[i] > 0.0:
            moved = rows.weight[i] * _change(fulls, i, crossover) * weights.factor[i]
            plus += moved if i < middle else 0.0
            minus += 0.0 if i < middle else moved
    plus, minus = mate_centres(
        plus, rows.mate_weight[2 * u], minus, rows.mate_weight[2 * u + 1], float(rows.coupling[u])
    )
    plus += rows.centre[2 * u] * means.mean[u]
    minus += rows.centre[2 * u + 1] * means.mean[u]
    for i in range(first, stop):
        if rows.weight[i] > 0.0:
            miss = (
                rows.residual[i] * means.mean[u] + _change(fulls, i, crossover) * weights.factor[i]
            )
            loss += abs(miss - (plus if i < middle else minus)) / sqrt(float(weights.variance[i]))
    losses[item] = loss
