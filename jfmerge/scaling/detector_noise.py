"""Splitting a file's variances into the part that is signal and the part that is not.

Most files give only σ², in units that need not be photons and often inflated by their program's
own error model. Each sweep is fitted as σ² = v(resolution) + gain × I + inflation × I².
"""

from math import isfinite, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.records.arrays import F64, I32
from jfmerge.scaling.fates import KEPT
from jfmerge.scaling.frames import FrameFacts
from jfmerge.scaling.partials import EventBlock, Events, Partials

_SHELLS = 40
_SHELLS_PER_INVERSE_ANGSTROM = 20.0
# What is left of σ² where the fit would take all of it.
_LEAST_SHARE = 0.02


class DetectorNoise(NamedTuple):
    """One value per sweep."""

    gain: F64
    inflation: F64


def noise_sums(block: EventBlock, sweeps: int) -> F64:
    """(terms, sweeps, shells), from the largest partial of each event."""
    device, events = block.device, block.events
    cells = device.empty(len(events.largest), np.int32)
    _noise_cells(device, len(cells), events, block.partials, block.frames, cells)
    sums = _noise_terms(device.group_by(cells, sweeps * _SHELLS), events.largest, block.partials)
    return sums.reshape(-1, sweeps, _SHELLS)


def fit_detector_noise(sums: F64) -> DetectorNoise:
    fits = [_fit_sweep(sums[:, sweep]) for sweep in range(sums.shape[1])]
    return DetectorNoise(*(np.array(column) for column in zip(*fits, strict=True)))


def photon_noise(partials: Partials, at: int, gain: float, inflation: float) -> float:
    """For kernels: the variance of a partial that is not signal, in photons²."""
    given = float(partials.background_variance[at])
    if isfinite(given):
        return max(given, 0.0) / (gain * gain)
    variance = float(partials.variance[at])
    signal = max(float(partials.counts[at]), 0.0)
    left = variance - (gain + inflation * signal) * signal
    return max(left, _LEAST_SHARE * variance) / (gain * gain)


def _fit_sweep(sums: F64) -> tuple[float, float]:
    w, x, xx, xxx, xxxx, y, xy, xxy = sums[:, sums[0] > 0]
    if len(w) == 0:
        return 1.0, 0.0
    # Each shell's own v is eliminated by centring.
    cross = np.sum(xxx - x * xx / w)
    normal = np.array([[np.sum(xx - x * x / w), cross], [cross, np.sum(xxxx - xx * xx / w)]])
    right = np.array([np.sum(xy - x * y / w), np.sum(xxy - xx * y / w)])
    # Where σ does not rise with I at all, a gain this small leaves the variances as they are.
    least_gain = 1e-3 * sqrt(y.sum() / w.sum())
    if not normal[0, 0] > 1e-9 * xx.sum():
        return least_gain, 0.0
    gain, inflation = right[0] / normal[0, 0], 0.0
    if np.linalg.det(normal) > 1e-6 * normal[0, 0] * normal[1, 1]:
        both = np.linalg.solve(normal, right)
        if both[1] > 0:
            gain, inflation = both
    return max(float(gain), least_gain), float(inflation)


@ItemKernel
def _noise_cells(
    event: int, events: Events, partials: Partials, frames: FrameFacts, cells: I32
) -> None:
    at = int(events.largest[event])
    cells[event] = -1
    if partials.fate[at] == KEPT and partials.variance[at] > 0.0:
        shell = int(sqrt(float(events.inverse_d2[event])) * _SHELLS_PER_INVERSE_ANGSTROM)
        cells[event] = frames.sweep[partials.frame[at]] * _SHELLS + min(shell, _SHELLS - 1)


@SumKernel
def _noise_terms(
    event: int, largest: I32, partials: Partials
) -> tuple[float, float, float, float, float, float, float, float]:
    x = max(float(partials.counts[largest[event]]), 0.0)
    y = float(partials.variance[largest[event]])
    w = 1.0 / (y * y)
    if isfinite(partials.background_variance[largest[event]]):
        y = max(y - partials.background_variance[largest[event]], 1e-6 * y)
    wxx = w * x * x
    return w, w * x, wxx, wxx * x, wxx * x * x, w * y, w * x * y, wxx * y
