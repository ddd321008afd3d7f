"""Frame scales: one factor G per frame, fitted to the partials.

A partial gives an estimate x of its whole reflection. With a mean intensity M, that expects G M.
The means and the scales are fitted in turn, from the sums of `frame_sums.py`:

  M = Σ w G x / Σ w G²      over the partials of one unique reflection
  G = Σ w M x / Σ w M²      over the partials of one frame

The weight w is the inverse of the expected variance, lowered by Huber's loss. After each round the
scales are shrunk toward a smooth curve (`smoothing.py`). After Fox and Holmes, Acta Cryst. 20
(1966) 886.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jfmerge.compute.blocks import Blocks, total
from jfmerge.merging import rejection_codes
from jfmerge.records.arrays import F64, I64, U8, Mask
from jfmerge.records.sweep import Recording, Sweep
from jfmerge.scaling.counting_noise import DetectorNoise, frame_background_sums
from jfmerge.scaling.events import EventBlock
from jfmerge.scaling.frame_sums import Agreement, FrameSums
from jfmerge.scaling.options import ReductionOptions
from jfmerge.scaling.photons import FrameBlock
from jfmerge.scaling.smoothing import (
    MIN_OBSERVATIONS,
    SweepWindows,
    find_blank,
    frame_estimates,
    shrink_to_smooth,
)

_UNUSUAL = 1.5
# The share of spikes among strong partials that is the frame's fault. Random ones give two thirds.
_MAX_SPIKES = 0.25
_ALWAYS_SPIKES = 2
_NEIGHBOURS = 5
_MAX_ROUNDS = 20
_CONVERGED = 2e-3


@dataclass(frozen=True, eq=False)
class FrameScales:
    """The result of the fit, with one value per frame."""

    scale: F64
    """G. It is 0 on blank frames."""
    blank: Mask
    relative: F64
    """The scale over that of the frames around it."""
    partials: F64
    """How many partials took part in the fit."""
    correlation: F64
    """The correlation of its partials with the means, without a few spikes; NaN with too few."""
    misfit: F64
    """The r.m.s. relative error of its partials, beyond that of the frames around it."""
    dense: Mask
    """Whether its sweep has enough events on a frame for the frame's own scale to be trusted."""
    moments: F64
    """(6, frames): the sums from which `correlation` comes."""


def unit_scales(frames: int) -> FrameScales:
    """Returns scales of 1, for input that is taken as perfectly scaled."""
    ones, zeros = np.ones(frames), np.zeros(frames)
    unknown, moments = np.full(frames, np.nan), np.zeros((6, frames))
    return FrameScales(ones, zeros > 0, ones, zeros, unknown, zeros, zeros > 0, moments)


def fit_frame_scales(
    blocks: Blocks[FrameBlock], offsets: I64, flux: F64, held_out: int
) -> FrameScales:
    """Returns the scale of each frame, and how well its partials fit.

    `offsets` are the first frames of the sweeps, followed by the number of frames. `flux` is a
    known factor per frame, and the result includes it. The unique reflections of the fold
    `held_out` are not fitted.
    """
    partials, along = FrameSums(blocks, len(flux), held_out), SweepWindows(offsets)
    scale, blank = np.ones(len(flux)), np.zeros(len(flux), bool)
    sweeps_converged = len(offsets) == 2
    for rounds in range(1, _MAX_ROUNDS + 1):
        applied = np.where(blank, 0, scale * flux)
        partials.update_means(applied)
        plain, freed, step = frame_estimates(partials.scale_sums(applied), applied, flux, along)
        if not sweeps_converged:
            # Whole sweeps are scaled first. In different units, all their frames look like
            # outliers.
            pooled = along.sweep_means(plain.value, 1 / plain.variance, 0)
            change = np.where(pooled > 0, pooled / scale, 1)
            scale = _normalised(scale * change, ~blank)
            sweeps_converged = np.ptp(np.log(change)) < 0.2 or rounds >= _MAX_ROUNDS // 2
            continue
        was_blank, blank = blank, find_blank(plain, along)
        freed = freed._replace(variance=np.where(blank, np.inf, freed.variance))
        target = shrink_to_smooth(freed, along, scale)
        updated = _normalised(np.maximum(scale + step * (target - scale), scale / 4), ~blank)
        change, scale = np.log(updated / scale)[~blank], updated
        if (blank == was_blank).all() and np.sum(change**2) <= _CONVERGED**2 * len(change):
            break
    applied = np.where(blank, 0, scale * flux)
    agreement = partials.agreement(applied, with_spikes=False)
    # Spikes count in a frame's correlation only where it has many.
    moments = agreement.moments
    many = agreement.spikes > np.maximum(_ALWAYS_SPIKES, _MAX_SPIKES * agreement.strong)
    if many.any():
        moments = np.where(many, partials.agreement(applied, with_spikes=True).moments, moments)
    typical = along.running_median(np.where(blank, np.nan, applied), _NEIGHBOURS)
    dense = along.sweep_means(agreement.recorded, 1.0 - blank, 0) >= MIN_OBSERVATIONS
    return FrameScales(
        scale=applied,
        blank=blank,
        relative=np.divide(applied, typical, np.ones(len(flux)), where=dense & (typical > 0)),
        partials=plain.observations,
        correlation=correlation_of(moments, plain.observations),
        misfit=_misfit(agreement, plain.observations, along),
        dense=dense,
        moments=moments,
    )


def _normalised(scale: F64, counted: Mask) -> F64:
    return scale / np.exp(np.log(scale[counted]).mean()) if counted.any() else scale


def correlation_of(moments: F64, count: F64) -> F64:
    """Returns the correlation for each column of `moments`; NaN where `count` is too small."""
    with np.errstate(invalid="ignore", divide="ignore"):
        x, y, xx, yy, xy = moments[1:] / moments[0]
        correlation = (xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y))
    return np.where((count >= MIN_OBSERVATIONS) & np.isfinite(correlation), correlation, np.nan)


def _misfit(agreement: Agreement, count: F64, along: SweepWindows) -> F64:
    deviation, weight = agreement.deviation, agreement.informative
    judged = (count >= MIN_OBSERVATIONS) & (weight >= MIN_OBSERVATIONS)
    # The r.m.s. of a normal deviate is √(π/2) times its mean size.
    spread = np.sqrt(np.pi / 2) * deviation / np.maximum(weight, 1e-300)
    # Against the neighbours, since decay, which is not fitted yet, makes a sweep's ends fit worse.
    usual = along.running_median(np.where(judged, spread, np.nan), 2 * _NEIGHBOURS)
    certain = spread * (1 - 2 / np.sqrt(np.maximum(weight, 4)))
    return np.sqrt(np.where(judged & (certain > _UNUSUAL * usual), certain**2 - usual**2, 0))


# What is done with the scales.

# A frame whose strong partials have this relative error is erratic, and adds almost nothing.
_MAX_MISFIT = 0.2
# A ratio between adjacent frames that no spline follows.
_JUMP = 2.0


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameFindings:
    """What the stages from rows to fulls have found out about the frames and the detector."""

    event_lengths: I64
    noise: DetectorNoise
    ice_rings: F64
    """The spacings of the rings that are present, in Å."""
    scales: FrameScales
    applied: F64
    """The scale by which each frame's partials were divided."""
    rejection: U8
    rows_by_code: I64
    fulls: list[int]
    """The number of fulls in each block."""

    def unapplied_scales(self) -> tuple[F64, F64]:
        """Returns ln(fitted / applied scale) and a weight by frame, to start the joint fit from."""
        usable = self.rejection == rejection_codes.KEPT
        ratio = np.divide(self.scales.scale, self.applied, np.ones(len(usable)), where=usable)
        return np.log(ratio), np.where(usable, 100 * np.minimum(self.scales.partials, 100), 0)


def worth_applying(sweeps: Sequence[Sweep], scales: FrameScales) -> Mask:
    """Marks the frames whose scales are applied when partials are summed.

    The other scales only start the joint fit, which is validated and makes better ones. On frames
    with few events they would take up the errors of those events. Fulls need them only where the
    scale jumps.
    """
    frames = [sweep.frames for sweep in sweeps]
    exposed = np.flatnonzero(~scales.blank)
    of_sweep = np.arange(len(sweeps)).repeat(frames)[exposed]
    jumps = np.abs(np.diff(np.log(scales.scale[exposed]))) > np.log(_JUMP)
    worth = np.array([sweep.recording != Recording.FULLS for sweep in sweeps])
    worth[of_sweep[1:][jumps & (of_sweep[1:] == of_sweep[:-1])]] = True
    return scales.dense & worth.repeat(frames)


def flux_from_background(events: Blocks[EventBlock], offsets: I64) -> F64:
    """Returns each frame's mean background over the median of its sweep; 1 where it is unknown."""
    count, background = total(events, frame_background_sums)
    flux = np.ones(len(count))
    for first, stop in pairwise(offsets):
        known = first + np.flatnonzero(background[first:stop] > 0)
        if len(known):
            means = background[known] / count[known]
            flux[known] = means / np.median(means)
    return flux


def frame_rejections(earlier: U8, scales: FrameScales, options: ReductionOptions) -> U8:
    """Returns each frame's rejection code: the `earlier` one, or else blank, poor or erratic."""
    rejection = np.full(len(earlier), rejection_codes.KEPT, np.uint8)
    if options.drop_poor:
        rejection[scales.misfit > _MAX_MISFIT] = rejection_codes.ERRATIC_FRAME
    if (min_correlation := options.frame_scales.min_frame_correlation) is not None:
        rejection[scales.correlation < min_correlation] = rejection_codes.POOR_FRAME
    rejection[scales.blank] = rejection_codes.BLANK_FRAME
    return np.where(earlier == rejection_codes.KEPT, rejection, earlier)
