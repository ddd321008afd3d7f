"""The intensities that a PDB or mmCIF model would give."""

from math import pi

import gemmi
import numpy as np

from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.model_file import check_real
from jfmerge.formats.sweep_checks import checked_cell, checked_group
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I32
from jfmerge.records.sweep import Cell

_TOO_SMALL = "the model's cell is too small to hold a crystal"
_USUAL_D_MIN = 3.0
_FINEST_D_MIN = 0.8
_ENOUGH_REFLECTIONS = 2000
# Bounds the memory for a virus's cell. The grid has three points to d_min.
_MOST_GRID_POINTS = 3e7
# Typical of proteins: Fokine & Urzhumtsev (2002), Acta Cryst. D58, 1387.
_K_SOLVENT, _B_SOLVENT = 0.35, 46.0


def model_crystal(structure: gemmi.Structure) -> tuple[gemmi.SpaceGroup, Cell]:
    if len(structure) == 0 or structure[0].count_atom_sites() == 0:
        raise UnusableError("the model has no atoms")
    if max(structure.cell.parameters[:3]) <= 1:
        raise UnusableError(
            "the model has no unit cell, or the 1 Å cell of a predicted, NMR or cryo-EM model; "
            "a reference must be a structure of the same crystal form"
        )
    cell = checked_cell(structure.cell.parameters)
    if not structure.spacegroup_hm:
        raise UnusableError("the model has no space group")
    group = checked_group(structure.spacegroup_hm, cell)
    structure.spacegroup_hm = group.xhm()
    return group, cell


def model_intensities(structure: gemmi.Structure, group: gemmi.SpaceGroup) -> tuple[I32, F64]:
    """Indices in the CCP4 asymmetric unit, and |F|² of the first model with bulk solvent."""
    copies = 1 + sum(not operator.given for operator in structure.ncs)
    limits.ATOMS.check(copies * sum(model.count_atom_sites() for model in structure))
    # Merging the copies' atoms would search among coordinates that are not checked yet.
    structure.expand_ncs(gemmi.HowToNameCopiedChain.Dup, merge_dist=0)
    atoms = np.array([(*site.atom.pos.tolist(), site.atom.b_iso) for site in structure[0].all()])
    check_real(atoms[:, :3], atoms[:, 3])
    model, d_min = structure[0], _d_min(structure.cell.volume, len(group.operations()))
    density = gemmi.DensityCalculatorX()
    density.d_min = d_min
    density.set_refmac_compatible_blur(model)
    density.set_grid_cell_and_spacegroup(structure)
    density.put_model_density_on_grid(model)
    hkl = np.array(gemmi.make_miller_array(structure.cell, group, d_min), np.int32)
    if len(hkl) == 0:
        raise UnusableError(_TOO_SMALL)
    quarter_s2 = structure.cell.calculate_1_d2_array(hkl).astype(np.float64) / 4
    f_atoms = gemmi.transform_map_to_f_phi(density.grid).get_value_by_hkl(hkl, unblur=density.blur)
    try:
        gemmi.SolventMasker(gemmi.AtomicRadiiSet.Cctbx).put_mask_on_float_grid(density.grid, model)
    except RuntimeError as error:
        raise UnusableError(_TOO_SMALL) from error
    f_mask = gemmi.transform_map_to_f_phi(density.grid).get_value_by_hkl(hkl)
    intensity = np.abs(f_atoms + _K_SOLVENT * np.exp(-_B_SOLVENT * quarter_s2) * f_mask) ** 2
    if not (np.isfinite(intensity).all() and f_atoms.any()):
        raise UnusableError("the model does not scatter: check its coordinates and occupancies")
    return hkl, intensity


def _d_min(volume: float, operators: int) -> float:
    for_enough = (2 * pi / 3 * volume / operators / _ENOUGH_REFLECTIONS) ** (1 / 3)
    affordable = 3 * (volume / _MOST_GRID_POINTS) ** (1 / 3)
    return max(min(_USUAL_D_MIN, for_enough), _FINEST_D_MIN, affordable)
