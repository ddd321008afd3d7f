"""What each row has measured: the choice of its intensity, and whether it can be used.

Where a file has both kinds of intensity, the profile fit gets the weight 1 / (1 + (s / s₀)⁶) in an
event with I/σ = s, and the sum the rest.
"""

from math import inf, isfinite, nan

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel, value_or
from jfmerge.merging.rejection_codes import INVALID, KEPT, REJECTED_BY_INTEGRATOR
from jfmerge.records.arrays import F32, I32, U8
from jfmerge.records.rows import REJECTED
from jfmerge.scaling.events import EventOrder, InputRows, Measurements, row_flags

# The I/σ at which an event takes half of each kind of intensity. For `auto` it is only a start.
_BLEND_STRENGTH = {"auto": 30.0, "profile": inf, "sum": 0.0}
# The square of an intensity must fit single precision.
_MAX_INTENSITY = 1e16
# Far beyond any sum of rough partialities. A full's variance is divided by its square.
_MAX_PARTIALITY = 1e3


def row_faults(device: Device, rows: InputRows, measured: Measurements) -> U8:
    """Returns each row's own rejection code, whatever its frame and its event."""
    faults = device.empty(len(rows.frame), np.uint8)
    _find_faults(device, len(faults), rows, measured, faults)
    return faults


@ItemKernel
def _find_faults(row: int, rows: InputRows, measured: Measurements, faults: U8) -> None:
    counts = float(measured.counts[row])
    sigma = float(measured.sigma[row])
    correction = value_or(rows.correction, row, 1.0)
    partiality = value_or(rows.partiality, row, 1.0)
    # No counts on no background is a measurement too, and dropping it would bias weak data.
    empty = (counts == 0.0) & (value_or(rows.background_variance, row, nan) == 0.0)
    sound = (sigma > 0.0) | ((sigma == 0.0) & empty)
    # These are bitwise, so that a CPU tests several rows at once.
    sound = sound & (
        (abs(counts) + sigma) * (correction if correction > 1.0 else 1.0) < _MAX_INTENSITY
    )
    sound = sound & (correction > 0.0) & (partiality >= 0.0) & (partiality < _MAX_PARTIALITY)
    fault = KEPT if sound else INVALID
    faults[row] = REJECTED_BY_INTEGRATOR if (row_flags(rows, row) & REJECTED) != 0 else fault


def choose_intensities(
    device: Device, rows: InputRows, order: EventOrder, choice: str
) -> tuple[Measurements, F32]:
    """Returns the measurements, and the weight of the profile fit in each event."""
    count, events = len(rows.frame), len(order.starts) - 1
    none, share = device.empty(0, np.float32), device.zeros(events, np.float32)
    measured = Measurements(
        rows.intensity, rows.sigma, rows.background_variance, rows.background, rows.correction, none
    )
    if len(rows.profile_intensity) > 0:
        measured = measured._replace(
            counts=device.empty(count, np.float32),
            sigma=device.empty(count, np.float32),
            profile_excess=device.empty(count, np.float32) if choice == "auto" else none,
        )
        _blend_events(device, events, rows, order, _BLEND_STRENGTH[choice], measured, share)
    return measured, share


@ItemKernel
def _blend_events(
    event: int,
    rows: InputRows,
    order: EventOrder,
    blend_strength: float,
    measured: Measurements,
    shares: F32,
) -> None:
    first = int(order.starts[event])
    stop = int(order.starts[event + 1])
    share = event_profile_share(rows, order.rows, first, stop, blend_strength)
    shares[event] = share
    for at in range(first, stop):
        row = int(order.rows[at])
        counts, sigma = blended(rows, row, share)
        measured.counts[row] = counts
        measured.sigma[row] = sigma
        if measured.profile_excess.size > 0:
            measured.profile_excess[row] = blended(rows, row, 1.0)[0] - blended(rows, row, 0.0)[0]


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
    if blend_strength == 0.0:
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
