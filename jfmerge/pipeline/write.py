"""The last two stages of a merge: `write` stages its files, and `report` publishes them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import gemmi

from jfmerge.formats.files import written_to
from jfmerge.pipeline.context import Context
from jfmerge.pipeline.forms_summary import with_crystal_forms
from jfmerge.pipeline.merge import Merged
from jfmerge.pipeline.naming import name_notices
from jfmerge.pipeline.notices import ignored_options
from jfmerge.pipeline.output.folder import OutputFolder
from jfmerge.pipeline.output.names import REPORT
from jfmerge.pipeline.refinement_output import RefinementOutput, stage_refinement
from jfmerge.pipeline.report_origin import origin_of_job
from jfmerge.pipeline.result import Result, merge_result, models_in
from jfmerge.pipeline.result_files import (
    Digests,
    publish_results,
    save_finished,
    stage_merged,
    stage_results,
    stage_unmerged,
)
from jfmerge.pipeline.shadow import SearchedShadow
from jfmerge.pipeline.summary import (
    NO_REFINEMENT,
    SEARCH_FAILED,
    Summary,
    diagnosed,
    summarise,
    symmetry_summary,
)
from jfmerge.records.rows import Notice
from jfmerge.records.timing import SHADOW_STAGE, STAGES
from jfmerge.report.page import plotted_arrays, sections_html, write_report
from jfmerge.report.text import summary_text
from jfmerge.store.bulk_io import beside
from jfmerge.store.observations import Store, input_node
from jfmerge.store.permissions import Readers
from jfmerge.store.results import observations_of

if TYPE_CHECKING:
    from jfmerge.pipeline.search_summary import Replacement


@dataclass(frozen=True, eq=False)
class Staged:
    """The result of `write`."""

    merged: Merged
    summary: Summary
    placed: gemmi.Structure | None
    refined: gemmi.Structure | None
    pictures: Sequence[str]
    """Those of the blobs."""
    staging: Path | None = None
    files: Digests | None = None
    sections: str = ""
    """The tables and plots of the report."""
    synced: Sequence[str] = ()
    """The names of the staged files and result groups that were synced, or are being synced."""
    readers: Readers | None = None
    """Those to whom these were restricted before."""


def write(context: Context, merged: Merged) -> Staged:
    """Makes the summary, and writes the MTZ files, exports, models and result groups."""
    folder, earlier, source = context.folder, merged.earlier, merged.observations.source
    if context.settings.exports:
        merged = replace(merged, outcome=merged.whole_outcome(), unmerged=None)
    summary, (solution, search) = _summary(context, merged), _solution(context, merged)
    placed = solution and solution.placed
    if folder is None:
        refinement = stage_refinement(context, merged.refinement)
        summary = _with_models(summary, _of_models(merged, search, refinement))
        return Staged(merged, summary, placed, refinement.structure, refinement.pictures)

    assert isinstance(source, Store)
    with written_to(folder.path):
        if earlier:
            context.clock.loaded(*(set(context.request.stages) - {STAGES[0], SHADOW_STAGE}))
            of_models, pictures = earlier.summary, earlier.pictures
            summary = _with_models(summary, of_models)
            files, (placed, refined) = earlier.files, models_in(folder.path, summary)
            syncing = folder.begin_sync(groups := stage_results(folder, merged.outcome, source))
        else:
            with (
                context.clock.stage("write"),
                # It takes longer than all the rest, and hardly needs the interpreter.
                beside(
                    lambda: stage_unmerged(folder, merged.whole_outcome(), merged.unmerged_mtz)
                ) as large,
            ):
                refinement = stage_refinement(context, merged.refinement)
                refined, pictures = refinement.structure, refinement.pictures
                summary = _with_models(summary, of_models := _of_models(merged, search, refinement))
                if summary["exports"]["formats"]:
                    from jfmerge.pipeline.exports import write_exports

                    write_exports(folder, summary, merged.outcome, context.request.command)
                if solution is not None:
                    solution.write_files(folder.staging)
                files = stage_merged(folder, merged.outcome)
                syncing = folder.begin_sync(groups := stage_results(folder, merged.outcome, source))
                files |= large.result()
        light = replace(
            merged, outcome=replace(merged.outcome, unmerged=None, absences=None), refinement=None
        )
        parts = of_models | {"exports": summary["exports"]}
        save_finished(merged.finished, light.outcome, parts, files, groups, pictures)
        if isinstance(shadow := merged.shadow, SearchedShadow):
            shadow.link_files(folder.staging)
        # The plots are drawn while the files go to the disk.
        picture = shadow.finding.picture.tobytes() if isinstance(shadow, SearchedShadow) else None
        mask = None if shadow is None else shadow.mask
        sections = sections_html(summary, plotted_arrays(merged.outcome), mask, picture, pictures)
        # Publishing moves these groups.
        syncing.result()
        if not context.is_local:
            folder.finish_syncing()
    synced = [*(group.name for group in groups), *(() if earlier else files)]
    return Staged(
        light,
        summary,
        placed,
        refined,
        pictures,
        folder.staging,
        files,
        sections,
        synced,
        folder.readers,
    )


def report(context: Context, staged: Staged) -> Result:
    """Completes the summary, writes report.html, and moves all files into the output folder."""
    merged, folder = staged.merged, context.folder
    outcome, shadow, source = merged.outcome, merged.shadow, merged.observations.source
    summary = staged.summary | context.last_summary_keys()
    of_models = staged.placed, staged.refined, staged.pictures
    if folder is None:
        return merge_result(outcome, summary, None, None, *of_models)

    assert isinstance(source, Store) and staged.staging and staged.files is not None
    folder.staging = staged.staging
    with written_to(folder.path):
        origin = origin_of_job(context, staged.files)
        write_report(folder.staging / REPORT, summary, staged.sections, origin)
        context.log.block(summary_text(summary, details=True))
        summary = publish_results(
            context,
            summary,
            reflections=observations_of(source),
            shadow=shadow,
            files=staged.files,
            synced=partial(_synced, folder, staged),
        )
    return merge_result(outcome, summary, folder.path, staged.files, *of_models)


def _synced(folder: OutputFolder, staged: Staged) -> list[str]:
    """Returns the names of what is on the disk already, with the permissions that are now due."""
    names = [*staged.synced] if staged.readers == folder.readers else []
    source, note = staged.merged.observations.source, staged.merged.observations.sync_note
    if isinstance(source, Store) and note is not None and folder.is_noted_synced(note):
        names += [input_node(source.path, record.index).name for record in source.inputs]
    return names


def _summary(context: Context, merged: Merged) -> Summary:
    settings, outcome, source = context.settings, merged.outcome, merged.observations.source
    summary = summarise(outcome, source, merged.device, merged.hardware)
    summary["symmetry"], of_symmetry = symmetry_summary(outcome.symmetry)
    summary = with_crystal_forms(summary, outcome, source)
    summary["shadow"] = merged.shadow and merged.shadow.summary()
    is_stored = merged.observations.is_given_store and not settings.shadow.frames
    ignored = ignored_options(settings.given, source, is_stored)
    summary["warnings"] += map(asdict, [*ignored, *merged.notices, *of_symmetry])
    summary["warnings"] += map(asdict, name_notices(outcome, settings.names))
    exports: Summary = {"formats": [], "factor": None, "warnings": []}
    if merged.earlier:
        exports = merged.earlier.summary["exports"]
    elif settings.exports:
        from jfmerge.pipeline.exports import plan_exports

        # A job without a folder keeps its fulls too, but has nowhere to export them.
        exported = outcome if context.folder else replace(outcome, unmerged=None)
        exports = plan_exports(settings.exports, exported)
    summary |= {"exports": exports, "warnings": summary["warnings"] + exports["warnings"]}
    summary = diagnosed(summary, outcome)
    summary["diagnoses"]["ice"]["searched"] = settings.reduction.preparation.ice_rings == "auto"
    return summary


def _solution(context: Context, merged: Merged) -> tuple["Replacement | None", Summary | None]:
    """Returns the placed model and the summary's `mr`, if this job has searched."""
    if merged.earlier or not context.settings.search.models:
        return None, None
    from jfmerge.pipeline.search import solution_of

    return solution_of(context, merged)


def _of_models(merged: Merged, search: Summary | None, refinement: RefinementOutput) -> Summary:
    """Returns the parts of the summary that the models have led to, with their own `warnings`."""
    failed = [Notice(SEARCH_FAILED, search["error"])] if search and search["error"] else []
    notices = [*merged.refinement_notices, *failed, *refinement.notices]
    return {"mr": search, **refinement.summary, "warnings": list(map(asdict, notices))}


def _with_models(summary: Summary, parts: Summary) -> Summary:
    """Returns the summary with `_of_models`.

    Trouble with a model says nothing against the merged data, so the verdict stays as it is.
    """
    informs = [*summary["verdict"]["informs"], *(each["code"] for each in parts["warnings"])]
    joined = {
        "warnings": summary["warnings"] + parts["warnings"],
        "verdict": summary["verdict"] | {"informs": informs},
    }
    return summary | {key: parts[key] for key in ("mr", *NO_REFINEMENT)} | joined
