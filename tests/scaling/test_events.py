import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge import Reflections, Sweep
from jfmerge.records.rows import FIRST_PART, LAST_PART
from jfmerge.records.sweep import Recording
from tests.helpers import merge, merged_fulls
from tests.simulation.sweeps import exact, one_row_per_event, per_event


def one_index_on(frames, recording=Recording.PARTIALS, **columns):
    sweep = Sweep(
        cell=(30, 40, 50, 90, 90, 90),
        space_group="P 1",
        wavelength=1.0,
        frames=10,
        oscillation=0.5,
        recording=recording,
    )
    same = {"h": 1, "k": 2, "l": 3, "intensity": 100, "sigma": 12, "partiality": 0.4}
    columns |= {name: np.full(len(frames), value) for name, value in same.items()}
    return Reflections(sweep, frame=frames, **columns)


def event_lengths(inputs, device, **options):
    return merge(inputs, device=device, min_fraction=0.1, **options).summary["frames_per_event"]


@pytest.mark.parametrize("block_rows", [100, 3, 1])
def test_an_event_bridges_one_missing_frame_but_not_two(device, block_rows):
    rows = one_index_on([8, 0, 4, 2, 7, 1])
    assert event_lengths(rows, device, block_rows=block_rows) == {"4": 1, "2": 1}


def test_fulls_on_neighbouring_frames_stay_apart(device):
    assert event_lengths(one_index_on([3, 4, 5], Recording.FULLS), device) == {"1": 3}


def test_an_event_ends_with_its_sweep(device):
    assert event_lengths([one_index_on([8, 9]), one_index_on([0, 1, 2])], device) == {
        "2": 1,
        "3": 1,
    }


@pytest.mark.parametrize(
    "columns",
    [{"flags": [FIRST_PART, LAST_PART] * 2}, {"delta_phi": [0.25, -0.25] * 2}],
    ids=["numbered parts", "Bragg angles"],
)
def test_a_second_passage_that_follows_at_once_is_another_event(device, columns):
    assert event_lengths(one_index_on([2, 3, 4, 5], **columns), device) == {"2": 2}


@pytest.mark.parametrize(
    ("changes", "blocks"),
    [({"frames": 60}, 1), ({"frames": 60}, 4), ({"frames": 300, "oscillation": 0.02}, 12)],
    ids=["one block", "short events", "events longer than a block"],
)
def test_every_event_becomes_one_full_whatever_the_blocks(device, tmp_path, changes, blocks):
    simulation = exact(**changes)
    rows, truth = simulation.reflections.rows, simulation.truth
    if "oscillation" in changes:
        assert np.bincount(truth.event).max() > 3 * changes["frames"] / blocks
    block_rows = -(-len(truth.event) // blocks)
    result = merge(simulation.reflections, tmp_path, device, block_rows=block_rows)
    assert result.summary["blocks"] == blocks

    fraction = per_event(simulation, rows["partiality"])
    present = truth.unique[one_row_per_event(simulation)] >= 0
    fulls = merged_fulls(simulation, result)
    assert_array_equal(np.sort(fulls["event"]), np.flatnonzero(present & (fraction >= 0.7)))
    assert_allclose(fulls["FRACTIONCALC"], fraction[fulls["event"]], atol=1e-4)
    true = truth.intensity[truth.unique[fulls["row"]]]
    assert_allclose(fulls["I"] / fulls["SCALEUSED"], true, rtol=1e-3)
