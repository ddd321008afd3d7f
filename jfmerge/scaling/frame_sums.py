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

from jfmerge.compute.blocks import Blocks, Each, declares, row_bytes, total
from jfmerge.compute.device import Device, Grouping
from jfmerge.compute.kernel import HeavyItemKernel, ItemKernel, SumKernel, prefetch, row_ahead
from jfmerge.merging.rejection_codes import KEPT
from jfmerge.records.arrays import F32, F64, I32, I64, U8
from jfmerge.records.rows import ON_ICE_RING
from jfmerge.scaling.events import events_per_item
from jfmerge.scaling.photons import FrameBlock, Photons
from jfmerge.scaling.unique_means import (
    UniqueIndex,
    UniqueMeans,
    average_blocks,
    average_rows,
    averaging_bytes,
    index_block,
    index_job,
    positions_in_job,
)

# Below this a partial says more about the rocking model's tails than about its frame.
_MIN_PARTIALITY = 0.02
_RELATIVE_ERROR = 0.05
_HUBER_LIMIT = 2.0
# A few lost spots must not make a whole frame look erratic.
_MAX_DEVIATION = 0.6
# A spike, such as a zinger or a spot in a shadow, is off by this factor and by this many sigmas.
_SPIKE_FACTOR = 2.0
_SPIKE_SIGMAS = 6.0


class _Estimates(NamedTuple):
    """The partials that are fitted, event by event."""

    frame: I32
    unique: I32
    """Its position among the job's unique reflections."""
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
    index: UniqueIndex
    by_frame: Grouping


class Agreement(NamedTuple):
    """Sums by frame that tell how well the partials fit."""

    moments: F64
    """(6, frames): Σ p times 1, x, M, x², M² and x M."""
    recorded: F64
    """Σ p, always with the spikes."""
    strong: F64
    spikes: F64
    """The number of strong partials, and of the spikes among them."""
    deviation: F64
    informative: F64
    """The numerator and the denominator of the mean relative error."""


class FrameSums:
    """The fitted partials of a job, with the latest means of their unique reflections."""

    def __init__(self, blocks: Blocks[FrameBlock], frames: int, held_out: int) -> None:
        """The unique reflections of the fold `held_out` take no part in the sums by frame."""
        own = blocks.map(index_block)
        # The unique reflections of a job's only block, and their means, are already the job's.
        self._index = own.gathered().map(index_job) if len(blocks) > 1 else own
        index = self._index.for_all(len(blocks))
        self._blocks = blocks.map(_fitted_partials, own.each(), index, frames)
        self._held_out = held_out
        self._means: Each | None = None

    def update_means(self, scale: F64) -> None:
        means = self._blocks.map(
            _block_means, scale.astype(np.float32), self._means, self._held_out
        )
        if len(means) > 1:
            means = self._index.map(average_blocks, means.gathered().each(), self._held_out)
        self._means = means.for_all(len(self._blocks))

    def scale_sums(self, scale: F64) -> F64:
        """Returns the (6, frames) sums for `smoothing.frame_estimates`."""
        return total(self._blocks, _scale_sums, scale.astype(np.float32), self._means)

    def agreement(self, scale: F64, with_spikes: bool) -> Agreement:
        """Returns the sums. Spikes enter the moments only if asked for."""
        single = scale.astype(np.float32)
        sums = total(self._blocks, _agreement_sums, single, self._means, with_spikes)
        return Agreement(sums[:6], *sums[6:])


# The copy.


def _copy_bytes(block: FrameBlock, *_: Any) -> int:
    per_row = row_bytes(_Estimates) + block.device.group_bytes
    return len(block.photons.frame) * per_row + 16 * len(block.starts)


@declares(_copy_bytes)
def _fitted_partials(
    block: FrameBlock, own: UniqueIndex, job: UniqueIndex, frames: int
) -> _FittedBlock:
    device, events = block.device, len(block.starts) - 1
    unique, counts = positions_in_job(own, job, events), device.empty(events, np.int32)
    keys, flags = block.events.unique_key, block.events.flags
    _count_fitted(device, events, block.starts, block.photons, keys, flags, counts)
    starts = device.cumsum(counts)
    estimates = device.empty_record(_Estimates, int(starts[-1]))
    _copy_fitted(device, events, block.starts, block.photons, unique, starts, estimates)
    by_frame = device.group_by(estimates.frame, frames)
    return _FittedBlock(device, estimates, starts, own, by_frame)


def _is_fitted(photons: Photons, at: int) -> bool:
    return (photons.rejection[at] == KEPT) & (float(photons.partiality[at]) > _MIN_PARTIALITY)


@ItemKernel
def _count_fitted(
    event: int, starts: I32, photons: Photons, keys: I64, flags: U8, counts: I32
) -> None:
    count = 0
    if keys[event] >= 0 and (flags[event] & ON_ICE_RING) == 0:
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


def _weights(block: _FittedBlock, scale: F32, mean: F32, event_sums: F32) -> F32:
    """Returns the inverse expected variances, lowered by Huber's loss far from the expected.

    Where the mean is not known, or if `mean` is empty, a partial expects what it has measured.
    `event_sums`, unless it is empty, gets each event's numerator and denominator for the mean.
    """
    device, events = block.device, len(block.starts) - 1
    weights = device.empty(len(block.estimates.frame), np.float32)
    run = events_per_item(device)
    given = block.starts, block.estimates, scale, mean
    _weigh_events(device, -(-events // run), run, *given, weights, event_sums)
    return weights


@HeavyItemKernel
def _weigh_events(
    item: int,
    run: int,
    starts: I32,
    estimates: _Estimates,
    scale: F32,
    mean: F32,
    weights: F32,
    sums: F32,
) -> None:
    stop = min((item + 1) * run, int(starts.size) - 1)
    low, high = int(starts[item * run]), int(starts[stop])
    # The look-ups have a loop of their own, so that the arithmetic is compiled to vector code.
    for at in range(low, high):
        prefetch(mean, row_ahead(estimates.unique, at))
        weights[at] = nan
        if mean.size > 0:
            weights[at] = scale[estimates.frame[at]] * mean[estimates.unique[at]]
    for at in range(low, high):
        weights[at] = _weight(estimates, at, float(weights[at]))
    if sums.size > 0:
        for event in range(item * run, stop):
            top = 0.0
            bottom = 0.0
            for at in range(int(starts[event]), int(starts[event + 1])):
                top += weights[at] * scale[estimates.frame[at]] * estimates.intensity[at]
                bottom += weights[at] * scale[estimates.frame[at]] * scale[estimates.frame[at]]
            sums[2 * event] = top
            sums[2 * event + 1] = bottom


def _weight(estimates: _Estimates, at: int, given: float) -> float:
    found = float(estimates.intensity[at])
    expected = given if isfinite(given) else found
    level = max(expected, 0.0)
    # Both squares are multiplied by p, which saves a division.
    p, relative = min(float(estimates.partiality[at]), 1.0), _RELATIVE_ERROR * level
    variance = p * (estimates.v0[at] + estimates.v1[at] * level) + relative * relative
    miss = (found - expected) * (1.0 / _HUBER_LIMIT)
    return p / sqrt(variance * max(variance, p * miss * miss))


# The means.


def _mean_bytes(block: _FittedBlock, *_: Any) -> int:
    return block.estimates.v0.nbytes + 8 * len(block.starts) + averaging_bytes(block.index)


@declares(_mean_bytes)
def _block_means(
    block: _FittedBlock, scale: F32, earlier: UniqueMeans | None, held_out: int
) -> UniqueMeans:
    """Returns the means of the block's own partials, weighted by the job's `earlier` means."""
    device, events, scale = block.device, len(block.starts) - 1, block.device.upload(scale)
    sums = device.empty(2 * events, np.float32)
    _weights(block, scale, earlier.mean if earlier else sums[:0], sums)
    return average_rows(block.index, sums, held_out)


# The sums by frame.


@declares(lambda block, *_: block.estimates.v0.nbytes + block.by_frame.sum_bytes(6))
def _scale_sums(block: _FittedBlock, scale: F32, means: UniqueMeans) -> F64:
    scale = block.device.upload(scale)
    weights = _weights(block, scale, means.mean, means.mean[:0])
    return _scale_terms(block.by_frame, block.estimates, scale, means, weights)


@SumKernel
def _scale_terms(
    at: int, estimates: _Estimates, scale: F32, means: UniqueMeans, weights: F32
) -> tuple[float, float, float, float, float, float]:
    freedom = _freedom(estimates, means, at)
    if freedom == 0.0:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    mean, weight = float(means.mean[estimates.unique[at]]), float(weights[at])
    residual = estimates.intensity[at] - mean * scale[estimates.frame[at]]
    slope = weight * mean
    # Capped, so that outliers and frames that are still far off do not pass for noise.
    chi_squared = min(weight * residual * residual, 9.0)
    return 1.0, freedom, slope * residual, slope * mean, slope * mean * freedom, chi_squared


def _freedom(estimates: _Estimates, means: UniqueMeans, at: int) -> float:
    ahead = row_ahead(estimates.unique, at)
    prefetch(means.mean, ahead)
    prefetch(means.freedom, ahead)
    return float(means.freedom[estimates.unique[at]])


@declares(lambda block, *_: block.by_frame.sum_bytes(11))
def _agreement_sums(block: _FittedBlock, scale: F32, means: UniqueMeans, with_spikes: bool) -> F64:
    scale = block.device.upload(scale)
    return _agreement_terms(block.by_frame, block.estimates, scale, means, int(with_spikes))


@SumKernel
def _agreement_terms(
    at: int, estimates: _Estimates, scale: F32, means: UniqueMeans, with_spikes: int
) -> tuple[float, float, float, float, float, float, float, float, float, float, float]:
    """Returns the terms of `Agreement`."""
    if _freedom(estimates, means, at) == 0.0:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    x, y = float(estimates.intensity[at]), float(means.mean[estimates.unique[at]])
    p, v0, v1 = float(estimates.partiality[at]), float(estimates.v0[at]), float(estimates.v1[at])
    expected = y * scale[estimates.frame[at]]
    least, most = max(min(x, expected), 0.0), max(x, expected)
    reach = _SPIKE_SIGMAS * _SPIKE_SIGMAS * (v0 + v1 * most)
    strong, spike, w = float(most * most > reach), 0.0, p
    if (most - least) * (most - least) > reach and most > _SPIKE_FACTOR * least:
        spike, w = 1.0, p * with_spikes
    # Only partials whose counting error is small can show a relative error.
    informative = p * float(expected * expected > 100.0 * (v0 + v1 * expected))
    deviation = informative * min(abs(x - expected) / max(expected, v1), _MAX_DEVIATION)
    wx, wy = w * x, w * y
    return w, wx, wy, wx * x, wy * y, wx * y, p, strong, spike, deviation, informative
