"""The course of a search: which copy is looked for next, how hard, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jfmerge.mr.content import Room
from jfmerge.mr.effort import EFFORTS, Effort
from jfmerge.mr.evidence import (
    LEAST_GAIN,
    SURELY_MORE,
    chance_of_more,
    is_decisive,
    wanted_bodies,
)
from jfmerge.mr.factors import rotations_of
from jfmerge.mr.growth import Child, moves_of, place_moves, search_moves, settle_best, with_tfz
from jfmerge.mr.in_place import Indexing, indexings
from jfmerge.mr.orienting import as_given
from jfmerge.mr.positioning import Candidates, rigid_bodies
from jfmerge.mr.problem import Move, Partial
from jfmerge.mr.pseudo_translation import PseudoTranslation
from jfmerge.mr.settling import contribution, polish, significance
from jfmerge.mr.tasks import Stations
from jfmerge.records.search import Attempted, Body

_BEAM = 3
# Rounds in a row whose copy is kept without proof, in the hope that the next proves both.
_MOST_IN_DOUBT = 1
# A solution this far behind the best is e³⁰ times less likely, with room for the model's faults.
RIVAL_GAP = 30.0
# The chance of a further copy, for each effort.
_WORTH_TRYING = (0.0, 0.1, 0.4)
_PARALLEL = np.radians(12)


@dataclass
class Rounds:
    stations: Stations
    bodies: Sequence[Body]
    room: Room
    translation: PseudoTranslation | None
    proven: list[Partial]
    """Rivals, the best first, whose every copy is decisive. At first, each group's empty one."""
    doubtful: list[Child] = field(default_factory=list)
    """The best that were found beyond the proven, or beside them."""
    log: list[Attempted] = field(default_factory=list)
    best_by_group: dict[str, Partial] = field(default_factory=dict)
    """Of the first round that had one."""
    in_place: bool = False
    hardest: int = 0
    """The highest effort that a copy has needed."""

    def run(self) -> None:
        self._try_in_place()
        beam, in_doubt, failures = self.proven, 0, 0
        while failures < 2 and (children := self._grow(beam)) is not None:
            if in_doubt == 0:
                self.doubtful = children
            if children and children[0].is_decisive:
                before = self.proven[0]
                self._accept(children)
                failures += len(self.proven[0].bodies) <= len(before.bodies)
                beam, in_doubt = self.proven, 0
            elif (
                children and in_doubt < _MOST_IN_DOUBT and self._is_unfinished(children[0].partial)
            ):
                beam = [with_tfz(self.stations, child).partial for child in children[:_BEAM]]
                in_doubt += 1
            else:
                return
        if in_doubt == 0:
            self.doubtful = []

    def _grow(self, beam: Sequence[Partial]) -> list[Child] | None:
        """The best first; None if there is nothing left to look for."""
        found: list[Child] | None = None
        for level, effort in enumerate(EFFORTS):
            moves = [move for parent in beam for move in self._moves(parent, level, effort)]
            if not moves:
                break
            children = search_moves(self.stations, self.bodies, moves, effort)
            if not found or (children and children[0].standing() > found[0].standing()):
                found = children
            if found and found[0].is_decisive:
                self.hardest = max(self.hardest, level)
                break
        self._note(found or [])
        return found

    def _moves(self, parent: Partial, level: int, effort: Effort) -> list[Move]:
        problem, wanted, moves = self.stations.problem, wanted_bodies(self.bodies, parent), []
        # Later copies stand out more than the first, so one that may not be there gets less effort.
        least = SURELY_MORE if self.in_place or level > self.hardest + 1 else _WORTH_TRYING[level]
        if level == len(EFFORTS) - 1 and not all(map(is_decisive, parent.evidence)):
            return []
        for n, body in enumerate(self.bodies):
            if n in wanted or chance_of_more(problem, self.room, self.bodies, parent, n) > least:
                rows = []
                if (found := self.translation) is not None:
                    filled = problem.volumes((*parent.bodies, *[n] * found.repeats)).sum()
                    count = parent.bodies.count(n) + found.repeats
                    if self.room.holds(filled) and count <= (body.copies or count):
                        rows = [(found.repeats, step) for step in found.steps]
                moves += moves_of(self.stations, parent, n, effort, rows)
        return moves

    def _is_unfinished(self, partial: Partial) -> bool:
        problem, least = self.stations.problem, SURELY_MORE if self.proven[0].bodies else 0.5
        return bool(wanted_bodies(self.bodies, partial)) or any(
            chance_of_more(problem, self.room, self.bodies, partial, n) > least
            for n in set(partial.bodies)
        )

    def _accept(self, children: Sequence[Child]) -> None:
        best = children[0]
        rivals = [
            child
            for child in children
            if sorted(child.partial.bodies) == sorted(best.partial.bodies)
            and child.partial.llg > best.partial.llg - RIVAL_GAP
        ]
        # Another place for the same copy in the same group is the next round's to find.
        by_group = {child.partial.space_group: child for child in reversed(rivals)}
        kept = [self._proven(with_tfz(self.stations, child).partial) for child in by_group.values()]
        kept = sorted((each for each in kept if each.bodies), key=lambda each: -each.llg)
        if kept and kept[0].llg > self.proven[0].llg:
            self.proven = [each for each in kept if each.llg > kept[0].llg - RIVAL_GAP]

    def _proven(self, partial: Partial) -> Partial:
        """Without the copies that are still in doubt, now that the others help to judge them."""
        if len(partial.bodies) > 1:
            (partial,) = self.stations.run(polish, [(partial,)])
        evidence = list(partial.evidence)
        doubted = [n for n, own in enumerate(evidence) if not is_decisive(own)]
        # Parallel copies vouch for each other wherever they lie.
        for n in (n for n in doubted if len(evidence) > 1 and not self._has_parallel(partial, n)):
            (gain,) = self.stations.run(contribution, [(partial, n)])
            (tfz,) = self.stations.run(significance, [(partial, n, 1)])
            evidence[n] = replace(evidence[n], gain=gain, tfz=tfz)
        partial = replace(partial, evidence=tuple(evidence))
        kept = [n for n, own in enumerate(evidence) if is_decisive(own)]
        if len(kept) == len(evidence) or not kept:
            return partial.only(kept)
        # What leant on a copy that is gone has to stand by itself.
        unproven = [replace(evidence[n], gain=0.0) for n in kept]
        (rest,) = self.stations.run(
            polish, [(replace(partial.only(kept), evidence=tuple(unproven)),)]
        )
        if len(kept) > 1:
            return self._proven(rest)
        (tfz,) = self.stations.run(significance, [(rest, 0, 1)])
        alone = replace(rest.evidence[0], gain=rest.llg, tfz=tfz)
        return replace(rest, evidence=(alone,)).only([0] if is_decisive(alone) else [])

    def _has_parallel(self, partial: Partial, copy: int) -> bool:
        rotations, own = rotations_of(partial.poses), partial.bodies[copy]
        traces = np.einsum("sij,cij->sc", self.stations.problem.turns @ rotations[copy], rotations)
        parallel = (traces > 1 + 2 * np.cos(_PARALLEL)).any(axis=0) & np.equal(partial.bodies, own)
        return bool(parallel.sum() > 1)

    def _try_in_place(self) -> None:
        problem, empty = self.stations.problem, {each.space_group: each for each in self.proven}
        crystalline = [n for n, body in enumerate(self.bodies) if body.crystal is not None]
        if not crystalline:
            return
        first, *others = sorted(crystalline, key=lambda n: -problem.molecules[n].volume)
        crystal = self.bodies[first].crystal
        assert crystal is not None
        tried = [
            (child, indexing)
            for indexing in indexings(crystal, problem.crystal, list(empty))
            for child in self._as_it_lies(empty[indexing.space_group], first, indexing)
        ]
        if not tried:
            return
        best, indexing = max(tried, key=lambda each: each[0].partial.llg)
        self._note([best])
        if not best.is_decisive:
            return
        # The same cell can hold the same packing with other screw axes.
        moves = [
            m
            for each in empty.values()
            for m in moves_of(self.stations, each, first, EFFORTS[0], [])
        ]
        elsewhere = place_moves(
            self.stations, moves, [as_given(best.partial.poses)] * len(moves), EFFORTS[0]
        )
        if any(child.partial.llg > 1.1 * best.partial.llg + LEAST_GAIN / 2 for child in elsewhere):
            return
        self.in_place, self.proven = True, [best.partial]
        for body in (n for n in others if self.bodies[n].crystal == crystal):
            children = self._as_it_lies(self.proven[0], body, indexing)
            self._note(children)
            if children and children[0].is_decisive:
                self._accept(children)

    def _as_it_lies(self, parent: Partial, body: int, indexing: Indexing) -> list[Child]:
        moves = moves_of(self.stations, parent, body, EFFORTS[0], [])
        pose = indexing.pose(self.stations.problem.molecules[body])
        start = Candidates(pose[None], np.zeros(1), np.zeros(1))
        return settle_best(
            self.stations, moves, self.stations.run(rigid_bodies, [(*moves, start)]), 1
        )

    def _note(self, children: Sequence[Child]) -> None:
        """The best of each body and space group."""
        best = {(c.move.body, c.partial.space_group): c for c in reversed(children)}
        for child in sorted(best.values(), key=lambda each: -each.partial.llg):
            weighed = with_tfz(self.stations, child)
            evidence = weighed.evidence
            self.best_by_group.setdefault(child.partial.space_group, weighed.partial)
            attempt = Attempted(
                copy=len(child.partial.bodies),
                body=self.bodies[child.move.body].name,
                space_group=child.partial.space_group,
                rfz=evidence.rfz,
                tfz=evidence.tfz,
                llg=child.partial.llg,
                kept=child is children[0] and child.is_decisive,
            )
            self.log.append(attempt)
