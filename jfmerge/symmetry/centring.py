"""Centring that the input's cell has and its header lacks."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from jfmerge.records.arrays import F64, Mask
from jfmerge.symmetry.basis import is_whole
from jfmerge.symmetry.indices import DENOMINATOR
from jfmerge.symmetry.lattice import Lattice
from jfmerge.symmetry.sample import Sample, with_signal

_LEAST_FULLS = 50
# As parts of the other reflections' mean. Translational symmetry that is not exact leaves more.
_MOST_LEFT = 0.003
_MOST_ERROR = 0.01
_LEAST_STRONG = 20
# Of the strong reflections. A centring that is not there forbids half of them or more.
_MOST_FORBIDDEN = 0.1
_RESIDUES = np.array(list(product(range(6), repeat=3)))
_SHIFTS = [
    np.array(shift) / parts
    for parts in (2, 3)
    for shift in product(range(parts), repeat=3)
    if next(filter(None, shift), 0) == 1
]


def true_lattice(sample: Sample, lattice: Lattice) -> Lattice:
    """That of the reflections which are there. `sample` is on the lattice's given axes."""
    while (shift := _missing_shift(on_primitive_axes(sample, lattice), lattice)) is not None:
        smaller = _centred(lattice, shift)
        # Reindexing is in 24ths, and the input's own change of axes may need a half.
        if not is_whole(smaller.to_primitive * DENOMINATOR / 2):
            break
        lattice = smaller
    return lattice


def obeyed_lattices(strong: F64, lattice: Lattice, points: int) -> Iterator[Lattice]:
    """Those with `points` times as many lattice points that allow these indices, the best first.

    `strong` is on the lattice's given axes.
    """
    if points == 1:
        yield lattice
        return
    hkl = strong @ lattice.to_primitive
    hkl = hkl[~_is_fraction(hkl).any(axis=1)]
    if len(hkl) < _LEAST_STRONG:
        return
    forbidden = [_is_fraction(hkl @ shift).mean() for shift in _SHIFTS]
    for at in np.argsort(forbidden, kind="stable"):
        parts = round(1 / _SHIFTS[at][_SHIFTS[at] > 0].min())
        if forbidden[at] < _MOST_FORBIDDEN and points % parts == 0:
            yield from obeyed_lattices(strong, _centred(lattice, _SHIFTS[at]), points // parts)


def on_primitive_axes(sample: Sample, lattice: Lattice) -> Sample:
    hkl = sample.hkl @ lattice.to_primitive
    whole = np.rint(hkl)
    return sample._replace(hkl=whole).where(np.abs(hkl - whole) @ np.ones(3) < 1e-6)


def _centred(lattice: Lattice, shift: F64) -> Lattice:
    axes = np.eye(3)
    axes[:, np.flatnonzero(shift)[0]] = shift
    return lattice.on_smaller_cell(axes)


def _is_fraction(values: F64) -> Mask:
    return np.abs(values - np.rint(values)) > 0.1


def _missing_shift(sample: Sample, lattice: Lattice) -> F64 | None:
    sample, expected = with_signal(sample, lattice)
    value, noise = sample.over(expected)
    weight = 1 / (0.1 + noise)
    residue = (sample.hkl.astype(np.int64) % 6) @ [36, 6, 1]
    terms = (np.ones(len(value)), weight, weight * value, (weight * value) ** 2)
    sums = np.array([np.bincount(residue, term, len(_RESIDUES)) for term in terms])
    for shift in _SHIFTS:
        forbidden = _is_fraction(_RESIDUES @ shift)
        count, weights, total, squares = sums @ forbidden
        others, other_weights, other_total, _ = sums @ ~forbidden
        if min(count, others) >= _LEAST_FULLS and other_total > 0:
            unit = weights * other_total / other_weights
            left, error = total / unit, np.sqrt(squares) / unit
            if error < _MOST_ERROR and left < _MOST_LEFT + 3 * error:
                return shift
    return None
