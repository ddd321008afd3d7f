"""Radiation damage, from the rise of the relative B through each sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import expm1

import numpy as np

from jfmerge.records.arrays import F64, Mask

_LEAST_FRAMES = 3
# Å². It is lowered where a smaller rise already takes most of the outer shell's intensity, and
# raised at low resolution, where it takes too little to matter or to be measured.
_HARMFUL_RISE = 5.0
_LEAST_LOG_LOSS, _MOST_LOG_LOSS = 0.3, 1.5


@dataclass(frozen=True, kw_only=True)
class Damage:
    found: bool
    b_rise: float
    """Å² from the first frame to the last, in the sweep where it is greatest."""
    sweep: int
    """That sweep, counted from 1."""
    loss: float
    """The share of the intensity at the resolution limit that this rise takes."""
    damaged_sweeps: list[int]


def find_damage(b: F64, used: Mask, offsets: Sequence[int], d_min: float) -> Damage:
    """`b` and `used` are by frame, and `offsets` are where the sweeps begin and the last ends."""
    rises = np.array([_rise(b[start:stop], used[start:stop]) for start, stop in pairwise(offsets)])
    per_log_loss = 2 * d_min**2
    limit = np.clip(_HARMFUL_RISE, _LEAST_LOG_LOSS * per_log_loss, _MOST_LOG_LOSS * per_log_loss)
    worst = float(rises.max())
    return Damage(
        found=bool(worst > limit),
        b_rise=worst,
        sweep=int(rises.argmax()) + 1,
        loss=-expm1(-max(worst, 0) / per_log_loss),
        damaged_sweeps=(np.flatnonzero(rises > limit) + 1).tolist(),
    )


def _rise(b: F64, used: Mask) -> float:
    """Of a straight line, since the ends of a spline are its least certain part."""
    frames = np.flatnonzero(used)
    if len(frames) < _LEAST_FRAMES:
        return 0.0
    centred = frames - frames.mean()
    return float(centred @ b[frames] / (centred @ centred) * np.ptp(frames))
