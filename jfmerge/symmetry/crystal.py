"""The one cell and space group that a job merges in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import gemmi
import numpy as np

from jfmerge.errors import InputError
from jfmerge.records.arrays import F64
from jfmerge.records.sweep import Cell, Sweep
from jfmerge.records.sweep_check import is_cell
from jfmerge.symmetry.indices import ASU_CONDITIONS, DENOMINATOR, Symmetry

# Beyond these, two cells are not the same crystal form in the same setting.
_LENGTH_TOLERANCE = 0.05
_ANGLE_TOLERANCE = 3.0
_LATTICE_OBLIQUITY = 3.0


@dataclass(frozen=True)
class Crystal:
    space_group: str
    cell: Cell

    @property
    def symmetry(self) -> Symmetry:
        """The tables that kernels use, in host memory."""
        return _symmetry_tables(self)


def choose_crystal(sweeps: Sequence[Sweep], space_group: str | None, cell: Cell | None) -> Crystal:
    """The input's group and mean cell, unless the user gives them."""
    for sweep in sweeps if cell is None else ():
        _check_cell(sweep.cell, f"the cell of {_label(sweeps, sweep)}")
    if cell is not None:
        _check_cell(cell, "the cell")
    _check_cells_agree(sweeps)
    frames = [sweep.frames for sweep in sweeps]
    given = np.array(cell or np.average([sweep.cell for sweep in sweeps], axis=0, weights=frames))
    group = _find_group(space_group or sweeps[0].space_group, given)
    if space_group is None:
        for sweep in sweeps[1:]:
            other = _find_group(sweep.space_group, given)
            if _rotations_and_centring(other) != _rotations_and_centring(group):
                raise InputError(
                    f"{_label(sweeps, sweeps[0])} is in {group.xhm()} but {_label(sweeps, sweep)} "
                    f"is in {other.xhm()}; choose one with --space-group"
                )
    constrained = _constrain(given, group)
    if not _similar(given, constrained):
        raise InputError(f"the cell {_text(given)} does not fit space group {group.xhm()}")
    a, b, c, alpha, beta, gamma = (round(float(value), 4) for value in constrained)
    return Crystal(group.xhm(), (a, b, c, alpha, beta, gamma))


def _label(sweeps: Sequence[Sweep], sweep: Sweep) -> str:
    number = f"sweep {sweeps.index(sweep) + 1}"
    return f"{number} ({sweep.name})" if sweep.name else number


def _text(cell: Cell | F64) -> str:
    return " ".join(f"{value:.2f}" for value in cell)


def _check_cell(cell: Cell, what: str) -> None:
    if not is_cell(cell):
        raise InputError(f"{what}, {_text(cell)}, is not a possible unit cell")


def _check_cells_agree(sweeps: Sequence[Sweep]) -> None:
    cells = np.array([sweep.cell for sweep in sweeps])
    typical = sweeps[int(np.abs(cells - np.median(cells, axis=0)).sum(axis=1).argmin())]
    for sweep, cell in zip(sweeps, cells, strict=True):
        if not _similar(np.array(typical.cell), cell):
            raise InputError(
                f"the cells disagree: {_label(sweeps, typical)} has {_text(typical.cell)} but "
                f"{_label(sweeps, sweep)} has {_text(cell)}"
            )


def _similar(one: F64, other: F64) -> bool:
    difference = np.abs(one - other)
    lengths_agree = (difference[:3] <= _LENGTH_TOLERANCE * one[:3]).all()
    return bool(lengths_agree and (difference[3:] <= _ANGLE_TOLERANCE).all())


def _find_group(symbol: str, cell: F64) -> gemmi.SpaceGroup:
    # The angles choose between hexagonal and rhombohedral axes where the symbol does not.
    group = gemmi.find_spacegroup_by_name(symbol, cell[3], cell[5]) if symbol.strip("0 ") else None
    if group is None:
        raise InputError(f"{symbol!r} is not a known space group; give one with --space-group")
    return group


def _rotations_and_centring(group: gemmi.SpaceGroup) -> set[str]:
    return {op.triplet() for op in group.operations().derive_symmorphic()}


def _metric(cell: F64) -> F64:
    alpha, beta, gamma = np.cos(np.radians(cell[3:]))
    return np.outer(cell[:3], cell[:3]) * [[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]]


def _constrain(cell: F64, group: gemmi.SpaceGroup) -> F64:
    """The nearest cell that has the group's symmetry."""
    rotations = np.array([op.rot for op in group.operations().sym_ops]) / DENOMINATOR
    metric = (rotations.transpose(0, 2, 1) @ _metric(cell) @ rotations).mean(axis=0)
    lengths = np.sqrt(np.diag(metric))
    cosines = (metric / np.outer(lengths, lengths))[[1, 0, 0], [2, 2, 1]]
    return np.concatenate([lengths, np.degrees(np.arccos(cosines))])


@lru_cache(maxsize=64)
def _symmetry_tables(crystal: Crystal) -> Symmetry:
    group = gemmi.SpaceGroup(crystal.space_group)
    operations = group.operations()
    cell = gemmi.UnitCell(*crystal.cell)
    rotations = np.array([op.rot for op in operations.sym_ops], np.int32) // DENOMINATOR
    lattice = gemmi.find_lattice_symmetry(cell, operations.find_centering(), _LATTICE_OBLIQUITY)
    return Symmetry(
        rotations=rotations,
        translations=np.array([op.tran for op in operations.sym_ops], np.int32),
        centrings=np.array(operations.cen_ops, np.int32),
        to_reference=rotations @ np.array(group.basisop.rot, np.int32),
        asu=ASU_CONDITIONS.index(gemmi.ReciprocalAsu(group).condition_str()),
        lattice_rotations=np.array([op.rot for op in lattice.sym_ops], np.int32),
        reciprocal_axes=np.array(cell.frac.mat),
    )
