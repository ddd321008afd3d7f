"""Finding the powder rings of hexagonal ice in the data.

A ring is present if the background or the intensity of the reflections on it exceeds that on its
flanks by five standard errors.
"""

from collections.abc import Sequence
from math import isfinite, nan, sqrt

import numpy as np

from jfmerge.compute.kernel import SumKernel, value_or
from jfmerge.merging.ice_spots import ICE_SPACINGS
from jfmerge.records.arrays import F64, I32, Mask
from jfmerge.scaling.counting_noise import variance_of
from jfmerge.scaling.events import EventBlock, Events, Measurements, Partials
from jfmerge.symmetry.indices import hash_index

# In 1/Å. A ring is compared with flanks that reach three times as far.
_HALF_WIDTH = 0.003
_SIGNIFICANCE = 5.0
_MIN_SIGMA_EXCESS = 0.08
_MIN_AMPLITUDE_EXCESS = 0.3
_MIN_EVENTS = 30
# Equivalents share one intensity, so they are not independent samples. They go into one bin by the
# hash of their index, and the error of a mean comes from the scatter between the bins.
_HASH_BINS = 32


def ice_sums(block: EventBlock, zones: I32) -> F64:
    """Returns the sums for `find_ice_rings` on the device, given each event's `ice_zone`."""
    grouping = block.device.group_by(zones, len(ICE_SPACINGS) * 2 * _HASH_BINS)
    return _ice_terms.on_device(grouping, block.events.largest, block.partials, block.measured)


def find_ice_rings(sums: F64) -> Mask:
    """Marks the rings that are present. Smooth ones raise the background, and spotty ones I."""
    sums = np.moveaxis(sums.reshape(len(ICE_SPACINGS), 2, _HASH_BINS, 4), 3, 0)
    return _stands_out(sums[:2], _MIN_SIGMA_EXCESS) | _stands_out(sums[2:], _MIN_AMPLITUDE_EXCESS)


def ring_distance(rings: F64, inverse_d2: float) -> tuple[int, float]:
    """For kernels: returns the nearest of rising radii (1/Å), and its distance in half widths."""
    if rings.size == 0:
        return -1, 1e9
    radius = sqrt(inverse_d2)
    nearest = 0
    for ring in range(1, rings.size):
        nearest += 1 if radius + radius > rings[ring - 1] + rings[ring] else 0
    return nearest, abs(rings[nearest] - radius) / _HALF_WIDTH


def on_rings(d: F64, rings: Sequence[float]) -> Mask:
    """Marks the resolutions that lie on one of the rings. Both are in Å."""
    return (np.abs(np.subtract.outer(1 / d, 1 / np.array(rings))) < _HALF_WIDTH).any(axis=1)


def _stands_out(sums: F64, min_excess: float) -> Mask:
    counts, totals = sums
    count = counts.sum(axis=2)
    count = np.where((count >= _MIN_EVENTS) & (counts.max(axis=2) < count), count, np.nan)
    mean = totals.sum(axis=2) / count
    bins = 1 / ((counts / count[..., None]) ** 2).sum(axis=2)
    squares = ((totals - mean[..., None] * counts) ** 2).sum(axis=2)
    variance = squares / count**2 * bins / (bins - 1)
    # Student's quantile to first order, since a few bins can agree by chance.
    quantile = _SIGNIFICANCE * (1 + (_SIGNIFICANCE**2 + 1) / (4 * (bins - 1).sum(axis=1)))
    chance = quantile * np.sqrt(variance.sum(axis=1))
    return mean[:, 0] - mean[:, 1] > np.maximum(chance, min_excess * mean[:, 1])


def ice_zone(events: Events, event: int, rings: F64) -> int:
    """For kernels: returns a kept event's hash bin on a ring or on its flanks, or else −1."""
    ring, distance = ring_distance(rings, float(events.inverse_d2[event]))
    if distance >= 3.0:
        return -1
    zone = 2 * ring + (0 if distance < 1.0 else 1)
    return zone * _HASH_BINS + hash_index(int(events.unique_key[event])) % _HASH_BINS


@SumKernel
def _ice_terms(
    event: int, largest: I32, partials: Partials, measured: Measurements
) -> tuple[float, float, float, float]:
    at = int(largest[event])
    row = int(partials.row[at])
    if partials.partiality[at] == 0.0 or measured.sigma[row] == 0.0:
        return 0.0, 0.0, 0.0, 0.0
    counts = max(float(measured.counts[row]), 0.0)
    # The background where the file gives it. Otherwise only the σ of a weak spot can tell of it.
    noise = value_or(measured.background, row, nan)
    informative = 1.0
    if not isfinite(noise):
        noise = variance_of(measured, row)
        informative = 1.0 if counts * counts < 9.0 * noise else 0.0
    noise = informative * max(noise, 0.0)
    full = counts * value_or(measured.correction, row, 1.0) / partials.partiality[at]
    return informative, sqrt(noise), 1.0, sqrt(full)
