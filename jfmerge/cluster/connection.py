"""A client for an existing scheduler, or for workers started here. Everything binds loopback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, LocalCluster

from jfmerge.cluster.placement import Placement, local_device
from jfmerge.compute.device import gpu_count, gpu_problem
from jfmerge.compute.threads import available_cores
from jfmerge.errors import InputError, ResourceError

_CONNECT_SECONDS = 10
# Ctrl-C reaches the whole process group, but it is for the client to close the workers.
_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"

# Dask's HTTP servers bind every interface unless each is given its address.
LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


@contextmanager
def connect(placement: Placement) -> Iterator[Client]:
    if placement.scheduler is not None:
        with _client_of(placement.scheduler) as client:
            yield client
        return
    start = _gpu_cluster if local_device(placement.device) == "gpu" else _cpu_cluster
    with start(placement.workers or 1) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def _client_of(address: str) -> Client:
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise InputError(f"{address!r} is not a scheduler's address: {error}") from error
    except OSError as error:
        raise ResourceError(
            f"no scheduler answered at {address} within {_CONNECT_SECONDS} s"
        ) from error


def _common_settings() -> dict[str, Any]:
    return LOOPBACK | {
        "scheduler_kwargs": {"dashboard": False},
        # Blocks share arrays, so Dask would overrate them and spill for nothing.
        "memory_limit": 0,
        "preload": [_IGNORE_INTERRUPTS],
        "silence_logs": logging.CRITICAL,
    }


def _cpu_cluster(workers: int) -> Any:
    threads = max(available_cores() // workers, 1)
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        env={"JFMERGE_THREADS": str(threads)},
        **_common_settings(),
    )


def _gpu_cluster(workers: int) -> Any:
    if problem := gpu_problem():
        raise ResourceError(f"no GPU can be used: {problem}")
    if workers > gpu_count():
        raise ResourceError(
            f"each GPU worker needs its own card, and there are {workers} workers for "
            f"{gpu_count()}; use fewer workers or --device cpu"
        )
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise ResourceError(
            f"GPU workers need dask-cuda (install the extra cuda12 or cuda13): {error}"
        ) from error
    return LocalCUDACluster(n_workers=workers, device_memory_limit=None, **_common_settings())
