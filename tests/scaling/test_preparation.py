import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge import InputError
from jfmerge.records.rows import CLIPPED, OVERLOADED
from tests.helpers import (
    against_truth,
    altered,
    assert_agree,
    clean,
    in_other_units,
    merge,
    merged_fulls,
    warning_codes,
)
from tests.simulation.sweeps import per_event, small, spacings


@pytest.fixture(scope="module")
def simulation():
    return clean()


def test_excluded_frames_have_no_say_in_the_result(device, simulation):
    reflections = simulation.reflections
    rows = reflections.rows
    excluded = np.isin(rows["frame"] + 1, [*range(11, 21), 300])
    spoilt = altered(reflections, intensity=np.where(excluded, 1e6, rows["intensity"]))
    result, other = (
        merge(given, device=device, exclude=["11-20", "300"]) for given in (reflections, spoilt)
    )
    assert result.summary["dropped"]["excluded_frame"] == excluded.sum()
    assert result.summary["frames"]["dropped"] == {"excluded_frame": ["11-20", "300"]}
    assert_agree(result, other)


def test_frames_are_excluded_by_sweep_and_by_the_file_s_numbers(simulation):
    first = simulation.reflections
    second = altered(clean(seed=1).reflections, sweep={"first_frame": 101})
    summary = merge([first, second], exclude="2:101-110").summary
    assert summary["dropped"]["excluded_frame"] == (second.rows["frame"] < 10).sum()
    assert summary["frames"]["dropped"] == {"excluded_frame": ["2:101-110"]}
    with pytest.raises(InputError, match="cannot exclude 2:1-50"):
        merge([first, second], exclude="2:1-50")


def test_resolution_limits_keep_exactly_what_lies_between_them(device, simulation):
    result = merge(simulation.reflections, device=device, d_min=3.0, d_max=9.0)
    d = spacings(simulation)
    assert result.summary["dropped"]["outside_resolution"] == ((d < 3) | (d > 9)).sum()
    assert 3 <= result.merged.d.min() < 3.01
    assert 8.8 < result.merged.d.max() <= 9


def test_an_event_with_one_overloaded_partial_is_dropped_whole(device, tmp_path):
    simulation = clean(overload=5000.0)
    overloaded = per_event(simulation, simulation.reflections.rows["flags"] & OVERLOADED) > 0
    assert overloaded.sum() > 100
    result = merge(simulation.reflections, tmp_path, device)
    assert result.summary["dropped"]["overloaded"] == overloaded[simulation.truth.event].sum()
    assert not overloaded[merged_fulls(simulation, result)["event"]].any()


def test_a_full_inherits_clipped_from_any_partial(simulation, tmp_path):
    flags = np.where(np.arange(len(simulation.reflections)) % 97 == 0, CLIPPED, 0)
    result = merge(altered(simulation.reflections, flags=flags), tmp_path)
    clipped = per_event(simulation, flags)[merged_fulls(simulation, result)["event"]] > 0
    assert result.summary["fulls"]["clipped"] == clipped.sum() > 0


def test_events_near_the_rotation_axis_are_dropped_on_request(device, simulation):
    result = merge(simulation.reflections, device=device, min_zeta=0.3)
    near = simulation.reflections.rows["zeta"] < 0.3
    assert result.summary["dropped"]["small_zeta"] == near.sum() > 0


def test_unusable_rows_are_counted_and_do_no_harm(device, simulation):
    faults = {
        "intensity": [np.nan, np.inf, -1e20],
        "sigma": [-1.0, np.nan, np.inf],
        "correction": [0.0, np.nan, np.inf],
        "partiality": [np.nan, np.inf, -0.1, 1e30],
    }
    columns = {name: simulation.reflections.rows[name].copy() for name in faults}
    spoilt = np.arange(0, len(simulation.reflections), 100)
    for rows, (name, values) in zip(np.array_split(spoilt, 4), faults.items(), strict=True):
        columns[name][rows] = np.resize(values, len(rows))
    result = merge(altered(simulation.reflections, **columns), device=device)
    assert result.summary["dropped"]["invalid"] == len(spoilt)
    sound = merge(simulation.reflections, device=device)
    assert against_truth(simulation, result).r < 1.1 * against_truth(simulation, sound).r


def test_a_negative_background_variance_counts_as_zero(simulation):
    fulls = simulation.summed_fulls()
    spoilt, given = np.arange(len(fulls)) % 400 == 0, fulls.rows["background_variance"]
    negative, zero = (
        merge(altered(fulls, background_variance=np.where(spoilt, value, given))).merged
        for value in (-1e9, 0.0)
    )
    assert_array_equal(negative.sigma, zero.sigma)


def test_the_noise_of_each_sweep_is_fitted_by_itself(device):
    gains = [0.5, 3.0]
    sweeps = [small(seed=n, frames=60).summed_fulls() for n in (1, 2)]
    sweeps = [
        altered(in_other_units(each, gain), background_variance=None)
        for each, gain in zip(sweeps, gains, strict=True)
    ]
    # An integrator's error model, for the second sweep alone.
    rows = sweeps[1].rows
    sweeps[1] = altered(sweeps[1], sigma=np.hypot(rows["sigma"], 0.05 * rows["intensity"]))
    found = merge(sweeps, device=device, corrections="scale").summary["sweeps"]
    assert [each["gain"] for each in found] == pytest.approx(gains, rel=0.1)


@pytest.mark.parametrize("gain", [0.2, 1.0, 7.0])
def test_the_gain_is_fitted_and_gives_correct_sigmas(device, simulation, gain):
    result = merge(in_other_units(simulation.reflections, gain), device=device)
    assert result.summary["sweeps"][0]["gain"] == pytest.approx(gain, rel=0.05)
    assert against_truth(simulation, result).error_over_sigma == pytest.approx(1, abs=0.1)


def test_ice_rings_are_found_and_their_reflections_merged_and_marked(device):
    reflections = small(ice_rings=3.0, flag_ice_rings=False, photons=100.0).reflections
    result = merge(reflections, device=device)
    rings = np.array(result.summary["ice_rings"])
    assert_allclose(rings[:3], [3.90, 3.67, 3.44], atol=0.01)
    assert "ice_rings" in warning_codes(result)
    away = np.abs(1 / result.merged.d[:, None] - 1 / rings).min(axis=1)
    assert result.merged.on_ice_ring[away < 0.002].all()
    assert not result.merged.on_ice_ring[away > 0.005].any()

    ignoring = merge(reflections, device=device, ice_rings="none")
    assert ignoring.summary["ice_rings"] == []
    assert_array_equal(ignoring.merged.hkl, result.merged.hkl)


@pytest.mark.parametrize(("seed", "photons"), [(1, 20.0), (2, 1000.0), (3, 20_000.0)])
def test_no_ice_is_found_where_there_is_none(seed, photons):
    result = merge(small(seed=seed, structure_seed=seed, photons=photons).reflections)
    assert result.summary["ice_rings"] == []
    assert not result.merged.on_ice_ring.any()


@pytest.mark.parametrize("background", [{}, {"background": None, "background_variance": None}])
def test_a_few_strong_reflections_with_many_equivalents_are_no_ice(background):
    cubic = {"space_group": "F 4 3 2", "cell": (62.0, 62.0, 62.0, 90.0, 90.0, 90.0)}
    for seed in range(4):
        crystal = small(
            **cubic, structure_seed=seed, oscillation=1.0, photons=30.0, background=0.05
        )
        result = merge(altered(crystal.summed_fulls(), **background), corrections="scale")
        assert result.summary["ice_rings"] == []
