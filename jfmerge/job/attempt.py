"""One attempt at a job, in the process that drives it."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from jfmerge.admission.claims import Claimant
from jfmerge.errors import JfmergeError, LostWorkerError, OutOfMemoryError
from jfmerge.job.context import Context
from jfmerge.job.executor import Executor
from jfmerge.job.log import JobLog
from jfmerge.job.mask_work import mask_work
from jfmerge.job.merge_work import merge_work
from jfmerge.job.output_folder import LOG, OutputFolder, open_output
from jfmerge.job.record import JobRecord, write_record
from jfmerge.job.request import JobRequest
from jfmerge.job.result import AnyResult
from jfmerge.job.summary import summarise_failure
from jfmerge.job.versions import versions
from jfmerge.reduction.checkpoints import Checkpoint
from jfmerge.reduction.stages import StageClock

# A worker that was given up may take a while to let go of the folder.
_RETRY_PATIENCE = 60.0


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
        self._noting = threading.Lock()

    def run(self) -> AnyResult:
        """However it ends, `record` says so."""
        with ExitStack() as stack:
            try:
                if (output := self._request.output) is not None:
                    patience = _RETRY_PATIENCE if self.record.attempts else 0
                    inputs = [*self._request.paths, *self._settings.side_files]
                    self._folder = stack.enter_context(open_output(output, patience, inputs))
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

    def _work(self) -> AnyResult:
        folder, settings = self._folder, self._settings
        claimant = Claimant(self.record.id, settings.limits, self._host.check, self._on_wait)
        executor = self._host.executor(claimant)
        self.record = replace(self.record, device=executor.device)
        self._log.line(f"device: {executor.description}")
        origin = Checkpoint()
        if folder is not None:
            if not settings.resume and self.record.attempts == 1:
                folder.shelf.clear()
            origin = Checkpoint(folder.shelf).then("", versions())
        context = Context(
            job=self.record.id,
            command=self._request.command,
            settings=settings,
            folder=folder,
            log=self._log,
            clock=self._clock,
            executor=executor,
            origin=origin,
            check=self._host.check,
        )
        with closing(executor):
            if self._request.kind == "mask":
                return mask_work(context)
            if self._request.kind == "mr":
                from jfmerge.job.search_work import search_work

                return search_work(context, self._request.paths[0])
            return merge_work(context, self._request.inputs)

    def _note(self, **changes: Any) -> None:
        # The search for the shadow reports its waits from a thread of its own.
        with self._noting:
            seconds, resumed = dict(self._clock.seconds), self._clock.resumed()
            self.record = replace(self.record, seconds=seconds, resumed=resumed, **changes)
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
