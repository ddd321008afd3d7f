"""Agreement among observations that no fit has seen: the measure of quality for real data."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.bench.jobs import frame_scales_only, merge_rows
from jfmerge.compute.device import DeviceName
from jfmerge.records.arrays import F64, I64
from jfmerge.records.source import RowSource
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.outcome import Outcome
from jfmerge.scaling.groups import HELD_OUT_FOLDS, held_out_keys
from jfmerge.symmetry.indices import pack_indices

_SHELLS = 10


def held_out_r(
    source: RowSource, options: ReductionOptions, device: DeviceName
) -> list[float | None]:
    """R_meas of held-out reflections: frame scales only, then corrected.

    Each fold of the unique reflections is held out in turn. Both merges are judged on the same
    fulls, so neither gains by rejecting more; and shells count by their intensity in the first, so
    neither gains by its overall B.
    """
    folds = range(HELD_OUT_FOLDS)
    sums = np.concatenate([_fold_sums(source, options, device, fold) for fold in folds], axis=2)
    weight = sums[0][1]
    used = (sums[0][1] > 0) & (sums[1][1] > 0)
    if not used.any():
        return [None, None]
    return [
        float(np.average(top[used] / bottom[used], weights=weight[used])) for top, bottom in sums
    ]


def _fold_sums(source: RowSource, options: ReductionOptions, device: DeviceName, fold: int) -> F64:
    """(merges, 2, shells): deviations and intensities."""
    unseen = replace(options, corrections=replace(options.corrections, held_out=fold))
    plain, corrected = (
        _held_out_fulls(merge_rows(source, each, device), fold)
        for each in (frame_scales_only(unseen), unseen)
    )
    _, *shared = np.intersect1d(plain[0], corrected[0], return_indices=True)
    pairs = zip((plain, corrected), shared, strict=True)
    return np.array(
        [_sums_by_shell(*(column[rows] for column in each[1:])) for each, rows in pairs]
    )


def _held_out_fulls(outcome: Outcome, fold: int) -> list[NDArray[Any]]:
    """What names each full; its unique reflection; its d, I and σ."""
    fulls, merged = outcome.unmerged, outcome.merged
    assert fulls is not None
    keys = pack_indices(fulls.hkl)
    unique = np.searchsorted(pack_indices(merged.hkl), keys)
    name = np.rec.fromarrays([keys, fulls.isym, fulls.frame])
    columns = (
        name,
        keys,
        merged.d[unique],
        fulls.intensity.astype(float),
        fulls.sigma.astype(float),
    )
    return [column[held_out_keys(keys, fold)] for column in columns]


def _sums_by_shell(keys: I64, d: F64, intensity: F64, sigma: F64) -> F64:
    _, group, count = np.unique(keys, return_inverse=True, return_counts=True)
    weight, n = sigma**-2.0, count[group]
    mean = (np.bincount(group, weight * intensity) / np.bincount(group, weight))[group]
    deviation = np.abs(intensity - mean) * np.sqrt(n / np.maximum(n - 1, 1))
    shell = (np.argsort(np.argsort(-d, kind="stable")) * _SHELLS // max(len(d), 1))[n > 1]
    return np.array(
        [np.bincount(shell, values[n > 1], _SHELLS) for values in (deviation, intensity)]
    )
