"""The commands for jobs on a cluster: `submit`, `status`, `wait`, `cancel` and `logs`."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import jfmerge
from jfmerge.cli.commands import Argument, Option
from jfmerge.cli.options import (
    AsJson,
    Tls,
    flag,
    frame_flags,
    merge_flags,
    model_flags,
    placement_flags,
    require_output,
    takes,
)
from jfmerge.errors import InputError, ResourceError, error_of

if TYPE_CHECKING:
    from jfmerge.pipeline.folder_job import FollowedJob

_HELP = "A job's id, or its folder of results."
Names = Annotated[list[str], Argument(metavar="JOB...", help=_HELP)]
Scheduler = Annotated[str | None, flag("The cluster. Default $JFMERGE_SCHEDULER.", "ADDRESS")]


@takes(merge_flags, model_flags, frame_flags, placement_flags, without=("workers",))
def submit(inputs: list[Path], output: Path | None, **options: Any) -> None:
    """Submit a job to a cluster, print its id and return. It takes the options of `run`."""
    from jfmerge.pipeline.request import make_request

    require_output(inputs, output)
    placement = make_request(inputs, output, options).settings.placement
    with jfmerge.connect(_required(placement.scheduler), placement.tls) as cluster:
        print(cluster.submit(inputs, output, **options | {"scheduler": None}).id)


def status(
    names: Annotated[list[str] | None, Argument(metavar="[JOB...]", help=_HELP)] = None,
    scheduler: Scheduler = None,
    tls: Tls = None,
    workers: Annotated[
        bool, Option("--workers", help="Show the workers and their memory instead.")
    ] = False,
    dashboard: Annotated[
        bool,
        Option("--dashboard", help="Print a link that admits its holder to the dashboard."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the named jobs with their results, or list all that a cluster knows."""
    from jfmerge.pipeline.job_outcome import with_later_job
    from jfmerge.report.jobs import jobs_text, results_text, workers_text

    if dashboard:
        from jfmerge.cluster.client import dashboard_link

        if names or workers or as_json:
            raise InputError("--dashboard prints only a link: give no job, --workers or --json")
        with jfmerge.connect(_required(scheduler), tls) as cluster:
            print(dashboard_link(cluster))
        return
    if names and not workers:
        with _jobs(names, scheduler, tls) as jobs:
            found = [job.status() for job in jobs]
    else:
        with jfmerge.connect(_required(scheduler), tls) as cluster:
            found = cluster.workers() if workers else cluster.jobs()
    if as_json:
        print(json.dumps(found, indent=2))
    elif workers:
        print(workers_text(found))
    else:
        found = list(map(with_later_job, found))
        print(jobs_text(found) + (results_text(found) if names else ""))


def wait(
    names: Names,
    scheduler: Scheduler = None,
    tls: Tls = None,
    timeout: Annotated[
        float | None, flag("Give up after this time, with exit code 3.", "SECONDS")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until jobs have ended. The exit code is that of the first that did not succeed."""
    start = time.monotonic()
    with _jobs(names, scheduler, tls) as jobs:
        try:
            records = [
                job.wait(None if timeout is None else timeout - (time.monotonic() - start))
                for job in jobs
            ]
        except TimeoutError as error:
            raise ResourceError(f"{error} after {timeout:g} s") from error
    _print_jobs(records, as_json)
    for record in records:
        if record["state"] != "ok":
            raise error_of(record["fault"], f"job {record['id']}: {record['error']}")


def cancel(
    names: Names, scheduler: Scheduler = None, tls: Tls = None, as_json: AsJson = False
) -> None:
    """Stop jobs and free their memory. Finished stages and earlier results stay."""
    with _jobs(names, scheduler, tls) as jobs:
        # Queued jobs are cancelled first, or they would start as the running ones stop.
        order = sorted(jobs, key=lambda job: job.status()["state"] != "queued")
        records = {job.id: job.cancel() for job in order}
        _print_jobs([records[job.id] for job in jobs], as_json)


def logs(
    name: Annotated[str, Argument(metavar="JOB", help=_HELP)],
    scheduler: Scheduler = None,
    tls: Tls = None,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep printing until the job has ended.")
    ] = False,
) -> None:
    """Print a job's part of jfmerge.log."""
    with _jobs([name], scheduler, tls) as (job,):
        shown, ended = 0, not follow
        while True:
            text = job.logs()
            print(text[shown:], end="", flush=True)
            shown = len(text)
            if ended:
                return
            with suppress(TimeoutError):
                ended = bool(job.wait(0.5))


@contextmanager
def _jobs(
    names: list[str], scheduler: str | None, tls: Path | None
) -> Iterator[list["FollowedJob"]]:
    """Yields the named jobs. A folder's job is read from its record, unless a cluster has it."""
    from jfmerge.pipeline.folder_job import FolderJob

    jobs: list[Any] = [FolderJob(Path(name)) if Path(name).is_dir() else name for name in names]
    asked = [n for n, job in enumerate(jobs) if isinstance(job, str) or job.is_on_a_cluster()]
    address = scheduler or os.environ.get("JFMERGE_SCHEDULER")
    if not address and (unknown := [job for job in jobs if isinstance(job, str)]):
        raise InputError(f"{unknown[0]}: not a folder; for a job's id, give --scheduler ADDRESS")
    if not (address and asked):
        yield jobs
        return
    with ExitStack() as stack:
        try:
            cluster = stack.enter_context(jfmerge.connect(address, tls))
        except ResourceError as error:
            if any(isinstance(job, str) for job in jobs):
                raise
            print(f"jfmerge: going by the folders alone, as {error}", file=sys.stderr)
        else:
            for n, job in ((n, jobs[n]) for n in asked):
                is_id = isinstance(job, str)
                jobs[n] = cluster.job(job) if is_id else job.on(cluster.address, cluster.job)
        yield jobs


def _required(scheduler: str | None) -> str:
    if address := scheduler or os.environ.get("JFMERGE_SCHEDULER"):
        return address
    raise InputError("name the cluster with --scheduler ADDRESS or in JFMERGE_SCHEDULER")


def _print_jobs(records: list[dict[str, Any]], as_json: bool) -> None:
    from jfmerge.pipeline.job_outcome import with_later_job
    from jfmerge.report.jobs import jobs_text

    print(json.dumps(records, indent=2) if as_json else jobs_text([*map(with_later_job, records)]))
