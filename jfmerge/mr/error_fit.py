"""The σA of a partial solution: how much its copies scatter, and how far off each is.

The outer products of the reflections' scores stand for the curvature, as in the BHHH method. A weak
copy beside a strong one then gets as long a step as it needs.
"""

from math import pi

import numpy as np
from scipy.optimize import lsq_linear

from jfmerge.mr.likelihood import MOST_EXPLAINED, response, sigma_a
from jfmerge.mr.target import Target
from jfmerge.records.arrays import C128, F64

_RMSD_RANGE = (0.2, 2.5)
_MOST_TRIALS = 25
_SETTLED = 0.05
# Keep the step finite for a copy that explains nothing, and for copies that coincide.
_LEAST_CURVATURE, _LEAST_INDEPENDENCE = 1e-3, 1e-3


def fit_errors(
    target: Target, parts: C128, shares: F64, explained: float, rmsd: F64
) -> tuple[float, float, F64]:
    """The gain, with the share of the scattering in all copies and the error of each.

    `shares` add up to one. The last two arguments are where to start.
    """
    base = sigma_a(target.inverse_d2, 1.0, 0.0) * target.weight * np.sqrt(shares)[:, None]
    fall = -2 * pi**2 / 3 * target.inverse_d2
    real, imaginary = parts.real.copy(), parts.imag.copy()

    def scored(x: F64) -> tuple[float, F64]:
        """The gain, and each reflection's derivatives by ln(explained) and by each rmsd²."""
        sigmas = np.exp(x[0] / 2 + np.multiply.outer(x[1:], fall)) * base
        model = np.einsum("cn,cn->n", sigmas, real) + 1j * np.einsum("cn,cn->n", sigmas, imaginary)
        llg, pull, unexplained = response(target, model, 1 - np.einsum("cn,cn->n", sigmas, sigmas))
        by_log = 2 * sigmas * (real * pull.real + imaginary * pull.imag - sigmas * unexplained)
        return llg, np.vstack([by_log.sum(axis=0) / 2, by_log * fall])

    bounds = [np.log([MOST_EXPLAINED / 200, MOST_EXPLAINED])] + [np.square(_RMSD_RANGE)] * len(rmsd)
    low, high = np.transpose(bounds)
    x = np.clip(np.concatenate([[np.log(explained)], rmsd**2]), low, high)
    (llg, scores), damping = scored(x), 1.0
    # Where the model is worse than none, the scores are no guide to the curvature.
    while llg < 0 and x[0] > low[0]:
        x[0] = max(x[0] - 1, low[0])
        llg, scores = scored(x)
    for _ in range(_MOST_TRIALS):
        slope = scores.sum(axis=1)
        step = _best_step(slope, damping * scores @ scores.T, low - x, high - x)
        if (promise := slope @ step) < 2 * _SETTLED:
            break
        reached, there = scored(x + step)
        # The parabola through both points says by how much the curvature was misjudged.
        damping *= float(np.clip(2 * (1 - (reached - llg) / promise), 0.5, 4))
        if reached > llg:
            x, llg, scores = x + step, reached, there
    return llg, float(np.exp(x[0])), np.sqrt(x[1:])


def _best_step(slope: F64, curvature: F64, low: F64, high: F64) -> F64:
    """To the top of the parabola, within bounds."""
    ridge = np.diag(_LEAST_CURVATURE + _LEAST_INDEPENDENCE * curvature.diagonal())
    factor = np.linalg.cholesky(curvature + ridge)
    return lsq_linear(factor.T, np.linalg.solve(factor, slope), (low, high), "bvls").x
