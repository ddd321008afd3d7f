"""The rotation function, and the search for its peaks.

It scores the intensities of the body, in each orientation, against the variance that the placed
copies leave unexplained. Both are rounded to integers, whose sums are exact in any order. So the
inner loop can use vector instructions, and the result does not depend on how the orientations are
shared among workers.

The whole grid is scored with the strongest terms alone, and its best points again with all.

`search_rotations` is the entry point.
"""

from collections.abc import Sequence
from math import pi, sqrt
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.mr.context import SearchContext, TaskRunner, likelihood_bytes, search_task
from jfmerge.mr.molecule import Transform, grid_shape
from jfmerge.mr.scorer import phase_factor, rotations_of
from jfmerge.mr.solutions import Problem, TrialPlacement
from jfmerge.records.arrays import F32, F64, I32, I64, U8, Mask

_POWER_STEPS = 256
_MAX_POWER = 100.0
_WEIGHT_STEPS = 30000
# The spiral of Alexa, "Super-Fibonacci spirals", CVPR 2022.
_PHI, _PSI = 2**0.5, 1.533751168755204288118041

_SPIRAL_PER_TASK = 1 << 18
# The terms of few orientations are cut into slices, so that there are this many items to run.
_ITEMS = {"cpu": 1, "gpu": 1 << 17}
_POINTS_PER_PEAK = 8
STRONGEST = 0.2
"""The share of the terms that the whole grid is scored with. They hold 80 % of the variance."""
_FEWEST_TERMS, _RESCORED_PER_KEPT = 300, 2
# Domains seldom rotate further than this relative to each other.
HINGE_ANGLE = np.radians(45)
_NEAR_HINTS = 0.25


class RotationTables(NamedTuple):
    """The inputs of the rotation function on a device.

    `x`, `y`, `z` and `weight` have one value per symmetry mate of each reflection. `power` is |E|²
    − 1 on the transform's grid, and `unit` converts the integer sums back.
    """

    x: F32
    y: F32
    z: F32
    weight: I32
    power: I32
    unit: float


def grid_step(radius: float, d_min: float) -> float:
    """Returns the angular step in radians for a radius of gyration and a resolution in Å.

    Halfway between two orientations, three quarters of the signal remain.
    """
    return min(d_min / (2 * radius), 0.25)


def spiral_size(step: float) -> int:
    """Returns how many orientations cover all rotations with this step in radians."""
    return int(8 * pi**2 / step**3)


def unique_orientations(device: Device, symmetry: F64, size: int, part: int, parts: int) -> F64:
    """Returns (n, 4) quaternions that sample the asymmetric unit of rotation space uniformly.

    They are those of part `part` of `parts` of a spiral of `size` points that lie nearer to the
    identity than to any other operator. `symmetry` holds the quaternions of the point group.
    """
    first, others = size * part // parts, symmetry[np.abs(symmetry[:, 3]) < 0.99]
    count = size * (part + 1) // parts - first
    spiral, is_unique = device.empty(4 * count, np.float64), device.empty(count, np.uint8)
    _wind_spiral(device, count, first, size, device.upload(others), spiral, is_unique)
    return device.download(spiral.reshape(-1, 4).take(device.where(is_unique), axis=0))


@ItemKernel
def _wind_spiral(i: int, first: int, size: int, others: F64, spiral: F64, is_unique: U8) -> None:
    place = first + i + 0.5
    inner, outer = sqrt(place / size), sqrt(1 - place / size)
    y, x = phase_factor(place / _PHI)
    w, z = phase_factor(place / _PSI)
    x, y, z, w = inner * x, inner * y, outer * z, outer * w
    nearest = 0.0
    for at in range(0, others.size, 4):
        cosine = others[at] * x + others[at + 1] * y + others[at + 2] * z + others[at + 3] * w
        nearest = max(nearest, abs(cosine))
    is_unique[i] = 1 if abs(w) >= nearest else 0
    spiral[4 * i] = x
    spiral[4 * i + 1] = y
    spiral[4 * i + 2] = z
    spiral[4 * i + 3] = w


@ItemKernel
def _tabulate_power(i: int, transform: Transform, out: I32) -> None:
    re, im = float(transform.values[2 * i]), float(transform.values[2 * i + 1])
    out[i] = int(min(re * re + im * im, _MAX_POWER) * _POWER_STEPS + 0.5) - _POWER_STEPS


@LongItemKernel
def _overlap(
    i: int, transform: Transform, tables: RotationTables, quaternions: F64, slices: int, out: I64
) -> None:
    at, part = 4 * (i // slices), i % slices
    a, b = float(quaternions[at]), float(quaternions[at + 1])
    c, d = float(quaternions[at + 2]), float(quaternions[at + 3])
    # The columns of the rotation matrix, in steps of the transform's grid.
    sx, sy, sz = 2 * transform.box_x, 2 * transform.box_y, 2 * transform.box_z
    xx, xy, xz = sx * (0.5 - b * b - c * c), sx * (a * b + c * d), sx * (a * c - b * d)
    yx, yy, yz = sy * (a * b - c * d), sy * (0.5 - a * a - c * c), sy * (b * c + a * d)
    zx, zy, zz = sz * (a * c + b * d), sz * (b * c - a * d), sz * (0.5 - a * a - b * b)
    x0, y0, total = transform.x0 + 0.5, transform.y0 + 0.5, 0
    for m in range(tables.x.size * part // slices, tables.x.size * (part + 1) // slices):
        x, y, z = float(tables.x[m]), float(tables.y[m]), float(tables.z[m])
        height = zx * x + zy * y + zz * z
        sign = 1.0 if height >= 0 else -1.0
        row = int(sign * (xx * x + xy * y + xz * z) + x0) * transform.ny
        row += int(sign * (yx * x + yy * y + yz * z) + y0)
        point = row * transform.nz + int(sign * height + 0.5)
        total += int(tables.weight[m]) * int(tables.power[point])
    out[i] = total


def make_rotation_tables(
    device: Device, transform: Transform, s: F32, weights: F64, operators: int
) -> RotationTables:
    """Returns the tables for these per-reflection `weights`. `s` is on the device, and holds the
    mates of at least as many reflections.
    """
    xp, unit = device.xp, max(float(np.abs(weights).max()), 1e-30) / _WEIGHT_STEPS
    mates = s[: 3 * operators * len(weights)].reshape(-1, 3)
    whole = xp.repeat(device.upload(np.rint(weights / unit).astype(np.int32)), operators)
    # Sort the mates, so that consecutive ones read nearby entries of the table.
    side = xp.where(mates[:, 2:] < 0, np.float32(-1), np.float32(1))
    cubes = ((mates * side + np.float32(1)) * np.float32(32)).astype(np.int64)
    order = device.sort_order((cubes[:, 0] << 12) + (cubes[:, 1] << 6) + cubes[:, 2])
    x, y, z = (mates[:, axis].take(order) for axis in range(3))
    power = device.empty(transform.values.size // 2, np.int32)
    _tabulate_power(device, len(power), transform, power)
    return RotationTables(x, y, z, whole.take(order), power, unit / _POWER_STEPS)


def rotation_function(
    device: Device, transform: Transform, tables: RotationTables, quaternions: F64
) -> F64:
    """Returns Σ weight (|E|² − 1) over all symmetry mates, for each of the (n, 4) orientations."""
    if len(quaternions) == 0:
        return np.zeros(0)
    slices = min(max(_ITEMS[device.name] // len(quaternions), 1), len(tables.x))
    out = device.empty(len(quaternions) * slices, np.int64)
    _overlap(device, len(out), transform, tables, device.upload(quaternions), slices, out)
    return device.download(out.reshape(-1, slices).sum(axis=1)) * tables.unit


def nearness(quaternions: F64, others: F64, symmetry: F64) -> F64:
    """Returns the (n, m) cosines of half the smallest angle, under symmetry, between two sets of
    orientations.
    """
    x, y, z, w = symmetry.T
    left = np.array([[w, -z, y, x], [z, w, -x, y], [-y, x, w, z], [-x, -y, -z, w]])
    mates = np.einsum("ijs,nj->sin", left, others)
    return np.abs(quaternions @ mates).max(axis=0)


def peaks_among(quaternions: F64, symmetry: F64, angle: float, most: int) -> I64:
    """Clusters orientations that are sorted by falling score. Returns the positions of up to `most`
    that have no higher peak within `angle` radians.
    """
    free, peaks = np.ones(len(quaternions), bool), list[int]()
    while free.any() and len(peaks) < most:
        peaks.append(int(free.argmax()))
        free &= nearness(quaternions, quaternions[peaks[-1:]], symmetry)[:, 0] < np.cos(angle / 2)
    return np.array(peaks, np.int64)


def refine_orientations(
    device: Device,
    transform: Transform,
    tables: Sequence[RotationTables],
    quaternions: F64,
    step: float,
) -> tuple[F64, F64]:
    """Moves each orientation to the best of a finer grid around it. Returns the new quaternions and
    their scores. The two passes take the two `tables`.
    """
    corners = np.array(np.meshgrid(*[(-1, 1)] * 3)).reshape(3, -1).T / 3**0.5
    around = np.concatenate([np.zeros((1, 3)), np.eye(3), -np.eye(3), corners])
    rows, values = np.arange(len(quaternions)), np.zeros(0)
    for reach, own in zip((0.45 * step, 0.25 * step), tables, strict=True):
        turns = Rotation.from_rotvec(np.tile(reach * around, (len(rows), 1)))
        near = (Rotation.from_quat(np.repeat(quaternions, len(around), axis=0)) * turns).as_quat()
        scores = rotation_function(device, transform, own, near).reshape(len(rows), -1)
        best = scores.argmax(axis=1)
        quaternions, values = near.reshape(len(rows), -1, 4)[rows, best], scores[rows, best]
    return quaternions, values


class Orientations(NamedTuple):
    """The orientations that go to the translation function."""

    quaternions: F64
    score: F64
    """The LLG that each is expected to bring, averaged over all positions."""
    z: F64
    """The rotation-function Z score (RFZ)."""

    def first(self, count: int) -> "Orientations":
        return Orientations(*(column[:count] for column in self))

    def joined(self, other: "Orientations") -> "Orientations":
        return Orientations(*map(np.concatenate, zip(self, other, strict=True)))


class _Ranked(NamedTuple):
    """The best orientations of one part of the spiral, with the count, sum and sum of squares of
    all its scores.
    """

    quaternions: F64
    score: F64
    is_hinted: Mask
    moments: F64


def angular_step(problem: Problem, trial: TrialPlacement) -> float:
    """Returns the step of the rotation grid for a trial, in radians."""
    d_min = problem.target.inverse_d2[trial.reflections - 1] ** -0.5
    return grid_step(problem.molecules[trial.body].radius, d_min)


def search_rotations(
    runner: TaskRunner,
    trials: Sequence[TrialPlacement],
    hints: Sequence[F64],
    peaks: int,
    points: int,
) -> list[Orientations]:
    """Runs the rotation function, and returns for each trial its highest `peaks`, refined, and its
    highest grid `points`, the best first.

    `hints` has (n, 3, 3) likely rotations for each trial. Orientations near them are also ranked
    separately, so that the best of those are kept too.
    """
    problem, tasks, counts = runner.problem, [], []
    for trial, hinted in zip(trials, hints, strict=True):
        size = spiral_size(angular_step(problem, trial))
        counts.append(parts := max(-(-size // _SPIRAL_PER_TASK), len(runner)))
        most = _rescored(peaks, points)
        tasks += [(trial, hinted, most, size, part, parts) for part in range(parts)]
    found = iter(runner.run(rotation_search, tasks))
    ranked = [[next(found) for _ in range(count)] for count in counts]
    together = [(trial, own, peaks, points) for trial, own in zip(trials, ranked, strict=True)]
    return runner.run(rotation_peaks, together)


def _weights(context: SearchContext, trial: TrialPlacement) -> F64:
    return context.device.download(context.background(trial).unexplained)


def _strongest(weights: F64) -> I64:
    """Returns the positions, in order, of the reflections that the whole grid is scored with."""
    return _highest(np.abs(weights), max(int(STRONGEST * len(weights)), _FEWEST_TERMS))


def _tables(
    context: SearchContext, trial: TrialPlacement, weights: F64, rows: I64
) -> RotationTables:
    device, operators = context.device, len(context.problem.rotations)
    s = context.cache.s.reshape(-1, 3 * operators).take(device.upload(rows), axis=0).reshape(-1)
    return make_rotation_tables(
        device, context.cache.transforms[trial.body], s, weights[rows], operators
    )


def _rescored(peaks: int, points: int) -> int:
    return _RESCORED_PER_KEPT * max(points, _POINTS_PER_PEAK * peaks)


def _tables_bytes(problem: Problem, trial: TrialPlacement, *_: object) -> int:
    table = 4 * np.prod(grid_shape(problem.molecules[trial.body], problem.target.d_min))
    mates = trial.reflections * len(problem.rotations)
    return (
        2 * int(table)
        + 110 * mates
        + 8 * _ITEMS[problem.device]
        + likelihood_bytes(problem, trial.reflections, len(trial.parent.bodies))
    )


def _search_bytes(
    problem: Problem,
    trial: TrialPlacement,
    _hints: F64,
    _most: int,
    size: int,
    _part: int,
    parts: int,
) -> int:
    return _tables_bytes(problem, trial) + size // parts * (33 + 80 // len(problem.rotations))


@search_task(_search_bytes)
def rotation_search(
    context: SearchContext,
    trial: TrialPlacement,
    hints: F64,
    most: int,
    size: int,
    part: int,
    parts: int,
) -> _Ranked:
    """Scores one part of the spiral, and returns its best orientations."""
    symmetry = Rotation.from_matrix(context.problem.cartesian_rotations).as_quat()
    quaternions = unique_orientations(context.device, symmetry, size, part, parts)
    transform = context.cache.transforms[trial.body]
    weights = _weights(context, trial)
    tables = _tables(context, trial, weights, _strongest(weights))
    score = rotation_function(context.device, transform, tables, quaternions)
    is_hinted = np.zeros(len(score), bool)
    if len(hints):
        near = nearness(quaternions, Rotation.from_matrix(hints).as_quat(), symmetry)
        is_hinted = near.max(axis=1) > np.cos(HINGE_ANGLE / 2)
    kept = _best(score, is_hinted, most)
    # Sums of whole numbers do not depend on how the spiral was divided.
    whole = np.rint(score * 256)
    moments = np.array([len(whole), whole.sum(), np.square(whole).sum()])
    return _Ranked(quaternions[kept], score[kept], is_hinted[kept], moments)


def _best(score: F64, is_hinted: Mask, most: int) -> I64:
    hinted = np.flatnonzero(is_hinted)
    return np.union1d(
        _highest(score, most), hinted[_highest(score[hinted], int(_NEAR_HINTS * most))]
    )


def _highest(values: F64, count: int) -> I64:
    """Returns the positions, in order, of so many of the highest values. Of equal ones the first
    count.
    """
    least = np.partition(values, -count)[-count] if 0 < count < len(values) else -np.inf
    rows = np.flatnonzero(values >= least)
    return np.sort(rows[np.argsort(-values[rows], kind="stable")[:count]])


@search_task(_tables_bytes)
def rotation_peaks(
    context: SearchContext, trial: TrialPlacement, parts: Sequence[_Ranked], peaks: int, points: int
) -> Orientations:
    """Joins the parts of the spiral, and clusters and refines the peaks."""
    quaternions, score, is_hinted, moments = map(np.concatenate, zip(*parts, strict=True))
    symmetry = Rotation.from_matrix(context.problem.cartesian_rotations).as_quat()
    kept, weights = _best(score, is_hinted, _rescored(peaks, points)), _weights(context, trial)
    transform = context.cache.transforms[trial.body]
    tables = _tables(context, trial, weights, np.arange(len(weights)))
    quaternions, is_hinted = quaternions[kept], is_hinted[kept]
    score = rotation_function(context.device, transform, tables, quaternions)
    step, order = angular_step(context.problem, trial), np.argsort(-score, kind="stable")
    tops, rest = [], []
    for rows, share in ((order, 1.0), (order[is_hinted[order]], _NEAR_HINTS)):
        rows = rows[: max(points, _POINTS_PER_PEAK * peaks)]
        own = peaks_among(quaternions[rows], symmetry, 1.5 * step, int(share * peaks))
        tops.append(rows[own])
        rest.append(rows[: int(share * points)])
    starts = np.union1d(*tops)
    others = np.setdiff1d(np.union1d(*rest), starts)
    both = _tables(context, trial, weights, _strongest(weights)), tables
    refined, heights = refine_orientations(
        context.device, transform, both, quaternions[starts], step
    )
    count, total, squares = moments.reshape(-1, 3).sum(axis=0)
    # The moments are those of the strongest terms.
    strong = weights[_strongest(weights)]
    variance = (
        max(squares / count - (total / count) ** 2, 1) * (weights @ weights) / (strong @ strong)
    )
    # Peaks and points take turns, so that any first part of the list has the best of both.
    ranks = [np.argsort(np.argsort(-own, kind="stable")) for own in (heights, score[others])]
    order = np.argsort(np.concatenate(ranks), kind="stable")
    score = np.concatenate([heights, score[others]])[order]
    quaternions = np.concatenate([refined, quaternions[others]])[order]
    return Orientations(quaternions, score, 256 * score / variance**0.5)


def orientations_of(poses: F64) -> Orientations:
    """Returns the orientations of known poses, to run the translation function without a rotation
    search.
    """
    quaternions = Rotation.from_matrix(rotations_of(poses)).as_quat()
    return Orientations(quaternions, np.zeros(len(poses)), np.zeros(len(poses)))
