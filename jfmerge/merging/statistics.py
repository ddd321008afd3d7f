"""Merging statistics, by resolution shell and overall.

With M the weighted mean of a reflection's n fulls, and sums over reflections with n ≥ 2:

  R_merge = Σ |I − M| / Σ I
  R_meas  = Σ √(n / (n − 1)) |I − M| / Σ I
  R_pim   = Σ √(1 / (n − 1)) |I − M| / Σ I
  CC½     = Pearson's correlation between the means of two half sets (merge.py)
  CC*     = √(2 CC½ / (1 + CC½))
  CC_anom = Pearson's correlation of I(+) − I(−) between the half sets

The R factors follow XDS and cctbx. Completeness is against a count of all possible reflections.

R_meas: Diederichs and Karplus, Nature Struct. Biol. 4 (1997) 269. CC½ and CC*: Karplus and
Diederichs, Science 336 (2012) 1030.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import isfinite, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device, Grouping
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.merging.completeness import possible_reflections
from jfmerge.merging.corners import shells_before_corners
from jfmerge.merging.intensities import EQUAL_WITHIN, Columns, Intensities
from jfmerge.merging.merge import Agreement, MergedTable, unbias
from jfmerge.merging.thin_shells import Members, count_up_to
from jfmerge.records.arrays import F32, F64, I32, I64

_MAX_SHELLS = 20
_MIN_PER_SHELL = 100
_QUARTILES_PER_SIGMA = 1.349
# A pair of half sets counts fully in a correlation unless its error is this many times the shell's
# mean intensity, or its variance this many times that of equal halves. Beyond that, as with fulls
# from poor frames, it counts by its weight.
_FULL_WEIGHT_ERROR = 5.0
_FULL_WEIGHT_IMBALANCE = 2.0
# Deviates are sorted by so many bits.
_DEVIATE_BITS = 27


@dataclass(frozen=True)
class ShellStatistics:
    """The statistics of one shell, as fractions and in Å. None where the data give no figure."""

    d_max: float
    d_min: float
    observations: int
    unique: int
    multiplicity: float | None
    completeness: float | None
    mean_intensity: float | None
    i_over_sigma: float | None
    r_merge: float | None
    r_meas: float | None
    r_pim: float | None
    r_meas_weighted: float | None
    cc_half: float | None
    cc_half_sigma_tau: float | None
    cc_star: float | None
    cc_anom: float | None
    r_meas_anom: float | None
    anomalous_completeness: float | None
    anomalous_multiplicity: float | None
    anomalous_slope: float | None
    cc_half_pairs: int
    cc_anom_pairs: int | None
    """How many pairs of half sets the two correlations rest on."""
    r_meas_anom_pairs: int | None
    """How many reflections have I(+) or I(−) at least twice."""


class Statistics(NamedTuple):
    """The statistics of a table."""

    overall: ShellStatistics
    shells: list[ShellStatistics]
    up_to_corners: list[ShellStatistics]
    """For each outer shell that looks like a detector's corners, the total of those before it."""


class ShellSums(NamedTuple):
    """Counts and plain sums, by shell."""

    unique: F64
    observations: F64
    intensity: F64
    i_over_sigma: F64
    acentric: F64
    acentric_observations: F64
    paired: F64
    total: F64
    weighted_total: F64
    mates_total: F64
    """The denominators of the R factors. That with `mates` keeps I(+) and I(−) apart."""
    merge: F64
    meas: F64
    pim: F64
    weighted: F64
    mates: F64
    """Their numerators."""
    halved: F64
    halved_magnitude: F64
    """How many reflections have both half sets, and the sum of their |I|."""
    differenced: F64
    differenced_magnitude: F64
    """How many have I(+) − I(−) in both half sets, and the sum of their |I| + σ."""
    mates_compared: F64
    """How many add to `mates`."""


class Halves(NamedTuple):
    """Weighted sums over the pairs (x, y) of half-set means, by shell."""

    pairs: F64
    weight: F64
    x: F64
    y: F64
    xx: F64
    yy: F64
    xy: F64
    mean: F64
    mean_squared: F64
    error: F64

    def correlation(self) -> F64:
        with np.errstate(divide="ignore", invalid="ignore"):
            x, y, xx, yy, xy = (each / self.weight for each in self[2:7])
            found = (xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y))
        return np.where(self.pairs > 2, found, np.nan)


def shell_edges(data: Intensities, most: int = _MAX_SHELLS) -> F64:
    """Returns the edges, in 1/Å², of shells of equal reciprocal volume that span the data."""
    count = min(max(len(data) // _MIN_PER_SHELL, 1), most)
    # The margins keep the limiting reflections, and their equals, inside.
    low, high = data.lowest**1.5 * (1 - EQUAL_WITHIN), data.highest**1.5 * (1 + EQUAL_WITHIN)
    return np.linspace(low, high, count + 1) ** (2 / 3)


def edges_by_count(data: Intensities) -> F64:
    """Returns the edges, in 1/Å², of shells that hold equal numbers of reflections."""
    edges = shell_edges(data)
    rows = np.arange(1, len(edges) - 1) * len(data) // (len(edges) - 1)
    found = data.columns.inverse_d2.take(data.device.upload(rows.astype(np.int32)))
    # The margin keeps equal reflections together.
    edges[1:-1] = data.device.download(found) * (1 + EQUAL_WITHIN / 2)
    return np.unique(edges)


def shell_starts(data: Intensities, edges: F64) -> I32:
    """Returns the row at which each shell begins, and the last ends, on the device."""
    device = data.device
    starts = device.xp.searchsorted(data.columns.inverse_d2, device.upload(edges), side="right")
    return starts.astype(np.int32)


def statistics_bytes(device: Device) -> int:
    """Returns the most bytes for each reflection that `merging_statistics` holds."""
    return 8 + 2 * (8 + device.sort_bytes)


def merging_statistics(table: MergedTable, edges: F64 | None = None) -> Statistics:
    """Returns the statistics in shells with these `edges` in 1/Å², or else of equal volume."""
    data, device = table.data, table.data.device
    edges = shell_edges(data) if edges is None else edges
    members = Members(device.xp.arange(len(data), dtype=np.int32), shell_starts(data, edges))
    by_shell, count = device.segments(members.starts, len(data)), len(edges) - 1
    of_shells = _shell_terms(by_shell, data.columns, table.agreement)
    counts = possible_reflections(device, data.crystal, data.symmetry, edges)
    inside = shells_before_corners(of_shells[0], counts[0], edges)

    def with_totals(sums: F64) -> F64:
        return np.column_stack([sums, sums.sum(axis=1), sums.cumsum(axis=1)[:, inside - 1 : -1]])

    sums, (possible, acentric) = ShellSums(*with_totals(of_shells)), with_totals(counts)
    halves, differences = (
        Halves(*with_totals(half_set_sums(table, members, by_shell, size, anomalous)))
        for anomalous, size in (
            (False, sums.halved_magnitude / np.maximum(sums.halved, 1)),
            (True, sums.differenced_magnitude / np.maximum(sums.differenced, 1)),
        )
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "multiplicity": sums.observations / sums.unique,
            "completeness": sums.unique / possible,
            "mean_intensity": sums.intensity / sums.unique,
            "i_over_sigma": sums.i_over_sigma / sums.unique,
            **_r_factors(sums),
            **_half_set_correlations(halves),
            "cc_anom": differences.correlation(),
            "anomalous_completeness": sums.paired / acentric,
            "anomalous_multiplicity": sums.acentric_observations / (sums.acentric + sums.paired),
            "anomalous_slope": _anomalous_slopes(table, members.starts, sums),
        }
    d = (edges**-0.5).tolist()
    spans = [*pairwise(d), *((d[0], d_min) for d_min in (d[count], *d[inside:count]))]
    figures = np.array(list(columns.values())).T
    found = [
        ShellStatistics(
            d_max=spans[n][0],
            d_min=spans[n][1],
            observations=int(sums.observations[n]),
            unique=int(sums.unique[n]),
            cc_half_pairs=int(halves.pairs[n]),
            cc_anom_pairs=int(differences.pairs[n]),
            r_meas_anom_pairs=int(sums.mates_compared[n]),
            **dict(zip(columns, row, strict=True)),
        )
        for n, row in enumerate(np.where(np.isfinite(figures), figures, np.array(None)).tolist())
    ]
    return Statistics(found[count], found[:count], found[count + 1 :])


def half_set_sums(
    table: MergedTable, members: Members, by_shell: Grouping, magnitude: F64, anomalous: bool
) -> F64:
    """Returns the fields of `Halves` for CC½, or with `anomalous` those for CC_anom.

    `magnitude` is the mean |I| of the pairs in each shell.
    """
    ordinary = table.data.device.upload((_FULL_WEIGHT_ERROR * magnitude) ** 2)
    columns = table.data.columns, table.agreement
    return _half_terms(by_shell, members, *columns, int(anomalous), ordinary)


def _r_factors(sums: ShellSums) -> dict[str, F64]:
    totals = np.array([sums.total, sums.weighted_total, sums.mates_total])
    total, weighted_total, mates_total = np.where(totals > 0, totals, np.nan)
    return {
        "r_merge": sums.merge / total,
        "r_meas": sums.meas / total,
        "r_pim": sums.pim / total,
        "r_meas_weighted": sums.weighted / weighted_total,
        "r_meas_anom": sums.mates / mates_total,
    }


def _half_set_correlations(halves: Halves) -> dict[str, F64]:
    cc_half = halves.correlation()
    # Assmann, Brehm and Diederichs, J. Appl. Cryst. 49 (2016) 1021.
    error = halves.error / halves.weight
    spread = halves.mean_squared / halves.weight - (halves.mean / halves.weight) ** 2
    return {
        "cc_half": cc_half,
        "cc_half_sigma_tau": np.where(
            halves.pairs > 2, (spread - error) / (spread + error), np.nan
        ),
        "cc_star": np.sqrt(2 * np.where(cc_half >= 0, cc_half, np.nan) / (1 + cc_half)),
    }


def _anomalous_slopes(table: MergedTable, starts: I32, sums: ShellSums) -> F64:
    """Returns the slope of the normal probability plot between its quartiles; 1 without signal.

    The totals without corners, which come last, have none.
    """
    unique, paired = sums.unique[: len(starts)], sums.paired[: len(starts)]
    device, deviates = table.data.device, table.agreement.deviate
    keys = device.empty(2 * len(deviates), np.int64)
    _deviate_keys(device, len(deviates), deviates, starts, keys)
    first, quarter = unique.cumsum() - unique, paired // 4
    places = first + np.array([quarter, np.maximum(paired - 1 - quarter, 0)])
    rows = device.sort_order(keys).take(device.upload(places.astype(np.int32))) % len(deviates)
    lower, upper = device.download(deviates.take(rows)).reshape(2, -1).astype(np.float64)
    slopes = np.full(len(sums.unique), np.nan)
    slopes[: len(starts)] = np.where(paired >= 10, (upper - lower) / _QUARTILES_PER_SIGMA, np.nan)
    return slopes


@ItemKernel
def _deviate_keys(u: int, deviates: F32, starts: I32, keys: I64) -> None:
    """Sorts the deviates within each shell, and then all of them again. NaN comes last."""
    deviate, rank = float(deviates[u]), int((1 << _DEVIATE_BITS) - 1)
    if isfinite(deviate):
        rank = int((1.0 + deviate / (1.0 + abs(deviate))) * ((rank >> 1) - 1))
    keys[u] = ((count_up_to(starts, u) - 1) << _DEVIATE_BITS) | rank
    keys[deviates.size + u] = ((starts.size - 1) << _DEVIATE_BITS) | rank


_ShellTerms = tuple[
    float, float, float, float, float, float, float,
    float, float, float,
    float, float, float, float, float,
    float, float, float, float, float,
]  # fmt: skip


@SumKernel
def _shell_terms(u: int, data: Columns, agreement: Agreement) -> _ShellTerms:
    """Gives the fields of `ShellSums`."""
    count, mean, sigma = int(agreement.fulls[u]), float(data.mean[u]), 1.0 / sqrt(data.weight[u])
    acentric = 1.0 if data.centric[u] == 0 else 0.0
    compared, unbiased = 1.0 if count > 1 else 0.0, unbias(count)
    deviation = compared * agreement.deviation[u]
    halved = 1.0 if isfinite(agreement.half_variance[u]) else 0.0
    differenced = 1.0 if isfinite(agreement.difference_variance[u]) else 0.0
    return (
        1.0,
        float(count),
        mean,
        mean / sigma,
        acentric,
        acentric * count,
        1.0 if isfinite(agreement.deviate[u]) else 0.0,
        compared * agreement.total[u],
        compared * mean * count,
        float(agreement.mates_total[u]),
        deviation,
        deviation * unbiased,
        deviation / sqrt(max(count - 1.0, 1.0)),
        agreement.weighted_deviation[u] * unbiased,
        float(agreement.mates_deviation[u]),
        halved,
        halved * abs(mean),
        differenced,
        differenced * (abs(mean) + sigma),
        0.0 if agreement.mates_total[u] == 0.0 else 1.0,
    )


@SumKernel
def _half_terms(
    j: int, shells: Members, data: Columns, agreement: Agreement, anomalous: int, ordinary: F64
) -> tuple[float, float, float, float, float, float, float, float, float, float]:
    u = int(shells.rows[j])
    variance, balanced = float(agreement.half_variance[u]), 4 / data.weight[u]
    x, y = float(agreement.first_half[u]), float(agreement.second_half[u])
    if anomalous != 0:
        variance = float(agreement.difference_variance[u])
        balanced = float(agreement.balanced_variance[u])
        x, y = float(agreement.first_difference[u]), float(agreement.second_difference[u])
    if not isfinite(variance):
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    of_shell = float(ordinary[count_up_to(shells.starts, j) - 1])
    w = min(min(of_shell, _FULL_WEIGHT_IMBALANCE * balanced) / variance, 1.0)
    mean = float(data.mean[u])
    return (
        1.0,
        w,
        w * x,
        w * y,
        w * x * x,
        w * y * y,
        w * x * y,
        w * mean,
        w * mean * mean,
        w * agreement.scatter[u],
    )
