"""The merge of one wavelength: its table, resolution cut, amplitudes, free flags and statistics."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import Blocks, declares
from jfmerge.merging.cones import axes_follow_anisotropy, principal_cones
from jfmerge.merging.diagnoses import EXAMINING_BYTES, CrystalFaults, examine_crystal
from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.free_flags import usable_free_flags
from jfmerge.merging.means import WeightedBlock
from jfmerge.merging.merge import BlockTable, MergedTable, compare_block, join_tables, table_bytes
from jfmerge.merging.merged_columns import WRITTEN_BYTES, merged_reflections
from jfmerge.merging.patterson import map_bytes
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
        weighted, given = fulls.weighted(), (crystal, wavelength, has_twin_law)
        parts = weighted.map(compare_block).gathered()
        ((limits, found),) = parts.collect(_merge, *given, find_d_min)
        if limits is None:
            return None, None, weighted
        if limits.cut is not None:
            del weighted, parts
            fulls = fulls.cut(limits.cut)
            weighted = fulls.weighted()
            parts = weighted.map(compare_block).gathered()
            (found,) = parts.collect(_merge_after_cut, *given)
        assert found is not None
        merged, inherited, notices = found.merged, 0, list[Notice]()
        if reference is not None and reference.free_flag is not None:
            flags, inherited, notices = usable_free_flags(crystal, merged.hkl, reference)
            merged = replace(merged, free_flag=flags)
    data_set = DataSet(
        sweeps=fulls.sweeps,
        merged=merged,
        overall=found.overall,
        shells=found.shells,
        errors=fulls.errors,
        limits=limits,
        inherited_flags=inherited,
        notices=notices,
    )
    return data_set, found.faults, weighted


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


class _Found(NamedTuple):
    """All that is taken from a table to the host."""

    overall: ShellStatistics
    shells: list[ShellStatistics]
    faults: CrystalFaults | None
    merged: MergedReflections


def _merging_bytes(parts: list[BlockTable], crystal: Crystal, *_: Any) -> int:
    of_statistics = statistics_bytes(parts[0].device)
    beside = max(LIMITS_BYTES, PRIOR_BYTES, of_statistics, EXAMINING_BYTES, WRITTEN_BYTES)
    return table_bytes(parts, beside) + map_bytes(crystal)


@declares(_merging_bytes)
def _merge(
    parts: list[BlockTable],
    crystal: Crystal,
    wavelength: float,
    has_twin_law: bool | None,
    cuts: bool,
) -> tuple[ResolutionLimits | None, _Found | None]:
    """Returns the limits if any reflection has a full, and the rest unless there is to be a cut."""
    if (table := join_tables(parts, crystal)) is None:
        return None, None
    prior = fit_prior(table.data) if axes_follow_anisotropy(crystal) else None
    cones = principal_cones(crystal, prior.anisotropy if prior else np.zeros((3, 3)))
    limits = find_limits(table, cones, cuts)
    if limits.cut is not None:
        return limits, None
    return limits, _found(table, prior or fit_prior(table.data), wavelength, has_twin_law)


@declares(_merging_bytes)
def _merge_after_cut(
    parts: list[BlockTable], crystal: Crystal, wavelength: float, has_twin_law: bool | None
) -> _Found:
    table = join_tables(parts, crystal)
    assert table is not None
    return _found(table, fit_prior(table.data), wavelength, has_twin_law)


def _found(
    table: MergedTable, prior: Prior, wavelength: float, has_twin_law: bool | None
) -> _Found:
    faults = None if has_twin_law is None else examine_crystal(table.data, has_twin_law)
    return _Found(*merging_statistics(table), faults, merged_reflections(table, prior, wavelength))
