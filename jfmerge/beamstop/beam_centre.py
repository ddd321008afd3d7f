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
from jfmerge.records.arrays import F64, U8, Mask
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
_CONTRADICTED = 0.65
_AS_WELL = 1.1
_SEARCHED_WIDTHS = np.array([-2, -1.2, -0.7, -0.4, -0.2, 0, 0.2, 0.4, 0.7, 1.2, 2])
_COARSE_BLOCKS = 800
_MOST_STEPS = 40
_DISTANCE_FACTORS = (0.1, 0.2, 0.5, 2.0, 5.0, 10.0)
# More than a stop and its arm usually cover.
_LARGE_SHARE = 0.03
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

    def part(self, chosen: Mask | slice) -> "BlockSample":
        return BlockSample(self.fast[chosen], self.slow[chosen], self.level[chosen], self.noise)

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
    """The stated geometry, unless an alternative or a small shift of the beam is clearly better."""
    chosen, misfit = stated, blocks.misfit(stated)
    if alternatives:
        misfits = [blocks.misfit(each) for each in alternatives]
        if min(misfits).mean < _CLEARLY_BETTER * misfit.mean:
            misfit = min(misfits)
            chosen = alternatives[misfits.index(misfit)]
    reach = _REFINED_WIDTHS * max(stated.shape)
    shift, refined = _descend(lambda x: blocks.misfit(_shifted(chosen, x)), (0, 0), reach / 4)
    if _LEAST_SHIFT <= np.hypot(*shift) <= reach and refined.mean < _CLEARLY_BETTER * misfit.mean:
        return _shifted(chosen, shift)
    return chosen


def check_geometry(blocks: BlockSample, detector: Detector, mask: U8, misses_beam: bool) -> None:
    """Raises GeometryError if the background contradicts the geometry that gave this mask.

    A wrong centre can roughly explain a large, soft shadow. So another geometry must either fit
    better beside the mask, or fit the whole frame as well as the stated one fits beside the mask.
    It takes less where the mask is large, or lies elsewhere and `misses_beam`.
    """
    share = np.count_nonzero(mask) / mask.size
    is_large = share > _LARGE_SHARE
    clear = mask[blocks.slow.astype(int), blocks.fast.astype(int)] == 0
    beside = blocks.part(clear) if clear.sum() >= _LEAST_USABLE else blocks
    own = beside.misfit(detector)
    uneven = np.sqrt(max(own.median**2 - blocks.noise**2, 0))
    if uneven < _HARMLESS and not is_large:
        return
    most = _CLEARLY_BETTER if is_large or (misses_beam and share) else _CONTRADICTED
    trials = [(beside, Misfit(most * own.mean, _CLEARLY_BETTER * own.median))]
    if is_large:
        whole = np.multiply(blocks.misfit(detector), _CONTRADICTED)
        trials.append((blocks, Misfit(*np.minimum(whole, np.multiply(own, _AS_WELL)))))
    for sample, limit in reversed(trials):
        rivals = [_moved_beam(sample, detector)]
        rivals += _other_faults(sample, detector) if is_large else []
        misfit, objection = min(rivals)
        if misfit.mean < limit.mean and misfit.median < limit.median:
            raise GeometryError(objection)
    if is_large and uneven > _UNEVEN:
        raise GeometryError(_unfit("--beam-position, --distance, --tilt and --two-theta"))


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


def _moved_beam(blocks: BlockSample, stated: Detector) -> tuple[Misfit, str]:
    """The best fit with the beam anywhere, and what it says."""
    # Fewer blocks are enough to tell where to begin.
    coarse = blocks.part(slice(None, None, len(blocks.level) // _COARSE_BLOCKS + 1))
    foot, size = stated.normal_position, np.array(stated.shape[::-1])
    square, own = _aimed(stated, foot), stated.beam_position or foot
    grid = [own, *(tuple(size * np.add(at, 0.5)) for at in product(_SEARCHED_WIDTHS, repeat=2))]

    def search(place: Callable[[Position], Detector]) -> tuple[Position, Misfit]:
        start = min(grid, key=lambda at: coarse.misfit(place(at)))
        return _descend(lambda at: blocks.misfit(place(at)), start, size.max() / 10)

    position, misfit = search(lambda at: _shifted(square, (at[0] - foot[0], at[1] - foot[1])))
    advice = "give --beam-position {:.0f} {:.0f}".format(*position)
    is_off_frame = (np.abs(position - size / 2) > size / 2).any()
    if is_off_frame or np.hypot(*np.subtract(own, foot)) > _LEAST_SHIFT:
        advice += ", and check --two-theta and --tilt"
    swung, of_swing = search(lambda at: _aimed(stated, at))
    if of_swing.mean < _CLEARLY_BETTER * misfit.mean:
        position, misfit = swung, of_swing
        advice = "give the right --two-theta, --two-theta-axis or --tilt"
    objection = (
        f"the geometry puts the direct beam at {position_text(stated)}, but the background is "
        f"centred near pixel {position[0]:.0f}, {position[1]:.0f}; {advice}"
    )
    if np.hypot(*np.subtract(position, own)) < _LEAST_SHIFT:
        objection = _unfit("--tilt, --two-theta and --distance")
    return misfit, objection


def _other_faults(blocks: BlockSample, stated: Detector) -> list[tuple[Misfit, str]]:
    """The fits at other distances and with a lower pedestal, and what each says."""
    found = []
    ways = [stated.normal, stated.beam] if stated.beam_position else [stated.normal]
    for along, factor in product(np.array(ways), _DISTANCE_FACTORS):
        move = (factor - 1) * stated.distance / (along @ stated.normal) * along
        moved = replace(stated, origin=as_vector(stated.origin + move))
        found.append((blocks.misfit(moved), _unfit("--distance and --pixel-size")))
    for share in (0.2, 0.5, 1.0) if stated.pedestal else ():
        raised = replace(blocks, level=blocks.level + share * np.median(blocks.level))
        # Scaled back, since adding a constant lessens even the noise.
        found.append((Misfit(*np.multiply(raised.misfit(stated), 1 + share)), _unfit("--pedestal")))
    return found


def _unfit(options: str) -> str:
    return f"the background does not fit the header, so a mask would be false; check {options}"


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
