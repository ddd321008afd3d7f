"""The means and the sums by frame, against their formulas."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jfmerge.compute.blocks import LocalBlocks
from jfmerge.merging.unique_reflections import held_out_keys
from jfmerge.records.rows import ON_ICE_RING
from jfmerge.scaling.frame_sums import FrameSums
from tests.scaling.partials import RandomPartials

FOLD = 2


@pytest.fixture(scope="module")
def data():
    """It has tails that are too small to be fitted, zingers, and an event on ice now and then."""
    data = RandomPartials(mean_intensity=100)
    data.p[::5, 0], data.p[::7, 1] = 0.01, 0.015
    data.counts[::31, 2] += 5000
    data.ice = np.arange(len(data.p)) % 11 == 0
    return data


def blocks_of(data, device, count):
    """Each block drops the events of the others, and so lacks some unique reflections."""
    whole, flags = data.block(device), device.upload((ON_ICE_RING * data.ice).astype(np.uint8))
    owner = data.frame[:, 0] * count // (data.FRAMES - 2)
    keys = [device.upload(np.where(owner == n, data.unique[:, 0], -1)) for n in range(count)]
    events = [whole.events._replace(unique_key=own, flags=flags) for own in keys]
    return LocalBlocks([replace(whole, events=own) for own in events])


@pytest.mark.parametrize("blocks", [1, 4])
def test_the_sums_follow_their_formulas_in_any_number_of_blocks(device, data, blocks):
    fitted = (data.p > 0.02) & ~data.ice[:, None]
    counts, p, c, unique, frame = (
        each[fitted] for each in (data.counts, data.p, data.c, data.unique, data.frame)
    )
    slope = p * data.scale[frame] / c

    def weights(expected):
        level = expected.clip(0)
        variance = data.BACKGROUND + level + (0.05 * level) ** 2 / p
        return 1 / np.maximum(variance, np.abs(counts - expected) * np.sqrt(variance) / 2)

    expected = counts
    sums = FrameSums(blocks_of(data, device, blocks), data.FRAMES, FOLD)
    for _ in range(2):
        top, bottom = (np.bincount(unique, weights(expected) * slope * x) for x in (counts, slope))
        mean = (top / bottom)[unique]
        expected = slope * mean
        sums.update_means(data.scale)
    used = ((top > 2 * np.sqrt(bottom)) & ~held_out_keys(np.arange(data.UNIQUES), FOLD))[unique]
    assert 0.5 < used.mean() < 0.8

    def by_frame(*terms):
        return [np.bincount(frame, used * term) for term in terms]

    w, per_scale, miss, freedom = weights(expected), p * mean / c, counts - expected, 5 / 6
    information, chi_squared = w * per_scale**2, np.minimum(w * miss**2, 9)
    terms = 1, freedom, w * per_scale * miss, information, information * freedom, chi_squared
    assert_allclose(sums.scale_sums(data.scale), by_frame(*terms), rtol=1e-5, atol=1e-3)

    least, most = np.minimum(counts, expected).clip(0), np.maximum(counts, expected)
    reach = 6 * np.sqrt(data.BACKGROUND + most.clip(0))
    spike, x = (most - least > reach) & (most > 2 * least), counts * c / p
    assert (spike & used).sum() > 20
    for with_spikes in (False, True):
        found, w = sums.agreement(data.scale, with_spikes), p * (~spike | with_spikes)
        moments = by_frame(w, w * x, w * mean, w * x * x, w * mean * mean, w * x * mean)
        assert_allclose(found.moments, moments, rtol=1e-5)
        assert_allclose(found[1:4], by_frame(p, most > reach, spike), rtol=1e-5)
