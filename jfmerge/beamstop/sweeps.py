"""One mask for the frames of several sweeps, between which the stop may have been moved."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.beamstop.options import ShadowOptions
from jfmerge.beamstop.stage import FoundShadow, find_shadow
from jfmerge.compute.blocks import Blocks
from jfmerge.compute.device import DeviceName
from jfmerge.records.arrays import Mask
from jfmerge.records.detector import CLEAR, Detector, FrameSource, StoredFrames

_MOST_SEARCHES = 16
"""Of single sweeps. Where there are more, neighbours are searched together."""


@dataclass(frozen=True)
class _Part:
    """Consecutive frames of a source."""

    whole: FrameSource
    first: int
    count: int
    detector: Detector

    @property
    def files(self) -> tuple[Path, ...]:
        return self.whole.files

    def pixel_mask(self) -> Mask:
        return self.whole.pixel_mask()

    def read(self, index: int) -> NDArray[np.integer[Any]]:
        return self.whole.read(self.first + index)


def shadow_of_sweeps(
    blocks: Blocks[object],
    source: StoredFrames,
    options: ShadowOptions,
    device: DeviceName,
    alternatives: Sequence[Detector],
) -> FoundShadow:
    """What is shadowed in all frames together, or in any one sweep.

    Their sum shows a faint shadow best, but would hide one that only a few of the sweeps have.
    """
    found = find_shadow(blocks, source, options, device, alternatives)
    edges = np.cumsum([0, *source.sweep_lengths])
    if len(edges) <= 2:
        return found
    edges = edges[np.unique(np.linspace(0, len(edges) - 1, _MOST_SEARCHES + 1).round().astype(int))]
    mask, frames = found.mask, set(found.frames)
    for first, stop in pairwise(edges.tolist()):
        own = find_shadow(
            blocks, _Part(source, first, stop - first, found.detector), options, device
        )
        mask = np.where(mask == CLEAR, own.mask, mask)
        frames.update(first + index for index in own.frames)
    return replace(found, mask=mask, frames=tuple(sorted(frames)))
