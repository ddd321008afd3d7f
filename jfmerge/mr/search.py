"""The search from its beginning to its verdict."""

from collections.abc import Sequence
from dataclasses import replace
from math import pi

import gemmi
import numpy as np

from jfmerge.compute.device import DeviceName
from jfmerge.compute.threads import serial_blas
from jfmerge.diagnoses.crystal_faults import examine_crystal
from jfmerge.mr.content import Room
from jfmerge.mr.cross_checks import better_group, half_idle_body, idle_chain
from jfmerge.mr.factors import rotations_of
from jfmerge.mr.growth import with_tfz
from jfmerge.mr.molecule import Molecule, molecule_of
from jfmerge.mr.problem import Partial, Problem
from jfmerge.mr.pseudo_translation import find_translation
from jfmerge.mr.rounds import Rounds
from jfmerge.mr.settling import contribution
from jfmerge.mr.space_groups import allowed_groups, unsearched_groups
from jfmerge.mr.station import expected_rmsd
from jfmerge.mr.target import modulated, normalise, target_of
from jfmerge.mr.tasks import BlockMaker, Stations
from jfmerge.mr.transform import box_of
from jfmerge.mr.verdict import Checks, verdict_on
from jfmerge.records.search import Body, Copy, Measured, SearchOutcome, Solution

# These bound the cost of large problems, whose low resolution has reflections enough.
_MOST_MATES = 400_000
_MOST_GRID_POINTS = 8e6
_MOST_LISTED = 5


def search(
    data: Measured,
    space_groups: Sequence[str] | None,
    bodies: Sequence[Body],
    blocks: BlockMaker,
    device: DeviceName,
    workers: int = 1,
) -> SearchOutcome:
    """The groups share the data's rotations and centring. None: all that its absences allow."""
    with serial_blas():
        normalised, molecules = normalise(data), tuple(map(molecule_of, bodies))
        room = Room.of(data)
        room.check(bodies, molecules)
        symmetry = normalised.crystal.symmetry
        has_twin_law = len(symmetry.lattice_rotations) > len(symmetry.rotations)
        faults = examine_crystal(normalised.for_diagnoses(), has_twin_law)
        translation = find_translation(normalised, faults.translational_symmetry)
        if space_groups is None:
            groups = allowed_groups(normalised, data.space_group, translation is not None)
        else:
            groups = [gemmi.SpaceGroup(name) for name in space_groups]
        if translation is not None:
            normalised = modulated(normalised, translation.factor)
        target = target_of(normalised, groups, _MOST_MATES // len(groups[0].operations().sym_ops))
        problem = Problem(
            device=device,
            crystal=normalised.crystal,
            target=target.inner(target.count_to(_finest_affordable(molecules))),
            molecules=molecules,
            density=1 / (room.volume * (1 - room.usual_solvent)),
        )
        empty = [Partial(space_group=group.xhm(), density=problem.density) for group in groups]
        rounds = Rounds(Stations(problem, blocks, workers), bodies, room, translation, empty)
        rounds.run()
        searched, best = [each.space_group for each in empty], rounds.proven[0]
        twinning = faults.twinning if faults.twinning and faults.twinning.found else None
        checks = Checks(twinning=twinning, has_twin_law=has_twin_law)
        if best.bodies:
            checks = replace(
                checks,
                better_group=better_group(rounds.stations, best, unsearched_groups(searched)),
                idle_chain=idle_chain(rounds.stations, bodies, best),
                half_idle_body=half_idle_body(rounds.stations, bodies, best),
            )
        return _outcome(rounds, searched, checks)


def _finest_affordable(molecules: Sequence[Molecule]) -> float:
    return float(max(4 * box_of(each).prod() / _MOST_GRID_POINTS for each in molecules) ** (1 / 3))


def _outcome(rounds: Rounds, groups: Sequence[str], checks: Checks) -> SearchOutcome:
    stations, problem, best = rounds.stations, rounds.stations.problem, rounds.proven[0]
    verdict, reason, doubts = verdict_on(rounds, checks)
    partials = [each for each in rounds.proven if each.bodies]
    if partials:
        placed = {each.space_group for each in partials}
        beaten = (each for group, each in rounds.best_by_group.items() if group not in placed)
        partials += sorted(beaten, key=lambda each: -each.llg)
    else:
        # Candidates often meet when they are refined.
        distinct = {(c.partial.space_group, round(c.partial.llg)): c for c in rounds.doubtful[::-1]}
        listed = [c for c in rounds.doubtful if c in distinct.values()]
        partials = [with_tfz(stations, child).partial for child in listed[:_MOST_LISTED]]
    shown = partials[0] if partials else best
    x, y, z = rounds.translation.vector.tolist() if rounds.translation else (0, 0, 0)
    return SearchOutcome(
        verdict=verdict,
        reason=reason,
        doubts=doubts,
        solutions=tuple(_solution(stations, partial) for partial in partials),
        space_groups=tuple(groups),
        rounds=tuple(rounds.log),
        content=rounds.room.table(problem.molecules),
        translation=(x, y, z) if rounds.translation else None,
        in_place=rounds.in_place,
        d_min=problem.target.d_min,
        rmsd=tuple(expected_rmsd(shown, n) for n in range(len(rounds.bodies))),
    )


def _solution(stations: Stations, partial: Partial) -> Solution:
    copies = []
    gains = stations.run(contribution, [(partial, n) for n in range(len(partial.bodies))])
    for n, (body, turn) in enumerate(zip(partial.bodies, rotations_of(partial.poses), strict=True)):
        molecule = stations.problem.molecules[body]
        rotation = turn @ molecule.axes.T
        # A coordinate error damps the structure factors as this B does.
        b_factors = 8 * pi**2 / 3 * partial.rmsd**2
        copy = Copy(
            body=body,
            rotation=rotation,
            translation=partial.poses[n, 9:] - rotation @ molecule.centre,
            b_shift=float(b_factors[n] - b_factors[np.equal(partial.bodies, body)].min()),
            tfz=partial.evidence[n].tfz,
            gain=gains[n],
        )
        copies.append(copy)
    return Solution(
        space_group=partial.space_group,
        copies=tuple(copies),
        llg=partial.llg,
        tfz=max(each.tfz for each in partial.evidence),
        clashes=max(each.clashes for each in partial.evidence),
    )
