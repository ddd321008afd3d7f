"""Trying a model of the same crystal form at the position in its file, under each alternative
indexing. If it fits, no search is needed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import gemmi
import numpy as np

from jfmerge.mr.candidates import Candidates, refine_candidates
from jfmerge.mr.context import TaskRunner
from jfmerge.mr.levels import SEARCH_LEVELS
from jfmerge.mr.molecule import Molecule
from jfmerge.mr.placement import (
    PlacementResult,
    make_trials,
    place_trials,
    refine_best,
)
from jfmerge.mr.rotation import orientations_of
from jfmerge.mr.scorer import poses_of
from jfmerge.mr.solutions import RIVAL_LLG_GAP, PartialSolution
from jfmerge.records.arrays import F64
from jfmerge.records.search import Body
from jfmerge.records.space_groups import distinct_indexings
from jfmerge.records.sweep import Cell
from jfmerge.symmetry.crystal import ANGLE_TOLERANCE, LENGTH_TOLERANCE, Crystal
from jfmerge.symmetry.settings import axes_like, origin_shifts


class Superposition(NamedTuple):
    """One way to put the model's crystal into the data's cell: a point x of the file goes to
    `matrix @ x + shift`, in Å.
    """

    space_group: str
    matrix: F64
    shift: F64

    def pose(self, molecule: Molecule) -> F64:
        """Returns the pose of a molecule under the nearest pure rotation."""
        left, _, right = np.linalg.svd(self.matrix)
        return poses_of(left @ right @ molecule.axes, self.matrix @ molecule.centre + self.shift)[0]


def place_without_search(
    runner: TaskRunner, bodies: Sequence[Body], empty: Sequence[PartialSolution]
) -> list[PlacementResult]:
    """Refines the models where their files have them, and returns the significant placements.

    The largest body with a crystal's cell is tried first, then the others from the same crystal.
    The list is empty if the first does not fit, or has a rival position or space group.
    """
    problem, by_group = runner.problem, {each.space_group: each for each in empty}
    order = sorted(range(len(bodies)), key=lambda n: -problem.molecules[n].volume)
    first = next((n for n in order if bodies[n].crystal is not None), 0)
    alternatives = {body.model for body in bodies if body.component == bodies[first].component}
    # Alternative models are to be ranked, which takes a search.
    if (crystal := bodies[first].crystal) is None or len(alternatives) > 1:
        return []
    tried = [
        (placement, superposition)
        for superposition in superpositions(crystal, problem.crystal, list(by_group))
        for placement in _refine_in_place(
            runner, by_group[superposition.space_group], first, superposition
        )
    ]
    if not tried:
        return []
    best, superposition = max(tried, key=lambda each: each[0].solution.llg)
    if not best.is_significant or _has_rival(runner, best, empty):
        return []
    placed = [best]
    for body in (n for n in order if n != first and bodies[n].crystal == crystal):
        own, before = bodies[body], (bodies[n] for n in placed[-1].solution.bodies)
        if any(each.component == own.component and each.model != own.model for each in before):
            continue
        placements = _refine_in_place(runner, placed[-1].solution, body, superposition)
        placed += [placement for placement in placements if placement.is_significant]
    return placed


def _refine_in_place(
    runner: TaskRunner, parent: PartialSolution, body: int, superposition: Superposition
) -> list[PlacementResult]:
    trials = make_trials(runner, parent, body, SEARCH_LEVELS[0])
    pose = superposition.pose(runner.problem.molecules[body])
    start = Candidates(pose[None], np.zeros(1), np.zeros(1))
    return refine_best(runner, trials, runner.run(refine_candidates, [(*trials, start)]), 1)


def _has_rival(runner: TaskRunner, best: PlacementResult, empty: Sequence[PartialSolution]) -> bool:
    """Returns whether the same orientation fits clearly better elsewhere, or about as well in
    another space group.

    The same cell can hold nearly the same packing with other screw axes or another origin.
    """
    body, own = best.trial.body, best.solution
    trials = [
        trial for each in empty for trial in make_trials(runner, each, body, SEARCH_LEVELS[0])
    ]
    elsewhere = place_trials(
        runner, trials, [orientations_of(own.poses)] * len(trials), SEARCH_LEVELS[0]
    )
    return any(
        other.llg
        > own.llg + (RIVAL_LLG_GAP if other.space_group == own.space_group else -RIVAL_LLG_GAP)
        for other in (placement.solution for placement in elsewhere)
    )


def superpositions(
    model: tuple[str, Cell], data: Crystal, groups: Sequence[str]
) -> list[Superposition]:
    """Returns the superpositions that are not related by symmetry, beginning with the file's own
    indexing.

    `model` is the file's space group and cell. The list is empty for another crystal form.
    """
    own_group, own_cell = gemmi.SpaceGroup(model[0]), gemmi.UnitCell(*model[1])
    if len(own_group.operations().sym_ops) != len(data.symmetry.rotations):
        return []
    matrices = axes_like(data, Crystal(*model), LENGTH_TOLERANCE, ANGLE_TOLERANCE)
    to_angstroms, found = np.linalg.inv(data.symmetry.reciprocal_axes), []
    for matrix in distinct_indexings(matrices, data.symmetry.rotations, np.eye(3, dtype=int)[None]):
        cartesian = to_angstroms @ matrix @ np.array(own_cell.frac.mat)
        for group in groups:
            if len(shifts := origin_shifts(own_group, gemmi.SpaceGroup(group), matrix)):
                found.append(Superposition(group, cartesian, to_angstroms @ shifts[0]))
    return found
