"""The search from its beginning to its verdict."""

from collections.abc import Sequence
from math import pi

import numpy as np

from jfmerge.compute.device import DeviceName
from jfmerge.compute.threads import serial_blas
from jfmerge.mr.content import Room
from jfmerge.mr.evidence import verdict_on
from jfmerge.mr.factors import rotations_of
from jfmerge.mr.growth import with_tfz
from jfmerge.mr.molecule import Molecule, molecule_of
from jfmerge.mr.problem import Partial, Problem
from jfmerge.mr.pseudo_translation import find_translation
from jfmerge.mr.rounds import Rounds
from jfmerge.mr.settling import contribution
from jfmerge.mr.space_groups import allowed_groups, named_groups
from jfmerge.mr.station import expected_rmsd
from jfmerge.mr.target import modulated, normalise, target_of
from jfmerge.mr.tasks import BlockMaker, Stations
from jfmerge.mr.transform import box_of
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
        translation = find_translation(normalised)
        if space_groups is None:
            groups = allowed_groups(normalised, data.space_group, translation is not None)
        else:
            groups = named_groups(normalised, data.space_group, space_groups)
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
        return _outcome(rounds, [each.space_group for each in empty])


def _finest_affordable(molecules: Sequence[Molecule]) -> float:
    return float(max(4 * box_of(each).prod() / _MOST_GRID_POINTS for each in molecules) ** (1 / 3))


def _outcome(rounds: Rounds, groups: Sequence[str]) -> SearchOutcome:
    stations, problem, best = rounds.stations, rounds.stations.problem, rounds.proven[0]
    doubtful = rounds.doubtful[0].evidence if rounds.doubtful else None
    verdict, reason = verdict_on(problem, rounds.room, rounds.bodies, best, doubtful)
    rivals = [each for each in rounds.proven[1:] if each.bodies]
    if verdict == "solved" and rivals:
        verdict = "partial"
        reason += f" But it fits {rivals[0].space_group} as well as {best.space_group}."
    partials = [each for each in rounds.proven if each.bodies]
    if partials:
        placed = {each.space_group for each in partials}
        beaten = (each for group, each in rounds.best_by_group.items() if group not in placed)
        partials += sorted(beaten, key=lambda each: -each.llg)
    else:
        partials = [with_tfz(stations, child).partial for child in rounds.doubtful[:_MOST_LISTED]]
    shown = partials[0] if partials else best
    x, y, z = rounds.translation.vector.tolist() if rounds.translation else (0, 0, 0)
    return SearchOutcome(
        verdict=verdict,
        reason=reason,
        solutions=tuple(_solution(stations, partial) for partial in partials),
        space_groups=tuple(groups),
        group_is_settled=bool(best.bodies) and not rivals,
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
