"""What the outlier tests expect: the size of Bijvoet differences, and the largest intensity that
Wilson statistics allow.
"""

from math import log, pi, sqrt

import numpy as np

from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.merging.means import Means, WeightedBlock
from jfmerge.merging.unique_reflections import UniqueReflections
from jfmerge.merging.weights import DIRECTIONS, PARITIES, SHELLS, NoiseModel, bijvoet_variance
from jfmerge.records.arrays import F64

_TERMS = 4
_MIN_REFLECTIONS = 30
_SHELLS_POOLED = 4
# The chance that a data set which obeys Wilson statistics loses one reflection to the test.
_FALSE_ALARM = 0.01
# Real structures stray from Wilson statistics by more than anisotropy and parity.
_SAFETY_FACTOR = 2.0


def expectation_sums(weighted: WeightedBlock) -> F64:
    """Returns (shells, directions + parities, 4) sums for the functions below, on the device."""
    device, given = weighted.block.device, (weighted.block.uniques, weighted.means, weighted.model)
    margins = device.empty(SHELLS * (DIRECTIONS + PARITIES) * _TERMS, np.float64)
    _add_cells(device, len(margins), _terms.on_device(weighted.cells.grouping, *given), margins)
    return margins.reshape(SHELLS, -1, _TERMS)


def bijvoet_variances(sums: F64) -> F64:
    """Returns, by shell, the variance of true Bijvoet differences divided by the intensity."""
    excess, information = _pooled(sums[:, DIRECTIONS:, 2:].sum(axis=1)).T
    # Less one standard error, so that noise alone is rarely taken for signal.
    variance = np.maximum(excess - np.sqrt(2 * information), 0) / np.maximum(information, 1e-300)
    return variance.repeat(_SHELLS_POOLED)


def wilson_limits(sums: F64) -> F64:
    """Returns the largest believable acentric I / ε in each bin; infinite where too little is
    known.

    The limit is 2 ⟨I / ε⟩ ln(N / 0.01) for N reflections. ⟨I⟩ comes from the mean amplitude, which
    one huge outlier moves far less than it moves the mean intensity.
    """
    count, amplitude = sums[..., 0], sums[..., 1]
    in_shell = count[:, DIRECTIONS:].sum(axis=1)
    shell_mean = amplitude[:, DIRECTIONS:].sum(axis=1) / np.maximum(in_shell, 1)
    ratio = _pooled(amplitude) / np.maximum(_pooled(count * shell_mean[:, None]), 1e-300)
    known = _pooled(count) >= _MIN_REFLECTIONS
    enhancement = (np.maximum(ratio * known, 1) ** 2).repeat(_SHELLS_POOLED, axis=0)
    # A shell's inner edge is stronger than its mean, but not stronger than the shell within.
    level = shell_mean.copy()
    level[1:] = np.maximum(shell_mean[1:], shell_mean[:-1])
    factor = 4 / pi * _SAFETY_FACTOR * log(max(in_shell.sum(), 1) / _FALSE_ALARM)
    limit = np.where(in_shell >= _MIN_REFLECTIONS, level * level * factor, np.inf)
    by_direction = limit[:, None] * enhancement[:, :DIRECTIONS]
    return (by_direction[:, :, None] * enhancement[:, None, DIRECTIONS:]).ravel()


def _pooled(values: F64) -> F64:
    return values.reshape(SHELLS // _SHELLS_POOLED, _SHELLS_POOLED, -1).sum(axis=1)


@ItemKernel
def _add_cells(item: int, by_cell: F64, margins: F64) -> None:
    """Adds one term of a shell's cells over the parities of a direction, or the other way round."""
    line = item // _TERMS
    shell, own = line // (DIRECTIONS + PARITIES), line % (DIRECTIONS + PARITIES)
    total = 0.0
    for n in range(PARITIES if own < DIRECTIONS else DIRECTIONS):
        cell = own * PARITIES + n if own < DIRECTIONS else n * PARITIES + own - DIRECTIONS
        total += by_cell[(shell * DIRECTIONS * PARITIES + cell) * _TERMS + item % _TERMS]
    margins[item] = total


@SumKernel
def _terms(
    u: int, uniques: UniqueReflections, means: Means, model: NoiseModel
) -> tuple[float, float, float, float]:
    if means.weight[u] == 0.0 or uniques.on_ice_ring[u] != 0:
        return 0.0, 0.0, 0.0, 0.0
    level = max(means.mean[u], 0.0)
    amplitude = sqrt(level / uniques.epsilon[u])
    if means.plus_count[u] == 0 or means.minus_count[u] == 0 or means.discordant[u] != 0:
        return 1.0, amplitude, 0.0, 0.0
    noise = 1.0 / means.plus_weight[u] + 1.0 / means.minus_weight[u]
    expected = noise + bijvoet_variance(uniques, u, model, level)
    difference = means.plus[u] - means.minus[u]
    weight = level / (expected * expected)
    excess = min(difference * difference, 16.0 * expected) - noise
    return 1.0, amplitude, weight * excess, weight * level
