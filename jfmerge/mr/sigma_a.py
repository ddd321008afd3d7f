"""The fit of σA to placed copies: their share of the scattering, and the error of each."""

from math import exp

import numpy as np
from scipy.optimize import lsq_linear

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.mr.likelihood import FALL, MAX_EXPLAINED, Reflections, copies_on, rice, sigma_of_copy
from jfmerge.records.arrays import F64

_RMSD_RANGE = (0.2, 2.5)
_MAX_TRIALS = 25
_FIT_TOLERANCE = 0.05
_ON_BOUND = 1e-12
# These keep the step finite for a copy that explains nothing, and for copies that coincide.
_MIN_CURVATURE, _MIN_INDEPENDENCE = 1e-3, 1e-3
# Before those of the copies: one, the LLG, and its derivative by the logarithm of their share.
_FIRST_ROWS = 3


@ItemKernel
def _score(h: int, reflections: Reflections, parts: F64, copies: F64, out: F64) -> None:
    count, fall = reflections.amplitude.size, FALL * reflections.inverse_d2[h]
    re, im, variance = 0.0, 0.0, 1.0
    for n in range(copies.size // 2):
        sigma = sigma_of_copy(reflections, h, copies, n)
        re += sigma * parts[2 * (n * count + h)]
        im += sigma * parts[2 * (n * count + h) + 1]
        variance -= sigma * sigma
        out[(_FIRST_ROWS + n) * count + h] = sigma
    llg, slope, unexplained = rice(reflections, h, re, im, variance)
    total = 0.0
    for n in range(copies.size // 2):
        at, row = 2 * (n * count + h), (_FIRST_ROWS + n) * count + h
        sigma = float(out[row])
        by_log = sigma * (slope * (re * parts[at] + im * parts[at + 1]) - sigma * unexplained)
        total += by_log
        out[row] = 2 * by_log * fall
    out[h] = 1.0
    out[count + h] = llg
    out[2 * count + h] = total


def llg_of_copies(
    device: Device, reflections: Reflections, parts: F64, shares: F64, rmsd: F64
) -> tuple[float, F64, F64]:
    """Returns the LLG of copies with these shares of the scattering and errors in Å, its gradient,
    and the sum of the outer products of the reflections' gradients.

    `parts` is as `SearchContext.parts` returns it. The parameters are the logarithm of the whole
    share, and each rmsd².
    """
    count = len(reflections.amplitude)
    out = device.empty((_FIRST_ROWS + len(rmsd)) * count, np.float64)
    copies = copies_on(device, shares, rmsd)
    _score(device, count, reflections, parts, copies, out)
    rows = out.reshape(-1, count)
    sums = device.download(rows.dot(rows.T))
    return float(sums[0, 1]), sums[0, 2:], sums[2:, 2:]


def fit_sigma_a(
    device: Device, reflections: Reflections, parts: F64, shares: F64, explained: float, rmsd: F64
) -> tuple[float, float, F64]:
    """Fits σA to placed copies. Returns the LLG, the fraction of the scattering that the copies
    hold together, and each copy's coordinate error in Å.

    `shares` has the copies' relative sizes, which add up to one. `explained` and `rmsd` are the
    starting values.

    The outer products of the reflections' gradients stand in for the curvature (the BHHH method),
    so a weak copy beside a strong one gets as long a step as it needs.
    """

    def scored(x: F64) -> tuple[float, F64, F64]:
        return llg_of_copies(device, reflections, parts, exp(x[0]) * shares, np.sqrt(x[1:]))

    bounds = [np.log([MAX_EXPLAINED / 200, MAX_EXPLAINED])] + [np.square(_RMSD_RANGE)] * len(rmsd)
    low, high = np.transpose(bounds)
    x = np.clip(np.concatenate([[np.log(explained)], rmsd**2]), low, high)
    (llg, slope, curvature), damping = scored(x), 1.0
    # With a negative LLG the gradients say little about the curvature, so first lower the share.
    while llg < 0 and x[0] > low[0]:
        x[0] = max(x[0] - 1, low[0])
        llg, slope, curvature = scored(x)
    for _ in range(_MAX_TRIALS):
        step = _best_step(slope, damping * curvature, low - x, high - x)
        if (expected := float(slope @ step)) < 2 * _FIT_TOLERANCE:
            break
        there = scored(x + step)
        # A parabola through both points shows by how much the curvature was misjudged.
        damping *= min(max(2 * (1 - (there[0] - llg) / expected), 0.5), 4)
        if there[0] > llg:
            x, (llg, slope, curvature) = x + step, there
    return llg, exp(x[0]), np.sqrt(x[1:])


def _best_step(slope: F64, curvature: F64, low: F64, high: F64) -> F64:
    """Returns the step within bounds that maximises the quadratic approximation."""
    curvature = curvature + np.diag(_MIN_CURVATURE + _MIN_INDEPENDENCE * curvature.diagonal())
    # Nearly always those stay on a bound that the slope presses there, and no other reaches one.
    is_free = ~np.where(slope > 0, high < _ON_BOUND, low > -_ON_BOUND)
    step = np.linalg.solve(
        curvature * is_free * is_free[:, None] + np.diag(~is_free), slope * is_free
    )
    is_pressed = (slope - curvature @ step) * slope >= 0
    if (np.where(is_free, (step >= low) & (step <= high), is_pressed)).all():
        return np.asarray(step, np.float64)
    factor = np.linalg.cholesky(curvature)
    return lsq_linear(factor.T, np.linalg.solve(factor, slope), (low, high), "bvls").x
