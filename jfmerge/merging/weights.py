"""The variance of each full at its group's mean, and for kernels the sums that use it."""

from typing import NamedTuple

from jfmerge.merging.noise_model import (
    NoiseModel,
)
from jfmerge.records.arrays import F32, U8
from jfmerge.scaling.fates import KEPT
from jfmerge.scaling.fulls import Fulls


class Weights(NamedTuple):
    """One row per full."""

    factor: F32
    value: F32
    counting_variance: F32
    """V at the group's mean."""
    variance: F32
    fate: U8


def counting_variance(fulls: Fulls, weights: Weights, i: int, level: float) -> float:
    factor = float(weights.factor[i])
    unrecorded = fulls.u[i] * level
    return factor * (factor * fulls.v0[i] + fulls.v1[i] * level) + unrecorded * unrecorded


def weighted_mean(
    fulls: Fulls, weights: Weights, model: NoiseModel, first: int, stop: int, mean: float
) -> float:
    """Sets the variances for a true intensity of `mean`, and returns the mean that they give."""
    level = max(mean, 0.0)
    systematic = model.b * level * model.b * level
    top = 0.0
    bottom = 0.0
    for i in range(first, stop):
        of_frame = model.frame_error[fulls.frame[i]] * level
        counting = counting_variance(fulls, weights, i, level) + of_frame * of_frame / model.a
        variance = model.a * counting + systematic
        weights.counting_variance[i] = counting
        weights.variance[i] = variance
        weight = 1.0 / variance if weights.fate[i] == KEPT else 0.0
        top += weight * weights.value[i]
        bottom += weight
    return quotient(top, bottom)


def kept_sums(weights: Weights, first: int, stop: int) -> tuple[float, float, int]:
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


def quotient(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0.0 else 0.0
