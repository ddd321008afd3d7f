"""The fit of a solution along each chain: which residues the data contradict, and which domains
they would move.

The derivative of the LLG by a residue's occupancy, over its information, estimates how much of the
residue is there. That is done at low and at high resolution, since a residue that is mobile or a
little off fades only at the second. A hidden Markov chain then joins the residues into stretches.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import pi
from typing import NamedTuple

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.mr import likelihood
from jfmerge.mr.atoms_in_cell import AtomsInCell, atoms_bytes, fitted_sigma_a
from jfmerge.mr.completeness import Unexplained, unexplained_bytes, unexplained_density
from jfmerge.mr.context import SearchContext, search_task
from jfmerge.mr.molecule import SIDE_CHAIN_WEIGHT, Molecule
from jfmerge.mr.packing import clash_fraction, clash_mask_bytes, crystal_operators, make_clash_masks
from jfmerge.mr.solutions import PartialSolution, Problem
from jfmerge.records.arrays import C128, F64, I64, Mask

# In Å: the resolution between the two ranges, and the further error of a residue that fits loosely.
_LOW_RESOLUTION, _LOOSE_RMSD = 3.6, 1.3
# In Å. Below this resolution the bulk solvent, which models lack, cancels exposed side chains.
_SOLVENT_D_MIN = 5.0
_STATES = 3
_FITS, _LOOSE, _ABSENT = range(_STATES)
# In units of the LLG: for a change of state, and for each residue in each state.
_CHANGE, _BY_STATE = 3.0, np.array([0.0, 0.05, 0.15])
# The σ by which the occupancies of residues in one state differ, however good the data.
_NATURAL_SPREAD = 0.35
_ROUNDS = 3
# The χ² of six parameters passes this once in twenty times.
_NOISE = 12.6
# Pruning must raise the LLG by this much, and by this share of it.
_LEAST_GAIN, _LEAST_SHARE = 8.0, 0.02


@dataclass(frozen=True, eq=False, kw_only=True)
class Inspection:
    """What the atoms of a solution show. The sequences have one entry for each copy."""

    kept: list[Mask]
    """For each residue, whether it stays in the model."""
    fitting: list[Mask]
    """For each residue, whether it fits closely."""
    strain: F64
    """The r.m.s. shift in Å that the most strained of its domains would make if it were free. A
    large shift is underestimated.
    """
    side_chains: F64
    """(copies, 2): the occupancy of its side chains over that of its main chain, and the σ of that.
    """
    clashes: F64
    """As in `CopyScores`, but without the pruned residues."""
    unexplained: Unexplained


class _Slopes(NamedTuple):
    """The derivatives of the LLG by each atom in one range of resolution, and their variances."""

    by_occupancy: F64
    by_position: F64
    information: F64
    """That of each atom's occupancy."""
    inverse_d2: float
    """The mean of the range, weighted by information."""


def _inspection_bytes(problem: Problem, solution: PartialSolution, *_: object) -> int:
    masks = sum(2 * clash_mask_bytes(problem.molecules[body]) for body in solution.bodies)
    return 2 * atoms_bytes(problem, solution) + unexplained_bytes(problem, solution) + masks


@search_task(_inspection_bytes)
def inspect(
    context: SearchContext, solution: PartialSolution, domains: Mapping[int, I64]
) -> Inspection:
    """Checks a solution's fit, residue by residue, and looks for density that it does not explain.

    `domains` has, for each body that can be cut, the domain of each atom.
    """
    problem, target = context.problem, context.problem.target
    molecules = [problem.molecules[body] for body in solution.bodies]
    atoms = AtomsInCell(context.device, problem, solution, target)
    factors, unit = atoms.normalised(atoms.start)
    start = solution.density * problem.scattering(solution.bodies).sum(), solution.rmsd.min()
    llg, sigma_a = fitted_sigma_a(context, factors, *start)
    is_low = target.inverse_d2 < _LOW_RESOLUTION**-2
    ranges = [_slopes(atoms, factors, unit, sigma_a, own) for own in (is_low, ~is_low) if own.any()]

    residues = [np.unique(each.residue, return_inverse=True)[1] for each in molecules]
    states = [_states(ranges, atoms.copy == n, own) for n, own in enumerate(residues)]
    kept = [own != _ABSENT for own in states]
    present = np.concatenate([own[at] for own, at in zip(kept, residues, strict=True)])
    strain = [
        _strain(ranges[0], atoms, n, domains[body]) if body in domains else 0.0
        for n, body in enumerate(solution.bodies)
    ]
    is_sharp = np.arange(len(is_low)) >= min(target.count_to(_SOLVENT_D_MIN), len(is_low) // 2)
    sharp = _slopes(atoms, factors, unit, sigma_a, is_sharp)
    side_chains = [_side_chains(sharp, atoms.copy == n, own) for n, own in enumerate(molecules)]
    if not present.all():
        pruned = AtomsInCell(context.device, problem, solution, target, present)
        new = pruned.normalised(pruned.start)[0]
        new_llg, new_sigma_a = fitted_sigma_a(context, new, *start)
        if new_llg - llg > max(_LEAST_GAIN, _LEAST_SHARE * llg):
            atoms, factors, sigma_a = pruned, new, new_sigma_a
        else:
            kept = [np.ones(len(own), bool) for own in kept]
    volume = sum(each.occupied_volume for each in molecules)
    return Inspection(
        kept=kept,
        fitting=[own == _FITS for own in states],
        strain=np.array(strain),
        side_chains=np.array(side_chains),
        clashes=_clashes(context, solution, kept),
        unexplained=unexplained_density(context, solution, atoms, factors, sigma_a, volume),
    )


def _slopes(atoms: AtomsInCell, factors: C128, unit: F64, sigma_a: F64, rows: Mask) -> _Slopes:
    target, weight = atoms.target, sigma_a * atoms.target.weight
    pull = likelihood.llg_derivatives(target, weight * factors, 1 - weight**2).gradient
    pull = pull * weight * rows
    information = 2 * np.abs(pull) ** 2
    inverse_d2 = float(np.average(target.inverse_d2, weights=information + 1e-30))
    # A change of B at slopes divided by −s² / 4 is a change of occupancy. Positions are then
    # weighted towards low resolution, which lets them feel a larger shift.
    slopes = 2 * pull * unit * inverse_d2 / target.inverse_d2
    gradient = atoms.gradient(atoms.device.upload(slopes.view(np.float64)))
    power = atoms.electrons**2 * np.exp(-atoms.b_factor * inverse_d2 / 2)
    return _Slopes(
        -4 * gradient[:, 3] / (atoms.b_factor * inverse_d2),
        gradient[:, :3],
        information.sum() * power / power.sum() + 1e-30,
        inverse_d2,
    )


def _states(ranges: list[_Slopes], own: Mask, residue: I64) -> I64:
    """Returns the likeliest state of each residue of one copy. `own` selects its atoms."""
    information = np.array([np.bincount(residue, each.information[own]) for each in ranges])
    slope = np.array([np.bincount(residue, each.by_occupancy[own]) for each in ranges])
    # σA has taken up the mean, so the copy as a whole has an occupancy of one.
    mean = slope.sum(axis=1, keepdims=True) / information.sum(axis=1, keepdims=True)
    occupancy = 1 + slope / information - mean
    loose = np.exp([-2 * pi**2 / 3 * _LOOSE_RMSD**2 * each.inverse_d2 for each in ranges])
    by_state = np.column_stack([np.ones(len(loose)), loose, np.zeros(len(loose))])
    states = np.full(len(slope[0]), _FITS)
    for _ in range(_ROUNDS):
        level = information.sum(axis=1) / ((information * by_state[:, states]).sum(axis=1) + 1e-30)
        level = np.minimum(level, 5.0)[:, None]
        variance = 1 / information + (_NATURAL_SPREAD * level) ** 2
        misses = occupancy[..., None] - (level * by_state)[:, None]
        states = _likeliest_path((misses**2 / (2 * variance[..., None])).sum(axis=0) + _BY_STATE)
    return states


def _side_chains(slopes: _Slopes, own: Mask, molecule: Molecule) -> tuple[float, float]:
    by_atom = slopes.by_occupancy[own], slopes.information[own]
    slope, information = (np.bincount(molecule.side_chain, x, 2) + 1e-9 for x in by_atom)
    main, side = 1 + slope / information - slope.sum() / information.sum()
    return SIDE_CHAIN_WEIGHT * side / max(main, 0.1), SIDE_CHAIN_WEIGHT * information[1] ** -0.5


def _likeliest_path(costs: F64) -> I64:
    """Returns the states with the least sum of (residues, states) costs and of `_CHANGE`."""
    both = np.array([costs, costs[::-1]])
    _least_up_to(get_device("cpu"), 2, len(costs), both.ravel())
    return (both[0] + both[1, ::-1] - costs).argmin(axis=1)


@ItemKernel
def _least_up_to(chain: int, residues: int, costs: F64) -> None:
    """Adds to each state's cost the least cost of any path that leads to it."""
    for residue in range(chain * residues, (chain + 1) * residues - 1):
        at = _STATES * residue
        changed = min(min(costs[at], costs[at + 1]), costs[at + 2]) + _CHANGE
        for state in range(at, at + _STATES):
            costs[state + _STATES] = costs[state + _STATES] + min(costs[state], changed)


def _strain(low: _Slopes, atoms: AtomsInCell, copy: int, domain: I64) -> float:
    """Returns the longest Newton step of any domain of a copy as a rigid body, less its noise."""
    squares, rows = [0.0], np.flatnonzero(atoms.copy == copy)
    for own in (rows[domain == n] for n in range(domain.max() + 1)):
        weights, pull = low.information[own], low.by_position[own]
        arms = atoms.xyz[own] - np.average(atoms.xyz[own], axis=0, weights=weights)
        lever = 2 / 3 * np.average((arms**2).sum(axis=1), weights=weights)
        force, torque = pull.sum(axis=0), np.cross(arms, pull).sum(axis=0)
        stiffness = weights.sum() * 4 * pi**2 / 3 * low.inverse_d2
        squares.append(((force @ force + torque @ torque / lever) / stiffness - _NOISE) / stiffness)
    return float(np.sqrt(max(squares)))


def _clashes(context: SearchContext, solution: PartialSolution, kept: list[Mask]) -> F64:
    if all(own.all() for own in kept):
        return np.array([each.clashes for each in solution.scores])
    problem, device, molecules = context.problem, context.device, []
    for body, own in zip(solution.bodies, kept, strict=True):
        is_trace = problem.molecules[body].is_trace.copy()
        is_trace[is_trace] = own | ~own.any()
        molecules.append(replace(problem.molecules[body], is_trace=is_trace))
    masks = device.upload_record(make_clash_masks(molecules))
    crystal, clashes = crystal_operators(solution.space_group, problem.crystal.cell), []
    for n, molecule in enumerate(molecules):
        others = [at for at in range(len(molecules)) if at != n]
        placed = others, solution.poses[others]
        clashes += [
            clash_fraction(device, masks, crystal, n, molecule.trace, solution.poses[[n]], placed)
        ]
    return np.concatenate(clashes)
