"""Smoothing the frame scales along each sweep, and finding blank frames.

A frame's neighbours predict its scale, and the window that predicts best gives the smooth curve.
What the frames scatter about the curve beyond their noise is real, so each frame is shrunk to

  smooth + (own − smooth) × real variance / (real variance + noise variance)

A deviation far beyond both is kept almost whole, so a real drop on one frame survives. No window
reaches across two sweeps.
"""

from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import LongItemKernel
from jfmerge.merging.weights import quotient
from jfmerge.records.arrays import F64, I64, U8, Mask
from jfmerge.records.sweep import part_of_frames

MIN_OBSERVATIONS = 20
"""With fewer on a frame, one bad observation could pass for a bad frame."""

# A frame is blank below this part of its sweep's level, unless it stands this many σ above 0.
_BLANK_LEVEL = 0.03
_CLEAR_SIGNAL = 20.0
# The σ above 0 that some window must reach. Those of a blank sweep never do so by chance.
_SOME_SIGNAL = 6.0
_DECISIVE_NOISE = 0.1


class FrameEstimates(NamedTuple):
    """Each frame's own scale. Without information the variance is infinite."""

    value: F64
    variance: F64
    observations: F64


class SweepWindows:
    """Windows and sums along frames that stop at the ends of each sweep."""

    def __init__(self, offsets: I64) -> None:
        self.offsets = np.ascontiguousarray(offsets, np.int64)
        self.count = len(offsets) - 1
        self._sweep = part_of_frames(offsets)
        widths = int(np.log(np.diff(offsets).max()) / np.log(3)) + 2
        self.reaches = np.array([0, *(3 ** np.arange(widths))], np.int64)
        """How far the windows reach to either side: a frame alone, then ever wider ones."""

    def running_median(self, values: F64, reach: int) -> F64:
        """Returns the median of the values within reach that are not NaN, or NaN."""
        first = np.arange(len(values)) + reach * self._sweep
        # Gaps keep the sweeps apart. Like unknown values, they are sorted to the end.
        spaced = np.full(len(values) + reach * (self.count + 1), np.inf)
        spaced[first + reach] = np.where(np.isfinite(values), values, np.inf)
        ordered = sliding_window_view(spaced, 2 * reach + 1)[first]
        ordered.sort()
        known = np.concatenate([[0], np.cumsum(spaced < np.inf)])
        count = known[first + 2 * reach + 1] - known[first]
        return np.where(count > 0, ordered[np.arange(len(values)), count // 2], np.nan)

    def sweep_sums(self, values: F64) -> F64:
        """Returns, for each frame, the sum over its sweep. Frames are the last axis."""
        return np.add.reduceat(values, self.offsets[:-1], axis=-1)[..., self._sweep]

    def sweep_means(self, values: F64, weights: F64, otherwise: float) -> F64:
        top, bottom = self.sweep_sums(values * weights), self.sweep_sums(weights)
        return np.divide(top, bottom, np.full(len(top), otherwise, np.float64), where=bottom > 0)


def smoothed_scales(sums: F64, scale: F64, along: SweepWindows) -> F64:
    """Returns the scales after one step toward their shrunk `frame_estimates`."""
    _, freed, step = frame_estimates(sums, scale, np.ones(len(scale)), along)
    return scale + step * (shrink_to_smooth(freed, along, scale) - scale)


# Each frame's own scale.

_TERMS = 6


def frame_estimates(
    sums: F64, applied: F64, known: F64, along: SweepWindows
) -> tuple[FrameEstimates, FrameEstimates, float]:
    """Takes a Newton step from the `applied` scales, and divides out a `known` factor.

    `sums` has six rows: the observations, their freedom, the score, the information, that times the
    freedom, and χ². Returns three things: each frame's scale if the means of the unique reflections
    stay fixed, its scale if they follow it, and the share of that second step which is safe to take
    on all frames at once.
    """
    cpu, count, columns = get_device("cpu"), sums[0].copy(), np.empty((4, len(applied)))
    plain, freed = (FrameEstimates(columns[n], columns[n + 1], count) for n in (0, 2))
    _estimate_sweep(cpu, along.count, along.offsets, sums.T.ravel(), applied, known, plain, freed)
    free_share = sums[1].sum() / max(count.sum(), 1)
    return plain, freed, float(1 / (2 - free_share))


@LongItemKernel
def _estimate_sweep(
    sweep: int,
    offsets: I64,
    sums: F64,
    applied: F64,
    known: F64,
    plain: FrameEstimates,
    freed: FrameEstimates,
) -> None:
    first, stop, freedom, chi_squared = int(offsets[sweep]), int(offsets[sweep + 1]), 0.0, 0.0
    for f in range(first, stop):
        freedom += sums[_TERMS * f + 1]
        chi_squared += sums[_TERMS * f + 5]
    dispersion = max(quotient(chi_squared, freedom), 1.0)
    for f in range(first, stop):
        score, start = float(sums[_TERMS * f + 2]), applied[f] / known[f]
        _newton_step(plain, f, start, score, sums[_TERMS * f + 3], known[f], dispersion)
        _newton_step(freed, f, start, score, sums[_TERMS * f + 4], known[f], dispersion)


def _newton_step(
    out: FrameEstimates,
    f: int,
    start: float,
    score: float,
    information: float,
    known: float,
    dispersion: float,
) -> None:
    out.value[f] = start + quotient(score, information * known)
    out.variance[f] = dispersion / (information * known * known) if information > 0.0 else inf


# Windows of frames, the level of a sweep, and blank frames.


class _Running(NamedTuple):
    """Running sums within each sweep, with the frame itself."""

    weight: F64
    weighted_value: F64
    observations: F64


def find_blank(frames: FrameEstimates, along: SweepWindows) -> Mask:
    """Marks the frames without diffraction, each judged in the narrowest window that can tell."""
    count = len(frames.value)
    running, blank = _Running(*np.empty((3, count))), np.empty(count, np.uint8)
    _judge_sweep(
        get_device("cpu"), along.count, along.offsets, along.reaches, frames, running, blank
    )
    return blank.view(bool)


@LongItemKernel
def _judge_sweep(
    sweep: int, offsets: I64, reaches: I64, frames: FrameEstimates, running: _Running, blank: U8
) -> None:
    first, stop, any_signal = int(offsets[sweep]), int(offsets[sweep + 1]), False
    typical = _typical_scale(first, stop, reaches, frames, running)
    for n in range(reaches.size):
        for f in range(first, stop):
            if any_signal:
                break
            mean, weight, _ = _window(running, first, stop, f, int(reaches[n]))
            any_signal = mean * sqrt(weight) > _SOME_SIGNAL
    if not any_signal and running.observations[stop - 1] >= MIN_OBSERVATIONS:
        for f in range(first, stop):
            blank[f] = 1
        return
    for f in range(first, stop):
        blank[f] = 0
        for n in range(reaches.size):
            mean, weight, observations = _window(running, first, stop, f, int(reaches[n]))
            noise = 1.0 / sqrt(weight)
            if observations >= MIN_OBSERVATIONS and noise < _DECISIVE_NOISE * typical:
                limit = max(min(_BLANK_LEVEL * typical, _CLEAR_SIGNAL * noise), 3.0 * noise)
                if mean < limit and frames.value[f] <= limit + 3.0 * sqrt(frames.variance[f]):
                    blank[f] = 1
                break


def _typical_scale(
    first: int, stop: int, reaches: I64, frames: FrameEstimates, running: _Running
) -> float:
    """Sets the running sums, and returns the sweep's level, which blank frames do not pull down."""
    weights, sums, count = 0.0, 0.0, 0.0
    for f in range(first, stop):
        own = 1.0 / frames.variance[f]
        weights += own
        sums += own * frames.value[f]
        count += frames.observations[f]
        running.weight[f] = weights
        running.weighted_value[f] = sums
        running.observations[f] = count
    top, bottom = 0.0, 0.0
    for f in range(first, stop):
        level = 0.0
        for n in range(reaches.size):
            mean, _, observations = _window(running, first, stop, f, int(reaches[n]))
            level = max(mean, 0.0)
            if observations >= 5 * MIN_OBSERVATIONS:
                break
        top += level * level * frames.observations[f]
        bottom += level * frames.observations[f]
    return quotient(top, bottom)


def _window(
    running: _Running, first: int, stop: int, f: int, reach: int
) -> tuple[float, float, float]:
    """Returns the mean, the weight and the observations of the frames within reach of `f`."""
    weight = _window_sum(running.weight, first, stop, f, reach)
    mean = quotient(_window_sum(running.weighted_value, first, stop, f, reach), weight)
    return mean, weight, _window_sum(running.observations, first, stop, f, reach)


def _window_sum(running: F64, first: int, stop: int, f: int, reach: int) -> float:
    before = float(running[f - reach - 1]) if f - reach > first else 0.0
    return running[min(f + reach, stop - 1)] - before


# Shrinking toward the smooth curve.

_FAR = 16.0
_FIRST_SCATTER = 0.03
_ROUNDS = 3
_SCATTER_STEPS = 4


class _Work(NamedTuple):
    """One row per frame. Deviations and variances are relative to the local level."""

    per_square: F64
    """1 / level²"""
    noise: F64
    miss: F64
    """The squared deviation from the smooth curve."""
    far: F64
    weight: F64
    in_window: F64
    misfit: F64
    curve: F64
    smooth: F64


def shrink_to_smooth(frames: FrameEstimates, along: SweepWindows, otherwise: F64) -> F64:
    """Returns each frame's shrunk scale. A sweep without any information keeps `otherwise`."""
    cpu, columns, shrunk = get_device("cpu"), np.empty((12, len(otherwise))), otherwise.copy()
    running, work = _Running(*columns[:3]), _Work(*columns[3:])
    _shrink_sweep(cpu, along.count, along.offsets, along.reaches, frames, running, work, shrunk)
    return shrunk


@LongItemKernel
def _shrink_sweep(
    sweep: int,
    offsets: I64,
    reaches: I64,
    frames: FrameEstimates,
    running: _Running,
    work: _Work,
    scale: F64,
) -> None:
    first, stop = int(offsets[sweep]), int(offsets[sweep + 1])
    typical = _typical_scale(first, stop, reaches, frames, running)
    if running.weight[stop - 1] == 0.0:
        return
    for f in range(first, stop):
        # The first round does not know the local level yet.
        _set_level(frames, work, f, typical if typical > 0.0 else float(scale[f]))
        work.far[f] = 0.0
    scatter = _FIRST_SCATTER * _FIRST_SCATTER
    for _ in range(_ROUNDS):
        _frame_weights(first, stop, frames.value, scatter, running, work)
        _best_curve(first, stop, reaches, frames.value, running, work)
        for f in range(first, stop):
            least = 1e-3 * (typical if typical > 0.0 else float(scale[f]))
            _set_level(frames, work, f, max(float(work.smooth[f]), least))
            deviation = frames.value[f] - work.smooth[f]
            work.miss[f] = deviation * deviation * work.per_square[f]
        scatter = _real_scatter(first, stop, scatter, work)
        for f in range(first, stop):
            work.far[f] = max(work.miss[f] - _FAR * (work.noise[f] + scatter), 0.0)
    for f in range(first, stop):
        real = scatter + (work.far[f] if frames.observations[f] >= MIN_OBSERVATIONS else 0.0)
        kept = real / (real + work.noise[f])
        scale[f] = work.smooth[f] + (frames.value[f] - work.smooth[f]) * kept


def _set_level(frames: FrameEstimates, work: _Work, f: int, level: float) -> None:
    work.per_square[f] = 1.0 / (level * level)
    work.noise[f] = frames.variance[f] * work.per_square[f]


def _frame_weights(
    first: int, stop: int, value: F64, scatter: float, running: _Running, work: _Work
) -> None:
    weights, sums = 0.0, 0.0
    for f in range(first, stop):
        work.weight[f] = 1 / (work.noise[f] + scatter + work.far[f])
        weights += work.weight[f]
        sums += work.weight[f] * value[f]
        running.weight[f] = weights
        running.weighted_value[f] = sums


def _best_curve(
    first: int, stop: int, reaches: I64, value: F64, running: _Running, work: _Work
) -> None:
    """Sets `work.smooth` to the windowed mean that best predicts each frame from its neighbours.

    A window without information takes the value of the next wider one.
    """
    least, best = 1e-9 * running.weight[stop - 1], 1e300
    for f in range(first, stop):
        work.curve[f] = value[f]
    for n in range(1, reaches.size):
        reach = int(reaches[reaches.size - n])
        # Each of these loops is simple enough to be vectorised.
        _window_sums(running.weight, first, stop, reach, work.in_window)
        _window_sums(running.weighted_value, first, stop, reach, work.misfit)
        for f in range(first, stop):
            own, weight, wider = float(value[f]), float(work.weight[f]), float(work.curve[f])
            others = work.in_window[f] - weight
            mean = (work.misfit[f] - weight * own) / others
            curve = mean if others > least else wider
            work.curve[f] = curve
            precision = work.per_square[f] * weight / _FAR
            work.misfit[f] = 1 + (own - curve) * (own - curve) * precision
        score = _sum_of_logarithms(work.misfit, first, stop)
        # Of equal scores the widest wins; rounding must not decide between identical windows.
        if n == 1 or score * (1 + 1e-9) < best:
            best = score
            for f in range(first, stop):
                work.smooth[f] = work.curve[f]


def _window_sums(running: F64, first: int, stop: int, reach: int, sums: F64) -> None:
    """Sets `sums` to the `_window_sum` of every frame."""
    whole = float(running[stop - 1])
    for f in range(first, stop - reach):
        sums[f] = running[f + reach]
    for f in range(max(stop - reach, first), stop):
        sums[f] = whole
    for f in range(first + reach + 1, stop):
        sums[f] -= running[f - reach - 1]


def _sum_of_logarithms(values: F64, first: int, stop: int) -> float:
    """Multiplies values of 1 or more, and takes a logarithm only before that overflows."""
    total, product = 0.0, float(values[first]) if (stop - first) % 2 == 1 else 1.0
    for f in range(first + (stop - first) % 2, stop, 2):
        product *= values[f] * values[f + 1]
        if product > 1e100:
            total += log(product)
            product = 1.0
    return total + log(product)


def _real_scatter(first: int, stop: int, start: float, work: _Work) -> float:
    """Returns the variance beyond noise, by clipped maximum likelihood, less one standard error."""
    scatter, weights = start, 0.0
    for _ in range(_SCATTER_STEPS):
        excess, weights = 0.0, 0.0
        for f in range(first, stop):
            noise = float(work.noise[f])
            if noise < inf:
                weight = 1 / ((noise + scatter) * (noise + scatter))
                excess += weight * (min(float(work.miss[f]), 9 * (noise + scatter)) - noise)
                weights += weight
        scatter = max(quotient(excess, weights), 0.0)
    return max(scatter - sqrt(2 / weights), 0.0) if weights > 0 else scatter
