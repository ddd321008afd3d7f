"""The pairs of weak fulls that two sweeps have in one orbit, from which `duplicates` judges whether
their noise is independent.
"""

from collections.abc import Sequence
from math import erf, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.records.arrays import F64, I32, I64, U8
from jfmerge.records.sweep import Sweep, frame_offsets
from jfmerge.symmetry.sample import LocatedSample, SortedFulls

FRAME_SLACK = 2.0
"""Programs disagree by so much on which frame a full belongs to."""
# Without angles, so few frame numbers may be only batch numbers, as in a SHELX file.
_FEW_FRAMES = 20
# A full is weak below this I/σ, or in strong data below this part of its sweep's mean.
_WEAK = 5.0
_WEAK_PART = 0.6
# Two spots without a photon are equal too, so pairs below this I/σ say nothing.
_EMPTY = 0.7
_NEIGHBOURS = 4
_MIN_VOTES = 5
_PARTNERS = 3
_MAX_PAIRS = 400_000
# The bits of a vote below those of its sweeps, and below those of its operator.
_OPERATOR_AND_SHIFT, _SHIFT = 26, 20


class Compared(NamedTuple):
    """The fulls of general reflections, sorted by sweep and orbit, and what kernels need to know of
    the sweeps and the lattice.
    """

    fulls: SortedFulls
    """Here `row` is the position among the fulls of the located sample."""
    position: F64
    """For each full, the frames from the start of its sweep."""
    weak: U8
    starts: I64
    """The (sweeps + 1,) boundaries of the sweeps in `fulls`."""
    limit: F64
    """For each sweep, the I/σ below which a full is weak."""
    oscillation: F64
    has_frames: U8
    rotations: int
    quotient: I64


class WeakPairs(NamedTuple):
    """Every two weak fulls of one orbit, for several pairs of sweeps."""

    sweeps: I64
    """The position of their pair of sweeps in the list of such pairs."""
    a: I64
    b: I64
    relation: I64
    """Their operator: twice the rotation from one index to the other, plus 1 for an inversion."""
    shift: F64
    """The position of full a less that of full b, in frames of the first sweep."""
    strength: F64
    """I/σ of their weighted mean."""
    chance: F64
    """The probability that independent noise gives a smaller difference.

    For independent noise this is uniform from 0 to 1. If the differences are s times as large, its
    mean is (2/π) atan s.
    """
    imbalance: F64
    """The difference of their variances over their sum, without its sign."""


def frame_ratio(one: float, other: float) -> float:
    """Returns the second oscillation over the first, or 1 if either is unknown."""
    return abs(other / one) if one != 0.0 and other != 0.0 else 1.0


def has_frames(sweep: Sweep) -> bool:
    """Returns whether a sweep's frame numbers are real frames, by which fulls can be paired."""
    return sweep.frames > (1 if sweep.oscillation else _FEW_FRAMES)


def compared_fulls(located: LocatedSample, frame: I32, sweeps: Sequence[Sweep]) -> Compared:
    """Returns the fulls that can show a copy. `frame` has the frame of each of the located fulls,
    numbered through the job.
    """
    cpu, fulls, holohedry = get_device("cpu"), located.fulls, located.lattice.holohedry
    rows = cpu.where(located.general.take(fulls.orbit) & (fulls.v0 > 0))
    rows = cpu.gather(rows, cpu.sort_order(cpu.gather(fulls.sweep, rows).astype(np.int64)))
    fulls = cpu.take(fulls._replace(row=frame), rows)
    starts = fulls.sweep.searchsorted(np.arange(len(sweeps) + 1, dtype=np.int32))
    counts = np.diff(starts)
    strength = fulls.intensity / np.sqrt(fulls.v0 + fulls.v1 * np.maximum(fulls.intensity, 0))
    mean = np.bincount(fulls.sweep, strength, len(sweeps)) / np.maximum(counts, 1)
    limit = np.maximum(_WEAK, _WEAK_PART * mean)
    return Compared(
        fulls=fulls._replace(row=rows),
        position=fulls.row - (frame_offsets(sweeps)[:-1] - 0.5).repeat(counts),
        weak=(strength < limit.repeat(counts)).view(np.uint8),
        starts=starts,
        limit=limit,
        oscillation=np.array([sweep.oscillation for sweep in sweeps], np.float64),
        has_frames=np.array(list(map(has_frames, sweeps)), np.uint8),
        rotations=len(holohedry),
        quotient=holohedry.quotient.ravel(),
    )


def likely_partners(compared: Compared) -> I64:
    """Returns, as (n, 2), a few likely partners for each sweep, so that not every two sweeps have
    to be tested.

    Fulls of one orbit with nearly the same intensity vote for their two sweeps, the operator
    between them and the shift of their frames. Only for a duplicate do the votes all agree.
    """
    cpu, fulls, count = get_device("cpu"), compared.fulls, len(compared.limit)
    weak = cpu.where(compared.weak)
    orbit, intensity = cpu.gather(fulls.orbit, weak), cpu.gather(fulls.intensity, weak)
    weak = cpu.gather(weak, cpu.sort_order(orbit.astype(np.int64) << 32 | sortable(intensity)))
    keys = np.empty(_NEIGHBOURS * len(weak), np.int64)
    _vote(cpu, len(weak), compared, weak, keys)
    keys.sort()
    keys = keys[keys.searchsorted(0) :]
    starts = cpu.run_starts(keys)
    votes = np.diff(starts)
    enough = np.flatnonzero(votes >= _MIN_VOTES)
    ranked = keys[starts[enough[np.argsort(-votes[enough], kind="stable")]]] >> _OPERATOR_AND_SHIFT
    ranked = ranked[np.sort(np.unique(ranked, return_index=True)[1])]
    # A pair is kept if it is among the first few of either of its sweeps.
    sweeps = np.stack(np.divmod(ranked, count), axis=1).ravel()
    order, among_first = cpu.sort_order(sweeps), np.ones(len(sweeps), bool)
    among_first[order[_PARTNERS:]] = sweeps[order[_PARTNERS:]] != sweeps[order[:-_PARTNERS]]
    return sweeps.reshape(-1, 2)[among_first[::2] | among_first[1::2]]


def sortable(values: F64) -> I64:
    """Returns keys of 32 bits that are in the order of the values, in single precision."""
    bits = values.astype(np.float32).view(np.int32).astype(np.int64)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) + (1 << 31)


def count_pairs(compared: Compared, sweeps: I64) -> tuple[I64, I64]:
    """For (n, 2) pairs of sweeps, returns the most weak pairs that each can have, and the stride in
    orbits that keeps this number within bounds.
    """
    cpu, stride, most = (
        get_device("cpu"),
        np.ones(len(sweeps), np.int64),
        np.empty_like(sweeps[:, 0]),
    )
    unused = np.empty(0, np.int64), np.empty(0), cpu.empty_record(WeakPairs, 0)
    _pair_fulls(cpu, len(sweeps), compared, sweeps.ravel(), stride, *unused, most)
    if (stride := 1 + most // _MAX_PAIRS).max(initial=1) > 1:
        _pair_fulls(cpu, len(sweeps), compared, sweeps.ravel(), stride, *unused, most)
    return most, stride


def weak_pairs(compared: Compared, sweeps: I64, most: I64, stride: I64, noise: F64) -> WeakPairs:
    """Returns the weak pairs of (n, 2) pairs of sweeps, given what `count_pairs` returns for them.

    `noise` has a factor for the variances of each sweep of the job. A sweep can be paired with
    itself.
    """
    cpu, first, found = get_device("cpu"), most.cumsum() - most, np.empty_like(most)
    pairs = cpu.empty_record(WeakPairs, int(most.sum()))
    _pair_fulls(cpu, len(sweeps), compared, sweeps.ravel(), stride, first, noise, pairs, found)
    rows = ranges(first, found)
    return WeakPairs._make(column.take(rows) for column in pairs)


def ranges(first: I64, counts: I64) -> I64:
    """Returns the joined ranges of whole numbers that begin at `first` and have these lengths."""
    return np.arange(counts.sum()) + (first + counts - counts.cumsum()).repeat(counts)


def _operator(compared: Compared, a: int, b: int) -> int:
    at = int(compared.fulls.place[a]) * compared.rotations + int(compared.fulls.place[b])
    inverts = int(compared.fulls.friedel[a]) ^ int(compared.fulls.friedel[b])
    return 2 * int(compared.quotient[at]) + inverts


@ItemKernel
def _vote(n: int, compared: Compared, weak: I32, keys: I64) -> None:
    for lag in range(_NEIGHBOURS):
        key = -1
        # The fulls are sorted by sweep.
        first, second = int(weak[n]), int(weak[n + 1 + lag if n + 1 + lag < weak.size else n])
        a, b = min(first, second), max(first, second)
        one, other = int(compared.fulls.sweep[a]), int(compared.fulls.sweep[b])
        if compared.fulls.orbit[a] == compared.fulls.orbit[b] and one != other:
            step = 0
            if compared.has_frames[one] != 0 and compared.has_frames[other] != 0:
                ratio = frame_ratio(compared.oscillation[one], compared.oscillation[other])
                shift = float(compared.position[a]) - ratio * float(compared.position[b])
                step = int(shift / (2.0 * FRAME_SLACK * max(ratio, 1.0)) + (1 << _SHIFT))
            key = (one * compared.limit.size + other) << _OPERATOR_AND_SHIFT
            key += (_operator(compared, a, b) << _SHIFT) + (step & ((1 << _SHIFT) - 1))
        keys[_NEIGHBOURS * n + lag] = key


@LongItemKernel
def _pair_fulls(
    n: int,
    compared: Compared,
    sweeps: I64,
    stride: I64,
    first: I64,
    noise: F64,
    pairs: WeakPairs,
    found: I64,
) -> None:
    """Writes the weak pairs of two sweeps from row `first` on, and counts them. If `first` is
    empty, it counts all pairs, weak or not.
    """
    one, other, count = int(sweeps[2 * n]), int(sweeps[2 * n + 1]), 0
    orbit, every = compared.fulls.orbit, int(stride[n])
    a, stop = int(compared.starts[one]), int(compared.starts[one + 1])
    b, end = int(compared.starts[other]), int(compared.starts[other + 1])
    while a < stop and b < end:
        ours, theirs = int(orbit[a]), int(orbit[b])
        if ours == theirs and (every == 1 or ours % every == 0):
            mate = a + 1 if one == other else b
            while mate < end and orbit[mate] == ours:
                if first.size == 0:
                    count += 1
                elif _write_if_weak(compared, a, mate, noise, pairs, int(first[n]) + count):
                    pairs.sweeps[int(first[n]) + count] = n
                    count += 1
                mate += 1
        a += 1 if ours <= theirs else 0
        b += 1 if ours > theirs else 0
    found[n] = count


def _write_if_weak(
    compared: Compared, a: int, b: int, noise: F64, pairs: WeakPairs, row: int
) -> bool:
    fulls = compared.fulls
    one, other = int(fulls.sweep[a]), int(fulls.sweep[b])
    x, y = float(fulls.intensity[a]), float(fulls.intensity[b])
    mean = max(x + y, 0.0) / 2.0
    ours, theirs = fulls.v0[a] + fulls.v1[a] * mean, fulls.v0[b] + fulls.v1[b] * mean
    # Select by the weighted mean, which is independent of the difference.
    total = x * theirs + y * ours
    square = total * total / (ours * theirs * (ours + theirs))
    limit = (
        compared.limit[one] * compared.limit[one] + compared.limit[other] * compared.limit[other]
    )
    weak = square > _EMPTY * _EMPTY and square < limit
    if weak:
        ours *= noise[one]
        theirs *= noise[other]
        ratio = frame_ratio(compared.oscillation[one], compared.oscillation[other])
        pairs.a[row] = a
        pairs.b[row] = b
        pairs.relation[row] = _operator(compared, a, b)
        pairs.shift[row] = compared.position[a] - ratio * compared.position[b]
        pairs.strength[row] = sqrt(square)
        pairs.chance[row] = erf(abs(x - y) / sqrt(2.0 * (ours + theirs)))
        pairs.imbalance[row] = abs(ours - theirs) / (ours + theirs)
    return weak
