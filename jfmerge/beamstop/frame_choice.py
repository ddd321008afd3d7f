"""Which frames to project."""

import math

import numpy as np

from jfmerge.records.detector import FrameSource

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


def frames_needed(source: FrameSource) -> int:
    """From the weaker of two frames, since a flux that falls must not leave too few counts."""
    rate = min(_background(source, index) for index in spread_over(source.count, 2))
    needed = WANTED_COUNTS / max(rate, WANTED_COUNTS / MOST_BY_DEFAULT)
    return max(math.ceil(needed), FEWEST_FRAMES)


def _background(source: FrameSource, index: int) -> float:
    """Counts per pixel: a median of means, which neither spots nor sparse counts upset."""
    frame = source.read(index).reshape(-1)
    sample = frame[:: frame.size // _SAMPLES | 1].astype(np.int64)
    sample = sample[(sample >= 0) & (sample < source.detector.saturation)]
    if len(sample) < _SAMPLE_GROUPS:
        return 0.0
    sample = np.minimum(sample, np.quantile(sample, 0.99) + 2)
    return float(np.median([group.mean() for group in np.array_split(sample, _SAMPLE_GROUPS)]))
