"""The background without a shadow, fitted on the host to a table of rings and sectors."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import grey_opening

from jfmerge.beamstop.blocked_rings import stop_radius
from jfmerge.records.arrays import F64, I64, Mask
from jfmerge.records.detector import Detector

SECTORS = 32

_AZIMUTH = (np.arange(SECTORS) + 0.5) * 2 * np.pi / SECTORS - np.pi
_WAVES = np.stack([wave(n * _AZIMUTH) for n in (1, 2) for wave in (np.cos, np.sin)], axis=1)
_BASIS = np.column_stack([np.ones(SECTORS), _WAVES])
# How far real backgrounds stray from the model: in one sector, and in each harmonic of a band.
_SECTOR_SCATTER = 0.05
_RESTRAINT = np.diag(np.array([1.0, 0.05, 0.05, 0.1, 0.1]) ** -2)
_TOLERANCE = 0.22
_AS_BRIGHT = 0.95
_ROUNDS = 3
_NARROWEST_BAND = 6
_BANDS_PER_E_FOLD = 16
_RING_COUNTS = 3000
_SMOOTHING_REACHES = (0, 1, 2, 3, 5, 8, 12)
# The first three rings of ice, in 1/Å, which an error in the beam position smears into one.
_SHARP_RING = 0.045
_SMEAR_PIXELS = 12
_CORNER_RINGS = 24
_CORNER_DROP = 0.67


class Baseline(NamedTuple):
    """A pixel expects exposure × polarisation factor × level × (1 + harmonics)."""

    level: F64
    """(rings,) counts per frame and unit of solid angle."""
    trust: F64
    """(rings,) the square of the share of the level that is no sharp peak."""
    harmonics: F64
    """(rings, 4) of cos φ, sin φ, cos 2φ and sin 2φ."""
    polarisation: float
    stop_radius: float


def fit_baseline(counts: F64, exposure: F64, scale: float, detector: Detector) -> Baseline:
    """From (rings, sectors) sums of counts and of frames × solid angle, with `Rays.scale`."""
    rings = np.arange(len(counts))
    starts = _band_starts(len(rings))
    band = np.searchsorted(starts, rings, side="right") - 1
    middles = (starts + np.append(starts[1:], len(rings)) - 1) / 2

    def in_bands(table: F64) -> F64:
        return np.add.reduceat(table, starts)

    observed = in_bands(counts)
    # A gap hides other rings of a band from each sector, so the rings' own levels weigh them.
    # Half a count keeps a ring that has none from passing for one that was not seen.
    rough = _ratio(counts.sum(axis=1) + 0.5, exposure.sum(axis=1))
    expected = in_bands(exposure * rough[:, None])
    fraction = _polarisation(observed, expected, middles / scale, detector.polarisation)
    expected *= _polarisation_factor(middles / scale, fraction)
    flat = in_bands(exposure) * _polarisation_factor(middles / scale, fraction)
    typical = _typical_ratio(observed, expected, _ratio(observed, flat), middles < len(rings) / 3)
    lit, harmonics = _fit_sectors(observed, expected, typical)

    weight = exposure * _polarisation_factor(rings / scale, fraction)
    weight *= (lit * np.maximum(1 + harmonics @ _WAVES.T, 0.1))[band]
    lit_counts, lit_exposure = (counts * lit[band]).sum(axis=1), weight.sum(axis=1)
    level = _smoothed(lit_counts, lit_exposure)
    by_ring = np.stack([np.interp(rings, middles, term) for term in harmonics.T], axis=1)

    radius = stop_radius(level, lit_exposure, rings / (scale * detector.wavelength))
    level[:radius], by_ring[:radius] = level[radius], 0
    widest = round(_SHARP_RING * detector.wavelength * scale) + _SMEAR_PIXELS
    # Padded, or air scatter that rises toward a small stop would pass for a sharp peak.
    least = grey_opening(np.pad(level, widest, mode="edge"), widest | 1)[widest:-widest]
    _hold_into_corner(level, least, exposure.sum(axis=1))
    return Baseline(level, _ratio(least, level) ** 2, by_ring, fraction, float(radius))


def _band_starts(rings: int) -> I64:
    starts = [0]
    while (start := starts[-1] + max(_NARROWEST_BAND, starts[-1] // _BANDS_PER_E_FOLD)) < rings:
        starts.append(start)
    return np.array(starts)


def _ratio(top: F64, bottom: F64) -> F64:
    return np.divide(top, bottom, out=np.zeros(top.shape), where=bottom > 0)


def _polarisation_factor(two_sin_theta: F64, fraction: float) -> F64:
    """(n, sectors); Kahn et al. (1982), J. Appl. Cryst. 15, 330."""
    sin2_two_theta = np.maximum(two_sin_theta**2 * (1 - two_sin_theta**2 / 4), 0)
    return 1 - np.outer(sin2_two_theta, 0.5 + (fraction - 0.5) * np.cos(2 * _AZIMUTH))


def _polarisation(observed: F64, expected: F64, two_sin_theta: F64, claimed: float) -> float:
    """The fraction that makes the bands most even. Headers often have it wrong, or turned."""
    seen, plain = expected > 0, _ratio(observed, expected)

    def unevenness(fraction: float) -> float:
        ratio = plain / _polarisation_factor(two_sin_theta, fraction)
        relative = _ratio(ratio, _quantile(ratio, seen, 0.5))
        return float(np.minimum(np.abs(relative - 1), _TOLERANCE)[seen].sum())

    return min([claimed, *np.linspace(0, 1, 6).tolist()], key=unevenness)


def _quantile(values: F64, among: Mask, share: float | F64) -> F64:
    """(bands, 1) over the chosen sectors of each band; 0 where there are none."""
    ordered = np.sort(np.where(among, values, np.inf), axis=1)
    found = ordered[np.arange(len(values)), (among.sum(axis=1) * share).astype(int)]
    return np.where(np.isfinite(found), found, 0)[:, None]


def _typical_ratio(observed: F64, expected: F64, level: F64, inner: Mask) -> F64:
    """(bands, 1) of the sectors that are neither shadowed nor brightened."""
    ratio, seen = _ratio(observed, expected), expected > 0
    # Far out, a goniometer may cover most of a band.
    typical = _quantile(ratio, seen, np.where(inner, 0.5, 0.75))
    for _ in range(_ROUNDS):
        typical = _quantile(ratio, seen & (ratio >= typical / 2), 0.5)
    # Near the beam, a leak may brighten most of one. Sectors as bright as the next band are lit.
    to_level = _ratio(level.sum(axis=1), ratio.sum(axis=1))
    for band in np.flatnonzero(inner[:-1])[::-1]:
        outside = typical[band + 1, 0] * to_level[band + 1]
        lit = np.sort(ratio[band, seen[band] & (level[band] >= _AS_BRIGHT * outside)])
        if len(lit) and outside > 0:
            typical[band] = np.minimum(typical[band], lit[len(lit) // 4])
    return typical


def _fit_sectors(observed: F64, expected: F64, typical: F64) -> tuple[Mask, F64]:
    """Which (bands, sectors) show the plain background, and the (bands, 4) harmonics of those."""
    ratio, seen = _ratio(observed, expected), expected > 0
    relative = _ratio(ratio, typical)
    variance = 1 / np.maximum(expected * typical, 1)
    model = np.ones(ratio.shape)
    for _ in range(_ROUNDS):
        lit = seen & (np.abs(relative - model) <= np.maximum(_TOLERANCE, 2.5 * np.sqrt(variance)))
        weight = lit / (variance + _SECTOR_SCATTER**2)
        normal = np.einsum("bs,sij->bij", weight, _BASIS[:, :, None] * _BASIS[:, None]) + _RESTRAINT
        right = np.einsum("bs,si->bi", weight * (relative - 1), _BASIS)
        terms = np.linalg.solve(normal, right[..., None])[..., 0]
        model = 1 + np.einsum("bi,si->bs", terms, _BASIS)
    # Most sectors of a band behind the stop may have no count at all.
    empty = typical[:, 0] == 0
    lit[empty], terms[empty] = seen[empty], 0
    return lit, terms[:, 1:] / np.maximum(1 + terms[:, :1], 0.5)


def _smoothed(counts: F64, exposure: F64) -> F64:
    """Each ring's level, pooled with as few neighbours as give it enough counts."""
    rings = np.arange(len(counts))
    sums = np.cumsum(np.pad([counts, exposure], ((0, 0), (1, 0))), axis=1)
    level, mean = np.zeros(len(rings)), _ratio(*sums[:, -1:])
    for reach in reversed(_SMOOTHING_REACHES):
        first, stop = np.maximum(rings - reach, 0), np.minimum(rings + reach + 1, len(rings))
        pooled, exposed = sums[:, stop] - sums[:, first]
        # Rings behind the stop have no counts, and would reach out to the lit ones.
        enough = (np.maximum(pooled, exposed * mean) >= _RING_COUNTS) | (
            reach == _SMOOTHING_REACHES[-1]
        )
        level[enough] = _ratio(pooled, exposed)[enough]
    return level


def _hold_into_corner(level: F64, least: F64, exposure: F64) -> None:
    """The last rings are arcs so short that an arm can cover them and pass for their level."""
    first = max(int(np.flatnonzero(exposure).max(initial=0)) - _CORNER_RINGS, 0)
    covered = first + np.flatnonzero(level[first:] < _CORNER_DROP * least[first])
    level[covered] = least[covered] = least[first]
