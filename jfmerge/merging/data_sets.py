"""The merge of one wavelength: its table, resolution cut, amplitudes, free flags and statistics."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jfmerge.compute.blocks import Blocks, declares
from jfmerge.merging.cones import axes_follow_anisotropy, principal_cones
from jfmerge.merging.diagnoses import CrystalFaults, examine_crystal, examining_bytes
from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.free_flags import usable_free_flags
from jfmerge.merging.means import WeightedBlock
from jfmerge.merging.merge import MergedTable, merged_table
from jfmerge.merging.merged_columns import WRITTEN_BYTES, merged_reflections
from jfmerge.merging.resolution_limits import LIMITS_BYTES, ResolutionLimits, find_limits
from jfmerge.merging.statistics import ShellStatistics, merging_statistics, statistics_bytes
from jfmerge.merging.wavelengths import WavelengthFulls
from jfmerge.merging.wilson_prior import PRIOR_BYTES, Prior, fit_prior
from jfmerge.records.merged import MergedReflections, Reference
from jfmerge.records.rows import Notice
from jfmerge.records.timing import StageClock
from jfmerge.symmetry.crystal import Crystal


@dataclass(frozen=True, eq=False, kw_only=True)
class DataSet:
    """The merge of the sweeps that share a wavelength."""

    sweeps: list[int]
    """Its sweeps, counted from 0."""
    merged: MergedReflections
    overall: ShellStatistics
    shells: list[ShellStatistics]
    errors: ErrorModel
    limits: ResolutionLimits
    inherited_flags: int
    """How many of its free flags come from the reference."""
    notices: list[Notice]


def make_data_set(
    fulls: WavelengthFulls,
    wavelength: float,
    crystal: Crystal,
    find_d_min: bool,
    reference: Reference | None,
    has_twin_law: bool | None,
    clock: StageClock,
) -> tuple[DataSet | None, CrystalFaults | None, Blocks[WeightedBlock]]:
    """Returns the data set, its diagnoses, and the blocks with their final rejections.

    The data set is None if no full is left. It is not examined if `has_twin_law` is None.
    With `find_d_min` the data are cut where CC½ falls to 0.3. Free flags come from `reference` if
    it has any.
    """
    with clock.stage("merge"):
        weighted = fulls.weighted()
        table = merged_table(weighted, crystal)
        ((limits, merged),) = table.collect(_limits_and_merged, find_d_min, wavelength)
        if limits is None:
            return None, None, weighted
        if limits.cut is not None:
            del weighted, table
            fulls = fulls.cut(limits.cut)
            weighted = fulls.weighted()
            table = merged_table(weighted, crystal, limits.cut)
            (merged,) = table.collect(_merged, wavelength)
        assert merged is not None
        inherited, notices = 0, list[Notice]()
        if reference is not None and reference.free_flag is not None:
            flags, inherited, notices = usable_free_flags(crystal, merged.hkl, reference)
            merged = replace(merged, free_flag=flags)

    with clock.stage("statistics"):
        ((overall, shells, faults),) = table.collect(_statistics, has_twin_law)
    data_set = DataSet(
        sweeps=fulls.sweeps,
        merged=merged,
        overall=overall,
        shells=shells,
        errors=fulls.errors,
        limits=limits,
        inherited_flags=inherited,
        notices=notices,
    )
    return data_set, faults, weighted


def without_friedel_mates(data_set: DataSet) -> DataSet:
    """Returns the data set without its anomalous columns and statistics.

    This is for input that has lost which Friedel mate a row belongs to.
    """
    merged = data_set.merged
    columns: dict[str, Any] = {
        each.name: np.where(merged.centric, getattr(merged, each.name), np.nan)
        for each in fields(merged)
        if each.name.endswith(("_plus", "_minus"))
    }
    unknown: dict[str, Any] = {
        each.name: None for each in fields(data_set.overall) if "anom" in each.name
    }
    return replace(
        data_set,
        merged=replace(merged, **columns),
        overall=replace(data_set.overall, **unknown),
        shells=[replace(shell, **unknown) for shell in data_set.shells],
    )


def _merging_bytes(table: MergedTable | None, *_: Any) -> int:
    return len(table.data) * max(LIMITS_BYTES, PRIOR_BYTES, WRITTEN_BYTES) if table else 0


@declares(_merging_bytes)
def _limits_and_merged(
    table: MergedTable | None, cuts: bool, wavelength: float
) -> tuple[ResolutionLimits | None, MergedReflections | None]:
    """Returns the limits if there is a table, and the merged data unless they are to be cut."""
    if table is None:
        return None, None
    crystal = table.data.crystal
    prior: Prior | None = fit_prior(table.data) if axes_follow_anisotropy(crystal) else None
    cones = principal_cones(crystal, prior.anisotropy if prior else np.zeros((3, 3)))
    limits = find_limits(table, cones, cuts)
    if limits.cut is not None:
        return limits, None
    return limits, merged_reflections(table, prior or fit_prior(table.data), wavelength)


@declares(_merging_bytes)
def _merged(table: MergedTable, wavelength: float) -> MergedReflections:
    return merged_reflections(table, fit_prior(table.data), wavelength)


def _statistics_bytes(table: MergedTable, _: bool | None) -> int:
    return max(len(table.data) * statistics_bytes(table.data.device), examining_bytes(table.data))


@declares(_statistics_bytes)
def _statistics(
    table: MergedTable, has_twin_law: bool | None
) -> tuple[ShellStatistics, list[ShellStatistics], CrystalFaults | None]:
    faults = None if has_twin_law is None else examine_crystal(table.data, has_twin_law)
    return *merging_statistics(table), faults
