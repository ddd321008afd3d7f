"""Summing the partials of each event to a full.

A partial with counts x expects s I, where s = p G / c for partiality p, frame scale G and known
correction c. Where the partialities come from a rocking model, the full is the weighted estimate

  I = Σ w x / Σ w s,   w = s / (background variance + s I)

which is iterated. Where they are only rough fractions, as MOSFLM's are, it is the plain sum

  I = Σ (c x / G) / Σ p

An event is rejected if Σ p is below `min_fraction`.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares, row_bytes
from jfmerge.compute.kernel import HeavyItemKernel, ItemKernel
from jfmerge.merging.rejection_codes import CODES, INCOMPLETE_EVENT, KEPT
from jfmerge.merging.unique_reflections import FullBlock, Fulls
from jfmerge.records.arrays import F64, I32, U8
from jfmerge.scaling.events import Events, events_per_item
from jfmerge.scaling.frames import PARTIALS, FrameTable
from jfmerge.scaling.photons import FrameBlock, Photons

# The relative error of a full per unit of its event that was not recorded.
_EXTRAPOLATION_ERROR = 0.3
_REWEIGHTINGS = 3


class FrameUse(NamedTuple):
    """By frame: the scale that divides its partials, their further error, its rejection code."""

    scale: F64
    misfit: F64
    rejection: U8


def _combination_bytes(block: FrameBlock, *_: Any) -> int:
    """Returns the memory for the fulls of all events, and for counting the rejection codes."""
    return len(block.events.h) * (row_bytes(Fulls) + 17) + 9 * len(block.photons.rejection)


@declares(_combination_bytes)
def combine_partials(block: FrameBlock, use: FrameUse, min_fraction: float) -> FullBlock:
    """Returns the fulls of a block, and the number of its rows with each rejection code."""
    device, starts, count = block.device, block.starts, len(block.events.h)
    use = device.upload_record(use)
    photons = block.photons._replace(rejection=device.empty(len(block.photons.frame), np.uint8))
    complete = device.empty(count, np.uint8)
    _judge_events(
        device, count, starts, block.photons, use, min_fraction, photons.rejection, complete
    )
    rows_by_code, kept = device.histogram(photons.rejection, CODES), device.where(complete)
    fulls = device.empty_record(Fulls, len(kept))
    run, given = events_per_item(device), (kept, starts, photons, block.events, block.frames, use)
    _combine_events(device, -(-len(kept) // run), run, *given, fulls)
    return FullBlock(device, fulls, rows_by_code)


@ItemKernel
def _judge_events(
    event: int,
    starts: I32,
    photons: Photons,
    use: FrameUse,
    min_fraction: float,
    rejection: U8,
    complete: U8,
) -> None:
    first = int(starts[event])
    stop = int(starts[event + 1])
    fraction = 0.0
    for at in range(first, stop):
        code = int(photons.rejection[at])
        if code == KEPT:
            code = int(use.rejection[photons.frame[at]])
        rejection[at] = code
        if code == KEPT:
            fraction += photons.partiality[at]
    complete[event] = 1
    if fraction < min_fraction:
        complete[event] = 0
        for at in range(first, stop):
            if rejection[at] == KEPT:
                rejection[at] = INCOMPLETE_EVENT


@HeavyItemKernel
def _combine_events(
    item: int,
    run: int,
    kept: I32,
    starts: I32,
    photons: Photons,
    events: Events,
    frames: FrameTable,
    use: FrameUse,
    fulls: Fulls,
) -> None:
    """The weights use the expected variance, since a partial's own counts in its weight would bias
    the full low. For a strong reflection this tends to the plain sum, whatever the rocking model's
    errors.
    """
    low, high = item * run, min((item + 1) * run, int(kept.size))
    for i in range(low, high):
        fulls.intensity[i] = 0.0
    # Round by round, so that no event waits for its own divisions.
    for _ in range(_REWEIGHTINGS):
        for i in range(low, high):
            first, stop = int(starts[kept[i]]), int(starts[kept[i] + 1])
            if frames.recording[photons.frame[first]] == PARTIALS:
                expected = float(fulls.intensity[i])
                intensity, _v0, _v1 = _weighted_full(photons, first, stop, use.scale, expected)
                fulls.intensity[i] = max(intensity, 0.0)
    for i in range(low, high):
        _complete_full(i, kept, starts, photons, events, frames, use, fulls)


def _complete_full(
    i: int,
    kept: I32,
    starts: I32,
    photons: Photons,
    events: Events,
    frames: FrameTable,
    use: FrameUse,
    fulls: Fulls,
) -> None:
    event = int(kept[i])
    first = int(starts[event])
    stop = int(starts[event + 1])
    rows = 0
    fraction = 0.0
    angle = 0.0
    exposure = 0.0
    misfit = 0.0
    excess = 0.0
    most = -1.0
    largest = first
    for at in range(first, stop):
        if photons.rejection[at] == KEPT:
            frame = int(photons.frame[at])
            p = float(photons.partiality[at])
            rows += 1
            fraction += p
            angle += p * frames.middle[frame]
            exposure += p * use.scale[frame]
            misfit += p * p * use.misfit[frame] * use.misfit[frame]
            if photons.profile_excess.size > 0:
                own = float(photons.profile_excess[at])
                excess += own * photons.correction[at] / use.scale[frame]
            largest = at if p > most else largest
            most = p if p > most else most

    if frames.recording[photons.frame[first]] == PARTIALS:
        expected = float(fulls.intensity[i])
        intensity, v0, v1 = _weighted_full(photons, first, stop, use.scale, expected)
    else:
        intensity, v0, v1 = _summed_full(photons, first, stop, use.scale, fraction)
    missing = _EXTRAPOLATION_ERROR * max(1.0 - fraction, 0.0)
    whole = 1.0 / fraction
    fulls.h[i] = events.h[event]
    fulls.k[i] = events.k[event]
    fulls.l[i] = events.l[event]
    fulls.frame[i] = photons.frame[largest]
    fulls.intensity[i] = intensity
    fulls.v0[i] = v0
    fulls.v1[i] = v1
    fulls.extra_error[i] = sqrt(missing * missing + misfit * whole * whole)
    fulls.frame_factor[i] = fraction / exposure
    fulls.profile_share[i] = events.profile_share[event]
    fulls.profile_excess[i] = excess * whole
    fulls.fraction[i] = fraction
    fulls.angle[i] = angle * whole
    fulls.x[i] = events.x[event]
    fulls.y[i] = events.y[event]
    fulls.flags[i] = events.flags[event]
    fulls.rows[i] = rows


def _weighted_full(
    photons: Photons, first: int, stop: int, scale: F64, expected: float
) -> tuple[float, float, float]:
    """Returns I, v0 and v1 of the estimate whose weights are for an `expected` intensity."""
    counts = 0.0
    norm = 0.0
    v0 = 0.0
    v1 = 0.0
    for at in range(first, stop):
        if photons.rejection[at] == KEPT:
            exposure = photons.partiality[at] * scale[photons.frame[at]]
            correction = float(photons.correction[at])
            variance = float(photons.background_variance[at])
            # This is w / c, which gives w and w s for a single division.
            part = exposure / (correction * (correction * variance + exposure * expected))
            weight = part * correction
            counts += weight * photons.counts[at]
            norm += part * exposure
            v0 += weight * weight * variance
            v1 += weight * part * exposure
    share = 1.0 / norm
    return counts * share, v0 * share * share, v1 * share * share


def _summed_full(
    photons: Photons, first: int, stop: int, scale: F64, fraction: float
) -> tuple[float, float, float]:
    """Returns I, v0 and v1 of the plain sum."""
    intensity = 0.0
    v0 = 0.0
    v1 = 0.0
    for at in range(first, stop):
        if photons.rejection[at] == KEPT:
            factor = photons.correction[at] / (scale[photons.frame[at]] * fraction)
            intensity += factor * photons.counts[at]
            v0 += factor * factor * photons.background_variance[at]
            v1 += factor * photons.partiality[at] / fraction
    return intensity, v0, v1
