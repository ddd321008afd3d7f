"""The state of a search, and the round that adds one copy, or one set of copies related by tNCS."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jfmerge.mr.chain_fit import Inspection, inspect
from jfmerge.mr.contents import Contents
from jfmerge.mr.context import TaskRunner
from jfmerge.mr.data import Tncs, screw_absences
from jfmerge.mr.levels import SEARCH_LEVELS, SearchLevel, within_budget
from jfmerge.mr.placement import (
    PlacementResult,
    make_trials,
    orient_bodies,
    place_trials,
    with_tfz,
)
from jfmerge.mr.rigid_body import compute_tfz, llg_contribution, refine_solution
from jfmerge.mr.rotation import Orientations
from jfmerge.mr.scorer import rotations_of
from jfmerge.mr.solutions import (
    MIN_GAIN,
    PartialSolution,
    Problem,
    TrialPlacement,
    is_significant,
)
from jfmerge.records.search import RoundResult

# A space group that the absences speak against gets this share of the orientations, and a domain
# this share of those of its whole model.
_UNLIKELY_SHARE, _DOMAIN_SHARE = 0.1, 0.4
# Domains are searched for alone only in groups with more than this share.
_USUAL_GROUP = 0.4
RUNNER_UP = 0.65
"""A placement with this share of the best one's gain may still overtake it."""
_MOST_LOGGED = 8
_PARALLEL_ANGLE = np.radians(12)


@dataclass
class Rounds:
    """What a search has found so far."""

    runner: TaskRunner
    contents: Contents
    tncs: Tncs | None
    likely_groups: Sequence[str]
    unlikely_groups: Sequence[str]
    best: PartialSolution
    """The accepted solution, all of whose copies are significant. It starts without any."""
    runners_up: list[PartialSolution] = field(default_factory=list)
    """Solutions that came second in some round, and have not been followed yet."""
    rivals: list[PartialSolution] = field(default_factory=list)
    """Other solutions that were followed to their end and lost, the best first."""
    is_tie: bool = False
    """Whether the first rival fits about as well as the accepted solution."""
    rejected: list[PlacementResult] = field(default_factory=list)
    """The best placements of a further copy that were found but not accepted."""
    orientations: dict[int, Orientations] = field(default_factory=dict)
    """For each body, the result of its last rotation function."""
    log: list[RoundResult] = field(default_factory=list)
    best_by_group: dict[str, PartialSolution] = field(default_factory=dict)
    """The best solution in each space group, from the first round that had one in that group."""
    searched_groups: set[str] = field(default_factory=set)
    in_place: bool = False
    _inspected: tuple[PartialSolution, Inspection] | None = None

    @property
    def problem(self) -> Problem:
        return self.runner.problem

    @property
    def groups(self) -> list[str]:
        return [*self.likely_groups, *self.unlikely_groups]

    def empty(self, space_group: str) -> PartialSolution:
        return PartialSolution(space_group=space_group, density=self.problem.density)

    def parents(self, is_thorough: bool) -> list[PartialSolution]:
        """Returns what the next copy joins: the accepted solution, or nothing in each group."""
        groups = self.groups if is_thorough else self.likely_groups
        return [self.best] if self.best.bodies else list(map(self.empty, groups))

    def trials(
        self, parent: PartialSolution, level: SearchLevel, bodies: Sequence[int]
    ) -> list[TrialPlacement]:
        """Returns the trials of these bodies: alone, and in each tNCS set that has room."""
        contents, found, trials = self.contents, self.tncs, []
        self.runner.extend(contents.molecules_for([0, *bodies]))
        for body in bodies:
            sets = []
            if found is not None:
                more = (*parent.bodies, *[body] * found.repeats)
                most = contents.bodies[body].copies or more.count(body)
                if contents.has_room(more) and more.count(body) <= most:
                    sets = [(found.repeats, step) for step in found.steps]
            trials += make_trials(self.runner, parent, body, level, sets, len(bodies))
        return trials

    def search(self, level: SearchLevel) -> list[PlacementResult]:
        """Runs a whole round for the next copy, and returns its placements, the best first."""
        is_thorough, trials = level is not SEARCH_LEVELS[0], []
        for parent in self.parents(is_thorough):
            with_domains = is_thorough and self._group_weight(parent.space_group) > _USUAL_GROUP
            trials += self.trials(parent, level, list(self.contents.chances(parent, with_domains)))
        return self.place(trials, level, None)

    def place(
        self,
        trials: Sequence[TrialPlacement],
        level: SearchLevel,
        orientations: Mapping[int, Orientations] | None,
    ) -> list[PlacementResult]:
        """Runs a round for these trials, in known orientations or else with a rotation function."""
        if not (trials := [x for x in trials if orientations is None or x.body in orientations]):
            return []
        self.searched_groups |= {trial.parent.space_group for trial in trials}
        weights = np.array(list(map(self._weight, trials)))
        weights /= weights.max()
        trials, level = within_budget(self.problem, trials, weights, level)
        if orientations is None:
            self.orientations |= orient_bodies(self.runner, self.contents, trials, level)
        own = [(orientations or self.orientations)[trial.body] for trial in trials]
        return place_trials(self.runner, trials, own, level, weights)

    def _weight(self, trial: TrialPlacement) -> float:
        if trial.parent.bodies:
            return 1.0
        is_cut = trial.body >= self.contents.given
        return self._group_weight(trial.parent.space_group) * _DOMAIN_SHARE**is_cut

    def _group_weight(self, group: str) -> float:
        if group in self.unlikely_groups:
            return _UNLIKELY_SHARE
        if group == self.likely_groups[0] and screw_absences(group):
            return 1.0
        # Molecules pack far more often around screw axes than around plain ones.
        most = max(map(screw_absences, self.likely_groups))
        return max(((screw_absences(group) + 2) / (most + 2)) ** 2, _UNLIKELY_SHARE)

    def extend(
        self, parents: Sequence[PartialSolution], level: SearchLevel, least_chance: float = 0.0
    ) -> list[PlacementResult]:
        """Tries to add a copy to each of these solutions, without a new rotation function."""
        trials = []
        for parent in parents:
            chances = self.contents.chances(parent)
            trials += self.trials(parent, level, [n for n in chances if chances[n] > least_chance])
        return self.place(trials, level, self.orientations)

    def accept(self, placements: Sequence[PlacementResult], beaten: int = 0) -> bool:
        """Accepts a round's first placement if that is significant, and returns whether the
        solution has more copies than before. The last so many are `beaten` for good.
        """
        best = self.best
        if placements and placements[0].is_significant:
            best = significant_copies(self.runner, placements[0].solution)
        is_accepted = len(best.bodies) > len(self.best.bodies)
        if is_accepted:
            least = self.best.llg + RUNNER_UP * (placements[0].solution.llg - self.best.llg)
            self.runners_up += [
                c.solution
                for c in placements[1 : len(placements) - beaten]
                if c.solution.llg > least
            ]
            self.log_round(placements, True)
            self.move_to(best)
        return is_accepted

    def move_to(self, solution: PartialSolution) -> None:
        """Makes this the accepted solution, and forgets what was compared with the last one."""
        self.best, self.rejected, self.rivals, self.is_tie = solution, [], [], False

    def inspection(self) -> Inspection:
        """Returns what the atoms of the accepted solution show."""
        if self._inspected is None or self._inspected[0] is not self.best:
            splits = {n: self.contents.splits[n].of_atom for n in self.best.bodies}
            domains = {n: of_atom for n, of_atom in splits.items() if of_atom.any()}
            self._inspected = self.best, self.runner.run(inspect, [(self.best, domains)])[0]
        return self._inspected[1]

    def log_round(self, placements: Sequence[PlacementResult], is_accepted: bool) -> None:
        """Records the best placement of each body in each space group."""
        best = {(c.trial.body, c.solution.space_group): c for c in reversed(placements)}
        for placement in sorted(best.values(), key=lambda each: -each.solution.llg)[:_MOST_LOGGED]:
            scored = with_tfz(self.runner, placement)
            self.best_by_group.setdefault(placement.solution.space_group, scored.solution)
            attempt = RoundResult(
                copy=len(placement.solution.bodies),
                body=placement.trial.body,
                space_group=placement.solution.space_group,
                rfz=scored.scores.rfz,
                tfz=scored.scores.tfz,
                llg=placement.solution.llg,
                kept=is_accepted and placement is placements[0],
            )
            self.log.append(attempt)


def significant_copies(runner: TaskRunner, solution: PartialSolution) -> PartialSolution:
    """Refines a solution, and returns it with only the copies that the data support.

    A copy that was not significant when it was placed is scored again with the later copies in
    place. Beside a significant copy it needs less.
    """
    copies = range(len(solution.bodies))
    if len(copies) > 1 or not is_significant(solution, 0):
        (solution,) = runner.run(refine_solution, [(solution,)])
    scores = list(solution.scores)
    for n in copies:
        # Parallel copies raise each other's scores even if both are misplaced.
        if not is_significant(solution, n) and not _has_parallel(runner.problem, solution, n):
            (gain,) = runner.run(llg_contribution, [(solution, n)])
            (tfz,) = runner.run(compute_tfz, [(solution, n, 1)])
            scores[n] = replace(scores[n], gain=gain, tfz=tfz)
    solution = replace(solution, scores=tuple(scores))
    if not any(is_significant(solution, n) for n in copies):
        return replace(solution.only([]), llg=0.0)
    kept = [n for n in copies if is_significant(solution, n, MIN_GAIN)]
    if len(kept) == len(copies):
        return solution.confirmed(kept)
    # The new copies that remain must be significant without those that were removed.
    rest = solution.only(kept)
    cleared = tuple(own if own.is_confirmed else replace(own, gain=0.0) for own in rest.scores)
    (rest,) = runner.run(refine_solution, [(replace(rest, scores=cleared),)])
    return significant_copies(runner, rest)


def _has_parallel(problem: Problem, solution: PartialSolution, copy: int) -> bool:
    """Returns whether another copy of the same body has nearly the same orientation, up to
    symmetry.
    """
    rotations, own = rotations_of(solution.poses), solution.bodies[copy]
    traces = np.einsum("sij,cij->sc", problem.cartesian_rotations @ rotations[copy], rotations)
    parallel = (traces > 1 + 2 * np.cos(_PARALLEL_ANGLE)).any(axis=0) & np.equal(
        solution.bodies, own
    )
    return bool(parallel.sum() > 1)
