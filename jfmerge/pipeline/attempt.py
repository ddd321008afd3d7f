"""One attempt at a job: it holds the job's folder, and writes job.json and the log.

The attempt lives in the scheduler for a job on a cluster, and else in the process that also runs
the stages, which `run_here` does.
"""

import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from jfmerge.compute.claims import Claimant
from jfmerge.compute.device import DeviceName
from jfmerge.compute.hardware import get_device
from jfmerge.compute.nvidia import has_driver
from jfmerge.compute.threads import serial_blas
from jfmerge.errors import CancelledError, resource_faults
from jfmerge.formats.files import written_to
from jfmerge.pipeline.context import Assignment, Context, Executor
from jfmerge.pipeline.device_choice import (
    depends_on_rows,
    is_worth_a_gpu,
    looks_worth_a_gpu,
    started_device,
)
from jfmerge.pipeline.graph import Task, in_order, job_graph
from jfmerge.pipeline.ingest import plan_inputs
from jfmerge.pipeline.interrupts import interrupts_restored
from jfmerge.pipeline.output.folder import OutputFolder
from jfmerge.pipeline.output.log import JobLog
from jfmerge.pipeline.output.names import CACHE
from jfmerge.pipeline.output.record import (
    JobRecord,
    host_name,
    open_for,
    record_failure,
    write_record,
)
from jfmerge.pipeline.request import JobRequest
from jfmerge.pipeline.result import AnyResult
from jfmerge.records.timing import StageTimes
from jfmerge.store.bulk_io import in_background
from jfmerge.store.locks import SILENCE_SECONDS
from jfmerge.store.permissions import OPEN, OWNER_ONLY, Readers

# A scheduler that died on another host holds its locks until it has been silent for long enough.
_RETRY_PATIENCE = SILENCE_SECONDS + 30


class Attempt:
    """Implements `Progress`. Its methods may be called from several threads."""

    def __init__(
        self, request: JobRequest, record: JobRecord, on_change: Callable[[JobRecord], None]
    ) -> None:
        self.record, self.log = record, JobLog(None)
        self.folder: OutputFolder | None = None
        self._request, self._on_change = request, on_change
        self._holding, self._noting = ExitStack(), threading.RLock()
        self._times: dict[str, StageTimes] = {}
        self._total = StageTimes()
        self._stage: str | None = None
        self._writing: list[Future[None]] = []
        self._runs, self._start = count(1), time.perf_counter()

    def begin(self) -> None:
        """Takes the folder and records that the job runs. Call `end` also if this raises."""
        request, record = self._request, self.record
        with resource_faults():
            if request.output is not None:
                self._open(request.output)
        self.log.begin(record.id, request.command, record.inputs, request.settings.given)
        self.record = replace(record, host=host_name(), process=os.getpid())
        started, self._start = record.started or time.time(), time.perf_counter()
        self.note(state="running", waiting=None, started=started, attempts=record.attempts + 1)

    def assign(self, task: str, is_last: bool) -> Assignment:
        """Returns what a task needs to start, with a new staging folder of its own."""
        name, folder = f"{task}-{next(self._runs)}", self.folder
        if folder is not None:
            folder.check_held()
            with written_to(folder.path):
                (folder.staging / name).mkdir(0o700)
        return Assignment(
            job=self.record.id,
            task=name,
            is_last=is_last,
            inputs=self.record.inputs,
            staging=folder.staging / name if folder else None,
            readers=folder.readers if folder else OPEN,
            files_read=list(folder.inputs) if folder and is_last else [],
            times=self._total,
            elapsed=time.perf_counter() - self._start,
        )

    def revoke(self, task: str) -> None:
        """Takes its staging folder from a task that was given up, and so stops it from writing."""
        if self.folder is not None:
            with suppress(FileNotFoundError):
                (self.folder.staging / task).rename(self.folder.staging / f"{task}.revoked")

    def end(self, error: BaseException | None) -> None:
        """Records how the job ended, and lets go of the folder."""
        with self._holding:
            if error is None:
                self.note(state="ok", stage=None, waiting=None, ended=time.time())
                return
            self._finish_writing()
            if self.folder is not None and self.folder.is_lost:
                self.folder, self.log = None, JobLog(None)
            record = self.record = self.record.failed_with(error)
            self.log.line(f"{record.state}: {record.error}\n")
            if self.folder is not None:
                record_failure(self.folder, replace(record, seconds=self._total.seconds))
            self.note()

    def close(self) -> None:
        """Lets go of the folder without ending the job."""
        with self._noting:
            self._finish_writing()
            self.folder = None
        self._holding.close()

    def note(self, **changes: Any) -> None:
        """Changes fields of the record, writes it, and passes it on."""
        with self._noting:
            times = self._total
            changes |= {"seconds": times.seconds, "resumed": times.resumed()}
            self.record = replace(self.record, heartbeat=time.time(), **changes)
            if self.folder is not None and ("state" in changes or self.record.has_ended):
                self._finish_writing()
                write_record(self.folder, self.record)
            elif self.folder is not None:
                self._write_soon(self.folder)
            self._on_change(self.record)

    def timed(self, task: str, times: StageTimes, stage: str | None) -> None:
        with self._noting:
            # Adding up all tasks each time would take seconds for a job of a thousand inputs.
            self._total = self._total.updated(self._times.get(task), times)
            self._times[task] = times
            # The task of each input begins the same stage.
            is_new, self._stage = stage not in (None, self._stage), stage or self._stage
        if is_new:
            self.note(stage=stage)
            self.log.line(f"stage: {stage}")

    def waiting(self, reason: str | None) -> None:
        if reason is not None:
            self.log.line(f"waiting: {reason}")
        self.note(waiting=reason)

    def remarked(self, text: str) -> None:
        self.log.line(text)
        self.note(remark=text)

    def logged(self, text: str) -> None:
        self.log.block(text)

    def reads(self, files: list[Path], readers: Readers) -> None:
        if self.folder is not None:
            with self._noting:
                self.folder.inputs += files
                self.folder.narrow_to(readers)

    def _open(self, output: Path) -> None:
        request, record = self._request, self.record
        inputs = [*request.paths, *request.settings.side_files]
        patience = _RETRY_PATIENCE if record.attempts else 0
        folder = self._holding.enter_context(open_for(record, output, patience, inputs))
        self.folder, self.log = folder, folder.log
        assert folder.lock is not None
        folder.lock.on_heartbeat = self._on_heartbeat
        with written_to(output):
            if request.confinement is not None:
                folder.narrow_to(request.confinement.readers)
                # A batch works for other users, who must not be able to change what it resumes.
                OWNER_ONLY.restrict(output / CACHE)
                folder.checkpoints.keep_private()
            if not request.settings.resume and not record.attempts:
                folder.checkpoints.clear()

    def _on_heartbeat(self) -> None:
        with self._noting:
            if self.folder is not None and self.record.state == "running":
                self._write_soon(self.folder)

    def _write_soon(self, folder: OutputFolder) -> None:
        """Begins to write the record as it will be by then, unless such a write is still to begin.

        Replacing a file waits for the disk, which may be busy with the store, and the job must not.
        """
        before = self._writing = [each for each in self._writing if not each.done()]

        def write() -> None:
            wait(before)
            write_record(folder, replace(self.record, heartbeat=time.time()), False)

        if len(before) < 2:
            self._writing = [*before, in_background(write)]

    def _finish_writing(self) -> None:
        with self._noting:
            wait(self._writing)


def run_here(
    request: JobRequest,
    on_change: Callable[[JobRecord], None],
    executor_for: Callable[[DeviceName, Claimant], Executor] = Executor,
    is_only_job: bool = False,
) -> AnyResult:
    """Runs a job's stages in this process. However it ends, the last record says so.

    `is_only_job` says that the process ends with the job, so that a GPU must repay its start.
    """
    attempt = Attempt(request, JobRecord.of(request), on_change)
    try:
        with interrupts_restored():
            attempt.begin()
        # Once for all tasks, of which there may be thousands.
        with interrupts_restored(), resource_faults(), serial_blas():
            result = _run_graph(attempt, request, executor_for, is_only_job)
    except BaseException as error:
        if attempt.record.failed_with(error).fault == "internal":
            attempt.logged("".join(traceback.format_exception(error)))
        attempt.end(error)
        raise
    attempt.end(None)
    return result


def _run_graph(
    attempt: Attempt,
    request: JobRequest,
    executor_for: Callable[[DeviceName, Claimant], Executor],
    is_only_job: bool,
) -> AnyResult:
    has_ended = threading.Event()

    def check() -> None:
        if has_ended.is_set():
            raise CancelledError("the job has ended")

    claimant = Claimant(attempt.record.id, request.settings.limits, check, attempt.waiting)
    choice, by_rows = request.settings.placement.device, is_only_job and depends_on_rows(request)
    if choice == "gpu" and not has_driver():
        # Refused before anything is read.
        get_device("gpu")
    tasks = in_order(job_graph(request, plan_inputs(request)))
    last_use = {need: task for task in tasks for need in task.needs}
    results: dict[Task, Any] = {}

    def device_executor(needed: list[Any]) -> Executor:
        if by_rows and not is_worth_a_gpu(needed[0].source):
            executor = executor_for("cpu", claimant)
        else:
            executor = executor_for(
                started.result() if started else started_device(choice), claimant
            )
        attempt.log.line(f"device: {executor.description}")
        attempt.record = replace(attempt.record, device=executor.device)
        return executor

    def run(task: Task, executor: Executor, needed: list[Any]) -> Any:
        assignment = attempt.assign(task.name, task is tasks[-1])
        context = Context(request, assignment, attempt, executor, attempt.folder)
        # The stage before may have taken an interrupt for a failed search, and gone on.
        with interrupts_restored(), context:
            return task.run(context, needed)

    def result_of(need: Task, user: Task) -> Any:
        result = results.pop(need) if last_use[need] is user else results[need]
        return result.result() if isinstance(result, Future) else result

    with ThreadPoolExecutor(1, "jfmerge-stage") as background:
        # CUDA starts while the files are read.
        starts_early = is_only_job and (not by_rows or looks_worth_a_gpu(request))
        started = background.submit(started_device, choice) if starts_early else None
        on_host, on_device = executor_for("cpu", claimant), None
        try:
            for task in tasks:
                needed = [result_of(need, task) for need in task.needs]
                if task.on_device and on_device is None:
                    on_device = device_executor(needed)
                executor = on_device or on_host
                if task.in_background:
                    results[task] = background.submit(run, task, executor, needed)
                else:
                    results[task] = run(task, executor, needed)
        finally:
            has_ended.set()
    return results[tasks[-1]]
