"""The outlier tests on the fulls of one unique reflection. `means.py` calls them from its kernel.

With three fulls or more, a full is rejected if its distance from the weighted median M obeys

  (I − M)² > n² (a V(M) + var(M) + var(Bijvoet) / 4) + r²

where n is `outlier_sigmas`. The relative part is r = M (exp(n b) − 1) above the median and M (1 −
exp(−n b)) below it. With one or two fulls there is no majority, and only Wilson statistics can
reject one.
"""

from math import exp, inf, pi, sqrt

from jfmerge.merging.rejection_codes import KEPT, OUTLIER, WILSON_OUTLIER
from jfmerge.merging.unique_reflections import Fulls, UniqueReflections
from jfmerge.merging.weights import (
    NoiseModel,
    Weights,
    bijvoet_variance,
    counting_variance,
    set_variances,
    weighted_sums,
)
from jfmerge.records.arrays import F32


def any_far_from_mean(weights: Weights, first: int, stop: int, mean: float, sigmas: float) -> bool:
    """Returns whether any full is so many σ′ from the mean. If none is, no median is needed."""
    stray = False
    for i in range(first, stop):
        deviation = weights.value[i] - mean
        stray = stray | (deviation * deviation > sigmas * sigmas * weights.variance[i])
    return stray


def reject_from_median(
    uniques: UniqueReflections,
    u: int,
    fulls: Fulls,
    weights: Weights,
    model: NoiseModel,
    mean: float,
) -> int:
    """Rejects the fulls that lie too far from the weighted median, and returns their number.

    It is the first test, so no full is rejected yet.
    """
    first = int(uniques.first[u])
    stop = int(uniques.stop[u])
    # Spots lost in a shadow have little background and so small variances. At the level of the
    # plain mean they cannot outweigh the true ones.
    plain = 0.0
    for i in range(first, stop):
        plain += weights.value[i]
    set_variances(fulls, weights, model, first, stop, max(plain / (stop - first), mean))
    rejected = 0
    for attempt in range(2):
        median = weighted_median(weights.value, weights.variance, first, stop)
        rejected = _reject_far_from_median(uniques, u, fulls, weights, model, median)
        if attempt == 1 or 2 * rejected <= stop - first:
            break
        # One precise full must not outvote the rest, so all are now weighted equally.
        for i in range(first, stop):
            weights.variance[i] = 1.0
            weights.rejection[i] = KEPT
    return rejected


def _reject_far_from_median(
    uniques: UniqueReflections,
    u: int,
    fulls: Fulls,
    weights: Weights,
    model: NoiseModel,
    median: float,
) -> int:
    """Applies the test of the module's docstring to I(+) and then to I(−)."""
    bijvoet = bijvoet_variance(uniques, u, model, median)
    set_variances(fulls, weights, model, int(uniques.first[u]), int(uniques.stop[u]), median)
    sums = weighted_sums(weights, int(uniques.first[u]), int(uniques.stop[u]))
    widening = 0.5 * pi / sums[1] + 0.25 * bijvoet
    # Errors of strong reflections are factors, so the limit is further above than below.
    stretch = exp(min(model.outlier_sigmas * model.outlier_b, 10.0))
    # I(+) may differ from I(−) as a whole, as far as the anomalous signal allows.
    reach = 0.5 * model.outlier_sigmas * sqrt(bijvoet)
    rejected = 0
    for mate in range(2):
        first = int(uniques.first[u]) if mate == 0 else int(uniques.first_minus[u])
        stop = int(uniques.first_minus[u]) if mate == 0 else int(uniques.stop[u])
        centre = median
        # Most mates pass the test wherever their centre is, which spares them their own median.
        lowest = max(median - reach, 0.0)
        relative, doubtful = lowest * (1.0 - 1.0 / stretch), False
        for i in range(first, stop):
            furthest = abs(weights.value[i] - median) + reach
            far = _is_too_far(fulls, weights, model, i, furthest, lowest, widening, relative)
            doubtful = doubtful | far
        if not doubtful:
            continue
        if bijvoet > 0.0 and stop - first >= 2:
            own = weighted_median(weights.value, weights.variance, first, stop)
            centre = min(max(own, median - reach), median + reach)
        level = max(centre, 0.0)
        above = level * (stretch - 1.0)
        below = level * (1.0 - 1.0 / stretch)
        for i in range(first, stop):
            deviation = weights.value[i] - centre
            relative = above if deviation > 0.0 else below
            if _is_too_far(fulls, weights, model, i, deviation, level, widening, relative):
                weights.rejection[i] = OUTLIER
                rejected += 1
    return rejected


def _is_too_far(
    fulls: Fulls,
    weights: Weights,
    model: NoiseModel,
    i: int,
    deviation: float,
    level: float,
    widening: float,
    relative: float,
) -> bool:
    additive = model.a * counting_variance(fulls, weights, i, level) + widening
    limit = model.outlier_sigmas * model.outlier_sigmas * additive + relative * relative
    return deviation * deviation > limit


def reject_by_wilson(
    fulls: Fulls,
    weights: Weights,
    model: NoiseModel,
    first: int,
    stop: int,
    count: int,
    limit: float,
) -> int:
    """Rejects fulls above Wilson's `limit` or far below zero, and returns their number.

    Two fulls that are both too strong confirm each other, and stay.
    """
    too_strong = 0
    for i in range(first, stop):
        if weights.rejection[i] == KEPT and weights.value[i] > 0.5 * limit:
            too_strong += 1
    confirmed = count == 2 and too_strong == 2
    rejected = 0
    for i in range(first, stop):
        noise = model.outlier_sigmas * sqrt(model.a * counting_variance(fulls, weights, i, 0.0))
        ruled_out = weights.value[i] > limit + noise and not confirmed
        if weights.rejection[i] == KEPT and (ruled_out or weights.value[i] < -noise):
            weights.rejection[i] = WILSON_OUTLIER
            rejected += 1
    return rejected


def widen_discordant(
    uniques: UniqueReflections,
    u: int,
    weights: Weights,
    model: NoiseModel,
    mean: float,
    are_mates: bool,
) -> float:
    """Raises the variances of two fulls that contradict each other. Returns the factor, or else 0.

    Nothing says which of the two is wrong, so both stay, and their σ must cover the difference.
    """
    first = int(uniques.first[u])
    stop = int(uniques.stop[u])
    difference = 0.0
    variance = 0.0
    for i in range(first, stop):
        if weights.rejection[i] == KEPT:
            difference = weights.value[i] - difference
            variance += weights.variance[i]
    allowed = variance + 2.0 * mean * mean * (model.outlier_b * model.outlier_b - model.b * model.b)
    if are_mates:
        allowed += bijvoet_variance(uniques, u, model, mean)
    if difference * difference <= model.outlier_sigmas * model.outlier_sigmas * allowed:
        return 0.0
    widening = difference * difference / variance
    for i in range(first, stop):
        weights.variance[i] = weights.variance[i] * widening
    return widening


# Values whose variance is within this factor of the smallest count equally.
_EQUAL_VARIANCES = 4.0


def weighted_median(values: F32, variances: F32, first: int, stop: int) -> float:
    """Returns the median of one or more values, without scratch memory.

    Values far less precise than the best are weighted by 1/σ, and the others equally. This is a
    quickselect that narrows a range of values instead of moving rows. Where the weight divides
    evenly between two values it returns the larger, since a lost spot is likelier than a false one.
    """
    good = inf
    for i in range(first, stop):
        good = min(good, _EQUAL_VARIANCES * variances[i])
    pivot = float(values[stop - 1])
    low = -inf
    high = inf
    for _ in range(first, stop):
        total = 0.0
        below = 0.0
        above = 0.0
        lower, upper = stop - 1, stop - 1
        # The comparisons go either way at random, so nothing here branches on them.
        for i in range(first, stop):
            value = float(values[i])
            weight = 1.0 if variances[i] <= good else sqrt(good / variances[i])
            total += weight
            below += weight * float(value < pivot)
            above += weight * float(value > pivot)
            lower += (i - lower) * int((value < pivot) & (value > low))
            upper += (i - upper) * int((value > pivot) & (value < high))
        # The margins keep rounding from deciding between the two halves of an even split.
        if below > 0.500001 * total:
            high = pivot
            pivot = float(values[lower])
        elif above > 0.499999 * total:
            low = pivot
            pivot = float(values[upper])
        else:
            break
    return pivot
