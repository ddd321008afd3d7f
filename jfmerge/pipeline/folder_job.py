"""Follows a job through the record in its output folder, which needs no cluster."""

import time
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import Any, Protocol

from jfmerge.errors import InputError
from jfmerge.pipeline.job_outcome import with_outcome
from jfmerge.pipeline.output.log import log_of_job
from jfmerge.pipeline.output.names import LOG
from jfmerge.pipeline.output.record import read_record

_POLL_SECONDS = 0.3


class FollowedJob(Protocol):
    """The interface that `FolderJob` and `jfmerge.Job` share."""

    @property
    def id(self) -> str: ...

    def status(self) -> dict[str, Any]: ...

    def wait(self, timeout: float | None = None) -> dict[str, Any]: ...

    def cancel(self) -> dict[str, Any]: ...

    def logs(self) -> str: ...


class FolderJob:
    """The latest job of an output folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first = read_record(folder)
        self._forgotten = False

    @property
    def id(self) -> str:
        return self._first.id

    def is_on_a_cluster(self) -> bool:
        """Returns whether a cluster may still have the job. An interrupted one may restart on
        another worker.
        """
        record = self._first
        return record.scheduler is not None and record.state in ("queued", "running", "interrupted")

    def on(self, address: str, find: Callable[[str], FollowedJob]) -> FollowedJob:
        """Returns the job as the cluster at `address` knows it, or this object if it does not."""
        try:
            return find(self.id)
        except InputError:
            # Only the cluster named in the record can say that the job is lost.
            self._forgotten = address == self._first.scheduler
            return self

    def status(self) -> dict[str, Any]:
        record = read_record(self._folder)
        if self._forgotten and record.state == "queued":
            record = record.interrupted("the scheduler does not know the job; run it again")
        return with_outcome(record, self._folder).as_dict()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        deadline = time.monotonic() + (inf if timeout is None else timeout)
        while (record := self.status())["state"] in ("queued", "running"):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"job {record['id']} is still {record['state']}")
            time.sleep(_POLL_SECONDS)
        return record

    def cancel(self) -> dict[str, Any]:
        if (record := self.status())["state"] not in ("queued", "running"):
            return record
        if record["scheduler"] is None:
            raise InputError(f"{self._folder}: its job is on no cluster; interrupt its process")
        raise InputError(
            f"{self._folder}: give its job's cluster, {record['scheduler']!r}, as --scheduler"
        )

    def logs(self) -> str:
        return log_of_job(self._folder / LOG, self.id)
