"""BFGS on many poses of one body at once.

The poses stay on the device, and each step is one launch for all of them, which a library's
optimiser could not do. Each of the six parameters is scaled to move the atoms by 1 Å r.m.s.
"""

from math import cos, pi, sin, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.kernel import ItemKernel
from jfmerge.mr.likelihood import Background
from jfmerge.mr.scorer import GRADIENT_TERMS, POSE, Scorer
from jfmerge.records.arrays import F64, U8

# Even a false peak has about this LLG.
_MIN_HEIGHT = 15.0
_TOLERANCE = 0.05
_MAX_STEP = 0.25
"""The longest step, as an r.m.s. movement of the atoms over the typical d-spacing."""

# Where the parts of a pose's state begin. It starts with its best pose so far.
_LLG, _GRADIENT, _STEP, _CHANGE, _IMAGE, _INVERSE, _STATE = 12, 13, 19, 25, 31, 37, 73


class _Poses(NamedTuple):
    tried: F64
    is_moving: U8
    lever: F64
    """The r.m.s. shift in Å for a unit of each parameter."""
    state: F64
    spacing: float
    floor: float


def refine_poses(
    scorer: Scorer, poses: F64, spread: F64, background: Background, steps: int
) -> tuple[F64, F64]:
    """Refines (n, 12) poses independently. Returns the new poses and their LLGs, none of which has
    fallen. `spread` is `Molecule.spread`.
    """
    device, count, constant = scorer.device, len(poses), scorer.terms.constant
    lever = np.concatenate([np.sqrt(spread.sum() - spread), np.ones(3)])
    tried, is_moving, lever = device.upload_all([poses.copy(), np.ones(count, np.uint8), lever])
    state = device.empty(_STATE * count, np.float64)
    own = _Poses(tried, is_moving, lever, state, background.spacing, background.llg - constant)
    for step in range(steps + 1):
        _advance(device, count, own, scorer.with_gradient(tried, is_moving), step)
        if not device.download(is_moving).any():
            break
    found = device.download(state).reshape(count, _STATE)
    return found[:, :POSE].copy(), found[:, _LLG] + constant


@ItemKernel
def _advance(n: int, poses: _Poses, sums: F64, step: int) -> None:
    """Takes in the scores of the pose that was tried, and chooses the next to try."""
    if poses.is_moving[n]:
        state, at, scores = poses.state, _STATE * n, GRADIENT_TERMS * n
        is_better = step == 0 or sums[scores] > state[at + _LLG]
        if step == 0:
            # The LLG falls as exp(−4π² u² / 3 d²) with a positional error of u.
            height = max(sums[scores] - poses.floor, _MIN_HEIGHT)
            compliance = 3 * poses.spacing * poses.spacing / (8 * pi * pi * height)
            for k in range(36):
                state[at + _INVERSE + k] = compliance if k % 7 == 0 else 0.0
        else:
            for k in range(6):
                slope = sums[scores + 1 + k] / poses.lever[k]
                state[at + _CHANGE + k] = state[at + _GRADIENT + k] - slope
            _update_inverse(state, at, is_better)
        if is_better:
            for k in range(POSE):
                state[at + k] = poses.tried[POSE * n + k]
            state[at + _LLG] = sums[scores]
            for k in range(6):
                state[at + _GRADIENT + k] = sums[scores + 1 + k] / poses.lever[k]
        _times_inverse(state, at, _GRADIENT, _STEP)
        poses.is_moving[n] = 1 if _dot(state, at + _STEP, at + _GRADIENT) > 2 * _TOLERANCE else 0
        excess = max(sqrt(_dot(state, at + _STEP, at + _STEP)) / (_MAX_STEP * poses.spacing), 1.0)
        for k in range(6):
            state[at + _STEP + k] = state[at + _STEP + k] / excess
        _take_step(poses, n)


def _dot(state: F64, first: int, second: int) -> float:
    total = 0.0
    for k in range(6):
        total += state[first + k] * state[second + k]
    return total


def _times_inverse(state: F64, at: int, vector: int, product: int) -> None:
    for k in range(6):
        state[at + product + k] = _dot(state, at + _INVERSE + 6 * k, at + vector)


def _update_inverse(state: F64, at: int, is_better: bool) -> None:
    """Updates the inverse Hessian by the last step, and the fall in the gradient over it."""
    step, change, image = at + _STEP, at + _CHANGE, at + _IMAGE
    bend = _dot(state, step, change)
    # On the flank of a peak the curvature is not informative, so only the step length is adapted.
    factor = 2.0 if is_better else 0.3
    if bend > 1e-3 * sqrt(_dot(state, step, step) * _dot(state, change, change)):
        _times_inverse(state, at, _CHANGE, _IMAGE)
        stretch = 1 + _dot(state, change, image) / bend
        for k in range(36):
            i, j = k // 6, k % 6
            outer = stretch * state[step + i] * state[step + j]
            mixed = state[image + i] * state[step + j] + state[step + i] * state[image + j]
            state[at + _INVERSE + k] = state[at + _INVERSE + k] + (outer - mixed) / bend
        factor = 1.0 if is_better else 0.7
    for k in range(36):
        state[at + _INVERSE + k] = factor * state[at + _INVERSE + k]


def _take_step(poses: _Poses, n: int) -> None:
    """Sets the pose to try: the best, turned about the body's own axes by Rodrigues's formula, and
    then shifted.
    """
    state, at = poses.state, _STATE * n
    x = state[at + _STEP] / poses.lever[0]
    y = state[at + _STEP + 1] / poses.lever[1]
    z = state[at + _STEP + 2] / poses.lever[2]
    angle = sqrt(x * x + y * y + z * z + 1e-30)
    along, across = (1 - cos(angle)) / (angle * angle), sin(angle) / angle
    for row in range(3):
        start, to = at + 3 * row, POSE * n + 3 * row
        a, b, c = float(state[start]), float(state[start + 1]), float(state[start + 2])
        axial = along * (a * x + b * y + c * z)
        poses.tried[to] = cos(angle) * a + across * (b * z - c * y) + axial * x
        poses.tried[to + 1] = cos(angle) * b + across * (c * x - a * z) + axial * y
        poses.tried[to + 2] = cos(angle) * c + across * (a * y - b * x) + axial * z
        poses.tried[POSE * n + 9 + row] = state[at + 9 + row] + state[at + _STEP + 3 + row]
