import numpy as np
import pytest

from jfmerge.records.rows import ON_ICE_RING, OVERLOADED
from tests.simulation.sweeps import exact, expected_counts, per_event, small, spacings


@pytest.mark.parametrize(("photons", "background"), [(1000.0, 1.0), (2.0, 5.0), (1000.0, 0.0)])
def test_summed_fulls_scatter_about_the_truth_by_their_sigmas(photons, background):
    simulation = exact(poisson_noise=True, photons=photons, background=background, scale_drift=0.2)
    fulls = simulation.summed_fulls().rows
    error = fulls["intensity"] - per_event(simulation, expected_counts(simulation))
    assert (error / fulls["sigma"]).std() == pytest.approx(1, abs=0.02)
    assert abs(error.sum()) < 3 * np.linalg.norm(fulls["sigma"])


def test_background_variance_is_the_scatter_of_empty_spots():
    rows = exact(poisson_noise=True, photons=1e-9, background=0.5).reflections.rows
    assert rows["intensity"].var() == pytest.approx(rows["background_variance"].mean(), rel=0.02)
    np.testing.assert_allclose(
        rows["sigma"] ** 2, rows["intensity"] + rows["background_variance"], rtol=1e-5
    )


def test_background_falls_with_angle_and_its_estimate_has_the_noise_of_the_ring():
    quiet = exact(background=2.0)
    true, d = quiet.reflections.rows["background"], spacings(quiet)
    assert true[d > 15].mean() == pytest.approx(2, rel=0.03)
    assert true[d < 2.5].max() < 1
    noisy = exact(background=2.0, poisson_noise=True).reflections.rows["background"]
    assert ((noisy - true) / np.sqrt(true / 80)).std() == pytest.approx(1, abs=0.02)


def test_event_error_is_shared_by_the_partials_of_an_event_and_sets_isa():
    simulation = exact(event_error=0.04)
    counts, expected = simulation.reflections.rows["intensity"], expected_counts(simulation)
    present = per_event(simulation, expected) > 0
    ratio = per_event(simulation, counts) / np.where(present, per_event(simulation, expected), 1)
    np.testing.assert_allclose(counts, expected * ratio[simulation.truth.event], 1e-5, 1e-9)
    assert simulation.truth.isa == 25
    assert ratio[present].std() == pytest.approx(0.04, rel=0.02)
    assert ratio[present].mean() == pytest.approx(1, abs=0.001)


def test_zingers_add_counts_to_the_marked_rows_alone():
    simulation = exact(zingers=0.02)
    excess = simulation.reflections.rows["intensity"] - expected_counts(simulation)
    outlier = simulation.truth.outlier
    assert outlier.mean() == pytest.approx(0.02, rel=0.1)
    assert excess[outlier].min() > 199
    assert np.abs(excess[~outlier]).max() < 1


def test_lost_spots_are_whole_events_with_little_left():
    simulation = exact(lost_spots=0.05)
    counts, expected = simulation.reflections.rows["intensity"], expected_counts(simulation)
    outlier = simulation.truth.outlier
    marked = per_event(simulation, outlier) / per_event(simulation, None)
    assert set(marked) == {0, 1}
    assert marked.mean() == pytest.approx(0.05, rel=0.1)
    assert (counts[outlier] <= 0.3 * expected[outlier] + 1e-9).all()
    np.testing.assert_allclose(counts[~outlier], expected[~outlier], 1e-5, 1e-9)


def test_ice_rings_raise_the_background_and_leave_an_excess_where_they_are_flagged():
    plain, icy = exact(), exact(ice_rings=3.0)
    rows = icy.reflections.rows
    rise = rows["background"] / plain.reflections.rows["background"]
    excess = rows["intensity"] - plain.reflections.rows["intensity"]
    flagged, peak = rows["flags"] & ON_ICE_RING != 0, np.abs(spacings(icy) - 3.897) < 0.005
    assert flagged[peak].all()
    assert rise[peak].min() > 3
    assert excess[peak].min() > 5
    assert rise[~flagged].max() < 1.3
    assert not exact(ice_rings=3.0, flag_ice_rings=False).reflections.rows["flags"].any()


def test_overloads_are_capped_and_pass_their_flag_to_the_full():
    simulation = exact(overload=5000.0, background=0.0)
    rows, over = simulation.reflections.rows, expected_counts(simulation) > 5000
    assert rows["intensity"].max() == 5000
    np.testing.assert_array_equal(rows["flags"] == OVERLOADED, over)
    flags = simulation.summed_fulls().rows["flags"]
    np.testing.assert_array_equal(flags == OVERLOADED, per_event(simulation, over) > 0)


def test_the_seed_decides_everything():
    first, again, other = (small(seed=seed, frames=30).reflections.rows for seed in (1, 1, 2))
    for name, column in first.items():
        np.testing.assert_array_equal(column, again[name])
    assert not np.array_equal(first["intensity"], other["intensity"])
