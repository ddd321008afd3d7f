"""The log-likelihood gain (LLG) of a model over Wilson's distribution.

Given the model's structure factor F, the true normalised structure factor E is F plus noise of
variance v = 1 − σA². Its amplitude then has the Rice distribution, or Woolfson's for a centric
reflection (Read, Acta Cryst. D57 (2001) 1373). With a = 1 / v, or half of that if centric, and
b = 2 a |E|, the LLG is a constant plus Φ(b |F|) − a |F|², where Φ is ln I₀ or ln cosh.

`rice` computes it for a whole model. For one more body at many poses, `make_background` tabulates
what does not change, and `gain_of` does the rest.
"""

from functools import cache
from math import exp, log, pi, sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import i0e, i1e

from jfmerge.compute.device import Device
from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.mr.data import Target
from jfmerge.records.arrays import C128, F32, F64, I32, I64, Mask

DEFAULT_RMSD = 0.8
"""The coordinate error in Å that is assumed for a body of which nothing is known."""
MAX_EXPLAINED = 0.97
"""The largest fraction of the scattering that a model may be taken to explain."""
# The model lacks bulk solvent, which by Babinet's principle cancels its scattering at low
# resolution.
_SOLVENT_SHARE, _SOLVENT_B = 0.95, 400.0

FALL = -2 * pi**2 / 3
"""σA falls as exp(FALL rmsd² / d²)."""

_BESSEL_STEPS, _BESSEL_END = 32, 128
_COLUMNS = 6
# σA hardly changes over so many reflections.
_PER_RUN = 32


class LlgDerivatives(NamedTuple):
    """The LLG, and how it changes with the model.

    Adding a small F to a reflection adds 2 Re(conj(gradient) F) + unexplained |F|² to the LLG.
    """

    llg: float
    gradient: C128
    unexplained: F64
    """This is also the derivative of the LLG with respect to each reflection's variance."""


class Reflections(NamedTuple):
    """The reflections of a `Target` on a device, with the table of Φ."""

    inverse_d2: F64
    amplitude: F64
    sigma_a: F64
    """That of a complete and exact model, times the measurement's weight."""
    first_row: I32
    """The first row to use in `bessel`. It is 0 unless the reflection is centric."""
    bessel: F64


class LikelihoodTerms(NamedTuple):
    """The tables with which a kernel turns a body's E into the LLG."""

    columns: F32
    """Six values per reflection: the weight of E, the real and imaginary F of the placed copies, a
    and b, and the first row to use in `bessel`.
    """
    bessel: F64
    constant: float


class Background(NamedTuple):
    """What the LLG of one more body needs besides that body's own structure factors."""

    terms: LikelihoodTerms
    llg: float
    """The LLG without the body."""
    spacing: float
    """The d in Å at which most of the body's signal lies."""
    unexplained: F64
    gradient: F32
    """These two are as in `LlgDerivatives`, but for the body's E and on the device."""


def reflections_on(
    device: Device, inverse_d2: F64, amplitude: F64, weight: F64, centric: Mask
) -> Reflections:
    """Returns reflections on the device, given these columns of a `Target`."""
    first_row = centric.astype(np.int32) * np.int32(len(_bessel_table()) // 2)
    columns = inverse_d2, amplitude, weight * np.sqrt(_solvent(inverse_d2)), first_row
    return Reflections(*map(device.upload, (*columns, _bessel_table())))


def _solvent(inverse_d2: F64) -> F64:
    return 1 - _SOLVENT_SHARE * np.exp(-_SOLVENT_B / 4 * inverse_d2)


def sigma_a(inverse_d2: F64, share: float, rmsd: float | F64) -> F64:
    """Returns σA for each reflection, for a body with this `share` of the scattering and a
    coordinate error of `rmsd` Å.

    `inverse_d2` is in Å⁻². An array of errors gives one row for each.
    """
    fall = np.multiply.outer(np.square(rmsd), FALL * inverse_d2)
    return np.sqrt(share * _solvent(inverse_d2)) * np.exp(fall)


def copies_on(device: Device, shares: F64, rmsd: F64) -> F64:
    """Returns copies' shares of the scattering and errors in Å, as `sigma_of_copy` reads them."""
    return device.upload(np.array([np.sqrt(shares), rmsd**2]).T)


def sigma_of_copy(reflections: Reflections, h: int, copies: F64, n: int) -> float:
    """For kernels: returns `sigma_a` of copy n, times the weight of reflection h."""
    fall = FALL * reflections.inverse_d2[h]
    return copies[2 * n] * reflections.sigma_a[h] * exp(copies[2 * n + 1] * fall)


class ExpectedGain(NamedTuple):
    """The expected LLG of a correct placement (McCoy et al., PNAS 114 (2017) 3637)."""

    reflections: I64
    gain: F64
    """The sum up to each of these numbers of reflections."""

    @property
    def total(self) -> float:
        return float(self.gain[-1])

    def reflections_for(self, gain: float) -> int:
        """Returns how many reflections it takes to expect this gain, or else all."""
        return max(round(float(np.interp(gain, self.gain, self.reflections))), 1)


def expected_gain(target: Target, share: float, rmsd: float) -> ExpectedGain:
    """Returns what a body with this share of the scattering and this error in Å can expect."""
    ends = np.append(np.arange(0, len(target.weight), _PER_RUN), len(target.weight))
    inverse_d2 = target.inverse_d2[(ends[:-1] + ends[1:]) // 2]
    weights, squares = np.square(np.square(target.weight)), sigma_a(inverse_d2, share, rmsd) ** 2
    gains = np.add.reduceat(weights, ends[:-1]) * squares**2 / 2
    return ExpectedGain(ends, np.append(0.0, np.cumsum(gains)))


@cache
def _bessel_table() -> F64:
    """Returns a table of Φ and its derivative: the acentric rows, then the centric ones."""
    x = np.arange(_BESSEL_END * _BESSEL_STEPS + 2) / _BESSEL_STEPS
    acentric = np.column_stack([np.log(i0e(x)) + x, i1e(x) / i0e(x)])
    centric = np.column_stack([np.logaddexp(x, -x) - np.log(2), np.tanh(x)])
    return np.concatenate([acentric, centric])


def _phi(bessel: F64, first_row: int, x: float) -> tuple[float, float]:
    """Returns Φ and its derivative, which is the figure of merit."""
    position = min(x, float(_BESSEL_END)) * _BESSEL_STEPS
    row = int(position)
    entry = 2 * (row + first_row)
    low = float(bessel[entry + 1])
    fom = low + (position - row) * (bessel[entry + 3] - low)
    return bessel[entry] + (x - row / _BESSEL_STEPS) * (low + fom) / 2, fom


def _coefficients(reflections: Reflections, h: int, variance: float) -> tuple[float, float, float]:
    """Returns the constant, a and b."""
    half, amplitude = 0.5 if reflections.first_row[h] else 1.0, float(reflections.amplitude[h])
    a = half / variance
    return (half - a) * amplitude * amplitude - half * log(variance), a, 2 * a * amplitude


def rice(
    reflections: Reflections, h: int, re: float, im: float, variance: float
) -> tuple[float, float, float]:
    """Returns one reflection's `LlgDerivatives`, with the gradient as a multiple of the model's F.
    For kernels.
    """
    constant, a, b = _coefficients(reflections, h, variance)
    size, amplitude = sqrt(re * re + im * im + 1e-24), float(reflections.amplitude[h])
    phi, fom = _phi(reflections.bessel, int(reflections.first_row[h]), b * size)
    misfit = amplitude * amplitude + size * (size - 2 * fom * amplitude)
    return (
        constant + phi - a * size * size,
        a * (fom * amplitude / size - 1),
        a * (misfit / variance - 1),
    )


@ItemKernel
def _derive(h: int, reflections: Reflections, model: F64, variance: F64, out: F64) -> None:
    re, im = float(model[2 * h]), float(model[2 * h + 1])
    llg, slope, unexplained = rice(reflections, h, re, im, float(variance[h]))
    out[3 * h] = llg
    out[3 * h + 1] = slope
    out[3 * h + 2] = unexplained


def llg_derivatives(target: Target, model: C128, variance: F64) -> LlgDerivatives:
    """Returns the LLG of a model in host memory, and its derivatives. `model` and `variance` are as
    `combined` returns them.
    """
    cpu, out = get_device("cpu"), np.empty((len(model), 3))
    reflections = reflections_on(cpu, *target.measurements)
    _derive(cpu, len(model), reflections, model.view(np.float64), variance, out.ravel())
    return LlgDerivatives(float(out[:, 0].sum()), model * out[:, 1], out[:, 2])


def combined(target: Target, parts: C128, sigmas: F64) -> tuple[C128, F64]:
    """Returns the model's F and the remaining variance for each reflection, with the measurement
    weights applied.

    `parts` and `sigmas` are the (copies, reflections) E and σA of the copies.
    """
    weighted = sigmas * target.weight
    return (weighted * parts).sum(axis=0), 1 - (weighted**2).sum(axis=0)


@SumKernel
def _tabulate(
    h: int,
    reflections: Reflections,
    parts: F64,
    copies: F64,
    unit: F64,
    columns: F32,
    unexplained: F64,
    gradient: F32,
) -> tuple[float, float, float, float]:
    """The last of the `copies` is the new one."""
    re, im, variance, last = 0.0, 0.0, 1.0, copies.size // 2 - 1
    for n in range(last):
        sigma = sigma_of_copy(reflections, h, copies, n)
        re += sigma * parts[2 * (n * unit.size + h)]
        im += sigma * parts[2 * (n * unit.size + h) + 1]
        variance -= sigma * sigma
    own = sigma_of_copy(reflections, h, copies, last)
    weight = own * unit[h]
    explains = own * own if weight != 0 else 0.0
    llg, slope, by_variance = rice(reflections, h, re, im, variance)
    unexplained[h] = by_variance * weight * weight
    gradient[2 * h] = slope * weight * re
    gradient[2 * h + 1] = slope * weight * im
    constant, a, b = _coefficients(reflections, h, variance - explains)
    columns[_COLUMNS * h] = weight
    columns[_COLUMNS * h + 1] = re
    columns[_COLUMNS * h + 2] = im
    columns[_COLUMNS * h + 3] = a
    columns[_COLUMNS * h + 4] = b
    columns[_COLUMNS * h + 5] = reflections.first_row[h]
    signal = explains * explains + 1e-30
    return constant, llg, signal, signal * reflections.inverse_d2[h]


def make_background(
    device: Device, reflections: Reflections, parts: F64, shares: F64, rmsd: F64, unit: F64
) -> Background:
    """Returns the background of one more body, for as many reflections as `unit` has.

    `parts` is as `SearchContext.parts` returns it. `shares` and `rmsd` are those of the placed
    copies and then of the body. `unit`, on the device, turns the body's structure factor into E.
    Where it is 0 the body is left out.
    """
    count = len(unit)
    columns, gradient = (device.empty(n * count, np.float32) for n in (_COLUMNS, 2))
    unexplained = device.empty(count, np.float64)
    copies = copies_on(device, shares, rmsd)
    constant, llg, signal, moment = _tabulate(
        device.one_group(count), reflections, parts, copies, unit, columns, unexplained, gradient
    )[:, 0].tolist()
    terms = LikelihoodTerms(columns, reflections.bessel, constant)
    return Background(terms, llg, sqrt(signal / moment), unexplained, gradient)


def gain_of(terms: LikelihoodTerms, h: int, re: float, im: float) -> tuple[float, float, float]:
    """Returns the LLG of one reflection, without its constant, and its derivatives by the real and
    imaginary parts of the body's E. For kernels.
    """
    at = _COLUMNS * h
    weight, a, b = (
        float(terms.columns[at]),
        float(terms.columns[at + 3]),
        float(terms.columns[at + 4]),
    )
    total_re = weight * re + float(terms.columns[at + 1])
    total_im = weight * im + float(terms.columns[at + 2])
    square = total_re * total_re + total_im * total_im + 1e-24
    size = sqrt(square)
    phi, fom = _phi(terms.bessel, int(terms.columns[at + 5]), b * size)
    slope = weight * (fom * b / size - 2 * a)
    return phi - a * square, slope * total_re, slope * total_im
