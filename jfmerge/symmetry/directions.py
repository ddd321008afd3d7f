"""Cells of nearly equal size on the sphere of directions: a grid on each face of a cube."""

import numpy as np

from jfmerge.records.arrays import F64


def cube_cell(x: float, y: float, z: float, side: int) -> int:
    """For kernels: one of 6 side² cells. Opposite directions differ by 3 side²."""
    face = 0
    main, u, v = x, y, z
    if abs(y) > abs(x) and abs(y) >= abs(z):
        face = 1
        main, u, v = y, z, x
    elif abs(z) > abs(x) and abs(z) > abs(y):
        face = 2
        main, u, v = z, x, y
    if main < 0.0:
        face += 3
    row = min(int((u / main + 1.0) * 0.5 * side), side - 1)
    column = min(int((v / main + 1.0) * 0.5 * side), side - 1)
    return (face * side + row) * side + column


def cube_directions(side: int) -> F64:
    """(6 side², 3) unit vectors through the middles of the cells of `cube_cell`."""
    middles = (np.arange(side) + 0.5) * 2 / side - 1
    u, v = np.meshgrid(middles, middles, indexing="ij")
    face = np.stack([np.ones(side * side), u.ravel(), v.ravel()], axis=1)
    faces = np.concatenate([np.roll(face, turn, axis=1) for turn in range(3)])
    directions = np.concatenate([faces, -faces])
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
