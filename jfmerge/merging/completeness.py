"""How many unique reflections each shell could hold."""

from math import ceil, prod, sqrt

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I32
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import (
    Symmetry,
    breaks_centring,
    in_asymmetric_unit,
    inverse_d_squared,
    site_symmetry,
)


def counting_bytes(crystal: Crystal, edges: F64) -> int:
    reach_h, reach_k, _ = _reach(crystal, edges)
    return (2 * reach_h + 1) * (2 * reach_k + 1) * 8 * len(edges)


def possible_reflections(device: Device, crystal: Crystal, edges: F64) -> F64:
    """(2, shells): all reflections that are not absent, and the acentric ones among them."""
    reach_h, reach_k, reach_l = _reach(crystal, edges)
    lines, shells = (2 * reach_h + 1) * (2 * reach_k + 1), len(edges) - 1
    counts = device.zeros(lines * 2 * shells, np.int32)
    symmetry = device.upload_record(crystal.symmetry)
    _count_lines(device, lines, reach_h, reach_k, reach_l, symmetry, device.upload(edges), counts)
    return device.download(counts.reshape(lines, 2, shells).sum(axis=0)).astype(np.float64)


def _reach(crystal: Crystal, edges: F64) -> list[int]:
    reach = [ceil(length * sqrt(edges[-1])) for length in crystal.cell[:3]]
    limits.LATTICE_POINTS.check(prod(2 * each + 1 for each in reach))
    return reach


@ItemKernel
def _count_lines(
    line: int, reach_h: int, reach_k: int, reach_l: int, symmetry: Symmetry, edges: F64, counts: I32
) -> None:
    h = line // (2 * reach_k + 1) - reach_h
    k = line % (2 * reach_k + 1) - reach_k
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
