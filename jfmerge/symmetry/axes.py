"""Axes of a lattice that suit a space group's setting, or another cell.

Axes are matrices from the lattice's primitive axes, and always right-handed.
"""

from itertools import product

import gemmi
import numpy as np

from jfmerge.records.arrays import F64
from jfmerge.records.sweep import Cell
from jfmerge.symmetry.basis import cells_of, centrings, proper_rotations
from jfmerge.symmetry.lattice import Lattice, Subgroup, orders_of

# The longest conventional axis, c of a rhombohedral cell, takes three steps along a reduced one.
_VECTORS = np.array([v for v in product(range(-3, 4), repeat=3) if any(v)], np.float64)
_IN_PLANE = 12
# Cells that fit within this of the best are told apart by the intensities.
_AS_GOOD = 0.2


def axes_for_group(lattice: Lattice, subgroup: Subgroup, group: gemmi.SpaceGroup) -> list[F64]:
    """Those on which the subgroup is the group's point group, the most conventional first.

    The axes that the lattice was given on come before others, except with an acute β.
    """
    rotations = proper_rotations(group)
    if sorted(orders_of(rotations)) != sorted(lattice.orders[list(subgroup)]):
        return []
    vectors = _likely_axes(lattice, subgroup)
    axes = _cells_from(vectors, vectors, vectors, group)
    inverses = np.linalg.inv(axes)
    # Those of the highest order rule out the most.
    for rotation in rotations[np.argsort(orders_of(rotations))[:0:-1]]:
        fits = np.isin(lattice.find(axes @ rotation @ inverses), subgroup)
        axes, inverses = axes[fits], inverses[fits]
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
    """Those with the group's centring that come nearest to the cell, if within the tolerances."""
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


def _likely_axes(lattice: Lattice, subgroup: Subgroup) -> F64:
    """The shortest vectors: overall, along each rotation axis, and across the main one."""
    vectors = _VECTORS[np.gcd.reduce(_VECTORS.astype(np.int64), axis=1) == 1]
    vectors = vectors[np.argsort(_lengths(lattice, vectors), kind="stable")]
    found = [vectors[np.abs(vectors).max(axis=1) == 1], lattice.given_axes.T]
    for rotation in lattice.rotations[list(subgroup[1:])]:
        found.append(vectors[(vectors @ rotation.T == vectors).all(axis=1)])
    main = max(subgroup, key=lambda member: lattice.orders[member])
    along = lattice.rotations[list(lattice.generated((main,)))].sum(axis=0)
    across = vectors[(vectors @ along.T == 0).all(axis=1)][:_IN_PLANE]
    return np.unique(np.concatenate([*found, across, -across]) + 0.0, axis=0)


def _cells_from(a: F64, b: F64, c: F64, group: gemmi.SpaceGroup) -> F64:
    """(n, 3, 3): every choice of three vectors that spans a cell with the group's centring."""
    shifts = centrings(group)
    i, j, k = np.nonzero(np.cross(a[:, None], b[None]) @ c.T == len(shifts))
    axes = np.stack([a[i], b[j], c[k]], axis=2)
    points = axes @ shifts.T
    return axes[(np.abs(points - np.rint(points)) < 1e-6).all(axis=(1, 2))]


def _lengths(lattice: Lattice, vectors: F64) -> F64:
    return np.sqrt(((vectors @ lattice.metric) * vectors).sum(axis=1))


def _distances(lattice: Lattice, axes: F64) -> F64:
    return np.abs(lattice.to_primitive @ axes - np.eye(3)).sum(axis=(1, 2)).round(6)
