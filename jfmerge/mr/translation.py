"""The translation function, and its peaks.

One FFT gives the LLG to first order at every position of an oriented body. If gⱼ is the
contribution of symmetry mate j with the body at the origin, the value at position x is

    Σ_h W Σ_{j≠k} gⱼ conj(gₖ) exp(2πi h (Rⱼ − Rₖ) x) + 2 Re Σ_h conj(G) Σⱼ gⱼ exp(2πi h Rⱼ x),

where W is `unexplained` and G is `gradient` of `likelihood.LlgDerivatives`. The copies that are
already placed act as one more mate, which does not move.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.grids import fast_size, synthesis
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.mr.likelihood import Background
from jfmerge.mr.molecule import Transform, interpolate
from jfmerge.mr.scorer import Mates
from jfmerge.records.arrays import F32, F64, I32, I64

PEAKS = 96
"""The most peaks of one orientation that are looked at."""
_POINTS_PER_SPACING = 3.0
# Terms with the placed copies have half the frequency and most of the signal, so a coarser grid is
# enough.
_POINTS_BESIDE_PLACED = 2.6
_POINTS_PER_RUN, _FEWEST_RUNS = 1024, 32
_BATCH_BYTES = {"cpu": 24 << 20, "gpu": 768 << 20}


@dataclass(frozen=True)
class MapGrid:
    """The grid of the translation function. It covers 1 / `repeats` of each cell axis, after which
    the function repeats.
    """

    shape: tuple[int, int, int]
    repeats: tuple[int, int, int]

    @property
    def points(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def coefficients(self) -> int:
        return self.shape[0] * self.shape[1] * (self.shape[2] // 2 + 1)


class FourierPlan(NamedTuple):
    """For each Fourier coefficient that is not zero, the products of two mates that add up
    to it.
    """

    cells: I32
    starts: I32
    first: I32
    second: I32
    width: int
    """The number of mates per reflection, counting the placed copies as one."""


class FourierTerms(NamedTuple):
    """What differs between the trials that share a `FourierPlan`."""

    factor: F32
    """As in `Mates`."""
    weight: F32
    """W for each product, or 1 if it is with the placed copies."""
    placed: F32
    """G for each reflection; empty if no copy is placed yet."""


class Peaks(NamedTuple):
    """The highest peaks of the translation function, as (orientations, at most PEAKS). A missing
    peak has a height of −∞.
    """

    position: F64
    """Fractional coordinates."""
    height: F64
    z: F64


def map_grid(rotations: I32, lengths: F64, d_min: float, beside_placed: bool) -> MapGrid:
    """Returns the grid for cell `lengths` and a resolution in Å.

    For the first copy the origin is free along polar axes, and has alternatives along the others,
    so less than the whole cell is searched.
    """
    differences = (rotations[:, None] - rotations).reshape(-1, 3)
    repeats = np.ones(3, int) if beside_placed else np.gcd.reduce(differences)
    per_cell = (_POINTS_BESIDE_PLACED if beside_placed else _POINTS_PER_SPACING) * lengths / d_min
    x, y, z = (fast_size(n / k) if k else 1 for n, k in zip(per_cell, repeats, strict=True))
    a, b, c = np.maximum(repeats, 1).tolist()
    return MapGrid((x, y, z), (a, b, c))


def product_count(reflections: int, operators: int, beside_placed: bool) -> int:
    """Returns the number of products of two different mates."""
    width = operators + beside_placed
    return reflections * width * (width - 1)


def orientation_bytes(grid: MapGrid, mates: int) -> int:
    """Returns the memory for one orientation: its mates' structure factors before and after their
    phase shifts, its Fourier coefficients (twice, as the FFT needs working space) and its map.
    """
    return 16 * mates + 16 * grid.coefficients + 4 * grid.points


def batch_size(device: Device, grid: MapGrid, mates: int) -> int:
    """Returns how many orientations are transformed at once."""
    return max(_BATCH_BYTES[device.name] // orientation_bytes(grid, mates), 2)


@ItemKernel
def _find_cells(
    i: int, hkl: I32, rotations: I32, width: int, grid: I64, rows: int, out: I64
) -> None:
    """Finds the Fourier coefficient to which product i belongs. A product that is constant, or lies
    in the half that is not stored, gets `rows`.
    """
    h, pair = i // (width * (width - 1)), i % (width * (width - 1))
    j, k = pair // (width - 1), pair % (width - 1)
    k += 1 if k >= j else 0
    cell, trials = 0, False
    for axis in range(3):
        frequency = 0
        for row in range(3):
            at = 3 * row + axis
            frequency += int(hkl[3 * h + row]) * int(rotations[9 * j + at] - rotations[9 * k + at])
        trials = trials or frequency != 0
        size = int(grid[axis])
        index = frequency // grid[3 + axis] % size
        if axis == 2:
            size = size // 2 + 1
            trials = trials and index < size
        cell = cell * size + index
    out[i] = cell if trials else rows


def make_plan(
    device: Device, hkl: I32, rotations: I32, grid: MapGrid, beside_placed: bool
) -> FourierPlan:
    """Sorts the products by Fourier coefficient, once for all orientations and space groups."""
    xp, width = device.xp, len(rotations) + beside_placed
    pairs = width * (width - 1)
    still = np.concatenate([rotations, np.zeros((1, 3, 3), np.int32)])
    keys = device.empty(len(hkl) * pairs, np.int64)
    sizes = device.upload(np.array([*grid.shape, *grid.repeats]))
    indices, turns = device.upload(hkl), device.upload(still)
    _find_cells(device, len(keys), indices, turns, width, sizes, grid.coefficients, keys)
    products = device.where(keys < grid.coefficients)
    keys = keys.take(products)
    order = device.sort_order(keys)
    products, keys = products.take(order), keys.take(order)
    starts = device.run_starts(keys)
    h, pair = xp.divmod(products, np.int32(pairs))
    j, k = xp.divmod(pair, np.int32(width - 1))
    k += k >= j
    h *= width
    return FourierPlan(keys.take(starts[:-1]).astype(np.int32), starts, h + j, h + k, width)


def make_terms(
    device: Device, plan: FourierPlan, mates: Mates, background: Background
) -> FourierTerms:
    """Returns a trial's terms."""
    weight = device.empty(len(plan.first), np.float32)
    _weigh_products(device, len(weight), plan, mates.operators, background.unexplained, weight)
    placed = background.gradient[: None if plan.width > mates.operators else 0]
    return FourierTerms(mates.factor, weight, placed)


@ItemKernel
def _weigh_products(i: int, plan: FourierPlan, operators: int, weights: F64, out: F32) -> None:
    h = int(plan.first[i]) // plan.width
    last = max(int(plan.first[i]), int(plan.second[i])) - h * plan.width
    out[i] = 1.0 if last == operators else float(weights[h])


@ItemKernel
def _interpolate_mates(
    i: int, transform: Transform, s: F32, mates: int, turns: F64, out: F32
) -> None:
    at, m = 9 * (i // mates), 3 * (i % mates)
    x, y, z = float(s[m]), float(s[m + 1]), float(s[m + 2])
    re, im, _a, _b, _c, _d, _e, _f = interpolate(
        transform,
        x * turns[at] + y * turns[at + 3] + z * turns[at + 6],
        x * turns[at + 1] + y * turns[at + 4] + z * turns[at + 7],
        x * turns[at + 2] + y * turns[at + 5] + z * turns[at + 8],
    )
    out[2 * i] = re
    out[2 * i + 1] = im


@ItemKernel
def _shift_mates(
    i: int, values: F32, terms: FourierTerms, operators: int, reflections: int, width: int, out: F32
) -> None:
    h = i % reflections
    for j in range(operators):
        at, m, to = 2 * (i * operators + j), 2 * (h * operators + j), 2 * (i * width + j)
        re, im = float(values[at]), float(values[at + 1])
        cos, sin = float(terms.factor[m]), float(terms.factor[m + 1])
        out[to] = re * cos - im * sin
        out[to + 1] = re * sin + im * cos
    if width > operators:
        out[2 * (i * width + operators)] = terms.placed[2 * h]
        out[2 * (i * width + operators) + 1] = terms.placed[2 * h + 1]


@ItemKernel
def _sum_coefficients(
    i: int, plan: FourierPlan, weights: F32, shares: F32, length: int, coefficients: int, out: F32
) -> None:
    pose, n = i // plan.cells.size, i % plan.cells.size
    base = 2 * pose * length
    re, im = 0.0, 0.0
    for term in range(int(plan.starts[n]), int(plan.starts[n + 1])):
        j = base + 2 * int(plan.first[term])
        k = base + 2 * int(plan.second[term])
        a, b, c, d = float(shares[j]), float(shares[j + 1]), float(shares[k]), float(shares[k + 1])
        weight = float(weights[term])
        re += weight * (a * c + b * d)
        im += weight * (b * c - a * d)
    at = 2 * (pose * coefficients + int(plan.cells[n]))
    out[at] = re
    out[at + 1] = im


def _around(maps: F32, at: int, point: int, stride: int, size: int) -> tuple[float, float]:
    """Returns the map's values before and after a point along one periodic axis."""
    index = point // stride % size
    before = float(maps[at + stride * ((index + size - 1) % size - index)])
    return before, float(maps[at + stride * ((index + 1) % size - index)])


def _is_peak(maps: F32, at: int, point: int, stride: int, size: int) -> bool:
    before, after = _around(maps, at, point, stride, size)
    return size == 1 or (maps[at] > before and maps[at] >= after)


def _vertex(maps: F32, at: int, point: int, stride: int, size: int) -> tuple[float, float]:
    """Fits a parabola along one axis. Returns its maximum as a fraction of the grid, and the rise
    above the grid point.
    """
    before, after = _around(maps, at, point, stride, size)
    shift = (after - before) / max(2 * (2 * float(maps[at]) - before - after), 1e-30)
    return (point // stride % size + shift) / size, (after - before) * shift / 4


@LongItemKernel
def _scan_run(i: int, maps: F32, nx: int, ny: int, nz: int, runs: int, out: F64) -> None:
    """Finds the highest peak in one run of grid points, and the sum of the squares of the run."""
    points = nx * ny * nz
    base, run = i // runs * points, i % runs
    start, stop = points * run // runs, points * (run + 1) // runs
    highest, squares = 0.0, 0.0
    for point in range(start, stop):
        value = float(maps[base + point])
        squares += value * value
        highest = max(highest, value)
    # The highest point may lie on the flank of a peak in another run, so lower peaks count too.
    best, where = 0.8 * highest, (-1)
    for point in range(start, stop):
        at = base + point
        value = float(maps[at])
        if value > best and _is_peak(maps, at, point, 1, nz):  # noqa: SIM102
            if _is_peak(maps, at, point, nz, ny) and _is_peak(maps, at, point, ny * nz, nx):
                best, where = value, point
    out[5 * i] = squares
    out[5 * i + 1] = -1.0
    if where >= 0:
        x, rise_x = _vertex(maps, base + where, where, ny * nz, nx)
        y, rise_y = _vertex(maps, base + where, where, nz, ny)
        z, rise_z = _vertex(maps, base + where, where, 1, nz)
        out[5 * i + 1] = best + rise_x + rise_y + rise_z
        out[5 * i + 2] = x
        out[5 * i + 3] = y
        out[5 * i + 4] = z


def oriented_mates(device: Device, transform: Transform, mates: Mates, rotations: F64) -> F32:
    """Returns the molecular transform at every mate, as (orientations, 2 × mates) on the device."""
    count = mates.reflections * mates.operators
    values = device.empty(2 * len(rotations) * count, np.float32)
    _interpolate_mates(
        device, len(values) // 2, transform, mates.s, count, device.upload(rotations), values
    )
    return values.reshape(len(rotations), -1)


def translation_maps(
    device: Device, values: F32, plan: FourierPlan, terms: FourierTerms, grid: MapGrid
) -> F32:
    """Returns the translation function for `oriented_mates`, as (orientations, *grid.shape) on the
    device. Each map has a mean of zero.
    """
    count, operators = len(values), plan.width - (len(terms.placed) > 0)
    reflections = values.shape[1] // (2 * operators)
    length = reflections * plan.width
    shares = device.empty(2 * count * length, np.float32)
    _shift_mates(
        device,
        count * reflections,
        values.reshape(-1),
        terms,
        operators,
        reflections,
        plan.width,
        shares,
    )
    halves = device.zeros(2 * count * grid.coefficients, np.float32)
    _sum_coefficients(
        device,
        count * len(plan.cells),
        plan,
        terms.weight,
        shares,
        length,
        grid.coefficients,
        halves,
    )
    nx, ny, _ = grid.shape
    return synthesis(device, halves.view(np.complex64).reshape(count, nx, ny, -1), grid.shape)


def highest_peaks(device: Device, maps: F32, grid: MapGrid) -> Peaks:
    """Returns the highest peaks of each map, interpolated between the grid points."""
    count, runs = len(maps), max(grid.points // _POINTS_PER_RUN, min(_FEWEST_RUNS, grid.points))
    out = device.zeros(5 * count * runs, np.float64)
    _scan_run(device, count * runs, maps.reshape(-1), *grid.shape, runs, out)
    found = device.download(out).reshape(count, runs, 5)
    deviation = np.sqrt(found[..., 0].sum(axis=1) / grid.points)[:, None]
    order = np.argsort(-found[..., 1], axis=1, kind="stable")[:, :PEAKS]
    best = np.take_along_axis(found, order[..., None], axis=1)
    height = np.where(best[..., 1] > 0, best[..., 1], -np.inf)
    return Peaks(best[..., 2:] / grid.repeats, height, height / np.maximum(deviation, 1e-30))
