"""Sorting rows by several columns of integers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.disk.threads import side_by_side
from jfmerge.records.arrays import I64

_ROWS_AT_ONCE = 1 << 17


def sorting_order(*keys: NDArray[Any]) -> I64:
    """Stable, with the first key the most significant. Keys must fit signed 64-bit integers."""
    rows = len(keys[0])
    if rows == 0:
        return np.zeros(0, np.int64)
    ends = side_by_side(lambda key: (int(key.min()), int(key.max())), keys, rows)
    widths = [(high - low).bit_length() for low, high in ends]
    if sum(widths) > 63:
        return np.lexsort(keys[::-1])
    # With the row's number in the lowest bits no two are equal, and NumPy's fastest sort will do.
    row_bits = rows.bit_length() if sum(widths) + rows.bit_length() <= 63 else 0
    packed = np.zeros(rows, np.int64)

    def pack(start: int) -> None:
        own = packed[start : start + _ROWS_AT_ONCE]
        for key, (low, _), width in zip(keys, ends, widths, strict=True):
            own <<= width
            own += key[start : start + _ROWS_AT_ONCE]
            own -= low
        if row_bits:
            own <<= row_bits
            own += np.arange(start, start + len(own))

    side_by_side(pack, range(0, rows, _ROWS_AT_ONCE), rows)
    if not row_bits:
        return np.argsort(packed, kind="stable")
    packed.sort()
    packed &= (1 << row_bits) - 1
    return packed
