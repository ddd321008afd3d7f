"""Partiality: the fraction of a reflection that one frame records. All functions are for kernels.

The rocking curve is a Gaussian of width σ / ζ about the Bragg angle. A frame of oscillation Δ whose
middle lies φ before that angle records

  p = [erf(ζ (φ + Δ/2) / (√2 σ)) − erf(ζ (φ − Δ/2) / (√2 σ))] / 2
  σ² = mosaicity² + (bandwidth × tan θ)²

`fulls.py` sums the partials.
"""

from math import atan2, cos, erf, exp, isfinite, nan, pi, sin, sqrt

import numpy as np

from jfmerge.compute.kernel import value_or
from jfmerge.merging.rejection_codes import KEPT, OVERLAPPING_EVENTS
from jfmerge.records.arrays import F64
from jfmerge.records.rows import FIRST_PART, LAST_PART
from jfmerge.scaling.events import InputRows, Partials, row_flags
from jfmerge.scaling.frames import FrameTable
from jfmerge.symmetry.indices import reciprocal_vector

_DEGREES = 180 / pi
# A root further from the integrator's than this, in degrees at ζ = 1, is not the same crossing.
_MAX_SHIFT = 0.5
# Summed partials whose fractions add up to this much are whole, whatever their numbering says.
_WHOLE_FRACTION = 0.95
_MIN_NUMBERED_FRACTION = 0.5
_MAX_FRACTION = 1.5

_ERF_REACH = 6.0
_ERF_STEPS = 32.0
ERF_TABLE = np.ravel(
    [
        (erf(x), 2 / sqrt(pi) * exp(-x * x))
        for x in np.arange(-_ERF_REACH, _ERF_REACH + 0.5 / _ERF_STEPS, 1 / _ERF_STEPS)
    ]
)
"""The error function and its slope at even steps, for `tabulated_erf`."""


def larger_partial(
    largest: int, most: float, at: int, partiality: float, rejection: int
) -> tuple[int, float]:
    """Returns the partial that recorded most so far and its partiality, after one more."""
    own = partiality if rejection == KEPT else -1.0
    return at if own > most else largest, own if own > most else most


def recompute_partialities(
    rows: InputRows,
    first: int,
    stop: int,
    largest: int,
    offset: float,
    frames: FrameTable,
    inverse_d2: float,
    erf_table: F64,
    partials: Partials,
) -> int:
    """Recomputes an event's partialities from one Bragg angle and one width.

    `offset` is the Δφ of its `largest` partial. Returns the partial that is the largest afterwards.
    Nothing changes if the file lacks Δφ, ζ or the mosaicity.
    """
    frame = int(partials.frame[largest])
    oscillation = float(frames.oscillation[frame])
    row = int(partials.row[largest])
    zeta = abs(value_or(rows.zeta, row, nan))
    width = rocking_width(frames, frame, inverse_d2)
    if isfinite(offset + zeta + width) and width > 0.0 and oscillation != 0.0:
        h, k, l = int(rows.h[row]), int(rows.k[row]), int(rows.l[row])
        offset = refined_offset(frames, frame, h, k, l, offset, zeta)
        steepness = zeta / (sqrt(2.0) * width)
        step = steepness * oscillation
        at_zero = steepness * offset + step * (frame + 0.5)
        # One frame ends where the next begins, so they share a value of the error function.
        edge = -1
        passed = 0.0
        most = -1.0
        for at in range(first, stop):
            if partials.frame[at] != edge:
                edge = int(partials.frame[at])
                passed = tabulated_erf(erf_table, at_zero - step * edge)
            edge += 1
            before = passed
            passed = tabulated_erf(erf_table, at_zero - step * edge)
            partials.partiality[at] = 0.5 * abs(passed - before)
            p = float(partials.partiality[at])
            largest, most = larger_partial(largest, most, at, p, int(partials.rejection[at]))
    return largest


def normalise_fractions(rows: InputRows, first: int, stop: int, partials: Partials) -> int:
    """Scales the fractions of a complete event to add up to 1, so that its full is its plain sum.

    This is for rough fractions, such as MOSFLM's. Returns the event's rejection code.
    """
    fraction = 0.0
    for at in range(first, stop):
        fraction += partials.partiality[at]
    if fraction > _MAX_FRACTION:
        return OVERLAPPING_EVENTS
    unbroken = partials.frame[stop - 1] - partials.frame[first] == stop - 1 - first
    numbered = (row_flags(rows, int(partials.row[first])) & FIRST_PART) != 0
    numbered = numbered and (row_flags(rows, int(partials.row[stop - 1])) & LAST_PART) != 0
    if unbroken and fraction >= (_MIN_NUMBERED_FRACTION if numbered else _WHOLE_FRACTION):
        for at in range(first, stop):
            partials.partiality[at] = partials.partiality[at] / fraction
    return KEPT


def refined_offset(
    frames: FrameTable, frame: int, h: int, k: int, l: int, offset: float, zeta: float
) -> float:
    """Returns Δφ in degrees from the frame's smoothed orientation, or else the given `offset`."""
    if frames.axes.size == 0:
        return offset
    x, y, z = reciprocal_vector(frames.axes, frame, h, k, l)
    if not isfinite(x):
        return offset
    tilt = float(frames.beam_along_axis[frame])
    needed = -0.5 * frames.wavelength[frame] * (x * x + y * y + z * z) - tilt * x
    cosine = needed / sqrt((1.0 - tilt * tilt) * (y * y + z * z))
    if not abs(cosine) < 1.0:
        return offset
    # Angles count from the given offset, so the nearer of the two roots is on the side of `across`.
    cos_offset, sin_offset = cos(offset / _DEGREES), sin(offset / _DEGREES)
    toward, across = y * cos_offset - z * sin_offset, z * cos_offset + y * sin_offset
    sine = sqrt(1.0 - cosine * cosine) * (1.0 if across >= 0.0 else -1.0)
    shift = atan2(sine * toward - cosine * across, cosine * toward + sine * across) * _DEGREES
    return offset + shift if abs(shift) * zeta < _MAX_SHIFT else offset


def rocking_width(frames: FrameTable, frame: int, inverse_d2: float) -> float:
    """Returns σ in degrees: the mosaicity and the spread from the bandwidth, in quadrature."""
    sine_squared = 0.25 * frames.wavelength[frame] * frames.wavelength[frame] * inverse_d2
    spread = frames.bandwidth[frame] * _DEGREES
    mosaicity = float(frames.mosaicity[frame])
    return sqrt(mosaicity * mosaicity + spread * spread * sine_squared / (1.0 - sine_squared))


def tabulated_erf(table: F64, x: float) -> float:
    """Returns erf x to 2 × 10⁻⁸, from its series about the nearest entry of `ERF_TABLE`.

    The library's function takes five times as long, and every partial needs a value.
    """
    inside = x if x > -_ERF_REACH else -_ERF_REACH
    inside = inside if inside < _ERF_REACH else _ERF_REACH
    entry = int(inside * _ERF_STEPS + (_ERF_REACH * _ERF_STEPS + 0.5))
    near = entry / _ERF_STEPS - _ERF_REACH
    step = inside - near
    series = 1.0 + step * (step * (near * near - 0.5) * (2.0 / 3.0) - near)
    return float(table[2 * entry]) + float(table[2 * entry + 1]) * step * series
