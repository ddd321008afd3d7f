"""From orientations to candidate poses: the peaks of the translation function are tested for their
packing, rescored with the full LLG, and refined.

`search_translations` is the entry point. The trials of one body share the interpolation of its
transform, whatever their space groups and placed copies.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.compute.hardware import get_device
from jfmerge.errors import TooLargeError
from jfmerge.mr.context import SearchContext, TaskRunner, likelihood_bytes, search_task, too_large
from jfmerge.mr.equivalence import distinct_poses
from jfmerge.mr.rigid_body import refine_trial
from jfmerge.mr.rotation import Orientations
from jfmerge.mr.scorer import poses_of
from jfmerge.mr.solutions import Problem, TrialPlacement
from jfmerge.mr.translation import (
    PEAKS,
    MapGrid,
    Peaks,
    batch_size,
    highest_peaks,
    make_plan,
    make_terms,
    map_grid,
    orientation_bytes,
    oriented_mates,
    product_count,
    translation_maps,
)
from jfmerge.records.arrays import F64, Mask

# So many peaks of an orientation are kept. In a tight cell, or with helices along an axis, the
# highest are mostly those of molecules that overlap. So peaks are tested in waves, on a few atoms.
_KEPT, _WAVES, _ROUGH_ATOMS, _ROUGH_CLASHES = 4, (0, 6, 24, PEAKS), 20, 0.4
MAX_CLASHES = 0.25
"""A position is dropped if more than this fraction of the trace atoms clash."""
_ORIENTATIONS_PER_TASK = {"cpu": 256, "gpu": 2048}
_TRIALS_PER_TASK = 8
_TESTED_PER_RESCORED = 3
_REFINEMENT_STEPS = 5


class Candidates(NamedTuple):
    """Possible poses for a trial, with their scores."""

    poses: F64
    llg: F64
    """The increase in the LLG over that of the trial's parent."""
    rfz: F64

    @staticmethod
    def joined(parts: Sequence["Candidates"]) -> "Candidates":
        return Candidates(*map(np.concatenate, zip(*parts, strict=True)))

    def best(self, count: int) -> "Candidates":
        return self.take(np.argsort(-self.llg, kind="stable")[:count])

    def take(self, rows: np.ndarray) -> "Candidates":
        return Candidates(*(column[rows] for column in self))


def search_translations(
    runner: TaskRunner,
    trials: Sequence[TrialPlacement],
    orientations: Sequence[Orientations],
    rescored: int,
    refined: int,
) -> list[Candidates]:
    """Runs the translation function, and returns each trial's refined candidates, the best first.

    `rescored` and `refined` are totals over all the trials of one body.
    """
    size, alike = _ORIENTATIONS_PER_TASK[runner.problem.device], dict[Hashable, list[int]]()
    for n, (trial, own) in enumerate(zip(trials, orientations, strict=True)):
        # Such trials have the same orientations, or a first part of them.
        key = (
            trial.body,
            trial.reflections,
            bool(trial.parent.bodies),
            own.quaternions[:1].tobytes(),
        )
        alike.setdefault(key, []).append(n)
    tasks, owners = [], []
    for members in alike.values():
        longest = max((orientations[n] for n in members), key=lambda own: len(own.score))
        for start, first in product(
            range(0, len(longest.score), size), range(0, len(members), _TRIALS_PER_TASK)
        ):
            some = [
                n
                for n in members[first : first + _TRIALS_PER_TASK]
                if len(orientations[n].score) > start
            ]
            if some:
                counts = [min(len(orientations[n].score) - start, size) for n in some]
                part = Orientations(*(column[start : start + max(counts)] for column in longest))
                tasks.append(([trials[n] for n in some], part, counts))
                owners += some
    try:
        found = [own for each in runner.run(translation_search, tasks) for own in each]
    except TooLargeError as error:
        largest = max((_grid(runner.problem, trial) for trial in trials), key=lambda g: g.points)
        raise too_large(error, "the translation function has", [largest.shape]) from error
    peaks = [
        Candidates.joined([own for own, at in zip(found, owners, strict=True) if at == n])
        for n in range(len(trials))
    ]
    shares = _allocate(trials, peaks, rescored)
    peaks = runner.run(rescore, list(zip(trials, peaks, shares, strict=True)))
    shares = _allocate(trials, peaks, refined)
    best = [(trial, own.best(n)) for trial, own, n in zip(trials, peaks, shares, strict=True)]
    return runner.run(refine_candidates, best)


def _allocate(
    trials: Sequence[TrialPlacement], found: Sequence[Candidates], total: int
) -> list[int]:
    """Returns how many of the best `total` candidates belong to each trial. Each body, and each
    size of tNCS set, is ranked separately.
    """
    shares = [0] * len(trials)
    for kind in {(trial.body, trial.repeats) for trial in trials}:
        own = [n for n, trial in enumerate(trials) if (trial.body, trial.repeats) == kind]
        heights = [found[n].llg + trials[n].parent.llg for n in own]
        least = np.sort(np.concatenate(heights))[-total:].min(initial=np.inf)
        for n, height in zip(own, heights, strict=True):
            shares[n] = max(int(np.count_nonzero(height >= least)), 1 + trials[n].may_clash)
    return shares


def _grid(problem: Problem, trial: TrialPlacement) -> MapGrid:
    d_min = problem.target.inverse_d2[trial.reflections - 1] ** -0.5
    lengths, beside = np.array(problem.crystal.cell[:3]), bool(trial.parent.bodies)
    return map_grid(problem.rotations, lengths, d_min, beside)


def translation_work(problem: Problem, trial: TrialPlacement) -> tuple[float, float]:
    """Returns the cost of one orientation, in table look-ups of the rotation function: for each
    trial, and for all trials of the body together.
    """
    operators = len(problem.rotations)
    products = product_count(1, operators, bool(trial.parent.bodies)) / 2
    own = 25 * _grid(problem, trial).points + trial.reflections * (6 * operators + 8 * products)
    return own, 60 * trial.reflections * operators


def _trial_bytes(problem: Problem, trial: TrialPlacement, *_: object) -> int:
    return likelihood_bytes(problem, trial.reflections, len(trial.parent.bodies))


def _translation_bytes(
    problem: Problem, trials: Sequence[TrialPlacement], orientations: Orientations, _counts: object
) -> int:
    trial, operators = trials[0], len(problem.rotations)
    device, grid = get_device(problem.device), _grid(problem, trial)
    products = product_count(trial.reflections, operators, bool(trial.parent.bodies))
    mates = trial.reflections * (operators + 1)
    batch = min(batch_size(device, grid, mates), len(orientations.score))
    maps = batch * orientation_bytes(grid, mates) + len(trials) * (3 * products + 8 * mates)
    planning = products * (12 + device.sort_bytes) * 0.75
    largest = max(_trial_bytes(problem, each) for each in trials)
    return int(largest + max(planning, 7 * products + maps))


@search_task(_translation_bytes)
def translation_search(
    context: SearchContext,
    trials: Sequence[TrialPlacement],
    orientations: Orientations,
    counts: Sequence[int],
) -> list[Candidates]:
    """Returns the highest peaks of each trial's translation function, in its first so many
    orientations. The trials differ only in their parents and tNCS sets.
    """
    problem, device, first = context.problem, context.device, trials[0]
    grid, beside = _grid(problem, first), bool(first.parent.bodies)
    rotations = Rotation.from_quat(orientations.quaternions).as_matrix()
    if grid.points == 1:
        poses = poses_of(rotations, np.zeros((len(rotations), 3)))
        return [Candidates(poses[:n], orientations.score[:n], orientations.z[:n]) for n in counts]
    plan = make_plan(
        device, problem.target.hkl[: first.reflections], problem.rotations, grid, beside
    )
    terms = []
    for trial in trials:
        background, mates = context.background(trial), context.mates(trial)
        terms.append(make_terms(device, plan, mates, background))
    size = batch_size(device, grid, first.reflections * (mates.operators + 1))
    batches: list[list[Peaks]] = [[] for _ in trials]
    for start in range(0, len(rotations), size):
        values = oriented_mates(
            device, context.cache.transforms[first.body], mates, rotations[start : start + size]
        )
        for own, each, count in zip(batches, terms, counts, strict=True):
            if count > start:
                own.append(
                    highest_peaks(
                        device,
                        translation_maps(device, values[: count - start], plan, each, grid),
                        grid,
                    )
                )
    found = []
    for trial, own in zip(trials, batches, strict=True):
        peaks = Peaks(*map(np.concatenate, zip(*own, strict=True)))
        row, rank = np.nonzero(_roughly_packing(context, trial, rotations, peaks))
        poses = poses_of(rotations[row], problem.cartesian(peaks.position[row, rank]))
        score = peaks.height[row, rank] + trial.repeats * orientations.score[row]
        found.append(Candidates(poses, score, orientations.z[row]))
    return found


def _roughly_packing(
    context: SearchContext, trial: TrialPlacement, rotations: F64, peaks: Peaks
) -> Mask:
    """Returns which are the highest few peaks of each orientation that may pack."""
    packs = np.zeros(peaks.height.shape, bool)
    for start, stop in pairwise(_WAVES):
        is_wanting = packs.sum(axis=1, keepdims=True) < _KEPT // 2
        row, rank = np.nonzero(np.isfinite(peaks.height[:, start:stop]) & is_wanting)
        if len(row):
            poses = poses_of(
                rotations[row], context.problem.cartesian(peaks.position[row, start + rank])
            )
            clashes = context.clashes(trial.parent, trial.body, poses, _ROUGH_ATOMS)
            packs[row, start + rank] = clashes <= _ROUGH_CLASHES
    packs &= packs.cumsum(axis=1) <= _KEPT
    packs[:, 0] |= trial.may_clash & np.isfinite(peaks.height[:, 0])
    return packs


def _packing_filter(context: SearchContext, trial: TrialPlacement, peaks: Candidates) -> Candidates:
    """Returns the candidates that pack. `peaks` must be sorted with the best first.

    Clashes between the copies of a tNCS set are found later, by `refine_candidate`.
    """
    shifts = trial.set_poses(np.zeros(peaks.poses.shape[1]))
    clashes = [context.clashes(trial.parent, trial.body, peaks.poses + each) for each in shifts]
    packs = np.max(clashes, axis=0) <= MAX_CLASHES
    packs[:1] |= trial.may_clash
    return peaks.take(packs)


@search_task(_trial_bytes)
def rescore(
    context: SearchContext, trial: TrialPlacement, peaks: Candidates, count: int
) -> Candidates:
    """Returns the best `count` peaks that pack, scored with the full LLG."""
    peaks = peaks.best(_TESTED_PER_RESCORED * count)
    peaks = _packing_filter(context, trial, peaks).best(count)
    background = context.background(trial)
    llg = context.scorer(trial, background).llg(peaks.poses)
    return peaks._replace(llg=llg - background.llg)


@search_task(_trial_bytes)
def refine_candidates(
    context: SearchContext, trial: TrialPlacement, peaks: Candidates
) -> Candidates:
    """Refines the candidates as rigid bodies. Returns those that pack, the best first and without
    duplicates.
    """
    poses, llg = refine_trial(
        context, trial, context.background(trial), peaks.poses, _REFINEMENT_STEPS
    )
    peaks = Candidates(poses, llg, peaks.rfz).best(len(llg))
    peaks = _packing_filter(context, trial, peaks)
    return peaks.take(distinct_poses(context.problem, trial, peaks.poses))
