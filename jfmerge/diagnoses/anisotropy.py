"""How the Wilson B differs between directions."""

from dataclasses import dataclass

import numpy as np

from jfmerge.diagnoses.falloff import Falloff

# With at most five degrees of freedom, chance gives this once in 70,000 times.
_LEAST_CHI_SQUARED = 30.0
_LEAST_DELTA_B = 10.0
# Between the best and the worst direction, at the resolution limit.
_LEAST_LOG_RATIO = 1.5


@dataclass(frozen=True, kw_only=True)
class Anisotropy:
    found: bool
    delta_b: float
    """Å² between the best and the worst direction."""
    principal_b: list[float]
    """Å² about their mean, ascending."""
    axes: list[list[float]]
    """A unit vector for each, with x along a and z along c*."""
    chi_squared: float


def find_anisotropy(falloff: Falloff, d_min: float) -> Anisotropy:
    values, vectors = np.linalg.eigh(falloff.tensor)
    delta_b = float(np.ptp(values))
    matters = delta_b > max(_LEAST_DELTA_B, 2 * _LEAST_LOG_RATIO * d_min**2)
    return Anisotropy(
        found=matters and falloff.chi_squared > _LEAST_CHI_SQUARED,
        delta_b=delta_b,
        principal_b=values.tolist(),
        axes=vectors.T.round(4).tolist(),
        chi_squared=falloff.chi_squared,
    )
