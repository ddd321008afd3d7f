"""Ways in which a solution with decisive copies can still be half wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jfmerge.mr.effort import EFFORTS
from jfmerge.mr.evidence import RIVAL_GAP
from jfmerge.mr.factors import poses_of, rotations_of
from jfmerge.mr.growth import moves_of
from jfmerge.mr.molecule import molecule_of
from jfmerge.mr.orienting import as_given
from jfmerge.mr.positioning import position
from jfmerge.mr.problem import Partial
from jfmerge.mr.settling import contribution, reweigh
from jfmerge.mr.tasks import Stations
from jfmerge.records.search import Body

# Of the gain in the solution's own group, which a translation alone can move by some per cent.
_CLEARLY_BETTER = 1.15
_LEAST_CHAIN_SHARE = 0.12
# Of the gain per volume of the body's best chain.
_IDLE_SHARE = 0.1


def better_group(stations: Stations, best: Partial, unsearched: Sequence[str]) -> str | None:
    """A wrong group shares some of the true one's operators, and with them a decisive gain."""
    if not unsearched:
        return None
    groups, effort = [best.space_group, *unsearched], EFFORTS[0]
    copy = int(np.argmin(best.rmsd - 1e-3 * np.log(stations.problem.volumes(best.bodies))))
    empty = (Partial(space_group=group, density=stations.problem.density) for group in groups)
    moves = [m for each in empty for m in moves_of(stations, each, best.bodies[copy], effort, [])]
    orientations = [as_given(best.poses[[copy]])] * len(moves)
    found = position(stations, moves, orientations, effort.rescored, len(moves))
    own, *others = (float(each.llg.max(initial=0)) for each in found)
    is_better = max(others) > _CLEARLY_BETTER * own + RIVAL_GAP
    return unsearched[int(np.argmax(others))] if is_better else None


def idle_chain(stations: Stations, bodies: Sequence[Body], best: Partial) -> str | None:
    """A chain that explains nothing where its model puts it, though the others do."""
    chains = [_large_chains(body) for body in bodies]
    if all(len(own) == 1 for own in chains):
        return None
    parts = [part for own in chains for part in own]
    first, molecules = np.cumsum([0, *map(len, chains)]), tuple(map(molecule_of, parts))
    rows = [
        (n, first[body] + k) for n, body in enumerate(best.bodies) for k in range(len(chains[body]))
    ]
    poses = []
    for n, part in rows:
        whole, own = stations.problem.molecules[best.bodies[n]], molecules[part]
        turn = rotations_of(best.poses)[n] @ whole.axes.T
        poses.append(
            poses_of(turn @ own.axes, best.poses[n, 9:] + turn @ (own.centre - whole.centre))
        )
    copy, part = np.transpose(rows)
    apart = replace(best.only(copy.tolist()), bodies=tuple(part.tolist()), poses=np.vstack(poses))
    stations = stations.with_molecules(molecules)
    (apart,) = stations.run(reweigh, [(apart,)])
    gains = stations.run(contribution, [(apart, n) for n in range(len(rows))])
    worth = gains / stations.problem.volumes(apart.bodies)
    idle = (n for n in range(len(rows)) if worth[n] < _IDLE_SHARE * worth[copy == copy[n]].max())
    return next((parts[part[n]].name for n in idle), None)


def _large_chains(body: Body) -> list[Body]:
    """Or the body itself, if it has fewer than two."""
    if body.chain is None:
        return [body]
    names, counts = np.unique(body.chain, return_counts=True)
    chains = [
        replace(body.only(body.chain == name), name=f"chain {name} of {body.name}")
        for name in names[counts >= _LEAST_CHAIN_SHARE * counts.sum()]
    ]
    return chains if len(chains) > 1 else [body]
