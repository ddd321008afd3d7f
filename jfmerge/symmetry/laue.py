"""Scoring the symmetry operators of the lattice, and from them its possible Laue groups.

Each operator is scored by the correlation coefficient (CC) of the E² values that it relates, after
Evans, Acta Cryst. D62 (2006) 72. The CC is corrected for counting noise, so a true operator gives 1
on weak data too. The summary calls this corrected CC the agreement.

Under the true group, its operators and the identity share one level of agreement, near 1. Each
double coset outside it has one level too: usually 0, but higher for a twin law or pseudo-symmetry.
The levels, and the scatter of operators about them, are unknown and are integrated out. So the data
themselves show how far a true operator may fall below the identity, and a small wedge needs no
repeated measurements.
"""

from dataclasses import dataclass
from functools import cache, reduce
from itertools import chain
from math import erf, hypot, log2, pi, sqrt
from operator import mul
from typing import TypeVar

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import HeavyItemKernel
from jfmerge.records.arrays import F64, I64
from jfmerge.symmetry.holohedry import Holohedry, Subgroup, double_cosets
from jfmerge.symmetry.normalisation import NormalisedSample, Pooled

Value = TypeVar("Value", float, F64)

_MIN_PAIRS = 8
_TERMS = 10
_ROWS_PER_PART, _MOST_PARTS = 2048, 32
# The variance of E² is 1, or 0.5 in a perfect twin.
_TWINNED_VARIANCE = 0.8

_LEVELS = np.concatenate(
    [np.arange(-0.3, 0.7, 0.02), np.arange(0.7, 1.1, 0.005), np.arange(1.1, 1.6, 0.02)]
)
_STEPS = np.gradient(_LEVELS)
_SCATTERS = np.array([0.005, 0.01, 0.02, 0.04, 0.08, 0.16])[:, None]
_SCATTER_SHARES = np.array([0.3, 0.3, 0.2, 0.12, 0.06, 0.02])
# The scatter that anisotropy and the like give to the CC of a false operator.
_UNRELATED_SCATTER = 0.05
# As fractions of the group's level: where partial twinning ends, and where a twin law can no longer
# be told from symmetry.
_PARTLY, _NEARLY = 0.85, 0.97
# Prior densities of an outside level below, between and above those two: for untwinned data, and
# for twinned data.
_DENSITIES = ((0.15, 0.03, 0.003), (0.4, 1.0, 0.01))
# Log prior odds: against any group but the input's, and against each factor of 2 in the order.
_PRIOR_OF_INPUT = 1.5
_PRIOR_PER_STEP = 0.5
_DECISIVE = 3.0


@dataclass(frozen=True)
class Score:
    """The CC of the intensities that one operator relates."""

    pairs: int
    """The number of pairs of reflections, however often each was measured."""
    effective_pairs: float = 0.0
    agreement: float = 0.0
    """The CC, corrected for counting noise."""
    noise: float = 0.0
    """The variance of one full's noise over the variance of the signal."""
    repeats: float = 1.0
    """The mean number of fulls on each side of a pair."""
    scatter: float = 0.0
    """The standard error from the scatter of the pairs themselves, which reflects outliers."""

    @property
    def measured(self) -> bool:
        return self.effective_pairs > 0

    def error(self, agreement: Value) -> Value:
        """Returns the standard error that the agreement would have if this were its true value."""
        unrelated = 1 - np.minimum(agreement**2, 1)
        expected = (unrelated + 2 * self.noise / sqrt(self.repeats)) / sqrt(self.effective_pairs)
        return np.maximum(expected, self.scatter)


def score_rotations(data: NormalisedSample, sweep_ops: I64) -> tuple[list[Score], float]:
    """Returns the score of each rotation of the lattice, and the probability that the data are
    twinned.

    `sweep_ops` gives the rotation by which each sweep is reindexed first.
    """
    holohedry, means = data.holohedry, data.pooled(sweep_ops)
    size, parts = len(holohedry), min(1 + len(means.orbit) // _ROWS_PER_PART, _MOST_PARTS)
    # A pair counts once, for the first of a rotation and its inverse.
    own = np.minimum(np.arange(size), holohedry.inverse)
    sums = np.zeros((parts, size, _TERMS))
    relating = own[holohedry.quotient].ravel()
    _sum_pairs(get_device("cpu"), parts, parts, means, relating, size, sums.ravel())
    found = [_score(each, n == 0) for n, each in enumerate(sums.sum(axis=0).tolist())]
    return [found[member] for member in own.tolist()], _chance_of_twin(means)


@HeavyItemKernel
def _sum_pairs(part: int, parts: int, means: Pooled, relating: I64, size: int, sums: F64) -> None:
    """Adds every pair of reflections of one orbit to the sums of the rotation that relates them."""
    count = means.orbit.size
    for one in range(count * part // parts, count * (part + 1) // parts):
        other = one if means.fulls[one] > 1.0 else one + 1
        while other < count and means.orbit[other] == means.orbit[one]:
            product = float(means.mean[one]) * float(means.mean[other])
            if other == one:
                product = float(means.product[one])
            weight = float(means.weight[one]) * float(means.weight[other])
            product *= weight
            signal = weight * (float(means.square[one]) + float(means.square[other])) / 2.0
            rotation = int(relating[int(means.place[one]) * size + int(means.place[other])])
            at = (part * size + rotation) * _TERMS
            sums[at] += 1.0
            sums[at + 1] += weight
            sums[at + 2] += weight * weight
            sums[at + 3] += weight * (float(means.noise[one]) + float(means.noise[other])) / 2.0
            sums[at + 4] += weight * (float(means.fulls[one]) + float(means.fulls[other])) / 2.0
            sums[at + 5] += product
            sums[at + 6] += signal
            sums[at + 7] += product * product
            sums[at + 8] += product * signal
            sums[at + 9] += signal * signal
            other += 1


def _score(sums: list[float], identity: bool) -> Score:
    """Returns the score of a rotation, given its terms of `_sum_pairs`."""
    pairs, weight, weight_squares, noise, fulls, product, signal, products, mixed, signals = sums
    if pairs < _MIN_PAIRS or signal <= 0:
        return Score(int(pairs))
    agreement = product / signal
    residuals = max(products - 2 * agreement * mixed + agreement**2 * signals, 0.0)
    return Score(
        pairs=int(pairs),
        effective_pairs=weight**2 / weight_squares,
        agreement=agreement,
        noise=noise / signal,
        repeats=fulls / weight / (2 if identity else 1),
        scatter=sqrt(residuals) / signal,
    )


def _chance_of_twin(means: Pooled) -> float:
    """Returns the probability that the variance of E² is as low as a twin's."""
    if len(means.orbit) == 0:
        return 0.0
    orbits, total = 1 + np.count_nonzero(means.orbit[1:] != means.orbit[:-1]), means.weight.sum()
    variance, noise = (float(own @ means.weight / total) for own in (means.square, means.noise))
    # Each orbit holds at least one independent reflection; sigmas may be too large by half.
    error = hypot((0.5 + noise) * sqrt(8 / orbits), 0.5 * noise)
    return (1 + erf((_TWINNED_VARIANCE - variance) / (error * sqrt(2)))) / 2


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of a lattice's operators and of all its subgroups."""

    holohedry: Holohedry
    by_rotation: list[Score]
    level: float
    """The agreement that a true operator reaches on these data."""
    support: dict[Subgroup, float]
    """The log-likelihood of each subgroup."""

    def best(self, among: list[Subgroup], given: Subgroup) -> Subgroup:
        """Returns the most probable of these subgroups. The prior favours the input's group,
        `given`, and those near it.
        """

        def odds(group: Subgroup) -> float:
            steps = log2(len(group) * len(given) / len(set(group) & set(given)) ** 2)
            return (
                self.support[group] - _PRIOR_PER_STEP * steps - _PRIOR_OF_INPUT * (group != given)
            )

        return max(among, key=odds)

    def rivals(self, group: Subgroup) -> list[Subgroup]:
        """Returns the other subgroups that the data do not rule out against this one."""
        least = self.support[group] - _DECISIVE
        return [other for other, own in self.support.items() if other != group and own > least]

    def relative(self, members: list[int]) -> tuple[float, float] | None:
        """Returns the mean agreement of some operators as a fraction of `level`, and its error.
        Returns None if none of them was measured.
        """
        scores = [score for member in members if (score := self.by_rotation[member]).measured]
        if not scores:
            return None
        weights = [float(score.error(0.0)) ** -2 for score in scores]
        mean = sum(map(mul, (score.agreement for score in scores), weights)) / sum(weights)
        # The operators share their reflections, so the error is that of the best one alone.
        return mean / self.level, float(max(weights) ** -0.5 / self.level)


def score_operators(data: NormalisedSample, sweep_ops: I64) -> Scores:
    """Scores the operators and subgroups of the lattice, with each sweep reindexed by its rotation
    in `sweep_ops`.
    """
    holohedry, (scores, twinned) = data.holohedry, score_rotations(data, sweep_ops)
    measured = [member for member in holohedry.distinct if scores[member].measured]
    likelihood = dict(zip(measured, _likelihoods([scores[m] for m in measured]), strict=True))
    prior = _own_prior(min((scores[member].noise for member in measured), default=0))
    untwinned, of_twin = map(_outside_prior, _DENSITIES)

    @cache
    def joint(members: Subgroup) -> F64:
        found = [likelihood[member] for member in members if member in likelihood]
        return reduce(mul, found) if found else np.ones((len(_SCATTERS), len(_LEVELS)))

    others = {group: double_cosets(holohedry, group) for group in holohedry.subgroups}
    cosets = list(dict.fromkeys(chain(*others.values())))
    at_own_level = np.reshape(list(map(joint, cosets)), (-1, len(_LEVELS)))
    at_group_level = at_own_level @ (untwinned + twinned * (of_twin - untwinned))
    shape = (-1, len(_SCATTERS), len(_LEVELS))
    outside = dict(zip(cosets, at_group_level.reshape(shape), strict=True))
    whole = [reduce(mul, map(outside.__getitem__, own), joint(g)) for g, own in others.items()]
    by_level = _SCATTER_SHARES @ np.array(whole) * prior + 1e-300
    level = (by_level @ _LEVELS).sum() / by_level.sum()
    support = dict(zip(others, np.log(by_level.sum(axis=1)).tolist(), strict=True))
    return Scores(holohedry, scores, float(level), support)


def _likelihoods(scores: list[Score]) -> F64:
    """Returns the likelihood of each score on the grid, as (scores, scatters, levels). The
    distribution has wide tails.
    """
    errors = np.reshape([score.error(_LEVELS) for score in scores], (-1, 1, len(_LEVELS)))
    deviation = np.reshape([score.agreement for score in scores], (-1, 1, 1)) - _LEVELS
    stray = _UNRELATED_SCATTER * (1 - np.minimum(_LEVELS**2, 1))
    precision = 1 / (errors**2 + (stray**2 + _SCATTERS**2))
    # The tails are three times as wide, so the core is their ninth power. Beyond this limit they
    # add nothing to the floor.
    tails = np.exp(np.maximum(-(deviation**2) / 18 * precision, -50))
    cube = tails * tails * tails
    return (0.98 * cube * cube * cube + 0.02 / 3 * tails) * np.sqrt(precision / (2 * pi)) + 1e-9


def _own_prior(noise: float) -> F64:
    """Returns the prior of the true group's level. It widens with the noise, since wrong sigmas
    then shift the level more.
    """
    usual, poor = (_normal(_LEVELS - 1, width + 0.4 * noise) for width in (0.03, 0.15))
    prior = (0.85 * usual + 0.12 * poor + 0.03) * (_LEVELS > 0.2) * _STEPS
    return prior / prior.sum()


@cache
def _outside_prior(densities: tuple[float, float, float]) -> F64:
    """Returns the prior of the level of an operator outside the group, as (that level, the group's
    level).
    """
    ratio = _LEVELS[:, None] / np.maximum(_LEVELS, 0.2)
    related = np.select(
        [ratio < 0, ratio < _PARTLY, ratio < _NEARLY, ratio < 1.03], [0, *densities]
    )
    prior = (related + (1 - densities[0]) * _normal(ratio, 0.1)) * _STEPS[:, None]
    # Products with the far tail would be subnormal numbers, which are very slow.
    return np.where(prior > 1e-30, prior / prior.sum(axis=0), 0)


def _normal(deviation: F64, width: F64 | float) -> F64:
    return np.exp(-0.5 * (deviation / width) ** 2) / (width * np.sqrt(2 * np.pi))
