"""How thoroughly a copy is searched for, and how much work that may take.

Work is counted in table look-ups of the rotation function, of which a CPU core does 1 to 2 × 10⁹ a
second. It is not timed, so a result does not depend on the machine.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import pi

import numpy as np

from jfmerge.mr.candidates import translation_work
from jfmerge.mr.context import expected_rmsd
from jfmerge.mr.likelihood import MAX_EXPLAINED, expected_gain
from jfmerge.mr.rotation import STRONGEST
from jfmerge.mr.solutions import PartialSolution, Problem, TrialPlacement
from jfmerge.records.arrays import F64

_MIN_REFLECTIONS = 400
# In Å. Most of a homologue's signal lies beyond, so fewer orientations cost less than this.
_COARSEST, _FEWEST = 3.8, 24
# The work for each symmetry mate of a reflection to rescore a pose, to refine it, and to refine it
# with its σA. Each of these steps may take this share of what the translation functions do.
_RESCORING, _REFINING, _FULL_REFINING, _STEP_SHARE = 40, 500, 1000, 0.2


@dataclass(frozen=True, kw_only=True)
class SearchLevel:
    """How thoroughly a copy is searched for. Most copies are found at the first and cheapest level.

    The resolution is extended until the first of `gain`, `share` and `rotation_work` is reached.
    """

    gain: float
    """The expected LLG at which to stop adding reflections."""
    share: float
    """The fraction of the expected LLG of all reflections at which to stop adding them."""
    rotation_work: float
    """The most for the rotation functions of all bodies."""
    translation_work: float
    """The most for all translation functions, which may leave out the lower orientations."""
    fewest: int
    """The fewest orientations that must remain."""
    peaks: int
    """How many peaks of the rotation function go to the translation function."""
    points: int
    """How many of its highest grid points go with them."""
    rescored: int
    """How many peaks of the translation function are rescored with the full LLG."""
    refined: int
    """How many of those get rigid-body refinement."""
    fully_refined: int
    """How many of those are refined against all reflections, with their σA."""


SEARCH_LEVELS = (
    SearchLevel(
        gain=300,
        share=0.6,
        rotation_work=3e8,
        translation_work=2.5e9,
        fewest=32,
        peaks=16,
        points=32,
        rescored=48,
        refined=8,
        fully_refined=4,
    ),
    SearchLevel(
        gain=600,
        share=0.8,
        rotation_work=2e9,
        translation_work=5e9,
        fewest=100,
        peaks=60,
        points=200,
        rescored=300,
        refined=24,
        fully_refined=6,
    ),
    SearchLevel(
        gain=1500,
        share=0.92,
        rotation_work=5e9,
        translation_work=1.8e10,
        fewest=250,
        peaks=200,
        points=1500,
        rescored=800,
        refined=60,
        fully_refined=12,
    ),
)


def reflections_for(
    problem: Problem, parent: PartialSolution, body: int, level: SearchLevel, bodies: int = 1
) -> int:
    """Returns how many reflections, from low resolution on, the search for a copy uses at this
    level, if so many `bodies` share the work.
    """
    molecule, target = problem.molecules[body], problem.target
    # The placed copies explain some of the variance, which raises the signal of the next.
    placed = parent.density * problem.scattering(parent.bodies) @ np.exp(-(parent.rmsd**2))
    share = min(float(problem.density * molecule.scattering / (1 - placed)), MAX_EXPLAINED)
    expected = expected_gain(target, share, expected_rmsd(problem, parent, body))
    enough = expected.reflections_for(min(level.gain, level.share * expected.total))

    def work(count: int) -> float:
        orientations = 8 * pi**2 * (2 * molecule.radius * target.inverse_d2[count] ** 0.5) ** 3
        return float(STRONGEST * orientations * count)

    affordable = bisect_left(range(enough), level.rotation_work / bodies, key=work)
    return min(max(affordable, _MIN_REFLECTIONS), len(target.hkl))


def within_budget(
    problem: Problem, trials: Sequence[TrialPlacement], weights: F64, level: SearchLevel
) -> tuple[list[TrialPlacement], SearchLevel]:
    """Returns the trials and the level as far as its work allows. The trials get orientations in
    proportion to their `weights`, of which the highest is 1.

    First the orientations are cut down to `level.fewest`, then the resolution, and then the
    orientations again.
    """
    # With equal numbers of reflections, the trials of a body share much of their work.
    counts = {trial.body: trial.reflections for trial in reversed(trials)}
    bodies, floor = np.array([trial.body for trial in trials]), problem.target.count_to(_COARSEST)
    while True:
        trials = [replace(trial, reflections=counts[trial.body]) for trial in trials]
        own, common = np.transpose([translation_work(problem, trial) for trial in trials])
        shared = sum((weights * common)[bodies == body].max() for body in counts)
        most = int(level.translation_work / (weights @ own + shared))
        if most >= level.fewest or max(counts.values()) <= floor:
            break
        counts = {n: max(int(0.8 * x), min(x, floor)) for n, x in counts.items()}
    most = max(most, min(level.fewest, _FEWEST))
    kinds = {(trial.body, trial.repeats): trial.reflections for trial in trials}
    work = _STEP_SHARE * level.translation_work / len(problem.rotations)
    used, whole = sum(kinds.values()), len(kinds) * len(problem.target.hkl)
    first = SEARCH_LEVELS[0]

    def afford(count: float, name: str) -> int:
        return int(np.clip(count, getattr(first, name) / 2, getattr(level, name)))

    return list(trials), replace(
        level,
        peaks=min(level.peaks, most // 2),
        points=min(level.points, most),
        rescored=afford(work / (_RESCORING * used), "rescored"),
        refined=afford(work / (_REFINING * used), "refined"),
        fully_refined=afford(work / (_FULL_REFINING * whole), "fully_refined"),
    )
