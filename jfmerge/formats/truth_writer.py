"""Write the true intensities of a simulation as a merged MTZ file."""

from pathlib import Path

import gemmi
import numpy as np
from numpy.typing import ArrayLike

from jfmerge.errors import InputError
from jfmerge.records.sweep import Cell


def write_truth_mtz(
    path: str | Path,
    space_group: str,
    cell: Cell,
    hkl: ArrayLike,
    intensity: ArrayLike,
    intensity_plus: ArrayLike,
    intensity_minus: ArrayLike,
) -> None:
    """Write H K L ITRUE ITRUE(+) ITRUE(-), for (n, 3) indices in the CCP4 asymmetric unit."""
    mtz = gemmi.Mtz(with_base=True)
    mtz.title = "True intensities of a simulation"
    mtz.spacegroup = gemmi.SpaceGroup(space_group)
    mtz.add_dataset("truth")
    mtz.set_cell_for_all(gemmi.UnitCell(*cell))
    for label, kind in (("ITRUE", "J"), ("ITRUE(+)", "K"), ("ITRUE(-)", "K")):
        mtz.add_column(label, kind)
    columns = [hkl, intensity, intensity_plus, intensity_minus]
    mtz.set_data(np.column_stack(columns).astype(np.float32))
    mtz.sort()
    try:
        Path(path).write_bytes(mtz.write_to_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
