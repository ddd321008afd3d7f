"""The rotations of a lattice as a small group: its multiplication table, subgroups and cosets.

None of this depends on the lengths of a cell, so it is worked out once for each kind of lattice.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from jfmerge.records.arrays import F64, I64
from jfmerge.symmetry.indices import PACKING

Subgroup = tuple[int, ...]
"""A point group, as sorted positions in `Holohedry.rotations`."""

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
# No two rotations send this index to the same place.
_GENERAL_INDEX = np.array([1.0, 2.0**5, 2.0**10])


def orders_of(rotations: I64) -> I64:
    """Returns the order of each of (n, 3, 3) proper rotations."""
    return _ORDER_BY_TRACE[np.trace(rotations, axis1=1, axis2=2) + 1]


@dataclass(frozen=True, eq=False)
class Cosets:
    """The left cosets of a subgroup, which are the alternative indexings under it."""

    first: I64
    """One rotation of each coset, of the lowest possible order. The identity is first."""
    of: I64
    """For each rotation, the position of its coset in `first`."""


@dataclass(frozen=True, eq=False)
class Holohedry:
    """The proper rotations of a lattice. A rotation is referred to by its position in `rotations`.

    Get one from `holohedry_of`.
    """

    rotations: I64
    """(n, 3, 3) matrices on the primitive reduced axes. The identity is first."""

    def __len__(self) -> int:
        return len(self.rotations)

    @cached_property
    def images(self) -> I64:
        """The (n, 3) rotations multiplied by `PACKING`."""
        return self.rotations @ PACKING

    @cached_property
    def product(self) -> I64:
        """The multiplication table: [a, b] is rotation a followed by rotation b."""
        return self.find(self.rotations[:, None] @ self.rotations[None])

    @cached_property
    def inverse(self) -> I64:
        return self.product.argmin(axis=1)

    @cached_property
    def quotient(self) -> I64:
        """[a, b] is the rotation that, following a, gives b."""
        return self.product[self.inverse]

    @cached_property
    def orders(self) -> I64:
        return orders_of(self.rotations)

    @cached_property
    def distinct(self) -> list[int]:
        """One of each pair of a rotation and its inverse, sorted by order."""
        members = np.flatnonzero(np.arange(len(self)) <= self.inverse).tolist()
        return sorted(members, key=self.orders.__getitem__)

    @cached_property
    def subgroups(self) -> list[Subgroup]:
        """All the subgroups, the smallest first. Two rotations are enough to generate any
        of them.
        """
        single = np.eye(len(self), dtype=bool)[self.distinct]
        one, other = np.triu_indices(len(single))
        grown = single[0] | single[one] | single[other]
        members = np.zeros_like(grown)
        while (grown != members).any():
            members = grown
            grown = (members[:, :, None] & members[:, self.quotient]).any(axis=1)
        rows = {row.tobytes(): row for row in members}.values()
        found = (tuple(np.flatnonzero(row).tolist()) for row in rows)
        return sorted(found, key=lambda group: (len(group), group))

    def find(self, matrices: F64 | I64) -> I64:
        """Returns the position of each of (..., 3, 3) matrices among the rotations, or −1."""
        image, own = _GENERAL_INDEX @ matrices @ PACKING, self.images @ _GENERAL_INDEX
        nearest = np.abs(image[..., None] - own).argmin(axis=-1)
        same = np.abs(self.rotations[nearest] - matrices).max(axis=(-2, -1)) < 1e-6
        return np.where(same, nearest, -1)

    def laue_group(self, group: Subgroup) -> str:
        """Returns the symbol of a subgroup's Laue class, such as 4/mmm."""
        return _LAUE_GROUPS[len(group), int(self.orders[list(group)].max())]

    def packed_images(self, hkl: F64 | I64, group: Subgroup) -> I64:
        """Returns, as (members, n), the packed images of (n, 3) indices under a subgroup. The first
        row has the indices themselves.
        """
        # BLAS multiplies no integers, and these numbers are exact in double precision.
        return (self.images[list(group)].astype(np.float64) @ hkl.T).astype(np.int64)


@cache
def holohedry_of(elements: bytes) -> Holohedry:
    """Returns the group of (n, 3, 3) 64-bit rotation matrices, given as their bytes."""
    return Holohedry(np.frombuffer(elements, np.int64).reshape(-1, 3, 3))


@cache
def cosets(holohedry: Holohedry, group: Subgroup) -> Cosets:
    """Returns the alternative indexings under a subgroup."""
    label = holohedry.product[:, group].min(axis=1)
    first: dict[int, int] = {}
    for member in np.argsort(holohedry.orders, kind="stable").tolist():
        first.setdefault(int(label[member]), member)
    return Cosets(np.array(list(first.values())), (label[:, None] == list(first)).argmax(axis=1))


@cache
def double_cosets(holohedry: Holohedry, group: Subgroup) -> list[Subgroup]:
    """Returns the double cosets outside a subgroup, each joined with its inverses."""
    product = holohedry.product
    label = product[product[list(group)]][..., group].min(axis=(0, 2))
    found: dict[int, list[int]] = {}
    for member, own in enumerate(np.minimum(label, label[holohedry.inverse]).tolist()):
        found.setdefault(own, []).append(member)
    return list(map(tuple, found.values()))[1:]
