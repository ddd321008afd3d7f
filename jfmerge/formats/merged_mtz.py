"""Mean intensities from another program's merged MTZ, to compare with ours."""

from pathlib import Path
from typing import NamedTuple

import gemmi
import numpy as np

from jfmerge.records.arrays import F64, I32


class MergedColumns(NamedTuple):
    hkl: I32
    """(n, 3) in the CCP4 asymmetric unit."""
    intensity: F64
    sigma: F64


def read_merged_intensities(path: Path) -> MergedColumns:
    mtz = gemmi.read_mtz_file(str(path))
    mtz.ensure_asu()
    intensity, sigma = (
        np.array(mtz.column_with_label(label), np.float64) for label in ("IMEAN", "SIGIMEAN")
    )
    return MergedColumns(np.array(mtz.make_miller_array()), intensity, sigma)
