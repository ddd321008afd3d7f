"""The inputs and results of molecular replacement: atoms, bodies, merged data and solutions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import F64, I32, I64, U8, Mask
from jfmerge.records.sweep import Cell

Strings = NDArray[np.str_]
Origin = Literal["experiment", "prediction", "unknown"]

Verdict = Literal["solved", "partial", "not solved"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Atoms:
    """A model's atoms as columns, in the order of chains and residues. Coordinates are in Å, and B
    factors in Å².
    """

    chain: Strings
    residue_name: Strings
    number: I32
    insertion: Strings
    name: Strings
    element: U8
    """Atomic numbers."""
    xyz: F64
    b_factor: F64
    occupancy: F64

    def __len__(self) -> int:
        return len(self.name)

    def only(self, chosen: Mask | I64) -> "Atoms":
        """Returns the atoms that a mask or an array of positions selects."""
        return Atoms(**{name: column[chosen] for name, column in vars(self).items()})

    @staticmethod
    def joined(parts: Sequence["Atoms"]) -> "Atoms":
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])
        }
        return Atoms(**columns)

    def residues(self) -> I64:
        """Returns each atom's residue, counted from 0 through all chains."""
        return self._runs(self.chain, self.number, self.insertion, self.residue_name)

    def sites(self) -> I64:
        """Returns what `residues` does, but counts alternatives with the same number as one."""
        return self._runs(self.chain, self.number, self.insertion)

    def _runs(self, *labels: NDArray[Any]) -> I64:
        changes = np.any([label[1:] != label[:-1] for label in labels], axis=0)
        return np.concatenate([[0], np.cumsum(changes)])[: len(self)]

    def side_chains(self) -> Mask:
        """Returns which atoms lie beyond the Cβ of an amino acid."""
        residue = self.residues()
        is_amino_acid = np.isin(residue, residue[self.name == "CA"])
        return is_amino_acid & ~np.isin(self.name, ("N", "CA", "C", "O", "CB"))

    def trace(self) -> I64:
        """Returns the position of one atom of each residue: Cα, or P of a nucleotide, or else its
        first atom.
        """
        residue = self.residues()
        usual = ((self.name == "CA") & (self.element == 6)) | (self.name == "P")
        order = np.lexsort([~usual, residue])
        return order[np.unique(residue[order], return_index=True)[1]]

    def structure(
        self,
        space_group: str,
        cell: Cell,
        conformer: Strings | None = None,
        entity_type: NDArray[Any] | None = None,
    ) -> gemmi.Structure:
        """Returns the atoms as a gemmi structure with this space group and cell. Unless each atom's
        conformer and type of entity are given, they are polymers in one conformation.
        """
        structure, model = gemmi.Structure(), gemmi.Model(1)
        structure.cell, structure.spacegroup_hm = gemmi.UnitCell(*cell), _symbol(space_group)
        atom, elements = gemmi.Atom(), {n: gemmi.Element(n) for n in set(self.element.tolist())}
        letters = np.full(len(self), "") if conformer is None else conformer
        columns = (self.name, self.element, self.xyz, self.b_factor, self.occupancy, letters)
        # A list of them all would set off the garbage collector.
        rows = zip(*(column.tolist() for column in columns), strict=True)
        starts = np.unique(self.residues(), return_index=True)[1].tolist()
        for start, stop in zip(starts, [*starts[1:], len(self)], strict=True):
            if start == 0 or self.chain[start] != self.chain[start - 1]:
                chain = model.add_chain(str(self.chain[start]))
            residue = gemmi.Residue()
            residue.name, residue.entity_type = self.residue_name[start], gemmi.EntityType.Polymer
            if entity_type is not None:
                residue.entity_type = entity_type[start]
            residue.seqid = gemmi.SeqId(int(self.number[start]), str(self.insertion[start]) or " ")
            for atom.name, element, xyz, atom.b_iso, atom.occ, letter in islice(rows, stop - start):
                atom.altloc = letter or "\0"
                atom.element, atom.pos = elements[element], gemmi.Position(*xyz)
                residue.add_atom(atom)
            chain.add_residue(residue)
        structure.add_model(model)
        structure.assign_het_flags()
        structure.setup_entities()
        structure.setup_cell_images()
        return structure


def _symbol(space_group: str) -> str:
    """Returns the symbol as the PDB writes it: H 3 2 on hexagonal axes, and R 3 2 on rhombohedral
    ones.
    """
    group = gemmi.SpaceGroup(space_group)
    return "H" + group.hm[1:] if group.ext == "H" else group.hm


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelFile:
    """What is read from a PDB or mmCIF file."""

    name: str
    atoms: Atoms
    """The atoms of the polymers, in one conformation and without hydrogen."""
    origin: Origin
    """Whether the header describes an experiment or a prediction."""
    crystal: tuple[str, Cell] | None
    """The space group and cell, if it is a crystal structure."""
    others: tuple[tuple[int, Atoms], ...] = ()
    """The file's further models, each with its position in the file. `atoms` is at position 0."""


@dataclass(frozen=True, kw_only=True)
class ChainSequence:
    """The sequence of one chain, in capitals. A nucleic acid's U is written as T."""

    letters: str
    is_nucleic: bool
    is_rna: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class AlignedErrors:
    """The predicted aligned errors (PAE) of a predicted model."""

    name: str
    matrix: F64
    """(residues, residues) errors in Å."""
    labels: tuple[tuple[str, int], ...] | None = None
    """The chain and residue number of each row, where the file gives them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Measured:
    """Merged intensities for a search: one row per unique reflection, with Friedel mates averaged.
    Systematic absences are included if they were measured.
    """

    space_group: str
    cell: Cell
    hkl: I32
    """(n, 3) Miller indices."""
    intensity: F64
    """NaN where there is none."""
    sigma: F64
    """NaN where it is not known."""
    from_amplitudes: bool = False
    """Whether the intensities are squared amplitudes. Those are never negative, and weak ones are
    biased towards their prior.
    """
    anomalous: F64 | None = None
    """(F(+) − F(−)) / σ, or NaN where it is not known. None without Friedel mates."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Body:
    """A rigid body: a model, or a domain of one."""

    name: str
    model: int
    """The position of its model among the job's. The domains of one model are placed in equal
    numbers.
    """
    component: int
    """What it stands for in the crystal, counted from 0. Models of one component are alternatives.
    """
    xyz: F64
    """(atoms, 3) coordinates in Å, as in the file."""
    b_factor: F64
    occupancy: F64
    element: U8
    """Atomic numbers. There is no hydrogen."""
    trace: Mask
    """Marks one atom of each residue: Cα, or P of a nucleotide."""
    residue: I64
    """For each atom, the position of its residue among those of the whole search model."""
    chain: Strings
    """The chain name of each atom."""
    side_chain: Mask
    """Marks the atoms of amino acids beyond Cβ."""
    copies: int | None = None
    """The number of copies in the asymmetric unit, or None if the search is to find it."""
    crystal: tuple[str, Cell] | None = None
    """The space group and cell that the file names, if it is a crystal structure."""
    rmsd: float | None = None
    """The coordinate error in Å to expect, if anything is known of it."""
    target_mass: float | None = None
    """The mass in daltons of what it stands for in the crystal, if a sequence gives that."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy:
    """A body placed in the data's cell. An atom at x in the file lies at `rotation @ x +
    translation`.
    """

    body: int
    """Its position in `SearchOutcome.bodies`."""
    model: int
    residues: I64
    """The positions of its residues among those of the search model, without any that were pruned.
    """
    rotation: F64
    translation: F64
    """In Å, in the PDB's orthogonal frame."""
    b_shift: float
    """The B factor in Å² to add to its atoms, relative to the other copies."""
    tfz: float
    gain: float
    """By how much the LLG falls without this copy."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    """Placed copies in one space group, with their log-likelihood gain (LLG)."""

    space_group: str
    copies: tuple[Copy, ...]
    llg: float
    tfz: float
    """The highest translation-function Z score of its copies."""
    clashes: float
    """The largest fraction of any copy's trace atoms that clash with other molecules."""
    free_llg: float | None = None
    """What its weak copies add to the LLG of free reflections after morphing, if that was needed.
    """
    anomalous_peak: float | None = None
    """The highest peak of the anomalous map after that morphing, in σ."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SearchedBody:
    """A body that the search has tried: one that it was given, or a domain that it cut from one."""

    name: str
    model: int
    residues: I64
    """As in `Copy`, but with all of them."""
    expected_llg: float
    """What its first copy should bring if the model has the expected error."""
    rmsd: float
    """Its coordinate error in Å, as estimated from σA."""
    is_used: bool
    """Whether the best solution takes its model in this form: whole, or as domains."""


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    """The best placement of a body in one space group, in one round of the search."""

    copy: int
    """The number of copies in the solution with this one."""
    body: int
    space_group: str
    rfz: float
    tfz: float
    llg: float
    kept: bool


@dataclass(frozen=True, kw_only=True)
class CellContent:
    """The Matthews estimate for one number of copies of all the models together."""

    copies: int
    coefficient: float
    """The Matthews coefficient, in Å³ per dalton."""
    solvent: float
    probability: float


@dataclass(frozen=True, eq=False, kw_only=True)
class SearchOutcome:
    """The result of a search."""

    verdict: Verdict
    reason: str
    """A sentence that gives the evidence for the verdict."""
    doubts: tuple[str, ...] = ()
    """A code for each cause of the verdict `partial`. `reason` describes the first."""
    solutions: tuple[Solution, ...]
    """The solutions, the best first. There may be none."""
    space_groups: tuple[str, ...]
    """The space groups that were searched."""
    rounds: tuple[RoundResult, ...]
    content: tuple[CellContent, ...]
    translation: tuple[float, float, float] | None
    """The fractional tNCS vector, if there is one."""
    in_place: bool
    """Whether the model fitted at the position in its file, under some indexing, so that no search
    was needed.
    """
    d_min: float
    """The resolution limit of the likelihood, in Å."""
    bodies: tuple[SearchedBody, ...]
    unexplained: float | None = None
    """The volume in Å³ of density that no copy explains, or None if the phases cannot show it."""
