"""The metadata of a sweep (cell, wavelength, rotation and geometry), and the
diffraction condition.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from math import cos, inf, radians
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jfmerge.records.arrays import F64, I32, I64, Mask

Cell = tuple[float, float, float, float, float, float]

# In Å, and relative above 1 Å: 1 eV at the selenium edge. Rounding to four decimals moves a
# wavelength by up to 0.00005 Å, while a peak and its inflection point are 0.0001 Å or more apart.
_WAVELENGTH_TOLERANCE = 7.5e-5

_SAMPLE_ROWS = 2000


class Recording(StrEnum):
    """What one row of a sweep represents."""

    FULLS = "fulls"
    """A whole rocking event."""
    PARTIALS = "partials"
    """One frame of an event, with a partiality good enough to weight by."""
    SUMMED_PARTIALS = "summed_partials"
    """One frame of an event, with a rough partiality (MOSFLM): the parts are added."""


@dataclass(frozen=True, eq=False)
class Geometry:
    """The crystal and the beam, in any one right-handed laboratory frame.

    Reflection h diffracts at angle φ where |beam / λ + R(axis, φ) · ub · h| = 1 / λ.
    """

    ub: F64
    """(3, 3), or (frames, 3, 3): the reciprocal axes as columns, in 1/Å, at a rotation angle of 0.
    """
    axis: F64
    """The unit vector of the rotation axis. The rotation about it is right-handed."""
    beam: F64
    """The unit vector along which the beam travels."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep:
    """One continuous rotation of a crystal. Frame i, counted from 0, starts at start_angle + i ×
    oscillation.
    """

    cell: Cell
    """a, b and c in Å, and α, β and γ in degrees."""
    space_group: str
    """A Hermann-Mauguin symbol that fixes the setting, such as "R 3:H"."""
    wavelength: float
    """In Å, or 0 if it is not known."""
    frames: int
    recording: Recording = Recording.FULLS
    name: str = ""
    data_set: str = ""
    """The names of the data set that it belongs to, as [[PROJECT/]CRYSTAL/]DATASET."""
    first_frame: int = 1
    """The number that the file gives to frame 0."""
    start_angle: float = 0.0
    """In degrees."""
    oscillation: float = 0.0
    """In degrees per frame, or 0 if it is not known."""
    scaled: bool = False
    """Whether another program has scaled these intensities already."""
    friedel_mates_lost: bool = False
    """Whether the indices no longer distinguish I(+) from I(−)."""
    geometry: Geometry | None = None
    mosaicity: F64 | None = None
    """For each frame, the standard deviation of the rocking curve at ζ = 1, in degrees."""
    bandwidth: float = 0.0
    """The r.m.s. Δλ/λ."""
    detector_shape: tuple[int, int] | None = None
    """The numbers of (slow, fast) pixels."""


def is_cell(values: ArrayLike) -> bool:
    """Returns whether the values are the six parameters of a cell with a positive volume."""
    cell = np.asarray(values, np.float64)
    own = cell.tolist()
    if cell.shape != (6,) or not all(0 < value < inf for value in own) or max(own[3:]) >= 180:
        return False
    a, b, c = (cos(radians(angle)) for angle in own[3:])
    return 1 - a * a - b * b - c * c + 2 * a * b * c > 1e-6


def sweep_label(sweeps: Sequence[Sweep], number: int) -> str:
    """Returns the words for a sweep in a message: its number, counted from 1, and its name if it
    has one.
    """
    name = sweeps[number].name
    return f"sweep {number + 1} ({name})" if name else f"sweep {number + 1}"


def in_folder(sweeps: Sequence[Sweep], folder: str) -> tuple[Sweep, ...]:
    """Returns the sweeps with `folder`, such as "x1/", before their names."""
    return tuple(replace(x, name=folder + x.name) if folder else x for x in sweeps)


def wavelength_gaps(ascending: F64) -> Mask:
    """Returns, for each two neighbours among sorted wavelengths, whether they differ by more than
    refinement or rounding explains.
    """
    return np.diff(ascending) > _WAVELENGTH_TOLERANCE * np.maximum(ascending[1:], 1)


def frame_offsets(sweeps: Sequence[Sweep]) -> I64:
    """Returns the first frame of each sweep, followed by the total, when a job's frames are
    numbered consecutively.
    """
    return np.cumsum([0, *(sweep.frames for sweep in sweeps)], dtype=np.int64)


def part_of_frames(edges: I64) -> I32:
    """Returns the part that each frame belongs to, where part n starts at edges[n]. With
    `frame_offsets` as the edges, that is its sweep.
    """
    return np.repeat(np.arange(len(edges) - 1, dtype=np.int32), np.diff(edges))


def rotate(vectors: F64, axis: F64, degrees: ArrayLike) -> F64:
    """Returns (n, 3) vectors rotated about a unit axis, each by its own angle
    (Rodrigues' formula).
    """
    angle = np.radians(np.asarray(degrees, np.float64))[..., None]
    along = (vectors * axis).sum(axis=-1, keepdims=True) * axis
    return along + (vectors - along) * np.cos(angle) + np.cross(axis, vectors) * np.sin(angle)


def middle_angles(sweep: Sweep, frame: ArrayLike) -> F64:
    """Returns the rotation angle at the middle of each frame, in degrees."""
    return sweep.start_angle + (np.asarray(frame) + 0.5) * sweep.oscillation


def tested_rows(count: int) -> slice:
    """Returns the sample of so many rows that `geometry_predicts` looks at."""
    return slice(None, None, max(1, count // _SAMPLE_ROWS))


def geometry_predicts(sweep: Sweep, geometry: Geometry, rows: Mapping[str, NDArray[Any]]) -> bool:
    """Returns whether this geometry puts most of a sample of the rows on the Ewald sphere."""
    frame = rows["frame"][sample := tested_rows(len(rows["frame"]))]
    if len(frame) == 0 or sweep.wavelength <= 0 or sweep.oscillation == 0:
        return False
    hkl = np.array([rows[name][sample] for name in "hkl"], np.float64)
    ub, axis, beam = geometry.ub, geometry.axis, geometry.beam
    at_zero = np.einsum("nij,jn->in", ub[frame], hkl) if ub.ndim == 3 else ub @ hkl
    length = np.maximum(np.sqrt((at_zero * at_zero).sum(axis=0)), 1e-9)
    # The component along the beam of the rotated vector, by Rodrigues' formula.
    along = axis * (axis @ beam)
    across = beam[[1, 2, 0]] * axis[[2, 0, 1]] - beam[[2, 0, 1]] * axis[[1, 2, 0]]
    fixed, with_cos, with_sin = np.array([along, beam - along, across]) @ at_zero
    # Sines in single precision are several times as fast.
    turns = middle_angles(sweep, frame) / 360
    angle = (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)
    on_beam = fixed + with_cos * np.cos(angle) + with_sin * np.sin(angle)
    # The angle by which it misses the sphere. A wrong geometry misses by tens of degrees.
    miss = np.degrees(np.abs(on_beam / length + length * sweep.wavelength / 2))
    return bool(2 * np.count_nonzero(miss < 2.0 + abs(sweep.oscillation)) > len(miss))
