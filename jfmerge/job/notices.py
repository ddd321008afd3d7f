"""What a crystallographer should be told about a finished merge."""

from collections.abc import Iterator, Sequence

import numpy as np

from jfmerge.records.arrays import Mask
from jfmerge.records.source import Notice
from jfmerge.records.sweep import Sweep, frame_offsets
from jfmerge.reduction.outcome import FrameReport, Outcome
from jfmerge.scaling import fates
from jfmerge.scaling.frames import frame_ranges

_WEAK = 0.6
_NOISY = 0.03
_MOST_NAMED = 20
_WAVELENGTH_TOLERANCE = 1e-4
_MANY_OUTLIERS = 0.02
_LEAST_CC_HALF = 0.8

_NOT_BLANK = (fates.KEPT, fates.ERRATIC_FRAME)

_DROPPED_FRAMES = {
    fates.BLANK_FRAME: ("blank_frames", "the crystal does not diffract on"),
    fates.POOR_FRAME: ("poor_frames", "the intensities correlate poorly with the rest on"),
    fates.ERRATIC_FRAME: ("erratic_frames", "no scale makes the intensities fit the rest on"),
    fates.LOWERS_CC_HALF: ("lowers_cc_half", "CC1/2 is significantly higher without"),
    fates.STRAY_CELL: ("stray_cells", "the cell strays from the rest on"),
}


def weak_frames(frames: FrameReport) -> Mask:
    return (frames.relative_scale < _WEAK) & np.isin(frames.fate, _NOT_BLANK)


def merge_notices(outcome: Outcome, sweeps: Sequence[Sweep]) -> Iterator[Notice]:
    yield from _frame_notices(outcome.frames, sweeps)
    errors = outcome.errors
    if not errors.fitted:
        message = f"only {errors.samples} fulls have a mate, so the input's sigmas are kept"
        yield Notice("error_model_not_fitted", message)
    elif errors.isa is None:
        yield Notice(
            "isa_undetermined", "the strongest reflections are too weak or too few for ISa"
        )
    cc_half = outcome.overall.cc_half
    if cc_half is not None and cc_half < _LEAST_CC_HALF:
        message = f"CC1/2 is only {cc_half:.2f}: there is little signal, or the symmetry is wrong"
        yield Notice("low_cc_half", message)
    if not outcome.corrections.converged:
        message = f"the corrections were still changing after {outcome.corrections.rounds} rounds"
        yield Notice("not_converged", message)
    outliers = outcome.rejected_fulls.get(fates.reason(fates.OUTLIER), 0)
    if outliers > _MANY_OUTLIERS * outcome.overall.observations:
        message = f"{outliers} fulls are outliers; check the space group and the indexing"
        yield Notice("many_outliers", message)
    if len(outcome.ice_rings):
        rings = ", ".join(f"{d:.2f}" for d in outcome.ice_rings)
        yield Notice("ice_rings", f"ice rings at {rings} Å are merged, but kept out of the scaling")
    known = [sweep.wavelength for sweep in sweeps if sweep.wavelength > 0]
    if known and max(known) > min(known) * (1 + _WAVELENGTH_TOLERANCE):
        message = f"sweeps at {min(known):.5f} to {max(known):.5f} Å are merged into one data set"
        yield Notice("mixed_wavelengths", message)


def _frame_notices(frames: FrameReport, sweeps: Sequence[Sweep]) -> Iterator[Notice]:
    def named(chosen: Mask) -> str:
        ranges = [str(found) for found in frame_ranges(sweeps, chosen)]
        more = f" and {len(ranges) - _MOST_NAMED} more" if len(ranges) > _MOST_NAMED else ""
        return f"frame{'s' * (int(chosen.sum()) > 1)} {', '.join(ranges[:_MOST_NAMED])}{more}"

    for fate, (code, finding) in _DROPPED_FRAMES.items():
        if (frames.fate == fate).any():
            yield Notice(code, f"{finding} {named(frames.fate == fate)}: left out")
    if (weak := weak_frames(frames)).any():
        lowest = frames.relative_scale[weak].min()
        message = f"{named(weak)}: down to {lowest:.2f} of the neighbours' intensity"
        yield Notice("weak_frames", message)
    if (noisy := (frames.extra_error > _NOISY) & (frames.fate == fates.KEPT)).any():
        yield Notice("noisy_frames", f"{named(noisy)}: more scatter than the rest, so less weight")
    starts = frame_offsets(sweeps)[:-1]
    alone = np.add.reduceat(frames.compared, starts) == 0
    alone &= np.logical_or.reduceat(frames.fate == fates.KEPT, starts)
    if alone.any():
        numbers = ", ".join(map(str, np.flatnonzero(alone)[:_MOST_NAMED] + 1))
        yield Notice(
            "not_scaled", f"sweep {numbers}: no full has a strong mate to be scaled against"
        )
