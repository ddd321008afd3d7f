"""A flat detector, square to the beam, and its uneven response."""

from dataclasses import dataclass

import numpy as np

from jfmerge.records.arrays import F64, Mask
from jfmerge.simulation.randomness import stream
from jfmerge.simulation.settings import Settings

MODULES = (8, 4)
"""(slow, fast)"""
_WAVES = 6


@dataclass(frozen=True)
class Detector:
    """The beam travels along −z; fast runs along +x and slow along −y."""

    shape: tuple[int, int]
    """(slow, fast) pixels."""
    pixel_size: float
    distance: float
    """Millimetres."""
    beam_centre: tuple[float, float]
    """(fast, slow) pixels."""

    def project(self, directions: F64) -> tuple[F64, F64]:
        """Fast and slow pixels of (n, 3) rays; NaN for a ray that leads away from the plane."""
        forward = np.where(directions[:, 2] < 0, -directions[:, 2], np.nan)
        pixels = self.distance / self.pixel_size / forward
        fast, slow = self.beam_centre
        return fast + directions[:, 0] * pixels, slow - directions[:, 1] * pixels

    def holds(self, x: F64, y: F64, margin: float = 0.0) -> Mask:
        slow, fast = self.shape
        return (x >= margin) & (x < fast - margin) & (y >= margin) & (y < slow - margin)


def place_detector(settings: Settings) -> Detector:
    slow, fast = settings.detector_shape
    distance = settings.detector_distance
    if distance is None:
        distance = min(slow, fast) / 2 * settings.pixel_size / float(np.tan(settings.max_two_theta))
    return Detector((slow, fast), settings.pixel_size, distance, (fast / 2, slow / 2))


def detector_response(settings: Settings, x: F64, y: F64) -> F64:
    """The factor on the counts at each position."""
    random = stream(settings.detector_seed, "detector")
    down, across = y / settings.detector_shape[0], x / settings.detector_shape[1]

    gains = random.standard_normal(MODULES)
    gains = (gains - gains.mean()) / gains.std()
    module = gains[(down * MODULES[0]).astype(int), (across * MODULES[1]).astype(int)]

    cycles = random.uniform(-1.5, 1.5, (_WAVES, 2))
    phases = random.random(_WAVES)

    def waves(down: F64, across: F64) -> F64:
        total = np.zeros(down.shape)
        for (slow, fast), phase in zip(cycles, phases, strict=True):
            total += np.cos(2 * np.pi * (slow * down + fast * across + phase))
        return total

    # Sized over the whole face, so that every sweep meets the same detector.
    face = waves(*(np.indices((32, 32)) + 0.5) / 32)
    smooth = (waves(down, across) - face.mean()) / face.std()
    return np.exp(settings.module_response * module + settings.smooth_response * smooth)
