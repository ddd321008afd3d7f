"""A standing cluster, and further workers for it. Both run until they are told to stop."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from distributed import Scheduler, SchedulerPlugin
from distributed.comm.addressing import get_address_host_port

from jfmerge.cluster.address import Address, check_answers
from jfmerge.cluster.local_workers import Crew, LocalWorkers
from jfmerge.cluster.network import Network, check_free, is_loopback
from jfmerge.cluster.plugins import install_board
from jfmerge.cluster.racing import first_of
from jfmerge.cluster.slurm_options import SlurmOptions
from jfmerge.cluster.tls import security_of
from jfmerge.cluster.worker_options import WorkerOptions
from jfmerge.errors import ResourceError

log = logging.getLogger(__name__)

# For a worker that is started together with its scheduler.
_PATIENCE_SECONDS = 30


class _Pool(Protocol):
    async def start(self) -> None: ...
    async def keep(self, stop: asyncio.Event) -> None: ...
    async def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ClusterPlan:
    network: Network
    crew: Crew
    options: WorkerOptions
    slurm: SlurmOptions | None
    worker_timeout: float


def serve_cluster(plan: ClusterPlan, on_ready: Callable[[str, str], None]) -> None:
    """`on_ready` gets the address and the dashboard's link, once the local workers have joined."""
    asyncio.run(_cluster(plan, on_ready))


def serve_workers(scheduler: Address, crew: Crew, options: WorkerOptions, host: str | None) -> None:
    asyncio.run(_workers(scheduler, LocalWorkers(scheduler, crew, options, host)))


def scheduler_settings(network: Network) -> dict[str, Any]:
    return {
        "host": network.host,
        "port": network.port,
        "protocol": "tcp" if network.tls is None else "tls",
        "security": security_of(network.tls, "scheduler"),
        "dashboard_address": "{}:{}".format(*network.free_dashboard_socket()),
    }


async def _cluster(plan: ClusterPlan, on_ready: Callable[[str, str], None]) -> None:
    stop, network = _on_signal(), plan.network
    async with AsyncExitStack() as stack:
        scheduler = await _start_scheduler(network)
        stack.push_async_callback(scheduler.close)
        await install_board(scheduler, worker_timeout=plan.worker_timeout)
        address = Address(*get_address_host_port(scheduler.address), network.tls)
        pools: list[_Pool] = [LocalWorkers(address, plan.crew, plan.options, None)]
        if plan.slurm is not None:
            pools.append(_slurm_workers(scheduler, address, plan.slurm, plan))
        for pool in pools:
            stack.push_async_callback(pool.close)
            if not await _started(pool, stop):
                return
        # The dashboard may listen on every interface, which no link can name.
        host = address.host if (asked := network.dashboard_socket[0]) == "0.0.0.0" else asked
        on_ready(str(address), f"http://{host}:{scheduler.service_ports['dashboard']}/jfmerge")
        _warn_of_exposure(plan)

        async def watch() -> None:
            await first_of(stop.wait(), scheduler.finished())
            stop.set()

        await asyncio.gather(watch(), *(pool.keep(stop) for pool in pools))
        log.info("stopping")


async def _workers(scheduler: Address, workers: LocalWorkers) -> None:
    stop = _on_signal()
    await first_of(stop.wait(), check_answers(scheduler, "worker", _PATIENCE_SECONDS))
    if stop.is_set():
        return
    try:
        if await _started(workers, stop):
            log.info("joined %s as %s", scheduler, ", ".join(workers.names))
            await first_of(stop.wait(), workers.one_ended())
    finally:
        await workers.close()
    if not stop.is_set():
        raise ResourceError(
            f"the scheduler at {scheduler} has gone, or a worker was retired or could not restart"
        )


async def _started(pool: _Pool, stop: asyncio.Event) -> bool:
    try:
        await pool.start()
    except ResourceError:
        # Ctrl-C also reaches the workers, and ends those that have not got far.
        if not stop.is_set():
            raise
    return not stop.is_set()


async def _start_scheduler(network: Network) -> Scheduler:
    check_free("--port", network.host, network.port)
    return await Scheduler(plugins=[_Roll()], **scheduler_settings(network))


def _slurm_workers(
    scheduler: Scheduler, address: Address, slurm: SlurmOptions, plan: ClusterPlan
) -> _Pool:
    # Only a SLURM site needs dask-jobqueue.
    from jfmerge.cluster.slurm import SlurmWorkers
    from jfmerge.cluster.slurm_job import worker_command

    command = worker_command(address, plan.network.insecure, slurm, plan.options)
    return SlurmWorkers(scheduler, slurm, command)


def _warn_of_exposure(plan: ClusterPlan) -> None:
    network = plan.network
    if network.tls is None and not is_loopback(network.host):
        log.warning("there is no TLS: whoever reaches this port can run code on the workers")
    if not is_loopback(network.dashboard_socket[0]):
        log.warning("the dashboard has no TLS and no password: whoever reaches it sees every job")
    if plan.slurm is not None and is_loopback(network.host):
        log.warning("SLURM jobs on other machines cannot reach this scheduler; give --host")


def _on_signal() -> asyncio.Event:
    stop = asyncio.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    # A closed terminal must not leave SLURM jobs behind, but nohup is respected.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


class _Roll(SchedulerPlugin):
    """Logs who comes and goes. Dask does so only among much else."""

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        log.info("worker %s joined at %s", scheduler.workers[worker].name, worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        log.info("the worker at %s left", worker)
