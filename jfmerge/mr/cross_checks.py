"""Ways in which a solution with decisive copies can still be half wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jfmerge.mr.effort import EFFORTS
from jfmerge.mr.evidence import RIVAL_GAP
from jfmerge.mr.factors import rotations_of
from jfmerge.mr.growth import moves_of
from jfmerge.mr.molecule import Molecule
from jfmerge.mr.orienting import as_given
from jfmerge.mr.positioning import position
from jfmerge.mr.problem import Partial
from jfmerge.mr.settling import quick_contributions
from jfmerge.mr.tasks import Stations
from jfmerge.records.arrays import F64
from jfmerge.records.search import Body

# Of the gain in the solution's own group, which a translation alone can move by some per cent.
_CLEARLY_BETTER = 1.15
_LEAST_CHAIN_SHARE = 0.12
# A chain's gain per volume against the best chain's, or a half's gain against the whole.
_IDLE_SHARE = 0.1
_STRETCHES = 6
# Residues. A shorter body is little more than one helix or strand.
_LEAST_CUT = 20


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
    molecules = stations.problem.molecules
    chains = {n: _large_chains(bodies[n], molecules[n]) for n in best.bodies}
    cut = {n: list(chains[body].values()) for n, body in enumerate(best.bodies) if chains[body]}
    for n, gains in _gains_of_parts(stations, best, cut).items():
        worth, body = gains / [part.volume for part in cut[n]], best.bodies[n]
        if worth.min() < _IDLE_SHARE * worth.max():
            return f"chain {list(chains[body])[worth.argmin()]} of {bodies[body].name}"
    return None


def half_idle_body(stations: Stations, bodies: Sequence[Body], best: Partial) -> str | None:
    """One helix can lie on a helix of any protein, and one lobe can carry another that has moved.

    Of each body the copy with the largest error is cut into stretches of its chain.
    """
    worst = {best.bodies[n]: n for n in np.argsort(best.rmsd, kind="stable").tolist()}
    cut = {
        n: _stretches(stations.problem.molecules[body])
        for body, n in worst.items()
        if bodies[body].trace.sum() >= _LEAST_CUT
    }
    for n, gains in _gains_of_parts(stations, best, cut).items():
        if np.sort(gains)[: _STRETCHES // 2].sum() < _IDLE_SHARE * gains.sum():
            return bodies[best.bodies[n]].name
    return None


def _large_chains(body: Body, molecule: Molecule) -> dict[str, Molecule]:
    """Empty if it has fewer than two."""
    if body.chain is None:
        return {}
    names, counts = np.unique(body.chain, return_counts=True)
    large = names[counts >= _LEAST_CHAIN_SHARE * counts.sum()].tolist()
    return {name: molecule.part(body.chain == name) for name in large} if len(large) > 1 else {}


def _stretches(molecule: Molecule) -> list[Molecule]:
    stretch = np.arange(len(molecule.xyz)) * _STRETCHES // len(molecule.xyz)
    return [molecule.part(stretch == n) for n in range(_STRETCHES)]


def _gains_of_parts(
    stations: Stations, best: Partial, cut: Mapping[int, Sequence[Molecule]]
) -> dict[int, F64]:
    """Of the copies that are cut. A part stays where its copy puts it, with an error of its own."""
    if not cut:
        return {}
    wholes = [stations.problem.molecules[body] for body in best.bodies]
    rows = [(n, part) for n, whole in enumerate(wholes) for part in cut.get(n, [whole])]
    molecules = tuple(dict.fromkeys(part for _, part in rows))
    copies = [n for n, _ in rows]
    apart = replace(best.only(copies), bodies=tuple(molecules.index(part) for _, part in rows))
    offsets = [(part.centre - wholes[n].centre) @ part.axes for n, part in rows]
    apart.poses[:, 9:] += np.einsum("nij,nj->ni", rotations_of(apart.poses), offsets)
    (gains,) = stations.with_molecules(molecules).run(quick_contributions, [(apart,)])
    return {n: gains[np.equal(copies, n)] for n in cut}
