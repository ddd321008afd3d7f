"""The axes that each sweep is merged on, and those that a job starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import gemmi
import numpy as np

from jfmerge.errors import InputError
from jfmerge.records.arrays import F64, I32
from jfmerge.records.reference import Reference
from jfmerge.records.sweep import Cell, Sweep
from jfmerge.records.sweep_check import is_cell
from jfmerge.symmetry.axes import axes_for_cell, axes_for_group
from jfmerge.symmetry.basis import (
    as_cell,
    in_24ths,
    is_identity,
    metric_of,
    reindexed_cell,
    reindexed_sweep,
)
from jfmerge.symmetry.crystal import (
    ANGLE_TOLERANCE,
    LENGTH_TOLERANCE,
    Crystal,
    cell_text,
    cells_are_similar,
    choose_crystal,
    crystal_in,
    find_group,
    fits,
    known_group,
    mean_cell,
    rotations_and_centring,
    typical_sweep,
)
from jfmerge.symmetry.indices import DENOMINATOR
from jfmerge.symmetry.lattice import Lattice

# A reference is another crystal, often at another temperature.
_REFERENCE_TOLERANCES = (2 * LENGTH_TOLERANCE, 2 * ANGLE_TOLERANCE)


@dataclass(frozen=True, eq=False)
class Indexing:
    crystal: Crystal
    matrices: I32
    """(sweeps, 3, 3) from the input's indices, in 24ths."""

    def applied_to(self, sweeps: Sequence[Sweep]) -> tuple[Sweep, ...]:
        return tuple(
            reindexed_sweep(sweep, matrix / DENOMINATOR, self.crystal.space_group)
            for sweep, matrix in zip(sweeps, self.matrices, strict=True)
        )

    def scales_like(self, other: "Indexing") -> bool:
        """Whether they differ at most in screw axes."""
        ours, theirs = (rotations_and_centring(each.crystal.group) for each in (self, other))
        return ours == theirs and np.array_equal(self.matrices, other.matrices)


@dataclass(frozen=True, eq=False)
class Start:
    """What is known before any intensity is compared."""

    input_space_group: str
    indexing: Indexing
    sweeps: tuple[Sweep, ...]
    """On the axes of `indexing`, with the cells that count."""

    def lattice(self) -> Lattice:
        """With the cell as measured, since a group that is too high hides which β is obtuse."""
        crystal = self.indexing.crystal
        lattice = Lattice.of(crystal.cell, crystal.group)
        axes = lattice.to_primitive
        return replace(lattice, metric=axes.T @ metric_of(mean_cell(self.sweeps)) @ axes)

    def moved(self, matrices: F64, group: gemmi.SpaceGroup) -> Indexing:
        """`matrices` lead on from the axes of the start."""
        sweeps = _reindexed(self.sweeps, matrices)
        total = in_24ths(self.indexing.matrices / DENOMINATOR @ matrices)
        return Indexing(crystal_in(group, mean_cell(sweeps)), total)


def choose_start(
    sweeps: Sequence[Sweep],
    name: str | None,
    cell: Cell | None,
    reference: Reference | None,
    trust_header: bool,
) -> Start:
    base = typical_sweep(sweeps)
    matrices = np.array([_onto(sweep, base) for sweep in sweeps])
    sweeps = _reindexed(sweeps, matrices)
    header = known_group(base.space_group, base.cell)
    # Checks the cells, whatever the group turns out to be.
    choose_crystal(sweeps, "P 1", cell)
    if cell is not None:
        sweeps = tuple(replace(sweep, cell=cell) for sweep in sweeps)

    group = header or gemmi.SpaceGroup("P 1")
    if reference is not None:
        matrix = axes_of_reference(as_cell(mean_cell(sweeps)), group, reference)
        group = find_group(reference.space_group, reference.cell)
        sweeps, matrices = _reindexed(sweeps, [matrix] * len(sweeps)), matrices @ matrix
    if name is not None:
        group, matrix = _axes_of_name(as_cell(mean_cell(sweeps)), group, name)
        sweeps, matrices = _reindexed(sweeps, [matrix] * len(sweeps)), matrices @ matrix
    if name is None and reference is None:
        group = find_group(base.space_group, as_cell(mean_cell(sweeps)))
        if trust_header:
            choose_crystal(
                [_under(group, *each) for each in zip(sweeps, matrices, strict=True)], None, None
            )
    crystal = choose_crystal(sweeps, group.xhm(), None)
    given = header.xhm() if header else base.space_group
    return Start(given, Indexing(crystal, in_24ths(matrices)), sweeps)


def axes_of_reference(cell: Cell, group: gemmi.SpaceGroup, reference: Reference) -> F64:
    """The matrix from a cell with the group's centring to the reference's cell."""
    lattice, wanted = Lattice.of(cell, group), find_group(reference.space_group, reference.cell)
    axes = axes_for_cell(lattice, reference.cell, wanted, *_REFERENCE_TOLERANCES)
    if axes is not None:
        return lattice.to_primitive @ axes
    # The right cell, integrated with another centring.
    if cells_are_similar(reference.cell, cell):
        return np.eye(3)
    raise InputError(
        f"{reference.name}: no choice of axes turns the cell of the data, {cell_text(cell)} in "
        f"{group.xhm()}, into the reference's, {cell_text(reference.cell)} in {wanted.xhm()}"
    )


def _axes_of_name(cell: Cell, given: gemmi.SpaceGroup, name: str) -> tuple[gemmi.SpaceGroup, F64]:
    group = find_group(name, cell)
    # Hexagonal axes for a rhombohedral group, unless the name or, for R3, the cell says otherwise.
    usual = gemmi.SpaceGroup(name)
    group = usual if name.upper().startswith("H") else group
    if fits(cell, group) and group.centring_type() == given.centring_type():
        return group, np.eye(3)
    lattice = Lattice.of(cell, given)
    for subgroup in lattice.subgroups:
        for axes in axes_for_group(lattice, subgroup, usual):
            return usual, lattice.to_primitive @ axes
    return group, np.eye(3)


def _onto(sweep: Sweep, base: Sweep) -> F64:
    """The identity too where no axes match; the cells are refused later."""
    own, wanted = (known_group(each.space_group, each.cell) for each in (sweep, base))
    if own is None or wanted is None or not (is_cell(sweep.cell) and is_cell(base.cell)):
        return np.eye(3)
    if cells_are_similar(base.cell, sweep.cell) and own.centring_type() == wanted.centring_type():
        return np.eye(3)
    lattice = Lattice.of(sweep.cell, own)
    axes = axes_for_cell(lattice, base.cell, wanted, LENGTH_TOLERANCE, ANGLE_TOLERANCE)
    return np.eye(3) if axes is None else lattice.to_primitive @ axes


def _under(group: gemmi.SpaceGroup, sweep: Sweep, matrix: F64) -> Sweep:
    """A sweep that has been moved to other axes has the same group under another symbol."""
    own = known_group(sweep.space_group, sweep.cell)
    same = own is not None and own.laue_str() == group.laue_str() and not is_identity(matrix)
    return replace(sweep, space_group=group.xhm()) if same else sweep


def _reindexed(sweeps: Sequence[Sweep], matrices: F64 | list[F64]) -> tuple[Sweep, ...]:
    """Only the cells follow."""
    return tuple(
        replace(sweep, cell=reindexed_cell(sweep.cell, matrix), geometry=None)
        for sweep, matrix in zip(sweeps, matrices, strict=True)
    )
