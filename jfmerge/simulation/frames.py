"""Simulated frames, each made on demand, with the true transmission of every pixel."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.records.arrays import F32, F64, I32, Mask
from jfmerge.records.detector import Detector, as_vector
from jfmerge.simulation.background import ice_factor
from jfmerge.simulation.events import BEAM
from jfmerge.simulation.frame_settings import FrameSettings
from jfmerge.simulation.randomness import stream
from jfmerge.simulation.result import Simulation

SATURATION = 1 << 20
_GAP = -1
_SPOT_WIDTH = 1.0
_SPOT_REACH = np.arange(-4, 5)
_SPOT_B = 20.0
# Centre and standard deviations, in 1/Å.
_SOLVENT_RING, _SOLVENT_WIDTH, _AIR_WIDTH = 0.3, 0.05, 0.04
_STRIP_ROWS = 64


class Spots(NamedTuple):
    """Positions in pixels, and expected counts after any shadow."""

    fast: F64
    slow: F64
    photons: F64


@dataclass(frozen=True, eq=False)
class SimulatedFrames:
    """A `FrameSource`. Equal settings give equal frames, in whatever order they are read."""

    settings: FrameSettings
    spots: tuple[Spots, ...] | None = None
    """Those of each frame. None: random ones."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the cached images.
        return SimulatedFrames, (self.settings, self.spots)

    @property
    def count(self) -> int:
        return self.settings.frames

    @property
    def files(self) -> tuple[Path, ...]:
        return ()

    @cached_property
    def detector(self) -> Detector:
        """What the header says, errors included."""
        settings = self.settings
        claimed = settings.header_polarisation
        placed = _place(settings, np.add(self._beam_position, settings.header_beam_error))
        return placed if claimed is None else replace(placed, polarisation=claimed)

    def pixel_mask(self) -> Mask:
        return self._dead.copy()

    def usable(self) -> Mask:
        """The pixels that are neither dead nor in a gap."""
        return ~(self._dead | self._gaps)

    def transmission(self) -> F32:
        """(slow, fast): the truth, at the pixels' centres."""
        slow, fast = (np.arange(size, dtype=np.float64) + 0.5 for size in self.settings.shape)
        return self._transmission(fast[None, :], slow[:, None]).astype(np.float32)

    def read(self, index: int) -> I32:
        if not 0 <= index < self.count:
            raise IndexError(f"there is no frame {index} among {self.count}")
        random = stream(self.settings.seed, f"frame {index}")
        frame = random.poisson(self._background).astype(np.int32)
        self._add_spots(frame, self.spots[index] if self.spots else self._spots(random), random)
        np.minimum(frame, SATURATION, out=frame)
        frame[self._dead] = 0
        frame[self._gaps] = _GAP
        return frame

    @property
    def _beam_position(self) -> tuple[float, float]:
        slow, fast = self.settings.shape
        return self.settings.beam_position or (fast / 2, slow / 2)

    def _transmission(self, fast: F64, slow: F64) -> F64:
        beam_fast, beam_slow = self._beam_position
        return self.settings.shadow.transmission(fast - beam_fast, slow - beam_slow)

    def _rays(self, fast: F64, slow: F64) -> tuple[F64, F64]:
        """1/d² at these positions, and solid angle × polarisation factor."""
        settings = self.settings
        true = _place(settings, np.array(self._beam_position))
        x, y, z = (
            start + settings.pixel_size * (fast * along + slow * down)
            for start, along, down in zip(true.origin, true.fast_axis, true.slow_axis, strict=True)
        )
        length = np.sqrt(x * x + y * y + z * z)
        lost = (settings.polarisation * x * x + (1 - settings.polarisation) * y * y) / length**2
        inverse_d2 = np.maximum(2 * (1 + z / length), 0) / settings.wavelength**2
        return inverse_d2, (true.distance / length) ** 3 * (1 - lost)

    @cached_property
    def _background(self) -> F32:
        settings = self.settings
        slow, fast = (np.arange(size, dtype=np.float64) + 0.5 for size in settings.shape)
        scatter = np.empty(settings.shape, np.float32)
        for first in range(0, len(slow), _STRIP_ROWS):
            rows = slice(first, first + _STRIP_ROWS)
            inverse_d2, acceptance = self._rays(fast[None, :], slow[rows, None])
            scatter[rows] = acceptance * _scatter(settings, inverse_d2)
        scatter *= self.transmission() / scatter.mean(dtype=np.float64)
        if settings.leak:
            middle = np.add(self._beam_position, settings.leak_offset)
            across = np.exp(-(((fast - middle[0]) / settings.leak_width) ** 2) / 2)
            down = np.exp(-(((slow - middle[1]) / settings.leak_width) ** 2) / 2)
            scatter += settings.leak * np.outer(down, across)
        return scatter * np.float32(settings.background)

    @cached_property
    def _gaps(self) -> Mask:
        settings = self.settings
        if settings.module_shape is None:
            return np.zeros(settings.shape, bool)
        sizes = zip(settings.shape, settings.module_shape, settings.module_gaps, strict=True)
        rows, columns = (np.arange(size) % (module + gap) >= module for size, module, gap in sizes)
        return rows[:, None] | columns[None, :]

    @cached_property
    def _dead(self) -> Mask:
        dead = np.zeros(self.settings.shape, bool)
        count = round(self.settings.dead_pixels * dead.size)
        dead.flat[stream(self.settings.seed, "dead pixels").integers(dead.size, size=count)] = True
        return dead

    def _spots(self, random: np.random.Generator) -> Spots:
        settings = self.settings
        slow, fast = (random.uniform(0, size, settings.spots) for size in settings.shape)
        wilson = np.exp(-_SPOT_B * self._rays(fast, slow)[0] / 2)
        photons = random.exponential(settings.spot_photons * settings.background * wilson)
        return Spots(fast, slow, photons * self._transmission(fast, slow))

    def _add_spots(self, frame: I32, spots: Spots, random: np.random.Generator) -> None:
        def profile(centre: F64, size: int) -> tuple[I32, F64]:
            pixel = centre.astype(np.int32)[:, None] + _SPOT_REACH
            share = np.exp(-(((pixel + 0.5 - centre[:, None]) / _SPOT_WIDTH) ** 2) / 2)
            share /= share.sum(axis=1, keepdims=True)
            return np.clip(pixel, 0, size - 1), share * ((pixel >= 0) & (pixel < size))

        rows, down = profile(spots.slow, frame.shape[0])
        columns, across = profile(spots.fast, frame.shape[1])
        expected = spots.photons[:, None, None] * down[:, :, None] * across[:, None, :]
        counts = random.poisson(np.minimum(expected, SATURATION)).astype(np.int32)
        np.add.at(frame, (rows[:, :, None], columns[:, None, :]), counts)


def frames_of_sweep(simulation: Simulation, count: int | None = None) -> SimulatedFrames:
    """Frames with the sweep's detector, beam, shadow and spots: all, or `count` spread over it."""
    sweep, rows = simulation.settings, simulation.reflections.rows
    count = min(sweep.frames if count is None else count, sweep.frames)
    settings = FrameSettings(
        frames=count,
        shape=simulation.detector.shape,
        pixel_size=simulation.detector.pixel_size,
        distance=simulation.detector.distance,
        wavelength=sweep.wavelength,
        beam_position=simulation.detector.beam_centre,
        module_shape=None,
        dead_pixels=0.0,
        polarisation=sweep.polarisation,
        background=sweep.background,
        ice_rings=sweep.ice_rings,
        shadow=sweep.shadow,
        seed=sweep.seed,
    )
    chosen = np.arange(count) * sweep.frames // count
    starts, stops = np.searchsorted(rows["frame"], [chosen, chosen + 1])
    columns = rows["x"], rows["y"], np.maximum(rows["intensity"], 0)
    spots = tuple(
        Spots(*(column[start:stop].astype(np.float64) for column in columns))
        for start, stop in zip(starts, stops, strict=True)
    )
    return SimulatedFrames(settings, spots)


def _place(settings: FrameSettings, beam_position: F64) -> Detector:
    """Untilted, fast runs along +x and slow along −y, as in a simulated sweep."""
    turn = Rotation.from_euler("xy", [settings.tilt[0], -settings.tilt[1]], degrees=True)
    axes = turn.apply([[1.0, 0.0, 0.0], [0.0, -1.0, 0.0]])
    origin = settings.distance * np.array(BEAM) - settings.pixel_size * beam_position @ axes
    return Detector(
        shape=settings.shape,
        pixel_size=(settings.pixel_size, settings.pixel_size),
        origin=as_vector(origin),
        fast_axis=as_vector(axes[0]),
        slow_axis=as_vector(axes[1]),
        beam=BEAM,
        wavelength=settings.wavelength,
        polarisation=settings.polarisation,
        saturation=SATURATION,
    )


def _scatter(settings: FrameSettings, inverse_d2: F64) -> F64:
    """Per solid angle, on any scale."""
    inverse_d = np.sqrt(inverse_d2)
    smooth = 0.3 + 0.7 * np.exp(-6 * inverse_d2)
    smooth += settings.air_scatter / (1 + inverse_d2 / _AIR_WIDTH**2)
    smooth += settings.solvent_ring * np.exp(
        -(((inverse_d - _SOLVENT_RING) / _SOLVENT_WIDTH) ** 2) / 2
    )
    return smooth * ice_factor(settings.ice_rings, inverse_d)
