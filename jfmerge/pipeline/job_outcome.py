"""What came of a job that has succeeded, for the lists of jobs. It is no part of job.json."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jfmerge.errors import JfmergeError
from jfmerge.pipeline.output.manifest import last_results_job, results_in
from jfmerge.pipeline.output.names import LOG, STORE, SUMMARY
from jfmerge.pipeline.output.record import JobRecord, as_utf8
from jfmerge.pipeline.summary import Summary
from jfmerge.report.batch import figures_of
from jfmerge.report.listing import in_order_of_use
from jfmerge.report.notes import warnings_of
from jfmerge.store.files import bytes_of

_FIGURES = (
    *("verdict", "verdict_sentence", "space_group", "other_space_groups", "d_min"),
    *("search", "search_reason", "r_free", "fit", "blob_score"),
)


@dataclass(frozen=True, kw_only=True)
class RecordWithOutcome(JobRecord):
    outcome: dict[str, Any]
    """docs/jobs.md explains its keys."""


def record_from(content: dict[str, Any]) -> JobRecord:
    """Returns the record of which `as_dict` gave this content."""
    return (RecordWithOutcome if content.get("outcome") else JobRecord).from_dict(content)


def with_outcome(
    record: JobRecord, folder: Path | None, summary: Summary | None = None
) -> JobRecord:
    """Returns the record with its outcome, from the job's folder or else from `summary`.

    It stays as it is unless the job has succeeded and its results can be read.
    """
    if record.state != "ok":
        return record
    # Anyone may have edited the folder, and that must not keep a job from ending.
    with suppress(JfmergeError, OSError, ValueError, LookupError, TypeError, AttributeError):
        files: list[str] = []
        if folder is not None:
            summary, results = json.loads(bytes_of(folder / SUMMARY) or b""), results_in(folder)
            if results is None or results.job != record.id:
                return record
            files = in_order_of_use({*results.files, LOG} - results.missing - {STORE})
        if summary is not None:
            figures = figures_of(summary)
            codes = list(dict.fromkeys(each["code"] for each in warnings_of(summary)))
            outcome = {key: figures.get(key) for key in _FIGURES}
            outcome |= {"warnings": codes, "files": files}
            # It may have been moved since the job ran.
            outcome["folder"] = folder and as_utf8(str(folder.resolve()))
            return RecordWithOutcome.from_dict(vars(record) | {"outcome": outcome})
    return record


def with_later_job(job: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a job's record with `later_job`: the job whose results its folder holds by now."""
    folder = (job.get("outcome") or {}).get("folder")
    last = last_results_job(Path(folder)) if folder else None
    return {**job, "later_job": None if last == job["id"] else last}
