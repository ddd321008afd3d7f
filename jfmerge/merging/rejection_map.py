"""Where on the detector the outliers lie."""

from dataclasses import dataclass

from jfmerge.records.arrays import I64


@dataclass(frozen=True, eq=False)
class RejectionMap:
    """Counts in square cells, the first of which begins at pixel (0, 0)."""

    cell_pixels: int
    fulls: I64
    """(slow, fast): the fulls that were merged or rejected as outliers."""
    outliers: I64
