"""jfmerge's plugin on the Dask scheduler. It owns the jobs, so that they outlive their clients.

It submits each job's graph through a client of its own, follows the tasks by their events, and
answers the questions of clients and workers (see `messages`).
"""

import asyncio
import heapq
import logging
import pickle
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin, Security
from tornado.ioloop import PeriodicCallback

from jfmerge.cluster.compatibility import SharedPaths
from jfmerge.cluster.journal import Journal, Submission
from jfmerge.cluster.messages import PLUGIN, is_worth_logging
from jfmerge.cluster.scheduled_job import ScheduledJob, SubmitAgain
from jfmerge.cluster.stage_tasks import Permit, forget_task_groups
from jfmerge.cluster.worker_plugin import JobWorkerPlugin, jfmerge_check_paths, jfmerge_free_blocks
from jfmerge.cluster.worker_registry import WorkerRegistry
from jfmerge.errors import (
    CancelledError,
    FolderInUseError,
    LostWorkerError,
    NoWorkerError,
    ResourceError,
)
from jfmerge.pipeline.output.record import (
    TOUCH_SECONDS,
    JobRecord,
    mark_abandoned,
    saved_record,
    touch_records,
    write_idle_record,
)

logger = logging.getLogger("distributed.jfmerge")

WORKER_TIMEOUT = 30.0
# After a power failure, the workers' machines may come back long after the scheduler's.
_RESTART_PATIENCE = 900.0
_TICK_SECONDS = 0.25
_ENDED_JOBS_KEPT = 1000
_ANSWER_SECONDS = 10
# They only wait for the disk, or for a folder's lock.
_DISK_THREADS = 32
# A job holds a lock, a thread and its store from its first task on, and CPU workers would ingest
# any number of jobs ahead of a busy GPU. So in a long queue, Dask gets only the graphs at the head.
_LEAST_GRAPHS, _GRAPHS_PER_SLOT = 32, 2
# A job's priority outweighs its place in the order of submission.
_PRIORITY_STEP = 1e10


class JobSchedulerPlugin(SchedulerPlugin):
    name = PLUGIN

    def __init__(
        self,
        scheduler: Scheduler,
        worker_timeout: float = WORKER_TIMEOUT,
        state: Path | None = None,
    ) -> None:
        """With `state`, the jobs are kept in a journal in that folder."""
        self.worker_timeout = worker_timeout
        self.totals: Counter[str] = Counter()
        """The jobs that have ended, by state."""
        self.is_closing = False
        self.ready = asyncio.Event()
        self._scheduler = scheduler
        self._registry = WorkerRegistry(scheduler, min(worker_timeout / 2, WORKER_TIMEOUT))
        self._open: dict[str, ScheduledJob] = {}
        self._ended: dict[str, ScheduledJob] = {}
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._order = count()
        self._journal = Journal(state) if state else None
        self._threads = ThreadPoolExecutor(_DISK_THREADS, "jfmerge-jobs")
        self._timers = [
            PeriodicCallback(self._tick, 1000 * _TICK_SECONDS),
            PeriodicCallback(self._touch_queued, 1000 * TOUCH_SECONDS),
        ]

    async def open(self) -> None:
        """Starts the plugin on the workers, and takes up the open jobs of the journal."""
        logging.getLogger("distributed.worker").addFilter(is_worth_logging)
        # Within the process, where it needs no certificate and no other user can reach it.
        await self._scheduler.listen("inproc://")
        self._client = await Client(
            self._scheduler.listeners[-1].contact_address,
            security=Security(require_encryption=False),
            name="jfmerge",
            loop=self._scheduler.loop,
            set_as_default=False,
        )
        # A worker that is just leaving answers with an OSError.
        with suppress(OSError):
            await self._client.register_plugin(JobWorkerPlugin())
        for timer in self._timers:
            timer.start()
        if self._journal is not None:
            await self._take_up(self._journal)
        self.ready.set()

    # What clients ask.

    def records(self) -> list[JobRecord]:
        """Returns the records of the open jobs and the last that ended, in no order."""
        return [job.record for job in (*self._ended.values(), *self._open.values())]

    def jobs(self) -> list[dict[str, Any]]:
        """Returns the same as dictionaries, oldest first."""
        return [each.as_dict() for each in sorted(self.records(), key=lambda r: r.submitted)]

    def workers(self) -> list[dict[str, Any]]:
        """Returns each worker's facts and memory, and the jobs that have a task running there."""
        busy = [job for job in self._open.values() if job.running]
        return [
            each | {"jobs": [j.record.id for j in busy if each["address"] in j.running.values()]}
            for each in self._registry.describe()
        ]

    async def settled_workers(self) -> list[dict[str, Any]]:
        while self._registry.is_settling() and not self._registry.describe():
            await asyncio.sleep(0.05)
        return self.workers()

    async def check_paths(self, check: SharedPaths, device: str) -> tuple[Path, str, str] | None:
        """Returns a path that a worker or the scheduler cannot use, who that is, and the reason."""
        offered = dict.fromkeys([*self._registry.offered(device), *self._registry.offered("cpu")])

        async def fault_on(worker: str | None) -> tuple[Path, str, str] | None:
            # A worker that does not answer cannot be judged; the job itself will tell.
            with suppress(OSError, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    if worker is None:
                        fault, who = await jfmerge_check_paths(check), "the scheduler"
                    else:
                        found = await self._client.run(jfmerge_check_paths, check, workers=[worker])
                        fault, who = found[worker], f"the worker {worker}"
                return fault and (fault[0], who, fault[1])
            return None

        return next(filter(None, await asyncio.gather(*map(fault_on, [*offered, None]))), None)

    async def submit(
        self, record: JobRecord, submission: Submission, owner: str | None
    ) -> tuple[JobRecord | None, bool]:
        """Returns the record of this cluster's job for the folder, if it has one.

        The second value says whether that job is the submitted one, or an equal one.
        """
        record = replace(record, submitted=time.time())
        there = [j for j in self._open.values() if record.output == j.record.output]
        for other in there if record.output else ():
            if not other.is_cancelled:
                theirs = other.submission and other.submission.signature
                return other.record, theirs is not None and theirs == submission.signature
        job = self._add(record, submission, owner)
        # A cancelled job has the folder until its present step ends.
        before = [run for j in there if record.output and (run := self._runs.get(j.record.id))]
        try:
            # Before the answer, or the folder would go on telling of the job before.
            if not await job.on_disk(write_idle_record, record, submission.files) and not before:
                del self._open[record.id]
                return None, False
            if self._journal is not None and record.output is not None:
                await job.on_disk(self._journal.add, record, submission)
        except OSError as error:
            job.stop(ResourceError(f"the scheduler cannot write its journal: {error}"))
        logger.info("Job %s (%r) was submitted", record.id, record.name)
        self._runs[record.id] = asyncio.create_task(self._run(job, before))
        return job.record, True

    async def watch(
        self, job: str, revision: int | None, seconds: float
    ) -> tuple[JobRecord, int] | None:
        """Returns the record and its revision, once that is new or the seconds have passed.

        Without a revision, only the job's end counts as new.
        """
        if (found := self._open.get(job) or self._ended.get(job)) is None:
            return None
        if revision in (None, found.revision) and not found.record.has_ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await (found.ended if revision is None else found.changed).wait()
        return found.record, found.revision

    def result(self, job: str) -> Any:
        """Returns the result of a job without a folder, once."""
        result = None
        if found := self._ended.get(job):
            result, found.result = found.result, None
        return result

    async def cancel(self, job: str) -> None:
        if (found := self._open.get(job)) is None:
            return
        found.cancel()
        # At once, or a crash before the job's present step has ended would bring it back.
        if found.is_cancelled and not found.is_ending and self._journal and found.record.output:
            record = found.record.failed_with(CancelledError("the job was cancelled"))
            with suppress(OSError):
                await found.on_disk(self._journal.end, record)

    # What tasks ask.

    async def start_task(self, job: str, key: str, address: str) -> Permit | None:
        """Returns None if the task must not run on this worker, and is to be placed again."""
        found, registry = self._open.get(job), self._registry
        registry.reported(address := registry.known_as(address))
        if found is None or key not in found.tasks:
            return None
        task, note = found.tasks[key], None
        if address not in registry.offered(task.role):
            return None
        device = found.device if task.on_device else None
        if task.on_device and device is None:
            device = found.device = registry.device_of(address)
            if device == "cpu" and (problem := registry.problem()):
                note = f"taking the CPU, since a worker cannot run jobs: {problem}"
                logger.warning("Job %s is %s", job, note)
        if device == "gpu" and registry.device_of(address) != "gpu":
            # The job began on a GPU and keeps its device, but `auto` now leads to CPU workers.
            found.stop(SubmitAgain())
            return None
        peers = len(registry.one_for_each_card(registry.offered(device or "cpu")))
        if (assignment := await found.start_task(key, address, note)) is None:
            return None
        return Permit(
            assignment=assignment, device=device or "cpu", peers=peers, priority=found.priority
        )

    def peers(self, address: str, device: str) -> list[str]:
        """Returns the workers that can take a stage's blocks, beginning with the stage's own.

        The others follow in a ring, so that stages with few blocks do not all take the same.
        """
        own, running = self._registry.known_as(address), self._scheduler.running
        able = {worker.address for worker in running}.intersection(self._registry.offered(device))
        return self._registry.one_for_each_card(sorted(able, key=lambda each: (each < own, each)))

    def should_move(self, address: str, needed: int, memory: dict[str, Any]) -> bool:
        """Returns whether another worker has room for a step that other processes hold up here."""
        self._registry.crowded(address := self._registry.known_as(address), needed, memory)
        return address not in self._registry.offered(self._registry.device_of(address))

    # What Dask reports.

    def log_event(self, topic: str, msg: Any) -> None:
        if topic != PLUGIN:
            return
        if (address := self._registry.known_as(msg["address"])) not in self._scheduler.workers:
            return
        action, job = msg["action"], self._open.get(msg.get("job"))
        if action == "announce":
            self._registry.announced(address, msg["facts"], msg["memory"])
        elif action == "memory":
            self._registry.reported(address, msg["memory"])
        elif job and action == "progress":
            job.progressed(msg["task"], msg["method"], pickle.loads(msg["arguments"]))
        elif job and action == "task_ended":
            job.task_ended(msg["key"], address)
        elif job and action == "shares_blocks":
            job.shares_blocks = True

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        job = self._open.get(str(key).partition("-")[2].partition("-")[0])
        if job is not None and finish == "no-worker" and key in job.tasks:
            job.unplaced.add(key)
        elif job is not None and finish != "no-worker":
            job.unplaced.discard(key)
        if finish == "no-worker":
            self._registry.waits(self._scheduler.tasks[key])
        if start == "processing":
            self._registry.count_slots()
        elif finish == "processing" and (worker := self._scheduler.tasks[key].processing_on):
            self._registry.count_slots([worker.address])

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._registry.joined(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._registry.left(worker)
        for job in self._open.values():
            job.worker_left(worker)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for job in [*self._open.values(), *self._ended.values()]:
            if job.owner == client:
                job.result = None
                job.cancel()

    async def before_close(self) -> None:
        if self.is_closing or not self.ready.is_set():
            return
        self.is_closing = True
        for timer in self._timers:
            timer.stop()
        runs = list(self._runs.values())
        for name, run in self._runs.items():
            if not self._open[name].is_ending:
                run.cancel()
        await asyncio.gather(*runs, return_exceptions=True)
        await asyncio.gather(*map(self._at_shutdown, list(self._open.values())))

    async def close(self) -> None:
        if self.ready.is_set():
            # Closed from within the loop, it would keep a LocalCluster's thread running for ever.
            # No thread starts once Python is exiting, and by then it does not matter.
            with suppress(RuntimeError):
                await asyncio.to_thread(self._client.close)

    # The life of a job.

    def _add(self, record: JobRecord, submission: Submission, owner: str | None) -> ScheduledJob:
        priority = record.priority * _PRIORITY_STEP - next(self._order)
        job = ScheduledJob(record, submission, self._threads, priority=priority, owner=owner)
        self._open[record.id] = job
        return job

    def _release_graphs(self) -> None:
        """Lets the first jobs for each device, by priority and order, submit their graphs."""
        slots = sum(worker["slots"] for worker in self._registry.describe())
        most = max(_LEAST_GRAPHS, _GRAPHS_PER_SLOT * slots)
        for device in ("auto", "cpu", "gpu"):
            jobs = (job for job in self._open.values() if job.asked_for == device)
            for job in heapq.nlargest(most, jobs, key=lambda job: job.priority):
                job.may_submit.set()

    async def _run(self, job: ScheduledJob, before: list[asyncio.Task[None]]) -> None:
        if before:
            await asyncio.wait(before)
            await job.leave_folder()
        self._release_graphs()
        try:
            error = await job.run(self._client)
        except Exception as fault:
            logger.exception("Job %s failed in the scheduler", job.record.id)
            error = fault
        job.is_ending = True
        await self._end(job, error)
        if job.shares_blocks or (error and job.record.attempts):
            with suppress(OSError, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await self._client.run(jfmerge_free_blocks, job.record.id, on_error="ignore")

    async def _end(self, job: ScheduledJob, error: BaseException | None) -> None:
        await self._move_to_ended(job, await job.end(error))

    async def _move_to_ended(self, job: ScheduledJob, record: JobRecord) -> None:
        """Moves a job to those that have ended, and tells its watchers and the journal."""
        logger.info("Job %s (%r): %s", record.id, record.name, record.error or record.state)
        self._runs.pop(record.id, None)
        self._ended[record.id] = self._open.pop(record.id)
        self.totals[record.state] += 1
        self._release_graphs()
        forget_task_groups(self._scheduler)
        job.submission = None
        if job.owner not in self._scheduler.clients:
            job.result = None
        job.update(record)
        forgotten = list(self._ended)[:-_ENDED_JOBS_KEPT]
        for each in forgotten:
            del self._ended[each]
        if self._journal is not None and record.output is not None:
            # If this fails, the next scheduler learns of the end from the job's folder.
            with suppress(OSError):
                await job.on_disk(self._journal.end, record)
            for each in forgotten:
                await job.on_disk(self._journal.remove, each)

    async def _at_shutdown(self, job: ScheduledJob) -> None:
        """At shutdown, a job stays open if the journal has it, and fails if not."""
        if self._journal is not None and job.record.output is not None and not job.is_cancelled:
            await job.leave_folder()
            await job.on_disk(mark_abandoned, job.record)
        elif job.is_cancelled:
            await self._end(job, CancelledError("the job was cancelled"))
        else:
            await self._end(job, LostWorkerError("the cluster was shut down; run the job again"))

    async def _take_up(self, journal: Journal) -> None:
        """Submits the journal's open jobs again, in their order and under their ids."""
        for record, submission in await asyncio.to_thread(journal.read):
            if record.device == "gpu":
                self._registry.expect_gpu()
            if submission is None:
                self._ended[record.id] = ScheduledJob(record, None, self._threads)
                continue
            saved = await asyncio.to_thread(saved_record, Path(str(record.output)))
            is_own = saved is not None and saved.id == record.id
            record = replace(
                saved if saved and is_own else record, scheduler=self._scheduler.address
            )
            job = self._add(record, submission, None)
            if saved and not is_own and saved.submitted > record.submitted:
                error = FolderInUseError(f"job {saved.id} has meanwhile run in {record.output}")
                await self._move_to_ended(job, record.failed_with(error))
            elif job.record.has_ended:
                await self._move_to_ended(job, await job.on_disk(job.with_outcome, job.record))
            else:
                logger.info("Job %s (%r) is taken up again", record.id, record.name)
                job.least_patience = _RESTART_PATIENCE
                await job.leave_folder()
                self._runs[record.id] = asyncio.create_task(self._run(job, []))

    def _tick(self) -> None:
        self._registry.update()
        self._release_graphs()
        for job in self._open.values():
            if not job.running:
                self._watch_wait(job)

    def _touch_queued(self) -> None:
        queued = [record for record in self.records() if record.state == "queued"]
        self._threads.submit(touch_records, queued)

    def _watch_wait(self, job: ScheduledJob) -> None:
        """Says what a job without a running task waits for, and fails it if no worker comes."""
        what, now = "its turn on a worker", time.monotonic()
        roles = sorted({job.tasks[key].role for key in job.unplaced})
        if role := next((each for each in roles if not self._registry.has_worker_for(each)), None):
            what = f"a {'GPU ' * (role == 'gpu')}worker"
            job.without_worker_since = job.without_worker_since or now
            patience = max(self.worker_timeout, job.least_patience)
            # Dask would wait for ever for a resource that no worker has.
            if now - job.without_worker_since > patience:
                why = f"{self._registry.why_none(role)}, and none came in {patience:g} s"
                job.stop(NoWorkerError(f"{why}; start one with `jfmerge worker`"))
        else:
            job.without_worker_since = None
        if job.record.waiting != what:
            job.update(replace(job.record, waiting=what))
