"""One more scale per frame, which is fitted to the fulls outside the joint fit."""

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.kernel import SumKernel
from jfmerge.merging.unique_reflections import UniqueReflections
from jfmerge.records.arrays import F64, I32, I64
from jfmerge.scaling.cross_validation import MIN_GAIN, TermValidation
from jfmerge.scaling.residuals import TINY, FitBlock, Residuals, mate_of
from jfmerge.scaling.smoothing import SweepWindows, smoothed_scales

_LARGEST_CHANGE = 4.0


@declares(lambda fit: fit.located.block.by_frame.sum_bytes(12))
def frame_sums(fit: FitBlock) -> F64:
    """Returns (2, 6, frames): the sums for `smoothed_scales`, for each half of the reflections."""
    block, rows = fit.located.block, fit.residuals
    return _fulls_frame_terms(block.by_frame, rows, block.unique, block.uniques).reshape(2, 6, -1)


class FrameTerm:
    """One more scale per frame, fitted to the fulls where the data support it."""

    def __init__(self, offsets: I64) -> None:
        self._along = SweepWindows(offsets)
        self.scale = np.ones(offsets[-1])
        self.gain = 0.0

    @property
    def verdict(self) -> TermValidation:
        return TermValidation(float(np.sqrt(np.mean(np.log(self.scale) ** 2))), self.gain)

    def validate(self, halves: F64) -> bool:
        """Returns whether scales from each half of the reflections improve the other half."""
        gain = 0.0
        for fitted, held_out in (halves, halves[::-1]):
            change = self._updated(fitted) / self.scale - 1
            gain += float(np.sum(change * (2 * held_out[2] - change * held_out[4])))
        self.gain = gain if gain > MIN_GAIN else 0.0
        return self.gain > 0

    def update(self, halves: F64) -> None:
        self.scale = self._updated(halves.sum(axis=0))

    def _updated(self, sums: F64) -> F64:
        scale, ones = self.scale, np.ones(len(self.scale))
        # The sums are for a relative change of the scale.
        absolute = sums / [ones, ones, scale, scale**2, scale**2, ones]
        target = smoothed_scales(absolute, scale, self._along)
        return np.clip(target, scale / _LARGEST_CHANGE, scale * _LARGEST_CHANGE)


@SumKernel
def _fulls_frame_terms(
    i: int, rows: Residuals, unique: I32, uniques: UniqueReflections
) -> tuple[float, float, float, float, float, float, float, float, float, float, float, float]:
    u, weight = int(unique[i]), float(rows.weight[i])
    mate = mate_of(uniques, u, i)
    of_mate = weight / (rows.mate_weight[mate] + TINY)
    of_both = weight / (rows.mate_weight[2 * u] + rows.mate_weight[2 * u + 1] + TINY)
    freedom = 1.0 - of_mate + rows.coupling[u] * (of_mate - of_both)
    centred = float(rows.residual[i]) - rows.centre[mate]
    score, free_weight = weight * centred, weight * freedom
    chi = min(score * centred, 9.0)
    fitted = 1.0 if weight > 0.0 else 0.0
    b = fitted * ((uniques.hash_code[u] >> 1) & 1)
    a = fitted - b
    return (
        a, a * freedom, a * score, a * weight, a * free_weight, a * chi,
        b, b * freedom, b * score, b * weight, b * free_weight, b * chi,
    )  # fmt: skip
