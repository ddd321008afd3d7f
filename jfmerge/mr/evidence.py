"""What counts as a placed copy, and which are still missing.

A TFZ of 8 and a gain of 60 are published practice: Oeffner, Bunkóczi, McCoy and Read, Acta Cryst.
D69 (2013) 2209, and McCoy et al., PNAS 114 (2017) 3637.
"""

from collections.abc import Sequence

import numpy as np

from jfmerge.mr.content import Room
from jfmerge.mr.problem import Partial, Problem
from jfmerge.records.search import Body

LEAST_TFZ = 8.0
LEAST_GAIN = 60.0
CLEAN_PACKING = 0.1
SURELY_MORE = 0.9
RIVAL_GAP = 30.0
"""A solution this far behind the best is no rival, whatever the faults of the model."""
_LEAST_OF_EARLIER_GAIN = 0.08


def is_decisive(partial: Partial, copy: int) -> bool:
    """Beside strong copies, a wrong one could pass by filling in what their model lacks."""
    own, before = partial.evidence[copy], zip(partial.bodies[:copy], partial.evidence, strict=False)
    earlier = max((each.gain for body, each in before if body == partial.bodies[copy]), default=0)
    return own.tfz >= LEAST_TFZ and own.gain >= max(LEAST_GAIN, _LEAST_OF_EARLIER_GAIN * earlier)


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
    known = (*partial.bodies, *wanted_bodies(bodies, partial))
    if bodies[body].copies is not None or not room.holds(problem.bulk((*known, *own))):
        return 0.0
    # The fitted share is no more than the true one, short of its own error.
    if partial.bodies and partial.density * problem.volumes((*known, *own)).sum() > 1.35:
        return 0.0
    return room.chance_of_more(problem.bulk(known), problem.bulk(own))
