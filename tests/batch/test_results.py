"""`ok` means that the right results are on disk, and a pass loses nothing of a user's."""

import json
import os
import shutil
import time
from pathlib import Path

import h5py
import pytest

from jfmerge.batch import results
from jfmerge.errors import InputError
from jfmerge.pipeline.attempt import Attempt
from tests.batch.trees import data_set, new_pass, put, run_pass, states, table
from tests.helpers import merge, read_summary


@pytest.fixture(scope="module")
def first_pass(tmp_path_factory):
    base = tmp_path_factory.mktemp("first_pass")
    data_set(base / "work" / "tree" / "a")
    run_pass(base / "work" / "tree", base / "work" / "results")
    merge(data_set(base / "other", seed=1), base / "other" / "run")
    shutil.copytree(base / "work", base / "copy")
    return base


@pytest.fixture
def tree(first_pass):
    """As one pass has left it. The state holds paths, so every test has it in the same place."""
    shutil.rmtree(first_pass / "work")
    return shutil.copytree(first_pass / "copy", first_pass / "work") / "tree"


@pytest.fixture
def output(tree):
    assert run_pass(tree, tree.parent / "results") == (0, {})
    return tree.parent / "results"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def notes_of_a_pass(tree, output):
    report = new_pass(tree, output).run(False)
    assert report.exit_code == 0
    return report.notes


def _flip_a_byte(path):
    before, content = path.stat(), bytearray(path.read_bytes())
    content[200] ^= 1
    os.utime(put(path, content), ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "damage"),
    [("merged.mtz", put), ("merged.mtz", _flip_a_byte), ("unmerged.mtz", Path.unlink)],
)
def test_damaged_results_are_made_again(tree, output, name, damage):
    right = (output / "a" / name).read_bytes()
    damage(output / "a" / name)
    report = new_pass(tree, output).run(False)
    assert [row["state"] for row in report.ended] == ["ok"]
    assert (output / "a" / name).read_bytes() == right
    assert damage is not _flip_a_byte or "merged.mtz as merged.1.mtz" in report.notes[0]


def test_results_are_checked_when_their_inputs_have_gone(tree, output):
    shutil.rmtree(tree / "a")
    (output / "a" / "unmerged.mtz").unlink()
    assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "ok"})
    assert "unmerged.mtz" not in table(output)["a"]["files"]
    aside = (output / "a" / "merged.mtz").rename(tree / ".aside")
    assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "gone"})
    aside.rename(output / "a" / "merged.mtz")
    assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "ok"})


def test_a_folder_whose_input_is_now_another_crystals_merge_is_not_ok(first_pass, tree, output):
    shutil.copy(first_pass / "other" / "run" / "merged.mtz", tree / "a" / "partials.nxs")
    assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "gone"})
    assert b"This report is old.</b> A later pass" in (output / "a" / "report.html").read_bytes()


def test_a_refused_data_set_shows_nothing_of_its_last_job_until_it_is_mended(tree, output):
    path, before, row = tree / "a" / "partials.nxs", contents(output / "a"), table(output)["a"]
    whole, start = path.read_bytes(), time.time()
    put(path, whole[:5000])
    (refused,) = new_pass(tree, output).run(False).ended
    assert (refused["state"], refused["job"], refused["seconds"]) == ("failed", None, None)
    assert refused["ended"] >= start
    page = (output / "a" / "report.html").read_text()
    assert "<title>Old: " in page and "batch refused this data set on" in page
    put(path, whole)
    assert run_pass(tree, output) == (0, {})
    assert (contents(output / "a"), table(output)["a"]) == (before, row)


def test_a_store_may_be_removed_and_text_edited(tree, output):
    shutil.rmtree(output / "a" / "store.zarr")
    put(output / "a" / "report.html", b"with remarks")
    assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "ok"})


def test_another_crystals_run_in_the_folder_of_results_is_kept_whole(first_pass, tree, output):
    right = (output / "a" / "merged.mtz").read_bytes()
    shutil.rmtree(output / "a")
    theirs = contents(shutil.copytree(first_pass / "other" / "run", output / "a"))
    put(output / "other.1")
    (note,) = notes_of_a_pass(tree, output)
    assert note.endswith("is kept as a.1")
    assert (contents(output / "a.1"), (output / "a" / "merged.mtz").read_bytes()) == (theirs, right)


def test_another_crystal_behind_an_hdf5_link_is_merged_and_the_first_kept(first_pass, tree, output):
    first = (output / "a" / "merged.mtz").read_bytes()
    target = (tree / "a" / "partials.nxs").rename(tree / "a" / ".target")
    with h5py.File(tree / "a" / "partials.nxs", "w") as file:
        file["entry"] = h5py.ExternalLink(target.name, "entry")
    assert run_pass(tree, output) == (0, {"a": "ok"})
    assert run_pass(tree, output) == (0, {})
    shutil.copy(first_pass / "other" / "partials.nxs", target)
    (note,) = notes_of_a_pass(tree, output)
    assert "merged.mtz as merged.1.mtz" in note
    assert (output / "a" / "merged.1.mtz").read_bytes() == first
    right = read_summary(first_pass / "other" / "run")["overall"]["r_meas"]
    assert float(table(output)["a"]["r_meas"]) == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize("has_state", [True, False])
def test_a_users_own_run_is_left_alone(tree, output, has_state):
    merge(tree / "a" / "partials.nxs", output / "a", export="shelx")
    if not has_state:
        shutil.rmtree(output / ".jfmerge-batch")
    theirs = contents(output / "a")
    notes = notes_of_a_pass(tree, output)
    assert not has_state or "someone's own work" in notes[0]
    assert (states(output), contents(output / "a")) == ({"tree-a": "ok"}, theirs)


def test_a_users_run_that_comes_while_the_job_is_queued_is_left_alone(tree, output, monkeypatch):
    def run_late(attempt):
        monkeypatch.undo()
        merge(tree / "a" / "partials.nxs", output / "a", export="shelx")
        theirs.update(contents(output / "a"))
        return attempt.begin()

    theirs = {}
    (output / "a" / "merged.mtz").unlink()
    monkeypatch.setattr(Attempt, "begin", run_late)
    assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "pending"})
    assert contents(output / "a") == theirs


@pytest.mark.parametrize("typo", ["tree/a/partial.nxs", "elsewhere.nxs"])
def test_a_refused_run_moves_nothing_and_its_summary_is_mended(tree, output, typo):
    put(output / "a" / "refined.pdb")
    names = set((output / "a").iterdir())
    for _ in range(2):
        with pytest.raises(InputError):
            merge(tree.parent / typo, output / "a")
    assert read_summary(output / "a")["status"] == "failed"
    assert (notes_of_a_pass(tree, output), states(output)) == ([], {"a": "ok"})
    assert (set((output / "a").iterdir()), read_summary(output / "a")["status"]) == (names, "ok")


@pytest.mark.parametrize(("cause", "codes"), [("no permission", [2]), ("share DIR", [3, 2])])
def test_results_that_a_pass_cannot_read_end_in_one_failure(
    tree, output, monkeypatch, cause, codes
):
    def refusing(path, *arguments, usual=os.open, **options):
        if path == output / "a" / "summary.json" and cause == "no permission":
            raise PermissionError
        return usual(path, *arguments, **options)

    (output / "a" / "unmerged.mtz").unlink()
    monkeypatch.setattr(results, "results_in", lambda folder: None)
    monkeypatch.setattr(os, "open", refusing)
    assert [run_pass(tree, output)[0] for _ in codes] == codes
    assert run_pass(tree, output) == (0, {})
    assert cause in table(output)["a"]["error"]
    monkeypatch.undo()
    assert run_pass(tree, output, retry_failed=True) == (0, {"a": "ok"})


def test_a_users_page_and_an_edited_table_are_kept_once(tree, output):
    put(output / "index.html", b"mine")
    put(output / "index.1.html", b"mine too")
    edited = (output / "datasets.csv").read_bytes() + b"a remark\n"
    put(output / "datasets.csv", edited)
    kept = {note.split()[-1] for note in notes_of_a_pass(tree, output)}
    assert kept == {"index.2.html", "datasets.1.csv"}
    assert {(output / name).read_bytes() for name in kept} == {b"mine", edited}
    assert (output / "index.1.html").read_bytes() == b"mine too"
    assert (notes_of_a_pass(tree, output), states(output)) == ([], {"a": "ok"})


def test_the_first_releases_pages_and_failures_are_taken_up(tree, output):
    """It had no list of its pages, and gave up on a full disk."""
    state = output / ".jfmerge-batch"
    (state / "pages.json").unlink()
    assert notes_of_a_pass(tree, output) == []
    content = json.loads((state / "state.json").read_text())
    (entry,) = content["data_sets"].values()
    entry |= {"state": "failed", "fault": "resources", "failures": 4, "outcome": {}}
    (state / "state.json").write_text(json.dumps(content))
    assert run_pass(tree, output) == (0, {"a": "ok"})


def test_closed_data_that_the_first_release_published_are_closed(tree, output):
    closed = (tree / "a").rename(tree.parent / "closed")
    closed.chmod(0o700)
    put(tree / "a" / "jfmerge.toml", b'inputs = "../../closed/*.nxs"')
    content = json.loads((file := output / ".jfmerge-batch" / "state.json").read_text())
    (entry,) = content["data_sets"].values()
    del entry["readers"]
    entry["inputs"] = [str(closed / "partials.nxs")]
    file.write_text(json.dumps(content))
    assert run_pass(tree, output) == (2, {"a": "failed"})
    assert (output / "a").stat().st_mode & 0o077 == 0
    assert run_pass(tree, output, allowed_paths=closed) == (0, {})
    assert states(output) == {"a": "ok"}
