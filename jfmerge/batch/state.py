"""Tracks which data sets a pass has found, claimed and finished, in the state that passes share."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jfmerge.batch.file_cache import FileCache
from jfmerge.batch.finder import Finder, FoundDataSet
from jfmerge.batch.names import FolderNames, label_of, label_of_key
from jfmerge.batch.overview import Overview, row_of
from jfmerge.batch.permissions import ClosedFolder
from jfmerge.batch.results import (
    Occupant,
    check_results,
    files_kept,
    keep_folder,
    mark_report,
    occupant_of,
    outcome_of,
    record_in,
    restore,
)
from jfmerge.batch.review import Review, may_open, note_closed_files, open_results, readers_now
from jfmerge.batch.settings import BatchSettings
from jfmerge.batch.state_file import (
    PENDING,
    RUNNING,
    SETTLING,
    UNFINISHED,
    Claim,
    Entry,
    JobOutcome,
    StateFolder,
    StoredState,
)
from jfmerge.errors import InputError, ResourceError
from jfmerge.formats.files import written_to
from jfmerge.pipeline.output.names import LOG
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.store.permissions import OPEN, readers_of

Row = dict[str, Any]


@dataclass(frozen=True)
class ClaimedJob:
    """A data set that this pass has claimed, and must now run."""

    found: FoundDataSet
    output: Path
    earlier_job: JobRecord | None
    """The job on the same data that an earlier pass began but did not see to its end."""
    last_error: str | None
    is_first_in_log: bool


@dataclass(frozen=True)
class DueDataSet:
    """A data set that needs a job once its files have settled."""

    found: FoundDataSet
    settled_at: float
    may_crash: bool
    """Whether its last job may have killed a pass or a worker."""


class BatchState:
    """One pass's view of the shared state. Each change locks, reads and saves the state file.

    A pass calls `open` and `enter`, then `claim` and `end` for each data set, and last `close`.
    """

    def __init__(
        self, root: Path, output: Path, settings: BatchSettings, note: Callable[[str], None]
    ) -> None:
        self._root, self._output, self._settings, self._note = root, output, settings, note
        self._folder = StateFolder(output)
        self._taken = set[str]()
        self._made_closed: ClosedFolder | None = None
        self._first = self._folder.read()
        self._opened = self._revision = self._first.revision
        self.file_cache = FileCache(self._folder.path / "files.json")
        self.finder = Finder(root, output, settings, self.file_cache)
        self.finder.merged_earlier = {
            Path(key)
            for key, entry in self._first.entries.items()
            if "merged.mtz" in entry.outcome.files
        }
        self._review = Review(root, output, self.finder, note)
        self._overview = Overview(output, self._folder, self.finder.permissions.of_root(), note)

    @property
    def may_work(self) -> bool:
        """Whether the pass has a slot. Without one it only lists new data sets."""
        return self._folder.slot is not None

    def open(self) -> None:
        """Creates DIR and the state folder. Nothing is written before this."""
        self._made_closed = self._folder.make(readers_of([self._root], self._output))
        self.file_cache.writes_markers = True

    def enter(self, data_sets: Sequence[FoundDataSet], retry_failed: bool) -> list[DueDataSet]:
        """Records the data sets found. Returns those that need a job, in running order."""
        self._review.check_results(self._first)
        with self._editing() as state:
            if self._made_closed:
                state.closed, state.has_made_output = self._made_closed, True
            self._overview.adopt(state)
            self._review.close_earlier_results(state)
            self._free_claims(state)
            self._folder.take_slot(self._settings.max_passes)
            self._save_file_cache()
            names, due = FolderNames(self._root, self._output, state, data_sets), []
            for found in data_sets:
                if (entry := state.entries.get(found.key)) is None:
                    entry = state.entries[found.key] = Entry(name=names.take(found.location))
                entry.label = label_of(found.location, self._root)
                if entry.is_claimed or self._was_done_by_other_pass(entry):
                    entry.readers = self.finder.permissions.common([entry.readers, found.readers])
                    entry.listers = self.finder.permissions.common([entry.listers, found.listers])
                    continue
                self._review.present(entry, found, retry_failed)
                if entry.state == SETTLING and self._settled_at(entry, found) <= time.time():
                    entry.state = PENDING
                if entry.state in UNFINISHED and not entry.is_backing_off:
                    due.append(self._ranked(entry, found))
            preferred = {x.location.key for x in data_sets if not x.problem}
            passed_over = {path for x in data_sets for path in x.passed_over}
            for key in state.entries.keys() - {found.key for found in data_sets}:
                entry, path = state.entries[key], Path(key)
                entry.label = entry.label or label_of_key(path, self._root)
                is_file = entry.inputs == [path.name]
                gave_way = is_file and (path in passed_over or path.parent in preferred)
                self._review.absent(key, entry, gave_way)
            self._review.finish(state)
        return [each for _, each in sorted(due, key=lambda pair: pair[0])]

    def claim(self, found: FoundDataSet) -> ClaimedJob | Row | None:
        """Claims a data set for this pass.

        Returns the job to run, the row of a data set that cannot be run, or None if there is
        nothing to do.
        """
        # This avoids hashing the files of most data sets that another pass has finished.
        if found.key in self._taken:
            return None
        try:
            content_hash = "" if found.problem else found.content_hash(self.file_cache)
        except ResourceError as error:
            found, content_hash = replace(found, problem=str(error), fault=error.fault), ""
        with self._editing() as state:
            self._free_claims(state)
            self._taken = {
                key for key, each in state.entries.items() if self._was_done_by_other_pass(each)
            }
            if not self._can_claim(entry := state.entries[found.key]):
                return None
            entry.update_from(found)
            if found.problem:
                entry.refuse(found)
                mark_report(entry, self._output / entry.name, is_old=True)
                entry.revision = state.revision
                return row_of(found.key, entry)
            if entry.outcome.is_of(found, content_hash):
                results = check_results(folder := self._output / entry.name, entry.outcome)
                if results.is_complete:
                    entry.outcome.linked = found.linked
                    restore(entry, results, folder)
                    return None
            return (
                self._begin(entry, found, content_hash)
                if self._prepare_folder(state, entry, found)
                else None
            )

    def end(self, task: ClaimedJob, record: JobRecord, now: FoundDataSet | None) -> Row:
        """Records the end of a job and returns its row. `now` is the data set afterwards."""
        record, outcome = outcome_of(record, task.output, task.last_error)
        if kept := files_kept(task.output, record):
            names = ", ".join(f"{name} as {new}" for name, new in kept.items())
            self._note(f"{task.output}: the job kept {names}")
        with self._editing() as state:
            entry = state.entries[task.found.key]
            if record.state == "ok" and entry.claim:
                outcome.content_hash, outcome.linked = entry.claim.content_hash, task.found.linked
            entry.end(record, outcome, self._settings.retries)
            entry.revision = state.revision
            self._review.close_folder(entry)
            entry.closed_to &= task.found.readers
            if record.state == "ok" and entry.closed_to != OPEN:
                note_closed_files(entry, task.output, record, task.is_first_in_log)
            # If files changed during the job, it is unknown which version it read.
            if now is not None and entry.update_from(now):
                entry.outcome = JobOutcome()
            return row_of(task.found.key, entry)

    def reopen(self, data_sets: Sequence[FoundDataSet]) -> None:
        """Opens the results that the batch had closed, if their inputs have been opened since."""
        entries = self._folder.read().entries
        for found in (x for x in data_sets if x.key in entries and may_open(entries[x.key], x)):
            folder = self._output / entries[found.key].name
            if (readers := readers_now(found, self.finder, self._output)) is None:
                continue
            with self._editing() as state:
                if may_open(entry := state.entries[found.key], found):
                    entry.closed_to = found.readers
                    try:
                        open_results(entry, self._output / entry.name, readers)
                    except (OSError, InputError) as error:
                        why = getattr(error, "strerror", error)
                        self._note(f"{folder} could not be opened as its inputs have been: {why}")

    def note_earlier_job(self, task: ClaimedJob, record: JobRecord) -> None:
        """Records the fault of an earlier pass's job that left no result and is to be run again."""
        with self._editing() as state:
            entry = state.entries[task.found.key]
            entry.note_fault(record)
            if entry.claim:
                entry.claim.job_before = record.id

    def refresh(self) -> None:
        """Rewrites the page and the CSV if they are out of date."""
        if self._overview.is_due(self._revision):
            with self._folder.locked() as state:
                self._overview.write(state)

    def close(
        self, *, jobs_go_on: bool, why: str | None, undone: Sequence[FoundDataSet]
    ) -> StoredState:
        """Releases this pass's claims, writes the overview and returns the final state.

        With `jobs_go_on` the claims stay, so that a later pass can take up their jobs. `why` is the
        error that kept the pass from running the `undone` data sets.
        """
        with self._editing(last=True) as state:
            self._save_file_cache()
            for entry in state.entries.values():
                if self.may_work and entry.claim and entry.claim.slot == self._folder.slot:
                    entry.claim.slot = None
                    if not jobs_go_on:
                        entry.state, entry.claim = PENDING, None
            for entry in (state.entries[found.key] for found in undone if why):
                if entry.state in (SETTLING, PENDING, RUNNING) and not entry.is_claimed:
                    entry.state, entry.error = PENDING, why
            return state

    def leave_slot(self) -> None:
        self._folder.close()

    @contextmanager
    def _editing(self, last: bool = False) -> Iterator[StoredState]:
        with self._folder.locked() as state:
            state.revision = self._revision = state.revision + 1
            yield state
            self._folder.save(state)
            if last or self._overview.is_due(state.revision):
                self._overview.write(state)

    def _ranked(self, entry: Entry, found: FoundDataSet) -> tuple[float, DueDataSet]:
        """Returns a sort key. Jobs already on a cluster come first, and failed ones last."""
        is_on_cluster = entry.claim is not None and self._settings.placement.scheduler is not None
        may_crash = not is_on_cluster and bool(entry.claim or entry.harmful_since)
        turn = -1.0 if is_on_cluster else entry.tried if may_crash or entry.fault else 0.0
        return turn, DueDataSet(found, self._settled_at(entry, found), may_crash)

    def _prepare_folder(self, state: StoredState, entry: Entry, found: FoundDataSet) -> bool:
        """Makes sure that the job's folder holds nobody else's work. False if it must wait."""
        folder = self._output / entry.name
        match occupant_of(folder, entry, found):
            case Occupant.OTHER_JOB:
                entry.state, entry.error = PENDING, f"another job is writing to {folder}"
                return False
            case Occupant.OTHER_DATA:
                with written_to(folder):
                    kept = keep_folder(folder, state.names)
                self._note(f"{folder} held a run on other data, and is kept as {kept.name}")
            case Occupant.USER:
                entry.name = FolderNames(self._root, self._output, state).take(found.location)
                self._note(
                    f"{folder} is someone's own work and stays as it is; the batch's results "
                    f"now go to {self._output / entry.name}"
                )
        return True

    def _begin(self, entry: Entry, found: FoundDataSet, content_hash: str) -> ClaimedJob:
        output, claim = self._output / entry.name, entry.claim
        record, earlier_job = record_in(output), None
        before = record.id if record else None
        if claim and (claim.content_hash, claim.linked or "") == (content_hash, found.linked):
            is_new = record is not None and before != claim.job_before
            earlier_job = record if is_new and found.matches_job(record) else None
            before = claim.job_before
        slot = self._folder.slot
        entry.claim = Claim(
            slot=slot, content_hash=content_hash, linked=found.linked, job_before=before
        )
        entry.outcome, entry.own_job = JobOutcome(), record.id if record else entry.own_job
        entry.state, entry.tried, entry.refused = RUNNING, time.time(), None
        if entry.closed:
            entry.closed.since = 0
        return ClaimedJob(
            found, output, earlier_job, entry.error, not os.path.lexists(output / LOG)
        )

    def _settled_at(self, entry: Entry, found: FoundDataSet) -> float:
        # A file server whose clock is ahead must not hold a data set back for that long.
        written, arriving = min(found.changed, entry.seen), min(found.arriving, time.time())
        return max(written, arriving) + self._settings.settle

    def _free_claims(self, state: StoredState) -> None:
        """Makes the data sets of dead passes pending again."""
        claims = [(entry, entry.claim) for entry in state.entries.values() if entry.claim]
        slots = {claim.slot for _, claim in claims if claim.slot is not None}
        dead = {slot for slot in slots if not self._folder.is_alive(slot)}
        for entry, claim in claims:
            if claim.slot in dead:
                entry.state, claim.slot = PENDING, None

    def _was_done_by_other_pass(self, entry: Entry) -> bool:
        """Returns whether another pass has ended its job since this one began, and so
        knows better.
        """
        return entry.revision > self._opened

    def _can_claim(self, entry: Entry) -> bool:
        return (
            entry.state in UNFINISHED
            and not entry.is_claimed
            and not self._was_done_by_other_pass(entry)
        )

    def _save_file_cache(self) -> None:
        if (text := self.file_cache.changed_json()) is not None:
            self._folder.replace(self.file_cache.path, text)
