"""Rigid-body refinement of many poses side by side, each by BFGS on the likelihood."""

from math import pi

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.mr.factors import Scorer, poses_of, rotations_of
from jfmerge.records.arrays import F64

# A gain is about this much even at a false peak.
_LEAST_HEIGHT = 15.0
_SETTLED = 0.05
_LONGEST_STEP = 0.25
"""Of the typical spacing, as the r.m.s. movement of the atoms."""


def refine_poses(
    scorer: Scorer, poses: F64, spread: F64, spacing: float, floor: float, steps: int
) -> tuple[F64, F64]:
    """The poses and their likelihoods, none of which falls.

    `spread` is the molecule's, `spacing` the d in Å that carries the signal, and `floor` the
    likelihood without the body.
    """
    # In these units each parameter moves the atoms by 1 Å r.m.s.
    lever = np.concatenate([np.sqrt(spread.sum() - spread), np.ones(3)])
    poses = poses.copy()
    llg, gradient = scorer.with_gradient(poses)
    gradient /= lever
    # A gain falls as exp(−4π² u² / 3 d²) with an error of u.
    curvature = np.maximum(llg - floor, _LEAST_HEIGHT) * 8 * pi**2 / (3 * spacing**2)
    inverse = np.eye(6) / curvature[:, None, None]
    active = np.arange(len(poses))
    for _ in range(steps):
        step = np.einsum("nij,nj->ni", inverse[active], gradient[active])
        moving = np.einsum("ni,ni->n", step, gradient[active]) > 2 * _SETTLED
        active, step = active[moving], step[moving]
        if len(active) == 0:
            break
        step /= np.maximum(np.linalg.norm(step, axis=1) / (_LONGEST_STEP * spacing), 1)[:, None]
        trial = moved(poses[active], step / lever)
        reached, slope = scorer.with_gradient(trial)
        slope /= lever
        better = reached > llg[active]
        inverse[active] = _updated(inverse[active], step, gradient[active] - slope, better)
        rows = active[better]
        poses[rows], llg[rows], gradient[rows] = trial[better], reached[better], slope[better]
    return poses, llg


def moved(poses: F64, changes: F64) -> F64:
    """Turned about the body's own axes by the first three numbers, and moved by the others."""
    turns = Rotation.from_rotvec(changes[:, :3]).as_matrix()
    return poses_of(rotations_of(poses) @ turns, poses[:, 9:] + changes[:, 3:])


def _updated(inverse: F64, step: F64, change: F64, better: F64) -> F64:
    bend = np.einsum("ni,ni->n", step, change)
    image = np.einsum("nij,nj->ni", inverse, change)
    usable = bend > 1e-3 * np.linalg.norm(step, axis=1) * np.linalg.norm(change, axis=1)
    bend = np.where(usable, bend, 1.0)[:, None, None]
    stretch = 1 + np.einsum("ni,ni->n", change, image)[:, None, None] / bend
    mixed = image[:, :, None] * step[:, None]
    outer = step[:, :, None] * step[:, None]
    bfgs = inverse + (stretch * outer - mixed - mixed.transpose(0, 2, 1)) / bend
    # On the flank of a peak there is no curvature to learn from, only the way to go.
    plain = inverse * np.where(better, 2.0, 0.3)[:, None, None]
    return np.where(usable[:, None, None], bfgs * np.where(better, 1.0, 0.7)[:, None, None], plain)
