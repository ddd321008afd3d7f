"""Morphology of two-dimensional masks: SciPy's on the CPU and CuPy's on the GPU."""

from importlib import import_module
from types import ModuleType

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.records.arrays import I32, Mask


def grow(device: Device, image: Mask, reach: int) -> Mask:
    """Dilated by a square that reaches this far from its middle."""
    grown = _ndimage(device).maximum_filter(image.view(np.uint8), 2 * reach + 1, mode="nearest")
    return grown.view(np.bool_)


def shrink(device: Device, image: Mask, reach: int) -> Mask:
    """Eroded likewise. The image's border does not erode."""
    return ~grow(device, ~image, reach)


def label(device: Device, image: Mask, diagonals: bool) -> tuple[I32, int]:
    """Connected regions numbered from 1, with 0 elsewhere, and how many there are."""
    structure = np.ones((3, 3), bool) if diagonals else None
    labels, count = _ndimage(device).label(image, structure, np.int32)
    return labels, int(count)


def _ndimage(device: Device) -> ModuleType:
    return import_module("cupyx.scipy.ndimage" if device.name == "gpu" else "scipy.ndimage")
