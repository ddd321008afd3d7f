"""The intensity that Wilson statistics expect of each reflection: ε s(d) exp(−sᵀ B s / 2).

The curve s is free in thin shells and B is traceless, so no straight Wilson plot is assumed. Both
are fitted by Fisher scoring on the intensities themselves, which stays unbiased where half of them
are negative (Wedderburn, Biometrika 61 (1974) 439).
"""

from dataclasses import dataclass

import numpy as np

from jfmerge.merging.thin_shells import ThinShells, thin_shells, without_spikes
from jfmerge.records.arrays import F64, I16, U8, Mask
from jfmerge.symmetry.crystal import Crystal

_LEAST_PER_SHELL = 100
_MOST_SHELLS = 60
_MOST_ROUNDS = 20
# The change of the prior's logarithm in a round: at most, and once it has converged.
_LARGEST_STEP = 2.0
_CONVERGED = 0.05
# No reflection pulls harder than one so many standard deviations away.
_LARGEST_PULL = 8.0
# A σ grows with its own intensity, so it lowers the weight only beyond this many typical ones.
_UNUSUAL_SIGMA = 3.0
# Å²: the spread of B among crystals, which holds the fit where there is no signal.
_USUAL_B = 30.0


@dataclass(frozen=True, eq=False)
class Prior:
    expected: F64
    """Positive, for each reflection."""
    anisotropy: F64
    """(3, 3) B in Å², in the orthogonal frame of the crystal."""


def allowed_tensors(crystal: Crystal) -> F64:
    """(0 to 5, 3, 3) an orthonormal basis of the traceless tensors with the crystal's symmetry."""
    axes = crystal.symmetry.reciprocal_axes
    turns = np.linalg.inv(axes) @ crystal.symmetry.rotations @ axes
    units = np.eye(9).reshape(9, 3, 3)
    units = (units + units.transpose(0, 2, 1)) / 2
    units -= np.trace(units, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3
    projector = (turns[:, None] @ units @ turns[:, None].transpose(0, 1, 3, 2)).mean(axis=0)
    _, sizes, basis = np.linalg.svd(projector.reshape(9, 9))
    return basis[sizes > 0.5].reshape(-1, 3, 3)


def fit_prior(
    crystal: Crystal, hkl: I16, intensity: F64, sigma: F64, epsilon: U8, centric: Mask, on_ice: Mask
) -> Prior:
    """Reflections on ice rings get the prior of their neighbours."""
    vectors = crystal.symmetry.reciprocal_axes.T @ hkl.T.astype(np.float64)
    inverse_d2 = np.einsum("ij,ij->j", vectors, vectors)
    tensors = allowed_tensors(crystal)
    design = np.array([-0.5 * np.einsum("ij,ij->j", t @ vectors, vectors) for t in tensors])
    design = design.reshape(len(tensors), len(hkl))
    used = ~on_ice if on_ice.any() and (~on_ice).sum() >= _LEAST_PER_SHELL else slice(None)
    shells = thin_shells(inverse_d2[used], _LEAST_PER_SHELL, _MOST_SHELLS)
    value, error = (intensity / epsilon)[used], (sigma / epsilon)[used]
    typical = np.exp(shells.mean(np.log(error)))
    noise = np.maximum(typical[shells.shell], error / _UNUSUAL_SIGMA) ** 2
    spread = 1.0 + centric[used]
    place = _Place(shells.middle, inverse_d2)
    # A mean of logarithms, which one wild value cannot move.
    level = without_spikes(shells.mean(np.log(np.abs(value) + error)))
    b = np.zeros(len(tensors))

    def expected() -> F64:
        return np.exp(place.on_curve(level) + b @ design)

    for _ in range(_MOST_ROUNDS):
        mean = expected()[used]
        weight = 1 / (spread + noise / mean**2)
        reach = _LARGEST_PULL * np.sqrt(weight)
        pull = np.minimum(np.maximum(weight * (value / mean - 1), -reach), reach)
        information = shells.sum(weight)
        shift = shells.sum(pull) / information
        step, drift = _tensor_step(shells, design[:, used], weight, pull, information, shift, b)
        # A shell's mean is known no better than its standard error, and that is above zero.
        factor = np.maximum(1 + shift, information**-0.5)
        moved = without_spikes(level + np.log(factor) - drift)
        change = max(np.abs(moved - level).max(), np.linalg.norm(step) * shells.middle[-1] / 2)
        level, b = moved, b + step
        if change < _CONVERGED:
            break
    # Nor can a weak direction be known to lie further below the noise than a whole shell can.
    least = np.exp(place.on_curve(np.log(typical / np.sqrt(shells.count))))
    return Prior(np.maximum(expected(), least) * epsilon, np.tensordot(b, tensors, 1))


class _Place:
    """Linear interpolation between the shells' middles, located once for many curves."""

    def __init__(self, middles: F64, inverse_d2: F64) -> None:
        position = np.interp(inverse_d2, middles, np.arange(len(middles)))
        self._below = position.astype(np.int64)
        self._part = position - self._below

    def on_curve(self, values: F64) -> F64:
        rise = np.diff(values, append=values[-1])
        return values[self._below] + self._part * rise[self._below]


def _tensor_step(
    shells: ThinShells, design: F64, weight: F64, pull: F64, information: F64, shift: F64, b: F64
) -> tuple[F64, F64]:
    """The step of B with the shells' levels eliminated, and what it adds to each level."""
    weighted = design * weight
    sums = np.array([shells.sum(row) for row in weighted]).reshape(len(b), len(information))
    normal = weighted @ design.T - (sums / information) @ sums.T + np.eye(len(b)) / _USUAL_B**2
    step = np.linalg.solve(normal, design @ pull - sums @ shift - b / _USUAL_B**2)
    step /= max(1.0, float(np.linalg.norm(step)) * shells.middle[-1] / 2 / _LARGEST_STEP)
    return step, step @ sums / information
