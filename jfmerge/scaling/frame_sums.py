"""The passes over the partials that `frame_scales.py` makes, and the copy that they read.

The copy has only the partials that take part in the fit, each as an estimate x = counts × c / p of
its whole reflection. For a frame scale G and a mean intensity M it expects F = G M, with variance

  v0 + v1 F + (0.05 F)² + (0.05 F)² (1 − p) / p

The first two terms count photons. The others are errors that no frame scale explains: a relative
error of the partial, and one of its partiality p.
"""

from dataclasses import dataclass
from math import isfinite, nan, sqrt
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import Blocks, declares, row_bytes, total
from jfmerge.compute.device import Device, Grouping
from jfmerge.compute.kernel import ItemKernel, SumKernel, value_or
from jfmerge.merging.rejection_codes import KEPT
from jfmerge.merging.unique_reflections import is_held_out
from jfmerge.records.arrays import F32, F64, I32, U8
from jfmerge.records.rows import ON_ICE_RING
from jfmerge.scaling.photons import FrameBlock, Photons
from jfmerge.scaling.unique_index import (
    UniqueIndex,
    UniqueRows,
    add_by_unique,
    events_by_unique,
    join_blocks,
    joined,
    pair_sums,
    positions_in_index,
    sorting_bytes,
)
from jfmerge.symmetry.indices import hash_index

# Below this a partial says more about the rocking model's tails than about its frame.
_MIN_PARTIALITY = 0.02
_RELATIVE_ERROR = 0.05
_HUBER_LIMIT = 2.0
_MIN_MEAN_STRENGTH = 2.0
# A few lost spots must not make a whole frame look erratic.
_MAX_DEVIATION = 0.6
# A spike, such as a zinger or a spot in a shadow, is off by this factor and by this many sigmas.
_SPIKE_FACTOR = 2.0
_SPIKE_SIGMAS = 6.0


class _Estimates(NamedTuple):
    """The partials that are fitted, event by event."""

    frame: I32
    unique: I32
    """Its position in the job's `UniqueIndex`."""
    intensity: F32
    v0: F32
    v1: F32
    partiality: F32


@dataclass(frozen=True, eq=False)
class _FittedBlock:
    device: Device
    estimates: _Estimates
    starts: I32
    """(events + 1,) where each event begins in `estimates`."""
    events: UniqueRows
    by_frame: Grouping


class _Reference(NamedTuple):
    """One row per unique reflection of the job."""

    mean: F32
    """NaN where it is not known."""
    freedom: F32
    """The share of an event's error that the mean does not absorb; 0 if it is not to be used."""


class Agreement(NamedTuple):
    """Sums by frame that tell how well the partials fit."""

    usual: F64
    spikes: F64
    """(7, frames) each: Σ p times 1, x, M, x², M² and x M, and the number of strong partials."""
    deviation: F64
    informative: F64
    """The numerator and the denominator of the mean relative error."""


class FrameSums:
    """The fitted partials of a job, with the latest means of their unique reflections."""

    def __init__(self, blocks: Blocks[FrameBlock], frames: int, held_out: int) -> None:
        """The unique reflections of the fold `held_out` take no part in the sums by frame."""
        own = blocks.map(_own_uniques)
        self._index = own.gathered().map(_unique_index)
        index = self._index.for_all(len(blocks))
        self._blocks = blocks.map(_fitted_partials, own.each(), index, frames)
        self._held_out = held_out
        self._reference: Any = _Reference(*np.empty((2, 0), np.float32))

    def update_means(self, scale: F64) -> None:
        parts = self._blocks.map(_mean_sums, scale, self._reference).gathered()
        means = self._index.map(_joined_means, parts.each(), self._held_out)
        self._reference = means.for_all(len(self._blocks))

    def scale_sums(self, scale: F64) -> F64:
        """Returns the (6, frames) sums for `smoothing.frame_estimates`."""
        return total(self._blocks, _scale_sums, scale, self._reference)

    def agreement(self, scale: F64) -> Agreement:
        sums = total(self._blocks, _agreement_sums, scale, self._reference)
        return Agreement(sums[:7], sums[7:14], sums[14], sums[15])


# The copy.


class _OwnUniques(NamedTuple):
    device: Device
    uniques: UniqueRows
    events: I32


@declares(lambda block: sorting_bytes(block.device, len(block.starts)))
def _own_uniques(block: FrameBlock) -> _OwnUniques:
    found = events_by_unique(block.device, block.events.unique_key)
    return _OwnUniques(block.device, found, found.starts[1:] - found.starts[:-1])


@declares(lambda own: sorting_bytes(own[0].device, sum(len(each.events) for each in own)))
def _unique_index(own: list[_OwnUniques]) -> UniqueIndex:
    keys = [each.uniques.keys for each in own]
    return join_blocks(own[0].device, keys, [each.events for each in own])


def _copy_bytes(block: FrameBlock, *_: Any) -> int:
    per_row = row_bytes(_Estimates) + block.device.group_bytes
    return len(block.photons.frame) * per_row + 16 * len(block.starts)


@declares(_copy_bytes)
def _fitted_partials(
    block: FrameBlock, own: _OwnUniques, index: UniqueIndex, frames: int
) -> _FittedBlock:
    device, events = block.device, len(block.starts) - 1
    unique, counts = positions_in_index(index, own.uniques, events), device.empty(events, np.int32)
    _count_fitted(device, events, block.starts, block.photons, block.events.flags, unique, counts)
    starts = device.cumsum(counts)
    estimates = device.empty_record(_Estimates, int(starts[-1]))
    _copy_fitted(device, events, block.starts, block.photons, unique, starts, estimates)
    by_frame = device.group_by(estimates.frame, frames)
    return _FittedBlock(device, estimates, starts, own.uniques, by_frame)


def _is_fitted(photons: Photons, at: int) -> bool:
    return (photons.rejection[at] == KEPT) & (float(photons.partiality[at]) > _MIN_PARTIALITY)


@ItemKernel
def _count_fitted(
    event: int, starts: I32, photons: Photons, flags: U8, unique: I32, counts: I32
) -> None:
    count = 0
    if unique[event] >= 0 and (flags[event] & ON_ICE_RING) == 0:
        for at in range(int(starts[event]), int(starts[event + 1])):
            count += int(_is_fitted(photons, at))
    counts[event] = count


@ItemKernel
def _copy_fitted(
    event: int, starts: I32, photons: Photons, unique: I32, places: I32, out: _Estimates
) -> None:
    at, place = int(starts[event]), int(places[event])
    while place < places[event + 1]:
        per_count = photons.correction[at] / max(float(photons.partiality[at]), _MIN_PARTIALITY)
        out.frame[place] = photons.frame[at]
        out.unique[place] = unique[event]
        out.intensity[place] = photons.counts[at] * per_count
        out.v0[place] = photons.background_variance[at] * per_count * per_count
        out.v1[place] = per_count
        out.partiality[place] = photons.partiality[at]
        # The next partial overwrites one that is not fitted, which is faster than a branch.
        place += int(_is_fitted(photons, at))
        at += 1


# The weights.


def _weights(block: _FittedBlock, scale: F64, mean: F32) -> F32:
    """Returns the inverse expected variances, lowered by Huber's loss far from the expected."""
    device, estimates = block.device, block.estimates
    values = device.empty(len(estimates.frame), np.float32)
    # Apart from the look-ups, the arithmetic is compiled to vector instructions.
    _look_up_expected(device, len(values), estimates, scale, mean, values)
    _expected_to_weights(device, len(values), estimates, values)
    return values


@ItemKernel
def _look_up_expected(at: int, estimates: _Estimates, scale: F64, mean: F32, out: F32) -> None:
    out[at] = scale[estimates.frame[at]] * value_or(mean, int(estimates.unique[at]), nan)


@ItemKernel
def _expected_to_weights(at: int, estimates: _Estimates, values: F32) -> None:
    found, expected = float(estimates.intensity[at]), float(values[at])
    if not isfinite(expected):
        expected = found
    level = max(expected, 0.0)
    relative = _RELATIVE_ERROR * _RELATIVE_ERROR / min(float(estimates.partiality[at]), 1.0)
    variance = estimates.v0[at] + (estimates.v1[at] + relative * level) * level
    miss = (found - expected) * (1.0 / _HUBER_LIMIT)
    values[at] = 1.0 / sqrt(variance * max(variance, miss * miss))


# The means.


def _mean_bytes(block: _FittedBlock, *_: Any) -> int:
    return block.estimates.v0.nbytes + 16 * (len(block.starts) + len(block.events.keys))


@declares(_mean_bytes)
def _mean_sums(block: _FittedBlock, scale: F64, reference: _Reference) -> F64:
    """Returns Σ w G x and Σ w G² for each of the block's own unique reflections."""
    device, events = block.device, len(block.starts) - 1
    scale, pairs = device.upload(scale), device.empty(2 * events, np.float64)
    weights = _weights(block, scale, device.upload(reference.mean))
    _event_sums(device, events, block.starts, block.estimates, scale, weights, pairs)
    return add_by_unique(device, block.events, pairs)


@ItemKernel
def _event_sums(
    event: int, starts: I32, estimates: _Estimates, scale: F64, weights: F32, pairs: F64
) -> None:
    top = 0.0
    bottom = 0.0
    for at in range(int(starts[event]), int(starts[event + 1])):
        slope = float(scale[estimates.frame[at]])
        weight = weights[at] * slope
        top += weight * estimates.intensity[at]
        bottom += weight * slope
    pairs[2 * event] = top
    pairs[2 * event + 1] = bottom


@declares(lambda index, *_: 16 * len(index.events) + 8 * len(index.uniques.keys))
def _joined_means(index: UniqueIndex, parts: list[F64], held_out: int) -> _Reference:
    device, count = index.device, len(index.uniques.keys)
    reference = device.empty_record(_Reference, count)
    _means(device, count, index.uniques, index.events, joined(device, parts), held_out, reference)
    return reference


@ItemKernel
def _means(
    u: int, uniques: UniqueRows, counts: I32, pairs: F64, held_out: int, out: _Reference
) -> None:
    top, bottom = pair_sums(uniques, u, pairs)
    events = 0
    for at in range(int(uniques.starts[u]), int(uniques.starts[u + 1])):
        events += counts[uniques.rows[at]]
    seen = not is_held_out(hash_index(int(uniques.keys[u])), held_out)
    out.mean[u] = top / bottom if bottom > 0.0 else nan
    out.freedom[u] = 1.0 - 1.0 / events if seen and top > _MIN_MEAN_STRENGTH * sqrt(bottom) else 0.0


# The sums by frame.


@declares(lambda block, *_: block.estimates.v0.nbytes + block.by_frame.sum_bytes(6))
def _scale_sums(block: _FittedBlock, scale: F64, reference: _Reference) -> F64:
    scale = block.device.upload(scale)
    weights = _weights(block, scale, reference.mean)
    return _scale_terms(block.by_frame, block.estimates, scale, reference, weights)


@SumKernel
def _scale_terms(
    at: int, estimates: _Estimates, scale: F64, reference: _Reference, weights: F32
) -> tuple[float, float, float, float, float, float]:
    freedom = float(reference.freedom[estimates.unique[at]])
    if freedom == 0.0:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    mean, weight = float(reference.mean[estimates.unique[at]]), float(weights[at])
    residual = estimates.intensity[at] - mean * scale[estimates.frame[at]]
    slope = weight * mean
    # Capped, so that outliers and frames that are still far off do not pass for noise.
    chi_squared = min(weight * residual * residual, 9.0)
    return 1.0, freedom, slope * residual, slope * mean, slope * mean * freedom, chi_squared


@declares(lambda block, *_: block.by_frame.sum_bytes(16))
def _agreement_sums(block: _FittedBlock, scale: F64, reference: _Reference) -> F64:
    return _agreement_terms(block.by_frame, block.estimates, block.device.upload(scale), reference)


_Sixteen = tuple[
    float, float, float, float, float, float, float, float,
    float, float, float, float, float, float, float, float,
]  # fmt: skip


@SumKernel
def _agreement_terms(at: int, estimates: _Estimates, scale: F64, reference: _Reference) -> _Sixteen:
    """Returns the terms of `Agreement`."""
    x, y, p = float(estimates.intensity[at]), 0.0, 0.0
    if reference.freedom[estimates.unique[at]] > 0.0:
        y, p = float(reference.mean[estimates.unique[at]]), float(estimates.partiality[at])
    v0, v1 = float(estimates.v0[at]), float(estimates.v1[at])
    expected = y * scale[estimates.frame[at]]
    least, most = max(min(x, expected), 0.0), max(x, expected)
    reach = _SPIKE_SIGMAS * _SPIKE_SIGMAS * (v0 + v1 * most)
    strong = float((most * most > reach) & (p > 0.0))
    # Only partials whose counting error is small can show a relative error.
    informative = p * float(expected * expected > 100.0 * (v0 + v1 * expected))
    deviation = informative * min(abs(x - expected) / max(expected, v1), _MAX_DEVIATION)
    px, py = p * x, p * y
    # fmt: off
    if ((most - least) * (most - least) > reach) & (most > _SPIKE_FACTOR * least):
        return (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0,
                p, px, py, px * x, py * y, px * y, strong, deviation, informative)
    return (p, px, py, px * x, py * y, px * y, strong,
            0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, deviation, informative)
    # fmt: on
