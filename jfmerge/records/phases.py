"""Observed amplitudes, and what a placed model adds to them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import F64, I32, U8
from jfmerge.records.sweep import Cell

Complex = NDArray[np.complex128]


@dataclass(frozen=True, eq=False, kw_only=True)
class Amplitudes:
    """One row per unique reflection that was measured, sorted by index, without absences."""

    space_group: str
    cell: Cell
    wavelength: float
    hkl: I32
    amplitude: F64
    sigma: F64
    """NaN where it is not known."""
    free_flag: U8
    """0 is the free set."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Phased:
    observed: Amplitudes
    calculated: Complex
    """With bulk solvent, on the scale of the observations."""
    figure_of_merit: F64
    best_map: Complex
    """2mFo − DFc, or mFo for a centric reflection."""
    difference_map: Complex
    """mFo − DFc."""
    r_work: float
    r_free: float | None
    k_solvent: float
    b_solvent: float
