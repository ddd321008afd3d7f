"""One wavelength's fulls as a merged data set: its limits, amplitudes, flags and statistics."""

from dataclasses import dataclass

import numpy as np

from jfmerge.compute.blocks import Blocks
from jfmerge.compute.device import DeviceName, get_device
from jfmerge.compute.steps import declares
from jfmerge.merging.completeness import counting_bytes, possible_reflections
from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.free_flags import free_flags
from jfmerge.merging.limits import find_limits
from jfmerge.merging.merge import MergedTable, rows_of
from jfmerge.merging.principal_axes import principal_cones
from jfmerge.merging.prior import fit_prior
from jfmerge.merging.reflections import merged_reflections
from jfmerge.merging.statistics import merging_statistics, shell_edges
from jfmerge.merging.wavelengths import fulls_on_frames, weigh_scaled
from jfmerge.merging.weighing import WeighedBlock
from jfmerge.records.arrays import F64, Mask
from jfmerge.reduction.error_fit import settled_noise
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.outcome import DataSet
from jfmerge.reduction.refinement import Refinement
from jfmerge.scaling.frame_blocks import FrameSpan
from jfmerge.symmetry.crystal import Crystal
from jfmerge.symmetry.indices import unpack_indices


@dataclass(frozen=True, eq=False, kw_only=True)
class Wavelength:
    value: float
    sweeps: list[int]
    weighed: Blocks[WeighedBlock]
    errors: ErrorModel


def weighed_apart(refinement: Refinement, frames: Mask) -> tuple[Blocks[WeighedBlock], ErrorModel]:
    """The fulls on these frames, on the common scale but judged against each other alone.

    So what differs between wavelengths is taken neither for error nor for outliers.
    """
    own = refinement.weighed().map(fulls_on_frames, frames)
    noise, errors = settled_noise(lambda noise: own.map(weigh_scaled, noise), refinement.noise)
    if not errors.fitted:
        noise, errors = refinement.noise, refinement.errors
    return own.map(weigh_scaled, noise), errors


def make_data_set(
    table: MergedTable,
    wavelength: Wavelength,
    crystal: Crystal,
    options: ReductionOptions,
    spans: Blocks[FrameSpan],
    device: DeviceName,
) -> DataSet:
    """The prior is fitted before the cut, so that no amplitude depends on it."""
    groups, means, hkl = table.groups, table.means, unpack_indices(table.groups.key)
    centric, on_ice = groups.centric != 0, groups.on_ice_ring != 0
    prior = fit_prior(crystal, hkl, means.mean, means.weight**-0.5, groups.epsilon, centric, on_ice)
    limits = find_limits(table, principal_cones(crystal, prior.anisotropy, hkl), options.find_d_min)
    expected = prior.expected
    if limits.cut is not None:
        inside = np.flatnonzero(groups.inverse_d2 <= limits.cut**-2)
        table, hkl, expected = rows_of(table, inside), hkl[inside], expected[inside]

    edges = shell_edges(table.groups.inverse_d2)
    (possible,) = spans.first().collect(_possible, device, crystal, edges)
    overall, shells = merging_statistics(table, edges, possible)
    flags, inherited = free_flags(crystal, hkl, options.reference)
    return DataSet(
        sweeps=wavelength.sweeps,
        merged=merged_reflections(table, hkl, expected, flags, crystal, wavelength.value),
        overall=overall,
        shells=shells,
        errors=wavelength.errors,
        limits=limits,
        inherited_flags=inherited,
    )


@declares(lambda _, __, crystal, edges: counting_bytes(crystal, edges))
def _possible(_: FrameSpan, device: DeviceName, crystal: Crystal, edges: F64) -> F64:
    return possible_reflections(get_device(device), crystal, edges)
