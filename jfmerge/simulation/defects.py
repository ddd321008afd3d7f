"""Faults of the crystal itself: anisotropy, translational pseudo-symmetry and twinning."""

import gemmi
import numpy as np

from jfmerge.records.arrays import F64, I32
from jfmerge.simulation.settings import Settings, index_matrix


def modulation(settings: Settings, hkl: I32, along_c_star: F64) -> F64:
    """The factor on each expected intensity. `along_c_star` is that part of its vector, in 1/Å."""
    # Each symmetry copy of the pair of molecules has its own copy of the translation.
    copies = _rotations(settings) @ np.array(settings.pseudo_translation)
    interference = np.cos(2 * np.pi * hkl @ copies.T).mean(axis=1)
    falloff = np.exp(-settings.anisotropy * along_c_star**2 / 2)
    return falloff * (1 + settings.pseudo_translation_strength * interference)


def twinned(settings: Settings, hkl: I32, plus: F64, minus: F64) -> tuple[F64, F64]:
    """Both hands of the unique reflections, with the share of the second domain mixed in."""
    if not settings.twin_fraction:
        return plus, minus
    mates = hkl @ index_matrix(settings.twin_operator)
    equivalents = hkl @ _rotations(settings)
    reach = np.maximum(np.abs(equivalents).max(axis=(0, 1)), np.abs(mates).max(axis=0))
    # A mate that is absent, or beyond the resolution limit, adds nothing.
    grid = np.zeros(2 * reach + 1)
    for indices in equivalents:
        grid[tuple((reach + indices).T)] = plus
        grid[tuple((reach - indices).T)] = minus
    share = settings.twin_fraction
    return (
        (1 - share) * plus + share * grid[tuple((reach + mates).T)],
        (1 - share) * minus + share * grid[tuple((reach - mates).T)],
    )


def _rotations(settings: Settings) -> I32:
    operations = gemmi.SpaceGroup(settings.space_group).operations().sym_ops
    return np.array([operation.rot for operation in operations], np.int32) // gemmi.Op.DEN
