"""Passes that run their jobs themselves."""

import json
import os
import resource
import shutil
import signal
import threading
from contextlib import contextmanager

import pytest

from jfmerge import InputError, ResourceError
from jfmerge.batch import file_cache, one_pass
from jfmerge.batch.settings import read_settings
from jfmerge.batch.state import BatchState
from jfmerge.batch.state_file import StateFolder
from jfmerge.errors import UnwritableError
from jfmerge.pipeline import ingest
from jfmerge.pipeline.interrupts import Interrupts
from jfmerge.pipeline.output.folder import open_output
from jfmerge.pipeline.output.record import JobRecord
from tests.batch.trees import (
    arguments,
    command,
    data_set,
    jobs_begun,
    new_pass,
    put,
    run_pass,
    states,
    table,
)
from tests.cluster.commands import running, until
from tests.helpers import ROOT, read_summary


@pytest.fixture
def tree(tmp_path):
    data_set(tmp_path / "tree" / "a")
    return tmp_path / "tree"


@pytest.fixture
def output(tree):
    return tree / "results"


def test_a_bad_data_set_shows_once_and_stops_nothing(tree, output):
    bad = put(tree / "0 bad" / "XDS_ASCII.HKL")
    settings = ROOT / "workflows" / "beamline.toml"
    first = command(tree, output, "--settings", settings, PYTHONPROFILEIMPORTTIME="1")
    messages = [line for line in first.stderr.splitlines() if not line.startswith("import time")]
    assert (first.returncode, messages) == (
        2,
        [f"jfmerge: 0 bad: failed: {bad}: the file is empty"],
    )
    assert not [name for name in ("dask", "distributed") if f" {name}\n" in first.stderr]
    assert first.stdout.startswith("a: ok: P 43 21 2 or 7 others, ")
    summary, row = read_summary(output / "a"), table(output)["a"]
    assert float(row["r_meas"]) == pytest.approx(summary["overall"]["r_meas"], rel=1e-5)
    again = command(tree, output, "--settings", settings)
    assert (again.returncode, again.stdout, again.stderr) == (0, "", "")
    assert states(output) == {"0 bad": "failed", "a": "ok"}


def test_a_data_set_is_done_again_only_if_its_result_would_change(tree, output):
    file = tree / "a" / "partials.nxs"
    assert run_pass(tree, output) == (0, {"a": "ok"})
    file.touch()
    put(tree / "a" / "notes.txt")
    assert run_pass(tree, output, priority=5, memory_limit="1GiB") == (0, {})
    assert (states(output), len(jobs_begun(output / "a"))) == ({"a": "ok"}, 1)

    before, figures = file.stat(), table(output)["a"]
    data_set(tree / "a", seed=1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run_pass(tree, output) == (0, {"a": "ok"})
    assert table(output)["a"]["r_meas"] != figures["r_meas"]

    assert run_pass(tree, output, d_min=5.0) == (0, {"a": "ok"})
    put(tree / "a" / "jfmerge.toml", b"d_min = 6.0")
    assert run_pass(tree, output, d_min=5.0) == (0, {"a": "ok"})
    assert read_summary(output / "a")["d_min"] >= 6
    shutil.rmtree(output / "a")
    assert run_pass(tree, output) == (0, {"a": "ok"})
    shutil.rmtree(tree / "a")
    assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "ok"})


def test_fresh_files_are_waited_for_whatever_their_modification_time(tree, output):
    file = tree / "a" / "partials.nxs"
    os.utime(file, (0, 0))
    assert (run_pass(tree, output, settle=3600), states(output)) == ((0, {}), {"a": "settling"})
    os.utime(file, (4e9, 4e9))
    assert run_pass(tree, output, settle=1) == (0, {"a": "ok"})
    started = json.loads((output / "a" / "job.json").read_text())["started"]
    assert started >= file.stat().st_ctime + 1


@pytest.mark.parametrize("name", ["more.nxs", ".more.nxs.Xy12Ab"])
def test_a_growing_file_is_left_to_a_later_pass(tree, output, name):
    content = data_set(tree.parent / "source", seed=1).read_bytes()
    file = put(tree / "a" / name, content[:1000])
    writer = threading.Timer(0.5, put, (file, content))
    writer.start()
    assert (run_pass(tree, output, settle=1), states(output)) == ((0, {}), {"a": "settling"})
    writer.join()
    file.rename(tree / "a" / "more.nxs")
    assert run_pass(tree, output) == (0, {"a": "ok"})
    assert len(read_summary(output / "a")["sweeps"]) == 2


def test_a_locked_folder_and_a_lack_of_memory_do_not_count_as_tries(tree, output):
    (output / "a").mkdir(parents=True)
    assert run_pass(tree, output, settle=3600) == (0, {})
    with open_output(output / "a"):
        assert (run_pass(tree, output, retries=0), states(output)) == ((0, {}), {"a": "pending"})
    assert run_pass(tree, output, retries=0, memory_limit=1000) == (3, {"a": "retry"})
    assert (table(output)["a"]["fault"], table(output)["a"]["failures"]) == ("too_large", "0")
    # After an hour of that, it is tried once an hour.
    with (folder := StateFolder(output)).locked() as state:
        state.entries[str(tree / "a")].harmful_since -= 4000
        folder.save(state)
    assert run_pass(tree, output, memory_limit=1000) == (0, {})
    assert run_pass(tree, output, retry_failed=True, memory_limit=1000) == (3, {"a": "retry"})
    assert run_pass(tree, output) == (0, {"a": "ok"})


@contextmanager
def files_limited_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_full_disk_costs_no_try_even_if_the_state_does_not_fit(tree, output):
    for _ in range(2):
        # No file of a job fits, but the batch's own do.
        with files_limited_to(16000):
            ended = run_pass(tree, output, retries=0)
        assert ended == (3, {"a": "retry"})
        with pytest.raises(ResourceError, match="cannot write to"), files_limited_to(100):
            run_pass(tree, output, retries=0)
    assert table(output)["a"]["failures"] == "0"
    report = new_pass(tree, output, retries=0).run(False)
    assert (report.totals, report.notes) == ({"ok": 1}, [])


def test_an_unwritable_folder_is_known_by_its_fault_and_tried_again(tree, output, monkeypatch):
    def start(runner, request):
        error = errors[request.output.name]("cannot write to it")
        return lambda: JobRecord.of(request).failed_with(error)

    errors = {"a": UnwritableError, "b": InputError}
    data_set(tree / "b")
    monkeypatch.setattr(one_pass._LocalRunner, "start", start)
    assert run_pass(tree, output, retries=0) == (2, {"a": "retry", "b": "failed"})
    assert run_pass(tree, output, retries=0) == (2, {"a": "retry"})


def test_jobs_that_kill_their_pass_take_turns_after_all_others(tree, output, monkeypatch):
    class Killed(BaseException):
        pass

    def start(runner, request):
        begun.append(request.output.name)
        if request.output.name in ("0", "1"):
            raise Killed
        return usual(runner, request)

    begun, usual = [], one_pass._LocalRunner.start
    monkeypatch.setattr(one_pass._LocalRunner, "start", start)
    # A pass that is killed leaves its claim.
    monkeypatch.setattr(BatchState, "close", lambda *_, **__: None)
    for name in "01":
        data_set(tree / name)
    for _ in range(5):
        with pytest.raises(Killed):
            run_pass(tree, output, retries=0)
    assert begun == ["0", "1", "a", "0", "1", "0"]


def test_a_killed_pass_leaves_no_lock_and_costs_no_try(tree, output, tmp_path):
    record = output / "a" / "job.json"
    for number in (signal.SIGTERM, signal.SIGKILL):
        record.unlink(missing_ok=True)
        with running(tmp_path / "log", *arguments(tree, output)) as first:
            until(record.exists)
            # Not in the moment in which it edits the state, for which other passes must wait.
            with StateFolder(output).locked():
                first.process.suspend()
                until(lambda: first.process.status() == "stopped")
            assert (run_pass(tree, output), states(output)) == ((0, {}), {"a": "running"})
            first.process.send_signal(number)
            first.process.resume()
            first.process.wait(60)
        assert table(output)["a"]["failures"] == "0"
    assert run_pass(tree, output, retries=0) == (0, {"a": "ok"})


@pytest.mark.parametrize("is_swallowed", [False, True])
def test_a_signal_stops_the_pass_whatever_error_it_becomes(tree, output, monkeypatch, is_swallowed):
    def join(*given, usual=ingest._join):
        monkeypatch.setattr(Interrupts, "has_come", True)
        if is_swallowed:
            return usual(*given)
        raise SystemError("returned a result with an exception set")

    monkeypatch.setattr(ingest, "_join", join)
    with pytest.raises(KeyboardInterrupt):
        run_pass(tree, output)
    assert (states(output), table(output)["a"]["failures"]) == ({"a": "pending"}, "0")
    assert read_summary(output / "a")["status"] == "cancelled"


def test_passes_beyond_the_limit_only_list_what_they_find(tree, output):
    seen = []

    def overlap(row):
        data_set(tree / "b")
        seen.append((run_pass(tree, output, max_passes=1), states(output)))

    new_pass(tree, output, overlap).run(False)
    assert seen == [((0, {}), {"a": "ok", "b": "pending"})]


def test_state_that_is_newer_or_damaged_is_refused_and_lost_state_costs_little(tree, output):
    run_pass(tree, output)
    file, merged = output / ".jfmerge-batch" / "state.json", output / "a" / "merged.mtz"
    written = merged.stat().st_mtime_ns
    for text, message in (('{"format_version": 2}', "format version 2"), ("[", "damaged")):
        file.write_text(text)
        with pytest.raises(InputError, match=f"state.json: .*{message}"):
            run_pass(tree, output)
        assert file.read_text() == text
    file.unlink()
    assert run_pass(tree, output) == (0, {"a": "ok"})
    assert merged.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("setle = 3", "unknown key 'setle'; the nearest is 'settle'"),
        ("dmin = 3", "the nearest is 'd_min'"),
        ("settle = -1", "settle must be"),
        ("retries = true", "retries must be"),
        ("include_paths = [1]", "include_paths must be"),
        ("d_min = 'x'", "d_min must be"),
        ("settle", "not a TOML file"),
    ],
)
def test_bad_settings_are_refused_by_file_and_name(tmp_path, text, message):
    with pytest.raises(InputError, match=f"batch.toml: .*{message}"):
        read_settings(put(tmp_path / "batch.toml", text.encode()), {})


def test_flags_override_the_file(tmp_path):
    file = put(tmp_path / "batch.toml", b"scheduler = 'tcp://127.0.0.1:1'\nsettle = 5\nretries = 1")
    settings = read_settings(file, {"workers": 2, "settle": 0, "device": None})
    assert (settings.settle, settings.retries, settings.job) == (0, 1, {"workers": 2})


def test_a_bad_override_file_fails_its_data_set_alone(tree, output):
    put(tree / "a" / "jfmerge.toml", b"scheduler = 'tcp://127.0.0.1:1'")
    data_set(tree / "b")
    assert run_pass(tree, output) == (2, {"a": "failed", "b": "ok"})
    assert "jfmerge.toml: scheduler is for the whole batch" in table(output)["a"]["error"]


def test_bad_folders_and_a_dry_run_write_nothing(tree, output):
    with pytest.raises(InputError, match="absent: cannot be read as a folder"):
        run_pass(tree / "absent", output)
    with pytest.raises(InputError, match="a folder of their own"):
        run_pass(tree, tree)
    assert command(tree, output, "--dry-run").stdout == f"{tree / 'a'}: partials.nxs\n"
    assert list(tree.iterdir()) == [tree / "a"]


def test_a_file_that_kills_passes_as_they_open_it_is_left_alone(tree, output, monkeypatch):
    def references_of(path):
        if path.parent.name == "0":
            # Nothing is cleared up after a kill.
            monkeypatch.setattr(file_cache, "remove_path", lambda path: None)
            raise SystemExit
        return usual(path)

    usual = file_cache.references_of
    put(tree / "0" / "x.nxs")
    for _ in range(3):
        monkeypatch.setattr(file_cache, "references_of", references_of)
        with pytest.raises(SystemExit):
            run_pass(tree, output)
        monkeypatch.undo()
    assert run_pass(tree, output) == (3, {"0": "retry", "a": "ok"})
