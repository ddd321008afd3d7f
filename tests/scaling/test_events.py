import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge import Reflections, Sweep
from jfmerge.records.rows import FIRST_PART, LAST_PART
from jfmerge.records.sweep import Recording
from jfmerge.scaling.events import REPEATS, find_events, upload_rows
from jfmerge.scaling.frames import MAX_FRAME_GAP, frame_table
from jfmerge.scaling.options import PreparationOptions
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


@pytest.mark.parametrize("in_frame_order", [True, False])
def test_events_are_those_that_a_sort_by_index_gives(device, in_frame_order):
    random, count, sweep = np.random.default_rng(0), 30_000, one_index_on([0]).sweep
    (h, k, l), frame = random.integers(-9, 10, (3, count)), random.integers(0, 10, count)
    frame = np.sort(frame) if in_frame_order else frame
    ones = dict.fromkeys(("intensity", "sigma", "partiality"), np.ones(count))
    rows = upload_rows(device, [Reflections(sweep, h=h, k=k, l=l, frame=frame, **ones).rows])
    frames = device.upload_record(frame_table([sweep], PreparationOptions()))
    found = device.download_record(find_events(device, rows, frames))

    by_index = np.lexsort([frame, l, k, h])
    same_index = ~np.diff(np.stack([h, k, l])[:, by_index]).any(axis=0)
    gap = np.diff(frame[by_index])
    begins = np.r_[True, ~(same_index & (gap > 0) & (gap <= MAX_FRAME_GAP))]
    first = frame[by_index[begins]][np.cumsum(begins) - 1]
    length = np.diff(np.r_[np.flatnonzero(begins), count])[np.cumsum(begins) - 1]
    by_event = np.lexsort([length, first])
    assert_array_equal(found.rows, by_index[by_event])
    assert_array_equal(found.starts, np.r_[np.flatnonzero(begins[by_event]), count])
    assert_array_equal(found.kinds[by_index[1:]] == REPEATS, same_index & (gap == 0))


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
