"""One job as the scheduler sees it, from the submission of its graph to its end.

Dask queues and places the job's tasks, and runs them again when a worker dies. What is left for
the scheduler is to hold the job's folder, to keep its record, and to give up on a job that keeps
killing workers.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, cast

from distributed import Client, KilledWorker
from distributed.client import FutureCancelledError

from jfmerge.cluster.journal import Submission
from jfmerge.cluster.stage_tasks import PlacedTask, submit_graph
from jfmerge.compute.device import DeviceName
from jfmerge.errors import CancelledError, LostWorkerError
from jfmerge.pipeline.attempt import Attempt
from jfmerge.pipeline.context import Assignment
from jfmerge.pipeline.graph import job_graph
from jfmerge.pipeline.job_outcome import with_outcome
from jfmerge.pipeline.output.record import JobRecord, write_idle_record

logger = logging.getLogger("distributed.jfmerge")

Value = TypeVar("Value")

_MOST_LOSSES_IN_A_STAGE = 3
# How long a job that has ended keeps its folder while its other tasks finish their steps.
_STOPPING_SECONDS = 30.0


class SubmitAgain(Exception):
    """The job's graph must be submitted anew. It resumes from its checkpoints."""


class ScheduledJob:
    def __init__(
        self,
        record: JobRecord,
        submission: Submission | None,
        threads: Executor,
        *,
        priority: float = 0,
        owner: str | None = None,
    ) -> None:
        self.record, self.submission, self.priority = record, submission, priority
        self.owner = owner
        """The client that alone could receive the result of a job without a folder."""
        self.result: Any = None
        self.revision, self.changed = 0, asyncio.Event()
        self.ended, self.may_submit = asyncio.Event(), asyncio.Event()
        self.tasks: dict[str, PlacedTask] = {}
        """The tasks of the graph that is with Dask, by key."""
        self.running: dict[str, str] = {}
        """The worker's address for each task that has started, by key."""
        self.unplaced: set[str] = set()
        """The keys of the tasks that are ready, and wait on the scheduler for a worker."""
        self.without_worker_since: float | None = None
        self.least_patience = 0.0
        """The seconds that the job waits for a worker, if the cluster's own limit is shorter."""
        self.asked_for = submission.request.settings.placement.device if submission else "auto"
        wanted = record.device or self.asked_for
        self.device = cast(DeviceName | None, None if wanted == "auto" else wanted)
        """None until the first task on a device has settled what `auto` means for this job."""
        self.shares_blocks = self.is_cancelled = self.is_ending = False
        self._loop, self._threads = asyncio.get_running_loop(), threads
        self._last_call: list[asyncio.Future[Any]] = []
        self._attempt: Attempt | None = None
        self._files = submission.files if submission else []
        self._assigned: dict[str, str] = {}
        self._started: set[Any] = set()
        self._last_noted = ""
        self._stop: asyncio.Future[Exception] = self._loop.create_future()
        self._losses: Counter[str] = Counter()
        self._is_publishing = self._was_interrupted = False

    def update(self, record: JobRecord) -> None:
        """Shows a new record to the clients that watch the job."""
        if record != self.record:
            self.record, self.revision = record, self.revision + 1
            self.changed.set()
            self.changed = asyncio.Event()
        if record.has_ended:
            self.ended.set()

    def on_disk(self, function: Callable[..., Value], *args: Any) -> "asyncio.Future[Value]":
        """Calls a function in a thread, after all such calls that this job has made before."""

        async def call(before: list["asyncio.Future[Any]"]) -> Value:
            if before:
                await asyncio.wait(before)
            return await self._loop.run_in_executor(self._threads, function, *args)

        self._last_call = [asyncio.create_task(call(self._last_call))]
        # A call goes on if its caller is cancelled, and the next must still wait for it.
        return asyncio.shield(self._last_call[0])

    async def run(self, client: Client) -> BaseException | None:
        """Runs the job's graph, again if need be, and returns the error that ends it, if any."""
        await self.may_submit.wait()
        for number in count():
            if self.is_cancelled:
                break
            error = await self._run_graph(client, f"{self.record.attempts}.{number}")
            if isinstance(error, LostWorkerError) and not self._stop.done():
                error = self._count_loss(error) or SubmitAgain()
            if isinstance(error, KilledWorker) and error.task not in self._started:
                name = str(error.task).partition("-")[0]
                return LostWorkerError(
                    f"workers kept dying as they received the job's data for {name}; give them "
                    "more memory"
                )
            # Dask counts deaths by task, and not by stage, so the job may have been making
            # progress. A restart of the cluster cancels every future.
            if not isinstance(error, SubmitAgain | KilledWorker | FutureCancelledError):
                return error
            self._stop, self._is_publishing = self._loop.create_future(), False
            await self.leave_folder()
        return CancelledError("the job was cancelled")

    async def end(self, error: BaseException | None) -> JobRecord:
        """Writes the job's end into its folder, lets go of that, and returns the last record."""
        return await self.on_disk(self._write_end, error)

    async def leave_folder(self) -> None:
        """Lets go of the folder without ending the job, which then counts as queued."""
        self.tasks, self._last_noted = {}, ""
        self.update(await self.on_disk(self._write_queued))

    def stop(self, error: Exception) -> None:
        """Withdraws the job's graph. The job ends with the error, unless it is `SubmitAgain`."""
        if not self._stop.done():
            self._stop.set_result(error)
            self.may_submit.set()

    def cancel(self) -> None:
        # Once its files move into place, a job runs to its end.
        if not self._is_publishing:
            self.is_cancelled = True
            self.stop(CancelledError("the job was cancelled"))

    async def start_task(self, key: str, worker: str, note: str | None) -> Assignment | None:
        """Returns what a task needs to begin, or None if it must not. The first takes the lock."""
        task = self.tasks[key]
        if self._stop.done():
            return None
        if task.is_last and self._is_publishing:
            # Some of the files that it was to publish may have moved already.
            self.stop(SubmitAgain())
            return None
        self.running[key], self._is_publishing = worker, task.is_last
        self.without_worker_since = None
        counts_anew, self._was_interrupted = self._was_interrupted, False
        try:
            assignment = await self.on_disk(self._assign, task, worker, note, counts_anew)
        except Exception as error:
            self.running.pop(key, None)
            self.stop(error)
            return None
        if self.running.get(key) != worker or self._attempt is None:
            # The worker, or the attempt, has been given up meanwhile.
            return None
        self._assigned[key] = assignment.task
        self._started.add(key)
        # The record lists all inputs, so it is not written anew for the task of each.
        if counts_anew or self.record.waiting or self._last_noted != task.name:
            self._last_noted = task.name
            # The task need not wait for this.
            self._soon(partial(self._attempt.note, worker=worker, device=self.device, waiting=None))
        return assignment

    def task_ended(self, key: str, worker: str) -> None:
        if self.running.get(key) == worker:
            del self.running[key]

    def progressed(self, task: str, method: str, arguments: tuple[Any, ...]) -> None:
        """Passes a task's event to the method of `Progress` that it names."""
        # From the end, where the tasks that are running are.
        if self._attempt is not None and task in reversed(self._assigned.values()):
            self._soon(getattr(self._attempt, method), *arguments)

    def worker_left(self, worker: str) -> None:
        keys = [key for key, own in self.running.items() if own == worker]
        if not keys:
            return
        error = LostWorkerError(f"the worker {worker} died or retired")
        for key in keys:
            del self.running[key]
            if (task := self._assigned.pop(key, None)) and self._attempt is not None:
                # The worker may only be cut off, and still be writing.
                self._soon(self._attempt.revoke, task)
        self._was_interrupted = True
        if final := self._count_loss(error):
            self.stop(final)
        elif self._runs_alone or any(self.tasks[k].moves_files for k in keys if k in self.tasks):
            self.stop(SubmitAgain())
        self._is_publishing = False

    @property
    def _runs_alone(self) -> bool:
        """If one job kills its workers, the jobs that were beside it must not go down for good."""
        return max(self._losses.values(), default=0) >= _MOST_LOSSES_IN_A_STAGE - 1

    def _count_loss(self, error: LostWorkerError) -> LostWorkerError | None:
        """Returns the job's final error if this loss of a worker is one too many."""
        stage = self.record.stage or self.record.stages[0]
        logger.warning("Job %s was interrupted in %s: %s", self.record.id, stage, error)
        if self._attempt is not None:
            self._soon(self._attempt.log.line, f"interrupted: {error}")
        self._losses[stage] += 1
        if self._losses[stage] < _MOST_LOSSES_IN_A_STAGE:
            return None
        return LostWorkerError(
            f"{error}, and the job has now lost {_MOST_LOSSES_IN_A_STAGE} workers in the stage "
            f"{stage}; if for lack of memory, set --memory-limit"
        )

    async def _run_graph(self, client: Client, suffix: str) -> BaseException | None:
        assert self.submission is not None
        request = self.submission.request
        future, self.tasks = submit_graph(
            client,
            job_graph(request, self.submission.inputs),
            job=self.record.id,
            suffix=suffix,
            request=request,
            device_role=self.device or "auto",
            priority=self.priority,
            alone=self._runs_alone,
        )
        result = asyncio.ensure_future(future.result())
        try:
            await asyncio.wait([result, self._stop], return_when=asyncio.FIRST_COMPLETED)
        finally:
            was_stopped = result.cancel()
            future.release()
            self.tasks, self.unplaced = {}, set()
        error = self._stop.result() if was_stopped else result.exception()
        self.result = None if error else result.result()
        deadline = time.monotonic() + _STOPPING_SECONDS
        while self.running and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        self.running, self._assigned = {}, {}
        return error

    def _soon(self, function: Callable[..., None], *args: Any) -> None:
        def stopping_on_error() -> None:
            try:
                function(*args)
            except Exception as error:
                self._loop.call_soon_threadsafe(self.stop, error)

        self.on_disk(stopping_on_error)

    # These run in a thread, one at a time.

    def _assign(
        self, task: PlacedTask, worker: str, note: str | None, counts_anew: bool
    ) -> Assignment:
        if self._attempt is None:
            assert self.submission is not None
            self._attempt = Attempt(self.submission.request, self.record, self._on_change)
            self._attempt.begin()
        elif counts_anew:
            self._attempt.note(attempts=self._attempt.record.attempts + 1)
        if note:
            self._attempt.log.line(note)
        self._attempt.log.line(f"task: {task.name}, on {worker}")
        assignment = self._attempt.assign(task.name, task.is_last)
        # There may be thousands of inputs, and as many tasks.
        return assignment if task.is_last else replace(assignment, inputs=())

    def _on_change(self, record: JobRecord) -> None:
        # The end counts only once the folder is free for the next job.
        if not record.has_ended:
            self._loop.call_soon_threadsafe(self.update, record)

    def _write_queued(self) -> JobRecord:
        record = self.record
        if (attempt := self._attempt) is not None:
            self._attempt, record = None, attempt.record
            attempt.close()
        record = replace(record, state="queued", stage=None, worker=None, waiting=None)
        write_idle_record(record, self._files)
        return record

    def _write_end(self, error: BaseException | None) -> JobRecord:
        if (attempt := self._attempt) is None:
            assert error is not None
            write_idle_record(record := self.record.failed_with(error), self._files)
            return record
        self._attempt = None
        attempt.end(error)
        return self.with_outcome(attempt.record)

    def with_outcome(self, record: JobRecord) -> JobRecord:
        folder = None if record.output is None else Path(record.output)
        return with_outcome(record, folder, self.result and self.result.summary)
