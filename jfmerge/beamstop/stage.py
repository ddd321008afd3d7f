"""The finder as steps on blocks: runs of frames are projected, added and searched."""

from collections.abc import Sequence
from dataclasses import dataclass

from jfmerge.beamstop.finder import finder_bytes, mask_of
from jfmerge.beamstop.frame_choice import FEWEST_FRAMES, frames_needed, spread_over
from jfmerge.beamstop.options import ShadowOptions
from jfmerge.beamstop.projection import (
    AHEAD,
    BATCH,
    Projection,
    add_projections,
    in_batches,
    mean_frame,
    project,
)
from jfmerge.compute.blocks import Blocks, Each
from jfmerge.compute.device import DeviceName, get_device
from jfmerge.compute.steps import declares, row_bytes
from jfmerge.errors import InputError
from jfmerge.records.arrays import F32, U8
from jfmerge.records.detector import Detector, FrameSource
from jfmerge.records.source import Notice

MOST_RUNS = 8
"""Each run gives a whole image, and one worker adds them."""

_PROJECTION_BYTES = row_bytes(Projection)
_READING_BYTES = 4

Run = Sequence[Sequence[int]]
"""Batches of frames."""


@dataclass(frozen=True, eq=False)
class FoundShadow:
    mask: U8
    """(slow, fast), with the values of `records.detector`."""
    mean: F32
    """(slow, fast) counts per frame, without the spots; NaN where a pixel gave no reading."""
    frames: tuple[int, ...]
    """Those that were projected, from 0."""
    notices: tuple[Notice, ...]


def run_count(source: FrameSource, options: ShadowOptions, workers: int) -> int:
    """How many blocks to give `find_shadow`. The result does not depend on it."""
    frames = min(options.frames or source.count, source.count)
    return max(min(workers, MOST_RUNS, frames // (2 * BATCH)), 1)


def find_shadow(
    blocks: Blocks[object], source: FrameSource, options: ShadowOptions, device: DeviceName
) -> FoundShadow:
    """Each block projects one run of frames; what it holds is not looked at."""
    if source.count == 0:
        raise InputError("there are no frames to find the beam-stop shadow in")
    wanted = options.frames or source.count
    if options.frames is None and source.count > FEWEST_FRAMES:
        (wanted,) = blocks.first().collect(_count_frames, source, device)
    frames, n = spread_over(source.count, wanted), len(blocks)
    batches = in_batches(frames)
    runs = [batches[len(batches) * run // n : len(batches) * (run + 1) // n] for run in range(n)]
    projections = blocks.map(_project_run, source, Each(runs), n, device).shuffle().first()
    ((mask, mean, notices),) = projections.collect(_search, source.detector, device)
    return FoundShadow(mask, mean, frames, notices)


def _size(detector: Detector) -> int:
    return detector.shape[0] * detector.shape[1]


def _probe_bytes(_block: object, source: FrameSource, device: DeviceName) -> float:
    """A frame, and as much again for its decoder."""
    return 2 * _READING_BYTES * _size(source.detector) if device == "cpu" else 0


def _probe(_block: object, source: FrameSource, _device: DeviceName) -> int:
    return frames_needed(source)


@declares(_probe_bytes, load=_probe)
def _count_frames(needed: int, source: FrameSource, device: DeviceName) -> int:
    return needed


def _run_bytes(
    _block: object, source: FrameSource, run: Run, _runs: int, device: DeviceName
) -> float:
    # A decoder needs room for up to two frames of its own.
    decoded = (
        _READING_BYTES * (min(sum(map(len, run)), BATCH + AHEAD) + 2) if device == "cpu" else 0
    )
    return (_PROJECTION_BYTES + decoded) * _size(source.detector)


def _read_run(
    _block: object, source: FrameSource, run: Run, _runs: int, _device: DeviceName
) -> Projection:
    return project(source, run)


@declares(_run_bytes, load=_read_run)
def _project_run(
    projection: Projection, source: FrameSource, run: Run, runs: int, device: DeviceName
) -> list[Projection | None]:
    """Parts for a shuffle that brings every projection to the first block."""
    return [get_device(device).upload_record(projection), *[None] * (runs - 1)]


def _search_bytes(parts: Sequence[Projection], detector: Detector, device: DeviceName) -> float:
    added = _PROJECTION_BYTES * _size(detector) if len(parts) > 1 else 0
    return added + finder_bytes(get_device(device), detector)


@declares(_search_bytes)
def _search(
    parts: Sequence[Projection], detector: Detector, name: DeviceName
) -> tuple[U8, F32, tuple[Notice, ...]]:
    device = get_device(name)
    projection = add_projections(device, parts)
    mask, notices = mask_of(device, projection, detector)
    return mask, device.download(mean_frame(device, projection)).reshape(detector.shape), notices
