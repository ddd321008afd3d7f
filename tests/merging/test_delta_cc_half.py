from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jfmerge.merging.delta_cc_half import link_fulls
from jfmerge.pipeline import scaling_pass
from jfmerge.simulation.presets import PRESETS
from jfmerge.simulation.simulate import simulate
from tests.helpers import against_truth, altered, clean, merge, warning_codes
from tests.merging import blocks

STRANGERS = (7, 23, 41, 68, 90)


@pytest.mark.slow
def test_five_wedges_of_another_structure_among_a_hundred_are_named_and_left_out(device):
    wedge = replace(PRESETS["strong"], frames=20, oscillation=0.5, d_min=3.5, damage_b=1.0)
    simulations = [
        simulate(replace(wedge, seed=n, variant_seed=n, structure_change=0.1 * (n in STRANGERS)))
        for n in range(100)
    ]
    sweeps = [simulation.reflections for simulation in simulations]
    result = merge(sweeps, device=device, crystal_forms="one")
    parts = result.summary["frames"]["lower_cc_half"]
    assert [part["sweep"] - 1 for part in parts] == list(STRANGERS)
    assert all(p["whole_sweep"] and p["left_out"] and p["delta_cc_half"] > 0 for p in parts)
    unused = [n for n, sweep in enumerate(result.summary["sweeps"]) if sweep["frames_used"] == 0]
    assert unused == list(STRANGERS)
    assert "lowers_cc_half" in warning_codes(result)
    assert 0.85 < against_truth(simulations[0], result).error_over_sigma < 1.2


def spoilt(simulation, error):
    """Fulls on frames 101 to 130 have a further relative error."""
    fulls = simulation.summed_fulls()
    hit = (fulls.rows["frame"] >= 100) & (fulls.rows["frame"] < 130)
    factor = np.exp(error * hit * np.random.default_rng(0).normal(size=len(hit)))
    return altered(fulls, intensity=fulls.rows["intensity"] * factor)


@pytest.fixture(scope="module")
def simulation():
    return clean(d_min=3.2, frames=720, photons=3000.0)


def test_a_run_of_hopeless_frames_is_left_out(simulation):
    result, kept = (merge(spoilt(simulation, 0.8), drop_poor=drop) for drop in (True, False))
    runs = [
        run.split("-") for found in result.summary["frames"]["dropped"].values() for run in found
    ]
    frames = {frame for run in runs for frame in range(int(run[0]), int(run[-1]) + 1)}
    assert set(range(105, 127)) <= frames <= set(range(95, 137))
    assert kept.summary["frames"]["dropped"] == {}
    unspoilt = merge(simulation.summed_fulls(), exclude="101-130")
    assert against_truth(simulation, result).r < 1.02 * against_truth(simulation, unspoilt).r


def test_a_run_of_noisy_frames_stays_with_less_weight(simulation, monkeypatch):
    monkeypatch.setattr(scaling_pass, "make_fulls", spy := Mock(wraps=scaling_pass.make_fulls))
    result, kept = (merge(spoilt(simulation, 0.07), drop_poor=drop) for drop in (True, False))
    assert spy.call_count == 2, "a second pass with other weights needs no new fulls"
    assert result.summary["frames"]["dropped"] == {}
    assert "noisy_frames" in warning_codes(result)
    assert against_truth(simulation, result).r < against_truth(simulation, kept).r


@pytest.mark.parametrize("preset", ["damaged", "weak", "anomalous"])
def test_sound_sweeps_lose_nothing(preset):
    found = merge(simulate(replace(PRESETS[preset], d_min=2.8)).reflections).summary["frames"]
    assert (found["dropped"], found["lower_cc_half"]) == ({}, [])


def test_the_fulls_of_one_reflection_in_one_part_are_linked(device):
    block, _ = blocks.block_of(device, blocks.measured(7, a=1.0, b=0.0))
    part_of_frame = np.array([0, 0, 2, 1, 0, 2, 3], np.int32)
    links = device.download_record(link_fulls(block, part_of_frame))
    key = 4 * device.download(block.unique) + part_of_frame[device.download(block.fulls.frame)]
    order, earlier = np.argsort(key, kind="stable"), np.full(len(key), -1)
    earlier[order[1:]] = np.where(np.diff(key[order]) == 0, order[:-1], -1)
    assert_array_equal(links.earlier, earlier)
    assert_array_equal(links.has_later, np.isin(np.arange(len(key)), earlier))
