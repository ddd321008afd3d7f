"""What the readers share for finding and checking the sweeps of a file.

Many formats list only the frames that have reflections, so a gap in the frame numbers may or may
not end a sweep. `sweep_starts` decides that, `fit_scan` finds a sweep's angles from its rows, and
`with_tested_geometry` keeps an orientation only if it predicts the reflections.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from jfmerge.formats.files import UnusableError
from jfmerge.formats.reflections.rows import sorted_groups
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I64, Mask
from jfmerge.records.rows import Notice, Rows
from jfmerge.records.sweep import Geometry, Sweep, geometry_predicts

LONGEST_ORDINARY_GAP = 30
"""In frames. Integration programs leave out a few frames even of a sweep with many reflections."""
# A gap this many times as long as a typical one arises by chance less than once in 10⁸.
_UNLIKELY_GAPS = 10
_LONGEST_BASELINE = 20
# In degrees. The partials of a frame can have their centres well outside it.
_JUMP_WITHOUT_GAP = 5.0


@dataclass(frozen=True, eq=False)
class Run:
    """The frames of one continuous rotation, from the number `first` to `last` inclusive."""

    first: int
    last: int


def sweep_name(path: Path, index: int, sweeps: int) -> str:
    """Returns the file's name, followed by the sweep's number if the file has several."""
    return path.name if sweeps == 1 else f"{path.name}:{index + 1}"


def with_tested_geometry(
    sweep: Sweep, candidates: Sequence[Geometry], sample: Rows
) -> tuple[Sweep, list[Notice]]:
    """Returns the sweep with the first geometry that puts the sample of rows on the Ewald sphere.

    If none does, the sweep has no geometry, and a warning is returned with it.
    """
    numbers = (sweep.wavelength, sweep.start_angle, sweep.oscillation, sweep.first_frame)
    for name, value in zip(
        ("wavelength", "start", "frame width", "first frame"), numbers, strict=True
    ):
        if not abs(value) < 1e9:
            raise UnusableError(f"{value} cannot be the {name} of a sweep")
    for geometry in candidates:
        if np.isfinite(geometry.ub).all() and geometry_predicts(sweep, geometry, sample):
            return replace(sweep, geometry=geometry), []
    if candidates:
        code, cause = "geometry_unusable", "the geometry does not predict the reflections"
    else:
        code, cause = "geometry_missing", "the file gives no crystal orientation"
    notice = Notice(code, f"{sweep.name}: {cause}, so the sweep is scaled without geometry")
    return replace(sweep, geometry=None), [notice]


def collect_sweeps(
    tested: Iterable[tuple[Sweep, list[Notice]]],
) -> tuple[tuple[Sweep, ...], tuple[Notice, ...]]:
    """Returns the sweeps of a file, and one warning of each kind for all that it concerns."""
    sweeps = []
    by_code: dict[str, list[Notice]] = {}
    for sweep, notices in tested:
        sweeps.append(sweep)
        for notice in notices:
            by_code.setdefault(notice.code, []).append(notice)
    return tuple(sweeps), tuple(
        Notice(code, first.message + (f" (likewise {len(more)} more)" if more else ""))
        for code, (first, *more) in by_code.items()
    )


def sweep_starts(used: I64, angle: F64 | None, ordinary: int = LONGEST_ORDINARY_GAP) -> I64:
    """Returns the frame numbers among `used` at which the second and later sweeps begin.

    Given each frame's angle in degrees, a sweep continues across any gap for as long as the angles
    do. Without angles, it ends at a gap that is longer than `ordinary` and far longer than its
    other gaps.
    """
    gaps = np.diff(used)
    if angle is not None and len(gaps) > 1 and np.ptp(angle) > 0:
        breaks = _angle_jumps(used, angle, gaps > ordinary)
    else:
        breaks = gaps >= _least_unlikely_gap(gaps, ordinary)
    limits.SWEEPS.check(breaks.sum() + 1)
    return used[1:][breaks]


def runs_without_headers(used: I64, starts: I64) -> list[Run]:
    """Returns the runs of the ascending frame numbers `used`, cut before each of `starts`."""
    breaks = np.flatnonzero(crosses_mark(used, starts)) + 1
    limits.SWEEPS.check(len(breaks))
    return [Run(int(used[s][0]), int(used[s][-1])) for s in slices_between(breaks, len(used))]


def fit_scan(frame: I64, rot: F64 | None) -> tuple[float, float]:
    """Returns the start angle and the oscillation in degrees, fitted to the rows' frames and
    angles.

    Frames count from 0. Both results are 0 if there are no angles, or they do not lie on a line.
    """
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


def median_by_frame(number: I64, values: F64 | None) -> tuple[I64, F64 | None]:
    """Returns the frame numbers in use, ascending, and the median of each frame's values.

    The medians are None unless every frame has a value.
    """
    if values is None:
        # This is several times as fast as `np.unique`, which hashes.
        ordered = np.sort(number)
        return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]]), None
    # Unknown values come last on their frame.
    by_value = np.argsort(values := np.where(np.abs(values) < 1e9, values, np.inf))
    by_frame, is_first = sorted_groups(number[by_value])
    order, first = by_value[by_frame], np.flatnonzero(is_first)
    known = np.add.reduceat(np.isfinite(values)[order], first, dtype=np.int64)
    return number[order[first]], values[order[first + known // 2]] if known.all() else None


def wrap_degrees(degrees: F64) -> F64:
    """Returns the angles moved into the range from −180° to 180°."""
    shifted = np.asarray(degrees + 180)
    # A remainder is slow, and few angles need it.
    return np.mod(shifted, 360, out=shifted, where=~((shifted >= 0) & (shifted < 360))) - 180


def angle_residual(found: F64, expected: F64) -> F64:
    """Returns the degrees by which a change of angle differs from the expected change.

    A file may reduce its angles to one turn. But across a gap of a whole turn or more they must
    agree as they stand, since round offsets of batch numbers are often whole turns too.
    """
    return np.where(np.abs(expected) < 359, wrap_degrees(found - expected), found - expected)


def crosses_mark(numbers: I64, marks: I64) -> Mask:
    """Returns whether each step between ascending numbers passes or lands on one of the marks."""
    return np.diff(np.searchsorted(np.sort(marks), numbers, side="right")) > 0


def slices_between(breaks: I64, length: int) -> list[slice]:
    """Returns the slices that cut `length` items before each of `breaks`."""
    return [slice(*ends) for ends in pairwise([0, *breaks.tolist(), length])] if length else []


def _angle_jumps(used: I64, angle: F64, is_long: Mask) -> Mask:
    """Returns whether the angle jumps at each step between used frames, as at a new sweep."""
    gaps, steps = np.diff(used), np.diff(angle)
    # One angle is good to a frame, so the width of a frame needs a longer baseline.
    lag = int(np.clip(len(gaps) // 8, 1, _LONGEST_BASELINE))
    turned = np.concatenate([[0], np.cumsum(wrap_degrees(steps))])
    widths = (turned[lag:] - turned[:-lag]) / (used[lag:] - used[:-lag])
    widths = np.pad(_running_median(widths, 2 * lag + 2), (lag // 2, (lag - 1) // 2), "edge")
    missed = angle_residual(steps, widths * gaps)
    across_gap = is_long & (np.abs(missed) > 1 + np.abs(widths) * (2 + 0.01 * gaps))
    # The median keeps a lasting jump, and removes that of a frame with one stray reflection.
    lasting = np.diff(_running_median(np.concatenate([[0], np.cumsum(missed * ~is_long)]), 2))
    jump = np.minimum(np.abs(lasting), np.abs(missed))
    return across_gap | (jump > _JUMP_WITHOUT_GAP + 3 * np.abs(widths))


def _running_median(values: F64, reach: int) -> F64:
    from scipy.ndimage import median_filter

    return median_filter(values, 2 * reach + 1, mode="mirror")


def _least_unlikely_gap(gaps: I64, ordinary: int) -> float:
    """Returns the shortest gap that is too long to be due to chance, or else infinity."""
    ascending = np.sort(gaps).astype(np.float64)
    # The gap in which a frame typically lies, judged by the shorter gaps alone.
    typical = np.concatenate([[1], np.cumsum(ascending**2) / np.cumsum(ascending)])[:-1]
    unlikely = ascending > np.maximum(ordinary, _UNLIKELY_GAPS * typical)
    return float(ascending[unlikely.argmax()]) if unlikely.any() else np.inf
