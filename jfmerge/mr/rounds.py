"""The course of a search: which copy is looked for next, how hard, and when to stop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jfmerge.mr.content import Room
from jfmerge.mr.effort import EFFORTS, Effort
from jfmerge.mr.evidence import RIVAL_GAP, SURELY_MORE, chance_of_more, is_decisive, wanted_bodies
from jfmerge.mr.growth import Child, moves_of, search_moves, with_tfz
from jfmerge.mr.in_place import place_as_they_lie
from jfmerge.mr.problem import Move, Partial
from jfmerge.mr.proving import proven_part
from jfmerge.mr.pseudo_translation import PseudoTranslation
from jfmerge.mr.tasks import Stations
from jfmerge.records.search import Attempted, Body

_BEAM = 3
# The chance of a further copy, for each effort.
_WORTH_TRYING = (0.0, 0.1, 0.4)


@dataclass
class Rounds:
    stations: Stations
    bodies: Sequence[Body]
    room: Room
    translation: PseudoTranslation | None
    proven: list[Partial]
    """The best, whose every copy is decisive, and its rivals. At first, each group's empty one."""
    doubtful: list[Child] = field(default_factory=list)
    """The best that were found beyond the proven, or beside them."""
    log: list[Attempted] = field(default_factory=list)
    best_by_group: dict[str, Partial] = field(default_factory=dict)
    """Of the first round that had one."""
    in_place: bool = False
    hardest: int = 0
    """The highest effort that a copy has needed."""

    def run(self) -> None:
        if placed := place_as_they_lie(self.stations, self.bodies, self.proven):
            for child in placed:
                self._note([child])
            self.in_place, self.proven = True, [proven_part(self.stations, placed[-1].partial)]
        beam, in_doubt = self.proven, False
        while (children := self._grow(beam)) is not None:
            if not in_doubt:
                self.doubtful = children
            if children and children[0].is_decisive:
                if not self._accept(children):
                    return
                beam, in_doubt, self.doubtful = self.proven, False, []
            elif children and not in_doubt and self._is_unfinished(children[0].partial):
                # Kept for one round without proof, in the hope that the next copy proves both.
                beam = [with_tfz(self.stations, child).partial for child in children[:_BEAM]]
                in_doubt = True
            else:
                return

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
        if level == len(EFFORTS) - 1 and not all(
            is_decisive(parent, n) for n in range(len(parent.bodies))
        ):
            return []
        for n, body in enumerate(self.bodies):
            if n in wanted or chance_of_more(problem, self.room, self.bodies, parent, n) > least:
                rows = []
                if (found := self.translation) is not None:
                    filled = problem.bulk((*parent.bodies, *[n] * found.repeats))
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

    def _accept(self, children: Sequence[Child]) -> bool:
        """Whether the solution has grown."""
        best = proven_part(self.stations, children[0].partial)
        if len(best.bodies) <= len(self.proven[0].bodies):
            return False
        # Another place for the same copy in the same group is the next round's to find.
        rivals = {
            child.partial.space_group: child
            for child in reversed(children)
            if sorted(child.partial.bodies) == sorted(children[0].partial.bodies)
            and child.partial.llg > children[0].partial.llg - RIVAL_GAP
        }
        del rivals[best.space_group]
        self.proven = [best, *(with_tfz(self.stations, each).partial for each in rivals.values())]
        return True

    def _note(self, children: Sequence[Child]) -> None:
        """The best of each body and space group."""
        best = {(c.move.body, c.partial.space_group): c for c in reversed(children)}
        for child in sorted(best.values(), key=lambda each: -each.partial.llg):
            weighed = with_tfz(self.stations, child)
            evidence = weighed.evidence
            self.best_by_group.setdefault(child.partial.space_group, weighed.partial)
            attempt = Attempted(
                copy=len(child.partial.bodies),
                body=child.move.body,
                space_group=child.partial.space_group,
                rfz=evidence.rfz,
                tfz=evidence.tfz,
                llg=child.partial.llg,
                kept=child is children[0] and child.is_decisive,
            )
            self.log.append(attempt)
