"""How well each rotation of the lattice relates the intensities.

After Evans, Acta Cryst. D62 (2006) 72. Correlations are corrected for counting noise, so that
symmetry gives 1 on weak data too.
"""

from dataclasses import dataclass
from math import erf, hypot, sqrt
from typing import TypeVar

import numpy as np

from jfmerge.records.arrays import F64, I64
from jfmerge.symmetry.lattice import Lattice
from jfmerge.symmetry.sample import Normalised, Pooled

Value = TypeVar("Value", float, F64)

_LEAST_PAIRS = 8
# The variance of E² is 1, or 0.5 in a perfect twin.
_TWINNED_VARIANCE = 0.8


@dataclass(frozen=True)
class Score:
    pairs: int
    """Of reflections, however often each was measured."""
    effective_pairs: float = 0.0
    agreement: float = 0.0
    noise: float = 0.0
    """Variance of a full's noise over that of the signal."""
    repeats: float = 1.0
    scatter: float = 0.0
    """The standard error that the pairs themselves show, which knows of outliers."""

    @property
    def measured(self) -> bool:
        return self.effective_pairs > 0

    def error(self, agreement: Value) -> Value:
        """The standard error, if this were the true agreement."""
        unrelated = 1 - np.minimum(agreement**2, 1)
        expected = (unrelated + 2 * self.noise / sqrt(self.repeats)) / sqrt(self.effective_pairs)
        return np.maximum(expected, self.scatter)


def score_rotations(data: Normalised, lattice: Lattice, turns: I64) -> tuple[list[Score], float]:
    """By rotation, and the chance of a twin. `turns` names the rotation of each sweep."""
    size = len(lattice)
    cells = data.pooled(data.orbit * size + lattice.product[data.place, turns[data.sweep]])
    row = np.full(len(data.orbit_keys) * size, -1)
    row[cells.key] = np.arange(len(cells.key))
    orbit, place = np.divmod(cells.key, size)

    def score(rotation: int) -> Score:
        if rotation == 0:
            one = other = np.flatnonzero(cells.fulls > 1)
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
            for column in (cells.square, cells.noise, cells.fulls)
        )
        if len(one) < _LEAST_PAIRS or signal <= 0:
            return Score(len(one))
        total = float(weight.sum())
        repeats = count / total / (2 if rotation == 0 else 1)
        effective = total**2 / float(weight @ weight)
        agreement = float(weight @ product) / signal
        residual = weight * (product - agreement * (cells.square[one] + cells.square[other]) / 2)
        scatter = float(np.linalg.norm(residual)) / signal
        return Score(len(one), effective, agreement, noise / signal, repeats, scatter)

    found = {member: score(member) for member in lattice.distinct}
    scores = [found[min(member, int(lattice.inverse[member]))] for member in range(size)]
    return scores, _chance_of_twin(cells, int(np.count_nonzero(np.bincount(orbit))))


def _chance_of_twin(cells: Pooled, orbits: int) -> float:
    if orbits == 0:
        return 0.0
    variance, noise = (np.average(own, weights=cells.weight) for own in (cells.square, cells.noise))
    # Each orbit holds at least one independent reflection; sigmas may be too large by half.
    error = hypot((0.5 + noise) * sqrt(8 / orbits), 0.5 * noise)
    return (1 + erf((_TWINNED_VARIANCE - variance) / (error * sqrt(2)))) / 2
