"""Undoing M/ISYM, which records how a measured index was moved into the asymmetric unit."""

from collections.abc import Sequence

import gemmi
import numpy as np

from jfmerge.formats.file_content import UnusableError
from jfmerge.records.arrays import I32


def inverse_rotations(operators: Sequence[gemmi.Op]) -> I32:
    """(2 n, 3, 3): a stored index, as a row, times matrix ISYM − 1 is the measured index."""
    inverses = np.array([op.inverse().rot for op in operators], np.int32) // gemmi.Op.DEN
    return np.stack([inverses, -inverses], axis=1).reshape(-1, 3, 3)


def measured_indices(hkl: I32, isym: I32, inverses: I32) -> I32:
    """(n, 3) from the stored indices and ISYM without its M."""
    if (wrong := (isym < 1) | (isym > len(inverses))).any():
        raise UnusableError(
            f"M/ISYM refers to symmetry number {isym[wrong][0]}, "
            f"but the space group has 1 to {len(inverses)}"
        )
    return np.einsum("ni,nij->nj", hkl, inverses.astype(np.int8)[isym - 1])
