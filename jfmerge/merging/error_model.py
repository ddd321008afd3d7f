"""The fit of the error model σ′² = a V(M) + (b M)², where V is the counting variance. ISa is 1 / b.

Each full gives a deviation δ² = (I − M)² / (σ′² (1 − w / Σ w)) from the mean M of its equivalents.
If the model is right, δ² is χ² with one degree of freedom at every strength M² / V. So a and b² are
fitted to the medians of δ² in bins of strength. Blocks return an integer histogram of δ² against
strength, which adds exactly. The weights depend on a and b, so `converged_noise` repeats the fit.

The same passes estimate what the outlier tests need (`expectations.py`).

ISa: Diederichs, Acta Cryst. D66 (2010) 733.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.blocks import Blocks, declares, total
from jfmerge.compute.kernel import CountKernel, binary_exponent
from jfmerge.merging.expectations import bijvoet_variances, expectation_sums, wilson_limits
from jfmerge.merging.means import Means, WeightedBlock
from jfmerge.merging.rejection_codes import KEPT
from jfmerge.merging.unique_reflections import UniqueReflections
from jfmerge.merging.weights import (
    NoiseModel,
    Weights,
    WilsonCells,
)
from jfmerge.records.arrays import F64, I32, I64

# Both axes have six steps to a factor of 2: strength M²/V from 2⁻⁴, and deviation²/σ′² from 2⁻¹⁴.
_STEPS = 6
_STRENGTH_START, _STRENGTHS = -4, 168
_DEVIATION_START, _DEVIATIONS = -14, 144
# The middle of each row. The first row also holds all that are weaker.
_STRENGTH = np.r_[0, 2 ** (np.arange(1.5, _STRENGTHS) / _STEPS + _STRENGTH_START)]
_CELLS = 2 * _STRENGTHS * _DEVIATIONS

_MIN_FREEDOM = 0.05
_MIN_SAMPLES = 128
_ENOUGH_SAMPLES = 2000
_BINS = 16
# M/√V of the top bin. Below it the strongest means may be noise, which would pass for b.
_MIN_TOP_STRENGTH = 4.0
_CHI_SQUARED_MEDIAN = 0.454936
# n times the relative variance of the median of n values of χ².
_MEDIAN_VARIANCE = 5.44


@dataclass(frozen=True)
class ErrorModel:
    """The fitted a and b, with the evidence for them."""

    a: float = 1.0
    b: float = 0.0
    b_determined: bool = False
    samples: int = 0
    strongest_i_over_sigma: float | None = None
    """I over its scatter among the strongest reflections: a check on ISa that needs no model."""
    bins: tuple[tuple[float, float], ...] = ()
    """The points that were fitted: M² / V, and the observed variance over V."""

    @property
    def isa(self) -> float | None:
        return 1 / self.b if self.b_determined else None

    @property
    def fitted(self) -> bool:
        return self.samples >= _MIN_SAMPLES


def deviation_histogram(weighted: WeightedBlock) -> I64:
    """Returns counts of shape (2, strengths, deviations).

    The first half holds deviations from the mean of the full's own Friedel mate. The second holds
    those of fulls that are alone in their mate, from the mean of both.
    """
    block = weighted.block
    given = block.unique, block.uniques, weighted.weights, weighted.means, weighted.model
    counts = _deviation_cells(block.device, len(block.unique), _CELLS, *given)
    return counts.reshape(2, _STRENGTHS, _DEVIATIONS)


def fit_error_model(histogram: I64, a: float, b: float) -> ErrorModel:
    """Returns the a and b that fit a `deviation_histogram` which was made with `a` and `b`."""
    # Deviations between Friedel mates include anomalous signal, so they are only a fallback.
    by_half = histogram.sum(axis=2)
    within, between = by_half.sum(axis=1).tolist()
    counts, per_strength, samples = histogram[0], by_half[0], within
    if within < min(_ENOUGH_SAMPLES, between):
        counts, per_strength, samples = counts + histogram[1], sum(by_half), within + between
    if samples < _MIN_SAMPLES:
        return ErrorModel(samples=samples)
    if 2 * counts[:, 0].sum() > samples:
        # Equivalents that are the same number, such as all zeros, would take every σ to 0.
        return ErrorModel()
    starts = _bin_starts(per_strength, samples)
    share = per_strength / (a + b * b * _STRENGTH)
    in_bin, *columns = np.add.reduceat([per_strength, share, share * _STRENGTH], starts, axis=1)
    design = columns / in_bin
    observed = _medians(np.add.reduceat(counts, starts)) / _CHI_SQUARED_MEDIAN
    strongest = sqrt(design[1, -1] / observed[-1])
    bins = tuple(zip(*(np.array([design[1], observed]) / design[0]).tolist(), strict=True))
    if design[1, -1] < _MIN_TOP_STRENGTH**2 * design[0, -1]:
        design[1] = 0

    expected, counted = observed, design * (in_bin / _MEDIAN_VARIANCE)
    for _ in range(4):
        weighted = counted / (expected * expected)
        a, b_squared, error = _solve((weighted @ design.T).tolist(), (weighted @ observed).tolist())
        expected = (a, b_squared) @ design
    return ErrorModel(
        a=a,
        b=sqrt(b_squared),
        b_determined=b_squared > 2 * error,
        samples=samples,
        strongest_i_over_sigma=strongest,
        bins=bins,
    )


def _bin_starts(per_strength: I64, samples: int) -> list[int]:
    """Returns bins of equal count. The top one says most about b, and is halved while it can be."""
    shares = [n / _BINS for n in range(_BINS)]
    while samples * (1 - shares[-1]) >= 4 * _MIN_SAMPLES and len(shares) < _BINS + 4:
        shares.append((1 + shares[-1]) / 2)
    starts = per_strength.cumsum().searchsorted(np.array(shares) * samples, "right")
    return sorted(set(starts.tolist()))


def _medians(counts: I64) -> F64:
    """Returns the median δ² of each row of the histogram, interpolated within its cell."""
    running = np.cumsum(counts, axis=1)
    middle = running[:, -1] / 2
    cell = (running >= middle[:, None]).argmax(axis=1)
    bins = np.arange(len(counts))
    position = cell + 1 - (running[bins, cell] - middle) / counts[bins, cell]
    return 2 ** (position / _STEPS + _DEVIATION_START)


def _solve(normal: list[list[float]], right: list[float]) -> tuple[float, float, float]:
    """Solves the normal equations for a > 0 and b² ≥ 0, and adds the standard error of b²."""
    (aa, ab), (_, bb) = normal
    determinant, a_alone = aa * bb - ab * ab, right[0] / aa
    if not determinant > 1e-9 * aa * bb:
        return a_alone, 0.0, inf
    a = (bb * right[0] - ab * right[1]) / determinant
    b_squared = (aa * right[1] - ab * right[0]) / determinant
    # Where b explains nearly all, a is barely determined and must not sink toward 0.
    min_a = min(sqrt(bb / determinant), a_alone, 1.0)
    if b_squared < 0:
        a, b_squared = a_alone, 0.0
    elif a < min_a:
        a, b_squared = min_a, (right[1] - min_a * ab) / bb
    return a, b_squared, sqrt(aa / determinant)


@CountKernel
def _deviation_cells(
    i: int,
    unique: I32,
    uniques: UniqueReflections,
    weights: Weights,
    means: Means,
    model: NoiseModel,
) -> int:
    u = int(unique[i])
    plus = i < uniques.first_minus[u]
    between_mates = (means.plus_count[u] if plus else means.minus_count[u]) < 2
    mean = means.plus[u] if plus else means.minus[u]
    weight = means.plus_weight[u] if plus else means.minus_weight[u]
    if between_mates:
        mean = means.mean[u]
        weight = means.weight[u]
    # The full's share of the weight is 1 / `whole`, and the rest is its freedom.
    whole = weights.variance[i] * weight
    if weights.rejection[i] != KEPT or whole - 1.0 < _MIN_FREEDOM * whole:
        return -1
    level = max(means.mean[u], 0.0)
    counting = float(weights.counting_variance[i])
    # The stored variance will not do, since it is raised for a discordant pair.
    variance = model.a * counting + model.b * model.b * level * level
    deviation = weights.value[i] - mean
    squared = deviation * deviation * whole / ((whole - 1.0) * variance)
    row = _step(level * level / counting, _STRENGTH_START, _STRENGTHS)
    column = _step(squared, _DEVIATION_START, _DEVIATIONS)
    return ((_STRENGTHS if between_mates else 0) + row) * _DEVIATIONS + column


def _step(value: float, start: int, count: int) -> int:
    """Returns ⌊_STEPS (log₂ value − start)⌋, limited to the steps that there are."""
    power = value
    for _ in range(1, _STEPS):
        power *= value
    return min(max(binary_exponent(power) - start * _STEPS, 0), count - 1)


# Passes over the blocks.

_MAX_PASSES = 8
_CONVERGED = 0.01
# The outlier test assumes at least this relative error while b is not determined.
_UNKNOWN_B = 0.05


class ErrorSums(NamedTuple):
    """The sums of one block. Those of several blocks add field by field."""

    histogram: I64
    expectations: F64


def error_bytes(cells: WilsonCells, fulls: int) -> int:
    """Returns the memory that `error_sums` allocates."""
    return 2 * fulls + 12 * _CELLS + cells.grouping.sum_bytes(5)


@declares(lambda weighted: error_bytes(weighted.cells, len(weighted.block.unique)))
def error_sums(weighted: WeightedBlock) -> ErrorSums:
    # These are launched while a card is still at the means, since the histogram waits for it.
    expectations = expectation_sums(weighted)
    return ErrorSums(deviation_histogram(weighted), weighted.block.device.download(expectations))


def updated_noise(
    weighted: Blocks[WeightedBlock], noise: NoiseModel
) -> tuple[NoiseModel, ErrorModel]:
    """Returns the noise and error models after one pass over blocks that were weighted with
    `noise`.
    """
    return noise_from(total(weighted, error_sums), noise)


def noise_from(sums: ErrorSums, noise: NoiseModel) -> tuple[NoiseModel, ErrorModel]:
    """Returns the noise and error models, given the sums of fulls weighted with `noise`."""
    histogram, expectations = sums
    errors = fit_error_model(histogram, noise.a, noise.b)
    updated = noise._replace(
        a=errors.a,
        b=errors.b,
        outlier_b=errors.b if errors.b_determined else max(errors.b, _UNKNOWN_B),
        bijvoet=bijvoet_variances(expectations),
        wilson_limit=wilson_limits(expectations),
    )
    return updated, errors


def converged_noise(
    weighted_with: Callable[[NoiseModel], Blocks[WeightedBlock]], noise: NoiseModel
) -> tuple[NoiseModel, ErrorModel]:
    """Repeats `updated_noise` until a and b change by less than 1 %.

    `weighted_with` gives the blocks as weighted with a noise model.
    """
    for _ in range(_MAX_PASSES):
        before = noise
        noise, errors = updated_noise(weighted_with(noise), noise)
        b_change = abs(noise.b - before.b) / max(before.b, 0.01)
        if max(abs(np.log(noise.a / before.a)), b_change) < _CONVERGED:
            break
    return noise, errors
