"""The background counts of each pixel, and what the rings make one expect there."""

from dataclasses import dataclass
from math import atan2, pi, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.beamstop.baseline import SECTORS, Baseline, fit_baseline
from jfmerge.beamstop.projection import Projection
from jfmerge.beamstop.rays import Rays, ray, rays_of
from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.records.arrays import F32, I32, U8
from jfmerge.records.detector import Detector

# The second fit leaves out the spots and leaks that the first one shows.
_FITS = 2
_SECTORS_PER_RADIAN = SECTORS / (2 * pi)
# Off the diagonals, where the last bit of a header would choose the sector of many pixels.
_FIRST_AZIMUTH = pi + 1e-6
_LEAST_HARMONIC = 0.6


class Pixels(NamedTuple):
    """Flat images, in photons over the whole projection."""

    observed: F32
    expected: F32
    """Without a shadow; 0 where there is no reading."""
    trust: F32
    """Up to 1; low on sharp rings, which a header's error puts in the wrong place."""
    plain: U8
    """1 where a pixel measures the background: it has readings, and no spot or leak."""


@dataclass(frozen=True, eq=False)
class Background:
    pixels: Pixels
    stop_radius: float
    """Pixels, to where the rings are wholly lit again; 0 if none is blocked."""


def model_background(device: Device, projection: Projection, detector: Detector) -> Background:
    rays, size = rays_of(detector), len(projection.total)
    pixels = device.empty_record(Pixels, size)
    exposure, place = device.empty(size, np.float32), device.empty(size, np.int32)
    _prepare(device, size, rays, projection, detector.gain, pixels, exposure, place)
    rings = max(int(place.max()), 0) // SECTORS + 2
    grouping = device.group_by(place, rings * SECTORS)
    for _ in range(_FITS):
        counts, exposures = _polar_sums(grouping, pixels, exposure).reshape(2, rings, SECTORS)
        baseline = fit_baseline(counts, exposures, rays.scale, detector)
        _expect(device, size, rays, device.upload_record(baseline), exposure, pixels)
    return Background(pixels, baseline.stop_radius)


def is_bright(observed: float, expected: float) -> bool:
    """For kernels: a spot or a leak, which says nothing about the background under it."""
    return observed > 1.5 * expected + 4.0 * sqrt(expected) + 3.0


@ItemKernel
def _prepare(
    i: int,
    rays: Rays,
    projection: Projection,
    gain: float,
    pixels: Pixels,
    exposure: F32,
    place: I32,
) -> None:
    readings = float(projection.readings[i])
    x, y, ring, solid_angle = ray(rays, i)
    sector = int((atan2(y, x) + _FIRST_AZIMUTH) * _SECTORS_PER_RADIAN) % SECTORS
    place[i] = int(ring + 0.5) * SECTORS + sector if readings > 0 else -1
    exposure[i] = readings * solid_angle
    pixels.observed[i] = max(float(projection.total[i]), 0.0) / gain
    pixels.plain[i] = 1


@SumKernel
def _polar_sums(i: int, pixels: Pixels, exposure: F32) -> tuple[float, float]:
    plain = float(pixels.plain[i])
    return plain * float(pixels.observed[i]), plain * float(exposure[i])


@ItemKernel
def _expect(i: int, rays: Rays, baseline: Baseline, exposure: F32, pixels: Pixels) -> None:
    x, y, ring, _solid_angle = ray(rays, i)
    inner = min(int(ring), baseline.level.size - 2)
    outer_share = min(ring - inner, 1.0)
    level = baseline.level[inner] * (1 - outer_share) + baseline.level[inner + 1] * outer_share
    inverse = 1.0 / sqrt(x * x + y * y + 1e-30)
    cosine = x * inverse
    sine = y * inverse
    terms = 4 * inner
    harmonic = 1.0 + baseline.harmonics[terms] * cosine + baseline.harmonics[terms + 1] * sine
    harmonic += baseline.harmonics[terms + 2] * (cosine * cosine - sine * sine)
    harmonic += baseline.harmonics[terms + 3] * 2.0 * cosine * sine
    # The harmonics may only lower the expectation: a fit that overshoots must not make a shadow.
    factor = float(exposure[i]) * min(max(harmonic, _LEAST_HARMONIC), 1.0)
    factor *= max(1.0 - baseline.polarisation * x * x - (1.0 - baseline.polarisation) * y * y, 0.0)
    expected = factor * level
    pixels.expected[i] = expected
    pixels.plain[i] = int(expected > 0 and not is_bright(float(pixels.observed[i]), expected))
    pixels.trust[i] = min(baseline.trust[inner], baseline.trust[inner + 1])
