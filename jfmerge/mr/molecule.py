"""A body prepared for scattering, and its molecular transform.

The molecular transform is the body's structure factor on a fine grid, from which the value for any
orientation is interpolated. Gaussian atoms separate along the three axes, so the grid is an exact
product of three matrices and no density is sampled. The grid is divided by its r.m.s. value at each
resolution, and so holds normalised structure factors E.
"""

from dataclasses import dataclass, replace
from math import cos, pi, sin, sqrt
from typing import NamedTuple

import gemmi
import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from jfmerge.compute.device import Device
from jfmerge.compute.grids import add_triple_product
from jfmerge.compute.kernel import ItemKernel
from jfmerge.errors import InputError
from jfmerge.records.arrays import C64, F32, F64, I64, Mask
from jfmerge.records.search import Body, Strings

PROTEIN_VOLUME = 1.23
"""The volume of protein in Å³ per dalton (Matthews, J. Mol. Biol. 33 (1968) 491)."""
_NUCLEIC_VOLUME = 0.83
# A nucleic acid's Σ Z² for each dalton, over a protein's.
_NUCLEIC_SCATTERING = 1.17
_WITH_HYDROGEN = 1.07
# In daltons. Few proteins have a lower mean residue mass, so a lighter model lacks side chains.
_MIN_RESIDUE_MASS = 105.0
_PHOSPHORUS = 15
# sin²θ / λ² at 3 Å, where a single Gaussian is matched to an element's form factor.
_FITTED_AT = 1 / 36
# In Å². Only differences in B matter, and an atom far below the rest would dominate the scattering.
_MAX_BELOW_TYPICAL = 30.0
# In Å², added to exposed atoms. Surfaces differ more between crystals and homologues than cores do.
_EXPOSED_B = 120.0
_NEIGHBOURHOOD = 8.0
# A body this many times as long as it is wide is a rod.
_ROD = 2.8
# Two turns of a helix, in residues and in Å. The mean cos² of their angle to the best axis, with
# other stretches as zero, is seldom above 0.5 in globular proteins and below 0.7 in coiled coils.
_TWO_TURNS, _RISE, _ALONG_AXIS = 7, 10.6, 0.6
SMALL = 50
"""In residues."""
# About the chance that a homologue has a side chain in the same place.
SIDE_CHAIN_WEIGHT = 0.5
# In Å. Chains that superpose this well are related by a symmetry of the model.
_SYMMETRIC, _MOST_OFFSET, _MOST_CHAINS = 2.5, 5, 24
# Some programs put unknown atoms at 9999, which would make the transform's box enormous.
_STRAY_FACTOR, _STRAY_DISTANCE = 10.0, 150.0

# The box's edge over the body's extent from its centre. Interpolation is then accurate to 3 %.
_OVERSAMPLING = 5.0
_MIN_REACH = 6.0
_ATOMS_AT_ONCE = 512
# In Å⁻¹. Narrower shells would follow the ripples that the body's shape causes.
_SHELL_WIDTH = 0.0125
_SAMPLES_PER_SHELL = 500
_GOLDEN_ANGLE = pi * (3 - sqrt(5))
_TABLE_STEPS = 1000


@dataclass(frozen=True, eq=False, kw_only=True)
class Molecule:
    """A body's atoms, centred and on their principal axes. An atom at x here lies at `axes @ x +
    centre` in the model file.
    """

    axes: F64
    centre: F64
    xyz: F64
    electrons: F64
    b_factor: F64
    """Å², relative to the median atom. It includes terms for solvent exposure and for the fall of
    the form factor.
    """
    residue: I64
    """As in `Body`."""
    is_trace: Mask
    """Marks the Cα or P atoms."""
    side_chain: Mask
    spread: F64
    """The mean square coordinate along each axis, in Å²."""
    symmetry: F64
    """The (n, 3, 3) rotations that exchange its chains, after the identity."""
    mass: float
    nucleic: float
    """The fraction of its mass that is nucleic acid."""
    present: float
    """The fraction that the model has of the mass that it stands for. It is below one if side
    chains, or parts of a given sequence, are missing.
    """
    rmsd: float | None
    """As in `Body`."""

    @property
    def trace(self) -> F64:
        """The (residues, 3) coordinates of the Cα or P atoms."""
        return self.xyz[self.is_trace]

    @property
    def volume(self) -> float:
        """The volume of the atoms in Å³."""
        return self.mass * (PROTEIN_VOLUME + self.nucleic * (_NUCLEIC_VOLUME - PROTEIN_VOLUME))

    @property
    def scattering(self) -> float:
        """The volume in Å³ of a protein that scatters as much."""
        return self.mass * PROTEIN_VOLUME * (1 + self.nucleic * (_NUCLEIC_SCATTERING - 1))

    @property
    def occupied_volume(self) -> float:
        """The volume in Å³ that the body fills in the crystal, including what the model lacks."""
        return self.volume / self.present

    @property
    def radius(self) -> float:
        """The radius of gyration in Å."""
        return float(np.sqrt(self.spread.sum()))

    @property
    def is_rod(self) -> bool:
        """Whether it fits nearly as well in any turn about its axis."""
        return self.is_bundle or bool(self.spread[2] > _ROD**2 * self.spread[1])

    @property
    def is_bundle(self) -> bool:
        """Whether it is mostly helices along one axis, as a coiled coil is."""
        turns = self.trace[_TWO_TURNS:] - self.trace[:-_TWO_TURNS]
        lengths = np.linalg.norm(turns, axis=1, keepdims=True)
        directions = (turns / lengths)[np.abs(lengths[:, 0] - _RISE) < _RISE / 4]
        return bool(np.linalg.eigvalsh(directions.T @ directions)[2] > _ALONG_AXIS * len(turns))

    @property
    def is_fragment(self) -> bool:
        """Whether it is little more than a helix or two, which could lie on any protein's."""
        return self.is_rod or int(self.is_trace.sum()) < SMALL

    def part(self, atoms: Mask) -> "Molecule":
        """Returns some of the atoms on their own principal axes."""
        electrons = self.electrons[atoms]
        centre, axes, spread = _principal_axes(self.xyz[atoms], electrons)
        return replace(
            self,
            axes=self.axes @ axes,
            centre=self.centre + self.axes @ centre,
            xyz=(self.xyz[atoms] - centre) @ axes,
            electrons=electrons,
            b_factor=self.b_factor[atoms],
            residue=self.residue[atoms],
            is_trace=self.is_trace[atoms],
            side_chain=self.side_chain[atoms],
            spread=spread,
            symmetry=np.eye(3)[None],
            mass=self.mass * float(electrons.sum() / self.electrons.sum()),
        )

    def placed(self, pose: F64) -> F64:
        """Returns the atoms' coordinates in Å at a pose."""
        return self.xyz @ pose[:9].reshape(3, 3).T + pose[9:]


def molecule_of(body: Body) -> Molecule:
    """Returns the body on its principal axes. Raises InputError if its atoms cannot be used."""
    if not (np.isfinite(body.xyz).all() and np.isfinite(body.b_factor).all()):
        raise InputError(f"{body.name}: some coordinates or B factors are not numbers")
    distance = np.linalg.norm(body.xyz - np.median(body.xyz, axis=0), axis=1)
    if distance.max() > max(_STRAY_FACTOR * float(np.median(distance)), _STRAY_DISTANCE):
        raise InputError(
            f"{body.name}: an atom lies {distance.max():.0f} Å from the middle, and half of them "
            f"within {np.median(distance):.0f} Å; remove those that have no true place"
        )
    kinds, kind = np.unique(body.element, return_inverse=True)
    elements = [gemmi.Element(int(number)) for number in kinds]
    electrons = body.occupancy * kinds[kind]
    if not electrons.sum() > 0:
        raise InputError(f"{body.name}: the model has no atoms that scatter")
    falls = np.array([_form_factor_b(element) for element in elements])
    b_factor = np.maximum(body.b_factor - np.median(body.b_factor), -_MAX_BELOW_TYPICAL)
    b_factor += _EXPOSED_B * _exposure(body.xyz) ** 2
    b_factor += falls[kind]

    electrons = np.where(body.side_chain, SIDE_CHAIN_WEIGHT, 1.0) * electrons
    centre, axes, spread = _principal_axes(body.xyz, electrons)
    xyz = (body.xyz - centre) @ axes

    mass = _WITH_HYDROGEN * float(body.occupancy @ np.array([e.weight for e in elements])[kind])
    # A nucleotide weighs three times as much as an amino acid.
    nucleotides = 3 * np.count_nonzero(body.element[body.trace] == _PHOSPHORUS)
    whole = body.target_mass or max(mass, _MIN_RESIDUE_MASS * float(body.trace.sum()))
    return Molecule(
        axes=axes,
        centre=centre,
        xyz=xyz,
        electrons=electrons,
        b_factor=b_factor - np.median(b_factor),
        residue=body.residue,
        is_trace=body.trace,
        side_chain=body.side_chain,
        spread=spread,
        symmetry=_own_symmetry(xyz[body.trace], body.chain[body.trace]),
        mass=mass,
        nucleic=float(nucleotides / (body.trace.sum() + 2 * nucleotides / 3)),
        present=mass / whole,
        rmsd=body.rmsd,
    )


def _principal_axes(xyz: F64, electrons: F64) -> tuple[F64, F64, F64]:
    """Returns the centre, the axes as columns of a rotation, and the spread along each."""
    centre = np.average(xyz, axis=0, weights=electrons)
    offsets = xyz - centre
    spread, axes = np.linalg.eigh((offsets.T * electrons) @ offsets / electrons.sum())
    axes[:, 0] *= np.sign(np.linalg.det(axes))
    # Atoms have a size, so even a rod or a single atom has some spread along every axis.
    return centre, axes, np.maximum(spread, 1.0)


def _own_symmetry(trace: F64, chain: Strings) -> F64:
    """Returns the rotations about the centre that lay a model of several chains on itself."""
    names, sizes = np.unique(chain, return_counts=True)
    first, *others = (trace[chain == name] for name in names[np.argsort(-sizes, kind="stable")])
    found = [np.eye(3)]
    for other in others[:_MOST_CHAINS]:
        if len(other) < max(len(first) - 2 * _MOST_OFFSET, 3 * _MOST_OFFSET):
            break
        # Copies of a chain often lack a few residues at their ends.
        middle = other[_MOST_OFFSET:-_MOST_OFFSET]
        starts = range(len(first) - len(middle) + 1)
        fits = (Rotation.align_vectors(middle, first[n : n + len(middle)])[:2] for n in starts)
        turn = min(fits, key=lambda fit: fit[1])[0]
        if np.quantile(cKDTree(trace).query(turn.apply(trace))[0], 0.8) < _SYMMETRIC:
            found.append(turn.as_matrix())
    return np.array(found)


def _exposure(xyz: F64) -> F64:
    """Returns each atom's solvent exposure: 0 with as many neighbours as the atoms of the core, and
    1 with none.
    """
    pairs = cKDTree(xyz).query_pairs(_NEIGHBOURHOOD, output_type="ndarray")
    neighbours = np.bincount(pairs.ravel(), minlength=len(xyz)) + 1
    return np.maximum(1 - neighbours / np.percentile(neighbours, 90), 0)


def _form_factor_b(element: gemmi.Element) -> float:
    """Returns the B factor in Å² that approximates the fall of an element's form factor."""
    form = element.it92 or gemmi.Element("C").it92
    return float(np.log(form.calculate_sf(0) / form.calculate_sf(_FITTED_AT)) / _FITTED_AT)


class Transform(NamedTuple):
    """A molecular transform on a device. Grid point (i, j, k) lies at q = ((i − x0) / box_x, (j −
    y0) / box_y, k / box_z), in Å⁻¹.
    """

    values: F32
    """Real and imaginary parts, interleaved. The half with negative k follows from Friedel's law.
    """
    box_x: float
    box_y: float
    box_z: float
    x0: int
    y0: int
    ny: int
    nz: int


def box_of(molecule: Molecule) -> F64:
    """Returns the three edges in Å of the box whose reciprocal lattice is the transform's grid."""
    return _OVERSAMPLING * np.maximum(np.abs(molecule.xyz).max(axis=0), _MIN_REACH)


def grid_shape(molecule: Molecule, d_min: float) -> tuple[int, int, int]:
    """Returns the shape of the transform's grid for a resolution of `d_min` Å."""
    x, y, z = (np.ceil(box_of(molecule) / d_min).astype(int) + 1).tolist()
    return 2 * x + 1, 2 * y + 1, z + 1


def building_bytes(device: Device, molecule: Molecule, d_min: float) -> int:
    """Returns the device memory that `make_transform` needs besides the grid itself."""
    nx, ny, nz = grid_shape(molecule, d_min)
    atoms = min(len(molecule.xyz), _ATOMS_AT_ONCE)
    products = nx * ny * (atoms + nz) if device.name == "gpu" else 0
    return 8 * (products + 6 * atoms * (nx + ny + nz))


def make_transform(device: Device, molecule: Molecule, d_min: float) -> Transform:
    """Returns the normalised molecular transform up to `d_min` Å, on the device."""
    grid = unscaled_grid(device, molecule, d_min)
    box, (nx, ny, nz) = box_of(molecule), grid.shape
    a, b, c = box.tolist()
    transform = Transform(grid.reshape(-1).view(np.float32), a, b, c, nx // 2, ny // 2, ny, nz)
    _divide(
        device, grid.size, transform, device.upload(_root_mean_square(device, transform, d_min))
    )
    return transform


def unscaled_grid(device: Device, molecule: Molecule, d_min: float) -> C64:
    """Returns the transform in electrons, by direct summation over the atoms."""
    xp, box, shape = device.xp, box_of(molecule), grid_shape(molecule, d_min)
    # Compensate for the damping of each atom by linear interpolation.
    weights = molecule.electrons / (np.sinc(molecule.xyz / box) ** 2).prod(axis=1)
    atoms = xp.asarray(np.column_stack([molecule.xyz, molecule.b_factor, weights]).T)
    frequencies = [xp.asarray(q)[:, None] for q in _frequencies(box, shape)]
    grid = xp.zeros(shape, np.complex64)
    for start in range(0, len(weights), _ATOMS_AT_ONCE):
        *xyz, b_factor, weight = atoms[:, start : start + _ATOMS_AT_ONCE]
        first, second, third = (
            xp.exp(2j * np.pi * q * x - q * q / 4 * b_factor).astype(np.complex64)
            for q, x in zip(frequencies, xyz, strict=True)
        )
        add_triple_product(device, grid, first * weight.astype(np.float32), second, third)
    return grid


def _frequencies(box: F64, shape: tuple[int, ...]) -> list[F64]:
    firsts = (shape[0] // 2, shape[1] // 2, 0)
    return [(np.arange(n) - i) / edge for n, i, edge in zip(shape, firsts, box, strict=True)]


def _root_mean_square(device: Device, transform: Transform, d_min: float) -> F64:
    """Returns the r.m.s. of the interpolated transform by resolution, in steps of 1 /
    `_TABLE_STEPS` Å⁻¹ up to the grid's corners.
    """
    shells = max(round(1 / (d_min * _SHELL_WIDTH)), 2)
    power = device.empty(shells * _SAMPLES_PER_SHELL, np.float64)
    _sample_power(device, len(power), transform, shells, d_min, power)
    level = np.log(device.download(power).reshape(-1, shells).mean(axis=0))
    fine = np.arange(int(_TABLE_STEPS * (2 / d_min + 0.2))) / _TABLE_STEPS
    return np.exp(np.interp(fine, (np.arange(shells) + 0.5) / (shells * d_min), level) / 2)


def interpolate(
    transform: Transform, qx: float, qy: float, qz: float
) -> tuple[float, float, float, float, float, float, float, float]:
    """Returns E at q and its derivatives along x, y and z, each as a real and an imaginary part.
    For kernels.
    """
    sign = 1.0 if qz >= 0 else -1.0
    x = sign * qx * transform.box_x + transform.x0
    y = sign * qy * transform.box_y + transform.y0
    z = sign * qz * transform.box_z
    i, j, k = int(x), int(y), int(z)
    at = 2 * ((i * transform.ny + j) * transform.nz + k)
    re, re_x, re_y, re_z = _trilinear(transform, at, x - i, y - j, z - k)
    im, im_x, im_y, im_z = _trilinear(transform, at + 1, x - i, y - j, z - k)
    return (
        re,
        sign * im,
        sign * re_x * transform.box_x,
        im_x * transform.box_x,
        sign * re_y * transform.box_y,
        im_y * transform.box_y,
        sign * re_z * transform.box_z,
        im_z * transform.box_z,
    )


def _trilinear(
    transform: Transform, at: int, x: float, y: float, z: float
) -> tuple[float, float, float, float]:
    row = 2 * transform.nz
    plane = row * transform.ny
    a, a_z = _along_z(transform.values, at, z)
    b, b_z = _along_z(transform.values, at + row, z)
    c, c_z = _along_z(transform.values, at + plane, z)
    d, d_z = _along_z(transform.values, at + plane + row, z)
    near, far = a + y * (b - a), c + y * (d - c)
    near_z, far_z = a_z + y * (b_z - a_z), c_z + y * (d_z - c_z)
    by_y = b - a + x * (d - c - b + a)
    return near + x * (far - near), far - near, by_y, near_z + x * (far_z - near_z)


def _along_z(values: F32, at: int, z: float) -> tuple[float, float]:
    low = float(values[at])
    rise = float(values[at + 2]) - low
    return low + z * rise, rise


@ItemKernel
def _sample_power(i: int, transform: Transform, shells: int, d_min: float, out: F64) -> None:
    """The directions follow a golden spiral, while the radius cycles through the shells."""
    height, angle, depth = (i + 0.5) / out.size, i * _GOLDEN_ANGLE, i // shells * sqrt(2.0)
    radius = (i % shells + depth - int(depth)) / (shells * d_min)
    width = radius * sqrt(1 - height * height)
    x, y, z = width * cos(angle), width * sin(angle), radius * height
    re, im, _a, _b, _c, _d, _e, _f = interpolate(transform, x, y, z)
    out[i] = re * re + im * im


@ItemKernel
def _divide(i: int, transform: Transform, table: F64) -> None:
    x = (i // (transform.ny * transform.nz) - transform.x0) / transform.box_x
    y = (i // transform.nz % transform.ny - transform.y0) / transform.box_y
    z = i % transform.nz / transform.box_z
    divisor = float(table[int(sqrt(x * x + y * y + z * z) * _TABLE_STEPS + 0.5)])
    transform.values[2 * i] = transform.values[2 * i] / divisor
    transform.values[2 * i + 1] = transform.values[2 * i + 1] / divisor
