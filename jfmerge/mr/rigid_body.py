"""Rigid-body refinement against the LLG, and the scores of a refined copy: its TFZ and its
contribution to the LLG.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.mr import likelihood
from jfmerge.mr.context import (
    SearchContext,
    expected_rmsd,
    likelihood_bytes,
    search_task,
)
from jfmerge.mr.likelihood import Background
from jfmerge.mr.pose_refinement import refine_poses
from jfmerge.mr.scorer import poses_of
from jfmerge.mr.sigma_a import fit_sigma_a, llg_of_copies
from jfmerge.mr.solutions import CopyScores, PartialSolution, Problem, TrialPlacement
from jfmerge.records.arrays import F64

_REFINEMENT_STEPS = 8
# Each copy of a tNCS set must bring this fraction of an equal share. Otherwise one right copy could
# carry wrong ones.
_MIN_OF_EQUAL_PART = 0.6
# Shells are nearly independent, so their variances add up, and few poses are enough.
_RANDOM_POSES, _SHELLS = 32, 8
# Refinement of a pose stops at the resolution that gives this fraction of the expected LLG.
_ENOUGH_SIGNAL = 0.97
# The TFZ stops at the resolution that gives this expected LLG, where it is far above any threshold.
_MAX_TFZ_GAIN, _MAX_TFZ_MATES = 1000.0, 150_000


def _extended_bytes(problem: Problem, trial: TrialPlacement, *_: object) -> int:
    return likelihood_bytes(
        problem, len(problem.target.hkl), len(trial.parent.bodies) + trial.repeats
    )


def solution_bytes(problem: Problem, solution: PartialSolution, *_: object) -> int:
    return likelihood_bytes(problem, len(problem.target.hkl), len(solution.bodies))


@search_task(_extended_bytes)
def refine_candidate(
    context: SearchContext, trial: TrialPlacement, pose: F64, rfz: float
) -> PartialSolution | None:
    """Adds a candidate to the trial's parent, refines its pose and σA against all the data, and
    returns the new solution.

    Returns None for a tNCS set in which one copy contributes too little. The TFZ is left at 0,
    since few candidates need one.
    """
    parent, rmsd = trial.parent, expected_rmsd(context.problem, trial.parent, trial.body)
    extended = replace(
        parent,
        bodies=(*parent.bodies, *[trial.body] * trial.repeats),
        poses=np.concatenate([parent.poses, trial.set_poses(pose)]),
        rmsd=np.append(parent.rmsd, [rmsd] * trial.repeats),
        scores=(*parent.scores, *[CopyScores(0, 0, rfz, 0)] * trial.repeats),
        density=parent.density if parent.bodies else context.problem.density / 2,
        evidence=None,
    )
    new = range(len(parent.bodies), len(extended.bodies))
    extended = with_fitted_sigma_a(context, extended)
    for copy in new:
        extended = _with_refined_pose(context, extended, copy)
    extended = with_fitted_sigma_a(context, extended)
    if trial.repeats > 1:
        least = _MIN_OF_EQUAL_PART * (extended.llg - parent.llg) / trial.repeats
        if any(_loss_without(context, extended, copy) < least for copy in new):
            return None
    found = CopyScores(
        extended.llg - parent.llg, 0.0, rfz, max(_clashes(context, extended, n) for n in new)
    )
    return replace(extended, scores=(*parent.scores, *[found] * trial.repeats))


@search_task(solution_bytes)
def refine_solution(context: SearchContext, solution: PartialSolution) -> PartialSolution:
    """Refines each copy in turn with the others fixed, then refits σA and recounts the clashes."""
    if len(solution.bodies) > 1:
        for copy in range(len(solution.bodies)):
            solution = _with_refined_pose(context, solution, copy)
    return _rescored(context, solution)


@search_task(solution_bytes)
def rescore_solution(context: SearchContext, solution: PartialSolution) -> PartialSolution:
    """Refits σA and recounts the clashes."""
    return _rescored(context, solution)


def _rescored(context: SearchContext, solution: PartialSolution) -> PartialSolution:
    solution = with_fitted_sigma_a(context, solution)
    scores = (
        replace(own, clashes=_clashes(context, solution, n))
        for n, own in enumerate(solution.scores)
    )
    return replace(solution, scores=tuple(scores))


@search_task(solution_bytes)
def quick_llg_contributions(context: SearchContext, solution: PartialSolution) -> F64:
    """Returns by how much the LLG falls without each copy, if σA is not fitted again."""
    device, reflections = context.device, context.cache.reflections
    parts = context.parts(solution, len(reflections.amplitude))
    shares = solution.density * context.problem.scattering(solution.bodies)
    without = [
        llg_of_copies(device, reflections, parts, others, solution.rmsd)[0]
        for others in shares * (1 - np.eye(len(shares)))
    ]
    return solution.llg - np.array(without)


@search_task(solution_bytes)
def llg_contribution(context: SearchContext, solution: PartialSolution, copy: int) -> float:
    """Returns by how much the LLG falls if a copy is removed and σA is fitted again."""
    return _loss_without(context, solution, copy)


def _loss_without(context: SearchContext, solution: PartialSolution, copy: int) -> float:
    others = solution.without(copy)
    return solution.llg - (with_fitted_sigma_a(context, others).llg if others.bodies else 0.0)


@search_task(solution_bytes)
def compute_tfz(
    context: SearchContext, solution: PartialSolution, copy: int, repeats: int
) -> float:
    """Returns the Z score of a copy's LLG among random positions. With `repeats` above 1, the copy
    is the first of a tNCS set that moves together.

    For the first copy in P1 all positions are equivalent, so random orientations are used.
    """
    problem, pose = context.problem, solution.poses[copy]
    others = solution.only([n for n in range(len(solution.bodies)) if not 0 <= n - copy < repeats])
    trial = _trial_of(problem, solution, copy, others)
    share = solution.density * problem.molecules[trial.body].scattering * repeats
    expected = likelihood.expected_gain(problem.target, share, float(solution.rmsd[copy]))
    ample = expected.reflections_for(_MAX_TFZ_GAIN)
    trial = replace(
        trial, reflections=min(trial.reflections, ample, _MAX_TFZ_MATES // len(problem.rotations))
    )
    if repeats > 1:
        x, y, z = (solution.poses[copy + repeats - 1, 9:] - pose[9:]) / (repeats - 1)
        trial = replace(trial, repeats=repeats, step=(x, y, z))
    random = np.random.default_rng(0)
    rotations = np.tile(pose[:9], (_RANDOM_POSES, 1))
    if len(problem.rotations) == 1 and not others.bodies:
        rotations = Rotation.from_quat(random.normal(size=(_RANDOM_POSES, 4))).as_matrix()
    poses = poses_of(rotations, problem.cartesian(random.random((_RANDOM_POSES, 3))))
    scorer = context.scorer(trial, context.background(trial, float(solution.rmsd[copy])))
    llg = scorer.llg_by_shell(np.vstack([pose, poses]), _SHELLS)
    deviation = np.sqrt(llg[1:].var(axis=0, ddof=1).sum())
    return float((llg[0] - llg[1:].mean(axis=0)).sum() / max(deviation, 1e-6))


def _trial_of(
    problem: Problem, solution: PartialSolution, copy: int, others: PartialSolution
) -> TrialPlacement:
    """Returns a placed copy as a trial against `others`, with the reflections that hold nearly all
    of its signal.
    """
    signal = likelihood.expected_gain(problem.target, 1.0, float(solution.rmsd[copy]))
    reflections = signal.reflections_for(_ENOUGH_SIGNAL * signal.total)
    return TrialPlacement(others, solution.bodies[copy], reflections)


def _with_refined_pose(
    context: SearchContext, solution: PartialSolution, copy: int
) -> PartialSolution:
    trial = _trial_of(context.problem, solution, copy, solution.without(copy))
    poses = solution.poses.copy()
    background = context.background(trial, float(solution.rmsd[copy]))
    (poses[copy],), _ = refine_trial(context, trial, background, poses[[copy]], _REFINEMENT_STEPS)
    return replace(solution, poses=poses)


def with_fitted_sigma_a(context: SearchContext, solution: PartialSolution) -> PartialSolution:
    """Returns the solution with its density, coordinate errors and LLG fitted to all the data."""
    target, sizes = context.problem.target, context.problem.scattering(solution.bodies)
    parts, total = context.parts(solution, len(target.hkl)), sizes.sum()
    llg, explained, rmsd = fit_sigma_a(
        context.device,
        context.cache.reflections,
        parts,
        sizes / total,
        solution.density * total,
        solution.rmsd,
    )
    return replace(solution, llg=llg, density=explained / total, rmsd=rmsd)


def _clashes(context: SearchContext, solution: PartialSolution, copy: int) -> float:
    return float(
        context.clashes(solution.without(copy), solution.bodies[copy], solution.poses[[copy]])[0]
    )


def refine_trial(
    context: SearchContext,
    trial: TrialPlacement,
    background: Background,
    poses: F64,
    steps: int,
) -> tuple[F64, F64]:
    """Refines (n, 12) poses of a trial. Returns the new poses, and the increase in the LLG of each
    over the parent.
    """
    spread = context.problem.molecules[trial.body].spread
    poses, llg = refine_poses(context.scorer(trial, background), poses, spread, background, steps)
    return poses, llg - background.llg
