"""A job that is run again takes what is still good, and gives the bits of a fresh one."""

import os
import shutil
import time
from functools import cache

import h5py
import pytest

import jfmerge
from jfmerge.formats.reflections.nexus import write_nexus
from jfmerge.pipeline import scaling_pass
from jfmerge.pipeline.output.log import JobLog
from jfmerge.pipeline.output.record import read_record
from jfmerge.records.timing import STAGES
from jfmerge.store import checkpoints
from tests.helpers import altered, assert_identical, clean, merge, read_summary, warning_codes
from tests.simulation.sweeps import small
from tests.symmetry.crystals import matrix_of, reindexed

UP_TO_FULLS = ["ingest", "prepare", "frame_scales", "fulls"]


@pytest.fixture
def source(partials, tmp_path):
    return shutil.copy(partials, tmp_path / "sweep.nxs")


@pytest.fixture(scope="module")
def first_run(partials, tmp_path_factory):
    return merge(partials, tmp_path_factory.mktemp("first_run"))


@pytest.fixture(scope="module")
def fresh_run(partials, tmp_path_factory):
    """Gives the result of a fresh job on `partials`, which is run once for each set of options."""

    @cache
    def run(**options):
        return merge(partials, tmp_path_factory.mktemp("fresh"), resume=False, **options)

    return run


def files_of(result):
    return [(result.output / name).read_bytes() for name in ("merged.mtz", "unmerged.mtz")]


def assert_as_fresh(result, inputs, tmp_path, **options):
    assert_same_job(result, merge(inputs, tmp_path / "fresh", resume=False, **options))


def assert_same_job(result, fresh):
    assert fresh.summary["resumed"] == []
    assert_identical(result, fresh)
    assert files_of(result) == files_of(fresh)
    varying = ("job", "seconds", "resumed")
    if result.summary["kept"]:
        varying += ("kept", "warnings", "verdict")
        assert warning_codes(result) == warning_codes(fresh) | {"files_kept"}
    assert {k: v for k, v in result.summary.items() if k not in varying} == {
        k: v for k, v in fresh.summary.items() if k not in varying
    }


def interrupt_at(stage, monkeypatch, skip=0):
    line, seen = JobLog.line, []

    def interrupting(self, text):
        line(self, text)
        if text == f"stage: {stage}":
            seen.append(text)
            if len(seen) == skip + 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(JobLog, "line", interrupting)


@pytest.mark.parametrize(
    ("stage", "resumed"),
    [
        ("ingest", []),
        ("frame_scales", ["ingest"]),
        ("fulls", ["ingest", "frame_scales"]),
        ("corrections", UP_TO_FULLS),
        ("error_model", [*UP_TO_FULLS, "corrections"]),
        ("symmetry", [*UP_TO_FULLS, "corrections", "error_model"]),
        ("poor_parts", [*UP_TO_FULLS, "corrections", "error_model", "symmetry"]),
        ("write", [*UP_TO_FULLS, "corrections", "error_model", "symmetry", "poor_parts"]),
    ],
)
def test_an_interrupted_job_resumes(
    device, partials, fresh_run, tmp_path, monkeypatch, stage, resumed
):
    options = {"device": device, "block_rows": 9000}
    interrupt_at(stage, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        merge(partials, tmp_path / "out", **options)
    assert read_record(tmp_path / "out").state == "cancelled"
    result = merge(partials, tmp_path / "out", **options)
    assert result.summary["resumed"] == resumed
    assert_same_job(result, fresh_run(**options))


@pytest.mark.parametrize(("stage", "skip"), [("corrections", 1), ("merge", 0)])
def test_a_job_that_changes_its_group_resumes(device, tmp_path, monkeypatch, stage, skip):
    fulls = small(d_min=3.3, frames=90, oscillation=2.0).summed_fulls()
    given = reindexed(fulls, matrix_of("l,h,k"), "P 1")
    options = {"device": device, "space_group": "auto", "corrections": "scale"}
    interrupt_at(stage, monkeypatch, skip)
    with pytest.raises(KeyboardInterrupt):
        merge(given, tmp_path / "out", **options)
    result = merge(given, tmp_path / "out", **options)
    assert result.summary["symmetry"]["laue_group"] == "4/mmm"
    assert ("symmetry" in result.summary["resumed"]) == (stage == "merge")
    assert_as_fresh(result, given, tmp_path, **options)


@pytest.mark.parametrize("forms", [pytest.param("one", marks=pytest.mark.slow), "auto"])
def test_a_job_with_blended_intensities_and_an_odd_sweep_resumes(
    forms, device, tmp_path, monkeypatch
):
    wedges = [
        clean(seed=n, frames=90, d_min=3.0, structure_change=0.3 * (n == 2)) for n in range(6)
    ]
    sweeps = [wedge.summed_fulls() for wedge in wedges]
    sweeps = [
        altered(own, profile_intensity=own.rows["intensity"] + 1, profile_sigma=own.rows["sigma"])
        for own in sweeps
    ]
    interrupt_at("error_model", monkeypatch, skip=1)
    with pytest.raises(KeyboardInterrupt):
        merge(sweeps, tmp_path / "out", device, crystal_forms=forms)
    fitted, fit = [], scaling_pass.fit_frame_scales
    monkeypatch.setattr(scaling_pass, "fit_frame_scales", lambda *x: fitted.append(1) or fit(*x))
    result = merge(sweeps, tmp_path / "out", device, crystal_forms=forms)
    assert len(result.summary["frames"]["lower_cc_half"]) == (forms == "one")
    assert [each["frames_used"] > 0 for each in result.summary["sweeps"]].index(False) == 2
    assert result.summary["corrections"]["profile_to_sum_at"] is not None
    # Only the second form has not been begun.
    assert len(fitted) == (forms == "auto")
    assert_as_fresh(result, sweeps, tmp_path, device=device, crystal_forms=forms)


@pytest.mark.parametrize(
    ("change", "resumed"),
    [
        ({}, list(STAGES)),
        ({"memory_limit": "1GiB", "priority": 3}, list(STAGES)),
        ({"outlier_sigmas": 3}, UP_TO_FULLS),
        ({"corrections": "scale"}, UP_TO_FULLS),
        ({"min_fraction": 0.99}, ["ingest", "frame_scales"]),
        ({"min_frame_correlation": 0.99}, ["ingest", "frame_scales"]),
        ({"drop_poor": False}, ["ingest", "frame_scales"]),
        ({"d_min": 4}, ["ingest"]),
        ({"exclude": "1-9"}, ["ingest"]),
        ({"space_group": "P 4"}, ["ingest"]),
        ({"flux_from_background": True}, ["ingest"]),
        ({"block_rows": 9000}, ["ingest"]),
    ],
)
def test_a_changed_option_redoes_what_it_affects(partials, first_run, tmp_path, change, resumed):
    shutil.copytree(first_run.output, tmp_path / "out")
    result = merge(partials, tmp_path / "out", **change)
    assert (result.summary["resumed"], result.summary["kept"]) == (resumed, {})
    assert result.summary == read_summary(tmp_path / "out")
    assert_as_fresh(result, partials, tmp_path, **change)


def test_an_input_that_was_only_touched_is_read_again_and_nothing_more(source, tmp_path):
    merge(source, tmp_path / "out")
    os.utime(source)
    assert merge(source, tmp_path / "out").summary["resumed"] == list(STAGES[1:])


def test_an_input_changed_under_its_old_size_and_time_gives_a_new_result(source, tmp_path):
    first, before = merge(source, tmp_path / "out"), source.stat()
    with h5py.File(source, "r+") as file:
        file["entry/reflections/int_sum"][:500] += 50
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    old_files, result = files_of(first), merge(source, tmp_path / "out")
    assert (source.stat().st_size, result.summary["resumed"]) == (before.st_size, [])
    assert files_of(result) != old_files
    assert_as_fresh(result, source, tmp_path)


def test_a_change_behind_an_external_link_gives_a_new_result(source, tmp_path):
    with h5py.File(tmp_path / "master.nxs", "w") as file:
        file["entry"] = h5py.ExternalLink(source.name, "entry")
    merge(tmp_path / "master.nxs", tmp_path / "out")
    with h5py.File(source, "r+") as file:
        file["entry/reflections/int_sum"][:500] += 50
    assert merge(tmp_path / "master.nxs", tmp_path / "out").summary["resumed"] == []


def test_of_several_inputs_only_the_changed_one_is_read_again(tmp_path):
    paths = [tmp_path / f"{n}.nxs" for n in range(3)]
    for n, path in enumerate(paths):
        write_nexus(path, small(frames=40, start_angle=20 * n).reflections)
    merge(paths, tmp_path / "out")
    write_nexus(paths[1], small(frames=50, start_angle=90).reflections)
    result = merge(paths[::-1], tmp_path / "out")
    assert "2 of 3 inputs are as an earlier run" in (result.output / "jfmerge.log").read_text()
    assert_as_fresh(result, paths[::-1], tmp_path)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_byte, os.unlink])
def test_a_rerun_repairs_a_damaged_store(source, tmp_path, damage):
    store = merge(source, tmp_path / "out").output / "store.zarr"
    damage(store / "input-0" / "intensity" / "c.0")
    with pytest.raises(jfmerge.InputError, match="cannot be used"):
        merge(store)
    result = merge(source, tmp_path / "out")
    assert "ingest" not in result.summary["resumed"]
    assert_identical(result, merge(store))


@pytest.mark.parametrize("damage", [flip_a_byte, os.unlink, lambda path: os.truncate(path, 99)])
def test_damaged_stages_and_missing_results_are_made_again(partials, first_run, tmp_path, damage):
    shutil.copytree(first_run.output, tmp_path / "out")
    (tmp_path / "out" / "merged.mtz").unlink()
    for pattern in ("fulls.*.0/packed/c.0", "error_model.*/zarr.json"):
        (path,) = (tmp_path / "out" / "store.zarr" / "checkpoints").glob(pattern)
        damage(path)
    result = merge(partials, tmp_path / "out")
    resumed = ["ingest", "frame_scales", "corrections", "symmetry", "poor_parts"]
    assert result.summary["resumed"] == resumed
    assert_same_job(result, first_run)


def test_the_stages_of_other_options_do_not_pile_up(source, tmp_path):
    counts = set()
    for d_min in (3.5, 4, 4.5):
        merge(source, tmp_path / "out", d_min=d_min)
        counts.add(len(list((tmp_path / "out").rglob("*"))))
    assert len(counts) == 1


def test_publishing_waits_for_checkpoints_that_are_slow_to_save(source, tmp_path, monkeypatch):
    save = checkpoints.save_encoded

    def slowly(path, value):
        time.sleep(0.5 * path.name.startswith("finished"))
        save(path, value)

    monkeypatch.setattr(checkpoints, "save_encoded", slowly)
    merge(source, tmp_path / "out")
    assert len(list((tmp_path / "out/store.zarr/checkpoints").glob("finished.*"))) == 1
    assert list((tmp_path / "out/.jfmerge/checkpoints").iterdir()) == []


def test_the_record_of_a_job(source, tmp_path):
    summary = merge(source, tmp_path / "out", d_min=4).summary
    record = read_record(tmp_path / "out")
    assert (record.format_version, record.id, record.state) == (1, summary["job"], "ok")
    assert record.inputs == [str(source)]
    assert record.options == {"d_min": 4, "device": "cpu", "space_group": "input"}
    assert record.submitted <= record.started < record.ended
    path = tmp_path / "out" / "job.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(jfmerge.InputError, match="format version 2 and needs a newer jfmerge"):
        read_record(tmp_path / "out")


def test_an_equal_job_takes_no_merged_array_that_was_damaged(partials, first_run, tmp_path):
    shutil.copytree(first_run.output, tmp_path / "out")
    flip_a_byte(tmp_path / "out" / "store.zarr" / "result-merged" / "intensity" / "c.0")
    result = merge(partials, tmp_path / "out")
    assert "merge" not in result.summary["resumed"]
    assert_identical(result, first_run)
