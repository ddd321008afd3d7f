"""A result's tables, and `jfmerge.load`."""

import json
import pickle
import shutil

import gemmi
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jfmerge
from jfmerge import InputError
from tests.helpers import altered, assert_identical, merge, mtz_columns, read_summary
from tests.simulation.sweeps import small

OPTIONS = {"corrections": "none", "exclude": ["2:111-113"]}


@pytest.fixture(scope="module")
def sweeps():
    first, second = (small(frames=30, d_min=4.5, wavelength=x).reflections for x in (1.0, 1.2))
    return [first, altered(second, sweep={"first_frame": 101})]


@pytest.fixture(scope="module")
def result(sweeps, tmp_path_factory):
    return merge(sweeps, tmp_path_factory.mktemp("tables"), **OPTIONS)


@pytest.fixture
def moved(result, tmp_path):
    return shutil.copytree(result.output, tmp_path / "moved")


def assert_same_tables(result, other):
    for name in ("data_sets", "observations", "frames"):
        assert getattr(result, name).to_pandas().equals(getattr(other, name).to_pandas()), name
    assert result.observations.to_mtz().write_to_bytes() == (
        other.observations.to_mtz().write_to_bytes()
    )


def test_merging_the_observations_gives_each_data_set(result):
    assert [(x.file, x.form, x.wavelength) for x in result.data_sets] == [
        ("merged.mtz", 1, 1.0),
        ("merged_w2.mtz", 1, 1.2),
    ]
    assert result.merged is result.data_sets[0]
    rows, unique = result.observations.to_pandas(), ["data_set", "h", "k", "l"]
    rows = rows.assign(weight=rows.sigma**-2, weighted=rows.intensity * rows.sigma**-2)
    merged = result.data_sets.to_pandas().set_index(unique)
    acentric = merged[~merged.centric]
    for end, own, table in (
        ("", rows, merged),
        ("_plus", rows[rows.plus], acentric),
        ("_minus", rows[~rows.plus], acentric),
    ):
        sums = own.groupby(unique)[["weight", "weighted"]].sum().reindex(table.index)
        assert_allclose(sums.weighted / sums.weight, table[f"intensity{end}"], 1e-5, 1e-3)
        assert_allclose(sums.weight**-0.5, table[f"sigma{end}"], 1e-5)
    assert_array_equal(rows.groupby(unique).size(), merged.observations)


def test_observations_have_the_inputs_indices_sweeps_and_frames(result, sweeps):
    rows = result.observations.to_pandas()
    for number, given in enumerate(sweeps, 1):
        frames = given.rows["frame"] + given.sweep.first_frame
        measured = set(zip(*(given.rows[name] for name in "hkl"), frames, strict=True))
        own = rows[rows.sweep == number]
        assert set(own.data_set) == {number - 1}
        columns = ["measured_h", "measured_k", "measured_l", "frame"]
        assert set(own[columns].itertuples(index=False, name=None)) <= measured


def test_frames_are_numbered_as_exclude_numbers_them(result):
    frames = result.frames.to_pandas()
    assert frames.frame.tolist() == [*range(1, 31), *range(101, 131)]
    left_out = frames[~frames.used][["sweep", "frame", "rejection"]]
    assert left_out.values.tolist() == [[2, n, "excluded_frame"] for n in (111, 112, 113)]
    for sweep, described in enumerate(result.summary["sweeps"], 1):
        own = frames[frames.used & (frames.sweep == sweep)]
        assert own.scale.median() == pytest.approx(described["scale"])


def test_to_mtz_gives_the_files(result):
    for table, name in (
        *((x, x.file) for x in result.data_sets),
        (result.observations, "unmerged.mtz"),
    ):
        mtz = table.to_mtz()
        assert mtz.datasets[0].wavelength == mtz.datasets[1].wavelength > 0
        mtz.datasets[0].wavelength = 0
        written = gemmi.read_mtz_file(str(result.output / name))
        assert mtz.write_to_bytes() == written.write_to_bytes()


@pytest.mark.filterwarnings("ignore:Mtz contains multiple datasets")
def test_reciprocalspaceship_takes_both_kinds_of_table(result):
    rs = pytest.importorskip("reciprocalspaceship")
    observations, merged = result.observations, rs.io.from_gemmi(result.merged.to_mtz())
    unmerged = rs.io.from_gemmi(observations.to_mtz())
    assert_array_equal(unmerged.get_hkls(), observations.measured_hkl)
    again = rs.algorithms.merge(unmerged[observations.data_set == 0])
    assert_allclose(again.IMEAN.to_numpy(float), merged.IMEAN.to_numpy(float), 1e-5, 1e-3)
    assert merged.wavelength == 1.0


def test_a_job_without_a_folder_has_the_same_tables(result, sweeps):
    assert_same_tables(pickle.loads(pickle.dumps(merge(sweeps, **OPTIONS))), result)


def test_a_moved_folder_loads_and_outlasts_a_change_of_directory(result, moved, monkeypatch):
    monkeypatch.chdir(moved.parent)
    loaded = jfmerge.load("moved")
    monkeypatch.chdir(moved)
    assert loaded.summary == result.summary
    assert loaded.data_sets[1:].to_pandas().intensity.tolist() == [*result.data_sets[1].intensity]
    assert_identical(loaded, result)
    assert_same_tables(loaded, result)


def test_without_its_store_a_folder_gives_the_mtz_files(result, moved):
    shutil.rmtree(moved / "store.zarr")
    loaded = jfmerge.load(moved)
    ours, theirs = (each.data_sets.to_pandas() for each in (loaded, result))
    assert ours.dtypes.equals(theirs.dtypes)
    assert_allclose(ours.to_numpy(float), theirs.to_numpy(float), 1e-6)
    with pytest.raises(InputError, match=r"no store\.zarr holds the frames"):
        loaded.frames  # noqa: B018


def test_a_result_never_gives_the_rows_of_a_later_job(result, sweeps, moved):
    loaded = jfmerge.load(moved)
    later = merge(sweeps, moved, **OPTIONS, outlier_sigmas=3, d_min=5)
    with pytest.raises(InputError, match=f"job {later.summary['job']} has replaced the results"):
        loaded.observations  # noqa: B018
    assert loaded.frames.to_pandas().equals(result.frames.to_pandas())
    with pytest.raises(InputError, match=f"no results of job {loaded.summary['job']}"):
        jfmerge.load(moved, loaded.summary["job"])
    shutil.copy(result.output / "unmerged.mtz", moved)
    with pytest.raises(InputError, match=r"unmerged\.mtz: it has been changed since job"):
        later.observations  # noqa: B018
    (moved / "unmerged.mtz").unlink()
    with pytest.raises(InputError, match=r"unmerged\.mtz: no such file"):
        later.observations  # noqa: B018


def test_after_a_failed_rerun_the_earlier_results_must_be_asked_for(result, moved):
    job = result.summary["job"]
    with pytest.raises(InputError):
        merge(moved / "missing.mtz", moved)
    with pytest.raises(InputError, match=f"failed: .*no such file.* give job='{job}'"):
        jfmerge.load(moved)
    written = mtz_columns(gemmi.read_mtz_file(str(result.output / "unmerged.mtz")))
    assert_array_equal(jfmerge.load(moved, job).observations.intensity, written["I"])


def test_load_says_what_else_a_path_is(moved):
    for path, words in (
        (moved / "nothing", "no such folder"),
        (moved / "merged.mtz", "this is a file"),
        (moved / "store.zarr", "this is a store"),
        (moved.parent, f"such as {moved}"),
    ):
        with pytest.raises(InputError, match=words):
            jfmerge.load(path)
    queued = read_summary(moved, "job.json") | {"id": "next", "state": "queued"}
    for name, text, words in (
        ("job.json", json.dumps(queued), "job next is still queued"),
        ("summary.json", json.dumps({"format_version": 2}), "needs a newer jfmerge"),
        ("summary.json", "[1, 2", "not the summary of a job"),
    ):
        (moved / name).write_text(text)
        with pytest.raises(InputError, match=words):
            jfmerge.load(moved)
