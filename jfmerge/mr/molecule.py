"""A body on its own principal axes, and what it weighs in the cell."""

from dataclasses import dataclass, replace

import gemmi
import numpy as np
from scipy.spatial import cKDTree

from jfmerge.errors import InputError
from jfmerge.records.arrays import F64, Mask
from jfmerge.records.search import Body

PROTEIN_VOLUME = 1.23
"""Å³ per dalton, after Matthews, J. Mol. Biol. 33 (1968) 491."""
_NUCLEIC_VOLUME = 0.83
_WITH_HYDROGEN = 1.07
# Daltons. Few proteins have lighter residues, so a model that has is missing side chains.
_LEAST_RESIDUE_MASS = 105.0
_PHOSPHORUS = 15
# sin²θ / λ² at 3 Å, where one Gaussian stands in for an element's form factor.
_FITTED_AT = 1 / 36
# Å². Only differences in B matter, and an atom far below the rest would outshine them.
_MOST_BELOW_TYPICAL = 30.0
# Å². A surface differs more between crystals and between relatives than a core does.
_EXPOSED_B = 120.0
_NEIGHBOURHOOD = 8.0
# Some programs put unknown atoms at 9999. The transform's box would have to reach them.
_STRAY_FACTOR, _STRAY_DISTANCE = 10.0, 150.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Molecule:
    """An atom at x here lies at `axes @ x + centre` in the file."""

    axes: F64
    centre: F64
    xyz: F64
    electrons: F64
    b_factor: F64
    """With its exposure and the fall of its form factor, and less that of a typical atom."""
    trace: F64
    """(residues, 3)"""
    spread: F64
    """Å² of mean square coordinate along each axis."""
    mass: float
    volume: float
    """Å³ of its atoms, by which it scatters."""
    present: float
    """The part of its residues' mass that it has: less than one without their side chains."""

    @property
    def bulk(self) -> float:
        """Å³ that it fills in the crystal."""
        return self.volume / self.present

    @property
    def radius(self) -> float:
        """Of gyration."""
        return float(np.sqrt(self.spread.sum()))

    def part(self, atoms: Mask) -> "Molecule":
        """For structure factors alone. On the same axes, its grid is no larger than the whole's."""
        xyz, electrons = self.xyz[atoms], self.electrons[atoms]
        middle = (xyz.min(axis=0) + xyz.max(axis=0)) / 2
        share = float(electrons.sum() / self.electrons.sum())
        return replace(
            self,
            centre=self.centre + self.axes @ middle,
            xyz=xyz - middle,
            electrons=electrons,
            b_factor=self.b_factor[atoms],
            trace=xyz[:1] - middle,
            mass=self.mass * share,
            volume=self.volume * share,
        )


def molecule_of(body: Body) -> Molecule:
    if not (np.isfinite(body.xyz).all() and np.isfinite(body.b_factor).all()):
        raise InputError(f"{body.name}: some coordinates or B factors are not numbers")
    distance = np.linalg.norm(body.xyz - np.median(body.xyz, axis=0), axis=1)
    if distance.max() > max(_STRAY_FACTOR * float(np.median(distance)), _STRAY_DISTANCE):
        raise InputError(
            f"{body.name}: an atom lies {distance.max():.0f} Å from the middle, and half of them "
            f"within {np.median(distance):.0f} Å; remove those that have no true place"
        )
    kinds, kind = np.unique(body.element, return_inverse=True)
    elements = [gemmi.Element(int(number)) for number in kinds]
    electrons = body.occupancy * kinds[kind]
    if not electrons.sum() > 0:
        raise InputError(f"{body.name}: the model has no atoms that scatter")
    falls = np.array([_form_factor_b(element) for element in elements])
    b_factor = np.maximum(body.b_factor - np.median(body.b_factor), -_MOST_BELOW_TYPICAL)
    b_factor += _EXPOSED_B * _exposure(body.xyz) ** 2
    b_factor += falls[kind]

    centre = np.average(body.xyz, axis=0, weights=electrons)
    offsets = body.xyz - centre
    spread, axes = np.linalg.eigh((offsets.T * electrons) @ offsets / electrons.sum())
    axes[:, 0] *= np.sign(np.linalg.det(axes))
    xyz = offsets @ axes

    mass = _WITH_HYDROGEN * float(body.occupancy @ np.array([e.weight for e in elements])[kind])
    # A nucleotide weighs three times as much as an amino acid.
    nucleotides = 3 * np.count_nonzero(body.element[body.trace] == _PHOSPHORUS)
    nucleic = nucleotides / max(body.trace.sum() + 2 * nucleotides / 3, 1)
    return Molecule(
        axes=axes,
        centre=centre,
        xyz=xyz,
        electrons=electrons,
        b_factor=b_factor - np.median(b_factor),
        trace=xyz[body.trace] if body.trace.any() else xyz[::8],
        # An atom has a size of its own, which a rod or a single one must not lose.
        spread=np.maximum(spread, 1.0),
        mass=mass,
        volume=mass * float(PROTEIN_VOLUME + nucleic * (_NUCLEIC_VOLUME - PROTEIN_VOLUME)),
        present=mass / max(mass, _LEAST_RESIDUE_MASS * float(body.occupancy @ body.trace)),
    )


def _exposure(xyz: F64) -> F64:
    """From 0 for an atom with as many neighbours as those in the core, to 1 for one with none."""
    neighbours = cKDTree(xyz).query_ball_point(xyz, _NEIGHBOURHOOD, return_length=True)
    return np.maximum(1 - neighbours / np.percentile(neighbours, 90), 0)


def _form_factor_b(element: gemmi.Element) -> float:
    form = element.it92 or gemmi.Element("C").it92
    return float(np.log(form.calculate_sf(0) / form.calculate_sf(_FITTED_AT)) / _FITTED_AT)
