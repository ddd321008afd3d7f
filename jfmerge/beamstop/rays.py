"""Each pixel's scattering angle, azimuth and solid angle, for any tilt of the detector."""

from math import sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.records.detector import Detector


class Rays(NamedTuple):
    """The detector, with z along the beam and x in the plane of polarisation.

    Lengths are in units of the distance along the detector's normal. The first pixel's centre is
    (x, y, z), and the other two vectors lead to its neighbours.
    """

    columns: int
    rows: int
    scale: float
    """A ring's number is `scale` × 2 sin θ, so that rings are about a pixel wide."""
    x: float
    y: float
    z: float
    fast_x: float
    fast_y: float
    fast_z: float
    slow_x: float
    slow_y: float
    slow_z: float


def rays_of(detector: Detector) -> Rays:
    beam = np.array(detector.beam)
    along = np.cross(detector.polarisation_normal, beam)
    if np.linalg.norm(along) < 1e-6:
        along = np.cross(np.eye(3)[np.argmin(np.abs(beam))], beam)
    along /= np.linalg.norm(along)
    turn = np.array([along, np.cross(beam, along), beam]) / detector.distance
    fast = turn @ detector.fast_axis * detector.pixel_size[0]
    slow = turn @ detector.slow_axis * detector.pixel_size[1]
    first = turn @ detector.origin + (fast + slow) / 2
    scale = detector.distance / max(detector.pixel_size)
    return Rays(detector.shape[1], detector.shape[0], scale, *first, *fast, *slow)


def ray(rays: Rays, pixel: int) -> tuple[float, float, float, float]:
    """For kernels: x and y of the unit ray, its ring, and the pixel's relative solid angle."""
    row = pixel // rays.columns
    column = pixel - row * rays.columns
    x = rays.x + column * rays.fast_x + row * rays.slow_x
    y = rays.y + column * rays.fast_y + row * rays.slow_y
    z = rays.z + column * rays.fast_z + row * rays.slow_z
    inverse = 1.0 / sqrt(x * x + y * y + z * z)
    ring = rays.scale * sqrt(max(2.0 - 2.0 * z * inverse, 0.0))
    return x * inverse, y * inverse, ring, inverse * inverse * inverse
