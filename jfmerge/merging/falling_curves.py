"""Curves through figures that fall with resolution, and where they cross a threshold."""

from math import inf, log

import numpy as np

from jfmerge.merging.thin_shells import running_median, without_spikes
from jfmerge.records.arrays import F64, I64

# How far CC½ strays from any smooth curve, however many reflections a shell has.
_CURVE_ERROR = 0.03
# Beyond so many errors a shell is taken for ice, and loses its say.
_ROBUST_ERRORS = 2.5
_GRID = np.linspace(-1, 1, 11)
_ZOOMS = 5


def fit_cc_half(x: F64, cc: F64, count: I64, threshold: float) -> tuple[F64, float]:
    """The curve top / (1 + exp((x − middle) / width)) at x = 1/d², and where it crosses.

    It is the tanh of Evans and Murshudov, Acta Cryst. D69 (2013) 1204. The loss is Cauchy's, which
    has several minima, so the search is on a shrinking grid.
    """
    # The error at the threshold serves all shells: those near 1 must not decide the fit.
    precision = 1 / ((1 - threshold**2) ** 2 / count + _CURVE_ERROR**2) / _ROBUST_ERRORS**2
    # The top is a linear fit, which a dip would pull down.
    filled = np.maximum(cc, running_median(cc, 2))
    span, weighted_cc = x[-1], filled * precision
    middle, log_width, middle_reach, width_reach = span, log(span / 10), span, log(8)
    for _ in range(_ZOOMS):
        middles = (middle + middle_reach * _GRID)[:, None, None]
        log_widths = (log_width + width_reach * _GRID)[:, None]
        shapes = 0.5 - 0.5 * np.tanh((x - middles) / (2 * np.exp(log_widths)))
        tops = (shapes @ weighted_cc / ((shapes * shapes) @ precision + 1e-300)).clip(0, 1)
        loss = np.log(1 + (cc - tops[..., None] * shapes) ** 2 * precision).sum(axis=2)
        i, j = np.unravel_index(loss.argmin(), loss.shape)
        middle, log_width = float(middles[i, 0, 0]), float(log_widths[j, 0])
        top, fitted = float(tops[i, j]), tops[i, j] * shapes[i, j]
        middle_reach, width_reach = middle_reach / 4, width_reach / 3
    if top <= threshold:
        return fitted, -inf
    return fitted, middle + np.exp(log_width) * log(top / threshold - 1)


def fit_falling(x: F64, values: F64, threshold: float) -> tuple[F64, float]:
    """The nearest curve that never rises, and where it crosses; infinite outside the shells."""
    # On this scale strong shells fall linearly, and weak ones may be negative.
    fitted = _never_rising(without_spikes(np.arcsinh(values)))
    crossing = np.interp(-np.arcsinh(threshold), -fitted, x, left=-inf, right=inf)
    return np.sinh(fitted), float(crossing)


def _never_rising(values: F64) -> F64:
    """Isotonic regression by its min-max formula; SciPy's would cost the import of `optimize`."""
    sums, at = np.append(0, np.cumsum(values)), np.arange(len(values))
    length = at - at[:, None] + 1
    means = np.where(length > 0, (sums[1:] - sums[:-1, None]) / np.maximum(length, 1), -inf)
    highest_from = np.maximum.accumulate(means[:, ::-1], axis=1)[:, ::-1]
    return np.where(length > 0, highest_from, inf).min(axis=0)
