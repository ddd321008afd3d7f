"""The sample of scaled fulls on which symmetry is tested, sorted by orbit and resolution.

An orbit is the set of indices that the lattice's rotations and Friedel's law relate. Each index has
a place in its orbit, which is a rotation: if h is at `place`, then h R is at `product[place, R]`. A
general reflection lies on no axis and in no mirror plane.

The sample is in host memory, and the kernels that work on it run on the CPU in any job.
"""

from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.records.arrays import F64, I32, I64, U8, Mask
from jfmerge.symmetry.indices import PACKING, packed_image, reciprocal_vector
from jfmerge.symmetry.lattice import Lattice

MAX_SHELLS = 20
PLACE_BITS = 5
_PLACE_MASK = (1 << PLACE_BITS) - 1
_FULLS_PER_SHELL = 150
# A shell is not used if its noise variance exceeds this multiple of its squared mean intensity.
_MAX_NOISE = 16.0
# Exceeds every index, and is a multiple of 6.
_OFFSET = 6 << 20
_IN_PLANE, _ON_AXIS = 1, 2


class Sample(NamedTuple):
    """Scaled fulls, one per row. The counting variance of a full whose true intensity is I is v0 +
    v1 I.
    """

    hkl: F64
    sweep: I64
    intensity: F64
    v0: F64
    v1: F64

    def where(self, rows: I32 | I64) -> "Sample":
        """Returns the rows at these positions."""
        return Sample._make(column.take(rows, axis=0) for column in self)

    def reindexed(self, matrices: F64 | I64) -> "Sample":
        """Returns the sample with each sweep reindexed by one of (sweeps, 3, 3) matrices."""
        if (matrices == matrices[0]).all():
            return self._replace(hkl=self.hkl @ matrices[0].astype(np.float64))
        by_full = matrices.astype(np.float64).take(self.sweep, axis=0)
        return self._replace(hkl=np.einsum("ni,nij->nj", self.hkl, by_full))


class SortedFulls(NamedTuple):
    """Fulls of a sample, sorted by orbit, sweep and place."""

    row: I32
    """The position in the sample."""
    orbit: I32
    sweep: I32
    place: U8
    friedel: U8
    """1 if the index needs an inversion, besides the rotation, to reach its place."""
    residue: U8
    """`residue_of` its primitive index."""
    intensity: F64
    v0: F64
    v1: F64


@dataclass(frozen=True, eq=False)
class LocatedSample:
    """The fulls of a sample that a lattice allows, and their orbits in the order of resolution."""

    sample: Sample
    sweeps: int
    lattice: Lattice
    fulls: SortedFulls
    starts: I32
    """The (orbits + 1,) boundaries of the orbits in `fulls`."""
    hkl: F64
    """(orbits, 3) primitive indices, one of each orbit."""
    inverse_d2: F64
    general: Mask
    on_axis: Mask

    @property
    def orbit_keys(self) -> F64:
        """A number for each orbit that is the same in any sample on this lattice."""
        return self.hkl @ PACKING

    @cached_property
    def expected(self) -> F64:
        """The mean intensity at the resolution of each orbit, up to that at which the signal
        ends.
        """
        edges, means = _shells_with_signal(self.fulls)
        if len(means) == 0:
            return means
        # The sums of 1/d² up to each edge, which may lie within an orbit.
        sums = np.concatenate([[0], (self.inverse_d2 * np.diff(self.starts)).cumsum()])
        middles = np.diff(np.interp(edges, self.starts, sums)) / np.diff(edges)
        limit = self.inverse_d2[self.fulls.orbit[edges[-1] - 1]]
        kept = self.inverse_d2[: self.inverse_d2.searchsorted(limit, "right")]
        return np.exp(np.interp(kept, middles, np.log(means)))

    @cached_property
    def with_signal(self) -> SortedFulls:
        """The fulls of the orbits in `expected`."""
        stop = self.starts[len(self.expected)]
        return SortedFulls._make(column[:stop] for column in self.fulls)

    def primitive_indices(self, rows: I32) -> F64:
        """Returns the (n, 3) indices of these rows of the sample on the primitive axes."""
        return np.rint(self.sample.hkl.take(rows, axis=0) @ self.lattice.to_primitive)


def locate_sample(sample: Sample, sweeps: int, lattice: Lattice) -> LocatedSample:
    """Sorts a sample, which must be on the lattice's given axes, into the lattice's orbits."""
    cpu, holohedry, count = get_device("cpu"), lattice.holohedry, len(sample.sweep)
    hkl, to_primitive = cpu.upload(sample.hkl), cpu.upload(lattice.to_primitive)
    # Indices are packed as tightly as they can be, since short keys sort faster.
    stretch = np.abs(lattice.to_primitive @ lattice.rotations).sum(axis=1).max()
    base = 2 * int(stretch * max(hkl.max(initial=0), -hkl.min(initial=0)) + 1) + 1
    powers, shift = np.array([base**2, base, 1]), (sweeps - 1).bit_length() + PLACE_BITS + 1
    images, inverse = (holohedry.rotations @ powers).ravel(), holohedry.inverse
    keys, residue = np.empty(count, np.int64), np.empty(count, np.uint8)
    _locate(cpu, count, hkl, sample.sweep, to_primitive, images, inverse, shift, keys, residue)
    order = cpu.sort_order(keys)
    keys = cpu.gather(keys, order)
    forbidden = keys.searchsorted(1 << shift)
    keys, order = keys[forbidden:], order[forbidden:]
    runs = cpu.run_starts(keys >> shift)

    packed = (keys.take(runs[:-1]) >> shift) + base // 2 * powers.sum()
    h, hk = packed // base**2, packed // base
    indices = np.array([h, hk - h * base, packed - hk * base], np.float64) - base // 2
    reciprocal = np.linalg.inv(lattice.symmetric_metric(holohedry.subgroups[-1]))
    # In single precision, equal spacings are equal. Positive floats are in the order of their bits.
    inverse_d2 = (reciprocal @ indices * indices).sum(axis=0).astype(np.float32)
    by_resolution = cpu.sort_order(inverse_d2.view(np.int32).astype(np.int64))
    first, indices = runs.take(by_resolution), indices.take(by_resolution, axis=1)
    starts = np.zeros_like(runs)
    np.cumsum(runs[1:].take(by_resolution) - first, out=starts[1:])
    fulls, kind = cpu.empty_record(SortedFulls, len(order)), np.empty(len(first), np.uint8)
    orbits = _Orbits(first, starts, indices.ravel(), holohedry.images.ravel(), kind)
    measured = _Measured(residue, *map(cpu.upload, sample[2:]))
    _gather_orbits(cpu, len(first), orbits, keys, shift, order, measured, fulls)
    return LocatedSample(
        sample=sample,
        sweeps=sweeps,
        lattice=lattice,
        fulls=fulls,
        starts=starts,
        hkl=indices.T,
        inverse_d2=inverse_d2.take(by_resolution).astype(np.float64),
        general=kind == 0,
        on_axis=kind >= _ON_AXIS,
    )


def residue_of(h: int, k: int, l: int) -> int:
    """Returns a number below 216 for an index modulo 6. It takes arrays too."""
    return 36 * (h % 6) + 6 * (k % 6) + l % 6


class _Orbits(NamedTuple):
    first: I32
    """Where each orbit begins among the sorted keys."""
    starts: I32
    hkl: F64
    """(3, orbits)."""
    images: I64
    kind: U8


class _Measured(NamedTuple):
    residue: U8
    intensity: F64
    v0: F64
    v1: F64


@ItemKernel
def _locate(
    i: int,
    hkl: F64,
    sweep: I64,
    to_primitive: F64,
    images: I64,
    inverse: I64,
    shift: int,
    keys: I64,
    residue: U8,
) -> None:
    """Packs the orbit, sweep, place and Friedel mate of a full. The orbit is its largest packed
    image, or 0 if the lattice forbids it.
    """
    x, y, z = reciprocal_vector(to_primitive, 0, hkl[3 * i], hkl[3 * i + 1], hkl[3 * i + 2])
    h, k, l = _nearest_whole(x), _nearest_whole(y), _nearest_whole(z)
    largest = 0
    for n in range(inverse.size):
        # Of equal images the first wins.
        ranked = (abs(packed_image(images, n, h, k, l)) << PLACE_BITS) + _PLACE_MASK - n
        largest = max(largest, ranked)
    best = _PLACE_MASK - (largest & _PLACE_MASK)
    orbit = largest >> PLACE_BITS if abs(x - h) + abs(y - k) + abs(z - l) < 1e-6 else 0
    friedel = 1 if packed_image(images, best, h, k, l) < 0 else 0
    keys[i] = (orbit << shift) + 2 * ((int(sweep[i]) << PLACE_BITS) + int(inverse[best])) + friedel
    residue[i] = residue_of(h + _OFFSET, k + _OFFSET, l + _OFFSET)


def _nearest_whole(value: float) -> int:
    return int(value + (_OFFSET + 0.5)) - _OFFSET


@LongItemKernel
def _gather_orbits(
    orbit: int,
    orbits: _Orbits,
    keys: I64,
    shift: int,
    order: I32,
    measured: _Measured,
    fulls: SortedFulls,
) -> None:
    count, hkl, kind = orbits.first.size, orbits.hkl, 0
    h, k, l = int(hkl[orbit]), int(hkl[count + orbit]), int(hkl[2 * count + orbit])
    own = packed_image(orbits.images, 0, h, k, l)
    for n in range(1, orbits.images.size // 3):
        image = packed_image(orbits.images, n, h, k, l)
        kind = kind | (_ON_AXIS if image == own else 0) | (_IN_PLANE if image == -own else 0)
    orbits.kind[orbit] = kind
    for i in range(int(orbits.starts[orbit]), int(orbits.starts[orbit + 1])):
        at = int(orbits.first[orbit]) + i - int(orbits.starts[orbit])
        row, key = int(order[at]), int(keys[at]) & ((1 << shift) - 1)
        fulls.row[i] = row
        fulls.orbit[i] = orbit
        fulls.sweep[i] = key >> (PLACE_BITS + 1)
        fulls.place[i] = (key >> 1) & _PLACE_MASK
        fulls.friedel[i] = key & 1
        fulls.residue[i] = measured.residue[row]
        fulls.intensity[i] = measured.intensity[row]
        fulls.v0[i] = measured.v0[row]
        fulls.v1[i] = measured.v1[row]


def _shells_with_signal(fulls: SortedFulls) -> tuple[I64, F64]:
    """Cuts the fulls into equal shells, and returns the (shells + 1,) boundaries and the mean
    intensities of those before the first without signal.
    """
    count = len(fulls.row)
    shells = min(max(count // _FULLS_PER_SHELL, 1), MAX_SHELLS)
    size, longer = divmod(count, shells)
    edges = np.arange(shells + 1) * size + np.minimum(np.arange(shells + 1), longer)
    means, good = [np.empty(0)], [np.empty(0, bool)]
    # The shells of one size are the rows of a matrix.
    for start, stop, width in (0, edges[longer], size + 1), (edges[longer], count, size):
        if stop > start:
            own, ends = fulls.intensity[start:stop].reshape(-1, width).copy(), width // 100
            # The most extreme hundredth at each end is clipped.
            own.partition(ends)
            own[:, :ends] = own[:, ends, None]
            own.partition(width - 1 - ends)
            own[:, width - ends :] = own[:, width - 1 - ends, None]
            mean = own.sum(axis=1) / width
            spread = np.sqrt(np.maximum(np.vecdot(own, own) / width - mean**2, 0))
            noisy = fulls.v0[start:stop].reshape(-1, width) > _MAX_NOISE * mean[:, None] ** 2
            means.append(mean)
            good.append((2 * noisy.sum(axis=1) <= width) & (mean > 3 * spread / sqrt(width)))
    kept = [*np.concatenate(good).tolist(), False].index(False)
    return edges[: kept + 1], np.concatenate(means)[:kept]
