"""`jfmerge cluster` and `jfmerge worker`: both start their servers and run until a signal."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import dask
from distributed import Client, Scheduler, SchedulerPlugin
from distributed.comm.addressing import get_address_host_port

from jfmerge.cluster.dashboard import ALL_BUT_GAUGES, guard_pages
from jfmerge.cluster.folders import private_scratch, published_address, state_folder
from jfmerge.cluster.install import install_plugins
from jfmerge.cluster.local_workers import LocalWorkers, WorkerPlan, first_completed, nanny_settings
from jfmerge.cluster.network import (
    REPLY_SECONDS,
    Address,
    Network,
    check_answers,
    check_free,
    is_loopback,
    is_refused,
)
from jfmerge.cluster.scheduler_plugin import JobSchedulerPlugin
from jfmerge.cluster.security import owners_are_known
from jfmerge.cluster.watchdog import Watchdog, patient_tcp
from jfmerge.errors import InputError, ResourceError

if TYPE_CHECKING:
    from jfmerge.cluster.slurm import SlurmOptions

log = logging.getLogger(__name__)

# For a worker that is started together with its scheduler.
_PATIENCE_SECONDS = 30
# How long workers that are cut off from their scheduler wait for the network.
_CUT_OFF_SECONDS = 900
_RETRY_SECONDS = 1
# Dask's own intervals. At these its measurements take the interpreter lock from the jobs.
_MEASURED_EVERY = {
    "distributed.worker.profile.interval": "10ms",
    "distributed.admin.tick.interval": "20ms",
}


class _Pool(Protocol):
    """Workers that a cluster starts, keeps going and closes: its local ones, or SLURM's."""

    async def start(self) -> None: ...
    async def keep(self, stop: asyncio.Event) -> None: ...
    async def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ClusterPlan:
    """The settings of `jfmerge cluster`."""

    network: Network
    workers: WorkerPlan
    slurm: "SlurmOptions | None"
    worker_timeout: float
    state: Path | None
    address_file: Path | None


def serve_cluster(plan: ClusterPlan, on_ready: Callable[[str, str], None]) -> None:
    """Runs a scheduler and its workers.

    `on_ready` gets the address and the dashboard's link, once the local workers have joined.
    """
    network = plan.network
    check_free("--port", network.host, network.port)
    with (
        state_folder(plan.state, network.host, network.port, plan.address_file) as state,
        private_scratch() as scratch,
        dask.config.set(patient_tcp() | _sparing_measurements()),
    ):
        asyncio.run(_run_cluster(plan, on_ready, state, scratch))


def serve_workers(scheduler: Address, plan: WorkerPlan, host: str | None) -> None:
    """Runs workers for a scheduler. Raises a ResourceError when that has gone."""
    with private_scratch() as scratch, dask.config.set(_sparing_measurements()):
        asyncio.run(_run_workers(scheduler, _local_workers(plan, scheduler, host, scratch)))


def scheduler_settings(network: Network) -> dict[str, Any]:
    """Returns the arguments of Dask's `Scheduler` that say where it listens and whom it admits."""
    if network.tls is None and not network.insecure and not owners_are_known():
        raise ResourceError(
            "this system does not say which user a connection is from, so the cluster could not "
            "keep others out; give --tls DIR (see `jfmerge certificates`), or --insecure"
        )
    address = Address(network.host, network.port, network.tls, network.insecure)
    return {
        "host": network.host,
        "port": network.port,
        "protocol": "tcp" if network.tls is None else "tls",
        "security": address.security("scheduler"),
        "dashboard_address": "{}:{}".format(*network.free_dashboard_socket()),
    }


def _sparing_measurements() -> dict[str, Any]:
    """Returns longer intervals for Dask's profiler and clock, where the user has set none."""
    return {key: "100ms" for key, usual in _MEASURED_EVERY.items() if dask.config.get(key) == usual}


async def _run_cluster(
    plan: ClusterPlan, on_ready: Callable[[str, str], None], state: Path | None, scratch: Path
) -> None:
    stop, network = _stop_on_signals(), plan.network
    async with AsyncExitStack() as stack:
        scheduler = await _start_scheduler(network, scratch, plan.worker_timeout, state)
        stack.push_async_callback(scheduler.close)
        await install_plugins(scheduler)
        address = Address(*get_address_host_port(scheduler.address), network.tls, network.insecure)
        pools = _pools(plan, scheduler, address, scratch)
        for pool in pools:
            stack.push_async_callback(pool.close)
        # Plugins learn of the end first, so that the workers that close are not held against jobs.
        stack.push_async_callback(_announce_closing, scheduler)
        for pool in pools:
            if not await _started(pool, stop):
                return
        if plan.address_file is not None:
            stack.enter_context(published_address(plan.address_file, str(address)))
        # The dashboard may listen on every interface, which no link can name.
        host = address.host if (asked := network.dashboard_socket[0]) == "0.0.0.0" else asked
        on_ready(str(address), f"http://{host}:{scheduler.service_ports['dashboard']}/jfmerge")
        _warn_of_exposure(plan)
        if state is None:
            log.warning("open jobs will end with this scheduler; to keep them, give --state DIR")
        else:
            log.info("open jobs are kept in %s", state.parent)

        async def watch() -> None:
            await first_completed(stop.wait(), scheduler.finished())
            stop.set()

        await asyncio.gather(watch(), *(pool.keep(stop) for pool in pools))
        log.info("stopping")


async def _announce_closing(scheduler: Scheduler) -> None:
    await asyncio.gather(*(plugin.before_close() for plugin in list(scheduler.plugins.values())))


def _pools(plan: ClusterPlan, scheduler: Scheduler, address: Address, scratch: Path) -> list[_Pool]:
    pools: list[_Pool] = []
    # A scheduler without local workers need not have their certificates.
    if plan.workers.gpus or plan.workers.cpu_workers:
        pools.append(_local_workers(plan.workers, address, None, scratch))
    if plan.slurm is not None:
        # Only a SLURM site needs dask-jobqueue.
        from jfmerge.cluster.slurm import SlurmWorkers, worker_command

        command = worker_command(address, plan.slurm, plan.workers.options)
        pools.append(SlurmWorkers(scheduler, plan.slurm, command))
    return pools


def _local_workers(
    plan: WorkerPlan, scheduler: Address, host: str | None, scratch: Path
) -> LocalWorkers:
    security = scheduler.security("worker")
    return LocalWorkers(plan, nanny_settings(str(scheduler), security, host, scratch))


async def _run_workers(scheduler: Address, workers: LocalWorkers) -> None:
    stop = _stop_on_signals()
    identity = asyncio.ensure_future(check_answers(scheduler, "worker", _PATIENCE_SECONDS))
    await first_completed(stop.wait(), identity)
    if stop.is_set():
        return
    try:
        if await _started(workers, stop):
            log.info("joined %s as %s", scheduler, ", ".join(workers.names))
            await workers.keep(stop, partial(_wait_to_rejoin, scheduler, identity.result()))
    finally:
        await workers.close()


async def _wait_to_rejoin(scheduler: Address, identity: str, worker: str | None) -> None:
    """Returns when a worker that was cut off or frozen can join again, and raises for any other.

    `worker` is its last address, or None if it failed to start.
    """
    was_cut_off = await _wait_for_scheduler(scheduler, identity)
    if worker is None:
        if was_cut_off:
            return
        raise ResourceError(f"a worker for {scheduler} could not restart")
    security = scheduler.security("worker")
    # If the network fails again, the next start fails and leads back here.
    with suppress(OSError, TimeoutError):
        async with Client(
            str(scheduler),
            security=security,
            timeout=REPLY_SECONDS,
            asynchronous=True,
            set_as_default=False,
        ) as client:
            # Its name is taken until the scheduler has given it up too.
            while worker in await client.nthreads():
                await asyncio.sleep(_RETRY_SECONDS)
            events = [event for _, event in await client.get_events(worker)]
        if any(event.get("action") == "remove-worker" and event["expected"] for event in events):
            raise ResourceError(f"the scheduler at {scheduler} retired the worker at {worker}")


async def _wait_for_scheduler(scheduler: Address, identity: str) -> bool:
    """Waits while the network is silent, and returns whether it was.

    A refused connection or another scheduler at the address shows that the old one has gone.
    """
    gone, was_silent = f"the scheduler at {scheduler} has gone", False
    deadline = time.monotonic() + _CUT_OFF_SECONDS
    while time.monotonic() < deadline:
        try:
            answered = await check_answers(scheduler, "worker", _RETRY_SECONDS)
        except InputError as error:
            raise ResourceError(gone) from error
        except ResourceError as error:
            if await is_refused(scheduler):
                raise ResourceError(gone) from error
            if not was_silent:
                log.warning("the scheduler at %s cannot be reached; waiting for it", scheduler)
            was_silent = True
        else:
            if answered != identity:
                raise ResourceError(gone)
            return was_silent
    raise ResourceError(f"{gone}: it could not be reached for {_CUT_OFF_SECONDS} s")


async def _started(pool: _Pool, stop: asyncio.Event) -> bool:
    """Starts the pool, and returns False if a signal came meanwhile."""
    try:
        await pool.start()
    except ResourceError:
        # Ctrl-C also reaches the workers, and ends those that have not got far.
        if not stop.is_set():
            raise
    return not stop.is_set()


async def _start_scheduler(
    network: Network, scratch: Path, worker_timeout: float, state: Path | None
) -> Scheduler:
    settings = scheduler_settings(network)
    scheduler = Scheduler(
        plugins=[_WorkerLog(), Watchdog()], local_directory=str(scratch), **settings
    )
    # Its HTTP server is listening already, and answers as soon as anything is awaited.
    names = (network.host, network.dashboard_socket[0])
    guard_pages(scheduler, ALL_BUT_GAUGES, names=names, any_user=network.insecure)
    scheduler.add_plugin(JobSchedulerPlugin(scheduler, worker_timeout, state))
    return await scheduler


def _warn_of_exposure(plan: ClusterPlan) -> None:
    network = plan.network
    if network.tls is None and network.insecure:
        log.warning("there is no TLS: whoever reaches this port can run code on the workers")
    if network.insecure:
        log.warning("the dashboard is open: whoever reaches it sees every job")
    elif not is_loopback(network.dashboard_socket[0]):
        log.warning("the dashboard has no TLS: its token and pages cross the network in the clear")
    if plan.slurm is not None and is_loopback(network.host):
        log.warning("SLURM jobs on other machines cannot reach this scheduler; give --host")


def _stop_on_signals() -> asyncio.Event:
    """Returns an event that SIGINT, SIGTERM and SIGHUP set."""
    stop = asyncio.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    # A closed terminal must not leave SLURM jobs behind, but nohup is respected.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


class _WorkerLog(SchedulerPlugin):
    """Logs the workers that join and leave, which Dask does only among much else."""

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        log.info("worker %s joined at %s", scheduler.workers[worker].name, worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        log.info("the worker at %s left", worker)
