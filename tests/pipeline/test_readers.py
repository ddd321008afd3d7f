"""Results are no more readable than their inputs."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import pytest

import jfmerge
from jfmerge import InputError
from jfmerge.pipeline.output.folder import open_output
from jfmerge.pipeline.output.log import JobLog
from jfmerge.pipeline.output.manifest import Written
from jfmerge.pipeline.output.publishing import publish
from jfmerge.pipeline.result import read_result, read_summary_of
from tests.batch.trees import data_set
from tests.helpers import merge
from tests.store.test_permissions import GROUP, OTHER_GROUP, VISITOR, as_root, have_no_acls, made


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    """The files with content that others could reach from the folder."""
    found = []
    for path in folder.iterdir():
        # A running job replaces its record and its checkpoints in the background.
        with suppress(FileNotFoundError):
            if (status := path.stat()).st_mode & 0o077:
                found += open_to_others(path) if path.is_dir() else [path] * (status.st_size > 0)
    return found


def modes_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    return {path.stat().st_mode & 0o777 for path in files}


def test_private_data_give_private_files_at_every_stage(tmp_path, monkeypatch):
    source, out, stages = data_set(tmp_path / "data"), tmp_path / "out", []
    source.parent.chmod(0o700)

    def block(self, text, usual=JobLog.block):
        usual(self, text)
        stages.append(open_to_others(out))

    out.mkdir()
    monkeypatch.setattr(JobLog, "block", block)
    merge(source, out, export="shelx")
    assert (len(stages) > 10, any(stages), modes_in(out)) == (True, False, {0o600})
    assert out.stat().st_mode & 0o777 == 0o755
    with pytest.raises(InputError):
        merge(source, out, d_max=1.0)
    assert modes_in(out) == modes_in(jfmerge.ingest(source, tmp_path / "store")) == {0o600}


def test_ordinary_results_close_when_their_input_has(tmp_path):
    source, out = data_set(tmp_path), tmp_path / "out"
    assert modes_in(merge(source, out).output) == {0o644}
    source.chmod(0o640)
    merge(source, out)
    assert modes_in(out) == {0o640}


@pytest.mark.parametrize("closed", ["reference", "link"])
def test_what_else_is_read_counts_too(tmp_path, closed):
    source, options = data_set(tmp_path), {}
    if closed == "reference":
        options["reference"] = merge(source, tmp_path / "first").output / "merged.mtz"
        options["reference"].chmod(0o600)
    else:
        source.chmod(0o600)
        with h5py.File(source := tmp_path / "master.nxs", "w") as file:
            file["entry"] = h5py.ExternalLink("partials.nxs", "entry")
    assert modes_in(merge(source, tmp_path / "out", **options).output) == {0o600}


@contextmanager
def as_user(user, *groups):
    own_groups = os.getgroups()
    os.setgroups(groups)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setgroups(own_groups)


@pytest.fixture
def shared_folder():
    """Other users cannot reach pytest's own folders."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, 0, GROUP)
        Path(name).chmod(0o2775)
        yield Path(name)


@as_root
@pytest.mark.parametrize("first_mode", [0o664, 0o660])
def test_a_colleague_takes_over_the_cache_and_the_log(shared_folder, first_mode):
    os.umask(0o002)
    source, out = made(shared_folder / "a.mtz", first_mode), shared_folder / "out"
    for user in (VISITOR, VISITOR + 1):
        with as_user(user, GROUP), open_output(out, inputs=[source]) as folder:
            folder.log.line(f"by {user}")
            folder.checkpoints.save(f"slot{user}.key", user)
        source.chmod(0o660)
    assert (modes_in(out), folder.checkpoints.load(f"slot{VISITOR}.key", int)) == ({0o660}, VISITOR)
    assert (out / "jfmerge.log").read_text().count(" by ") == 2


@as_root
@pytest.mark.parametrize("read", [read_result, read_summary_of])
def test_closed_results_give_one_message(shared_folder, read):
    made(shared_folder / ".jfmerge", 0o700)
    made(shared_folder / "summary.json", 0o600)
    with as_user(VISITOR), pytest.raises(InputError, match="no permission to read its results"):
        read(shared_folder, "1")


@as_root
def test_a_job_names_the_folders_whose_readers_it_cannot_let_in(tmp_path):
    source, out = data_set(tmp_path / "data" / "visit"), made(tmp_path / "out", 0o755)
    for folder, group in ((source.parent, GROUP), (tmp_path / "data", OTHER_GROUP)):
        os.chown(folder, 0, group)
        folder.chmod(0o750)
    warnings = {each["code"]: each["message"] for each in merge(source, out).summary["warnings"]}
    assert f"{tmp_path / 'data'} and {source.parent} are" in warnings["readers_shut_out"]
    assert modes_in(out) == {0o600}


@as_root
def test_a_file_system_without_acls_is_told_of(tmp_path, monkeypatch):
    source = made(tmp_path / "a.mtz", 0o600, owner=VISITOR)

    def warnings_in(name):
        with open_output(tmp_path / name, inputs=[source]) as folder:
            (folder.staging / "results").mkdir()
            new = Written(job="1", kind="merge", files={})
            return publish(folder, {"status": "ok", "job": "1", "warnings": []}, new)["warnings"]

    assert warnings_in("with") == []
    have_no_acls(monkeypatch)
    assert str(source) in warnings_in("without")[0]["message"]
