"""Translational symmetry: copies in one orientation, which make some reflections weak.

Uncorrected, any pair of parallel molecules at the right distance would explain that, and look like
a solution (Read, Adams and McCoy, Acta Cryst. D69 (2013) 176).
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from jfmerge.diagnoses.patterson import PattersonPeak
from jfmerge.mr.target import Normalised
from jfmerge.records.arrays import F64
from jfmerge.symmetry.indices import DENOMINATOR

_LEAST_SIGMAS = 5.0
_LEAST_GAIN = 20.0
_LEAST_FOR_ROWS = 0.25
_MOST_CORRELATION = 0.97
_MOST_FITTED = 6000
# Å: translations as near as this are the same.
_NEAR = 1.5


@dataclass(frozen=True, eq=False)
class PseudoTranslation:
    vector: F64
    """Fractions of the cell."""
    repeats: int
    correlation: float
    """Between the copies at low resolution."""
    factor: F64
    """Of each reflection's expected intensity."""
    steps: F64
    """(n, 3) Å: its symmetry mates that differ. None if it is too weak for whole copies."""


def find_translation(data: Normalised, peak: PattersonPeak | None) -> PseudoTranslation | None:
    if peak is None or peak.sigmas < _LEAST_SIGMAS:
        return None
    start = np.array(peak.position)
    rows = [
        2,
        *(n for n in (3, 4) if _length(data, n * start) < n * _NEAR < _length(data, 2 * start)),
    ]
    gain, repeats, (*vector, correlation, fall) = max(_fit(data, start, n) for n in rows)
    if gain < _LEAST_GAIN:
        return None
    waves = _waves(
        (data.hkl @ data.crystal.symmetry.rotations).astype(np.float64), np.array(vector), repeats
    )
    factor = 1 + correlation * np.exp(-fall * data.inverse_d2) * waves
    steps = _distinct_steps(data, np.array(vector))[: None if correlation > _LEAST_FOR_ROWS else 0]
    return PseudoTranslation(
        ((np.array(vector) + 0.01) % 1 - 0.01).round(3), repeats, correlation, factor, steps
    )


def _waves(mates: F64, vector: F64, repeats: int) -> F64:
    """The intensity of a row over that of its copies apart, less one; averaged over the mates."""
    angle = 2 * np.pi * np.einsum("jni,i->jn", mates, vector)
    waves = [2 * (1 - k / repeats) * np.cos(k * angle).mean(axis=0) for k in range(1, repeats)]
    return np.sum(waves, axis=0)


def _fit(data: Normalised, start: F64, repeats: int) -> tuple[float, int, list[float]]:
    """Wilson's likelihood of the vector, the correlation and its fall with resolution."""
    rotations, lengths = data.crystal.symmetry.rotations, np.array(data.crystal.cell[:3])
    some = slice(0, None, -(-len(data.value) // _MOST_FITTED))
    mates, noise = (data.hkl[some] @ rotations).astype(np.float64), data.sigma[some]
    value, half = np.clip(data.value[some], 0, 15) + noise, np.where(data.centric[some], 0.5, 1)

    def loss(x: F64) -> float:
        depth = x[3] * np.exp(-10 * x[4] * data.inverse_d2[some])
        mean = 1 + depth * _waves(mates, start + x[:3] / lengths, repeats) + noise
        return float(np.mean(half * (np.log(mean) + value / mean)))

    bounds = [(-_NEAR, _NEAR)] * 3 + [(0, _MOST_CORRELATION), (0, 20)]
    # Not from the peak itself, which is a saddle where it is two that have merged.
    first = np.array([0.1, 0.15, 0.2, 0.5, 0.5])
    best = minimize(loss, first, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6})
    gain = (loss(np.zeros(5)) - best.fun) * len(value)
    return gain, repeats, [*(start + best.x[:3] / lengths), best.x[3], 10 * best.x[4]]


def _length(data: Normalised, vector: F64) -> float:
    """Å to a lattice point that is near, if there is one."""
    symmetry = data.crystal.symmetry
    offsets = vector - symmetry.centrings / DENOMINATOR
    cartesian = np.linalg.solve(symmetry.reciprocal_axes, (offsets - np.rint(offsets)).T)
    return float(np.linalg.norm(cartesian, axis=0).min())


def _distinct_steps(data: Normalised, vector: F64) -> F64:
    found: list[F64] = []
    for mate in data.crystal.symmetry.rotations @ (vector - np.rint(vector)):
        if all(min(_length(data, mate - t), _length(data, mate + t)) > _NEAR / 2 for t in found):
            found.append(mate)
    return np.array(found) @ np.linalg.inv(data.crystal.symmetry.reciprocal_axes).T
