"""Paths that other people supply stay within the allowed folders."""

import glob
import gzip
import os
from pathlib import Path

import h5py
import pytest

from jfmerge.errors import InputError, ResourceError
from jfmerge.formats.hdf5_references import references_of
from jfmerge.job.confined_files import InputGuard, linked_files
from jfmerge.job.confinement import Confinement, OutsideError, PathCheck
from jfmerge.job.settings import make_settings
from tests.batch.trees import put
from tests.formats import handmade


@pytest.fixture
def folder(tmp_path):
    put(tmp_path / "closed" / "secret")
    put(tmp_path / "tree-2" / "secret")
    return put(tmp_path / "tree" / "a" / "x").parent


@pytest.fixture
def check(folder):
    return PathCheck(Confinement((folder.parent,)))


def test_paths_within_resolve_and_match_as_the_system_has_them(folder, check, tmp_path):
    (tmp_path / "alias").symlink_to("tree")
    put(folder / "deep" / "er" / ".y")
    (folder / "short").symlink_to("deep/er")
    (folder / "absolute").symlink_to(tmp_path / "alias" / "a" / "short")
    for name in ("x", "short/../../x", "absolute/.y", "../../alias/a/x", "./missing"):
        assert check.resolve(folder / name) == os.path.realpath(folder / name)
    for pattern in ("*", "*/*", "*/.*", "../?/[xy]", f"{folder}/d*/er", "x/*", "none/*"):
        found = glob.glob(pattern, root_dir=folder)  # noqa: PTH207
        assert set(check.matching(folder, pattern)) == {folder / name for name in found}


@pytest.mark.parametrize(
    "name",
    [
        "../../closed/secret",
        "../../tree-2/secret",
        "../../closed/../tree/a/x",
        "../../absent/../tree/a/x",
        f"../../closed/{'n' * 300}",
        "/proc/self/root{folder}/x",
    ],
)
def test_a_way_out_is_refused_also_as_a_link(folder, check, name):
    (folder / "link").symlink_to(name := name.format(folder=folder))
    for path in (folder / name, folder / "link"):
        with pytest.raises(OutsideError):
            check.resolve(path)


def _external_link(file, name):
    file["data"] = h5py.ExternalLink(name, "data")


def _virtual(file, name):
    layout = h5py.VirtualLayout((3,), "i4")
    layout[:] = h5py.VirtualSource(name, "data", (3,))
    file.create_virtual_dataset("data", layout)


def _raw(file, name):
    file.create_dataset("data", (3,), "i4", external=[(name, 0, 12)])


def _naming(path, how, name, **options):
    with h5py.File(path, "w", **options) as file:
        how(file.create_group("entry"), str(name))
    return path


@pytest.mark.parametrize("how", [_external_link, _virtual, _raw])
def test_hdf5_cannot_reach_outside(folder, check, tmp_path, monkeypatch, how):
    secret = tmp_path / "closed" / "secret"
    monkeypatch.chdir(secret.parent)
    direct = _naming(folder / "direct.h5", how, secret)
    (folder / "link").symlink_to(secret)
    for path in (
        direct,
        put(folder / "direct.h5.gz", gzip.compress(direct.read_bytes())),
        _naming(folder / "user_block.h5", how, secret, userblock_size=1024),
        _naming(folder / "second_hand.h5", _external_link, "user_block.h5"),
        _naming(folder / "by_link.h5", how, folder / "link"),
        _naming(folder / "from_working_folder.h5", how, "secret"),
    ):
        with pytest.raises(OutsideError, match="an HDF5 link in it: leads outside"):
            linked_files([path], check, references_of)
    within = _naming(folder / "within.h5", how, folder / "x")
    assert linked_files([within], check, references_of) == [folder / "x"]


def test_hdf5_links_may_run_in_a_circle_but_not_to_a_pipe(folder, check):
    one = _naming(folder / "1.h5", _external_link, "2.h5")
    two = _naming(folder / "2.h5", _external_link, "1.h5")
    assert linked_files([one], check, references_of) == [two, one]
    os.mkfifo(folder / "pipe")
    with pytest.raises(InputError, match="pipe: this is a pipe"):
        linked_files([_naming(folder / "3.h5", _virtual, "pipe")], check, references_of)


def _swap_and_restore(path, target):
    aside = path.rename(path.with_name("aside"))
    path.symlink_to(target)
    path.unlink()
    aside.rename(path)


def _next_tick(path):
    """Waits until the file system's clock has moved on."""
    before = put(path).stat().st_ctime_ns
    while put(path).stat().st_ctime_ns == before:
        pass


@pytest.mark.parametrize("swapped", ["INTEGRATE.HKL", "", "XDS.INP"])
def test_a_link_that_was_there_for_a_moment_is_noticed(folder, check, tmp_path, swapped):
    inputs = [handmade.write_integrate(folder / "INTEGRATE.HKL", handmade.spots())]
    guard = InputGuard(inputs, make_settings({}), check.confinement)
    _next_tick(tmp_path / "clock")
    put(folder.parent / "b" / "a new data set")
    guard.verify()
    if (path := Path(folder, swapped)).exists():
        _swap_and_restore(path, tmp_path / "closed")
    else:
        path.symlink_to(tmp_path / "closed")
        path.unlink()
    with pytest.raises(ResourceError, match="changed while they were read"):
        guard.verify()
