"""The stored state of a batch: an entry for each data set, in DIR/.jfmerge-batch/state.json.

Overlapping passes change the file one at a time, under a lock. Each working pass also holds a
numbered slot lock, by which the others can tell whether its claims are still alive. The fields of
these records are the keys of the file, so renaming one changes the stored format.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jfmerge.batch.file_cache import HOUR, read_versioned
from jfmerge.batch.finder import STATE_FOLDER, FoundDataSet
from jfmerge.batch.permissions import ClosedFolder, close_with
from jfmerge.errors import (
    FolderInUseError,
    InputError,
    NoWorkerError,
    ResourceError,
    UnwritableError,
    error_of,
)
from jfmerge.formats.files import written_to
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.store.files import make_folder, sync, write_durably
from jfmerge.store.locks import Lock, holder_of, take_lock
from jfmerge.store.permissions import OPEN, OWNER_ONLY, Readers

SETTLING, PENDING, RUNNING = "settling", "pending", "running"
OK, RETRY, FAILED, GONE = "ok", "retry", "failed", "gone"
UNFINISHED = (SETTLING, PENDING, RUNNING, RETRY)

NOT_STARTED_FAULTS = (NoWorkerError.fault, FolderInUseError.fault)
"""After these faults a data set is pending again, as if its job had never begun."""
RESULTS_LOST = "results_lost"

# A job with one of these faults may kill a worker or a pass each time that it runs.
_CRASH_FAULTS = ("out_of_memory", "lost_worker", "too_large")


FORMAT_VERSION = 1
_LOCK_SECONDS = 120
# The fields whose key in state.json is not their name.
_STORED_NAMES = {"content_hash": "essence"}
_FIELD_NAMES = {key: name for name, key in _STORED_NAMES.items()}


@dataclass(kw_only=True)
class Claim:
    """Marks a data set as being run. It outlives a killed pass, so the next can take up the job."""

    slot: int | None
    """The slot of the pass that made the claim, or None if that pass has ended."""
    content_hash: str
    linked: str | None = None
    job_before: str | None
    """The job in the output folder when the claim was made. A newer one may be the claim's."""


@dataclass(kw_only=True)
class JobOutcome:
    """What a data set's last job left behind."""

    content_hash: str | None = None
    """The hash of the data and options that gave the results. None after a failure."""
    linked: str | None = None
    """`FoundDataSet.linked` at that time. The first release did not record it."""
    job: str | None = None
    ended: float | None = None
    seconds: float | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """The files that the page links to."""
    checked: list[str] = field(default_factory=list)
    """The files that must be intact for the data set to stay `ok`."""
    stamp: str = ""
    """The stamp of the `checked` files when they were last found intact."""

    def is_of(self, found: FoundDataSet, content_hash: str) -> bool:
        """Returns whether these results were made from the data set as it is now."""
        if self.linked is None:
            began = (self.ended or 0) - (self.seconds or 0)
            return self.content_hash == content_hash and found.linked_changed <= began
        return (self.content_hash, self.linked) == (content_hash, found.linked)


@dataclass(kw_only=True)
class Entry:
    """Everything that the batch remembers about one data set."""

    name: str
    """The name of its folder of results in DIR."""
    label: str = ""
    """What users see it called: its path from FOLDER. The first release did not record it."""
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
    outcome: JobOutcome = field(default_factory=JobOutcome)
    refused: float | None = None
    """When a pass refused the data set as it is now."""
    revision: int = 0
    """The state's revision when a pass last ended its job."""

    own_job: str | None = None
    """The last job in its folder of results that is known to have been the batch's."""
    tried: float = 0.0
    """When a pass last began its job."""
    harmful_since: float | None = None
    """The time since which all of its jobs have run out of memory or lost their process."""
    readers: Readers = OPEN
    listers: Readers = OPEN
    """The users who could see the data set's name when a pass last found it."""
    has_readers: bool = True
    """False for an entry of the first release, which made all results readable by everyone."""
    closed_to: Readers = OPEN
    """The users to whom the batch has restricted the results."""
    closed: ClosedFolder | None = None
    closed_files: dict[str, int] = field(default_factory=dict)
    """The result files that were written for those users, each with its change time."""

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Entry":
        entry = cls(**content)
        entry.claim = (
            Claim(**_renamed(content["claim"], _FIELD_NAMES)) if content["claim"] else None
        )
        entry.outcome = JobOutcome(**_renamed(content["outcome"], _FIELD_NAMES))
        entry.has_readers = "readers" in content
        # The first release had no fault code of its own for an unwritable folder.
        is_old_input_fault = not entry.has_readers and entry.fault == InputError.fault
        if is_old_input_fault and (entry.error or "").startswith("cannot write to "):
            entry.fault = UnwritableError.fault
        entry.own_job = content.get("own_job", entry.outcome.job)
        for name in ("readers", "listers", "closed_to"):
            setattr(entry, name, readers_from(content.get(name)))
        entry.closed = ClosedFolder.from_dict(content.get("closed"))
        return entry

    @property
    def is_claimed(self) -> bool:
        """Whether a pass that is still alive is running the data set."""
        return self.claim is not None and self.claim.slot is not None

    @property
    def is_backing_off(self) -> bool:
        """Whether it must wait: after an hour of crashes, a data set is tried once an hour."""
        now = time.time()
        since = now if self.harmful_since is None else self.harmful_since
        return self.tried - since > HOUR and 0 <= now - self.tried < HOUR

    def update_from(self, found: FoundDataSet) -> bool:
        """Records the data set as found. If its stamp has changed, resets it and returns True."""
        self.readers, self.listers = found.readers, found.listers
        if found.stamp == self.stamp and self.state != GONE:
            return False
        self.reset(SETTLING)
        self.stamp, self.seen = found.stamp, time.time()
        self.inputs = [_within(path, found) for path in found.inputs]
        self.passed_over = [_within(path, found) for path in found.passed_over]
        return True

    def reset(self, state: str) -> None:
        self.state, self.failures, self.fault, self.error = state, 0, None, None
        self.harmful_since = self.refused = None

    def refuse(self, found: FoundDataSet) -> None:
        """Records that the data set has a problem for which no job can be started."""
        self.fault, self.error, self.claim = found.fault, found.problem, None
        self.state = RETRY if is_machine_fault(found.fault) else FAILED
        # Earlier results need no new job if the problem goes and the data are as they were.
        self.outcome.files, self.refused = [], time.time()
        if self.outcome.content_hash is None:
            self.outcome = JobOutcome(ended=time.time())

    def note_fault(self, record: JobRecord) -> None:
        self.fault, self.error = record.fault, record.error
        if record.fault not in _CRASH_FAULTS:
            self.harmful_since = None
        elif self.harmful_since is None:
            self.harmful_since = time.time()

    def end(self, record: JobRecord, outcome: JobOutcome, retries: int) -> None:
        """Records the end of a job, and decides whether the data set is ok, failed or to be
        retried.
        """
        self.claim = None
        self.note_fault(record)
        if record.fault in NOT_STARTED_FAULTS:
            self.state = PENDING
            return
        self.outcome = outcome
        if record.state == "ok":
            self.reset(OK)
            self.own_job = record.id
        elif is_machine_fault(record.fault):
            self.state = RETRY
        else:
            self.failures += 1
            may_pass = record.fault == "internal" and self.failures <= retries
            self.state = RETRY if may_pass else FAILED


@dataclass
class StoredState:
    """The content of state.json."""

    revision: int = 0
    """Counts the changes, since passes on several hosts cannot order them by their clocks."""
    entries: dict[str, Entry] = field(default_factory=dict)
    """The data sets, by the real path of their folders."""
    links_out: list[str] = field(default_factory=list)
    """The links that were not followed, so that each is reported only once."""
    closed: ClosedFolder | None = None
    """How the batch has changed the permissions of DIR."""
    has_made_output: bool = False
    """Whether the batch created DIR, and so gave it the readers of FOLDER."""

    @property
    def names(self) -> set[str]:
        """The names of all folders of results, case-folded, as some disks ignore case."""
        return {entry.name.casefold() for entry in self.entries.values()}


class StateFolder:
    """The folder DIR/.jfmerge-batch, with the state file and the locks."""

    def __init__(self, output: Path) -> None:
        self.path = output / STATE_FOLDER
        self.slot: int | None = None
        self._slot_lock: Lock | None = None
        self._state_lock: Lock | None = None
        self._file = self.path / "state.json"

    def read(self) -> StoredState:
        try:
            if not (content := read_versioned(self._file, FORMAT_VERSION)):
                return StoredState()
            entries = {key: Entry.from_dict(each) for key, each in content["data_sets"].items()}
            return StoredState(
                int(content["revision"]),
                entries,
                list(content.get("links_out", [])),
                ClosedFolder.from_dict(content.get("closed")),
                bool(content.get("has_made_output")),
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self._file}: damaged; remove it, and the next pass takes up the results that "
                "are there"
            ) from error

    def make(self, readers: Readers) -> ClosedFolder | None:
        """Creates the state folder, and DIR for `readers` if needed. Returns how DIR was closed.

        The state names every data set, so only its owner may read it.
        """
        output, closed = self.path.parent, None
        with written_to(output):
            if not output.is_dir():
                make_folder(output)
                closed = close_with(output, None, readers.restrict)
            self.path.mkdir(0o700, exist_ok=True)
            status = self.path.lstat()
            if self.path.is_symlink() or status.st_uid != os.geteuid():
                raise InputError(
                    f"{self.path}: it must be a folder of the user who runs the passes"
                )
            OWNER_ONLY.restrict(self.path)
            sync(output)
        return closed

    @contextmanager
    def locked(self) -> Iterator[StoredState]:
        """Yields the current state while holding its lock. Changes need a call of `save`."""
        path = self.path / "state.lock"
        if (lock := _take(path, _LOCK_SECONDS)) is None:
            holder = holder_of(path)
            who = f"process {holder.process} on {holder.host}" if holder else "another pass"
            raise ResourceError(f"{path}: {who} does not let go of it; is it suspended?")
        with lock:
            self._state_lock = lock
            yield self.read()

    # The methods below need the state's lock, since testing a slot takes it for a moment.

    def save(self, state: StoredState) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "revision": state.revision,
            "data_sets": state.entries,
            "links_out": state.links_out,
            "closed": state.closed,
            "has_made_output": state.has_made_output,
        }
        self.replace(self._file, json.dumps(content, default=as_json))

    def replace(self, path: Path, text: str, readers: Readers = OPEN) -> None:
        """Writes a file atomically, unless another pass has taken over this one's locks."""
        if any(lock and lock.is_lost for lock in (self._state_lock, self._slot_lock)):
            raise ResourceError(
                f"{self.path}: this pass was silent for so long that another has taken over"
            )
        with written_to(path):
            write_durably(path, encoded(text), readers, path.with_name(".jfmerge-partial"))

    def take_slot(self, slots: int) -> None:
        """Takes the first free slot. If all are taken, `slot` stays None."""
        for slot in range(slots):
            if held := self._lock_slot(slot):
                self.slot, self._slot_lock = slot, held
                return

    def is_alive(self, slot: int) -> bool:
        """Returns whether a running pass holds the slot."""
        if slot == self.slot or not (held := self._lock_slot(slot)):
            return True
        held.close()
        return False

    def close(self) -> None:
        if self._slot_lock:
            self._slot_lock.close()
            self._slot_lock = None

    def _lock_slot(self, slot: int) -> Lock | None:
        return _take(self.path / f"pass-{slot}.lock")


def is_machine_fault(fault: str | None) -> bool:
    """Returns whether a fault code blames the machine and not the data, so that a retry may
    succeed.
    """
    return isinstance(error_of(fault, ""), ResourceError | UnwritableError)


def as_json(value: Any) -> Any:
    """Converts a record for `json.dumps`, to the form that `Entry.from_dict` reads."""
    if isinstance(value, Readers):
        return None if value.groups is None else [sorted(value.groups), sorted(value.users)]
    return _renamed(vars(value), _STORED_NAMES)


def _renamed(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items()}


def readers_from(ids: list[list[int]] | None) -> Readers:
    return OPEN if ids is None else Readers(*map(frozenset, ids))


def _within(path: Path, found: FoundDataSet) -> str:
    folder = found.location.path
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _take(path: Path, patience: float = 0.0) -> Lock | None:
    with written_to(path):
        return take_lock(path, patience)
