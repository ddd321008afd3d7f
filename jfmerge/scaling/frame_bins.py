"""R_meas and the correlation in bins of frames, for frames too thin to have figures of their own.

Each figure comes from the sums of its bin, since a mean of ratios would keep their spikes.
"""

from typing import NamedTuple

import numpy as np

from jfmerge.merging.rejection_counts import RejectionCounts
from jfmerge.records.arrays import F64, I32, I64
from jfmerge.records.sweep import part_of_frames
from jfmerge.scaling.frame_scales import FrameScales, correlation_of
from jfmerge.scaling.smoothing import MIN_OBSERVATIONS

# R_meas of so many fulls is good to about a fifth.
_FULLS_PER_BIN = 60


class FrameBins(NamedTuple):
    """One row per frame, with the figures of its bin."""

    number: I32
    r_meas: F64
    correlation: F64


def bin_frames(
    offsets: I64, kinds: I64, compared: F64, scales: FrameScales, counts: RejectionCounts
) -> FrameBins:
    """Returns bins of neighbouring frames that are of one sweep, and have one value of `kinds`.

    A sound frame is of kind 0. `compared` counts each frame's fulls that have equivalents, and is
    0 if nothing was scaled.
    """
    sweep, has_fulls = part_of_frames(offsets), counts.frame_deviation > 0
    if not compared.any():
        compared = has_fulls * counts.fulls_by_code.sum() / max(has_fulls.sum(), 1)
    # Blank frames do not make the others of their sweep thin.
    fulls, frames = (np.bincount(sweep, each) for each in (compared, kinds == 0))
    per_frame = np.maximum(fulls, 1) / np.maximum(frames, 1)
    widths = np.where(per_frame < MIN_OBSERVATIONS, np.ceil(_FULLS_PER_BIN / per_frame), 1)

    run = _numbered(np.diff(sweep) | (kinds[1:] != kinds[:-1]))
    lengths = np.bincount(run)
    place = np.arange(len(run)) - (lengths.cumsum() - lengths)[run]
    part = place * np.maximum(lengths[run] // widths[sweep], 1) // lengths[run]
    number = _numbered(np.diff(run) | (part[1:] != part[:-1]))

    each = [counts.frame_deviation, counts.frame_total, scales.partials, *scales.moments]
    sums = np.array([np.bincount(number, x) for x in each], np.float64)
    deviation, total, partials = sums[:3]
    r_meas = deviation / np.where(total > 0, total, np.nan)
    return FrameBins(number, r_meas[number], correlation_of(sums[3:], partials)[number])


def _numbered(is_new: I64) -> I32:
    """Returns the number of each frame's group, given which of the later frames begin one."""
    return np.cumsum(np.append(False, is_new != 0), dtype=np.int32)
