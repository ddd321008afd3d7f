"""Going back: the placements that came second, and the other space groups, are followed to their
end and compared with the accepted solution.

A helix out of register, or a group with one wrong screw axis, can lead in the first round and lose
in the last.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.mr.candidates import MAX_CLASHES, search_translations
from jfmerge.mr.data import other_groups
from jfmerge.mr.equivalence import are_same, is_part_of, shared_copies
from jfmerge.mr.levels import SEARCH_LEVELS
from jfmerge.mr.morphing import cross_validated
from jfmerge.mr.placement import make_trials, refine_best
from jfmerge.mr.rigid_body import refine_solution, rescore_solution
from jfmerge.mr.rotation import Orientations, orientations_of
from jfmerge.mr.rounds import RUNNER_UP, Rounds, significant_copies
from jfmerge.mr.solutions import (
    CLEAR_GAIN,
    MAX_CLEAN_CLASHES,
    MIN_GAIN,
    RIVAL_LLG_GAP,
    PartialSolution,
)

_MOST_FOLLOWED, _MOST_ORIENTATIONS = 5, 4
# A half-right position has up to two thirds of the LLG, and one on a symmetry axis can have as much
# as the right one.
_FOR_OVERLAP = 1.5
# A solution whose own copies bring this share of what the best one's do is compared by morphing.
_CLOSE = 0.6
# A placement must lead another in its own space group by this share of its gain, both before and
# after morphing, or else have this many times its free gain.
_CLEAR_LEAD, _DECISIVE = 0.2, 1.7
_FALLEN_BEHIND = 0.5
# Every 20° about a body's longest axis, and the same end over end.
_ABOUT_THE_AXIS = Rotation.from_euler(
    "XZ", list(product((0, 180), range(0, 360, 20))), degrees=True
)
# A factor on the LLG, which another translation alone can change by some per cent.
_CLEARLY_BETTER = 1.1
_LEVEL = replace(SEARCH_LEVELS[0], points=100, rescored=80, refined=8, fully_refined=2)


def elsewhere(rounds: Rounds, groups: Sequence[str]) -> list[PartialSolution]:
    """Returns first copies in the accepted solution's orientations that fit nearly as well in these
    space groups, or better where they clash.

    A wrong group shares some operators with the true one, so it too can give a significant LLG. So
    can a half-right position that has taken the place of one that does not pack.
    """
    best, runner, level = rounds.best, rounds.runner, SEARCH_LEVELS[0]
    worth = rounds.problem.scattering(best.bodies) * np.exp(-(best.rmsd**2))
    body = best.bodies[int(np.argmax(worth))]
    parents = map(rounds.empty, dict.fromkeys([best.space_group, *groups]))
    trials = [trial for parent in parents for trial in rounds.trials(parent, level, [body])]
    # A tNCS set would put a model that already holds the translation on top of itself.
    trials = [replace(trial, may_clash=trial.repeats == 1) for trial in trials]
    own = best.poses[np.equal(best.bodies, body)][:_MOST_ORIENTATIONS]
    found = search_translations(runner, trials, [orientations_of(own)] * len(trials), 1, 1)
    gains = np.array([each.llg.max(initial=0) for each in found])
    least = max(RUNNER_UP * gains.max(), MIN_GAIN / 4)
    solutions: list[PartialSolution] = []
    for trial, places in sorted(
        zip(trials, found, strict=True), key=lambda x: -x[1].llg.max(initial=0)
    ):
        group = trial.parent.space_group
        if group == best.space_group:
            known = [
                are_same(rounds.problem, group, body, places.poses, pose, True) for pose in own
            ]
            places = places.take(~np.any(known, axis=0) & (trial.repeats == 1))
        if group in groups and all(each.space_group != group for each in solutions):
            solutions += [
                x.solution
                for x in refine_best(runner, [trial], [places.take(places.llg > least)], 2)
            ]
    return solutions


def go_back(rounds: Rounds, may_return: bool) -> bool:
    """Follows the runners-up and the other space groups. Returns whether one of them has replaced
    the accepted solution. Unless the search `may_return`, a better one only makes a tie.
    """
    best, problem = rounds.best, rounds.problem
    rounds.searched_groups |= set(rounds.groups)
    starts = [*elsewhere(rounds, rounds.groups), *rounds.runners_up]
    starts = [each for each in starts if _has_same_forms(rounds, each)]
    starts = [each for each in starts if not is_part_of(problem, each, best)]
    if best.clashes > MAX_CLEAN_CLASHES and len(best.bodies) > 1:
        # A later copy that clashes may be the right one, and an earlier one the cause.
        last = max(n for n, own in enumerate(best.scores) if own.clashes > MAX_CLEAN_CLASHES)
        starts.insert(0, rounds.runner.run(refine_solution, [(best.only([last]),)])[0])
    ends: list[PartialSolution] = []
    for start in starts[: 2 * _MOST_FOLLOWED]:
        if len(ends) < _MOST_FOLLOWED and not any(is_part_of(problem, start, x) for x in ends):
            ends.append(_followed(rounds, start))
    ends = [
        each for each in [*ends, *_out_of_register(rounds)] if not is_part_of(problem, each, best)
    ]
    rounds.rivals, rounds.is_tie = sorted(ends, key=lambda each: -merit(rounds, each)), False
    # Only those that are still near are worth following again, should the solution grow.
    rounds.runners_up = [each for each in rounds.rivals if each.llg > RUNNER_UP * best.llg]
    if not ends or not _compare_with_rival(rounds):
        return False
    if not may_return:
        rounds.is_tie = True
        return False
    winner, *losers = [rounds.rivals[0], rounds.best, *rounds.rivals[1:]]
    rounds.move_to(significant_copies(rounds.runner, _as_confirmed(winner)))
    rounds.runners_up, rounds.in_place = losers, False
    return True


def _out_of_register(rounds: Rounds) -> list[PartialSolution]:
    """Returns, for each copy of a rod or a small body, the solution with that copy in its second
    best place. One helix fits another in many ways, of which at most one is right.
    """
    best, problem, found = rounds.best, rounds.problem, []
    for n, body in enumerate(best.bodies):
        if not problem.molecules[body].is_fragment or rounds.contents.siblings(body):
            continue
        rest = (
            rounds.runner.run(rescore_solution, [(best.without(n),)])[0]
            if len(best.bodies) > 1
            else rounds.empty(best.space_group)
        )
        turns = Rotation.from_matrix(best.poses[n, :9].reshape(3, 3)) * _ABOUT_THE_AXIS
        own = Orientations(turns.as_quat(), np.zeros(len(turns)), np.zeros(len(turns)))
        known = rounds.orientations.get(body, own.first(0)).first(_LEVEL.points // 2)
        orientations = own.joined(known._replace(score=0 * known.score))
        trials = make_trials(rounds.runner, rest, body, SEARCH_LEVELS[1])
        (places,) = search_translations(
            rounds.runner, trials, [orientations], _LEVEL.rescored, _LEVEL.refined
        )
        places = places.take(
            ~are_same(problem, best.space_group, body, places.poses, best.poses[n], not rest.bodies)
        )
        found += [each.solution for each in refine_best(rounds.runner, trials, [places], 2)[:1]]
    return found


def better_group(rounds: Rounds) -> str | None:
    """Returns a space group that the job did not allow, but that fits clearly better."""
    if not (groups := other_groups(rounds.groups)):
        return None
    ends = [_followed(rounds, each) for each in elsewhere(rounds, groups)[:_MOST_FOLLOWED]]
    least = _CLEARLY_BETTER * rounds.best.llg + RIVAL_LLG_GAP
    better = max((each for each in ends if each.llg > least), key=lambda x: x.llg, default=None)
    return better.space_group if better else None


def _as_confirmed(solution: PartialSolution) -> PartialSolution:
    """A solution that beats a significant one is significant in at least its strongest copy."""
    gains = np.array([each.gain for each in solution.scores])
    return solution.confirmed(np.flatnonzero(gains >= min(gains.max(), CLEAR_GAIN)).tolist())


def _has_same_forms(rounds: Rounds, solution: PartialSolution) -> bool:
    """Another model, or a domain, at the same site is no rival but the same answer."""
    contents = rounds.contents
    return all(
        contents.form_in(solution, component) in (None, contents.form_in(rounds.best, component))
        for component in contents.forms
    )


def _followed(rounds: Rounds, solution: PartialSolution) -> PartialSolution:
    """Adds copies in the accepted solution's orientations, and in the best known others."""
    best, orientations = rounds.best, dict[int, Orientations]()
    for body in set(best.bodies):
        own = orientations_of(best.poses[np.equal(best.bodies, body)])
        known = rounds.orientations.get(body, own.first(0)).first(_LEVEL.points)
        orientations[body] = own._replace(score=own.score + known.score.max(initial=0)).joined(
            known
        )
    least = min(MIN_GAIN, *(each.gain for each in best.scores)) / 2
    while len(solution.bodies) < len(best.bodies):
        # The LLG of right copies grows at most as the square of their share of the scattering.
        share = sum(rounds.problem.scattering(solution.bodies)) / sum(
            rounds.problem.scattering(best.bodies)
        )
        if solution.llg < _FALLEN_BEHIND * share**2 * best.llg or solution.clashes > MAX_CLASHES:
            break
        bodies = [body for body in rounds.contents.chances(solution) if body in orientations]
        found = rounds.place(rounds.trials(solution, _LEVEL, bodies), _LEVEL, orientations)
        if not found or found[0].scores.gain < least:
            break
        solution = found[0].solution
    return rounds.runner.run(refine_solution, [(solution,)])[0]


def merit(rounds: Rounds, solution: PartialSolution, llg: float | None = None) -> float:
    """Returns the LLG, less a penalty for clashes and for a group that the absences are against."""
    penalty = MIN_GAIN * sum(each.clashes > MAX_CLEAN_CLASHES for each in solution.scores)
    penalty += RIVAL_LLG_GAP / 2 * (solution.space_group in rounds.unlikely_groups)
    return (solution.llg if llg is None else llg) / _FOR_OVERLAP ** (
        solution.clashes > MAX_CLASHES
    ) - penalty


def _compare_with_rival(rounds: Rounds) -> bool:
    """Returns whether the first rival is better than the accepted solution. If it is close, the
    copies in which they differ are morphed, and the free LLG decides. Both then keep that evidence,
    and `is_tie` is set.
    """
    best, rival, problem = rounds.best, rounds.rivals[0], rounds.problem
    pairs = [
        (own, sorted(set(range(len(own.bodies))) - set(shared_copies(problem, own, other))))
        for own, other in ((best, rival), (rival, best))
    ]
    lead = merit(rounds, best) - merit(rounds, rival)
    at_stake = min(sum(best.scores[n].gain for n in pairs[0][1]), best.llg)
    if not pairs[0][1] or abs(lead) > max(RIVAL_LLG_GAP, (1 - _CLOSE) * at_stake):
        return lead < 0
    rounds.best, rounds.rivals[0] = both = cross_validated(rounds.runner, pairs)
    own, other = (merit(rounds, each, each.free_gain) for each in both)
    free, rigid = abs(own - other), lead if own >= other else -lead
    is_tie = free < RIVAL_LLG_GAP
    if rival.space_group == best.space_group and max(own, other) < _DECISIVE * min(own, other):
        # A wrong model has several placements that are alike, and a right one has one that leads.
        is_tie |= free < _CLEAR_LEAD * max(own, other) or rigid < _CLEAR_LEAD * at_stake
    rounds.is_tie = is_tie and not _is_further_copy(rounds, rival.only(pairs[1][1]))
    return other > own


def _is_further_copy(rounds: Rounds, rival: PartialSolution) -> bool:
    """Returns whether a rival's own copies are in the crystal too, beside the accepted ones.

    That happens if the job asks for too few copies. A rod fits anywhere along another, so its
    orientation proves nothing.
    """
    best = rounds.best
    if rival.space_group != best.space_group or not rival.bodies:
        return False
    if rounds.problem.molecules[body := rival.bodies[0]].is_fragment:
        return False
    orientations = {body: orientations_of(rival.poses[:1])}
    found = rounds.place(rounds.trials(best, _LEVEL, [body]), _LEVEL, orientations)
    return bool(found) and found[0].is_significant and found[0].scores.clashes <= MAX_CLEAN_CLASHES
