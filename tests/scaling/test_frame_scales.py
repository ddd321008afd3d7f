import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.compute.blocks import LocalBlocks
from jfmerge.merging.unique_reflections import NO_FOLD
from jfmerge.scaling.frame_scales import fit_frame_scales
from jfmerge.store.results import read_result_group
from tests.helpers import (
    STEADY,
    TRICLINIC,
    against_truth,
    altered,
    clean,
    frames_noted,
    in_other_units,
    merge,
    mtz_columns,
    read_unmerged,
    warning_codes,
)
from tests.scaling.partials import RandomPartials


@pytest.fixture(params=["partials", "fulls"])
def recorded(request):
    """Gives a simulation's rows as one of the two kinds of input."""
    if request.param == "fulls":
        return lambda simulation: simulation.summed_fulls()
    return lambda simulation: simulation.reflections


def scale_errors(simulation, result):
    """Per frame, the logarithm of the fitted over the true scale, about their median."""
    fitted = read_result_group(result.output / "store.zarr", "frames")[0]["scale"]
    errors = np.log(fitted / simulation.truth.frame_scale)
    return errors - np.median(errors)


def test_frame_scales_follow_the_truth(device, tmp_path, recorded):
    simulation = clean(scale_drift=0.3, scale_jitter=0.05)
    result = merge(recorded(simulation), tmp_path, device)
    # A smooth curve would miss by the jitter, and 80 fulls fix a frame to about 1 %.
    assert scale_errors(simulation, result).std() < 0.025
    assert frames_noted(result.summary) == {}


def test_noise_is_not_taken_for_frame_scales(tmp_path, recorded):
    simulation = clean(photons=30.0, **STEADY)
    assert scale_errors(simulation, merge(recorded(simulation), tmp_path)).std() < 0.01


def test_a_drop_on_one_frame_survives_the_smoothing(device, tmp_path):
    simulation = clean(weak_frames={120: 0.35})
    result = merge(simulation.reflections, tmp_path, device)
    assert np.abs(scale_errors(simulation, result)[118:123]).max() < 0.04
    assert frames_noted(result.summary) == {"weak": ["121"]}
    assert "weak_frames" in warning_codes(result)


@pytest.mark.parametrize("first", [0, 100, 330])
def test_thirty_blank_frames_are_dropped_and_listed(device, tmp_path, first):
    simulation = clean(dead_frames=((first, first + 29),))
    result = merge(simulation.reflections, tmp_path, device)
    assert result.summary["frames"]["dropped"] == {"blank_frame": [f"{first + 1}-{first + 30}"]}
    assert "blank_frames" in warning_codes(result)
    blank = simulation.truth.systematic == 0
    assert result.summary["dropped"]["blank_frame"] == blank.sum()
    batches = mtz_columns(read_unmerged(result))["BATCH"]
    assert not ((batches > first) & (batches <= first + 30)).any()
    known = merge(simulation.corrected(), device=device, corrections="none")
    assert against_truth(simulation, result).r < 1.1 * against_truth(simulation, known).r


def test_blank_frames_are_found_among_fulls_too():
    simulation = clean(dead_frames=((100, 129),))
    result = merge(simulation.summed_fulls())
    # The fulls of the first and the last blank frame hold a tenth from the good frame beside them.
    (listed,) = result.summary["frames"]["dropped"]["blank_frame"]
    assert listed in {"101-130", "102-130", "101-129", "102-129"}
    told = merge(simulation.summed_fulls(), exclude="100-131")
    assert against_truth(simulation, result).r < 1.1 * against_truth(simulation, told).r


def test_a_frame_of_unrelated_intensities_is_dropped_on_request():
    reflections = clean().reflections
    rows = reflections.rows
    spoilt = np.flatnonzero(rows["frame"] == 200)
    intensity = rows["intensity"].copy()
    unrelated = np.random.default_rng(0).permutation(intensity[spoilt])
    intensity[spoilt] = unrelated * rows["partiality"][spoilt]
    result = merge(altered(reflections, intensity=intensity), min_frame_correlation=0.7)
    assert result.summary["frames"]["dropped"] == {"poor_frame": ["201"]}
    assert result.summary["dropped"]["poor_frame"] == len(spoilt)


@pytest.mark.parametrize("summed", [False, True])
def test_zingers_and_lost_spots_do_not_make_a_frame_poor(device, summed):
    simulation = clean(frames=120, zingers=2e-3, lost_spots=5e-3)
    assert simulation.truth.outlier.sum() > 50
    reflections = simulation.summed_fulls() if summed else simulation.reflections
    result = merge(reflections, device=device, min_frame_correlation=0.9)
    assert result.summary["frames"]["dropped"] == {}


def test_the_background_gives_the_flux_where_no_full_has_an_equivalent(device):
    dim = dict.fromkeys(range(10, 20), 0.5)
    simulation = clean(frames=30, weak_frames=dim, photons=5000.0, **STEADY, **TRICLINIC)
    without, with_flux = (
        against_truth(simulation, merge(simulation.summed_fulls(), None, device, **options)).r
        for options in ({}, {"flux_from_background": True})
    )
    assert with_flux < 0.5 * without


def test_two_sweeps_with_scales_1_and_3(device, tmp_path, recorded):
    first = clean(**STEADY)
    alone = against_truth(first, merge(recorded(first), device=device))
    seconds = {
        "flux": recorded(clean(seed=1, photons=3 * first.settings.photons, **STEADY)),
        "units": in_other_units(recorded(clean(seed=1, **STEADY)), 3.0),
    }
    for cause, second in seconds.items():
        result = merge([recorded(first), second], tmp_path / cause, device)
        one, three = (sweep["scale"] for sweep in result.summary["sweeps"])
        assert three / one == pytest.approx(3, rel=0.01)
        assert against_truth(first, result).r < alone.r

    mtz = read_unmerged(result)
    numbers = [batch.number for batch in mtz.batches]
    assert len(set(numbers)) == 2 * first.settings.frames
    assert_array_equal(np.unique(mtz_columns(mtz)["BATCH"]), numbers)


def test_frame_scales_follow_their_formula(device):
    """The frames scatter far beyond their noise, so the smoothing hardly moves them."""
    data = RandomPartials(mean_intensity=2000)
    x, p, c, unique, frame = (
        each.ravel() for each in (data.counts, data.p, data.c, data.unique, data.frame)
    )
    scale, w = np.ones(data.FRAMES), np.ones(len(x))
    for _ in range(20):
        slope = p * scale[frame] / c
        mean = np.bincount(unique, w * slope * x) / np.bincount(unique, w * slope**2)
        slope = p * mean[unique] / c
        scale = np.bincount(frame, w * slope * x) / np.bincount(frame, w * slope**2)
        full = (scale[frame] * mean[unique] / c).clip(0)
        w = 1 / (data.BACKGROUND + p * full + 0.05**2 * p * full**2)

    blocks, offsets = LocalBlocks([data.block(device)]), np.array([0, data.FRAMES])
    found = fit_frame_scales(blocks, offsets, np.ones(len(scale)), NO_FOLD)
    assert_allclose(found.scale, scale / np.exp(np.log(scale).mean()), rtol=5e-3)
