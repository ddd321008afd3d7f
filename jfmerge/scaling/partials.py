"""A block's partials and events after preparation, in the units of their file."""

from dataclasses import dataclass
from typing import NamedTuple

from jfmerge.compute.device import Device
from jfmerge.records.arrays import F32, I16, I32, I64, U8
from jfmerge.scaling.frames import FrameFacts


class Partials(NamedTuple):
    """One row per input row, event by event."""

    frame: I32
    counts: F32
    variance: F32
    background_variance: F32
    """NaN where the file does not give it."""
    background: F32
    correction: F32
    partiality: F32
    fate: U8
    profile_excess: F32
    """Profile-fitted minus summed counts. Empty where the choice between them is not open."""


class Events(NamedTuple):
    h: I16
    k: I16
    l: I16
    unique_key: I64
    """The packed index in the asymmetric unit; −1 for an event that is dropped as a whole."""
    inverse_d2: F32
    largest: I32
    """The row in `Partials` that recorded most of it."""
    x: F32
    y: F32
    flags: U8
    profile_share: F32


@dataclass(frozen=True, eq=False)
class EventBlock:
    device: Device
    frames: FrameFacts
    starts: I32
    partials: Partials
    events: Events
