"""What a merge prints."""

import re
from copy import deepcopy

import pytest

import jfmerge
from jfmerge.report.symmetry_text import operator_verdict
from jfmerge.report.text import summary_text
from tests.helpers import altered
from tests.simulation.sweeps import small


@pytest.fixture(scope="module")
def summary():
    sweep = small(frames=120, d_min=4.0).reflections
    labelled = altered(sweep, sweep={"space_group": "P 4"})
    return jfmerge.run(labelled, device="cpu", corrections="none").summary


def test_it_opens_with_the_operators_and_shows_the_groups_that_fit(summary):
    lines, operators = summary_text(summary).splitlines(), summary["symmetry"]["operators"]
    assert lines[0] == "Symmetry operators of the lattice (4/mmm)"
    for line, score in zip(lines[2:9], operators, strict=True):
        operator, _, _, correlation, _, verdict = line.split(maxsplit=5)
        assert (operator, correlation) == (score["operator"], f"{score['correlation']:.2f}")
        assert verdict == ("identity" if operator == "h,k,l" else "in the group")
    for start in ("Space group ", "Note (space_group_changed): "):
        (line,) = (each for each in lines if each.startswith(start))
        assert "P 41 21 2" in line and "P 43 21 2" in line


@pytest.mark.parametrize(
    ("in_group", "agreement", "error", "verdict"),
    [
        (True, 0.4, 0.2, "in the group"),
        (True, 0.05, 0.04, "in the group, but the CC is low"),
        (False, 0.3, 0.1, "not in the group"),
        (False, 0.92, 0.01, "not in the group, but correlated"),
        (False, None, None, "not in the group; too few pairs to test"),
    ],
)
def test_an_operators_verdict_allows_for_its_error(in_group, agreement, error, verdict):
    score = {"order": 2, "in_group": in_group, "agreement": agreement, "error": error}
    assert operator_verdict(score) == verdict


@pytest.mark.parametrize("found", [False, True])
def test_anomalous_signal_brings_r_meas_with_the_mates_apart(summary, found):
    diagnoses = summary["diagnoses"] | {"anomalous_signal": {"found": found}}
    text = summary_text(summary | {"diagnoses": diagnoses})
    headings, overall = re.search(r"^(d_max.*?)$.*?^-+\n(.*?)$", text, re.S | re.M).groups()
    cells = dict(zip(headings.split(), overall.split(), strict=True))
    assert cells["R_meas"] == f"{summary['overall']['r_meas']:.3f}"
    assert cells.get("R_meas+-") == (f"{summary['overall']['r_meas_anom']:.3f}" if found else None)


def test_a_figure_from_few_pairs_is_marked_and_stays_in_its_column(summary):
    summary = deepcopy(summary)
    summary["diagnoses"]["anomalous_signal"]["found"] = True
    last = summary["data_sets"][0]["shells"][-1]
    last |= {"cc_anom": 0.74, "cc_anom_pairs": 3, "r_meas_anom": 0.123, "r_meas_anom_pairs": 7}
    text = summary_text(summary)
    row, overall, note = re.search(r"(.*)\n-+\n(.*)\n(.*)", text).groups()
    assert re.findall(r"\S+†", row) == ["0.123†", "0.740†"]
    assert row.rindex(".") == overall.rindex(".")
    assert note.startswith("† From fewer than 20 pairs")
