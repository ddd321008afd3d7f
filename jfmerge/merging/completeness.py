"""How many unique reflections each shell could hold."""

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F64, I32
from jfmerge.records.limits import index_reach
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import (
    Symmetry,
    breaks_centring,
    in_asymmetric_unit,
    inverse_d_squared,
    site_symmetry,
)

# A launch cannot be interrupted, and this many take a fraction of a second on one core.
_POINTS_PER_LAUNCH = 1 << 26


def counting_bytes(crystal: Crystal, edges: F64) -> int:
    return _lines(crystal, edges)[1] * 8 * len(edges)


def possible_reflections(device: Device, crystal: Crystal, edges: F64) -> F64:
    """(2, shells): all reflections that are not absent, and the acentric ones among them."""
    (lines, step), (h, k, l) = _lines(crystal, edges), index_reach(crystal.cell, edges[-1])
    symmetry, on_device = device.upload_record(crystal.symmetry), device.upload(edges)
    total = np.zeros((2, len(edges) - 1))
    for first in range(0, lines, step):
        count = min(step, lines - first)
        counts = device.zeros(count * total.size, np.int32)
        _count_lines(device, count, first, h, k, l, symmetry, on_device, counts)
        total += device.download(counts.reshape(count, *total.shape).sum(axis=0))
        del counts
    return total


def _lines(crystal: Crystal, edges: F64) -> tuple[int, int]:
    """How many lines of indices run along l, and how many of them one launch takes."""
    along_h, along_k, along_l = (2 * each + 1 for each in index_reach(crystal.cell, edges[-1]))
    return along_h * along_k, min(along_h * along_k, _POINTS_PER_LAUNCH // max(along_l, 256))


@ItemKernel
def _count_lines(
    line: int,
    first: int,
    reach_h: int,
    reach_k: int,
    reach_l: int,
    symmetry: Symmetry,
    edges: F64,
    counts: I32,
) -> None:
    h = (first + line) // (2 * reach_k + 1) - reach_h
    k = (first + line) % (2 * reach_k + 1) - reach_k
    shells = edges.size - 1
    for l in range(-reach_l, reach_l + 1):
        if not in_asymmetric_unit(symmetry, h, k, l) or breaks_centring(symmetry, h, k, l):
            continue
        inverse_d2 = inverse_d_squared(symmetry, h, k, l)
        if inverse_d2 <= edges[0] or inverse_d2 > edges[shells]:
            continue
        shell = 0
        while inverse_d2 > edges[shell + 1]:
            shell += 1
        _, centric, absent = site_symmetry(symmetry, h, k, l)
        if not absent:
            counts[2 * line * shells + shell] += 1
            counts[(2 * line + 1) * shells + shell] += 0 if centric else 1
