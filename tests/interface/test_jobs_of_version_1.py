"""jobs_version_1.tar.xz is all that version 0.1.0 (d9f3ca4) left in /tmp/visit, with its caches and
logs: a batch with one good and one broken data set, a mask job, a search and a queued job. The data
are simulated, and the search was told its answer. Never write it again: it stands for the files
that users hold."""

import json
import os
from pathlib import Path

import gemmi
import numpy as np
import pytest
import xarray
from numpy.testing import assert_array_equal

import jfmerge
from jfmerge.pipeline.output.manifest import results_in
from jfmerge.pipeline.output.record import read_record
from tests.batch.trees import run_pass, table
from tests.helpers import merge, mtz_columns, read_summary, unpack


@pytest.fixture
def visit(tmp_path):
    unpack(Path(__file__).with_name("jobs_version_1.tar.xz"), tmp_path)
    for path in (tmp_path / "results" / ".jfmerge-batch").glob("*.json"):
        path.write_text(path.read_text().replace("/tmp/visit", str(tmp_path.resolve())))
    # tarfile rounds modification times, which cp -p and rsync -a do not.
    for listing in tmp_path.glob("*/*/.jfmerge/files.json"):
        for name, (_, time) in json.loads(listing.read_text()).items():
            os.utime(listing.parents[1] / name, ns=(time, time))
    return tmp_path


def test_every_kind_of_record_is_read_whole(visit):
    os.utime(visit / "jobs" / "queued" / "job.json")
    found = set()
    for path in visit.glob("*/*/job.json"):
        record = read_record(path.parent)
        assert record.as_dict().items() >= json.loads(path.read_text()).items()
        found.add((record.kind, record.state))
    merges = {("merge", state) for state in ("ok", "failed", "queued")}
    assert found == {*merges, ("mask", "ok"), ("mr", "ok")}


def test_every_kind_of_result_is_read(visit):
    def result_in(name):
        found = results_in(folder := visit / name)
        assert (found.missing, found.changed) == (set(), set())
        result = jfmerge.load(folder)
        assert result.summary == read_summary(folder)
        return result

    result = result_in("results/crystal")
    written = mtz_columns(gemmi.read_mtz_file(str(result.output / "merged.mtz")))
    assert_array_equal(result.merged.intensity.astype(np.float32), written["IMEAN"])
    assert result.merged.cell == tuple(result.summary["cell"])
    assert "P 43 21 2" in str(result)
    assert len(result.observations) == result.merged.observations.sum()
    assert result.frames.frame.tolist() == list(range(1, 61))
    mask = result_in("jobs/mask")
    assert (mask.mask == 1).sum() == mask.summary["shadow"]["shadow_pixels"] > 0
    search = result_in("jobs/mr")
    assert search.placed.spacegroup_hm == "P 41"
    assert "Space group P 41, cell" in str(search)


def test_a_pass_begins_no_job_for_the_finished_data_set(visit):
    _, ended = run_pass(visit / "data", visit / "results")
    rows = table(visit / "results")
    assert "crystal" not in ended
    assert rows["crystal"]["job"] == read_summary(visit / "results" / "crystal")["job"]
    assert (rows["crystal"]["state"], rows["broken"]["state"]) == ("ok", "failed")


def test_a_new_run_replaces_the_results_and_the_cache_and_xarray_opens_its_store(visit):
    folder = visit / "results" / "crystal"
    result = merge(visit / "data" / "crystal" / "partials.nxs", folder, corrections="none")
    assert (result.summary["kept"], list(folder.rglob("*.npz"))) == ({}, [])
    rows = xarray.open_zarr(folder / "store.zarr", group="input-0", consolidated=False)
    assert rows.sizes["row"] == 1119
