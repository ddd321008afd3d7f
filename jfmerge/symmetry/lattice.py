"""The symmetry of a lattice, and changes of basis.

A reindexing matrix M takes the row vector h to h M. Its columns are the new axes in terms of the
old.

`Lattice` holds the rotations that a cell allows, as a `Holohedry` on the primitive reduced axes.
gemmi finds them after Le Page, J. Appl. Cryst. 15 (1982) 255. `axes_for_group` and `axes_for_cell`
find the axes of a lattice that suit a space group or another cell. Such axes are given as matrices
from the primitive axes, and are always right-handed.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import product
from math import cos, radians

import gemmi
import numpy as np
from numpy.typing import ArrayLike

from jfmerge.records.arrays import F64, I32, I64
from jfmerge.records.sweep import Cell, Sweep, is_cell
from jfmerge.symmetry.holohedry import Holohedry, Subgroup, holohedry_of, orders_of
from jfmerge.symmetry.indices import DENOMINATOR, PACKING

OBLIQUITY = 3.0
"""The tolerance for a twofold axis of the lattice, in degrees."""

# The longest conventional axis, c of a rhombohedral cell, takes three steps along a reduced one.
_VECTORS = np.array([v for v in product(range(-3, 4), repeat=3) if any(v)], np.float64)
_SHORTEST = _VECTORS[np.gcd.reduce(_VECTORS.astype(np.int64), axis=1) == 1]
_IDENTITY = np.eye(3)
_IN_PLANE = 12
# Cells whose misfit is within this of the best count as equally good; the intensities decide later.
_AS_GOOD = 0.2


def metric_of(cell: Cell | F64) -> F64:
    """Returns the (3, 3) metric tensor of a cell, in Å²."""
    a, b, c, *angles = map(float, cell)
    alpha, beta, gamma = (cos(radians(angle)) for angle in angles)
    bc, ac, ab = b * c * alpha, a * c * beta, a * b * gamma
    return np.array([[a * a, ab, ac], [ab, b * b, bc], [ac, bc, c * c]])


def cells_of(metric: F64) -> F64:
    """Returns the (..., 6) cells, in Å and degrees, of (..., 3, 3) metric tensors."""
    lengths = np.sqrt(np.diagonal(metric, axis1=-2, axis2=-1))
    one, other = [1, 0, 0], [2, 2, 1]
    cosines = metric[..., one, other] / (lengths[..., one] * lengths[..., other])
    return np.concatenate([lengths, np.degrees(np.arccos(cosines))], axis=-1)


def as_cell(values: F64) -> Cell:
    a, b, c, alpha, beta, gamma = values.tolist()
    return a, b, c, alpha, beta, gamma


def inverted(matrix: F64) -> F64:
    return np.asarray(np.linalg.inv(matrix), np.float64)


def is_identity(matrix: F64 | I64) -> bool:
    return bool(np.abs(matrix - _IDENTITY).max() < 1e-6)


def is_whole(values: F64) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < 1e-6)


def in_24ths(matrices: ArrayLike) -> I32:
    """Returns matrices as whole multiples of 1/24, the form that kernels and gemmi use."""
    return np.rint(DENOMINATOR * np.asarray(matrices)).astype(np.int32)


def reindexed_cell(cell: Cell, matrix: F64) -> Cell:
    if is_identity(matrix) or not is_cell(cell):
        return cell
    return as_cell(cells_of(matrix.T @ metric_of(cell) @ matrix))


def reindexed_sweep(sweep: Sweep, matrix: F64, space_group: str) -> Sweep:
    """Returns the sweep with its cell and orientation on new axes, and labelled with this space
    group.
    """
    geometry, cell = sweep.geometry, sweep.cell
    if not is_identity(matrix):
        cell = reindexed_cell(cell, matrix)
        geometry = geometry and replace(geometry, ub=geometry.ub @ np.linalg.inv(matrix).T)
    return replace(sweep, cell=cell, space_group=space_group, geometry=geometry)


def operator_text(matrix: F64 | I64) -> str:
    """Returns a matrix as a reindexing operator, such as k,h,-l."""
    return operator_texts(in_24ths([matrix]))[0]


def operator_texts(matrices: I32) -> list[str]:
    """Returns (n, 3, 3) matrices in 24ths as reindexing operators."""
    operator, found = gemmi.Op(), []
    for matrix in matrices.tolist():
        operator.rot = matrix
        found.append(operator.as_hkl().triplet())
    return found


@cache
def proper_rotations(group: gemmi.SpaceGroup) -> I64:
    """Returns the (n, 3, 3) operators of the Laue group that have a determinant of +1."""
    rotations = np.array([op.rot for op in group.operations().sym_ops]) // DENOMINATOR
    signs = np.rint(np.linalg.det(rotations)).astype(np.int64)
    proper = (rotations * signs[:, None, None]).reshape(-1, 9)
    return np.array(sorted(set(map(tuple, proper.tolist())))).reshape(-1, 3, 3)


@cache
def centrings(group: gemmi.SpaceGroup) -> F64:
    """Returns the (n, 3) fractional centring translations, including zero."""
    return np.array(group.operations().cen_ops) / DENOMINATOR


@dataclass(frozen=True, eq=False)
class Lattice:
    """A lattice on its primitive reduced axes, with the rotations that its metric allows."""

    to_primitive: F64
    """The reindexing matrix from the axes on which the cell was given."""
    metric: F64
    holohedry: Holohedry

    @classmethod
    def of(cls, cell: Cell, group: gemmi.SpaceGroup) -> "Lattice":
        """Returns the lattice of a cell that has this group's centring."""
        to_primitive = np.array(group.centred_to_primitive().rot) / DENOMINATOR
        return cls._reduced(metric_of(cell), _IDENTITY, to_primitive)

    def on_smaller_cell(self, axes: F64) -> "Lattice":
        """Returns the lattice that these axes span.

        They are given in terms of the primitive axes.
        """
        return self._reduced(self.metric, self.to_primitive, axes)

    @classmethod
    def _reduced(cls, metric: F64, so_far: F64, axes: F64) -> "Lattice":
        cell = gemmi.UnitCell(*cells_of(axes.T @ metric @ axes).tolist())
        gruber = gemmi.GruberVector(cell, "P", track_change_of_basis=True)
        gruber.niggli_reduce(epsilon=1e-6 * cell.volume ** (2 / 3), iteration_limit=1000)
        axes = axes @ np.array(gruber.change_of_basis.rot) / DENOMINATOR
        axes *= np.sign(np.linalg.det(axes))
        found = gemmi.find_lattice_symmetry_r(gruber.get_cell(), OBLIQUITY)
        rotations = np.array([op.rot for op in found.sym_ops], np.int64) // DENOMINATOR
        return cls(so_far @ axes, axes.T @ metric @ axes, holohedry_of(rotations.tobytes()))

    @property
    def rotations(self) -> I64:
        return self.holohedry.rotations

    @cached_property
    def given_axes(self) -> F64:
        """The reindexing matrix from the primitive axes back to those on which the cell
        was given.
        """
        return np.rint(np.linalg.inv(self.to_primitive))

    def subgroup_of(self, group: gemmi.SpaceGroup, axes: F64) -> Subgroup:
        """Returns those rotations of a space group on `axes` that the lattice has."""
        found = self.holohedry.find(axes @ proper_rotations(group) @ np.linalg.inv(axes))
        return tuple(sorted(member for member in found.tolist() if member >= 0))

    def symmetric_metric(self, group: Subgroup) -> F64:
        """Returns the metric tensor averaged over a subgroup."""
        rotations = self.rotations[list(group)]
        return (rotations.transpose(0, 2, 1) @ self.metric @ rotations).sum(axis=0) / len(group)


def axes_for_group(lattice: Lattice, subgroup: Subgroup, group: gemmi.SpaceGroup) -> list[F64]:
    """Returns the axes on which the subgroup becomes the space group's point group, the most
    conventional first.

    The axes on which the lattice was given come before any others, unless their β is acute.
    """
    if lattice.holohedry.laue_group(subgroup) != group.laue_str():
        return []
    axes = _fitting_axes(lattice.holohedry, subgroup, group, _likely_axes(lattice, subgroup))
    if len(axes) == 0:
        return []
    cells = cells_of(axes.transpose(0, 2, 1) @ lattice.symmetric_metric(subgroup) @ axes).round(4)
    size, acute = cells[:, :3].sum(axis=1), np.count_nonzero(cells[:, 3:] < 90, axis=1)
    distance = _distances(lattice, axes)
    moved = distance > 1e-6
    wrong_beta = (len(subgroup) == 2) & (acute > 0)
    mixed_angles = (len(subgroup) == 1) & (acute % 3 > 0)
    order = np.lexsort((distance, cells[:, 1], cells[:, 0], mixed_angles, moved, wrong_beta))
    return list(axes[order[((size < size.min() + 1e-3) | ~moved)[order]]])


def axes_for_cell(
    lattice: Lattice, cell: Cell, group: gemmi.SpaceGroup, stretch: float, degrees: float
) -> F64 | None:
    """Returns the axes with the group's centring that come nearest to a cell, or None if none is
    within the tolerances.

    `stretch` is the relative tolerance for lengths, and `degrees` that for angles.
    """
    vectors = np.unique(np.concatenate([_VECTORS, lattice.given_axes.T]), axis=0)
    lengths = _lengths(lattice, vectors)
    a, b, c = (vectors[np.abs(lengths / length - 1) <= stretch] for length in cell[:3])
    axes = _cells_from(a, b, c, group)
    difference = np.abs(cells_of(axes.transpose(0, 2, 1) @ lattice.metric @ axes) - cell)
    misfit = (difference / [*(stretch * np.array(cell[:3])), *[degrees] * 3]).max(axis=1)
    if not (misfit <= 1).any():
        return None
    axes = axes[misfit <= min(misfit.min() + _AS_GOOD, 1)]
    return axes[_distances(lattice, axes).argmin()]


def _likely_axes(lattice: Lattice, subgroup: Subgroup) -> tuple[tuple[float, ...], ...]:
    """Returns the shortest lattice vectors: overall, along each rotation axis, and perpendicular to
    the main axis.
    """
    vectors = _SHORTEST[np.argsort(_lengths(lattice, _SHORTEST), kind="stable")]
    rotations, orders = lattice.rotations[list(subgroup)], lattice.holohedry.orders[list(subgroup)]
    images = PACKING @ rotations @ vectors.T
    along = (images[1:] == images[0]).any(axis=0) | (np.abs(vectors).max(axis=1) == 1)
    main = rotations[orders.argmax()]
    onto_main = sum(np.linalg.matrix_power(main, n) for n in range(orders.max()))
    across = vectors[vectors @ (PACKING @ onto_main) == 0][:_IN_PLANE]
    found = np.concatenate([vectors[along], lattice.given_axes.T, across, -across])
    return tuple(sorted(set(map(tuple, (found + 0.0).tolist()))))


@lru_cache(maxsize=256)
def _fitting_axes(
    holohedry: Holohedry,
    subgroup: Subgroup,
    group: gemmi.SpaceGroup,
    vectors: tuple[tuple[float, ...], ...],
) -> F64:
    """Returns, as (n, 3, 3), every choice of three vectors on which the subgroup becomes the space
    group's point group.
    """
    choices, rotations = np.array(vectors), proper_rotations(group)
    axes = _cells_from(choices, choices, choices, group)
    orders, members = orders_of(rotations), np.array(subgroup)
    # Rotations of the highest order rule out the most axes, so they are tested first.
    for n in np.argsort(orders)[:0:-1]:
        alike = holohedry.rotations[members[holohedry.orders[members] == orders[n]]]
        # The rotation R on the axes A is the member M if M A = A R.
        turned = np.tensordot(PACKING @ alike, axes, (1, 1))
        a, b, c = np.moveaxis(turned == np.tensordot(PACKING, axes, (0, 1)) @ rotations[n], 2, 0)
        axes = axes[(a & b & c).any(axis=0)]
    return axes


def _cells_from(a: F64, b: F64, c: F64, group: gemmi.SpaceGroup) -> F64:
    """Returns, as (n, 3, 3), every choice of three vectors that spans a cell with the group's
    centring.
    """
    shifts = centrings(group)
    volumes = np.cross(a[:, None], b[None]).reshape(-1, 3) @ c.T
    i, j, k = np.unravel_index(np.flatnonzero(volumes == len(shifts)), (len(a), len(b), len(c)))
    axes = np.stack([a[i], b[j], c[k]], axis=2)
    for shift in shifts[1:]:
        points = (axes.reshape(-1, 3) @ shift).reshape(-1, 3)
        axes = axes[np.abs(points - np.rint(points)) @ np.ones(3) < 1e-6]
    return axes


def _lengths(lattice: Lattice, vectors: F64) -> F64:
    return np.sqrt(((vectors @ lattice.metric) * vectors).sum(axis=1))


def _distances(lattice: Lattice, axes: F64) -> F64:
    return np.abs(lattice.to_primitive @ axes - _IDENTITY).sum(axis=(1, 2)).round(6)
