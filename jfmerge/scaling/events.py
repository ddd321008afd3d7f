"""Sorting a block's rows into events, each of which is one passage through the Ewald sphere.

Going through the frames, each row is linked to the last one with its index, which a hash finds. An
event ends at a gap of more than two frames, at the end of a sweep, where the integrator's numbering
of parts starts again, or where the Bragg angle jumps.
"""

from dataclasses import dataclass
from math import isfinite, nan
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import CountKernel, ItemKernel, value_or
from jfmerge.records.arrays import F32, I16, I32, I64, U8
from jfmerge.records.rows import COLUMNS, FIRST_PART, LAST_PART, Rows
from jfmerge.scaling.frames import FULLS, MAX_FRAME_GAP, FrameTable
from jfmerge.symmetry.index_box import (
    IndexBox,
    index_box,
    largest_indices,
    place_in_box,
    short_hash,
)

# Degrees, for telling two passages apart where the file gives no mosaicity.
_USUAL_MOSAICITY = 0.1
_BEGINS, REPEATS = 1, 2
# With this many hash values to a row of the fullest frame, few rows meet one of another index.
_HASHES_PER_ROW = 8
# Events of this many rows or more are ordered as if they were equally long.
_LENGTHS = 16


class InputRows(NamedTuple):
    """The columns of `records.rows` on a device. Those that the input lacks are empty."""

    h: I16
    k: I16
    l: I16
    frame: I32
    intensity: F32
    sigma: F32
    correction: F32
    partiality: F32
    profile_intensity: F32
    profile_sigma: F32
    background: F32
    background_variance: F32
    zeta: F32
    delta_phi: F32
    x: F32
    y: F32
    flags: U8


class EventOrder(NamedTuple):
    """The events, ordered by first frame, then by length and then by index.

    So neighbours read nearby rows, a CPU foresees where its loops over their rows end, and the
    order of the input changes no sum.
    """

    rows: I32
    """Row numbers, event by event."""
    starts: I32
    """(events + 1,) positions in `rows`."""
    kinds: U8
    """For each row: 0 if it continues an event, `REPEATS` if it duplicates a row, else `_BEGINS`.
    """


def events_per_item(device: Device) -> int:
    """Returns how many events one item takes in a kernel with several passes over its rows.

    A CPU thread takes as many as stay in its cache, and a card needs many items. No result changes.
    """
    return 1 if device.name == "gpu" else 256


def upload_rows(device: Device, parts: list[Rows]) -> InputRows:
    """Returns the parts, which have the same columns, joined on the device."""
    columns = [[x.get(name, np.empty(0, dtype)) for x in parts] for name, dtype in COLUMNS.items()]
    return InputRows(**dict(zip(COLUMNS, device.upload_columns(columns), strict=True)))


class _Chains(NamedTuple):
    """The first row of each event, and its number of rows."""

    first: I32
    length: I32


def find_events(device: Device, rows: InputRows, frames: FrameTable) -> EventOrder:
    """Returns the order of the rows, event by event."""
    following, kinds = _link_rows(device, rows, frames)
    first = device.where(kinds)
    count = len(first)
    chains, keys = _Chains(first, device.empty(count, np.int32)), device.empty(count, np.int64)
    box = index_box(largest_indices(device, rows.h, rows.k, rows.l), len(frames.sweep) * _LENGTHS)
    _measure_events(device, count, rows, following, box, chains, keys)
    chains = device.take(chains, device.sort_order(keys))
    del first, keys
    order = EventOrder(device.empty(len(kinds), np.int32), device.cumsum(chains.length), kinds)
    _list_rows(device, count, chains.first, following, order)
    return order


def _link_rows(device: Device, rows: InputRows, frames: FrameTable) -> tuple[I32, U8]:
    """Returns each row's successor in its event, or −1, and `EventOrder.kinds`."""
    count = len(rows.frame)
    by_frame = device.empty(0, np.int32)
    on_frame = _frame_in_order(device, count, len(frames.sweep), rows.frame, by_frame)
    if on_frame.sum() < count:
        by_frame = device.sort_order(rows.frame.astype(np.int64))
        on_frame = _frame_in_order(device, count, len(frames.sweep), rows.frame, by_frame)
    most = int(on_frame.max())
    bits = min(_HASHES_PER_ROW * most, count).bit_length()
    hashes, following = device.empty(count, np.int32), device.empty(count, np.int32)
    _hash_indices(device, count, rows, by_frame, bits, hashes, following)
    same_hash = device.earlier_equal(hashes, 1 << bits, (MAX_FRAME_GAP + 1) * most)
    del hashes
    kinds = device.empty(count, np.uint8)
    _mark_beginnings(device, count, rows, by_frame, same_hash, frames, following, kinds)
    return following, kinds


def _row_at(by_frame: I32, at: int) -> int:
    """Returns the row at a place in the order of frames. `by_frame` is empty if rows are in it."""
    return int(by_frame[at]) if by_frame.size > 0 else at


def row_flags(rows: InputRows, row: int) -> int:
    if rows.flags.size == 0:
        return 0
    return int(rows.flags[row])


def _repeats(rows: InputRows, before: int, row: int) -> bool:
    """Returns whether two rows of one index are the same measurement."""
    same_value = rows.intensity[row] == rows.intensity[before]
    same_value = same_value and rows.sigma[row] == rows.sigma[before]
    return bool(same_value and rows.frame[row] == rows.frame[before])


@CountKernel
def _frame_in_order(at: int, frames: I32, by_frame: I32) -> int:
    """Returns a row's frame, unless that is earlier than the frame of the row before it."""
    frame = int(frames[_row_at(by_frame, at)])
    return frame if frame >= frames[_row_at(by_frame, max(at - 1, 0))] else -1


@ItemKernel
def _hash_indices(
    at: int, rows: InputRows, by_frame: I32, bits: int, hashes: I32, following: I32
) -> None:
    row = _row_at(by_frame, at)
    hashes[at] = short_hash(int(rows.h[row]), int(rows.k[row]), int(rows.l[row]), bits)
    following[at] = -1


@ItemKernel
def _mark_beginnings(
    at: int,
    rows: InputRows,
    by_frame: I32,
    same_hash: I32,
    frames: FrameTable,
    following: I32,
    kinds: U8,
) -> None:
    row = _row_at(by_frame, at)
    kind = _BEGINS
    other = int(same_hash[at])
    while other >= 0:
        before = _row_at(by_frame, other)
        if rows.frame[row] - rows.frame[before] > MAX_FRAME_GAP:
            break
        differs = (rows.h[row] ^ rows.h[before]) | (rows.k[row] ^ rows.k[before])
        if (differs | (rows.l[row] ^ rows.l[before])) == 0:
            if _continues(rows, before, row, frames):
                kind = 0
                following[before] = row
            elif _repeats(rows, before, row):
                kind = REPEATS
            break
        other = int(same_hash[other])
    kinds[row] = kind


@ItemKernel
def _measure_events(
    event: int, rows: InputRows, following: I32, box: IndexBox, chains: _Chains, keys: I64
) -> None:
    row = int(chains.first[event])
    place = place_in_box(box, int(rows.h[row]), int(rows.k[row]), int(rows.l[row]))
    frame = int(rows.frame[row])
    length = 0
    while row >= 0:
        length += 1
        row = int(following[row])
    chains.length[event] = length
    keys[event] = (frame * _LENGTHS + min(length, _LENGTHS) - 1) * box.points + place


@ItemKernel
def _list_rows(event: int, first: I32, following: I32, order: EventOrder) -> None:
    row = int(first[event])
    for at in range(int(order.starts[event]), int(order.starts[event + 1])):
        order.rows[at] = row
        row = int(following[row])


def _continues(rows: InputRows, before: int, row: int, frames: FrameTable) -> bool:
    """Returns whether `row` belongs to the event of the last row `before` it with its index."""
    frame = int(rows.frame[row])
    earlier = int(rows.frame[before])
    if frame == earlier:
        return False
    if frames.recording[frame] == FULLS or frames.sweep[frame] != frames.sweep[earlier]:
        return False
    if (row_flags(rows, before) & LAST_PART) != 0 and (row_flags(rows, row) & FIRST_PART) != 0:
        return False
    # Near the rotation axis a second passage can follow at once. It has its own Bragg angle.
    jump = value_or(rows.delta_phi, row, nan) - value_or(rows.delta_phi, before, nan)
    jump = abs(jump + (frame - earlier) * frames.oscillation[frame])
    width = float(frames.mosaicity[frame])
    if not isfinite(width):
        width = _USUAL_MOSAICITY
    far = jump * abs(value_or(rows.zeta, row, 1.0)) > 3.0 * width
    return not (far and jump > abs(frames.oscillation[frame]))


class Measurements(NamedTuple):
    """One row per input row, in the order and the units of the file. Absent columns are empty.

    Most are the input's own arrays, which are copied only when they are converted to photons.
    """

    counts: F32
    sigma: F32
    background_variance: F32
    background: F32
    correction: F32
    profile_excess: F32
    """Profile-fitted minus summed counts. Empty unless the job chooses between the two."""


class Partials(NamedTuple):
    """One row per input row, event by event."""

    row: I32
    """Its row in `Measurements`."""
    frame: I32
    partiality: F32
    rejection: U8


class Events(NamedTuple):
    """One row per event, in the indexing that is being scaled in."""

    h: I16
    k: I16
    l: I16
    unique_key: I64
    """The packed index in the asymmetric unit; −1 for an event that is dropped as a whole."""
    inverse_d2: F32
    """0 for an event that is dropped as a whole."""
    largest: I32
    """The row in `Partials` that recorded most of it."""
    x: F32
    y: F32
    flags: U8
    profile_share: F32


@dataclass(frozen=True, eq=False)
class EventBlock:
    """The prepared events of one block of frames, on a device."""

    device: Device
    frames: FrameTable
    starts: I32
    """(events + 1,) where each event begins in `partials`."""
    measured: Measurements
    partials: Partials
    events: Events
