"""The last pass over a group block: merged values, half sets, and the sums behind the R factors."""

from math import nan, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.compute.steps import declares, row_bytes
from jfmerge.merging.weighing import Means, WeighedBlock
from jfmerge.merging.weights import Weights
from jfmerge.records.arrays import F64, I64
from jfmerge.records.merged import MergedReflections, ScaledFulls
from jfmerge.records.rows import CLIPPED
from jfmerge.scaling.fates import FATES, KEPT, SYSTEMATICALLY_ABSENT
from jfmerge.scaling.fulls import Fulls
from jfmerge.scaling.groups import Groups
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import unpack_indices

_STRONG = 6.0


class Agreement(NamedTuple):
    """One row per unique reflection. A half without fulls has NaN."""

    total: F64
    """Σ I"""
    deviation: F64
    """Σ |I − mean|"""
    weighted_deviation: F64
    """The same with each full counted by its share of the weight."""
    scatter: F64
    """Σ w (I − mean)²"""
    plus_total: F64
    plus_deviation: F64
    minus_deviation: F64
    first_half: F64
    second_half: F64
    half_variance: F64
    """Of the difference between the halves."""
    first_difference: F64
    second_difference: F64
    """I(+) − I(−) in each half."""
    difference_variance: F64


class MergedTable(NamedTuple):
    """The unique reflections that have fulls, in host memory."""

    groups: Groups
    means: Means
    agreement: Agreement


class Tally(NamedTuple):
    rows_by_fate: I64
    fulls_by_fate: I64
    clipped_fulls: int
    strong_absences: int


def _merge_bytes(weighed: WeighedBlock) -> int:
    block = weighed.block
    table = 2 * row_bytes(Agreement) + row_bytes(Groups) + row_bytes(Means) + 12
    # A GPU hands the table to the host before it tallies.
    return len(block.groups.key) * table + len(block.group) * (4 + block.device.group_bytes)


@declares(_merge_bytes)
def merge_block(weighed: WeighedBlock) -> tuple[MergedTable, Tally]:
    block, device = weighed.block, weighed.block.device
    count = len(block.groups.key)
    agreement = device.empty_record(Agreement, count)
    _compare_fulls(device, count, block.groups, weighed.weights, weighed.means, agreement)
    measured = device.where(weighed.means.weight > 0)
    table = MergedTable(
        device.download_record(device.take(block.groups, measured)),
        device.download_record(device.take(weighed.means, measured)),
        device.download_record(device.take(agreement, measured)),
    )
    by_fate = device.group_by(weighed.weights.fate.astype(np.int32), FATES)
    rows, fulls, clipped, strong = _tally_terms(by_fate, block.fulls, weighed.weights).astype(
        np.int64
    )
    return table, Tally(rows, fulls, int(clipped[KEPT]), int(strong[SYSTEMATICALLY_ABSENT]))


def join_tables(tables: list[MergedTable]) -> MergedTable:
    if len(tables) == 1:
        return tables[0]
    order = np.argsort(np.concatenate([table.groups.key for table in tables]))
    return MergedTable._make(
        type(parts[0])._make(np.concatenate(columns)[order] for columns in zip(*parts, strict=True))
        for parts in zip(*tables, strict=True)
    )


def merged_reflections(
    table: MergedTable, crystal: Crystal, wavelength: float
) -> MergedReflections:
    groups, means = table.groups, table.means
    centric = groups.centric != 0

    def hand(value: F64, weight: F64) -> tuple[F64, F64]:
        weight = np.where(centric, means.weight, np.where(weight > 0, weight, np.nan))
        return np.where(centric, means.mean, np.where(weight > 0, value, np.nan)), weight**-0.5

    plus, sigma_plus = hand(means.plus, means.plus_weight)
    minus, sigma_minus = hand(means.minus, means.minus_weight)
    return MergedReflections(
        space_group=crystal.space_group,
        cell=crystal.cell,
        wavelength=wavelength,
        hkl=unpack_indices(groups.key),
        d=groups.inverse_d2**-0.5,
        intensity=means.mean,
        sigma=means.weight**-0.5,
        intensity_plus=plus,
        sigma_plus=sigma_plus,
        intensity_minus=minus,
        sigma_minus=sigma_minus,
        amplitude=np.abs(means.mean) ** 0.5,
        amplitude_sigma=means.weight**-0.25,
        amplitude_plus=np.abs(plus) ** 0.5,
        amplitude_sigma_plus=sigma_plus**0.5,
        amplitude_minus=np.abs(minus) ** 0.5,
        amplitude_sigma_minus=sigma_minus**0.5,
        free_flag=(groups.lot % 20).astype(np.uint8),
        epsilon=groups.epsilon,
        observations=means.plus_count + means.minus_count,
        centric=centric,
        on_ice_ring=groups.on_ice_ring != 0,
    )


def _scaled_bytes(weighed: WeighedBlock) -> int:
    """A GPU hands each column to the host before it makes the next."""
    block = weighed.block
    if block.device.name == "gpu":
        return 18 * len(block.group)
    return 56 * len(block.group) + 40 * len(block.groups.key)


@declares(_scaled_bytes)
def scaled_fulls(weighed: WeighedBlock) -> ScaledFulls:
    block, fulls, weights = weighed.block, weighed.block.fulls, weighed.weights
    device = block.device
    kept = device.where(weights.fate == KEPT)

    def host(column: NDArray[Any]) -> NDArray[Any]:
        return device.download(column.take(kept))

    return ScaledFulls(
        hkl=unpack_indices(device.download(block.groups.key)).take(host(block.group), axis=0),
        isym=host(block.isym),
        frame=host(fulls.frame),
        intensity=host(weights.value),
        sigma=host(device.xp.sqrt(weights.variance)),
        scale=host(weights.factor * fulls.frame_factor),
        fraction=host(fulls.fraction),
        angle=host(fulls.angle),
        x=host(fulls.x),
        y=host(fulls.y),
    )


def join_scaled_fulls(parts: list[ScaledFulls]) -> ScaledFulls:
    if len(parts) == 1:
        return parts[0]
    return ScaledFulls(
        **{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])}
    )


@SumKernel
def _tally_terms(i: int, fulls: Fulls, weights: Weights) -> tuple[float, float, float, float]:
    clipped = (fulls.flags[i] & CLIPPED) != 0
    strong = weights.value[i] > _STRONG * sqrt(float(weights.variance[i]))
    return float(fulls.rows[i]), 1.0, 1.0 if clipped else 0.0, 1.0 if strong else 0.0


@ItemKernel
def _compare_fulls(g: int, groups: Groups, weights: Weights, means: Means, out: Agreement) -> None:
    first = int(groups.first[g])
    middle = int(groups.first_minus[g])
    stop = int(groups.stop[g])
    total = 0.0
    plus_total = 0.0
    deviation = 0.0
    weighted = 0.0
    scatter = 0.0
    plus_deviation = 0.0
    minus_deviation = 0.0
    for i in range(first, stop):
        if weights.fate[i] == KEPT:
            value = float(weights.value[i])
            away = abs(value - means.mean[g])
            total += value
            deviation += away
            weighted += away / weights.variance[i]
            scatter += away * away / weights.variance[i]
            if i < middle:
                plus_total += value
                plus_deviation += abs(value - means.plus[g])
            else:
                minus_deviation += abs(value - means.minus[g])
    out.total[g] = total
    out.deviation[g] = deviation
    out.weighted_deviation[g] = (
        weighted * (means.plus_count[g] + means.minus_count[g]) / means.weight[g]
    )
    out.scatter[g] = scatter
    out.plus_total[g] = plus_total
    out.plus_deviation[g] = plus_deviation
    out.minus_deviation[g] = minus_deviation

    # Fulls stand in the order of a hash. Dealing them out in turn balances hands and group alike.
    turn = groups.lot[g] & 1
    plus_1, plus_weight_1 = _half_sums(weights, first, middle, turn)
    plus_2, plus_weight_2 = _half_sums(weights, first, middle, turn + 1)
    minus_1, minus_weight_1 = _half_sums(weights, middle, stop, turn + means.plus_count[g])
    minus_2, minus_weight_2 = _half_sums(weights, middle, stop, turn + means.plus_count[g] + 1)
    first_variance = _inverse(plus_weight_1 + minus_weight_1)
    second_variance = _inverse(plus_weight_2 + minus_weight_2)
    out.first_half[g] = (plus_1 + minus_1) * first_variance
    out.second_half[g] = (plus_2 + minus_2) * second_variance
    out.half_variance[g] = first_variance + second_variance
    out.first_difference[g] = plus_1 * _inverse(plus_weight_1) - minus_1 * _inverse(minus_weight_1)
    out.second_difference[g] = plus_2 * _inverse(plus_weight_2) - minus_2 * _inverse(minus_weight_2)
    of_plus = _inverse(plus_weight_1) + _inverse(plus_weight_2)
    out.difference_variance[g] = of_plus + _inverse(minus_weight_1) + _inverse(minus_weight_2)


def _half_sums(weights: Weights, first: int, stop: int, turn: int) -> tuple[float, float]:
    top = 0.0
    bottom = 0.0
    dealt = int(turn)
    for i in range(first, stop):
        if weights.fate[i] == KEPT:
            if (dealt & 1) == 0:
                weight = 1.0 / weights.variance[i]
                top += weight * weights.value[i]
                bottom += weight
            dealt += 1
    return top, bottom


def _inverse(weight: float) -> float:
    return 1.0 / weight if weight > 0.0 else nan
