"""Amplitudes from intensities that may be negative.

French and Wilson, Acta Cryst. A34 (1978) 517. In units of √σ, the posterior mean and standard
deviation of F depend on one number, h = I/σ − σ/Σ, or I/σ − σ/2Σ for a centric reflection.
"""

from functools import cache

import numpy as np

from jfmerge.records.arrays import F64, Mask

# The table runs over asinh h. Beyond it both moments are powers of h, and so straight in logarithm.
_EDGE = 8.0
_POINTS = 1601
_NODES = 32
# The posterior is integrated out to where it has fallen by exp(−_REACH² / 2).
_REACH = 7.0


def amplitudes(intensity: F64, sigma: F64, expected: F64, centric: Mask) -> tuple[F64, F64]:
    """F and its σ under a Wilson prior of mean `expected`. NaN stays NaN."""
    h = intensity / sigma - sigma / (expected * (1.0 + centric))
    position = (np.arcsinh(h) + _EDGE) * ((_POINTS - 1) / (2 * _EDGE))
    # fmax turns NaN into a valid row.
    row = np.fmin(np.fmax(position, 0), _POINTS - 2).astype(np.int64)
    part, unit = position - row, np.sqrt(sigma)
    row += _POINTS * centric
    mean, deviation = (
        unit * np.exp(values[row] + part * np.diff(values)[row]) for values in _log_moments()
    )
    return mean, deviation


@cache
def _log_moments() -> tuple[F64, F64]:
    """Of the mean and the standard deviation: acentric, then centric."""
    h = np.sinh(np.linspace(-_EDGE, _EDGE, _POINTS))[:, None]
    low = np.sqrt(np.maximum(h - _REACH, 0))
    high = np.sqrt(h + np.hypot(np.minimum(h, 0), _REACH))
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    # In F, where the centric posterior has no pole.
    f = low + (high - low) * (nodes + 1) / 2
    centric = weights * np.exp((np.minimum(h, 0) ** 2 - (f * f - h) ** 2) / 2)
    posterior, f = np.concatenate([f * centric, centric]), np.concatenate([f, f])
    mean = np.average(f, axis=1, weights=posterior)
    variance = np.average((f - mean[:, None]) ** 2, axis=1, weights=posterior)
    return np.log(mean), np.log(variance) / 2
