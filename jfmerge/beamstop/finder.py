"""From a projection to a mask."""

import math

import numpy as np

from jfmerge.beamstop.cells import CELL, Grid, cell_counts, grid_of
from jfmerge.beamstop.edges import trace_edges
from jfmerge.beamstop.filling import bridge, tidy
from jfmerge.beamstop.grading import grade
from jfmerge.beamstop.pixels import model_background
from jfmerge.beamstop.projection import Projection
from jfmerge.beamstop.regions import BOX_COUNTS, shadowed_cells
from jfmerge.compute.device import Device
from jfmerge.compute.images import grow
from jfmerge.records.arrays import U8
from jfmerge.records.detector import Detector
from jfmerge.records.source import Notice

_LEAST_COUNTS = BOX_COUNTS / 64**2
"""Per pixel. With fewer, a box that can tell is wider than most arms."""
_SURE_COUNTS = 2.0
_EDGE_CELLS = 3
_LARGEST_HOLE = 2000
_SAMPLES = 1 << 14


def mask_of(
    device: Device, projection: Projection, detector: Detector
) -> tuple[U8, tuple[Notice, ...]]:
    """The (slow, fast) mask in host memory, from a projection on the device."""
    grid, clear = grid_of(detector.shape), np.zeros(detector.shape, np.uint8)
    background = model_background(device, projection, detector)
    pixels = background.pixels
    step = len(pixels.expected) // _SAMPLES | 1
    sample = device.download(pixels.expected[::step])[
        device.download(projection.readings[::step]) > 0
    ]
    typical = float(np.median(sample)) if len(sample) else 0.0
    if typical < _LEAST_COUNTS:
        return clear, (_undecided(typical),)
    notices = (_sparse(typical),) if typical < _SURE_COUNTS else ()

    counts = cell_counts(device, grid, pixels.observed, pixels.least, pixels.plain)
    rough = shadowed_cells(device, grid, counts, _beam_cell(grid, detector))
    if not rough.any():
        return clear, notices
    reach = _EDGE_CELLS + int(math.sqrt(BOX_COUNTS / typical) / (2 * CELL))
    mask = trace_edges(device, grid, pixels, rough, reach)
    mask = bridge(device, grid, pixels, mask, grow(device, rough, reach))
    tidy(device, grid, mask, max(math.pi * background.stop_radius**2, _LARGEST_HOLE))
    values = grade(device, grid, pixels, counts, mask)
    return device.download(values).reshape(detector.shape), notices


def _beam_cell(grid: Grid, detector: Detector) -> int | None:
    fast, slow = detector.beam_position or (-1, -1)
    if not (0 <= fast < grid.columns and 0 <= slow < grid.rows):
        return None
    return int(slow) // CELL * grid.cell_columns + int(fast) // CELL


def _undecided(typical: float) -> Notice:
    return Notice(
        "shadow_undecided",
        f"The frames add up to {typical:.2g} background counts per pixel, too few to find the "
        f"beam-stop shadow ({_LEAST_COUNTS:.2g} are needed), so nothing is masked. "
        "Give more frames, or a ready mask.",
    )


def _sparse(typical: float) -> Notice:
    return Notice(
        "shadow_sparse",
        f"The frames add up to only {typical:.2g} background counts per pixel: the shadow's edges "
        "may be off by several pixels, and a thin or transmitting arm may be missed. "
        "More frames would help.",
    )


def finder_bytes(device: Device, detector: Detector) -> float:
    """The most that `mask_of` holds."""
    return (30 + device.group_bytes) * detector.shape[0] * detector.shape[1]
