"""New evidence on a weak placement: it is refined as a flexible body, and judged by free
reflections.

A homologue differs from its target mostly by smooth shifts, so a right placement gains much when it
may bend, also in reflections that it has not seen. A wrong one loses there even what chance gave
it. The shifts and the changes of ln B are Gaussian random fields over the molecule, and their most
probable values are found. The name is that of Terwilliger et al., Acta Cryst. D68 (2012) 861.

The reflections are parted into folds. Each is left out of one refinement, so that all count as
free.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.spatial import KDTree

from jfmerge.compute.kernel import ItemKernel
from jfmerge.mr import likelihood
from jfmerge.mr.atoms_in_cell import AtomsInCell, atoms_bytes
from jfmerge.mr.context import SearchContext, TaskRunner, search_task
from jfmerge.mr.likelihood import LikelihoodTerms, gain_of
from jfmerge.mr.molecule import Molecule
from jfmerge.mr.rigid_body import solution_bytes, with_fitted_sigma_a
from jfmerge.mr.sigma_a import fit_sigma_a
from jfmerge.mr.solutions import Evidence, PartialSolution, Problem
from jfmerge.records.arrays import C128, F64, I32, I64
from jfmerge.refinement import maps
from jfmerge.refinement.form_factors import CARBON
from jfmerge.refinement.structure_factors import B_RANGE, atom_grid
from jfmerge.refinement.surroundings import Lattice

FOLDS = 4
# In Å: the distances over which shifts are alike, from a helix down to a side chain. Each has an
# equal share of the variance, and a node on every so many atoms.
_LENGTHS, _ATOMS_PER_NODE = (8.0, 4.0, 2.0), (28, 7, 2.5)
# The σ of each coordinate in Å, which makes an r.m.s. shift of 0.8 Å, and that of ln B.
_SIGMAS = np.array([0.45, 0.45, 0.45, 0.5])
_STEPS = 12
# In σ. A larger anomalous difference may be an outlier.
_LARGEST_DIFFERENCE = 4.5
_LEAST_DIFFERENCES = 200
# A search morphs each body many times.
_BASES: WeakKeyDictionary[Molecule, sparse.csr_array] = WeakKeyDictionary()


class Morphed(NamedTuple):
    """The result of one refinement."""

    posterior: float
    """What the copies add to the LLG of the working set, less the penalty of their shifts."""
    free: C128
    """Their normalised structure factors in the free set."""


def folds_of(hkl: I32) -> I64:
    """Returns each reflection's fold, by a hash of its indices."""
    return (hkl @ np.array([73856093, 19349663, 83492791]) % 1009 % FOLDS).astype(np.int64)


def morphing_work(problem: Problem, atoms: int) -> float:
    """Returns the cost of one refinement, in table look-ups of the rotation function."""
    return _STEPS * (30 * atom_grid(problem.crystal, problem.target.d_min).size + 8000 * atoms)


def _morphing_bytes(problem: Problem, solution: PartialSolution, *_: object) -> int:
    return solution_bytes(problem, solution) + 3 * atoms_bytes(problem, solution)


class _Flexible:
    """Some copies of a solution as atoms, with the others as a rigid background."""

    def __init__(
        self, context: SearchContext, solution: PartialSolution, copies: Sequence[int]
    ) -> None:
        problem, self.target = context.problem, context.problem.target
        own = solution.only(list(copies))
        self.fixed = solution.only([n for n in range(len(solution.bodies)) if n not in copies])
        self.atoms = AtomsInCell(context.device, problem, own, self.target)
        self.parts = context.parts(self.fixed, len(self.target.hkl))
        self.sizes = np.append(
            problem.scattering(self.fixed.bodies), problem.scattering(own.bodies).sum()
        )
        self.rmsd = np.append(self.fixed.rmsd, own.rmsd.mean())
        self.explained = solution.density * self.sizes.sum()


@ItemKernel
def _score(h: int, terms: LikelihoodTerms, factors: F64, gains: F64, slopes: F64) -> None:
    gain, by_re, by_im = gain_of(terms, h, float(factors[2 * h]), float(factors[2 * h + 1]))
    gains[h] = gain
    slopes[2 * h] = by_re
    slopes[2 * h + 1] = by_im


@search_task(_morphing_bytes)
def morph(
    context: SearchContext, solution: PartialSolution, copies: Sequence[int], fold: int
) -> Morphed:
    """Refines some copies of a solution against all reflections but those of one fold."""
    device, flexible = context.device, _Flexible(context, solution, copies)
    atoms, target = flexible.atoms, flexible.target
    is_working = folds_of(target.hkl) != fold
    unit = device.upload(atoms.normalised(atoms.start)[1] * is_working)
    background = likelihood.make_background(
        device,
        context.cache.reflections,
        flexible.parts,
        solution.density * flexible.sizes,
        flexible.rmsd,
        unit,
    )
    molecules = [context.problem.molecules[solution.bodies[n]] for n in copies]
    _BASES.update({each: _basis(each) for each in set(molecules) if each not in _BASES})
    first, *others = (_BASES[each] for each in molecules)
    basis = sparse.block_diag([first, *others], "csr") if others else first
    terms, transposed = background.terms, basis.T
    floor = background.llg - terms.constant
    gains, slopes = (device.empty(n * len(target.hkl), np.float64) for n in (1, 2))

    def parameters(x: F64) -> F64:
        found = atoms.start + basis @ x.reshape(-1, 4) * _SIGMAS
        found[:, 3] = np.clip(found[:, 3], *np.log(B_RANGE))
        return found

    def loss(x: F64) -> tuple[float, F64]:
        _score(device, len(gains), terms, atoms.factors_at(parameters(x)), gains, slopes)
        gradient = transposed @ atoms.gradient(slopes) * _SIGMAS
        llg = float(device.download(gains.sum(keepdims=True))[0])
        return float(x @ x) / 2 - llg + floor, x - gradient.ravel()

    options = {"maxfun": _STEPS, "maxiter": _STEPS, "ftol": 1e-3}
    best = minimize(
        loss, np.zeros(4 * basis.shape[1]), jac=True, method="L-BFGS-B", options=options
    )
    return Morphed(-float(best.fun), atoms.normalised(parameters(best.x))[0][~is_working])


def _basis(molecule: Molecule) -> sparse.csr_array:
    """Returns the matrix that turns independent values of unit variance at the nodes into a smooth
    field of unit variance at the atoms.
    """
    points = molecule.xyz
    tree, blocks = KDTree(points), []
    # The atoms of an ensemble count by their occupancy.
    count = np.cumsum(np.minimum(molecule.electrons / CARBON, 1))
    for length, step in zip(_LENGTHS, _ATOMS_PER_NODE, strict=True):
        nodes = KDTree(points[np.unique(count // step, return_index=True)[1]])
        near = tree.sparse_distance_matrix(nodes, 2 * length, output_type="ndarray")
        values = np.exp(-((near["v"] / length) ** 2))
        values /= np.sqrt(len(_LENGTHS) * np.bincount(near["i"], values**2)[near["i"]])
        blocks.append(sparse.csr_array((values, (near["i"], near["j"])), (tree.n, nodes.n)))
    return sparse.hstack(blocks, "csr")


def _judging_bytes(problem: Problem, solution: PartialSolution, *_: object) -> int:
    target, grid = problem.target, _anomalous_grid(problem, solution)
    return _morphing_bytes(problem, solution) + maps.map_bytes(grid, len(target.hkl), 1)


@search_task(_judging_bytes)
def judge_morphed(
    context: SearchContext, solution: PartialSolution, copies: Sequence[int], free: Sequence[C128]
) -> Evidence:
    """Returns the evidence for some copies, given their structure factors in each fold."""
    flexible = _Flexible(context, solution, copies)
    target, factors = flexible.target, np.zeros(len(flexible.target.hkl), np.complex128)
    factors[np.argsort(folds_of(target.hkl), kind="stable")] = np.concatenate(free)
    device, shares = context.device, flexible.sizes / flexible.sizes.sum()
    parts = device.xp.concatenate([flexible.parts, device.upload(factors.view(np.float64))])
    llg, explained, rmsd = fit_sigma_a(
        device, context.cache.reflections, parts, shares, flexible.explained, flexible.rmsd
    )
    without = with_fitted_sigma_a(context, flexible.fixed).llg if flexible.fixed.bodies else 0.0
    sigmas = np.sqrt(shares)[:, None] * likelihood.sigma_a(target.inverse_d2, explained, rmsd)
    on_host = device.download(parts).view(np.complex128).reshape(sigmas.shape)
    model, variance = likelihood.combined(target, on_host, sigmas)
    return Evidence(llg - without, _anomalous_peak(context, solution, model / variance))


def _anomalous_grid(problem: Problem, solution: PartialSolution) -> maps.Grid:
    return maps.grid_for(solution.space_group, problem.crystal.cell, problem.target.d_min, np.inf)


def _anomalous_peak(context: SearchContext, solution: PartialSolution, model: C128) -> float | None:
    """Returns the height in σ of the anomalous map's highest point, or None without differences.
    `model` is the weighted structure factor over the remaining variance.
    """
    device, problem, target = context.device, context.problem, context.problem.target
    if np.count_nonzero(target.anomalous) < _LEAST_DIFFERENCES:
        return None
    limit = _LARGEST_DIFFERENCE * np.sqrt(np.mean(target.anomalous[target.anomalous != 0] ** 2))
    # tanh is near enough to the figure of merit of an acentric reflection.
    merit = np.tanh(np.abs(model) * target.amplitude) * np.exp(1j * np.angle(model))
    values = -1j * merit * np.clip(target.anomalous, -limit, limit)
    grid = device.upload_record(_anomalous_grid(problem, solution))
    found = maps.make_map(device, grid, problem.crystal.cell, target.hkl, values)
    # On a symmetry axis the noise of n mates adds up, to √n times the usual.
    peaks = maps.points_above(
        device, grid, (found, 3 * (sigma := maps.root_mean_square(device, found)))
    )
    heights = device.download(device.gather(found, peaks)) / sigma
    xyz = maps.positions_of(grid, problem.crystal.cell, device.download(peaks))
    noise = Lattice(solution.space_group, problem.crystal.cell).noise_at(xyz, target.d_min / 2)
    return float((heights / noise).max(initial=3.0))


def cross_validated(
    runner: TaskRunner,
    solutions: Sequence[tuple[PartialSolution, Sequence[int]]],
    first: Sequence[Morphed] = (),
) -> list[PartialSolution]:
    """Returns the solutions, each with the evidence for the copies that are named beside it.

    `first` may hold the results of `morph` for their first fold.
    """
    folds = range(bool(first), FOLDS)
    found = iter(runner.run(morph, [(*each, fold) for each in solutions for fold in folds]))
    tasks = [
        (*each, [own.free for own in (*first[n : n + 1], *(next(found) for _ in folds))])
        for n, each in enumerate(solutions)
    ]
    judged = zip(solutions, runner.run(judge_morphed, tasks), strict=True)
    return [replace(solution, evidence=evidence) for (solution, _), evidence in judged]
