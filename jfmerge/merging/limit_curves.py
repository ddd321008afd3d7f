"""The curves that are fitted to CC½ and to I/σ against resolution, and where they cross a limit."""

from math import exp, inf, log

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.thin_shells import running_median, without_spikes
from jfmerge.records.arrays import F64, I32

# How far CC½ strays from any smooth curve, however many reflections a shell has.
_CURVE_ERROR = 0.03
# A shell further from the curve than this many errors is taken for ice, and weighted down.
_ROBUST_ERRORS = 2.5
_REACH = 5
_ZOOMS = 5


def fit_cc_half(x: F64, cc: F64, count: I32, threshold: float) -> tuple[F64, float]:
    """Fits top / (1 + exp((x − middle) / width)) to CC½ at x = 1/d².

    Returns the curve at each x, and the x at which it crosses the threshold. This is the tanh of
    Evans and Murshudov, Acta Cryst. D69 (2013) 1204. Cauchy's loss lets it pass over ice rings but
    has several minima, so the search is on a shrinking grid.
    """
    # The error at the threshold serves all shells: those near 1 must not decide the fit.
    precision = 1 / ((1 - threshold**2) ** 2 / count + _CURVE_ERROR**2) / _ROBUST_ERRORS**2
    # The top is a linear fit, which a dip would pull down.
    weighted_cc = np.maximum(cc, running_median(cc, 2)) * precision
    best, (rise, shape) = np.array([0.0, 0.0, 1.0]), np.empty((2, len(x)))
    # It is small, serial work, so the host does it.
    _search_grids(get_device("cpu"), 1, x, cc, precision, weighted_cc, rise, shape, best)
    top, middle, width = best.tolist()
    fitted = top * (0.5 - 0.5 * np.tanh((x - middle) / (2 * width)))
    return fitted, middle + width * log(top / threshold - 1) if top > threshold else -inf


@ItemKernel
def _search_grids(
    _: int, x: F64, cc: F64, precision: F64, weighted_cc: F64, rise: F64, shape: F64, best: F64
) -> None:
    """Gives the top, the middle and the width. `rise` and `shape` are room for one curve."""
    span = float(x[x.size - 1])
    middle, width, middle_step, log_step = span, span / 10, span / _REACH, log(8.0) / _REACH
    for _zoom in range(_ZOOMS):
        least = inf
        for across in range(-_REACH, _REACH + 1):
            trial_width = width * exp(log_step * across)
            for n in range(x.size):
                rise[n] = exp((x[n] - middle) / trial_width)
            for along in range(-_REACH, _REACH + 1):
                moved = exp(-middle_step * along / trial_width)
                for n in range(x.size):
                    shape[n] = 1.0 / (1.0 + rise[n] * moved)
                top, loss = _top_and_loss(shape, cc, precision, weighted_cc)
                if loss < least:
                    least = loss
                    best[0] = top
                    best[1] = middle + middle_step * along
                    best[2] = trial_width
        middle, width = float(best[1]), float(best[2])
        middle_step, log_step = middle_step / 4, log_step / 3


def _top_and_loss(shape: F64, cc: F64, precision: F64, weighted_cc: F64) -> tuple[float, float]:
    """Returns the best top for a shape, and the exponential of Cauchy's loss."""
    above, below = 0.0, 1e-300
    for n in range(cc.size):
        above += shape[n] * weighted_cc[n]
        below += shape[n] * shape[n] * precision[n]
    top, loss = min(max(above / below, 0.0), 1.0), 1.0
    for n in range(cc.size):
        away = cc[n] - top * shape[n]
        loss *= 1.0 + away * away * precision[n]
    return top, loss


def fit_falling(x: F64, values: F64, threshold: float) -> tuple[F64, float]:
    """Returns the nearest curve that never rises, and the x at which it crosses the threshold.

    That x is infinite if the crossing lies outside the shells.
    """
    # On this scale strong shells fall linearly, and weak ones may be negative.
    fitted = _never_rising(without_spikes(np.arcsinh(values)))
    crossing = np.interp(-np.arcsinh(threshold), -fitted, x, left=-inf, right=inf)
    return np.sinh(fitted), float(crossing)


def _never_rising(values: F64) -> F64:
    """Returns the isotonic regression, by its min-max formula. SciPy's would cost the import of
    `optimize`.
    """
    sums, at = np.append(0, np.cumsum(values)), np.arange(len(values))
    length = at - at[:, None] + 1
    means = np.where(length > 0, (sums[1:] - sums[:-1, None]) / np.maximum(length, 1), -inf)
    highest_from = np.maximum.accumulate(means[:, ::-1], axis=1)[:, ::-1]
    return np.where(length > 0, highest_from, inf).min(axis=0)
