"""What molecular replacement takes and what it finds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import F64, I32, U8, Mask
from jfmerge.records.sweep import Cell

Verdict = Literal["solved", "partial", "not solved"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Measured:
    """One row per unique reflection, hands together, with any absences that were measured."""

    space_group: str
    cell: Cell
    hkl: I32
    """(n, 3)"""
    intensity: F64
    """NaN where there is none."""
    sigma: F64
    """NaN where it is not known."""
    from_amplitudes: bool = False
    """Such intensities are never negative, and weak ones lean towards their prior."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Body:
    """Atoms that move as one: a model, or a domain of it."""

    name: str
    model: int
    """Which of the job's models it is from. Domains of one model come in equal numbers."""
    xyz: F64
    """(atoms, 3) Å, as in the file."""
    b_factor: F64
    occupancy: F64
    element: U8
    """Atomic numbers. There is no hydrogen."""
    trace: Mask
    """One atom of each residue: Cα, or P of a nucleotide."""
    copies: int | None = None
    """In the asymmetric unit. None leaves it to the search."""
    crystal: tuple[str, Cell] | None = None
    """The space group and cell that the file names, if it is a crystal structure."""
    chain: NDArray[np.str_] | None = None
    """Of each atom."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy:
    """A body in the data's cell: an atom at x in the file lies at `rotation @ x + translation`."""

    body: int
    rotation: F64
    translation: F64
    """Å, in the PDB's orthogonal frame."""
    b_shift: float
    """Å² to add to its atoms, relative to the other copies."""
    tfz: float
    gain: float
    """By how much the log-likelihood gain falls without this copy."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    space_group: str
    copies: tuple[Copy, ...]
    llg: float
    tfz: float
    """The highest of its copies."""
    clashes: float
    """The largest share of a copy's trace atoms that run into other molecules."""


@dataclass(frozen=True, kw_only=True)
class Attempted:
    """One round of the search: the best further copy of a body in one space group."""

    copy: int
    """From 1."""
    body: int
    space_group: str
    rfz: float
    tfz: float
    llg: float
    kept: bool


@dataclass(frozen=True, kw_only=True)
class CellContent:
    """Matthews's estimate for one number of copies of all the models together."""

    copies: int
    coefficient: float
    """Å³ per dalton."""
    solvent: float
    probability: float


@dataclass(frozen=True, eq=False, kw_only=True)
class SearchOutcome:
    verdict: Verdict
    reason: str
    """A sentence that gives the evidence for the verdict."""
    doubts: tuple[str, ...] = ()
    """A code for each cause of the verdict `partial`. The sentence gives the first."""
    solutions: tuple[Solution, ...]
    """The best first. There may be none."""
    space_groups: tuple[str, ...]
    """Those that were searched."""
    rounds: tuple[Attempted, ...]
    content: tuple[CellContent, ...]
    translation: tuple[float, float, float] | None
    """Of translational symmetry, in fractions of the cell."""
    in_place: bool
    """Whether the model fitted where its file has it, under some indexing, without a search."""
    d_min: float
    """Å; of the likelihood."""
    rmsd: tuple[float, ...]
    """Å; the coordinate error of each body that the likelihood suggests."""
