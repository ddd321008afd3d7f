"""Workers from SLURM: the TOML file that describes them, their job script, and their upkeep.

dask-jobqueue writes the script's header, and submits and cancels jobs. Its `SLURMCluster` is not
used: it never asks SLURM what became of a job, so even with `adapt` it neither reports nor replaces
one that ends before its worker joins.
"""

import asyncio
import logging
import os
import re
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import dask
from dask_jobqueue.slurm import SLURMJob
from distributed import Scheduler

from jfmerge.cluster.local_workers import first_completed, name_prefix
from jfmerge.cluster.network import Address, Network
from jfmerge.cluster.worker_options import WorkerOptions
from jfmerge.errors import InputError, ResourceError
from jfmerge.formats.files import read_toml
from jfmerge.records.checks import in_file, nearest, parse_size
from jfmerge.records.text import decode_text

log = logging.getLogger(__name__)

_SHORTEST_SECONDS = 60
# The share of a job's memory that steps may take. The rest is for Python and for reading files.
_ADMITTED_SHARE = 0.75
_LONGEST_POLL = 30
_LONGEST_MARGIN = 300
_LONGEST_PAUSE = 900


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    """The keys of the TOML file. Their text reaches a job script, so it is checked here."""

    jobs: int = 1
    queue: str | None = None
    account: str | None = None
    walltime: str = "04:00:00"
    gpus: int = 1
    gpu_type: str | None = None
    cpus: int = 4
    cpu_workers: int | None = None
    memory: str = "16GiB"
    directives: tuple[str, ...] = ()
    prologue: str = ""
    logs: str = "."

    def __post_init__(self) -> None:
        counts = [("jobs", self.jobs, 1), ("gpus", self.gpus, 0), ("cpus", self.cpus, 1)]
        if self.cpu_workers is not None:
            counts.append(("cpu_workers", self.cpu_workers, 0))
        for name, value, least in counts:
            if type(value) is not int or not least <= value <= 1000:
                raise InputError(f"{name} must be a whole number, {least} to 1000, not {value!r}")
        for name in ("queue", "account", "gpu_type"):
            if (value := getattr(self, name)) is not None and not _fits(r"\w[\w.,+@-]*", value):
                raise InputError(f"{name} must be a name of letters, digits and ._-, not {value!r}")
        for name in ("gpu_type", "cpu_workers"):
            if getattr(self, name) and not self.gpus:
                raise InputError(f"{name} is given, but gpus is 0")
        if self.seconds < _SHORTEST_SECONDS:
            raise InputError(
                "walltime must be a minute or more, in quotes, such as "
                f'"04:00:00" or "2-00:00:00", not {self.walltime!r}'
            )
        # SLURM reads a bare number as megabytes, and jfmerge as bytes.
        if self.bytes < 2**28:
            raise InputError(f'memory must be 256MiB or more, such as "16GiB", not {self.memory!r}')
        if not isinstance(self.directives, tuple) or not all(
            _fits(r"-.+", each) and each.isprintable() for each in self.directives
        ):
            raise InputError('directives must be a list of one-line options: ["--qos=high"]')
        if not isinstance(self.prologue, str):
            raise InputError("prologue must be text: shell commands, one on each line")
        # sbatch gives these a meaning even between quotes.
        if not (_fits(r'[^"\\]+', self.logs) and self.logs.isprintable()):
            raise InputError(f'logs must be a path without ", \\ or line breaks, not {self.logs!r}')

    @property
    def seconds(self) -> int:
        """The wall time, from SLURM's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S; else 0."""
        if not _fits(r"(\d{1,4}-)?\d{1,6}(:\d\d?){0,2}", self.walltime):
            return 0
        days, _, clock = self.walltime.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(map(int.__mul__, parts, units))

    @property
    def bytes(self) -> int:
        return parse_size("memory", self.memory)


def read_slurm_options(path: Path) -> SlurmOptions:
    """Returns the options in a TOML file, with the folder of logs made absolute."""
    values = read_toml(path)
    with in_file(path):
        known = [field.name for field in fields(SlurmOptions)]
        if unknown := sorted(values.keys() - known):
            raise InputError(
                f"{unknown[0]!r} is not one of {', '.join(known)}; "
                f"the nearest is {nearest(unknown[0], known)!r}"
            )
        if isinstance(values.get("directives"), list):
            values["directives"] = tuple(values["directives"])
        options = SlurmOptions(**values)
        return replace(options, logs=str(path.absolute().parent / options.logs))


def _fits(pattern: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII) is not None


def worker_command(scheduler: Address, slurm: SlurmOptions, options: WorkerOptions) -> list[str]:
    """Returns the words of the `jfmerge worker` command that each job runs."""
    # Not every site confines a job, so the worker cannot tell what it was granted.
    options = replace(options, cores=slurm.cpus)
    if not slurm.gpus and options.memory_limit is None:
        options = replace(options, memory_limit=f"{int(_ADMITTED_SHARE * slurm.bytes) >> 20}MiB")
    # -P keeps modules in the working directory, which others may write to, from being imported.
    command = [sys.executable, "-P", "-m", "jfmerge", "worker", str(scheduler)]
    command += [f"--device={'gpu' if slurm.gpus else 'cpu'}", f"--workers={slurm.gpus or 1}"]
    if slurm.cpu_workers is not None:
        command.append(f"--cpu-workers={slurm.cpu_workers}")
    if scheduler.tls is not None:
        command.append(f"--tls={scheduler.tls.absolute()}")
    elif scheduler.insecure:
        command.append("--insecure")
    return command + options.flags()


def script_for(network: Network, slurm: SlurmOptions, options: WorkerOptions) -> str:
    """Returns the job script that a cluster on this network would submit."""
    host = socket.gethostname() if network.host == "0.0.0.0" else network.host
    address = Address(host, network.port, network.tls, network.insecure)
    return WorkerJob(slurm, worker_command(address, slurm, options)).job_script()


class WorkerJob(SLURMJob):  # type: ignore[misc]
    """One SLURM job that runs `jfmerge worker`."""

    def __init__(self, slurm: SlurmOptions, command: list[str]) -> None:
        self._logs = slurm.logs
        # The log can name any job's files.
        log = self._log(shlex.quote(slurm.logs), "${SLURM_JOB_ID:-}")
        hide_log = f"chmod go= {log} 2>/dev/null || true"
        self._body = [hide_log, slurm.prologue.strip(), f"exec {shlex.join(command)}"]
        # A job that is requeued would come back after its replacement.
        directives = ["--no-requeue"]
        directives.append(f'--output="{self._log(slurm.logs.replace("%", "%%"), "%j")}"')
        if slurm.gpus:
            kind = f"{slurm.gpu_type}:" if slurm.gpu_type else ""
            directives.append(f"--gres=gpu:{kind}{slurm.gpus}")
        # A folder of logs in Dask's configuration would take the errors away from `log_file`.
        with dask.config.set({"jobqueue.slurm.log-directory": None}):
            super().__init__(
                job_name="jfmerge-worker",
                queue=slurm.queue,
                account=slurm.account,
                walltime=slurm.walltime,
                cores=1,
                processes=1,
                memory=slurm.bytes,
                job_cpu=slurm.cpus,
                job_mem=f"{-(-slurm.bytes // 2**20)}M",
                job_extra_directives=[*directives, *slurm.directives],
            )

    def job_script(self) -> str:
        """Returns the script. dask-jobqueue's own runs Dask's worker command, without quoting."""
        return "\n".join(filter(None, [self.shebang, self.job_header, *self._body])) + "\n"

    @contextmanager
    def job_file(self) -> Iterator[str]:
        """Gives the script's file. dask-jobqueue's own frees its name for others before writing."""
        with NamedTemporaryFile("w", encoding="utf-8", suffix=".sh") as file:
            file.write(self.job_script())
            file.flush()
            yield file.name

    @property
    def log_file(self) -> str:
        return self._log(self._logs, self.job_id)

    @staticmethod
    def _log(folder: str, job: str) -> str:
        return f"{folder}/jfmerge-worker-{job}.log"


@dataclass
class _SubmittedJob:
    job: WorkerJob
    joined: bool = False
    ending: bool = False
    """Whether it is so near its wall time that its successor is due."""


class SlurmWorkers:
    """Keeps a number of worker jobs going, through wall times, failures and cancellations."""

    def __init__(self, scheduler: Scheduler, options: SlurmOptions, command: list[str]) -> None:
        self._scheduler = scheduler
        self._options = options
        self._command = command
        # A successor is submitted two margins before the wall time; the job retires one before.
        self._margin = min(options.seconds / 6, _LONGEST_MARGIN)
        self._poll = min(self._margin / 5, _LONGEST_POLL)
        self._jobs: dict[str, _SubmittedJob] = {}
        self._pause = 0.0
        self._paused_until = 0.0

    async def start(self) -> None:
        """Submits the first jobs. A refusal is fatal, as it is most likely a mistake in the
        options.
        """
        for tool in ("sbatch", "squeue", "scancel"):
            if shutil.which(tool) is None:
                raise ResourceError(f"--slurm needs SLURM's {tool}, which is not on the PATH")
        try:
            Path(self._options.logs).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self._options.logs}: {error.strerror}") from error
        await self._fill()

    async def keep(self, stop: asyncio.Event) -> None:
        """Replaces jobs until `stop` is set. If cancelled, it could lose track of a new job."""
        while True:
            await first_completed(stop.wait(), asyncio.sleep(self._poll))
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
            self._jobs[job.job_id] = _SubmittedJob(job)
            log.info("submitted SLURM job %s, which logs to %s", job.job_id, job.log_file)

    async def _review(self, seconds_left: dict[str, float]) -> None:
        """Notes which jobs have joined or ended, and retires those near their wall time."""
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
        # Stages' results move to other workers if there are any. All else is made again.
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
        """Doubles the pause before the next job, so that failing jobs do not flood the queue."""
        self._pause = min(max(2 * self._pause, self._poll), _LONGEST_PAUSE)
        self._paused_until = time.monotonic() + self._pause


async def _seconds_left() -> dict[str, float]:
    """Returns the seconds until the wall time of each of this user's jobs that waits or runs."""
    # A user's favourite filters would hide jobs.
    own = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    process = await asyncio.create_subprocess_exec(
        *("squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%F %T %e"),
        env=own | {"SLURM_TIME_FORMAT": "%s"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    listing, complaint = map(decode_text, await process.communicate())
    if process.returncode:
        raise ResourceError(f"squeue failed: {' '.join(complaint.split())}")
    jobs: dict[str, float] = {}
    for number, state, end in re.findall(r"^(\d+) (\S+) (\S+)$", listing, re.MULTILINE):
        if state != "COMPLETING":
            # squeue's own time left is not a number once a job is overdue.
            timed = state == "RUNNING" and end.isdecimal()
            jobs[number] = int(end) - time.time() if timed else float("inf")
    return jobs
