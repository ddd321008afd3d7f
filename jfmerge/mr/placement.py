"""Placing one more copy: rotation function, translation function, then refinement of the best."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jfmerge.mr.candidates import MAX_CLASHES, Candidates, search_translations
from jfmerge.mr.contents import Contents
from jfmerge.mr.context import TaskRunner
from jfmerge.mr.equivalence import distinct_solutions
from jfmerge.mr.levels import SearchLevel, reflections_for
from jfmerge.mr.rigid_body import compute_tfz, refine_candidate
from jfmerge.mr.rotation import Orientations, search_rotations
from jfmerge.mr.scorer import rotations_of
from jfmerge.mr.solutions import (
    CLEAR_GAIN,
    MAX_CLEAN_CLASHES,
    MIN_GAIN,
    CopyScores,
    PartialSolution,
    Problem,
    TrialPlacement,
    is_significant,
)
from jfmerge.records.arrays import F64

_FEWEST_ORIENTATIONS = 8

# A candidate this far behind the best cannot catch up when it is refined further.
_HOPELESS_SHARE, _HOPELESS_GAP = 0.6, 20.0
_GROUPS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class PlacementResult:
    """A trial and its result: the trial's parent solution with the new copy added."""

    trial: TrialPlacement
    solution: PartialSolution

    @property
    def scores(self) -> CopyScores:
        """The scores of the new copy."""
        return self.solution.scores[-1]

    @property
    def is_significant(self) -> bool:
        return is_significant(self.solution, len(self.solution.bodies) - 1)

    def rank(self) -> tuple[bool, float]:
        """Returns a sort key that is highest for the best significant placement."""
        return self.is_significant, self.solution.llg - MIN_GAIN * (
            self.scores.clashes > MAX_CLEAN_CLASHES
        )


def make_trials(
    runner: TaskRunner,
    parent: PartialSolution,
    body: int,
    level: SearchLevel,
    tncs_sets: Sequence[tuple[int, F64]] = (),
    bodies: int = 1,
) -> list[TrialPlacement]:
    """Returns a trial for a single copy, and one for each tNCS set, given as (copies, step in Å).
    So many `bodies` share the level's work.
    """
    reflections = reflections_for(runner.problem, parent, body, level, bodies)
    single = TrialPlacement(parent, body, reflections)
    return [single, *(replace(single, repeats=n, step=(x, y, z)) for n, (x, y, z) in tncs_sets)]


def orient_bodies(
    runner: TaskRunner, contents: Contents, trials: Sequence[TrialPlacement], level: SearchLevel
) -> dict[int, Orientations]:
    """Runs the rotation function for each body, beside the parent of its first trial. It does not
    depend on the space group, nor on the size of a tNCS set but for a factor.
    """
    first = {trial.body: trial for trial in reversed(trials) if trial.repeats == 1}
    hints = [_hints(contents, trial) for trial in first.values()]
    found = search_rotations(runner, list(first.values()), hints, level.peaks, level.points)
    return dict(zip(first, found, strict=True))


def place_trials(
    runner: TaskRunner,
    trials: Sequence[TrialPlacement],
    orientations: Sequence[Orientations],
    level: SearchLevel,
    weights: F64 | None = None,
) -> list[PlacementResult]:
    """Searches for the positions of each trial in given orientations, and returns the placements,
    the best first.

    The trials get numbers of them that are in proportion to their `weights`.
    """
    shares = np.ones(len(trials)) if weights is None else weights
    counts = np.maximum((level.peaks + level.points) * shares, _FEWEST_ORIENTATIONS).astype(int)
    chosen = [each.first(count) for each, count in zip(orientations, counts, strict=True)]
    found = search_translations(runner, trials, chosen, level.rescored, level.refined)
    return refine_best(runner, trials, found, level.fully_refined)


def refine_best(
    runner: TaskRunner, trials: Sequence[TrialPlacement], found: Sequence[Candidates], most: int
) -> list[PlacementResult]:
    """Refines the best candidates against all reflections, and returns the placements, the best
    first.

    For each body and size of tNCS set, up to `most` are refined, and also the best candidate of
    each rival space group.
    """
    ranked = sorted(
        (
            (trial.parent.llg + gain, gain, trial, pose, rfz)
            for trial, own in zip(trials, found, strict=True)
            for pose, gain, rfz in zip(*own, strict=True)
        ),
        key=lambda each: -each[0],
    )
    tops: dict[Hashable, tuple[float, float]] = {}
    tasks, counts, groups = [], Counter[Hashable](), set[str]()
    for llg, gain, trial, pose, rfz in ranked:
        kind, group = (trial.body, trial.repeats), trial.parent.space_group
        top, top_gain = tops.setdefault(kind, (llg, gain))
        is_near = top - llg < max((1 - _HOPELESS_SHARE) * top_gain, _HOPELESS_GAP)
        # A few groups are refined for the report, however poor they are.
        is_rival = top - llg < top_gain / 4 or len(groups) < _GROUPS_SHOWN
        if (is_near and counts[kind] < most) or (is_rival and group not in groups):
            tasks.append((trial, pose, float(rfz)))
            groups.add(group)
            counts[kind] += 1
    solutions = runner.run(refine_candidate, tasks)
    placements = [
        PlacementResult(trial, solution)
        for (trial, *_), solution in zip(tasks, solutions, strict=True)
        if solution is not None and (solution.scores[-1].clashes <= MAX_CLASHES or trial.may_clash)
    ]
    placements.sort(key=PlacementResult.rank, reverse=True)
    placements = distinct(runner.problem, placements)
    # Only the best of each kind gets a TFZ, and so can be significant. A lower one may be the same
    # placement in a wrong space group.
    leaders = {(each.trial.body, each.trial.repeats): each for each in reversed(placements)}
    strong = [each for each in leaders.values() if each.scores.gain >= CLEAR_GAIN]
    placements = [with_tfz(runner, each) if each in strong else each for each in placements]
    return sorted(placements, key=PlacementResult.rank, reverse=True)


def distinct(problem: Problem, placements: Sequence[PlacementResult]) -> list[PlacementResult]:
    """Returns the placements that are not the same solution as an earlier one."""
    return [placements[n] for n in distinct_solutions(problem, [x.solution for x in placements])]


def with_tfz(runner: TaskRunner, placement: PlacementResult) -> PlacementResult:
    """Returns the placement with its TFZ, which is computed only when it is first needed."""
    if placement.scores.tfz:
        return placement
    parent, repeats = placement.trial.parent, placement.trial.repeats
    (tfz,) = runner.run(compute_tfz, [(placement.solution, len(parent.bodies), repeats)])
    scores = (*parent.scores, *[replace(placement.scores, tfz=tfz)] * repeats)
    return PlacementResult(placement.trial, replace(placement.solution, scores=scores))


def _hints(contents: Contents, trial: TrialPlacement) -> F64:
    """Returns (n, 3, 3) rotations that orient the body as in its file, relative to each placed
    domain of the same model.
    """
    placed, molecules = trial.parent, contents.molecules
    hints = [
        rotation @ molecules[other].axes.T @ molecules[trial.body].axes
        for other, rotation in zip(placed.bodies, rotations_of(placed.poses), strict=True)
        if other in contents.siblings(trial.body)
    ]
    return np.reshape(hints, (-1, 3, 3))
