"""How hard a copy is looked for. Most are found by the first and cheapest effort."""

from dataclasses import dataclass
from math import pi

import numpy as np

from jfmerge.mr.likelihood import MOST_EXPLAINED, expected_gain
from jfmerge.mr.problem import Partial, Problem
from jfmerge.mr.station import expected_rmsd


@dataclass(frozen=True, kw_only=True)
class Effort:
    gain: float
    """Reflections are taken until they promise this gain,"""
    share: float
    """or this part of what all of them promise,"""
    lookups: float
    """or cost the rotation function this much."""
    peaks: int
    points: int
    """Orientations, as in `orienting.orient`."""
    rescored: int
    refined: int
    settled: int


EFFORTS = (
    Effort(
        gain=200, share=0.55, lookups=1e9, peaks=16, points=32, rescored=48, refined=6, settled=2
    ),
    Effort(
        gain=400, share=0.75, lookups=4e9, peaks=60, points=300, rescored=200, refined=24, settled=4
    ),
    Effort(
        gain=600,
        share=0.85,
        lookups=2e10,
        peaks=200,
        points=1800,
        rescored=600,
        refined=80,
        settled=6,
    ),
)
_LEAST_REFLECTIONS = 400


def reflections_for(problem: Problem, parent: Partial, body: int, effort: Effort) -> int:
    molecule, target = problem.molecules[body], problem.target
    # What is placed explains some variance, and the rest stands out the more.
    placed = parent.density * problem.volumes(parent.bodies) @ np.exp(-(parent.rmsd**2))
    share = min(float(problem.density * molecule.volume / (1 - placed)), MOST_EXPLAINED)
    promise = expected_gain(target, share, expected_rmsd(parent, body))
    enough = np.searchsorted(promise, min(effort.gain, effort.share * promise[-1]))
    orientations = 8 * pi**2 * (2 * molecule.radius * np.sqrt(target.inverse_d2)) ** 3
    affordable = np.searchsorted(orientations * np.arange(len(promise)), effort.lookups)
    return int(min(max(min(enough, affordable), _LEAST_REFLECTIONS), len(promise)))
