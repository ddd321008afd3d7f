"""A detector's place from the chain of axes that carries it, as NeXus and imgCIF describe it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jfmerge.formats.frame_header import FrameHeader
from jfmerge.records.arrays import F64
from jfmerge.records.detector import as_vector
from jfmerge.records.geometry import rotate

# No goniometer has more; a longer chain is a loop.
LONGEST_CHAIN = 64


class BrokenChainError(Exception):
    """Why a header's axes do not place the detector. The options still can."""


@dataclass(frozen=True, eq=False)
class Axis:
    """Turns or shifts what it carries, and then adds its offset. In XDS's frame."""

    rotates: bool
    vector: F64
    setting: float
    """Degrees or mm."""
    offset: F64
    """mm."""


def carried(points: F64, chain: Sequence[Axis]) -> F64:
    """Where (n, 3) points end up; the chain is listed from them to the floor."""
    for axis in chain:
        if not axis.rotates:
            points = points + axis.setting * axis.vector
        elif axis.setting:
            points = rotate(points, direction(axis.vector), axis.setting)
        points = points + axis.offset
    return points


def direction(vector: F64) -> F64:
    if not 0 < (length := np.linalg.norm(vector)) < np.inf:
        raise BrokenChainError("an axis of the detector has no direction")
    return vector / length


def placed(header: FrameHeader, corner: F64, steps: F64, chain: Sequence[Axis]) -> FrameHeader:
    """`steps` are the (2, 3) vectors of one fast and one slow pixel, from `corner`, in mm."""
    if chain and _is_arm(chain[-1]):
        *chain, arm = chain
        axis = as_vector(direction(arm.vector))
        header = replace(header, two_theta=arm.setting, two_theta_axis=axis)
    origin, *ends = carried(np.vstack([corner, corner + steps]), chain)
    fast, slow = (direction(end - origin) for end in ends)
    # The triple product is the distance, and 0 also where the two axes coincide.
    if not abs(np.cross(fast, slow) @ origin) > 1e-3 or not np.isfinite(header.two_theta):
        raise BrokenChainError("the axes put the detector at no distance from the crystal")
    fast_size, slow_size = np.linalg.norm(steps, axis=1).round(12).tolist()
    return replace(
        header,
        pixel_size=(fast_size, slow_size),
        origin=as_vector(origin),
        fast_axis=as_vector(fast),
        slow_axis=as_vector(slow),
    )


def unplaced(header: FrameHeader, why: BrokenChainError) -> FrameHeader:
    """The plain beam position and distance are no stand-in: they would hide a tilt or an arm."""
    return replace(header, beam_position=None, distance=None, problem=str(why))


def _is_arm(axis: Axis) -> bool:
    """A rotation about the crystal, across the beam."""
    across = abs(axis.vector[2]) < 0.1 * np.linalg.norm(axis.vector)
    return bool(axis.rotates and across and not axis.offset.any())
