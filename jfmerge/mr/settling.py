"""A candidate becomes a partial solution: refined on all the data, and its evidence weighed."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.mr import likelihood
from jfmerge.mr.error_fit import fit_errors
from jfmerge.mr.factors import poses_of
from jfmerge.mr.positioning import refined
from jfmerge.mr.problem import Evidence, Move, Partial, Problem
from jfmerge.mr.station import Scene, expected_rmsd, scene_bytes
from jfmerge.mr.tasks import piecework
from jfmerge.records.arrays import F64

_STEPS = 8
# One right copy would carry a row whose others are wrong.
_LEAST_OF_EQUAL_PART = 0.6
_RANDOM_POSES = 128
# Reflections beyond this part of the expected gain are left out of a pose's refinement.
_ENOUGH_SIGNAL = 0.97
# And so are those beyond this gain from its Z score, which is then far above any threshold.
_AMPLE_GAIN = 1000.0


def _child_bytes(problem: Problem, move: Move, *_: object) -> int:
    return scene_bytes(problem, len(problem.target.hkl), len(move.parent.bodies) + move.repeats)


def _partial_bytes(problem: Problem, partial: Partial, *_: object) -> int:
    return scene_bytes(problem, len(problem.target.hkl), len(partial.bodies))


@piecework(_child_bytes)
def settle(scene: Scene, move: Move, pose: F64, rfz: float) -> Partial | None:
    """None for a row with an idle copy. The TFZ is left at 0, since few candidates need one."""
    parent, rmsd = move.parent, expected_rmsd(move.parent, move.body)
    child = replace(
        parent,
        bodies=(*parent.bodies, *[move.body] * move.repeats),
        poses=np.concatenate([parent.poses, move.row(pose)]),
        rmsd=np.append(parent.rmsd, [rmsd] * move.repeats),
        evidence=(*parent.evidence, *[Evidence(0, 0, rfz, 0)] * move.repeats),
    )
    new = range(len(parent.bodies), len(child.bodies))
    child = _with_errors(scene, child)
    for copy in new:
        child = _with_pose(scene, child, copy)
    child = _with_errors(scene, child)
    if move.repeats > 1:
        least = _LEAST_OF_EQUAL_PART * (child.llg - parent.llg) / move.repeats
        if any(_loss_without(scene, child, copy) < least for copy in new):
            return None
    found = Evidence(child.llg - parent.llg, 0.0, rfz, max(_clashes(scene, child, n) for n in new))
    return replace(child, evidence=(*parent.evidence, *[found] * move.repeats))


@piecework(_partial_bytes)
def polish(scene: Scene, partial: Partial) -> Partial:
    """Each copy refined beside all the others."""
    if len(partial.bodies) > 1:
        for copy in range(len(partial.bodies)):
            partial = _with_pose(scene, partial, copy)
    partial = _with_errors(scene, partial)
    evidence = (
        replace(own, clashes=_clashes(scene, partial, n)) for n, own in enumerate(partial.evidence)
    )
    return replace(partial, evidence=tuple(evidence))


@piecework(_partial_bytes)
def quick_contributions(scene: Scene, partial: Partial) -> F64:
    """What the likelihood loses without each copy, after one fit of all their errors."""
    partial, target = _with_errors(scene, partial), scene.problem.target
    parts = scene.parts(partial, len(target.hkl))
    shares = partial.density * scene.problem.volumes(partial.bodies)
    sigmas = np.sqrt(shares)[:, None] * likelihood.sigma_a(target.inverse_d2, 1.0, partial.rmsd)
    model, variance = likelihood.combined(target, parts, sigmas)
    without = (
        likelihood.response(target, model - own * part, variance + own**2).llg
        for own, part in zip(sigmas * target.weight, parts, strict=True)
    )
    return partial.llg - np.fromiter(without, np.float64)


@piecework(_partial_bytes)
def contribution(scene: Scene, partial: Partial, copy: int) -> float:
    """What the likelihood loses without the copy."""
    return _loss_without(scene, partial, copy)


def _loss_without(scene: Scene, partial: Partial, copy: int) -> float:
    others = partial.without(copy)
    return partial.llg - (_with_errors(scene, others).llg if others.bodies else 0.0)


@piecework(_partial_bytes)
def significance(scene: Scene, partial: Partial, copy: int, repeats: int) -> float:
    """The Z score of a copy, or of the row that it begins, among random positions.

    Where no position differs from another, as for the first copy in P1, among random orientations.
    """
    problem, pose = scene.problem, partial.poses[copy]
    others = partial.only([n for n in range(len(partial.bodies)) if not 0 <= n - copy < repeats])
    move = _move_of(problem, partial, copy, others)
    share = partial.density * problem.molecules[move.body].volume * repeats
    promise = likelihood.expected_gain(problem.target, share, float(partial.rmsd[copy]))
    ample = max(int(np.searchsorted(promise, _AMPLE_GAIN)), 1)
    move = replace(move, reflections=min(move.reflections, ample))
    if repeats > 1:
        x, y, z = (partial.poses[copy + repeats - 1, 9:] - pose[9:]) / (repeats - 1)
        move = replace(move, repeats=repeats, step=(x, y, z))
    random = np.random.default_rng(0)
    rotations = np.tile(pose[:9], (_RANDOM_POSES, 1))
    if len(problem.rotations) == 1 and not others.bodies:
        rotations = Rotation.from_quat(random.normal(size=(_RANDOM_POSES, 4))).as_matrix()
    poses = poses_of(rotations, problem.cartesian(random.random((_RANDOM_POSES, 3))))
    scorer = scene.scorer(move, scene.background(move, float(partial.rmsd[copy])))
    own, *by_chance = scorer.llg(np.vstack([pose, poses]))
    return float((own - np.mean(by_chance)) / max(float(np.std(by_chance)), 1e-6))


def _move_of(problem: Problem, partial: Partial, copy: int, others: Partial) -> Move:
    signal = likelihood.expected_gain(problem.target, 1.0, float(partial.rmsd[copy]))
    reflections = int(np.searchsorted(signal, _ENOUGH_SIGNAL * signal[-1])) + 1
    return Move(others, partial.bodies[copy], reflections)


def _with_pose(scene: Scene, partial: Partial, copy: int) -> Partial:
    move, poses = (
        _move_of(scene.problem, partial, copy, partial.without(copy)),
        partial.poses.copy(),
    )
    background = scene.background(move, float(partial.rmsd[copy]))
    (poses[copy],), _ = refined(scene, move, background, poses[[copy]], _STEPS)
    return replace(partial, poses=poses)


def _with_errors(scene: Scene, partial: Partial) -> Partial:
    target, volumes = scene.problem.target, scene.problem.volumes(partial.bodies)
    parts, total = scene.parts(partial, len(target.hkl)), volumes.sum()
    llg, explained, rmsd = fit_errors(
        target, parts, volumes / total, partial.density * total, partial.rmsd
    )
    return replace(partial, llg=llg, density=explained / total, rmsd=rmsd)


def _clashes(scene: Scene, partial: Partial, copy: int) -> float:
    return float(
        scene.clashes(partial.without(copy), partial.bodies[copy], partial.poses[[copy]])[0]
    )
