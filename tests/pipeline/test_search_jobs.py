"""`jfmerge mr` and `run --model`. Where the search is not the subject, its outcome is dictated."""

import json
from dataclasses import replace

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jfmerge
from jfmerge import InputError
from jfmerge.bench.search import measure_searches, searches_text
from jfmerge.errors import TooLargeError
from jfmerge.formats.exports.mtz import write_measured_mtz
from jfmerge.formats.reflections.merged import read_merged
from jfmerge.formats.reflections.nexus import write_nexus
from jfmerge.simulation.molecules import bent, make_crystal, measure, turned, with_errors
from jfmerge.simulation.simulate import simulate
from tests.batch.trees import put, run_pass, table
from tests.helpers import altered, merge, mtz_columns, output_of, read_summary, warning_codes
from tests.mr.cases import (
    alphas,
    block_errors,
    crystal,
    dictate,
    distances_to_crystal,
    molecule,
    read_mtz,
    saved,
    saved_pae,
    with_column,
)
from tests.simulation.sweeps import SMALL

SOLVED = {"placed.pdb", "placed.cif", "phased.mtz"}
UNREFINED = {"device": "cpu", "refine": False}
PARTIAL = {"partial.pdb", "partial.cif", "partial.mtz"}


def search_files(folder):
    return {path.name for path in folder.iterdir()} & (SOLVED | PARTIAL)


def sweep_of(truth, header, **changes):
    settings = replace(
        SMALL.only_frame_scales_and_noise(),
        space_group=truth.spacegroup_hm,
        header_space_group=header,
        cell=truth.cell.parameters,
        d_min=2.8,
        frames=90,
        oscillation=1.0,
    )
    return simulate(replace(settings, **changes), truth).reflections


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replacement")
    write_measured_mtz(folder / "data.mtz", measure(crystal(), 2.8, header="P 4"))
    write_nexus(folder / "sweep.nxs", sweep_of(crystal(), "P 43"))
    saved(turned(with_errors(molecule(), 0.3)), folder / "<i>.pdb")
    return folder


@pytest.fixture
def model(files):
    return files / "<i>.pdb"


def test_the_files_follow_the_verdict_and_none_outlives_it(files, model, tmp_path, monkeypatch):
    def place(**options):
        return jfmerge.place(files / "data.mtz", model, tmp_path, **UNREFINED, **options)

    calls = dictate(monkeypatch, crystal())
    result, again = place(), place()
    assert (calls, again.summary["resumed"]) == ([None], ["search"])
    assert again.summary["mr"] == result.summary["mr"]
    assert (read_summary(tmp_path)["space_group"], search_files(tmp_path)) == ("P 41", SOLVED)
    for name in ("placed.pdb", "placed.cif"):
        structure = gemmi.read_structure(str(tmp_path / name))
        assert structure.find_spacegroup().xhm() == "P 41"
        assert_allclose(alphas(structure), alphas(result.placed), atol=1e-3)
        assert distances_to_crystal(alphas(structure), crystal()).mean() < 0.4

    mtz = read_mtz(tmp_path / "phased.mtz")
    columns, density = mtz_columns(mtz), mtz.transform_f_phi_to_map("FWT", "PHWT", sample_rate=3)
    density.normalize()
    assert (
        np.mean([density.interpolate_value(site.atom.pos) for site in result.placed[0].all()]) > 2
    )
    assert "".join(column.type for column in mtz.columns) == "HHHIFQFPFPFPW"
    f, f_calc = (columns[label][columns["FreeR_flag"] == 0] for label in ("F", "FC"))
    assert result.summary["mr"]["r_free"] == pytest.approx(abs(f - f_calc).sum() / f.sum(), 1e-4)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;.pdb" in page and "<i>" not in page and "<b>says" not in page

    (tmp_path / "placed.pdb").write_text("changed by hand")
    calls = dictate(monkeypatch, crystal(), "partial")
    assert place(space_group="P41").placed is None
    assert (calls, search_files(tmp_path)) == ([["P 41"]], PARTIAL)
    calls = dictate(monkeypatch, crystal(), "not solved")
    assert place(space_group="input").summary["mr"]["copies"] == 0
    assert (calls, search_files(tmp_path)) == ([["P 4"]], set())


def test_labels_choose_the_columns_and_free_flags_are_kept(files, model, tmp_path, monkeypatch):
    merge(files / "sweep.nxs", tmp_path)
    path = tmp_path / "merged.mtz"
    columns = mtz_columns(read_mtz(path))
    assert read_merged(path).labels == ("IMEAN",)
    assert read_merged(path, ["I(+)", "SIGI(+)", "I(-)", "SIGI(-)"]).labels == ("I(+)", "I(-)")
    for labels, cause in (["FP"], "no column 'FP', only FreeR_flag"), (["F", "IMEAN"], "must name"):
        with pytest.raises(InputError, match=cause):
            read_merged(path, labels)
    dictate(monkeypatch, crystal())
    jfmerge.place(path, model, tmp_path / "mr", labels="F", **UNREFINED)
    phased = mtz_columns(read_mtz(tmp_path / "mr" / "phased.mtz"))
    for label in ("F", "SIGF", "FreeR_flag"):
        assert_allclose(phased[label], columns[label], rtol=1e-5)

    for data, folder, options, cause in [
        (tmp_path / "unmerged.mtz", None, {}, "unmerged data"),
        (files / "sweep.nxs", None, {}, "unmerged data"),
        (path, tmp_path, {}, "holds a merge"),
        (path, None, {"space_group": "P 4 2 2"}, "other rotations"),
    ]:
        with pytest.raises(InputError, match=cause):
            jfmerge.place(data, model, folder, device="cpu", **options)


def test_the_search_gets_both_groups_of_an_axis_that_was_not_measured(model, monkeypatch):
    truth = crystal("P 1 21 1")
    whole = sweep_of(truth, "P 1 2 1", d_min=3.5, frames=180)
    calls = dictate(monkeypatch, truth)
    sweep = altered(whole, keep=(whole.rows["h"] != 0) | (whole.rows["l"] != 0))
    result = merge(sweep, model=model, space_group="auto", refine=False)
    assert list(map(list, calls)) == [["P 1 2 1", "P 1 21 1"]]
    assert result.merged.space_group == "P 1 21 1"


def test_every_merged_file_has_the_space_group_of_the_solution(model, tmp_path, monkeypatch):
    truth = crystal("P 21 21 2")
    whole = sweep_of(truth, "P 21 21 21", frames=180)
    # One weak reflection along c suggests a screw axis, which drops it, and proves none.
    rows = whole.rows
    along_c = (rows["h"] == 0) & (rows["k"] == 0)
    weakened = np.where(along_c, 0.01, 1) * rows["intensity"]
    sweep = altered(whole, keep=~along_c | (abs(rows["l"]) == 7), intensity=weakened)
    options = {"export": "mmcif", "d_min": "all", "refine": False}
    calls = dictate(monkeypatch, truth, "partial")
    unsure = merge(sweep, model=model, space_group="auto", **options)
    assert unsure.merged.space_group != "P 21 21 2" and "P 21 21 2" in calls[0]

    dictate(monkeypatch, truth)
    result = merge(sweep, tmp_path / "found", model=model, space_group="auto", **options)
    named = merge(sweep, tmp_path / "named", space_group="P21212", **options)
    assert result.summary["symmetry"]["candidates"] == [result.merged.space_group] == ["P 21 21 2"]
    assert len(result.merged.hkl) > len(unsure.merged.hkl)
    for key in ("observations", "unique", "completeness"):
        assert result.summary["overall"][key] == named.summary["overall"][key]
    for name in ("merged.mtz", "unmerged.mtz"):
        ours, theirs = (read_mtz(each.output / name) for each in (result, named))
        assert ours.spacegroup.xhm() == "P 21 21 2"
        assert_array_equal(ours.array[:, :4], theirs.array[:, :4])
    assert "'P 21 21 2'" in (result.output / "deposition.cif").read_text().replace('"', "'")
    assert result.summary["mr"]["r_free"] < 0.3


def test_a_run_resumes_and_keeps_its_merge_when_the_search_fails(
    files, model, tmp_path, monkeypatch
):
    def run(**options):
        return merge(files / "sweep.nxs", tmp_path, space_group="auto", refine=False, **options)

    with pytest.raises(InputError, match="no atoms"):
        run(model=put(tmp_path / "empty.pdb", b"END\n"))
    assert not read_summary(tmp_path)["seconds"]
    calls = dictate(monkeypatch, crystal())
    first, again = run(model=model), run(model=model)
    assert (len(calls), again.merged.space_group) == (1, "P 41")
    assert {"merge", "search", "phasing"} <= set(again.summary["resumed"])
    assert again.summary["mr"] == first.summary["mr"]
    assert_allclose(alphas(again.placed), alphas(first.placed), atol=1e-3)

    def refuse(*_):
        raise TooLargeError("a grid of 9 TiB")

    monkeypatch.setattr("jfmerge.mr.search.search", refuse)
    failed = run(model=model, copies=2)
    assert (failed.summary["mr"]["error"], failed.placed) == ("a grid of 9 TiB", None)
    assert "search_failed" in warning_codes(failed)
    assert read_mtz(tmp_path / "merged.mtz").spacegroup.xhm() == "P 43"
    assert not search_files(tmp_path)
    dictate(monkeypatch, crystal())
    assert run(model=model, copies=2).placed is not None
    assert (run().summary["mr"], search_files(tmp_path)) == (None, set())


def test_a_batch_searches_again_when_its_model_changes(files, model, tmp_path, monkeypatch):
    put(tmp_path / "a" / "sweep.nxs", (files / "sweep.nxs").read_bytes())
    put(tmp_path / "a" / "jfmerge.toml", b'model = "own.pdb"\ncopies = 1\nrefine = false')
    own, output = put(tmp_path / "a" / "own.pdb", model.read_bytes()), tmp_path / "results"
    dictate(monkeypatch, crystal())
    assert run_pass(tmp_path, output) == (0, {"a": "ok"})
    row = table(output)["a"]
    assert (row["search"], row["llg"], row["space_group"]) == ("solved", "200", "P 41")
    assert "./a/placed.pdb" in (output / "index.html").read_text(encoding="utf-8")
    assert run_pass(tmp_path, output) == (0, {})
    saved(turned(molecule(), 5), own)
    assert run_pass(tmp_path, output) == (0, {"a": "ok"})


def test_workers_find_the_solution_of_this_process(files, model, tmp_path):
    arguments = ("mr", files / "data.mtz", model, "-o", tmp_path, "--copies=1", "--device=cpu")
    printed = output_of("-m", "jfmerge", *arguments, "--workers=2", "--no-refine")
    here = jfmerge.place(files / "data.mtz", model, copies=1, **UNREFINED).summary["mr"]
    assert (here["verdict"], here["space_group"], here["copies"]) == ("solved", "P 41", 1)
    assert here["r_free"] < 0.35
    candidates = [f"candidate_{n + 1}.pdb" for n in range(len(here["solutions"]))]
    files = ["placed.pdb", "placed.cif", "phased.mtz", *candidates]
    assert read_summary(tmp_path)["mr"] == here | {"files": files}
    first, placed = (gemmi.read_pdb(str(tmp_path / x)) for x in ("candidate_1.pdb", "placed.pdb"))
    assert (
        first.raw_remarks[0].rstrip().endswith("CANDIDATE 1 OF A SEARCH WITH THE VERDICT: SOLVED")
    )
    assert "NOT ACCEPTED" in (tmp_path / candidates[-1]).read_text()
    first.raw_remarks = []
    assert first.make_pdb_string() == placed.make_pdb_string()
    assert "Search (solved)" in printed
    assert json.loads((tmp_path / "job.json").read_text())["kind"] == "mr"


def test_a_hinged_prediction_is_solved_as_two_domains(device, tmp_path):
    hinged = molecule(100, 2)
    truth = make_crystal([hinged], "P 21 21 21", solvent=0.65)
    write_measured_mtz(tmp_path / "data.mtz", measure(truth, 2.8))
    prediction = with_column(turned(bent(with_errors(hinged, 0.4), 50, 60)), [88] * 100)
    model, pae = (
        saved(prediction, tmp_path / "m.pdb"),
        saved_pae(block_errors(50, 50), tmp_path / "p"),
    )
    result = jfmerge.place(tmp_path / "data.mtz", model, pae=pae, device=device.name, refine=False)
    search = result.summary["mr"]
    assert (search["verdict"], search["copies"]) == ("solved", 1)
    assert [domain["range"] for domain in search["models"][0]["domains"]] == [
        ["A1-50"],
        ["A51-100"],
    ]
    for rows in (search["solutions"][0]["bodies"], search["rounds"]):
        assert {(row["model"], row["domain"], row["body"]) for row in rows} == {
            (0, 0, "m.pdb domain 1"),
            (0, 1, "m.pdb domain 2"),
        }
    # Distances within the chain do not depend on the origin, and show that the hinge has closed.
    found, true = (
        np.linalg.norm(x[:, None] - x, axis=2) for x in map(alphas, (result.placed, truth))
    )
    assert len(result.placed[0]) == 1
    assert np.abs(found - true).mean() < 0.6


@pytest.mark.parametrize(
    ("name", "reflections", "space_group"),
    [
        ("insulin_i23", "insulin_i23.mtz.gz", "I 21 3"),
        ("hse11", "hse11_XDS_ASCII.HKL.gz", "P 43 21 2"),
    ],
)
def test_real_unmerged_data_are_solved_in_one_run(data, tmp_path, name, reflections, space_group):
    known = gemmi.read_structure(str(data / "reflections" / f"{name}_model.pdb.gz"))
    model = saved(turned(known), tmp_path / "m.pdb")
    result = jfmerge.run(data / "reflections" / reflections, model=model, **UNREFINED)
    search = result.summary["mr"]
    assert (search["verdict"], search["copies"], search["in_place"]) == ("solved", 1, False)
    assert result.merged.space_group == search["space_group"] == space_group
    assert search["r_free"] < 0.4


def test_the_benchmark_gives_a_case_the_group_of_its_answer(files, model, tmp_path, monkeypatch):
    put(tmp_path / "case" / "data.mtz", (files / "data.mtz").read_bytes())
    saved(crystal(), tmp_path / "case" / "answer.pdb")
    for name in ("search_a.pdb", "search_b.pdb"):
        put(tmp_path / "case" / name, model.read_bytes())
    calls = dictate(monkeypatch, crystal())
    found = measure_searches([tmp_path], 1, None, "cpu")
    assert calls == [["P 41"]] * 4
    assert [job["name"] for job in found["jobs"]] == ["case search_a.pdb", "case search_b.pdb"]
    assert all(0 < job["seconds"]["search"] < job["seconds"]["total"] for job in found["jobs"])
    assert f"takes {found['median_one_copy_seconds']:.2f} s" in searches_text(found)
