"""The client's side of a cluster: `jfmerge.connect` and `jfmerge.Cluster`."""

import hashlib
import operator
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from distributed import Client, Future, get_task_stream, wait

import jfmerge
from jfmerge.cluster.block_actor import POLL_SECONDS
from jfmerge.cluster.compatibility import (
    SharedPaths,
    cluster_versions,
    resource_name,
    version_mismatch,
)
from jfmerge.cluster.dashboard import page_link
from jfmerge.cluster.install import install_plugins
from jfmerge.cluster.job import Job
from jfmerge.cluster.journal import Submission
from jfmerge.cluster.local_workers import local_cluster
from jfmerge.cluster.messages import PLUGIN, ask, cluster_faults
from jfmerge.cluster.network import client_of
from jfmerge.cluster.scheduler_plugin import WORKER_TIMEOUT
from jfmerge.errors import FolderInUseError, InputError, JfmergeError, NoWorkerError, ResourceError
from jfmerge.pipeline.device_choice import local_device
from jfmerge.pipeline.ingest import Input, fingerprint, named_stamp, plan_inputs, write_files
from jfmerge.pipeline.interrupts import interrupts_held
from jfmerge.pipeline.job_outcome import record_from, with_later_job
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.pipeline.request import Inputs, JobRequest, PathName, make_request
from jfmerge.pipeline.result import Result
from jfmerge.pipeline.settings import Placement
from jfmerge.report.jobs import cluster_html
from jfmerge.store.observations import InputRecord, Store, is_store


def connect(address: str, tls: PathName | None = None) -> "Cluster":
    """Connects to a cluster. `tls` is the folder of certificates, by default JFMERGE_TLS."""
    client = client_of(address, None if tls is None else Path(tls))
    try:
        return Cluster(client)
    except BaseException:
        client.close()
        raise


class Cluster:
    """A connection from `jfmerge.connect`. Closing it leaves the cluster and its jobs running."""

    def __init__(self, client: Client) -> None:
        self._client = client
        assert client.scheduler is not None
        self.address = str(client.scheduler.address)
        with self._contact():
            if client.get_metadata(PLUGIN, None) is None:
                self._check_installations()
                client.run_on_scheduler(install_plugins)
            self._versions = client.get_metadata(PLUGIN)

    def submit(self, inputs: Inputs, output: PathName | None = None, **options: Any) -> Job:
        """As `jfmerge.run`, but returns at once.

        If the same job is on its way to the same folder, that one is returned. A job without
        `output` writes nothing, and ends when this connection does.
        """
        if options.get("workers") or options.get("scheduler"):
            raise InputError("a job that is submitted runs on this cluster: give no other")
        return self._submit(make_request(inputs, output, options | {"scheduler": self.address}))[0]

    def job(self, id: str) -> Job:
        """Returns the job with this id. Raises InputError if the scheduler does not know it."""
        if (reply := self._ask("watch", job=id, revision=-1, seconds=0)) is None:
            raise InputError(f"the scheduler at {self.address} knows no job {id!r}")
        return Job(self._ask, reply[0])

    def jobs(self) -> list[dict[str, Any]]:
        """Returns the records of the jobs that wait or run, and of the last thousand that ended."""
        return [record_from(record).as_dict() for record in self._ask("jobs")]

    def workers(self) -> list[dict[str, Any]]:
        """Returns each worker's device, jobs and memory."""
        return list(self._ask("settled_workers"))

    def close(self) -> None:
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<jfmerge.Cluster at {self.address}>"

    def _repr_html_(self) -> str | None:
        # Without contact Jupyter shows the plain form.
        with suppress(ResourceError), self._contact():
            jobs, workers = list(map(with_later_job, self.jobs())), self.workers()
            return cluster_html(self.address, page_link(self._client), jobs, workers)
        return None

    def _submit(self, request: JobRequest) -> tuple[Job, bool]:
        """Returns the job, and whether it is new rather than an equal one that was already open."""
        request = request.absolute()
        paths = [*request.paths, *request.settings.side_files]
        self._check_fit(paths, request.output, request.settings.placement.device)
        record = replace(JobRecord.of(request), scheduler=self.address)
        if request.output is not None and record.output != str(request.output):
            raise InputError(f"{record.output}: on a cluster, a folder's name must be UTF-8")
        inputs = plan_inputs(request)
        without_arrays = replace(request, inputs=tuple(request.paths))
        known, is_same = self._ask(
            "submit",
            record=record,
            submission=Submission(without_arrays, inputs, _signature(request, inputs)),
            owner=self._client.id if request.output is None else None,
        )
        if not is_same:
            which = f": {known.id}; wait for it, or cancel it" if known else ""
            raise FolderInUseError(f"another job is writing to {request.output}{which}")
        return Job(self._ask, known), known.id == record.id

    def _check_fit(self, inputs: list[Path], output: Path | None, device: str) -> None:
        """Raises unless the cluster has this client's software and sees its files."""
        others = {"the scheduler": self._versions}
        others |= {
            f"the worker {w['address']} on {w['host']}": w["versions"] for w in self.workers()
        }
        for who, theirs in others.items():
            if problem := version_mismatch(cluster_versions(), theirs, who):
                raise ResourceError(problem)
        if found := self._ask("check_paths", check=SharedPaths.of(inputs, output), device=device):
            path, who, why = found
            if path in inputs and not path.exists():
                raise InputError(f"{path}: no such file, here or on {who}")
            is_unshared = why.startswith(("sees", "cannot see"))
            advice = "; use a file system that all of them share" * is_unshared
            raise InputError(f"{path}: {who} {why}{advice}")

    def _check_installations(self) -> None:
        """Raises unless every process has this version of jfmerge. It sends none of our code."""
        name, found = "jfmerge:__version__", {"the scheduler": None}
        with suppress(ImportError):
            found["the scheduler"] = self._client.run_on_scheduler(resolve_name, name)
        for address, own in self._client.run(resolve_name, name, on_error="return").items():
            # A worker that is just leaving answers with an OSError.
            if not isinstance(own, OSError):
                found[f"the worker {address}"] = None if isinstance(own, Exception) else own
        for who, own in found.items():
            if problem := version_mismatch({"jfmerge": jfmerge.__version__}, {"jfmerge": own}, who):
                raise ResourceError(problem)

    def _ask(self, method: str, **arguments: Any) -> Any:
        with self._contact():
            if self._client.scheduler is None or self._client.status != "running":
                raise OSError("the connection is closed")
            return ask(self._client, method, **arguments)

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ResourceError(
                f"lost contact with the scheduler at {self.address}; if it has stopped, start it "
                "again or run the job again, and the job resumes"
            ) from error


@contextmanager
def open_cluster(placement: Placement) -> Iterator[Cluster]:
    """Connects to the placement's scheduler, or starts its workers on this machine."""
    with ExitStack() as stack:
        if placement.scheduler is not None:
            yield stack.enter_context(connect(placement.scheduler, placement.tls))
        else:
            device, workers = local_device(placement.device), placement.workers
            yield Cluster(stack.enter_context(local_cluster(device, workers)))


def run_on(cluster: Cluster, request: JobRequest, on_change: Callable[[JobRecord], None]) -> Result:
    """Submits a job and returns its result. Ctrl-C cancels it, unless it was open before."""
    is_new = False
    try:
        # Without the scheduler's answer there would be a job that nobody can cancel.
        with interrupts_held(at_most=1):
            job, is_new = cluster._submit(request)
            on_change(job._record)
        for record in job._changes(None):
            on_change(record)
    except KeyboardInterrupt:
        with suppress(JfmergeError):
            if is_new:
                on_change(JobRecord.from_dict(job.cancel()))
        raise
    return job.result()


def dashboard_link(cluster: Cluster) -> str:
    """Returns the link to the dashboard, with the token that lets anyone in."""
    with cluster._contact():
        if (link := page_link(cluster._client, with_token=True)) is None:
            raise InputError(f"the scheduler at {cluster.address} serves no dashboard")
        return link


@contextmanager
def task_times(cluster: Cluster) -> Iterator[list[tuple[str, float, float]]]:
    """Gives a list that afterwards has the key, start and end of each task that ran meanwhile."""
    times: list[tuple[str, float, float]] = []
    with get_task_stream(cluster._client) as stream:
        yield times
    for task in stream.data:
        (run,) = (each for each in task["startstops"] if each["action"] == "compute")
        times.append((str(task["key"]), run["start"], run["stop"]))


def submit_to(cluster: Cluster, request: JobRequest) -> Job:
    """Submits a request that options alone do not describe, such as a batch's."""
    return cluster._submit(request)[0]


def ingest_on(cluster: Cluster, store: Path, calls: list[tuple[Any, ...]]) -> list[InputRecord]:
    """Calls `write_files` with each tuple of arguments, as tasks on the cluster's CPU workers."""
    files = [file for call in calls for file in call[2]]
    cluster._check_fit(files, store.absolute().parent, "cpu")
    last_seen = time.monotonic()

    def check() -> None:
        # Dask would wait for ever, without a word, for a task that no worker can take.
        nonlocal last_seen
        if cluster.workers():
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > WORKER_TIMEOUT:
            raise NoWorkerError(f"the cluster has had no worker for {WORKER_TIMEOUT:g} s")

    tasks = [partial(write_files, *call) for call in calls]
    # Dask would answer an equal key with an old result.
    keys, role = [f"ingest-{uuid.uuid4().hex}" for _ in calls], {resource_name("cpu"): 1}
    if not calls:
        return []
    with cluster_faults():
        futures = cluster._client.map(operator.call, tasks, key=keys, pure=False, resources=role)
    return gather_checked(cluster._client, futures, check)


def gather_checked(
    client: Client, futures: list[Future[Any]], check: Callable[[], None]
) -> list[Any]:
    """Returns the results in order. Raises the first error, or what `check` raises meanwhile."""
    with cluster_faults():
        while not all(future.done() for future in futures):
            check()
            if failed := [future for future in futures if future.status == "error"]:
                failed[0].result()
            with suppress(TimeoutError), client.as_current():
                wait(futures, POLL_SECONDS)
        return list(client.gather(futures))


def _signature(request: JobRequest, inputs: list[Input] | None) -> str | None:
    """Returns a digest that is equal for jobs with the same result, or None if that is unknown."""
    settings, paths = request.settings, request.paths
    files = [item for item in inputs or () if isinstance(item, tuple)]
    with suppress(InputError, OSError):
        if inputs is not None and len(files) == len(inputs):
            if request.is_of_merged_data:
                data = [repr(named_stamp(paths[0]))]
            elif paths and is_store(paths[0]):
                data = [Store.open(paths[0]).digest]
            else:
                data = [fingerprint(item, settings.reading) for item in files]
            beside = settings.shadow, settings.exports, list(map(named_stamp, settings.side_files))
            terms = settings.placement.device, settings.placement.priority, settings.limits
            choices = [] if settings.search.choices.are_plain else [settings.search.choices]
            of_models = request.kind, settings.search, settings.refinement, *choices
            of_merge = settings.reduction, settings.names
            facts = (data, beside, of_models, of_merge, settings.resume, terms)
            return hashlib.sha256(repr(facts).encode()).hexdigest()
    return None
