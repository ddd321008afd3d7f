"""The table of an MTZ file, written a slice at a time. gemmi would hold three copies of it."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.disk.threads import side_by_side
from jfmerge.disk.transfer import write_at
from jfmerge.records.arrays import F32, I16, I32, I64

_RECORD = 80
_ROWS_AT_ONCE = 1 << 16


def write_table(
    path: Path, mtz: gemmi.Mtz, hkl: I16 | I32, columns: Sequence[NDArray[Any]], order: I64
) -> None:
    """`mtz` has the headers and no rows. `order` must bring equal indices together."""
    width = 3 + len(columns)
    with Path(path).open("wb", buffering=0) as file:

        def write_slice(start: int) -> F32:
            rows = order[start : start + _ROWS_AT_ONCE]
            by_column = np.empty((width, len(rows)), np.float32)
            by_column[:3] = hkl.take(rows, axis=0).T
            for own, values in zip(by_column[3:], columns, strict=True):
                own[:] = values.take(rows)
            write_at(file.fileno(), [by_column.T.copy()], _RECORD + 4 * width * start)
            return _extremes(by_column, mtz.cell)

        extremes = side_by_side(write_slice, range(0, len(order), _ROWS_AT_ONCE), len(order))
        mtz.set_data(np.concatenate([np.zeros((0, width), np.float32), *extremes]))
        opening, headers = _resized(mtz, len(order))
        write_at(file.fileno(), [opening], 0)
        write_at(file.fileno(), [headers], _RECORD + 4 * width * len(order))


def _extremes(by_column: F32, cell: gemmi.UnitCell) -> F32:
    """A few rows with the same range of each column, and of resolution, which the headers state."""
    hkl = by_column[:3]
    first = np.flatnonzero(np.append(True, (hkl[:, 1:] != hkl[:, :-1]).any(axis=0)))
    distinct = np.ascontiguousarray(hkl[:, first].T, np.int32)
    inverse_d2 = cell.calculate_1_d2_array(distinct)
    ends = np.column_stack([distinct, inverse_d2])
    rows = np.empty((2, ends.shape[1], len(by_column)), np.float32)
    rows[:, :, :3] = distinct[np.stack([ends.argmin(axis=0), ends.argmax(axis=0)])]
    rows[0, :, 3:] = np.fmin.reduce(by_column[3:], axis=1)
    rows[1, :, 3:] = np.fmax.reduce(by_column[3:], axis=1)
    return rows.reshape(-1, len(by_column))


def _resized(mtz: gemmi.Mtz, rows: int) -> tuple[bytearray, bytearray]:
    """What stands before and behind the table, as it would be for so many rows."""
    width, content = len(mtz.columns), mtz.write_to_bytes()
    opening = bytearray(content[:_RECORD])
    # In words from 1. One that outgrows 32 bits has another place.
    headers_at = _RECORD // 4 + width * rows + 1
    if headers_at < 2**31:
        struct.pack_into("=i", opening, 4, headers_at)
    else:
        struct.pack_into("=i", opening, 4, -1)
        struct.pack_into("=q", opening, 12, headers_at)
    headers = bytearray(content[_RECORD + 4 * width * mtz.nreflections :])
    at = next(n for n in range(0, len(headers), _RECORD) if headers.startswith(b"NCOL", n))
    counts = f"NCOL {width:8d} {rows:12d} {len(mtz.batches):8d}"
    headers[at : at + _RECORD] = counts.ljust(_RECORD).encode()
    return opening, headers
