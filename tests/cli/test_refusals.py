"""Exit codes 2 and 3: one message, no traceback, and earlier results as they were."""

import shutil

import pytest

from jfmerge.cli.app import app
from jfmerge.errors import InputError
from jfmerge.formats.reflections.nexus import write_nexus
from tests.cli.refusals import only_message, refusal, results_in
from tests.helpers import clean, merge, read_summary


@pytest.fixture(scope="module")
def inputs(partials, tmp_path_factory):
    """Bad files, a good one, and the folder `earlier` with its results."""
    folder = tmp_path_factory.mktemp("refusals")
    earlier = merge(shutil.copy(partials, folder / "good.nxs"), folder / "earlier").output
    (folder / "empty.mtz").touch()
    (folder / "notes.txt").write_text("Crystal 7 cracked on mounting.\n")
    (folder / "cut.mtz").write_bytes((earlier / "unmerged.mtz").read_bytes()[:100_000])
    shutil.copy(earlier / "merged.mtz", folder)
    other = clean(cell=(60.0, 60.0, 38.0, 90.0, 90.0, 90.0), frames=10)
    write_nexus(folder / "other_cell.nxs", other.reflections)
    return folder


@pytest.fixture
def output(inputs, tmp_path):
    return shutil.copytree(inputs / "earlier", tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "words", "code"),
    [
        ("missing.mtz", ["missing.mtz"], 2),
        ("empty.mtz", ["empty.mtz", "is empty"], 2),
        ("good.nxs cut.mtz", ["cut.mtz"], 2),
        ("merged.mtz", ["merged.mtz", "is merged"], 2),
        ("notes.txt", ["notes.txt", "not a reflection file"], 2),
        (
            "good.nxs other_cell.nxs --crystal-forms one",
            ["cells disagree", "good.nxs", "other_cell.nxs"],
            2,
        ),
        ("good.nxs --space-group Q7", ["Q7"], 2),
        ("good.nxs --device gpu", ["no GPU"], 3),
    ],
)
def test_a_failed_run_says_why_and_keeps_the_earlier_results(
    inputs, output, arguments, words, code
):
    command = ("run", *arguments.split(), "-o", output)
    message = only_message(refusal(*command, code=code, cwd=inputs, CUDA_VISIBLE_DEVICES=""))
    assert [word for word in words if word not in message] == []
    assert results_in(output) == results_in(inputs / "earlier")
    summary = read_summary(output)
    assert (summary["status"], summary["error"]) == ("failed", message)
    assert read_summary(output, "summary.previous.json") == read_summary(inputs / "earlier")


@pytest.mark.parametrize("option", ["--d-min=fine", "--workers=two", "--colour"])
def test_a_bad_option_is_named_and_touches_nothing(inputs, output, option):
    message = refusal("run", inputs / "good.nxs", "-o", output, option)
    assert option.partition("=")[0].strip("-") in message.replace("_", "-")
    assert results_in(output) == results_in(inputs / "earlier")
    assert read_summary(output) == read_summary(inputs / "earlier")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run good.nxs", "-o DIR"),
        ("run good.nxs -o notes.txt", "cannot write to notes.txt"),
        ("simulate -o simulated --preset nothing", "unknown preset"),
        ("bench --set frames=-1", "frames"),
    ],
)
def test_bad_usage_gets_one_message(inputs, arguments, cause):
    assert cause in only_message(refusal(*arguments.split(), cwd=inputs))


def test_a_failed_ingest_keeps_the_earlier_store(inputs, output):
    command = ("ingest", "good.nxs", "cut.mtz", "-o", output / "store.zarr")
    assert "cut.mtz" in only_message(refusal(*command, cwd=inputs))
    assert results_in(output) == results_in(inputs / "earlier")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run x -o a --output=b", "--output a and --output b"),
        ("run x -oa --d-min 2 --d-min 3", "--d-min 2 and --d-min 3"),
        ("submit x --resume --no-resume", "--resume and --no-resume"),
        ("mask x --tilt 0 1 --tilt 0 2", "--tilt 0 1 and --tilt 0 2"),
        ("bench --repeats 1 --repeats 2", "--repeats 1 and --repeats 2"),
        ("bench read --repeats 1 --repeats 2", "--repeats 1 and --repeats 2"),
        ("run missing.mtz -o a -o a --exclude 1 --exclude 2", "missing.mtz"),
    ],
)
def test_no_repeated_option_is_dropped(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=words):
        app(arguments.split())
