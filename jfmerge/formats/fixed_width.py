"""What Scalepack's and SHELX's fields can hold: indices in 4 characters, intensities in 8."""

from collections.abc import Iterator, Sequence
from math import floor, log10
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.exported_set import ExportedSet
from jfmerge.formats.number_fields import filled, integers
from jfmerge.records.arrays import U8

LARGEST_INDEX = 999
_WIDTH = 8
# A blank stays between fields, for the programs that split lines instead of counting columns.
_HIGHEST, _LOWEST = 999_999, -99_999
_LEAST_SIGMA = 1e-5
# Below this a negative intensity's four decimals would be coarser than a thousandth of its sigma.
_COMFORTABLE_SIGMA = 0.1


def common_factor(sets: Sequence[ExportedSet]) -> float:
    """1 if the numbers suit the fields, or else the largest power of ten with which they fit."""
    needed, least_sigma = 0.0, np.inf
    for values, sigmas in _pairs(sets):
        highest = max(np.nanmax(values, initial=0), np.nanmax(sigmas, initial=0))
        lowest = np.nanmin(values, initial=0)
        needed = max(needed, float(highest) / _HIGHEST, float(lowest) / _LOWEST)
        least_sigma = min(least_sigma, np.nanmin(sigmas, initial=np.inf))
    if needed == 0 or (needed <= 1 and least_sigma >= _COMFORTABLE_SIGMA):
        return 1.0
    return 10.0 ** floor(-log10(needed))


def coarse_fulls(sets: Sequence[ExportedSet], factor: float) -> int:
    """How many have a sigma so small that rounding can move them by a tenth of it."""
    return sum(int((each.fulls.sigma < 50 * _LEAST_SIGMA / factor).sum()) for each in sets)


def indices_fit(sets: Sequence[ExportedSet]) -> bool:
    tables = (hkl for each in sets for hkl in (each.merged.hkl, each.measured_hkl))
    return all(np.abs(hkl).max(initial=0) <= LARGEST_INDEX for hkl in tables)


def index_fields(hkl: NDArray[Any]) -> list[U8]:
    return [integers(column, 4) for column in hkl.T]


def intensity_fields(values: NDArray[Any], sigmas: NDArray[Any], factor: float) -> list[U8]:
    """What is missing becomes 0 with a sigma of −1, and no sigma is rounded to 0."""
    known = np.isfinite(values)
    scaled = factor * values.astype(np.float64)
    errors = np.maximum(factor * sigmas.astype(np.float64), _LEAST_SIGMA)
    return [filled(np.where(known, scaled, 0), _WIDTH), filled(np.where(known, errors, -1), _WIDTH)]


def _pairs(sets: Sequence[ExportedSet]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    for each in sets:
        yield each.merged.intensity, each.merged.sigma
        yield each.merged.intensity_plus, each.merged.sigma_plus
        yield each.merged.intensity_minus, each.merged.sigma_minus
        yield each.fulls.intensity, each.fulls.sigma
