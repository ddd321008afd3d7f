"""Finding sweeps that hold the same observations, by their counting noise.

Two real measurements of a weak reflection differ by their noise, even if they are passes over the
same angles. Two copies of one measurement do not, whatever was done to their scale and indices.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from math import pi
from typing import TypeVar

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.threads import in_threads
from jfmerge.records.arrays import F64, I32, I64, Mask
from jfmerge.records.sweep import Recording, Sweep
from jfmerge.symmetry.holohedry import Holohedry, Subgroup
from jfmerge.symmetry.sample import LocatedSample
from jfmerge.symmetry.weak_pairs import (
    FRAME_SLACK,
    Compared,
    WeakPairs,
    compared_fulls,
    count_pairs,
    frame_ratio,
    likely_partners,
    ranges,
    sortable,
    weak_pairs,
)

Value = TypeVar("Value")

_WEAKEST_PARTS = (1, 4, 16)
_MIN_MATCHES = 12
_MIN_MATES = 50
# Fulls are duplicates if the variance of their differences, over that of independent noise, is
# below these. The first also admits two integrations of the same frames. The second is for fulls
# that cannot be paired one to one. The third allows for sigmas that are four times too large, where
# no symmetry mates can check them.
_MAX_VARIANCE, _MAX_UNPAIRED, _MAX_UNCONFIRMED = 0.5, 0.15, 0.05
# In standard errors: how far below that limit, and how far below chance. The second is high because
# the best of many classes is tested.
_MARGIN, _MIN_SIGNIFICANCE = 2.0, 5.5
# Programs disagree by so many degrees on where a full lies.
_DEGREE_SLACK = 0.3
# Shifts are compared in these parts of a frame.
_STEPS_PER_FRAME = 256
_PAIRS_PER_BATCH = 100_000


@dataclass(frozen=True, eq=False)
class Match:
    """Two sweeps that have observations in common."""

    one: int
    other: int
    shift: float | None
    """Position x in sweep `other` corresponds to x × `frame_ratio` + shift in sweep `one`, in
    frames. It is None if the frames do not correspond.
    """
    significance: float
    """By how many standard errors their intensities are closer than independent noise allows."""
    alone: I64
    """The positions among the located fulls of those, of either sweep, whose index the other sweep
    lacks.
    """


def find_matches(
    located: LocatedSample, frame: I32, sweeps: Sequence[Sweep], group: Subgroup
) -> list[Match]:
    """Returns the pairs of sweeps that have observations in common, the most significant first.

    `frame` has the frame of each of the located fulls, numbered through the job. `group` has the
    rotations that the input claims.
    """
    compared = compared_fulls(located, frame, sweeps)
    if len(partners := likely_partners(compared)) == 0:
        return []
    noise = _noise_of_mates(compared, np.flatnonzero(np.bincount(partners.ravel())), group)
    comparison = _Comparison(
        compared=compared,
        holohedry=located.lattice.holohedry,
        confirmed=np.isfinite(noise),
        partials=np.array([sweep.recording == Recording.PARTIALS for sweep in sweeps]),
        has_geometry=np.array([sweep.geometry is not None for sweep in sweeps]),
    )
    found = _in_batches(comparison.matches, compared, partners, np.fmin(noise, 1))
    return sorted(chain(*found), key=lambda match: -match.significance)


def _in_batches(
    judge: Callable[[I64, WeakPairs], Value], compared: Compared, sweeps: I64, noise: F64
) -> list[Value]:
    """Returns `judge` of some of the (n, 2) pairs of sweeps and their weak pairs, for each batch of
    them. Batches bound the memory, and are judged in parallel.
    """
    most, stride = count_pairs(compared, sweeps)
    edges = get_device("cpu").run_starts(most.cumsum() // _PAIRS_PER_BATCH).tolist()

    def of_batch(own: slice) -> Value:
        return judge(sweeps[own], weak_pairs(compared, sweeps[own], most[own], stride[own], noise))

    return in_threads(of_batch, list(map(slice, edges, edges[1:])))


def _noise_of_mates(compared: Compared, wanted: I64, group: Subgroup) -> F64:
    """Returns for each sweep the factor, at most 1, that corrects its variances. It is NaN if the
    sweep is not wanted or has too few symmetry mates.

    Mates differ by their noise and by other errors, so they can show only that sigmas are too
    large.
    """
    size, noise = compared.rotations, np.full(len(compared.limit), np.nan)
    # The input's symmetry may be wrong, but Friedel's law is not.
    kinds = np.zeros((size, 2))
    kinds[0, 0] = kinds[group, 1] = 1

    def factors(sweeps: I64, pairs: WeakPairs) -> F64:
        key = pairs.sweeps * size + (pairs.relation >> 1)
        count, total = (
            np.bincount(key, term, len(sweeps) * size).reshape(-1, size) @ kinds
            for term in (None, pairs.chance)
        )
        mean = total / np.where(count >= _MIN_MATES, count, np.nan)
        return np.clip(np.fmin(*np.tan(pi / 2 * mean.T) ** 2), 1e-12, 1)

    with_itself = np.stack([wanted, wanted], axis=1)
    noise[wanted] = np.concatenate(_in_batches(factors, compared, with_itself, np.ones(len(noise))))
    return noise


@dataclass(frozen=True, eq=False, kw_only=True)
class _Comparison:
    """The fulls, and for each sweep the facts that decide how it is tested."""

    compared: Compared
    holohedry: Holohedry
    confirmed: Mask
    """Whether symmetry mates have checked its sigmas."""
    partials: Mask
    has_geometry: Mask

    def matches(self, sweeps: I64, pairs: WeakPairs) -> list[Match]:
        """Tests (n, 2) pairs of sweeps, and returns the matches of those that are not
        independent.
        """
        oscillation, (one, other) = self.compared.oscillation[sweeps], sweeps.T
        ratio = np.array([frame_ratio(*each) for each in oscillation.tolist()])
        width = np.where(oscillation[:, 0] == 0, 1, np.abs(oscillation[:, 0]))
        slack = np.maximum(FRAME_SLACK * np.maximum(ratio, 1), _DEGREE_SLACK / width)
        count = np.bincount(pairs.sweeps, minlength=len(sweeps))
        # A plain sum of partials has all the noise of their weighted mean, and more.
        imbalance = np.bincount(pairs.sweeps, pairs.imbalance, len(sweeps)) / np.maximum(count, 1)
        excess = np.minimum(imbalance, 0.5) * (self.partials[one] != self.partials[other])
        # Two real passes over the same angles hardly ever come one as partials and one as fulls.
        trusted = self.confirmed[sweeps].all(axis=1) | (excess > 0)
        framed = self.compared.has_frames[sweeps].all(axis=1)
        # A file without geometry may have lost the frames, the indices as measured, or both.
        complete = framed & self.has_geometry[sweeps].all(axis=1)

        found: dict[int, list[Match]] = {}
        for by_frame, by_index in product((True, False), repeat=2):
            paired = by_frame and by_index
            tested = (count >= _MIN_MATCHES) & (framed | (not by_frame)) & (~complete | paired)
            if not tested.any():
                continue
            most = np.where(trusted, _MAX_VARIANCE if paired else _MAX_UNPAIRED, _MAX_UNCONFIRMED)
            most = excess + (1 - excess) * most
            rows = np.flatnonzero(tested.take(pairs.sweeps))
            members, sizes = _closest_classes(pairs, rows, by_index, slack if by_frame else None)
            for significance, chosen in _close_classes(pairs, members, sizes, most):
                n, position = int(pairs.sweeps[chosen[0]]), self.compared.position
                spans = (
                    np.ptp(position[pairs.a[chosen]]),
                    ratio[n] * np.ptp(position[pairs.b[chosen]]),
                )
                if not by_frame or min(spans) >= max(spans) / 2:
                    at = float(np.median(pairs.shift[chosen])) if by_frame else None
                    operator = int(pairs.relation[chosen[0]]) if by_index else None
                    alone = self._alone(one[n], other[n], operator)
                    match = Match(int(one[n]), int(other[n]), at, significance, alone)
                    found.setdefault(n, []).append(match)

        def merit(match: Match) -> float:
            # Prefer a match whose frames correspond, unless it covers only part of the duplicates.
            return match.significance * (1 if match.shift is None else 1.5)

        return [max(found[n], key=merit) for n in sorted(found)]

    def _alone(self, one: int, other: int, operator: int | None) -> I64:
        """Returns `Match.alone`. Without an operator, any index of the same orbit counts as a
        match.
        """
        fulls, starts = self.compared.fulls, self.compared.starts
        ours, theirs = (np.arange(starts[n], starts[n + 1]) for n in (one, other))
        keys = [fulls.orbit[own].astype(np.int64) << 6 for own in (ours, theirs)]
        if operator is not None:
            place = self.holohedry.product[fulls.place[ours], operator // 2]
            keys[0] += 2 * place + (fulls.friedel[ours] ^ (operator % 2))
            keys[1] += 2 * fulls.place[theirs] + fulls.friedel[theirs]
        lacking = ours[~np.isin(keys[0], keys[1])], theirs[~np.isin(keys[1], keys[0])]
        return fulls.row[np.concatenate(lacking)].astype(np.int64)


def _closest_classes(
    pairs: WeakPairs, rows: I64, by_index: bool, slack: F64 | None
) -> tuple[I64, I64]:
    """Finds, among these rows, up to two classes for each pair of sweeps. Returns the rows of the
    classes, one class after another, and the size of each.

    A class shares an operator if `by_index`, and a shift within its sweeps' `slack` if that is
    given. The first class is the one that is most significantly closer than chance. The second has
    the most close pairs, which is all that a duplicate of very strong data shows until its weakest
    fulls are singled out.
    """
    cpu, sweeps = get_device("cpu"), pairs.sweeps.take(rows)
    key, reach = sweeps << 6 | pairs.relation.take(rows) * by_index, np.zeros(1, np.int64)
    if slack is not None:
        shift = np.rint(_STEPS_PER_FRAME * pairs.shift.take(rows)).astype(np.int64)
        shift -= shift.min()
        span = int(shift.max())
        reach = np.rint(np.minimum(_STEPS_PER_FRAME * slack, span)).astype(np.int64).take(sweeps)
        key = key * (2 * span + 1) + shift
    # The rows are in the order of their sweeps already, so `sweeps` and `reach` stay as they are.
    order = cpu.sort_order(key)
    key, rows = key.take(order), rows.take(order)
    total = np.concatenate([[0], pairs.chance.take(rows).cumsum()])
    # Rows with the same key are at the middle of the same class.
    runs = cpu.run_starts(key)
    middle, reach = key.take(runs[:-1]), reach.take(runs[:-1], mode="clip")
    first = runs.take(middle.searchsorted(middle - reach)).astype(np.int64)
    stop = runs.take(middle.searchsorted(middle + reach, "right"))
    count, starts = stop - first, cpu.run_starts(sweeps.take(runs[:-1]))
    mean, weight = (total.take(stop) - total.take(first)) / count, np.sqrt(count)
    closest, fullest = (_first_largest((level - mean) * weight, starts) for level in (0.5, 1))
    best = np.concatenate([closest, fullest[fullest != closest]])
    return rows.take(ranges(first[best], count[best])), count[best]


def _first_largest(values: F64, starts: I32) -> I64:
    """Returns the position of the first maximum of each segment, given their boundaries."""
    largest = np.maximum.reduceat(values, starts[:-1]).repeat(np.diff(starts))
    found = np.flatnonzero(values == largest)
    return found[found.searchsorted(starts[:-1])]


def _close_classes(
    pairs: WeakPairs, members: I64, sizes: I64, most_variance: F64
) -> Iterator[tuple[float, I64]]:
    """Yields the significance and the rows of each class whose differences are too small for
    independent noise. `most_variance` has the limit for each pair of sweeps.
    """
    cpu, first, number = get_device("cpu"), sizes.cumsum() - sizes, np.arange(len(sizes))
    keys = number.repeat(sizes) << 32 | sortable(pairs.strength.take(members))
    members = members.take(cpu.sort_order(keys))
    # A remaining difference in scale matters least for the weakest fulls.
    tested = sizes // np.array(_WEAKEST_PARTS)[:, None]
    tested *= tested >= _MIN_MATCHES
    rows = members.take(ranges(np.tile(first, len(tested)), tested.ravel()))
    test, chance = np.arange(tested.size).repeat(tested.ravel()), pairs.chance.take(rows)
    a, b = (_nearest(test, side.take(rows), chance, tested.size) for side in (pairs.a, pairs.b))
    # The side with fewer fulls is judged.
    count, total = np.where(a[0] <= b[0], a, b).reshape(2, *tested.shape)
    mean, error = total / np.maximum(count, 1), 1 / np.sqrt(12 * np.maximum(count, 1))
    significance = (0.5 - mean) / error
    limit = 2 / pi * np.arctan(np.sqrt(most_variance[pairs.sweeps[members[first]]]))
    close = (count >= _MIN_MATCHES) & (significance >= _MIN_SIGNIFICANCE)
    best = (significance * (close & (mean + _MARGIN * error < limit))).max(axis=0)
    for n in np.flatnonzero(best):
        yield float(best[n]), members[first[n] : first[n] + sizes[n]]


def _nearest(test: I64, full: I64, chance: F64, tests: int) -> F64:
    """Returns, as (2, tests), the number of different fulls in each test, and the sum of the
    probabilities that the nearest partner of each is so close by chance.
    """
    cpu, keys = get_device("cpu"), test * (int(full.max(initial=0)) + 1) + full
    order = cpu.sort_order(keys)
    starts = cpu.run_starts(keys.take(order))
    least, own = np.minimum.reduceat(chance.take(order), starts[:-1]), test.take(starts[:-1])
    nearest = 1 - (1 - least) ** np.diff(starts)
    return np.array([np.bincount(own, term, tests) for term in (None, nearest)], np.float64)
