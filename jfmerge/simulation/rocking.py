"""How an event's intensity spreads over frames: in truth, and as the integrator believes."""

import numpy as np
from scipy.special import ndtr

from jfmerge.records.arrays import F64, I32
from jfmerge.simulation.events import Events
from jfmerge.simulation.randomness import factors_about_one, stream
from jfmerge.simulation.settings import Settings

_TAIL_WIDTH = 2.0


class RockingCurves:
    """`delta_phi` is the predicted Bragg angle minus the middle of the frame, in degrees."""

    def __init__(self, settings: Settings, events: Events) -> None:
        random = stream(settings.seed, "rocking")
        width = settings.mosaicity / events.zeta
        self._settings = settings
        self._shift = settings.bragg_angle_error * width * random.standard_normal(len(events))
        self._true_width = width * factors_about_one(random, settings.width_error, len(events))
        self._reported_width = settings.reported_mosaicity / events.zeta

    def reported_partiality(self, event: I32, delta_phi: F64) -> F64:
        return self._on_frame(delta_phi, self._reported_width[event])

    def true_partiality(self, event: I32, delta_phi: F64) -> F64:
        offset, width = delta_phi + self._shift[event], self._true_width[event]
        tails = self._settings.rocking_tails
        core = self._on_frame(offset, width)
        return (1 - tails) * core + tails * self._on_frame(offset, _TAIL_WIDTH * width)

    def _on_frame(self, offset: F64, width: F64) -> F64:
        half = self._settings.oscillation / 2
        # On the curve's lower side the difference keeps its precision.
        below = -np.abs(offset)
        return ndtr((below + half) / width) - ndtr((below - half) / width)
