"""A simulated sweep, and other views of the same photons."""

from dataclasses import dataclass, replace

import numpy as np

from jfmerge.records.arrays import F64
from jfmerge.records.reflections import Reflections
from jfmerge.records.rows import take_rows
from jfmerge.records.sweep import Recording
from jfmerge.simulation.detector import Detector
from jfmerge.simulation.settings import Settings
from jfmerge.simulation.truth import Truth


@dataclass(frozen=True, eq=False)
class Simulation:
    settings: Settings
    reflections: Reflections
    """Partials, in frame order."""
    truth: Truth
    detector: Detector
    predicted_angle: F64
    """(events,) the integrator's Bragg angles, in degrees."""

    def corrected(self) -> Reflections:
        """The partials for a merge that knows everything but the noise.

        Every systematic factor is in `correction` and the partialities are the true ones. Dead
        frames and the events that an outlier spoilt are left out.
        """
        spoilt = np.bincount(self.truth.event, self.truth.outlier)[self.truth.event] > 0
        live = (self.truth.systematic > 0) & ~spoilt
        rows = take_rows(self.reflections.rows, live)
        rows["correction"] = rows["correction"] / self.truth.systematic[live]
        rows["partiality"] = self.truth.partiality[live]
        return Reflections(replace(self.reflections.sweep, mosaicity=None), **rows)

    def summed_fulls(self) -> Reflections:
        """Plain sums of the partials; row i is event i. Events cut by the sweep's ends stay."""
        sweep, rows, event = self.reflections.sweep, self.reflections.rows, self.truth.event

        def total(values: np.ndarray) -> F64:
            return np.bincount(event, values).astype(np.float64, copy=False)

        any_row = np.empty(len(self.predicted_angle), np.int64)
        any_row[event] = np.arange(len(event))
        fulls = {name: rows[name][any_row] for name in (*"hkl", "correction", "zeta", "x", "y")}
        for name in ("intensity", "partiality", "background_variance"):
            fulls[name] = total(rows[name])
        fulls["sigma"] = np.sqrt(total(rows["sigma"].astype(np.float64) ** 2))
        fulls["background"] = total(rows["background"]) / np.bincount(event)

        flagged = np.flatnonzero(rows["flags"])
        fulls["flags"] = np.zeros(len(any_row), np.uint8)
        np.bitwise_or.at(fulls["flags"], event[flagged], rows["flags"][flagged])

        centre = (self.predicted_angle - sweep.start_angle) / sweep.oscillation
        fulls["frame"] = np.clip(np.floor(centre), 0, sweep.frames - 1)
        fulls["delta_phi"] = (centre - fulls["frame"] - 0.5) * sweep.oscillation
        return Reflections(replace(sweep, recording=Recording.FULLS), **fulls)
