"""Detecting a cell that is too large: a centring that the header lacks, or an axis that is a
multiple of the true one.
"""

from collections.abc import Iterator
from itertools import count, product
from math import gcd

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.errors import InputError
from jfmerge.records.arrays import F64, Mask
from jfmerge.symmetry.indices import DENOMINATOR, PACKING
from jfmerge.symmetry.lattice import Lattice, is_whole
from jfmerge.symmetry.normalisation import Normalisation, weighted_sums
from jfmerge.symmetry.sample import LocatedSample, locate_sample, residue_of

_MIN_FULLS = 50
# Limits for an absent class, as fractions of the other reflections' mean intensity. tNCS that is
# not exact leaves more.
_MAX_LEFT = 0.003
_MAX_ERROR = 0.01
# Keeps the weights of the most precise fulls alike.
_LEAST_VARIANCE = 0.1
_MIN_STRONG = 20
# The fraction of strong reflections that a true centring may forbid. A false one forbids half or
# more.
_MAX_FORBIDDEN = 0.1
# A class with less than this fraction of the fulls was not integrated, apart from a few strays.
_MAX_LISTED = 0.01
# Of the rows that a true centring forbids, this fraction or number may be strong: zingers, or the
# spots of another crystal.
_MAX_STRONG, _STRAYS = 0.03, 10
_TRIPLES, _MIN_VOLUMES = 1000, 30
_RESIDUES = np.array(list(product(range(6), repeat=3)))
# The centring translations: one for each way to give a cell two or three lattice points.
_SHIFTS = [
    np.array(shift) / parts
    for parts in (2, 3)
    for shift in product(range(parts), repeat=3)
    if next(filter(None, shift), 0) == 1
]
_FORBIDDEN = np.sign(_RESIDUES @ np.rint(6 * np.array(_SHIFTS)).T % 6)
"""As (residues, shifts), 1 where a centring translation forbids the indices."""


def on_true_lattice(located: LocatedSample) -> LocatedSample:
    """Returns the sample on the lattice of the reflections that are really present.

    The reflections that the true lattice forbids may be listed with no intensity, or not listed at
    all. Raises InputError if the true cell is too far from the input's to be reached by reindexing.
    """
    given = located.lattice
    while (missing := _missing(located, by_sweep=False)[0]).any():
        smaller = _centred(located.lattice, _SHIFTS[missing.argmax()])
        # Reindexing is in 24ths, and the input's own change of axes may need a half.
        if not is_whole(smaller.to_primitive * DENOMINATOR / 2):
            break
        located = locate_sample(located.sample, located.sweeps, smaller)
    if (points := _unlisted_points(located)) > 1:
        ours, theirs = (np.linalg.det(each.to_primitive) for each in (given, located.lattice))
        raise InputError(
            f"the indices are those of a cell with 1/{round(points * ours / theirs)} of the "
            "volume, which is too far from the input's to be changed here; index the data in that "
            "cell"
        )
    return located


def is_broken(strong: int, forbidden: int) -> bool:
    """Returns whether a centring is wrong, given how many of the rows that it forbids
    are strong.
    """
    return strong > max(_MAX_STRONG * forbidden, _STRAYS)


def align_centring(located: LocatedSample) -> F64:
    """Returns the (sweeps, 3, 3) matrices, on the lattice's given axes, that reindex the sweeps
    whose undeclared centring differs from the majority's, as reverse differs from obverse.
    """
    lattice, sweep_ops = located.lattice, np.zeros(located.sweeps, np.int64)
    may_differ = located.sweeps > 1 and len(lattice.holohedry) > 1
    if may_differ and (missing := _missing(located, by_sweep=True)).any():
        kinds, kind = np.unique(missing, axis=0, return_inverse=True)
        votes = np.bincount(kind) * kinds.any(axis=1)
        # In a tie, the first sweep's centring wins.
        wanted = _allowed(kinds[kind[votes[kind].argmax()]])
        for number in np.flatnonzero(votes):
            h, k, l = np.moveaxis(_RESIDUES[_allowed(kinds[number])] @ lattice.rotations, 2, 0)
            fits = wanted[residue_of(h, k, l)].all(axis=1) & (h.shape[1] == wanted.sum())
            sweep_ops[kind == number] = fits.argmax()
    return (lattice.to_primitive @ lattice.rotations @ lattice.given_axes)[sweep_ops]


def centred_lattices(strong: F64, lattice: Lattice, points: int) -> Iterator[Lattice]:
    """Yields the lattices with `points` times as many lattice points that allow these strong
    reflections, the best first.

    `strong` holds (n, 3) indices on the lattice's given axes.
    """
    if points == 1:
        yield lattice
        return
    hkl = strong @ lattice.to_primitive
    whole = np.rint(hkl)
    hkl = whole[np.abs(hkl - whole) @ np.ones(3) < 1e-6]
    if len(hkl) < _MIN_STRONG:
        return
    by_residue = np.bincount(residue_of(*hkl.T.astype(np.int64)), minlength=len(_RESIDUES))
    forbidden = by_residue @ _FORBIDDEN / len(hkl)
    for at in np.argsort(forbidden, kind="stable"):
        parts = round(1 / _SHIFTS[at][_SHIFTS[at] > 0].min())
        if forbidden[at] < _MAX_FORBIDDEN and points % parts == 0:
            yield from centred_lattices(strong, _centred(lattice, _SHIFTS[at]), points // parts)


def _centred(lattice: Lattice, shift: F64) -> Lattice:
    axes = np.eye(3)
    axes[:, np.flatnonzero(shift)[0]] = shift
    return lattice.on_smaller_cell(axes)


def _allowed(shifts: Mask) -> Mask:
    """Returns which residues all of these centring translations allow."""
    return np.asarray(_FORBIDDEN @ shifts == 0)


def _missing(located: LocatedSample, by_sweep: bool) -> Mask:
    """Returns, as (sweeps, shifts), whether the reflections that each centring translation forbids
    are absent. Unless `by_sweep`, the sweeps are tested together, as if they were one.
    """
    fulls, parts = located.fulls, located.sweeps if by_sweep else 1
    key, keys = fulls.residue.astype(np.int32), parts * len(_RESIDUES)
    if by_sweep:
        key += fulls.sweep * len(_RESIDUES)

    def totals(by_key: F64) -> tuple[F64, F64]:
        """Adds up (terms, keys) sums over the forbidden fulls and over the others. Both results are
        (terms, parts, shifts).
        """
        sums = by_key.reshape(-1, parts, len(_RESIDUES))
        return sums @ _FORBIDDEN, sums @ (1 - _FORBIDDEN)

    (listed,), (rest,) = totals(np.bincount(key, minlength=keys).astype(np.float64))
    unlisted = (rest >= _MIN_FULLS) & (listed <= _MAX_LISTED * rest)
    if unlisted.any():
        # With a short axis at low resolution, or a thin wedge, all indices may lie in one plane.
        # That is no evidence.
        hkl = located.primitive_indices(fulls.row)
        products = (hkl[:, i] * hkl[:, j] for i, j in product(range(3), repeat=2))
        moments = totals(np.array([np.bincount(key, each, keys) for each in products]))[1]
        moments = np.moveaxis(moments, 0, -1).reshape(parts, -1, 3, 3)
        unlisted &= (np.linalg.eigvalsh(moments)[..., 0] >= _MIN_FULLS) & _are_varied(hkl)

    with_signal = get_device("cpu").group_by(key[: len(located.with_signal.row)], keys)
    unit = Normalisation(1 / located.expected, np.ones(located.sweeps))
    (forbidden, weights, total, squares), (others, other_weights, other_total, _) = totals(
        weighted_sums(with_signal, located.with_signal, unit, _LEAST_VARIANCE)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        usual = weights * other_total / other_weights
        left, error = total / usual, np.sqrt(squares) / usual
    judged = (np.minimum(forbidden, others) >= _MIN_FULLS) & (other_total > 0)
    return unlisted | (judged & (error < _MAX_ERROR) & (left < _MAX_LEFT + 3 * error))


def _are_varied(hkl: F64) -> bool:
    """Returns whether there are so many different indices that no class can be missing
    by chance.
    """
    return bool(np.count_nonzero(np.diff(np.sort(hkl @ PACKING))) + 1 >= _MIN_FULLS)


def _unlisted_points(located: LocatedSample) -> int:
    """Returns the volume of the cell over that of the smallest cell that gives all the sample's
    indices.
    """
    # The volume that any three indices span is a multiple of the answer, and many such volumes have
    # no other common factor.
    rows = located.fulls.row
    # Steps of the golden section spread the fulls of each triple over the sample.
    step = next(n for n in count(int(0.618 * len(rows))) if gcd(n, len(rows)) == 1)
    # Nearly always a few triples settle it.
    for triples in (_MIN_VOLUMES, _TRIPLES):
        picks = np.arange(3 * min(len(rows) // 3, triples)) * step % max(len(rows), 1)
        spans = located.primitive_indices(rows[picks]).reshape(-1, 3, 3)
        volumes = np.rint(np.linalg.det(spans)).astype(np.int64).tolist()
        if (points := gcd(*volumes)) == 1:
            return 1
    return points if len(set(volumes)) >= _MIN_VOLUMES else 1
