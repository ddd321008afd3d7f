"""The merge of one crystal form: from input rows to merged intensities and their statistics.

`merge_form` does these steps, each of which may need another pass of `scaling_pass.scale`:

1. Scale, and judge the symmetry. Repeat until the indexing that was scaled in is the right one.
   Then compare the sweeps, and stop if they are of several forms.
2. Look for parts of the data that lower CC½. If there are any, scale again without them.
3. Merge. If the merged data show that a twin has raised the Laue group, begin again in the input's.

`merge_in_group` merges once more, if a placed model later chooses other screw axes.
"""

from dataclasses import dataclass, replace

import numpy as np

from jfmerge.compute.blocks import add_all
from jfmerge.compute.threads import serial_blas
from jfmerge.merging.data_sets import make_data_set, without_friedel_mates
from jfmerge.merging.delta_cc_half import PoorPart, delta_cc_half_by_sweep
from jfmerge.merging.rejection_codes import (
    COPY,
    KEPT,
    LOWERS_CC_HALF,
    OTHER_FORM,
    OUTSIDE_RESOLUTION,
    SYSTEMATICALLY_ABSENT,
    by_reason,
    reason,
)
from jfmerge.merging.rejection_counts import count_rejections, join_maps
from jfmerge.merging.scaled_fulls import join_scaled_fulls, scaled_fulls
from jfmerge.merging.standards import without_mimics
from jfmerge.merging.wavelengths import common_wavelength
from jfmerge.pipeline.scaling_pass import (
    Scaling,
    ScalingJob,
    SortedFulls,
    scale,
    sort_fulls,
    unfitted_model,
)
from jfmerge.records.arrays import U8, Mask
from jfmerge.records.sweep import frame_offsets
from jfmerge.scaling.copied_frames import NO_COPY
from jfmerge.scaling.frames import sweeps_in_use
from jfmerge.scaling.outcome import (
    Decisions,
    Outcome,
    SweepFigures,
    describe_corrections,
    describe_frames,
    dropped_rows,
    nothing_left,
)
from jfmerge.scaling.symmetry_trials import SettledSymmetry, Split, SymmetryTrials, chosen_by_model
from jfmerge.store.checkpoints import Checkpoint
from jfmerge.symmetry.indexing import StartingSymmetry
from jfmerge.symmetry.report import SymmetryReport

_MAX_REMOVALS = 3


@dataclass(frozen=True, eq=False)
class _Removals:
    """The progress of the search for parts that lower CC½."""

    poor: list[PoorPart]
    left_out: U8
    """The rejection code of each frame that is left out."""
    rounds_left: int

    def with_parts(self, found: list[PoorPart], rejection: U8) -> "_Removals":
        left_out = self.left_out.copy()
        for own in (slice(part.first, part.stop) for part in found if part.hopeless):
            left_out[own] = np.where(rejection[own] == KEPT, LOWERS_CC_HALF, rejection[own])
        return _Removals(self.poor + found, left_out, self.rounds_left - 1 if found else 0)


def merge_form(job: ScalingJob, start: StartingSymmetry, with_fulls: bool) -> Outcome | Split:
    """Returns the merged data of each wavelength of the sweeps that `start` uses, with all that was
    found on the way. If they turn out to be of several crystal forms, it returns these instead.
    """
    options = job.options
    while True:
        if isinstance(scaled := _final_scaling(job, start), Split):
            return scaled
        settled, removals, scaling = scaled
        del scaled
        decisions = Decisions(
            scaled_in=settled.scaled_in,
            merged_in=settled.merged_in,
            left_out=removals.left_out,
            keep_laue_group=job.options.keep_laue_group,
            form=np.flatnonzero(start.used).tolist(),
            series=job.checkpoint.series,
            clustering=settled.clustering,
        )
        outcome = _merge(job, scaling, decisions, settled.report, removals.poor, with_fulls)
        twinning = outcome.faults.twinning
        twinned = twinning is not None and twinning.found
        if job.options.keep_laue_group or not (twinned and settled.may_be_raised_by_twin(start)):
            break
        del outcome, scaling
        job = replace(job, options=replace(options, keep_laue_group=True))

    # Translational symmetry weakens axial reflections as a screw axis does.
    if (peak := outcome.faults.translational_symmetry) and peak.found:
        revised = settled.given_translation(peak)
        if revised.merged_in.crystal == settled.merged_in.crystal:
            return replace(outcome, symmetry=revised.report)
        decisions = replace(decisions, merged_in=revised.merged_in)
        return _merge(job, scaling, decisions, revised.report, removals.poor, with_fulls)
    return outcome


def confirm_group(outcome: Outcome, group: str) -> Outcome | None:
    """Returns the outcome with a report that a model chose `group`, if it is merged in that group.

    Returns None otherwise, and `merge_in_group` is then needed. This reads no rows.
    """
    crystal = outcome.decisions.merged_in.crystal
    if replace(crystal, space_group=group) != crystal:
        return None
    return replace(outcome, symmetry=chosen_by_model(outcome.symmetry, group))


@serial_blas()
def merge_in_group(outcome: Outcome, group: str, job: ScalingJob, with_fulls: bool) -> Outcome:
    """Returns the outcome in the space group that a placed model has chosen.

    `group` has the rotations and the centring of the merged data, so the scales stay as they are.
    They are loaded from the checkpoints, or fitted again in one pass where there are none. The
    other arguments must be those that `merge_forms` was given for `outcome`.
    """
    if confirmed := confirm_group(outcome, group):
        return confirmed
    decisions, poor = outcome.decisions, outcome.poor_parts
    crystal = replace(decisions.merged_in.crystal, space_group=group)
    decisions = replace(decisions, merged_in=replace(decisions.merged_in, crystal=crystal))
    options = replace(job.options, keep_laue_group=decisions.keep_laue_group)
    checkpoint = replace(job.checkpoint, series=decisions.series)
    job = replace(job, options=options, checkpoint=checkpoint)
    scaling = scale(job, decisions.scaled_in, decisions.left_out, poor)
    report = chosen_by_model(outcome.symmetry, group)
    return replace(
        _merge(job, scaling, decisions, report, poor, with_fulls),
        other_forms=outcome.other_forms,
        strays=outcome.strays,
        correlations=outcome.correlations,
    )


def _final_scaling(
    job: ScalingJob, start: StartingSymmetry
) -> tuple[SettledSymmetry, _Removals, Scaling] | Split:
    """Scales until the symmetry is settled and no further part lowers CC½.

    Each scaling is dropped before the next begins, so that the device never holds two.
    """
    options, clock, scaling = job.options, job.clock, None

    of_form = start.used.repeat([sweep.frames for sweep in start.sweeps])

    def left_out(copies: Mask) -> U8:
        return np.where(of_form, np.where(copies, COPY, KEPT), OTHER_FORM).astype(np.uint8)

    of_symmetry = job.checkpoint.then("symmetry", options, start.used, start.indexing.matrices)
    if settled := of_symmetry.load(SettledSymmetry) or of_symmetry.load(Split):
        clock.loaded("symmetry")
    else:
        trials = SymmetryTrials(start, job.source, options)
        fulls = None
        if not start.is_aligned and trials.needs_preview:
            settled, fulls = _preview(job, trials, left_out(trials.copies))
        while settled is None:
            scaling = None
            scaling, fulls = scale(job, trials.indexing, left_out(trials.copies), [], fulls), None
            with clock.stage("symmetry"):
                settled = trials.judge(scaling.frames, scaling.model)
        of_symmetry.save(settled)
        if isinstance(settled, Split) or settled.scaled_in is not trials.indexing:
            scaling = None
    if isinstance(settled, Split):
        return settled

    of_removals = of_symmetry.then("poor_parts")
    if removals := of_removals.load(_Removals):
        clock.loaded("poor_parts")
    else:
        rounds = _MAX_REMOVALS if options.drop_poor and options.frame_scales.fit else 0
        removals = _Removals([], left_out(settled.original != NO_COPY), rounds)
    if scaling is None or removals.poor:
        scaling = None
        scaling = scale(job, settled.scaled_in, removals.left_out, removals.poor)
    while removals.rounds_left:
        with clock.stage("poor_parts"):
            found = scaling.model.poor_parts(scaling.frames.rejection != KEPT)
            removals = removals.with_parts(found, scaling.frames.rejection)
            of_removals.save(removals)
        if found:
            # Every scale is fitted again. Only frames that are left out change the fulls too.
            fulls = None if any(part.hopeless for part in found) else scaling.fulls
            del scaling
            scaling = scale(job, settled.scaled_in, removals.left_out, removals.poor, fulls)
    return settled, removals, scaling


def _preview(
    job: ScalingJob, trials: SymmetryTrials, left_out: U8
) -> tuple[Split | None, SortedFulls | None]:
    """Returns the forms that the unscaled fulls show, and those fulls if their indexing stays."""
    indexing = trials.indexing
    # They are seldom kept, so they are not saved.
    fulls = sort_fulls(job, indexing, left_out, Checkpoint())
    model = unfitted_model(job, indexing, fulls, [])
    with job.clock.stage("symmetry"):
        split = trials.preview(fulls.frames, model)
    return split, fulls if trials.indexing is indexing else None


def _merge(
    job: ScalingJob,
    scaling: Scaling,
    decisions: Decisions,
    symmetry: SymmetryReport,
    poor: list[PoorPart],
    with_fulls: bool,
) -> Outcome:
    """Merges each wavelength in `decisions.merged_in`, and gathers the statistics."""
    frames, model = scaling.frames, scaling.model
    source, options, clock = job.source, job.options, job.clock
    crystal, sweeps = decisions.merged_in.crystal, decisions.merged_in.applied_to(source.sweeps)
    model.set_screw_axes(crystal)
    data_sets, all_counts, maps, fulls = [], [], [], []
    absences = []
    used, faults = sweeps_in_use(sweeps, frames.rejection), None
    offsets, form = frame_offsets(sweeps), set(decisions.form)
    delta_cc_half = np.full(len(sweeps), np.nan)
    for own in model.by_wavelength():
        own = replace(own, sweeps=[n for n in own.sweeps if n in form])
        wavelength = common_wavelength([sweeps[n] for n in own.sweeps])
        # Only the first data set is examined.
        has_twin_law = None if faults else symmetry.has_twin_law()
        data_set, found, weighted = make_data_set(
            own, wavelength, crystal, options.criteria, options.reference, has_twin_law, clock
        )
        faults = faults or (found and without_mimics(found, symmetry, wavelength))
        if data_set and any(used[n] and sweeps[n].friedel_mates_lost for n in own.sweeps):
            data_set = without_friedel_mates(data_set)
        data_sets += [data_set] if data_set else []
        with clock.stage("statistics"):
            for counts, rejections in weighted.collect(count_rejections):
                all_counts.append(counts)
                maps.append(rejections)
            if data_set and used[own.sweeps].sum() > 1:
                delta_cc_half[own.sweeps] = delta_cc_half_by_sweep(weighted, offsets)[own.sweeps]
            fulls += weighted.collect(scaled_fulls) if with_fulls else []
            if job.with_absences:
                absences += weighted.collect(scaled_fulls, SYSTEMATICALLY_ABSENT)

    with clock.stage("statistics"):
        counts = add_all(all_counts)
        rows_by_code = frames.rows_by_code + counts.rows_by_code
        rows_by_code[KEPT] = counts.rows_by_code[KEPT]
        if faults is None:
            raise nothing_left(source, rows_by_code)
        rejected = by_reason(counts.fulls_by_code)
        rejected.pop(reason(OUTSIDE_RESOLUTION), None)
        return Outcome(
            data_sets=data_sets,
            unmerged=join_scaled_fulls(fulls) if with_fulls else None,
            sweeps=sweeps,
            symmetry=symmetry,
            faults=faults,
            frames=describe_frames(frames, model, counts, offsets),
            rejections=join_maps(maps),
            corrections=describe_corrections(model),
            scale_families=model.scale_families(),
            strong_absences=counts.strong_absences,
            poor_parts=poor,
            rows_merged=int(rows_by_code[KEPT]),
            dropped=dropped_rows(source, rows_by_code),
            rejected_fulls=rejected,
            clipped_fulls=counts.clipped_fulls,
            discordant_pairs=counts.discordant_pairs,
            event_lengths=frames.event_lengths,
            ice_rings=frames.ice_rings,
            gains=frames.noise.gain,
            blocks=len(job.spans),
            decisions=decisions,
            by_sweep=SweepFigures(counts.sweep_r_meas(offsets), delta_cc_half),
            absences=join_scaled_fulls(absences) if absences else None,
        )
