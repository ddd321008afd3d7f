"""For kernels: where a reflection crosses the Ewald sphere, and how much of it a frame records."""

from math import atan2, erf, isfinite, pi, sqrt

from jfmerge.scaling.frames import FrameFacts
from jfmerge.symmetry.indices import reciprocal_vector

_DEGREES = 180 / pi
# A root further from the integrator's than this, in degrees at ζ = 1, is not the same crossing.
_MOST_SHIFT = 0.5


def refined_offset(
    frames: FrameFacts, frame: int, h: int, k: int, l: int, offset: float, zeta: float
) -> float:
    """Δφ from the frame's smoothed orientation, or the integrator's `offset` if that fails."""
    x, y, z = reciprocal_vector(frames.axes, frame, h, k, l)
    if not isfinite(x):
        return offset
    tilt = float(frames.beam_along_axis[frame])
    needed = -0.5 * frames.wavelength[frame] * (x * x + y * y + z * z) - tilt * x
    cosine = needed / sqrt((1.0 - tilt * tilt) * (y * y + z * z))
    if not abs(cosine) < 1.0:
        return offset
    opening = atan2(sqrt(1.0 - cosine * cosine), cosine) * _DEGREES
    azimuth = atan2(z, y) * _DEGREES
    shift = _within_half_turn(opening - azimuth - offset)
    other = _within_half_turn(-opening - azimuth - offset)
    if abs(other) < abs(shift):
        shift = other
    return offset + shift if abs(shift) * zeta < _MOST_SHIFT else offset


def rocking_width(frames: FrameFacts, frame: int, inverse_d2: float) -> float:
    """Standard deviation at ζ = 1 in degrees: mosaicity and bandwidth in quadrature."""
    sine_squared = 0.25 * frames.wavelength[frame] * frames.wavelength[frame] * inverse_d2
    spread = frames.bandwidth[frame] * _DEGREES
    mosaicity = float(frames.mosaicity[frame])
    return sqrt(mosaicity * mosaicity + spread * spread * sine_squared / (1.0 - sine_squared))


def recorded_fraction(offset: float, oscillation: float, zeta: float, width: float) -> float:
    """The partiality of a frame whose middle lies `offset` degrees before the Bragg angle."""
    steepness = zeta / (sqrt(2.0) * width)
    reach = 0.5 * abs(oscillation)
    return 0.5 * (erf(steepness * (offset + reach)) - erf(steepness * (offset - reach)))


def _within_half_turn(degrees: float) -> float:
    return (degrees + 900.0) % 360.0 - 180.0
