"""Merging statistics by shell and overall. R factors follow XDS and cctbx."""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from jfmerge.merging.merge import MergedTable
from jfmerge.records.arrays import F64, I32, I64, Mask

_MOST_SHELLS = 20
_LEAST_PER_SHELL = 100
# A pair of half sets counts fully in a correlation unless its error is this many times the shell's
# mean intensity, or its variance this many times that of equal halves. Beyond that, as with fulls
# from poor frames, it counts by its weight.
_FULL_WEIGHT_ERROR = 5.0
_FULL_WEIGHT_IMBALANCE = 2.0
_QUARTILES_PER_SIGMA = 1.349


@dataclass(frozen=True)
class ShellStatistics:
    """Fractions, not percent. None stands where the data cannot give a figure."""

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


class _Shells:
    """Sums per shell, with the overall sum as a last entry."""

    def __init__(self, shell: I64, count: int) -> None:
        self.shell = shell
        self.count = count

    def only(self, chosen: Mask) -> "_Shells":
        return _Shells(self.shell[chosen], self.count)

    def sum(self, values: F64 | I32 | Mask | None = None) -> F64:
        sums = np.bincount(self.shell, values, self.count).astype(np.float64)
        return np.append(sums, sums.sum())

    def mean(self, values: F64, weights: F64 | None = None) -> F64:
        return self.sum(values if weights is None else values * weights) / self.sum(weights)

    def half_set_weights(self, size: F64, variance: F64, balanced: F64) -> F64:
        """`variance` is that between the halves, `balanced` what equal halves would give."""
        ordinary = (_FULL_WEIGHT_ERROR * self.mean(size)[self.shell]) ** 2
        return np.minimum(np.minimum(ordinary, _FULL_WEIGHT_IMBALANCE * balanced) / variance, 1)

    def correlation(self, x: F64, y: F64, weights: F64) -> F64:
        mean_x, mean_y = self.mean(x, weights), self.mean(y, weights)
        spread_x = self.mean(x * x, weights) - mean_x**2
        spread_y = self.mean(y * y, weights) - mean_y**2
        covariance = self.mean(x * y, weights) - mean_x * mean_y
        return np.where(self.sum() > 2, covariance / np.sqrt(spread_x * spread_y), np.nan)


def shell_edges(inverse_d2: F64) -> F64:
    """Shells of equal reciprocal volume, in 1/Å², from the first reflection to the last."""
    count = min(max(len(inverse_d2) // _LEAST_PER_SHELL, 1), _MOST_SHELLS)
    low, high = inverse_d2.min(), inverse_d2.max()
    # The margins keep the limiting reflections, and their equals, inside.
    return np.linspace(low**1.5 * (1 - 1e-9), high**1.5 * (1 + 1e-9), count + 1) ** (2 / 3)


def merging_statistics(
    table: MergedTable, edges: F64, possible: F64
) -> tuple[ShellStatistics, list[ShellStatistics]]:
    """Overall, and by shell. `possible` is (2, shells): all reflections, and the acentric ones."""
    shells = _Shells(np.searchsorted(edges, table.groups.inverse_d2) - 1, len(edges) - 1)
    possible = np.concatenate([possible, possible.sum(axis=1, keepdims=True)], axis=1)
    means = table.means
    observations, unique = shells.sum(means.plus_count + means.minus_count), shells.sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "multiplicity": observations / unique,
            "completeness": unique / possible[0],
            "mean_intensity": shells.mean(means.mean),
            "i_over_sigma": shells.mean(means.mean * np.sqrt(means.weight)),
            **_r_factors(table, shells),
            **_half_set_correlations(table, shells),
            **_anomalous(table, shells, possible[1]),
        }
    d = edges**-0.5
    *by_shell, overall = (
        ShellStatistics(
            d_max=float(d[n % shells.count]),
            d_min=float(d[min(n + 1, shells.count)]),
            observations=int(observations[n]),
            unique=int(unique[n]),
            **{name: float(row[n]) if isfinite(row[n]) else None for name, row in columns.items()},
        )
        for n in range(shells.count + 1)
    )
    return overall, by_shell


def cc_half_of_shells(table: MergedTable, rows: I64, shell: I64, count: int) -> F64:
    """CC½ as in the statistics, of these rows in shells of the caller's. They have both halves."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return _cc_half(table, rows, _Shells(shell, count))[0][:-1]


def _cc_half(table: MergedTable, rows: I64 | Mask, shells: _Shells) -> tuple[F64, F64]:
    """And the weight that each pair had."""
    means, agreement = table.means, table.agreement
    weights = shells.half_set_weights(
        np.abs(means.mean[rows]), agreement.half_variance[rows], 4 / means.weight[rows]
    )
    first, second = agreement.first_half[rows], agreement.second_half[rows]
    return shells.correlation(first, second, weights), weights


def _r_factors(table: MergedTable, shells: _Shells) -> dict[str, F64]:
    means, agreement = table.means, table.agreement
    plus, minus = means.plus_count, means.minus_count
    count = plus + minus

    def over_pairs(values: F64, n: I32) -> F64:
        return shells.sum(np.where(n > 1, values, 0))

    def measured(deviation: F64, n: I32) -> F64:
        return over_pairs(deviation * np.sqrt(n / (n - 1)), n)

    def positive(sums: F64) -> F64:
        return np.where(sums > 0, sums, np.nan)

    total = positive(over_pairs(agreement.total, count))
    hands_total = over_pairs(agreement.plus_total, plus)
    hands_total += over_pairs(agreement.total - agreement.plus_total, minus)
    hands = measured(agreement.plus_deviation, plus) + measured(agreement.minus_deviation, minus)
    weighted_total = positive(over_pairs(means.mean * count, count))
    return {
        "r_merge": over_pairs(agreement.deviation, count) / total,
        "r_meas": measured(agreement.deviation, count) / total,
        "r_pim": over_pairs(agreement.deviation / np.sqrt(count - 1), count) / total,
        "r_meas_weighted": measured(agreement.weighted_deviation, count) / weighted_total,
        "r_meas_anom": hands / positive(hands_total),
    }


def _half_set_correlations(table: MergedTable, shells: _Shells) -> dict[str, F64]:
    means, agreement = table.means, table.agreement
    split = np.isfinite(agreement.half_variance)
    shells, mean = shells.only(split), means.mean[split]
    cc_half, weights = _cc_half(table, split, shells)
    # Assmann, Brehm and Diederichs, J. Appl. Cryst. 49 (2016) 1021.
    freedom = (means.plus_count + means.minus_count - 1)[split]
    error = shells.mean((agreement.scatter / means.weight)[split] / freedom, weights)
    spread = shells.mean(mean * mean, weights) - shells.mean(mean, weights) ** 2
    return {
        "cc_half": cc_half,
        "cc_half_sigma_tau": np.where(
            shells.sum() > 2, (spread - error) / (spread + error), np.nan
        ),
        "cc_star": np.sqrt(2 * np.where(cc_half >= 0, cc_half, np.nan) / (1 + cc_half)),
    }


def _anomalous(table: MergedTable, shells: _Shells, possible_acentric: F64) -> dict[str, F64]:
    means, agreement = table.means, table.agreement
    acentric = table.groups.centric == 0
    paired = (means.plus_count > 0) & (means.minus_count > 0)
    hands = shells.sum(acentric) + shells.sum(paired)
    split = np.isfinite(agreement.difference_variance)
    size = np.abs(means.mean[split]) + means.weight[split] ** -0.5
    variance = 1 / means.plus_weight + 1 / means.minus_weight
    weights = shells.only(split).half_set_weights(
        size, agreement.difference_variance[split], 4 * variance[split]
    )
    first, second = agreement.first_difference[split], agreement.second_difference[split]
    pulls = (means.plus - means.minus) / np.sqrt(variance)
    pulls, shell = pulls[paired], shells.shell[paired]
    slopes = [_central_slope(pulls[shell == n]) for n in range(shells.count)]
    return {
        "cc_anom": shells.only(split).correlation(first, second, weights),
        "anomalous_completeness": shells.sum(paired) / possible_acentric,
        "anomalous_multiplicity": shells.sum(acentric * (means.plus_count + means.minus_count))
        / hands,
        "anomalous_slope": np.array([*slopes, _central_slope(pulls)]),
    }


def _central_slope(pulls: F64) -> float:
    """Of the normal probability plot between its quartiles: 1 without anomalous signal."""
    if len(pulls) < 10:
        return np.nan
    ordered = np.sort(pulls)
    quarter = len(pulls) // 4
    return float(ordered[-1 - quarter] - ordered[quarter]) / _QUARTILES_PER_SIGMA
