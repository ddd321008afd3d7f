"""Keeps a number of SLURM worker jobs going, through wall times, failures and cancellations.

dask-jobqueue's SLURMCluster never asks SLURM what became of a job, so it neither replaces nor
reports one that ends before its worker joins.
"""

import asyncio
import logging
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import Scheduler

from jfmerge.cluster.local_workers import name_prefix
from jfmerge.cluster.racing import first_of
from jfmerge.cluster.slurm_job import WorkerJob
from jfmerge.cluster.slurm_options import SlurmOptions
from jfmerge.errors import InputError, ResourceError

log = logging.getLogger(__name__)

_LONGEST_POLL = 30
_LONGEST_MARGIN = 300
_LONGEST_PAUSE = 900


@dataclass
class _Submitted:
    job: WorkerJob
    joined: bool = False
    ending: bool = False
    """So near its wall time that its successor is due."""


class SlurmWorkers:
    def __init__(self, scheduler: Scheduler, options: SlurmOptions, command: list[str]) -> None:
        self._scheduler = scheduler
        self._options = options
        self._command = command
        # A successor is submitted two margins before the wall time; the job retires one before.
        self._margin = min(options.seconds / 6, _LONGEST_MARGIN)
        self._poll = min(self._margin / 5, _LONGEST_POLL)
        self._jobs: dict[str, _Submitted] = {}
        self._pause = 0.0
        self._paused_until = 0.0

    async def start(self) -> None:
        """A refusal of the first jobs is fatal: it is most likely a mistake in the options."""
        for tool in ("sbatch", "squeue", "scancel"):
            if shutil.which(tool) is None:
                raise ResourceError(f"--slurm needs SLURM's {tool}, which is not on the PATH")
        try:
            Path(self._options.logs).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self._options.logs}: {error.strerror}") from error
        await self._fill()

    async def keep(self, stop: asyncio.Event) -> None:
        """Ends between rounds and is never cancelled, lest a job be submitted but not noted."""
        while True:
            await first_of(stop.wait(), asyncio.sleep(self._poll))
            if stop.is_set():
                return
            try:
                await self._review(await _seconds_left())
                if time.monotonic() >= self._paused_until:
                    await self._fill()
            except (ResourceError, OSError) as error:
                log.error("%s; trying again", error)

    async def close(self) -> None:
        if self._jobs:
            log.info("cancelling SLURM jobs %s", ", ".join(self._jobs))
        await asyncio.gather(*(each.job.close() for each in self._jobs.values()))

    async def _fill(self) -> None:
        while sum(not each.ending for each in self._jobs.values()) < self._options.jobs:
            job = WorkerJob(self._options, self._command)
            try:
                await job.start()
            except (RuntimeError, ValueError) as error:
                self._back_off()
                said = " ".join(str(error).rpartition("stderr:")[2].split())
                raise ResourceError(f"SLURM did not take a worker job: {said}") from error
            self._jobs[job.job_id] = _Submitted(job)
            log.info("submitted SLURM job %s, which logs to %s", job.job_id, job.log_file)

    async def _review(self, seconds_left: dict[str, float]) -> None:
        for number, each in self._jobs.items():
            if not each.joined and self._workers_of(number):
                each.joined, self._pause = True, 0.0
            each.ending = seconds_left.get(number, 0) < 2 * self._margin
        gone = self._jobs.keys() - seconds_left.keys()
        if any(not self._jobs[number].joined for number in gone):
            self._back_off()
        for number in sorted(gone):
            ended = self._jobs.pop(number)
            how = "early" if ended.joined else "before its worker joined"
            log.error("SLURM job %s ended %s; see %s", number, how, ended.job.log_file)
        due = [number for number in self._jobs if seconds_left[number] < self._margin]
        await asyncio.gather(*map(self._retire, due))

    async def _retire(self, number: str) -> None:
        if self._jobs[number].joined:
            log.info("SLURM job %s is near its wall time and retires", number)
        else:
            log.error(
                "SLURM job %s used up its wall time before its worker joined; see %s",
                number,
                self._jobs[number].job.log_file,
            )
        # Blocks move to other workers if there are any. Otherwise they are rebuilt later.
        with suppress(TimeoutError):
            moving = self._scheduler.retire_workers(self._workers_of(number))
            await asyncio.wait_for(moving, self._margin / 2)
        for worker in self._workers_of(number):
            # An expected loss is not held against the tasks that were running there.
            await self._scheduler.remove_worker(worker, expected=True, stimulus_id="wall-time")
        await self._jobs.pop(number).job.close()

    def _workers_of(self, number: str) -> list[str]:
        workers = self._scheduler.workers.values()
        return [each.address for each in workers if str(each.name).startswith(name_prefix(number))]

    def _back_off(self) -> None:
        """Jobs that fail at once must not flood the queue."""
        self._pause = min(max(2 * self._pause, self._poll), _LONGEST_PAUSE)
        self._paused_until = time.monotonic() + self._pause


async def _seconds_left() -> dict[str, float]:
    """For each of this user's jobs that waits or runs."""
    # A user's favourite filters would hide jobs.
    own = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    process = await asyncio.create_subprocess_exec(
        *("squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%F %T %e"),
        env=own | {"SLURM_TIME_FORMAT": "%s"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    listing, complaint = (text.decode(errors="replace") for text in await process.communicate())
    if process.returncode:
        raise ResourceError(f"squeue failed: {' '.join(complaint.split())}")
    jobs: dict[str, float] = {}
    for number, state, end in re.findall(r"^(\d+) (\S+) (\S+)$", listing, re.MULTILINE):
        if state != "COMPLETING":
            # squeue's own time left is not a number once a job is overdue.
            timed = state == "RUNNING" and end.isdecimal()
            jobs[number] = int(end) - time.time() if timed else float("inf")
    return jobs
