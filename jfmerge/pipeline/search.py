"""The stage `search` of a merge, and what `jfmerge mr` shares with it."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import gemmi
import numpy as np

from jfmerge.errors import CancelledError, JfmergeError, LostWorkerError, resource_faults
from jfmerge.merging.observed import anomalous_differences, anomalous_signal
from jfmerge.mr import search as searching
from jfmerge.mr.assembly import assemble
from jfmerge.mr.data import other_groups
from jfmerge.mr.models import SearchModel
from jfmerge.mr.phasing import phase
from jfmerge.pipeline.context import Context
from jfmerge.pipeline.merge import Merged
from jfmerge.pipeline.output.record import as_utf8
from jfmerge.pipeline.scale_and_merge import confirm_group
from jfmerge.pipeline.search_summary import Replacement, failed_search_summary, search_summary
from jfmerge.pipeline.summary import Summary
from jfmerge.records.arrays import F64
from jfmerge.records.merged import Amplitudes, MergedReflections
from jfmerge.records.rows import listed
from jfmerge.records.search import Measured, SearchOutcome
from jfmerge.records.sweep import Cell
from jfmerge.records.timing import PHASING_STAGE, SEARCH_STAGE


def search(context: Context, merged: Merged) -> Merged:
    """Searches the merged data with the job's models. If the search fails, the merge is kept."""
    if merged.earlier is not None:
        return merged
    outcome, models = merged.outcome, merged.observations.side_files.models
    reflections, candidates = outcome.merged, outcome.symmetry.chiral_candidates()
    data = Measured(
        space_group=reflections.space_group,
        cell=reflections.cell,
        hkl=reflections.hkl.astype(np.int32),
        intensity=reflections.intensity,
        sigma=reflections.sigma,
        anomalous=anomalous_signal(*_friedel_mates(reflections), reflections.centric),
    )
    # Absences only rank the groups, unless the user or a reference has named one.
    others = other_groups(candidates) if outcome.symmetry.chosen_by == "data" else []
    header = [each for each in others if each == outcome.symmetry.input_space_group]
    unlikely = [each for each in others if each not in header]
    try:
        with resource_faults():
            found = run_search(context, data, candidates + header, models, unlikely)
    except Exception as error:
        return replace(merged, search_error=message_of(error, context))
    if found.verdict != "solved":
        return replace(merged, search=found)
    if (group := found.solutions[0].space_group) in candidates and len(
        outcome.symmetry.candidates
    ) == 1:
        return replace(merged, search=found)
    if confirmed := confirm_group(outcome, group):
        return replace(merged, search=found, outcome=confirmed)
    return replace(merged, search=found, other_group=group)


def _friedel_mates(merged: MergedReflections) -> tuple[tuple[F64, F64], tuple[F64, F64]]:
    return (
        (merged.amplitude_plus, merged.amplitude_sigma_plus),
        (merged.amplitude_minus, merged.amplitude_sigma_minus),
    )


def solution_of(context: Context, merged: Merged) -> tuple[Replacement | None, Summary]:
    """Returns the placed and phased model of a merge's search, and the summary's part `mr`."""
    models, message = merged.observations.side_files.models, merged.search_error
    if merged.search is not None:
        data = merged.outcome.merged
        try:
            with resource_faults():
                found = build_solution(
                    context, merged.search, models, data.cell, partial(amplitudes_of, data)
                )
        except Exception as error:
            message = message_of(error, context)
        else:
            return found, search_summary(found, models, context.folder is not None)
    return None, failed_search_summary(message, models)


def run_search(
    context: Context,
    data: Measured,
    groups: Sequence[str] | None,
    models: Sequence[SearchModel],
    unlikely_groups: Sequence[str] = (),
) -> SearchOutcome:
    """Searches the data, unless an earlier job has made the same search."""
    executor, bodies = context.executor, [body for model in models for body in model.bodies]
    facts = [value for record in (data, *bodies) for value in vars(record).values()]
    checkpoint = context.checkpoint.then(
        SEARCH_STAGE, executor.device, groups, unlikely_groups, *facts
    )
    if outcome := checkpoint.load(SearchOutcome):
        context.clock.loaded(SEARCH_STAGE)
        return outcome

    def announce(gains: Sequence[float]) -> None:
        each = (f"{gain:,.0f} for {body.name}" for gain, body in zip(gains, bodies, strict=True))
        outlook = "; below 60 about half of all searches fail" * (max(gains) < 60)
        context.remark(f"the expected LLG of a first copy is {listed(list(each))}{outlook}")

    with context.clock.stage(SEARCH_STAGE):
        where = executor.blocks, executor.device, executor.workers
        outcome = searching.search(data, groups, bodies, *where, announce, unlikely_groups)
    checkpoint.save(outcome)
    return outcome


def build_solution(
    context: Context,
    outcome: SearchOutcome,
    models: Sequence[SearchModel],
    cell: Cell,
    amplitudes_in: Callable[[str], Amplitudes],
) -> Replacement:
    """Returns the solutions as models, with the phases of the best if it is accepted.

    `amplitudes_in` returns the observed amplitudes in a given space group.
    """
    with context.clock.stage(PHASING_STAGE):
        atoms = [assemble(models, each, cell, outcome.in_place) for each in outcome.solutions]
        candidates = [
            own.structure(each.space_group, cell)
            for own, each in zip(atoms, outcome.solutions, strict=True)
        ]
        if outcome.verdict == "not solved":
            return Replacement(outcome, candidates=candidates)
        phased = phase(amplitudes_in(outcome.solutions[0].space_group), atoms[0])
        return Replacement(outcome, candidates[0], phased, candidates)


def message_of(error: Exception, context: Context) -> str:
    """Returns the summary's message for an error of the search or the refinement. One that must
    end the whole job is raised again.
    """
    if isinstance(error, CancelledError | LostWorkerError):
        raise error
    if isinstance(error, JfmergeError):
        return as_utf8(str(error))
    context.log.block("".join(traceback.format_exception(error)))
    return as_utf8(f"internal error: {error!r}")


def amplitudes_of(merged: MergedReflections, space_group: str) -> Amplitudes:
    """Returns the merged data without the absences of a space group."""
    hkl = merged.hkl.astype(np.int32)
    anomalous, anomalous_sigma = anomalous_differences(*_friedel_mates(merged), merged.centric)
    return Amplitudes(
        space_group=space_group,
        cell=merged.cell,
        wavelength=merged.wavelength,
        hkl=hkl,
        amplitude=merged.amplitude,
        sigma=merged.amplitude_sigma,
        free_flag=merged.free_flag,
        name=merged.name,
        intensity=merged.intensity,
        intensity_sigma=merged.sigma,
        anomalous=anomalous,
        anomalous_sigma=anomalous_sigma,
    ).only(~gemmi.SpaceGroup(space_group).operations().systematic_absences(hkl))
