"""Dividing the batches of an unmerged file into runs that each make one continuous rotation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from jfmerge.formats import mtz as layout
from jfmerge.formats.mtz import BatchHeaders
from jfmerge.formats.reflections.rows import MOST_WAVELENGTHS
from jfmerge.formats.reflections.sweeps import (
    Run,
    angle_residual,
    crosses_mark,
    fit_scan,
    median_by_frame,
    runs_without_headers,
    slices_between,
    sweep_starts,
    wrap_degrees,
)
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I64, Mask

# A change in an element of U between neighbours; about 6°. Refinement moves it far less.
_NEW_ORIENTATION = 0.1
# Degrees: the rounding of a width that is the difference of two stored angles.
_WIDTH_ERROR = 1e-4
_NEW_WAVELENGTH = 1e-4


@dataclass(frozen=True, eq=False)
class BatchRun(Run):
    """A run of MTZ batches."""

    headers: BatchHeaders | None = None
    """The batch headers that the file has. A batch without reflections may lack its header."""


def find_runs(
    headers: BatchHeaders, batch: I64, rot: F64 | None, wavelength: F64 | None
) -> list[BatchRun]:
    """Returns the runs of batches that make one continuous rotation each, in order.

    `batch`, `rot` and `wavelength` are a sample of the rows that includes every batch in use. Runs
    without any of these rows are left out.
    """
    used, wavelengths = median_by_frame(batch, wavelength)
    changes = _wavelength_changes(used, wavelengths)
    # The angles are needed only where the headers do not tell.
    angles = cache(lambda: median_by_frame(batch, rot)[1])
    is_used = np.isin(headers.numbers, used)
    breaks = (
        np.flatnonzero(_breaks(headers, used, angles) | crosses_mark(headers.numbers, changes)) + 1
    )
    parts = [s for s in slices_between(breaks, len(headers.numbers)) if is_used[s].any()]
    limits.SWEEPS.check(len(parts))
    runs = [BatchRun(int(x.numbers[0]), int(x.numbers[-1]), x) for x in map(headers.take, parts)]
    # A batch without a header belongs to the run whose headers lie on both sides of it.
    edges = [edge for run in runs for edge in (run.first, run.last + 1)]
    outside = np.searchsorted(edges, used, side="right") % 2 == 0
    bare = used[outside]
    angle = angles() if len(bare) else None
    starts = sweep_starts(bare, None if angle is None else angle[outside])
    cuts = np.concatenate([starts, changes, headers.numbers])
    runs += [BatchRun(run.first, run.last) for run in runs_without_headers(bare, cuts)]
    limits.SWEEPS.check(len(runs))
    return sorted(runs, key=lambda run: run.first)


def _breaks(headers: BatchHeaders, used: I64, angles: Callable[[], F64 | None]) -> Mask:
    """Returns, for each batch but the first, whether it starts a new run."""
    if len(headers.numbers) < 2:
        return np.zeros(0, bool)
    floats, widths, gaps = headers.floats, _widths(headers), np.diff(headers.numbers)
    tolerance = 0.1 * np.abs(widths[:-1]) + 0.002
    # Some programs write no header for a batch without reflections, but its angle still counts.
    step = angle_residual(np.diff(floats[:, layout.PHI_START]), gaps * widths[:-1])
    wavelength = floats[:, layout.WAVELENGTH]
    ends_at_gap = np.diff(headers.integers[:, layout.CRYSTAL]) != 0
    if (unknown := (widths[:-1] == 0) & (gaps > 1)).any():
        following = used[np.minimum(np.searchsorted(used, headers.numbers[1:]), len(used) - 1)]
        ends_at_gap |= unknown & np.isin(following, sweep_starts(used, angles(), ordinary=1))
    return (
        ((gaps > 1) & ends_at_gap)
        | (np.diff(headers.integers[:, layout.DATASET]) != 0)
        | (np.abs(step) > tolerance + _WIDTH_ERROR * (gaps - 1))
        | (np.abs(np.diff(widths)) > tolerance)
        | (np.abs(np.diff(wavelength)) > _NEW_WAVELENGTH * wavelength[1:])
        | (np.abs(np.diff(floats[:, layout.U_BY_COLUMNS], axis=0)).max(axis=1) > _NEW_ORIENTATION)
    )


def _widths(headers: BatchHeaders) -> F64:
    """Returns the degrees of rotation in each batch, with 0 where the headers do not tell."""
    floats = np.nan_to_num(headers.floats)
    starts = floats[:, layout.PHI_START]
    widths = wrap_degrees(floats[:, layout.PHI_END] - starts)
    if not floats[:, layout.PHI_END].any():
        widths[:] = 0
    if len(starts) > 1 and not starts.any():
        return np.zeros(len(starts))
    widths = np.where(widths != 0, widths, floats[:, layout.PHI_RANGE])
    if len(starts) > 1 and not widths.any():
        widths[:] = np.median(wrap_degrees(np.diff(starts)) / np.diff(headers.numbers))
    return widths


def _wavelength_changes(used: I64, wavelength: F64 | None) -> I64:
    """Returns the batches at which a column of wavelengths moves on to another data set."""
    if wavelength is None or len(np.unique(wavelength)) > MOST_WAVELENGTHS:
        return used[:0]
    return used[1:][np.abs(np.diff(wavelength)) > _NEW_WAVELENGTH * wavelength[1:]]


def scan_of(run: BatchRun, frame: I64, rot: F64 | None) -> tuple[float, float]:
    """Returns the start angle and the oscillation in degrees: from the headers, or else
    from ROT.
    """
    if run.headers is not None and (widths := _widths(run.headers)).all():
        starts = run.headers.floats[:, layout.PHI_START]
        # The span has one rounding error of the stored angles, and each width has its own.
        width = np.median(widths)
        if len(starts) > 1:
            gaps = np.diff(run.headers.numbers)
            width += wrap_degrees(np.diff(starts) - width * gaps).sum() / gaps.sum()
        return round(float(starts[0]), 5), round(float(width), 6)
    return fit_scan(frame, rot)
