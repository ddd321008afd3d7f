"""Functions of one Miller index, for kernels: its resolution, its mate in the asymmetric unit,
whether it is centric or absent, and its direction.
"""

from typing import NamedTuple

import numpy as np

from jfmerge.compute.kernel import mix_hash
from jfmerge.records.arrays import F64, I16, I32, I64, U8

DENOMINATOR = 24
"""Operators are stored as whole multiples of 1/24, as in gemmi."""

# Keeps packed indices positive.
_INDEX_BIAS = 1 << 15
_ORIGIN = (_INDEX_BIAS << 32) | (_INDEX_BIAS << 16) | _INDEX_BIAS
PACKING = np.array([1 << 32, 1 << 16, 1])
"""Packs an index into one number. It is linear, so Friedel mates differ only in sign."""

REGIONS = 3**6


class Symmetry(NamedTuple):
    """A crystal's symmetry as flat tables for kernels. Matrices are stored one after another by
    rows, and multiply an index from the right.
    """

    rotations: I32
    """The rotations of the space group in whole numbers, not in 24ths."""
    translations: I32
    centrings: I32
    to_reference: I32
    """The change to the setting in which the asymmetric unit is defined."""
    hexagonal: int
    """1 if that setting has hexagonal axes, or else 0."""
    by_region: U8
    """For each `region_of` reciprocal space: the ISYM code, ε, and 1 if it is centric."""
    lattice_rotations: I32
    """The rotations of the lattice, in 24ths."""
    lattice_images: I64
    """Each of them multiplied by `PACKING`."""
    reciprocal_axes: F64
    """The rows are a*, b* and c* in an orthonormal frame, in Å⁻¹."""


def transformed(matrices: I32, n: int, h: int, k: int, l: int) -> tuple[int, int, int]:
    """Returns the index multiplied by the nth matrix."""
    at = 9 * n
    return (
        h * int(matrices[at]) + k * int(matrices[at + 3]) + l * int(matrices[at + 6]),
        h * int(matrices[at + 1]) + k * int(matrices[at + 4]) + l * int(matrices[at + 7]),
        h * int(matrices[at + 2]) + k * int(matrices[at + 5]) + l * int(matrices[at + 8]),
    )


def reciprocal_vector(axes: F64, n: int, h: int, k: int, l: int) -> tuple[float, float, float]:
    """Returns h a* + k b* + l c* in Å⁻¹, using the nth set of three axes."""
    at = 9 * n
    return (
        h * float(axes[at]) + k * float(axes[at + 3]) + l * float(axes[at + 6]),
        h * float(axes[at + 1]) + k * float(axes[at + 4]) + l * float(axes[at + 7]),
        h * float(axes[at + 2]) + k * float(axes[at + 5]) + l * float(axes[at + 8]),
    )


def inverse_d_squared(symmetry: Symmetry, h: int, k: int, l: int) -> float:
    """Returns 1/d² in Å⁻²."""
    x, y, z = reciprocal_vector(symmetry.reciprocal_axes, 0, h, k, l)
    return x * x + y * y + z * z


def pack_index(h: int, k: int, l: int) -> int:
    """Returns the index as one integer key that sorts by h, then k, then l."""
    return ((h + _INDEX_BIAS) << 32) | ((k + _INDEX_BIAS) << 16) | (l + _INDEX_BIAS)


def unpack_index(key: int) -> tuple[int, int, int]:
    return (
        (key >> 32) - _INDEX_BIAS,
        ((key >> 16) & 0xFFFF) - _INDEX_BIAS,
        (key & 0xFFFF) - _INDEX_BIAS,
    )


def pack_indices(hkl: I16) -> I64:
    """Returns the keys of (n, 3) indices in host memory."""
    return (hkl.astype(np.int64) + _INDEX_BIAS) @ PACKING


def unpack_indices(keys: I64) -> I16:
    """Returns the (n, 3) indices of keys in host memory."""
    return (((keys[:, None] >> np.array([32, 16, 0])) & 0xFFFF) - _INDEX_BIAS).astype(np.int16)


def hash_index(key: int) -> int:
    """Returns a 32-bit hash of a packed index."""
    return mix_hash(mix_hash(0, key >> 24), key & 0xFFFFFF)


def packed_image(images: I64, n: int, h: int, k: int, l: int) -> int:
    """Returns the index multiplied by the nth matrix and by `PACKING`, given their products."""
    return h * int(images[3 * n]) + k * int(images[3 * n + 1]) + l * int(images[3 * n + 2])


def region_of(p: int, q: int, r: int, hexagonal: int) -> int:
    """Returns a number below `REGIONS` that says on which side of each possible mirror plane an
    index lies, or that it lies in it. The index must be in the reference setting.

    These planes bound every asymmetric unit and meet in every axis, so one operator takes a whole
    region into the asymmetric unit, and all its reflections have the same site symmetry.
    """
    a, b, c = abs(p), abs(q), abs(r)
    signs = 9 * _side(p, 0) + 3 * _side(q, 0) + _side(r, 0)
    beside_a = 2 * b if hexagonal != 0 else c
    beside_b = 2 * a if hexagonal != 0 else c
    return 27 * signs + 9 * _side(a, b) + 3 * _side(a, beside_a) + _side(b, beside_b)


def in_asymmetric_unit(symmetry: Symmetry, h: int, k: int, l: int) -> bool:
    return int(symmetry.by_region[_region_row(symmetry, h, k, l)]) == 1


def to_asymmetric_unit(symmetry: Symmetry, h: int, k: int, l: int) -> tuple[int, int]:
    """Returns the packed index of the mate in the asymmetric unit, and the MTZ ISYM code of the
    operator that leads there.
    """
    isym = int(symmetry.by_region[_region_row(symmetry, h, k, l)])
    p, q, r = transformed(symmetry.rotations, (isym - 1) >> 1, h, k, l)
    return _ORIGIN + (2 * (isym & 1) - 1) * (p * (1 << 32) + q * (1 << 16) + r), isym


def breaks_centring(symmetry: Symmetry, h: int, k: int, l: int) -> bool:
    """Returns whether the lattice centring forbids the reflection."""
    broken = False
    # The first translation is zero.
    for n in range(1, symmetry.centrings.size // 3):
        broken = broken or _shifts_phase(symmetry.centrings, 3 * n, h, k, l)
    return broken


def site_symmetry(symmetry: Symmetry, h: int, k: int, l: int) -> tuple[int, bool, bool]:
    """Returns the statistical weight ε, whether the reflection is centric, and whether a screw axis
    or glide plane makes it absent.
    """
    row = _region_row(symmetry, h, k, l)
    epsilon = int(symmetry.by_region[row + 1])
    absent = False
    if epsilon > 1:
        for n in range(1, symmetry.rotations.size // 9):
            p, q, r = transformed(symmetry.rotations, n, h, k, l)
            if p == h and q == k and r == l:
                absent = absent or _shifts_phase(symmetry.translations, 3 * n, h, k, l)
    return epsilon, int(symmetry.by_region[row + 2]) != 0, absent


def lattice_orbit(symmetry: Symmetry, key: int) -> int:
    """Returns a packed index that is the same for all reflections that the lattice's full symmetry
    relates. The lattice's centring must allow the reflection.
    """
    h, k, l = unpack_index(key)
    largest = 0
    for n in range(symmetry.lattice_images.size // 3):
        largest = max(largest, abs(packed_image(symmetry.lattice_images, n, h, k, l)))
    return _ORIGIN + largest // DENOMINATOR


def _shifts_phase(translations: I32, at: int, h: int, k: int, l: int) -> bool:
    turns = (
        h * int(translations[at]) + k * int(translations[at + 1]) + l * int(translations[at + 2])
    )
    return turns % DENOMINATOR != 0


def _region_row(symmetry: Symmetry, h: int, k: int, l: int) -> int:
    p, q, r = transformed(symmetry.to_reference, 0, h, k, l)
    return 3 * region_of(p, q, r, symmetry.hexagonal)


def _side(value: int, limit: int) -> int:
    return (1 if value >= limit else 0) + (1 if value > limit else 0)


def cube_cell(x: float, y: float, z: float, side: int) -> int:
    """Returns the number of the cell that a direction falls into, on a cube with a side × side grid
    on each face.

    The 6 side² cells cover the sphere nearly evenly. The numbers of opposite directions differ by 3
    side².
    """
    face = 0
    main, u, v = x, y, z
    if abs(y) > abs(x) and abs(y) >= abs(z):
        face = 1
        main, u, v = y, z, x
    elif abs(z) > abs(x) and abs(z) > abs(y):
        face = 2
        main, u, v = z, x, y
    if main < 0.0:
        face += 3
    row = min(int((u / main + 1.0) * 0.5 * side), side - 1)
    column = min(int((v / main + 1.0) * 0.5 * side), side - 1)
    return (face * side + row) * side + column


def cube_directions(side: int) -> F64:
    """Returns (6 side², 3) unit vectors through the middles of the cells of `cube_cell`."""
    middles = (np.arange(side) + 0.5) * 2 / side - 1
    u, v = np.meshgrid(middles, middles, indexing="ij")
    face = np.stack([np.ones(side * side), u.ravel(), v.ravel()], axis=1)
    faces = np.concatenate([np.roll(face, turn, axis=1) for turn in range(3)])
    directions = np.concatenate([faces, -faces])
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
