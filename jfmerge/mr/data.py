"""Preparing the observations for the search: normalisation, tNCS and the space groups to try.

Intensities are corrected for anisotropy and normalised. Measurement errors then enter the
likelihood as an effective amplitude and a weight (Read and McCoy, Acta Cryst. D72 (2016) 375).

Translational non-crystallographic symmetry (tNCS) makes some reflections systematically weak. If
that were not corrected, any two parallel molecules at the right distance would explain it and look
like a solution (Read, Adams and McCoy, Acta Cryst. D69 (2013) 176).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import gemmi
import numpy as np
from scipy.optimize import minimize
from scipy.spatial import KDTree

from jfmerge.compute.hardware import get_device
from jfmerge.compute.threads import thread_count
from jfmerge.errors import InputError
from jfmerge.merging.french_wilson import amplitudes
from jfmerge.merging.intensities import Intensities, columns_of, intensities_of
from jfmerge.merging.patterson import PattersonPeak
from jfmerge.merging.tensors import FittedTensor
from jfmerge.merging.wilson_prior import expected_intensities, fit_prior
from jfmerge.records.arrays import F64, I32, I64, Mask
from jfmerge.records.search import Measured
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import DENOMINATOR
from jfmerge.symmetry.screws import EXCLUDED, axial_of, family

D_MAX = 15.0
D_MIN = 2.0
MIN_REFLECTIONS = 100
# Under Wilson's distributions, E² exceeds these limits once in a million reflections.
_MAX_ACENTRIC, _MAX_CENTRIC = 13.8, 23.9
# The least error, as a fraction of the shell's mean. It replaces missing or implausible sigmas.
_MIN_ERROR = 1e-3
_MIN_WEIGHT = 0.1
# The mean E² of so many neighbours is within a third of one in most crystals. Up to this
# resolution in Å, parallel helices can raise it much more.
_NEIGHBOURS, _MOST_LOCAL_MEAN, _D_HELICES = 300, 2.0, 4.5

# SciPy starts its threads anew for each query.
_MOST_THREADS = 6

_MIN_PEAK_SIGMAS = 5.0
_MIN_TNCS_GAIN = 20.0
_MIN_CORRELATION_FOR_SETS = 0.25
_MAX_CORRELATION = 0.97
_MAX_FITTED = 6000
# Translations that differ by less than this, in Å, count as the same.
_NEAR = 1.5

# A space group that the absences put further behind the best is searched later and less.
_SPACE_GROUP_MARGIN = 3 * EXCLUDED


@dataclass(frozen=True, eq=False, kw_only=True)
class NormalisedData:
    """Intensities divided by their expected value under Wilson statistics, sorted by resolution.

    `crystal` has the data's rotations and centring, but no screw axes.
    """

    crystal: Crystal
    hkl: I32
    inverse_d2: F64
    value: F64
    sigma: F64
    epsilon: F64
    centric: Mask
    anomalous: F64
    """As in `Target`."""
    from_amplitudes: bool
    falloff: F64
    """What each I / ε was divided by."""
    tensor: FittedTensor

    def for_diagnoses(self) -> Intensities:
        """Returns the same intensities as the twinning and Patterson tests take them.

        They have their fall-off again, from which the tests know the directions that are noise.
        """
        rows = np.lexsort(self.hkl.T[::-1])
        value, sigma = self.value * self.falloff, self.sigma * self.falloff
        values = value[rows], sigma[rows], np.ones(len(rows), np.uint8)
        columns = columns_of(self.crystal, self.hkl[rows], *values, self.centric[rows])
        return intensities_of(get_device("cpu"), self.crystal, columns)


class Target(NamedTuple):
    """The reflections of the likelihood target, sorted from low to high resolution. A resolution
    limit is therefore a number of reflections.
    """

    hkl: I32
    inverse_d2: F64
    amplitude: F64
    """The effective normalised amplitude."""
    weight: F64
    """The correlation of `amplitude` with the true normalised amplitude E."""
    centric: Mask
    scale: F64
    """The factor that turns a body's E, summed over its symmetry mates, into the crystal's E."""
    anomalous: F64
    """The anomalous difference over its σ, or 0."""

    def only(self, rows: Mask | I64) -> "Target":
        return Target(*(column[rows] for column in self))  # type: ignore[arg-type]

    def first(self, count: int) -> "Target":
        """Returns the `count` reflections of lowest resolution."""
        return Target(*(column[:count] for column in self))  # type: ignore[arg-type]

    @property
    def measurements(self) -> tuple[F64, F64, F64, Mask]:
        """The columns that the likelihood reads."""
        return self.inverse_d2, self.amplitude, self.weight, self.centric

    @property
    def d_min(self) -> float:
        return float(self.inverse_d2[-1] ** -0.5)

    def count_to(self, d_min: float) -> int:
        """Returns the number of reflections up to `d_min` Å, but at least `MIN_REFLECTIONS` if
        there are so many.
        """
        count = int(np.searchsorted(self.inverse_d2, d_min**-2, "right"))
        return max(count, min(MIN_REFLECTIONS, len(self.hkl)))


def normalise(data: Measured) -> NormalisedData:
    """Returns the normalised intensities up to `D_MIN`. Raises InputError if the data cannot be
    searched.
    """
    named = gemmi.SpaceGroup(data.space_group)
    if not named.is_sohncke():
        raise InputError(
            f"the data are in {named.xhm()}, which has a mirror or a centre of symmetry; "
            "molecular replacement is for crystals of chiral molecules"
        )
    operations = named.operations().derive_symmorphic()
    inverse_d2 = gemmi.UnitCell(*data.cell).calculate_1_d2_array(data.hkl).astype(np.float64)
    usable = np.isfinite(data.intensity) & ~operations.systematic_absences(data.hkl)
    usable &= (inverse_d2 > 0) & (inverse_d2 <= D_MIN**-2)
    count = np.count_nonzero(usable & (inverse_d2 >= D_MAX**-2))
    if count < MIN_REFLECTIONS or not (data.intensity[usable] > 0).any():
        raise InputError(
            f"molecular replacement needs {MIN_REFLECTIONS} reflections between {D_MAX:g} and "
            f"{D_MIN:g} Å, some of them above zero; the data have {count}"
        )
    rows = np.flatnonzero(usable)
    rows = rows[np.lexsort((*data.hkl[rows].T, inverse_d2[rows]))]
    hkl, intensity = np.ascontiguousarray(data.hkl[rows], np.int32), data.intensity[rows]
    sigma = np.fmax(data.sigma[rows], 1e-6 * np.abs(intensity).mean())
    epsilon = operations.epsilon_factor_without_centering_array(hkl).astype(np.uint8)
    centric = operations.centric_flag_array(hkl)
    crystal = Crystal((gemmi.find_spacegroup_by_ops(operations) or named).xhm(), data.cell)
    columns = columns_of(crystal, hkl, intensity, sigma, epsilon, centric)
    prior = fit_prior(intensities_of(cpu := get_device("cpu"), crystal, columns))
    expected = expected_intensities(cpu, crystal, columns, prior)
    return NormalisedData(
        crystal=crystal,
        hkl=hkl,
        inverse_d2=inverse_d2[rows],
        value=intensity / expected,
        sigma=np.maximum(sigma / expected, _MIN_ERROR),
        epsilon=epsilon.astype(np.float64),
        centric=centric,
        anomalous=np.zeros(len(rows))
        if data.anomalous is None
        else np.nan_to_num(data.anomalous[rows]),
        from_amplitudes=data.from_amplitudes,
        falloff=expected / epsilon,
        tensor=prior.tensor,
    )


def correct_for_tncs(data: NormalisedData, factor: F64) -> NormalisedData:
    """Returns the data normalised anew, for expected intensities that are `factor`
    times Wilson's.
    """
    value, sigma, epsilon = data.value / factor, data.sigma / factor, data.epsilon * factor
    return replace(data, value=value, sigma=sigma, epsilon=epsilon)


def target_of(data: NormalisedData, groups: Sequence[gemmi.SpaceGroup], most: int) -> Target:
    """Returns the likelihood target, with no more than `most` reflections.

    It leaves out outliers, reflections without information, and those that are absent in any of the
    `groups`, so that the LLG can be compared between the groups.
    """
    mean, variance = _posterior_moments(data)
    # Match a Rice or Woolfson distribution to the mean and variance of E².
    unknown = mean - np.sqrt(np.maximum(mean**2 - variance / (1 + data.centric), 0))
    weight2 = np.clip(1 - unknown, 0, 1)
    square = (mean - unknown) / np.maximum(weight2, _MIN_WEIGHT**2)
    kept = (weight2 > _MIN_WEIGHT**2) & (data.inverse_d2 >= D_MAX**-2)
    kept &= square < np.where(data.centric, _MAX_CENTRIC, _MAX_ACENTRIC)
    axial = np.flatnonzero(data.epsilon != 1)
    for group in groups:
        kept[axial] &= ~group.operations().systematic_absences(data.hkl[axial])
    rows = np.flatnonzero(kept)[:most]
    if len(rows) < MIN_REFLECTIONS // 2:
        raise InputError(f"only {len(rows)} reflections of the data rise above their noise")
    scale = (len(data.crystal.symmetry.rotations) * data.epsilon) ** -0.5
    columns = data.hkl, data.inverse_d2, np.sqrt(square), np.sqrt(weight2), data.centric, scale
    return _without_local_excess(Target(*columns, data.anomalous).only(rows), data.crystal)


def _without_local_excess(target: Target, crystal: Crystal) -> Target:
    """Normalises by the local mean in reciprocal space, if that is far too high anywhere.

    Amplitudes made with an isotropic prior are too large in a weak direction, where they are mostly
    noise. Any model could gain by imitating that pattern, also in free reflections.
    """
    points = target.hkl @ crystal.symmetry.reciprocal_axes
    centres, squares = points[:: _NEIGHBOURS // 4], target.amplitude**2
    is_fine = target.inverse_d2[:: _NEIGHBOURS // 4] > _D_HELICES**-2
    if len(points) < 4 * _NEIGHBOURS or not is_fine.any():
        return target
    tree = KDTree(points, _NEIGHBOURS // 4, compact_nodes=False, balanced_tree=False)
    near = tree.query(centres, _NEIGHBOURS, workers=min(thread_count(), _MOST_THREADS))[1]
    means = squares[near].mean(axis=1)
    if means[is_fine].max() < _MOST_LOCAL_MEAN:
        return target
    distance, nearest = KDTree(centres).query(points, 4)
    local = np.average(means[nearest], 1, 1 / (distance + 1e-3))
    weight = target.weight / np.sqrt(np.maximum(local, 1))
    return target._replace(amplitude=np.sqrt(squares / local), weight=weight)


def _posterior_moments(data: NormalisedData) -> tuple[F64, F64]:
    """Returns the posterior mean and variance of E² for each reflection."""
    value, sigma = data.value, data.sigma
    if data.from_amplitudes:
        # Amplitudes have had a prior applied already, so E² is F² plus the variance of F.
        return np.sqrt(value**2 + sigma**2 / 2), sigma**2
    # An intensity below −3 σ has too small a sigma, and would otherwise force E to zero.
    sigma = np.maximum(sigma, -value / 3)
    amplitude, deviation = amplitudes(
        get_device("cpu"), value, sigma, np.ones(len(value)), data.centric
    )
    mean, share = amplitude**2 + deviation**2, np.where(data.centric, 0.5, 1.0)
    exact = (value - share * sigma**2 - mean) * mean + share * sigma**2
    # The exact formula loses its precision at both extremes, where these bounds are tight.
    rough = 4 * amplitude**2 * deviation**2 + 2 * deviation**4
    return mean, np.clip(exact, 0.9 * rough, 1.7 * rough)


@dataclass(frozen=True, eq=False)
class Tncs:
    """Translational non-crystallographic symmetry, as fitted to the intensities."""

    vector: F64
    """The translation from one copy to the next, in fractional coordinates."""
    repeats: int
    """The number of copies in a set that the translation relates."""
    correlation: float
    """The correlation between the copies' structure factors at low resolution."""
    factor: F64
    """The factor by which it multiplies each reflection's expected intensity."""
    steps: F64
    """(n, 3) distinct symmetry mates of the vector, in Å. Empty if the tNCS is too weak to relate
    whole copies.
    """


def find_tncs(data: NormalisedData, peak: PattersonPeak | None) -> Tncs | None:
    """Fits tNCS to the intensities, starting from a Patterson peak. Returns None if it is not
    significant.
    """
    if peak is None or peak.sigmas < _MIN_PEAK_SIGMAS:
        return None
    start = np.array(peak.position)
    rows = [
        2,
        *(n for n in (3, 4) if _length(data, n * start) < n * _NEAR < _length(data, 2 * start)),
    ]
    gain, repeats, (*vector, correlation, fall) = max(_fit_tncs(data, start, n) for n in rows)
    if gain < _MIN_TNCS_GAIN:
        return None
    modulation = _modulation(
        (data.hkl @ data.crystal.symmetry.rotations).astype(np.float64), np.array(vector), repeats
    )
    factor = 1 + correlation * np.exp(-fall * data.inverse_d2) * modulation
    steps = _distinct_steps(data, np.array(vector))[
        : None if correlation > _MIN_CORRELATION_FOR_SETS else 0
    ]
    return Tncs(
        ((np.array(vector) + 0.01) % 1 - 0.01).round(3), repeats, correlation, factor, steps
    )


def _modulation(mates: F64, vector: F64, repeats: int) -> F64:
    """Returns, for each reflection, the intensity of a tNCS set over that of independent copies,
    minus one, averaged over the symmetry mates.
    """
    angle = 2 * np.pi * np.einsum("jni,i->jn", mates, vector)
    modulation = [2 * (1 - k / repeats) * np.cos(k * angle).mean(axis=0) for k in range(1, repeats)]
    return np.sum(modulation, axis=0)


def _fit_tncs(data: NormalisedData, start: F64, repeats: int) -> tuple[float, int, list[float]]:
    """Maximises Wilson's likelihood over the vector, the correlation and its fall with resolution.
    Returns the LLG, `repeats` and the five parameters.
    """
    rotations, lengths = data.crystal.symmetry.rotations, np.array(data.crystal.cell[:3])
    some = slice(0, None, -(-len(data.value) // _MAX_FITTED))
    mates, noise = (data.hkl[some] @ rotations).astype(np.float64), data.sigma[some]
    value, half = np.clip(data.value[some], 0, 15) + noise, np.where(data.centric[some], 0.5, 1)

    def loss(x: F64) -> float:
        depth = x[3] * np.exp(-10 * x[4] * data.inverse_d2[some])
        mean = 1 + depth * _modulation(mates, start + x[:3] / lengths, repeats) + noise
        return float(np.mean(half * (np.log(mean) + value / mean)))

    bounds = [(-_NEAR, _NEAR)] * 3 + [(0, _MAX_CORRELATION), (0, 20)]
    # Start beside the peak, which is a saddle point if two peaks have merged in it.
    first = np.array([0.1, 0.15, 0.2, 0.5, 0.5])
    best = minimize(loss, first, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6})
    gain = (loss(np.zeros(5)) - best.fun) * len(value)
    return gain, repeats, [*(start + best.x[:3] / lengths), best.x[3], 10 * best.x[4]]


def _length(data: NormalisedData, vector: F64) -> float:
    """Returns the distance in Å from a fractional vector to the nearest lattice point. It is exact
    only for short distances.
    """
    symmetry = data.crystal.symmetry
    offsets = vector - symmetry.centrings / DENOMINATOR
    cartesian = np.linalg.solve(symmetry.reciprocal_axes, (offsets - np.rint(offsets)).T)
    return float(np.linalg.norm(cartesian, axis=0).min())


def _distinct_steps(data: NormalisedData, vector: F64) -> F64:
    found: list[F64] = []
    for mate in data.crystal.symmetry.rotations @ (vector - np.rint(vector)):
        if all(min(_length(data, mate - t), _length(data, mate + t)) > _NEAR / 2 for t in found):
            found.append(mate)
    return np.array(found) @ np.linalg.inv(data.crystal.symmetry.reciprocal_axes).T


def ranked_groups(data: NormalisedData, header: str, has_tncs: bool) -> tuple[list[str], list[str]]:
    """Returns the likely space groups, and the others with the same rotations and centring.

    The header's is the first, whatever the absences say, and the rest follow from the best
    supported. tNCS can mimic absences, so with it a weak reflection is no evidence for a screw
    axis.
    """
    named = gemmi.SpaceGroup(header)
    groups = [named, *map(gemmi.SpaceGroup, other_groups([named.xhm()]))]
    rows = np.flatnonzero(data.epsilon > 1)
    axial = axial_of(data.hkl[rows].astype(np.float64), data.value[rows], 2 * data.sigma[rows] ** 2)
    evidence = np.minimum(axial.evidence, 0) if has_tncs else axial.evidence
    support = {each.xhm(): float(evidence @ axial.absences(each, np.eye(3))) for each in groups}
    least = max(support.values()) - _SPACE_GROUP_MARGIN
    others = sorted(list(support)[1:], key=lambda name: -support[name])
    likely = [name for name in others if support[name] > least]
    return [named.xhm(), *likely], others[len(likely) :]


def other_groups(groups: Sequence[str]) -> list[str]:
    """Returns the other space groups that differ from these only in their screw axes."""
    return [each.xhm() for each in family(groups[0]) if each.xhm() not in groups]


@cache
def screw_absences(space_group: str) -> int:
    """Returns how many of the first twelve reflections along each axis a group makes absent."""
    hkl = (np.arange(1, 13)[:, None, None] * np.eye(3)).reshape(-1, 3).astype(np.int32)
    return int(gemmi.SpaceGroup(space_group).operations().systematic_absences(hkl).sum())
