"""The diffraction condition, on arrays in host memory."""

import numpy as np
from numpy.typing import ArrayLike

from jfmerge.records.arrays import F64
from jfmerge.records.rows import Rows
from jfmerge.records.sweep import Geometry, Sweep

_SAMPLE_ROWS = 2000


def rotate(vectors: F64, axis: F64, degrees: ArrayLike) -> F64:
    """Turn (n, 3) vectors about a unit axis, each by its own angle (Rodrigues)."""
    angle = np.radians(np.asarray(degrees, np.float64))[..., None]
    along = (vectors * axis).sum(axis=-1, keepdims=True) * axis
    return along + (vectors - along) * np.cos(angle) + np.cross(axis, vectors) * np.sin(angle)


def middle_angles(sweep: Sweep, frame: ArrayLike) -> F64:
    """Degrees at the middle of each frame."""
    return sweep.start_angle + (np.asarray(frame) + 0.5) * sweep.oscillation


def geometry_predicts(sweep: Sweep, geometry: Geometry, rows: Rows) -> bool:
    """Whether this geometry puts most of a sample of the rows on the Ewald sphere."""
    step = max(1, len(rows["frame"]) // _SAMPLE_ROWS)
    frame = rows["frame"][::step]
    if len(frame) == 0 or sweep.wavelength <= 0 or sweep.oscillation == 0:
        return False
    hkl = np.stack([rows[name][::step] for name in "hkl"], axis=1).astype(np.float64)
    ub = geometry.ub[frame] if geometry.ub.ndim == 3 else geometry.ub
    q = rotate((ub @ hkl[..., None])[..., 0], geometry.axis, middle_angles(sweep, frame))
    length = np.maximum(np.linalg.norm(q, axis=1), 1e-9)
    # The angle by which q misses the sphere. A wrong geometry misses by tens of degrees.
    miss = np.degrees(np.abs(q @ geometry.beam / length + length * sweep.wavelength / 2))
    return bool(np.median(miss) < 2.0 + abs(sweep.oscillation))
