"""Fulls, and the blocks that hold them sorted by unique reflection.

Fulls are made in blocks of frames. `split_by_orbit` and `gather_uniques` shuffle them into blocks
that each hold every full of their unique reflections, so that means, outliers and statistics need
no other block. In kernels, `i` counts fulls and `u` unique reflections.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from jfmerge.compute.blocks import declares, row_bytes
from jfmerge.compute.device import Device, DeviceName, Grouping
from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, mix_hash
from jfmerge.records.arrays import F32, F64, I16, I32, I64, U8, Mask
from jfmerge.records.rows import ON_ICE_RING
from jfmerge.symmetry.index_box import IndexBox, index_box, largest_indices, place_in_box
from jfmerge.symmetry.indices import (
    Symmetry,
    hash_index,
    inverse_d_squared,
    lattice_orbit,
    site_symmetry,
    to_asymmetric_unit,
    unpack_index,
)

HELD_OUT_FOLDS = 5
NO_FOLD = -1
_HASH_BITS = 20
# A full's key is its unique reflection, followed by one bit for the Friedel mate and by its hash.
_PLACE_SHIFT = _HASH_BITS + 1
_MAX_PIXELS = 1e6


class Fulls(NamedTuple):
    """One row per full. At a true intensity I, its variance is v0 + v1 I + (extra_error I)²."""

    h: I16
    k: I16
    l: I16
    frame: I32
    """The frame that recorded most of it."""
    intensity: F32
    v0: F32
    v1: F32
    extra_error: F32
    frame_factor: F32
    """The factor that the frame scales have already applied to it."""
    profile_share: F32
    """The weight of the profile-fitted intensity in it, from 0 to 1."""
    profile_excess: F32
    """Its profile-fitted minus its summed intensity; 0 unless the job chooses between the two."""
    fraction: F32
    """The sum of its partialities."""
    angle: F32
    x: F32
    y: F32
    flags: U8
    rows: I32
    """How many input rows it holds."""


@dataclass(frozen=True, eq=False)
class FullBlock:
    """The fulls of one block of frames, on a device."""

    device: Device
    fulls: Fulls
    rows_by_code: I64
    """The number of input rows with each rejection code, in host memory."""


class UniqueReflections(NamedTuple):
    """One row per unique reflection, sorted by index."""

    key: I64
    first: I32
    first_minus: I32
    stop: I32
    """The fulls of I(+) run from `first`, and those of I(−) from `first_minus` up to `stop`. All
    fulls of a centric reflection count as I(+). Within a Friedel mate they are ordered by a hash.
    """
    inverse_d2: F64
    epsilon: U8
    centric: U8
    absent: U8
    on_ice_ring: U8
    hash_code: I64
    """A 32-bit hash of the index, for reproducible random samples of unique reflections."""


@dataclass(frozen=True, eq=False)
class UniqueBlock:
    """All fulls of some unique reflections, on a device, sorted by unique reflection."""

    device: Device
    symmetry: Symmetry
    fulls: Fulls
    unique: I32
    """For each full, its row in `uniques`."""
    isym: U8
    """For each full, the ISYM of an MTZ file: odd for I(+) and even for I(−)."""
    uniques: UniqueReflections
    by_frame: Grouping


def is_held_out(hash_code: int, fold: int) -> bool:
    """For kernels: returns whether a unique reflection is in the fold that is kept out of every
    fit.
    """
    return (hash_code * HELD_OUT_FOLDS) >> 32 == fold


def held_out_keys(keys: I64, fold: int) -> Mask:
    """Returns `is_held_out` for packed indices in host memory."""
    if fold == NO_FOLD:
        return np.zeros(len(keys), bool)
    return np.asarray(is_held_out(hash_index(cast(int, keys)), fold))


def _split_bytes(block: FullBlock, _: Symmetry, parts: int) -> int:
    return 0 if parts == 1 else len(block.fulls.h) * (row_bytes(Fulls) + 16)


@declares(_split_bytes)
def split_by_orbit(block: FullBlock, symmetry: Symmetry, parts: int) -> list[Fulls]:
    """Splits the fulls into one part for each new block, by a hash of the index.

    Indices that any rotation of the lattice relates go to the same part, so the blocks serve every
    space group of that lattice.
    """
    if parts == 1:
        return [block.fulls]
    device, fulls = block.device, block.fulls
    destination = device.empty(len(fulls.h), np.int64)
    _destinations(device, len(fulls.h), fulls, device.upload_record(symmetry), parts, destination)
    starts = [0, *np.cumsum(device.histogram(destination, parts)).tolist()]
    order = device.sort_order(destination)
    del destination
    return [device.take(fulls, order[first:stop]) for first, stop in pairwise(starts)]


def _gathering_bytes(parts: list[Fulls], *_: Any) -> int:
    """Returns the memory for the keys, the sort orders, the sorted fulls, and either the joined
    fulls or one unique reflection for each full.
    """
    beside = row_bytes(Fulls) if len(parts) > 1 else row_bytes(UniqueReflections)
    return sum(len(part.h) for part in parts) * (row_bytes(Fulls) + beside + 40)


@declares(_gathering_bytes)
def gather_uniques(
    parts: list[Fulls], device_name: DeviceName, symmetry: Symmetry, numbers: I32
) -> UniqueBlock:
    """Joins the parts from all blocks of frames, and sorts them by unique reflection.

    `numbers` has, for each frame of the job, the number that goes into the hash of its fulls. That
    hash decides their order, and so the half sets.
    """
    device = get_device(device_name)
    fulls = device.join(parts)
    count = len(fulls.h)
    rotations = np.abs(symmetry.rotations).reshape(-1, 3, 3)
    reach = (largest_indices(device, fulls.h, fulls.k, fulls.l) @ rotations).max(axis=0)
    box, symmetry = index_box(reach.tolist(), 1 << _PLACE_SHIFT), device.upload_record(symmetry)
    keys, is_first = device.empty(count, np.int64), device.empty(count, np.uint8)
    _sort_keys(device, count, fulls, symmetry, device.upload(numbers), box, keys)
    order = device.sort_order(keys)
    _mark_first(device, count, keys, order, is_first)
    del keys
    fulls, starts = device.take(fulls, order), device.segment_starts(is_first)
    del order
    by_frame = device.group_by(fulls.frame, len(numbers))
    unique, isym = device.empty(count, np.int32), device.empty(count, np.uint8)
    uniques = device.empty_record(UniqueReflections, len(starts) - 1)
    _describe_uniques(device, len(uniques.key), starts, fulls, symmetry, unique, isym, uniques)
    return UniqueBlock(device, symmetry, fulls, unique, isym, uniques, by_frame)


def screw_bytes(block: UniqueBlock) -> int:
    return len(block.unique) + len(block.uniques.key)


def with_screw_axes(block: UniqueBlock, symmetry: Symmetry) -> UniqueBlock:
    """Returns the block with the absences and ISYM of a space group that has the same rotations."""
    device, symmetry = block.device, block.device.upload_record(symmetry)
    uniques = block.uniques._replace(absent=device.empty(len(block.uniques.key), np.uint8))
    isym = device.empty(len(block.unique), np.uint8)
    _relabel_uniques(device, len(uniques.key), block.fulls, symmetry, uniques, isym)
    return replace(block, symmetry=symmetry, isym=isym, uniques=uniques)


@ItemKernel
def _relabel_uniques(
    u: int, fulls: Fulls, symmetry: Symmetry, uniques: UniqueReflections, isym: U8
) -> None:
    h, k, l = unpack_index(int(uniques.key[u]))
    uniques.absent[u] = 1 if site_symmetry(symmetry, h, k, l)[2] else 0
    for i in range(int(uniques.first[u]), int(uniques.stop[u])):
        isym[i] = _reduced(symmetry, fulls, i)[1]


def _reduced(symmetry: Symmetry, fulls: Fulls, i: int) -> tuple[int, int]:
    return to_asymmetric_unit(symmetry, int(fulls.h[i]), int(fulls.k[i]), int(fulls.l[i]))


@ItemKernel
def _destinations(i: int, fulls: Fulls, symmetry: Symmetry, parts: int, destination: I64) -> None:
    orbit = lattice_orbit(symmetry, _reduced(symmetry, fulls, i)[0])
    destination[i] = mix_hash(hash_index(orbit), 1) % parts


@ItemKernel
def _sort_keys(
    i: int, fulls: Fulls, symmetry: Symmetry, numbers: I32, box: IndexBox, keys: I64
) -> None:
    key, isym = _reduced(symmetry, fulls, i)
    centric = site_symmetry(symmetry, int(fulls.h[i]), int(fulls.k[i]), int(fulls.l[i]))[1]
    minus = 0 if centric else 1 - (isym & 1)
    # The hash must not depend on which of the equivalent indices the file has.
    hash_code = mix_hash(hash_index(key), int(numbers[fulls.frame[i]]))
    if abs(fulls.x[i]) < _MAX_PIXELS:
        hash_code = mix_hash(hash_code, int(abs(fulls.x[i])))
    h, k, l = unpack_index(key)
    place = place_in_box(box, h, k, l)
    keys[i] = (place << _PLACE_SHIFT) | (minus << _HASH_BITS) | (hash_code >> (32 - _HASH_BITS))


@ItemKernel
def _mark_first(i: int, keys: I64, order: I32, is_first: U8) -> None:
    change = (keys[order[i]] ^ keys[order[max(i - 1, 0)]]) >> _PLACE_SHIFT
    is_first[i] = 1 if i == 0 or change != 0 else 0


@ItemKernel
def _describe_uniques(
    u: int,
    starts: I32,
    fulls: Fulls,
    symmetry: Symmetry,
    unique: I32,
    isym: U8,
    uniques: UniqueReflections,
) -> None:
    first = int(starts[u])
    stop = int(starts[u + 1])
    key = _reduced(symmetry, fulls, first)[0]
    h, k, l = unpack_index(key)
    epsilon, centric, absent = site_symmetry(symmetry, h, k, l)
    plus = 0
    ice = 0
    for i in range(first, stop):
        route = _reduced(symmetry, fulls, i)[1]
        unique[i] = u
        isym[i] = route
        plus += route & 1
        ice = ice | (fulls.flags[i] & ON_ICE_RING)
    uniques.key[u] = key
    uniques.first[u] = first
    uniques.first_minus[u] = stop if centric else first + plus
    uniques.stop[u] = stop
    uniques.inverse_d2[u] = inverse_d_squared(symmetry, h, k, l)
    uniques.epsilon[u] = epsilon
    uniques.centric[u] = 1 if centric else 0
    uniques.absent[u] = 1 if absent else 0
    uniques.on_ice_ring[u] = 1 if ice != 0 else 0
    uniques.hash_code[u] = hash_index(key)
