"""The verdict on a search (solved, partial or not solved), with its reason in words.

A solution whose copies are all significant can still be half wrong, or lack a copy. So its fit
along each chain, its rivals and the density that it leaves unexplained all have a say.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jfmerge.merging.twinning import Twinning
from jfmerge.mr.completeness import is_connected
from jfmerge.mr.contents import Contents
from jfmerge.mr.molecule import SMALL
from jfmerge.mr.rounds import Rounds
from jfmerge.mr.solutions import CLEAR_GAIN, MAX_CLEAN_CLASHES, MIN_TFZ, CopyScores
from jfmerge.mr.strategy import NEAR_CERTAINTY, UNEXPLAINED_SHARE, is_hopeless
from jfmerge.mr.weak_placements import STANDING_GAIN, least_free_gain
from jfmerge.records.search import Copy, Verdict

# Wrong placements reach a little less than these by chance.
_SUGGESTIVE_TFZ, _SUGGESTIVE_GAIN = 7.5, 45.0
_MIN_CHANCE_TO_MENTION = 0.3
_LOOSE_TO_MENTION = 0.3
_NEARLY_EXACT = 0.93
_MOSTLY_OVERLAPPING = 0.7
# In residues. A smaller model may be a single helix or hairpin, which fits many proteins.
_DISTINCTIVE_SIZE = 30
# The share of a model's residues that a large chain has.
_LARGE_CHAIN = 0.12
# The most that may be left out of a solved copy. If few residues remain, they may be
# one or two helices that lie on those of another protein, and the second limit holds.
_MOST_LEFT_OUT, _MOST_OF_SMALL = 0.5, 0.2
# The occupancy of side chains, relative to the main chain. It is 0.2 to 0.6 for a distant
# homologue, 0.6 to 1 for a close one, about 0 out of register, and up to 0.4 for a helix on an
# unrelated helix.
_LEAST_SIDE_CHAINS, _SIDE_CHAINS_OF_SMALL = 0.1, 0.5
_MOSTLY = 0.75
# As a share of one copy's volume, so that a missing copy still shows.
_MOST_EXPLAINED_BY_PRUNING = 0.4
# In Å. The helices of two unrelated small proteins can be laid on each other about this well.
_CHANCE_RMSD = 1.2


@dataclass(frozen=True, kw_only=True)
class Checks:
    """The findings of the checks on a solution, and of the twinning test on the data."""

    better_group: str | None = None
    twinning: Twinning | None = None
    """None unless the data look twinned."""
    has_twin_law: bool = False


def verdict_on(
    rounds: Rounds, checks: Checks, copies: Sequence[Copy]
) -> tuple[Verdict, str, tuple[str, ...]]:
    """Returns the verdict, the sentences that give its reason, and the codes of the doubts that
    make it `partial`. `copies` have the final scores of the accepted solution.
    """
    doubts: dict[str, str] = {}
    verdict: Verdict
    if not rounds.best.bodies:
        verdict, reason = "not solved", _failure_reason(rounds)
    elif doubts := dict(_find_doubts(rounds, checks)):
        verdict, reason = (
            "partial",
            f"{_placed_text(rounds, copies)}, but {next(iter(doubts.values()))}.",
        )
    else:
        clean = f"the packing is clean, with {_solvent(rounds):.0%} solvent"
        verdict, reason = "solved", f"{_placed_text(rounds, copies)}; {clean}."
    return verdict, " ".join([reason, *_remarks(rounds, checks, verdict)]), tuple(doubts)


def _failure_reason(rounds: Rounds) -> str:
    if not rounds.rejected:
        return "No placement packs in the cell."
    best = rounds.rejected[0]
    reason = f"The best placement has TFZ {best.scores.tfz:.1f} and LLG {best.solution.llg:.0f}"
    if evidence := best.solution.evidence:
        reason += f", and a free LLG of {max(evidence.free_gain, 0):.0f} after morphing"
    reason += (
        f"; a solution needs TFZ {MIN_TFZ:g} and LLG {CLEAR_GAIN:g}, "
        f"or a free LLG, clearly raised by morphing, of at least {STANDING_GAIN:g}."
    )
    if len(rounds.problem.rotations) == 1:
        reason += " In P1 the free LLG must be twice as high."
    if (least := least_free_gain(rounds.problem)) > STANDING_GAIN:
        reason += f" With so many reflections it must reach {least:.0f}."
    if is_hopeless(rounds):
        reason += (
            " The search was short, since even an exact model would be too small for these data."
        )
    return reason


def _placed_text(rounds: Rounds, copies: Sequence[Copy]) -> str:
    best = rounds.best
    is_cut = [bool(rounds.contents.siblings(body)) for body in best.bodies]
    one, many = ("domain", "domains") if any(is_cut) else ("copy", "copies")
    many = "copies and domains" if any(is_cut) and not all(is_cut) else many
    count, weakest = len(best.bodies), min(copies, key=lambda each: each.gain)
    placed = f"{count} {many} are placed, the weakest" if count > 1 else f"1 {one} is placed"
    text = f"{placed} with {_scores_text(weakest)}"
    if evidence := best.evidence:
        text += f"; the free LLG after morphing is {evidence.free_gain:.0f}"
    return text


def _solvent(rounds: Rounds) -> float:
    contents, bodies = rounds.contents, rounds.best.bodies
    if _has_too_much_sequence(rounds):
        return contents.asu.solvent(contents.volume_of_atoms(bodies))
    return contents.asu.solvent(contents.volume(bodies))


def _has_too_much_sequence(rounds: Rounds) -> bool:
    contents, bodies = rounds.contents, rounds.best.bodies
    is_given = any(contents.bodies[n].target_mass for n in bodies)
    return is_given and not contents.asu.holds(contents.volume(bodies))


def _loose_parts(rounds: Rounds) -> dict[str, float]:
    """Returns, by name, the share of a body that neither fits closely nor was pruned."""
    contents, fit, found = rounds.contents, rounds.inspection(), dict[str, float]()
    for body, fitting, kept in zip(rounds.best.bodies, fit.fitting, fit.kept, strict=True):
        loose, name = kept & ~fitting, contents.bodies[body].name
        if loose.mean() > _LOOSE_TO_MENTION:
            found[name] = max(found.get(name, 0), float(loose.mean()))
    return found


class _LeftOut(NamedTuple):
    """What the worst copy of a component has lost by pruning, or with a domain."""

    name: str
    share: float
    is_too_much: bool


def _left_out(rounds: Rounds) -> Iterator[_LeftOut]:
    contents, best, fit = rounds.contents, rounds.best, rounds.inspection()
    for form in filter(None, (contents.form_in(best, each) for each in contents.forms)):
        whole = contents.whole_of(form[0])
        sizes, lost, is_domain_lost = [], [], False
        for body in form:
            copies = [own for own, n in zip(fit.kept, best.bodies, strict=True) if n == body]
            residues = np.unique(contents.bodies[body].residue)
            if body >= contents.given and len(copies) < contents.copies(best, form):
                copies.append(np.zeros(len(residues), bool))
            sizes.append(len(residues))
            lost.append(max((int((~own).sum()) for own in copies), default=0))
            for domain in contents.domains.get(body, [body] * (len(form) > 1)):
                inside = np.isin(residues, contents.bodies[domain].residue)
                # A domain that leaves no density may be disordered, or not in the crystal at all.
                is_seen = fit.unexplained.volume > UNEXPLAINED_SHARE * contents.volume([domain])
                is_lost = any((~own[inside]).mean() > _MOSTLY for own in copies)
                is_domain_lost |= is_lost and (is_seen or not fit.unexplained.is_sharp)
        share, is_small = sum(lost) / sum(sizes), sum(sizes) - sum(lost) < SMALL
        is_too_much = is_domain_lost or share > (_MOST_OF_SMALL if is_small else _MOST_LEFT_OUT)
        yield _LeftOut(contents.bodies[whole].name, share, is_too_much)


def _idle_chain(rounds: Rounds) -> str | None:
    """Returns the name of a large chain that the data contradict, beside others that fit."""
    for n, kept in zip(rounds.best.bodies, rounds.inspection().kept, strict=True):
        body = rounds.contents.bodies[n]
        names, chain, sizes = np.unique(
            body.chain[body.trace], return_inverse=True, return_counts=True
        )
        # A domain may hold just the end of a chain.
        residues = rounds.contents.bodies[rounds.contents.whole_of(n)].trace.sum()
        is_idle = (np.bincount(chain, ~kept) > _MOSTLY * sizes) & (sizes >= _LARGE_CHAIN * residues)
        if is_idle.any() and len(names) > 1:
            return f"chain {names[is_idle][0]} of {body.name}"
    return None


def _without_side_chains(rounds: Rounds) -> str | None:
    """Returns the name of a model of which the data support a copy's main chain, but hardly its
    side chains. A small one needs more support in some copy, since it could lie on helices of any
    protein. Domains hold each other in register and are judged together, unless they are a rod's.
    """
    contents, fit = rounds.contents, rounds.inspection()
    wholes = np.array(list(map(contents.whole_of, rounds.best.bodies)))
    for whole in dict.fromkeys(wholes.tolist()):
        occupancy, sigma = fit.side_chains[wholes == whole].T
        if whole not in rounds.best.bodies and not contents.molecules[whole].is_rod:
            occupancy, weight = np.average(occupancy, weights=sigma**-2, returned=True)
            sigma = weight**-0.5
        if np.min(occupancy + 2 * sigma) < _LEAST_SIDE_CHAINS or (
            _is_small(contents, whole) and np.max(occupancy + sigma / 2) < _SIDE_CHAINS_OF_SMALL
        ):
            return contents.bodies[whole].name
    return None


def _loose_small_model(rounds: Rounds) -> str | None:
    """Returns the name of a small model of which no copy fits better than by chance."""
    best, contents = rounds.best, rounds.contents
    copies = zip(best.bodies, best.rmsd, rounds.inspection().fitting, strict=True)
    close = {n for n, rmsd, fitting in copies if rmsd <= _CHANCE_RMSD and fitting.mean() >= _MOSTLY}
    loose = (n for n in best.bodies if n not in close and _is_small(contents, n))
    return next((contents.bodies[n].name for n in loose), None)


def _clashing_share(rounds: Rounds) -> float:
    """Returns that of the worst copy. If it was cut, each domain counts in its worst copy."""
    contents, bodies, shares = rounds.contents, rounds.best.bodies, []
    worst = {n: rounds.inspection().clashes[np.equal(bodies, n)].max() for n in set(bodies)}
    for body in worst:
        form = [n for n in worst if contents.whole_of(n) == contents.whole_of(body)]
        sizes = [len(contents.molecules[n].trace) for n in form]
        shares.append(np.average([worst[n] for n in form], weights=sizes))
    return float(max(shares))


def _is_small(contents: Contents, body: int) -> bool:
    return len(contents.molecules[body].trace) < SMALL and not contents.siblings(body)


def _find_doubts(rounds: Rounds, checks: Checks) -> Iterator[tuple[str, str]]:
    """Yields the code and the wording of each doubt. A cause comes before the doubts that may
    follow from it.
    """
    best, contents = rounds.best, rounds.contents
    if group := checks.better_group:
        yield "better_space_group", f"the model fits much better in {group}, which was not searched"
    if missing := dict.fromkeys(n for n in contents.lacking(best) if n < contents.given):
        names = ", ".join(contents.bodies[n].name for n in missing)
        yield "missing_copy", f"a wanted copy of {names} was not found"
    if chain := _idle_chain(rounds):
        yield "idle_chain", f"{chain} does not fit; give the chains as separate models"
    if lost := next((each for each in _left_out(rounds) if each.is_too_much), None):
        advice = "it may be the wrong model, or that part may have moved"
        yield "idle_half", f"{_left_out_text(lost)}; {advice}"
    if name := _without_side_chains(rounds):
        cause = "it may be out of register, or another protein"
        yield "main_chain_only", f"the side chains of {name} do not fit; {cause}"
    if name := _loose_small_model(rounds):
        yield "loose_fit", f"{name} fits only loosely, as so small a model can on another protein"
    if (clashes := _clashing_share(rounds)) > MAX_CLEAN_CLASHES:
        advice = "; if symmetry relates its chains, give one" * (clashes > _MOSTLY_OVERLAPPING)
        yield "clashes", f"{clashes:.0%} of a copy's residues clash with other molecules{advice}"
    if rounds.is_tie and (group := rounds.rivals[0].space_group) != best.space_group:
        yield "rival_space_group", f"{group} fits as well as {best.space_group}"
    elif rounds.is_tie:
        yield "rival_placement", "another placement fits about as well; see the candidates"
    if checks.twinning and not checks.has_twin_law:
        cause = "the data are twinned and their group has no twin law"
        yield "twin_in_higher_group", f"{cause}, so it is probably too high"
    yield from _doubts_of_completeness(rounds)


def _doubts_of_completeness(rounds: Rounds) -> Iterator[tuple[str, str]]:
    best, contents, (volume, is_sharp) = (
        rounds.best,
        rounds.contents,
        rounds.inspection().unexplained,
    )
    further = rounds.rejected[0] if rounds.rejected else None
    if (
        further
        and further.scores.tfz >= _SUGGESTIVE_TFZ
        and further.scores.gain >= _SUGGESTIVE_GAIN
    ):
        evidence = further.solution.evidence
        if evidence is None or evidence.free_gain >= _SUGGESTIVE_GAIN:
            yield "further_copy", f"there may be another, with {_scores_text(further.scores)}"
    forms = [contents.form_in(best, component) for component in contents.forms]
    sizes = [contents.volume(x) for x in forms if x and contents.bodies[x[0]].copies is None]
    advice = "give --copies if there is no further copy"
    # What was pruned lies somewhere else, and explains as much density.
    kept = zip(best.bodies, rounds.inspection().kept, strict=True)
    pruned = sum(contents.volume_of_atoms([body]) * (1 - own.mean()) for body, own in kept)
    size = min(sizes, default=np.inf)
    if volume > UNEXPLAINED_SHARE * size + min(pruned, _MOST_EXPLAINED_BY_PRUNING * size):
        yield "unexplained_density", f"{_unexplained_text(volume)}; add a model for it, or {advice}"
    elif not (
        is_sharp or _chance_of_more(rounds) < NEAR_CERTAINTY or is_connected(rounds.problem, best)
    ):
        apart = "the molecules do not touch in all directions"
        yield "much_solvent", f"that leaves {_solvent(rounds):.0%} solvent, and {apart}; {advice}"


def _chance_of_more(rounds: Rounds) -> float:
    return max((x for x in rounds.contents.chances(rounds.best).values() if x < 1), default=0.0)


def _left_out_text(lost: _LeftOut) -> str:
    return f"{lost.share:.0%} of a copy of {lost.name} does not fit, and is left out"


def _unexplained_text(volume: float) -> str:
    return f"the map shows at least {round(volume, -2):,.0f} Å³ of density that no copy explains"


def _remarks(rounds: Rounds, checks: Checks, verdict: Verdict) -> list[str]:
    remarks, found, contents = [], rounds.tncs, rounds.contents
    if verdict == "solved":
        volume, is_sharp = rounds.inspection().unexplained
        if volume > UNEXPLAINED_SHARE * min(
            contents.volume([n, *contents.siblings(n)]) for n in rounds.best.bodies
        ):
            remarks.append(f"But {_unexplained_text(volume)}.")
        elif _chance_of_more(rounds) > (NEAR_CERTAINTY if is_sharp else _MIN_CHANCE_TO_MENTION):
            remarks.append("There is room for more, but none was found.")
        remarks += [f"{_left_out_text(each)}." for each in _left_out(rounds) if each.share > 0.005]
        remarks += [
            f"{share:.0%} of a copy of {name} fits only loosely; it may be mobile, or misplaced."
            for name, share in _loose_parts(rounds).items()
        ]
    if _has_too_much_sequence(rounds):
        remarks.append("The cell is too small for all of the sequences: is each in the crystal?")
    placed = (contents.bodies[n] for n in dict.fromkeys(rounds.best.bodies))
    if short := ", ".join(body.name for body in placed if body.trace.sum() < _DISTINCTIVE_SIZE):
        remarks.append(f"Check {short} in the map: so short a piece can lie on another molecule.")
    if checks.twinning:
        remarks.append(f"The data look twinned: ⟨|L|⟩ is {checks.twinning.mean_l:.2f}.")
    if found is not None and len(found.steps):
        translation = "The translation ({:z.2f}, {:z.2f}, {:z.2f})".format(*found.vector)
        if found.correlation > _NEARLY_EXACT and verdict != "solved":
            remarks.append(f"{translation} is nearly exact: the cell may be centred or too large.")
        if any((body.copies or 0) % found.repeats for body in contents.bodies):
            remarks.append(f"{translation} suggests that copies come in sets of {found.repeats}.")
    return remarks


def _scores_text(scores: CopyScores | Copy) -> str:
    return f"TFZ {scores.tfz:.1f} and an LLG increase of {max(scores.gain, 0):.0f}"
