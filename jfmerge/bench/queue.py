"""Times whole jobs on a warm local cluster, both one at a time and with many queued."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from jfmerge.cluster.client import Cluster, open_cluster, task_times
from jfmerge.errors import error_of
from jfmerge.pipeline.settings import make_settings
from jfmerge.report.text import table_text

Record = Mapping[str, Any]
Spans = dict[str, tuple[float, float]]
"""The start and the end of each part of a job, in seconds from the call of `submit`."""


class _Batch(NamedTuple):
    """Jobs that were submitted together."""

    seconds: float
    records: list[Record]
    spans: list[Spans]
    cpu_seconds: dict[str, float]
    """What the scheduler and each kind of worker spent on one job."""


def measure_queue(
    inputs: Sequence[Path], scratch: Path, repeats: int, jobs: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the latency of single jobs, and the time for `jobs` that are queued at once.

    Every job has a new folder in `scratch`, so none resumes from an earlier one.
    """
    with open_cluster(make_settings(options).placement) as cluster:
        first = _batch(cluster, inputs, scratch, 1)
        workers = cluster.workers()
        slots = sum(worker["slots"] for worker in workers)
        # Each worker imports the modules of a stage when it first runs one.
        _batch(cluster, inputs, scratch, min(slots, jobs))
        alone = [_batch(cluster, inputs, scratch, 1) for _ in range(repeats)]
        queued = _batch(cluster, inputs, scratch, jobs)
    return {
        "device": queued.records[0]["device"],
        "workers": len(workers),
        "jobs_at_once": slots,
        "first_job_seconds": first.seconds,
        "alone_seconds": [each.seconds for each in alone],
        "alone_stages": _stage_medians([each.records[0] for each in alone]),
        "alone_tasks": _span_medians([each.spans[0] for each in alone]),
        "jobs": jobs,
        "queue_seconds": queued.seconds,
        "queue_stages": _stage_medians(queued.records),
        "queue_tasks": _span_medians(queued.spans),
        "queue_cpu_seconds": queued.cpu_seconds,
    }


def queue_text(found: Mapping[str, Any]) -> str:
    def row(name: str, *seconds: float) -> list[str]:
        return [name, *(f"{1000 * each:.0f}" for each in seconds)]

    stages = [
        row(name, s, found["queue_stages"][name]) for name, s in found["alone_stages"].items()
    ]
    tasks = [
        row(name, own["start"], own["end"], own["seconds"], found["queue_tasks"][name]["seconds"])
        for name, own in found["alone_tasks"].items()
    ]
    spent = (f"{who} {1000 * each:.0f} ms" for who, each in found["queue_cpu_seconds"].items())
    latencies = found["alone_seconds"]
    return "\n".join(
        [
            f"{found['device']} workers: {found['workers']}, jobs at once: {found['jobs_at_once']}",
            table_text(["task", "from ms", "to", "alone", "in the queue"], tasks, labelled=True),
            table_text(["stage", "median ms alone", "in the queue"], stages, labelled=True),
            f"CPU time for each queued job: {', '.join(spent)}",
            f"One job, from submit to its end: {median(latencies):.2f} s ({min(latencies):.2f} to "
            f"{max(latencies):.2f}); the first took {found['first_job_seconds']:.2f} s",
            f"{found['jobs']} queued jobs: {found['queue_seconds']:.2f} s, or "
            f"{found['jobs'] / found['queue_seconds']:.2f} a second",
        ]
    )


def _batch(cluster: Cluster, inputs: Sequence[Path], scratch: Path, count: int) -> _Batch:
    """Runs `count` jobs, and times them until the last has ended."""
    folder, before, jobs, calls = scratch / "jobs", _cpu_seconds(cluster), [], []
    with task_times(cluster) as tasks:
        for number in range(count):
            start = time.time()
            jobs.append(cluster.submit(list(inputs), folder / str(number)))
            calls.append((start, time.time()))
        records: list[Record] = [job.wait() for job in jobs]
        seconds = time.time() - calls[0][0]
    spent = {who: (each - before[who]) / count for who, each in _cpu_seconds(cluster).items()}
    spans = []
    for record, (start, end) in zip(records, calls, strict=True):
        if record["state"] != "ok":
            raise error_of(record["fault"], record["error"])
        own = {"submit": (0.0, end - start)}
        for key, first, last in tasks:
            # The tasks of several inputs have one name, and so one span.
            if record["id"] in key:
                name = key.partition("-")[0]
                earlier = own.get(name, (first - start, last - start))
                own[name] = min(earlier[0], first - start), max(earlier[1], last - start)
        spans.append(own)
    shutil.rmtree(folder)
    return _Batch(seconds, records, spans, spent)


def _cpu_seconds(cluster: Cluster) -> dict[str, float]:
    """Returns the CPU time so far of this process, which has the scheduler, and of the workers."""
    processes = [("scheduler and client", os.getpid())]
    processes += [(f"{each['device'].upper()} workers", each["pid"]) for each in cluster.workers()]
    seconds: dict[str, float] = defaultdict(float)
    for who, pid in processes:
        seconds[who] += sum(psutil.Process(pid).cpu_times()[:2])
    return seconds


def _span_medians(jobs: Sequence[Spans]) -> dict[str, dict[str, float]]:
    return {
        name: {
            "start": median(job[name][0] for job in jobs),
            "end": median(job[name][1] for job in jobs),
            "seconds": median(job[name][1] - job[name][0] for job in jobs),
        }
        for name in jobs[0]
    }


def _stage_medians(records: Sequence[Record]) -> dict[str, float]:
    runs = []
    for record in records:
        whole, stages = record["ended"] - record["started"], record["seconds"]
        runs.append(stages | {"outside stages": whole - sum(stages.values()), "total": whole})
    return {name: median(run[name] for run in runs) for name in runs[0]}
