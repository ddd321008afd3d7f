"""The runs of MTZ batches that make one continuous rotation each."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jfmerge.formats import mtz_batches as layout
from jfmerge.formats.mtz_batches import BatchHeaders
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I64

# Without headers a frame that has no reflections looks like a gap, so only a long gap counts.
LONGEST_GAP_WITHOUT_HEADERS = 30
# A change in an element of U between neighbours; about 6°. Refinement moves it far less.
_NEW_ORIENTATION = 0.1


@dataclass(frozen=True, eq=False)
class Run:
    first: int
    last: int
    headers: BatchHeaders | None


def find_runs(headers: BatchHeaders, used: I64) -> list[Run]:
    """The runs, in order, that hold any of the ascending batch numbers in `used`."""
    is_used = np.isin(headers.numbers, used)
    parts = [s for s in _slices(_breaks(headers), len(headers.numbers)) if is_used[s].any()]
    limits.SWEEPS.check(len(parts))
    runs = [Run(int(x.numbers[0]), int(x.numbers[-1]), x) for x in map(headers.take, parts)]
    bare = np.setdiff1d(used, headers.numbers)
    headers_between = np.diff(np.searchsorted(headers.numbers, bare)) > 0
    breaks = np.flatnonzero((np.diff(bare) > LONGEST_GAP_WITHOUT_HEADERS) | headers_between) + 1
    limits.SWEEPS.check(len(runs) + len(breaks))
    runs += [Run(int(bare[s][0]), int(bare[s][-1]), None) for s in _slices(breaks, len(bare))]
    return sorted(runs, key=lambda run: run.first)


def scan_of(run: Run, frame: I64, rot: F64 | None) -> tuple[float, float]:
    """Start angle and oscillation: from the headers, else from the rows' ROT, else zero."""
    if run.headers is not None and (widths := _widths(run.headers)).all():
        starts = run.headers.floats[:, layout.PHI_START]
        # The span has one rounding error of the stored angles, and each width has its own.
        width = np.median(widths)
        if len(starts) > 1:
            width += wrapped(np.diff(starts) - width).mean()
        return round(float(starts[0]), 5), round(float(width), 6)
    if rot is None or len(np.unique(frame[known := np.abs(rot) < 1e9])) < 2:
        return 0.0, 0.0
    frame, rot = frame[known], rot[known]
    order = np.argsort(frame, kind="stable")
    middle, angle = frame[order] + 0.5, np.unwrap(rot[order], period=360)
    slope, start = np.polyfit(middle, angle, 1)
    is_line = np.median(np.abs(start + slope * middle - angle)) < 1 + abs(slope)
    return (float(start), float(slope)) if is_line and abs(slope) > 1e-6 else (0.0, 0.0)


def wrapped(degrees: F64) -> F64:
    return (degrees + 180) % 360 - 180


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
        widths[:] = np.median(wrapped(np.diff(starts)))
    return widths


def _breaks(headers: BatchHeaders) -> I64:
    """Positions of the batches that start a new run."""
    if len(headers.numbers) < 2:
        return np.zeros(0, np.int64)
    floats, widths = headers.floats, _widths(headers)
    tolerance = 0.1 * np.abs(widths[:-1]) + 0.002
    step = wrapped(np.diff(floats[:, layout.PHI_START]) - widths[:-1])
    wavelength = floats[:, layout.WAVELENGTH]
    differs = (
        (np.diff(headers.numbers) != 1)
        | (np.diff(headers.integers[:, layout.DATASET]) != 0)
        | (np.abs(step) > tolerance)
        | (np.abs(np.diff(widths)) > tolerance)
        | (np.abs(np.diff(wavelength)) > 1e-4 * wavelength[1:])
        | (np.abs(np.diff(floats[:, layout.U_BY_COLUMNS], axis=0)).max(axis=1) > _NEW_ORIENTATION)
    )
    return np.flatnonzero(differs) + 1
