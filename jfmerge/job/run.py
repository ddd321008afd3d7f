"""One attempt at a job, in the process that drives it."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from jfmerge.admission.claims import Claimant
from jfmerge.errors import JfmergeError, LostWorkerError, OutOfMemoryError, TooLargeError
from jfmerge.job.executor import Executor, FileTasks
from jfmerge.job.ingest import Input, copy_notices, ingest_to_folder, ingest_to_memory, sort_inputs
from jfmerge.job.log import JobLog
from jfmerge.job.notices import ignored_options
from jfmerge.job.output_folder import LOG, OutputFolder, open_output, writing_to
from jfmerge.job.record import JobRecord, write_record
from jfmerge.job.request import JobRequest
from jfmerge.job.result import Result
from jfmerge.job.result_files import (
    FINISHED,
    Finished,
    add_results,
    earlier_finish,
    publish,
    stage_files,
)
from jfmerge.job.summary import summarise, summarise_failure
from jfmerge.job.versions import versions
from jfmerge.records.source import RowSource
from jfmerge.reduction.checkpoints import Checkpoint
from jfmerge.reduction.outcome import Outcome
from jfmerge.reduction.pipeline import reduce_rows
from jfmerge.reduction.stages import STAGES, StageClock
from jfmerge.report.text import summary_text
from jfmerge.scaling.frame_blocks import plan_spans
from jfmerge.store.reading import Store

# A worker that was given up may take a while to let go of the folder.
_RETRY_PATIENCE = 60.0
# Later steps can need twice as much for a row as the one that was refused.
_ADVISED_SHARE = 0.4


@dataclass(frozen=True, kw_only=True)
class Host:
    """What the process that drives a job gives it."""

    executor: Callable[[Claimant], Executor]
    on_change: Callable[[JobRecord], None]
    check: Callable[[], None] = lambda: None
    """Raises if the job must stop."""
    is_retried: bool = False
    """Whether a job that loses a worker is begun again, and so has not failed."""


class Attempt:
    def __init__(self, request: JobRequest, record: JobRecord, host: Host) -> None:
        self.record = record
        self._request, self._settings, self._host = request, request.settings, host
        self._folder: OutputFolder | None = None
        self._log = JobLog(None)
        self._clock = StageClock(self._on_stage)

    def run(self) -> Result:
        """However it ends, `record` says so."""
        with ExitStack() as stack:
            try:
                if (output := self._request.output) is not None:
                    patience = _RETRY_PATIENCE if self.record.attempts else 0
                    self._folder = stack.enter_context(open_output(output, patience))
                    self._log = JobLog(output / LOG)
                self._begin()
                with memory_faults():
                    result = self._work()
            except BaseException as error:
                self._record_failure(error)
                raise
            self._note(state="ok", stage=None, ended=time.time())
            return result

    def _begin(self) -> None:
        request, record = self._request, self.record
        self._log.begin(record.id, request.command, request.inputs, self._settings.given)
        started = record.started or time.time()
        self._note(state="running", waiting=None, started=started, attempts=record.attempts + 1)

    def _work(self) -> Result:
        start, folder, settings = time.perf_counter(), self._folder, self._settings
        inputs = sort_inputs(self._request.inputs)
        copies = [] if isinstance(inputs, Store) else list(copy_notices(inputs))
        claimant = Claimant(self.record.id, settings.limits, self._host.check, self._on_wait)
        executor = self._host.executor(claimant)
        self.record = replace(self.record, device=executor.device)
        self._log.line(f"device: {executor.description}")
        origin = Checkpoint()
        if folder is not None:
            if not settings.resume and self.record.attempts == 1:
                folder.shelf.clear()
            origin = Checkpoint(folder.shelf).then("", versions())
        with self._clock.stage("ingest"):
            source = self._ingest(inputs, executor, origin)
        self._log.line(f"{source.rows} rows in {len(source.sweeps)} sweeps")
        if isinstance(source, Store):
            origin = origin.then("", source.digest, executor.device)
        of_finish = origin.then(FINISHED, settings.reduction)
        earlier = earlier_finish(folder, of_finish) if folder else None
        outcome = earlier.outcome if earlier else self._reduce(source, executor, origin)

        summary = summarise(outcome, source, executor.device, executor.description)
        ignored = ignored_options(settings.given, source, isinstance(inputs, Store))
        summary["warnings"] += map(asdict, [*ignored, *copies])
        if folder is None:
            summary |= self._closing_facts(start)
            return Result(outcome.merged, summary, None, outcome.frames)

        assert isinstance(source, Store)
        with writing_to(folder.path):
            if earlier:
                self._clock.recalled(*STAGES[1:])
                files = earlier.files
                add_results(folder, outcome, source)
            else:
                with self._clock.stage("write"):
                    files = stage_files(folder, outcome, source)
                    add_results(folder, outcome, source)
            self._host.check()
            summary |= self._closing_facts(start)
            if summary["resumed"]:
                self._log.line(f"taken from an earlier run: {', '.join(summary['resumed'])}")
            self._log.libraries()
            self._log.block(summary_text(summary, details=True) + "\n")
            publish(folder, Finished(outcome, summary, files), source, of_finish)
        return Result(outcome.merged, summary, folder.path, outcome.frames)

    def _ingest(
        self, inputs: Store | list[Input], tasks: FileTasks, origin: Checkpoint
    ) -> RowSource:
        if isinstance(inputs, Store):
            return inputs
        reading = self._settings.reading
        if self._folder is None:
            return ingest_to_memory(inputs, reading)
        store, reused = ingest_to_folder(inputs, self._folder, reading, tasks, origin)
        if reused:
            self._log.line(f"{reused} of {len(inputs)} inputs are as an earlier run read them")
        if reused == len(inputs):
            self._clock.only_checked("ingest")
        return store

    def _reduce(self, source: RowSource, executor: Executor, origin: Checkpoint) -> Outcome:
        options, with_fulls = self._settings.reduction, self._folder is not None
        spans = executor.blocks(plan_spans(source, options.block_rows), source)
        try:
            return reduce_rows(
                spans, source, options, executor.device, self._clock, with_fulls, origin
            )
        except TooLargeError as error:
            rows = int(_ADVISED_SHARE * source.rows / len(spans) / error.excess)
            advice = f"try --block-rows {rows} or " if rows > source.rows_per_frame().max() else ""
            raise TooLargeError(f"{error}; {advice}give it more memory") from error

    def _closing_facts(self, start: float) -> dict[str, Any]:
        seconds = self._clock.seconds | {"total": time.perf_counter() - start}
        return {"job": self.record.id, "resumed": self._clock.resumed(), "seconds": seconds}

    def _note(self, **changes: Any) -> None:
        clock = self._clock
        self.record = replace(
            self.record, seconds=dict(clock.seconds), resumed=clock.resumed(), **changes
        )
        if self._folder is not None:
            write_record(self._folder.path, self.record)
        self._host.on_change(self.record)

    def _on_stage(self, stage: str) -> None:
        self._host.check()
        self._note(stage=stage)
        self._log.line(f"stage: {stage}")

    def _on_wait(self, reason: str | None) -> None:
        if reason is not None:
            self._log.line(f"waiting: {reason}")
        self._note(waiting=reason)

    def _record_failure(self, error: BaseException) -> None:
        if isinstance(error, LostWorkerError) and self._host.is_retried:
            self._log.line(f"interrupted: {error}\n")
            self.record = self.record.failed_with(error)
            return
        record = self.record = self.record.failed_with(error)
        if record.fault == "internal":
            self._log.block("".join(traceback.format_exception(error)))
        self._log.line(f"{record.state}: {record.error}\n")
        if self._folder is not None:
            seconds = self._clock.seconds
            summary = summarise_failure(record.state, str(record.error), record.device, seconds)
            # With the disk full there is no room for this either, and the first error says why.
            with suppress(OSError, JfmergeError):
                self._folder.publish_failure(summary | {"job": record.id})
        self._note()


@contextmanager
def memory_faults() -> Iterator[None]:
    """For what happens outside the admitted steps."""
    try:
        yield
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        raise OutOfMemoryError(f"out of memory{detail}; use a machine with more") from error
