"""What the report's diagnoses and its Wilson B claim, and of which wavelength."""

from copy import deepcopy

import pytest

from jfmerge.report.diagnoses import diagnosis_table
from jfmerge.report.statistics import table_one
from tests.helpers import altered, clean, merge

SWEEP = {"oscillation": 1.0, "d_min": 2.8}


@pytest.fixture(scope="module")
def peak():
    return clean(**SWEEP, frames=120, wilson_b=20.0, anomalous=0.06).summed_fulls()


@pytest.fixture(scope="module")
def summary(peak):
    """A sweep with a B of 20 Å² and anomalous signal, and a short one with 40 Å² and none."""
    remote = clean(**SWEEP, frames=15, wilson_b=40.0, anomalous=0.0, seed=1).summed_fulls()
    return merge([peak, altered(remote, sweep={"wavelength": 0.9, "geometry": None})]).summary


def diagnoses(summary):
    return {row.cells[0]: (row.css_class, row.cells[1]) for row in diagnosis_table(summary).rows}


def wilson_b(summary):
    table = table_one(summary, summary["data_sets"][0], "")
    return next(row.cells[1] for row in table.rows if "Wilson" in row.cells[0]), table.notes


def test_diagnoses_and_warnings_name_their_wavelength(summary):
    first, second = f"{summary['wavelength']:.5f} Å, merged.mtz", "0.90000 Å, merged_w2.mtz"
    found, said = diagnoses(summary), {x["code"]: x["message"] for x in summary["warnings"]}
    for name, subject in (
        ("Twinning", first),
        ("Anomalous signal", first),
        ("Completeness", second),
    ):
        assert found[name][1].endswith(f"({subject})")
    assert said["low_completeness"].startswith(f"at {second}: only")
    assert said["anomalous_signal"].startswith(f"at {first}: ")


def test_the_wilson_b_of_two_wavelengths_comes_with_that_of_the_first_alone(summary, peak):
    text, (note, *_) = wilson_b(summary)
    assert text.endswith("at the wavelengths' mean B)")
    alone = merge(peak).summary["diagnoses"]["wilson"]["slope_b"]
    assert summary["diagnoses"]["wilson"]["slope_b"] > alone + 8
    assert float(note.split("and was ")[1].split()[0]) == pytest.approx(alone, abs=0.5)


def test_a_small_molecule_gets_the_plain_slope_or_the_right_reason(summary):
    summary = deepcopy(summary) | {"cell": [5.5, 8.2, 12.1, 90, 90, 90], "space_group": "P 2 2 2"}
    del summary["data_sets"][1:]
    summary["diagnoses"]["wilson"] |= {"b": 1.4, "slope_b": 2.6}
    assert wilson_b(summary)[0] == "2.6 (plain slope)"
    assert diagnoses(summary)["Wilson B"][1] == "2.6 Å² from the plain slope"
    for inverse_d2, reason in (([1.2, 2.7], "too few resolution shells"), ([0.04], "beyond 4.5 Å")):
        summary["diagnoses"]["wilson"] |= {"b": None, "slope_b": None, "inverse_d2": inverse_d2}
        assert diagnoses(summary)["Wilson B"][1].endswith(reason)


@pytest.mark.parametrize("kept", [True, False])
def test_only_a_decay_that_was_kept_gets_a_tick(summary, kept):
    summary = deepcopy(summary)
    summary["corrections"]["terms"]["decay"]["kept"] = kept
    look, text = diagnoses(summary)["Radiation damage"]
    assert (look, "B changes" in text) == ("clear" if kept else "unknown", kept)


@pytest.mark.parametrize(
    ("name", "key", "figures"),
    [
        ("Twinning", "twinning", {"mean_l": 0.40}),
        ("Translational symmetry", "translational_symmetry", {"p_value": 0.001}),
        ("Anisotropy", "anisotropy", {"delta_b": 30.0, "chi_squared": 10.0}),
        ("Ice", "ice", {"searched": False}),
    ],
)
def test_a_fault_that_was_not_ruled_out_gets_no_tick(summary, name, key, figures):
    summary = deepcopy(summary)
    assert diagnoses(summary)[name][0] == "clear"
    summary["diagnoses"][key] |= figures
    assert diagnoses(summary)[name][0] == "unknown"
