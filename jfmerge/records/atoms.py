"""A model's atoms as columns, and what its file says of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import F64, I32, I64, U8, Mask
from jfmerge.records.sweep import Cell

Words = NDArray[np.str_]
Origin = Literal["experiment", "prediction", "unknown"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Atoms:
    """In the order of chains and residues."""

    chain: Words
    residue_name: Words
    number: I32
    insertion: Words
    name: Words
    element: U8
    """Atomic numbers."""
    xyz: F64
    b_factor: F64
    occupancy: F64

    def __len__(self) -> int:
        return len(self.name)

    def only(self, chosen: Mask | I64) -> "Atoms":
        return Atoms(**{name: column[chosen] for name, column in vars(self).items()})

    @staticmethod
    def joined(parts: Sequence["Atoms"]) -> "Atoms":
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])
        }
        return Atoms(**columns)

    def residues(self) -> I64:
        """Each atom's residue, counted from 0 through all chains."""
        labels = (self.chain, self.number, self.insertion, self.residue_name)
        changes = np.any([label[1:] != label[:-1] for label in labels], axis=0)
        return np.concatenate([[0], np.cumsum(changes)])[: len(self)]

    def trace(self) -> I64:
        """One atom of each residue: Cα, or P of a nucleotide, or else its first."""
        residue = self.residues()
        usual = ((self.name == "CA") & (self.element == 6)) | (self.name == "P")
        order = np.lexsort([~usual, residue])
        return order[np.unique(residue[order], return_index=True)[1]]

    def structure(self, space_group: str, cell: Cell) -> gemmi.Structure:
        structure, model = gemmi.Structure(), gemmi.Model(1)
        structure.cell, structure.spacegroup_hm = gemmi.UnitCell(*cell), _symbol(space_group)
        atom, elements = gemmi.Atom(), {n: gemmi.Element(n) for n in set(self.element.tolist())}
        columns = (self.name, self.element, self.xyz, self.b_factor, self.occupancy)
        rows = list(zip(*(column.tolist() for column in columns), strict=True))
        starts = np.unique(self.residues(), return_index=True)[1].tolist()
        for start, stop in zip(starts, [*starts[1:], len(self)], strict=True):
            if start == 0 or self.chain[start] != self.chain[start - 1]:
                chain = model.add_chain(str(self.chain[start]))
            residue = gemmi.Residue()
            residue.name, residue.entity_type = self.residue_name[start], gemmi.EntityType.Polymer
            residue.seqid = gemmi.SeqId(int(self.number[start]), str(self.insertion[start]))
            for atom.name, element, xyz, atom.b_iso, atom.occ in rows[start:stop]:
                atom.element, atom.pos = elements[element], gemmi.Position(*xyz)
                residue.add_atom(atom)
            chain.add_residue(residue)
        structure.add_model(model)
        structure.assign_het_flags()
        structure.setup_entities()
        structure.setup_cell_images()
        return structure


def _symbol(space_group: str) -> str:
    """As the PDB writes it: H 3 2 on hexagonal axes, and R 3 2 on rhombohedral ones."""
    group = gemmi.SpaceGroup(space_group)
    return "H" + group.hm[1:] if group.ext == "H" else group.hm


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelFile:
    name: str
    atoms: Atoms
    """Of the polymers, in one conformation and without hydrogen."""
    origin: Origin
    """According to its header."""
    crystal: tuple[str, Cell] | None


@dataclass(frozen=True, eq=False, kw_only=True)
class AlignedErrors:
    """A prediction's PAE."""

    name: str
    matrix: F64
    """Å."""
    labels: tuple[tuple[str, int], ...] | None = None
    """The chain and residue number of each row, where the file gives them."""
