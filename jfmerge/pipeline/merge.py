"""The stages `merge` and `merge_again`, which run `merge_forms` and pass on its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from jfmerge.compute.host_pool import POOL
from jfmerge.errors import TooLargeError
from jfmerge.formats.files import written_to
from jfmerge.pipeline.context import Context
from jfmerge.pipeline.crystal_forms import merge_forms
from jfmerge.pipeline.ingest import Observations
from jfmerge.pipeline.naming import named
from jfmerge.pipeline.output.names import UNMERGED
from jfmerge.pipeline.result_files import FINISHED, Finished, load_finished, write_unmerged
from jfmerge.pipeline.scale_and_merge import merge_in_group
from jfmerge.pipeline.scaling_pass import ScalingJob
from jfmerge.pipeline.shadow import SearchedShadow, Shadow, fit_shadow
from jfmerge.records.merged import ScaledFulls
from jfmerge.records.rows import Notice
from jfmerge.scaling.frames import plan_spans
from jfmerge.scaling.options import ReductionOptions
from jfmerge.scaling.outcome import Outcome
from jfmerge.store.checkpoints import Checkpoint
from jfmerge.store.observations import Store
from jfmerge.store.values import load_value, save_value

if TYPE_CHECKING:
    from jfmerge.mr.models import SearchModel
    from jfmerge.pipeline.refinement_results import Refinement
    from jfmerge.records.search import SearchOutcome

# Later steps can need three times as much for a row as the one that was refused.
_ADVISED_SHARE = 0.3
# Smaller blocks leave these as large, or make them larger.
_STEPS_ON_ALL_BLOCKS = (
    "index_job",
    "average_blocks",
    "merge",
    "merge_after_cut",
    "merge_anisotropic",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Merged:
    """The result of `merge`, to which `search`, `merge_again` and `refine` add."""

    observations: Observations
    shadow: Shadow | None
    options: ReductionOptions
    """The job's options, with its reference and its mask filled in."""
    notices: Sequence[Notice]
    device: str
    hardware: str
    outcome: Outcome
    unmerged: Path | None = None
    """The path of the scaled fulls, if they are not in `outcome`. They are too large to pass
    through Dask.
    """
    unmerged_mtz: Path | None = None
    """The file that has been written from the scaled fulls, if these are not kept at all."""
    finished: Checkpoint
    earlier: Finished | None
    """The results that an equal job has left in the folder, if any. With these, nothing is computed
    again.
    """
    search: "SearchOutcome | None" = None
    search_error: str = ""
    other_group: str | None = None
    """The space group that the search has chosen, if the data are not merged in it yet."""
    refinement: "Refinement | None" = None
    refinement_notices: Sequence[Notice] = ()
    """Why there is no refinement."""

    def whole_outcome(self) -> Outcome:
        """Returns the outcome with its scaled fulls."""
        if self.unmerged is None:
            return self.outcome
        return replace(self.outcome, unmerged=load_value(self.unmerged, ScaledFulls))


def merge(
    context: Context, observations: Observations, searched: SearchedShadow | None = None
) -> Merged:
    """Scales and merges the observations, unless an equal job has left its results."""
    settings, folder, side_files = context.settings, context.folder, observations.side_files
    options = replace(settings.reduction, reference=side_files.reference)
    shadow, notices = searched or side_files.ready_mask, [*side_files.notices]
    if shadow is not None:
        assert observations.samples is not None and side_files.detector is not None
        sweeps, margin = observations.source.sweeps, settings.shadow.margin
        pixels, found = fit_shadow(
            observations.samples, sweeps, side_files.detector, shadow, margin
        )
        options = replace(options, preparation=replace(options.preparation, shadow=pixels))
        notices += found

    models = [fact for model in side_files.models for fact in _facts_of(model)]
    if settings.refinement and (inputs := side_files.for_refinement):
        models += [inputs.digests, settings.refinement.maps]
    written = settings.exports, settings.names
    finished = _checkpoint(context, observations).then(FINISHED, options, *written, *models)
    earlier = load_finished(folder, finished) if folder else None
    outcome = earlier.outcome if earlier else _run(merge_forms, context, observations, options)
    if isinstance(observations.source, Store):
        observations.source.hold([])
    merged = Merged(
        observations=replace(observations, samples=None),
        shadow=shadow,
        options=options,
        notices=notices,
        device=context.executor.device,
        hardware=context.executor.description,
        outcome=outcome,
        finished=finished,
        earlier=earlier,
    )
    return _for_the_next_stage(context, merged)


def merge_again(context: Context, merged: Merged) -> Merged:
    """Merges again if the search has chosen another space group."""
    if merged.other_group is None:
        return merged
    again = partial(merge_in_group, merged.outcome, merged.other_group)
    outcome = _run(again, context, merged.observations, merged.options)
    merged = replace(merged, outcome=outcome, unmerged=None, other_group=None)
    return _for_the_next_stage(context, merged)


def _run(
    science: Callable[[ScalingJob, bool], Outcome],
    context: Context,
    observations: Observations,
    options: ReductionOptions,
) -> Outcome:
    source, executor, is_written = observations.source, context.executor, context.folder is not None
    with_fulls = is_written or context.request.returns_fulls
    spans = executor.blocks(plan_spans(source, options.block_rows), source)
    checkpoint = _checkpoint(context, observations)
    device, clock = executor.device, context.clock
    with_absences = is_written and "shelx" in context.settings.exports
    job = ScalingJob(spans, source, options, device, clock, checkpoint, with_absences)
    try:
        return named(science(job, with_fulls), context.settings.names)
    except TooLargeError as error:
        if error.step in _STEPS_ON_ALL_BLOCKS:
            raise TooLargeError(
                f"{error}; it holds the unique reflections of all blocks, so give it more memory"
            ) from error
        rows = int(_ADVISED_SHARE * source.rows / len(spans) / error.excess)
        advice = f"try --block-rows {rows} or " if rows > source.rows_per_frame().max() else ""
        raise TooLargeError(f"{error}; {advice}give it more memory") from error
    finally:
        if is_written and not POOL.serves_many_jobs:
            # Files are written next, with arrays that cannot use what the pool has cached.
            POOL.release(keep_a_few=True)


def _checkpoint(context: Context, observations: Observations) -> Checkpoint:
    if isinstance(source := observations.source, Store):
        return context.checkpoint.then("", source.digest, context.executor.device)
    return context.checkpoint


def _for_the_next_stage(context: Context, merged: Merged) -> Merged:
    """Moves the scaled fulls to the disk, if `write` may run in another process.

    The job ends sooner if they are written as unmerged.mtz at once. But that is four times the work
    of saving them as they are, and a queue goes no faster than its GPU worker.
    """
    if context.is_local or context.folder is None or merged.outcome.unmerged is None:
        return merged
    outcome, staging, fulls, mtz = merged.outcome, context.folder.staging, None, None
    with written_to(context.folder.path):
        if context.settings.exports or context.executor.is_in_demand:
            save_value(fulls := staging / "unmerged", outcome.unmerged)
        else:
            write_unmerged(mtz := staging / UNMERGED, outcome)
    light = replace(outcome, unmerged=None)
    return replace(merged, outcome=light, unmerged=fulls, unmerged_mtz=mtz)


def _facts_of(model: "SearchModel") -> list[object]:
    """Returns everything about a model that the results depend on."""
    facts = [model.name, model.domain, model.has_plddt, model.residues_in_file]
    facts += [model.identity, model.members, model.spread]
    return [*facts, *(x for record in (model.atoms, *model.bodies) for x in vars(record).values())]
