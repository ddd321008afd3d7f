"""Shrinking noisy values per frame toward a smooth curve, never across sweeps.

A frame's neighbours predict it; the window that predicts best is the sweep's smooth curve. What
the frames scatter about it beyond their noise is real, and each frame keeps that share of its own
deviation. A deviation far beyond both is kept almost whole, so a real one-frame drop survives.
"""

from typing import NamedTuple

import numpy as np

from jfmerge.records.arrays import F64, I64, Mask
from jfmerge.records.sweep import part_of_frames

LEAST_OBSERVATIONS = 20
"""With fewer, one bad observation could pass for a bad frame."""

_FAR = 16.0
# A frame is blank below this part of its sweep's level, unless it stands this many σ above 0.
_BLANK_LEVEL = 0.03
_CLEAR_SIGNAL = 20.0
# In σ. Among the thousands of windows of a blank sweep, none reaches it by chance.
_SOME_SIGNAL = 6.0
_DECISIVE_NOISE = 0.1


class FrameEstimates(NamedTuple):
    """Each frame's own scale. Without information the variance is infinite."""

    value: F64
    variance: F64
    observations: F64


class SweepWindows:
    """Sums along frames that stop at the ends of each sweep."""

    def __init__(self, offsets: I64) -> None:
        self._offsets = offsets
        lengths = np.diff(offsets)
        self._sweep = part_of_frames(offsets)
        reach = np.array([0, *(3 ** np.arange(int(np.log(lengths.max()) / np.log(3)) + 2))])
        frame = np.arange(offsets[-1])
        self._low = np.maximum(frame - reach[:, None], offsets[self._sweep])
        self._high = np.minimum(frame + reach[:, None] + 1, offsets[self._sweep + 1])

    def windows(self, values: F64) -> F64:
        """(widths, frames): sums over the frame alone, then ever wider, at last the whole sweep."""
        # Sweeps may differ by many orders of magnitude; each must not drown the next in rounding.
        size = np.maximum(self.sweep_sums(np.abs(values)), 1e-300)
        running = np.concatenate([[0], np.cumsum(values / size)])
        return (running[self._high] - running[self._low]) * size

    def running_median(self, values: F64, reach: int) -> F64:
        """Of the values within reach that are not NaN; NaN where there are none."""
        near = np.arange(len(values))[:, None] + np.arange(-reach, reach + 1)
        inside = (near >= self._low[-1][:, None]) & (near < self._high[-1][:, None])
        ordered = np.sort(np.where(inside, values.take(near, mode="clip"), np.nan), axis=1)
        return np.take_along_axis(ordered, np.isfinite(ordered).sum(axis=1)[:, None] // 2, 1)[:, 0]

    def sweep_sums(self, values: F64) -> F64:
        """The sum over its sweep, for each frame. Frames are the last axis."""
        return np.add.reduceat(values, self._offsets[:-1], axis=-1)[..., self._sweep]

    def sweep_means(self, values: F64, weights: F64, otherwise: float) -> F64:
        return _ratio(self.sweep_sums(values * weights), self.sweep_sums(weights), otherwise)


def frame_estimates(
    sums: F64, applied: F64, known: F64, along: SweepWindows
) -> tuple[FrameEstimates, FrameEstimates, float]:
    """Newton steps from the `applied` scales, less a `known` factor of them.

    Returns each frame's scale against the group means as they are, then as if the means would
    follow it, and the share of that second step which is safe to take on all frames at once.
    """
    count, freedom, score, information, free_information, chi_squared = sums
    dispersion = np.maximum(_ratio(along.sweep_sums(chi_squared), along.sweep_sums(freedom), 1), 1)

    def estimate(weight: F64) -> FrameEstimates:
        value = (applied + _ratio(score, weight, 0)) / known
        return FrameEstimates(value, _ratio(dispersion, weight, np.inf) / known**2, count)

    free_share = freedom.sum() / max(count.sum(), 1)
    return estimate(information), estimate(free_information), float(1 / (2 - free_share))


def typical_scale(frames: FrameEstimates, along: SweepWindows) -> F64:
    """The level of each frame's sweep, which blank frames do not pull down."""
    enough = along.windows(frames.observations) >= 5 * LEAST_OBSERVATIONS
    level = np.maximum(_narrowest(_pooled(frames, along)[0], enough), 0)
    return along.sweep_means(level, level * frames.observations, 0.0)


def find_blank(frames: FrameEstimates, along: SweepWindows) -> Mask:
    """Frames on which the crystal does not diffract, judged in the narrowest window that can."""
    typical = typical_scale(frames, along)
    value, noise = _pooled(frames, along)
    counted = along.windows(frames.observations) >= LEAST_OBSERVATIONS
    decisive = counted & (noise < _DECISIVE_NOISE * typical)
    noise_here = _narrowest(noise, decisive)
    faint = np.minimum(_BLANK_LEVEL * typical, _CLEAR_SIGNAL * noise_here)
    limit = np.maximum(faint, 3 * noise_here)
    own_agrees = frames.value <= limit + 3 * np.sqrt(frames.variance)
    blank = decisive.any(axis=0) & (_narrowest(value, decisive) < limit) & own_agrees
    any_signal = along.sweep_sums((value > _SOME_SIGNAL * noise).sum(axis=0)) > 0
    return blank | (counted[-1] & ~any_signal)


def shrink_to_smooth(frames: FrameEstimates, along: SweepWindows, otherwise: F64) -> F64:
    """The best estimate of each frame. A sweep without any information keeps `otherwise`."""
    known = np.isfinite(frames.variance)
    value = np.where(known, frames.value, 0)
    typical = typical_scale(frames, along)
    level = np.where(typical > 0, typical, otherwise)
    # Deviations are taken relative to the local level, which the first round does not know yet.
    local, far = level, np.zeros(len(value))
    scatter = np.full(len(value), 0.03**2)
    for _ in range(3):
        noise = frames.variance / local**2
        weight = 1 / (noise + scatter + far)
        curves = _neighbour_means(value, weight, along)
        misses = ((value - curves) / local) ** 2
        smooth = _best_curve(curves, misses, weight, along)
        local = np.maximum(smooth, 1e-3 * level)
        noise = frames.variance / local**2
        miss = np.where(known, ((value - smooth) / local) ** 2, 0)
        scatter = _real_scatter(miss, noise, scatter, along)
        far = np.maximum(miss - _FAR * (noise + scatter), 0)
    real = scatter + np.where(frames.observations >= LEAST_OBSERVATIONS, far, 0)
    shrunk = smooth + (value - smooth) * real / (real + noise)
    return np.where(along.sweep_sums(known * 1.0) > 0, shrunk, otherwise)


def _pooled(frames: FrameEstimates, along: SweepWindows) -> tuple[F64, F64]:
    weight = 1 / frames.variance
    total = along.windows(weight)
    return _ratio(along.windows(weight * frames.value), total, 0), _ratio(1, total, np.inf) ** 0.5


def _narrowest(values: F64, good_enough: Mask) -> F64:
    """For each frame the value in the first window that is good enough, else in the widest."""
    first = np.where(good_enough.any(axis=0), good_enough.argmax(axis=0), len(values) - 1)
    return np.take_along_axis(values, first[None], axis=0)[0]


def _neighbour_means(value: F64, weight: F64, along: SweepWindows) -> F64:
    """(widths, frames) means without the frame itself. An empty window takes the next wider."""
    totals = along.windows(weight)[1:] - weight
    sums = along.windows(weight * value)[1:] - weight * value
    filled = totals > 1e-9 * along.sweep_sums(weight)
    curves = np.empty_like(sums)
    wider = value
    for width in reversed(range(len(sums))):
        wider = curves[width] = np.divide(
            sums[width], totals[width], wider * 1, where=filled[width]
        )
    return curves


def _best_curve(curves: F64, misses: F64, weight: F64, along: SweepWindows) -> F64:
    scores = along.sweep_sums(np.log1p(misses * weight / _FAR))
    # Of equal scores the widest wins; rounding must not decide between identical windows.
    best = (scores <= scores.min(axis=0) * (1 + 1e-9))[::-1].argmax(axis=0)
    return np.take_along_axis(curves[::-1], best[None], axis=0)[0]


def _real_scatter(miss: F64, noise: F64, start: F64, along: SweepWindows) -> F64:
    """The variance beyond noise, by clipped maximum likelihood, less one standard error."""
    scatter, finite_noise = start, np.where(np.isfinite(noise), noise, 0)
    for _ in range(4):
        weight = (noise + scatter) ** -2.0
        clipped = np.minimum(miss, 9 * (noise + scatter))
        scatter = np.maximum(along.sweep_means(clipped - finite_noise, weight, 0), 0)
    return np.maximum(scatter - np.sqrt(_ratio(2, along.sweep_sums(weight), 0)), 0)


def _ratio(top: F64 | float, bottom: F64, otherwise: float) -> F64:
    return np.divide(top, bottom, np.full(bottom.shape, otherwise, np.float64), where=bottom > 0)
