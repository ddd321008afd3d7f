"""From a projection to a mask."""

import math

import numpy as np

from jfmerge.beamstop.beam_centre import position_text
from jfmerge.beamstop.cells import CELL, cell_counts, grid_of
from jfmerge.beamstop.edges import trace_edges
from jfmerge.beamstop.filling import bridge, glaring_cells
from jfmerge.beamstop.grading import grade
from jfmerge.beamstop.patches import drop_specks, fill_holes
from jfmerge.beamstop.pixels import model_background
from jfmerge.beamstop.projection import Projection
from jfmerge.beamstop.regions import BOX_COUNTS, shadowed_cells
from jfmerge.beamstop.stop_disc import complete_disc
from jfmerge.compute.device import Device
from jfmerge.compute.images import grow
from jfmerge.records.arrays import F32, U8
from jfmerge.records.detector import Detector
from jfmerge.records.source import Notice

_LEAST_COUNTS = BOX_COUNTS / 64**2
"""Per pixel. With fewer, a box that can tell is wider than most arms."""
_SURE_COUNTS = 5.0
_TRUSTED = 0.7
_EDGE_CELLS = 3
_LARGEST_HOLE = 2000
_SAMPLES = 1 << 14
# A stop with its arm covers a few hundredths of a frame.
_LARGE_SHARE = 0.05
_NEAR_BEAM = 8
# Per pixel, while the background is fitted and while the edges are traced.
_MODEL_BYTES = 24
_EDGE_BYTES = 32


def mask_of(
    device: Device, projection: Projection, detector: Detector
) -> tuple[U8, tuple[Notice, ...]]:
    """The (slow, fast) mask in host memory, from a projection on the device."""
    grid, clear = grid_of(detector.shape), np.zeros(detector.shape, np.uint8)
    background = model_background(device, projection, detector)
    pixels = background.pixels
    typical = _typical_counts(device, projection, pixels.expected)
    if typical < _LEAST_COUNTS:
        return clear, (_undecided(typical),)
    notices = (_sparse(typical),) if typical < _SURE_COUNTS else ()

    trusted = pixels.plain & (pixels.trust > _TRUSTED)
    counts = cell_counts(device, grid, pixels.observed, pixels.expected, trusted)
    beam = _beam_pixel(detector)
    rough = shadowed_cells(device, grid, counts, beam)
    if not rough.any():
        return clear, (*notices, *_doubts(clear, detector))
    reach = _EDGE_CELLS + int(math.sqrt(BOX_COUNTS / typical) / (2 * CELL))
    measured = counts.expected.reshape(rough.shape) > 0
    mask = trace_edges(device, grid, pixels, rough, measured, reach)
    # Before the bridges, which enclose the clear wedge between an arm and a gap.
    fill_holes(device, grid, mask, max(math.pi * background.stop_radius**2, _LARGEST_HOLE))
    glare = glaring_cells(device, grid, pixels)
    if beam is not None:
        complete_disc(device, grid, mask, pixels.expected, glare, beam, background.stop_radius)
    mask = bridge(device, grid, pixels, mask, glare, grow(device, rough, reach))
    drop_specks(device, grid, mask, typical)
    values = grade(device, grid, pixels, mask, counts, glare, projection.peak, detector.gain)
    found = device.download(values).reshape(detector.shape)
    return found, (*notices, *_doubts(found, detector))


def finder_bytes(device: Device, detector: Detector) -> float:
    """The most that `mask_of` holds, unless over half of the frame lies near a shadow's edge."""
    per_pixel = max(_MODEL_BYTES + 1.2 * device.group_bytes, _EDGE_BYTES)
    return per_pixel * detector.shape[0] * detector.shape[1]


def misses_beam(mask: U8, detector: Detector) -> bool:
    """Whether the direct beam points at the detector, and nothing near it is masked."""
    if (beam := _beam_pixel(detector)) is None:
        return False
    return not mask[tuple(slice(max(at - _NEAR_BEAM, 0), at + _NEAR_BEAM + 1) for at in beam)].any()


def _typical_counts(device: Device, projection: Projection, expected: F32) -> float:
    """The median over the pixels that have readings."""
    sample = slice(None, None, len(expected) // _SAMPLES | 1)
    counts = device.download(expected[sample])[device.download(projection.readings[sample]) > 0]
    return float(np.median(counts)) if len(counts) else 0.0


def _beam_pixel(detector: Detector) -> tuple[int, int] | None:
    """(row, column), if the direct beam points at the detector."""
    fast, slow = np.round(detector.beam_position or (-1, -1), 3)
    rows, columns = detector.shape
    return (int(slow), int(fast)) if 0 <= slow < rows and 0 <= fast < columns else None


def _doubts(mask: U8, detector: Detector) -> list[Notice]:
    """What is unusual in a mask, although the background agrees with the geometry."""
    doubts = []
    if (share := np.count_nonzero(mask) / mask.size) > _LARGE_SHARE:
        message = (
            f"{share:.0%} of the frame is masked. A goniometer or a cryostream can cast such a "
            "shadow: look at the picture."
        )
        doubts.append(Notice("shadow_large", message))
    if misses_beam(mask, detector):
        message = (
            f"No shadow was found at the direct beam, {position_text(detector)}. If there is a "
            "stop, check --beam-position, and for a CCD --pedestal."
        )
        doubts.append(Notice("shadow_not_at_beam", message))
    return doubts


def _undecided(typical: float) -> Notice:
    return Notice(
        "shadow_undecided",
        f"The frames add up to {typical:.2g} background counts per pixel, too few to find the "
        f"beam-stop shadow ({_LEAST_COUNTS:.2g} are needed), so nothing is masked. "
        "Give more frames or a ready mask; if the frames are brighter, check their geometry.",
    )


def _sparse(typical: float) -> Notice:
    return Notice(
        "shadow_sparse",
        f"The frames add up to only {typical:.2g} background counts per pixel: the shadow's edges "
        "may be off by several pixels, and a thin or transmitting arm may be missed. "
        "More frames would help.",
    )
