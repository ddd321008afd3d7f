"""Sorting a block's rows into rocking events."""

from math import isfinite, nan
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel, value_or
from jfmerge.errors import InputError
from jfmerge.records.arrays import F32, I16, I32, I64, U8
from jfmerge.records.rows import COLUMNS, FIRST_PART, LAST_PART, Rows
from jfmerge.scaling.frame_blocks import MAX_FRAME_GAP
from jfmerge.scaling.frames import FULLS, FrameFacts

# Degrees, for telling two passages apart where the file gives no mosaicity.
_USUAL_MOSAICITY = 0.1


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
    rows: I32
    """Row numbers sorted by index, then frame."""
    starts: I32
    """(events + 1,) positions in `rows`."""


def upload_rows(device: Device, rows: Rows) -> InputRows:
    return InputRows(
        **{
            name: device.upload(rows[name]) if name in rows else device.empty(0, dtype)
            for name, dtype in COLUMNS.items()
        }
    )


def find_events(device: Device, rows: InputRows, frames: FrameFacts) -> EventOrder:
    count = len(rows.frame)
    columns = (rows.h, rows.k, rows.l, rows.frame)
    low = np.array([int(column.min()) for column in columns], np.int64)
    extent = np.array([int(column.max()) for column in columns], np.int64) - low + 1
    if extent.prod(dtype=np.float64) >= 2.0**63:
        raise InputError(f"the indices span {extent[:3].tolist()}, more than any crystal gives")
    keys = device.empty(count, np.int64)
    _sort_keys(device, count, rows, device.upload(low), device.upload(extent), keys)
    order = device.sort_order(keys)
    begins = device.empty(count, np.uint8)
    _mark_beginnings(device, count, rows, order, frames, begins)
    return EventOrder(order, device.segment_starts(begins))


def row_flags(rows: InputRows, row: int) -> int:
    if rows.flags.size == 0:
        return 0
    return int(rows.flags[row])


def repeats(rows: InputRows, before: int, row: int) -> bool:
    """For kernels: whether two rows are the same measurement."""
    if rows.frame[row] != rows.frame[before] or rows.l[row] != rows.l[before]:
        return False
    same_index = rows.h[row] == rows.h[before] and rows.k[row] == rows.k[before]
    same_value = rows.intensity[row] == rows.intensity[before]
    return bool(same_index and same_value and rows.sigma[row] == rows.sigma[before])


@ItemKernel
def _sort_keys(row: int, rows: InputRows, low: I64, extent: I64, keys: I64) -> None:
    key = (int(rows.h[row]) - low[0]) * extent[1] + int(rows.k[row]) - low[1]
    key = key * extent[2] + int(rows.l[row]) - low[2]
    keys[row] = key * extent[3] + int(rows.frame[row]) - low[3]


@ItemKernel
def _mark_beginnings(at: int, rows: InputRows, order: I32, frames: FrameFacts, begins: U8) -> None:
    begins[at] = 0 if at > 0 and _continues(rows, int(order[at - 1]), int(order[at]), frames) else 1


def _continues(rows: InputRows, before: int, row: int, frames: FrameFacts) -> bool:
    if rows.l[row] != rows.l[before] or rows.k[row] != rows.k[before]:
        return False
    frame = int(rows.frame[row])
    earlier = int(rows.frame[before])
    if rows.h[row] != rows.h[before] or frame == earlier or frame - earlier > MAX_FRAME_GAP:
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
