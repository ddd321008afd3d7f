"""The three directions along which a crystal's diffraction is judged, and the cones about them."""

from itertools import permutations
from math import cos, radians, sin
from typing import NamedTuple

import numpy as np

from jfmerge.merging.prior import allowed_tensors
from jfmerge.records.arrays import F64, I16, Mask
from jfmerge.symmetry.crystal import Crystal

_CONE = radians(20)
_NAMES = ("a*", "b*", "c*")


class Cone(NamedTuple):
    name: str
    axis: F64
    holds: Mask
    """Which reflections lie in it."""


def principal_cones(crystal: Crystal, anisotropy: F64, hkl: I16) -> list[Cone]:
    """About the tensor's axes, in the order of the reciprocal axes nearest to them.

    Where symmetry makes directions equal they share their reflections: those near the plane across
    a 3-, 4- or 6-fold axis, and all in a cubic crystal.
    """
    reciprocal = _unit(crystal.symmetry.reciprocal_axes)
    vectors = _unit(hkl @ crystal.symmetry.reciprocal_axes)
    tensors = allowed_tensors(crystal)
    if len(tensors) == 0:
        axes, held = reciprocal, [np.ones(len(hkl), bool)] * 3
    elif len(tensors) == 1:
        sizes, columns = np.linalg.eigh(tensors[0])
        unique = columns[:, np.abs(sizes).argmax()]
        along = reciprocal @ unique
        nearest = 2 - int(np.abs(along[::-1]).round(6).argmax())
        axes = reciprocal - np.outer(along, unique)
        axes[nearest] = unique * np.sign(along[nearest])
        axes, cosine = _unit(axes), np.abs(vectors @ unique)
        held = [cosine > cos(_CONE) if n == nearest else cosine < sin(_CONE) for n in range(3)]
    else:
        found = np.linalg.eigh(anisotropy)[1].T
        cosines = found @ reciprocal.T
        order = list(max(permutations(range(3)), key=lambda p: np.abs(cosines[p, range(3)]).sum()))
        axes = found[order] * np.where(cosines[order, range(3)] < 0, -1, 1)[:, None]
        held = [np.abs(vectors @ axis) > cos(_CONE) for axis in axes]
    return [Cone(_name(axis, reciprocal), axis, own) for axis, own in zip(axes, held, strict=True)]


def _unit(rows: F64) -> F64:
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]


def _name(axis: F64, reciprocal: F64) -> str:
    """As a sum of unit vectors along the reciprocal axes."""
    parts = np.linalg.solve(reciprocal.T, axis)
    terms = [(part, name) for part, name in zip(parts, _NAMES, strict=True) if abs(part) >= 0.05]
    if len(terms) == 1:
        return terms[0][1]
    return " + ".join(f"{part:.2f} {name}" for part, name in terms).replace("+ -", "- ")
