"""`jfmerge.Job`: a job on a cluster, seen from a client."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

from jfmerge.errors import InputError, ResourceError, error_of
from jfmerge.pipeline.job_outcome import with_later_job
from jfmerge.pipeline.output.log import log_of_job
from jfmerge.pipeline.output.names import LOG
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.pipeline.result import Result, read_mask_result, read_result, read_search_result
from jfmerge.report import jobs as live

Ask = Callable[..., Any]
"""Calls a method of the scheduler plugin by name, with keywords."""

_WATCH_SECONDS = 5.0
_CANCEL_SECONDS = 60.0
_READERS = {
    "merge": read_result,
    "mask": read_mask_result,
    "mr": read_search_result,
    "refine": read_search_result,
}


class Job:
    """A job from `Cluster.submit` or `Cluster.job`. It runs on if this object is deleted."""

    def __init__(self, ask: Ask, record: JobRecord) -> None:
        self._ask, self._record = ask, record
        self._result: Any = None

    @property
    def id(self) -> str:
        return self._record.id

    def status(self) -> dict[str, Any]:
        """Returns the job's present record, with the keys of job.json, and `outcome` once ok."""
        return next(self._changes(None)).as_dict()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns the job's record once it has ended, in whatever way. Raises TimeoutError."""
        *_, last = self._changes(timeout, only_end=True)
        return last.as_dict()

    def watch(self) -> None:
        """Shows the job's progress until it has ended. Interrupting this leaves the job running."""
        live.watch(with_later_job(self.status()), map(_shown, self._changes(None)))

    def result(self, timeout: float | None = None) -> Result:
        """Waits, and returns the result from the job's store, or raises the job's error.

        A job of `jfmerge mask` gives a `MaskResult`, and one of `jfmerge mr` or `jfmerge refine` a
        `SearchResult`.
        """
        record = JobRecord.from_dict(self.wait(timeout))
        if record.state != "ok":
            raise error_of(record.fault, str(record.error))
        if self._result is None and record.output is not None:
            self._result = _READERS[record.kind](Path(record.output), record.id)
        self._result = self._result or self._ask("result", job=record.id)
        if self._result is None:
            raise InputError(f"job {record.id} has no folder, and its result went to its submitter")
        return self._result

    def cancel(self) -> dict[str, Any]:
        """Stops the job after its present step, and returns its record. It may have ended first."""
        self._ask("cancel", job=self.id)
        with suppress(TimeoutError):
            return self.wait(_CANCEL_SECONDS)
        return self.status()

    def logs(self) -> str:
        """Returns the job's part of jfmerge.log."""
        if self._record.output is None:
            raise InputError(f"job {self.id} has no folder, and so no log")
        return log_of_job(Path(self._record.output) / LOG, self.id)

    def __repr__(self) -> str:
        return f"<jfmerge.Job {self.id}: {self._record.name!r}, last seen {self._record.state}>"

    def _ipython_display_(self) -> None:
        if not live.in_notebook():
            print(repr(self))
            return
        # The view's thread gets a copy, so that it cannot set this one's record back.
        changes = Job(self._ask, self._record)._changes(None)
        with suppress(ResourceError):
            self.status()
        live.show_live(_shown(self._record), map(_shown, changes))

    def _changes(self, timeout: float | None, only_end: bool = False) -> Iterator[JobRecord]:
        """Yields the record now, and on each change or every few seconds, until the job ends.

        With `only_end`, no other change is worth a message.
        """
        deadline, revision = time.monotonic() + (inf if timeout is None else timeout), -1
        while not self._record.has_ended:
            if revision >= 0 and time.monotonic() >= deadline:
                raise TimeoutError(f"job {self.id} is still {self._record.state}")
            seconds = max(min(deadline - time.monotonic(), _WATCH_SECONDS), 0)
            seen = None if only_end else revision
            reply = self._ask("watch", job=self.id, revision=seen, seconds=seconds)
            if reply is None:
                raise ResourceError(f"the scheduler no longer knows job {self.id}; run it again")
            self._record, revision = reply
            if not self._record.has_ended:
                yield self._record
        yield self._record


def _shown(record: JobRecord) -> dict[str, Any]:
    return with_later_job(record.as_dict())
