"""The last stages: from scaled fulls to merged data and their statistics."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jfmerge.compute.blocks import Blocks, add_all
from jfmerge.compute.device import DeviceName, get_device
from jfmerge.compute.steps import declares
from jfmerge.errors import InputError
from jfmerge.merging.completeness import counting_bytes, possible_reflections
from jfmerge.merging.delta_cc_half import PoorPart
from jfmerge.merging.limits import Limit, Limits
from jfmerge.merging.merge import (
    join_scaled_fulls,
    join_tables,
    merge_block,
    merged_reflections,
    scaled_fulls,
)
from jfmerge.merging.statistics import merging_statistics, shell_edges
from jfmerge.records.arrays import F64, I64
from jfmerge.records.source import RowSource
from jfmerge.records.sweep import Sweep
from jfmerge.reduction.frame_stages import FrameFindings
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.outcome import DataSet, Outcome, describe_corrections, describe_frames
from jfmerge.reduction.refinement import Refinement
from jfmerge.reduction.stages import StageClock
from jfmerge.reduction.symmetry_report import SymmetryReport
from jfmerge.scaling.fates import KEPT, by_reason
from jfmerge.scaling.frame_blocks import FrameSpan
from jfmerge.symmetry.crystal import Crystal


@dataclass(frozen=True, eq=False, kw_only=True)
class Scaled:
    """All in the indexing that is to be merged in."""

    crystal: Crystal
    sweeps: tuple[Sweep, ...]
    symmetry: SymmetryReport
    frames: FrameFindings
    refinement: Refinement
    poor: list[PoorPart]


def merge_scaled(
    spans: Blocks[FrameSpan],
    source: RowSource,
    scaled: Scaled,
    options: ReductionOptions,
    device: DeviceName,
    clock: StageClock,
    with_fulls: bool,
) -> Outcome:
    crystal, sweeps = scaled.crystal, scaled.sweeps
    frames, refinement = scaled.frames, scaled.refinement
    with clock.stage("merge"):
        weighed = refinement.weighed()
        tables, tallies = zip(*weighed.collect(merge_block), strict=True)
        table, tally = join_tables(list(tables)), add_all(tallies)
        rows_by_fate = frames.rows_by_fate + tally.rows_by_fate
        rows_by_fate[KEPT] = tally.rows_by_fate[KEPT]
        if len(table.groups.key) == 0:
            raise nothing_left(source, rows_by_fate)
        unmerged = join_scaled_fulls(weighed.collect(scaled_fulls)) if with_fulls else None

    with clock.stage("statistics"):
        edges = shell_edges(table.groups.inverse_d2)
        (possible,) = spans.first().collect(_possible, device, crystal, edges)
        overall, shells = merging_statistics(table, edges, possible)
        wavelength = float(np.median([s.wavelength for s in sweeps if s.wavelength > 0] or [0]))
        unknown = Limit(None, False, np.zeros(0), np.zeros(0), np.zeros(0))
        data_set = DataSet(
            sweeps=list(range(len(sweeps))),
            merged=merged_reflections(table, crystal, wavelength),
            overall=overall,
            shells=shells,
            errors=refinement.errors,
            limits=Limits(
                measured=overall.d_min,
                cut=None,
                cc_half=unknown,
                i_over_sigma=unknown,
                directions=[],
            ),
        )
        return Outcome(
            data_sets=[data_set],
            unmerged=unmerged,
            sweeps=sweeps,
            symmetry=scaled.symmetry,
            frames=describe_frames(frames, refinement, np.full(len(frames.fate), np.nan)),
            rejections=None,
            corrections=describe_corrections(refinement),
            scale_families=refinement.scale_families(),
            strong_absences=tally.strong_absences,
            poor_parts=scaled.poor,
            rows_merged=int(rows_by_fate[KEPT]),
            dropped=_dropped(source, rows_by_fate),
            rejected_fulls=by_reason(tally.fulls_by_fate),
            clipped_fulls=tally.clipped_fulls,
            discordant_pairs=int(table.means.discordant.sum()),
            event_lengths=frames.event_lengths,
            ice_rings=frames.ice_rings,
            gains=frames.noise.gain,
            blocks=len(spans),
        )


@declares(lambda _, __, crystal, edges: counting_bytes(crystal, edges))
def _possible(_: FrameSpan, device: DeviceName, crystal: Crystal, edges: F64) -> F64:
    return possible_reflections(get_device(device), crystal, edges)


def _dropped(source: RowSource, rows_by_fate: I64) -> Mapping[str, int]:
    return dict((Counter(source.dropped) + Counter(by_reason(rows_by_fate))).most_common())


def nothing_left(source: RowSource, rows_by_fate: I64) -> InputError:
    dropped = _dropped(source, rows_by_fate)
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
    return InputError(f"none of the {sum(dropped.values())} rows can be merged: {reasons}")
