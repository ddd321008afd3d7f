"""The stage `prepare`: reindexing each event, rejecting unusable ones, and choosing its intensity.

Limits on resolution, ζ, overloads and the beam-stop shadow apply to whole events. Where a file has
both kinds of intensity, the profile fit gets the weight 1 / (1 + (s / s₀)⁶) at I/σ = s, and the sum
the rest.
"""

from math import inf, isfinite, nan
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares, row_bytes
from jfmerge.compute.device import DeviceName
from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, value_or
from jfmerge.merging.rejection_codes import (
    DUPLICATE,
    ELSEWHERE,
    INVALID,
    KEPT,
    OUTSIDE_RESOLUTION,
    OVERLOADED_EVENT,
    REJECTED_BY_INTEGRATOR,
    SHADOWED,
    SMALL_ZETA,
    STRONG_OFF_LATTICE,
    SYSTEMATICALLY_ABSENT,
)
from jfmerge.records.arrays import F64, I32
from jfmerge.records.rows import (
    OVERLOADED,
    REJECTED,
    Rows,
    RowSource,
    join_rows,
)
from jfmerge.scaling.events import (
    REPEATS,
    EventBlock,
    EventOrder,
    Events,
    InputRows,
    Partials,
    find_events,
    row_flags,
    upload_rows,
)
from jfmerge.scaling.frames import PARTIALS, SUMMED_PARTIALS, FrameSpan, FrameTable, read_span
from jfmerge.scaling.options import PreparationOptions
from jfmerge.scaling.partiality import ERF_TABLE, normalise_fractions, recompute_partialities
from jfmerge.scaling.shadow_map import ShadowBits, is_shadowed
from jfmerge.symmetry.indices import (
    DENOMINATOR,
    Symmetry,
    breaks_centring,
    inverse_d_squared,
    to_asymmetric_unit,
    transformed,
)

# The I/σ at which an event takes half of each kind of intensity. For `auto` it is only a start.
_BLEND_STRENGTH = {"auto": 30.0, "profile": inf, "sum": 0.0}
_STRONG = 6.0
# The square of an intensity must fit single precision.
_MAX_INTENSITY = 1e16
# No diffraction experiment reaches further, whatever its wavelength.
_MAX_INVERSE_D2 = 1 / 0.15**2


class EventLimits(NamedTuple):
    """The limits that the kernel applies to each event."""

    first_frame: int
    stop_frame: int
    min_inverse_d2: float
    max_inverse_d2: float
    min_zeta: float
    blend_strength: float


def _preparation_bytes(span: FrameSpan, source: RowSource, device_name: DeviceName, *_: Any) -> int:
    """Returns the memory for preparing a block, in which every row may be an event of its own."""
    read = sum(column.itemsize for column in source.read(0, 0).values())
    sorting = 8 + get_device(device_name).sort_bytes
    return span.rows * (read + max(sorting, 9 + row_bytes(Partials) + row_bytes(Events)))


def _read(
    span: FrameSpan, source: RowSource, device_name: DeviceName, *_: Any
) -> tuple[FrameSpan, list[Rows]]:
    parts = read_span(source, span)
    # A GPU joins the parts as it uploads them. The CPU would hold them twice throughout the step.
    return span, [join_rows(parts)] if device_name == "cpu" else parts


@declares(_preparation_bytes, load=_read)
def prepare_block(
    read: tuple[FrameSpan, list[Rows]],
    source: RowSource,
    device_name: DeviceName,
    frames: FrameTable,
    symmetry: Symmetry,
    options: PreparationOptions,
) -> EventBlock:
    """Returns the events of one span, each with its partialities and rejection codes.

    It is mapped over spans; `_read` turns each into the span with its rows, before memory is
    claimed.
    """
    device, span = get_device(device_name), read[0]
    rows = upload_rows(device, read[1])
    frames, symmetry = device.upload_record(frames), device.upload_record(symmetry)
    order = find_events(device, rows, frames)
    count = len(order.starts) - 1
    partials = device.empty_record(Partials, len(rows.frame))
    if options.intensity != "auto" or len(rows.profile_intensity) == 0:
        partials = partials._replace(profile_excess=device.empty(0, np.float32))
    events = device.empty_record(Events, count)
    limits = EventLimits(
        span.first,
        span.stop,
        (options.d_max or inf) ** -2,
        options.d_min**-2 if options.d_min else inf,
        options.min_zeta,
        _BLEND_STRENGTH[options.intensity],
    )
    shadow = device.upload_record(options.shadow.pixels)
    erfs = device.upload(ERF_TABLE)
    _prepare_events(
        device, count, rows, order, frames, symmetry, limits, shadow, erfs, partials, events
    )
    return EventBlock(device, frames, order.starts, partials, events)


@ItemKernel
def _prepare_events(
    event: int,
    rows: InputRows,
    order: EventOrder,
    frames: FrameTable,
    symmetry: Symmetry,
    limits: EventLimits,
    shadow: ShadowBits,
    erf_table: F64,
    partials: Partials,
    events: Events,
) -> None:
    first = int(order.starts[event])
    stop = int(order.starts[event + 1])
    row = int(order.rows[first])
    h, k, l = int(rows.h[row]), int(rows.k[row]), int(rows.l[row])
    frame = int(rows.frame[row])
    h, k, l = transformed(frames.reindexing, int(frames.sweep[frame]), h, k, l)
    on_lattice = h % DENOMINATOR == 0 and k % DENOMINATOR == 0 and l % DENOMINATOR == 0
    inverse_d2 = inverse_d_squared(symmetry, h, k, l) / (DENOMINATOR * DENOMINATOR)
    h, k, l = h // DENOMINATOR, k // DENOMINATOR, l // DENOMINATOR
    share = event_profile_share(rows, order.rows, first, stop, limits.blend_strength)
    flags = _copy_partials(rows, order.rows, first, stop, frames, share, partials)
    largest = _largest(partials, first, stop)
    zeta = abs(value_or(rows.zeta, int(order.rows[largest]), nan))

    rejection = KEPT
    wavelength = float(frames.wavelength[frame])
    impossible = inverse_d2 > _MAX_INVERSE_D2 or inverse_d2 * wavelength * wavelength >= 4.0
    if frame < limits.first_frame or frame >= limits.stop_frame:
        rejection = ELSEWHERE
    elif order.kinds[row] == REPEATS:
        rejection = DUPLICATE
    elif inverse_d2 == 0.0 or impossible:
        rejection = INVALID
    elif inverse_d2 < limits.min_inverse_d2 or inverse_d2 > limits.max_inverse_d2:
        rejection = OUTSIDE_RESOLUTION
    elif not on_lattice or breaks_centring(symmetry, h, k, l):
        rejection = SYSTEMATICALLY_ABSENT
        counts = float(partials.counts[largest])
        # Frames that are left out may be indexed otherwise, and say nothing of the centring.
        if frames.rejection[frame] != KEPT:
            rejection = int(frames.rejection[frame])
        elif counts > 0.0 and counts * counts > _STRONG * _STRONG * partials.variance[largest]:
            rejection = STRONG_OFF_LATTICE
    elif _touches_shadow(rows, order.rows, first, stop, int(frames.sweep[frame]), shadow):
        rejection = SHADOWED
    elif (flags & OVERLOADED) != 0:
        rejection = OVERLOADED_EVENT
    elif zeta < limits.min_zeta or zeta == 0.0:
        rejection = SMALL_ZETA
    elif frames.recording[frame] == SUMMED_PARTIALS:
        rejection = normalise_fractions(rows, order.rows, first, stop, partials)
    elif frames.recording[frame] == PARTIALS:
        recompute_partialities(
            rows, order.rows, first, stop, largest, frames, inverse_d2, erf_table, partials
        )

    key = -1
    if rejection == KEPT:
        key = to_asymmetric_unit(symmetry, h, k, l)[0]
    else:
        for at in range(first, stop):
            partials.rejection[at] = rejection
    largest = _largest(partials, first, stop)
    events.h[event] = h
    events.k[event] = k
    events.l[event] = l
    kept = partials.rejection[largest] == KEPT
    events.unique_key[event] = key if kept else -1
    events.inverse_d2[event] = inverse_d2 if kept else 0.0
    events.largest[event] = largest
    events.x[event] = value_or(rows.x, int(order.rows[largest]), nan)
    events.y[event] = value_or(rows.y, int(order.rows[largest]), nan)
    events.flags[event] = flags
    events.profile_share[event] = share


def _copy_partials(
    rows: InputRows,
    order: I32,
    first: int,
    stop: int,
    frames: FrameTable,
    share: float,
    partials: Partials,
) -> int:
    """Fills in an event's partials as the file has them, and returns the union of their flags."""
    flags = 0
    for at in range(first, stop):
        row = int(order[at])
        counts, sigma = blended(rows, row, share)
        correction = value_or(rows.correction, row, 1.0)
        partiality = value_or(rows.partiality, row, 1.0)
        background_variance = value_or(rows.background_variance, row, nan)
        # No counts on no background is a measurement too, and dropping it would bias weak data.
        measured = sigma > 0.0 or (sigma == 0.0 and counts == 0.0 and background_variance == 0.0)
        sound = (abs(counts) + sigma) * max(correction, 1.0) < _MAX_INTENSITY
        sound = sound and isfinite(correction + partiality)
        rejection = int(frames.rejection[rows.frame[row]])
        if (row_flags(rows, row) & REJECTED) != 0:
            rejection = REJECTED_BY_INTEGRATOR
        elif not (measured and sound and correction > 0.0 and partiality >= 0.0):
            rejection = INVALID
        partials.frame[at] = rows.frame[row]
        partials.counts[at] = counts
        partials.variance[at] = sigma * sigma
        partials.background_variance[at] = background_variance
        partials.background[at] = value_or(rows.background, row, nan)
        partials.correction[at] = correction
        partials.partiality[at] = partiality if partiality > 0.0 and isfinite(partiality) else 0.0
        partials.rejection[at] = rejection
        if partials.profile_excess.size > 0:
            partials.profile_excess[at] = blended(rows, row, 1.0)[0] - blended(rows, row, 0.0)[0]
        flags = flags | row_flags(rows, row)
    return flags


def _touches_shadow(
    rows: InputRows, order: I32, first: int, stop: int, sweep: int, shadow: ShadowBits
) -> bool:
    if shadow.bits.size == 0:
        return False
    if shadow.on_sweep[sweep] != 0:
        for at in range(first, stop):
            row = int(order[at])
            if is_shadowed(shadow, value_or(rows.x, row, nan), value_or(rows.y, row, nan)):
                return True
    return False


def _largest(partials: Partials, first: int, stop: int) -> int:
    """Returns the partial that recorded most of the event, among those that are not rejected."""
    largest = first
    most = -1.0
    for at in range(first, stop):
        p = float(partials.partiality[at])
        p = p if partials.rejection[at] == KEPT else -1.0
        largest = at if p > most else largest
        most = p if p > most else most
    return largest


def profile_share(intensity: float, variance: float, crossover: float) -> float:
    """For kernels: returns the weight of the profile-fitted intensity, which is ½ at `crossover` σ.

    Profile fitting is more precise for weak spots, and summation is less biased for strong ones.
    """
    if intensity <= 0.0 or variance <= 0.0:
        return 1.0
    strength = intensity * intensity / (variance * crossover * crossover)
    return 1.0 / (1.0 + strength * strength * strength)


def event_profile_share(
    rows: InputRows, order: I32, first: int, stop: int, blend_strength: float
) -> float:
    if rows.profile_intensity.size == 0 or blend_strength == 0.0:
        return 0.0
    counts = 0.0
    variance = 0.0
    for at in range(first, stop):
        value, sigma = blended(rows, int(order[at]), 0.5)
        if isfinite(value + sigma):
            counts += value
            variance += sigma * sigma
    return profile_share(counts, variance, blend_strength)


def blended(rows: InputRows, row: int, profile_share: float) -> tuple[float, float]:
    """For kernels: returns a row's intensity and σ, with this weight for the profile fit."""
    summed = float(rows.intensity[row])
    summed_sigma = float(rows.sigma[row])
    fitted = value_or(rows.profile_intensity, row, nan)
    fitted_sigma = value_or(rows.profile_sigma, row, nan)
    if not (isfinite(fitted + fitted_sigma) and fitted_sigma > 0.0):
        return summed, summed_sigma
    if not (isfinite(summed + summed_sigma) and summed_sigma > 0.0):
        return fitted, fitted_sigma
    # Both come from the same photons, so their errors add linearly.
    return (
        summed + profile_share * (fitted - summed),
        summed_sigma + profile_share * (fitted_sigma - summed_sigma),
    )
