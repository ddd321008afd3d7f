"""The largest input that is taken. docs/formats.md has the same figures as a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jfmerge.errors import InputError
from jfmerge.records.sweep import Sweep


class LimitError(InputError):
    """Its message does not name the file yet."""


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, found: float) -> None:
        if found > self.most:
            count = f"{int(found):,}" if found < 1e15 else "far too many"
            raise LimitError(f"{count} {self.what}, where the limit is {self.most:,}")


ROWS = Limit(4_000_000_000, "rows")
SWEEPS = Limit(100_000, "sweeps")
SWEEP_FRAMES = Limit(1_000_000, "frames in one sweep")
FRAMES = Limit(10_000_000, "frames")
INDEX = Limit(10_000, "as the size of an index")
CELL_EDGE = Limit(10_000, "Å as an edge of the cell")
LATTICE_POINTS = Limit(20_000_000_000, "indices for this cell and resolution (see --d-min)")
PIXELS = Limit(250_000_000, "pixels in one frame")
PANELS = Limit(4_000, "panels in one detector")
ATOMS = Limit(5_000_000, "atoms")
LINE_BYTES = Limit(1_000_000, "bytes or more in one line")
SETTINGS_BYTES = Limit(10_000_000, "bytes in a file of settings")
JSON_BYTES = Limit(2_000_000_000, "bytes of JSON")

SHORTEST_CELL_EDGE = 1
EXPANSION = 200
"""Times its own size. Reflections shrink to a tenth at best."""
FREE_EXPANSION = 250_000_000
"""Bytes that any compressed file may hold, since an empty frame shrinks to nearly nothing."""


def check_totals(sweeps: Sequence[Sweep], rows: int = 0) -> None:
    """Of one input, or of a job."""
    SWEEPS.check(len(sweeps))
    FRAMES.check(sum(sweep.frames for sweep in sweeps))
    ROWS.check(rows)


def check_cell_size(cell: Sequence[float]) -> None:
    CELL_EDGE.check(max(cell[:3]))
    if (edge := min(cell[:3])) < SHORTEST_CELL_EDGE:
        raise LimitError(f"{edge:g} {CELL_EDGE.what}, where the least is {SHORTEST_CELL_EDGE}")


def check_frame_shape(shape: Sequence[int]) -> None:
    PIXELS.check(int(shape[0]) * int(shape[1]))


def check_indices(*columns: NDArray[Any]) -> None:
    for column in columns:
        INDEX.check(max(-float(column.min(initial=0)), float(column.max(initial=0))))
