"""`jfmerge cluster`, `jfmerge worker` and `jfmerge certificates`."""

import logging
import os
from pathlib import Path
from typing import Annotated

from jfmerge.cli.commands import Argument, Option
from jfmerge.cli.options import Device, flag
from jfmerge.errors import InputError

_WORKER_TIMEOUT = 30
_SLURM_WORKER_TIMEOUT = 12 * 3600

Workers = Annotated[
    int | None, flag("Workers on this machine. Default: one per GPU, or one on the CPU.", "N")
]
CpuWorkers = Annotated[
    int | None, flag("CPU workers in addition. Default: about 2 to 4 beside GPU workers.", "N")
]
Tls = Annotated[Path | None, flag("Use mutual TLS, with the certificates in this folder.", "DIR")]
Insecure = Annotated[
    bool, Option("--insecure", help="Admit anyone who can connect, and on any address.")
]
MemoryLimit = Annotated[
    str | None, flag("What jobs may use per worker: of the card, or of the host.", "SIZE")
]
BusyTimeout = Annotated[
    float | None, flag("How long a task waits for memory. Default 600.", "SECONDS")
]
JobsPerWorker = Annotated[
    int | None, flag("Jobs at once on each worker. Default 2; up to 4 on a GPU.", "N")
]
Threads = Annotated[int | None, flag("CPU threads per worker. Default: an equal share.", "N")]


def cluster(
    device: Device = None,
    workers: Workers = None,
    cpu_workers: CpuWorkers = None,
    slurm: Annotated[
        Path | None, flag("Take workers from SLURM, as this TOML file describes.", "FILE")
    ] = None,
    print_script: Annotated[
        bool, Option("--print-script", help="Only print the SLURM job script.")
    ] = False,
    host: Annotated[str, flag("Where the scheduler listens. Default 127.0.0.1.", "NAME")] = (
        "127.0.0.1"
    ),
    port: Annotated[int, flag("Default 8786; 0 takes a free one.", "N")] = 8786,
    dashboard: Annotated[
        str | None, flag("Dashboard and /metrics. Default 127.0.0.1:8787.", "[HOST:]PORT")
    ] = None,
    address_file: Annotated[
        Path | None, flag("Holds the scheduler's address while it runs.", "FILE")
    ] = None,
    state: Annotated[
        Path | None, flag("Keeps open jobs for a restart. Default: under $XDG_STATE_HOME.", "DIR")
    ] = None,
    tls: Tls = None,
    insecure: Insecure = False,
    worker_timeout: Annotated[
        float | None,
        flag(
            "How long a job waits without a suitable worker. Default 30; 12 h on SLURM.", "SECONDS"
        ),
    ] = None,
    memory_limit: MemoryLimit = None,
    busy_timeout: BusyTimeout = None,
    jobs_per_worker: JobsPerWorker = None,
    threads: Threads = None,
) -> None:
    """Start a scheduler with local or SLURM workers, and stay until Ctrl-C or SIGTERM."""
    _log_to_stderr()
    if address_file is not None and not print_script:
        # Before the slow imports, since a script may already be waiting for the file.
        from jfmerge.cluster.folders import remove_stale_address

        remove_stale_address(address_file)

    from jfmerge.cluster.network import Network, tls_folder
    from jfmerge.cluster.worker_options import MOST_SECONDS, WorkerOptions
    from jfmerge.records.checks import check_range

    network = Network(
        host=host, port=port, dashboard=dashboard, tls=tls_folder(tls), insecure=insecure
    )
    options = WorkerOptions(
        memory_limit=memory_limit,
        busy_timeout=busy_timeout,
        jobs_per_worker=jobs_per_worker,
        threads=threads,
    )
    check_range("--worker-timeout", worker_timeout, 0, MOST_SECONDS)
    if worker_timeout is None:
        worker_timeout = _SLURM_WORKER_TIMEOUT if slurm else _WORKER_TIMEOUT
    if slurm and workers is None:
        if device is not None:
            raise InputError(f"--device is for local --workers; for SLURM's, set gpus in {slurm}")
        workers = 0
    slurm_options = None
    if slurm:
        from jfmerge.cluster.slurm import read_slurm_options, script_for

        slurm_options = read_slurm_options(slurm)
        if print_script:
            print(script_for(network, slurm_options, options), end="")
            return
    elif print_script:
        raise InputError("--print-script needs --slurm FILE")

    from jfmerge.cluster.launch import ClusterPlan, serve_cluster
    from jfmerge.cluster.local_workers import plan_workers

    planned = plan_workers(device or "auto", workers, cpu_workers, options)
    plan = ClusterPlan(
        network=network,
        workers=planned.with_pairs() if workers is None else planned,
        slurm=slurm_options,
        worker_timeout=worker_timeout,
        state=state,
        address_file=address_file,
    )

    def announce(address: str, link: str) -> None:
        print(f"Scheduler: {address}", flush=True)
        print(f"Dashboard: {link}", flush=True)

    serve_cluster(plan, announce)


def worker(
    address: Annotated[str, Argument(metavar="ADDRESS", help="The scheduler's.")],
    device: Device = None,
    workers: Workers = None,
    cpu_workers: CpuWorkers = None,
    host: Annotated[
        str | None, flag("Where they listen. Default: towards the scheduler.", "NAME")
    ] = None,
    tls: Tls = None,
    insecure: Insecure = False,
    memory_limit: MemoryLimit = None,
    busy_timeout: BusyTimeout = None,
    jobs_per_worker: JobsPerWorker = None,
    threads: Threads = None,
    cores: Annotated[
        int | None, flag("The cores that the workers share. Default: all they may use.", "N")
    ] = None,
) -> None:
    """Add workers on this machine to a cluster. Exits with code 3 when its scheduler goes."""
    _log_to_stderr()
    from jfmerge.cluster.launch import serve_workers
    from jfmerge.cluster.local_workers import plan_workers
    from jfmerge.cluster.network import check_listening, parse_address
    from jfmerge.cluster.worker_options import WorkerOptions
    from jfmerge.records.checks import check_range

    scheduler = parse_address(address, tls, insecure=insecure)
    check_listening(scheduler, host)
    options = WorkerOptions(
        memory_limit=memory_limit,
        busy_timeout=busy_timeout,
        jobs_per_worker=jobs_per_worker,
        threads=threads,
        cores=cores,
    )
    check_range("--workers", workers, 1, 1000)
    serve_workers(scheduler, plan_workers(device or "auto", workers, cpu_workers, options), host)


def certificates(
    folder: Annotated[Path, Argument(metavar="DIR", help="Folder for the new files.")],
) -> None:
    """Make the certificates with which a cluster and its users know each other."""
    from jfmerge.cluster.security import make_certificates

    end = make_certificates(folder)
    print(f"Certificates are in {folder}, valid until {end:%Y-%m-%d}. Give each what it needs:")
    print("  the scheduler  ca.pem scheduler.pem scheduler.key")
    print("  workers        ca.pem worker.pem worker.key")
    print("  users          ca.pem client.pem client.key")


def _log_to_stderr() -> None:
    """Sets up the log. Dask reads its level when it is imported, and workers inherit it."""
    if os.environ.get("DASK_LOGGING__DISTRIBUTED", "critical") == "critical":
        os.environ["DASK_LOGGING__DISTRIBUTED"] = "warning"
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s - jfmerge - %(levelname)s - %(message)s"))
    log = logging.getLogger("jfmerge.cluster")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # The scheduler plugin logs through Dask, so that its lines also show in the dashboard.
    logging.getLogger("distributed.jfmerge").setLevel(logging.INFO)
