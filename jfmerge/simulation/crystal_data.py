"""Crystals of molecules, and the merged data that they would give."""

from collections.abc import Sequence
from itertools import product
from string import ascii_letters

import gemmi
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from jfmerge.errors import InputError
from jfmerge.records.arrays import F64, I32, I64
from jfmerge.records.search import Measured
from jfmerge.records.sweep import Cell
from jfmerge.simulation.molecules import coordinates, moved_to
from jfmerge.simulation.randomness import stream

_SHAPES = {
    "triclinic": (0.9, 1.0, 1.15, 81.0, 86.0, 75.0),
    "monoclinic": (1.15, 0.85, 1.0, 90.0, 104.0, 90.0),
    "orthorhombic": (0.85, 1.0, 1.2, 90.0, 90.0, 90.0),
    "tetragonal": (1.0, 1.0, 1.25, 90.0, 90.0, 90.0),
    "trigonal": (1.0, 1.0, 1.2, 90.0, 90.0, 120.0),
    "hexagonal": (1.0, 1.0, 1.7, 90.0, 90.0, 120.0),
    "cubic": (1.0, 1.0, 1.0, 90.0, 90.0, 90.0),
}
_PROTEIN_VOLUME = 1.23  # Å³ per dalton
_REPELLED, _CLASH = 4.0, 2.8  # Å
_SHRINK = 0.985
_MOST_STALLS = 25
_ATTEMPTS = 12
_B_SOLVENT = 46.0


def make_crystal(
    molecules: Sequence[gemmi.Structure],
    space_group: str = "P 21 21 21",
    *,
    copies: int = 1,
    cell: Cell | None = None,
    solvent: float = 0.55,
    translation: tuple[float, float, float] | None = None,
    seed: int = 0,
) -> gemmi.Structure:
    """`copies` of each molecule in the asymmetric unit, as chains A, B, ..., without clashes.

    Without `cell`, it shrinks to the `solvent` fraction or until the molecules jam. With a
    fractional `translation`, every second copy is the one before it, moved by that.
    """
    if translation is not None and copies % 2:
        raise InputError("simulation: translational symmetry needs an even number of copies")
    group = gemmi.SpaceGroup(space_group)
    shifts = np.array([(0, 0, 0), *([translation] if translation else [])], np.float64)
    units = [molecule for molecule in molecules for _ in range(copies // len(shifts))]
    if cell is None:
        mass = copies * len(group.operations()) * sum(m[0].calculate_mass() for m in molecules)
        shape = _SHAPES[group.crystal_system_str()]
        volume = _PROTEIN_VOLUME * mass / (1 - solvent)
        wanted = _scaled(shape, (volume / gemmi.UnitCell(*shape).volume) ** (1 / 3))
    else:
        wanted = gemmi.UnitCell(*cell)
    random = stream(seed, "packing")
    shapes = [xyz - xyz.mean(axis=0) for xyz in map(coordinates, units)]
    scale, placed = np.inf, list[F64]()
    for attempt in range(_ATTEMPTS):
        reached = _compress(shapes, shifts, group, wanted, random)
        scale, placed = min((scale, placed), reached, key=lambda each: each[0])
        if scale == 1 or (cell is None and scale < 1.05 + 0.04 * attempt):
            break
    if not placed or (cell is not None and scale > 1):
        raise InputError("simulation: the molecules cannot be packed into this cell")

    crystal, model = gemmi.Structure(), gemmi.Model(1)
    crystal.cell, crystal.spacegroup_hm = _scaled(wanted.parameters, scale), group.xhm()
    for (molecule, _), xyz in zip(product(units, shifts), placed, strict=True):
        for chain in moved_to(molecule, xyz)[0]:
            chain.name = ascii_letters[len(model)].swapcase()
            model.add_chain(chain)
    crystal.add_model(model)
    crystal.assign_subchains(force=True)
    crystal.setup_entities()
    crystal.setup_cell_images()
    return crystal


def structure_factors(crystal: gemmi.Structure, hkl: I32, k_solvent: float = 0.35) -> np.ndarray:
    """Complex, for any indices, with a flat bulk solvent of this density in e/Å³."""
    quarter_s2 = crystal.cell.calculate_1_d2_array(hkl).astype(np.float64) / 4
    density = gemmi.DensityCalculatorX()
    density.d_min = 0.499 / np.sqrt(quarter_s2.max())
    density.set_refmac_compatible_blur(crystal[0])
    density.set_grid_cell_and_spacegroup(crystal)
    density.put_model_density_on_grid(crystal[0])
    atoms = gemmi.transform_map_to_f_phi(density.grid).get_value_by_hkl(hkl, unblur=density.blur)
    masker = gemmi.SolventMasker(gemmi.AtomicRadiiSet.Cctbx)
    masker.put_mask_on_float_grid(density.grid, crystal[0])
    mask = gemmi.transform_map_to_f_phi(density.grid).get_value_by_hkl(hkl)
    return atoms + k_solvent * np.exp(-_B_SOLVENT * quarter_s2) * mask


def measure(
    crystal: gemmi.Structure,
    d_min: float = 2.5,
    *,
    noise: float = 0.05,
    header: str | None = None,
    seed: int = 0,
) -> Measured:
    """Intensities whose σ is `noise` times their own size and the outer shell's mean together.

    `header` is the space group that the data claim, such as the point group, and has the same
    rotations. Absences that it does not explain are measured.
    """
    group = gemmi.SpaceGroup(header or crystal.spacegroup_hm)
    hkl = np.array(gemmi.make_miller_array(crystal.cell, group, d_min), np.int32)
    hkl = hkl[np.lexsort(hkl.T[::-1])]
    true = np.abs(structure_factors(crystal, hkl)) ** 2
    d = crystal.cell.calculate_d_array(hkl)
    sigma = noise * np.hypot(true, 4 * true[d <= np.quantile(d, 0.1)].mean())
    return Measured(
        space_group=group.xhm(),
        cell=crystal.cell.parameters,
        hkl=hkl,
        intensity=true + sigma * stream(seed, "merged noise").normal(size=len(hkl)),
        sigma=np.where(sigma > 0, sigma, np.nan),
    )


def _scaled(cell: Sequence[float], factor: float) -> gemmi.UnitCell:
    return gemmi.UnitCell(*(round(factor * edge, 2) for edge in cell[:3]), *cell[3:])


def _compress(
    shapes: list[F64],
    shifts: F64,
    group: gemmi.SpaceGroup,
    cell: gemmi.UnitCell,
    random: np.random.Generator,
) -> tuple[float, list[F64]]:
    """Shrinks a roomy cell while the molecules push each other aside: its scale, and they."""
    operations = np.array([operation.float_seitz() for operation in group.operations()])
    axes = np.array(cell.orth.mat)
    owner = np.repeat(
        np.arange(len(shapes) * len(shifts)), [len(s) for s in shapes for _ in shifts]
    )
    turns = Rotation.random(len(shapes), rng=random).as_matrix()
    centres = random.random((len(shapes), 3))
    scale, stalls = 1.6, 0
    best: tuple[float, list[F64]] = np.inf, []
    while stalls < _MOST_STALLS:
        arms = [shape @ turn.T for shape, turn in zip(shapes, turns, strict=True) for _ in shifts]
        middles = (centres[:, None] + shifts).reshape(-1, 3) @ (scale * axes).T
        arm = np.vstack(arms)
        atom, away = _contacts(arm + middles[owner], owner, operations, scale * axes)
        distance = np.linalg.norm(away, axis=1, keepdims=True)
        push = away * (_REPELLED / np.maximum(distance, 0.1) - 1)
        used = scale
        if (distance > _CLASH).all():
            best, stalls = (scale, [a + m for a, m in zip(arms, middles, strict=True)]), 0
            if scale == 1:
                break
            scale = max(1.0, scale * (_SHRINK if len(atom) else _SHRINK**3))
        else:
            stalls += 1
        for unit in np.unique(owner[atom] // len(shifts)):
            own = owner[atom] // len(shifts) == unit
            step = 1 / np.sqrt(own.sum()) / max(1.0, np.sqrt(own.sum()) / 4)
            centres[unit] += np.linalg.solve(used * axes, step * push[own].sum(axis=0))
            torque = np.cross(arm[atom[own]], push[own]).sum(axis=0)
            inertia = (shapes[unit] ** 2).sum(axis=1).mean()
            turns[unit] = Rotation.from_rotvec(step * torque / inertia).as_matrix() @ turns[unit]
    return best


def _contacts(xyz: F64, owner: I64, operations: F64, axes: F64) -> tuple[I64, F64]:
    """Atoms that are near another molecule, and the vectors from its atoms to them."""
    inverse = np.linalg.inv(axes)
    fractions = xyz @ inverse.T
    inside, margin = fractions % 1, _REPELLED * np.linalg.norm(inverse, axis=1)
    images = fractions @ operations[:, :3, :3].transpose(0, 2, 1) + operations[:, None, :3, 3]
    points, source = images.reshape(-1, 3) % 1, np.arange(len(operations) * len(xyz))
    for axis, step in enumerate(np.eye(3)):
        low, high = points[:, axis] < margin[axis], points[:, axis] > 1 - margin[axis]
        points = np.vstack([points, points[low] + step, points[high] - step])
        source = np.concatenate([source, source[low], source[high]])
    others = KDTree(points @ axes.T, balanced_tree=False, compact_nodes=False)
    pairs = KDTree(inside @ axes.T).sparse_distance_matrix(others, _REPELLED, output_type="ndarray")
    atom, other = pairs["i"], source[pairs["j"]]
    away = (inside[atom] - points[pairs["j"]]) @ axes.T
    # The first operation is the identity.
    same = (other < len(xyz)) & (owner[atom] == owner[other % len(xyz)])
    same &= np.abs(away - xyz[atom] + xyz[other % len(xyz)]).max(axis=1) < 1e-6
    return atom[~same], away[~same]
