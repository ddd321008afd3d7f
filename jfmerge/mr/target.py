"""The data as the search sees them: free of anisotropy, normalised, and by resolution.

Measurement error enters as an effective amplitude and its weight, after Read and McCoy, Acta Cryst.
D72 (2016) 375.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import gemmi
import numpy as np

from jfmerge.diagnoses.intensities import Intensities
from jfmerge.errors import InputError
from jfmerge.merging.french_wilson import amplitudes
from jfmerge.merging.prior import fit_prior
from jfmerge.records.arrays import F64, I32, Mask
from jfmerge.records.search import Measured
from jfmerge.symmetry.crystal import Crystal

D_MAX = 15.0
FINEST = 2.0
LEAST_REFLECTIONS = 100
# Wilson's distributions give E² beyond these once in a million times.
_MOST_ACENTRIC, _MOST_CENTRIC = 13.8, 23.9
# Without sigmas, and for those that are too good to be true, as a part of the shell's mean.
_LEAST_ERROR = 1e-3
_LEAST_WEIGHT = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalised:
    """Intensities over what Wilson statistics expect. `crystal` has no screw axes."""

    crystal: Crystal
    hkl: I32
    inverse_d2: F64
    value: F64
    sigma: F64
    epsilon: F64
    centric: Mask
    from_amplitudes: bool

    def for_diagnoses(self) -> Intensities:
        rows = np.lexsort(self.hkl.T[::-1])
        return Intensities(
            crystal=self.crystal,
            hkl=self.hkl[rows].astype(np.int64),
            inverse_d2=self.inverse_d2[rows],
            value=self.value[rows],
            sigma=self.sigma[rows],
            centric=self.centric[rows],
        )


class Target(NamedTuple):
    """From low resolution to high, so that a limit is a number of reflections."""

    hkl: I32
    inverse_d2: F64
    amplitude: F64
    weight: F64
    """The correlation of `amplitude` with the true E."""
    centric: Mask
    scale: F64
    """Turns the sum of a body's E over its symmetry copies into the crystal's."""

    def inner(self, count: int) -> "Target":
        return Target(*(column[:count] for column in self))  # type: ignore[arg-type]

    @property
    def d_min(self) -> float:
        return float(self.inverse_d2[-1] ** -0.5)

    def count_to(self, d_min: float) -> int:
        count = int(np.searchsorted(self.inverse_d2, d_min**-2, "right"))
        return max(count, min(LEAST_REFLECTIONS, len(self.hkl)))


def normalise(data: Measured) -> Normalised:
    named = gemmi.SpaceGroup(data.space_group)
    if not named.is_sohncke():
        raise InputError(
            f"the data are in {named.xhm()}, which has a mirror or a centre of symmetry; "
            "molecular replacement is for crystals of one hand"
        )
    operations = named.operations().derive_symmorphic()
    inverse_d2 = gemmi.UnitCell(*data.cell).calculate_1_d2_array(data.hkl).astype(np.float64)
    usable = np.isfinite(data.intensity) & ~operations.systematic_absences(data.hkl)
    usable &= (inverse_d2 > 0) & (inverse_d2 <= FINEST**-2)
    count = np.count_nonzero(usable & (inverse_d2 >= D_MAX**-2))
    if count < LEAST_REFLECTIONS or not (data.intensity[usable] > 0).any():
        raise InputError(
            f"molecular replacement needs {LEAST_REFLECTIONS} reflections between {D_MAX:g} and "
            f"{FINEST:g} Å, some of them above zero; the data have {count}"
        )
    rows = np.flatnonzero(usable)
    rows = rows[np.lexsort((*data.hkl[rows].T, inverse_d2[rows]))]
    hkl, intensity = np.ascontiguousarray(data.hkl[rows], np.int32), data.intensity[rows]
    sigma = np.fmax(data.sigma[rows], 1e-6 * np.abs(intensity).mean())
    epsilon = operations.epsilon_factor_without_centering_array(hkl).astype(np.uint8)
    centric = operations.centric_flag_array(hkl)
    crystal = Crystal((gemmi.find_spacegroup_by_ops(operations) or named).xhm(), data.cell)
    nowhere = np.zeros(len(rows), bool)
    prior = fit_prior(crystal, hkl.astype(np.int16), intensity, sigma, epsilon, centric, nowhere)
    return Normalised(
        crystal=crystal,
        hkl=hkl,
        inverse_d2=inverse_d2[rows],
        value=intensity / prior.expected,
        sigma=np.maximum(sigma / prior.expected, _LEAST_ERROR),
        epsilon=epsilon.astype(np.float64),
        centric=centric,
        from_amplitudes=data.from_amplitudes,
    )


def modulated(data: Normalised, factor: F64) -> Normalised:
    """For data whose expected intensities are `factor` times Wilson's."""
    value, sigma, epsilon = data.value / factor, data.sigma / factor, data.epsilon * factor
    return replace(data, value=value, sigma=sigma, epsilon=epsilon)


def target_of(data: Normalised, groups: Sequence[gemmi.SpaceGroup], most: int) -> Target:
    """Without what any of the groups forbids, so that their likelihoods can be compared."""
    mean, variance = _posterior_moments(data)
    # The Rice or Woolfson distribution with the same mean and variance of E².
    unknown = mean - np.sqrt(np.maximum(mean**2 - variance / (1 + data.centric), 0))
    weight2 = np.clip(1 - unknown, 0, 1)
    square = (mean - unknown) / np.maximum(weight2, _LEAST_WEIGHT**2)
    kept = (weight2 > _LEAST_WEIGHT**2) & (data.inverse_d2 >= D_MAX**-2)
    kept &= square < np.where(data.centric, _MOST_CENTRIC, _MOST_ACENTRIC)
    axial = np.flatnonzero(data.epsilon != 1)
    for group in groups:
        kept[axial] &= ~group.operations().systematic_absences(data.hkl[axial])
    rows = np.flatnonzero(kept)[:most]
    if len(rows) < LEAST_REFLECTIONS // 2:
        raise InputError(f"only {len(rows)} reflections of the data rise above their noise")
    scale = (len(data.crystal.symmetry.rotations) * data.epsilon) ** -0.5
    columns = data.hkl, data.inverse_d2, np.sqrt(square), np.sqrt(weight2), data.centric, scale
    return Target(*(column[rows] for column in columns))  # type: ignore[arg-type]


def _posterior_moments(data: Normalised) -> tuple[F64, F64]:
    """Of E²."""
    value, sigma = data.value, data.sigma
    if data.from_amplitudes:
        # They have had their prior: E² is F² plus the variance of F.
        return np.sqrt(value**2 + sigma**2 / 2), sigma**2
    # No error explains more negative ones, which would otherwise pin E to zero.
    sigma = np.maximum(sigma, -value / 3)
    amplitude, deviation = amplitudes(value, sigma, np.ones(len(value)), data.centric)
    mean, share = amplitude**2 + deviation**2, np.where(data.centric, 0.5, 1.0)
    exact = (value - share * sigma**2 - mean) * mean + share * sigma**2
    # That difference of large numbers fails at both ends, where these bounds are tight.
    rough = 4 * amplitude**2 * deviation**2 + 2 * deviation**4
    return mean, np.clip(exact, 0.9 * rough, 1.7 * rough)
