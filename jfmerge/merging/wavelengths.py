"""Which sweeps share a wavelength, and so are averaged."""

from collections.abc import Sequence

import numpy as np

from jfmerge.records.arrays import Mask
from jfmerge.records.sweep import Sweep, frame_offsets, part_of_frames


def frames_of_sweeps(sweeps: Sequence[Sweep], chosen: Sequence[int]) -> Mask:
    return np.isin(part_of_frames(frame_offsets(sweeps)), chosen)
