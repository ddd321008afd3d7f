"""Structure factors of atoms and the gradients of a function of them, by FFT (Ten Eyck, Acta Cryst.
A33 (1977) 486; Agarwal, Acta Cryst. A34 (1978) 791).

Only the asymmetric unit is put on the grid, and symmetry is applied in reciprocal space. The atoms
are blurred so that a coarse grid suffices, and the structure factors are sharpened again.
"""

from functools import lru_cache
from math import exp
from typing import NamedTuple, Protocol

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.grids import analysis, synthesis_in
from jfmerge.compute.kernel import ItemKernel
from jfmerge.compute.threads import thread_count
from jfmerge.records.arrays import C128, F32, F64, I32, U8
from jfmerge.records.search import Atoms
from jfmerge.refinement import density
from jfmerge.refinement.density import Placed, PrimitiveGrid, Shapes, Steps, grid_of
from jfmerge.refinement.form_factors import CARBON, form_factor, gaussians
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import DENOMINATOR

B_RANGE = (1.0, 999.0)
"""In Å². B factors are brought into this range."""
# Grid points per d_min, and the B in units of d_min² that the sharpest atom is blurred to.
_SAMPLING, _BLURRED, _LEAST_BLUR = 2.5, 14.0, 5.0
_TURNS = np.exp(2j * np.pi * np.arange(DENOMINATOR) / DENOMINATOR).view(np.float64)


class Indices(NamedTuple):
    """Reflections and symmetry operators on the primitive axes, on a device."""

    hkl: I32
    inverse_d2: F64
    form: F64
    """Carbon's form factor, or 0 for a reflection that the centring forbids."""
    operators: I32
    """For each, its rotation and its translation in 24ths."""
    turns: F64
    """The cosine and sine of each 24th of a turn."""

    def first(self, count: int) -> "Indices":
        """Returns the first so many reflections."""
        return Indices(self.hkl[: 3 * count], self.inverse_d2[:count], self.form[:count], *self[3:])


def inverse_d2_of(crystal: Crystal, hkl: I32) -> F64:
    """Returns 1/d² of (n, 3) indices."""
    vectors = hkl @ crystal.symmetry.reciprocal_axes
    return np.einsum("ij,ij->i", vectors, vectors)


def atom_grid(crystal: Crystal, d_min: float) -> PrimitiveGrid:
    """Returns the grid for structure factors up to `d_min`, or raises LimitError."""
    return grid_of(crystal, d_min / _SAMPLING)


@lru_cache(maxsize=16)
def _primitive(crystal: Crystal) -> tuple[F64, I32]:
    axes, symmetry = atom_grid(crystal, max(crystal.cell[:3])).to_primitive, crystal.symmetry
    back = np.linalg.inv(axes)
    rotations = (back @ symmetry.rotations @ axes).reshape(-1, 9)
    operators = np.rint(np.hstack([rotations, symmetry.translations @ back.T]))
    return axes, operators.astype(np.int32)


def indices_on(device: Device, crystal: Crystal, hkl: I32, electrons: bool) -> Indices:
    """Returns (n, 3) indices on the crystal's own axes, prepared for `factors_of_shapes`."""
    (axes, operators), inverse_d2 = _primitive(crystal), inverse_d2_of(crystal, hkl)
    whole = np.rint(exact := hkl @ axes)
    form = form_factor(CARBON, inverse_d2, electrons) * (np.abs(exact - whole) @ np.ones(3) < 0.01)
    return device.upload_record(
        Indices(whole.astype(np.int32), inverse_d2, form, operators, _TURNS)
    )


def parameters_of(atoms: Atoms) -> F64:
    """Returns (atoms, 4): x, y, z and ln B."""
    return np.column_stack([atoms.xyz, np.log(np.clip(atoms.b_factor, *B_RANGE))])


class AtomKinds(Protocol):
    """The columns of `Atoms` that say how they scatter."""

    @property
    def element(self) -> U8: ...
    @property
    def occupancy(self) -> F64: ...
    @property
    def b_factor(self) -> F64: ...


class Scatterers:
    """Atoms of given elements and occupancies, whose positions and B factors may change."""

    def __init__(
        self, device: Device, crystal: Crystal, atoms: AtomKinds, d_min: float, electrons: bool
    ) -> None:
        self.device, self.grid = device, atom_grid(crystal, d_min)
        least = max(float(atoms.b_factor.min(initial=B_RANGE[1])), 0.0)
        self.blur = max(_BLURRED * d_min**2 - least, _LEAST_BLUR * d_min**2)
        shapes, starts = _gaussians_of(atoms.element, atoms.occupancy, d_min, electrons)
        self.shapes = device.upload_record(shapes._replace(width=shapes.width + self.blur))
        self.starts = device.upload(starts)
        self.move = device.upload(np.column_stack([self.grid.to_points, np.zeros(3)]))
        self.scale = len(crystal.symmetry.centrings) / abs(np.linalg.det(self.grid.to_points))

    def placed(self, parameters: F64) -> Placed:
        """Returns the atoms on the grid, given their flattened `parameters_of` on the device."""
        return density.place(self.device, self.grid, self.shapes, parameters, self.move)

    def factors(self, placed: Placed, indices: Indices) -> F64:
        """Returns the structure factors, with real and imaginary parts interleaved."""
        return factors_of_shapes(self.device, self.grid, placed, indices, self.scale, self.blur)

    def gradient(self, parameters: F64, placed: Placed, indices: Indices, slopes: F64) -> F64:
        """Returns a function's derivatives by the parameters, given those by the real and imaginary
        parts of the structure factors. No two reflections may be related by symmetry.
        """
        device, grid = self.device, self.grid
        nx, ny, nz = grid.shape
        halves = device.zeros(2 * nx * ny * (nz // 2 + 1), np.float32)
        count = len(indices.form)
        _expand(device, count, grid.steps, indices, self.scale, self.blur, slopes, halves)
        planes = density.occupied_planes(device, grid, placed)
        field = synthesis_in(
            device, halves.view(np.complex64).reshape(nx, ny, -1), grid.shape, planes
        )
        return density.gradient_of(device, grid, placed, self.starts, self.move, parameters, field)


def _gaussians_of(element: U8, occupancy: F64, d_min: float, electrons: bool) -> tuple[Shapes, I32]:
    """Returns the Gaussians of all atoms, and the (atoms + 1,) boundaries between them."""
    kinds = np.flatnonzero(np.bincount(element, minlength=CARBON + 1))
    fits = [gaussians(int(kind), d_min, electrons) for kind in kinds]
    sizes, kind = np.array([len(a) for a, _ in fits]), np.searchsorted(kinds, element)
    counts = sizes[kind] * (occupancy > 0)
    starts = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    atom = np.repeat(np.arange(len(element), dtype=np.int32), counts)
    term = (np.cumsum(sizes) - sizes)[kind[atom]] + np.arange(len(atom)) - starts[atom]
    heights, widths = map(np.concatenate, zip(*fits, strict=True))
    return Shapes(atom, heights[term] * occupancy[atom], widths[term]), starts


def factors_of_shapes(
    device: Device, grid: PrimitiveGrid, placed: Placed, indices: Indices, scale: float, blur: float
) -> F64:
    """Returns the structure factors of shapes and their symmetry mates, times `indices.form` and
    `scale`, and sharpened by a B of `blur`.
    """
    values, planes = (
        density.spread(device, grid, placed),
        density.occupied_planes(device, grid, placed),
    )
    halves = analysis(device, values.reshape(grid.shape), planes).reshape(-1).view(np.float32)
    factors = device.empty(2 * len(indices.form), np.float64)
    _collect(device, len(indices.form), grid.steps, indices, scale, blur, halves, factors)
    return factors


def structure_factors(
    device: Device, crystal: Crystal, atoms: Atoms, hkl: I32, electrons: bool = False
) -> C128:
    """Returns the structure factors of an asymmetric unit at any (n, 3) indices, in host memory."""
    d_min = float(inverse_d2_of(crystal, hkl).max()) ** -0.5
    scatterers = Scatterers(device, crystal, atoms, d_min, electrons)
    placed = scatterers.placed(device.upload(parameters_of(atoms)))
    factors = scatterers.factors(placed, indices_on(device, crystal, hkl, electrons))
    return device.download(factors).view(np.complex128)


def transform_bytes(device: Device, grid: PrimitiveGrid) -> int:
    """Returns the memory of a map, its transform and the work areas."""
    nx, ny, nz = grid.shape
    plane = 4 * ny * (nz + 2)
    if device.name == "gpu":
        return 4 * nx * plane + density.SPLIT_GRADIENT_BYTES
    return 2 * nx * plane + min(thread_count() * 2 * max(plane, 1 << 19), 2 * nx * plane)


def structure_factor_bytes(
    device: Device, crystal: Crystal, d_min: float, atoms: int, reflections: int
) -> int:
    """Returns the most memory that `structure_factors` holds."""
    return transform_bytes(device, atom_grid(crystal, d_min)) + 400 * atoms + 160 * reflections


def _mate(indices: Indices, i: int, op: int) -> tuple[int, int, int, float, float]:
    """Returns a reflection's indices under an operator, and the phase factor of its translation."""
    h, k, l = int(indices.hkl[3 * i]), int(indices.hkl[3 * i + 1]), int(indices.hkl[3 * i + 2])
    m, at = indices.operators, 12 * op
    turn = 2 * ((h * m[at + 9] + k * m[at + 10] + l * m[at + 11]) % DENOMINATOR)
    return (
        h * m[at] + k * m[at + 3] + l * m[at + 6],
        h * m[at + 1] + k * m[at + 4] + l * m[at + 7],
        h * m[at + 2] + k * m[at + 5] + l * m[at + 8],
        float(indices.turns[turn]),
        float(indices.turns[turn + 1]),
    )


def _place_in_half(steps: Steps, h: int, k: int, l: int) -> int:
    """Returns where a coefficient lies in the stored half of a transform, or −1."""
    z = l + (steps.nz if l < 0 else 0)
    row = (h + (steps.nx if h < 0 else 0)) * steps.ny + k + (steps.ny if k < 0 else 0)
    return 2 * (row * ((steps.nz >> 1) + 1) + z) if 2 * z <= steps.nz else -1


@ItemKernel
def _collect(
    i: int, steps: Steps, indices: Indices, scale: float, blur: float, halves: F32, factors: F64
) -> None:
    real, imaginary = 0.0, 0.0
    # A reflection that is not wanted may lie beyond the grid.
    for op in range(indices.operators.size // 12 if indices.form[i] != 0 else 0):
        h, k, l, cos, sin = _mate(indices, i, op)
        at, sign = _place_in_half(steps, h, k, l), -1.0
        if at < 0:
            at, sign = _place_in_half(steps, -h, -k, -l), 1.0
        a, b = float(halves[at]), sign * float(halves[at + 1])
        real += a * cos - b * sin
        imaginary += a * sin + b * cos
    factor = scale * indices.form[i] * exp(blur * indices.inverse_d2[i] / 4)
    factors[2 * i] = factor * real
    factors[2 * i + 1] = factor * imaginary


@ItemKernel
def _expand(
    i: int, steps: Steps, indices: Indices, scale: float, blur: float, slopes: F64, halves: F32
) -> None:
    """Does the transpose of `_collect`. A reflection shares its symmetry mates with no other."""
    factor = scale * indices.form[i] * exp(blur * indices.inverse_d2[i] / 4) / 2
    a, b = factor * slopes[2 * i], factor * slopes[2 * i + 1]
    for op in range(indices.operators.size // 12):
        h, k, l, cos, sin = _mate(indices, i, op)
        for side in range(2):
            sign = 1 - 2 * side
            at = _place_in_half(steps, sign * h, sign * k, sign * l)
            if at >= 0:
                halves[at] = halves[at] + (a * cos + b * sin)
                halves[at + 1] = halves[at + 1] + sign * (a * sin - b * cos)
