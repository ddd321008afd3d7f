"""What jfmerge did not write, what was changed since, and results of other data are all kept."""

import os
import random
import shutil
from pathlib import Path

import pytest

import jfmerge
from jfmerge import InputError
from jfmerge.cli.simulate import simulate
from jfmerge.formats.frames.nxmx import write_nxmx
from jfmerge.pipeline.folder_job import FolderJob
from jfmerge.pipeline.output import publishing
from jfmerge.pipeline.output.log import JobLog
from jfmerge.pipeline.output.manifest import results_in
from jfmerge.pipeline.output.old_report import without_notice
from jfmerge.pipeline.output.record import read_record
from jfmerge.store.observations import Store
from tests.batch.trees import data_set, run_pass
from tests.beamstop.scenes import scene
from tests.helpers import merge, read_summary, unpack, warning_codes

RESULTS = ("merged.mtz", "unmerged.mtz", "report.html", "summary.json", "store.zarr")
NAMES = (*RESULTS, "job.json", "jfmerge.log", "shelx.ins", "shelx.hkl")
QUICK = {"corrections": "none"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Two sweeps, and the folder `earlier` with the results of the first."""
    folder = tmp_path_factory.mktemp("users_files")
    for seed, name in enumerate(("a.nxs", "b.nxs")):
        data_set(folder, seed, name)
    merge(folder / "a.nxs", folder / "earlier", export="shelx", **QUICK)
    return folder


@pytest.fixture
def output(inputs, tmp_path):
    return shutil.copytree(inputs / "earlier", tmp_path / "out")


def numbered_in(folder):
    return {path.name for path in folder.glob("*.[0-9]*.*")}


def with_number(names, number=1):
    return {name: name.replace(".", f".{number}.") for name in names}


def edit(path):
    """One byte, under the old size and modification time. Gives the new content."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return bytes(content)


def test_a_users_files_outlast_a_refused_run_in_place_and_a_good_one_under_a_number(
    inputs, tmp_path
):
    for name in NAMES:
        (tmp_path / name).write_text(f"my {name}")
    with pytest.raises(InputError, match="no such file"):
        merge(inputs / "missing.mtz", tmp_path)
    assert [(tmp_path / name).read_text() for name in NAMES] == [f"my {name}" for name in NAMES]
    assert read_record(tmp_path).state == "failed"
    assert "no such file" in FolderJob(tmp_path).logs()

    result = merge(inputs / "a.nxs", tmp_path, export="shelx", **QUICK)
    assert result.summary == read_summary(tmp_path)
    assert result.summary["kept"] == with_number(NAMES)
    log = (tmp_path / "jfmerge.log").read_text()
    for name, kept in with_number(NAMES).items():
        assert (tmp_path / kept).read_text() == f"my {name}"
        assert f"{name} as {kept}" in log
        assert f"{name} as {kept}" in str(result)
    assert "no such file" in log
    assert read_summary(tmp_path, "job.json")["id"] == result.summary["job"]


def test_an_edit_under_the_old_size_and_time_is_kept(inputs, output):
    edited = {name: edit(output / name) for name in NAMES if name != "store.zarr"}
    chunk = edit(output / "store.zarr/result-merged/intensity/c.0")
    result = merge(inputs / "a.nxs", output, export="shelx", **QUICK)
    assert result.summary["kept"] == with_number(NAMES)
    assert {
        name: (output / kept).read_bytes() for name, kept in with_number(edited).items()
    } == edited
    assert (output / "store.1.zarr/result-merged/intensity/c.0").read_bytes() == chunk


def test_the_results_of_other_data_keep_one_number(inputs, output):
    (output / "report.1.html").write_text("mine")
    with pytest.raises(InputError):
        merge(inputs / "missing.mtz", output)
    result = merge(inputs / "b.nxs", output, **QUICK)
    kept = with_number(set(NAMES) - {"jfmerge.log", "summary.json"}, 2)
    assert result.summary["kept"] == kept | {"summary.previous.json": "summary.previous.2.json"}
    for name in kept.keys() - {"store.zarr"}:
        content = without_notice((output / kept[name]).read_bytes())
        assert content == (inputs / "earlier" / name).read_bytes()
    Store.open(output / "store.2.zarr").verify()
    assert result.summary["verdict"]["informs"][-1] == "files_kept"


def test_its_own_results_are_replaced_without_the_cache_and_by_a_renamed_input(inputs, output):
    shutil.rmtree(output / ".jfmerge")
    copy = shutil.copy(inputs / "a.nxs", output / "renamed.nxs")
    result = merge(copy, output, d_min=5, **QUICK)
    assert (result.summary["kept"], numbered_in(output)) == ({}, set())
    assert "files_kept" not in warning_codes(result)
    assert not (output / "shelx.ins").exists()


def test_without_its_checksums_it_replaces_nothing(inputs, output):
    for path in output.glob(".jfmerge-*"):
        path.unlink()
    edited = edit(output / "report.html")
    kept = merge(inputs / "a.nxs", output, **QUICK).summary["kept"]
    assert kept.keys() >= {*RESULTS, "jfmerge.log"}
    assert (output / kept["report.html"]).read_bytes() == edited


def test_links_and_folders_under_its_names_are_not_written_through(inputs, output, tmp_path):
    target = (output / "merged.mtz").rename(tmp_path / "merged.mtz")
    (output / "merged.mtz").symlink_to(target)
    (output / "report.html").unlink()
    (output / "report.html").symlink_to("nowhere")
    (output / "summary.json").unlink()
    (output / "summary.json").mkdir()
    (output / "summary.json" / "notes").write_text("mine")
    (output / "store.zarr" / "input-0" / "notes").write_text("mine")
    for name in ("unmerged.mtz", "jfmerge.log"):
        os.link(output / name, tmp_path / name)
    result = merge(inputs / "a.nxs", output, d_min=5, **QUICK)
    assert result.summary["kept"] == with_number(set(RESULTS) - {"unmerged.mtz"})
    assert (output / "report.1.html").readlink() == Path("nowhere")
    for name in ("merged.mtz", "unmerged.mtz", "jfmerge.log"):
        assert (tmp_path / name).read_bytes() == (inputs / "earlier" / name).read_bytes()
    notes = {path.relative_to(output).parts[0] for path in output.rglob("notes")}
    assert notes == {"summary.1.json", "store.1.zarr"}


def test_files_that_are_saved_while_the_job_runs_are_kept(inputs, output, monkeypatch):
    names = ("merged.mtz", "job.json", "jfmerge.log")

    def line(self, text, usual=JobLog.line):
        usual(self, text)
        for name in names * (text == "stage: ingest"):
            (output / name).write_text("mine")

    monkeypatch.setattr(JobLog, "line", line)
    kept = merge(inputs / "a.nxs", output, d_min=5, **QUICK).summary["kept"]
    assert {name: (output / kept[name]).read_text() for name in kept} == dict.fromkeys(
        names, "mine"
    )


def test_a_run_from_a_store_of_other_data_keeps_the_earlier_store(inputs, output, tmp_path):
    merge(jfmerge.ingest(inputs / "b.nxs", tmp_path / "b.zarr"), output, **QUICK)
    assert not (output / "store.zarr" / "input-0").exists()
    assert Store.open(output / "store.1.zarr").inputs[0].files[0].name == "a.nxs"


def test_a_kill_between_the_old_store_and_the_new_loses_no_observations(output, monkeypatch):
    def killed(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(publishing, "move_in", killed)
        merge(output / "store.zarr", output, d_min=5, **QUICK)
    assert not (output / "store.zarr").exists()
    assert merge(output / "store.zarr", output, **QUICK).summary["kept"] == {}


def test_masks_of_other_frames_are_kept_and_a_merge_without_frames_leaves_masks(inputs, tmp_path):
    for name, background in (("a.h5", 30.0), ("b.h5", 20.0)):
        frames = scene(frames=1, background=background, shape=(195, 300 + int(background)))
        write_nxmx(tmp_path / name, frames.detector, frames.pixel_mask(), [frames.read(0)])
    out = tmp_path / "out"
    kept = [
        jfmerge.mask(tmp_path / name, out, device="cpu").summary["kept"]
        for name in ("a.h5", "a.h5", "b.h5")
    ]
    masks = ("mask.h5", "mask.png", "mask.edf", "mask_xds.txt")
    assert kept == [{}, {}, with_number([*masks, "summary.json", "job.json"])]
    assert merge(inputs / "a.nxs", out, **QUICK).summary["kept"] == {}
    assert all((out / name).exists() for name in masks)


def test_an_ingest_replaces_only_an_untouched_store_of_the_same_data(inputs, tmp_path, caplog):
    for name in ("a.nxs", "a.nxs", "b.nxs"):
        store = jfmerge.ingest(inputs / name, tmp_path / "s.zarr")
    (store / "notes").write_text("mine")
    jfmerge.ingest(inputs / "b.nxs", store)
    assert {path.name for path in tmp_path.iterdir()} == {"s.zarr", "s.1.zarr", "s.2.zarr"}
    assert Store.open(tmp_path / "s.1.zarr").inputs[0].files[0].name == "a.nxs"
    assert (tmp_path / "s.2.zarr" / "notes").read_text() == "mine"
    assert "as s.2.zarr" in caplog.text


def test_a_simulation_replaces_only_its_own_untouched_files(tmp_path, caplog):
    (tmp_path / "truth.mtz").write_text("mine")
    for seed in range(3):
        simulate(tmp_path, "strong", seed, ["d_min=8", "frames=10"], file_format="nexus")
        if seed == 1:
            assert numbered_in(tmp_path) == {"truth.1.mtz"}
            edited = edit(tmp_path / "partials.nxs")
    assert numbered_in(tmp_path) == {"truth.1.mtz", "partials.2.nxs"}
    assert (tmp_path / "truth.1.mtz").read_text() == "mine"
    assert (tmp_path / "partials.2.nxs").read_bytes() == edited
    assert "as truth.1.mtz" in caplog.text


@pytest.mark.parametrize("edited", [(), ("merged.mtz", "jfmerge.log")])
def test_the_results_of_version_0_1_are_known_as_its_own(tmp_path, edited):
    unpack(Path(__file__).parents[1] / "interface" / "batch_version_1.tar.xz", tmp_path)
    folder = tmp_path / "results" / "crystal"
    assert (results_in(folder).kind, results_in(folder).changed) == ("merge", set())
    for name in edited:
        with (folder / name).open("ab") as file:
            file.write(b"mine")
    result = merge(tmp_path / "data" / "crystal" / "partials.nxs", folder, d_min=5, **QUICK)
    assert result.summary["kept"] == with_number(edited)


class User:
    """Works in a folder of results between jfmerge's runs, and remembers every byte of that."""

    def __init__(self, seed, inputs, root):
        self.random, self.inputs, self.root = random.Random(seed), inputs, root
        self.folder = root / "results" / "crystal"
        self.folder.mkdir(parents=True)
        self.contents, self.last_data = set(), None

    def save(self):
        names = (*NAMES, "summary.previous.json", "merged.1.mtz", "store.zarr/input-0/notes")
        path = self.folder / self.random.choice([*names, "../index.html", "../datasets.csv"])
        if path.is_dir():
            path /= "notes"
        if not (self.folder / "store.zarr").is_file() or "store.zarr/" not in str(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self.change(path, self.random.randbytes(12))

    def edit(self):
        if paths := [self.folder / name for name in NAMES if (self.folder / name).is_file()]:
            path = self.random.choice(paths)
            content, before = path.read_bytes(), path.stat()
            self.change(path, content[:-8] + self.random.randbytes(8))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def change(self, path, content):
        if path.exists():
            self.contents.discard(path.read_bytes())
        path.write_bytes(content)
        self.contents.add(content)

    def delete(self):
        pattern = self.random.choice([".jfmerge", ".jfmerge*", *NAMES])
        for path in list(self.folder.glob(pattern)):
            self.contents -= contents_of(path)
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def run(self):
        data = self.random.choice("ab")
        options = self.random.choice([{}, {"export": "shelx"}, {"d_min": 5}])
        self.expect_kept(data)
        merge(self.inputs / f"{data}.nxs", self.folder, **options, **QUICK)
        assert not results_in(self.folder).changed | results_in(self.folder).missing

    def expect_kept(self, data):
        """The results of other data are the user's too."""
        if data != self.last_data and (self.folder / "merged.mtz").is_file():
            self.contents.add((self.folder / "merged.mtz").read_bytes())
        self.last_data = data

    def refused_run(self):
        with pytest.raises(InputError):
            merge(self.inputs / "missing.mtz", self.folder)
        assert read_record(self.folder).state == "failed"

    def batch(self):
        data = self.random.choice("ab")
        (crystal := self.root / "data" / "crystal").mkdir(parents=True, exist_ok=True)
        shutil.copy(self.inputs / f"{data}.nxs", crystal / "partials.nxs")
        before, merged = (
            contents_of(self.folder / name) for name in ("summary.json", "merged.mtz")
        )
        _, ended = run_pass(crystal.parent, self.folder.parent, **QUICK)
        assert set(ended.values()) <= {"ok"}
        if contents_of(self.folder / "summary.json") != before:
            self.contents |= merged if data != self.last_data else set()
            self.last_data = data


def contents_of(path):
    return {each.read_bytes() for each in (path, *path.rglob("*")) if each.is_file()}


@pytest.mark.parametrize("seed", range(int(os.environ.get("JFMERGE_TEST_SEEDS", "4"))))
def test_no_sequence_of_runs_and_batches_loses_a_byte_of_the_users(inputs, tmp_path, seed):
    user = User(seed, inputs, tmp_path)
    # A batch takes the folder for its own only if it comes first.
    (user.batch if seed % 2 else user.run)()
    for _ in range(4):
        for step in user.random.choices([user.save, user.edit, user.delete], [3, 3, 1], k=3):
            step()
        user.random.choices([user.run, user.batch, user.refused_run], [2, 2, 1])[0]()
        assert not user.contents - contents_of(user.folder.parent)
