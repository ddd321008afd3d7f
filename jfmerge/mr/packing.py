"""The packing test: the fraction of a body's trace atoms (Cα or P) that clash with
other molecules.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import gemmi
import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import LongItemKernel
from jfmerge.mr.molecule import Molecule
from jfmerge.mr.scorer import POSE
from jfmerge.records.arrays import F64, I64, U8
from jfmerge.records.sweep import Cell

CLASH_DISTANCE = 3.0
"""Two trace atoms clash if they are closer than this, in Å."""
_VOXEL = 0.75
MAX_TESTED = 400


class ClashMasks(NamedTuple):
    """For every body, a mask on its own axes of the voxels within the clash distance of a trace
    atom.
    """

    voxels: U8
    layout: I64
    """Four numbers per body: where its mask begins in `voxels`, and its three half widths."""
    radius: F64
    """The radius in Å of a sphere around each body's mask."""


class CrystalOperators(NamedTuple):
    """The cell's two matrices and all the operators of the space group, for kernels."""

    to_fractions: F64
    to_angstroms: F64
    operators: F64
    """Twelve numbers each: a fractional rotation by rows, then a translation. The identity is
    first.
    """


def make_clash_masks(molecules: Sequence[Molecule]) -> ClashMasks:
    reach = int(CLASH_DISTANCE / _VOXEL) + 1
    cube = np.indices((2 * reach + 1,) * 3).reshape(3, -1).T - reach
    ball = cube[np.linalg.norm(cube, axis=1) * _VOXEL < CLASH_DISTANCE]
    voxels, layout = list[U8](), []
    for molecule in molecules:
        atoms = np.rint(molecule.trace / _VOXEL).astype(np.int64)
        half = np.abs(atoms).max(axis=0) + reach
        strides = np.array([(2 * half[1] + 1) * (2 * half[2] + 1), 2 * half[2] + 1, 1])
        layout.append([sum(map(len, voxels)), *half])
        voxels.append(np.zeros((2 * half + 1).prod(), np.uint8))
        voxels[-1][((atoms + half) @ strides)[:, None] + ball @ strides] = 1
    radius = [np.linalg.norm(each.trace, axis=1).max() + CLASH_DISTANCE for each in molecules]
    return ClashMasks(np.concatenate(voxels), np.array(layout).ravel(), np.array(radius))


def clash_mask_bytes(molecule: Molecule) -> int:
    """Returns an upper bound on the size of a molecule's mask."""
    half = (np.abs(molecule.trace).max(axis=0) + CLASH_DISTANCE) / _VOXEL + 2
    return int((2 * half + 1).prod())


@lru_cache(maxsize=64)
def crystal_operators(space_group: str, cell: Cell) -> CrystalOperators:
    unit = gemmi.UnitCell(*cell)
    operations = gemmi.SpaceGroup(space_group).operations()
    operators = np.array([[*np.ravel(op.rot), *op.tran] for op in operations]) / gemmi.Op.DEN
    return CrystalOperators(np.array(unit.frac.mat), np.array(unit.orth.mat), operators)


def _times(matrix: F64, at: int, x: float, y: float, z: float) -> tuple[float, float, float]:
    return (
        matrix[at] * x + matrix[at + 1] * y + matrix[at + 2] * z,
        matrix[at + 3] * x + matrix[at + 4] * y + matrix[at + 5] * z,
        matrix[at + 6] * x + matrix[at + 7] * y + matrix[at + 8] * z,
    )


def _cells_within(
    crystal: CrystalOperators, axis: int, offset: float, radius: float
) -> tuple[int, int]:
    """Returns the range of lattice translations along an axis that can bring a point within
    `radius` Å.
    """
    a = float(crystal.to_fractions[3 * axis])
    b = float(crystal.to_fractions[3 * axis + 1])
    c = float(crystal.to_fractions[3 * axis + 2])
    reach = radius * (a * a + b * b + c * c) ** 0.5
    return int(4096 - reach - offset) - 4095, int(4096 + reach - offset) - 4095


def _is_inside(
    masks: ClashMasks, body: int, poses: F64, at: int, x: float, y: float, z: float
) -> bool:
    """Returns whether a point, given in Å from the centre of a posed body, lies in the
    body's mask.
    """
    index = 0
    for axis in range(3):
        half = int(masks.layout[4 * body + 1 + axis])
        along = (
            x * poses[at + axis] + y * poses[at + 3 + axis] + z * poses[at + 6 + axis]
        ) / _VOXEL
        if abs(along) >= half:
            return False
        index = index * (2 * half + 1) + int(along + half + 0.5)
    return masks.voxels[masks.layout[4 * body] + index] > 0


def _clashes_with(
    masks: ClashMasks,
    crystal: CrystalOperators,
    body: int,
    poses: F64,
    at: int,
    is_own: bool,
    u: float,
    v: float,
    w: float,
) -> bool:
    """Returns whether any symmetry mate of the fractional point (u, v, w) lies in the mask of a
    posed body.
    """
    cu, cv, cw = _times(crystal.to_fractions, 0, poses[at + 9], poses[at + 10], poses[at + 11])
    radius = float(masks.radius[body])
    for op in range(0, crystal.operators.size, POSE):
        du, dv, dw = _times(crystal.operators, op, u, v, w)
        du += crystal.operators[op + 9] - cu
        dv += crystal.operators[op + 10] - cv
        dw += crystal.operators[op + 11] - cw
        first_i, end_i = _cells_within(crystal, 0, du, radius)
        first_j, end_j = _cells_within(crystal, 1, dv, radius)
        first_k, end_k = _cells_within(crystal, 2, dw, radius)
        for i in range(first_i, end_i):
            for j in range(first_j, end_j):
                for k in range(first_k, end_k):
                    x, y, z = _times(crystal.to_angstroms, 0, du + i, dv + j, dw + k)
                    itself = is_own and op == 0 and i == 0 and j == 0 and k == 0
                    if not itself and _is_inside(masks, body, poses, at, x, y, z):
                        return True
    return False


@LongItemKernel
def _find_clashes(
    i: int,
    masks: ClashMasks,
    crystal: CrystalOperators,
    body: int,
    trace: F64,
    poses: F64,
    placed_bodies: I64,
    placed_poses: F64,
    out: U8,
) -> None:
    at, atom = POSE * (i // (trace.size // 3)), 3 * (i % (trace.size // 3))
    x, y, z = _times(poses, at, trace[atom], trace[atom + 1], trace[atom + 2])
    u, v, w = _times(
        crystal.to_fractions, 0, x + poses[at + 9], y + poses[at + 10], z + poses[at + 11]
    )
    clash = _clashes_with(masks, crystal, body, poses, at, True, u, v, w)
    for n in range(placed_bodies.size):
        other = int(placed_bodies[n])
        clash = clash or _clashes_with(
            masks, crystal, other, placed_poses, POSE * n, False, u, v, w
        )
    out[i] = 1 if clash else 0


def clash_fraction(
    device: Device,
    masks: ClashMasks,
    crystal: CrystalOperators,
    body: int,
    trace: F64,
    poses: F64,
    placed: tuple[Sequence[int], F64],
    most: int = MAX_TESTED,
) -> F64:
    """Returns, for each pose of a body, the fraction of its trace atoms that clash with its own
    symmetry mates or with the `placed` copies.

    `placed` holds their bodies and poses. At `most` so many atoms are tested, evenly spaced.
    """
    tested = trace[:: -(-len(trace) // most)]
    out = device.empty(len(poses) * len(tested), np.uint8)
    *operators, atoms, own, bodies, others = device.upload_all(
        [*crystal, tested, poses, np.array(placed[0], np.int64), placed[1]]
    )
    crystal = CrystalOperators(*operators)
    _find_clashes(device, len(out), masks, crystal, body, atoms, own, bodies, others, out)
    return device.download(out).reshape(len(poses), len(tested)).mean(axis=1)
