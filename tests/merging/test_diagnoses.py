"""Whole jobs: clean sweeps raise no warning, and each defect raises its own."""

import numpy as np
import pytest

from jfmerge.merging.diagnoses import find_damage, overall_verdict
from jfmerge.scaling import scaling_model
from tests.helpers import TRICLINIC, altered, clean, merge, warning_codes
from tests.simulation.sweeps import small

TRIGONAL = {"space_group": "P 31", "cell": (45.0, 45.0, 50.0, 90.0, 90.0, 120.0)}
SHORT = {"frames": 180, "oscillation": 1.0, "d_min": 2.6}
AUTO = {"space_group": "auto", "d_min": "auto"}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"photons": 30.0, "seed": 1},
        TRIGONAL | {"seed": 2, "structure_seed": 2},
        TRICLINIC | {"frames": 360, "d_min": 3.2, "photons": 300.0, "seed": 3},
    ],
)
def test_a_clean_sweep_with_the_usual_errors_raises_no_warning(changes):
    summary = merge(small(anomalous=0.0, **SHORT | changes).reflections, **AUTO).summary
    assert summary["warnings"] == []
    assert summary["verdict"]["word"] == "good"
    assert not any(one and one["found"] for one in summary["diagnoses"].values())


@pytest.mark.parametrize(
    ("code", "changes", "word"),
    [
        ("anisotropy", {"anisotropy": 40.0}, "caution"),
        ("translational_symmetry", TRIGONAL | {"pseudo_translation_strength": 0.7}, "caution"),
        ("ice_rings", {"ice_rings": 2.0}, "caution"),
        ("radiation_damage", {"damage_b": 10.0}, "caution"),
        ("low_completeness", {"frames": 20}, "caution"),
        ("wilson_b", {"wilson_b": 220.0, "photons": 1e6}, "caution"),
        ("anomalous_signal", {"anomalous": 0.04}, "good"),
    ],
)
def test_each_defect_raises_its_own_warning(code, changes, word):
    result = merge(clean(**SHORT | changes).reflections)
    assert warning_codes(result) == {code}
    assert result.summary["verdict"]["word"] == word


def test_a_twin_is_told_with_its_law_and_fraction():
    twin = clean(**SHORT | TRIGONAL, twin_fraction=0.25, twin_operator="-h,-k,l")
    result = merge(twin.reflections, **AUTO)
    assert warning_codes(result) == {"twinning"}
    assert "the twin law -h,-k,l gives 0.2" in result.summary["warnings"][0]["message"]
    twinning = result.summary["diagnoses"]["twinning"]
    assert twinning["fraction"] == pytest.approx(0.25, abs=0.08)
    assert len(twinning["operators"]) == 3


def test_a_twin_merged_across_its_law_is_told_to_doubt_the_space_group():
    square = {"space_group": "P 41", "cell": (60.0, 60.0, 50.0, 90.0, 90.0, 90.0)}
    twin = clean(**SHORT | square, twin_fraction=0.5)
    [warning] = merge(twin.reflections, space_group="P4122").summary["warnings"]
    assert "the space group may be too high" in warning["message"]


def test_the_damaged_sweep_is_named_with_its_rise_in_b():
    sweeps = [clean(**SHORT, seed=n, damage_b=b).reflections for n, b in enumerate([0.0, 8.0])]
    damage = merge(sweeps).summary["diagnoses"]["radiation_damage"]
    assert damage["damaged_sweeps"] == [2]
    assert damage["b_rise"] == pytest.approx(8, abs=0.7)


def test_an_indexing_that_changes_within_a_sweep_is_doubted():
    fulls = clean(**SHORT | TRIGONAL | {"frames": 360}).summed_fulls()
    h, k, sign = fulls.rows["h"], fulls.rows["k"], np.where(fulls.rows["frame"] < 180, 1, -1)
    result = merge(altered(fulls, h=sign * h, k=sign * k, sweep={"geometry": None}))
    assert "indexing_ambiguity" in warning_codes(result)
    assert result.summary["diagnoses"]["indexing_ambiguity"]["suspects"] == ["-h,-k,l"]
    assert result.summary["verdict"]["word"] == "poor"


def test_crystals_that_differ_are_not_blamed_on_their_indexing():
    wedges = [
        clean(**SHORT | TRIGONAL | {"frames": 20}, seed=n, variant_seed=n, structure_change=0.05)
        for n in range(6)
    ]
    codes = warning_codes(merge([one.summed_fulls() for one in wedges], corrections="scale"))
    assert "low_isa" in codes
    assert "indexing_ambiguity" not in codes


def test_a_fit_that_runs_out_of_rounds_says_so(monkeypatch):
    monkeypatch.setattr(scaling_model, "_MAX_ROUNDS", 1)
    result = merge(clean(**SHORT).reflections)
    assert warning_codes(result) == {"not_converged"}
    assert result.summary["diagnoses"]["convergence"]["found"]


def test_the_verdict_puts_the_worst_first_and_distrusts_a_code_that_it_does_not_know():
    verdict = overall_verdict(["weak_frames", "twinning", "low_isa", "twinning"])
    assert (verdict.word, verdict.harms) == ("poor", ["low_isa", "twinning"])
    assert verdict.informs == ["weak_frames"]
    assert verdict.sentence.endswith("strong equivalents that disagree and twinning.")
    assert overall_verdict(["something_new"]).word == "caution"


def test_damage_is_the_rise_of_a_line_through_the_used_frames_of_each_sweep():
    b, used = np.random.default_rng(0).normal(size=40), np.arange(40) % 7 != 0
    b[10:30] += np.arange(20)
    used[30:] = False
    frames = 10 + np.flatnonzero(used[10:30])
    damage = find_damage(b, used, [0, 2, 10, 30, 40], d_min=2.0)
    assert damage.b_rise == pytest.approx(np.polyfit(frames, b[frames], 1)[0] * np.ptp(frames))
    assert (damage.sweep, damage.damaged_sweeps) == (3, [3])
    assert find_damage(b, used & False, [0, 40], d_min=2.0).b_rise == 0
