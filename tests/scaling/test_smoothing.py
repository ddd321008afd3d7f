import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.scaling.smoothing import (
    FrameEstimates,
    SweepWindows,
    find_blank,
    frame_estimates,
    shrink_to_smooth,
)

OFFSETS = np.array([0, 3, 400, 401, 450])
ALONG, SWEEP = SweepWindows(OFFSETS), np.arange(4).repeat(np.diff(OFFSETS))


def measured(true, sigma):
    value = np.random.default_rng(0).normal(true, sigma)
    return FrameEstimates(value, np.full(len(true), sigma**2), np.full(len(true), 100.0))


def test_the_running_median_skips_unknown_values_and_other_sweeps():
    values = np.random.default_rng(0).normal(size=len(SWEEP))
    values[::3] = values[100:120] = np.nan
    expected = []
    for frame, sweep in enumerate(SWEEP):
        near = values[(np.abs(np.arange(len(SWEEP)) - frame) <= 5) & (sweep == SWEEP)]
        known = np.sort(near[np.isfinite(near)])
        expected.append(known[len(known) // 2] if len(known) else np.nan)
    assert_array_equal(ALONG.running_median(values, 5), expected)


def test_the_estimates_are_newton_steps_with_the_dispersion_of_their_sweep():
    sums = np.random.default_rng(0).uniform(1, 2, (6, len(SWEEP)))
    sums[5] *= (0.5 + SWEEP) ** 2
    sums[2:5, 7] = 0
    applied, known = np.random.default_rng(1).uniform(1, 2, (2, len(SWEEP)))
    dispersion = (np.bincount(SWEEP, sums[5]) / np.bincount(SWEEP, sums[1])).clip(1)[SWEEP]
    *found, step = frame_estimates(sums, applied, known, ALONG)
    for estimates, information in zip(found, sums[3:5], strict=True):
        with np.errstate(all="ignore"):
            value = (applied + np.nan_to_num(sums[2] / information)) / known
            assert_allclose(estimates.variance, dispersion / information / known**2)
        assert_allclose(estimates.value, value)
    assert_allclose(step, 1 / (2 - sums[1].sum() / sums[0].sum()))


def test_blank_frames_and_a_blank_sweep_are_found_and_a_faint_sweep_is_not():
    true = np.array([0.1, 1.0, 5.0, 0.0])[SWEEP]
    true[200:203] = 0
    assert_array_equal(find_blank(measured(true, 0.004), ALONG), true == 0)


def test_noise_is_smoothed_away_and_a_drop_stays():
    true = (1 + SWEEP) * (1 + 0.2 * np.sin(np.arange(len(SWEEP)) / 80))
    true[200] *= 0.3
    frames = measured(true, 0.05)
    frames.variance[400] = np.inf
    shrunk = shrink_to_smooth(frames, ALONG, np.full(len(true), 7.0))
    assert np.std((shrunk - true)[3:400]) < 0.02
    assert abs(shrunk[200] - frames.value[200]) < 0.01
    assert shrunk[400] == 7.0
