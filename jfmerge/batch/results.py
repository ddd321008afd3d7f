"""A data set's folder of results: whose work it holds, and whether it is intact."""

import json
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from jfmerge.batch.file_cache import hash_of
from jfmerge.batch.finder import FoundDataSet
from jfmerge.batch.permissions import last_change
from jfmerge.batch.state_file import OK, Entry, JobOutcome
from jfmerge.errors import InputError, JfmergeError, ResourceError
from jfmerge.pipeline.output.folder import hold
from jfmerge.pipeline.output.manifest import read_manifest, results_in, writer_of
from jfmerge.pipeline.output.names import CACHE, LOCK, LOG, MANIFEST, RECORD, REPORT, STORE, SUMMARY
from jfmerge.pipeline.output.old_report import REFUSED, is_refused, rewrite_report
from jfmerge.pipeline.output.record import JobRecord, as_utf8, read_record
from jfmerge.pipeline.output.record_file import own_record
from jfmerge.report.batch import figures_of
from jfmerge.report.listing import in_order_of_use
from jfmerge.report.space_groups import possible_groups
from jfmerge.store.files import bytes_of, input_stamp, move_to_free_name


@dataclass(frozen=True)
class CheckedResults:
    """What `check_results` found in a folder."""

    job: str | None
    has_merge: bool = False
    """Whether the merged files and the summary are as the job wrote them."""
    is_complete: bool = False
    """Whether all other files are intact too. The store may be deleted, and text edited."""
    files: list[str] = field(default_factory=list)
    stamp: str = ""


def check_results(folder: Path, outcome: JobOutcome) -> CheckedResults:
    """Checks a folder against the outcome of its job. If no stamp has changed, it opens no file."""
    job, files = outcome.job, outcome.checked
    if (now := _stamp(folder, files)) == outcome.stamp:
        return CheckedResults(job, True, True, files, now)
    results = None
    with suppress(JfmergeError):
        results = results_in(folder)
    if results is None or results.job != job:
        return CheckedResults(job)
    if "merged.mtz" not in results.files and results.kind not in ("mr", "refine"):
        return CheckedResults(job)
    if not files:
        # What was removed before the first check, to save room, is not made again.
        names = [x for x in results.files if x not in results.missing or _is_essential(x)]
        return check_results(folder, replace(outcome, checked=[x for x in names if x != STORE]))
    lost = {
        name
        for name in files
        if name in results.missing
        or (name in results.changed and (name.endswith(".mtz") or name == SUMMARY))
        or input_stamp(folder / name)[0] == 0
    }
    return CheckedResults(job, not any(map(_is_essential, lost)), not lost, files, now)


def restore(entry: Entry, results: CheckedResults, folder: Path) -> None:
    """Sets the entry to `ok` with the results that were found."""
    entry.reset(OK)
    outcome = entry.outcome
    if results.stamp != outcome.stamp:
        mark_report(entry, folder, is_old=False)
    # Earlier versions kept fewer figures, and linked fewer files.
    is_outdated = "other_space_groups" not in outcome.figures
    if is_outdated and (summary := _summary(folder, outcome.job)):
        outcome.figures = outcome.figures | {"other_space_groups": possible_groups(summary)[1:]}
    if is_outdated or results.stamp != outcome.stamp or not outcome.files:
        outcome.files = _linked(folder, results.files)
    outcome.checked, outcome.stamp = results.files, results.stamp if results.is_complete else ""


def mark_report(entry: Entry, folder: Path, *, is_old: bool) -> None:
    """Adds the notice that a pass has refused the data set to its report, or takes it off again.

    The report stays as it is if someone else wrote or changed it, or if a job holds the folder.
    """
    path, job = folder / REPORT, entry.outcome.job
    with suppress(OSError, JfmergeError):
        if folder.is_symlink() or (page := bytes_of(path)) is None or is_refused(page) == is_old:
            return
        with hold(folder / LOCK, folder):
            if (writer := writer_of(path, read_manifest(folder))) and writer.job == job:
                was_closed = entry.closed_files.get(REPORT, 0) == last_change(path)
                rewrite_report(path, REFUSED if is_old else None, folder / ".jfmerge-partial")
                if was_closed:
                    entry.closed_files[REPORT] = last_change(path) or 0


def outcome_of(
    record: JobRecord, folder: Path, last_error: str | None = None
) -> tuple[JobRecord, JobOutcome]:
    """Returns an ended job's record and outcome. Unreadable results count as a failure."""
    outcome = JobOutcome(job=record.id, ended=record.ended or time.time())
    if record.started and record.ended:
        outcome.seconds = record.ended - record.started
    if record.state == "ok":
        results, summary = check_results(folder, outcome), _summary(folder, record.id)
        if results.is_complete and summary:
            outcome.checked, outcome.stamp = results.files, results.stamp
            outcome.figures = figures_of(summary)
        else:
            record = record.failed_with(_why_unread(folder, last_error))
    outcome.files = _linked(folder, outcome.checked)
    return record, outcome


def files_kept(folder: Path, record: JobRecord) -> dict[str, str]:
    """Returns the new, numbered name of each file that the job moved out of its way."""
    return dict(_summary(folder, record.id).get("kept") or {})


def record_in(folder: Path) -> JobRecord | None:
    """Returns the record of the folder's latest job, or None if it has no readable one."""
    with suppress(InputError):
        return read_record(folder)
    return None


def owning_record(folder: Path) -> JobRecord | None:
    """Returns the record of the job that the folder belongs to.

    That is the latest job, unless that was a user's run which failed. Then it is the job that wrote
    the results.
    """
    record = record_in(folder)
    if record is None or record.batch or record.state == "ok" or not record.has_ended:
        return record
    with suppress(OSError, TypeError):
        if earlier := own_record(folder / CACHE / RECORD):
            return JobRecord.from_dict(earlier)
    return None


def _why_unread(folder: Path, last_error: str | None) -> JfmergeError:
    """Returns the error for results that cannot be read.

    Results that vanish once may have been deleted by chance, so the job is retried. Otherwise
    another job would do no better.
    """
    advice = "then give --retry-failed"
    for name in (SUMMARY, MANIFEST, "merged.mtz"):
        try:
            os.close(os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK))
        except PermissionError:
            return InputError(
                f"{folder}: the job has ended, but the user who runs the passes has no permission "
                f"to read its {name}; run passes and workers as one user, or open the data to a "
                f"group that both are in, {advice}"
            )
        except OSError:
            continue
    if last_error != (gone := f"{folder}: the job's results have gone, or cannot be read here"):
        return ResourceError(gone)
    return InputError(f"{gone}, for the second time; see that the workers share DIR, {advice}")


def _summary(folder: Path, job: str | None) -> dict[str, Any]:
    """Returns the folder's summary if it is that of this job, and else {}."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (summary := json.loads(bytes_of(folder / SUMMARY) or b""))["job"] == job:
            return summary
    return {}


def _linked(folder: Path, results: Sequence[str]) -> list[str]:
    """Returns those of a job's results that are there, with its summary and its log."""
    return [x for x in in_order_of_use([*results, SUMMARY, LOG]) if input_stamp(folder / x)[0]]


def _is_essential(name: str) -> bool:
    return name == SUMMARY or fnmatchcase(name, "merged*.mtz")


def _stamp(folder: Path, files: Sequence[str]) -> str:
    return hash_of([input_stamp(f"{folder}/{name}") for name in files])


class Occupant(Enum):
    """Whose work a data set's folder of results holds."""

    BATCH = auto()
    """The data set's own jobs, or no job."""
    USER = auto()
    """A user's own run of these data, or something that is not a folder."""
    OTHER_DATA = auto()
    """A user's finished run of other data."""
    OTHER_JOB = auto()
    """A user's job on other data that has not ended."""


def occupant_of(folder: Path, entry: Entry, found: FoundDataSet) -> Occupant:
    """Returns whose work the folder holds."""
    if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
        return Occupant.USER
    results = None
    with suppress(InputError):
        results = results_in(folder)
    if record := owning_record(folder):
        # The first release did not name the data folder in a job's record.
        is_claims = entry.claim and entry.claim.linked is None and found.matches_job(record)
        if record.batch == as_utf8(found.key) or record.id == entry.own_job or is_claims:
            return Occupant.BATCH
    elif results is None or results.job == entry.own_job:
        return Occupant.BATCH
    inputs = [Path(name) for job in (record, results) if job for name in job.inputs]
    if not inputs or any(_is_of(path, found, folder) for path in inputs):
        return Occupant.USER
    return Occupant.OTHER_JOB if record and not record.has_ended else Occupant.OTHER_DATA


def keep_folder(folder: Path, taken: Collection[str]) -> Path:
    """Renames the folder to NAME.1, or the next number that is free, and returns the new path."""
    number = 0
    while True:
        kept = folder.with_name(f"{folder.name}.{(number := number + 1)}")
        if kept.name.casefold() not in taken:
            with suppress(FileExistsError):
                move_to_free_name(folder, kept)
                return kept


def _is_of(path: Path, found: FoundDataSet, folder: Path) -> bool:
    """Returns whether the path is one of the data set's files, or one of its results."""
    real = Path(os.path.realpath(path))
    is_input = any(str(real) == os.path.realpath(own) for own in found.inputs)
    return is_input or real.parent == found.location.path or real.is_relative_to(folder)
