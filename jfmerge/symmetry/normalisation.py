"""The normalisation of a sample to E², and its means by reflection.

The normalisation has the full symmetry of the lattice, so it favours no operator.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import exp, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import HeavyItemKernel, ItemKernel, SumKernel
from jfmerge.records.arrays import F64, I32, I64, U8, Mask
from jfmerge.symmetry.holohedry import Holohedry
from jfmerge.symmetry.sample import MAX_SHELLS, PLACE_BITS, LocatedSample, Sample, SortedFulls

_ORBITS_PER_SHELL = 40
# E² is clipped, so that one zinger cannot outweigh a hundred pairs.
_MAX_NORMALISED = 6.0
_ROUNDS = 5
# The expected size of anisotropy and tNCS, in the logarithm of the intensity.
_PRIOR_SPREAD = 0.3
# Noise counts this much more than signal in a weight, since the input's sigmas may be too small.
_NOISE_WEIGHT = 4.0
_PARITIES = np.indices((2, 2, 2)).reshape(3, -1).T
_FULLS_PER_PART, _MOST_PARTS = 2500, 32


class Normalisation(NamedTuple):
    """The two factors that turn the intensity of a full into E²."""

    by_orbit: F64
    by_sweep: F64


class Pooled(NamedTuple):
    """Weighted means of E² − 1 over the fulls of general reflections, with one row for each place
    of an orbit, sorted by orbit.
    """

    orbit: I32
    sweep: I32
    """The sweep of the first full."""
    place: U8
    fulls: F64
    mean: F64
    square: F64
    """The mean square of the single fulls, minus their noise."""
    noise: F64
    """The noise variance of a single full."""
    weight: F64
    product: F64
    """The mean product of two different fulls, or 0 if there is only one."""


@dataclass(frozen=True, eq=False)
class NormalisedSample:
    """The fulls up to the resolution at which the signal ends, with their normalisation."""

    located: LocatedSample
    fulls: SortedFulls
    factors: Normalisation
    mean: float
    """The mean E² of the general reflections, which is near 1."""
    apart: bool = False
    """Whether each sweep counts as having orbits of its own."""

    @property
    def holohedry(self) -> Holohedry:
        return self.located.lattice.holohedry

    @cached_property
    def axial(self) -> Sample:
        """The fulls on an axis of the lattice, on its primitive axes, and in units of the intensity
        expected of a general reflection.
        """
        fulls = self.fulls
        rows = np.flatnonzero(self.located.on_axis.take(fulls.orbit))
        hkl, sweep = self.located.primitive_indices(fulls.row[rows]), fulls.sweep[rows]
        factor = self.factors.by_orbit[fulls.orbit[rows]] * self.factors.by_sweep[sweep]
        intensity, v0, v1 = fulls.intensity[rows], fulls.v0[rows], fulls.v1[rows]
        return Sample(hkl, sweep.astype(np.int64), intensity * factor, v0 * factor**2, v1 * factor)

    def without(self, sweeps: Mask) -> "NormalisedSample":
        """Returns the data without the sweeps that the mask marks."""
        if not sweeps.any():
            return self
        cpu = get_device("cpu")
        return replace(self, fulls=cpu.take(self.fulls, cpu.where(~sweeps[self.fulls.sweep])))

    def sweeps_apart(self) -> "NormalisedSample":
        """Returns the data as if no two sweeps had a reflection in common."""
        return replace(self, apart=True)

    def pooled(self, sweep_ops: I64 | None = None) -> Pooled:
        """Averages the fulls of each reflection, once each sweep is reindexed by its rotation in
        `sweep_ops`. Without that, each sweep has rows of its own, sorted by sweep within an orbit.
        """
        cpu, fulls, sweeps = get_device("cpu"), self.fulls, self.located.sweeps
        place, keys = fulls.place, fulls.orbit.astype(np.int64)
        if sweep_ops is not None and sweep_ops.any():
            moved = self.holohedry.product[:, sweep_ops].T.astype(np.uint8)
            place = moved.take(fulls.sweep * len(self.holohedry) + place)
        if sweep_ops is None or self.apart:
            keys = keys * sweeps + fulls.sweep
        keys = keys << PLACE_BITS | place
        order = np.arange(len(keys), dtype=np.int32)
        if (keys[1:] < keys[:-1]).any():
            order = cpu.sort_order(keys)
            keys = cpu.gather(keys, order)
        starts = cpu.run_starts(keys)
        # Sorting has moved no full out of its orbit.
        general = np.flatnonzero(self.located.general.take(fulls.orbit.take(starts[:-1])))
        means = cpu.empty_record(Pooled, len(general))
        _pool(
            cpu, len(general), general, starts, order, fulls, place, self.factors, self.mean, means
        )
        if self.apart:
            changes = (np.diff(means.orbit, prepend=0) != 0) | (
                np.diff(means.sweep, prepend=0) != 0
            )
            return means._replace(orbit=changes.cumsum(dtype=np.int32))
        return means


def normalise_sample(located: LocatedSample) -> NormalisedSample:
    """Normalises a sample by resolution, anisotropy, index parity and sweep.

    The expected intensities are fitted by Fisher scoring for an exponential distribution,
    alternating with a scale for each sweep.
    """
    cpu, fulls, sweeps = get_device("cpu"), located.with_signal, located.sweeps
    factors = Normalisation(1 / located.expected, np.ones(sweeps))
    general = located.general[: len(located.expected)]
    if not general.any():
        return NormalisedSample(located, fulls, factors, 1.0)

    (basis, size), parts = _basis(located), min(1 + len(fulls.row) // _FULLS_PER_PART, _MOST_PARTS)
    room = cpu.empty(len(fulls.row), np.float64)
    data = _FitData(general.view(np.uint8), located.starts, fulls, factors, basis, size, room)

    def sums_after(step: F64, variance: float) -> tuple[F64, F64]:
        sums = np.zeros((parts, size + sweeps, size + 2))
        _fit_sums(cpu, parts, parts, data, step, variance, sums.ravel())
        total = sums.sum(axis=0)
        return total[:size], total[size:]

    terms, step, prior = np.zeros(size), np.zeros(size), np.eye(size) / _PRIOR_SPREAD**2
    for _ in range(_ROUNDS):
        by_term, by_sweep = sums_after(step, 1.0)
        weights, values = by_sweep[:, size:].T + 3
        rescale = 1 / np.minimum(np.maximum(values / weights, 0.1), 10)
        normal, gradient = by_term[:, :size], rescale @ by_sweep[:, :size] - by_term[:, size]
        step = np.linalg.solve(normal + normal.T + prior, gradient - prior @ terms)
        terms += step
        factors.by_sweep[:] *= rescale
    weight, value = sums_after(step, 1 / _NOISE_WEIGHT)[1][:, size:].sum(axis=0)
    return NormalisedSample(located, fulls, factors, float(value / weight))


def _normalised(fulls: SortedFulls, i: int, factors: Normalisation) -> tuple[float, float]:
    """Returns E² of a full, with extremes clipped, and its variance."""
    factor = float(factors.by_orbit[fulls.orbit[i]]) * float(factors.by_sweep[fulls.sweep[i]])
    noise = (float(fulls.v0[i]) * factor + float(fulls.v1[i])) * factor
    value = float(fulls.intensity[i]) * factor
    if value < -1.0 or value > _MAX_NORMALISED:
        reach = 4.0 * sqrt(noise)
        value = min(max(value, -reach - 1.0), reach + _MAX_NORMALISED)
    return value, noise


@SumKernel
def weighted_sums(
    i: int, fulls: SortedFulls, factors: Normalisation, variance: float
) -> tuple[float, float, float, float]:
    """Sums 1, w, w E² and (w E²)², where 1/w is the noise of a full plus `variance`."""
    value, noise = _normalised(fulls, i, factors)
    weight = 1.0 / (variance + noise)
    return 1.0, weight, weight * value, (weight * value) * (weight * value)


@ItemKernel
def _pool(
    n: int,
    chosen: I64,
    starts: I32,
    order: I32,
    fulls: SortedFulls,
    place: U8,
    factors: Normalisation,
    mean: float,
    means: Pooled,
) -> None:
    first, stop = int(starts[chosen[n]]), int(starts[chosen[n] + 1])
    weights, values, squares, noises, pairs, products = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    for at in range(first, stop):
        value, noise = _normalised(fulls, int(order[at]), factors)
        value -= mean
        weight = 1.0 / (1.0 + _NOISE_WEIGHT * noise)
        # Each pairs with those before it. A difference of squares would lose a very small weight.
        pairs += weight * weights
        products += weight * value * values
        weights += weight
        values += weight * value
        squares += weight * value * value
        noises += weight * noise
    count, share, row = float(stop - first), 1.0 / weights, int(order[first])
    means.orbit[n] = fulls.orbit[row]
    means.sweep[n] = fulls.sweep[row]
    means.place[n] = place[row]
    means.fulls[n] = count
    means.mean[n] = values * share
    means.square[n] = (squares - noises) * share
    means.noise[n] = noises * share
    means.weight[n] = sqrt(count) / (sqrt(count) + _NOISE_WEIGHT * noises * share)
    means.product[n] = products / pairs if pairs > 0.0 else 0.0


class _Basis(NamedTuple):
    """A sparse design matrix, as the (orbits, entries) columns and values of each row's entries."""

    entries: int
    columns: I64
    values: F64


def _basis(located: LocatedSample) -> tuple[_Basis, int]:
    """Returns the design matrix for the logarithm of the expected intensity, and its number of
    columns: anisotropy, parity classes, and knots in resolution.
    """
    lattice, orbits = located.lattice, len(located.expected)
    inverse_d2, hkl = located.inverse_d2[:orbits], located.hkl[:orbits].T
    shells = min(max(orbits // _ORBITS_PER_SHELL, 2), MAX_SHELLS)
    knots = np.interp(
        np.arange(shells) * ((orbits - 1) / (shells - 1)), np.arange(orbits), inverse_d2
    )
    knots = np.array(sorted(set(knots.tolist())))
    position = np.interp(inverse_d2, knots, np.arange(len(knots)))

    # The tensor q qᵀ of an index, averaged over its orbit, is a combination of a few invariants.
    invariants, parity_class = _invariants(lattice.holohedry)
    to_q = np.linalg.cholesky(np.linalg.inv(lattice.metric))
    tensors = (to_q.T @ invariants.tensors @ to_q).reshape(-1, 9)
    tensors[:, ::4] -= tensors[:, ::4].sum(axis=1, keepdims=True) / 3
    # Turning the nine terms of the tensor changes neither the fit nor its prior, and leaves only as
    # many as there are invariants.
    count, fewest = len(tensors), np.linalg.qr(tensors.T, "r")
    coefficients = invariants.coefficients @ np.multiply(hkl[:, None], hkl, order="C").reshape(
        9, -1
    )

    columns, values = np.empty((count + 3, orbits), np.int64), np.empty((count + 3, orbits))
    columns[:count] = np.arange(count)[:, None]
    values[:count] = 4 / inverse_d2[-1] * fewest @ coefficients
    h, k, l = hkl.astype(np.int64) & 1
    columns[count], values[count] = count + parity_class.take(4 * h + 2 * k + l), 1
    left = position.astype(np.int64)
    columns[-2], values[-1] = left + (count + len(_PARITIES)), position - left
    columns[-1], values[-2] = columns[-2] + 1, 1 - values[-1]
    basis = _Basis(count + 3, columns.T.ravel(), values.T.ravel())
    return basis, count + len(_PARITIES) + len(knots) + 1


class _Invariants(NamedTuple):
    """The mean of hᵀh over an orbit is Σ cₙ tensors[n], with c = coefficients · hᵀh."""

    tensors: F64
    coefficients: F64


@cache
def _invariants(holohedry: Holohedry) -> tuple[_Invariants, I64]:
    """Returns the symmetric tensors that a lattice's rotations leave unchanged, and the class of
    each of `_PARITIES` under these rotations.
    """
    rotations = holohedry.rotations
    mean = np.einsum("nia,njb->abij", rotations, rotations) / len(rotations)
    left, lengths, right = np.linalg.svd((mean + mean.swapaxes(0, 1)).reshape(9, 9) / 2)
    count = np.count_nonzero(lengths > 1e-6)
    found = _Invariants(left.T[:count].reshape(-1, 3, 3), (lengths[:, None] * right)[:count])
    return found, ((_PARITIES @ rotations & 1) @ [4, 2, 1]).min(axis=0)


class _FitData(NamedTuple):
    general: U8
    starts: I32
    fulls: SortedFulls
    factors: Normalisation
    basis: _Basis
    size: int
    """The columns of the basis."""
    weighted: F64
    """Room for w E² of each full."""


@HeavyItemKernel
def _fit_sums(part: int, parts: int, data: _FitData, step: F64, variance: float, sums: F64) -> None:
    """Applies a step to one part of the orbits, and then adds those that are general to the part's
    (size + sweeps, size + 2) sums. 1/w is the noise of a full plus `variance`.

    A term's row has a matrix that gives the normal matrix when added to its transpose, and then the
    gradient's part from Σ w. A sweep's row has its part from Σ w E², and then Σ w and Σ w E².
    """
    basis, orbits, top = data.basis, data.general.size, part * (sums.size // parts)
    for orbit in range(orbits * part // parts, orbits * (part + 1) // parts):
        change, first = 0.0, orbit * basis.entries
        for at in range(first, first + basis.entries):
            change += basis.values[at] * step[basis.columns[at]]
        data.factors.by_orbit[orbit] *= exp(-min(max(change, -1.5), 1.5))
        if data.general[orbit] != 0:
            _add_orbit(data, orbit, variance, top, sums)


def _add_orbit(data: _FitData, orbit: int, variance: float, top: int, sums: F64) -> None:
    basis, fulls, size, width = data.basis, data.fulls, data.size, data.size + 2
    first, stop = int(data.starts[orbit]), int(data.starts[orbit + 1])
    entry, information = orbit * basis.entries, 0.0
    for i in range(first, stop):
        value, noise = _normalised(fulls, i, data.factors)
        weight = 1.0 / (variance + noise)
        information += weight
        data.weighted[i] = weight * value
        sums[top + (size + int(fulls.sweep[i])) * width + size] += weight
    # The fulls of an orbit may all be of one reflection, so together they count as at most one.
    share, of_sweep = 1.0 / (1.0 + information), 0.0
    for i in range(first, stop):
        of_sweep += data.weighted[i]
        if i + 1 == stop or fulls.sweep[i + 1] != fulls.sweep[i]:
            row = top + (size + int(fulls.sweep[i])) * width
            sums[row + size + 1] += of_sweep
            for at in range(entry, entry + basis.entries):
                sums[row + basis.columns[at]] += share * of_sweep * basis.values[at]
            of_sweep = 0.0
    for at in range(entry, entry + basis.entries):
        row, own = top + int(basis.columns[at]) * width, share * information * basis.values[at]
        sums[row + size] += own
        sums[row + basis.columns[at]] += 0.5 * own * basis.values[at]
        for before in range(entry, at):
            sums[row + basis.columns[before]] += own * basis.values[before]
