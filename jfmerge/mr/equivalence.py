"""Telling whether two placements are the same, up to symmetry mates and the choice of origin."""

from collections.abc import Sequence
from functools import lru_cache

import gemmi
import numpy as np

from jfmerge.mr.scorer import rotations_of
from jfmerge.mr.solutions import PartialSolution, Problem, TrialPlacement
from jfmerge.records.arrays import F64, I64, Mask

# An r.m.s. distance in Å. Refinement brings nearer poses together, and a helix that is one residue
# out of register lies further off.
_SAME = 2.0


def are_same(
    problem: Problem, space_group: str, body: int, poses: F64, pose: F64, any_origin: bool
) -> Mask:
    """Returns which of the (n, 12) poses of a body are the same as one other."""
    rows = _matches(problem, space_group, body, poses, pose, any_origin)[0]
    return np.bincount(rows, minlength=len(poses)) > 0


@lru_cache(maxsize=64)
def _operators(space_group: str) -> tuple[F64, F64]:
    """Returns a space group's 4 × 4 matrices without its centring, and its centring vectors."""
    operations = gemmi.SpaceGroup(space_group).operations()
    seitz = np.array([op.float_seitz() for op in operations.sym_ops])
    return seitz, np.array(operations.cen_ops) / gemmi.Op.DEN


def _matches(
    problem: Problem, space_group: str, body: int, poses: F64, pose: F64, any_origin: bool
) -> tuple[I64, F64]:
    """Returns the positions of the poses that are the same as one other, and the shift in Å that
    takes a symmetry mate of that to each.
    """
    (seitz, centrings), molecule = _operators(space_group), problem.molecules[body]
    turns = seitz[:, :3, :3]
    to_fractions = problem.crystal.symmetry.reciprocal_axes
    to_angstroms = np.linalg.inv(to_fractions)

    def squared(fractions: F64) -> F64:
        away = fractions[..., None, :] - centrings
        return np.square((away - np.rint(away)) @ to_angstroms.T).sum(axis=-1).min(axis=-1)

    mates = (to_angstroms @ turns @ to_fractions @ pose[:9].reshape(3, 3))[:, None]
    cosines = np.einsum(
        "nij,smij->nsm", rotations_of(poses) * molecule.spread, mates @ molecule.symmetry
    )
    turned = 2 * (molecule.spread.sum() - cosines.max(axis=2))
    row, op = np.nonzero(turned < _SAME**2)
    if len(row) == 0:
        return row, np.zeros((0, 3))
    centres = turns @ to_fractions @ pose[9:] + seitz[:, :3, 3]
    shifts = poses[row, 9:] @ to_fractions.T - centres[op]
    if any_origin:
        # A change of origin t is allowed if R t − t is a lattice vector for every rotation R.
        moved = squared(np.einsum("sij,nj->nsi", turns - np.eye(3), shifts)).max(axis=1) / 4
    else:
        moved = squared(shifts)
    same = turned[row, op] + moved < _SAME**2
    return row[same], shifts[same] @ to_angstroms.T


def distinct_poses(problem: Problem, trial: TrialPlacement, poses: F64) -> I64:
    """Returns the positions of the poses of a trial that are not the same as an earlier one."""
    parent, left, found = trial.parent, np.ones(len(poses), bool), []
    while left.any():
        found.append(first := int(left.argmax()))
        left[first] = False
        if not left.any():
            break
        same = are_same(
            problem, parent.space_group, trial.body, poses, poses[first], not parent.bodies
        )
        left &= ~same
    return np.array(found, np.int64)


def shared_copies(problem: Problem, solution: PartialSolution, other: PartialSolution) -> list[int]:
    """Returns the copies of a solution that the other has too, on any one origin."""
    if (group := solution.space_group) != other.space_group:
        return []
    copies = [
        (body, other.poses[np.equal(other.bodies, body)], pose)
        for body, pose in zip(solution.bodies, solution.poses, strict=True)
    ]
    shared: list[int] = []
    for n, copy in enumerate(copies):
        for shift in [] if n in shared else _matches(problem, group, *copy, True)[1]:
            # An allowed change of origin is the same for every symmetry mate.
            moved = [
                (body, poses, pose + np.append(np.zeros(9), shift)) for body, poses, pose in copies
            ]
            found = [
                at
                for at, own in enumerate(moved)
                if at == n or are_same(problem, group, *own, False).any()
            ]
            shared = max(shared, found, key=len)
    return shared


def is_part_of(problem: Problem, solution: PartialSolution, other: PartialSolution) -> bool:
    """Returns whether the other solution has all the copies of this one."""
    return len(shared_copies(problem, solution, other)) == len(solution.bodies)


def are_same_solution(problem: Problem, one: PartialSolution, other: PartialSolution) -> bool:
    return sorted(one.bodies) == sorted(other.bodies) and is_part_of(problem, one, other)


def distinct_solutions(problem: Problem, solutions: Sequence[PartialSolution]) -> list[int]:
    """Returns the positions of the solutions that are not the same as an earlier one."""
    found: list[int] = []
    for n, each in enumerate(solutions):
        if not any(are_same_solution(problem, each, solutions[at]) for at in found):
            found.append(n)
    return found
