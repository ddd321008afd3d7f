"""The rotations that a cell allows, as a small group on primitive reduced axes.

gemmi finds them after Le Page, J. Appl. Cryst. 15 (1982) 255.
"""

from dataclasses import dataclass
from functools import cached_property

import gemmi
import numpy as np

from jfmerge.records.arrays import F64, I64, Mask
from jfmerge.records.sweep import Cell
from jfmerge.symmetry.basis import cells_of, metric_of, proper_rotations
from jfmerge.symmetry.indices import DENOMINATOR

OBLIQUITY = 3.0
"""Degrees by which a cell may miss a twofold axis."""

Subgroup = tuple[int, ...]
"""Positions in `Lattice.rotations`, in order."""

_LAUE_GROUPS = {
    (1, 1): "-1",
    (2, 2): "2/m",
    (4, 2): "mmm",
    (4, 4): "4/m",
    (8, 4): "4/mmm",
    (3, 3): "-3",
    (6, 3): "-3m",
    (6, 6): "6/m",
    (12, 6): "6/mmm",
    (12, 3): "m-3",
    (24, 4): "m-3m",
}
_ORDER_BY_TRACE = np.array([2, 3, 4, 6, 1])
# Linear, so that Friedel mates differ only in sign, and exact in double precision.
_PACKING = np.array([2.0**34, 2.0**17, 1.0])


def orders_of(rotations: I64) -> I64:
    return _ORDER_BY_TRACE[np.trace(rotations, axis1=1, axis2=2) + 1]


@dataclass(frozen=True, eq=False)
class Lattice:
    to_primitive: F64
    """From the axes that it was given on."""
    metric: F64
    rotations: I64
    """(n, 3, 3) on the primitive axes. The identity is first."""

    @classmethod
    def of(cls, cell: Cell, group: gemmi.SpaceGroup) -> "Lattice":
        to_primitive = np.array(group.centred_to_primitive().rot) / DENOMINATOR
        return cls._reduced(metric_of(cell), np.eye(3), to_primitive)

    def on_smaller_cell(self, axes: F64) -> "Lattice":
        return self._reduced(self.metric, self.to_primitive, axes)

    @classmethod
    def _reduced(cls, metric: F64, so_far: F64, axes: F64) -> "Lattice":
        cell = gemmi.UnitCell(*cells_of(axes.T @ metric @ axes))
        gruber = gemmi.GruberVector(cell, "P", track_change_of_basis=True)
        gruber.niggli_reduce(epsilon=1e-6 * cell.volume ** (2 / 3), iteration_limit=1000)
        axes = axes @ np.array(gruber.change_of_basis.rot) / DENOMINATOR
        axes *= np.sign(np.linalg.det(axes))
        found = gemmi.find_lattice_symmetry_r(gruber.get_cell(), OBLIQUITY)
        rotations = np.array([op.rot for op in found.sym_ops]) // DENOMINATOR
        return cls(so_far @ axes, axes.T @ metric @ axes, rotations)

    def __len__(self) -> int:
        return len(self.rotations)

    @cached_property
    def given_axes(self) -> F64:
        """From the primitive axes back."""
        return np.rint(np.linalg.inv(self.to_primitive))

    @cached_property
    def product(self) -> I64:
        """[a, b] is rotation a, then rotation b."""
        return self.find(self.rotations[:, None] @ self.rotations[None])

    @cached_property
    def inverse(self) -> I64:
        return self.product.argmin(axis=1)

    @cached_property
    def distinct(self) -> list[int]:
        """One of each rotation and its inverse, by order."""
        members = np.flatnonzero(np.arange(len(self)) <= self.inverse).tolist()
        return sorted(members, key=lambda member: self.orders[member])

    @cached_property
    def orders(self) -> I64:
        return orders_of(self.rotations)

    @cached_property
    def subgroups(self) -> list[Subgroup]:
        """Small ones first. Two rotations are enough to generate any."""
        found = {self.generated((a, b)) for a in range(len(self)) for b in range(a + 1)}
        return sorted(found, key=lambda group: (len(group), group))

    def find(self, matrices: F64 | I64) -> I64:
        """Where each of (..., 3, 3) stands among the rotations, or −1."""
        # No two rotations send this index to the same place.
        image = np.array([1.0, 2.0**5, 2.0**10]) @ matrices @ _PACKING
        own = np.array([1.0, 2.0**5, 2.0**10]) @ self.rotations @ _PACKING
        nearest = np.abs(image[..., None] - own).argmin(axis=-1)
        same = np.abs(self.rotations[nearest] - matrices).max(axis=(-2, -1)) < 1e-6
        return np.where(same, nearest, -1)

    def generated(self, members: Subgroup) -> Subgroup:
        group = {0, *members}
        while (grown := {self._table[a][b] for a in group for b in group}) != group:
            group = grown
        return tuple(sorted(group))

    @cached_property
    def _table(self) -> list[list[int]]:
        return self.product.tolist()

    def subgroup_of(self, group: gemmi.SpaceGroup, axes: F64) -> Subgroup:
        """Those rotations of a space group on `axes` that the lattice has."""
        found = self.find(axes @ proper_rotations(group) @ np.linalg.inv(axes))
        return tuple(sorted(found[found >= 0].tolist()))

    def cosets(self, group: Subgroup) -> I64:
        """One rotation for each indexing that differs under the group: the identity, twofolds."""
        by_order = np.argsort(self.orders, kind="stable")
        label = self.product[:, group].min(axis=1)[by_order]
        return by_order[np.sort(np.unique(label, return_index=True)[1])]

    def laue_group(self, group: Subgroup) -> str:
        return _LAUE_GROUPS[len(group), int(self.orders[list(group)].max())]

    def locate(self, hkl: F64) -> tuple[F64, I64, Mask]:
        """Each index's orbit, its place in it, and whether it is on no axis and in no mirror.

        The index h R is at place `product[place, R]`.
        """
        # Reductions along a long last axis are several times faster.
        keys = np.abs(self.rotations @ _PACKING @ hkl.T)
        orbit = keys.max(axis=0)
        highest = keys == orbit
        countdown = np.arange(len(self), 0, -1, dtype=np.uint8)[:, None]
        first = len(self) - (highest * countdown).max(axis=0)
        return orbit, self.inverse[first], highest.sum(axis=0, dtype=np.uint8) == 1

    def is_friedel_mate(self, hkl: F64, place: I64) -> Mask:
        """Whether it takes an inversion, besides the rotation, to reach each index's place."""
        return np.einsum("ni,ni->n", hkl, (self.rotations @ _PACKING)[self.inverse[place]]) < 0

    def epsilon(self, hkl: F64, group: Subgroup) -> I64:
        keys = hkl @ (self.rotations[list(group)] @ _PACKING).T
        return np.count_nonzero(keys == keys[:, :1], axis=1)

    def unique_keys(self, hkl: F64, group: Subgroup) -> F64:
        return np.abs(hkl @ (self.rotations[list(group)] @ _PACKING).T).max(axis=1)

    def symmetric_metric(self, group: Subgroup) -> F64:
        rotations = self.rotations[list(group)]
        return (rotations.transpose(0, 2, 1) @ self.metric @ rotations).mean(axis=0)
