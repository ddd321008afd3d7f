"""Observations in memory as a source of rows, with no store between."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jfmerge.records import limits
from jfmerge.records.arrays import I64
from jfmerge.records.reflections import Reflections
from jfmerge.records.rows import Rows, join_rows, row_count, take_rows
from jfmerge.records.source import Notice, Reading
from jfmerge.records.sweep import Sweep, frame_offsets


@dataclass(frozen=True, eq=False)
class MemorySource:
    sweeps: tuple[Sweep, ...]
    columns: Rows
    dropped: Mapping[str, int] = field(default_factory=dict)
    notices: tuple[Notice, ...] = ()

    @classmethod
    def of(cls, inputs: Sequence[Reflections | Reading]) -> "MemorySource":
        sweeps: list[Sweep] = []
        parts: list[Rows] = []
        notices: list[Notice] = []
        dropped: Counter[str] = Counter()
        for given in inputs:
            reading = given.reading(len(given)) if isinstance(given, Reflections) else given
            limits.check_totals([*sweeps, *reading.sweeps])
            offsets = frame_offsets([*sweeps, *reading.sweeps])[len(sweeps) :].tolist()
            for piece in reading.pieces:
                frame, offset = piece.rows["frame"], offsets[piece.sweep]
                parts.append(piece.rows | {"frame": frame + offset} if offset else piece.rows)
                dropped.update(piece.dropped)
            sweeps += reading.sweeps
            notices += reading.notices
        return cls(tuple(sweeps), join_rows(parts), dict(dropped), tuple(notices))

    @property
    def rows(self) -> int:
        return row_count(self.columns)

    @cached_property
    def _in_frame_order(self) -> bool:
        frame = self.columns["frame"]
        return bool((frame[1:] >= frame[:-1]).all())

    def rows_per_frame(self) -> I64:
        frame, frames = self.columns["frame"], frame_offsets(self.sweeps)[-1]
        if self._in_frame_order:
            return np.diff(np.searchsorted(frame, np.arange(frames + 1, dtype=frame.dtype)))
        return np.bincount(frame, minlength=frames)

    def read(self, first: int, stop: int) -> Rows:
        if first <= 0 and stop >= frame_offsets(self.sweeps)[-1]:
            return self.columns
        if stop <= first:
            return take_rows(self.columns, slice(0))
        frame = self.columns["frame"]
        if self._in_frame_order:
            return take_rows(
                self.columns, slice(*np.searchsorted(frame, np.array([first, stop], frame.dtype)))
            )
        return take_rows(self.columns, np.flatnonzero((frame >= first) & (frame < stop)))
