"""The unique reflections of blocks of frames, and their means across the blocks.

The events of one unique reflection lie in many blocks. Each block averages its own events, and one
step then averages the blocks in the same way, in block order. All tables stay on the devices.
"""

from dataclasses import dataclass
from math import nan, sqrt
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel, prefetch, row_ahead
from jfmerge.merging.unique_reflections import is_held_out
from jfmerge.records.arrays import F32, I32, I64
from jfmerge.scaling.photons import FrameBlock
from jfmerge.symmetry.indices import hash_index

_MIN_MEAN_STRENGTH = 2.0


class UniqueRows(NamedTuple):
    """Some unique reflections, each with its rows in another table."""

    keys: I64
    """The packed indices, in ascending order."""
    starts: I32
    """(unique reflections + 1,) where each begins in `rows`."""
    rows: I32
    events: I32
    """The number of events in each row of that table. It is empty if the rows are events."""


@dataclass(frozen=True, eq=False)
class UniqueIndex:
    """The unique reflections of one block, whose rows are its events; or those of the whole job,
    whose rows are the unique reflections of all blocks, one block after the other.
    """

    device: Device
    uniques: UniqueRows


class UniqueMeans(NamedTuple):
    """One row per unique reflection."""

    mean: F32
    """NaN where it is not known."""
    freedom: F32
    """The share of an event's error that the mean does not absorb. It is 0 for a mean that is weak
    or held out, and so takes no part in the frame scales.
    """
    sums: F32
    """The numerator and the denominator of each mean, side by side."""


def _sorting_bytes(device: Device, rows: int) -> int:
    return rows * (20 + max(device.sort_bytes, 28))


@declares(lambda block: _sorting_bytes(block.device, len(block.starts)))
def index_block(block: FrameBlock) -> UniqueIndex:
    """Returns the block's unique reflections. Events that were dropped are left out."""
    device, keys = block.device, block.events.unique_key
    kept = device.where(keys >= 0)
    found = _rows_by_key(device, device.gather(keys, kept), device.empty(0, np.int32))
    return UniqueIndex(device, found._replace(rows=device.gather(kept, found.rows)))


@declares(lambda own: _sorting_bytes(own[0].device, sum(len(each.uniques.keys) for each in own)))
def index_job(own: list[UniqueIndex]) -> UniqueIndex:
    """Returns the job's unique reflections, given those of each block."""
    device, xp = own[0].device, own[0].device.xp
    keys = xp.concatenate([each.uniques.keys for each in own])
    events = xp.concatenate([each.uniques.starts[1:] - each.uniques.starts[:-1] for each in own])
    return UniqueIndex(device, _rows_by_key(device, keys, events))


def _rows_by_key(device: Device, keys: I64, events: I32) -> UniqueRows:
    order = device.sort_order(keys)
    keys = device.gather(keys, order)
    starts = device.run_starts(keys)
    return UniqueRows(device.gather(keys, starts[:-1]), starts, order, events)


def positions_in_job(own: UniqueIndex, job: UniqueIndex, events: int) -> I32:
    """Returns the position among the job's unique reflections of each event that a block keeps."""
    position = own.device.empty(events, np.int32)
    _find_positions(own.device, len(own.uniques.keys), own.uniques, job.uniques.keys, position)
    return position


@ItemKernel
def _find_positions(u: int, own: UniqueRows, keys: I64, position: I32) -> None:
    # A bisection. Only the keys that the block lacks can stand between `u` and the position.
    low = u
    span = int(keys.size - own.keys.size) + 1
    while span > 1:
        step = span >> 1
        low = low + step if keys[low + step] <= own.keys[u] else low
        span -= step
    for at in range(int(own.starts[u]), int(own.starts[u + 1])):
        position[own.rows[at]] = low


def averaging_bytes(index: UniqueIndex) -> int:
    return 16 * len(index.uniques.keys)


def average_rows(index: UniqueIndex, sums: F32, held_out: int) -> UniqueMeans:
    """Returns the means, given the two sums of each of the index's rows, and the held-out fold."""
    device, count = index.device, len(index.uniques.keys)
    means = UniqueMeans(*(device.empty(n * count, np.float32) for n in (1, 1, 2)))
    _average_unique(device, count, index.uniques, sums, held_out, means)
    return means


def _joining_bytes(job: UniqueIndex, *_: Any) -> int:
    return 8 * len(job.uniques.rows) + averaging_bytes(job)


@declares(_joining_bytes)
def average_blocks(job: UniqueIndex, own: list[UniqueMeans], held_out: int) -> UniqueMeans:
    """Returns the means of the job, given those of each block."""
    means = average_rows(job, job.device.xp.concatenate([each.sums for each in own]), held_out)
    # They travel to every block, which has no use for the sums.
    return means._replace(sums=job.device.empty(0, np.float32))


@ItemKernel
def _average_unique(
    u: int, uniques: UniqueRows, sums: F32, held_out: int, out: UniqueMeans
) -> None:
    top = 0.0
    bottom = 0.0
    events = 0
    for at in range(int(uniques.starts[u]), int(uniques.starts[u + 1])):
        row = int(uniques.rows[at])
        prefetch(sums, 2 * row_ahead(uniques.rows, at))
        events += int(uniques.events[row]) if uniques.events.size > 0 else 1
        top += sums[2 * row]
        bottom += sums[2 * row + 1]
    seen = not is_held_out(hash_index(int(uniques.keys[u])), held_out)
    out.mean[u] = top / bottom if bottom > 0.0 else nan
    out.sums[2 * u] = top
    out.sums[2 * u + 1] = bottom
    out.freedom[u] = 1.0 - 1.0 / events if seen and top > _MIN_MEAN_STRENGTH * sqrt(bottom) else 0.0
