"""The stages of `jfmerge mr` and `jfmerge refine`, which begin with merged data.

A model that fits in place needs no search, so the modules for that are imported late.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import gemmi
import numpy as np

from jfmerge.errors import resource_faults
from jfmerge.formats.files import written_to
from jfmerge.merging.free_flags import FREE
from jfmerge.pipeline.context import Context
from jfmerge.pipeline.ingest import files_of_options
from jfmerge.pipeline.merged_input import SearchData, read_search_data
from jfmerge.pipeline.output.names import REPORT
from jfmerge.pipeline.refinement_output import stage_refinement
from jfmerge.pipeline.report_origin import origin_of_job
from jfmerge.pipeline.result import SearchResult
from jfmerge.pipeline.result_files import file_digest, publish_results
from jfmerge.pipeline.summary import SEARCH_FAILED, Summary, heading
from jfmerge.records.merged import Amplitudes
from jfmerge.records.rows import Notice
from jfmerge.records.search import SearchOutcome
from jfmerge.records.timing import READING_STAGE, SEARCH_STAGE
from jfmerge.report.page import write_search_report
from jfmerge.report.text import search_job_text
from jfmerge.symmetry.crystal import Crystal

if TYPE_CHECKING:
    from jfmerge.mr.models import SearchModel
    from jfmerge.pipeline.refinement_inputs import RefinementInputs
    from jfmerge.pipeline.refinement_results import Refinement
    from jfmerge.refinement.frame import Framed

# A misplaced model that keeps half of its symmetry mates right can refine to an R_free of 0.39.
_TRUSTED_R = 0.35
# R_free varies by less than this between refinements of one placement.
_CLEARLY_LOWER_R = 0.02
_UNCONFIRMED = "a search does not confirm the model's place"


@dataclass(frozen=True, eq=False, kw_only=True)
class SearchJob:
    """What the stages pass on. Each adds its own fields."""

    data: SearchData
    digest: str
    models: Sequence["SearchModel"] = ()
    inputs: "RefinementInputs | None" = None
    in_place: "Framed | None" = None
    outcome: SearchOutcome | None = None
    """None if the model fits in place so well that there was no search."""
    refinement: "Refinement | None" = None
    notices: Sequence[Notice] = ()
    summary: Summary = field(default_factory=dict)
    placed: gemmi.Structure | None = None
    refined: gemmi.Structure | None = None
    pictures: Sequence[str] = ()
    staging: Path | None = None


def ingest_merged(context: Context) -> SearchJob:
    """Reads the merged data and the models."""
    path, settings = context.request.paths[0], context.settings
    with context.reading([path]), context.clock.stage(READING_STAGE):
        context.also_reads(files_of_options(settings))
        job = SearchJob(data=read_search_data(path, settings), digest=file_digest(path))
        if not _tries_in_place(context):
            job = replace(job, models=_search_models(context))
        if settings.refinement:
            from jfmerge.pipeline.refinement_inputs import read_inputs

            inputs = read_inputs(settings, context.request.kind == "refine", job.models)
            job = replace(job, inputs=inputs)
        return job


def search_merged(context: Context, job: SearchJob) -> SearchJob:
    """Searches the data, unless `jfmerge refine` finds that its model fits in place."""
    executor = context.executor
    summary = heading("ok", None, executor.device) | {"hardware": executor.description}
    job = replace(job, summary=summary)
    tries_in_place, why = _tries_in_place(context), "there are several models, copies or domains"
    if tries_in_place:
        if framed := _in_place(context, job):
            return replace(job, in_place=framed)
        why = _why_not_in_place(job)
    job, outcome = _search(context, job, why)
    # A distant model can be rightly placed, by another program, and still too weak for a search.
    is_last_resort = tries_in_place and outcome.verdict == "not solved"
    framed = _in_place(context, job, however_poorly=True) if is_last_resort else None
    return replace(job, in_place=framed)


def _search(context: Context, job: SearchJob, why: str) -> tuple[SearchJob, SearchOutcome]:
    """Returns the job with its search, and that. `jfmerge refine` first says why it needs one."""
    from jfmerge.pipeline.search import run_search

    if not job.models:
        with context.reading():
            job = replace(job, models=_search_models(context))
    if context.request.kind == "refine":
        context.remark(f"{why}, so a search begins")
    outcome = run_search(context, job.data.measured, job.data.space_groups, job.models)
    return replace(job, outcome=outcome), outcome


def _in_place(context: Context, job: SearchJob, however_poorly: bool = False) -> "Framed | None":
    """Returns the model in place, unless it does not fit, or its space group is ruled out."""
    from jfmerge.pipeline.refine import try_in_place

    assert job.inputs is not None
    with context.clock.stage(SEARCH_STAGE):
        observed = _amplitudes(job.data, job.data.measured.space_group)
        framed = try_in_place(context.executor, observed, job.inputs.models[0], however_poorly)
    allowed = job.data.space_groups
    if framed is None or allowed is None:
        return framed
    # The model may have another setting of the group.
    numbers = {gemmi.SpaceGroup(name).number for name in (*allowed, framed.observed.space_group)}
    return framed if len(numbers) == 1 else None


def _why_not_in_place(job: SearchJob) -> str:
    from jfmerge.refinement.reindexing import indexings

    assert job.inputs is not None
    if (own := job.inputs.models[0].crystal) is None:
        return "the model has no cell"
    if not indexings(Crystal(job.data.measured.space_group, job.data.measured.cell), Crystal(*own)):
        return "the model has another cell than the data"
    groups = f" in {', '.join(job.data.space_groups)}" if job.data.space_groups else ""
    return f"the model does not fit in place{groups} under any indexing"


def refine_merged(context: Context, job: SearchJob) -> SearchJob:
    """Refines the model where it fits, or where the search has put it.

    This is the stage `refine` of both commands. If it fails after a search, the placement is kept.
    """
    from jfmerge.pipeline.refinement_results import r_of

    if (framed := job.in_place) is None:
        job = _refine_solution(context, job)
    else:
        refinement = _refine(context, job, framed)
        job = replace(job, refinement=refinement)
        if job.outcome is not None:
            job = replace(job, refinement=replace(refinement, doubt=_UNCONFIRMED))
        elif not framed.is_clear or r_of(refinement.refined) >= _TRUSTED_R:
            job = _compare_with_search(context, job, refinement)
    return replace(job, in_place=None, inputs=None)


def _compare_with_search(context: Context, job: SearchJob, in_place: "Refinement") -> SearchJob:
    """Returns the job with the refinement of a search's solution, if that is clearly better than
    the one in place. The search first tries the model's own place against its rivals.
    """
    from jfmerge.pipeline.refinement_results import r_of
    from jfmerge.pipeline.search import message_of

    unconfirmed = replace(in_place, doubt=_UNCONFIRMED)
    try:
        with resource_faults():
            job, outcome = _search(context, job, "the model fits in place only moderately")
    except Exception as error:
        notice = Notice(SEARCH_FAILED, message_of(error, context))
        return replace(job, refinement=unconfirmed, notices=[notice])
    if outcome.verdict == "not solved":
        return replace(job, refinement=unconfirmed)
    if outcome.in_place and len(outcome.solutions[0].copies) == 1:
        return job
    searched = _refine_solution(context, job)
    if searched.refinement is None:
        return replace(job, refinement=unconfirmed)
    gain = r_of(in_place.refined) - r_of(searched.refinement.refined)
    return searched if gain > _CLEARLY_LOWER_R else job


def _refine_solution(context: Context, job: SearchJob) -> SearchJob:
    from jfmerge.pipeline.refine import refine_solution

    assert job.outcome is not None and job.inputs is not None
    steps = partial(_amplitudes, job.data), partial(_refine, context, job)
    refinement, notices = refine_solution(context, job.outcome, job.models, job.inputs, *steps)
    return replace(job, refinement=refinement, notices=notices)


def _refine(context: Context, job: SearchJob, framed: "Framed") -> "Refinement":
    from jfmerge.pipeline.refine import refine_framed

    assert job.inputs is not None
    return refine_framed(context, framed, job.inputs, job.data.flags_from, job.data.reference)


def write_solution(context: Context, job: SearchJob) -> SearchJob:
    """Builds and phases the best solution, makes the summary, and stages the files."""
    data, measured, folder = job.data, job.data.measured, context.folder
    found, notices = None, [*data.notices, *job.notices]
    summary: Summary = job.summary | {
        "space_group": measured.space_group,
        "cell": list(measured.cell),
        "d_min": data.d_min,
        "data": {
            "name": context.request.paths[0].name,
            "space_group": measured.space_group,
            "wavelength": data.wavelength or None,
            "labels": list(data.labels),
            "amplitudes": measured.from_amplitudes,
            "reflections": len(measured.hkl),
            "free_reflections": int(np.count_nonzero(data.free_flag == FREE)),
            "inherited_flags": data.inherited_flags,
            "flags_from": data.flags_from,
        },
        "mr": None,
    }
    if job.outcome is not None:
        from jfmerge.pipeline.search import build_solution
        from jfmerge.pipeline.search_summary import search_summary

        found = build_solution(context, job.outcome, job.models, measured.cell, data.amplitudes_in)
        summary["mr"] = search_summary(found, job.models, folder is not None)
        if found.placed is not None:
            summary["space_group"] = job.outcome.solutions[0].space_group
        job = replace(job, placed=found.placed)
    with ExitStack() as writing:
        if folder is not None:
            writing.enter_context(written_to(folder.path))
            writing.enter_context(context.clock.stage("write"))
            if found is not None:
                found.write_files(folder.staging)
        is_only_result = found is None or found.structure is None
        output = stage_refinement(context, job.refinement, is_only_result)
    summary |= output.summary | {"warnings": list(map(asdict, [*notices, *output.notices]))}
    if summary["refinement"] and context.request.kind == "refine":
        summary |= {key: summary["refinement"][key] for key in ("space_group", "cell")}
    return replace(
        job,
        summary=summary,
        refinement=None,
        refined=output.structure,
        pictures=output.pictures,
        staging=folder.staging if folder else None,
    )


def report_search(context: Context, job: SearchJob) -> SearchResult:
    """Writes the report, and publishes all the files."""
    summary, folder = job.summary | context.last_summary_keys(), context.folder
    if folder is None or job.staging is None:
        return SearchResult(job.placed, summary, None, job.refined, job.pictures)
    folder.staging = job.staging
    with written_to(folder.path):
        write_search_report(folder.staging / REPORT, summary, job.pictures, origin_of_job(context))
        context.log.block(search_job_text(summary, details=True))
        summary = publish_results(context, summary, reflections=job.digest)
    return SearchResult(job.placed, summary, folder.path, job.refined, job.pictures)


def _tries_in_place(context: Context) -> bool:
    """Returns whether the job's one model may be all of the crystal, as its file has it."""
    search = context.settings.search
    is_one = search.copies in ((None,), (1,)) and not search.pae
    # The models of one file are then alternatives.
    is_one &= not (search.choices.ensemble and search.choices.alternatives)
    return context.request.kind == "refine" and is_one


def _search_models(context: Context) -> list["SearchModel"]:
    from jfmerge.pipeline.search_inputs import read_models

    return read_models(context.settings.search)


def _amplitudes(data: SearchData, space_group: str) -> Amplitudes:
    return replace(data.amplitudes_in(space_group), wavelength=data.wavelength)
