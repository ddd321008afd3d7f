"""Jobs and workers as pieces of HTML, for the dashboard and for Jupyter."""

import heapq
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from jfmerge.report.templating import render

Record = Mapping[str, Any]


def job_html(job: Record, note: str | None = None) -> str:
    return render("job.html", job=job, note=note, now=time.time())


def cluster_html(
    address: str, link: str | None, jobs: Sequence[Record], workers: Sequence[Record]
) -> str:
    return render("cluster.html", address=address, link=link, **_overview(jobs, workers, 10))


def overview_html(jobs: Sequence[Record], workers: Sequence[Record]) -> str:
    """Without the style, which the page that it refreshes has already."""
    return render("overview.html", **_overview(jobs, workers, 25))


def _overview(jobs: Sequence[Record], workers: Sequence[Record], most: int) -> dict[str, Any]:
    """Every running job, the next `most` of the queue and the last `most` that ended."""
    running = [job for job in jobs if job["state"] == "running"]
    queued = [job for job in jobs if job["state"] == "queued"]
    ended = [job for job in jobs if job["state"] not in ("running", "queued")]
    shown = [
        *running,
        *heapq.nsmallest(most, queued, key=lambda job: (-job["priority"], job["submitted"])),
        *heapq.nlargest(most, ended, key=lambda job: job["ended"] or job["submitted"]),
    ]
    memories = [
        {"worker": worker, "device": device, "memory": memory and memory | _shares(memory)}
        for worker in workers
        # It is unknown until the worker's first heartbeat.
        for device, memory in (worker["memory"] or {worker["device"]: None}).items()
    ]
    waits = [
        {"worker": row["worker"]["address"], **wait}
        for row in memories
        if row["memory"]
        for wait in row["memory"]["waiting"]
    ]
    return {
        "jobs": shown,
        "counts": Counter(job["state"] for job in jobs),
        "more_queued": max(len(queued) - most, 0),
        "more_ended": max(len(ended) - most, 0),
        "names": {job["id"]: job["name"] for job in running},
        "memories": memories,
        "waits": sorted(waits, key=lambda wait: -wait["seconds"]),
        "now": time.time(),
    }


def _shares(memory: Record) -> dict[str, int]:
    """What the worker may hand out, and how the part that its jobs do not hold is divided."""
    bound = min(memory["limit"] or memory["total"], memory["total"])
    rest = max(bound - memory["reserved"] - memory["resident"], 0)
    room = min(rest, max(memory["free"], 0))
    return {"bound": bound, "room": room, "others": rest - room}
