"""Splitting a file's variances into the noise of the signal and the noise of the background.

Most files give only σ², in units that need not be photons, and often inflated by their program's
own error model. So each sweep is fitted as

  σ² = v(resolution) + gain × I + inflation × I²

The background's part is then smoothed, within an event and toward the usual value at its
resolution. A background that was estimated too low raises a spot's intensity and lowers its
variance at once, so weighting by such variances would bias weak merged intensities upward.
"""

from math import isfinite, nan, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.kernel import SumKernel, prefetch, row_ahead, value_or
from jfmerge.merging.rejection_codes import KEPT
from jfmerge.records.arrays import F64, I32
from jfmerge.scaling.events import EventBlock, Measurements, Partials

SHELLS = 200
"""The shells of resolution of each sweep, in which its usual background is found."""
_SHELLS_PER_INVERSE_ANGSTROM = 100.0
# This many of them share one v in the fit.
_JOINED_SHELLS = 5
# The share of σ² that is left to the background where the fit would give all to the signal.
_MIN_SHARE = 0.02
# A smaller σ² is 0 in single precision, and its weight would overflow the sums.
_MIN_VARIANCE = 1e-45
_MIN_EVENTS = 20
# A background more than this many σ from the usual one really is different.
_SAME_BACKGROUND = 3.0


class DetectorNoise(NamedTuple):
    """The gain, in the file's units per photon, and the inflation of each sweep."""

    gain: F64
    inflation: F64


class UsualBackground(NamedTuple):
    """The mean background of each `shell_cell`; NaN where it is not known."""

    per_pixel: F64
    variance: F64
    """The variance of a partial without signal."""


def shell_cell(sweep: int, inverse_d2: float) -> int:
    """For kernels: returns the number of a sweep's shell of resolution."""
    return sweep * SHELLS + min(int(sqrt(inverse_d2) * _SHELLS_PER_INVERSE_ANGSTROM), SHELLS - 1)


def noise_sums(block: EventBlock, cells: I32, sweeps: int) -> tuple[F64, F64]:
    """Returns the sums for `fit_detector_noise` and `usual_background`, on the device.

    They are over each event's largest partial. `cells` has its `shell_cell`, or −1.
    """
    grouping = block.device.group_by(cells, sweeps * SHELLS)
    sums = _noise_terms.on_device(grouping, block.events.largest, block.partials, block.measured)
    by_shell = sums.reshape(sweeps, -1, _JOINED_SHELLS, _noise_terms.source.terms)
    return by_shell[..., :8].sum(axis=2).ravel(), by_shell[..., 8:].ravel()


def fit_detector_noise(sums: F64, sweeps: int) -> DetectorNoise:
    """Returns the weighted least-squares fit of each sweep to the first of `noise_sums`."""
    w, x, xx, xxx, xxxx, y, xy, xxy = np.moveaxis(sums.reshape(sweeps, -1, 8), 2, 0)
    inverse = 1 / np.where(w > 0, w, np.inf)

    def centred(product: F64, left: F64, right: F64) -> F64:
        """Centring eliminates each shell's own v."""
        return (product - left * right * inverse).sum(axis=1)

    linear, cross, square = centred(xx, x, x), centred(xxx, x, xx), centred(xxxx, xx, xx)
    with_x, with_xx = centred(xy, x, y), centred(xxy, xx, y)
    with np.errstate(all="ignore"):
        determinant = linear * square - cross * cross
        inflation = (linear * with_xx - cross * with_x) / determinant
        rises = linear > 1e-9 * xx.sum(axis=1)
        both = rises & (determinant > 1e-6 * linear * square) & (inflation > 0)
        inflation = np.where(both, inflation, 0.0)
        gain = np.where(rises, (with_x - cross * inflation) / linear, 0.0)
        # Where σ does not rise with I at all, a gain this small leaves the variances as they are.
        min_gain = 1e-3 * np.sqrt(y.sum(axis=1) / w.sum(axis=1))
    return DetectorNoise(np.where(w.any(axis=1), np.maximum(gain, min_gain), 1.0), inflation)


def usual_background(sums: F64, gain: F64) -> UsualBackground:
    """Returns the means from the second of `noise_sums`."""
    count, background, variance, signal = sums.reshape(-1, 4).T
    count = np.where(count >= _MIN_EVENTS, count, np.nan)
    variance = np.maximum(variance - np.repeat(gain, SHELLS) * signal, 0.0)
    return UsualBackground(background / count, variance / count)


@SumKernel
def _noise_terms(
    event: int, largest: I32, partials: Partials, measured: Measurements
) -> tuple[float, float, float, float, float, float, float, float, float, float, float, float]:
    """Returns eight terms of the fit, and then the four of `_background_terms`."""
    row, ahead = int(partials.row[largest[event]]), int(partials.row[row_ahead(largest, event)])
    prefetch(measured.counts, ahead)
    prefetch(measured.sigma, ahead)
    prefetch(measured.background, ahead)
    prefetch(measured.background_variance, ahead)
    x = max(float(measured.counts[row]), 0.0)
    y = variance_of(measured, row)
    w = 1.0 / (y * y) if y > _MIN_VARIANCE else 0.0
    given = value_or(measured.background_variance, row, nan)
    if isfinite(given):
        y = max(y - max(given, 0.0), 1e-6 * y)
    wx = w * x
    wxx = wx * x
    known, level, variance, signal = _background_terms(measured, row)
    return w, wx, wxx, wxx * x, wxx * x * x, w * y, wx * y, wxx * y, known, level, variance, signal


def _background_terms(measured: Measurements, row: int) -> tuple[float, float, float, float]:
    """Returns 1, the background, the variance, and the signal whose noise that includes."""
    background = value_or(measured.background, row, nan)
    given = value_or(measured.background_variance, row, nan)
    if not isfinite(background):
        return 0.0, 0.0, 0.0, 0.0
    if isfinite(given):
        return 1.0, background, max(given, 0.0), 0.0
    return 1.0, background, variance_of(measured, row), float(measured.counts[row])


def _frame_sum_bytes(block: EventBlock) -> int:
    rows, device = len(block.partials.frame), block.device
    return rows * device.group_bytes + device.sum_bytes(rows, len(block.frames.sweep), 2)


@declares(_frame_sum_bytes)
def frame_background_sums(block: EventBlock) -> F64:
    """Returns (2, frames): the number of partials with a background, and the sum of these."""
    by_frame = block.device.group_by(block.partials.frame, len(block.frames.sweep))
    return _frame_terms(by_frame, block.partials, block.measured)


@SumKernel
def _frame_terms(at: int, partials: Partials, measured: Measurements) -> tuple[float, float]:
    background = value_or(measured.background, int(partials.row[at]), nan)
    if partials.rejection[at] != KEPT or not isfinite(background):
        return 0.0, 0.0
    return 1.0, background


# The rest is for kernels.


def variance_of(measured: Measurements, row: int) -> float:
    sigma = float(measured.sigma[row])
    return sigma * sigma


def background_noise(measured: Measurements, row: int, gain: float, inflation: float) -> float:
    """Returns the part of a row's variance that is not signal, in the units of the file."""
    given = value_or(measured.background_variance, row, nan)
    if isfinite(given):
        return max(given, 0.0)
    variance = variance_of(measured, row)
    signal = max(float(measured.counts[row]), 0.0)
    return max(variance - (gain + inflation * signal) * signal, _MIN_SHARE * variance)


def pooling_factor(parts: int, background: float, change: float, noise: float) -> float:
    """Returns a spot's pixels over the gain, which turns the file's background into photons.

    It is 0 if an event's partials cannot share their mean `background`. That is so if one differs
    from it by a `change` that counting noise does not explain, as when the beam drops. `noise` is
    the event's background variance in photons.
    """
    if parts < 2 or not (isfinite(background + noise) and background > 0.0 and noise > 0.0):
        return 0.0
    pixels = noise / (parts * background)
    same = change * change * pixels <= _SAME_BACKGROUND * _SAME_BACKGROUND * background
    return pixels if same else 0.0


def toward_usual(
    parts: int, background: float, noise: float, usual: float, usual_variance: float
) -> tuple[float, float]:
    """Returns a and b such that a v + b is a partial's variance v at the usual background.

    They are 1 and 0 if the event's own mean `background` differs from that by more than noise.
    """
    # No background and no usual variance would give the event an infinite weight.
    if not (usual > 0.0 and background >= 0.0 and background + usual_variance != 0.0):
        return 1.0, 0.0
    factor = usual / background if background > 0.0 else 0.0
    # The background was estimated from at least as many counts as lie under the spot.
    counts = noise * factor if background > 0.0 else parts * usual_variance
    excess = background - usual
    if not excess * excess * counts <= _SAME_BACKGROUND * _SAME_BACKGROUND * usual * usual:
        return 1.0, 0.0
    return factor, 0.0 if background > 0.0 else usual_variance
