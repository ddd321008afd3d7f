"""The header's geometry, checked against the rings that the background forms about the beam.

The finder compares each pixel with others at the same scattering angle. About a wrong centre the
dim side of every ring would pass for a shadow.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from jfmerge.beamstop.projection import Projection
from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.errors import InputError
from jfmerge.records.arrays import F64, U8
from jfmerge.records.detector import Detector, as_vector

_MOST_BLOCKS = 56
"""Along a side of the frame."""
_FEWEST_BLOCKS = 24
_BLOCK_PHOTONS = 1500
_LEAST_PHOTONS = 40
_LEAST_USABLE = 200
_DARK = 0.1
_NEIGHBOURS = 21
_MOST_RESIDUAL = 0.25
# Another geometry replaces the header's if it leaves at most this part of the misfit.
_CLEARLY_BETTER = 0.8
_LEAST_SHIFT = 3.0
_REFINED_WIDTHS = 0.04
# Below this typical residual, no part of a ring comes near the deficit that makes a shadow.
_HARMLESS = 0.025
_CONTRADICTED = 0.6
_SEARCHED_WIDTHS = np.array([-2, -1.2, -0.7, -0.4, -0.2, 0, 0.2, 0.4, 0.7, 1.2, 2])
_MOST_STEPS = 40
_LARGE_SHARE = 0.05
_UNEVEN = 0.1

Position = tuple[float, float]


class GeometryError(InputError):
    """The background contradicts the geometry. The caller knows which file to name."""


class _Layout(NamedTuple):
    """Square blocks of pixels, `step` apart and `across` to a row."""

    columns: int
    side: int
    step: int
    across: int


class Misfit(NamedTuple):
    """Of the residuals |ln(level of a block / level of its ring)|."""

    mean: float
    """With large ones cut. It also feels narrow rings, and so places the centre."""
    median: float
    """Shadows, which cover less than half of the lit frame, hardly change it."""


@dataclass(frozen=True, eq=False)
class BlockSample:
    """A sample of the background: positions in pixels, and photons per pixel and frame."""

    fast: F64
    slow: F64
    level: F64
    noise: float
    """The median residual that counting alone would give."""

    def misfit(self, detector: Detector) -> Misfit:
        """With the kind of polarisation that fits best, since headers often have it wrong."""
        rays, beam = detector.rays_to(self.fast, self.slow), np.array(detector.beam)
        order = np.argsort(rays @ beam, kind="stable")
        rays = rays[order]
        level = self.level[order] / np.maximum(rays @ detector.normal, 1e-3) ** 3
        up = np.array(detector.polarisation_normal)
        in_plane, across = (rays @ np.cross(up, beam)) ** 2, (rays @ up) ** 2
        found = []
        for fraction in (0.01, 0.5, 0.99):
            factor = np.maximum(1 - fraction * in_plane - (1 - fraction) * across, 1e-3)
            value = np.log(level / factor)
            residual = np.abs(value - median_filter(value, _NEIGHBOURS, mode="mirror"))
            mean = np.minimum(residual, _MOST_RESIDUAL).mean()
            found.append(Misfit(float(mean), float(np.median(residual))))
        return min(found)


def background_blocks(
    device: Device, projection: Projection, detector: Detector
) -> BlockSample | None:
    """Blocks that are as small as their counts allow. None if too few of them are lit."""
    rows, columns = detector.shape
    sample = device.download(projection.total[:: rows * columns // 4096 | 1])
    # The mean without the brightest pixels, which unlike a median also serves sparse frames.
    photons = np.minimum(sample, np.quantile(sample, 0.99) + detector.gain).mean() / detector.gain
    width = np.sqrt(rows * columns)
    side = int(min(np.sqrt(_BLOCK_PHOTONS / max(photons, 1e-6)), width / _FEWEST_BLOCKS))
    side = max(side, 3)
    step = max(side, int(width / _MOST_BLOCKS))
    down, across = rows // step, columns // step
    if down * across < _LEAST_USABLE:
        return None
    sums = device.empty(4 * down * across, np.float64)
    _add_block(device, down * across, _Layout(columns, side, step, across), projection, sums)
    total, readings, fast, slow = device.download(sums).reshape(-1, 4).T
    total = total / detector.gain
    lit = (total >= _LEAST_PHOTONS) & (readings >= 0.5 * readings.max())
    if lit.sum() >= _LEAST_USABLE:
        lit &= total >= _DARK * np.median(total[lit])
    if lit.sum() < _LEAST_USABLE:
        return None
    total, readings, fast, slow = (values[lit] for values in (total, readings, fast, slow))
    noise = 0.6745 / np.sqrt(np.median(total))
    return BlockSample(fast / readings, slow / readings, total / readings, float(noise))


def supported_geometry(
    blocks: BlockSample, stated: Detector, alternatives: Sequence[Detector]
) -> Detector:
    """The stated geometry, unless an alternative or a small shift of the beam is clearly better.

    Raises GeometryError if the background is centred somewhere else altogether.
    """
    chosen, misfit = stated, blocks.misfit(stated)
    if misfit.mean == 0:
        return stated
    others = [(blocks.misfit(each), each) for each in alternatives]
    if others and (best := min(others, key=lambda pair: pair[0]))[0].mean < (
        _CLEARLY_BETTER * misfit.mean
    ):
        misfit, chosen = best
    width = max(stated.shape)
    reach = _REFINED_WIDTHS * width
    shift, refined = _descend(lambda x: blocks.misfit(_shifted(chosen, x)), (0, 0), reach / 4)
    if _LEAST_SHIFT <= np.hypot(*shift) <= reach and refined.mean < _CLEARLY_BETTER * misfit.mean:
        chosen, misfit = _shifted(chosen, shift), refined
    elif (
        np.hypot(*shift) > reach
        and refined.mean < _CONTRADICTED * misfit.mean
        and refined.median < _CLEARLY_BETTER * misfit.median
    ):
        raise _contradiction(blocks, stated)
    is_uneven = misfit.median**2 - blocks.noise**2 > _HARMLESS**2
    if is_uneven and _best_anywhere(blocks, stated)[0].median < _CONTRADICTED * misfit.median:
        raise _contradiction(blocks, stated)
    return chosen


def check_large_mask(blocks: BlockSample, detector: Detector, mask: U8) -> None:
    """Raises GeometryError if much is masked and the rest of the background forms no rings either.

    Beside a goniometer's shadow it does. This catches a wrong geometry for which the search has
    found no better one, such as a wrong tilt.
    """
    share = np.count_nonzero(mask) / mask.size
    clear = mask[blocks.slow.astype(int), blocks.fast.astype(int)] == 0
    if share < _LARGE_SHARE or clear.sum() < _NEIGHBOURS:
        return
    rest = BlockSample(blocks.fast[clear], blocks.slow[clear], blocks.level[clear], blocks.noise)
    if (uneven := rest.misfit(detector).median) ** 2 - blocks.noise**2 > _UNEVEN**2:
        raise GeometryError(
            f"{share:.0%} of the frame would be masked, and the rest of the background strays by "
            f"{uneven:.0%} from rings about the direct beam at {position_text(detector)}, so the "
            "mask would be false; check --beam-position, --distance, --tilt and --two-theta"
        )


def position_text(detector: Detector) -> str:
    position = detector.beam_position
    return f"pixel {position[0]:.0f}, {position[1]:.0f}" if position else "no point of the frame"


def _shifted(detector: Detector, pixels: Position) -> Detector:
    """The detector moved in its own plane, so that the beam position grows by `pixels`."""
    fast, slow = np.multiply(pixels, detector.pixel_size)
    move = fast * np.array(detector.fast_axis) + slow * np.array(detector.slow_axis)
    return replace(detector, origin=as_vector(detector.origin - move))


def _aimed(detector: Detector, position: Position) -> Detector:
    """With the beam turned to that position, as if the detector had swung about the crystal."""
    beam = detector.rays_to(*np.array(position)[:, None])[0]
    up = detector.polarisation_normal - beam * (beam @ detector.polarisation_normal)
    up /= max(np.linalg.norm(up), 1e-9)
    return replace(detector, beam=as_vector(beam), polarisation_normal=as_vector(up))


def _descend(
    misfit_at: Callable[[Position], Misfit], start: Position, step: float
) -> tuple[Position, Misfit]:
    """A compass search, down to steps of a pixel."""
    at, least = start, misfit_at(start)
    for _ in range(_MOST_STEPS):
        around = [
            (at[0] + step * x, at[1] + step * y) for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))
        ]
        misfit, position = min((misfit_at(each), each) for each in around)
        if misfit < least:
            at, least = position, misfit
        elif (step := step / 2) < 1:
            break
    return at, least


def _best_anywhere(blocks: BlockSample, stated: Detector) -> tuple[Misfit, Position, bool]:
    """The best beam position, and whether the detector has swung to it or is square to the beam."""
    foot, size = stated.normal_position, np.array(stated.shape[::-1])
    square = _aimed(stated, foot)
    grid = [tuple(size * np.add(at, 0.5)) for at in product(_SEARCHED_WIDTHS, repeat=2)]

    def search(place: Callable[[Position], Detector]) -> tuple[Position, Misfit]:
        start = min(grid, key=lambda at: blocks.misfit(place(at)))
        return _descend(lambda at: blocks.misfit(place(at)), start, size.max() / 10)

    shifted, of_shift = search(lambda at: _shifted(square, (at[0] - foot[0], at[1] - foot[1])))
    swung, of_swing = search(lambda at: _aimed(stated, at))
    if of_swing.mean < _CLEARLY_BETTER * of_shift.mean:
        return of_swing, swung, True
    return of_shift, shifted, False


def _contradiction(blocks: BlockSample, stated: Detector) -> GeometryError:
    _, (fast, slow), has_swung = _best_anywhere(blocks, stated)
    advice = f"give --beam-position {fast:.0f} {slow:.0f}, or the right --two-theta"
    if has_swung:
        advice = "give the right --two-theta and --two-theta-axis, or --tilt and --beam-position"
    return GeometryError(
        f"the geometry puts the direct beam at {position_text(stated)}, but the background is "
        f"centred near pixel {fast:.0f}, {slow:.0f}, so a mask would be false; {advice}"
    )


@ItemKernel
def _add_block(block: int, layout: _Layout, projection: Projection, sums: F64) -> None:
    """Counts, readings, and the sums of the readings' fast and slow positions."""
    top = block // layout.across * layout.step
    left = block % layout.across * layout.step
    total = 0.0
    readings = 0.0
    fast = 0.0
    slow = 0.0
    for row in range(top, top + layout.side):
        for column in range(left, left + layout.side):
            weight = float(projection.readings[row * layout.columns + column])
            total += float(projection.total[row * layout.columns + column])
            readings += weight
            fast += weight * (column + 0.5)
            slow += weight * (row + 0.5)
    sums[4 * block] = total
    sums[4 * block + 1] = readings
    sums[4 * block + 2] = fast
    sums[4 * block + 3] = slow
