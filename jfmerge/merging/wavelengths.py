"""Which sweeps form one data set, and the fulls of one wavelength on their own.

The stated wavelength alone cannot tell: 0.9762 and 0.9763 Å are 12.7 keV rounded twice, while
0.9793 and 0.9794 Å are selenium's peak and inflection. But a few eV matter only at an absorption
edge, and whoever measures there collects a complete data set at each wavelength.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import gemmi
import numpy as np

from jfmerge.compute.blocks import Blocks, declares, row_bytes
from jfmerge.compute.kernel import CountKernel
from jfmerge.merging.delta_cc_half import Links, link_fulls, linking_bytes
from jfmerge.merging.error_model import ErrorModel, converged_noise
from jfmerge.merging.means import WeightedBlock, compute_means, means_bytes
from jfmerge.merging.rejection_counts import cut_block
from jfmerge.merging.unique_reflections import Fulls, UniqueBlock
from jfmerge.merging.weights import NoiseModel, WilsonCells
from jfmerge.records.arrays import F32, I32, I64, Mask
from jfmerge.records.sweep import Sweep, wavelength_gaps

# In Å, and relative above 1 Å. Rounding to three decimals moves a wavelength by up to 0.0005 Å.
_CLOSE = 6e-4
# A whole data set has this share of the unique reflections that the close sets have together.
_WHOLE = 0.8
# How far calibration and chemistry move an edge, with its white line, in eV.
_EDGE_REACH = 30.0
# The least step of f″ in electrons. It is 3 or more at K and L3 edges.
_MIN_STEP = 2.0
_CALCIUM, _URANIUM = 20, 92


def data_set_sweeps(sweeps: Sequence[Sweep], reflections: Callable[[I32], I64]) -> list[list[int]]:
    """Returns the sweeps of each data set, in the order of their first sweeps.

    `reflections` takes a label for each sweep, and counts the unique reflections of each label.
    """
    sets = sweeps_by_wavelength(sweeps)
    if len(sets) == 1:
        return sets
    label = np.empty(len(sweeps), np.int32)
    label[np.concatenate(sets)] = np.arange(len(sets)).repeat(list(map(len, sets)))
    count = reflections(label)
    # A set whose sweeps were all left out does not affect the others.
    found = [own for own, measured in zip(sets, count, strict=True) if not measured]
    wavelength = [common_wavelength([sweeps[n] for n in own]) for own in sets]
    close: list[list[int]] = []
    group, before = np.zeros(len(sets), np.int32), -np.inf
    for n in sorted(np.flatnonzero(count).tolist(), key=wavelength.__getitem__):
        if wavelength[n] - before > _CLOSE * max(before, 1):
            close.append([])
        close[-1].append(n)
        group[n], before = len(close) - 1, wavelength[n]
    together = cache(lambda: reflections(group[label]))
    for number, near in enumerate(close):
        whole = []
        if len(near) > 1 and any(is_at_edge(wavelength[n]) for n in near):
            whole = [n for n in near if count[n] >= _WHOLE * together()[number]]
        joined: dict[int, list[int]] = {first: [] for first in whole or near[:1]}
        for n in near:
            distances = {first: abs(wavelength[first] - wavelength[n]) for first in joined}
            joined[min(distances, key=distances.__getitem__)] += sets[n]
        found += map(sorted, joined.values())
    return sorted(found)


def are_apart(one: Sweep, other: Sweep) -> bool:
    """Returns whether both sweeps state a wavelength, and these differ by more than rounding."""
    low, high = sorted((one.wavelength, other.wavelength))
    return low > 0 and high - low > _CLOSE * max(low, 1)


def is_at_edge(wavelength: float) -> bool:
    """Returns whether f″ of any element from Ca to U has a step within 30 eV of this wavelength."""
    energy = gemmi.hc / wavelength
    return any(
        gemmi.cromer_liberman(z, energy + _EDGE_REACH)[1]
        > gemmi.cromer_liberman(z, energy - _EDGE_REACH)[1] + _MIN_STEP
        for z in range(_CALCIUM, _URANIUM + 1)
    )


@dataclass(frozen=True, eq=False)
class ScaledBlock:
    """A block with the correction that multiplies each of its fulls."""

    block: UniqueBlock
    cells: WilsonCells
    factor: F32


def sweeps_by_wavelength(sweeps: Sequence[Sweep]) -> list[list[int]]:
    """Returns the sweeps that state each wavelength, in the order of their first sweeps.

    Sweeps of unknown wavelength join the first that is known.
    """
    if len({sweep.wavelength for sweep in sweeps}) == 1:
        return [list(range(len(sweeps)))]
    given = np.array([sweep.wavelength for sweep in sweeps])
    given[given <= 0] = given[(given > 0).argmax()]
    distinct, position = np.unique(given, return_inverse=True)
    # Only a gap separates two sets, so a slow drift over many sweeps does not.
    label = np.cumsum([0, *wavelength_gaps(distinct)])[position]
    sets = np.split(np.argsort(label, kind="stable"), np.bincount(label).cumsum()[:-1])
    return sorted(own.tolist() for own in sets)


def common_wavelength(sweeps: Sequence[Sweep]) -> float:
    """Returns the median wavelength in Å, or 0 if none is known."""
    known = sorted(sweep.wavelength for sweep in sweeps if sweep.wavelength > 0) or [0]
    return float(known[(len(known) - 1) // 2] + known[len(known) // 2]) / 2


def frames_of_sweeps(sweeps: Sequence[Sweep], chosen: Sequence[int]) -> Mask:
    """Returns a mask over all frames of the job that marks those of the chosen sweeps."""
    return np.isin(np.arange(len(sweeps)), chosen).repeat([sweep.frames for sweep in sweeps])


@declares(lambda weighted, _: linking_bytes(weighted.block))
def reflections_in_parts(weighted: WeightedBlock, part_of_frame: I32) -> I64:
    """Returns how many of the block's unique reflections have a full in each part of the frames."""
    block, parts = weighted.block, int(part_of_frame.max()) + 1
    links = link_fulls(block, part_of_frame)
    return _part_of_first(block.device, len(block.unique), parts, links)


@CountKernel
def _part_of_first(i: int, links: Links) -> int:
    return int(links.part[i]) if links.earlier[i] < 0 else -1


def _selection_bytes(weighted: WeightedBlock, _: Mask) -> int:
    block = weighted.block
    per_full = row_bytes(Fulls) + 30 + block.device.group_bytes
    return len(block.unique) * per_full + 28 * len(block.uniques.key)


@declares(_selection_bytes)
def fulls_on_frames(weighted: WeightedBlock, frames: Mask) -> ScaledBlock:
    """Returns the block with only the fulls on these frames. Unique reflections left empty stay."""
    block, device = weighted.block, weighted.block.device
    rows = device.where(device.gather(device.upload(frames), block.fulls.frame))
    starts = {
        name: device.xp.searchsorted(rows, getattr(block.uniques, name)).astype(np.int32)
        for name in ("first", "first_minus", "stop")
    }
    fulls = device.take(block.fulls, rows)
    own = replace(
        block,
        fulls=fulls,
        unique=device.gather(block.unique, rows),
        isym=device.gather(block.isym, rows),
        uniques=block.uniques._replace(**starts),
        by_frame=device.group_by(fulls.frame, len(frames)),
    )
    return ScaledBlock(own, weighted.cells, device.gather(weighted.weights.factor, rows))


@declares(lambda scaled, _: means_bytes(scaled.block))
def means_of_scaled(scaled: ScaledBlock, noise: NoiseModel) -> WeightedBlock:
    return compute_means(scaled.block, scaled.cells, scaled.factor, noise)


@dataclass(frozen=True, eq=False, kw_only=True)
class WavelengthFulls:
    """The fulls of one data set: on the common scale, but compared only with each other.

    So a difference between wavelengths is taken neither for error, nor for outliers or a poor
    sweep.
    """

    sweeps: list[int]
    weighted_with: Callable[[NoiseModel], Blocks[WeightedBlock]]
    noise: NoiseModel
    errors: ErrorModel

    def weighted(self) -> Blocks[WeightedBlock]:
        return self.weighted_with(self.noise)

    def only(self, sweeps: list[int], frames: Mask) -> Self:
        """Returns the fulls of these sweeps, with an error model of their own."""
        own = self.weighted().map(fulls_on_frames, frames)
        chosen = replace(self, sweeps=sweeps)
        return chosen._refitted(lambda noise: own.map(means_of_scaled, noise))

    def cut(self, d_min: float) -> Self:
        """Returns the fulls up to `d_min`, with the error model fitted again.

        Shells of noise can hold most of the fulls, and must not set the σ of the others.
        """
        return self._refitted(lambda noise: self.weighted_with(noise).map(cut_block, d_min**-2))

    def _refitted(self, weighted_with: Callable[[NoiseModel], Blocks[WeightedBlock]]) -> Self:
        noise, errors = converged_noise(weighted_with, self.noise)
        if not errors.fitted:
            noise, errors = self.noise, self.errors
        return replace(self, weighted_with=weighted_with, noise=noise, errors=errors)
