"""Short keys for Miller indices: their places in a box, for sorts, and hashes, for tables."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from jfmerge.compute.device import Device
from jfmerge.errors import InputError
from jfmerge.records.arrays import I16


class IndexBox(NamedTuple):
    """The largest |h|, |k| and |l|, and the number of indices within these."""

    h: int
    k: int
    l: int
    points: int


def largest_indices(device: Device, *columns: I16) -> list[int]:
    """Returns the largest size of an index in each column."""
    return [max(map(abs, device.extremes(column))) if len(column) else 0 for column in columns]


def index_box(reach: Sequence[int], keys_per_index: int) -> IndexBox:
    """Returns the box of this reach. It is refused unless its keys fit 63 bits."""
    sides = [2 * each + 1 for each in reach]
    if prod(sides) * keys_per_index >= 1 << 63:
        raise InputError(f"the indices span {sides}, more than any crystal gives")
    return IndexBox(reach[0], reach[1], reach[2], prod(sides))


def place_in_box(box: IndexBox, h: int, k: int, l: int) -> int:
    """For kernels: returns a number below `box.points` that sorts by h, then k, then l."""
    return ((h + box.h) * (2 * box.k + 1) + k + box.k) * (2 * box.l + 1) + l + box.l


def short_hash(h: int, k: int, l: int, bits: int) -> int:
    """For kernels: returns a hash of up to 32 bits, which is quick but not random.

    Multipliers without a simple ratio spread the points of a lattice evenly.
    """
    return ((0xD1B54A33 * h + 0xABC98389 * k + 0x8CB92BA7 * l) & 0xFFFFFFFF) >> (32 - bits)
