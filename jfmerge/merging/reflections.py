"""The merged table as the record that is written: with both hands, amplitudes and free flags."""

import numpy as np

from jfmerge.compute.threads import in_threads
from jfmerge.merging.french_wilson import amplitudes
from jfmerge.merging.merge import MergedTable
from jfmerge.records.arrays import F64, I16, U8
from jfmerge.records.merged import MergedReflections
from jfmerge.symmetry.crystal import Crystal


def merged_reflections(
    table: MergedTable, hkl: I16, expected: F64, free_flag: U8, crystal: Crystal, wavelength: float
) -> MergedReflections:
    """`expected` is the prior's mean intensity, which both hands share."""
    groups, means = table.groups, table.means
    centric = groups.centric != 0

    def hand(value: F64, weight: F64) -> tuple[F64, F64]:
        weight = np.where(centric, means.weight, np.where(weight > 0, weight, np.nan))
        return np.where(centric, means.mean, np.where(weight > 0, value, np.nan)), weight**-0.5

    sigma = means.weight**-0.5
    plus, sigma_plus = hand(means.plus, means.plus_weight)
    minus, sigma_minus = hand(means.minus, means.minus_weight)
    intensities = (means.mean, sigma), (plus, sigma_plus), (minus, sigma_minus)
    found = in_threads(lambda each: amplitudes(*each, expected, centric), intensities)
    amplitude, amplitude_sigma = found[0]
    (amplitude_plus, amplitude_sigma_plus), (amplitude_minus, amplitude_sigma_minus) = found[1:]
    return MergedReflections(
        space_group=crystal.space_group,
        cell=crystal.cell,
        wavelength=wavelength,
        hkl=hkl,
        d=groups.inverse_d2**-0.5,
        intensity=means.mean,
        sigma=sigma,
        intensity_plus=plus,
        sigma_plus=sigma_plus,
        intensity_minus=minus,
        sigma_minus=sigma_minus,
        amplitude=amplitude,
        amplitude_sigma=amplitude_sigma,
        amplitude_plus=amplitude_plus,
        amplitude_sigma_plus=amplitude_sigma_plus,
        amplitude_minus=amplitude_minus,
        amplitude_sigma_minus=amplitude_sigma_minus,
        free_flag=free_flag,
        observations=means.plus_count + means.minus_count,
        epsilon=groups.epsilon,
        centric=centric,
        on_ice_ring=groups.on_ice_ring != 0,
    )
