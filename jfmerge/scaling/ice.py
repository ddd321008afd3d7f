"""Which powder rings of hexagonal ice show in the data."""

from math import isfinite, sqrt

import numpy as np

from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.records.arrays import F64, I32, Mask
from jfmerge.scaling.fates import KEPT
from jfmerge.scaling.partials import EventBlock, Events, Partials

ICE_SPACINGS = np.array(
    [3.897, 3.669, 3.441, 2.671, 2.249, 2.072, 1.948, 1.918, 1.883, 1.721, 1.524]
)
"""Å."""

# In 1/Å. A ring is compared with flanks that reach three times as far.
_HALF_WIDTH = 0.003
_SIGNIFICANCE = 5.0
_LEAST_SIGMA_EXCESS = 0.08
_LEAST_AMPLITUDE_EXCESS = 0.3
_LEAST_EVENTS = 30


def ice_sums(block: EventBlock) -> F64:
    """(terms, rings, 2): on each ring, then on its flanks."""
    device, events = block.device, block.events
    zones = device.empty(len(events.largest), np.int32)
    _zones(device, len(zones), events, block.partials, device.upload(1 / ICE_SPACINGS), zones)
    grouping = device.group_by(zones, 2 * len(ICE_SPACINGS))
    return _ice_terms(grouping, events.largest, block.partials).reshape(-1, len(ICE_SPACINGS), 2)


def find_ice_rings(sums: F64) -> Mask:
    """A smooth ring raises the background; a spotty one raises the intensities."""
    return _stands_out(sums[:3], _LEAST_SIGMA_EXCESS) | _stands_out(
        sums[3:], _LEAST_AMPLITUDE_EXCESS
    )


def ring_distance(rings: F64, inverse_d2: float) -> tuple[int, float]:
    """For kernels: the nearest of these rings in 1/Å, and how far away it is in half widths."""
    radius = sqrt(inverse_d2)
    nearest = -1
    distance = 1e9
    for ring in range(rings.size):
        if abs(rings[ring] - radius) < distance:
            nearest = ring
            distance = abs(rings[ring] - radius)
    return nearest, distance / _HALF_WIDTH


def _stands_out(moments: F64, least_excess: float) -> Mask:
    count = np.where(moments[0] >= _LEAST_EVENTS, moments[0], np.nan)
    mean = moments[1] / count
    variance = np.maximum(moments[2] / count - mean**2, 0) / count
    chance = _SIGNIFICANCE * np.sqrt(variance.sum(axis=1))
    return mean[:, 0] - mean[:, 1] > np.maximum(chance, least_excess * mean[:, 1])


@ItemKernel
def _zones(event: int, events: Events, partials: Partials, rings: F64, zones: I32) -> None:
    ring, distance = ring_distance(rings, float(events.inverse_d2[event]))
    at = int(events.largest[event])
    usable = partials.fate[at] == KEPT and partials.partiality[at] > 0.0
    zones[event] = -1
    if usable and partials.variance[at] > 0.0 and distance < 3.0:
        zones[event] = 2 * ring + (0 if distance < 1.0 else 1)


@SumKernel
def _ice_terms(
    event: int, largest: I32, partials: Partials
) -> tuple[float, float, float, float, float, float]:
    at = int(largest[event])
    counts = max(float(partials.counts[at]), 0.0)
    # The background where the file gives it. Otherwise only the σ of a weak spot can tell of it.
    noise = float(partials.background[at])
    telling = 1.0
    if not isfinite(noise):
        noise = float(partials.variance[at])
        telling = 1.0 if counts * counts < 9.0 * noise else 0.0
    noise = telling * max(noise, 0.0)
    full = counts * partials.correction[at] / partials.partiality[at]
    return telling, sqrt(noise), noise, 1.0, sqrt(full), full
