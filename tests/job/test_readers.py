"""Results are no more readable than their inputs."""

import os

import h5py
import pytest

import jfmerge
from jfmerge import InputError
from jfmerge.job.log import JobLog
from tests.batch.trees import data_set
from tests.helpers import merge


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    """The files with content that others could reach from the folder."""
    paths = [path for path in folder.iterdir() if path.stat().st_mode & 0o077]
    files = [path for path in paths if path.is_file() and path.stat().st_size]
    return files + [each for path in paths if path.is_dir() for each in open_to_others(path)]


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
