"""The ingest stages: from a job's input files to a store of observations, or to rows in memory."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from jfmerge.beamstop.matching import MaskSubject, Samples, sample_for_mask
from jfmerge.compute.claims import Limits
from jfmerge.compute.hardware import get_device
from jfmerge.errors import InputError, JfmergeError, LostWorkerError, resource_shortage
from jfmerge.formats.companions import references_of
from jfmerge.formats.files import blamed_on, written_to
from jfmerge.formats.reflections.inputs import (
    ReadOptions,
    files_read,
    group_inputs,
    open_reflections,
    options_used,
    reads_no_others,
)
from jfmerge.pipeline.confined_files import check_input, frame_files, linked_files, named_files
from jfmerge.pipeline.confinement import ANYWHERE, PathCheck
from jfmerge.pipeline.context import Context
from jfmerge.pipeline.output.folder import OutputFolder
from jfmerge.pipeline.output.names import STORE
from jfmerge.pipeline.output.record import as_utf8
from jfmerge.pipeline.request import JobRequest
from jfmerge.pipeline.settings import Settings
from jfmerge.pipeline.shadow import ReadyShadow, open_checked_frames, read_ready_mask
from jfmerge.records import limits
from jfmerge.records.merged import Reference
from jfmerge.records.path_names import distinct_ends
from jfmerge.records.reflections import MemorySource, Reflections
from jfmerge.records.rows import PIECE_ROWS, Notice, Reading, Rows, RowSource, row_count
from jfmerge.records.sweep import in_folder
from jfmerge.store.bulk_io import map_in_threads
from jfmerge.store.checkpoints import Checkpoint
from jfmerge.store.files import input_stamp, tree
from jfmerge.store.observations import InputRecord, Store, input_node, is_store
from jfmerge.store.writing import begin_store, finish_store, link_input, write_input

if TYPE_CHECKING:
    from jfmerge.mr.models import SearchModel
    from jfmerge.pipeline.refinement_inputs import RefinementInputs

Input = tuple[Path, ...] | Reflections
"""The files that are read together, such as a .refl and its .expt; or a store; or arrays."""

_SYNC_NOTE = "synced"
# Several times what a row takes in the step that reads it.
_AMPLE_BYTES_PER_ROW = 500


@dataclass(frozen=True, eq=False, kw_only=True)
class SideFiles:
    """The content of the files that a job's options name: references, models and the mask."""

    reference: Reference | None = None
    models: Sequence["SearchModel"] = ()
    for_refinement: "RefinementInputs | None" = None
    ready_mask: ReadyShadow | None = None
    detector: MaskSubject | None = None
    """The detector of the mask or of the frames, which the reflections must fit."""
    notices: Sequence[Notice] = ()


@dataclass(frozen=True, eq=False)
class StagedInput:
    """One input, written into a store of its own in its task's staging folder."""

    store: Path
    record: InputRecord
    fingerprint: str | None
    """None where the input could change unnoticed, and so must always be read again."""
    was_reused: bool = False
    pieces: list[Rows] = field(default_factory=list)
    """All its rows, if they are kept in memory for the merge. `ingest_store` takes them away."""
    folder: str = ""
    """What tells its sweeps from those of other inputs of the same name."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Observations:
    """The result of the ingest stages."""

    source: RowSource
    is_given_store: bool
    side_files: SideFiles = field(default_factory=SideFiles)
    samples: Samples | None = None
    """Some rows of each sweep, against which the mask is checked."""
    sync_note: Path | None = None
    """Tells whether the store is on the disk yet (`OutputFolder.begin_sync`)."""


def plan_inputs(request: JobRequest) -> list[Input] | None:
    """Returns one input for each ingest task, or None if the files cannot be sorted into inputs.

    The job must then still begin, so that `ingest_unusable` leaves the reason in its folder.
    """
    if request.kind != "merge":
        return []
    with suppress(JfmergeError, OSError):
        if (confinement := request.confinement) is not None:
            for path in request.paths:
                check_input(path, PathCheck(confinement))
        return sort_inputs(request.inputs)
    return None


def sort_inputs(given: Sequence[Path | Reflections]) -> list[Input]:
    """Returns the inputs in the order in which they are stored: files as given, then arrays."""
    paths = [item for item in given if isinstance(item, Path)]
    for path in paths:
        if is_store(path / STORE):
            raise InputError(f"{path}: a folder of results; to merge again, name {path / STORE}")
    if stores := [path for path in paths if is_store(path)]:
        if len(given) > 1:
            raise InputError(f"{stores[0]}: a store must be the only input of a job")
        return [(stores[0],)]
    inputs: list[Input] = [*group_inputs(paths), *(x for x in given if isinstance(x, Reflections))]
    # Each input has at least one sweep, so this is known before any is read.
    limits.SWEEPS.check(len(inputs))
    return inputs


def is_store_input(item: Input) -> bool:
    return isinstance(item, tuple) and is_store(item[0])


def ingest_unusable(context: Context) -> NoReturn:
    """Raises the error that kept `plan_inputs` from sorting the job's files."""
    with context.reading(context.request.paths):
        sort_inputs(context.request.inputs)
    raise InputError("the inputs cannot be used as they were when the job was submitted")


def ingest_side_files(context: Context) -> SideFiles:
    """Reads the references, the models, and the mask or the frames' header."""
    settings, found = context.settings, SideFiles()
    with context.reading():
        context.also_reads(files_of_options(settings))
        if settings.references:
            from jfmerge.pipeline.references import read_references

            reference, notices = read_references(settings.references)
            found = replace(found, reference=reference, notices=notices)
        if settings.search.models:
            from jfmerge.pipeline.search_inputs import read_models

            found = replace(found, models=read_models(settings.search))
        if settings.refinement:
            from jfmerge.pipeline.refinement_inputs import read_inputs

            inputs = read_inputs(settings, needs_models=False, searched=found.models)
            found = replace(found, for_refinement=inputs)
        if settings.shadow.mask is not None:
            ready_mask, detector = read_ready_mask(settings.shadow.mask)
            found = replace(found, ready_mask=ready_mask, detector=detector)
        elif settings.shadow.frames:
            found = replace(found, detector=open_checked_frames(settings.shadow)[1])
    return found


def ingest(context: Context, index: int, item: Input) -> Store | StagedInput | Reading:
    """Reads one input: into a store if the job has a folder, and else into memory."""
    files, options = item if isinstance(item, tuple) else (), context.settings.reading
    with context.reading(files), context.clock.stage("ingest"):
        store = Store.open(files[0]) if is_store_input(item) else None
        folders = _folders_of_namesakes(tuple(context.inputs))
        folder = folders.get(as_utf8(str(files[0].absolute())), "") if files else ""
        if context.folder is None:
            return store or _in_memory(item, options, folder)
        context.also_reads(files_behind([item]))
        with written_to(context.folder.path):
            return store or replace(_stage_input(context, index, item), folder=folder)


def ingest_store(context: Context, *needed: Any) -> Observations:
    """Joins the inputs into one source of rows, and checks that a mask or frames can belong to it.

    `needed` are the results of `ingest`, after that of `ingest_side_files` if the job has any.
    """
    side_files = needed[0] if isinstance(needed[0], SideFiles) else SideFiles()
    inputs = [each for each in needed if each is not side_files]
    source: RowSource
    with context.clock.stage("ingest"):
        if is_given_store := isinstance(inputs[0], Store):
            source = inputs[0]
        elif context.folder is None:
            rows = sum(row_count(piece.rows) for each in inputs for piece in each.pieces)
            source = MemorySource.of(inputs, partial(map_in_threads, rows=rows))
        else:
            source = _join(context, inputs)
    context.log.line(f"{source.rows} rows in {len(source.sweeps)} sweeps")
    samples = None
    if side_files.detector is not None:
        samples = sample_for_mask(source, context.settings.reduction.cell, side_files.detector)
    return Observations(
        source=source,
        is_given_store=is_given_store,
        side_files=side_files,
        samples=samples,
        sync_note=context.folder.staging / _SYNC_NOTE if context.folder else None,
    )


@lru_cache(maxsize=4)
def _folders_of_namesakes(paths: tuple[str, ...]) -> dict[str, str]:
    """Returns, for the files that share their name, the folders that tell them apart, as "x1/"."""
    counts = Counter(path.rpartition("/")[2] for path in paths)
    ends = distinct_ends(path for path in paths if counts[path.rpartition("/")[2]] > 1)
    return {path: end[: end.rfind("/") + 1] for path, end in ends.items()}


def _in_memory(item: Input, options: ReadOptions, folder: str = "") -> Reading:
    reading = _opened(item, options, limits.ROWS.most)
    return replace(reading, pieces=list(reading.pieces), sweeps=in_folder(reading.sweeps, folder))


def _opened(item: Input, options: ReadOptions, whole_rows: int) -> Reading:
    if isinstance(item, Reflections):
        return item.reading(len(item) if len(item) <= whole_rows else PIECE_ROWS)
    return open_reflections(item, options, whole_rows)


def _stage_input(context: Context, index: int, item: Input) -> StagedInput:
    assert context.folder is not None
    folder, options = context.folder, context.settings.reading
    begin_store(path := folder.staging / STORE)
    if isinstance(item, Reflections):
        return _write(context, path, index, item)
    # Taken before the files are read, so that one that changes meanwhile is read again next time.
    key = fingerprint(item, options)
    checksums = _earlier_checksums(_SameAttempt(folder.staging.parent, context.checkpoint))
    for earlier in (folder.path / STORE, folder.next_store) if key in checksums else ():
        # A damaged store is passed over, and so is repaired.
        with suppress(InputError, OSError):
            store, records = _opened_store(earlier, folder.staging.parent, *input_stamp(earlier))
            if record := records.get(checksums[key]):
                return StagedInput(path, link_input(path, index, store, record), key, True)
    staged = _write(context, path, index, tuple(file.absolute() for file in item))
    return replace(staged, fingerprint=key if reads_no_others(item) else None)


def _write(context: Context, store: Path, index: int, item: Input) -> StagedInput:
    most, count, pieces = _rows_to_keep(context), 0, list[Rows]()

    def keep(rows: Rows) -> None:
        nonlocal count
        count += row_count(rows)
        pieces.append(rows)
        if count > most:
            pieces.clear()

    reading = _opened(item, context.settings.reading, most)
    record = write_input(
        store, index, reading, files_read(item) if isinstance(item, tuple) else (), keep
    )
    return StagedInput(store, record, None, pieces=pieces)


def _rows_to_keep(context: Context) -> int:
    """Returns how many rows of one input may stay in memory, so that the merge need not read them.

    A job of one block reads them all at once anyway. But no admission counts them until then.
    """
    settings = context.settings
    is_limited = settings.limits.memory_limit or Limits.of_this_process().memory_limit
    if not context.is_local or is_limited or settings.shadow.frames:
        return 0
    ample = get_device("cpu").memory.free() // _AMPLE_BYTES_PER_ROW
    with_rows = sum(not str(name).endswith(".expt") for name in context.inputs)
    return min(settings.reduction.block_rows, ample) // max(with_rows, 1)


@dataclass(frozen=True)
class _SameAttempt:
    """A task's checkpoints, as a key that is equal for all tasks of one attempt."""

    staging: Path
    checkpoint: Checkpoint = field(compare=False)


@lru_cache(maxsize=4)
def _earlier_checksums(attempt: _SameAttempt) -> dict[str, str]:
    """Returns the checksums of the inputs that an earlier job read, by their fingerprints."""
    return attempt.checkpoint.then("ingest").load(dict[str, str]) or {}


@lru_cache(maxsize=4)
def _opened_store(path: Path, *_valid_for: object) -> tuple[Store, dict[str, InputRecord]]:
    """Returns a store and its inputs by checksum. Each of a thousand tasks would open it anew."""
    store = Store.open(path)
    return store, {record.checksum: record for record in store.inputs}


def _join(context: Context, inputs: Sequence[StagedInput]) -> Store:
    assert context.folder is not None
    folder = context.folder
    with written_to(folder.path):
        begin_store(path := folder.staging / STORE)
        for each in inputs:
            if not (node := input_node(each.store, each.record.index)).exists():
                raise LostWorkerError("a worker was lost while it joined the inputs")
            node.rename(input_node(path, each.record.index))
        _finish(path, [each.record for each in inputs])
        folder.restrict(path)
        folder.discard_next_store()
        path.rename(folder.next_store)
        # The store goes to the disk during the merge, so that publishing need not wait.
        syncing = folder.begin_sync([folder.next_store], folder.staging / _SYNC_NOTE)
        if not context.is_local:
            syncing.add_done_callback(partial(_spoil_if_unsynced, folder))
    known = {each.fingerprint: each.record.checksum for each in inputs if each.fingerprint}
    context.checkpoint.then("ingest").save(known)
    if reused := sum(each.was_reused for each in inputs):
        context.log.line(f"{reused} of {len(inputs)} inputs are as an earlier run read them")
    if reused == len(inputs):
        context.clock.only_checked("ingest")
    records, folders = [each.record for each in inputs], [each.folder for each in inputs]
    store = Store.just_written(folder.next_store, records, folders)
    if all(each.pieces for each in inputs):
        store.hold(list(_numbered_through(inputs)))
    for each in inputs:
        each.pieces.clear()
    return store


def _numbered_through(inputs: Sequence[StagedInput]) -> Iterator[Rows]:
    """Yields the pieces of all inputs, with their frames numbered as in the whole store."""
    offset = 0
    for each in inputs:
        for rows in each.pieces:
            yield rows | {"frame": rows["frame"] + offset} if offset else rows
        offset += sum(sweep.frames for sweep in each.record.sweeps)


def _spoil_if_unsynced(folder: OutputFolder, syncing: Future[None]) -> None:
    """Keeps another process from publishing the store. A lost write is reported only once."""
    if isinstance(error := syncing.exception(), OSError) and resource_shortage(error):
        with suppress(OSError):
            folder.discard_next_store()


def _finish(store: Path, records: Sequence[InputRecord]) -> None:
    sweeps = [sweep for record in records for sweep in record.sweeps]
    limits.check_totals(sweeps, sum(record.rows for record in records))
    finish_store(store, records)


def write_files(
    store: Path, index: int, files: Sequence[Path], options: ReadOptions
) -> InputRecord:
    """Reads one input's files into a store that has been begun."""
    return write_input(store, index, open_reflections(files, options), files_read(files))


def write_store(
    inputs: Sequence[Input],
    path: Path,
    options: ReadOptions,
    call_all: Callable[[list[tuple[Any, ...]]], list[InputRecord]],
) -> None:
    """Does the work of `jfmerge ingest`. `call_all` calls `write_files` with each tuple."""
    begin_store(path := path.absolute())
    calls = [
        (path, index, [file.absolute() for file in item], options)
        for index, item in enumerate(inputs)
        if isinstance(item, tuple)
    ]
    arrays = [(index, item) for index, item in enumerate(inputs) if isinstance(item, Reflections)]
    records = [*call_all(calls), *(write_input(path, n, item.reading(), ()) for n, item in arrays)]
    _finish(path, records)


def read_into_memory(inputs: Sequence[Input], options: ReadOptions) -> MemorySource:
    """Returns the rows of inputs that are no store, outside any job."""
    return MemorySource.of([_in_memory(item, options) for item in inputs])


def named_stamp(path: Path) -> tuple[object, ...]:
    """Returns facts that change when the file or its name does."""
    return path.absolute(), *input_stamp(path)


def fingerprint(files: Sequence[Path], options: ReadOptions) -> str:
    """Returns a digest that changes when an input's files change, or the options of its reader."""
    used = options_used(files, options)
    stamps = map(named_stamp, [*files_read(files), *filter(Path.exists, used.references)])
    return hashlib.sha256(repr([used, *stamps]).encode()).hexdigest()


def files_behind(inputs: Sequence[Input]) -> list[Path]:
    """Returns every file that the inputs lead to. Each of them limits who may read the results."""
    named = [item for item in inputs if isinstance(item, tuple)]
    if named and is_store(store := named[0][0]):
        with blamed_on(store):
            return list(tree(store.resolve()))
    return _with_links(file for item in named for file in files_read(item))


def files_of_options(settings: Settings) -> list[Path]:
    """Returns every file that the references, models, masks and frames lead to."""
    files = named_files(settings)
    for named in settings.shadow.frames:
        with suppress(InputError, PermissionError):
            files += frame_files(named.absolute(), PathCheck(ANYWHERE), references_of)
    return _with_links(files)


def _with_links(paths: Iterable[Path]) -> list[Path]:
    files, check = [path.absolute() for path in paths], PathCheck(ANYWHERE)
    for path in list(files):
        # The reader has the better message for a file that cannot be used.
        with suppress(InputError, PermissionError):
            files += linked_files([path], check, references_of)
    return files
