"""The sweeps that DIALS writes one after another under a single diffrn_id."""

from itertools import pairwise

import numpy as np

from jfmerge.formats.frame_gaps import wrapped
from jfmerge.formats.mtz_runs import Run, scan_of
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I64

# Rows on either side of a restart. Within a sweep the images ascend only roughly.
_WINDOW = 15
# Of a sweep's rows per image. Integration appends fewer than this in a second round.
_LEAST_DENSITY = 1 / 3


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
