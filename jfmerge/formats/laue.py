"""Telling Laue data, in which each reflection has its own wavelength, from monochromatic data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.file_content import UnusableError

MOST_WAVELENGTHS = 10
"""A column with more values than this does not name the wavelengths of data sets."""
# Relative. A monochromator passes 0.0002, and the narrowest pink beams 0.01.
_MONOCHROMATIC_SPREAD = 0.002


def laue_data(evidence: str) -> UnusableError:
    return UnusableError(f"these are Laue data ({evidence}), not monochromatic rotation data")


def refuse_wavelength_by_row(wavelength: NDArray[Any], frame: NDArray[Any], column: str) -> None:
    """Refuses wavelengths that differ within frames. One value for each frame passes."""
    known = np.isfinite(frame) & np.isfinite(wavelength) & (wavelength > 0)
    wavelength, frame = wavelength[known], frame[known]
    order = np.lexsort((wavelength, frame))
    _, first, count = np.unique(frame[order], return_index=True, return_counts=True)
    shortest, longest = wavelength[order[first]], wavelength[order[first + count - 1]]
    varies = longest > shortest * (1 + _MONOCHROMATIC_SPREAD)
    if count[varies].sum() > count[count > 1].sum() / 2:
        span = f"{wavelength.min():.4g} to {wavelength.max():.4g} Å"
        raise laue_data(f"{column} gives each reflection its own wavelength, from {span}")
