"""The correction terms and their basis functions: scale, decay, absorption and detector response.

Each term fills a part of the table of corrections (`correction_table.py`) with basis @ parameters.

- scale, decay: cubic B-splines along the sweep
- sweep_scale, sweep_b: one scale and one B per sweep
- absorption: spherical harmonics of the diffracted beam's direction, per sweep
- modules, detector: one gain per module, and smooth functions over the detector

Each basis is scaled so that standard normal coefficients give a plausible function with an r.m.s.
of 1, in which broad shapes are larger than fine ones. So one number, the term's strength, sets its
prior.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.records.arrays import F32, F64, I32, I64, Mask
from jfmerge.records.sweep import Sweep, frame_offsets
from jfmerge.scaling.correction_table import Bases, TableCells, cells_at, fill_table
from jfmerge.scaling.frames import degrees_per_frame
from jfmerge.scaling.table_layout import CUBE_SIDE, DetectorGrid, TableLayout
from jfmerge.symmetry.indices import cube_directions

SWEEP_SCALE = "sweep_scale"
"""Always fitted. Its wide prior only fixes the overall scale."""

# The prior r.m.s. of each term before cross-validation: in ln(intensity), or for B factors in Å².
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
_MIN_INTERVALS = 2
MAX_DENSE_PARAMETERS = 600


class Term(NamedTuple):
    """One term of one sweep, which fills the table from `first_place` on."""

    name: str
    sweep: int
    """The number of sweeps, for a term that they share."""
    first_place: int
    basis: F32
    """(places, parameters)"""


class NormalBlocks(NamedTuple):
    """Diagonal blocks of the normal matrix, whose parameters act on different frames."""

    first_parameter: I32
    width: I32
    of_frame: I32
    """The normal block of each frame."""


class Terms:
    """All terms of a job. Parameters run by normal block, and within one by their term's name."""

    def __init__(
        self, sweeps: Sequence[Sweep], layout: TableLayout, wanted: Collection[str]
    ) -> None:
        self.layout = layout
        every = _every_term(sweeps, layout, frame_offsets(sweeps), wanted)
        self.terms = [term for term in every if term.name in wanted or term.name == SWEEP_SCALE]
        # Within each normal block, the terms of one name must follow each other.
        ranks = {name: n for n, name in enumerate(STARTING_STRENGTHS)}
        self.is_dense = sum(term.basis.shape[1] for term in self.terms) <= MAX_DENSE_PARAMETERS
        self.terms.sort(key=lambda term: (0 if self.is_dense else term.sweep, ranks[term.name]))
        self._widths = np.array([term.basis.shape[1] for term in self.terms], np.int32)
        self._starts = self._widths.cumsum(dtype=np.int32) - self._widths
        self.size = int(self._widths.sum())
        present = {term.name for term in self.terms}
        self.names = [name for name in STARTING_STRENGTHS if name in present]
        self.kinds: I64 = np.repeat([self.names.index(t.name) for t in self.terms], self._widths)
        """For each parameter, the position of its term's name in `names`."""

    def named(self, *names: str) -> Mask:
        """Marks the parameters of the terms with these names."""
        return np.array([name in names for name in self.names])[self.kinds]

    @cached_property
    def bases(self) -> Bases:
        """The basis functions in the form that kernels read, each distinct basis once."""
        distinct = {id(term.basis): term.basis for term in self.terms}
        sizes = [basis.size for basis in distinct.values()]
        offsets = dict(zip(distinct, accumulate(sizes, initial=0), strict=False))
        first = np.array([term.first_place for term in self.terms], np.int32)
        places = np.array([len(term.basis) for term in self.terms], np.int32)
        order = np.argsort(first, kind="stable")
        values = get_device("cpu").empty(sum(sizes), np.float32)
        return Bases(
            first_place=first[order],
            stop_place=(first + places)[order],
            first_parameter=self._starts[order],
            width=self._widths[order],
            offset=np.array([offsets[id(term.basis)] for term in self.terms], np.int64)[order],
            values=np.concatenate([basis.ravel() for basis in distinct.values()], out=values),
            term_of_parameter=np.argsort(order).astype(np.int32).repeat(self._widths),
        )

    def by_frame(self, parameters: F64) -> F64:
        """Returns (2, frames): the ln(scale) and the B that these parameters give each frame."""
        return fill_table(get_device("cpu"), self._frame_cells, parameters).reshape(2, -1)

    @cached_property
    def _frame_cells(self) -> TableCells:
        places = np.arange(2 * self.layout.frames, dtype=np.int32)
        return cells_at(get_device("cpu"), places, self.bases, np.empty_like(places))

    @cached_property
    def normal_blocks(self) -> list[NormalBlocks]:
        """One block for all parameters, or if too large, one per sweep and one for the rest."""

        def for_all_frames(first: int) -> NormalBlocks:
            first_parameter, width = np.array([[first], [self.size - first]], np.int32)
            return NormalBlocks(first_parameter, width, np.zeros(self.layout.frames, np.int32))

        if self.is_dense:
            return [for_all_frames(0)]
        sweep_of_frame = self.layout.lookup.sweep
        sweep_of_parameter = np.repeat([term.sweep for term in self.terms], self._widths)
        edges = sweep_of_parameter.searchsorted(np.arange(sweep_of_frame[-1] + 2)).astype(np.int32)
        by_sweep = NormalBlocks(edges[:-1], np.diff(edges), sweep_of_frame)
        return [by_sweep] if edges[-1] == self.size else [by_sweep, for_all_frames(edges[-1])]

    def fitted_to_scales(self, log_scale: F64, weight: F64) -> F64:
        """Returns parameters whose scale terms follow a rough ln(scale) of each frame."""
        parameters, left = np.zeros(self.size), log_scale.copy()
        for name in (SWEEP_SCALE, "scale"):
            alike: dict[int, list[int]] = {}
            for n, term in enumerate(self.terms):
                if term.name == name:
                    alike.setdefault(id(term.basis), []).append(n)
            for own in alike.values():
                basis = self.terms[own[0]].basis
                first = [self.terms[n].first_place for n in own]
                frames = np.add.outer(first, np.arange(len(basis)))
                root = np.sqrt(weight[frames, None])
                design = basis * root
                prior = np.eye(basis.shape[1]) * STARTING_STRENGTHS[name] ** -2
                right = design.swapaxes(1, 2) @ (root * left[frames, None])
                fitted = np.linalg.solve(design.swapaxes(1, 2) @ design + prior, right)[..., 0]
                parameters[self._starts[own, None] + np.arange(len(prior))] = fitted
                if name == SWEEP_SCALE:
                    left[frames] -= fitted
        return parameters


def _every_term(
    sweeps: Sequence[Sweep], layout: TableLayout, offsets: I64, wanted: Collection[str]
) -> Iterator[Term]:
    for n, sweep in enumerate(sweeps):
        scale, decay = int(offsets[n]), int(offsets[n]) + layout.frames
        constant = _constant(sweep.frames)
        yield Term(SWEEP_SCALE, n, scale, constant)
        if len(sweeps) > 1:
            yield Term("sweep_b", n, decay, constant)
        if sweep.frames > 1:
            yield Term("scale", n, scale, _splines(sweep, *_SCALE_SPLINES))
            yield Term("decay", n, decay, _splines(sweep, *_DECAY_SPLINES))
        if (first := int(layout.lookup.first_direction[n])) >= 0 and "absorption" in wanted:
            yield Term("absorption", n, first, spherical_harmonics())
    for grid in layout.grids:
        yield Term("modules", len(sweeps), grid.first_cell, module_basis(grid))
        yield Term("detector", len(sweeps), grid.first_cell, detector_basis(grid.cells))


@lru_cache(maxsize=256)
def _constant(frames: int) -> F32:
    return np.ones((frames, 1), np.float32)


def _splines(sweep: Sweep, spacing: float, max_intervals: int, correlation: float) -> F32:
    degrees = sweep.frames * degrees_per_frame(sweep)
    intervals = min(max(ceil(degrees / spacing), _MIN_INTERVALS), max_intervals)
    return sweep_splines(sweep.frames, intervals, min(correlation / degrees, 1.0))


# The basis functions.

HARMONIC_ORDER = 6
_HARMONIC_FALL = 1.0
_DETECTOR_FUNCTIONS = 48
# The correlation length, as a fraction of the detector's width.
_DETECTOR_CORRELATION = 0.3


@lru_cache(maxsize=256)
def sweep_splines(frames: int, intervals: int, correlation: float) -> F32:
    """Returns (frames, n) cubic B-splines with a mean of zero.

    `correlation` is the fraction of the sweep over which values are alike under the prior.
    """
    position = (np.arange(frames) + 0.5) / frames
    knots = np.arange(-1, intervals + 2) / intervals
    distance = np.abs(position[:, None] - knots) * intervals
    outer, inner = np.maximum(2 - distance, 0), np.maximum(1 - distance, 0)
    splines = (outer * outer * outer - 4 * inner * inner * inner) / 6
    basis = splines @ np.linalg.cholesky(_matern(knots, correlation))
    return _unit_rms(basis - basis.mean(axis=0))


@cache
def spherical_harmonics() -> F32:
    """Returns (directions, n) harmonics of orders 1 to 6, each order weaker than the one before."""
    directions = cube_directions(CUBE_SIDE)
    x, y, z = (np.vander(axis, HARMONIC_ORDER + 1, increasing=True).T for axis in directions.T)
    powers = [
        (order, a, order - c - a, c)
        for order in range(HARMONIC_ORDER + 1)
        for c in (0, 1)
        for a in range(order - c + 1)
    ]
    # Polynomials made orthogonal on the sphere, degree by degree, are the harmonics.
    polynomials = np.empty((len(powers), len(directions)))
    for row, (_, a, b, c) in zip(polynomials, powers, strict=True):
        row[:] = x[a] * y[b] * z[c]
    area = np.abs(directions).max(axis=1) ** 3
    orthogonal = np.linalg.inv(np.linalg.cholesky(polynomials * area @ polynomials.T)).T
    order = np.array([power[0] for power in powers])
    return _unit_rms(polynomials.T @ (orthogonal / (1.0 + order) ** _HARMONIC_FALL)[:, 1:])


@lru_cache(maxsize=16)
def detector_basis(cells: tuple[int, int]) -> F32:
    """Returns (cells, n): the broadest smooth functions on a grid of (slow, fast) cells."""
    (down_size, down), (across_size, across) = (
        np.linalg.eigh(_matern((np.arange(count) + 0.5) / count, _DETECTOR_CORRELATION))
        for count in cells
    )
    size = np.outer(down_size, across_size)
    # A threshold, not a count, so that functions of equal size are taken or left together.
    slow, fast = np.nonzero(size >= np.sort(size.ravel())[-_DETECTOR_FUNCTIONS] * (1 - 1e-6))
    waves = (down[:, None, slow] * across[None, :, fast] * np.sqrt(size[slow, fast])).reshape(
        -1, len(slow)
    )
    return _unit_rms(waves - waves.mean(axis=0))


def module_basis(grid: DetectorGrid) -> F32:
    """Returns (cells, modules) with 1 on each module's own cells."""
    slow, fast = grid.slow.module_of_cells(), grid.fast.module_of_cells()
    module = (slow[:, None] * (fast[-1] + 1) + fast).ravel()
    return np.eye(module[-1] + 1, dtype=np.float32).take(module, axis=0)


def _matern(points: F64, length: float) -> F64:
    distance = np.sqrt(3) * np.abs(points[:, None] - points) / length
    return (1 + distance) * np.exp(-distance) + 1e-6 * np.eye(len(points))


def _unit_rms(basis: F64) -> F32:
    size = max(np.linalg.norm(basis) / np.sqrt(len(basis)), 1e-300)
    return np.divide(basis, size, out=np.empty(basis.shape, np.float32))
