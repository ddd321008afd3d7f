"""Which folders are data sets, and which of their files are taken."""

import gzip
import os
import shutil
import sys
from pathlib import Path

import h5py
import pytest

from jfmerge.pipeline.simulated_files import write_truth
from tests.batch.trees import data_set, put, run_pass, survey, table
from tests.formats import handmade
from tests.helpers import merge
from tests.simulation.sweeps import small

SPOTS = handmade.spots()


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree" / "a").mkdir(parents=True)
    return tmp_path / "tree"


def xds(path, template="x_????.cbf", first=1, **columns):
    keywords = {"NAME_TEMPLATE_OF_DATA_FRAMES": template}
    return handmade.write_xds_ascii(path, SPOTS, first, keywords, **columns)


def test_an_xds_folder_gives_one_file(tree):
    folder = tree / "a"
    handmade.write_integrate(folder / "INTEGRATE.HKL", SPOTS)
    assert survey(tree) == {"a": ["INTEGRATE.HKL"]}
    xds(folder / "XDS_ASCII.HKL")
    xds(folder / "XDS_ASCII_p1.HKL", "../elsewhere/x_????.cbf", XD=3)
    xds(folder / "XDS_ASCII.HKL.old", "y_????.cbf")
    handmade.write_fulls_mtz(folder / "pointless.mtz", SPOTS)
    put(folder / "shelx.hkl", b"   1   0   0  123.45   12.30\n")
    put(folder / "aimless.mtz", b"MTZ cut short")
    put(folder / "CORRECT.LP", b"log")
    assert survey(tree) == {"a": ["XDS_ASCII.HKL"]}


def test_a_dials_folder_gives_its_last_stage(tree):
    folder, columns = tree / "a", handmade.dials_columns(SPOTS)
    handmade.write_refl(folder / "spots.refl", {"id": columns["id"]})
    put(folder / "strong.refl")
    assert survey(tree) == {}
    for name in ("integrated", "symmetrized"):
        handmade.write_dials(folder / f"{name}.refl", SPOTS)
        assert survey(tree) == {"a": [f"{name}.refl"]}
    handmade.write_dials(folder / "final.refl", SPOTS)
    handmade.write_refl(folder / "final.refl", columns | {"inverse_scale_factor": columns["lp"]})
    assert survey(tree) == {"a": ["final.refl"]}


def test_sweeps_are_taken_together_and_copies_once(tree):
    xds(tree / "a" / "s10.HKL", "y_????.cbf")
    xds(tree / "a" / "s2.HKL", first=21)
    first = xds(tree / "a" / "s1.HKL")
    put(tree / "a" / "s1_copy.HKL.gz", gzip.compress(first.read_bytes()))
    (tree / "a" / "s1_link.HKL").symlink_to(first)
    shutil.copy(data_set(tree / "b", 0, "one.nxs"), tree / "b" / "one_again.nxs")
    data_set(tree / "b", 1, "without a suffix")
    (tree / "c").mkdir()
    handmade.write_fulls_mtz(tree / "c" / "1.mtz", SPOTS)
    handmade.write_fulls_mtz(tree / "c" / "2.mtz", handmade.spots(start=30.0))
    assert survey(tree) == {
        "a": ["s1.HKL", "s2.HKL", "s10.HKL"],
        "b": ["one.nxs", "without a suffix"],
        "c": ["1.mtz", "2.mtz"],
    }


def test_files_that_may_be_the_same_data_fail_until_they_are_named(tree):
    handmade.write_fulls_mtz(tree / "a" / "run1.mtz", SPOTS)
    handmade.write_fulls_mtz(tree / "a" / "run2.mtz", SPOTS, first=1001)
    assert "run1.mtz and run2.mtz may hold the same measurements" in survey(tree)["a"]
    put(tree / "a" / "jfmerge.toml", b'inputs = "run2.mtz"')
    put(tree / "both" / "jfmerge.toml", b'inputs = ["../a/run*.mtz"]')
    assert survey(tree) == {"a": ["run2.mtz"], "both": ["run1.mtz", "run2.mtz"]}


@pytest.mark.parametrize("name", ["XDS_ASCII.HKL", "x.mtz", "integrated.refl", "x.nxs", "x.mtz.gz"])
@pytest.mark.parametrize("content", [b"", b"\x00garbage" * 99, b"\x1f\x8b\x08"])
def test_a_broken_file_under_a_usual_name_is_a_failure(tree, name, content):
    path = put(tree / "a" / name, content)
    assert survey(tree)["a"].startswith(f"{path}: ")


def test_a_broken_file_is_not_replaced_by_a_lesser_one_or_left_out_of_its_sweeps(tree):
    handmade.write_integrate(tree / "a" / "INTEGRATE.HKL", SPOTS)
    put(tree / "a" / "XDS_ASCII.HKL")
    put(tree / "b" / "2.nxs", data_set(tree / "b", name="1.nxs").read_bytes()[:5000])
    (tree / "c").mkdir()
    (tree / "c" / "x.mtz").symlink_to("nowhere")
    found = survey(tree)
    assert "XDS_ASCII.HKL: the file is empty" in found["a"]
    assert "2.nxs: the file is damaged or truncated" in found["b"]
    assert "x.mtz: no such file" in found["c"]


def test_merged_files_frames_and_unfinished_copies_are_no_data_sets(tree):
    write_truth(small(d_min=6.0, frames=10), tree / "a")
    with h5py.File(tree / "a" / "frames.nxs", "w") as file:
        file["entry/data/data"] = [0]
    os.mkfifo(tree / "a" / "pipe")
    for name in (".partials.nxs.Xy12Ab", "partials.nxs.part", ".~tmp~/partials.nxs"):
        data_set((tree / "a" / name).parent, name=Path(name).name)
    assert survey(tree) == {}


def test_no_frame_is_opened_and_no_file_twice(tree):
    for number in range(300):
        for name in (f"x_{number:05}.cbf", f"x_data_{number:06}.h5", f"odd.{number:04}"):
            put(tree / "a" / name, b"frame")
    put(tree / "a" / "x.mtz")
    opened, watching = [], [True]

    def watch(event, args):
        if watching and event == "open" and str(args[0]).startswith(str(tree / "a")):
            opened.append(Path(args[0]).name)

    sys.addaudithook(watch)
    try:
        run_pass(tree, tree / "results")
        assert set(opened) == {"odd.0000", "x.mtz"}
        opened.clear()
        run_pass(tree, tree / "results")
        assert opened == []
    finally:
        watching.clear()


def test_links_are_followed_once_and_never_upwards(tree):
    data_set(tree / "a" / "real")
    data_set(tree.parent / "linked")
    data_set(tree.parent / "not linked")
    data_set(tree / "results" / "old")
    links = {"latest": "a/real", "a/up": "..", "above": "..", "loop": "loop", "far": "../linked"}
    for name, target in (links | {"far2": "../linked", "done": "results/old"}).items():
        (tree / name).symlink_to(target)
    assert set(survey(tree)) == {"a/real"}
    assert set(survey(tree, allowed_paths=tree.parent)) == {"a/real", "far"}


def test_patterns(tree):
    for route in ("a/xds", "a/test_1/xds", "b/xds", "b/dials"):
        data_set(tree / route)
    data_set(tree / "a" / "xds", 1, "bad.nxs")
    assert survey(tree, include_paths=["xds"], exclude_paths=["test*", "bad.*", "b/xds/"]) == {
        "a/xds": ["partials.nxs"]
    }
    assert set(survey(tree, include_paths="b/*")) == {"b/xds", "b/dials"}


def test_names_are_distinct_stable_and_take_nothing_that_is_there(tree, tmp_path):
    output = tmp_path / "results"
    notes = put(output / "mine" / "notes.txt", b"keep")
    for route in ("b/xds", "c/XDS", "mine", "index.html", os.fsdecode(b"caf\xe9\n")):
        put(tree / route / "x.mtz")
    run_pass(tree, output)
    put(tree / "xds" / "x.mtz")
    shutil.rmtree(tree / "b")
    assert run_pass(tree, output) == (2, {"xds": "failed"})
    assert {name: Path(row["folder"]).name for name, row in table(output).items()} == {
        "b-xds": "xds",
        "c-XDS": "XDS",
        "xds": "xds",
        "tree-mine": "mine",
        "tree-index.html": "index.html",
        "caf%E9%0A": r"caf\xe9\n",
    }
    assert (table(output)["b-xds"]["state"], notes.read_bytes()) == ("gone", b"keep")


@pytest.mark.parametrize(
    ("passes", "names"),
    [
        ([["insulin/x1/xds"], ["lyso/x1/xds"]], ["insulin-x1-xds", "lyso-x1-xds"]),
        ([["lyso/x1/xds"], ["insulin/x1/xds"]], ["insulin-x1-xds", "lyso-x1-xds"]),
        ([["a/x1", "b/X1", "b/x2"]], ["a-x1", "b-X1", "x2"]),
        # A folder of results is never renamed.
        ([["b/x1"], ["a/x1"]], ["a-x1", "x1"]),
        ([["a-b/xds", "a/b/xds"]], ["a-b-xds", "tree-a-b-xds"]),
    ],
)
def test_a_data_set_is_called_by_its_path_in_any_order(tree, tmp_path, passes, names):
    output, labels = tmp_path / "results", sorted(route for each in passes for route in each)
    for routes in passes:
        for route in routes:
            put(tree / route / "x.mtz")
        run_pass(tree, output)
    found = {row["label"]: name for name, row in table(output).items()}
    assert found == dict(zip(labels, names, strict=True))


def test_data_sets_of_two_folders_that_share_a_page_are_told_apart(tmp_path):
    for visit in ("monday", "friday"):
        put(tmp_path / visit / "x1" / "x.mtz")
        run_pass(tmp_path / visit, tmp_path / "results")
    labels = [row["label"] for row in table(tmp_path / "results").values()]
    assert labels == ["friday/x1", "monday/x1"]


def test_without_the_state_results_are_found_under_the_names_that_they_have(tree, tmp_path):
    output = tmp_path / "results"
    data_set(tree / "b" / "x1")
    run_pass(tree, output)
    put(tree / "a" / "x1" / "x.mtz")
    shutil.rmtree(output / ".jfmerge-batch")
    assert run_pass(tree, output) == (2, {"a-x1": "failed", "x1": "ok"})


def test_an_unreadable_folder_or_file_is_one_failure(tree):
    # Root may read any folder, but none whose path is too long.
    deep = tree.joinpath(*["d" * 200] * ((4090 - len(str(tree))) // 201))
    deep.mkdir(parents=True)
    descriptor = os.open(deep, os.O_RDONLY)
    os.mkdir("e" * 250, dir_fd=descriptor)
    os.mkfifo(file := "f" * 250 + ".mtz", dir_fd=descriptor)
    try:
        assert run_pass(tree, tree / "results") == (2, {"d" * 200: "failed", "e" * 200: "failed"})
        assert "the folder cannot be read" in table(tree / "results")["e" * 200]["error"]
        assert run_pass(tree, tree / "results") == (0, {})
    finally:
        os.rmdir("e" * 250, dir_fd=descriptor)
        os.unlink(file, dir_fd=descriptor)
        os.close(descriptor)


def test_real_files_of_each_program(tree, data):
    wanted = {}
    for name in ("brap_peak.mtz", "c2_INTEGRATE.HKL.gz", "cysteine_4sweeps.refl"):
        (tree / name).mkdir()
        for path in (data / "reflections").glob(f"{name.split('.')[0]}.*"):
            (tree / name / path.name).symlink_to(path)
        wanted[name] = [name]
    (tree / "merged").symlink_to(data / "mr")
    (tree / "a" / "xscale.hkl.gz").symlink_to(data / "formats" / "xscale_merged.hkl.gz")
    assert survey(tree, allowed_paths=data) == wanted


def test_unmerged_mmcif_is_the_last_choice(tree):
    folder = tree / "a"
    put(folder / "ligand.cif", b"data_ATP\n_chem_comp.id ATP\n")
    put(folder / "merged-sf.cif", b"data_a\n_refln.index_h 1\n")
    assert survey(tree) == {}
    put(folder / "scaled.cif.gz", gzip.compress(b"data_a\n_diffrn_refln.index_h 1\n"))
    assert survey(tree) == {"a": ["scaled.cif.gz"]}
    handmade.write_fulls_mtz(folder / "scaled.mtz", SPOTS)
    assert survey(tree) == {"a": ["scaled.mtz"]}


def test_a_shelx_or_scalepack_file_counts_only_alone_and_with_a_cell(tree, tmp_path):
    source = merge(data_set(tmp_path / "source"), tree / "run", export="shelx").output
    for folder in ("a", "b", "c", "c/shelx"):
        put(tree / folder / "x.hkl", (source / "shelx.hkl").read_bytes())
    data_set(tree / "c")
    shutil.copy(source / "unmerged.mtz", source / "unmerged.1.mtz")
    run_pass(tree, tree / "results", settle=3600)
    assert survey(tree) == {"c": ["partials.nxs"]}
    for folder in ("a", "b", "c/shelx"):
        shutil.copy(source / "shelx.ins", tree / folder / "x.ins")
    put(tree / "b" / "y.hkl", b"\n" + (source / "shelx.hkl").read_bytes())
    shutil.copy(source / "shelx.ins", tree / "b" / "y.ins")
    assert survey(tree) == {"a": ["x.hkl"], "c": ["partials.nxs"]}
    (tree / "a" / "x.ins").rename(tmp_path / "closed.ins")
    (tree / "a" / "x.ins").symlink_to(tmp_path / "closed.ins")
    assert "x.ins: leads outside" in survey(tree)["a"]
