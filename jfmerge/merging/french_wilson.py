"""French–Wilson amplitudes from intensities that may be negative.

F is the posterior mean of √J, given a measurement I ~ N(J, σ²) and Wilson's distribution of J with
the mean Σ (`wilson_prior.py`). In units of √σ, the mean and the standard deviation of F depend on
one number: h = I/σ − σ/Σ, or I/σ − σ/2Σ for a centric reflection. French and Wilson, Acta Cryst.
A34 (1978) 517.

With r = √(h² + 4), they go as √((r + h) / 2) and as 1/√r towards both ends of h. A table over
h / r, from −1 to 1, holds the smooth factors that remain.
"""

from functools import cache
from math import isfinite, nan, sqrt

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F64, U8, Mask

_POINTS = 513
_NODES = 32
# The posterior is integrated out to where it has fallen by exp(−_REACH² / 2).
_REACH = 7.0


def amplitudes(
    device: Device, intensity: F64, sigma: F64, expected: F64, centric: Mask
) -> tuple[F64, F64]:
    """Returns F and σ(F) for each reflection, under a Wilson prior with the mean `expected`.

    All arrays are in host memory. A NaN intensity gives NaN.
    """
    value, error, prior = (device.upload(x.astype(float)) for x in (intensity, sigma, expected))
    given = value, error, prior, device.upload(centric.astype(np.uint8))
    mean, deviation = (device.empty(len(intensity), np.float64) for _ in range(2))
    _amplitudes(device, len(mean), device.upload(moment_table()), *given, mean, deviation)
    return device.download(mean), device.download(deviation)


@ItemKernel
def _amplitudes(
    u: int, table: F64, value: F64, sigma: F64, expected: F64, centric: U8, mean: F64, error: F64
) -> None:
    f, sigma_f = amplitude(table, value[u], sigma[u], expected[u], int(centric[u]))
    mean[u] = f
    error[u] = sigma_f


def amplitude(
    table: F64, intensity: float, sigma: float, expected: float, centric: int
) -> tuple[float, float]:
    """For kernels: returns F and σ(F). `table` is `moment_table()`, and `centric` is 0 or 1."""
    h = intensity / sigma - sigma / (expected * (1 + centric))
    mean, deviation = nan, nan
    if isfinite(h * h):
        r = sqrt(h * h + 4.0)
        per_r = 1.0 / r
        position = (h * per_r + 1.0) * (0.5 * (_POINTS - 1))
        row = min(int(position), _POINTS - 2)
        at, part = 2 * (row + _POINTS * centric), position - row
        # The second form is the same number, without the cancellation.
        square = 0.5 * (r + h) if h > 0.0 else 2.0 / (r - h)
        mean = sqrt(sigma * square) * (table[at] + part * (table[at + 2] - table[at]))
        deviation = sqrt(sigma * per_r) * (table[at + 1] + part * (table[at + 3] - table[at + 1]))
    return mean, deviation


@cache
def moment_table() -> F64:
    """Returns (2, points, 2): for acentric and centric reflections, the factors of F and σ(F)."""
    t = np.linspace(-1, 1, _POINTS).clip(-1 + 1e-7, 1 - 1e-7)[:, None]
    r = 2 / np.sqrt(1 - t * t)
    h = t * r
    low = np.sqrt(np.maximum(h - _REACH, 0))
    high = np.sqrt(h + np.hypot(np.minimum(h, 0), _REACH))
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    # In F, where the centric posterior has no pole.
    f = low + (high - low) * (nodes + 1) / 2
    centric = weights * np.exp((np.minimum(h, 0) ** 2 - (f * f - h) ** 2) / 2)
    posterior = np.array([f * centric, centric])
    posterior /= posterior.sum(axis=2, keepdims=True)
    mean = (posterior * f).sum(axis=2, keepdims=True)
    variance = (posterior * (f - mean) ** 2).sum(axis=2, keepdims=True)
    return np.concatenate([mean / np.sqrt((r + h) / 2), np.sqrt(variance * r)], axis=2)
