"""`jfmerge refine`, and the stage `refine` after a search."""

import errno
import json
import re

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jfmerge
from jfmerge import InputError
from jfmerge.bench.memory import measure_memory
from jfmerge.errors import ResourceError, TooLargeError
from jfmerge.merging.free_flags import free_flags
from jfmerge.pipeline import refinement_results
from jfmerge.pipeline.merged_input import read_search_data
from jfmerge.pipeline.output.names import MAP_FILES, REFINED_FILES
from jfmerge.pipeline.settings import make_settings
from jfmerge.refinement import frame
from jfmerge.refinement import refine as refining
from jfmerge.simulation.molecules import make_molecule, turned, with_errors
from jfmerge.symmetry.crystal import Crystal
from tests.browser import LAPTOP, PAPER, PHONE
from tests.helpers import merge, mtz_columns, read_summary, warning_codes
from tests.mr.cases import alphas, crystal, dictate, molecule, read_mtz, saved
from tests.pipeline.soaks import (
    OTHER_INDEXING,
    campaign,
    flags_of,
    save_data,
    save_model,
    soak,
    sulfur,
)
from tests.pipeline.test_search_jobs import sweep_of
from tests.report.pages import assert_readable, linked_files, open_report, outputs_in, rows

QUICK = {"device": "cpu", "d_min": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("campaign") / "<i>.pdb")


@pytest.fixture(scope="module")
def data(model):
    return save_data(model.with_name("x1.mtz"), reindexed=True)


@pytest.fixture(scope="module")
def result(data, model):
    return jfmerge.refine(data, model, model.with_name("out"), export="maps", device="cpu")


def refined_files(folder):
    return {path.name for path in folder.iterdir()} & {*REFINED_FILES, *MAP_FILES}


def test_data_in_the_other_indexing_give_results_in_the_frame_of_the_model(result):
    summary, mtz = result.summary, read_mtz(result.output / "refined.mtz")
    refinement, columns = summary["refinement"], mtz_columns(mtz)
    assert (summary["mr"], summary["warnings"], result.placed) == (None, [], None)
    assert refinement["in_place"] and refinement["reindexing"] != "h,k,l"
    assert np.abs(alphas(result.refined) - alphas(campaign().model)).mean() < 0.3
    assert_array_equal(columns["FreeR_flag"], flags_of(mtz.make_miller_array()))
    f, f_calc = (columns[label][columns["FreeR_flag"] == 0] for label in ("F", "FC"))
    assert refinement["r_free"] == pytest.approx(abs(f - f_calc).sum() / f.sum(), abs=1e-3)
    assert refinement["r_free"] == pytest.approx(
        refinement["cycles"][refinement["kept_cycle"]]["r_free"], abs=1e-3
    )
    assert mtz.datasets[1].wavelength == 1.5
    positions = [np.array(blob["position"]) for blob in summary["blobs"][:2]]
    assert min(campaign().distance(each, soak().ligand) for each in positions) < 1.5
    peak = np.array(summary["anomalous_peaks"][0]["position"])
    assert campaign().distance(peak, sulfur()[None]) < 0.7


def test_the_maps_are_written_as_coot_opens_them(result):
    assert refined_files(result.output) == set(result.summary["refinement"]["files"])
    mtz = read_mtz(result.output / "refined.mtz")
    at = gemmi.Position(*result.summary["anomalous_peaks"][0]["position"])
    labels = ("FWT", "PHWT"), ("DELFWT", "PHDELWT"), ("FAN", "PHAN")
    for pair, name in zip(labels, MAP_FILES, strict=True):
        density = mtz.transform_f_phi_to_map(*pair, sample_rate=4)
        exported = gemmi.read_ccp4_map(str(result.output / name), setup=True).grid
        assert density.interpolate_value(at) > 3 * density.array.std()
        assert exported.interpolate_value(at) == pytest.approx(density.interpolate_value(at), 0.15)
    for name in REFINED_FILES[:2]:
        written = gemmi.read_structure(str(result.output / name))
        assert_allclose(alphas(written), alphas(result.refined), atol=1e-3)


def test_the_report_has_table_one_and_every_file_at_each_width(result, browser):
    refinement, columns = (
        result.summary["refinement"],
        mtz_columns(read_mtz(result.output / "refined.mtz")),
    )
    free = int((columns["FreeR_flag"][np.isfinite(columns["F"])] == 0).sum())
    for width in (PHONE, LAPTOP, PAPER):
        open_report(browser, result.output, width)
        assert re.fullmatch(r"x1\.mtz: good fit; .* Å; .*; jfmerge refine", browser.title)
        assert linked_files(browser) == outputs_in(result.output)
        table = rows(browser, ".one")
        assert table["Rfree"] == [f"{refinement['r_free']:.3f}"]
        assert table["Reflections, free set"] == [f"{free:,}"]
        waters = sum(each.residue.is_water() for each in result.refined[0].all())
        others = result.refined[0].count_atom_sites() - waters
        assert table["Waters"] + table["Atoms, without waters"] == [f"{waters:,}", f"{others:,}"]
        assert_readable(browser, width, "refinement")


def test_the_report_and_the_text_show_the_gist(result):
    page = (result.output / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("R by cycle", "<b>Blob 1</b>", "Anomalous p"))
    assert "&lt;i&gt;.pdb" in page and "<i>" not in page
    assert f"R_free {result.summary['refinement']['r_free']:.3f}" in str(result)
    record = json.loads((result.output / "job.json").read_text())
    assert record["kind"] == "refine" and set(record["seconds"]) <= set(record["stages"])


def test_a_rerun_resumes_and_leaves_no_file_of_the_run_before(data, model, tmp_path):
    first = jfmerge.refine(data, model, tmp_path, export="all", **QUICK)
    again = jfmerge.refine(data, model, tmp_path, **QUICK)
    assert (again.summary["resumed"], again.summary["kept"]) == (["refine"], {})
    assert refined_files(tmp_path) == set(REFINED_FILES)
    for key in ("blobs", "anomalous_peaks"):
        assert again.summary[key] == first.summary[key]
    assert again.summary["refinement"]["cycles"] == first.summary["refinement"]["cycles"]
    assert_allclose(alphas(jfmerge.load(tmp_path).refined), alphas(first.refined), atol=1e-3)
    campaign().model.make_mmcif_document().write_file(str(tmp_path / "refined.cif"))
    with pytest.raises(jfmerge.InputError, match=r"refined\.cif: it has been changed since job"):
        jfmerge.load(tmp_path)


@pytest.mark.parametrize("reindexed", [False, True])
def test_the_flags_of_a_reference_fall_on_its_reflections(data, tmp_path, reindexed):
    reference = save_data(tmp_path / "free.mtz", reindexed, ("flags", "mean"), salt=3)
    found = read_search_data(data, make_settings({"reference": reference}))
    assert (found.flags_from, found.notices) == ("reference", [])
    assert_array_equal(found.free_flag, flags_of(found.measured.hkl @ OTHER_INDEXING, 3))


def test_flags_alone_are_indexed_as_the_model_is(data, model, tmp_path):
    reference = save_data(tmp_path / "free.mtz", columns=["flags"], salt=3)
    result = jfmerge.refine(data, model, tmp_path, reference=reference, **QUICK)
    mtz = read_mtz(tmp_path / "refined.mtz")
    assert_array_equal(mtz_columns(mtz)["FreeR_flag"], flags_of(mtz.make_miller_array(), 3))
    assert result.summary["refinement"]["free_set"]["from"] == "reference"


def test_a_run_too_takes_flags_alone_to_be_indexed_as_the_model_is(model, tmp_path):
    reference, other = save_data(tmp_path / "f.mtz", columns=["flags"]), soak().structure.clone()
    turn = gemmi.Transform(gemmi.Mat33(OTHER_INDEXING.tolist()), gemmi.Vec3(0, 0, 0))
    other[0].transform_pos_and_adp(turn)
    result = merge(sweep_of(other, "P 41", d_min=4), tmp_path, model=model, reference=reference)
    mtz, refinement = read_mtz(tmp_path / "refined.mtz"), result.summary["refinement"]
    assert refinement["reindexing"] != "h,k,l" and refinement["free_set"]["from"] == "reference"
    assert_array_equal(mtz_columns(mtz)["FreeR_flag"] == 0, flags_of(mtz.make_miller_array()) == 0)


def test_new_flags_do_not_depend_on_the_axes_of_the_data(model, tmp_path):
    mtz = read_mtz(save_data(tmp_path / "a.mtz", columns=["mean"]))
    mtz.expand_to_p1()
    mtz.reindex(gemmi.Op("k,l,h"))
    mtz.write_to_file(str(tmp_path / "a.mtz"))
    jfmerge.refine(tmp_path / "a.mtz", model, tmp_path, **QUICK)
    mtz = read_mtz(tmp_path / "refined.mtz")
    expected, _ = free_flags(Crystal("P 41", mtz.cell.parameters), mtz.make_miller_array(), None)
    assert_array_equal(mtz_columns(mtz)["FreeR_flag"], expected)


def test_electrons_in_mmcif_are_refined_and_written_as_such(data, model, tmp_path):
    mtz = read_mtz(data)
    mtz.datasets[1].wavelength = 0.0251
    (tmp_path / "e.cif").write_text(gemmi.MtzToCif().write_cif_to_string(mtz))
    jfmerge.refine(tmp_path / "e.cif", model, tmp_path, **QUICK)
    for name in REFINED_FILES[:2]:
        text = (tmp_path / name).read_text()
        assert "ELECTRON CRYSTALLOGRAPHY" in text and "X-RAY" not in text


def test_r_free_from_new_flags_is_called_biased(model, tmp_path):
    data = save_data(tmp_path / "data.mtz", columns=["mean"])
    result = jfmerge.refine(data, model, **QUICK)
    assert "r_free_biased" in warning_codes(result) and "may be too low" in str(result)
    assert result.summary["anomalous_peaks"] == [] == result.summary["refinement"]["files"]


def test_a_wrong_model_gets_no_blobs(data, tmp_path, monkeypatch, capsys):
    wrong = make_molecule(40, seed=10)
    wrong.cell, wrong.spacegroup_hm = campaign().model.cell, "P 41"
    model = saved(wrong, tmp_path / "wrong.pdb")
    dictate(monkeypatch, wrong)
    misplaced = jfmerge.refine(data, model, tmp_path, device="cpu", d_min=3)
    assert misplaced.summary["refinement"]["fit"] == "none"
    dictate(monkeypatch, wrong, "not solved")
    monkeypatch.setenv("FORCE_COLOR", "1")
    unplaced = jfmerge.refine(data, model, tmp_path, device="cpu", progress=True)
    assert "Note: the model does not fit in place" in capsys.readouterr().err
    assert "does not fit in place under any indexing, so a search begins" in (
        (tmp_path / "jfmerge.log").read_text()
    )
    assert (unplaced.refined, refined_files(tmp_path)) == (None, set())
    for result in (misplaced, unplaced):
        assert "model_does_not_fit" in warning_codes(result)
        assert result.summary["blobs"] == []


@pytest.mark.parametrize(("verdict", "in_place"), [("solved", False), ("not solved", True)])
def test_a_model_with_half_of_its_mates_right_is_not_trusted(
    tmp_path, monkeypatch, verdict, in_place
):
    shifted = campaign().model.clone()
    shift = gemmi.Vec3(shifted.cell.a / 2, 0, 0)
    shifted[0].transform_pos_and_adp(gemmi.Transform(gemmi.Mat33(), shift))
    monkeypatch.setattr(frame, "FITS", 0.2)
    monkeypatch.setattr(frame._Trial, "fits_every_class", lambda _: True)
    dictate(monkeypatch, campaign().model, verdict)
    data = save_data(tmp_path / "data.mtz")
    result = jfmerge.refine(data, saved(shifted, tmp_path / "m.pdb"), tmp_path, **QUICK)
    refinement = result.summary["refinement"]
    assert "fits in place only moderately" in (tmp_path / "jfmerge.log").read_text()
    assert (refinement["in_place"], refinement["fit"] == "good") == (in_place, not in_place)


@pytest.mark.parametrize(
    ("residue", "cause"), [("LIG", "LIG, which the model does not"), ("ALA", "held .*A/ALA")]
)
def test_restraints_that_match_nothing_are_reported(data, model, tmp_path, residue, cause):
    atoms = "".join(f"_chem_comp_atom.{x}\n" for x in ("comp_id", "atom_id", "type_symbol"))
    items = "comp_id", "atom_id_1", "atom_id_2", "type", "value_dist", "value_dist_esd"
    bonds = "".join(f"_chem_comp_bond.{x}\n" for x in items)
    (path := tmp_path / "own.cif").write_text(
        f"data_comp_{residue}\nloop_\n{atoms}{residue} X1 C\n{residue} X2 C\n"
        f"loop_\n{bonds}{residue} X1 X2 single 1.5 0.02\n"
    )
    (warning,) = jfmerge.refine(data, model, restraints=path, **QUICK).summary["warnings"]
    assert warning["code"] == "restraints_unused" and re.search(cause, warning["message"])


def test_a_poor_model_that_no_search_finds_still_shows_the_anomalous_site(
    data, tmp_path, monkeypatch
):
    poor = with_errors(campaign().model, 1.0)
    calls = dictate(monkeypatch, poor, "not solved")
    summary = jfmerge.refine(data, saved(poor, tmp_path / "m.pdb"), device="cpu", d_min=3).summary
    assert len(calls) == 1 and summary["refinement"]["fit"] != "good"
    peak = np.array(summary["anomalous_peaks"][0]["position"])
    assert campaign().distance(peak, sulfur()[None]) < 1.5


def test_a_run_refines_its_solution_and_keeps_the_rest_if_that_fails(tmp_path, monkeypatch):
    sweep = sweep_of(crystal(), "P 41", d_min=4)
    model, output = saved(turned(molecule()), tmp_path / "model.pdb"), tmp_path / "out"

    def placed():
        return [(output / name).read_bytes() for name in ("merged.mtz", "placed.cif", "phased.mtz")]

    def refuse(*_, **__):
        raise TooLargeError("a grid of 9 TiB")

    dictate(monkeypatch, crystal())
    with monkeypatch.context() as patch:
        patch.setattr(refining, "refine", refuse)
        failed = merge(sweep, output, model=model)
    assert {"code": "refinement_failed", "message": "a grid of 9 TiB"} in failed.summary["warnings"]
    assert (failed.refined, refined_files(output)) == (None, set())
    unrefined = placed()

    first, again = (merge(sweep, output, model=model) for _ in range(2))
    assert (placed(), refined_files(output)) == (unrefined, set(REFINED_FILES))
    assert first.summary["refinement"]["r_work"] < 0.2
    assert "refine" in again.summary["resumed"] and "refine" not in first.summary["resumed"]
    for key in ("refinement", "blobs", "warnings"):
        assert read_summary(output)[key] == first.summary[key]
    assert_allclose(alphas(again.refined), alphas(first.refined), atol=1e-3)
    assert merge(sweep, output, model=model, refine=False).summary["refinement"] is None
    assert (placed(), refined_files(output)) == (unrefined, set())


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_error_in_writing_costs_only_the_refinement(data, tmp_path, monkeypatch, is_merged):
    truth = campaign().model if is_merged else crystal()
    model, output = saved(turned(truth), tmp_path / "m.pdb"), tmp_path / "out"
    dictate(monkeypatch, truth)

    def run(error):
        def refuse(*_):
            raise error

        monkeypatch.setattr(refinement_results, "write_refined_mtz", refuse)
        if is_merged:
            return jfmerge.place(data, model, output, **QUICK)
        return merge(sweep_of(truth, "P 41", d_min=4), output, model=model)

    result = run(ValueError("no such column"))
    assert "refinement_failed" in warning_codes(result) and (output / "placed.cif").exists()
    assert (result.summary["refinement"], refined_files(output)) == (None, set())
    with pytest.raises(ResourceError, match=r"cannot write to .*out: No space"):
        run(OSError(errno.ENOSPC, "full"))


def test_no_step_of_a_refinement_takes_more_than_it_declares(device, data, model):
    found = measure_memory(data, {"device": device.name, "d_min": 3}, model)
    assert {"fit_in_place", "read_maps"} < {step["step"] for step in found}
    assert [step for step in found if step["least_ratio"] < 1] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"d_min": "cc_half=0.5"}, "must be a number"),
        ({"export": "shelx"}, "only maps"),
        ({"refine": False}, "refine"),
        ({"restraints": "none.cif"}, "none.cif"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(data, model, options, cause):
    with pytest.raises(InputError, match=cause):
        jfmerge.refine(data, model, device="cpu", **options)
