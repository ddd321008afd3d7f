"""Frames reduced to three integer images, which add exactly and in any order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.device import Device, get_device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.errors import InputError
from jfmerge.records.arrays import F32, I16, I32
from jfmerge.records.detector import FrameSource

U16 = NDArray[np.uint16]
U32 = NDArray[np.uint32]

BATCH = 4
"""Frames added in one pass. A pass for each would cost as much as decoding them."""
_MOST_TOTAL = 2**31 - 1
_MOST_PEAK = 2**15 - 1
_TILE = 256


class Projection(NamedTuple):
    """Flat images over the valid readings. Sums and peaks stop at the top of their types."""

    total: I32
    readings: I16
    peak: I16


def project(source: FrameSource, frames: Sequence[int]) -> Projection:
    """In host memory, where frames are decoded. It holds `BATCH` frames at a time."""
    slow, fast = source.detector.shape
    projection = Projection(*(np.zeros(slow * fast, kind) for kind in (np.int32, *[np.int16] * 2)))
    for first in range(0, len(frames), BATCH):
        _add_batch(projection, source, frames[first : first + BATCH])
    unusable = np.flatnonzero(source.pixel_mask())
    for image in projection:
        image[unusable] = 0
    return projection


def add_projections(device: Device, parts: Sequence[Projection]) -> Projection:
    """The parts are on the device, and stay as they are."""
    first, *others = parts
    if not others:
        return first
    total = Projection(*(image.copy() for image in first))
    for part in others:
        _add_projection(device, len(total.total), part, total)
    return total


def mean_frame(device: Device, projection: Projection) -> F32:
    """Flat, on the device: counts per frame, and NaN where a pixel gave no reading."""
    mean = device.empty(len(projection.total), np.float32)
    _mean(device, len(mean), projection, np.nan, mean)
    return mean


def _add_batch(projection: Projection, source: FrameSource, indices: Sequence[int]) -> None:
    frames = [_read(source, index) for index in indices]
    kind = np.result_type(*frames)
    if kind.itemsize > 4:
        frames, kind = [frame.clip(-1, _MOST_TOTAL) for frame in frames], np.dtype(np.int32)
    kind = np.dtype(f"{kind.kind}{max(kind.itemsize, 2)}")
    # Seen as unsigned, a negative reading is too large, so one comparison finds both faults.
    limit = min(source.detector.saturation, int(np.iinfo(kind).max) + 1)
    cpu = get_device("cpu")
    flat = [cpu.upload(f.astype(kind, copy=False)).view(f"u{kind.itemsize}") for f in frames]
    spare = BATCH - len(flat)
    limits = _Limits(*[limit] * len(flat), *[0] * spare)
    a, b, c, d = flat + flat[:1] * spare
    kernel = _add_narrow if kind.itemsize == 2 else _add_wide
    kernel(cpu, -(-len(a) // _TILE), a, b, c, d, limits, projection)


def _read(source: FrameSource, index: int) -> NDArray[Any]:
    frame = source.read(index)
    if frame.shape != tuple(source.detector.shape):
        raise InputError(
            f"frame {index + 1} has {frame.shape} pixels, but its detector {source.detector.shape}"
        )
    return frame


class _Limits(NamedTuple):
    """Readings of each frame of a batch count if they are below this."""

    a: int
    b: int
    c: int
    d: int


def _add_readings(i: int, a: int, b: int, c: int, d: int, limits: _Limits, to: Projection) -> None:
    valid = int(a < limits.a) + int(b < limits.b) + int(c < limits.c) + int(d < limits.d)
    a = a if a < limits.a else 0
    b = b if b < limits.b else 0
    c = c if c < limits.c else 0
    d = d if d < limits.d else 0
    to.total[i] = min(int(to.total[i]) + a + b + c + d, _MOST_TOTAL)
    to.readings[i] = int(to.readings[i]) + valid
    to.peak[i] = max(int(to.peak[i]), min(max(max(a, b), max(c, d)), _MOST_PEAK))


# An item is a tile, whose indices the compiler can see are not negative: only then does it
# vectorise the loop.
@ItemKernel
def _add_narrow(tile: int, a: U16, b: U16, c: U16, d: U16, limits: _Limits, to: Projection) -> None:
    for i in range(max(tile * _TILE, 0), min((tile + 1) * _TILE, a.size)):
        _add_readings(i, int(a[i]), int(b[i]), int(c[i]), int(d[i]), limits, to)


@ItemKernel
def _add_wide(tile: int, a: U32, b: U32, c: U32, d: U32, limits: _Limits, to: Projection) -> None:
    for i in range(max(tile * _TILE, 0), min((tile + 1) * _TILE, a.size)):
        _add_readings(i, int(a[i]), int(b[i]), int(c[i]), int(d[i]), limits, to)


@ItemKernel
def _add_projection(i: int, part: Projection, to: Projection) -> None:
    to.total[i] = min(int(to.total[i]) + int(part.total[i]), _MOST_TOTAL)
    to.readings[i] = int(to.readings[i]) + int(part.readings[i])
    to.peak[i] = max(int(to.peak[i]), int(part.peak[i]))


@ItemKernel
def _mean(i: int, projection: Projection, missing: float, mean: F32) -> None:
    readings = float(projection.readings[i])
    mean[i] = float(projection.total[i]) / readings if readings > 0 else missing
