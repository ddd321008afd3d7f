"""The Wilson plot and its B, from the fall-off of `falloff.py`, and the verdict on the anisotropy.

The Wilson B is the slope of ln(k / the scattering of protein atoms at rest) against −1 / (2 d²).
Wilson, Nature 150 (1942) 152.
"""

from dataclasses import dataclass
from functools import cache
from math import isnan

import gemmi
import numpy as np

from jfmerge.merging.falloff import Falloff
from jfmerge.merging.tensors import FittedTensor
from jfmerge.records.arrays import F64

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
        fitted=[None if isnan(value) else value for value in fitted.round(3).tolist()],
    )


def _protein_at_rest(inverse_d2: F64) -> F64:
    """Returns ln ⟨I⟩ of an average protein with B = 0, up to a constant."""
    heights, widths, knots, interference = _protein_tables()
    factors = (np.exp(inverse_d2[:, None, None] * widths) * heights).sum(axis=2)
    return np.log((factors * factors).sum(axis=1)) + np.interp(inverse_d2, knots, interference)


@cache
def _protein_tables() -> tuple[F64, F64, F64, F64]:
    """Returns the (elements, 5) Gaussians of √count × f in 1/d², and the curve of interference."""
    gaussians = [gemmi.Element(element).it92 for element in _RESIDUE]
    heights = np.sqrt([*_RESIDUE.values()])[:, None] * [[*each.a, each.c] for each in gaussians]
    widths = np.array([[*each.b, 0] for each in gaussians]) / -4
    knots = np.append(0.04 + 0.02 * np.arange(len(_INTERFERENCE)), _INTERFERENCE_ENDS)
    return heights, widths, knots, np.append(_INTERFERENCE, 0)


# Anisotropy.

# With at most five degrees of freedom, chance gives this once in 70,000 times.
MIN_CHI_SQUARED = 30.0
MIN_DELTA_B = 10.0
# The least ln(ratio) of intensities between the best and the worst direction, at the limit.
_MIN_LOG_RATIO = 1.5
# Å². Where symmetry makes principal values equal, rounding would otherwise choose their axes.
_TIE_BREAKER = np.diag([1e-6, 2e-6, 3e-6])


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


def find_anisotropy(tensor: FittedTensor, d_min: float) -> Anisotropy:
    """Returns the tensor's principal values, and whether they matter at the limit `d_min`."""
    axes = np.linalg.eigh(tensor.matrix + _TIE_BREAKER)[1].T
    values = sorted((axes @ tensor.matrix * axes).sum(axis=1).tolist())
    delta_b, chi_squared = values[-1] - values[0], tensor.chi_squared
    matters = delta_b > max(MIN_DELTA_B, 2 * _MIN_LOG_RATIO * d_min**2)
    return Anisotropy(
        found=matters and chi_squared > MIN_CHI_SQUARED,
        delta_b=delta_b,
        principal_b=values,
        axes=[_pointing_forward(axis) for axis in axes.round(4).tolist()],
        chi_squared=chi_squared,
    )


def _pointing_forward(axis: list[float]) -> list[float]:
    sign = 1 if max(axis, key=abs) > 0 else -1
    return [sign * part + 0.0 for part in axis]
