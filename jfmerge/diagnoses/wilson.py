"""The Wilson plot and its B. Wilson, Nature 150 (1942) 152."""

from dataclasses import dataclass

import gemmi
import numpy as np

from jfmerge.diagnoses.falloff import Falloff
from jfmerge.records.arrays import F64

# 1/Å². At lower resolution the solvent shapes the curve.
_FIRST_FITTED = 4.5**-2
_LEAST_RANGE = 0.02
_LEAST_SHELLS = 3
_SIGNIFICANCE = 3.0
# B / (2 d²) at the limit. Data usually end between 2 and 7.
_MOST_LOG_FALL = 10.0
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
    found: bool
    """Whether the B is implausible."""
    b: float | None
    """Å², of protein atoms. None unless there is signal well beyond 4.5 Å, and it is positive."""
    b_error: float | None
    slope_b: float | None
    """Å², of a straight line through ln ⟨I⟩, which includes the atoms' own falloff."""
    inverse_d2: list[float]
    """Of the shells with signal."""
    log_intensity: list[float]
    fitted: list[float | None]


def wilson_plot(falloff: Falloff, d_min: float) -> Wilson:
    has_signal = falloff.level > _SIGNIFICANCE * falloff.level_error
    x, y = falloff.inverse_d2[has_signal], np.log(falloff.level[has_signal])
    used = x > _FIRST_FITTED
    b = b_error = slope_b = None
    found = False
    fitted = np.full(len(x), np.nan)
    if used.sum() >= _LEAST_SHELLS and np.ptp(x[used]) > _LEAST_RANGE:
        errors = np.hypot((falloff.level_error / falloff.level)[has_signal], _CURVE_ERROR)[used]
        design = np.stack([np.ones(used.sum()), -x[used] / 2])
        covariance = np.linalg.inv(design / errors**2 @ design.T)
        solver, at_rest = covariance @ (design / errors**2), _protein_at_rest(x[used])
        line = solver @ (y[used] - at_rest)
        fitted[used] = line @ design + at_rest
        b, b_error = float(line[1]), float(np.sqrt(covariance[1, 1] + falloff.b_error**2))
        slope_b = float(solver[1] @ y[used])
        margin = _SIGNIFICANCE * b_error
        found = slope_b < -margin or b - margin > 2 * _MOST_LOG_FALL * d_min**2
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
    """ln ⟨I⟩, but for a constant."""
    power = np.zeros(len(inverse_d2))
    for element, count in _RESIDUE.items():
        gaussians = gemmi.Element(element).it92
        factor = np.exp(-np.outer(inverse_d2 / 4, gaussians.b)) @ gaussians.a + gaussians.c
        power += count * factor**2
    knots = np.append(0.04 + 0.02 * np.arange(len(_INTERFERENCE)), _INTERFERENCE_ENDS)
    return np.log(power) + np.interp(inverse_d2, knots, np.append(_INTERFERENCE, 0))
