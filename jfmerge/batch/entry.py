"""What a batch remembers of one data set, and how that changes."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jfmerge.batch.data_set import DataSet
from jfmerge.errors import FolderInUseError, NoWorkerError
from jfmerge.job.record import JobRecord

SETTLING, PENDING, RUNNING = "settling", "pending", "running"
OK, RETRY, FAILED, GONE = "ok", "retry", "failed", "gone"
UNFINISHED = (SETTLING, PENDING, RUNNING, RETRY)

_PASSING = ("busy", "out_of_memory", "lost_worker", "resources", "internal")
BLAMELESS = (NoWorkerError.fault, FolderInUseError.fault)
"""Faults that say nothing about the data set, and so do not count against it."""


@dataclass(kw_only=True)
class Claim:
    """Outlives a pass that is killed, so that the next can take up its job."""

    slot: int | None
    """The lock that the claiming pass holds while it lives."""
    essence: str
    job_before: str | None
    """The job that the folder's record told of at first. Another like it is the claim's."""


@dataclass(kw_only=True)
class Outcome:
    essence: str | None = None
    """Of the data that gave the results; None after a failure."""
    job: str | None = None
    ended: float | None = None
    seconds: float | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Entry:
    name: str
    state: str = SETTLING
    stamp: str = ""
    seen: float = 0.0
    """When a pass first found this stamp."""
    inputs: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    failures: int = 0
    fault: str | None = None
    error: str | None = None
    claim: Claim | None = None
    outcome: Outcome = field(default_factory=Outcome)
    revision: int = 0
    """That of the state when a pass last ended its job."""

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Entry":
        entry = cls(**content)
        entry.claim = Claim(**content["claim"]) if content["claim"] else None
        entry.outcome = Outcome(**content["outcome"])
        return entry

    def notice(self, found: DataSet) -> bool:
        """Starts afresh, and returns True, if the files or the options have changed."""
        if found.stamp == self.stamp and self.state != GONE:
            return False
        self.reset(SETTLING)
        self.stamp, self.seen = found.stamp, time.time()
        self.inputs = [_within(path, found) for path in found.inputs]
        self.passed_over = [_within(path, found) for path in found.passed_over]
        return True

    def reset(self, state: str) -> None:
        self.state, self.failures, self.fault, self.error = state, 0, None, None

    def refuse(self, problem: str) -> None:
        self.state, self.fault, self.error = FAILED, "input", problem
        self.claim, self.outcome = None, Outcome(ended=time.time())

    def end(self, record: JobRecord, outcome: Outcome, retries: int) -> None:
        self.claim, self.fault, self.error = None, record.fault, record.error
        if record.fault in BLAMELESS:
            self.state = PENDING
            # The job may have replaced the summary of earlier results.
            self.outcome = Outcome()
            return
        self.outcome = outcome
        if record.state == "ok":
            self.reset(OK)
            return
        self.failures += 1
        self.state = RETRY if record.fault in _PASSING and self.failures <= retries else FAILED


def _within(path: Path, found: DataSet) -> str:
    folder = found.place.path
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)
