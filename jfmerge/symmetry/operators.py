"""How well each rotation of the lattice relates the intensities, and the Laue group from that.

After Evans, Acta Cryst. D62 (2006) 72 and D67 (2011) 282. Correlations are corrected for counting
noise, and judged against what the identity reaches.
"""

from dataclasses import dataclass
from math import erf, exp, hypot, log, pi, sqrt

import numpy as np

from jfmerge.records.arrays import I64
from jfmerge.symmetry.lattice import Lattice, Subgroup
from jfmerge.symmetry.sample import Normalised

_LEAST_PAIRS = 8
# What a true operator reaches where the identity does not say, and how far it may lie from that.
_USUAL_LEVEL = 0.97
_USUAL_SPREAD = 0.04
_TOLERANCE = 0.025
# Of the operators that are not symmetry: the share that twinning or pseudo-symmetry correlates,
# up to which part of the level, and the density beyond.
_PARTLY_RELATED = 0.15
_MOST_RELATED = 0.85
_LEAST_DENSITY = 0.005
_MOST_EVIDENCE = 10.0
# Logarithms of odds: against leaving the input's group, and against each operator that differs.
_LEAVING = 2.0
_EACH_CHANGE = 0.5
DECISIVE = 3.0


@dataclass(frozen=True)
class Score:
    pairs: int
    """Of reflections, however often each was measured."""
    effective_pairs: float = 0.0
    agreement: float = 0.0
    noise: float = 0.0
    """Variance of a full's noise over that of the signal."""
    repeats: float = 1.0

    @property
    def measured(self) -> bool:
        return self.effective_pairs > 0

    def error(self, agreement: float) -> float:
        """The standard error, if this were the true agreement."""
        unrelated = 1 - min(agreement**2, 1)
        return (unrelated + 2 * self.noise / sqrt(self.repeats)) / sqrt(self.effective_pairs)


@dataclass(frozen=True, eq=False)
class Scores:
    lattice: Lattice
    by_rotation: list[Score]
    level: float
    """The agreement of a true operator on these data."""
    evidence: dict[int, float]
    """Log-likelihood ratios for symmetry; one of each rotation and its inverse."""

    def support(self, group: Subgroup) -> float:
        return sum(self.evidence.get(member, 0.0) for member in group)

    def best(self, among: list[Subgroup], given: Subgroup) -> Subgroup:
        def odds(group: Subgroup) -> float:
            changes = len((set(group) ^ set(given)) & self.evidence.keys())
            return self.support(group) - _EACH_CHANGE * changes - _LEAVING * (changes > 0)

        return max(among, key=odds)

    def rivals(self, group: Subgroup) -> list[Subgroup]:
        least = self.support(group) - DECISIVE
        subgroups = self.lattice.subgroups
        return [other for other in subgroups if other != group and self.support(other) > least]

    def relative(self, members: I64) -> tuple[float, float] | None:
        """The mean agreement of some rotations as a part of the level, and its error."""
        scores = [score for member in members if (score := self.by_rotation[member]).measured]
        if not scores:
            return None
        weights = [score.error(0) ** -2 for score in scores]
        mean = float(np.average([score.agreement for score in scores], weights=weights))
        # They share their reflections, so the best is all that can be counted on.
        return mean / self.level, max(weights) ** -0.5 / self.level


def score_operators(data: Normalised, lattice: Lattice, turns: I64) -> Scores:
    """With each sweep reindexed by the rotation that `turns` names."""
    size = len(lattice)
    cells = data.pooled(data.orbit * size + lattice.product[data.place, turns[data.sweep]])
    row = np.full(len(data.orbit_keys) * size, -1)
    row[cells.key] = np.arange(len(cells.key))
    orbit, place = np.divmod(cells.key, size)

    def score(rotation: int) -> Score:
        if rotation == 0:
            one = other = np.flatnonzero(cells.count > 1)
            product = cells.product[one]
        else:
            mate = row[orbit * size + lattice.product[place, rotation]]
            # A twofold would find each pair from both ends.
            one = np.flatnonzero(mate > (row[cells.key] if lattice.orders[rotation] == 2 else -1))
            other = mate[one]
            product = cells.mean[one] * cells.mean[other]
        weight = cells.weight[one] * cells.weight[other]
        signal, noise, count = (
            float(weight @ (column[one] + column[other])) / 2
            for column in (cells.square, cells.noise, cells.count)
        )
        if len(one) < _LEAST_PAIRS or signal <= 0:
            return Score(len(one))
        total = float(weight.sum())
        repeats = count / total / (2 if rotation == 0 else 1)
        effective = total**2 / float(weight @ weight)
        return Score(len(one), effective, float(weight @ product) / signal, noise / signal, repeats)

    found = {member: score(member) for member in range(size) if member <= lattice.inverse[member]}
    level, spread = _level(list(found.values()))
    return Scores(
        lattice,
        [found[min(member, int(lattice.inverse[member]))] for member in range(size)],
        level,
        {member: _evidence(own, level, spread) for member, own in found.items() if member},
    )


def _level(scores: list[Score]) -> tuple[float, float]:
    """The identity is first. A wedge may have no repeats; then a good operator sets the level."""
    measured = [score for score in scores if score.measured]
    level = _USUAL_LEVEL
    spread = _USUAL_SPREAD + 0.5 * min((score.noise for score in measured), default=0)
    if (identity := scores[0]).measured:
        error = identity.error(identity.agreement) + 0.5 / identity.effective_pairs
        share = spread**2 / (spread**2 + error**2)
        level, spread = level + share * (identity.agreement - level), error * sqrt(share)
    for score in measured:
        error = score.error(score.agreement) + 0.5 / score.effective_pairs
        if score.agreement - 2 * error > level - 2 * spread and score.agreement > level:
            level, spread = score.agreement, error
    return max(level, 0.3), spread


def _evidence(score: Score, level: float, spread: float) -> float:
    if not score.measured:
        return 0.0
    tolerance = _TOLERANCE + 0.25 * max(1 - level, 0)
    width, shortfall = hypot(score.error(level), spread, tolerance), max(level - score.agreement, 0)
    if_true = 0.98 * _normal(shortfall, width) + 0.02 * _normal(shortfall, 3 * width)

    top = _MOST_RELATED * level
    seen = min(score.agreement, level)
    blur = sqrt(2) * hypot(score.error(min(max(seen, 0), top)), spread, _TOLERANCE)
    partly = (erf(seen / blur) - erf((seen - top) / blur)) / (2 * top)
    unrelated = _normal(seen, hypot(score.error(0), 0.1))
    if_false = _PARTLY_RELATED * partly + (1 - _PARTLY_RELATED) * unrelated
    # The floor stands for perfect twins, and must not speak where the data cannot.
    if_false += _LEAST_DENSITY * min(if_true, 1)
    return min(max(log((if_true + 1e-30) / (if_false + 1e-30)), -_MOST_EVIDENCE), _MOST_EVIDENCE)


def _normal(deviation: float, width: float) -> float:
    return exp(-0.5 * (deviation / width) ** 2) / (width * sqrt(2 * pi))
