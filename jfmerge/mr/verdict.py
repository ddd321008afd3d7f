"""The verdict on a search, and the sentences that give its reasons."""

from collections.abc import Iterator
from dataclasses import dataclass

from jfmerge.diagnoses.twinning import Twinning
from jfmerge.mr.evidence import (
    CLEAN_PACKING,
    LEAST_GAIN,
    LEAST_TFZ,
    SURELY_MORE,
    chance_of_more,
    wanted_bodies,
)
from jfmerge.mr.problem import Evidence
from jfmerge.mr.rounds import Rounds
from jfmerge.records.search import Verdict

# By chance a search reaches a little less than these.
_SUGGESTIVE_TFZ, _SUGGESTIVE_GAIN = 7.5, 45.0
_ROOM_WORTH_TELLING = 0.3
_NEARLY_EXACT = 0.93
_MOSTLY_OVERLAPPING = 0.7
# Residues. Fewer may be one helix or hairpin, of which proteins have many.
_DISTINCTIVE_SIZE = 30


@dataclass(frozen=True, kw_only=True)
class Checks:
    """What `cross_checks` and the data's own diagnoses found."""

    better_group: str | None = None
    idle_chain: str | None = None
    half_idle_body: str | None = None
    twinning: Twinning | None = None
    """Only if it was found."""
    has_twin_law: bool = False


def verdict_on(rounds: Rounds, checks: Checks) -> tuple[Verdict, str, tuple[str, ...]]:
    """With its reason, and the codes of the doubts that make it `partial`."""
    doubts: dict[str, str] = {}
    verdict: Verdict
    if not rounds.proven[0].bodies:
        verdict, reason = "not solved", _why_not(rounds)
    elif doubts := dict(_doubts(rounds, checks)):
        verdict, reason = "partial", f"{_placed(rounds)}, but {next(iter(doubts.values()))}."
    else:
        clean = f"the packing is clean, with {_solvent(rounds):.0%} solvent"
        verdict, reason = "solved", f"{_placed(rounds)}; {clean}."
    return verdict, " ".join([reason, *_remarks(rounds, checks, verdict)]), tuple(doubts)


def _why_not(rounds: Rounds) -> str:
    if not rounds.doubtful:
        return "No placement packs in the cell."
    return (
        f"The best placement has {_figures(rounds.doubtful[0].evidence)}; a solution needs "
        f"TFZ {LEAST_TFZ:g} and a gain of {LEAST_GAIN:g}."
    )


def _placed(rounds: Rounds) -> str:
    best, models = rounds.proven[0], [body.model for body in rounds.bodies]
    one, many = ("copy", "copies") if len(set(models)) == len(models) else ("domain", "domains")
    count, weakest = len(best.bodies), min(best.evidence, key=lambda each: each.gain)
    placed = f"{count} {many} are placed, the weakest" if count > 1 else f"1 {one} is placed"
    return f"{placed} with {_figures(weakest)}"


def _solvent(rounds: Rounds) -> float:
    return rounds.room.solvent(rounds.stations.problem.bulk(rounds.proven[0].bodies))


def _chance_of_more(rounds: Rounds) -> float:
    best, problem = rounds.proven[0], rounds.stations.problem
    return max(chance_of_more(problem, rounds.room, rounds.bodies, best, n) for n in best.bodies)


def _doubts(rounds: Rounds, checks: Checks) -> Iterator[tuple[str, str]]:
    """Codes and clauses; causes before what may follow from them."""
    best, *rivals = rounds.proven
    if group := checks.better_group:
        yield "better_space_group", f"the model fits much better in {group}, which was not searched"
    if missing := wanted_bodies(rounds.bodies, best):
        names = ", ".join(rounds.bodies[n].name for n in missing)
        yield "missing_copy", f"a wanted copy of {names} was not found"
    clashes = max(each.clashes for each in best.evidence)
    overlap = f"{clashes:.0%} of a copy's residues run into other molecules"
    idle = "explains nothing there" + f", and {overlap}" * (clashes > CLEAN_PACKING)
    if checks.idle_chain:
        yield "idle_chain", f"{checks.idle_chain} {idle}; give the chains as separate models"
    if checks.half_idle_body:
        advice = "it may be the wrong model, or have domains that need to be placed apart"
        yield "idle_half", f"half of {checks.half_idle_body} {idle}; {advice}"
    if clashes > CLEAN_PACKING:
        advice = "; if symmetry relates its chains, give one" * (clashes > _MOSTLY_OVERLAPPING)
        yield "clashes", overlap + advice
    if rivals:
        yield "rival_space_group", f"{rivals[0].space_group} fits as well as {best.space_group}"
    if checks.twinning and not checks.has_twin_law:
        cause = "the data are twinned and their group has no twin law"
        yield "twin_in_higher_group", f"{cause}, so it is probably too high"
    further = rounds.doubtful[0].evidence if rounds.doubtful else None
    if further and further.tfz >= _SUGGESTIVE_TFZ and further.gain >= _SUGGESTIVE_GAIN:
        yield "further_copy", f"there may be another, with {_figures(further)}"
    if _chance_of_more(rounds) > SURELY_MORE:
        left = f"that leaves {_solvent(rounds):.0%} solvent, and no further copy was found"
        yield "much_solvent", f"{left}; give --copies if there is none"


def _remarks(rounds: Rounds, checks: Checks, verdict: Verdict) -> list[str]:
    remarks, found = [], rounds.translation
    if verdict == "solved" and _chance_of_more(rounds) > _ROOM_WORTH_TELLING:
        remarks.append("There is room for more, but none was found.")
    placed = (rounds.bodies[n] for n in dict.fromkeys(rounds.proven[0].bodies))
    if short := ", ".join(body.name for body in placed if body.trace.sum() < _DISTINCTIVE_SIZE):
        remarks.append(f"Check {short} in the map: so short a piece can lie on another molecule.")
    if checks.twinning:
        remarks.append(f"The data look twinned: ⟨|L|⟩ is {checks.twinning.mean_l:.2f}.")
    if found is not None and len(found.steps):
        translation = "The translation ({:z.2f}, {:z.2f}, {:z.2f})".format(*found.vector)
        if found.correlation > _NEARLY_EXACT and verdict != "solved":
            remarks.append(f"{translation} is nearly exact: the cell may be centred or too large.")
        if any((body.copies or 0) % found.repeats for body in rounds.bodies):
            remarks.append(f"{translation} suggests that copies come in sets of {found.repeats}.")
    return remarks


def _figures(evidence: Evidence) -> str:
    return f"TFZ {evidence.tfz:.1f} and a gain of {max(evidence.gain, 0):.0f}"
