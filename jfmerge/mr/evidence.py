"""What counts as a placed copy, and the verdict on a solution.

A TFZ of 8 and a gain of 60 are published practice: Oeffner, Bunkóczi, McCoy and Read, Acta Cryst.
D69 (2013) 2209, and McCoy et al., PNAS 114 (2017) 3637.
"""

from collections.abc import Sequence

import numpy as np

from jfmerge.mr.content import Room
from jfmerge.mr.problem import Evidence, Partial, Problem
from jfmerge.records.search import Body, Verdict

LEAST_TFZ = 8.0
LEAST_GAIN = 60.0
CLEAN_PACKING = 0.1
SURELY_MORE = 0.9
# By chance a search reaches a little less than these.
_SUGGESTIVE_TFZ, _SUGGESTIVE_GAIN = 7.5, 45.0


def is_decisive(evidence: Evidence) -> bool:
    return evidence.tfz >= LEAST_TFZ and evidence.gain >= LEAST_GAIN


def is_suggestive(evidence: Evidence) -> bool:
    return evidence.tfz >= _SUGGESTIVE_TFZ and evidence.gain >= _SUGGESTIVE_GAIN


def wanted_bodies(bodies: Sequence[Body], partial: Partial) -> list[int]:
    """Those of which the job asks for more. Domains of one model come in equal numbers."""
    counts = (
        np.bincount(partial.bodies, minlength=len(bodies)) if partial.bodies else [0] * len(bodies)
    )

    def wanted(body: Body) -> int:
        siblings = (n for n, other in zip(counts, bodies, strict=True) if other.model == body.model)
        return body.copies or max(*siblings, 1)

    return [n for n, body in enumerate(bodies) if counts[n] < wanted(body)]


def chance_of_more(
    problem: Problem, room: Room, bodies: Sequence[Body], partial: Partial, body: int
) -> float:
    """That the crystal holds another of this body's model, beyond all that the job asks for."""
    own = tuple(n for n, other in enumerate(bodies) if other.model == bodies[body].model)
    unit = problem.volumes(own).sum()
    filled = problem.volumes((*partial.bodies, *wanted_bodies(bodies, partial))).sum()
    if bodies[body].copies is not None or not room.holds(filled + unit):
        return 0.0
    # The fitted share is no more than the true one, short of its own error.
    if partial.bodies and partial.density * (filled + unit) > 1.35:
        return 0.0
    return room.chance_of_more(filled, unit)


def verdict_on(
    problem: Problem, room: Room, bodies: Sequence[Body], best: Partial, doubtful: Evidence | None
) -> tuple[Verdict, str]:
    """`best` has only decisive copies; `doubtful` is of the best further one."""
    if not best.bodies:
        if doubtful is None:
            return "not solved", "No placement packs in the cell."
        return "not solved", (
            f"The best placement has {_figures(doubtful)}; a solution needs TFZ {LEAST_TFZ:g} and "
            f"a gain of {LEAST_GAIN:g}."
        )
    count = len(best.bodies)
    weakest = min(best.evidence, key=lambda each: each.tfz)
    models = [body.model for body in bodies]
    one, many = ("copy", "copies") if len(set(models)) == len(models) else ("domain", "domains")
    placed = f"{count} {many} are placed" if count > 1 else f"1 {one} is placed"
    placed += f"{', the weakest' if count > 1 else ''} with {_figures(weakest)}"
    clashes = max(each.clashes for each in best.evidence)
    if missing := wanted_bodies(bodies, best):
        names = ", ".join(bodies[n].name for n in missing)
        return "partial", f"{placed}, but a wanted copy of {names} was not found."
    if clashes > CLEAN_PACKING:
        return "partial", f"{placed}, but {clashes:.0%} of one's residues run into other molecules."
    if doubtful is not None and is_suggestive(doubtful):
        return "partial", f"{placed}, and there may be another, with {_figures(doubtful)}."
    solvent = room.solvent(problem.volumes(best.bodies).sum())
    if any(chance_of_more(problem, room, bodies, best, n) > SURELY_MORE for n in best.bodies):
        return "partial", (
            f"{placed}, but that leaves {solvent:.0%} solvent, and no further copy was found; "
            "give --copies if there is none."
        )
    return "solved", f"{placed}; the packing is clean, with {solvent:.0%} solvent."


def _figures(evidence: Evidence) -> str:
    return f"TFZ {evidence.tfz:.1f} and a gain of {evidence.gain:.0f}"
