"""How observations travel: from a reader as pieces, and to the science as a source of rows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from jfmerge.records.arrays import I64
from jfmerge.records.rows import Rows
from jfmerge.records.sweep import Sweep

PIECE_ROWS = 1 << 21
"""The most rows that a reader puts into one piece."""
_MOST_NAMED = 20


@dataclass(frozen=True)
class Notice:
    """A warning for the summary. Scripts match `code`; people read `message`."""

    code: str
    message: str


def listed(items: Iterable[object], separator: str = ", ") -> str:
    """For a notice's message, which must stay short however many there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return separator.join(names[:_MOST_NAMED]) + more


@dataclass(frozen=True, eq=False)
class Piece:
    """Some rows of one sweep, in any order. All pieces of a reading have the same columns."""

    sweep: int
    rows: Rows
    dropped: Mapping[str, int] = field(default_factory=dict)
    """Rows of the file that are not in `rows`, counted by reason."""


@dataclass(frozen=True, eq=False)
class Reading:
    """One opened input. Its rows are read as `pieces` is consumed, once."""

    format: str
    sweeps: tuple[Sweep, ...]
    pieces: Iterator[Piece]
    notices: tuple[Notice, ...] = ()


class RowSource(Protocol):
    """All observations of a job, with frames numbered straight through its sweeps. It pickles."""

    @property
    def sweeps(self) -> tuple[Sweep, ...]: ...

    @property
    def rows(self) -> int: ...

    @property
    def dropped(self) -> Mapping[str, int]:
        """Rows of the input that never reached this source, counted by reason."""

    @property
    def notices(self) -> tuple[Notice, ...]: ...

    def rows_per_frame(self) -> I64: ...

    def read(self, first: int, stop: int) -> Rows:
        """The rows on frames first ≤ frame < stop, in an order that is always the same."""
