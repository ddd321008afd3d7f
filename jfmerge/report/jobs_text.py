"""Jobs and workers as plain text."""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jfmerge.records.checks import size_text

Record = Mapping[str, Any]


def jobs_text(jobs: Sequence[Record]) -> str:
    rows = [
        [
            job["id"],
            job["name"],
            job["state"],
            job["stage"] or "-",
            job["device"] or "-",
            str(job["priority"]),
            f"{datetime.fromtimestamp(job['submitted']):%Y-%m-%d %H:%M:%S}",
            f"{(job['ended'] or time.time()) - job['started']:.1f}" if job["started"] else "-",
            job["user"] or "-",
            job["error"] or (f"waiting: {job['waiting']}" if job["waiting"] else ""),
        ]
        for job in jobs
    ]
    headings = [
        "job",
        "name",
        "state",
        "stage",
        "device",
        "priority",
        "submitted",
        "seconds",
        "user",
        "",
    ]
    return _table(headings, rows) if jobs else "No jobs."


def workers_text(workers: Sequence[Record]) -> str:
    rows = []
    for worker in workers:
        memory = worker["memory"].get(worker["device"])
        sizes = [memory and memory[key] for key in ("reserved", "resident", "free", "limit")]
        waits = (
            [f"{w['job']} waits for {w['waits_for']}" for w in memory["waiting"]] if memory else []
        )
        rows.append(
            [
                *(worker[key] for key in ("address", "host", "device")),
                f"{len(worker['jobs'])} of {worker['slots']}",
                *("-" if size is None else size_text(size) for size in sizes),
                "; ".join(dict.fromkeys(waits)),
            ]
        )
    headings = ["worker", "host", "device", "jobs", "reserved", "resident", "free", "limit", ""]
    return _table(headings, rows) if workers else "No workers."


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    # A name with a line break or an escape sequence must not act on the terminal.
    lines = [
        [cell if cell.isprintable() else ascii(cell) for cell in row] for row in [headings, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
