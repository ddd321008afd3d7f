"""The terms of the joint fit, and the way between their parameters and the table."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from jfmerge.corrections import bases
from jfmerge.corrections.places import Layout
from jfmerge.records.arrays import F64, I64
from jfmerge.records.sweep import Sweep, frame_offsets
from jfmerge.scaling.frames import degrees_per_frame

SWEEP_SCALE = "sweep_scale"
"""Always fitted. Its wide prior only fixes the overall scale."""

# The r.m.s. that each term is expected to have before the data are asked: in the logarithm of the
# intensity, or for B factors in Å².
STARTING_STRENGTHS = {
    SWEEP_SCALE: 3.0,
    "sweep_b": 5.0,
    "scale": 0.1,
    "decay": 2.0,
    "absorption": 0.03,
    "modules": 0.01,
    "detector": 0.01,
}

# Degrees between knots, the most intervals, and the degrees over which values are alike.
_SCALE_SPLINES = (7.5, 48, 30.0)
_DECAY_SPLINES = (20.0, 18, 90.0)
_LEAST_INTERVALS = 2
_MOST_DENSE_PARAMETERS = 600


@dataclass(frozen=True, eq=False)
class Term:
    name: str
    sweep: int | None
    """None for a term that sweeps share."""
    first_cell: int
    basis: F64
    """(cells, parameters)"""
    owner: I64 | None = None
    """For a basis that is 1 for one parameter of each cell and 0 for the others: which."""

    def values(self, parameters: F64) -> F64:
        return self.basis @ parameters if self.owner is None else parameters[self.owner]

    def gradient(self, by_cell: F64) -> F64:
        if self.owner is None:
            return by_cell @ self.basis
        return np.bincount(self.owner, by_cell, self.basis.shape[1]).astype(np.float64)

    @property
    def cells(self) -> slice:
        return slice(self.first_cell, self.first_cell + len(self.basis))


class Panel(NamedTuple):
    """Parameters whose normal matrix is formed whole, and the frames whose fulls they act on."""

    parameters: slice
    frames: slice


class Terms:
    """Parameters run sweep by sweep, and the shared ones come last."""

    def __init__(self, sweeps: Sequence[Sweep], layout: Layout, wanted: Collection[str]) -> None:
        self.layout = layout
        self._offsets = frame_offsets(sweeps)
        every = _every_term(sweeps, layout, self._offsets, wanted)
        self.terms = [term for term in every if term.name in wanted or term.name == SWEEP_SCALE]
        sizes = [term.basis.shape[1] for term in self.terms]
        self._starts = np.cumsum([0, *sizes])
        self.size = int(self._starts[-1])
        self.names = np.repeat(np.array([term.name for term in self.terms], str), sizes)

    def __iter__(self) -> Iterator[tuple[Term, slice]]:
        """Each term with its parameters."""
        return zip(self.terms, map(slice, self._starts, self._starts[1:]), strict=False)

    def table(self, parameters: F64, cells: int | None = None) -> F64:
        """Or only so many cells of it, if a term ends there."""
        table = np.zeros(cells or self.layout.size)
        for term, own in self:
            if term.first_cell < len(table) and parameters[own].any():
                table[term.cells] += term.values(parameters[own])
        return table

    def gradient(self, by_cell: F64) -> F64:
        """The transpose of `table`."""
        return np.concatenate([term.gradient(by_cell[term.cells]) for term in self.terms])

    @cached_property
    def panels(self) -> list[Panel]:
        """One for all, or if that is too large one per sweep and one for what they share."""
        everywhere = slice(0, self.layout.frames)
        if self.size <= _MOST_DENSE_PARAMETERS:
            return [Panel(slice(0, self.size), everywhere)]
        spans: dict[int | None, slice] = {}
        for term, own in self:
            spans[term.sweep] = slice(spans.get(term.sweep, own).start, own.stop)
        return [
            Panel(own, everywhere if sweep is None else slice(*self._offsets[sweep : sweep + 2]))
            for sweep, own in spans.items()
        ]

    def imitating(self, log_scale: F64, weight: F64) -> F64:
        """Parameters whose scale follows a rough estimate per frame."""
        parameters, left = np.zeros(self.size), log_scale.copy()
        for term, own in self:
            if term.name in (SWEEP_SCALE, "scale"):
                weighted = term.basis.T * weight[term.cells]
                prior = np.eye(len(weighted)) * STARTING_STRENGTHS[term.name] ** -2
                parameters[own] = np.linalg.solve(
                    weighted @ term.basis + prior, weighted @ left[term.cells]
                )
                left[term.cells] -= term.basis @ parameters[own]
        return parameters


def _every_term(
    sweeps: Sequence[Sweep], layout: Layout, offsets: I64, wanted: Collection[str]
) -> Iterator[Term]:
    for n, sweep in enumerate(sweeps):
        scale, decay = int(offsets[n]), int(offsets[n]) + layout.frames
        constant = np.ones((sweep.frames, 1))
        yield Term(SWEEP_SCALE, n, scale, constant)
        if len(sweeps) > 1:
            yield Term("sweep_b", n, decay, constant)
        if sweep.frames > 1:
            yield Term("scale", n, scale, _splines(sweep, *_SCALE_SPLINES))
            yield Term("decay", n, decay, _splines(sweep, *_DECAY_SPLINES))
        if (first := layout.first_direction[n]) is not None and "absorption" in wanted:
            yield Term("absorption", n, first, bases.spherical_harmonics())
    for face in layout.faces:
        yield Term("modules", None, face.first_cell, *bases.face_modules(face))
        yield Term("detector", None, face.first_cell, bases.face_waves(face.cells))


def _splines(sweep: Sweep, spacing: float, most_intervals: int, correlation: float) -> F64:
    degrees = sweep.frames * degrees_per_frame(sweep)
    intervals = min(max(ceil(degrees / spacing), _LEAST_INTERVALS), most_intervals)
    return bases.sweep_splines(sweep.frames, intervals, min(correlation / degrees, 1.0))
