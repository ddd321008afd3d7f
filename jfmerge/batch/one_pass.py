"""One pass of a batch: find the data sets, wait for them to settle, and run those that are due.

The jobs run one after another in this process, or many at once on a cluster.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from jfmerge.batch.finder import FoundDataSet
from jfmerge.batch.results import outcome_of
from jfmerge.batch.settings import BatchSettings
from jfmerge.batch.state import BatchState, ClaimedJob, DueDataSet, Row
from jfmerge.batch.state_file import FAILED, NOT_STARTED_FAULTS, OK, RETRY, is_machine_fault
from jfmerge.errors import (
    FolderInUseError,
    InputError,
    JfmergeError,
    NoWorkerError,
    ResourceError,
    error_of,
)
from jfmerge.pipeline.confinement import Confinement
from jfmerge.pipeline.interrupts import interrupts_restored
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.pipeline.request import JobRequest
from jfmerge.pipeline.settings import Placement, make_settings

if TYPE_CHECKING:
    from jfmerge.cluster.client import Cluster

Poll = Callable[[], JobRecord]
"""A function that returns a job's current record."""

_MIN_IN_FLIGHT = 8


_POLL_SECONDS = 0.2
_LONGEST_WAIT = 60.0
# A fault that needs an administrator takes precedence over one that the data's owner can fix.
_EXIT_CODE_ORDER = (1, 3, 2, 4)


@dataclass
class PassReport:
    """What a pass did."""

    ended: list[Row] = field(default_factory=list)
    """The rows of the data sets that this pass finished, well or badly."""
    totals: Counter[str] = field(default_factory=Counter)
    """The number of data sets in each state, over the whole batch."""
    notes: list[str] = field(default_factory=list)
    """Messages about files that were renamed, folders closed and links not followed."""
    error: JfmergeError | None = None
    """The error that stopped the pass, if any."""

    @property
    def exit_code(self) -> int:
        errors = [error_of(row["fault"], "") for row in self.ended if row["state"] != OK]
        codes = {error.exit_code for error in (*errors, self.error) if error}
        return next((code for code in _EXIT_CODE_ORDER if code in codes), 0)


class Runner(Protocol):
    """Runs a pass's jobs. A ResourceError concerns the whole cluster, and ends the pass."""

    def capacity(self) -> int:
        """Returns how many jobs to keep in flight."""

    def start(self, request: JobRequest) -> Poll: ...

    def follow(self, job: str) -> Poll | None:
        """Returns a poll for a job that an earlier pass began, or None if the job is unknown."""


class Pass:
    """One pass over `folder`. It calls `on_end` with each finished row, `on_note` with notes."""

    def __init__(
        self,
        folder: Path,
        output: Path,
        settings: BatchSettings,
        on_end: Callable[[Row], None],
        on_note: Callable[[str], None] = lambda note: None,
    ) -> None:
        self._settings, self._on_end, self._on_note = settings, on_end, on_note
        self._report = PassReport()
        self._state = BatchState(*checked_folders(folder, output), settings, self._note)
        self.finder = self._state.finder
        self._due: deque[DueDataSet] = deque()
        self._in_flight: list[tuple[ClaimedJob, Poll]] = []
        self._stack = ExitStack()
        self._runner: Runner | None = None

    def survey(self) -> list[FoundDataSet]:
        """Returns the data sets, and writes nothing."""
        return list(self.finder.find_all())

    def run(self, retry_failed: bool) -> PassReport:
        """Runs every data set that is due, and returns when their jobs have ended."""
        self._state.open()
        try:
            data_sets = self.survey()
            return self._run(data_sets, self._state.enter(data_sets, retry_failed))
        finally:
            self._state.leave_slot()

    def _run(self, data_sets: Sequence[FoundDataSet], due: Sequence[DueDataSet]) -> PassReport:
        report = self._report
        try:
            with self._stack:
                if self._state.may_work:
                    self._work(due)
                    self._state.reopen(data_sets)
        except JfmergeError as error:
            report.error = error
        finally:
            state = self._state.close(
                jobs_go_on=self._settings.placement.scheduler is not None,
                why=str(report.error) if report.error else None,
                undone=[each.found for each in due],
            )
        report.totals.update(entry.state for entry in state.entries.values())
        return report

    def _work(self, due: Sequence[DueDataSet]) -> None:
        now = time.time()
        soon = (each for each in due if each.settled_at <= now + _LONGEST_WAIT)
        self._due.extend(sorted(soon, key=lambda x: (x.may_crash, max(x.settled_at, now))))
        while self._due or self._in_flight:
            next_poll = time.monotonic() + _POLL_SECONDS
            capacity = self._runner.capacity() if self._runner else 1
            while (
                len(self._in_flight) < capacity
                and time.monotonic() < next_poll
                and self._is_ready()
            ):
                self._take(self._due.popleft().found)
            if not self._collect():
                self._state.refresh()
                time.sleep(max(next_poll - time.monotonic(), 0))

    def _is_ready(self) -> bool:
        return bool(self._due) and self._due[0].settled_at <= time.time()

    def _take(self, seen: FoundDataSet) -> None:
        found = self._find_again(seen)
        # It is still being written, and a later pass will find it settled.
        if found is None or (found.stamp, found.arriving) != (seen.stamp, seen.arriving):
            return
        task = self._state.claim(found)
        if isinstance(task, ClaimedJob):
            self._start(task)
        elif task is not None:
            self._announce(task)

    def _start(self, task: ClaimedJob) -> None:
        if self._runner is None:
            opened = open_batch_runner(self._settings.placement, self._state.refresh)
            self._runner = self._stack.enter_context(opened)
        if (left := task.earlier_job) and left.fault not in NOT_STARTED_FAULTS:
            if poll := self._runner.follow(left.id):
                self._in_flight.append((task, poll))
                return
            # Results may have been lost since, and what the job lacked may be there now.
            ended, _ = outcome_of(left, task.output)
            if ended.state in ("ok", "failed") and not is_machine_fault(ended.fault):
                self._end(task, left)
                return
            self._state.note_earlier_job(task, ended)
        request = request_of(task.found, task.output, self.finder.confinement)
        self._in_flight.append((task, self._runner.start(request)))

    def _collect(self) -> bool:
        """Records the jobs that have ended, and returns whether there were any."""
        in_flight, self._in_flight = self._in_flight, []
        for task, poll in in_flight:
            if (record := poll()).has_ended:
                self._end(task, record)
            else:
                self._in_flight.append((task, poll))
        return len(self._in_flight) < len(in_flight)

    def _end(self, task: ClaimedJob, record: JobRecord) -> None:
        if record.fault == NoWorkerError.fault:
            self._report.error = NoWorkerError(str(record.error))
            self._due.clear()
        self._announce(self._state.end(task, record, self._find_again(task.found)))

    def _find_again(self, found: FoundDataSet) -> FoundDataSet | None:
        return self.finder.find_again(found.location)

    def _note(self, text: str) -> None:
        self._report.notes.append(text)
        self._on_note(text)

    def _announce(self, row: Row) -> None:
        if row["state"] in (OK, RETRY, FAILED):
            self._report.ended.append(row)
            self._on_end(row)


def checked_folders(folder: Path, output: Path) -> tuple[Path, Path]:
    """Returns the real paths of FOLDER and DIR. Raises InputError if they cannot be used."""
    root, output = Path(os.path.realpath(folder)), Path(os.path.realpath(output))
    try:
        os.scandir(root).close()
    except OSError as error:
        raise InputError(f"{folder}: cannot be read as a folder: {error.strerror}") from error
    if root == output:
        raise InputError(f"{folder}: the results need a folder of their own, which may lie in this")
    return root, output


@contextmanager
def open_batch_runner(placement: Placement, on_stage: Callable[[], None]) -> Iterator[Runner]:
    """Yields the runner for a placement. Dask is imported only if there is a cluster."""
    if placement.is_here:
        from jfmerge.compute.hardware import gpu_problem

        if placement.device == "gpu" and (problem := gpu_problem()):
            raise ResourceError(f"no GPU can be used: {problem}")
        yield _LocalRunner(on_stage)
        return
    from jfmerge.cluster.client import open_cluster

    with open_cluster(placement) as cluster:
        yield _ClusterRunner(cluster)


def request_of(found: FoundDataSet, output: Path, confinement: Confinement) -> JobRequest:
    """Returns a data set's job. It checks its paths again, since it may begin much later."""
    own = replace(confinement, folder=found.location.key, readers=found.readers)
    return replace(found.request(output), confinement=own)


class _LocalRunner:
    def __init__(self, on_stage: Callable[[], None]) -> None:
        self._on_stage = on_stage

    def capacity(self) -> int:
        return 1

    def start(self, request: JobRequest) -> Poll:
        from jfmerge.api import open_runner

        record = JobRecord.of(request)

        def on_change(now: JobRecord) -> None:
            nonlocal record
            record = now
            self._on_stage()

        try:
            with interrupts_restored(), open_runner(request.settings.placement) as run:
                run(request, on_change)
        except Exception as error:
            record = record.failed_with(error)
        return lambda: record

    def follow(self, job: str) -> Poll | None:
        return None


class _ClusterRunner:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster

    def capacity(self) -> int:
        """Returns enough jobs to keep the workers busy, but few enough that others get a turn."""
        return max(2 * sum(each["slots"] for each in self._cluster.workers()), _MIN_IN_FLIGHT)

    def start(self, request: JobRequest) -> Poll:
        from jfmerge.cluster.client import submit_to

        where = {"workers": None, "scheduler": self._cluster.address}
        request = replace(request, settings=make_settings({**request.settings.given, **where}))
        try:
            job = submit_to(self._cluster, request)
        except InputError as error:
            record = JobRecord.of(request).failed_with(error)
            # The workers cannot see a path. A mount would fix that but change no file, so retry.
            if not isinstance(error, FolderInUseError):
                record = replace(record, fault=ResourceError.fault)
            return lambda: record
        return lambda: JobRecord.from_dict(job.status())

    def follow(self, job: str) -> Poll | None:
        try:
            known = self._cluster.job(job)
        except InputError:
            return None
        return lambda: JobRecord.from_dict(known.status())
