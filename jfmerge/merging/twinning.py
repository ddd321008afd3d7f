"""The twinning tests: the L test and the second moment of the acentric intensities.

For neighbouring reflections that no twin law relates, L = (I₁ − I₂) / (I₁ + I₂). ⟨|L|⟩ is 1/2 for
an untwinned crystal and 3/8 for a perfect twin, and ⟨I²⟩ / ⟨I⟩² is 2 and 1.5. Both are corrected
for noise here. Padilla and Yeates, Acta Cryst. D59 (2003) 1124.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.falloff import Falloff, Normalised
from jfmerge.merging.intensities import EQUAL_WITHIN, Intensities
from jfmerge.merging.patterson import PattersonPeak, interference
from jfmerge.merging.thin_shells import count_up_to
from jfmerge.records.arrays import F64, I32, I64, U8
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import DENOMINATOR, PACKING, packed_image, unpack_index

UNTWINNED_L, PERFECT_L = 0.5, 0.375
# ⟨|L|⟩ at a twin fraction of 7 %. Overlapping spots can take an untwinned crystal part way there.
_MAX_TWINNED_L = 0.455
# Without a twin law, only a twin merged across its operator is left, and that looks perfect.
_MAX_HIDDEN_L = 0.415
_SIGNIFICANCE = 4.5
_D_MAX = 10.0
_MIN_SIGNAL = 4.0
_MIN_PAIRS, _MAX_REFLECTIONS = 100, 8000
_NEIGHBOURS = 3
_TRIAL_PAIRS = 4000
# Steps are even, since adjacent reflections correlate and many translations are half a cell.
_STEPS = np.array([step for step in product(range(-6, 7, 2), repeat=3) if step > (0, 0, 0)])
_PLOTTED = 20
# The spread of |L| without twinning; with it, less.
_L_SPREAD = 12**-0.5


@dataclass(frozen=True, kw_only=True)
class Twinning:
    """The results of the twinning tests."""

    found: bool
    mean_l: float
    """⟨|L|⟩, corrected for noise."""
    mean_l_error: float
    raw_mean_l: float
    """⟨|L|⟩ as measured."""
    second_moment: float
    """⟨I²⟩ / ⟨I⟩², corrected for noise."""
    fraction: float
    """The twin fraction that gives this ⟨|L|⟩."""
    reflections: int
    pairs: int
    cumulative_l: list[float]
    """The share of pairs with |L| up to 0, 0.05, ... 1."""


class _Paired(NamedTuple):
    partner: I32
    """(steps, reflections): the row that lies one step further, or −1."""
    value: F64
    sigma: F64
    noise: F64


def find_twinning(
    data: Intensities, falloff: Falloff, peak: PattersonPeak | None, has_twin_law: bool
) -> Twinning | None:
    """Returns the tests' results, or None if too few reflections stand well above the noise.

    A translation in `peak` is allowed for. Without a possible twin law, only a nearly perfect twin
    is reported.
    """
    device, translation = data.device, np.array(peak.position) if peak and peak.found else None
    sample = _candidates(data, falloff)
    if translation is not None and len(sample.key):
        sample = _without_modulation(device, data.crystal, sample, translation)
    # Selected by expected intensity, since a cut on the measured one would pass for twinning.
    sample = device.take(sample, device.where(sample.noise < 1 / _MIN_SIGNAL))
    steps = device.upload(_neighbour_steps(data.crystal, translation) @ PACKING)
    partners = device.empty(_NEIGHBOURS * len(sample.key), np.int32)
    _find_partners(device, len(partners), sample.key, steps, partners)
    columns = _Paired(partners, sample.value, sample.sigma, sample.noise)
    partners, value, sigma, noise = device.download_record(columns)
    paired = np.flatnonzero(partners >= 0)
    if len(paired) < _MIN_PAIRS:
        return None

    sizes = _l_sizes(np.tile(value, _NEIGHBOURS).take(paired), value.take(partners.take(paired)))
    raw_mean_l, mean = float(sizes.mean()), float(value.mean())
    tried = paired.take(np.arange(_TRIAL_PAIRS) * len(paired) // _TRIAL_PAIRS)
    pairs = np.array([tried % len(value), partners.take(tried)])
    mean_l = _without_noise(raw_mean_l, noise.take(pairs))
    by_size = np.bincount(np.ceil(sizes * _PLOTTED).astype(np.intp), minlength=_PLOTTED + 1)
    # Pairs share their reflections, so the smaller of the two counts gives the error.
    error = _L_SPREAD / min(len(sizes), len(value)) ** 0.5
    limit = _MAX_TWINNED_L if has_twin_law else _MAX_HIDDEN_L
    return Twinning(
        found=mean_l < min(limit, UNTWINNED_L - _SIGNIFICANCE * error),
        mean_l=mean_l,
        mean_l_error=error,
        raw_mean_l=raw_mean_l,
        second_moment=float((value @ value - sigma @ sigma) / len(value) / mean**2),
        fraction=twin_fraction(mean_l),
        reflections=len(value),
        pairs=len(sizes),
        cumulative_l=(by_size.cumsum() / len(sizes)).round(4).tolist(),
    )


def twin_fraction(mean_l: float) -> float:
    """Returns the twin fraction, from 0 to 0.5, that gives this ⟨|L|⟩."""
    return float(np.interp(mean_l, *_mean_l_by_fraction()))


@cache
def _mean_l_by_fraction() -> tuple[F64, F64]:
    alpha = np.linspace(0.49, 0.002, 100)
    both, apart = alpha * (1 - alpha), (1 - 2 * alpha) ** 2
    curve = (apart * (1 - 6 * both) - 8 * both**2 * np.log(4 * both)) / (2 * apart**2)
    return np.array([PERFECT_L, *curve, UNTWINNED_L]), np.array([0.5, *alpha, 0])


def _l_sizes(one: F64, other: F64) -> F64:
    return np.abs(one - other) / (np.abs(one) + np.abs(other) + 1e-30)


def _without_noise(mean_l: float, noises: F64) -> float:
    """Returns ⟨|L|⟩ without the rise that noise causes, which simulated pairs measure."""
    deviates, major, to_minor = _trial_pairs()
    errors, corrected = noises * deviates, mean_l
    for _ in range(2):
        true = major + twin_fraction(corrected) * to_minor
        noisy = (_l_sizes(*(true + errors)).sum() + _l_sizes(*(true - errors)).sum()) / 2
        corrected = mean_l - float(noisy - _l_sizes(*true).sum()) / _TRIAL_PAIRS
    return corrected


@cache
def _trial_pairs() -> tuple[F64, F64, F64]:
    """Returns (2, pairs) normal deviates, intensities of one domain, and what the other's add."""
    random = np.random.default_rng(0)
    deviates = random.normal(size=(2, _TRIAL_PAIRS))
    major, minor = random.exponential(size=(2, 2, _TRIAL_PAIRS))
    return deviates, major, minor - major


def _candidates(data: Intensities, falloff: Falloff) -> Normalised:
    """Returns the innermost acentric reflections that twinning would affect, sorted by index."""
    device, columns = data.device, data.columns
    rows = device.where((columns.centric == 0) & (columns.inverse_d2 > _D_MAX**-2))
    rows, last = rows[:_MAX_REFLECTIONS], rows[_MAX_REFLECTIONS : _MAX_REFLECTIONS + 1]
    usable, images = device.empty(len(rows), np.uint8), data.crystal.symmetry.lattice_images
    given = columns.key, columns.inverse_d2, device.upload(images + DENOMINATOR * PACKING)
    _mark_usable(device, len(rows), rows, last, *given, usable)
    rows = rows.take(device.where(usable))
    return falloff.normalised(data, rows.take(device.sort_order(columns.key.take(rows))))


@ItemKernel
def _mark_usable(
    j: int, rows: I32, last: I32, key: I64, inverse_d2: F64, with_inverse: I64, usable: U8
) -> None:
    """Leaves out the reflections that are as far out as the `last`, if there is one, and those
    that a twin law maps onto their Friedel mate, and so leaves untwinned.
    """
    u, found = int(rows[j]), 1
    if last.size > 0 and inverse_d2[u] * (1.0 + EQUAL_WITHIN) > inverse_d2[last[0]]:
        found = 0
    h, k, l = unpack_index(int(key[u]))
    for n in range(with_inverse.size // 3):
        if packed_image(with_inverse, n, h, k, l) == 0:
            found = 0
    usable[j] = found


def _without_modulation(
    device: Device, crystal: Crystal, sample: Normalised, translation: F64
) -> Normalised:
    """Returns the sample divided by the factor by which a translation raises each intensity."""
    wave, copies = (
        device.empty(len(sample.key), np.float64),
        crystal.symmetry.rotations @ translation,
    )
    _interfere(device, len(wave), sample.key, device.upload(copies), wave)
    depth = float(((sample.value - 1) * wave).sum()) / max(float((wave * wave).sum()), 1)
    factor = device.xp.maximum(1 + depth * wave, 0.02)
    return sample._replace(
        value=sample.value / factor, sigma=sample.sigma / factor, noise=sample.noise / factor
    )


@ItemKernel
def _interfere(j: int, key: I64, copies: F64, wave: F64) -> None:
    wave[j] = interference(copies, 0, copies.size // 3, int(key[j]))


def _neighbour_steps(crystal: Crystal, translation: F64 | None) -> I64:
    """Returns the shortest steps between reflections that a pseudo-translation treats alike."""
    symmetry = crystal.symmetry
    steps = _STEPS[~(_STEPS @ symmetry.centrings.T % DENOMINATOR).any(axis=1)]
    misfit = np.zeros(len(steps))
    if translation is not None:
        alike = np.cos(2 * np.pi * steps @ (symmetry.rotations @ translation).T).mean(axis=1)
        misfit = np.floor(10 * (1 - alike).clip(0))
    length = np.linalg.norm(steps @ symmetry.reciprocal_axes, axis=1)
    return steps[np.lexsort((length, misfit))[:_NEIGHBOURS]]


@ItemKernel
def _find_partners(i: int, keys: I64, steps: I64, partners: I32) -> None:
    wanted = int(keys[i % keys.size]) + int(steps[i // keys.size])
    row = count_up_to(keys, wanted) - 1
    partners[i] = row if row >= 0 and keys[row] == wanted else -1
