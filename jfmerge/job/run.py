"""`jfmerge.run` and `jfmerge.ingest`."""

import os
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jfmerge.cluster.executor import open_executor
from jfmerge.errors import InputError, JfmergeError, ResourceError
from jfmerge.formats.mtz_writer import write_merged_mtz, write_unmerged_mtz
from jfmerge.job.ingest import copy_notices, ingest_to_memory, ingest_to_store, sort_inputs
from jfmerge.job.job_file import is_job_file, read_job_file
from jfmerge.job.log import JobLog
from jfmerge.job.notices import ignored_options
from jfmerge.job.output_folder import LOG, STORE, OutputFolder, open_output, staged_file, writing_to
from jfmerge.job.result import Result
from jfmerge.job.settings import Settings, make_settings
from jfmerge.job.summary import summarise, summarise_failure
from jfmerge.records.reflections import Reflections
from jfmerge.records.source import RowSource
from jfmerge.reduction.outcome import Outcome
from jfmerge.reduction.stages import StageClock, Watcher
from jfmerge.report.text import summary_text
from jfmerge.store.reading import Store, is_store
from jfmerge.store.results import write_result

PathName = str | os.PathLike[str]
Inputs = PathName | Reflections | Iterable[PathName | Reflections]


def run(
    inputs: Inputs, output: PathName | None = None, *, progress: bool = False, **options: Any
) -> Result:
    """Scales and merges reflection files, arrays in memory, a store, or a job's TOML file.

    The options are those of the command line, with underscores; they override a job file's.
    Without `output` nothing is written. Raises InputError or ResourceError.
    """
    items = _listed(inputs)
    if job_files := [item for item in items if isinstance(item, Path) and is_job_file(item)]:
        if len(items) > 1:
            raise InputError(f"{job_files[0]}: a job file must be the only input")
        job = read_job_file(job_files[0])
        items, output = [*job.inputs], output or job.output
        options = job.options | {
            name: value for name, value in options.items() if value is not None
        }
    settings = make_settings(options)
    if output is not None and is_store(Path(output)):
        raise InputError(f"{output}: a store, not a folder for results")
    with ExitStack() as stack:
        folder = None if output is None else stack.enter_context(open_output(Path(output)))
        watcher = None
        if progress:
            from jfmerge.report.progress import stage_bar

            watcher = stack.enter_context(stage_bar())
        return _Run(items, settings, folder, watcher).finish()


def ingest(inputs: Inputs, store: PathName, **options: Any) -> Path:
    """Reads reflection files or arrays into a store, which `run` then takes as its input."""
    settings, path = make_settings({"device": "cpu"} | options), Path(store)
    sorted_inputs = sort_inputs(_listed(inputs))
    if isinstance(sorted_inputs, Store):
        raise InputError("the input is a store already")
    if path.exists() and not is_store(path) and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path}: exists and is not a store, so it is not replaced")
    with _memory_faults(), open_executor(settings.placement) as executor, staged_file(path) as new:
        ingest_to_store(sorted_inputs, new, settings.reading, executor)
    return path


class _Run:
    def __init__(
        self,
        inputs: list[Path | Reflections],
        settings: Settings,
        folder: OutputFolder | None,
        watcher: Watcher | None,
    ) -> None:
        self._inputs = inputs
        self._settings = settings
        self._folder = folder
        self._watcher = watcher
        self._log = JobLog(folder.path / LOG if folder else None)
        self._clock = StageClock(self._on_stage)
        self._device: str | None = None

    def finish(self) -> Result:
        self._log.begin(self._inputs, self._settings.given)
        try:
            with _memory_faults():
                return self._work()
        except BaseException as error:
            self._record_failure(error)
            raise

    def _work(self) -> Result:
        start, folder, settings = time.perf_counter(), self._folder, self._settings
        inputs = sort_inputs(self._inputs)
        copies = [] if isinstance(inputs, Store) else list(copy_notices(inputs))
        with open_executor(settings.placement) as executor:
            self._device = executor.device
            self._log.line(f"device: {executor.description}")
            with self._clock.stage("ingest"):
                source: RowSource
                if isinstance(inputs, Store):
                    source = inputs
                elif folder is None:
                    source = ingest_to_memory(inputs, settings.reading)
                else:
                    _check_replaceable(folder.path / STORE)
                    with writing_to(folder.path):
                        staged = folder.staging / STORE
                        source = ingest_to_store(inputs, staged, settings.reading, executor)
            self._log.line(f"{source.rows} rows in {len(source.sweeps)} sweeps")
            outcome = executor.reduce(source, settings.reduction, self._clock, folder is not None)
        summary = summarise(outcome, source, executor.device, executor.description)
        ignored = ignored_options(settings.given, source, isinstance(inputs, Store))
        summary["warnings"] += map(asdict, [*ignored, *copies])
        if folder is not None:
            with self._clock.stage("write"), writing_to(folder.path):
                _write_files(folder, outcome, source)
        summary["seconds"] = self._clock.seconds | {"total": time.perf_counter() - start}
        if folder is not None:
            self._log.libraries()
            self._log.block(summary_text(summary, details=True) + "\n")
            with writing_to(folder.path):
                folder.publish(summary, stale=_stale_stores(folder, source))
        return Result(outcome.merged, summary, folder.path if folder else None)

    def _on_stage(self, stage: str) -> None:
        self._log.line(f"stage: {stage}")
        if self._watcher is not None:
            self._watcher(stage)

    def _record_failure(self, error: BaseException) -> None:
        status, message = "failed", str(error)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            status, message = "cancelled", "the job was interrupted"
        elif not isinstance(error, JfmergeError):
            message = f"internal error: {error!r}"
            self._log.block("".join(traceback.format_exception(error)))
        self._log.line(f"{status}: {message}\n")
        if self._folder is not None:
            summary = summarise_failure(status, message, self._device, self._clock.seconds)
            # With the disk full there is no room for this either, and the first error says why.
            with suppress(OSError):
                self._folder.publish_failure(summary)


def _listed(inputs: Inputs) -> list[Path | Reflections]:
    single = isinstance(inputs, str | os.PathLike | Reflections) or not isinstance(inputs, Iterable)
    items: list[Any] = [inputs] if single else list(inputs)  # type: ignore[arg-type]
    for item in items:
        if not isinstance(item, str | os.PathLike | Reflections):
            raise InputError(f"an input must be a path or Reflections, not {type(item).__name__}")
    return [item if isinstance(item, Reflections) else Path(item) for item in items]


def _check_replaceable(path: Path) -> None:
    if path.exists() and not is_store(path):
        raise InputError(f"{path}: exists and is not a store, so it is not replaced")


def _stale_stores(folder: OutputFolder, source: RowSource) -> list[Path]:
    """An earlier run's store would pass for that of results which came from a store elsewhere."""
    assert isinstance(source, Store)
    own = (folder.path / STORE).resolve()
    replaced = source.path.resolve() in (own, (folder.staging / STORE).resolve())
    return [folder.path / STORE] if is_store(own) and not replaced else []


def _write_files(folder: OutputFolder, outcome: Outcome, source: RowSource) -> None:
    merged = outcome.merged
    assert outcome.unmerged is not None and isinstance(source, Store)
    write_merged_mtz(folder.staging / "merged.mtz", merged)
    unmerged = folder.staging / "unmerged.mtz"
    write_unmerged_mtz(unmerged, outcome.unmerged, source.sweeps, merged.space_group, merged.cell)
    # A store from elsewhere is an input, and inputs are never changed.
    if source.path.resolve().is_relative_to(folder.path.resolve()):
        write_result(source.path, "frames", vars(outcome.frames), {})
        arrays = {name: item for name, item in vars(merged).items() if isinstance(item, np.ndarray)}
        facts = {name: item for name, item in vars(merged).items() if name not in arrays}
        write_result(source.path, "merged", arrays, facts)


@contextmanager
def _memory_faults() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        raise ResourceError(
            f"out of memory{detail}; use more workers or a larger machine"
        ) from error
