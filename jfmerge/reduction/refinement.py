"""The stages on group blocks: corrections, the error model and outliers, until they rest."""

from collections.abc import Sequence

import numpy as np

from jfmerge.compute.blocks import Blocks, add_all, total
from jfmerge.corrections.detector_faces import lit_area
from jfmerge.corrections.joint_fit import JointFit
from jfmerge.corrections.options import FRAMES, CorrectionOptions
from jfmerge.corrections.places import (
    PlacedBlock,
    correction_factors,
    lay_out,
    place_block,
)
from jfmerge.corrections.residuals import FitBlock, fit_block, frame_sums
from jfmerge.corrections.resolution_trend import fit_trend, trend_sums
from jfmerge.corrections.terms import Terms
from jfmerge.merging.error_model import ErrorModel, deviation_histogram, fit_error_model
from jfmerge.merging.expectations import bijvoet_variances, expectation_sums, wilson_limits
from jfmerge.merging.options import MergeOptions
from jfmerge.merging.weighing import NoiseModel, WeighedBlock, starting_model, weigh
from jfmerge.records.arrays import F64, I64
from jfmerge.records.sweep import Sweep, frame_offsets
from jfmerge.scaling.groups import GroupBlock
from jfmerge.scaling.smoothing import SweepWindows, frame_estimates, shrink_to_smooth

_MOST_ROUNDS = 12
# R.m.s. change of the fulls in a step: below the first the fit is linear enough to validate, and
# below the second it has converged.
_LINEAR = 0.1
_CONVERGED = 0.003
_MOST_ERROR_PASSES = 8
_ERRORS_SETTLED = 0.01
# The outlier test never trusts strong fulls further than this where b is not determined.
_UNKNOWN_B = 0.05


class Refinement:
    """The model of a job's fulls. The blocks hold no state: each pass weighs them afresh."""

    def __init__(
        self,
        blocks: Blocks[GroupBlock],
        sweeps: Sequence[Sweep],
        corrections: CorrectionOptions,
        merge: MergeOptions,
    ) -> None:
        self._options = corrections
        self._along = SweepWindows(frame_offsets(sweeps))
        areas, limits, moments = zip(*blocks.collect(_extent), strict=True)
        self._most_inverse_d2 = most_inverse_d2 = max(limits)
        weighted, weight = add_all(moments)
        layout = lay_out(sweeps, weighted / weight, np.max(areas, axis=0))
        self._placed = blocks.map(place_block, layout)
        terms = Terms(sweeps, layout, corrections.terms)
        self.fit = JointFit(terms, np.zeros(terms.size))
        self.frame_scale = np.ones(layout.frames)
        self.noise = starting_model(most_inverse_d2, layout.frames, merge.outlier_sigmas)
        self.errors = ErrorModel()
        self._trend = np.zeros(1)
        self.rounds = 0
        self.converged = True
        self.fitted_per_frame = np.zeros(layout.frames)

    def start_from(self, log_scale: F64, weight: F64) -> None:
        self.fit.parameters = self.fit.terms.imitating(log_scale, weight)

    def table(self) -> F64:
        table = self.fit.terms.table(self.fit.parameters)
        table[: len(self.frame_scale)] += np.log(self.frame_scale)
        return table

    def weighed(self) -> Blocks[WeighedBlock]:
        return self._placed.map(_weigh_placed, self.table(), self._trend, self.noise)

    def fit_corrections(self) -> None:
        self._update_noise(self.weighed())
        change, validated = np.inf, False
        self.converged = False
        while not self.converged and self.rounds < _MOST_ROUNDS:
            self.rounds += 1
            weighed = self.weighed()
            blocks = self._fit_blocks(weighed)
            sums = total(blocks, frame_sums)
            self.fitted_per_frame = sums[0]
            was_validated = validated
            if not validated:
                self.fit.linearise(blocks, self.fitted_per_frame)
                validated = change < _LINEAR or self.rounds == _MOST_ROUNDS // 2
                if validated:
                    self.fit.choose_strengths()
            change = self.fit.step(blocks, sums[3].sum())
            weighed = self.weighed()
            if FRAMES in self._options.terms and validated:
                self._update_frames(total(self._fit_blocks(weighed), frame_sums))
            self._update_noise(weighed)
            self.converged = was_validated and change < _CONVERGED
        sums = total(self._placed, trend_sums, self.table(), self._most_inverse_d2)
        self._trend = fit_trend(sums)

    def settle_errors(self) -> None:
        for _ in range(_MOST_ERROR_PASSES):
            before = self.noise
            self._update_noise(self.weighed())
            b_change = abs(self.noise.b - before.b) / max(before.b, 0.01)
            if max(abs(np.log(self.noise.a / before.a)), b_change) < _ERRORS_SETTLED:
                break

    def _fit_blocks(self, weighed: Blocks[WeighedBlock]) -> Blocks[FitBlock]:
        return weighed.map(fit_block, self._placed.each(), self._options.held_out)

    def _update_noise(self, weighed: Blocks[WeighedBlock]) -> None:
        histogram, expectations = total(weighed, _noise_sums)
        errors = self.errors = fit_error_model(histogram, self.noise.a, self.noise.b)
        self.noise = self.noise._replace(
            a=errors.a,
            b=errors.b,
            band_b=errors.b if errors.b_determined else max(errors.b, _UNKNOWN_B),
            bijvoet=bijvoet_variances(expectations),
            wilson_limit=wilson_limits(expectations),
        )

    def _update_frames(self, sums: F64) -> None:
        scale = self.frame_scale
        sums[2:5] /= scale, scale**2, scale**2
        _, estimates, step = frame_estimates(sums, scale, np.ones(len(scale)), self._along)
        target = shrink_to_smooth(estimates, self._along, scale)
        self.frame_scale = np.clip(scale + step * (target - scale), scale / 4, scale * 4)


def _extent(block: GroupBlock) -> tuple[F64, float, tuple[float, float]]:
    """The lit area, the largest 1/d², and sums for the mean 1/d² of the strong fulls."""
    xp, fulls = block.device.xp, block.fulls
    if len(block.group) == 0:
        return lit_area(block), 0.0, (0.0, 0.0)
    inverse_d2 = block.groups.inverse_d2
    strong = fulls.intensity**2 > 25 * (fulls.v0 + fulls.v1 * xp.abs(fulls.intensity))
    weight = strong.astype(np.float64) + 1e-6
    moments = float((weight * inverse_d2.take(block.group)).sum()), float(weight.sum())
    return lit_area(block), float(inverse_d2.max()), moments


def _weigh_placed(placed: PlacedBlock, table: F64, trend: F64, noise: NoiseModel) -> WeighedBlock:
    return weigh(placed.block, correction_factors(placed, table, trend), noise)


def _noise_sums(weighed: WeighedBlock) -> tuple[I64, F64]:
    return deviation_histogram(weighed), expectation_sums(weighed)
