"""The expected intensity of each reflection: a free curve in resolution, times anisotropy.

The fit is by quasi-likelihood, with the variance of Wilson's distribution plus that of the
measurement, so weak and negative intensities enter as they are. The tensor of the amplitudes'
prior is not used: it follows the many outer reflections, and with it the Wilson B of anisotropic
data came out 2 Å² further from cctbx's.
"""

from dataclasses import dataclass

import numpy as np

from jfmerge.diagnoses.intensities import Intensities
from jfmerge.merging.prior import allowed_tensors
from jfmerge.records.arrays import F64, I64

LEAST_REFLECTIONS = 200
_UNTHINNED = 2500
_PER_SHELL, _MOST_SHELLS = 100, 40
_MOST_STEPS = 25
# Both are changes of the logarithm of an expected intensity.
_LARGEST_STEP, _SETTLED = 1.5, 0.02
# Å². They hold at zero what the data say nothing of, such as a direction not measured.
_PRIOR, _SLOPE_PRIOR = 100.0, 1000.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Falloff:
    inverse_d2: F64
    """The mean of each shell."""
    level: F64
    """Its mean intensity without anisotropy, but no less than `level_error`."""
    level_error: F64
    slope: float
    """Å²: the B within the shells, which carries the curve past the first and the last."""
    b_error: float
    """Å²: what the tensor's error adds to that of a B through the levels."""
    noise: F64
    """Its typical sigma."""
    tensor: F64
    """(3, 3) traceless Å², in the frame of `Intensities.axes`: I ∝ exp(−sᵀ B s / 2)."""
    chi_squared: float
    """Of the tensor against none."""

    def isotropic(self, data: Intensities) -> F64:
        flat = np.log(self.level) + self.slope * self.inverse_d2 / 2
        fall = self.slope * data.inverse_d2 / 2
        return np.exp(np.interp(data.inverse_d2, self.inverse_d2, flat) - fall)

    def expected(self, data: Intensities) -> F64:
        exponent = _quadratic_terms(data, self.tensor[None])[0]
        return self.isotropic(data) * np.exp(exponent)

    def typical_sigma(self, data: Intensities) -> F64:
        """Unlike a reflection's own sigma, it says nothing of its intensity."""
        return np.interp(data.inverse_d2, self.inverse_d2, self.noise)


def fit_falloff(data: Intensities) -> Falloff | None:
    """None with too few reflections."""
    if len(data) < LEAST_REFLECTIONS:
        return None
    data = data.thinned(_UNTHINNED)
    shells = min(len(data) // _PER_SHELL, _MOST_SHELLS)
    edges = np.sort(data.inverse_d2)[np.arange(1, shells) * len(data) // shells]
    shell: I64 = np.unique(edges).searchsorted(data.inverse_d2)

    def sums(values: F64) -> F64:
        return np.bincount(shell, values).astype(np.float64, copy=False)

    count = np.bincount(shell)
    basis, middle = allowed_tensors(data.crystal), sums(data.inverse_d2) / count
    # The first is the slope within the shells, which a lopsided sample would take for anisotropy.
    terms = np.vstack([(middle[shell] - data.inverse_d2) / 2, _quadratic_terms(data, basis)])
    prior = np.array([_SLOPE_PRIOR, *[_PRIOR] * len(basis)]) ** -2
    parameters = np.zeros(len(terms))
    spread, variance = np.where(data.centric, 2.0, 1.0), data.sigma**2
    level = sums(np.abs(data.value)) / count
    for number in range(_MOST_STEPS):
        shape = np.exp(parameters @ terms)
        weight = shape / (spread * (level[shell] * shape) ** 2 + variance)
        level_error = sums(weight * shape) ** -0.5
        level = np.maximum(sums(weight * data.value) * level_error**2, level_error)
        expected = level[shell] * shape
        weight = expected / (spread * expected**2 + variance)
        information = weight * expected
        # The shells' levels follow the tensor, so only the variation within a shell counts.
        means = np.array([sums(information * term) for term in terms]) / sums(information)
        centred = terms - means[:, shell]
        normal = (centred * information) @ centred.T + np.diag(prior)
        gradient = centred @ (weight * (data.value - expected)) - prior * parameters
        step = np.linalg.solve(normal, gradient)
        change = np.abs(step @ terms).max()
        if number and change < _SETTLED:
            break
        parameters += step * _LARGEST_STEP / max(change, _LARGEST_STEP)
    covariance = np.linalg.inv(normal)[1:, 1:]
    lopsided = 2 * means[1:].sum(axis=1) / middle.sum()
    return Falloff(
        inverse_d2=middle,
        slope=float(parameters[0]),
        b_error=float(np.sqrt(lopsided @ covariance @ lopsided)),
        level=level,
        level_error=level_error,
        noise=np.exp(sums(np.log(data.sigma)) / count),
        tensor=np.tensordot(parameters[1:], basis, 1),
        chi_squared=float(parameters[1:] @ np.linalg.solve(covariance, parameters[1:])),
    )


def _quadratic_terms(data: Intensities, tensors: F64) -> F64:
    """(tensors, reflections): −sᵀ B s / 2."""
    x, y, z = data.axes.T @ data.hkl.T.astype(np.float64)
    products = np.array([x * x, y * y, z * z, 2 * x * y, 2 * x * z, 2 * y * z])
    return -0.5 * tensors[:, [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]] @ products
