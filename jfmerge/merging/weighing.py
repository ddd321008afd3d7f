"""Outliers, variances and means of every unique reflection under the current model."""

from dataclasses import dataclass
from math import exp, inf, pi, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.median import weighted_median
from jfmerge.records.arrays import F32, F64, I32, U8
from jfmerge.scaling.fates import KEPT, OUTLIER, SYSTEMATICALLY_ABSENT, WILSON_OUTLIER
from jfmerge.scaling.fulls import Fulls
from jfmerge.scaling.groups import GroupBlock, Groups
from jfmerge.symmetry.directions import cube_cell
from jfmerge.symmetry.indices import Symmetry, reciprocal_vector, unpack_index

SHELLS = 32
DIRECTIONS = 27
PARITIES = 8


class NoiseModel(NamedTuple):
    """σ′² = a V(M) + (b M)², and what else may part a full from its mates."""

    a: float
    b: float
    band_b: float
    """Stands in for b in the outlier test while b is not known."""
    band: float
    """Half width of the outlier test, in σ′."""
    shells_per_inverse_angstrom: float
    bijvoet: F64
    """(SHELLS,) the variance of true Bijvoet differences over the intensity."""
    wilson_limit: F64
    """(SHELLS, DIRECTIONS, PARITIES) the largest believable acentric I / ε."""
    frame_fate: U8
    frame_error: F64
    """A further relative error of the fulls on each frame. It does not excuse outliers."""


class Weights(NamedTuple):
    """One row per full."""

    factor: F32
    value: F32
    counting_variance: F32
    """V at the group's mean."""
    variance: F32
    fate: U8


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
    """Two fulls that contradict each other; their variances were raised to say so."""


@dataclass(frozen=True, eq=False)
class WeighedBlock:
    block: GroupBlock
    model: NoiseModel
    weights: Weights
    means: Means


def weigh(block: GroupBlock, factor: F32, model: NoiseModel) -> WeighedBlock:
    """`factor` is on the device and multiplies each full."""
    device, count = block.device, len(block.groups.key)
    model = device.upload_record(model)
    weights = device.empty_record(Weights, len(factor))._replace(factor=factor)
    means = device.empty_record(Means, count)
    _weigh_groups(device, count, block.groups, block.fulls, block.symmetry, model, weights, means)
    return WeighedBlock(block, model, weights, means)


def starting_model(most_inverse_d2: float, frames: int, band: float) -> NoiseModel:
    return NoiseModel(
        a=1.0,
        b=0.1,
        band_b=0.3,
        band=band,
        shells_per_inverse_angstrom=SHELLS / sqrt(most_inverse_d2),
        bijvoet=np.zeros(SHELLS),
        wilson_limit=np.full(SHELLS * DIRECTIONS * PARITIES, inf),
        frame_fate=np.zeros(frames, np.uint8),
        frame_error=np.zeros(frames),
    )


def shell_of(groups: Groups, g: int, model: NoiseModel) -> int:
    return min(int(sqrt(groups.inverse_d2[g]) * model.shells_per_inverse_angstrom), SHELLS - 1)


def bijvoet_variance(groups: Groups, g: int, model: NoiseModel, mean: float) -> float:
    """A difference of intensities is F times one of amplitudes, so its variance grows as I."""
    if groups.centric[g] != 0:
        return 0.0
    return model.bijvoet[shell_of(groups, g, model)] * max(mean, 0.0)


def wilson_cell(groups: Groups, g: int, symmetry: Symmetry, model: NoiseModel) -> int:
    """By resolution, by direction for anisotropy, and by parity for translational symmetry."""
    h, k, l = unpack_index(int(groups.key[g]))
    x, y, z = reciprocal_vector(symmetry.reciprocal_axes, 0, h, k, l)
    direction = cube_cell(x, y, z, 3) % DIRECTIONS
    parity = 4 * (h & 1) + 2 * (k & 1) + (l & 1)
    return (shell_of(groups, g, model) * DIRECTIONS + direction) * PARITIES + parity


@ItemKernel
def _weigh_groups(
    g: int,
    groups: Groups,
    fulls: Fulls,
    symmetry: Symmetry,
    model: NoiseModel,
    weights: Weights,
    means: Means,
) -> None:
    first = int(groups.first[g])
    stop = int(groups.stop[g])
    count = 0
    for i in range(first, stop):
        weights.value[i] = fulls.intensity[i] * weights.factor[i]
        fate = int(model.frame_fate[fulls.frame[i]])
        weights.fate[i] = SYSTEMATICALLY_ABSENT if groups.absent[g] != 0 else fate
        count += 1 if weights.fate[i] == KEPT else 0

    mean = _settled_mean(fulls, weights, model, first, stop)
    if count >= 3 and _any_stray(weights, first, stop, mean, 0.5 * model.band):
        count -= _reject_from_median(groups, g, fulls, weights, model, mean)
        mean = _settled_mean(fulls, weights, model, first, stop)
    if count > 0 and count < 3:
        limit = model.wilson_limit[wilson_cell(groups, g, symmetry, model)] * groups.epsilon[g]
        limit *= 2.0 if groups.centric[g] != 0 else 1.0
        count -= _reject_by_wilson(fulls, weights, model, first, stop, count, limit)
        mean = _settled_mean(fulls, weights, model, first, stop)
    _weighted_mean(fulls, weights, model, first, stop, mean)
    discordant = count == 2 and _widen_discordant(groups, g, weights, model, mean)

    plus, plus_weight, plus_count = _sums(weights, first, int(groups.first_minus[g]))
    minus, minus_weight, minus_count = _sums(weights, int(groups.first_minus[g]), stop)
    means.mean[g] = _quotient(plus + minus, plus_weight + minus_weight)
    means.weight[g] = plus_weight + minus_weight
    means.plus[g] = _quotient(plus, plus_weight)
    means.plus_weight[g] = plus_weight
    means.plus_count[g] = plus_count
    means.minus[g] = _quotient(minus, minus_weight)
    means.minus_weight[g] = minus_weight
    means.minus_count[g] = minus_count
    means.discordant[g] = 1 if discordant else 0


def _counting_variance(fulls: Fulls, weights: Weights, i: int, level: float) -> float:
    factor = float(weights.factor[i])
    unrecorded = fulls.u[i] * level
    return factor * (factor * fulls.v0[i] + fulls.v1[i] * level) + unrecorded * unrecorded


def _weighted_mean(
    fulls: Fulls, weights: Weights, model: NoiseModel, first: int, stop: int, mean: float
) -> float:
    """Sets the variances for a true intensity of `mean`, and returns the mean that they give."""
    level = max(mean, 0.0)
    systematic = model.b * level * model.b * level
    top = 0.0
    bottom = 0.0
    for i in range(first, stop):
        of_frame = model.frame_error[fulls.frame[i]] * level
        counting = _counting_variance(fulls, weights, i, level) + of_frame * of_frame
        variance = model.a * counting + systematic
        weights.counting_variance[i] = counting
        weights.variance[i] = variance
        weight = 1.0 / variance if weights.fate[i] == KEPT else 0.0
        top += weight * weights.value[i]
        bottom += weight
    return _quotient(top, bottom)


def _settled_mean(
    fulls: Fulls, weights: Weights, model: NoiseModel, first: int, stop: int
) -> float:
    mean = _weighted_mean(fulls, weights, model, first, stop, 0.0)
    return _weighted_mean(fulls, weights, model, first, stop, mean)


def _any_stray(weights: Weights, first: int, stop: int, mean: float, sigmas: float) -> bool:
    """Most groups have no full near the edge of the band, and need no median."""
    stray = False
    for i in range(first, stop):
        deviation = weights.value[i] - mean
        far = deviation * deviation > sigmas * sigmas * weights.variance[i]
        stray = stray or (far and weights.fate[i] == KEPT)
    return stray


def _reject_from_median(
    groups: Groups, g: int, fulls: Fulls, weights: Weights, model: NoiseModel, mean: float
) -> int:
    first = int(groups.first[g])
    stop = int(groups.stop[g])
    count = _sums(weights, first, stop)[2]
    # Spots lost in a shadow have little background and so small variances. At the level of the
    # plain mean they cannot outweigh the true ones.
    plain = 0.0
    for i in range(first, stop):
        plain += weights.value[i] / count if weights.fate[i] == KEPT else 0.0
    _weighted_mean(fulls, weights, model, first, stop, max(plain, mean))
    median = weighted_median(weights.value, weights.variance, weights.fate, first, stop)
    _weighted_mean(fulls, weights, model, first, stop, median)
    rejected = _reject_both_hands(groups, g, fulls, weights, model, median)
    if 2 * rejected > count:
        # One precise full must not outvote the rest: count heads instead.
        for i in range(first, stop):
            weights.variance[i] = 1.0
            if weights.fate[i] == OUTLIER:
                weights.fate[i] = KEPT
        median = weighted_median(weights.value, weights.variance, weights.fate, first, stop)
        _weighted_mean(fulls, weights, model, first, stop, median)
        rejected = _reject_both_hands(groups, g, fulls, weights, model, median)
    return rejected


def _reject_both_hands(
    groups: Groups,
    g: int,
    fulls: Fulls,
    weights: Weights,
    model: NoiseModel,
    median: float,
) -> int:
    bijvoet = bijvoet_variance(groups, g, model, median)
    median_variance = 0.5 * pi / _sums(weights, int(groups.first[g]), int(groups.stop[g]))[1]
    rejected = 0
    for hand in range(2):
        first = int(groups.first[g]) if hand == 0 else int(groups.first_minus[g])
        stop = int(groups.first_minus[g]) if hand == 0 else int(groups.stop[g])
        centre = median
        widening = median_variance + 0.25 * bijvoet
        if bijvoet > 0.0 and _sums(weights, first, stop)[2] >= 2:
            # A hand may differ from the other as a whole, as far as anomalous signal can take it.
            own = weighted_median(weights.value, weights.variance, weights.fate, first, stop)
            reach = 0.5 * model.band * sqrt(bijvoet)
            centre = min(max(own, median - reach), median + reach)
        level = max(centre, 0.0)
        # Errors of strong reflections are factors, so the band reaches further up than down.
        stretch = exp(min(model.band * model.band_b, 10.0))
        above = level * (stretch - 1.0)
        below = level * (1.0 - 1.0 / stretch)
        for i in range(first, stop):
            additive = model.a * _counting_variance(fulls, weights, i, level) + widening
            deviation = weights.value[i] - centre
            relative = above if deviation > 0.0 else below
            limit = model.band * model.band * additive + relative * relative
            if weights.fate[i] == KEPT and deviation * deviation > limit:
                weights.fate[i] = OUTLIER
                rejected += 1
    return rejected


def _reject_by_wilson(
    fulls: Fulls,
    weights: Weights,
    model: NoiseModel,
    first: int,
    stop: int,
    count: int,
    limit: float,
) -> int:
    """Far too strong or far below zero. Two fulls that are both too strong confirm each other."""
    too_strong = 0
    for i in range(first, stop):
        if weights.fate[i] == KEPT and weights.value[i] > 0.5 * limit:
            too_strong += 1
    confirmed = count == 2 and too_strong == 2
    rejected = 0
    for i in range(first, stop):
        noise = model.band * sqrt(model.a * _counting_variance(fulls, weights, i, 0.0))
        ruled_out = weights.value[i] > limit + noise and not confirmed
        if weights.fate[i] == KEPT and (ruled_out or weights.value[i] < -noise):
            weights.fate[i] = WILSON_OUTLIER
            rejected += 1
    return rejected


def _widen_discordant(
    groups: Groups, g: int, weights: Weights, model: NoiseModel, mean: float
) -> bool:
    """Nothing says which of two is wrong, so both stay, and their σ must admit the doubt."""
    first = int(groups.first[g])
    stop = int(groups.stop[g])
    difference = 0.0
    variance = 0.0
    for i in range(first, stop):
        if weights.fate[i] == KEPT:
            difference = weights.value[i] - difference
            variance += weights.variance[i]
    allowed = variance + 2.0 * mean * mean * (model.band_b * model.band_b - model.b * model.b)
    if _sums(weights, first, int(groups.first_minus[g]))[2] == 1:
        allowed += bijvoet_variance(groups, g, model, mean)
    if difference * difference <= model.band * model.band * allowed:
        return False
    for i in range(first, stop):
        weights.variance[i] = weights.variance[i] * (difference * difference / variance)
    return True


def _sums(weights: Weights, first: int, stop: int) -> tuple[float, float, int]:
    top = 0.0
    bottom = 0.0
    count = 0
    for i in range(first, stop):
        if weights.fate[i] == KEPT:
            weight = 1.0 / weights.variance[i]
            top += weight * weights.value[i]
            bottom += weight
            count += 1
    return top, bottom, count


def _quotient(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0.0 else 0.0
