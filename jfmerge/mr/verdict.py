"""The verdict on a search, and the sentences that give its reasons."""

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


@dataclass(frozen=True, kw_only=True)
class Checks:
    """What `cross_checks` and the data's own diagnoses found."""

    better_group: str | None = None
    idle_chain: str | None = None
    half_idle_body: str | None = None
    twinning: Twinning | None = None
    """Only if it was found."""
    has_twin_law: bool = False


def verdict_on(rounds: Rounds, checks: Checks) -> tuple[Verdict, str]:
    verdict, reason = _judged(rounds, checks)
    return verdict, " ".join([reason, *_remarks(rounds, checks, verdict)])


def _judged(rounds: Rounds, checks: Checks) -> tuple[Verdict, str]:
    best, problem = rounds.proven[0], rounds.stations.problem
    if not best.bodies:
        if not rounds.doubtful:
            return "not solved", "No placement packs in the cell."
        return "not solved", (
            f"The best placement has {_figures(rounds.doubtful[0].evidence)}; a solution needs "
            f"TFZ {LEAST_TFZ:g} and a gain of {LEAST_GAIN:g}."
        )
    models, count = [body.model for body in rounds.bodies], len(best.bodies)
    one, many = ("copy", "copies") if len(set(models)) == len(models) else ("domain", "domains")
    placed = f"{count} {many} are placed, the weakest" if count > 1 else f"1 {one} is placed"
    placed += f" with {_figures(min(best.evidence, key=lambda each: each.tfz))}"
    solvent = rounds.room.solvent(problem.volumes(best.bodies).sum())
    more = max(chance_of_more(problem, rounds.room, rounds.bodies, best, n) for n in best.bodies)
    if doubt := _doubt(rounds, checks):
        return "partial", f"{placed}, but {doubt}."
    if more > SURELY_MORE:
        return "partial", (
            f"{placed}, but that leaves {solvent:.0%} solvent, and no further copy was found; "
            "give --copies if there is none."
        )
    room = " There is room for more, but none was found." if more > _ROOM_WORTH_TELLING else ""
    return "solved", f"{placed}; the packing is clean, with {solvent:.0%} solvent.{room}"


def _doubt(rounds: Rounds, checks: Checks) -> str | None:
    best, *rivals = rounds.proven
    if checks.better_group:
        return f"the model fits much better in {checks.better_group}, which was not searched"
    if missing := wanted_bodies(rounds.bodies, best):
        return f"a wanted copy of {', '.join(rounds.bodies[n].name for n in missing)} was not found"
    clashes = max(each.clashes for each in best.evidence)
    overlap = f"{clashes:.0%} of a copy's residues run into other molecules"
    idle = "explains nothing there" + f", and {overlap}" * (clashes > CLEAN_PACKING)
    if checks.idle_chain:
        return f"{checks.idle_chain} {idle}; give the chains as separate models"
    if checks.half_idle_body:
        advice = "it may be the wrong model, or have domains that need to be placed apart"
        return f"half of {checks.half_idle_body} {idle}; {advice}"
    if clashes > CLEAN_PACKING:
        advice = "; if symmetry relates its chains, give one" * (clashes > _MOSTLY_OVERLAPPING)
        return overlap + advice
    if rivals:
        return f"{rivals[0].space_group} fits as well as {best.space_group}"
    if checks.twinning and not checks.has_twin_law:
        return "the data are twinned and their group has no twin law, so it is probably too high"
    further = rounds.doubtful[0].evidence if rounds.doubtful else None
    if further and further.tfz >= _SUGGESTIVE_TFZ and further.gain >= _SUGGESTIVE_GAIN:
        return f"there may be another, with {_figures(further)}"
    return None


def _remarks(rounds: Rounds, checks: Checks, verdict: Verdict) -> list[str]:
    remarks, found = [], rounds.translation
    if checks.twinning:
        remarks.append(f"The data look twinned: ⟨|L|⟩ is {checks.twinning.mean_l:.2f}.")
    if found is not None and len(found.steps):
        translation = "The translation ({:.2f}, {:.2f}, {:.2f})".format(*found.vector)
        if found.correlation > _NEARLY_EXACT and verdict != "solved":
            remarks.append(f"{translation} is nearly exact: the cell may be centred or too large.")
        if any((body.copies or 0) % found.repeats for body in rounds.bodies):
            remarks.append(f"{translation} suggests that copies come in sets of {found.repeats}.")
    return remarks


def _figures(evidence: Evidence) -> str:
    return f"TFZ {evidence.tfz:.1f} and a gain of {max(evidence.gain, 0):.0f}"
