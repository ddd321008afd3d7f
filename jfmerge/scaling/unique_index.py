"""The unique reflections of blocks of frames, and sums over them that span the blocks.

The events of one unique reflection lie in many blocks. Each block adds up its own events, and one
step then adds up the blocks, in block order. All tables stay on the devices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F64, I32, I64


class UniqueRows(NamedTuple):
    """The rows of a table, listed by unique reflection."""

    keys: I64
    """The packed indices, in ascending order."""
    starts: I32
    """(unique reflections + 1,) where each begins in `rows`."""
    rows: I32


@dataclass(frozen=True, eq=False)
class UniqueIndex:
    """The job's unique reflections. Its rows are those of all blocks' own, one after the other."""

    device: Device
    uniques: UniqueRows
    events: I32
    """The number of events in each of those rows."""


def sorting_bytes(device: Device, rows: int) -> int:
    """Returns the memory that `events_by_unique` and `join_blocks` need for so many rows."""
    return rows * (20 + max(device.sort_bytes, 28))


def events_by_unique(device: Device, keys: I64) -> UniqueRows:
    """Returns the events of each unique reflection. Those with a negative key are left out."""
    kept = device.where(keys >= 0)
    found = _rows_by_key(device, keys.take(kept))
    return found._replace(rows=kept.take(found.rows))


def join_blocks(device: Device, keys: Sequence[I64], events: Sequence[I32]) -> UniqueIndex:
    """Returns the index, given each block's unique reflections and their numbers of events."""
    return UniqueIndex(device, _rows_by_key(device, joined(device, keys)), joined(device, events))


def joined(device: Device, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return device.xp.concatenate(arrays) if len(arrays) > 1 else arrays[0]


def _rows_by_key(device: Device, keys: I64) -> UniqueRows:
    order = device.sort_order(keys)
    keys = keys.take(order)
    starts = device.run_starts(keys)
    return UniqueRows(keys.take(starts[:-1]), starts, order)


def positions_in_index(index: UniqueIndex, own: UniqueRows, events: int) -> I32:
    """Returns the position in the index of each of a block's events, or −1 if it is left out."""
    position = index.device.xp.full(events, -1, np.int32)
    _find_positions(index.device, len(own.keys), own, index.uniques.keys, position)
    return position


@ItemKernel
def _find_positions(u: int, own: UniqueRows, keys: I64, position: I32) -> None:
    low = 0
    span = int(keys.size)
    while span > 1:
        step = span >> 1
        low = low + step if keys[low + step] <= own.keys[u] else low
        span -= step
    for at in range(int(own.starts[u]), int(own.starts[u + 1])):
        position[own.rows[at]] = low


def add_by_unique(device: Device, uniques: UniqueRows, pairs: F64) -> F64:
    """Returns two sums for each unique reflection, given two numbers for each row."""
    sums = device.empty(2 * len(uniques.keys), np.float64)
    _add_pairs(device, len(uniques.keys), uniques, pairs, sums)
    return sums


def pair_sums(uniques: UniqueRows, u: int, pairs: F64) -> tuple[float, float]:
    """For kernels: returns the two sums of `add_by_unique` for one unique reflection."""
    first = 0.0
    second = 0.0
    for at in range(int(uniques.starts[u]), int(uniques.starts[u + 1])):
        row = int(uniques.rows[at])
        first += pairs[2 * row]
        second += pairs[2 * row + 1]
    return first, second


@ItemKernel
def _add_pairs(u: int, uniques: UniqueRows, pairs: F64, sums: F64) -> None:
    first, second = pair_sums(uniques, u, pairs)
    sums[2 * u] = first
    sums[2 * u + 1] = second
