"""The rows of the page and the CSV, and keeping both files up to date."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jfmerge.batch.entry import OK, Entry, Outcome
from jfmerge.batch.state import State, StateFolder
from jfmerge.job.output_folder import SUMMARY
from jfmerge.job.record import JobRecord
from jfmerge.report.batch_columns import COLUMNS, CSV, FILES, FILES_OF_A_FAILURE, PAGE, figures_of
from jfmerge.report.batch_csv import batch_csv
from jfmerge.report.batch_page import batch_page

# With thousands of rows the page takes a second, and must not become the pass's main work.
_REST_PER_WORK = 10


def outcome_of(record: JobRecord, folder: Path, essence: str) -> Outcome:
    ended = record.ended or time.time()
    outcome = Outcome(job=record.id, ended=ended)
    if record.started and record.ended:
        outcome.seconds = record.ended - record.started
    names = FILES if record.state == "ok" else FILES_OF_A_FAILURE
    with suppress(OSError, ValueError):
        outcome.files = [name for name in names if (folder / name).is_file()]
        if record.state == "ok":
            outcome.essence = essence
            outcome.figures = figures_of(json.loads((folder / SUMMARY).read_bytes()))
    return outcome


def row_of(folder: str, entry: Entry) -> dict[str, Any]:
    """Figures are shown only while they are those of the files and settings as they are."""
    outcome = entry.outcome
    values = (outcome.figures if entry.state == OK else {}) | {
        "name": entry.name,
        "state": entry.state,
        "fault": entry.fault,
        "error": entry.error,
        "failures": entry.failures,
        "job": outcome.job,
        "ended": outcome.ended,
        "seconds": outcome.seconds,
        "files": outcome.files,
        "folder": folder,
        "inputs": entry.inputs,
        "passed_over": entry.passed_over,
    }
    return {column.key: values.get(column.key) for column in COLUMNS}


def rows_of(state: State) -> Iterator[dict[str, Any]]:
    for folder, entry in sorted(state.entries.items(), key=lambda item: item[1].name):
        yield row_of(folder, entry)


class Overview:
    def __init__(self, output: Path, folder: StateFolder) -> None:
        self._output, self._folder = output, folder
        self._shown, self._rest_until = -1, 0.0

    def is_due(self, revision: int) -> bool:
        return revision > self._shown and time.monotonic() >= self._rest_until

    def write(self, state: State) -> None:
        """For the holder of the state's lock, so that an older page never replaces a newer."""
        start, rows = time.monotonic(), list(rows_of(state))
        self._folder.replace(self._output / CSV, batch_csv(rows))
        self._folder.replace(self._output / PAGE, batch_page(self._output.name, rows))
        now = time.monotonic()
        self._shown, self._rest_until = state.revision, now + _REST_PER_WORK * (now - start)
