"""Photon counting and summation integration, one partial at a time."""

import numpy as np

from jfmerge.records.arrays import F64, Mask
from jfmerge.records.rows import OVERLOADED, Rows
from jfmerge.simulation.randomness import stream
from jfmerge.simulation.settings import Settings

_SMALLEST_ZINGER = 200.0
_ZINGER_DECADES = 2.0


class Counter:
    """Counts a spot's pixels and a ring around them, and subtracts the background."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._spot_noise = stream(settings.seed, "spot counts")
        self._ring_noise = stream(settings.seed, "ring counts")
        self._zingers = stream(settings.seed, "zingers")

    def integrate(self, signal: F64, under_spot: F64, around_spot: F64) -> tuple[Rows, Mask]:
        """The measured columns for these expected counts, and the rows that a zinger hit."""
        settings = self._settings
        spot = signal + settings.spot_pixels * under_spot
        ring = settings.ring_pixels * around_spot
        if settings.poisson_noise:
            spot = self._spot_noise.poisson(spot).astype(np.float64)
            ring = self._ring_noise.poisson(ring).astype(np.float64)

        hit = self._zingers.random(len(spot)) < settings.zingers
        decades = self._zingers.uniform(0, _ZINGER_DECADES, np.count_nonzero(hit))
        spot[hit] += np.rint(_SMALLEST_ZINGER * 10**decades)
        limit = settings.overload or np.inf
        flags = np.where(spot >= limit, OVERLOADED, 0).astype(np.uint8)
        spot = np.minimum(spot, limit)

        share = settings.spot_pixels / settings.ring_pixels
        # An empty ring counts as one photon, or an empty spot would claim a sigma of 0.
        ring_variance = np.maximum(ring, 1)
        measured = {
            "intensity": spot - share * ring,
            "sigma": np.sqrt(spot + share**2 * ring_variance),
            "background": ring / settings.ring_pixels,
            "background_variance": share * ring + share**2 * ring_variance,
            "flags": flags,
        }
        return measured, hit
