"""Keeping only those copies of a partial solution that are decisive beside the others."""

from dataclasses import replace

import numpy as np

from jfmerge.mr.evidence import is_decisive
from jfmerge.mr.factors import rotations_of
from jfmerge.mr.problem import Partial, Problem
from jfmerge.mr.settling import contribution, polish, significance
from jfmerge.mr.tasks import Stations

_PARALLEL = np.radians(12)


def proven_part(stations: Stations, partial: Partial) -> Partial:
    """A copy that was in doubt when it was placed is judged again, with the later ones in place."""
    copies = range(len(partial.bodies))
    if len(copies) > 1 or not is_decisive(partial, 0):
        (partial,) = stations.run(polish, [(partial,)])
    evidence = list(partial.evidence)
    for n in copies:
        # Parallel copies vouch for each other wherever they lie.
        if not is_decisive(partial, n) and not _has_parallel(stations.problem, partial, n):
            (gain,) = stations.run(contribution, [(partial, n)])
            (tfz,) = stations.run(significance, [(partial, n, 1)])
            evidence[n] = replace(evidence[n], gain=gain, tfz=tfz)
    partial = replace(partial, evidence=tuple(evidence))
    rest = partial.only([n for n in copies if is_decisive(partial, n)])
    if len(rest.bodies) in (0, len(copies)):
        return rest
    # What leant on a copy that is gone has to stand without it.
    unproven = tuple(replace(own, gain=0.0) for own in rest.evidence)
    return proven_part(stations, replace(rest, evidence=unproven))


def _has_parallel(problem: Problem, partial: Partial, copy: int) -> bool:
    rotations, own = rotations_of(partial.poses), partial.bodies[copy]
    traces = np.einsum("sij,cij->sc", problem.turns @ rotations[copy], rotations)
    parallel = (traces > 1 + 2 * np.cos(_PARALLEL)).any(axis=0) & np.equal(partial.bodies, own)
    return bool(parallel.sum() > 1)
