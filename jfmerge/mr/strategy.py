"""The course of a search: what is tried next, how thoroughly, and when to stop.

Cheap steps come first. Copies are added while they are clear, then the choices so far are
questioned, and only then is a further copy searched for at length.
"""

from collections import Counter
from dataclasses import replace

from jfmerge.mr.contents import Contents
from jfmerge.mr.hinges import cut_at_hinges, with_domain_attached
from jfmerge.mr.in_place import place_without_search
from jfmerge.mr.levels import SEARCH_LEVELS, SearchLevel
from jfmerge.mr.likelihood import DEFAULT_RMSD, MAX_EXPLAINED, expected_gain
from jfmerge.mr.placement import PlacementResult, distinct, with_tfz
from jfmerge.mr.rivals import go_back
from jfmerge.mr.rounds import Rounds, significant_copies
from jfmerge.mr.solutions import Problem
from jfmerge.mr.weak_placements import Morphing, carry_on, withdraw_if_weak

UNEXPLAINED_SHARE = 0.2
"""Unexplained density with this share of a body's volume may be that body."""
NEAR_CERTAINTY = 0.9
"""The probability of a further copy, by the Matthews estimate, that is hard to dismiss."""
# Chance reaches more than this in any search.
_HOPELESS_GAIN = 15.0
# For each level: how probable a further copy must be if the map cannot tell, the least gain of a
# placement that is morphed, and the work for that.
_MIN_CHANCE, _MORPHED_GAIN, _MORPHING_WORK = (0.0, 0.1, 0.4), (45.0, 35.0, 15.0), (1.0, 1.5e9, 5e9)
_MOST_RETURNS = 3


def run_search(rounds: Rounds) -> None:
    """Searches until the solution is complete, or more effort cannot help."""
    given = rounds.contents.bodies[: rounds.contents.given]
    if placed := place_without_search(rounds.runner, given, rounds.parents(False)):
        for placement in placed:
            rounds.log_round([placement], True)
        rounds.in_place = True
        rounds.searched_groups |= set(rounds.likely_groups)
        rounds.best = significant_copies(rounds.runner, placed[-1].solution)
    returns, tried_apart, settled = 0, set[tuple[int, int]](), rounds.empty("")
    while True:
        _add_clear_copies(rounds)
        if rounds.best.bodies:
            if rounds.best is not settled and go_back(rounds, returns < _MOST_RETURNS):
                returns += 1
                continue
            had_rivals = bool(rounds.runners_up)
            if _cut_at_hinges(rounds, tried_apart, False):
                settled = settled if had_rivals else rounds.best
                continue
        if _add_weak_copy(rounds):
            continue
        # Bending a bundle does not settle a tie over its register.
        if rounds.is_tie or not _cut_at_hinges(rounds, tried_apart, True):
            break
    withdraw_if_weak(rounds)
    if rounds.best.bodies or not rounds.accept(_overlapping(rounds)):
        rounds.rejected[:1] = [with_tfz(rounds.runner, each) for each in rounds.rejected[:1]]
        rounds.log_round(rounds.rejected, False)


def _overlapping(rounds: Rounds) -> list[PlacementResult]:
    """Returns a first copy that fits well although it does not pack, if there is one. A model may
    hold chains that symmetry relates.
    """
    level, bodies = SEARCH_LEVELS[0], list(range(rounds.contents.given))
    trials = [x for parent in rounds.parents(False) for x in rounds.trials(parent, level, bodies)]
    trials = [replace(trial, may_clash=True) for trial in trials if trial.repeats == 1]
    return rounds.place(trials, replace(level, peaks=4, points=4, fewest=8), rounds.orientations)


def _add_clear_copies(rounds: Rounds) -> None:
    """Adds copies at the first level. One rotation function often holds those of several."""
    while chances := rounds.contents.chances(rounds.best):
        level = _first_level(rounds)
        is_likely = rounds.best.bodies and max(chances.values()) > _MIN_CHANCE[2]
        if is_likely and rounds.accept(rounds.extend([rounds.best], level)):
            continue
        if attached := with_domain_attached(rounds.runner, rounds.contents, rounds.best):
            rounds.move_to(attached)
            continue
        if not _levels(rounds):
            break
        if not rounds.accept(found := rounds.search(level)):
            rounds.rejected = found
            return
    rounds.rejected = []


def _first_level(rounds: Rounds) -> SearchLevel:
    """A rod fits the direction of helices in any turn about its axis, so it needs more
    orientations.
    """
    contents = rounds.contents
    return SEARCH_LEVELS[any(contents.molecules[n].is_rod for n in contents.chances(rounds.best))]


def _cut_at_hinges(rounds: Rounds, tried: set[tuple[int, int]], bundles: bool) -> bool:
    """Lets the domains of one more body move apart. Returns whether they did.

    `bundles` are cut last, since a further copy of one would be much harder to find in parts.
    """
    contents, best = rounds.contents, rounds.best
    for body, count in Counter(best.bodies).items():
        is_due = contents.may_cut(body) and contents.molecules[body].is_bundle == bundles
        if is_due and (body, count) not in tried:
            tried.add((body, count))
            if cut_at_hinges(rounds, body):
                return True
    return False


def _levels(rounds: Rounds) -> int:
    """Returns at how many levels the next copy is worth searching for."""
    contents, best = rounds.contents, rounds.best
    if not (chances := contents.chances(best)):
        return 0
    if not best.bodies:
        return 1 if is_hopeless(rounds) else len(SEARCH_LEVELS)
    if any(chance == 1 and body < contents.given for body, chance in chances.items()):
        return len(SEARCH_LEVELS)
    volume, is_sharp = rounds.inspection().unexplained
    wanted = (
        [body, *contents.siblings(body)[: None if x < 1 else 0]] for body, x in chances.items()
    )
    least = UNEXPLAINED_SHARE * min(map(contents.volume, wanted))
    if volume > least:
        return 1 if rounds.in_place else len(SEARCH_LEVELS)
    if is_sharp:
        # A mobile copy hardly shows in the map, so a likely one is still searched for.
        chance = 0.0 if rounds.in_place else max(chances.values())
        is_wanted = volume > least / 2 or max(chances.values()) == 1 or chance > _MIN_CHANCE[2]
        return 2 if chance > NEAR_CERTAINTY else int(is_wanted)
    return sum(max(chances.values()) > each for each in _MIN_CHANCE)


def _add_weak_copy(rounds: Rounds) -> bool:
    """Goes on from the first level's placements. Returns whether a copy was accepted."""
    morphing, found, sets = Morphing(rounds), rounds.rejected, list[PlacementResult]()
    for depth, level in enumerate(SEARCH_LEVELS[: _levels(rounds)]):
        # A rod has been through the second level already.
        if depth and level is not _first_level(rounds):
            if sets:
                level = replace(level, translation_work=level.translation_work / 2)
            found = sorted([*rounds.search(level), *found], key=PlacementResult.rank, reverse=True)
            if rounds.accept(found := distinct(rounds.problem, found)):
                return True
        if morphing.confirms_one(found, _MORPHED_GAIN[depth], _MORPHING_WORK[depth]):
            return True
        sets = carry_on(rounds, found) if depth else []
        if rounds.accept(sets) or morphing.confirms_one(sets, _MORPHED_GAIN[1], 1.0):
            return True
    rounds.rejected = morphing.best_first([*found, *sets])
    return False


def expected_gains(problem: Problem, contents: Contents) -> list[float]:
    """Returns the LLG that the first copy of each body should bring, if it has the error that its
    sequence suggests, or else the default one.
    """
    found = []
    for molecule in contents.molecules:
        share = min(problem.density * molecule.scattering, MAX_EXPLAINED, molecule.present)
        found.append(expected_gain(problem.target, share, molecule.rmsd or DEFAULT_RMSD).total)
    return found


def is_hopeless(rounds: Rounds) -> bool:
    """Returns whether chance would hide two copies of any body, even of a nearly exact one."""
    problem = rounds.problem
    largest = problem.scattering(tuple(range(rounds.contents.given))).max()
    share = min(2 * problem.density * largest, MAX_EXPLAINED)
    return expected_gain(problem.target, share, DEFAULT_RMSD / 2).total < _HOPELESS_GAIN
