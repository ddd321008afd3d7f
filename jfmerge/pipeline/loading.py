"""`jfmerge.load`: finds which job's results a folder holds, or says why it holds none."""

import json
from contextlib import suppress
from pathlib import Path

from jfmerge.errors import InputError
from jfmerge.formats.files import blamed_on
from jfmerge.pipeline.output.names import PREVIOUS_SUMMARY, SUMMARY
from jfmerge.pipeline.output.record import JobRecord, read_record
from jfmerge.pipeline.result import (
    AnyResult,
    read_mask_result,
    read_result,
    read_search_result,
    read_summary_of,
)
from jfmerge.pipeline.summary import FORMAT_VERSION, Summary
from jfmerge.records.checks import check_format_version
from jfmerge.store.observations import is_store


def load_result(folder: Path, job: str | None) -> AnyResult:
    """Returns the result of the folder's last job, or that of `job`. Raises InputError."""
    with blamed_on(folder):
        if not folder.is_dir():
            found = "this is a file; give its folder" if folder.exists() else "no such folder"
            raise InputError(f"{folder}: {found}")
    latest, previous = (_summary_in(folder / name) for name in (SUMMARY, PREVIOUS_SUMMARY))
    finished = next((x for x in (latest, previous) if x and x["status"] == "ok"), None)
    if job is None:
        if problem := _problem_with_last_job(folder, latest):
            raise InputError(f"{folder}: {problem}{_earlier_results(finished)}")
    elif finished is None or finished["job"] != job:
        other = f", but those of job {finished['job']}" if finished else ""
        raise InputError(f"{folder}: it holds no results of job {job}{other}")
    assert finished is not None
    summary = read_summary_of(folder, job := finished["job"])
    if "data_sets" in summary:
        return read_result(folder, job)
    return (read_search_result if "data" in summary else read_mask_result)(folder, job)


def _summary_in(path: Path) -> Summary | None:
    """Returns the summary, or None if there is no such file."""
    with blamed_on(path):
        if not path.is_file():
            return None
        text = path.read_bytes()
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        summary = json.loads(text)
        check_format_version(path, summary["format_version"], FORMAT_VERSION)
        if {"jfmerge", "job", "status", "error"} <= summary.keys():
            return summary
    if path.name == SUMMARY:
        raise InputError(f"{path}: this is not the summary of a job, or it is damaged")
    return None


def _problem_with_last_job(folder: Path, summary: Summary | None) -> str | None:
    """Returns why the folder's last job has no results, or None if it has."""
    record: JobRecord | None = None
    # The results do not need the record, which may not have been copied with them.
    with suppress(InputError):
        record = read_record(folder)
    if record and record.state != "ok" and not (summary and summary["job"] == record.id):
        if not record.has_ended:
            return f"job {record.id} is still {record.state}; `jfmerge wait` waits for it"
        return _ended_text(record.id, record.state, record.error)
    if summary is not None:
        is_ok = summary["status"] == "ok"
        return None if is_ok else _ended_text(summary["job"], summary["status"], summary["error"])
    if is_store(folder):
        return "this is a store; give the folder of a job's results"
    with blamed_on(folder):
        below = next((path.parent for path in folder.glob(f"*/{SUMMARY}")), None)
    return f"it has no {SUMMARY}, so it is not a finished job's folder" + (
        f"; did you mean one below it, such as {below}?" if below else ""
    )


def _ended_text(job: str, state: str, error: str | None) -> str:
    return f"job {job} failed: {error}" if state == "failed" else f"job {job} was {state}"


def _earlier_results(summary: Summary | None) -> str:
    if summary is None:
        return ""
    return f". An earlier job's results are there; to load those, give job={summary['job']!r}"
