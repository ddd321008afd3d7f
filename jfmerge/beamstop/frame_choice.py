"""Which frames to project, and what their readings are worth in photons."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.beamstop.response import FrameSample, measured_response, sample_of
from jfmerge.records.detector import Detector, FrameSource

WANTED_COUNTS = 30
"""Per pixel, which places the edge of a 60 % arm to a fraction of a pixel."""
FEWEST_FRAMES = 20
"""So that no one frame's spots or faults decide."""
MOST_BY_DEFAULT = 500

_SAMPLES = 1 << 17
_SAMPLE_GROUPS = 64


def spread_over(count: int, wanted: int) -> tuple[int, ...]:
    """The middle frames of `wanted` equal parts of a sweep, or all of them."""
    wanted = min(wanted, count)
    return tuple((2 * part + 1) * count // (2 * wanted) for part in range(wanted))


def probe_frames(source: FrameSource) -> tuple[Detector, int]:
    """From two frames: the detector with a checked gain and pedestal, and the frames it needs.

    The weaker frame decides their number, since a flux that falls must not leave too few counts.
    """
    samples, readings = zip(*(_probe(source, n) for n in spread_over(source.count, 2)), strict=True)
    detector = measured_response(samples, source.detector)
    rate = min(_background(each, detector) for each in readings)
    needed = WANTED_COUNTS / max(rate, WANTED_COUNTS / MOST_BY_DEFAULT)
    return detector, max(math.ceil(needed), FEWEST_FRAMES)


def _probe(source: FrameSource, index: int) -> tuple[FrameSample, NDArray[Any]]:
    frame, saturation = source.read(index), source.detector.saturation
    readings = frame.reshape(-1)[:: frame.size // _SAMPLES | 1]
    return sample_of(frame, source.detector), readings[(readings >= 0) & (readings < saturation)]


def _background(readings: NDArray[Any], detector: Detector) -> float:
    """Photons per pixel: a median of means, which neither spots nor sparse counts upset."""
    if len(readings) < _SAMPLE_GROUPS:
        return 0.0
    top = np.quantile(readings, 0.99) + 2 * detector.gain
    means = [np.minimum(group, top).mean() for group in np.array_split(readings, _SAMPLE_GROUPS)]
    return (float(np.median(means)) - detector.pedestal) / detector.gain
