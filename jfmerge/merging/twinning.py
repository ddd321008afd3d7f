"""The twinning tests: the L test and the second moment of the acentric intensities.

For neighbouring reflections that no twin law relates, L = (I₁ − I₂) / (I₁ + I₂). ⟨|L|⟩ is 1/2 for
an untwinned crystal and 3/8 for a perfect twin, and ⟨I²⟩ / ⟨I⟩² is 2 and 1.5. Both are corrected
for noise here. Padilla and Yeates, Acta Cryst. D59 (2003) 1124.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from math import inf

import numpy as np

from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.falloff import Falloff, Normalised
from jfmerge.merging.intensities import EQUAL_WITHIN, Intensities
from jfmerge.merging.patterson import PattersonPeak
from jfmerge.records.arrays import F32, F64, I32, I64, Mask
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import (
    DENOMINATOR,
    PACKING,
    pack_index,
    packed_image,
    unpack_index,
    unpack_indices,
)

UNTWINNED_L, PERFECT_L = 0.5, 0.375
# ⟨|L|⟩ at a twin fraction of 7 %. Overlapping spots can take an untwinned crystal part way there.
MAX_TWINNED_L = 0.455
# Without a twin law, only a twin merged across its operator is left, and that looks perfect.
MAX_HIDDEN_L = 0.415
_SIGNIFICANCE = 4.5
_D_MAX = 10.0
_MIN_SIGNAL = 4.0
_MIN_PAIRS, _MAX_REFLECTIONS = 100, 8000
_NEIGHBOURS = 3
_TRIAL_PAIRS = 4000
# Steps are even, since adjacent reflections correlate and many translations are half a cell.
_STEPS = np.array([step for step in product(range(-6, 7, 2), repeat=3) if step > (0, 0, 0)])
_PLOTTED = 20
# Above every packed index.
_LEFT_OUT = 1 << 48
_ORIGIN = pack_index(0, 0, 0)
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


def find_twinning(
    data: Intensities, falloff: Falloff, peak: PattersonPeak | None, has_twin_law: bool
) -> Twinning | None:
    """Returns the tests' results, or None if too few reflections stand well above the noise.

    A translation in `peak` is allowed for. Without a possible twin law, only a nearly perfect twin
    is reported.
    """
    translation = np.array(peak.position) if peak and peak.found else None
    sample = _paired_sample(data, falloff, translation)
    (value, sigma, noise), partner = sample[:3], sample[3:].astype(np.intp)
    paired = np.flatnonzero(partner >= 0)
    if len(paired) < _MIN_PAIRS:
        return None

    single = value.astype(np.float32)
    sizes = _l_sizes(single, single.take(partner)).take(paired)
    raw_mean_l, mean = float(sizes.sum()) / len(sizes), float(value.sum()) / len(value)
    tried = paired.take(np.arange(_TRIAL_PAIRS) * len(paired) // _TRIAL_PAIRS)
    pairs = np.array([tried % len(value), partner.take(tried)])
    mean_l = _without_noise(raw_mean_l, noise.take(pairs))
    by_size = np.bincount(np.ceil(sizes * _PLOTTED).astype(np.intp), minlength=_PLOTTED + 1)
    # Pairs share their reflections, so the smaller of the two counts gives the error.
    error = _L_SPREAD / min(len(sizes), len(value)) ** 0.5
    limit = MAX_TWINNED_L if has_twin_law else MAX_HIDDEN_L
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


def _l_sizes(one: F32, other: F32) -> F32:
    return np.abs(one - other) / (np.abs(one) + np.abs(other) + 1e-30)


def _without_noise(mean_l: float, noises: F64) -> float:
    """Returns ⟨|L|⟩ without the rise that noise causes, which simulated pairs measure."""
    deviates, major, to_minor = _trial_pairs()
    errors, corrected = noises.astype(np.float32)[:, None] * deviates, mean_l
    for _ in range(2):
        true = major + twin_fraction(corrected) * to_minor
        raised, lowered, exact = _l_sizes(*(true + errors)).sum(axis=1).tolist()
        corrected = mean_l - ((raised + lowered) / 2 - exact) / _TRIAL_PAIRS
    return corrected


@cache
def _trial_pairs() -> tuple[F32, F32, F32]:
    """Returns (2, 3, pairs) normal deviates, which are added, subtracted and left out. Then come
    (2, 1, pairs) intensities of one domain, and what those of the other add.
    """
    random = np.random.default_rng(0)
    deviates = random.normal(size=(2, 1, _TRIAL_PAIRS)) * [[1], [-1], [0]]
    major, minor = random.exponential(size=(2, 2, 1, _TRIAL_PAIRS)).astype(np.float32)
    return deviates.astype(np.float32), major, minor - major


def _paired_sample(data: Intensities, falloff: Falloff, translation: F64 | None) -> F64:
    """Returns the reflections of the test, sorted by index, in host memory.

    The rows are the value, σ and noise of `Normalised`, and then for each step the column of the
    reflection that lies so much further, or −1.
    """
    device, columns = data.device, data.columns
    rows = device.where((columns.centric == 0) & (columns.inverse_d2 > _D_MAX**-2))
    sample = falloff.normalised(data, rows[: _MAX_REFLECTIONS + 1])
    keys, images = device.empty(len(sample.key), np.int64), data.symmetry.lattice_images
    if translation is not None:
        _usable_keys(device, len(keys), sample, images, inf, keys)
        sample = _without_modulation(data, sample, device.download(keys) < _LEFT_OUT, translation)
    # Selected by expected intensity, since a cut on the measured one would pass for twinning.
    _usable_keys(device, len(keys), sample, images, 1 / _MIN_SIGNAL, keys)
    steps = device.upload(_neighbour_steps(data.crystal, translation) @ PACKING)
    found = device.empty((3 + _NEIGHBOURS) * len(keys), np.float64)
    _find_partners(device, len(keys), sample, keys, device.sort_order(keys), steps, found)
    found = device.download(found).reshape(3 + _NEIGHBOURS, -1)
    return found[:, : np.count_nonzero(found[1] >= 0)]


@ItemKernel
def _usable_keys(j: int, sample: Normalised, images: I64, most_noise: float, keys: I64) -> None:
    """Leaves out the noisy reflections, those as far out as one that is too many, and those that a
    twin law maps onto their Friedel mate, and so leaves untwinned.
    """
    key = int(sample.key[j])
    usable = sample.noise[j] < most_noise
    if keys.size > _MAX_REFLECTIONS:
        limit = sample.inverse_d2[_MAX_REFLECTIONS] * (1.0 - EQUAL_WITHIN)
        usable = usable and sample.inverse_d2[j] < limit
    h, k, l = unpack_index(key)
    for n in range(images.size // 3):
        usable = usable and packed_image(images, n, h, k, l) != DENOMINATOR * (_ORIGIN - key)
    keys[j] = key if usable else _LEFT_OUT


def _without_modulation(
    data: Intensities, sample: Normalised, usable: Mask, translation: F64
) -> Normalised:
    """Returns the sample divided by the factor by which a translation raises each intensity."""
    own, copies = data.device.download_record(sample), data.crystal.symmetry.rotations @ translation
    wave = np.cos(2 * np.pi * unpack_indices(own.key) @ copies.T).mean(axis=1) * usable
    depth = float((own.value - 1) @ wave) / max(float(wave @ wave), 1)
    factor = np.maximum(1 + depth * wave, 0.02)
    own = own._replace(value=own.value / factor, sigma=own.sigma / factor, noise=own.noise / factor)
    return data.device.upload_record(own)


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
def _find_partners(
    j: int, sample: Normalised, keys: I64, order: I32, steps: I64, found: F64
) -> None:
    """Gives column j of `_paired_sample`. Its σ is −1 if the reflection is left out."""
    row, size = int(order[j]), order.size
    found[j] = sample.value[row]
    found[size + j] = sample.sigma[row] if keys[row] < _LEFT_OUT else -1.0
    found[2 * size + j] = sample.noise[row]
    for n in range(steps.size):
        # Every step leads to a greater key.
        wanted, first, last = int(keys[row]) + int(steps[n]), int(j), size - 1
        while first < last:
            half_way = (first + last) >> 1
            if keys[order[half_way]] < wanted:
                first = half_way + 1
            else:
                last = half_way
        found[(3 + n) * size + j] = first if keys[order[first]] == wanted else -1
