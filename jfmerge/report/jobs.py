"""Shows jobs and workers: as text, as HTML for the dashboard and Jupyter, and as a progress bar.

A job is given as `Job.status` returns it, and a worker as `Cluster.workers` lists it.
"""

import heapq
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from jfmerge.errors import JfmergeError
from jfmerge.records.checks import size_text
from jfmerge.records.path_names import distinct_ends
from jfmerge.report.job_rows import job_rows, look_of
from jfmerge.report.templating import render
from jfmerge.report.text import printable

Record = Mapping[str, Any]
MOST_ON_DASHBOARD = 25
"""How many queued jobs it lists, and how many that have ended."""

# These variables make rich draw even without a terminal.
_FORCE_TERMINAL = ("FORCE_COLOR", "TTY_COMPATIBLE")


def jobs_text(jobs: Sequence[Record]) -> str:
    """Returns the table that `jfmerge status` prints."""
    inputs = distinct_ends(job["inputs"][0] for job in jobs if job["inputs"])
    rows = []
    for row in job_rows(jobs, jobs):
        job = row.job
        cells = {
            "job": job["id"],
            "name": row.name,
            "state": job["state"],
            "verdict": ", ".join(word for word, _ in row.verdicts),
            "stage": job["stage"],
            "device": job["device"],
            "priority": str(job["priority"]),
            "submitted": f"{datetime.fromtimestamp(job['submitted']):%Y-%m-%d %H:%M:%S}",
            "seconds": job["started"] and f"{(job['ended'] or time.time()) - job['started']:.1f}",
            "user": job["user"],
            "input": job["inputs"] and inputs[job["inputs"][0]] + row.more_inputs,
            "folder": row.folder,
        }
        remark = job["error"] or (job["waiting"] and f"waiting: {job['waiting']}") or row.overtaken
        rows.append([*(cell or "-" for cell in cells.values()), remark])
    return _table([*cells, ""], rows) if jobs else "No jobs."


def results_text(jobs: Sequence[Record]) -> str:
    """Returns what `jfmerge status JOB` prints below its table: each result, and its files."""
    lines = []
    for row in job_rows(jobs, jobs):
        if row.outcome:
            lines += ["", f"{row.name}: {', '.join(row.figures) or 'ok'}"]
            lines += [f"  {line}" for line in (*row.sentences, *row.main_paths)]
    return "".join(f"\n{printable(line)}" for line in lines)


def workers_text(workers: Sequence[Record]) -> str:
    """Returns the table that `jfmerge status --workers` prints."""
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


def job_html(job: Record, note: str | None = None) -> str:
    """Returns one job's state and stages as an HTML fragment, with an optional note below."""
    return render("job.html", row=job_rows([job], [job])[0], note=note, now=time.time())


def cluster_html(
    address: str, link: str | None, jobs: Sequence[Record], workers: Sequence[Record]
) -> str:
    """Returns a cluster's workers and jobs as an HTML fragment, for Jupyter."""
    overview = _overview(jobs, workers, 10, details=True)
    return render("cluster.html", address=address, link=link, is_live=False, **overview)


def overview_html(jobs: Sequence[Record], workers: Sequence[Record], details: bool = True) -> str:
    """Returns the workers and jobs for the dashboard, whose page already has the style sheet.

    Without `details` it has no job's inputs, folder or outcome.
    """
    if not details:
        jobs = [{**job, "inputs": [], "output": None, "outcome": None} for job in jobs]
    return render(
        "overview.html", is_live=True, **_overview(jobs, workers, MOST_ON_DASHBOARD, details)
    )


def _overview(
    jobs: Sequence[Record], workers: Sequence[Record], most: int, details: bool
) -> dict[str, Any]:
    """Returns the variables of overview.html.

    It lists every running job, the next `most` in the queue and the last `most` that ended.
    """
    running = [job for job in jobs if job["state"] == "running"]
    queued = [job for job in jobs if job["state"] == "queued"]
    ended = [job for job in jobs if job["state"] not in ("running", "queued")]
    shown = [
        *running,
        *heapq.nsmallest(most, queued, key=lambda job: (-job["priority"], job["submitted"])),
        *heapq.nlargest(most, ended, key=lambda job: job["ended"] or job["submitted"]),
    ]
    memories = [
        {"worker": worker, "device": device, "memory": memory and memory | _memory_shares(memory)}
        for worker in workers
        # The memory is unknown until the worker's first heartbeat.
        for device, memory in (worker["memory"] or {worker["device"]: None}).items()
    ]
    waits = [
        {"worker": row["worker"]["address"], **wait}
        for row in memories
        if row["memory"]
        for wait in row["memory"]["waiting"]
    ]
    rows = job_rows(shown, jobs)
    return {
        "rows": rows,
        "details": details,
        "looks": Counter(look_of(job) for job in ended),
        "counts": Counter(job["state"] for job in jobs),
        "more_queued": max(len(queued) - most, 0),
        "more_ended": max(len(ended) - most, 0),
        "names": {row.job["id"]: row.name for row in rows},
        "memories": memories,
        "waits": sorted(waits, key=lambda wait: -wait["seconds"]),
        "now": time.time(),
    }


def _memory_shares(memory: Record) -> dict[str, int]:
    """Returns a worker's limit, and splits what its jobs do not hold into free and taken."""
    bound = min(memory["limit"] or memory["total"], memory["total"])
    rest = max(bound - memory["reserved"] - memory["resident"], 0)
    room = min(rest, max(memory["free"], 0))
    return {"bound": bound, "room": room, "others": rest - room}


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def watch(first: Record, changes: Iterator[Record]) -> None:
    """Shows a job's progress in a notebook or a terminal, and returns when `changes` ends."""
    if in_notebook():
        _NotebookView(first).follow(changes)
        return
    job = first
    with stage_bar() as show:
        for job in changes:
            show(job)
    print(jobs_text([job]))


def show_live(first: Record, changes: Iterator[Record]) -> None:
    """Shows a job in a notebook and returns at once. A thread keeps the view up to date."""
    view = _NotebookView(first)

    def follow() -> None:
        # The view shows the error. A traceback would appear in an unrelated cell.
        with suppress(Exception):
            view.follow(changes)

    threading.Thread(target=follow, name="jfmerge-view", daemon=True).start()


class _NotebookView:
    def __init__(self, job: Record) -> None:
        from IPython.display import DisplayHandle

        self._job = job
        self._handle: Any = DisplayHandle()
        self._handle.display(self._bundle(), raw=True)

    def follow(self, changes: Iterator[Record]) -> None:
        try:
            for job in changes:
                self._job = job
                self._handle.update(self._bundle(), raw=True)
        except BaseException as error:
            why = f": {error}" if isinstance(error, JfmergeError) else ""
            self._handle.update(self._bundle(f"No longer updated{why}"), raw=True)
            raise

    def _bundle(self, note: str | None = None) -> dict[str, str]:
        text = "\n".join(filter(None, [jobs_text([self._job]), note]))
        return {"text/html": job_html(self._job, note), "text/plain": text}


@contextmanager
def stage_bar() -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Shows a progress bar over a job's stages. Yields a function to call with each new record."""
    if not _has_display():
        yield lambda job: None
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        SpinnerColumn,
        TimeElapsedColumn,
    )

    console = Console(stderr=True)
    columns = (SpinnerColumn(), "{task.description:<14}", BarColumn(), MofNCompleteColumn())
    silent = not (console.is_terminal or console.is_jupyter)
    last_reason: str | None = None
    last_remark: str | None = None
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=silent
    ) as bar:
        task = bar.add_task("starting", total=None)

        def show(job: Mapping[str, Any]) -> None:
            nonlocal last_reason, last_remark
            stages, stage, waiting = job["stages"], job["stage"], job["waiting"]
            if waiting is not None and waiting != last_reason and not silent:
                console.print(f"Waiting: {waiting}", markup=False, highlight=False)
            if (remark := job.get("remark")) and remark != last_remark and not silent:
                console.print(f"Note: {remark}", markup=False, highlight=False)
            last_reason, last_remark = waiting, remark
            if stage is not None:
                name, done = stage.replace("_", " "), stages.index(stage)
                bar.update(task, description=name, completed=done, total=len(stages))

        yield show


def _has_display() -> bool:
    """Returns whether a bar could be seen. This avoids importing rich, which takes 50 ms, in
    scripts.
    """
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return (
        is_terminal
        or "IPython" in sys.modules
        or any(name in os.environ for name in _FORCE_TERMINAL)
    )
