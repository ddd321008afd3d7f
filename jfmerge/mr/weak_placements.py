"""What is done with placements that are not significant: they are carried through further rounds,
in which later copies may bear them out, and they are morphed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jfmerge.mr.candidates import MAX_CLASHES
from jfmerge.mr.equivalence import are_same_solution
from jfmerge.mr.levels import SEARCH_LEVELS
from jfmerge.mr.morphing import FOLDS, cross_validated, morph, morphing_work
from jfmerge.mr.placement import PlacementResult, distinct, with_tfz
from jfmerge.mr.rigid_body import llg_contribution
from jfmerge.mr.rounds import Rounds
from jfmerge.mr.solutions import (
    CLEAR_GAIN,
    MIN_TFZ,
    Evidence,
    PartialSolution,
    Problem,
    TrialPlacement,
    matches_earlier_copies,
)

CONFIRMING_GAIN = 60.0
"""The gain in the free LLG that confirms a placement."""
STANDING_GAIN = 80.0
"""The free LLG that a solution needs in the end if its LLG has stayed low. The best of many wrong
placements reaches `CONFIRMING_GAIN` in about one search in a hundred.
"""
# For each reflection. A wrong first copy can gain nearly this much from patterns that normalisation
# has left, such as those of a nucleic acid's helices, and that does not average out.
_SYSTEMATIC = 1 / 400
# An anomalous peak of this many σ is far above noise, and then half of that gain is enough.
_CONFIRMING_PEAK = 7.0
# A placement with so many times less free gain than the best is no rival.
_ABOVE_THE_REST = 2.0
_LEAST_TFZ, _RISE_OF_A_FRAGMENT = 5.0, 1.5

_BEAM_WIDTH, _MOST_ROUNDS = 10, 3
_BEAM_LEVEL = replace(SEARCH_LEVELS[1], translation_work=3e9, fewest=40, fully_refined=_BEAM_WIDTH)
_LEAST_CHANCE = 0.5
# Each of several weak copies must bring this share of their mean gain.
_OF_MEAN_GAIN = 0.4


def least_free_gain(problem: Problem) -> float:
    """Returns the free LLG that a wrong first copy can gain from patterns in these data."""
    return _SYSTEMATIC * len(problem.target.hkl)


def carry_on(rounds: Rounds, placements: Sequence[PlacementResult]) -> list[PlacementResult]:
    """Adds further copies to the best placements, for as long as the cell should hold more and none
    is significant. Returns the placements of the last round that found any.

    The signal of n right copies grows as n², and that of wrong ones only as n.
    """
    found: list[PlacementResult] = []
    # Beside copies that bring so much, a right one would have been significant by itself.
    for _ in range(_MOST_ROUNDS if rounds.best.llg < 3 * CLEAR_GAIN else 0):
        beam = [each.solution for each in (found or placements)[:_BEAM_WIDTH]]
        if not (further := rounds.extend(beam, _BEAM_LEVEL, _LEAST_CHANCE)):
            break
        found = further
        *_, before, last = (each.gain for each in found[0].solution.scores)
        if found[0].is_significant or last < before:
            break
    return found


@dataclass
class Morphing:
    """Morphs the weak placements of one further copy, each at most once."""

    rounds: Rounds
    tried: list[tuple[PlacementResult, float]] = field(default_factory=list)
    """Each with its posterior in the first fold."""

    def best_first(self, placements: Sequence[PlacementResult]) -> list[PlacementResult]:
        """Returns the distinct placements, with those that were morphed in front."""
        tried = sorted(self.tried, key=lambda each: (-_free_gain(each[0]), -each[1]))
        return distinct(self.rounds.problem, [*(each for each, _ in tried), *placements])

    def confirms_one(
        self, placements: Sequence[PlacementResult], least: float, work: float
    ) -> bool:
        """Morphs the placements that gain at least so much, as far as the work allows, and accepts
        the best if its evidence suffices.
        """
        rounds, problem = self.rounds, self.rounds.problem
        chosen = []
        for each in placements:
            own, new = each.solution, self._new_copies(each.solution)
            gain = own.llg - rounds.best.llg
            if (
                work > 0
                and gain >= least * len(new) ** 0.5
                and own.clashes <= MAX_CLASHES
                and not any(are_same_solution(problem, own, x.solution) for x, _ in self.tried)
            ):
                chosen.append(each)
                work -= morphing_work(
                    problem, sum(len(problem.molecules[own.bodies[n]].xyz) for n in new)
                )
        if not chosen:
            return False
        tasks = [(each.solution, self._new_copies(each.solution)) for each in chosen]
        first = rounds.runner.run(morph, [(*task, 0) for task in tasks])
        order = sorted(range(len(chosen)), key=lambda n: -first[n].posterior)
        top = [n for n in order[:2] if first[n].posterior > 0.75 * first[order[0]].posterior]
        # Even with the free reflections as good as the working ones, a lower one could not pass.
        top = [n for n in top if first[n].posterior > CONFIRMING_GAIN / 2 * (FOLDS - 1) / FOLDS]
        validated = cross_validated(rounds.runner, [tasks[n] for n in top], [first[n] for n in top])
        for n, solution in zip(top, validated, strict=True):
            chosen[n] = replace(chosen[n], solution=solution)
        self.tried += [(each, own.posterior) for each, own in zip(chosen, first, strict=True)]
        best, *others = self.best_first(placements)
        if best not in chosen or not self._is_confirmed(best.solution):
            return False
        # Helices that only point the right way gain something at any position.
        if (best := with_tfz(rounds.runner, best)).scores.tfz < _LEAST_TFZ:
            return False
        confirmed = best.solution.confirmed(self._supported_copies(best.solution))
        beaten = sum(_free_gain(each) < _free_gain(best) / _ABOVE_THE_REST for each in others)
        return rounds.accept([replace(best, solution=confirmed), *others], beaten)

    def _new_copies(self, solution: PartialSolution) -> list[int]:
        return list(range(len(self.rounds.best.bodies), len(solution.bodies)))

    def _is_confirmed(self, solution: PartialSolution) -> bool:
        if (evidence := solution.evidence) is None:
            return False
        has_peak = (
            evidence.anomalous_peak or 0
        ) >= _CONFIRMING_PEAK and not self.rounds.best.bodies
        least = 0 if self.rounds.best.bodies else least_free_gain(self.rounds.problem)
        is_high = evidence.free_gain >= max(CONFIRMING_GAIN, least) / (1 + has_peak)
        # Chance gives a wrong placement its gain, and morphing can only take that away.
        # A helix on another helix keeps its gain, so it must show more.
        factor = (
            _RISE_OF_A_FRAGMENT
            if self.rounds.problem.molecules[solution.bodies[-1]].is_fragment
            else 1.0
        )
        has_risen = evidence.free_gain > factor * (solution.llg - self.rounds.best.llg)
        last = len(solution.bodies) - 1
        return is_high and has_risen and matches_earlier_copies(solution, last, evidence.free_gain)

    def _supported_copies(self, solution: PartialSolution) -> list[int]:
        if len(new := self._new_copies(solution)) == 1:
            return new
        gains = self.rounds.runner.run(llg_contribution, [(solution, n) for n in new])
        least = _OF_MEAN_GAIN * sum(gains) / len(gains)
        return [n for n, gain in zip(new, gains, strict=True) if gain >= least]


def withdraw_if_weak(rounds: Rounds) -> None:
    """Takes back a solution that only just passed, and that no later step has borne out."""
    best, evidence = rounds.best, rounds.best.evidence or Evidence(0.0, None)
    has_peak = (evidence.anomalous_peak or 0) >= _CONFIRMING_PEAK
    needed = CONFIRMING_GAIN if has_peak else STANDING_GAIN
    # Without symmetry mates, a model's intensities vary so smoothly that free reflections share
    # much with their working neighbours.
    is_clear = any(x.tfz >= MIN_TFZ and x.gain >= CLEAR_GAIN for x in best.scores)
    factor = 2 if len(rounds.problem.rotations) == 1 and not is_clear else 1
    if best.bodies and best.llg < factor * CLEAR_GAIN and evidence.free_gain < factor * needed:
        candidates = [best, *rounds.rivals]
        rounds.move_to(rounds.empty(best.space_group))
        rounds.log = [replace(each, kept=False) for each in rounds.log]
        rounds.rejected = [
            PlacementResult(TrialPlacement(x.without(len(x.bodies) - 1), x.bodies[-1], 0), x)
            for x in candidates
        ]


def _free_gain(placement: PlacementResult) -> float:
    return placement.solution.free_gain or 0.0
