"""The orientations that a move is tried in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.mr import rotation
from jfmerge.mr.factors import rotations_of
from jfmerge.mr.problem import Move, Problem
from jfmerge.mr.station import Scene, scene_bytes
from jfmerge.mr.tasks import Stations, piecework
from jfmerge.mr.transform import grid_shape
from jfmerge.records.arrays import F64

_SPIRAL_PER_PIECE = 1 << 18
_POINTS_PER_PEAK = 12
# Domains seldom turn further than this against each other.
_HINGE_ANGLE = np.radians(45)
_NEAR_HINTS = 0.25


class Orientations(NamedTuple):
    quaternions: F64
    score: F64
    """The gain that is expected of each, wherever it lies."""
    z: F64


class _Ranked(NamedTuple):
    quaternions: F64
    score: F64
    is_hinted: F64
    moments: F64


def angular_step(problem: Problem, move: Move) -> float:
    d_min = problem.target.inverse_d2[move.reflections - 1] ** -0.5
    return rotation.grid_step(problem.molecules[move.body].radius, d_min)


def orient(
    stations: Stations, moves: Sequence[Move], hints: Sequence[F64], peaks: int, points: int
) -> list[Orientations]:
    """For each move its highest peaks, refined, and then its highest points of the grid.

    Those near the move's hints, which are rotation matrices, are ranked apart from the rest.
    """
    problem, pieces, counts = stations.problem, [], []
    for move, hinted in zip(moves, hints, strict=True):
        size = rotation.spiral_size(angular_step(problem, move))
        counts.append(parts := max(-(-size // _SPIRAL_PER_PIECE), len(stations)))
        most = max(points, _POINTS_PER_PEAK * peaks)
        pieces += [(move, hinted, most, size, part, parts) for part in range(parts)]
    found = iter(stations.run(rotation_search, pieces))
    ranked = [[next(found) for _ in range(count)] for count in counts]
    together = [(move, own, peaks, points) for move, own in zip(moves, ranked, strict=True)]
    return stations.run(rotation_peaks, together)


def _probe(scene: Scene, move: Move) -> rotation.Probe:
    background, operators = scene.background(move), len(scene.problem.rotations)
    weights = background.response().unexplained * background.weight**2 * move.repeats
    transform = scene.station.transforms[move.body]
    return rotation.make_probe(scene.device, transform, scene.station.s, weights, operators)


def _probe_bytes(problem: Problem, move: Move, *_: object) -> int:
    table = 4 * np.prod(grid_shape(problem.molecules[move.body], problem.target.d_min))
    mates = move.reflections * len(problem.rotations)
    return int(table) + 90 * mates + scene_bytes(problem, move.reflections, len(move.parent.bodies))


def _search_bytes(
    problem: Problem, move: Move, _hints: F64, _most: int, size: int, _part: int, parts: int
) -> int:
    on_host = 110 if problem.device == "cpu" else 0
    return _probe_bytes(problem, move) + size // parts * (on_host + 80 // len(problem.rotations))


@piecework(_search_bytes)
def rotation_search(
    scene: Scene, move: Move, hints: F64, most: int, size: int, part: int, parts: int
) -> _Ranked:
    symmetry = Rotation.from_matrix(scene.problem.turns).as_quat()
    quaternions = rotation.unique_orientations(symmetry, size, part, parts)
    transform = scene.station.transforms[move.body]
    score = rotation.rotation_function(scene.device, transform, _probe(scene, move), quaternions)
    is_hinted = np.zeros(len(score), bool)
    if len(hints):
        near = rotation.nearness(quaternions, Rotation.from_matrix(hints).as_quat(), symmetry)
        is_hinted = near.max(axis=1) > np.cos(_HINGE_ANGLE / 2)
    order = np.argsort(-score, kind="stable")
    kept = np.union1d(order[:most], order[is_hinted[order]][:most])
    # Whole numbers add up the same however the spiral was cut.
    moments = (np.rint(score * 256)[:, None] ** np.arange(3)).sum(axis=0)
    return _Ranked(quaternions[kept], score[kept], is_hinted[kept], moments)


@piecework(_probe_bytes)
def rotation_peaks(
    scene: Scene, move: Move, parts: Sequence[_Ranked], peaks: int, points: int
) -> Orientations:
    quaternions, score, is_hinted, moments = map(np.concatenate, zip(*parts, strict=True))
    symmetry = Rotation.from_matrix(scene.problem.turns).as_quat()
    step, order = angular_step(scene.problem, move), np.argsort(-score, kind="stable")
    tops, rest = [], []
    for rows, share in ((order, 1.0), (order[is_hinted[order]], _NEAR_HINTS)):
        rows = rows[: max(points, _POINTS_PER_PEAK * peaks)]
        own = rotation.peaks_among(quaternions[rows], symmetry, 1.5 * step, int(share * peaks))
        tops.append(rows[own])
        rest.append(rows[: int(share * points)])
    starts = np.union1d(*tops)
    others = np.setdiff1d(np.union1d(*rest), starts)
    transform, probe = scene.station.transforms[move.body], _probe(scene, move)
    refined, heights = rotation.climb(scene.device, transform, probe, quaternions[starts], step)
    return _with_z(
        np.concatenate([refined, quaternions[others]]),
        np.concatenate([heights, score[others]]),
        moments.reshape(-1, 3).sum(axis=0),
    )


def _with_z(quaternions: F64, score: F64, moments: F64) -> Orientations:
    mean, square = moments[1:] / moments[0]
    return Orientations(quaternions, score, (256 * score - mean) / max(square - mean**2, 1) ** 0.5)


def as_given(poses: F64) -> Orientations:
    quaternions = Rotation.from_matrix(rotations_of(poses)).as_quat()
    return Orientations(quaternions, np.zeros(len(poses)), np.zeros(len(poses)))
