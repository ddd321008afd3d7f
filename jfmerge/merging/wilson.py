"""The fall-off of intensity with resolution and direction: the Wilson plot, its B and anisotropy.

The expected intensity is ⟨I / ε⟩ = k(d) exp(−sᵀ B s / 2), with k free in each shell and B
traceless. The fit is by quasi-likelihood, with the variance of Wilson's distribution plus that of
the measurement, so weak and negative intensities enter as they are. The Wilson B is the slope of
ln(k / the scattering of protein atoms at rest) against −1 / (2 d²). Wilson, Nature 150 (1942) 152.

The tensor of the French–Wilson prior is not used here. It follows the many outer reflections, and
with it the Wilson B of anisotropic data came out 2 Å² further from cctbx's.
"""

from dataclasses import dataclass

import gemmi
import numpy as np

from jfmerge.merging.tensors import allowed_tensors
from jfmerge.records.arrays import F64, I32, I64, Mask
from jfmerge.records.merged import MergedReflections
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import DENOMINATOR

_GOLDEN = 0.6180339887498949


@dataclass(frozen=True, eq=False, kw_only=True)
class Intensities:
    """The merged reflections that the diagnoses use, sorted by index, with I and σ divided by ε."""

    crystal: Crystal
    hkl: I64
    inverse_d2: F64
    value: F64
    sigma: F64
    centric: Mask

    def __len__(self) -> int:
        return len(self.value)

    def only(self, chosen: Mask) -> "Intensities":
        rows = np.flatnonzero(chosen)
        columns = {name: item for name, item in vars(self).items() if name != "crystal"}
        taken = {name: column.take(rows, axis=0) for name, column in columns.items()}
        return Intensities(crystal=self.crystal, **taken)

    def thinned(self, whole: int) -> "Intensities":
        """Returns the innermost `whole`, and as many again for each factor of e in volume."""
        if len(self) <= whole:
            return self
        share = np.partition(self.inverse_d2, whole)[whole] / self.inverse_d2
        # An irrational step cannot fall in phase with a modulation of the intensities.
        steps = np.arange(len(self)) * _GOLDEN
        return self.only(steps - np.floor(steps) < share * np.sqrt(share))

    @property
    def axes(self) -> F64:
        """Rows a*, b* and c* in 1/Å, with x along a and z along c*."""
        return self.crystal.symmetry.reciprocal_axes

    @property
    def rotations(self) -> I32:
        """(n, 3, 3), which multiply an index from the right."""
        return self.crystal.symmetry.rotations

    @property
    def centrings(self) -> F64:
        """(n, 3) fractions of the cell, with 0 0 0."""
        return self.crystal.symmetry.centrings / DENOMINATOR


def intensities_of(merged: MergedReflections) -> Intensities:
    """Returns the merged reflections that are not on ice rings."""
    everything = Intensities(
        crystal=Crystal(merged.space_group, merged.cell),
        hkl=merged.hkl.astype(np.int64),
        inverse_d2=1 / (merged.d * merged.d),
        value=merged.intensity / merged.epsilon,
        sigma=merged.sigma / merged.epsilon,
        centric=merged.centric,
    )
    return everything.only(~merged.on_ice_ring) if merged.on_ice_ring.any() else everything


# The fit of the fall-off.

MIN_REFLECTIONS = 200
_UNTHINNED = 2500
_PER_SHELL, _MAX_SHELLS = 100, 40
_MAX_STEPS = 25
# Both are changes of the logarithm of an expected intensity.
_LARGEST_STEP, _CONVERGED = 1.5, 0.02
# Priors in Å². They hold at zero what the data cannot show, such as an unmeasured direction.
_PRIOR, _SLOPE_PRIOR = 100.0, 1000.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Falloff:
    """The fitted fall-off, by resolution shell."""

    inverse_d2: F64
    """The mean 1/d² of each shell."""
    level: F64
    """k of each shell: its mean intensity without anisotropy, but no less than `level_error`."""
    level_error: F64
    slope: float
    """The B within the shells in Å², which continues the curve past the first and the last."""
    b_error: float
    """What the error of the tensor adds to that of the Wilson B, in Å²."""
    noise: F64
    """The typical σ of each shell."""
    tensor: F64
    """The (3, 3) traceless B in Å², in the frame of `Intensities.axes`."""
    chi_squared: float
    """The χ² of the tensor against no anisotropy."""

    def isotropic(self, data: Intensities) -> F64:
        flat = np.log(self.level) + self.slope * self.inverse_d2 / 2
        fall = self.slope * data.inverse_d2 / 2
        return np.exp(np.interp(data.inverse_d2, self.inverse_d2, flat) - fall)

    def expected(self, data: Intensities) -> F64:
        """Returns ⟨I / ε⟩ for each reflection."""
        exponent = _quadratic_terms(data, self.tensor[None])[0]
        return self.isotropic(data) * np.exp(exponent)

    def typical_sigma(self, data: Intensities) -> F64:
        """Returns the shell's σ for each reflection. Unlike its own, this does not depend on I."""
        return np.interp(data.inverse_d2, self.inverse_d2, self.noise)


def fit_falloff(data: Intensities) -> Falloff | None:
    """Returns the fall-off, or None if there are fewer than 200 reflections."""
    if len(data) < MIN_REFLECTIONS:
        return None
    data = data.thinned(_UNTHINNED)
    shells = min(len(data) // _PER_SHELL, _MAX_SHELLS)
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
    for number in range(_MAX_STEPS):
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
        if number and change < _CONVERGED:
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
    """Returns −sᵀ B s / 2, of shape (tensors, reflections)."""
    x, y, z = data.axes.T @ data.hkl.T.astype(np.float64)
    products = np.array([x * x, y * y, z * z, 2 * x * y, 2 * x * z, 2 * y * z])
    return -0.5 * tensors[:, [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]] @ products


# The Wilson plot.

# The fit begins at this 1/d², since at lower resolution the solvent shapes the curve.
_FIRST_FITTED = 4.5**-2
_MIN_RANGE = 0.02
_MIN_SHELLS = 3
_SIGNIFICANCE = 3.0
# B / (2 d²) at the limit. Data usually end between 2 and 7.
_MAX_LOG_FALL = 10.0
# How far one protein's curve lies from the mean curve.
_CURVE_ERROR = 0.04
_RESIDUE = {"C": 5.0, "N": 1.35, "O": 1.5, "S": 0.05, "H": 8.0}
# ln(⟨I⟩ / Σf²) of atoms at rest, by Debye's formula: the mean of 13 proteins from the PDB, which
# differ by 0.03 r.m.s. It starts at 0.04 / Å² and has steps of 0.02.
_INTERFERENCE = np.array([
    0.28, 0.28, 0.07, -0.09, -0.18, -0.19, -0.16, -0.13, -0.09, -0.06, -0.07, -0.11, -0.15, -0.19,
    -0.22, -0.24, -0.24, -0.23, -0.22, -0.21, -0.20, -0.20, -0.20, -0.18, -0.15, -0.12, -0.08,
    -0.04, -0.01, 0.02, 0.05, 0.09, 0.13, 0.16, 0.20, 0.22, 0.25, 0.26, 0.27, 0.26, 0.26, 0.24,
])  # fmt: skip
# Beyond the table the ripples die away.
_INTERFERENCE_ENDS = 1.1


@dataclass(frozen=True, kw_only=True)
class Wilson:
    """The Wilson plot, and the B that is fitted to it."""

    found: bool
    """Whether the B is implausible."""
    b: float | None
    """The B of protein atoms in Å². None unless it is positive and there is signal beyond 4.5 Å."""
    b_error: float | None
    slope_b: float | None
    """The B of a straight line through ln ⟨I⟩, which includes the atoms' own fall-off."""
    inverse_d2: list[float]
    """The shells that have signal."""
    log_intensity: list[float]
    fitted: list[float | None]


def wilson_plot(falloff: Falloff, d_min: float) -> Wilson:
    """Returns the Wilson plot and its B, which is judged against the resolution limit `d_min`."""
    has_signal = falloff.level > _SIGNIFICANCE * falloff.level_error
    x, y = falloff.inverse_d2[has_signal], np.log(falloff.level[has_signal])
    used = x > _FIRST_FITTED
    b = b_error = slope_b = None
    found = False
    fitted = np.full(len(x), np.nan)
    if used.sum() >= _MIN_SHELLS and np.ptp(x[used]) > _MIN_RANGE:
        errors = np.hypot((falloff.level_error / falloff.level)[has_signal], _CURVE_ERROR)[used]
        design = np.stack([np.ones(used.sum()), -x[used] / 2])
        covariance = np.linalg.inv(design / errors**2 @ design.T)
        solver, at_rest = covariance @ (design / errors**2), _protein_at_rest(x[used])
        line = solver @ (y[used] - at_rest)
        fitted[used] = line @ design + at_rest
        b, b_error = float(line[1]), float(np.sqrt(covariance[1, 1] + falloff.b_error**2))
        slope_b = float(solver[1] @ y[used])
        margin = _SIGNIFICANCE * b_error
        found = slope_b < -margin or b - margin > 2 * _MAX_LOG_FALL * d_min**2
    return Wilson(
        found=found,
        b=b if b and b > 0 else None,
        b_error=b_error,
        slope_b=slope_b,
        inverse_d2=x.round(5).tolist(),
        log_intensity=y.round(3).tolist(),
        fitted=[None if np.isnan(value) else value for value in fitted.round(3).tolist()],
    )


def _protein_at_rest(inverse_d2: F64) -> F64:
    """Returns ln ⟨I⟩ of an average protein with B = 0, up to a constant."""
    power = np.zeros(len(inverse_d2))
    for element, count in _RESIDUE.items():
        gaussians = gemmi.Element(element).it92
        factor = np.exp(-np.outer(inverse_d2 / 4, gaussians.b)) @ gaussians.a + gaussians.c
        power += count * factor**2
    knots = np.append(0.04 + 0.02 * np.arange(len(_INTERFERENCE)), _INTERFERENCE_ENDS)
    return np.log(power) + np.interp(inverse_d2, knots, np.append(_INTERFERENCE, 0))


# Anisotropy.

# With at most five degrees of freedom, chance gives this once in 70,000 times.
_MIN_CHI_SQUARED = 30.0
_MIN_DELTA_B = 10.0
# The least ln(ratio) of intensities between the best and the worst direction, at the limit.
_MIN_LOG_RATIO = 1.5


@dataclass(frozen=True, kw_only=True)
class Anisotropy:
    """How the Wilson B differs between directions."""

    found: bool
    delta_b: float
    """The difference in B between the best and the worst direction, in Å²."""
    principal_b: list[float]
    """The principal values of B about their mean, in Å², ascending."""
    axes: list[list[float]]
    """A unit vector for each, with x along a and z along c*."""
    chi_squared: float


def find_anisotropy(falloff: Falloff, d_min: float) -> Anisotropy:
    """Returns the tensor's principal values, and whether they matter at the limit `d_min`."""
    values, vectors = np.linalg.eigh(falloff.tensor)
    delta_b = float(np.ptp(values))
    matters = delta_b > max(_MIN_DELTA_B, 2 * _MIN_LOG_RATIO * d_min**2)
    return Anisotropy(
        found=matters and falloff.chi_squared > _MIN_CHI_SQUARED,
        delta_b=delta_b,
        principal_b=values.tolist(),
        axes=vectors.T.round(4).tolist(),
        chi_squared=falloff.chi_squared,
    )
