"""Converting the partials to photons, which is the unit that the frame scales are fitted in.

`survey_block` gathers the sums that give the gain, the usual background and the ice rings.
`in_photons` then applies these to each block.
"""

from dataclasses import dataclass
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F32, F64, I32, I64, U8
from jfmerge.records.rows import ON_ICE_RING
from jfmerge.scaling.counting_noise import (
    DetectorNoise,
    UsualBackground,
    background_cell,
    noise_sums,
    photon_noise,
    pool_background,
    shell_background_sums,
    steady_variances,
)
from jfmerge.scaling.events import EventBlock, Events, Partials
from jfmerge.scaling.frames import PARTIALS, FrameTable
from jfmerge.scaling.ice import ice_sums, ring_distance

LONGEST_COUNTED_EVENT = 64
# Photons. A background of exactly 0 is an estimate from too few counts, not a certainty.
_MIN_BACKGROUND_VARIANCE = 0.25


class Survey(NamedTuple):
    """Sums over one block. Those of several blocks add field by field."""

    noise: F64
    background: F64
    ice: F64
    event_lengths: I64
    """The number of events of each length in frames. The last entry also counts longer ones."""
    max_inverse_d2: list[float]
    """The resolution limit, in 1/Å², of each block that has events."""


class Photons(NamedTuple):
    """Partials in photons, event by event."""

    frame: I32
    counts: F32
    background_variance: F32
    correction: F32
    partiality: F32
    rejection: U8
    profile_excess: F32


@dataclass(frozen=True, eq=False)
class FrameBlock:
    """One block of frames in photons."""

    device: Device
    frames: FrameTable
    starts: I32
    photons: Photons
    events: Events


def _survey_bytes(block: EventBlock, sweeps: int) -> int:
    return len(block.events.h) * (16 + max(block.device.group_bytes, 24)) + (sweeps << 16)


@declares(_survey_bytes)
def survey_block(block: EventBlock, sweeps: int) -> Survey:
    """Returns the block's sums for noise, background and ice."""
    device, xp = block.device, block.device.xp
    kept = device.where(block.events.unique_key >= 0)
    lengths = xp.minimum(xp.diff(block.starts).take(kept), LONGEST_COUNTED_EVENT)
    return Survey(
        noise_sums(block, sweeps),
        shell_background_sums(block, sweeps),
        ice_sums(block),
        device.histogram(lengths, LONGEST_COUNTED_EVENT + 1),
        [float(block.events.inverse_d2.take(kept).max())] if len(kept) else [],
    )


def _photon_bytes(block: EventBlock, *_: Any) -> int:
    rows, events = len(block.partials.frame), len(block.events.h)
    return 12 * rows + block.partials.profile_excess.nbytes + events


@declares(_photon_bytes)
def in_photons(
    block: EventBlock, noise: DetectorNoise, usual: UsualBackground, ice_rings: F64
) -> FrameBlock:
    """Returns the block in photons, with smoothed backgrounds and the events on ice rings flagged.

    `ice_rings` are radii in 1/Å.
    """
    device, partials = block.device, block.partials
    rows = len(partials.frame)
    photons = Photons(
        frame=partials.frame,
        counts=device.empty(rows, np.float32),
        background_variance=device.empty(rows, np.float32),
        correction=device.empty(rows, np.float32),
        partiality=partials.partiality,
        rejection=partials.rejection,
        profile_excess=device.empty(len(partials.profile_excess), np.float32),
    )
    events = block.events._replace(flags=block.events.flags.copy())
    _convert_events(
        device,
        len(events.flags),
        block.starts,
        partials,
        block.frames,
        device.upload_record(noise),
        device.upload_record(usual),
        device.upload(ice_rings),
        events,
        photons,
    )
    return FrameBlock(device, block.frames, block.starts, photons, events)


@ItemKernel
def _convert_events(
    event: int,
    starts: I32,
    partials: Partials,
    frames: FrameTable,
    noise: DetectorNoise,
    usual: UsualBackground,
    ice_rings: F64,
    events: Events,
    photons: Photons,
) -> None:
    if ring_distance(ice_rings, float(events.inverse_d2[event]))[1] < 1.0:
        events.flags[event] = events.flags[event] | ON_ICE_RING
    frame = int(partials.frame[starts[event]])
    sweep = int(frames.sweep[frame])
    gain = float(noise.gain[sweep])
    first = int(starts[event])
    stop = int(starts[event + 1])
    for at in range(first, stop):
        photons.counts[at] = partials.counts[at] / gain
        photons.correction[at] = partials.correction[at] * gain
        photons.background_variance[at] = photon_noise(partials, at, gain, noise.inflation[sweep])
        if partials.profile_excess.size > 0:
            photons.profile_excess[at] = partials.profile_excess[at] / gain
    if events.unique_key[event] >= 0:
        cell = background_cell(sweep, float(events.inverse_d2[event]))
        usual_variance = usual.variance[cell] / (gain * gain)
        variances = photons.background_variance
        if frames.recording[frame] == PARTIALS:
            pool_background(partials, first, stop, photons.counts, variances)
        steady_variances(
            partials, first, stop, float(usual.per_pixel[cell]), usual_variance, variances
        )
        for at in range(first, stop):
            if isfinite(partials.background_variance[at]):
                variances[at] = max(float(variances[at]), _MIN_BACKGROUND_VARIANCE)
