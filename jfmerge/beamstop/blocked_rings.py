"""Rings so far behind the stop that they have no level of their own."""

import numpy as np

from jfmerge.records.arrays import F64

_DARK = 0.35
_RECOVERED = 0.93
_SAMPLES = 9


def stop_radius(level: F64, exposure: F64) -> int:
    """The first ring that is lit again beyond the outermost blocked one; 0 if none is blocked.

    A ring is blocked if it is dark against those just outside it. Nearness matters: the solvent
    ring may be several times as bright as the middle of a frame that has no stop.
    """
    rings = np.arange(len(level) // 2)
    outside = np.linspace(1.1 * rings + 5, 1.4 * rings + 30, _SAMPLES, axis=1).astype(int)
    outside = np.minimum(outside, len(level) - 1)
    reference = np.median(level[outside], axis=1)
    # Deep inside, a ring's own pixels may all lie in a gap or a leak.
    blocked = np.flatnonzero((level[rings] < _DARK * reference) & (exposure[rings] > 0))
    if len(blocked) == 0:
        return 0
    last = blocked[-1]
    beyond = np.arange(last, outside[last, -1] + 1)
    wanted = _RECOVERED * reference[np.minimum(beyond, rings[-1])]
    recovered = beyond[level[beyond] >= wanted]
    return int(recovered[0] if len(recovered) else beyond[-1])
