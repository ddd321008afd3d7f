"""The beam's flux and the crystal's volume in the beam, frame by frame."""

import numpy as np

from jfmerge.records.arrays import F64
from jfmerge.simulation.randomness import factors_about_one, stream
from jfmerge.simulation.settings import Settings

# Degrees. The crystal's outline and its miscentring repeat with the turn; slow drifts do not.
_PERIODS = np.array([360.0, 180.0, 77.0, 31.0])
_AMPLITUDES = np.array([0.7, 1.0, 0.35, 0.15])


def incident_flux(settings: Settings) -> F64:
    """(frames,) the factor on both the spots and the background."""
    random = stream(settings.seed, "flux")
    flux = factors_about_one(random, settings.scale_jitter, settings.frames)
    for frame, factor in settings.weak_frames.items():
        flux[frame] *= factor
    return flux


def illuminated_volume(settings: Settings) -> F64:
    """(frames,) the factor on the spots alone."""
    phases = stream(settings.seed, "volume").random(len(_PERIODS))
    angle = settings.start_angle + (np.arange(settings.frames) + 0.5) * settings.oscillation
    waves = _AMPLITUDES * np.cos(2 * np.pi * (angle[:, None] / _PERIODS + phases))
    volume = np.exp(settings.scale_drift * waves.sum(axis=1) / np.sqrt((_AMPLITUDES**2).sum() / 2))
    for first, last in settings.dead_frames:
        volume[first : last + 1] = 0
    return volume
