from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.spatial.transform import Rotation
from scipy.special import erf, ndtr

from jfmerge import Geometry, Sweep
from jfmerge.scaling.frames import frame_table
from jfmerge.scaling.options import PreparationOptions
from jfmerge.scaling.partiality import ERF_TABLE, tabulated_erf
from tests.helpers import altered, merge, merged_fulls, warning_codes
from tests.kernels import refine_offsets
from tests.simulation.sweeps import exact, per_event, spacings


@pytest.fixture(scope="module")
def simulation():
    return exact(frames=120, oscillation=0.1)


def orientation_per_frame(sweep, stretch=1.0):
    ub = sweep.geometry.ub * np.broadcast_to(stretch, sweep.frames)[:, None, None]
    return {"geometry": replace(sweep.geometry, ub=ub)}


@pytest.mark.parametrize("oscillation", [1.0, -1.0])
def test_bragg_angles_of_a_slipping_crystal_match_a_search(device, oscillation):
    rng, frames, wavelength, start = np.random.default_rng(0), 360, 1.2, 25.0
    axis, beam = np.array([0.6, 0.0, 0.8]), np.array([0.0, 0.96, -0.28])
    slip = Rotation.from_rotvec(np.outer(np.linspace(0, 0.5, frames), [0, 1, 0]), degrees=True)
    ub = (slip * Rotation.from_rotvec([0.3, 1.1, -0.7])).as_matrix() / [40, 50, 60]
    sweep = Sweep(
        cell=(40, 50, 60, 90, 90, 90),
        space_group="P 1",
        wavelength=wavelength,
        frames=frames,
        start_angle=start,
        oscillation=oscillation,
        recording="partials",
        geometry=Geometry(ub, axis, beam),
    )
    middle = start + (np.arange(frames) + 0.5) * oscillation

    def miss(offset, frame, hkl):
        turn = Rotation.from_rotvec(np.multiply.outer(middle[frame] + offset, axis), degrees=True)
        return np.linalg.norm(turn.apply(ub[frame] @ hkl) * wavelength + beam, axis=-1) - 1

    crossings = []
    for hkl in rng.integers(-15, 16, (100, 3)):
        before, after = (miss(offset, np.arange(frames), hkl) for offset in (-0.5, 0.5))
        for frame in np.flatnonzero(before * after < 0):
            crossings.append((frame, hkl, brentq(miss, -0.5, 0.5, (frame, hkl))))
    frame, hkl, true = map(np.array, zip(*crossings, strict=True))
    assert len(true) > 150

    facts = device.upload_record(frame_table([sweep], PreparationOptions()))
    given = (frame.astype(np.int32), hkl.astype(np.int16), true + rng.uniform(-0.3, 0.3, len(true)))
    found = device.empty(len(true), np.float64)
    refine_offsets(device, len(true), facts, *map(device.upload, given), found)
    assert_allclose(device.download(found), true, atol=1e-4)


def test_the_tabulated_error_function_is_as_good_as_single_precision():
    x = np.r_[np.linspace(-7, 7, 5001), -np.inf, np.inf]
    assert_allclose([tabulated_erf(ERF_TABLE, each) for each in x], erf(x), rtol=0, atol=2e-8)


def test_the_table_of_several_sweeps_joins_those_of_each(simulation):
    random, plain = np.random.default_rng(0), simulation.reflections.sweep
    noisy = replace(plain, mosaicity=random.uniform(0.1, 0.2, plain.frames))
    slipping = replace(noisy, **orientation_per_frame(plain, random.normal(1, 1e-3, plain.frames)))
    sweeps = [slipping, replace(plain, mosaicity=None), noisy, replace(slipping, oscillation=-0.5)]
    whole = frame_table(sweeps, PreparationOptions())
    for number, sweep in enumerate(sweeps):
        own, alone = whole.sweep == number, frame_table([sweep], PreparationOptions())
        for name in ("middle", "mosaicity", "beam_along_axis"):
            assert_allclose(getattr(whole, name)[own], getattr(alone, name), atol=1e-10)
        assert_allclose(whole.axes[own], alone.axes if alone.axes.size else np.nan, atol=1e-10)
    # At 0.1° a frame, the window of the first frame has 51.
    assert whole.mosaicity[0] == pytest.approx(np.polyfit(range(51), noisy.mosaicity[:51], 1)[1])


def test_orientations_per_frame_repair_the_integrator_s_angles(device, simulation, tmp_path):
    reflections = simulation.reflections
    wrong = altered(
        reflections,
        delta_phi=reflections.rows["delta_phi"] + 0.1,
        sweep=orientation_per_frame(reflections.sweep),
    )
    fulls = merged_fulls(simulation, merge(wrong, tmp_path, device))
    true = per_event(simulation, simulation.truth.partiality)[fulls["event"]]
    assert_allclose(fulls["FRACTIONCALC"], true, atol=1e-3)


def test_the_bandwidth_widens_the_rocking_curve(device, simulation, tmp_path):
    rows, settings, bandwidth = simulation.reflections.rows, simulation.settings, 0.01
    theta = np.arcsin(settings.wavelength / (2 * spacings(simulation)))
    width = np.hypot(settings.mosaicity, np.degrees(bandwidth * np.tan(theta))) / rows["zeta"]
    sides = (-0.5, 0.5)
    low, high = (ndtr((rows["delta_phi"] + side * settings.oscillation) / width) for side in sides)
    broad = altered(simulation.reflections, sweep={"bandwidth": bandwidth})
    fulls = merged_fulls(simulation, merge(broad, tmp_path, device))
    expected = per_event(simulation, high - low)[fulls["event"]]
    assert np.median(expected) < 0.98
    assert_allclose(fulls["FRACTIONCALC"], expected, atol=1e-4)


def test_frames_whose_cell_strays_are_dropped_on_request(simulation):
    reflections = simulation.reflections
    stray = np.isin(np.arange(reflections.sweep.frames), range(50, 55))
    facts = orientation_per_frame(reflections.sweep, np.where(stray, 1.02, 1))
    result = merge(altered(reflections, sweep=facts), max_cell_deviation=0.01)
    assert result.summary["frames"]["dropped"] == {"stray_cell": ["51-55"]}
    assert result.summary["dropped"]["stray_cell"] == stray[reflections.rows["frame"]].sum()
    assert "stray_cells" in warning_codes(result)
