"""Trying a model of the same crystal form where its file has it, which spares the search."""

from collections.abc import Sequence

import numpy as np

from jfmerge.mr.effort import EFFORTS
from jfmerge.mr.evidence import RIVAL_GAP
from jfmerge.mr.growth import Child, moves_of, place_moves, settle_best
from jfmerge.mr.indexings import Indexing, indexings
from jfmerge.mr.orienting import as_given
from jfmerge.mr.positioning import Candidates, rigid_bodies
from jfmerge.mr.problem import Partial
from jfmerge.mr.tasks import Stations
from jfmerge.records.search import Body


def place_as_they_lie(
    stations: Stations, bodies: Sequence[Body], empty: Sequence[Partial]
) -> list[Child]:
    """The largest such body, and then each of the same crystal, as far as they are decisive."""
    problem, by_group = stations.problem, {each.space_group: each for each in empty}
    order = sorted(range(len(bodies)), key=lambda n: -problem.molecules[n].volume)
    first = next((n for n in order if bodies[n].crystal is not None), 0)
    if (crystal := bodies[first].crystal) is None:
        return []
    tried = [
        (child, indexing)
        for indexing in indexings(crystal, problem.crystal, list(by_group))
        for child in _as_it_lies(stations, by_group[indexing.space_group], first, indexing)
    ]
    if not tried:
        return []
    best, indexing = max(tried, key=lambda each: each[0].partial.llg)
    if not best.is_decisive or _has_rival(stations, best, empty):
        return []
    placed = [best]
    for body in (n for n in order if n != first and bodies[n].crystal == crystal):
        children = _as_it_lies(stations, placed[-1].partial, body, indexing)
        placed += [child for child in children if child.is_decisive]
    return placed


def _as_it_lies(stations: Stations, parent: Partial, body: int, indexing: Indexing) -> list[Child]:
    moves = moves_of(stations, parent, body, EFFORTS[0], [])
    pose = indexing.pose(stations.problem.molecules[body])
    start = Candidates(pose[None], np.zeros(1), np.zeros(1))
    return settle_best(stations, moves, stations.run(rigid_bodies, [(*moves, start)]), 1)


def _has_rival(stations: Stations, best: Child, empty: Sequence[Partial]) -> bool:
    """The same cell can hold nearly the same packing with other screw axes, or another origin."""
    body, own = best.move.body, best.partial
    moves = [move for each in empty for move in moves_of(stations, each, body, EFFORTS[0], [])]
    elsewhere = place_moves(stations, moves, [as_given(own.poses)] * len(moves), EFFORTS[0])
    return any(
        other.llg > own.llg + (RIVAL_GAP if other.space_group == own.space_group else -RIVAL_GAP)
        for other in (child.partial for child in elsewhere)
    )
