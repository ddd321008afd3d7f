"""Rings so far behind the stop that they have no level of their own."""

import numpy as np

from jfmerge.records.arrays import F64

_DARK = 0.5
# From 8 Å on, the solvent ring makes the rings inside it look dark.
_SOLVENT_FROM = 0.125
_DARK_IN_SOLVENT = 0.12
_SOLVENT_FLANK = 0.16
_RECOVERED = 0.93
_SAMPLES = 9
_AHEAD = np.arange(4, 21, 2)
_SLOW_RISE = 0.8


def stop_radius(level: F64, exposure: F64, inverse_d: F64) -> int:
    """The first ring that is lit again beyond the outermost blocked one; 0 if none is blocked.

    A ring is blocked if it is dark against those just outside it.
    """
    rings = np.arange(len(level) // 2)
    low_angle = inverse_d[rings] < _SOLVENT_FROM
    nearest, furthest = 1.1 * rings + 5, 1.4 * rings + 30
    flank = np.maximum(np.searchsorted(inverse_d, _SOLVENT_FLANK), nearest + 10)
    furthest = np.where(low_angle, np.minimum(furthest, flank), furthest)
    outside = np.linspace(nearest, furthest, _SAMPLES, axis=1).astype(int)
    outside = np.minimum(outside, len(level) - 1)
    reference = np.median(level[outside], axis=1)
    dark = np.where(low_angle, _DARK, _DARK_IN_SOLVENT)
    # Deep inside, a ring's own pixels may all lie in a gap or a leak.
    blocked = np.flatnonzero((level[rings] < dark * reference) & (exposure[rings] > 0))
    if len(blocked) == 0:
        return 0
    last = blocked[-1]
    beyond = np.arange(last, outside[last, -1] + 1)
    caught_up = level[beyond] >= _RECOVERED * reference[np.minimum(beyond, rings[-1])]
    # On the flank of the solvent ring the level never catches up, but it rises slowly.
    ahead = level[np.minimum(beyond[:, None] + _AHEAD, len(level) - 1)]
    slowed = np.flatnonzero(level[beyond] >= _SLOW_RISE * np.median(ahead, axis=1))
    ends = [*np.flatnonzero(caught_up)[:1], *(slowed[:1] + _AHEAD[0]), len(beyond) - 1]
    return int(beyond[min(ends)])
