"""The published store holds the results: `Job.result()` reads them, and xarray opens them."""

import os
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import xarray
from numpy.testing import assert_array_equal

import jfmerge
from jfmerge import InputError
from jfmerge.pipeline.result import read_result
from jfmerge.store.observations import Store
from tests.helpers import assert_identical, clean, merge
from tests.simulation.sweeps import small

QUICK = {"corrections": "none"}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    sweeps = [small(frames=40, d_min=4.0, wavelength=each).reflections for each in (1.0, 1.2)]
    return merge(sweeps, tmp_path_factory.mktemp("stored"), **QUICK)


@pytest.fixture
def output(result, tmp_path):
    return shutil.copytree(result.output, tmp_path / "out")


def test_xarray_opens_observations_results_and_checkpoints(result):
    path = result.output / "store.zarr"
    rows = Store.open(path).read(0, 40)
    tree = xarray.open_datatree(path, engine="zarr", consolidated=False)
    observations = tree["input-0"].to_dataset()
    for name, column in rows.items():
        assert observations[name].dims == ("row",)
        assert_array_equal(observations[name], column, strict=True)
    merged = xarray.open_zarr(path, group="result-merged", consolidated=False)
    assert merged["hkl"].dims == ("reflection", "index")
    for name in merged:
        assert_array_equal(merged[name], getattr(result.merged, name), strict=True)
    assert tree["result-merged_w2"].attrs["attributes"]["wavelength"] == pytest.approx(1.2)
    assert dict(tree["result-frames"].sizes) == {"frame": 80}
    assert "fulls" in {name.split(".")[0] for name in tree["checkpoints"].children}


def test_a_result_is_read_from_the_store_and_the_summary(result, output):
    for cache in (output / ".jfmerge", output / "store.zarr" / "checkpoints"):
        shutil.rmtree(cache)
    found = read_result(output, result.summary["job"])
    assert_identical(found, result)
    assert (found.summary, found.merged.cell) == (result.summary, result.merged.cell)
    assert found._repr_html_() == result._repr_html_().replace(str(result.output), str(output))


def test_a_result_outlasts_a_later_failure_but_not_a_later_result(result, output):
    job = result.summary["job"]
    with pytest.raises(InputError, match="no such file"):
        merge(output / "missing.mtz", output)
    assert_identical(read_result(output, job), result)
    merge(output / "store.zarr", output, d_min=5, **QUICK)
    with pytest.raises(InputError, match="has replaced the results"):
        read_result(output, job)
    shutil.copy(result.output / "summary.json", output)
    shutil.copy(result.output / ".jfmerge-files.json", output)
    with pytest.raises(InputError, match="no longer holds the results"):
        read_result(output, job)


def test_a_job_from_another_store_has_a_store_of_results_only(result, tmp_path):
    def stamps():
        return {path: path.stat().st_ctime_ns for path in (result.output / "store.zarr").rglob("*")}

    before = stamps()
    first, again = (merge(result.output / "store.zarr", tmp_path, **QUICK) for _ in range(2))
    assert stamps() == before
    assert (first.summary["kept"], again.summary["kept"]) == ({}, {})
    assert "merge" in again.summary["resumed"]
    assert_identical(read_result(tmp_path, again.summary["job"]), result)
    tree = xarray.open_datatree(tmp_path / "store.zarr", engine="zarr", consolidated=False)
    assert np.array_equal(tree["result-merged/intensity"], result.merged.intensity)
    with pytest.raises(InputError, match=f"job that read the store {result.output}"):
        merge(tmp_path / "store.zarr")


def test_a_store_of_results_only_never_replaces_an_ingested_one(partials, tmp_path):
    jfmerge.ingest(
        [partials, shutil.copy(partials, tmp_path / "copy.nxs")], tmp_path / "store.zarr"
    )
    other = jfmerge.ingest(partials, tmp_path / "other.zarr")
    kept = merge(other, tmp_path, d_min=6, **QUICK).summary["kept"]
    assert len(Store.open(tmp_path / kept["store.zarr"]).inputs) == 2


def test_a_store_behind_a_link_is_copied_and_not_changed(result, output, tmp_path):
    elsewhere = (output / "store.zarr").rename(tmp_path / "elsewhere")
    (output / "store.zarr").symlink_to(elsewhere)
    merge(output / "store.zarr", output, **QUICK)
    Store.open(output / "store.zarr").verify()
    assert (elsewhere / "input-0" / "h" / "c.0").stat().st_nlink == 1


def test_each_result_is_synced_once_before_the_summary_appears(
    partials, tmp_path, monkeypatch, request
):
    def fsync(descriptor, usual=os.fsync):
        usual(descriptor)
        if not (tmp_path / "out" / "summary.json").exists():
            synced[os.fstat(descriptor).st_ino] += 1
            # While it is open, no later file can get the number of one that has been replaced.
            request.addfinalizer(
                partial(os.close, os.open(f"/proc/self/fd/{descriptor}", os.O_PATH))
            )

    synced = Counter()
    monkeypatch.setattr(os, "fsync", fsync)
    source = shutil.copy(partials, tmp_path / "sweep.nxs")
    output = merge(source, tmp_path / "out").output
    groups = [*output.glob("store.zarr/input-*"), *output.glob("store.zarr/result-*")]
    paths = [*output.glob("*.mtz"), *groups, *(x for group in groups for x in group.rglob("*"))]
    assert {synced[path.stat().st_ino] for path in paths} == {1}


def test_rows_that_stay_in_memory_give_the_bits_of_those_in_the_store(tmp_path):
    sweeps = [clean(seed=n, frames=30, start_angle=40 * n).reflections for n in range(2)]
    held = merge(sweeps, tmp_path / "out")
    assert_identical(held, merge(held.output / "store.zarr"))
