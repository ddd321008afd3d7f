"""One round of a search: partial solutions, each grown by a copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jfmerge.mr.effort import Effort, reflections_for
from jfmerge.mr.evidence import CLEAN_PACKING, LEAST_GAIN, is_decisive
from jfmerge.mr.factors import rotations_of
from jfmerge.mr.orienting import Orientations, orient
from jfmerge.mr.positioning import MOST_CLASHES, Candidates, position
from jfmerge.mr.problem import Evidence, Move, Partial, Problem
from jfmerge.mr.settling import settle, significance
from jfmerge.mr.tasks import Stations
from jfmerge.records.arrays import F64
from jfmerge.records.search import Body

# A candidate this far behind the best cannot catch up when it is refined further.
_HOPELESS_SHARE, _HOPELESS_GAP = 0.6, 30.0
_GROUPS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Child:
    move: Move
    partial: Partial

    @property
    def evidence(self) -> Evidence:
        return self.partial.evidence[-1]

    @property
    def is_decisive(self) -> bool:
        return is_decisive(self.partial, len(self.partial.bodies) - 1)

    def standing(self) -> tuple[bool, float]:
        """A clashing copy must be better by as much as would prove a copy."""
        clashes = self.evidence.clashes > CLEAN_PACKING
        return self.is_decisive, self.partial.llg - LEAST_GAIN * clashes


def moves_of(
    stations: Stations, parent: Partial, body: int, effort: Effort, rows: Sequence[tuple[int, F64]]
) -> list[Move]:
    """A single copy, and each of the `rows` of copies: their number and their step."""
    single = Move(parent, body, reflections_for(stations.problem, parent, body, effort))
    return [single, *(replace(single, repeats=n, step=(x, y, z)) for n, (x, y, z) in rows)]


def search_moves(
    stations: Stations, bodies: Sequence[Body], moves: Sequence[Move], effort: Effort
) -> list[Child]:
    """The best first."""

    def kind(move: Move) -> tuple[int, int, int]:
        # With nothing placed, the rotation function is the same in every space group.
        return id(move.parent) if move.parent.bodies else 0, move.body, move.repeats

    distinct = {kind(move): move for move in moves}
    hints = [_hints(stations.problem, bodies, move) for move in distinct.values()]
    found = orient(stations, list(distinct.values()), hints, effort.peaks, effort.points)
    by_kind = dict(zip(distinct, found, strict=True))
    return place_moves(stations, moves, [by_kind[kind(move)] for move in moves], effort)


def place_moves(
    stations: Stations, moves: Sequence[Move], orientations: Sequence[Orientations], effort: Effort
) -> list[Child]:
    found = position(stations, moves, orientations, effort.rescored, effort.refined)
    return settle_best(stations, moves, found, effort.settled)


def settle_best(
    stations: Stations, moves: Sequence[Move], found: Sequence[Candidates], most: int
) -> list[Child]:
    """Of each body and kind of row, `most` candidates."""
    pieces = []
    for kind in dict.fromkeys((move.body, move.repeats) for move in moves):
        ranked = sorted(
            (
                (move.parent.llg + gain, gain, move, pose, rfz)
                for move, own in zip(moves, found, strict=True)
                if (move.body, move.repeats) == kind
                for pose, gain, rfz in zip(*own, strict=True)
            ),
            key=lambda each: -each[0],
        )
        groups: set[str] = set()
        for rank, (llg, _, move, pose, rfz) in enumerate(ranked):
            top, top_gain = ranked[0][:2]
            is_near = top - llg < max((1 - _HOPELESS_SHARE) * top_gain, _HOPELESS_GAP)
            # A rival in another space group must not be crowded out; the next best are shown.
            is_rival = top - llg < top_gain / 4 or len(groups) < _GROUPS_SHOWN
            if (is_near and rank < most) or (is_rival and move.parent.space_group not in groups):
                pieces.append((move, pose, float(rfz)))
                groups.add(move.parent.space_group)
    partials = stations.run(settle, pieces)
    children = [
        Child(piece[0], partial)
        for piece, partial in zip(pieces, partials, strict=True)
        if partial is not None and _may_stand(piece[0], partial.evidence[-1])
    ]
    children.sort(key=Child.standing, reverse=True)
    # Only the best of its kind can be decisive: a lesser one may be the same, in a wrong group.
    leaders = {(child.move.body, child.move.repeats): child for child in reversed(children)}
    children = [with_tfz(stations, c) if c in leaders.values() else c for c in children]
    return sorted(children, key=Child.standing, reverse=True)


def _may_stand(move: Move, evidence: Evidence) -> bool:
    # A row would lay a model that holds the translation itself on top of itself.
    is_strong_first = (
        not move.parent.bodies and move.repeats == 1 and evidence.gain > 2 * LEAST_GAIN
    )
    return evidence.clashes <= MOST_CLASHES or is_strong_first


def with_tfz(stations: Stations, child: Child) -> Child:
    if child.evidence.tfz:
        return child
    parent, repeats = child.move.parent, child.move.repeats
    (tfz,) = stations.run(significance, [(child.partial, len(parent.bodies), repeats)])
    evidence = (*parent.evidence, *[replace(child.evidence, tfz=tfz)] * repeats)
    return Child(child.move, replace(child.partial, evidence=evidence))


def _hints(problem: Problem, bodies: Sequence[Body], move: Move) -> F64:
    """The orientations in which the body would lie as in its file, beside a placed domain."""
    placed, molecules = move.parent, problem.molecules
    hints = [
        rotation @ molecules[other].axes.T @ molecules[move.body].axes
        for other, rotation in zip(placed.bodies, rotations_of(placed.poses), strict=True)
        if other != move.body and bodies[other].model == bodies[move.body].model
    ]
    return np.reshape(hints, (-1, 3, 3))
