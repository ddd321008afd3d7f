"""Whether a solution is complete: the density that it leaves unexplained, and its lattice contacts.

Even poor phases show where a molecule is missing, though not its chain: the difference map varies
more there than in the flat solvent.
"""

from itertools import product
from math import exp, pi
from typing import NamedTuple

import gemmi
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order
from scipy.spatial import KDTree

from jfmerge.compute.device import Device
from jfmerge.compute.grids import analysis, synthesis
from jfmerge.compute.kernel import ItemKernel
from jfmerge.mr import likelihood
from jfmerge.mr.atoms_in_cell import AtomsInCell, by_shell
from jfmerge.mr.context import SearchContext
from jfmerge.mr.solutions import PartialSolution, Problem
from jfmerge.records.arrays import C128, F32, F64
from jfmerge.records.sweep import Cell
from jfmerge.refinement import maps

# In Å. At lower resolution the map shows the errors of the bulk solvent.
_D_MAX, _D_MIN = 8.0, 2.8
_MOST_POINTS = 2e6
# In Å: the σ of the Gaussians that blur the model into an envelope, and that average the variance.
_ENVELOPE, _AVERAGING = 2.0, 4.0
# In atoms per Å³. A protein has 0.057, and this is reached about 3 Å from its outermost atoms.
_OUTSIDE = 0.003
# A point counts if it has this share of the excess that a molecule should cause, and stands this
# many σ above the solvent. The map is sharp enough if the whole excess stands so high.
_OF_EXCESS, _LEAST_Z, _SHARP_Z = 0.4, 3.0, 4.0
# In Å, between trace atoms. It is generous, since a model may lack side chains and loops.
_CONTACT = 13.0


class Unexplained(NamedTuple):
    volume: float
    """In Å³ of the asymmetric unit. It is less than a missing molecule's, whose rim is not seen."""
    is_sharp: bool
    """Whether the phases are good enough that a missing molecule would have shown."""


def _grid(problem: Problem, solution: PartialSolution) -> tuple[maps.Grid, float]:
    cell = problem.crystal.cell
    affordable = 2.5 * (gemmi.UnitCell(*cell).volume / _MOST_POINTS) ** (1 / 3)
    d_min = max(_D_MIN, problem.target.d_min, affordable)
    return maps.grid_for(solution.space_group, cell, d_min, np.inf), d_min


def unexplained_bytes(problem: Problem, solution: PartialSolution) -> int:
    """Returns the memory that `unexplained_density` needs."""
    grid = _grid(problem, solution)[0]
    atoms = sum(len(problem.molecules[body].xyz) for body in solution.bodies)
    return maps.map_bytes(grid, len(problem.target.hkl), 8) + 80 * atoms * len(grid.operators)


def unexplained_density(
    context: SearchContext,
    solution: PartialSolution,
    atoms: AtomsInCell,
    factors: C128,
    sigma_a: F64,
    filled: float,
) -> Unexplained:
    """Measures the density outside the atoms, which have these normalised structure factors and
    fill so many Å³.
    """
    device, xp, cell = context.device, context.device.xp, context.problem.crystal.cell
    (grid, d_min), target = _grid(context.problem, solution), atoms.target
    rows = (target.inverse_d2 > max(_D_MAX, 1.5 * d_min) ** -2) & (target.inverse_d2 < d_min**-2)
    if not rows.any():
        return Unexplained(0.0, False)
    target, sigma_a = target.only(rows), sigma_a[rows]
    weight = sigma_a * target.weight
    pull = likelihood.llg_derivatives(target, weight * factors[rows], 1 - weight**2).gradient
    pull *= target.weight
    # The variance of a coefficient is also the share of the missing E that it holds.
    power = by_shell(np.abs(pull) ** 2)
    signal = float((power**2 * (1 - sigma_a**2)).sum() / power.sum())
    volume, operators = gemmi.UnitCell(*cell).volume, len(grid.operators)
    excess = float(power @ power / power.sum()) / max(filled * operators / volume, 0.5)
    terms = power.sum() ** 2 / (power @ power) * 2 * operators / volume
    noise = (1 - signal) * np.sqrt(2 / (terms * (4 * pi * _AVERAGING**2) ** 1.5))

    squares = maps.make_map(device, device.upload_record(grid), cell, target.hkl, pull) ** 2
    squares /= squares.mean()
    steps = atoms.xyz[atoms.electrons > 0] @ (
        np.array(gemmi.UnitCell(*cell).frac.mat).T * grid.shape
    )
    images = (
        np.rint(steps) @ grid.operators[:, :, :3].transpose(0, 2, 1) + grid.operators[:, None, :, 3]
    )
    marks = device.zeros(grid.points, np.float32)
    points = np.ravel_multi_index(tuple(images.reshape(-1, 3).astype(int).T), grid.shape, "wrap")
    marks[device.upload(points)] = grid.points / volume
    outside = (_blurred(device, marks, grid, cell, _ENVELOPE) < _OUTSIDE).astype(np.float32)
    share = xp.maximum(_blurred(device, outside, grid, cell, _AVERAGING), np.float32(1e-3))
    local = _blurred(device, squares * outside, grid, cell, _AVERAGING) / share - (1 - signal)
    is_high = (local > _OF_EXCESS * excess) & (local * xp.sqrt(share) > _LEAST_Z * noise)
    found = float(device.download((is_high * outside).mean(keepdims=True))[0])
    return Unexplained(found * volume / operators, excess > _SHARP_Z * noise)


def _blurred(device: Device, values: F32, grid: maps.Grid, cell: Cell, sigma: float) -> F32:
    """Returns a flat map convolved with a Gaussian of `sigma` Å."""
    axes = device.upload(np.array(gemmi.UnitCell(*cell).frac.mat) * (2**0.5 * pi * sigma))
    halves = analysis(device, values.reshape(grid.shape), [slice(0, grid.nu)])
    _damp(device, halves.size, *grid.shape, axes, halves.reshape(-1).view(np.float32))
    return synthesis(device, halves[None], grid.shape).ravel()


@ItemKernel
def _damp(i: int, nu: int, nv: int, nw: int, axes: F64, halves: F32) -> None:
    """Multiplies a Fourier coefficient by exp(−|h axes|²), and divides it by the map's points."""
    row = i // (nw // 2 + 1)
    h, k, m = row // nv, row % nv, i - row * (nw // 2 + 1)
    h, k, exponent = h - nu if 2 * h >= nu else h, k - nv if 2 * k >= nv else k, 0.0
    for axis in range(3):
        part = h * axes[axis] + k * axes[3 + axis] + m * axes[6 + axis]
        exponent += part * part
    factor = exp(-exponent) / (nu * nv * nw) if exponent < 30 else 0.0
    halves[2 * i] = factor * halves[2 * i]
    halves[2 * i + 1] = factor * halves[2 * i + 1]


def is_connected(problem: Problem, solution: PartialSolution) -> bool:
    """Returns whether the copies and their symmetry mates touch so as to span three dimensions."""
    to_fractions = problem.crystal.symmetry.reciprocal_axes
    seitz = np.array(
        [op.float_seitz() for op in gemmi.SpaceGroup(solution.space_group).operations()]
    )
    traces = [
        image - np.floor(image.mean(axis=0))
        for body, pose in zip(solution.bodies, solution.poses, strict=True)
        for molecule in [problem.molecules[body]]
        for own in [molecule.placed(pose)[molecule.is_trace][::2] @ to_fractions.T]
        for image in own @ seitz[:, :3, :3].transpose(0, 2, 1) + seitz[:, None, :3, 3]
    ]
    owner = np.repeat(np.arange(len(traces)), list(map(len, traces)))
    cells, inside = np.divmod(np.vstack(traces), 1)
    reach = _CONTACT * (1 + max(problem.molecules[body].nucleic for body in solution.bodies) / 2)
    tree, links = KDTree(problem.cartesian(inside)), []
    for step in product((-1, 0, 1), repeat=3):
        moved = KDTree(problem.cartesian(inside + step), balanced_tree=False)
        pairs = tree.sparse_distance_matrix(moved, reach, output_type="ndarray")
        i, j = pairs["i"], pairs["j"]
        links.append(np.column_stack([owner[i], owner[j], step + cells[i] - cells[j]]))
    # Each link is two molecules, and the lattice translation that brings the second to the first.
    first, second, *columns = np.unique(np.vstack(links).astype(np.int64), axis=0).T
    shifts, count = np.column_stack(columns), len(traces)
    graph = sparse.coo_array((np.ones(len(first)), (first, second)), (count, count)).tocsr()
    order, parents = breadth_first_order(graph, 0)
    offsets = np.zeros((count, 3), np.int64)
    for at in order[1:]:
        offsets[at] = offsets[parents[at]] + shifts[(first == parents[at]) & (second == at)][0]
    # A path that returns to the same molecule has moved by a lattice vector.
    loops = offsets[first] + shifts - offsets[second]
    return len(order) == count and bool(np.linalg.matrix_rank(loops) == 3)
