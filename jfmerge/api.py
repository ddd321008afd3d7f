"""`jfmerge.run`, `mask`, `place`, `refine`, `ingest` and `load`. Only a cluster imports Dask."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from jfmerge.errors import InputError, resource_faults
from jfmerge.formats.reflections.inputs import refuse_unused_crystal
from jfmerge.pipeline.attempt import run_here
from jfmerge.pipeline.ingest import (
    files_behind,
    is_store_input,
    sort_inputs,
    write_files,
    write_store,
)
from jfmerge.pipeline.loading import load_result
from jfmerge.pipeline.output.manifest import last_results_job
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.pipeline.output.without_job import staged_store
from jfmerge.pipeline.request import (
    Inputs,
    JobRequest,
    PathName,
    listed_inputs,
    make_mask_request,
    make_request,
    make_search_request,
)
from jfmerge.pipeline.result import AnyResult, MaskResult, Result, SearchResult
from jfmerge.pipeline.settings import INGEST_OPTION_NAMES, Placement, make_settings
from jfmerge.records.checks import check_names
from jfmerge.store.observations import InputRecord, is_store

Runner = Callable[[JobRequest, Callable[[JobRecord], None]], AnyResult]


@resource_faults()
def run(
    inputs: Inputs, output: PathName | None = None, *, progress: bool = False, **options: Any
) -> Result:
    """Scales and merges reflection files, arrays in memory, a store, or a job's TOML file.

    The options are those of the command line, with underscores; they override a job file's.
    Without `output` nothing is written. Raises InputError or ResourceError.
    """
    request = make_request(inputs, output, options)
    # The scaled fulls are too large to pass through a scheduler.
    request = replace(request, returns_fulls=request.settings.placement.is_here)
    return cast(Result, _run(request, progress))


@resource_faults()
def run_only_job(request: JobRequest) -> AnyResult:
    """Runs the one job of a command, with a progress bar. A small merge then starts no GPU."""
    return _run(request, progress=True, is_only_job=True)


@resource_faults()
def mask(
    frames: PathName | Iterable[PathName],
    output: PathName | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> MaskResult:
    """Finds the beam stop's shadow in detector frames: files, a folder or a pattern."""
    return cast(MaskResult, _run(make_mask_request(frames, output, options), progress))


@resource_faults()
def place(
    data: PathName,
    models: PathName | Iterable[PathName],
    output: PathName | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> SearchResult:
    """Places models in a merged MTZ or mmCIF file by molecular replacement, and refines them, with
    the options of `jfmerge mr`.

    A search that finds nothing is a result too: see `summary["mr"]["verdict"]`.
    """
    return cast(SearchResult, _run(make_search_request(data, models, output, options), progress))


@resource_faults()
def refine(
    data: PathName,
    model: PathName | Iterable[PathName],
    output: PathName | None = None,
    *,
    progress: bool = False,
    **options: Any,
) -> SearchResult:
    """Refines a model against a merged MTZ or mmCIF file, and looks for what is bound, with the
    options of `jfmerge refine`.

    A model that does not fit in place is searched for. If that fails too, `refined` is None.
    """
    request = make_search_request(data, model, output, options, "refine")
    return cast(SearchResult, _run(request, progress))


@resource_faults()
def ingest(inputs: Inputs, store: PathName, **options: Any) -> Path:
    """Reads reflection files or arrays into a store, which `run` then takes as its input."""
    check_names(options, INGEST_OPTION_NAMES)
    settings, path = make_settings({"device": "cpu"} | options), Path(store)
    sorted_inputs = sort_inputs(listed_inputs(inputs))
    if is_store_input(sorted_inputs[0]):
        raise InputError("the input is a store already")
    refuse_unused_crystal([x for x in sorted_inputs if isinstance(x, tuple)], settings.reading)
    if path.exists() and not is_store(path) and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path}: exists and is not a store, so it is not replaced")

    def call_all(calls: list[tuple[Any, ...]]) -> list[InputRecord]:
        if settings.placement.is_here:
            return [write_files(*call) for call in calls]
        from jfmerge.cluster.client import ingest_on, open_cluster

        with open_cluster(settings.placement) as cluster:
            return ingest_on(cluster, path, calls)

    with staged_store(path, files_behind(sorted_inputs)) as new:
        write_store(sorted_inputs, new, settings.reading, call_all)
    return path


@resource_faults()
def load(folder: PathName, job: str | None = None) -> AnyResult:
    """Returns the result of the finished job in a folder, as the call that ran it does.

    That is the folder's last job, unless `job` gives the id of an earlier one whose results are
    still there. Raises InputError if there is no such result.
    """
    return load_result(Path(folder), job)


@contextmanager
def open_runner(placement: Placement, is_only_job: bool = False) -> Iterator[Runner]:
    """Yields a function that runs a job, here or on a cluster, and reports its record's changes."""
    if placement.is_here:
        yield partial(run_here, is_only_job=is_only_job)
        return
    from jfmerge.cluster.client import open_cluster, run_on

    with open_cluster(placement) as cluster:
        yield lambda request, on_change: run_on(cluster, request, on_change)


def _run(request: JobRequest, progress: bool, is_only_job: bool = False) -> AnyResult:
    last: JobRecord | None = None

    def on_change(record: JobRecord) -> None:
        nonlocal last
        last = record
        if progress:
            show(record.as_dict())

    try:
        with ExitStack() as stack:
            runner = stack.enter_context(open_runner(request.settings.placement, is_only_job))
            if progress:
                from jfmerge.report.jobs import stage_bar

                show = stack.enter_context(stage_bar())
            return runner(request, on_change)
    except KeyboardInterrupt as interrupt:
        if request.output is not None:
            interrupt.add_note(_after_interrupt(last, request.output))
        raise


def _after_interrupt(record: JobRecord | None, output: Path) -> str:
    if record is not None and record.state == "ok":
        return f"the job had finished, and its results are in {output}"
    if record is not None and not record.has_ended:
        return f"`jfmerge status {output}` tells what became of job {record.id}"
    return (
        "earlier results are as they were"
        if last_results_job(output)
        else "no results were written"
    )
