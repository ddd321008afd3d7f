"""Translational pseudo-symmetry, from the highest Patterson peak away from the origin.

The map is P(t) = Σ w (I / ⟨I⟩ − 1) cos 2π h·t, from 10 to 5 Å. The resolution, the least distance
and the p-value are those of Zwart, Grosse-Kunstleve and Adams, CCP4 Newsletter 42 (2005), as
phenix.xtriage has them.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import cos, expm1, inf, pi, prod, sqrt

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.merging.falloff import Falloff, Normalised
from jfmerge.merging.intensities import Intensities
from jfmerge.records.arrays import C64, F32, F64, I32, U8
from jfmerge.records.limits import index_reach
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import DENOMINATOR, transformed, unpack_index

_D_MIN = 5.0
_MIN_DISTANCE = 15.0
# A huge cell is mapped at lower resolution, which bounds the map's size.
_MAX_ORDERS = 40
_POINTS_PER_SPACING = 3
_MIN_REFLECTIONS = 50
_HIGH_PEAKS, _CANDIDATES = 300, 8
# Even, so that half a cell is a grid point.
_GRID_SIZES = sorted(factor << power for factor in (4, 6, 10, 18, 30) for power in range(12))
_CORNERS = np.array(list(product((-1, 0, 1), repeat=3)))
# The steps to the points before and after one, as (coordinate, side, axis, 1).
_NEIGHBOURS = np.stack([-np.eye(3, dtype=int), np.eye(3, dtype=int)], axis=1)[..., None]
_EXTREME_SCALE, _EXTREME_POWER = 0.06789, 3.5628
MAX_P_VALUE = 0.01
# The p-value knows nothing of the number of reflections, and a few give high peaks by chance.
_MIN_SIGMAS = 6.0


@dataclass(frozen=True, kw_only=True)
class PattersonPeak:
    """The highest peak that is more than 15 Å from a lattice point."""

    found: bool
    height: float
    """Its height as a fraction of the origin's."""
    strength: float
    """The correlation of the two copies' structure factors that would give this height."""
    position: list[float]
    """Fractions of the cell. Of all its symmetry mates, this is the first in order."""
    distance: float
    """Å from the nearest lattice point."""
    p_value: float
    """The share of proteins without translational symmetry that have a peak so high."""
    sigmas: float
    """The height over what chance gives at this position."""


def map_bytes(crystal: Crystal) -> int:
    """Returns the most bytes that the map takes."""
    return 12 * prod(size + 4 for size in _grid(crystal, inf)[1])


def highest_peak(data: Intensities, falloff: Falloff) -> PattersonPeak | None:
    """Returns the peak, or None if the cell is too small or has too few data at low resolution."""
    device, crystal, (limit, shape) = data.device, data.crystal, _grid(data.crystal, data.highest)
    first, stop = data.counts_up_to(limit / 4, limit)
    if stop - first < _MIN_REFLECTIONS:
        return None
    sample = falloff.normalised(data, device.xp.arange(first, stop, dtype=np.int32))
    reach = index_reach(crystal.cell, limit)
    grid = _patterson_map(crystal, device.download_record(sample), reach, shape)
    positions = _local_maxima(grid, shape)
    distances = _distances(crystal, positions)
    far = np.flatnonzero(distances > _MIN_DISTANCE)[:_CANDIDATES]
    if len(far) == 0:
        return None
    # Peaks at one distance are symmetry mates, of which one will do.
    far = far[np.unique(distances[far].round(4), return_index=True)[1]]

    copies = (crystal.symmetry.rotations @ positions[far].T).transpose(2, 0, 1)
    starts = np.arange(len(far) + 1, dtype=np.int32) * (stop - first)
    by_position = device.segments(device.upload(starts), int(starts[-1]))
    sums = _peak_terms(by_position, sample, device.upload(copies), copies.shape[1])
    best = int(sums[0].argmax())
    peak, origin, variance, weight, wave_weight = sums[:, best].tolist()
    if origin <= 0:
        return None
    height, sigmas = min(max(peak / origin, 1e-3), 0.999), peak / sqrt(variance)
    p_value = -expm1(-((height / (1 - height) / _EXTREME_SCALE) ** -_EXTREME_POWER))
    mates = np.concatenate([copies[best], -copies[best]])[:, None] + _centrings(crystal)
    return PattersonPeak(
        found=p_value < MAX_P_VALUE and sigmas > _MIN_SIGMAS,
        height=height,
        strength=min(height * weight / wave_weight, 1.0),
        position=min(((mates % 1).round(3) % 1).reshape(-1, 3).tolist()),
        distance=float(distances[far[best]]),
        p_value=p_value,
        sigmas=sigmas,
    )


def _interference(copies: F64, first: int, stop: int, key: int) -> float:
    """Returns cos 2π h·t, averaged over some rows of the flat (n, 3) copies of t."""
    h, k, l = unpack_index(key)
    total = 0.0
    for n in range(first, stop):
        turns = h * copies[3 * n] + k * copies[3 * n + 1] + l * copies[3 * n + 2]
        total += cos(2.0 * pi * (turns - int(turns)))
    return total / (stop - first)


def _weight(sample: Normalised, j: int) -> float:
    return 1.0 / (1.0 + sample.noise[j] * sample.noise[j])


@SumKernel
def _peak_terms(
    i: int, sample: Normalised, copies: F64, each: int
) -> tuple[float, float, float, float, float]:
    """Gives P(t), P(0) with the origin peak, the variance of P(t), Σ w, and Σ w cos² 2π h·t."""
    position = i // sample.key.size
    j = i - position * sample.key.size
    wave = _interference(copies, position * each, (position + 1) * each, int(sample.key[j]))
    weight, value = _weight(sample, j), float(sample.value[j])
    variance = 1.0 + sample.centric[j] + sample.noise[j] * sample.noise[j]
    squared = weight * wave * wave
    return (
        weight * (value - 1.0) * wave,
        weight * value,
        weight * squared * variance,
        weight,
        squared,
    )


def _grid(crystal: Crystal, highest: float) -> tuple[float, list[int]]:
    """Returns the greatest 1/d² of the map, and its points along each edge of the cell."""
    edges = crystal.cell[:3]
    limit = min(max(_D_MIN, prod(edges) ** (1 / 3) / _MAX_ORDERS) ** -2, highest)
    least = (_POINTS_PER_SPACING * edge * sqrt(limit) for edge in edges)
    return limit, [_GRID_SIZES[bisect_left(_GRID_SIZES, each)] for each in least]


def _patterson_map(crystal: Crystal, sample: Normalised, reach: list[int], shape: list[int]) -> F32:
    """Returns half of the centrosymmetric map, with a plane more at either end of x.

    A Fourier sum along each axis is a matrix product, which at this size is as fast as an FFT. The
    host makes the map, in less time than a card would need to load cuBLAS.
    """
    cpu, (h, k, l), (x, y, z) = get_device("cpu"), reach, shape
    terms = cpu.zeros((2 * h + 1) * (2 * k + 1) * (l + 1), np.complex64)
    rotations = cpu.upload(crystal.symmetry.rotations)
    _place_terms(cpu, len(sample.key), sample, rotations, h, k, l, terms.view(np.float32))
    terms = _waves(x, -h, h).take(np.arange(-1, x // 2 + 2), axis=0) @ terms.reshape(2 * h + 1, -1)
    terms = _waves(y, -k, k) @ terms.reshape(-1, 2 * k + 1, l + 1)
    # The real part of a product, with complex numbers as pairs.
    along_z = _waves(z, 0, l).conj().view(np.float32)
    return (terms.view(np.float32).reshape(-1, 2 * (l + 1)) @ along_z.T).reshape(-1)


@lru_cache(maxsize=16)
def _waves(points: int, first: int, last: int) -> C64:
    """Returns exp(2πi n x), of shape (points, orders), for the orders from `first` to `last`."""
    roots = np.exp(2j * pi / points * np.arange(points)).astype(np.complex64)
    return roots[np.outer(range(points), range(first, last + 1)) % points]


@ItemKernel
def _place_terms(
    j: int, sample: Normalised, rotations: I32, most_h: int, most_k: int, most_l: int, terms: F32
) -> None:
    """Sets the real part for every equivalent with l ≥ 0. One with l > 0 also stands for −l."""
    h, k, l = unpack_index(int(sample.key[j]))
    # Without the origin peak, which would ripple far out where data are missing.
    excess = _weight(sample, j) * (sample.value[j] - 1.0)
    for n in range(2 * (rotations.size // 9)):
        sign = 1 - 2 * (n & 1)
        p, q, r = transformed(rotations, n >> 1, sign * h, sign * k, sign * l)
        if r >= 0 and r <= most_l and abs(p) <= most_h and abs(q) <= most_k:
            at = ((p + most_h) * (2 * most_k + 1) + q + most_k) * (most_l + 1) + r
            terms[2 * at] = 2.0 * excess if r > 0 else excess


def _local_maxima(grid: F32, shape: list[int]) -> F64:
    """Returns the (n, 3) fractional positions of the highest peaks, in that order, each from a
    parabola along every axis.
    """
    cpu, (_, y, z) = get_device("cpu"), shape
    is_peak = cpu.empty(len(grid), np.uint8)
    _mark_peaks(cpu, len(grid), grid, y, z, is_peak)
    peaks = np.flatnonzero(is_peak.view(bool))
    if len(peaks) > _HIGH_PEAKS:
        peaks = peaks[grid[peaks].argpartition(-_HIGH_PEAKS)[-_HIGH_PEAKS:]]
    peaks, sides = peaks[(-grid[peaks]).argsort(kind="stable")], (len(grid) // (y * z), y, z)
    place = np.array(np.unravel_index(peaks, sides))
    beside = np.ravel_multi_index(tuple(place[:, None, None] + _NEIGHBOURS), sides, mode="wrap")
    rise, fall = grid[peaks].astype(np.float64) - grid[beside]
    return ((place + (rise - fall) / (2 * (rise + fall))).T - (1, 0, 0)) / shape


@ItemKernel
def _mark_peaks(i: int, grid: F32, along_y: int, along_z: int, is_peak: U8) -> None:
    plane, height = along_y * along_z, float(grid[i])
    found = i >= plane and i < grid.size - plane
    found = found and height >= grid[i - plane] and height > grid[i + plane]
    found = found and _is_highest(grid, i, along_z, along_y) and _is_highest(grid, i, 1, along_z)
    is_peak[i] = 1 if found else 0


def _is_highest(grid: F32, i: int, stride: int, points: int) -> bool:
    """Returns whether a point lies above its neighbours along a periodic axis."""
    place = i // stride % points
    before = i + stride * (points - 1 if place == 0 else -1)
    after = i + stride * (1 - points if place == points - 1 else 1)
    return float(grid[i]) >= float(grid[before]) and float(grid[i]) > float(grid[after])


def _centrings(crystal: Crystal) -> F64:
    return crystal.symmetry.centrings / DENOMINATOR


def _distances(crystal: Crystal, positions: F64) -> F64:
    """Returns the distance in Å from each position to the nearest lattice point."""
    lattice = (_CORNERS[:, None] + _centrings(crystal)).reshape(-1, 3)
    to_cartesian = np.linalg.inv(crystal.symmetry.reciprocal_axes).T
    points, lattice = positions @ to_cartesian, lattice @ to_cartesian
    squares = ((lattice**2).sum(axis=1)[:, None] - 2 * lattice @ points.T).min(axis=0)
    return np.sqrt(np.maximum(squares + (points**2).sum(axis=1), 0))
