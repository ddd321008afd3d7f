"""The table of merged reflections, with the half sets and the deviations that statistics need.

The fulls of each Friedel mate are ordered by a hash and dealt to the two half sets in turn. Each
half is a weighted mean. The reflections of all blocks are joined in one table, which stays on the
device. `statistics.py` turns it into R factors and CC½.
"""

from dataclasses import dataclass
from math import nan, sqrt
from typing import NamedTuple

from jfmerge.compute.blocks import declares, row_bytes
from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.intensities import Columns, Intensities, sort_by_resolution, sorting_bytes
from jfmerge.merging.means import Means, WeightedBlock
from jfmerge.merging.rejection_codes import KEPT
from jfmerge.merging.unique_reflections import UniqueReflections
from jfmerge.merging.weights import Weights
from jfmerge.records.arrays import F32, F64, I32
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import Symmetry


class Agreement(NamedTuple):
    """How well the n fulls of each unique reflection agree. What needs more fulls is NaN."""

    fulls: I32
    total: F32
    """Σ I"""
    deviation: F32
    """Σ |I − mean|"""
    weighted_deviation: F32
    """n Σ w |I − mean| / Σ w"""
    scatter: F32
    """The variance of the mean by the scatter: Σ w (I − mean)² / ((n − 1) Σ w)."""
    mates_total: F32
    mates_deviation: F32
    """The denominator and the numerator of R_meas, with I(+) and I(−) kept apart."""
    deviate: F32
    """I(+) − I(−) over its σ."""
    first_half: F32
    second_half: F32
    half_variance: F32
    """The variance of the difference between the two half sets."""
    first_difference: F32
    second_difference: F32
    """I(+) − I(−) in the first and in the second half set."""
    difference_variance: F32
    balanced_variance: F32
    """What `difference_variance` would be if both half sets had equal weights."""


class Mates(NamedTuple):
    """The means of I(+) and I(−), as in `Means`, and the number of fulls of both."""

    plus: F64
    plus_weight: F64
    minus: F64
    minus_weight: F64
    fulls: I32


@dataclass(frozen=True, eq=False)
class BlockTable:
    """The unique reflections of one block, with or without fulls, sorted by index."""

    device: Device
    symmetry: Symmetry
    columns: Columns
    mates: Mates
    agreement: Agreement


@dataclass(frozen=True, eq=False)
class MergedTable:
    """The unique reflections of all blocks that have fulls, on a device."""

    data: Intensities
    agreement: Agreement
    """In the order of `data`."""
    columns: Columns
    mates: Mates
    """Both as the blocks have them, one block after the other."""
    by_index: I32
    """The rows of those two that have fulls, in the order of their indices."""


@declares(lambda weighted: len(weighted.block.uniques.key) * row_bytes(Agreement))
def compare_block(weighted: WeightedBlock) -> BlockTable:
    """Returns the block's unique reflections with their means and half sets."""
    uniques, means, device = weighted.block.uniques, weighted.means, weighted.block.device
    agreement = device.empty_record(Agreement, len(uniques.key))
    _compare_fulls(device, len(uniques.key), uniques, weighted.weights, means, agreement)
    of_site = uniques.epsilon, uniques.centric, uniques.on_ice_ring
    columns = Columns(uniques.key, uniques.inverse_d2, means.mean, means.weight, *of_site)
    mates = Mates(means.plus, means.plus_weight, means.minus, means.minus_weight, agreement.fulls)
    return BlockTable(device, weighted.block.symmetry, columns, mates, agreement)


def table_bytes(parts: list[BlockTable], beside: int) -> int:
    """Returns the most bytes that `join_tables` holds, or its table with `beside` for each row."""
    joins = len(parts) > 1
    table = (1 + joins) * row_bytes(Columns) + joins * row_bytes(Mates) + row_bytes(Agreement) + 8
    joining = sorting_bytes(parts[0].device) + joins * row_bytes(Agreement)
    return sum(len(part.columns.key) for part in parts) * (table + max(joining, beside))


def join_tables(parts: list[BlockTable], crystal: Crystal) -> MergedTable | None:
    """Returns the tables of all blocks as one, or None if no reflection has a full."""
    device = parts[0].device
    columns = device.join([part.columns for part in parts])
    mates = device.join([part.mates for part in parts])
    rows = device.where(mates.fulls)
    if len(rows) == 0:
        return None
    if len(parts) > 1:
        rows = device.gather(rows, device.sort_order(device.gather(columns.key, rows)))
    data, order = sort_by_resolution(device, crystal, parts[0].symmetry, columns, rows)
    agreement = device.take(device.join([part.agreement for part in parts]), order)
    return MergedTable(data, agreement, columns, mates, rows)


@ItemKernel
def _compare_fulls(
    u: int, uniques: UniqueReflections, weights: Weights, means: Means, out: Agreement
) -> None:
    first, middle, stop = int(uniques.first[u]), int(uniques.first_minus[u]), int(uniques.stop[u])
    mean, plus, minus = float(means.mean[u]), float(means.plus[u]), float(means.minus[u])
    total, deviation, weighted, scatter = 0.0, 0.0, 0.0, 0.0
    plus_total, plus_deviation, minus_deviation = 0.0, 0.0, 0.0
    # Σ w I and Σ w of each Friedel mate in the first and the second half set.
    plus_1, plus_weight_1, plus_2, plus_weight_2 = 0.0, 0.0, 0.0, 0.0
    minus_1, minus_weight_1, minus_2, minus_weight_2 = 0.0, 0.0, 0.0, 0.0
    # The fulls are in hash order. Alternating balances each Friedel mate and the whole reflection.
    turn = float(uniques.hash_code[u] & 1)
    for i in range(first, stop):
        if weights.rejection[i] == KEPT:
            value, weight = float(weights.value[i]), 1.0 / float(weights.variance[i])
            away = abs(value - mean)
            total += value
            deviation += away
            weighted += weight * away
            scatter += weight * away * away
            is_plus = 1.0 if i < middle else 0.0
            is_minus, weight_1, weight_2 = 1.0 - is_plus, weight * (1.0 - turn), weight * turn
            turn = 1.0 - turn
            plus_total += is_plus * value
            plus_deviation += is_plus * abs(value - plus)
            minus_deviation += is_minus * abs(value - minus)
            plus_1 += is_plus * weight_1 * value
            plus_2 += is_plus * weight_2 * value
            minus_1 += is_minus * weight_1 * value
            minus_2 += is_minus * weight_2 * value
            plus_weight_1 += is_plus * weight_1
            plus_weight_2 += is_plus * weight_2
            minus_weight_1 += is_minus * weight_1
            minus_weight_2 += is_minus * weight_2

    of_plus, of_minus = int(means.plus_count[u]), int(means.minus_count[u])
    count, variance = of_plus + of_minus, _inverse(float(means.weight[u]))
    # Beyond a resolution cut the means are stale, but no full is kept.
    kept = plus_weight_1 + plus_weight_2 + minus_weight_1 + minus_weight_2 > 0.0
    out.fulls[u] = count if kept else 0
    out.total[u] = total
    out.deviation[u] = deviation
    out.weighted_deviation[u] = weighted * count * variance
    out.scatter[u] = scatter * variance * _inverse(count - 1.0)
    minus_total = total - plus_total
    out.mates_total[u] = plus_total * (of_plus > 1) + minus_total * (of_minus > 1)
    out.mates_deviation[u] = plus_deviation * unbias(of_plus) + minus_deviation * unbias(of_minus)
    of_difference = _inverse(float(means.plus_weight[u])) + _inverse(float(means.minus_weight[u]))
    out.deviate[u] = (plus - minus) / sqrt(of_difference)
    out.balanced_variance[u] = 4.0 * of_difference

    first_variance = _inverse(plus_weight_1 + minus_weight_1)
    second_variance = _inverse(plus_weight_2 + minus_weight_2)
    out.first_half[u] = (plus_1 + minus_1) * first_variance
    out.second_half[u] = (plus_2 + minus_2) * second_variance
    out.half_variance[u] = first_variance + second_variance
    per_plus_1, per_minus_1 = _inverse(plus_weight_1), _inverse(minus_weight_1)
    per_plus_2, per_minus_2 = _inverse(plus_weight_2), _inverse(minus_weight_2)
    out.first_difference[u] = plus_1 * per_plus_1 - minus_1 * per_minus_1
    out.second_difference[u] = plus_2 * per_plus_2 - minus_2 * per_minus_2
    out.difference_variance[u] = per_plus_1 + per_plus_2 + per_minus_1 + per_minus_2


def unbias(count: int) -> float:
    """For kernels: returns the √(n / (n − 1)) of R_meas, or 0 for fewer than two fulls."""
    return sqrt(count / (count - 1.0)) if count > 1 else 0.0


def _inverse(weight: float) -> float:
    return 1.0 / weight if weight > 0.0 else nan
