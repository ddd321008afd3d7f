"""Ways in which a solution with decisive copies can still be half wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jfmerge.mr.effort import EFFORTS
from jfmerge.mr.evidence import LEAST_GAIN, RIVAL_GAP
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
    chains = {n: own for n in set(best.bodies) if (own := _large_chains(bodies[n], molecules[n]))}
    parts = {body: list(own.values()) for body, own in chains.items()}
    for body, gains in _gains_of_parts(stations, best, parts):
        worth = gains / [part.volume for part in parts[body]]
        if worth.min() < _IDLE_SHARE * worth.max() and gains[worth.argmin()] < LEAST_GAIN:
            return f"chain {list(chains[body])[worth.argmin()]} of {bodies[body].name}"
    return None


def half_idle_body(stations: Stations, bodies: Sequence[Body], best: Partial) -> str | None:
    """One helix can lie on a helix of any protein, and one lobe can carry another that has moved.

    A half that is only mobile brings little too, but still as much as would prove a copy.
    """
    parts = {
        n: _stretches(bodies[n], stations.problem.molecules[n])
        for n in set(best.bodies)
        if bodies[n].trace.sum() >= _LEAST_CUT
    }
    for body, gains in _gains_of_parts(stations, best, parts):
        if np.sort(gains)[: len(gains) // 2].sum() < min(_IDLE_SHARE * gains.sum(), LEAST_GAIN):
            return bodies[body].name
    return None


def _large_chains(body: Body, molecule: Molecule) -> dict[str, Molecule]:
    """Empty if it has fewer than two."""
    if body.chain is None:
        return {}
    names, counts = np.unique(body.chain, return_counts=True)
    large = names[counts >= _LEAST_CHAIN_SHARE * counts.sum()].tolist()
    return {name: molecule.part(body.chain == name) for name in large} if len(large) > 1 else {}


def _stretches(body: Body, molecule: Molecule) -> list[Molecule]:
    """Each has its share of every chain, since the chains of an oligomer bend alike."""
    chains = np.zeros(len(body.xyz)) if body.chain is None else body.chain
    stretch = np.zeros(len(chains), np.int64)
    for name, size in zip(*np.unique(chains, return_counts=True), strict=True):
        stretch[chains == name] = np.arange(size) * _STRETCHES // size
    return [molecule.part(stretch == n) for n in np.unique(stretch)]


def _gains_of_parts(
    stations: Stations, best: Partial, parts: Mapping[int, Sequence[Molecule]]
) -> list[tuple[int, F64]]:
    """For each copy of these bodies in turn, cut up beside the others: the body, and the gains."""
    wholes = [stations.problem.molecules[body] for body in best.bodies]
    cut = {n: parts[body] for n, body in enumerate(best.bodies) if body in parts}
    if not cut:
        return []
    beside = {n: [*wholes[:n], *wholes[n + 1 :], *own] for n, own in cut.items()}
    molecules = tuple(dict.fromkeys(each for own in beside.values() for each in own))
    pieces = []
    for n, own in cut.items():
        apart = best.only([*range(n), *range(n + 1, len(wholes)), *[n] * len(own)])
        offsets = np.array([(part.centre - wholes[n].centre) @ part.axes for part in own])
        apart.poses[-len(own) :, 9:] += offsets @ rotations_of(best.poses)[n].T
        pieces.append((replace(apart, bodies=tuple(map(molecules.index, beside[n]))),))
    found = stations.with_molecules(molecules).run(quick_contributions, pieces)
    return [(best.bodies[n], own[len(wholes) - 1 :]) for n, own in zip(cut, found, strict=True)]
