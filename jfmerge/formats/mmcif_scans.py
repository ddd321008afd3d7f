"""Sweeps that are not one diffrn_id each: DIALS puts several under one, and gemmi cuts one up."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from jfmerge.formats.frame_gaps import median_by_frame, wrapped
from jfmerge.formats.mtz_runs import Run, scan_of
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I64

# Rows on either side of a restart. Within a sweep the images ascend only roughly.
_WINDOW = 15
# Of a sweep's rows per image. Integration appends fewer than this in a second round.
_LEAST_DENSITY = 1 / 3
# gemmi lowers the image numbers of each diffrn_id by a multiple of this.
_IMAGE_OFFSET = 100
_FEW_ROWS = 100
_MANY_FRAGMENTS = 10


def continued_images(images: Sequence[I64], angles: Sequence[F64]) -> list[int | None]:
    """For each diffrn_id, what to add to its image numbers to go on from the one before.

    None where it begins a sweep. From an MTZ file, gemmi starts a diffrn_id after every batch
    that has no reflections.
    """
    offsets: list[int | None] = [None] * len(images)
    frames = [median_by_frame(*each) for each in zip(images, angles, strict=True)]
    typical = [angle for _, angle in frames if angle is not None]
    if len(images) < 2:
        return offsets
    used = np.concatenate([numbers for numbers, _ in frames])
    joints = np.cumsum([len(numbers) for numbers, _ in frames])[:-1] - 1
    gaps = np.diff(used)
    gaps[joints] = (gaps[joints] - 1) % _IMAGE_OFFSET + 1
    is_small = np.array(list(map(len, images))) < _FEW_ROWS
    # A sweep of its own is numbered from 1, which few fragments are.
    restarts = used[joints + 1] == 1
    steps = np.diff(np.concatenate(typical)) if len(typical) == len(images) else 0.0 * gaps
    if abs(width := np.median(steps / gaps)) > 1e-6:
        turned = np.clip(steps[joints] / width, -1e9, 1e9)
        hundreds = np.maximum(np.rint((turned - gaps[joints]) / _IMAGE_OFFSET), 0)
        across = gaps[joints] + _IMAGE_OFFSET * hundreds.astype(np.int64)
        goes_on = (np.abs(turned - across) < 2 + 0.03 * across) & (is_small[1:] | ~restarts)
    else:
        across = gaps[joints]
        goes_on = is_small[1:] & (len(images) >= _MANY_FRAGMENTS and restarts.mean() < 0.5)
    shifts = used[joints] + across - used[joints + 1]
    for at in np.flatnonzero(goes_on & (across > 1) & (across < limits.FRAMES.most)).tolist():
        offsets[at + 1] = (offsets[at] or 0) + int(shifts[at])
    return offsets


def scans_in_row_order(image: I64, angle: F64) -> list[I64]:
    """The rows of each sweep. A sweep begins where the image numbers start again."""
    edges = [0, *_restarts(image).tolist(), len(image)]
    limits.SWEEPS.check(len(edges) - 1)
    scans: list[list[I64]] = []
    for rows in (np.arange(*ends) for ends in pairwise(edges)):
        if scans and _belongs_to(scans[-1][0], rows, image, angle):
            scans[-1].append(rows)
        else:
            scans.append([rows])
    return [np.concatenate(parts) for parts in scans]


def _restarts(image: I64) -> I64:
    def falls(before: F64 | I64, after: F64 | I64) -> np.ndarray:
        return before - after > np.maximum(2, (before - image.min()) / 2)

    found = np.flatnonzero(falls(image[:-1], image[1:])) + 1
    # In a table that was sorted by index, the order tells nothing.
    if len(found) > len(image) / (2 * _WINDOW):
        return found[:0]
    found = found[(found >= _WINDOW) & (found <= len(image) - _WINDOW)]
    around = image[found[:, None] + np.arange(-_WINDOW, _WINDOW)].reshape(-1, 2, _WINDOW)
    found = found[falls(*np.median(around, axis=2).T)]
    return found[np.diff(found, prepend=-_WINDOW) >= _WINDOW]


def _belongs_to(earlier: I64, rows: I64, image: I64, angle: F64) -> bool:
    """Whether the rows are a few more of the earlier sweep, with its angle for each image."""
    start, width = scan_of(Run(0, 0, None), image[earlier], angle[earlier])
    missed = np.median(np.abs(wrapped(angle[rows] - start - width * (image[rows] + 0.5))))
    if width and missed > 1 + 2 * abs(width):
        return False
    ours, theirs = (len(each) / (np.ptp(image[each]) + 1) for each in (rows, earlier))
    return bool(ours < _LEAST_DENSITY * theirs)
