"""Jobs of several crystal forms, from the sweeps to the files."""

from functools import cache

import gemmi
import numpy as np
import pytest

import jfmerge
from jfmerge.bench.wedges import reindexed, structure_change
from jfmerge.errors import InputError
from jfmerge.pipeline.result import read_result
from jfmerge.scaling import symmetry_trials
from jfmerge.scaling.scaling_model import ScalingModel
from tests.helpers import against_truth, altered, assert_agree, merge, mtz_columns, warning_codes
from tests.symmetry.crystals import automatic, wedge

CELL = (45.0, 45.0, 52.0, 90.0, 90.0, 90.0)
OTHER_CELL = (45.0, 45.0, 61.0, 90.0, 90.0, 90.0)
SOAKED = structure_change(0.12)
TURN = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]], np.int32)


@cache
def crystal(seed, cell=CELL, frames=20, **changes):
    return wedge("P 41", cell, seed=seed, frames=frames, **changes)


def sweep(seed, *args, **changes):
    return crystal(seed, *args, **changes).summed_fulls()


def forms_of(result):
    return [form["sweeps"] for form in result.summary["crystal_forms"]]


def intensities(path):
    columns = mtz_columns(mtz := gemmi.read_mtz_file(str(path)))
    return dict(zip(map(tuple, mtz.make_miller_array()), columns["IMEAN"], strict=True))


@pytest.fixture(scope="module")
def mixed():
    """Native and soaked wedges in opposite indexings, a thin foreign one and an odd cell."""
    soaked = [reindexed(sweep(n, structure_change=SOAKED), TURN) for n in (4, 5)]
    foreign, odd = sweep(6, frames=8, structure_seed=1), sweep(7, OTHER_CELL, frames=6)
    return [soaked[0], sweep(1), foreign, sweep(2), soaked[1], odd, sweep(3)]


@pytest.fixture(scope="module")
def parted(mixed, tmp_path_factory):
    return automatic(mixed, tmp_path_factory.mktemp("forms"))


def test_forms_and_strays_are_named(parted):
    summary = parted.summary
    assert forms_of(parted) == [[2, 4, 7], [1, 5]]
    assert [form["file"] for form in summary["crystal_forms"]] == ["merged.mtz", "merged_form2.mtz"]
    assert summary["crystal_forms"][1]["r_iso"] == pytest.approx(0.12, abs=0.025)
    foreign, odd = summary["strays"]
    assert (foreign["sweep"], odd["sweep"]) == (3, 6)
    assert foreign["correlation"] < 0.4
    assert "61.00" in odd["reason"]
    assert {"several_crystal_forms", "stray_sweeps"} <= warning_codes(parted)
    assert summary["verdict"]["word"] == "caution"
    assert [each["form"] for each in summary["sweeps"]] == [2, 1, None, 1, 2, None, 1]
    assert summary["data_sets"][0]["sweeps"] == [2, 4, 7]
    for each in summary["sweeps"]:
        if each["form"]:
            assert each["correlation"] > 0.99 and 0.01 < each["r_meas"] < 0.1


def test_each_form_is_merged_as_if_alone(mixed, parted):
    alone = automatic([mixed[n] for n in (1, 3, 6)])
    assert parted.merged.cell == alone.merged.cell
    assert against_truth(crystal(1), parted).r == pytest.approx(
        against_truth(crystal(1), alone).r, rel=0.02
    )
    excluded = automatic(mixed, exclude="1: 3:, 5:,6:")
    assert forms_of(excluded) == [[2, 4, 7]]
    assert not warning_codes(excluded) - warning_codes(alone)
    assert_agree(excluded, parted)


def test_related_forms_are_indexed_alike(parted):
    ours, theirs = (intensities(parted.output / x) for x in ("merged.mtz", "merged_form2.mtz"))
    common = ours.keys() & theirs.keys()
    assert np.corrcoef([ours[x] for x in common], [theirs[x] for x in common])[0, 1] > 0.9


def test_the_report_and_the_store_have_the_correlations(parted):
    page = (parted.output / "report.html").read_text()
    assert "Tree and correlation matrix" in page and "Sweeps 2 and 4: 0.99" in page
    stored = read_result(parted.output, parted.summary["job"])
    for each in (parted, stored):
        assert [(x.file, x.form) for x in each.data_sets] == [
            ("merged.mtz", 1),
            ("merged_form2.mtz", 2),
        ]
        main, other = (form["sweeps"] for form in each.summary["crystal_forms"])
        assert set(each.observations.sweep) == set(main)
        assert set(each.frames.rejection[np.isin(each.frames.sweep, other)]) == {
            "other_crystal_form"
        }
        assert len(each.data_sets[1]) == each.data_sets[1].summary["overall"]["unique"]
    assert stored._repr_html_() == parted._repr_html_()


def test_a_rerun_keeps_the_forms_and_one_form_removes_the_second_file(mixed, tmp_path):
    related = [mixed[n] for n in (0, 1, 3, 4, 6)]
    first, again = (automatic(related, tmp_path) for _ in range(2))
    assert "merge" in again.summary["resumed"]
    assert again.summary["crystal_forms"] == first.summary["crystal_forms"]
    one = automatic(related, tmp_path, crystal_forms="one")
    assert forms_of(one) == [[1, 2, 3, 4, 5]]
    assert "mixed_crystal_forms" in one.summary["verdict"]["harms"]
    assert not (tmp_path / "merged_form2.mtz").exists()


def test_two_sweeps_that_disagree_are_two_forms(device):
    result = automatic([sweep(1), sweep(2, structure_seed=1)], device=device)
    assert sorted(forms_of(result)) == [[1], [2]]


def test_a_copy_stays_with_its_original(mixed):
    result = automatic(
        [*(mixed[n] for n in (1, 3, 6, 0, 4)), altered(mixed[4], sweep={"name": "b"})]
    )
    assert forms_of(result) == [[1, 2, 3], [4, 5, 6]]
    assert "identical_inputs" in {x["code"] for x in result.summary["crystal_forms"][1]["warnings"]}


def test_the_main_form_is_the_one_that_suits_the_given_cell():
    sweeps = [sweep(1), sweep(2), sweep(7, OTHER_CELL)]
    assert forms_of(automatic(sweeps, cell=OTHER_CELL)) == [[3], [1, 2]]
    with pytest.raises(InputError, match="cells disagree"):
        automatic(sweeps, crystal_forms="one")
    with pytest.raises(InputError, match=r"none is 9\.00"):
        automatic(sweeps, cell="9 9 9 90 90 90")


@pytest.mark.parametrize("fault", ["no signal", "cannot be merged"])
def test_a_large_useless_sweep_of_another_cell_is_a_stray(fault):
    odd = sweep(7, OTHER_CELL, frames=90)
    noise = odd.rows["sigma"] * np.random.default_rng(0).normal(size=len(odd))
    odd = altered(odd, intensity=noise if fault == "no signal" else noise * np.nan)
    result = automatic([odd, sweep(1), sweep(2)])
    assert forms_of(result) == [[2, 3]]
    assert fault in result.summary["strays"][0]["reason"]


def test_the_main_form_is_the_one_that_agrees_with_the_reference(tmp_path):
    other = sweep(3, structure_seed=1)
    automatic(sweep(4, frames=60, structure_seed=1), tmp_path)
    result = automatic([sweep(1), sweep(2), other], reference=tmp_path / "merged.mtz")
    assert forms_of(result) == [[3], [1, 2]]


def test_an_excluded_sweep_of_electrons_changes_nothing(mixed):
    electrons = altered(sweep(8), sweep={"wavelength": 0.025, "geometry": None})
    result = automatic([*(mixed[n] for n in (1, 3, 6, 0, 4)), electrons], exclude="6:")
    assert forms_of(result) == [[1, 2, 3], [4, 5]]


def test_a_further_form_takes_a_name_only_at_its_wavelength():
    at = [(1, CELL, 0.98), (2, CELL, 0.95), (7, OTHER_CELL, 1.2)]
    sweeps = [sweep(n, cell, wavelength=wavelength) for n, cell, wavelength in at]
    further = automatic(sweeps, name="xt/peak,remote").summary["crystal_forms"][1]
    names = further["data_sets"][0]["names"]
    assert (names["crystal"], names["data_set"]) == ("xt_form2", "w1")


def test_delta_cc_half_is_the_change_without_the_sweep():
    sweeps = [sweep(n, frames=180, photons=6.0 if n else 30.0, d_min=3.5) for n in range(3)]

    def cc_half(result):
        return np.mean([shell["cc_half"] for shell in result.summary["shells"]])

    result = merge(sweeps, corrections="scale")
    without = merge(sweeps, corrections="scale", exclude="1:")
    deltas = [each["delta_cc_half"] for each in result.summary["sweeps"]]
    assert deltas[0] > 3 * max(deltas[1:]) > 0
    assert 0.2 < deltas[0] / (cc_half(result) - cc_half(without)) < 1.2


def test_one_sweep_is_one_form():
    (form,) = (summary := automatic(sweep(1)).summary)["crystal_forms"]
    assert (form["sweeps"], form["statistics"], summary["strays"]) == ([1], summary["overall"], [])


@pytest.mark.parametrize("exclude", ["3: 10-20", "9:"])
def test_an_unclear_exclusion_is_refused(exclude):
    with pytest.raises(InputError, match="cannot exclude"):
        jfmerge.run([sweep(1), sweep(2), sweep(3)], exclude=exclude)


@pytest.mark.parametrize("last", ["foreign_4", "odd_cell"])
def test_the_odd_one_of_four_files_is_left_out(data, last):
    files = [data / "faults" / f"{x}.HKL.gz" for x in ("foreign_1", "foreign_2", "foreign_3", last)]
    result = automatic(files)
    assert forms_of(result) == [[1, 2, 3], [4]]
    assert last in result.summary["warnings"][0]["message"]
    assert_agree(result, automatic(files[:3]))


@pytest.mark.parametrize("soaked", [0, 5])
def test_many_sweeps_are_indexed_and_parted_before_they_are_scaled(soaked, monkeypatch):
    monkeypatch.setattr(symmetry_trials, "_MANY_SWEEPS", 6)
    fits, fit = [], ScalingModel.fit_corrections
    monkeypatch.setattr(ScalingModel, "fit_corrections", lambda model: fits.append(fit(model)))
    sweeps = [sweep(n) for n in range(6)]
    sweeps += [sweep(n, structure_change=SOAKED) for n in range(10, 10 + soaked)]
    result = automatic([reindexed(x, TURN) if n % 3 == 1 else x for n, x in enumerate(sweeps)])
    assert forms_of(result) == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11]][: 1 + bool(soaked)]
    assert len(fits) == len(forms_of(result))
    assert "sweeps_reindexed" in warning_codes(result)
    assert against_truth(crystal(0), result).r < 0.04
