"""The log-likelihood gain over Wilson's distribution, and how it answers to a change.

Given the model's F, the true E is F plus noise of variance v = 1 − σA², which makes its amplitude
Rice or, if centric, Woolfson distributed (Read, Acta Cryst. D57 (2001) 1373).
"""

from functools import cache
from math import pi
from typing import NamedTuple

import numpy as np
from scipy.special import i0e, i1e

from jfmerge.mr.target import Target
from jfmerge.records.arrays import C128, F64

USUAL_RMSD = 0.8
"""Å; for a body that has not been placed yet."""
MOST_EXPLAINED = 0.97
# Bulk solvent is missing from the model, and by Babinet's principle cancels it at low resolution.
_SOLVENT_SHARE, _SOLVENT_B = 0.95, 400.0

BESSEL_STEPS = 32
BESSEL_END = 128


class Response(NamedTuple):
    """A small further F adds 2 Re(conj(pull) F) + unexplained |F|², per reflection."""

    llg: float
    pull: C128
    unexplained: F64
    """Also the derivative by the variance."""


def sigma_a(inverse_d2: F64, share: float, rmsd: float | F64) -> F64:
    """Of a body with this share of the scattering. An array of errors gives a row for each."""
    solvent = 1 - _SOLVENT_SHARE * np.exp(-_SOLVENT_B / 4 * inverse_d2)
    fall = np.multiply.outer(np.square(rmsd), -2 * pi**2 / 3 * inverse_d2)
    return np.sqrt(share * solvent) * np.exp(fall)


def expected_gain(target: Target, share: float, rmsd: float) -> F64:
    """Up to each reflection (McCoy et al., PNAS 114 (2017) 3637)."""
    return np.cumsum((target.weight * sigma_a(target.inverse_d2, share, rmsd)) ** 4 / 2)


def coefficients(target: Target, variance: F64) -> tuple[float, F64, F64]:
    """The gain is c + Σ (Φ(b |F|) − a |F|²), where Φ is ln I₀ or ln cosh. Returns c, a and b."""
    half = np.where(target.centric, 0.5, 1.0)
    a = half / variance
    constant = (half - a) * target.amplitude**2 - half * np.log(variance)
    return float(constant.sum()), a, 2 * a * target.amplitude


def response(target: Target, model: C128, variance: F64) -> Response:
    """`model` and `variance` include the weight of each measurement."""
    constant, a, b = coefficients(target, variance)
    size = np.maximum(np.abs(model), 1e-12)
    x = b * size
    position = np.minimum(x, BESSEL_END) * BESSEL_STEPS
    row = position.astype(np.int64)
    part = position - row
    row += target.centric * (BESSEL_END * BESSEL_STEPS + 2)
    logarithm, slope = bessel_table().T
    low = slope[row]
    merit = low + part * (slope[row + 1] - low)
    phi = logarithm[row] + (x - (position - part) / BESSEL_STEPS) * (low + merit) / 2
    along = merit * target.amplitude
    misfit = target.amplitude**2 + size * (size - 2 * along)
    return Response(
        constant + float((phi - a * size**2).sum()),
        model * (a * (along / size - 1)),
        a * (misfit / variance - 1),
    )


@cache
def bessel_table() -> F64:
    """Rows of Φ and its derivative: the acentric ones, then the centric."""
    x = np.arange(BESSEL_END * BESSEL_STEPS + 2) / BESSEL_STEPS
    acentric = np.column_stack([np.log(i0e(x)) + x, i1e(x) / i0e(x)])
    centric = np.column_stack([np.logaddexp(x, -x) - np.log(2), np.tanh(x)])
    return np.concatenate([acentric, centric])


def combined(target: Target, parts: C128, sigmas: F64) -> tuple[C128, F64]:
    """The model and the variance, from each copy's E and σA."""
    weighted = sigmas * target.weight
    return (weighted * parts).sum(axis=0), 1 - (weighted**2).sum(axis=0)
