"""Cholesky factors of the normal blocks, in kernels for the host's cores.

The matrices are small and can number thousands, each of its own size. NumPy would solve them one
call at a time, on one core and without using their symmetry.

A matrix A is given in units of its prior, and the factor U is that of A + I = Uᵀ U. So no pivot is
below 1, and a term that is switched off needs no special case.
"""

from math import sqrt

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import HeavyItemKernel
from jfmerge.records.arrays import F64
from jfmerge.scaling.normal_matrices import FoldEquations, Sampling


def subtract_rows(
    work: F64, target: int, count: int, rows: int, first: int, stride: int, factor: int, step: int
) -> None:
    """For kernels: subtracts multiples of `rows` rows of `count` elements from that at `target`.

    Row k starts at first + k × stride, and its multiple is work[factor + k × step].
    """
    # Four at a time, so that the target is read and written less often.
    for k in range(0, rows - 3, 4):
        at, own = first + k * stride, factor + k * step
        a, b, c, d = work[own], work[own + step], work[own + 2 * step], work[own + 3 * step]
        for n in range(count):
            pair = a * work[at + n] + b * work[at + stride + n]
            work[target + n] -= pair + (
                c * work[at + 2 * stride + n] + d * work[at + 3 * stride + n]
            )
    for k in range(rows - rows % 4, rows):
        a = work[factor + k * step]
        for n in range(count):
            work[target + n] -= a * work[first + k * stride + n]


def factorise(work: F64, start: int, size: int, pivots: int) -> None:
    """For kernels: eliminates the first unknowns of the (size, size + 1) system at `start`.

    Only the upper triangle is used. The first `pivots` rows become those of U, and the others the
    equations of the remaining unknowns, still without their I.
    """
    stride, done = size + 1, 0
    for row in range(size):
        own, count = start + row * (size + 2), stride - row
        if row % 2 == 0:
            done = min(row, pivots) // 4 * 4 if row + 1 < size else 0
            _eliminate_from_pair(work, own, count, done, start + row, stride)
        above = start + done * stride + row
        subtract_rows(work, own, count, min(row, pivots) - done, above, stride, above, stride)
        if row < pivots:
            root = sqrt(max(work[own], 0.0) + 1.0)
            inverse = 1.0 / root
            for n in range(count):
                work[own + n] *= inverse
            work[own] = root


def _eliminate_from_pair(
    work: F64, target: int, count: int, rows: int, first: int, stride: int
) -> None:
    """Is `subtract_rows` for two rows of a system, which share the reading of the rows above.

    `rows` is a multiple of 4.
    """
    if rows == 0:
        return
    below_diagonal = work[target + stride]
    for k in range(0, rows, 4):
        at = first + k * stride
        second, third, fourth = at + stride, at + 2 * stride, at + 3 * stride
        a, b, c, d = work[at], work[second], work[third], work[fourth]
        e, f, g, h = work[at + 1], work[second + 1], work[third + 1], work[fourth + 1]
        for n in range(count):
            p, q, r, s = work[at + n], work[second + n], work[third + n], work[fourth + n]
            work[target + n] -= (a * p + b * q) + (c * r + d * s)
            work[target + stride + n] -= (e * p + f * q) + (g * r + h * s)
    work[target + stride] = below_diagonal


class Preconditioner:
    """The factors of some normal blocks, as their sample estimates them for all fulls."""

    def __init__(self, equations: FoldEquations, prior: F64) -> None:
        self._sampling, self._factors = equations.sampling, np.empty(len(equations.whole))
        _factorise_block(
            get_device("cpu"), len(self._sampling.width), equations, prior, self._factors
        )

    def solve(self, vector: F64) -> None:
        """Replaces these blocks' parts of a vector by (A + I)⁻¹ times them."""
        blocks = len(self._sampling.width)
        _solve_block(get_device("cpu"), blocks, self._sampling, self._factors, vector)


@HeavyItemKernel
def _factorise_block(block: int, equations: FoldEquations, prior: F64, factors: F64) -> None:
    sampling = equations.sampling
    first, size = int(sampling.first_parameter[block]), int(sampling.width[block])
    start = block * sampling.columns * sampling.columns
    for row in range(size):
        unit = prior[first + row] / sampling.shares[block]
        source, target = start + row * sampling.columns, start + row * (size + 1)
        for n in range(row, size):
            factors[target + n] = unit * prior[first + n] * equations.whole[source + n]
        factors[target + size] = 0.0
    factorise(factors, start, size, size)


@HeavyItemKernel
def _solve_block(block: int, sampling: Sampling, factors: F64, vector: F64) -> None:
    first, size = int(sampling.first_parameter[block]), int(sampling.width[block])
    start = block * sampling.columns * sampling.columns
    for row in range(size):
        own = start + row * (size + 1)
        value = vector[first + row] / factors[own + row]
        vector[first + row] = value
        for n in range(row + 1, size):
            vector[first + n] -= value * factors[own + n]
    for row in range(size - 1, -1, -1):
        own = start + row * (size + 1)
        value = vector[first + row]
        for n in range(row + 1, size):
            value -= factors[own + n] * vector[first + n]
        vector[first + row] = value / factors[own + row]
