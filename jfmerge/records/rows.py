"""The columns of an observation, which are the same for every input format, and the interfaces
through which rows are read.

A row's estimate of its full reflection is intensity × correction / partiality. So `intensity` is
what the detector recorded, in counts or something proportional to them: a reader divides out what
the file has already applied and puts it into `correction`. An optional value that is absent is NaN.

A reader returns a `Reading`, which yields its rows in pieces. Scaling takes its rows from a
`RowSource`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import I64
from jfmerge.records.sweep import Sweep

Rows = dict[str, NDArray[Any]]
ColumnMap = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
"""`map` over columns or over parts of one, or one that uses threads."""

REQUIRED_COLUMNS: dict[str, type[np.generic]] = {
    # Indices as measured, not reduced by symmetry.
    "h": np.int16,
    "k": np.int16,
    "l": np.int16,
    # From 0 within the sweep; for a full, the frame of its centre.
    "frame": np.int32,
    # Summed where the file has two kinds; NaN where only the profile fit is valid.
    "intensity": np.float32,
    "sigma": np.float32,
}

OPTIONAL_COLUMNS: dict[str, type[np.generic]] = {
    # Multiplies the intensity: Lorentz, polarisation, efficiency, an earlier scale. Absent: 1.
    "correction": np.float32,
    # The fraction of the event that the intensity holds. Absent: 1.
    "partiality": np.float32,
    # The profile-fitted estimate of the same quantity as `intensity`, in the same units.
    "profile_intensity": np.float32,
    "profile_sigma": np.float32,
    # Counts per pixel, and the part of sigma² that is not signal.
    "background": np.float32,
    "background_variance": np.float32,
    # |ζ|, and the Bragg angle minus the middle of the frame in degrees.
    "zeta": np.float32,
    "delta_phi": np.float32,
    # Fast and slow pixel coordinates; the first pixel spans 0 to 1.
    "x": np.float32,
    "y": np.float32,
    # The bits below. Absent: 0.
    "flags": np.uint8,
}

COLUMNS = REQUIRED_COLUMNS | OPTIONAL_COLUMNS

OVERLOADED = 1
CLIPPED = 2
ON_ICE_RING = 4
# Where the integrator numbers the parts of an event. A full among partials has both.
FIRST_PART = 8
LAST_PART = 16
# The integrator rejected this partial. It stays so that its event is known to lack a part.
REJECTED = 32

_NEUTRAL = {"correction": 1.0, "partiality": 1.0, "flags": 0}

PIECE_ROWS = 1 << 21
"""The most rows that a reader puts into one piece."""
_MAX_NAMED = 20


def absent_value(column: str) -> float:
    """Returns the value that an optional column has where a file lacks it."""
    return _NEUTRAL.get(column, np.nan)


def row_count(rows: Rows) -> int:
    return len(rows["frame"])


def take_rows(rows: Rows, selection: NDArray[Any] | slice) -> Rows:
    return {name: column[selection] for name, column in rows.items()}


def join_rows(parts: list[Rows], each: ColumnMap = map, release: bool = False) -> Rows:
    """Concatenates rows, filling in the optional columns that only some of the parts have.

    `release` takes each column out of the parts once it is joined, so as not to hold all twice.
    """
    if len(parts) == 1:
        return parts[0]
    counts = list(map(row_count, parts))

    def column(part: Rows, count: int, name: str) -> NDArray[Any]:
        if name in part:
            return part.pop(name) if release else part[name]
        return np.full(count, absent_value(name), COLUMNS[name])

    def joined(name: str) -> NDArray[Any]:
        return np.concatenate([column(*one, name) for one in zip(parts, counts, strict=True)])

    names = [name for name in COLUMNS if any(name in part for part in parts)]
    return dict(zip(names, each(joined, names), strict=True))


@dataclass(frozen=True)
class Notice:
    """A warning for the summary. Scripts match `code`; people read `message`."""

    code: str
    message: str


def listed(items: Iterable[object], separator: str = ", ") -> str:
    """Joins items for a message. Beyond the first 20, only their number is given."""
    names = [str(item) for item in items]
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return separator.join(names[:_MAX_NAMED]) + more


@dataclass(frozen=True, eq=False)
class Piece:
    """Some rows of one sweep, in any order. All pieces of a reading have the same columns."""

    sweep: int
    rows: Rows
    dropped: Mapping[str, int] = field(default_factory=dict)
    """The numbers of rows of the file that were left out of `rows`, by reason."""


@dataclass(frozen=True, eq=False)
class Reading:
    """One opened input. Its rows are read as `pieces` is consumed, which can be done only once."""

    format: str
    sweeps: tuple[Sweep, ...]
    pieces: Iterable[Piece]
    notices: tuple[Notice, ...] = ()


class RowSource(Protocol):
    """All the observations of a job, with frames numbered consecutively through its sweeps. It can
    be sent to a worker.
    """

    @property
    def sweeps(self) -> tuple[Sweep, ...]: ...

    @property
    def rows(self) -> int: ...

    @property
    def dropped(self) -> Mapping[str, int]:
        """The numbers of input rows that were left out before they reached this source,
        by reason.
        """

    @property
    def notices(self) -> tuple[Notice, ...]: ...

    def rows_per_frame(self) -> I64: ...

    def read(self, first: int, stop: int) -> Rows:
        """Returns the rows on the frames first ≤ frame < stop, always in the same order.

        Do not change them.
        """
