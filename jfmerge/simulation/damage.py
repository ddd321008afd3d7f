"""Radiation damage."""

import numpy as np

from jfmerge.records.arrays import F64, I32
from jfmerge.simulation.randomness import normal_by_index
from jfmerge.simulation.settings import Settings
from jfmerge.simulation.structure import ABSENT, Structure


class Damage:
    """A B factor that grows with dose, and a change of each unique reflection on its own."""

    def __init__(self, settings: Settings, structure: Structure) -> None:
        dose = (np.arange(settings.frames) + 0.5) / settings.frames
        curvature = settings.damage_curvature
        growth = np.expm1(-curvature * dose) / np.expm1(-curvature) if curvature else dose
        self.b_by_frame: F64 = settings.damage_b * growth
        # The true structure is that at half the dose, which is what a merge can hope to find.
        self._past_half_dose = dose - 0.5
        self._change = settings.specific_damage * normal_by_index(
            structure.hkl, settings.structure_seed, "damage"
        )

    def factor(self, frame: I32, inverse_d2: F64, unique: I32) -> F64:
        specific = np.where(unique == ABSENT, 0, self._change[unique]) * self._past_half_dose[frame]
        return np.exp(specific - self.b_by_frame[frame] * inverse_d2 / 2)
