"""What `jfmerge.run`, `mask`, `place` and `refine` return, and reading it back from a folder."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gemmi

from jfmerge.errors import InputError, resource_shortage
from jfmerge.formats.exports.mtz import UnmergedHeaders, unmerged_headers
from jfmerge.formats.exports.reading_back import read_fulls, read_merged
from jfmerge.formats.files import blamed_on
from jfmerge.pipeline.output.manifest import FAILURE, read_manifest
from jfmerge.pipeline.output.names import (
    MASK_FILES,
    PREVIOUS_SUMMARY,
    REFINED_FILES,
    STORE,
    SUMMARY,
    UNMERGED,
)
from jfmerge.pipeline.report_origin import origin_in
from jfmerge.pipeline.summary import Summary
from jfmerge.pipeline.tables import (
    DataSets,
    Frames,
    MergedDataSet,
    ScaledObservations,
    data_sets_of,
    frames_of,
    listed_data_sets,
    observations_of,
)
from jfmerge.records.arrays import U8
from jfmerge.records.data_set_names import Names
from jfmerge.records.merged import MergedReflections, ScaledFulls
from jfmerge.records.sweep import Sweep
from jfmerge.report.page import PlottedArrays, plotted_arrays
from jfmerge.report.space_groups import space_group_text
from jfmerge.report.text import mask_text, search_job_text, summary_text
from jfmerge.scaling.ice import on_rings
from jfmerge.scaling.outcome import STORED_FRAME_NAMES, FrameReport, Outcome
from jfmerge.store.files import digest_of, stamp_of
from jfmerge.store.results import has_result, read_result_group, store_digest
from jfmerge.store.values import rebuild

Fulls = tuple[ScaledFulls, UnmergedHeaders]
Models = tuple[gemmi.Structure | None, gemmi.Structure | None]


@dataclass(frozen=True, eq=False)
class Result:
    """The result of a merge, as `jfmerge.run` returns it."""

    data_sets: DataSets
    """One for each wavelength of each crystal form."""
    summary: Summary
    """The content of summary.json."""
    output: Path | None
    """The folder that holds the files, if there is one."""
    _frames: FrameReport | None
    _fulls: Callable[[], Fulls] | None
    _plotted: PlottedArrays | None
    placed: gemmi.Structure | None = None
    """The model, if one was given and the search solved the structure."""
    refined: gemmi.Structure | None = None
    """That model after refinement, in the frame of refined.mtz."""
    _pictures: Sequence[str] = ()

    @property
    def merged(self) -> MergedDataSet:
        """The first data set."""
        return self.data_sets[0]

    @cached_property
    def observations(self) -> ScaledObservations:
        """The scaled fulls of the main crystal form. With a folder they are read from there on
        first use, which raises InputError if they have been replaced.
        """
        if self._fulls is None:
            raise InputError("a job on workers returns its observations only if it has a folder")
        return observations_of(*self._fulls(), self.summary)

    @cached_property
    def frames(self) -> Frames:
        """The scale, the statistics and the rejection of each frame."""
        if self._frames is None:
            raise InputError(f"{self.output}: no {STORE} holds the frames; run the job again")
        return frames_of(self._frames, self.summary)

    def __str__(self) -> str:
        return summary_text(self.summary)

    def __repr__(self) -> str:
        found = f"{len(self.merged)} unique reflections in {space_group_text(self.summary, 4)}"
        more = len(self.data_sets) - 1
        further = f", and {more} more data set{'s' * (more > 1)}" * (more > 0)
        return f"<jfmerge.Result: {found}{further}>"

    def _repr_html_(self) -> str | None:
        from jfmerge.report.page import result_html

        if self._plotted is None:
            return None
        origin = origin_in(self.output, self.summary["job"])
        return result_html(self.summary, self._plotted, self._pictures, origin)


@dataclass(frozen=True, eq=False)
class MaskResult:
    """The result of `jfmerge.mask`."""

    mask: U8
    """(slow, fast): 0 clear, 1 shadow, 2 partly transmitting."""
    summary: Summary
    output: Path | None

    def __str__(self) -> str:
        return mask_text(self.summary)

    def __repr__(self) -> str:
        return f"<jfmerge.MaskResult: {int((self.mask > 0).sum())} of {self.mask.size} pixels>"


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The result of `jfmerge.place` and `jfmerge.refine`."""

    placed: gemmi.Structure | None
    """None unless a search solved the structure."""
    summary: Summary
    output: Path | None
    refined: gemmi.Structure | None = None
    """The refined model, in the frame of refined.mtz. None if nothing was refined."""
    _pictures: Sequence[str] = ()

    def __str__(self) -> str:
        return search_job_text(self.summary)

    def __repr__(self) -> str:
        search, group = self.summary["mr"], space_group_text(self.summary, 4)
        verdict = search["verdict"] if search else "refined"
        return f"<jfmerge.SearchResult: {verdict} in {group}>"

    def _repr_html_(self) -> str:
        from jfmerge.report.page import search_html

        origin = origin_in(self.output, self.summary["job"])
        return search_html(self.summary, self._pictures, origin)


AnyResult = Result | MaskResult | SearchResult


def merge_result(
    outcome: Outcome,
    summary: Summary,
    folder: Path | None,
    files: Mapping[str, str] | None,
    placed: gemmi.Structure | None,
    refined: gemmi.Structure | None,
    pictures: Sequence[str],
) -> Result:
    """Returns the result of a merge that has just ended. `files` has the digests of its files."""
    merged = [each.merged for own in (outcome, *outcome.other_forms) for each in own.data_sets]
    fulls: Callable[[], Fulls] | None = None
    if folder is not None and files is not None:
        fulls = partial(_fulls_in, folder.absolute(), summary, files[UNMERGED])
    elif outcome.unmerged is not None:
        sets = [(each.merged, each.sweeps) for each in outcome.data_sets]
        fulls = partial(_fulls_in_memory, outcome.unmerged, outcome.sweeps, sets)
    arrays = outcome.frames, fulls, plotted_arrays(outcome)
    return Result(
        data_sets_of(merged, summary), summary, folder, *arrays, placed, refined, pictures
    )


def read_summary_of(path: Path, job: str, name: str = SUMMARY) -> Summary:
    """Returns the summary of a job in its output folder. Raises InputError if it has gone."""
    try:
        summary = json.loads((path / name).read_text(encoding="utf-8"))
        later = summary["job"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, PermissionError):
            raise _not_permitted(path, job) from error
        if resource_shortage(error):
            with blamed_on(path / name):
                raise
        raise InputError(f"{path}: the results of job {job} cannot be read from here") from error
    if later != job:
        # A job that failed leaves the earlier results in place.
        if name == SUMMARY and summary.get("status") != "ok":
            return read_summary_of(path, job, PREVIOUS_SUMMARY)
        raise InputError(f"{path}: job {later} has replaced the results of job {job}")
    return summary


def read_result(path: Path, job: str) -> Result:
    """Returns the result of a merge, from the store and summary.json in its output folder.

    Raises InputError if they have gone, are damaged, or are another job's by now.
    """
    summary, store = read_summary_of(path, job), path / STORE
    try:
        with blamed_on(path):
            is_stored = has_result(store, "merged")
        digests = _digests_in(path, job)
        merged = [
            _merged_in(path, summary, form, entry, is_stored, digests)
            for form, entry in listed_data_sets(summary)
        ]
        frames = _frames_in(store) if is_stored else None
        plotted = _plotted_in(store, frames) if is_stored else None
    except InputError as error:
        if isinstance(error.__cause__, PermissionError):
            raise _not_permitted(path, job) from error
        read_summary_of(path, job)
        raise
    models = _own_models(path, summary, digests)
    # A later job removes the summary before it moves any other file.
    read_summary_of(path, job)
    with blamed_on(path):
        if is_stored and digests.get(STORE) not in (None, store_digest(store.resolve())):
            raise InputError(f"{store}: it no longer holds the results of job {job}")
    fulls = partial(_fulls_in, path.absolute(), summary, digests.get(UNMERGED))
    return Result(data_sets_of(merged, summary), summary, path, frames, fulls, plotted, *models)


def read_mask_result(path: Path, job: str) -> MaskResult:
    """Returns the result of a mask job, from mask.h5 and summary.json in its output folder."""
    from jfmerge.formats.frames.mask_hdf5 import read_mask

    summary = read_summary_of(path, job)
    with _as_written(file := path / MASK_FILES[0], job, _digests_in(path, job).get(file.name)):
        mask = read_mask(file).mask
    read_summary_of(path, job)
    return MaskResult(mask, summary, path)


def read_search_result(path: Path, job: str) -> SearchResult:
    """Returns the result of `jfmerge mr` or `jfmerge refine` from its output folder."""
    summary = read_summary_of(path, job)
    placed, refined = _own_models(path, summary, _digests_in(path, job))
    read_summary_of(path, job)
    return SearchResult(placed, summary, path, refined)


def models_in(folder: Path, summary: Summary) -> Models:
    """Returns the placed and the refined model in a folder, as far as its summary has them."""
    if not any(names := _model_names(summary)):
        return None, None
    # Imported here, so that a job without a model starts sooner.
    from jfmerge.formats.models.coordinates import read_placed

    placed, refined = (read_placed(folder / name) if name else None for name in names)
    return placed, refined


def _model_names(summary: Summary) -> tuple[str | None, str | None]:
    is_solved = (summary.get("mr") or {}).get("verdict") == "solved"
    refined = REFINED_FILES[1] if summary.get("refinement") else None
    return "placed.cif" if is_solved else None, refined


def _own_models(folder: Path, summary: Summary, digests: Mapping[str, str | None]) -> Models:
    """Returns `models_in`. Raises InputError unless their files are as the job wrote them."""
    with ExitStack() as stack:
        for name in filter(None, _model_names(summary)):
            stack.enter_context(_as_written(folder / name, summary["job"], digests.get(name)))
        return models_in(folder, summary)


def _digests_in(folder: Path, job: str) -> Mapping[str, str | None]:
    """Returns the digests of the job's files, as far as the manifest has them."""
    with blamed_on(folder):
        listed = [x for x in read_manifest(folder) if x.job == job and x.kind != FAILURE]
    return listed[-1].files if listed else {}


def _merged_in(
    folder: Path,
    summary: Summary,
    form: int,
    entry: Summary,
    is_stored: bool,
    digests: Mapping[str, str | None],
) -> MergedReflections:
    """Returns a data set from the store, or else from its MTZ file.

    Version 0.1.0 stored only the first data set, and none for a job that read another store.
    """
    path = folder / Path(entry["file"]).name
    if is_stored and (fields := _fields_in(folder / STORE, path.stem)) is not None:
        return rebuild(MergedReflections, fields, {})
    crystal = summary if form == 1 else summary["crystal_forms"][form - 1]
    facts = crystal["space_group"], tuple(crystal["cell"]), entry["wavelength"]
    with _as_written(path, summary["job"], digests.get(path.name)):
        merged = read_merged(path, *facts, partial(on_rings, rings=summary["ice_rings"]))
    if merged.observations.sum() != entry["overall"]["observations"]:
        raise _changed(path, summary["job"])
    return replace(merged, name=str(Names(**entry.get("names", {}))))


def _fulls_in(folder: Path, summary: Summary, digest: str | None) -> Fulls:
    with _as_written(path := folder / UNMERGED, summary["job"], digest):
        fulls, headers = read_fulls(path, summary["space_group"], tuple(summary["cell"]))
    rows = sum(each["overall"]["observations"] for each in summary["data_sets"])
    frames = sum(each["frames"] for each in summary["sweeps"])
    if (len(fulls.hkl), len(headers.batches)) != (rows, frames):
        raise _changed(path, summary["job"])
    return fulls, headers


def _fulls_in_memory(
    fulls: ScaledFulls,
    sweeps: Sequence[Sweep],
    data_sets: Sequence[tuple[MergedReflections, Sequence[int]]],
) -> Fulls:
    first = data_sets[0][0]
    return fulls, unmerged_headers(sweeps, first.space_group, first.cell, data_sets)


@contextmanager
def _as_written(path: Path, job: str, digest: str | None) -> Iterator[None]:
    """Raises InputError unless the file is the job's, from before the block until after it.

    Without a digest, as in a folder of version 0.1.0, the summary must still be the job's.
    """
    with blamed_on(path):
        stamp = stamp_of(real := path.resolve(strict=True))
        is_own = digest is not None and digest == digest_of(real)
    if not is_own:
        read_summary_of(path.parent, job)
        if digest is not None and os.access(real, os.R_OK):
            raise _changed(path, job)
    yield
    with blamed_on(path):
        if stamp_of(real) != stamp:
            raise _changed(path, job)


def _changed(path: Path, job: str) -> InputError:
    return InputError(f"{path}: it has been changed since job {job} wrote it")


def _fields_in(store: Path, name: str) -> dict[str, Any] | None:
    """Returns the arrays and attributes of a result group, as the fields of one record."""
    group = read_result_group(store, name)
    return None if group is None else group[0] | group[1]


def _frames_in(store: Path) -> FrameReport | None:
    if (arrays := _fields_in(store, "frames")) is None:
        return None
    field_of = {stored: name for name, stored in STORED_FRAME_NAMES.items()}
    return FrameReport(**{field_of.get(stored, stored): x for stored, x in arrays.items()})


def _plotted_in(store: Path, frames: FrameReport | None) -> PlottedArrays | None:
    """Returns the arrays that the report plots, or None for a store of version 0.1.0, which has no
    curves.
    """
    if (curves := _fields_in(store, "curves")) is None:
        return None
    fields = curves | {
        "frames": frames and vars(frames),
        "rejections": _fields_in(store, "rejections"),
    }
    fields["correlations"] = _fields_in(store, "correlations")
    return rebuild(PlottedArrays, fields, {})


def _not_permitted(path: Path, job: str) -> InputError:
    return InputError(
        f"{path}: job {job} has finished, but you have no permission to read its results; they are "
        "open only to those who can read all its inputs, and its log says if that was not possible"
    )
