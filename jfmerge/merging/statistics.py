"""Merging statistics by shell and overall. R factors follow XDS and cctbx."""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from jfmerge.merging.merge import MergedTable
from jfmerge.merging.shell_sums import Deviations, Halves, ShellSums
from jfmerge.merging.weighing import Means
from jfmerge.records.arrays import F64, I64

_MOST_SHELLS = 20
_LEAST_PER_SHELL = 100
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
    shell, count = np.searchsorted(edges, table.groups.inverse_d2) - 1, len(edges) - 1
    sums = ShellSums(table, shell.astype(np.int32), count)
    possible = np.concatenate([possible, possible.sum(axis=1, keepdims=True)], axis=1)
    counts = sums.counts()
    observations, unique = counts.observations, counts.unique
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "multiplicity": observations / unique,
            "completeness": unique / possible[0],
            "mean_intensity": counts.intensity / unique,
            "i_over_sigma": counts.i_over_sigma / unique,
            **_r_factors(sums.deviations()),
            **_half_set_correlations(sums.halves(anomalous=False)),
            "cc_anom": sums.halves(anomalous=True).correlation(),
            "anomalous_completeness": counts.paired / possible[1],
            "anomalous_multiplicity": counts.acentric_observations
            / (counts.acentric + counts.paired),
            "anomalous_slope": _anomalous_slopes(table.means, shell, count),
        }
    d = edges**-0.5
    *by_shell, overall = (
        ShellStatistics(
            d_max=float(d[n % count]),
            d_min=float(d[min(n + 1, count)]),
            observations=int(observations[n]),
            unique=int(unique[n]),
            **{name: float(row[n]) if isfinite(row[n]) else None for name, row in columns.items()},
        )
        for n in range(count + 1)
    )
    return overall, by_shell


def cc_half_of_shells(table: MergedTable, rows: I64, shell: I64, count: int) -> F64:
    """CC½ as in the statistics, of these rows in shells of the caller's. They have both halves."""
    of_row = np.full(len(table.groups.key), -1, np.int32)
    of_row[rows] = shell
    with np.errstate(divide="ignore", invalid="ignore"):
        return ShellSums(table, of_row, count).halves(anomalous=False).correlation()[:-1]


def _r_factors(sums: Deviations) -> dict[str, F64]:
    total, weighted_total, hands_total = (np.where(each > 0, each, np.nan) for each in sums[:3])
    return {
        "r_merge": sums.merge / total,
        "r_meas": sums.meas / total,
        "r_pim": sums.pim / total,
        "r_meas_weighted": sums.weighted / weighted_total,
        "r_meas_anom": sums.hands / hands_total,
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


def _anomalous_slopes(means: Means, shell: I64, count: int) -> F64:
    paired = np.flatnonzero((means.plus_count > 0) & (means.minus_count > 0))
    pulls = (means.plus - means.minus) / np.sqrt(1 / means.plus_weight + 1 / means.minus_weight)
    shell = shell[paired].astype(np.uint8)
    pulls = pulls[paired[np.argsort(shell, kind="stable")]]
    by_shell = np.split(pulls, np.bincount(shell, minlength=count).cumsum()[:-1])
    return np.array([_central_slope(each) for each in (*by_shell, pulls)])


def _central_slope(pulls: F64) -> float:
    """Of the normal probability plot between its quartiles: 1 without anomalous signal."""
    if len(pulls) < 10:
        return np.nan
    ordered = np.sort(pulls)
    quarter = len(pulls) // 4
    return float(ordered[-1 - quarter] - ordered[quarter]) / _QUARTILES_PER_SIGMA
