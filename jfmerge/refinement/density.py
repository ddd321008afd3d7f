"""Gaussians on a periodic grid: their sum at every point, and a map's integrals over each.

Every row of the grid gathers from the Gaussians in their order, so no two items write to one point
and the sums do not depend on the threads. Atoms that follow each other in a model lie close
together, so a row passes over most of them a bundle at a time, and nothing needs to be sorted.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import exp, pi, prod, sqrt
from typing import NamedTuple

import gemmi
import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.grids import fast_size
from jfmerge.compute.kernel import HeavyItemKernel, LongItemKernel
from jfmerge.records.arrays import F32, F64, I32
from jfmerge.records.limits import Limit
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.lattice import Lattice

_PULLING_THREADS, _MOST_PARTS = {"cpu": 1, "gpu": 1 << 15}, 12
SPLIT_GRADIENT_BYTES = 32 * _PULLING_THREADS["gpu"]
"""What `gradient_of` needs on a GPU besides its result."""
GRID_POINTS = Limit(2_000_000_000, "grid points for this cell and resolution (see --d-min)")
# A Gaussian ends where it has fallen by this power of e, and has then lost 0.01 % of its mass.
_CUTOFF = 10.0
_BUNDLE = 16
_FAR = 1 << 24
_NEIGHBOURS = np.array([step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])

BYTES_PER_SHAPE = 9 * 8 + 4 * 4 + 1


class Steps(NamedTuple):
    """A grid for kernels. A step of (u, v, w) points has the squared length
    a u² + b (v + p u)² + c (w + q u + r v)², in Å².
    """

    nx: int
    ny: int
    nz: int
    a: float
    b: float
    c: float
    p: float
    q: float
    r: float


@dataclass(frozen=True, eq=False)
class PrimitiveGrid:
    """Points that fill the primitive reduced cell of a crystal."""

    shape: tuple[int, int, int]
    to_primitive: F64
    """The reindexing matrix from the crystal's own axes."""
    to_points: F64
    """The matrix that takes a position in Å to one in grid points."""
    steps: Steps

    @property
    def size(self) -> int:
        return prod(self.shape)


@lru_cache(maxsize=32)
def grid_of(crystal: Crystal, spacing: float) -> PrimitiveGrid:
    """Returns the smallest grid that aliases no more than a cubic one of this spacing in Å.

    Raises LimitError if it has too many points.
    """
    # The longest axis comes first, since a molecule then leaves the most planes empty.
    to_primitive = Lattice.of(crystal.cell, crystal.group).to_primitive[:, ::-1]
    reciprocal = np.linalg.inv(to_primitive) @ np.array(gemmi.UnitCell(*crystal.cell).frac.mat)
    least = 1 / (spacing * np.linalg.norm(reciprocal, axis=1))
    GRID_POINTS.check(least.prod())
    factors = (1.0, 1.04, 1.08, 1.13, 1.2, 1.3, 1.5, 2.0)
    shapes = np.array(list(product(*(sorted({fast_size(n * f) for f in factors}) for n in least))))
    nearest = np.linalg.norm((shapes[:, None] * _NEIGHBOURS) @ reciprocal, axis=2).min(axis=1)
    shapes = shapes[nearest * spacing >= 1 - 1e-9]
    nx, ny, nz = shapes[shapes.prod(axis=1).argmin()].tolist()
    GRID_POINTS.check(nx * ny * nz)
    to_points = reciprocal * np.array([[nx], [ny], [nz]])
    axes = np.linalg.inv(to_points)[:, ::-1]
    (c, _, _), (r, b, _), (q, p, a) = np.linalg.cholesky(axes.T @ axes).tolist()
    steps = Steps(nx, ny, nz, a * a, b * b, c * c, p / b, q / c, r / c)
    return PrimitiveGrid((nx, ny, nz), to_primitive, to_points, steps)


class Shapes(NamedTuple):
    """What is put down for the atoms: Gaussians, or balls of height 1."""

    atom: I32
    weight: F64
    """The integral of a Gaussian, or 0 for a ball."""
    width: F64
    """What a Gaussian adds to its atom's B in Å², or the radius of a ball in Å."""


class Placed(NamedTuple):
    """Shapes at their places on a grid."""

    values: F64
    """For each: its centre in grid points, its height, its decay in Å⁻² and its squared radius."""
    bends: F64
    """For each: the factors by which the ratio of neighbouring values changes along a row, by
    which that of neighbouring rows changes, and by which the first changes from row to row.
    """
    boxes: I32
    """For each, and then for each bundle: the first plane and the number of further ones, and the
    same for rows.
    """
    shapes: int


def place(device: Device, grid: PrimitiveGrid, shapes: Shapes, atoms: F64, moves: F64) -> Placed:
    """Returns the shapes of the atoms, each given as x, y, z and ln B, under each of some moves.

    `moves` holds 3 × 4 matrices that take a position in Å to one in grid points.
    """
    count = len(shapes.atom) * (len(moves) // 12)
    bundles = -(-count // _BUNDLE)
    values, boxes = (
        device.empty(6 * count, np.float64),
        device.empty(4 * (count + bundles), np.int32),
    )
    placed = Placed(values, device.empty(3 * count, np.float64), boxes, count)
    _place_bundle(device, bundles, grid.steps, shapes, atoms, moves, placed)
    return placed


def spread(device: Device, grid: PrimitiveGrid, placed: Placed) -> F32:
    """Returns the sum of the shapes at every grid point, flattened."""
    (nx, ny, _), density = grid.shape, device.empty(grid.size, np.float32)
    rows = ny if device.name == "cpu" else 1
    _spread_rows(device, nx * ny // rows, rows, grid.steps, placed, density)
    return density


def occupied_planes(device: Device, grid: PrimitiveGrid, placed: Placed) -> list[slice]:
    """Returns runs of planes outside which no shape reaches. A GPU is not waited for."""
    nx = grid.shape[0]
    if device.name != "cpu":
        return [slice(0, nx)]
    first, further = placed.boxes[4 * placed.shapes :].reshape(-1, 4)[:, :2].T
    ends = first + np.minimum(further + 1, nx)
    changes = np.bincount(first, minlength=2 * nx) - np.bincount(ends, minlength=2 * nx)
    occupied = np.cumsum(changes).reshape(2, nx).any(axis=0)
    edges = np.flatnonzero(np.diff(occupied, prepend=False, append=False))
    return [slice(*run) for run in edges.reshape(-1, 2).tolist()]


def gradient_of(
    device: Device,
    grid: PrimitiveGrid,
    placed: Placed,
    starts: I32,
    move: F64,
    atoms: F64,
    field: F32,
) -> F64:
    """Returns the derivatives of Σ field × density by each atom's x, y, z and ln B. `starts` has
    the boundaries between the atoms' Gaussians, and `move` is the one that placed them.
    """
    # The atoms of a small model would leave most of a GPU idle, so each is cut into planes.
    parts = min(max(_PULLING_THREADS[device.name] * 4 // max(len(atoms), 1), 1), _MOST_PARTS)
    gradient = device.empty(parts * len(atoms), np.float64)
    _pull_atom(device, len(gradient) // 4, grid.steps, placed, starts, move, atoms, field, gradient)
    return gradient if parts == 1 else gradient.reshape(parts, -1).sum(axis=0)


def floor_of(x: float) -> int:
    """For kernels: returns ⌊x⌋ of a number above −2²⁴."""
    return int(x + _FAR) - _FAR


def _moved(moves: F64, row: int, atoms: F64, at: int) -> float:
    turned = moves[row] * atoms[at] + moves[row + 1] * atoms[at + 1]
    return turned + moves[row + 2] * atoms[at + 2] + moves[row + 3]


@LongItemKernel
def _place_bundle(
    bundle: int, steps: Steps, shapes: Shapes, atoms: F64, moves: F64, placed: Placed
) -> None:
    low_x, high_x, low_y, high_y = _FAR, -_FAR, _FAR, -_FAR
    for n in range(bundle * _BUNDLE, min((bundle + 1) * _BUNDLE, placed.shapes)):
        own, move = n % shapes.atom.size, 12 * (n // shapes.atom.size)
        at = 4 * int(shapes.atom[own])
        height, decay, radius = 1.0, 0.0, float(shapes.width[own])
        if shapes.weight[own] != 0:
            decay = 4 * pi * pi / (exp(atoms[at + 3]) + shapes.width[own])
            height = shapes.weight[own] * decay / pi * sqrt(decay / pi)
            radius = sqrt(_CUTOFF / decay)
        x, y = _moved(moves, move, atoms, at), _moved(moves, move + 4, atoms, at)
        z = _moved(moves, move + 8, atoms, at)
        reach_x = radius / sqrt(steps.a)
        reach_y = radius * sqrt(1 / steps.b + steps.p * steps.p / steps.a)
        x0, x1 = floor_of(x - reach_x) + 1, floor_of(x + reach_x)
        y0, y1 = floor_of(y - reach_y) + 1, floor_of(y + reach_y)
        low_x, high_x = min(low_x, x0), max(high_x, x1)
        low_y, high_y = min(low_y, y0), max(high_y, y1)
        _set_box(placed.boxes, n, steps, x0, x1, y0, y1)
        placed.values[6 * n] = x - x0 + placed.boxes[4 * n]
        placed.values[6 * n + 1] = y - y0 + placed.boxes[4 * n + 2]
        placed.values[6 * n + 2] = z - steps.nz * floor_of(z / steps.nz)
        placed.values[6 * n + 3] = height
        placed.values[6 * n + 4] = decay
        placed.values[6 * n + 5] = radius * radius
        if decay > 0:
            placed.bends[3 * n] = exp(-2 * decay * steps.c)
            placed.bends[3 * n + 1] = exp(-2 * decay * (steps.b + steps.c * steps.r * steps.r))
            placed.bends[3 * n + 2] = exp(-2 * decay * steps.c * steps.r)
    _set_box(placed.boxes, placed.shapes + bundle, steps, low_x, high_x, low_y, high_y)


def _set_box(boxes: I32, n: int, steps: Steps, x0: int, x1: int, y0: int, y1: int) -> None:
    boxes[4 * n] = x0 % steps.nx
    boxes[4 * n + 1] = x1 - x0
    boxes[4 * n + 2] = y0 % steps.ny
    boxes[4 * n + 3] = y1 - y0


def _past(point: int, first: int, size: int) -> int:
    """Returns how far a point lies past another, around the cell."""
    return point - first + (size if point < first else 0)


def _touches(boxes: I32, n: int, steps: Steps, x: int, y: int, rows: int) -> bool:
    if _past(x, int(boxes[4 * n]), steps.nx) > boxes[4 * n + 1]:
        return False
    return rows > 1 or _past(y, int(boxes[4 * n + 2]), steps.ny) <= boxes[4 * n + 3]


def wrapped(point: int, size: int) -> int:
    """For kernels: returns point % size, for a point near that range."""
    while point < 0:
        point += size
    while point >= size:
        point -= size
    return point


def _in_plane(steps: Steps, values: F64, n: int, du: float) -> tuple[int, int, int, int]:
    """Returns the rectangle around a shape in the plane at `du` from its centre: the first row and
    the end of the rows, and the first point and the number of points in each.
    """
    squared = max(values[6 * n + 5] - steps.a * du * du, 0.0)
    reach, middle = sqrt(squared / steps.b), values[6 * n + 1] - steps.p * du
    along = sqrt(squared * (1 / steps.c + steps.r * steps.r / steps.b))
    centre = values[6 * n + 2] - (steps.q - steps.r * steps.p) * du
    first = floor_of(centre - along) + 1
    count = floor_of(centre + along) + 1 - first
    return floor_of(middle - reach) + 1, floor_of(middle + reach) + 1, first, count


def _at_corner(
    steps: Steps, values: F64, n: int, du: float, v: int, w: int
) -> tuple[float, float, float, float, float]:
    """Returns a point's offsets across and along the rows, the Gaussian's value there, and the
    ratios of its values in the next row and at the next point.
    """
    dv, decay = v - values[6 * n + 1], float(values[6 * n + 4])
    across, along = dv + steps.p * du, w - values[6 * n + 2] + steps.q * du + steps.r * dv
    squared = steps.a * du * du + steps.b * across * across + steps.c * along * along
    to_row = steps.b * (2 * across + 1) + steps.c * steps.r * (2 * along + steps.r)
    value = values[6 * n + 3] * exp(-decay * squared)
    return across, along, value, exp(-decay * to_row), exp(-decay * steps.c * (2 * along + 1))


@HeavyItemKernel
def _spread_rows(item: int, rows: int, steps: Steps, placed: Placed, density: F32) -> None:
    """Fills one row, or a whole plane."""
    x, y = item * rows // steps.ny, item * rows % steps.ny
    for at in range(item * rows * steps.nz, (item + 1) * rows * steps.nz):
        density[at] = 0.0
    for bundle in range((placed.shapes + _BUNDLE - 1) // _BUNDLE):
        if _touches(placed.boxes, placed.shapes + bundle, steps, x, y, rows):
            for n in range(bundle * _BUNDLE, min((bundle + 1) * _BUNDLE, placed.shapes)):
                if _touches(placed.boxes, n, steps, x, y, rows):
                    _add_shape(steps, placed, n, x, y, rows, density)


def _add_shape(
    steps: Steps, placed: Placed, n: int, x: int, y: int, rows: int, density: F32
) -> None:
    """Adds a shape, and its copies in the next cells if it is wider than one."""
    values, first = placed.values, int(placed.boxes[4 * n])
    u = first + _past(x, first, steps.nx)
    while u <= first + placed.boxes[4 * n + 1]:
        du = u - values[6 * n]
        v, end, w, count = _in_plane(steps, values, n, du)
        if rows == 1:
            v += _past(y, wrapped(v, steps.ny), steps.ny)
        while v < end:
            stop = v + 1 if rows == 1 else end
            if values[6 * n + 4] == 0:
                _fill_ball(steps, values, n, du, x, v, stop, density)
            else:
                _add_gaussian(steps, placed, n, du, x, v, stop, w, count, density)
            v = stop + steps.ny - 1
        u += steps.nx


def _fill_ball(
    steps: Steps, values: F64, n: int, du: float, x: int, start: int, stop: int, density: F32
) -> None:
    for v in range(start, stop):
        dv, row = v - values[6 * n + 1], (x * steps.ny + wrapped(v, steps.ny)) * steps.nz
        across = steps.a * du * du + steps.b * (dv + steps.p * du) * (dv + steps.p * du)
        reach = sqrt(max(values[6 * n + 5] - across, 0.0) * (1 / steps.c))
        middle = values[6 * n + 2] - steps.q * du - steps.r * dv
        first = floor_of(middle - reach) + 1
        z = wrapped(first, steps.nz)
        for _ in range(first, floor_of(middle + reach) + 1):
            density[row + z] = 1.0
            z = z + 1 if z + 1 < steps.nz else 0


def _add_gaussian(
    steps: Steps,
    placed: Placed,
    n: int,
    du: float,
    x: int,
    start: int,
    stop: int,
    w: int,
    count: int,
    density: F32,
) -> None:
    _across, _along, first, to_row, to_point = _at_corner(steps, placed.values, n, du, start, w)
    bend, row_bend = float(placed.bends[3 * n]), float(placed.bends[3 * n + 1])
    y, left = wrapped(start, steps.ny), wrapped(w, steps.nz)
    for _v in range(start, stop):
        row, z, value, ratio = (x * steps.ny + y) * steps.nz, left, first, to_point
        for _w in range(count):
            density[row + z] = density[row + z] + value
            value *= ratio
            ratio *= bend
            z = z + 1 if z + 1 < steps.nz else 0
        first *= to_row
        to_row *= row_bend
        to_point *= placed.bends[3 * n + 2]
        y = y + 1 if y + 1 < steps.ny else 0


@LongItemKernel
def _pull_atom(
    i: int,
    steps: Steps,
    placed: Placed,
    starts: I32,
    move: F64,
    atoms: F64,
    field: F32,
    gradient: F64,
) -> None:
    atom, part = i % (atoms.size // 4), i // (atoms.size // 4)
    u, v, w, b, parts = 0.0, 0.0, 0.0, 0.0, gradient.size // atoms.size
    for n in range(int(starts[atom]), int(starts[atom + 1])):
        by_u, by_v, by_w, by_b = _integrals(steps, placed, n, part, parts, field)
        u, v, w, b = u + by_u, v + by_v, w + by_w, b + by_b
    for axis in range(3):
        gradient[4 * i + axis] = u * move[axis] + v * move[4 + axis] + w * move[8 + axis]
    gradient[4 * i + 3] = b * exp(atoms[4 * atom + 3])


def _integrals(
    steps: Steps, placed: Placed, n: int, part: int, parts: int, field: F32
) -> tuple[float, float, float, float]:
    """Returns the derivatives of Σ field × Gaussian by its centre in grid points and by its B, over
    one in `parts` of its planes.
    """
    values, lowest = placed.values, int(placed.boxes[4 * n])
    bend, row_bend = float(placed.bends[3 * n]), float(placed.bends[3 * n + 1])
    total, by_u, by_v, by_w, squared = 0.0, 0.0, 0.0, 0.0, 0.0
    for u in range(lowest + part, lowest + placed.boxes[4 * n + 1] + 1, parts):
        du, x, in_plane = u - values[6 * n], wrapped(u, steps.nx), 0.0
        start, stop, w, count = _in_plane(steps, values, n, du)
        across, along, first, to_row, to_point = _at_corner(steps, values, n, du, start, w)
        y, left, end = wrapped(start, steps.ny), wrapped(w, steps.nz), along + count
        for _v in range(start, stop):
            row, z, value, ratio = (x * steps.ny + y) * steps.nz, left, first, to_point
            # Sums of running sums give the moments about the row's end without a product.
            plain, once, twice = 0.0, 0.0, 0.0
            for _w in range(count):
                plain += value * float(field[row + z])
                once += plain
                twice += once
                value *= ratio
                ratio *= bend
                z = z + 1 if z + 1 < steps.nz else 0
            moment = end * plain - once
            in_plane += plain
            by_v += plain * across
            by_w += moment
            squared += steps.b * plain * across * across
            squared += steps.c * (end * (moment - once) + 2 * twice - once)
            first *= to_row
            to_row *= row_bend
            to_point *= placed.bends[3 * n + 2]
            across, end = across + 1, end + steps.r
            y = y + 1 if y + 1 < steps.ny else 0
        total += in_plane
        by_u += in_plane * du
        squared += steps.a * in_plane * du * du
    by_v, by_w, decay = steps.b * by_v, steps.c * by_w, float(values[6 * n + 4])
    return (
        2 * decay * (steps.a * by_u + steps.p * by_v + steps.q * by_w),
        2 * decay * (by_v + steps.r * by_w),
        2 * decay * by_w,
        (decay * squared - 1.5 * total) * decay / (4 * pi * pi),
    )
