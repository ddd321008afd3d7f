"""The runs of MTZ batches that make one continuous rotation each."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jfmerge.formats import mtz_batches as layout
from jfmerge.formats.frame_gaps import (
    LONGEST_ORDINARY_GAP,
    median_by_frame,
    missed_turn,
    sweep_starts,
    wrapped,
)
from jfmerge.formats.laue import MOST_WAVELENGTHS
from jfmerge.formats.mtz_batches import BatchHeaders
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I64, Mask

# A change in an element of U between neighbours; about 6°. Refinement moves it far less.
_NEW_ORIENTATION = 0.1
# Degrees: the rounding of a width that is the difference of two stored angles.
_WIDTH_ERROR = 1e-4
_NEW_WAVELENGTH = 1e-4


@dataclass(frozen=True, eq=False)
class Run:
    first: int
    last: int
    headers: BatchHeaders | None
    """Those that the file has: batches without reflections may lack theirs."""


def find_runs(
    headers: BatchHeaders, batch: I64, rot: F64 | None, wavelength: F64 | None
) -> list[Run]:
    """The runs, in order, that hold any of a sample of rows with every batch in use."""
    used, angle = median_by_frame(batch, rot)
    changes = _wavelength_changes(*median_by_frame(batch, wavelength))
    is_used = np.isin(headers.numbers, used)
    breaks = np.flatnonzero(_breaks(headers, used, angle) | _reaches(headers.numbers, changes)) + 1
    parts = [s for s in _slices(breaks, len(headers.numbers)) if is_used[s].any()]
    limits.SWEEPS.check(len(parts))
    runs = [Run(int(x.numbers[0]), int(x.numbers[-1]), x) for x in map(headers.take, parts)]
    # A batch without a header belongs to the run whose headers lie on both sides of it.
    edges = [edge for run in runs for edge in (run.first, run.last + 1)]
    outside = np.searchsorted(edges, used, side="right") % 2 == 0
    bare = used[outside]
    starts = sweep_starts(bare, None if angle is None else angle[outside])
    runs += runs_without_headers(bare, np.concatenate([starts, changes, headers.numbers]))
    limits.SWEEPS.check(len(runs))
    return sorted(runs, key=lambda run: run.first)


def runs_without_headers(used: I64, starts: I64) -> list[Run]:
    """The ascending frame numbers in use, cut before each of `starts`."""
    breaks = np.flatnonzero(_reaches(used, starts)) + 1
    limits.SWEEPS.check(len(breaks))
    return [Run(int(used[s][0]), int(used[s][-1]), None) for s in _slices(breaks, len(used))]


def scan_of(run: Run, frame: I64, rot: F64 | None) -> tuple[float, float]:
    """Start angle and oscillation: from the headers, else from the rows' ROT, else zero."""
    if run.headers is not None and (widths := _widths(run.headers)).all():
        starts = run.headers.floats[:, layout.PHI_START]
        # The span has one rounding error of the stored angles, and each width has its own.
        width = np.median(widths)
        if len(starts) > 1:
            gaps = np.diff(run.headers.numbers)
            width += wrapped(np.diff(starts) - width * gaps).sum() / gaps.sum()
        return round(float(starts[0]), 5), round(float(width), 6)
    if rot is None or len(np.unique(frame[known := np.abs(rot) < 1e9])) < 2:
        return 0.0, 0.0
    frame, rot = frame[known], rot[known]
    order = np.argsort(frame, kind="stable")
    middle, angle = frame[order] + 0.5, np.unwrap(rot[order], period=360)
    # The crystal can turn by more than half a turn across a gap, so unwrap about a first line.
    steps, gaps = np.diff(angle), np.diff(middle)
    near = gaps <= max(np.median(gaps[gaps > 0]), LONGEST_ORDINARY_GAP)
    line = middle * steps[near].sum() / gaps[near].sum()
    angle = line + np.unwrap(rot[order] - line, period=360)
    slope, start = np.polyfit(middle, angle, 1)
    is_line = np.median(np.abs(start + slope * middle - angle)) < 1 + abs(slope)
    return (float(start), float(slope)) if is_line and abs(slope) > 1e-6 else (0.0, 0.0)


def _wavelength_changes(used: I64, wavelength: F64 | None) -> I64:
    """The batches at which a column of wavelengths moves on to another data set."""
    if wavelength is None or len(np.unique(wavelength)) > MOST_WAVELENGTHS:
        return used[:0]
    return used[1:][np.abs(np.diff(wavelength)) > _NEW_WAVELENGTH * wavelength[1:]]


def _reaches(numbers: I64, marks: I64) -> Mask:
    """For each step between ascending numbers, whether it passes or lands on one of the marks."""
    return np.diff(np.searchsorted(np.sort(marks), numbers, side="right")) > 0


def _slices(breaks: I64, length: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *breaks.tolist(), length])] if length else []


def _widths(headers: BatchHeaders) -> F64:
    """Degrees per batch; 0 where the headers do not tell."""
    floats = np.nan_to_num(headers.floats)
    starts = floats[:, layout.PHI_START]
    widths = wrapped(floats[:, layout.PHI_END] - starts)
    if not floats[:, layout.PHI_END].any():
        widths[:] = 0
    if len(starts) > 1 and not starts.any():
        return np.zeros(len(starts))
    widths = np.where(widths != 0, widths, floats[:, layout.PHI_RANGE])
    if len(starts) > 1 and not widths.any():
        widths[:] = np.median(wrapped(np.diff(starts)) / np.diff(headers.numbers))
    return widths


def _breaks(headers: BatchHeaders, used: I64, angle: F64 | None) -> Mask:
    """For each batch but the first, whether it starts a new run."""
    if len(headers.numbers) < 2:
        return np.zeros(0, bool)
    floats, widths, gaps = headers.floats, _widths(headers), np.diff(headers.numbers)
    tolerance = 0.1 * np.abs(widths[:-1]) + 0.002
    # Some programs write no header for a batch without reflections, but its angle still counts.
    step = missed_turn(np.diff(floats[:, layout.PHI_START]), gaps * widths[:-1])
    wavelength = floats[:, layout.WAVELENGTH]
    ends_at_gap = np.diff(headers.integers[:, layout.CRYSTAL]) != 0
    if (unknown := (widths[:-1] == 0) & (gaps > 1)).any():
        following = used[np.minimum(np.searchsorted(used, headers.numbers[1:]), len(used) - 1)]
        ends_at_gap |= unknown & np.isin(following, sweep_starts(used, angle, ordinary=1))
    return (
        ((gaps > 1) & ends_at_gap)
        | (np.diff(headers.integers[:, layout.DATASET]) != 0)
        | (np.abs(step) > tolerance + _WIDTH_ERROR * (gaps - 1))
        | (np.abs(np.diff(widths)) > tolerance)
        | (np.abs(np.diff(wavelength)) > _NEW_WAVELENGTH * wavelength[1:])
        | (np.abs(np.diff(floats[:, layout.U_BY_COLUMNS], axis=0)).max(axis=1) > _NEW_ORIENTATION)
    )
