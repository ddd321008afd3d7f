"""The merged intensities that the diagnoses look at."""

from dataclasses import dataclass

import numpy as np

from jfmerge.records.arrays import F64, I32, I64, Mask
from jfmerge.records.merged import MergedReflections
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import DENOMINATOR

_GOLDEN = 0.6180339887498949


@dataclass(frozen=True, eq=False, kw_only=True)
class Intensities:
    """Unique reflections, sorted by index. Intensities and sigmas are divided by ε."""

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
        """The innermost `whole`, and as many again for each factor of e in reciprocal volume."""
        if len(self) <= whole:
            return self
        share = np.partition(self.inverse_d2, whole)[whole] / self.inverse_d2
        # An irrational step cannot keep time with a modulation of the intensities.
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
    """Without those on ice rings."""
    everything = Intensities(
        crystal=Crystal(merged.space_group, merged.cell),
        hkl=merged.hkl.astype(np.int64),
        inverse_d2=1 / (merged.d * merged.d),
        value=merged.intensity / merged.epsilon,
        sigma=merged.sigma / merged.epsilon,
        centric=merged.centric,
    )
    return everything.only(~merged.on_ice_ring) if merged.on_ice_ring.any() else everything
