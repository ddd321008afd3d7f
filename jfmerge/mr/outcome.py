"""Turning the last state of a search into its outcome: the verdict, and the solutions as motions
of the atoms in the model files.
"""

from dataclasses import replace
from math import pi

import numpy as np

from jfmerge.mr.context import expected_rmsd
from jfmerge.mr.equivalence import distinct_solutions
from jfmerge.mr.rigid_body import compute_tfz, llg_contribution
from jfmerge.mr.rounds import Rounds
from jfmerge.mr.scorer import rotations_of
from jfmerge.mr.solutions import PartialSolution
from jfmerge.mr.strategy import expected_gains
from jfmerge.mr.verdict import Checks, verdict_on
from jfmerge.records.limits import MOST_SOLUTIONS
from jfmerge.records.search import (
    Copy,
    SearchedBody,
    SearchOutcome,
    Solution,
)


def outcome_of(rounds: Rounds, groups: tuple[str, ...], checks: Checks) -> SearchOutcome:
    problem, contents, best = rounds.problem, rounds.contents, rounds.best
    listed, expected = _listed(rounds), expected_gains(problem, contents)
    solutions = [_solution(rounds, each) for each in listed]
    verdict, reason, doubts = verdict_on(rounds, checks, solutions[0].copies if solutions else ())
    shown, unexplained = listed[0] if listed else best, None
    if best.bodies:
        fit, own = rounds.inspection(), solutions[0]
        pruned = (
            replace(x, residues=x.residues[kept])
            for x, kept in zip(own.copies, fit.kept, strict=True)
        )
        solutions[0] = replace(own, copies=tuple(pruned), clashes=float(fit.clashes.max()))
        unexplained = fit.unexplained.volume if fit.unexplained.is_sharp else None
    forms = {n for component in contents.forms for n in contents.form_in(shown, component) or ()}
    cut = {whole for whole, domains in contents.domains.items() if domains[0] in forms}
    bodies = (
        SearchedBody(
            name=body.name,
            model=body.model,
            residues=np.unique(body.residue),
            expected_llg=expected[n],
            rmsd=expected_rmsd(replace(problem, molecules=contents.molecules), shown, n),
            is_used=n in forms or (n < contents.given and n not in cut),
        )
        for n, body in enumerate(contents.bodies)
    )
    first = [n for own in contents.forms.values() for n in own[0]]
    x, y, z = rounds.tncs.vector.tolist() if rounds.tncs else (0, 0, 0)
    return SearchOutcome(
        verdict=verdict,
        reason=reason,
        doubts=doubts,
        solutions=tuple(solutions),
        space_groups=groups,
        rounds=tuple(rounds.log),
        content=contents.asu.table([contents.molecules[n] for n in first]),
        translation=(x, y, z) if rounds.tncs else None,
        in_place=rounds.in_place,
        d_min=problem.target.d_min,
        bodies=tuple(bodies),
        unexplained=unexplained,
    )


def _listed(rounds: Rounds) -> list[PartialSolution]:
    """Returns the accepted solution, its rivals, the best of the further copies that were not
    accepted, and the best in other space groups. Without one, returns the best placements.
    """
    solutions = [each.solution for each in rounds.rejected]
    if rounds.best.bodies:
        solutions = [rounds.best, *rounds.rivals[:2], *solutions[:1]]
        placed = {each.space_group for each in solutions}
        beaten = (each for group, each in rounds.best_by_group.items() if group not in placed)
        solutions += sorted(beaten, key=lambda each: -each.llg)[: 3 - len(placed)]
    return [solutions[n] for n in distinct_solutions(rounds.problem, solutions)[:MOST_SOLUTIONS]]


def _solution(rounds: Rounds, solution: PartialSolution) -> Solution:
    """Converts a partial solution to rotations and translations of the atoms in the model files."""
    runner, copies, count = rounds.runner, [], len(solution.bodies)
    gains = runner.run(llg_contribution, [(solution, n) for n in range(count)])
    unscored = [(solution, n, 1) for n in range(count) if not solution.scores[n].tfz]
    further = iter(runner.run(compute_tfz, unscored))
    # A coordinate error damps the structure factors as much as this B factor does.
    b_factors = 8 * pi**2 / 3 * solution.rmsd**2
    for n, (at, turn) in enumerate(zip(solution.bodies, rotations_of(solution.poses), strict=True)):
        body, molecule = rounds.contents.bodies[at], rounds.contents.molecules[at]
        rotation = turn @ molecule.axes.T
        copy = Copy(
            body=at,
            model=body.model,
            residues=np.unique(body.residue),
            rotation=rotation,
            translation=solution.poses[n, 9:] - rotation @ molecule.centre,
            b_shift=float(b_factors[n] - b_factors[np.equal(solution.bodies, at)].min()),
            tfz=solution.scores[n].tfz or next(further),
            gain=gains[n],
        )
        copies.append(copy)
    evidence = solution.evidence
    return Solution(
        space_group=solution.space_group,
        copies=tuple(copies),
        llg=solution.llg,
        tfz=max(each.tfz for each in copies),
        clashes=solution.clashes,
        free_llg=solution.free_gain,
        anomalous_peak=evidence.anomalous_peak if evidence else None,
    )
