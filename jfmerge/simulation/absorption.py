"""Absorption of the incident and the diffracted beam in the sample."""

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.records.arrays import F64
from jfmerge.simulation.events import BEAM, Events, turn
from jfmerge.simulation.randomness import stream
from jfmerge.simulation.settings import Settings

_BOX_HALF_EDGES = np.array([1.0, 0.7, 0.5])
_SCATTERING_POINT = np.array([0.3, -0.2, 0.1])
_LOBES = 6


def transmission(settings: Settings, events: Events, orientation: F64) -> F64:
    """The factor on each event, with a geometric mean of 1."""
    random = stream(settings.structure_seed, "shape")
    laboratory_to_box = orientation @ Rotation.from_quat(random.standard_normal(4)).as_matrix()
    lobes = random.standard_normal((_LOBES, 3))
    lobes /= np.linalg.norm(lobes, axis=1, keepdims=True)
    to_source = np.broadcast_to(np.negative(BEAM), events.diffracted.shape)

    smooth, path = np.zeros(len(events)), np.zeros(len(events))
    for ray in (to_source, events.diffracted):
        direction = turn(ray, -events.angle) @ laboratory_to_box
        path += path_out_of_box(direction, _SCATTERING_POINT, _BOX_HALF_EDGES)
        smooth += _smooth_thickness(direction, lobes)
    return np.exp(
        -settings.absorption * _standardised(smooth)
        - settings.shape_absorption * _standardised(path)
    )


def path_out_of_box(directions: F64, start: F64, half_edges: F64) -> F64:
    """The distance from a point in a box about the origin to its surface, along unit vectors."""
    to_faces = np.where(directions > 0, half_edges - start, half_edges + start)
    return 1 / (np.abs(directions) / to_faces).max(axis=1)


def _smooth_thickness(directions: F64, lobes: F64) -> F64:
    """A quartic in the direction, so spherical harmonics to order 4 hold it exactly."""
    thickness = np.zeros(len(directions))
    for number, lobe in enumerate(lobes):
        cosine = directions @ lobe
        thickness += (-1) ** number * cosine * cosine * (1 + cosine * (0.3 + cosine))
    return thickness


def _standardised(values: F64) -> F64:
    return (values - values.mean()) / (values.std() or 1.0)
