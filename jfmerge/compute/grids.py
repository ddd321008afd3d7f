"""Fourier synthesis of maps and morphology of masks, by SciPy on the CPU and by CuPy on the GPU.

SciPy is imported on first use, since a job without frames or a model does not need it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.threads import in_threads, thread_count
from jfmerge.records.arrays import C64, F32, I32, Mask

_SLAB_POINTS = 1 << 16
_KEPT_PLANS: ContextVar[dict[str, tuple[object, Any]]] = ContextVar("kept_plans")


def synthesis(device: Device, halves: C64, shape: tuple[int, ...]) -> F32:
    """Returns the real maps Σₚ cₚ exp(2πi p·x), of shape (maps, *shape), in single precision.

    `halves` holds the coefficients as `rfftn` lays them out, with the last axis halved. It may be
    overwritten.
    """
    axes = tuple(range(1, len(shape) + 1))
    if device.name == "gpu":
        fft = import_module("cupyx.scipy.fft")
        with _plan(device, halves, shape, "C2R"):
            maps = fft.irfftn(halves, shape, axes, norm="forward", overwrite_x=True)
        return device.xp.ascontiguousarray(maps)
    fft = import_module("scipy.fft")
    return fft.irfftn(halves, shape, axes, "forward", overwrite_x=True, workers=thread_count())


def analysis(device: Device, values: F32, planes: Sequence[slice]) -> C64:
    """Returns the sums Σₓ ρ(x) exp(−2πi p·x) of a real 3-D map, as `rfftn` lays them out. The map
    must be 0 outside these runs of planes, which a CPU passes over.
    """
    if device.name == "gpu":
        with _plan(device, values, values.shape, "R2C"):
            return device.xp.ascontiguousarray(import_module("cupyx.scipy.fft").rfftn(values))
    fft, (nx, ny, nz) = import_module("scipy.fft"), values.shape
    halves = device.zeros(nx * ny * (nz // 2 + 1), np.complex64).reshape(nx, ny, -1)

    def transform(some: slice) -> None:
        halves[some] = fft.rfft2(values[some])

    in_threads(transform, _slabs(planes, ny * nz))
    return fft.fft(halves, axis=0, overwrite_x=True, workers=thread_count())


def synthesis_in(
    device: Device, halves: C64, shape: tuple[int, int, int], planes: Sequence[slice]
) -> F32:
    """Returns one flattened map as `synthesis` does, which need be right only in these runs of
    planes.
    """
    if device.name == "gpu":
        return synthesis(device, halves[None], shape).reshape(-1)
    fft, values = import_module("scipy.fft"), device.empty(prod(shape), np.float32)
    halves = fft.ifft(halves, None, 0, "forward", overwrite_x=True, workers=thread_count())

    def transform(some: slice) -> None:
        values.reshape(shape)[some] = fft.irfft2(halves[some], shape[1:], norm="forward")

    in_threads(transform, _slabs(planes, shape[1] * shape[2]))
    return values


def _slabs(planes: Sequence[slice], points: int) -> list[slice]:
    """Returns runs of planes of so many points, cut into slabs that fit a core's cache."""
    step = max(_SLAB_POINTS // points, 1)
    return [
        slice(at, min(at + step, run.stop))
        for run in planes
        for at in range(run.start, run.stop, step)
    ]


@contextmanager
def keeping_plans() -> Iterator[None]:
    """Inside, a GPU keeps its last plan of each direction, and with it a work area as large as the
    map. To make a plan takes longer than most transforms.
    """
    token = _KEPT_PLANS.set({})
    try:
        yield
    finally:
        _KEPT_PLANS.reset(token)


@contextmanager
def _plan(device: Device, values: Any, shape: tuple[int, ...], kind: str) -> Iterator[None]:
    """Inside, cuFFT transforms the last axes of `values` without its own cache of plans, whose work
    areas the admission controller would not know of.

    Clearing that cache afterwards would run Python's garbage collector, at 50 times a plan's cost.
    """
    kept = _KEPT_PLANS.get(None)
    # CuPy transforms an array with only one long axis by several plans of its own.
    if kept is not None and not values.flags.f_contiguous:
        if kind not in kept or kept[kind][0] != (values.shape, shape):
            kept.pop(kind, None)
            axes = tuple(range(values.ndim - len(shape), values.ndim))
            plan = import_module("cupyx.scipy.fftpack").get_fft_plan(values, shape, axes, kind)
            kept[kind] = (values.shape, shape), plan
        with kept[kind][1]:
            yield
        return
    plans = device.xp.fft.config.get_plan_cache()
    size = plans.get_size()
    plans.set_size(0)
    try:
        yield
    finally:
        plans.set_size(size)


def add_triple_product(device: Device, total: C64, first: C64, second: C64, third: C64) -> None:
    """Adds Σₐ first[i, a] second[j, a] third[k, a] to total[i, j, k], in place."""
    if device.name == "gpu":
        pairs = (first[:, None] * second).reshape(-1, first.shape[1])
        total += (pairs @ third.T).reshape(total.shape)
        return

    def add_plane(i: int) -> None:
        np.add(total[i], (second * first[i]) @ third.T, out=total[i])

    in_threads(add_plane, range(len(first)))


def fast_size(least: float) -> int:
    """Returns the smallest grid size of at least `least` that has no prime factor above 5."""
    return int(import_module("scipy.fft").next_fast_len(max(int(np.ceil(least)), 1), real=True))


def grow(device: Device, image: Mask, reach: int) -> Mask:
    """Returns a 2-D mask dilated by a square of 2 × reach + 1 pixels."""
    grown = _ndimage(device).maximum_filter(image.view(np.uint8), 2 * reach + 1, mode="nearest")
    return grown.view(np.bool_)


def shrink(device: Device, image: Mask, reach: int) -> Mask:
    """Returns a 2-D mask eroded by a square of 2 × reach + 1 pixels, but not from the image's
    border.
    """
    return ~grow(device, ~image, reach)


def label(device: Device, image: Mask, diagonals: bool) -> tuple[I32, int]:
    """Returns the connected regions of a 2-D mask, numbered from 1 with 0 elsewhere, and their
    count.
    """
    structure = np.ones((3, 3), bool) if diagonals else None
    labels, count = _ndimage(device).label(image, structure, np.int32)
    return labels, int(count)


def _ndimage(device: Device) -> ModuleType:
    return import_module("cupyx.scipy.ndimage" if device.name == "gpu" else "scipy.ndimage")
