"""The outliers on the detector as inline SVG, with the first pixel at the top left."""

import numpy as np

from jfmerge.merging.rejection_map import RejectionMap
from jfmerge.records.arrays import I64

_MOST_CELLS = 32
# So that a lone outlier is not drawn at full strength.
_LEAST_DARKEST = 5


def rejections_html(rejections: RejectionMap) -> str:
    step = -(-max(rejections.fulls.shape) // _MOST_CELLS)
    fulls, outliers = (_pooled(counts, step) for counts in (rejections.fulls, rejections.outliers))
    pixels, darkest = step * rejections.cell_pixels, max(int(outliers.max()), _LEAST_DARKEST)
    lit = "".join(f"M{x},{y}h1v1h-1z" for y, x in np.argwhere(fulls).tolist())
    marks = "".join(
        f'<path d="M{x},{y}h1v1h-1z" opacity="{0.15 + 0.85 * outliers[y, x] / darkest:.2f}">'
        f"<title>{outliers[y, x]} of {fulls[y, x]} fulls at x {x * pixels} to {(x + 1) * pixels}, "
        f"y {y * pixels} to {(y + 1) * pixels}</title></path>"
        for y, x in np.argwhere(outliers).tolist()
    )
    slow, fast = fulls.shape
    return (
        '<div class="plot detector"><div class="title"><b>Outliers on the detector</b></div>'
        f'<svg viewBox="0 0 {fast} {slow}" role="img" aria-label="Outliers on the detector">'
        f'<path class="lit" d="{lit}"/><g class="marks">{marks}</g></svg>'
        f'<div class="dim">{outliers.sum():,} of {fulls.sum():,} fulls; at most {outliers.max()} '
        f"in a cell of {pixels} pixels. The first pixel is at the top left.</div></div>"
    )


def _pooled(counts: I64, step: int) -> I64:
    for axis in (0, 1):
        counts = np.add.reduceat(counts, np.arange(0, counts.shape[axis], step), axis)
    return counts
