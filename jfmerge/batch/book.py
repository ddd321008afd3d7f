"""A pass's dealings with the shared state: what it found, what it claims, and how that ended."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jfmerge.batch.contents import Contents
from jfmerge.batch.data_set import DataSet
from jfmerge.batch.entry import (
    FAILED,
    GONE,
    OK,
    PENDING,
    RETRY,
    RUNNING,
    SETTLING,
    UNFINISHED,
    Claim,
    Entry,
    Outcome,
)
from jfmerge.batch.names import new_name
from jfmerge.batch.overview import Overview, outcome_of, row_of
from jfmerge.batch.settings import BatchSettings
from jfmerge.batch.state import State, StateFolder
from jfmerge.errors import InputError
from jfmerge.job.output_folder import SUMMARY
from jfmerge.job.record import JobRecord, read_record

Row = dict[str, Any]


@dataclass(frozen=True)
class Task:
    found: DataSet
    output: Path
    left_behind: JobRecord | None
    """The job on these very data that a pass began before it was killed."""


@dataclass(frozen=True)
class Due:
    found: DataSet
    settled_at: float


class Book:
    def __init__(self, root: Path, output: Path, settings: BatchSettings) -> None:
        self._root, self._output, self._settings = root, output, settings
        self._folder = StateFolder(output)
        self._overview = Overview(output, self._folder)
        self._began, self._taken = time.time(), set[str]()
        self._opened = self._revision = self._folder.read().revision
        self.contents = Contents(self._folder.path / "files.json")

    @property
    def may_work(self) -> bool:
        return self._folder.slot is not None

    def enter(self, data_sets: Sequence[DataSet], retry_failed: bool) -> list[Due]:
        """Records what a walk found. Gives the data sets that need work, in the order for it."""
        with self._editing() as state:
            self._free_claims(state)
            self._folder.take_slot(self._settings.max_passes)
            self._keep_contents()
            taken = {entry.name.casefold() for entry in state.entries.values()}
            due, on_scheduler = [], self._settings.placement.scheduler is not None
            for found in data_sets:
                if (entry := state.entries.get(found.key)) is None:
                    name = new_name(found.place, self._root, self._output, taken)
                    entry = state.entries[found.key] = Entry(name=name)
                    taken.add(name.casefold())
                if _is_claimed(entry) or self._is_newer(entry):
                    continue
                self._review(entry, found, retry_failed)
                if entry.state in UNFINISHED:
                    # Jobs on their way come first; what went wrong must not hold up the rest.
                    left = 0 if entry.claim is None else -1 if on_scheduler else 1
                    due.append(((left, entry.failures), Due(found, self._settled_at(entry, found))))
            self._note_absence(state, {found.key for found in data_sets})
        return [each for _, each in sorted(due, key=lambda pair: pair[0])]

    def claim(self, found: DataSet) -> Task | Row | None:
        """A task to run, the row of a data set that cannot be run, or None if nothing is to do."""
        # Most that another pass has taken are known from the last look, without reading the files.
        if found.key in self._taken:
            return None
        essence = "" if found.problem else found.essence(self.contents)
        with self._editing() as state:
            self._free_claims(state)
            self._taken = {key for key, each in state.entries.items() if self._is_newer(each)}
            if not self._is_open(entry := state.entries[found.key]):
                return None
            entry.notice(found)
            output = self._output / entry.name
            if found.problem:
                entry.refuse(found.problem)
                entry.revision = state.revision
                return row_of(found.key, entry)
            if entry.outcome.essence == essence and _has_results(output):
                entry.reset(OK)
                return None
            record, left_behind = _record_in(output), None
            before = record.id if record else None
            if entry.claim and entry.claim.essence == essence:
                is_new = record is not None and before != entry.claim.job_before
                left_behind = record if is_new and found.is_work_of(record) else None
                before = entry.claim.job_before
            entry.claim = Claim(slot=self._folder.slot, essence=essence, job_before=before)
            entry.state, entry.outcome = RUNNING, Outcome()
            return Task(found, output, left_behind)

    def end(self, task: Task, record: JobRecord, now: DataSet | None) -> Row:
        """`now` is the data set as it is after the job."""
        with self._editing() as state:
            entry = state.entries[task.found.key]
            assert entry.claim is not None
            outcome = outcome_of(record, task.output, entry.claim.essence)
            entry.end(record, outcome, self._settings.retries)
            entry.revision = state.revision
            # Nobody knows what the job read of files that changed under it.
            if now is not None and entry.notice(now):
                entry.outcome = Outcome()
            return row_of(task.found.key, entry)

    def count_interruption(self, task: Task, record: JobRecord) -> Row | None:
        """Gives the row if that was the last try: a data set may be what kills the passes."""
        with self._editing() as state:
            entry = state.entries[task.found.key]
            if entry.claim and entry.failures < self._settings.retries:
                entry.failures, entry.claim.job_before = entry.failures + 1, record.id
                return None
        return self.end(task, record, None)

    def refresh(self) -> None:
        if self._overview.is_due(self._revision):
            with self._folder.locked() as state:
                self._overview.write(state)

    def close(self, *, jobs_go_on: bool, why: str | None, undone: Sequence[DataSet]) -> State:
        """`why` is what kept the pass from the `undone` data sets."""
        try:
            with self._editing(last=True) as state:
                self._keep_contents()
                for entry in state.entries.values():
                    if self.may_work and entry.claim and entry.claim.slot == self._folder.slot:
                        entry.claim.slot = None
                        if not jobs_go_on:
                            entry.state, entry.claim = PENDING, None
                for entry in (state.entries[found.key] for found in undone if why):
                    if entry.state in (SETTLING, PENDING, RUNNING) and not _is_claimed(entry):
                        entry.state, entry.error = PENDING, why
                return state
        finally:
            self._folder.close()

    @contextmanager
    def _editing(self, last: bool = False) -> Iterator[State]:
        with self._folder.locked() as state:
            state.revision = self._revision = state.revision + 1
            yield state
            self._folder.save(state)
            if last or self._overview.is_due(state.revision):
                self._overview.write(state)

    def _review(self, entry: Entry, found: DataSet, retry_failed: bool) -> None:
        entry.notice(found)
        is_lost = entry.state == OK and not _has_results(self._output / entry.name)
        if is_lost or (retry_failed and entry.state in (FAILED, RETRY)):
            entry.reset(PENDING)
        if entry.state == SETTLING and self._settled_at(entry, found) <= time.time():
            entry.state = PENDING

    def _settled_at(self, entry: Entry, found: DataSet) -> float:
        # A file server whose clock is ahead must not hold a data set back for that long.
        written, arriving = min(found.changed, entry.seen), min(found.arriving, time.time())
        return max(written, arriving) + self._settings.settle

    def _note_absence(self, state: State, present: set[str]) -> None:
        """Results outlive their inputs, and a name is never given twice."""
        for key, entry in state.entries.items():
            if key in present or not Path(key).is_relative_to(self._root):
                continue
            if entry.state != OK and entry.seen < self._began and not _is_claimed(entry):
                entry.reset(GONE)

    def _free_claims(self, state: State) -> None:
        claims = [(entry, entry.claim) for entry in state.entries.values() if entry.claim]
        slots = {claim.slot for _, claim in claims if claim.slot is not None}
        dead = {slot for slot in slots if not self._folder.is_alive(slot)}
        for entry, claim in claims:
            if claim.slot in dead:
                entry.state, claim.slot = PENDING, None

    def _is_newer(self, entry: Entry) -> bool:
        """Then another pass has dealt with it, with files and settings at least as fresh."""
        return entry.revision > self._opened

    def _is_open(self, entry: Entry) -> bool:
        return entry.state in UNFINISHED and not _is_claimed(entry) and not self._is_newer(entry)

    def _keep_contents(self) -> None:
        if (text := self.contents.news()) is not None:
            self._folder.replace(self.contents.path, text)


def _has_results(folder: Path) -> bool:
    return all((folder / name).exists() for name in (SUMMARY, "merged.mtz"))


def _is_claimed(entry: Entry) -> bool:
    return entry.claim is not None and entry.claim.slot is not None


def _record_in(folder: Path) -> JobRecord | None:
    with suppress(InputError):
        return read_record(folder)
    return None
