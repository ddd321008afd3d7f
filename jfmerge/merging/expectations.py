"""What a reflection's shell leads us to expect of it: Bijvoet differences and Wilson's limit."""

from math import log, sqrt

import numpy as np

from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.merging.noise_model import (
    DIRECTIONS,
    PARITIES,
    SHELLS,
    NoiseModel,
    bijvoet_variance,
    wilson_cell,
)
from jfmerge.merging.weighing import Means, WeighedBlock
from jfmerge.records.arrays import F64, I32
from jfmerge.scaling.groups import Groups
from jfmerge.symmetry.indices import Symmetry

_LEAST_REFLECTIONS = 30
_SHELLS_POOLED = 4
# The chance that a data set which obeys Wilson statistics loses one reflection to the test.
_FALSE_ALARM = 0.01
# Real structures stray from Wilson statistics by more than anisotropy and parity.
_SAFETY_FACTOR = 2.0


def expectation_sums(weighed: WeighedBlock) -> F64:
    """(terms, shells, directions, parities)"""
    block, model = weighed.block, weighed.model
    cells = block.device.empty(len(block.groups.key), np.int32)
    _cells(block.device, len(cells), block.groups, weighed.means, block.symmetry, model, cells)
    grouping = block.device.group_by(cells, SHELLS * DIRECTIONS * PARITIES)
    sums = _terms(grouping, block.groups, weighed.means, model)
    return sums.reshape(-1, SHELLS, DIRECTIONS, PARITIES)


def bijvoet_variances(sums: F64) -> F64:
    """Per shell, the variance of true Bijvoet differences over the intensity."""
    excess, information = _pool_shells(sums[2:].sum(axis=(2, 3)), axis=1)
    # Less one standard error, so that noise alone is rarely taken for signal.
    return np.maximum(excess - np.sqrt(2 * information), 0) / np.maximum(information, 1e-300)


def wilson_limits(sums: F64) -> F64:
    """The largest believable acentric I / ε in each cell; infinite where too little is known.

    Means are of amplitudes, which one huge outlier moves far less than it moves intensities.
    """
    count, amplitude = sums[:2]
    in_shell = count.sum(axis=(1, 2))
    shell_mean = amplitude.sum(axis=(1, 2)) / np.maximum(in_shell, 1)
    expected = count * shell_mean[:, None, None]

    def enhancement(other_axis: int) -> F64:
        found, usual, seen = (
            _pool_shells(values.sum(axis=other_axis, keepdims=True), axis=0)
            for values in (amplitude, expected, count)
        )
        ratio = np.where(seen >= _LEAST_REFLECTIONS, found / np.maximum(usual, 1e-300), 1)
        return np.maximum(ratio, 1)

    # A shell's inner edge is stronger than its mean, but not stronger than the shell within.
    level = np.maximum(shell_mean, np.roll(shell_mean, 1) * (np.arange(SHELLS) > 0))
    mean_intensity = (level[:, None, None] * enhancement(1) * enhancement(2)) ** 2 * 4 / np.pi
    limit = mean_intensity * _SAFETY_FACTOR * log(max(count.sum(), 1) / _FALSE_ALARM)
    return np.where(in_shell[:, None, None] >= _LEAST_REFLECTIONS, limit, np.inf).ravel()


def _pool_shells(values: F64, axis: int) -> F64:
    pooled = np.add.reduceat(values, np.arange(0, SHELLS, _SHELLS_POOLED), axis=axis)
    return np.repeat(pooled, _SHELLS_POOLED, axis=axis)


@ItemKernel
def _cells(
    g: int, groups: Groups, means: Means, symmetry: Symmetry, model: NoiseModel, cells: I32
) -> None:
    counted = means.weight[g] > 0.0 and groups.on_ice_ring[g] == 0
    cells[g] = wilson_cell(groups, g, symmetry, model) if counted else -1


@SumKernel
def _terms(
    g: int, groups: Groups, means: Means, model: NoiseModel
) -> tuple[float, float, float, float]:
    level = max(means.mean[g], 0.0)
    amplitude = sqrt(level / groups.epsilon[g])
    if means.plus_count[g] == 0 or means.minus_count[g] == 0 or means.discordant[g] != 0:
        return 1.0, amplitude, 0.0, 0.0
    noise = 1.0 / means.plus_weight[g] + 1.0 / means.minus_weight[g]
    expected = noise + bijvoet_variance(groups, g, model, level)
    difference = means.plus[g] - means.minus[g]
    weight = level / (expected * expected)
    excess = min(difference * difference, 16.0 * expected) - noise
    return 1.0, amplitude, weight * excess, weight * level
