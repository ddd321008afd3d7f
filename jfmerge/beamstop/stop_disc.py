"""A leak at the stop's rim hides part of its outline, which the rest of a round stop gives."""

import numpy as np
from scipy.ndimage import distance_transform_edt

from jfmerge.beamstop.cells import CELL, Grid
from jfmerge.compute.device import Device
from jfmerge.records.arrays import F32, U8, Mask

_LEAST_RADIUS = 30
_WINDOW_RADII = 1.8
_MOST_SAMPLES = 200
_RIM = 3
_SEEN_RIM = 0.5


def complete_disc(
    device: Device,
    grid: Grid,
    mask: U8,
    expected: F32,
    glare: Mask,
    beam: tuple[int, int],
    radius: float,
) -> None:
    """Masks, in place, the glare within the stop, which is about `radius` from (row, column)."""
    reach = _WINDOW_RADII * max(radius, _LEAST_RADIUS)
    cells = tuple(
        slice(max(int(at - reach) // CELL, 0), int(at + reach) // CELL + 1) for at in beam
    )
    pixels = tuple(slice(CELL * span.start, CELL * span.stop) for span in cells)
    if not glare[cells].any():
        return
    window = mask.reshape(grid.rows, grid.columns)[pixels]
    unread = expected.reshape(grid.rows, grid.columns)[pixels] <= 0
    bright = glare[cells].repeat(CELL, axis=0).repeat(CELL, axis=1)
    bright = bright[: window.shape[0], : window.shape[1]]
    step = max(window.shape) // _MOST_SAMPLES + 1
    dark, hidden = (device.download(x[::step, ::step]) for x in (window != 0, bright | unread))
    row, column, room = (step * value for value in _largest_disc(dark, hidden))
    down, across = (device.xp.arange(size, dtype=np.float32) for size in window.shape)
    inside = (down[:, None] - row) ** 2 + (across - column) ** 2 < room**2
    window |= inside & bright & ~unread


def _largest_disc(dark: Mask, hidden: Mask) -> tuple[int, int, float]:
    """Row, column and radius, without a clear pixel. 0 unless most of its rim is seen dark."""
    room = distance_transform_edt(np.pad(dark | hidden, 1))[1:-1, 1:-1]
    row, column = np.unravel_index(np.argmax(room), room.shape)
    rows, columns = np.ogrid[: dark.shape[0], : dark.shape[1]]
    depth = room[row, column] - np.hypot(rows - row, columns - column)
    rim = dark[(depth > 0) & (depth <= _RIM)]
    seen = len(rim) > 0 and rim.mean() > _SEEN_RIM
    return int(row), int(column), float(room[row, column]) if seen else 0.0
