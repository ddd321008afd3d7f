"""What decides beyond the LLG and the TFZ: morphing, unexplained density and lattice contacts."""

from dataclasses import replace

import gemmi
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import jfmerge
from jfmerge.bench.placement import judge_case
from jfmerge.bench.search_cases import cases_in, write_case
from jfmerge.compute.blocks import LocalBlocks
from jfmerge.mr.completeness import Unexplained, is_connected
from jfmerge.mr.contents import Contents
from jfmerge.mr.context import TaskRunner
from jfmerge.mr.data import normalise, target_of
from jfmerge.mr.equivalence import are_same_solution
from jfmerge.mr.molecule import molecule_of
from jfmerge.mr.morphing import cross_validated
from jfmerge.mr.rigid_body import refine_candidate
from jfmerge.mr.rounds import Rounds
from jfmerge.mr.scorer import poses_of
from jfmerge.mr.search import search
from jfmerge.mr.solutions import CopyScores, Evidence, PartialSolution, Problem, TrialPlacement
from jfmerge.mr.weak_placements import withdraw_if_weak
from jfmerge.simulation.molecules import coordinates, make_crystal, measure, moved_to
from jfmerge.simulation.search_problems import make_problem
from tests.mr.crystals import (
    assert_solved,
    body_of,
    crystal_and_data,
    model_of,
    molecule,
    search_for,
)

GROUP = "P 1 21 1"


def problem_of(data, model, device="cpu"):
    """Returns the problem, and the solution with the model where its file has it."""
    normalised, own = normalise(data), molecule_of(body_of(model))
    target = target_of(normalised, [gemmi.SpaceGroup(GROUP)], 10**6)
    density = 0.5 / own.scattering
    problem = Problem(
        device=device, crystal=normalised.crystal, target=target, molecules=(own,), density=density
    )
    poses = poses_of(own.axes, own.centre)
    return problem, PartialSolution(space_group=GROUP, bodies=(0,), poses=poses, density=density)


def test_morphing_raises_the_free_llg_of_a_right_placement_only(device):
    crystal, data = crystal_and_data(GROUP, solvent=0.5)
    xyz = coordinates(crystal)
    problem, at_home = problem_of(
        data, moved_to(crystal, xyz + np.sin(xyz[:, [1, 2, 0]] / 4)), device.name
    )
    turn = Rotation.from_euler("x", 70, degrees=True).as_matrix()
    away = poses_of(turn @ at_home.poses[0, :9].reshape(3, 3), at_home.poses[0, 9:])
    runner = TaskRunner(problem, LocalBlocks, 1)
    trial = TrialPlacement(replace(at_home, bodies=(), poses=at_home.poses[:0]), 0, 0)
    rigid = runner.run(refine_candidate, [(trial, x[0], 0) for x in (at_home.poses, away)])
    right, wrong = cross_validated(runner, [(each, [0]) for each in rigid])
    assert right.free_gain > 2 * right.llg > 0
    assert wrong.free_gain < 10


@pytest.mark.parametrize(
    ("group", "llg", "free", "peak", "stands"),
    [
        (GROUP, 40, 65, None, False),
        (GROUP, 40, 90, None, True),
        (GROUP, 40, 65, 9.0, True),
        (GROUP, 150, 65, None, True),
        ("P 1", 120, 120, None, False),
        ("P 1", 120, 170, None, True),
    ],
)
def test_a_solution_that_only_just_passed_is_withdrawn(group, llg, free, peak, stands):
    crystal, data = crystal_and_data(group, solvent=0.5)
    problem, best = problem_of(data, crystal)
    scores, evidence = (CopyScores(llg, 6.0, 0.0, 0.0, True),), Evidence(free, peak)
    best = replace(best, llg=llg, rmsd=np.ones(1), scores=scores, evidence=evidence)
    rounds = Rounds(TaskRunner(problem, LocalBlocks, 1), None, None, [GROUP], [], best)
    withdraw_if_weak(rounds)
    assert bool(rounds.best.bodies) == stands
    assert [each.solution for each in rounds.rejected] == [best] * (not stands)


def test_symmetry_mates_and_other_origins_are_the_same_solution():
    crystal, data = crystal_and_data(GROUP, solvent=0.5)
    problem, one = problem_of(data, crystal)
    turn, centre = one.poses[0, :9].reshape(3, 3), one.poses[0, 9:]

    def is_same(mate, fractions):
        moved = poses_of(mate @ turn, mate @ centre + problem.cartesian(np.array([fractions]))[0])
        return are_same_solution(problem, one, replace(one, poses=moved))

    assert is_same(np.diag([-1, 1, -1]), (0, 0.5, 1)) and is_same(np.eye(3), (0.5, 0.23, 0))
    assert not is_same(np.eye(3), (0.25, 0, 0)) and not is_same(np.diag([1, -1, -1]), (0, 0, 0))


def test_molecules_in_separate_layers_are_no_lattice():
    crystal, data = crystal_and_data(GROUP, solvent=0.5)
    assert is_connected(*problem_of(data, crystal))
    wide = crystal.clone()
    wide.cell = gemmi.UnitCell(3 * crystal.cell.a, *crystal.cell.parameters[1:])
    assert not is_connected(*problem_of(measure(wide, 4.0), wide))


def test_a_crystal_with_much_solvent_is_complete_with_one_copy():
    crystal, data = crystal_and_data(GROUP, solvent=0.78)
    outcome = search_for(data, [model_of()])
    assert_solved(outcome, [model_of()], crystal, 1)
    assert outcome.content[0].probability < 0.1
    assert outcome.unexplained < 0.1 * molecule_of(body_of(model_of())).volume


def test_a_molecule_without_a_model_is_seen_as_unexplained_density(device):
    crystal = make_crystal([molecule(1, 70), molecule(0)], GROUP, solvent=0.6)
    outcome = search_for(measure(crystal, 2.3), [model_of(1, 70, 0.2)], device.name, copies=1)
    missing = molecule_of(body_of(molecule(0))).volume
    assert 0.3 * missing < outcome.unexplained < 1.5 * missing
    assert "density that no copy explains" in outcome.reason


def test_density_that_pruned_residues_account_for_is_no_missing_copy(monkeypatch):
    def as_if_pruned(rounds, usual=Rounds.inspection):
        kept = [np.arange(len(own)) >= share * len(own) for own in usual(rounds).kept]
        return replace(usual(rounds), kept=kept, unexplained=Unexplained(volume, True))

    _, data = crystal_and_data(GROUP, seeds=(1, 1), residues=70)
    volume = 0.4 * molecule_of(body_of(molecule(1, 70))).volume
    monkeypatch.setattr(Rounds, "inspection", as_if_pruned)
    monkeypatch.setattr(Contents, "has_room", lambda _, bodies: len(bodies) <= 2)
    for share, doubts in ((0, ("unexplained_density",)), (0.15, ())):  # noqa: B007
        assert search_for(data, [model_of(1, 70)], groups=[GROUP]).doubts == doubts


def test_another_true_copy_is_no_rival():
    _, data = crystal_and_data(GROUP, seeds=(1, 1), residues=70)
    outcome = search_for(data, [model_of(1, 70)], groups=[GROUP], copies=1)
    assert (outcome.verdict, outcome.doubts) == ("solved", ())


def test_a_mobile_copy_is_not_overlooked_although_the_map_hardly_shows_it():
    crystal = make_crystal([molecule(1, 70)] * 2, GROUP, solvent=0.5)
    for residue in crystal[0][1]:
        for atom in residue:
            atom.b_iso += 50
    outcome = search_for(measure(crystal, 2.0), [model_of(1, 70, 0.3)], groups=[GROUP])
    assert len(outcome.solutions[0].copies) == 2 or outcome.doubts == ("further_copy",)


def test_a_sequence_that_is_too_long_loses_no_copy():
    crystal, data = crystal_and_data(GROUP, seeds=(1, 1), residues=70)
    mass = 3 * molecule_of(body_of(molecule(1, 70))).mass
    outcome = search_for(data, [model_of(1, 70)], groups=[GROUP], target_mass=mass)
    assert_solved(outcome, [model_of(1, 70)], crystal, 2)
    assert "too small for all of the sequences" in outcome.reason


def test_a_small_model_that_fits_only_loosely_is_in_doubt():
    crystal = make_crystal([molecule(1, 80), molecule(21, 40)], GROUP)
    models = [model_of(1, 80, 0.3), model_of(21, 40, 1.5)]
    outcome = search_for(measure(crystal, 2.0), models, groups=[GROUP], copies=1)
    assert outcome.verdict == "partial" and "loose_fit" in outcome.doubts


def test_the_best_of_alternative_models_is_placed_and_its_gain_foretold():
    crystal, data = crystal_and_data(GROUP, solvent=0.5)
    models, told = [model_of(3), model_of(error=1.0), model_of(error=0.3)], []
    bodies = [body_of(each, n, component=0) for n, each in enumerate(models)]
    outcome = search(data, [GROUP], bodies, LocalBlocks, "cpu", 1, told.append)
    assert_solved(outcome, models, crystal, 1)
    assert outcome.solutions[0].copies[0].model == 2
    assert told == [pytest.approx([body.expected_llg for body in outcome.bodies])]


def test_noise_in_a_weak_direction_is_not_left_for_a_model_to_imitate():
    _, data = crystal_and_data(GROUP, seeds=(1, 1), residues=70)
    plain = normalise(data)
    along = np.abs(plain.hkl @ plain.crystal.symmetry.reciprocal_axes)[:, 1]
    is_noise = along > 1 / 4
    spoilt = replace(plain, value=plain.value * np.where(is_noise, 4, 1))
    clean, mended = (target_of(each, [], 10**6) for each in (plain, spoilt))
    inside = np.abs(mended.hkl @ plain.crystal.symmetry.reciprocal_axes)[:, 1] > 1 / 2.8
    assert np.mean(mended.amplitude[inside] ** 2) == pytest.approx(1, abs=0.25)
    assert mended.weight[inside].mean() < 0.7 < clean.weight.mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(5124, id="a mobile sixth copy"),
        pytest.param(5144, id="poor side chains"),
    ],
)
def test_a_right_answer_is_finished_and_not_doubted(seed, tmp_path):
    write_case(make_problem("mixed", seed), tmp_path)
    (case,) = cases_in(tmp_path)
    options = {"space_group": case.space_group, "refine": False, "device": "cpu"}
    found = jfmerge.place(case.data, case.models, tmp_path / "out", **options).summary["mr"]
    assert (found["verdict"], found["copies"]) == ("solved", case.copies)
    assert judge_case(tmp_path / "out" / "placed.pdb", tmp_path).outcome == "right"
