"""jfmerge's plugin on each Dask worker.

It prepares the worker's device, gives the worker its Dask resources, reports its memory to the
scheduler, and tells running tasks when Dask has cancelled them.
"""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dask
from distributed import Worker, WorkerPlugin, get_worker

from jfmerge.cluster.compatibility import PLENTY, SharedPaths, cluster_versions, resource_name
from jfmerge.cluster.messages import PLUGIN, is_worth_logging, tell
from jfmerge.cluster.worker_options import jobs_at_once, reuse_freed_arrays
from jfmerge.compute.controller import controller_of, existing_controllers
from jfmerge.compute.device import DeviceName
from jfmerge.compute.hardware import get_device, probe_gpu
from jfmerge.compute.host_pool import POOL
from jfmerge.errors import CancelledError, JfmergeError, LostWorkerError

logger = logging.getLogger("distributed.jfmerge")

_REPORT_SECONDS = 1.0
# The pages of one job's rows are kept this long for the next, unless the host runs short.
_KEEPING_SECONDS = 300.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# Lets the report of the failure leave first.
_RESTART_SECONDS = 0.3


class JobWorkerPlugin(WorkerPlugin):
    name = PLUGIN
    idempotent = True

    async def setup(self, worker: Worker) -> None:
        self.worker = worker
        self.device: DeviceName = "gpu" if await _was_started_for_a_gpu(worker) else "cpu"
        self.stages: set[str] = set()
        """The keys of the stages that are running here."""
        self._cancelled: set[Any] = set()
        self._actors: set[Any] = set()
        self._reported_failures: set[Any] = set()
        self._is_closing = self.is_restarting = False
        reuse_freed_arrays()
        POOL.serves_many_jobs = True
        self.last_stage_ended = time.monotonic()
        # A job's arrays travel in its graph, and that is as intended.
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 GB"})
        for own_filter in (is_worth_logging, self._is_news):
            logging.getLogger("distributed.worker").addFilter(own_filter)
        problem = await self._announce()
        self._reporting = asyncio.create_task(self._keep_reporting(problem))

    def teardown(self, worker: Worker) -> None:
        self._is_closing, POOL.serves_many_jobs = True, False
        self._reporting.cancel()

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        # Dask reports the state that was asked for, and never "cancelled" as a finish.
        if start in ("executing", "long-running") and finish == "released":
            self._cancelled.add(key)
        elif finish not in ("released", "long-running"):
            self._cancelled.discard(key)
        if finish in ("released", "forgotten"):
            self._actors.discard(key)

    def check(self, key: Any) -> None:
        """Raises if a running task should stop. Dask itself lets a cancelled task run on."""
        if self._is_closing:
            raise LostWorkerError(f"the worker {self.worker.address} closed")
        if key in self._cancelled:
            raise CancelledError("the job was cancelled")

    def watch_actor(self, key: Any) -> Callable[[], None]:
        """Returns a check that raises once Dask has released the actor, as when its stage ends."""
        self._actors.add(key)

        def check() -> None:
            self.check(key)
            if key not in self._actors:
                raise LostWorkerError(f"the worker {self.worker.address} gave up the job's blocks")

        return check

    def failure_is_reported(self, key: Any) -> None:
        """Keeps Dask from logging a traceback for a task whose error the job itself reports."""
        self._reported_failures.add(key)

    def memory(self) -> dict[str, Any]:
        """Returns `Controller.status` for each device that this process has used."""
        memories: dict[str, Any] = {}
        for device, controller in existing_controllers().items():
            try:
                memories[device] = controller.status()
            except RuntimeError:
                self.restart_if_gpu_is_lost()
        return memories

    def restart_if_gpu_is_lost(self) -> bool:
        controller = existing_controllers().get("gpu")
        if reason := controller and controller.memory.lost():
            self._restart_soon(reason)
        return bool(reason)

    def _restart_soon(self, reason: str) -> None:
        """A process cannot get its CUDA context back, so it ends and its nanny starts another."""
        if not self.is_restarting:
            self.is_restarting = True
            logger.error("The GPU's context is lost (%s), so this worker restarts", reason)
            self.worker.loop.add_callback(self._restart)

    async def _restart(self) -> None:
        await asyncio.sleep(_RESTART_SECONDS)
        await self.worker.close(nanny=False, reason="jfmerge-lost-context")

    async def _announce(self) -> str | None:
        """Tells the scheduler what this worker is. Returns the reason if it can take no jobs."""
        slots, problem = await asyncio.to_thread(self._prepare_device)
        if problem is None:
            names = {"cpu", "auto", "shared", self.device}
            resources = {resource_name(name): PLENTY for name in names}
            # The scheduler may know the worker by another address. Our plugin there sets them too.
            with suppress(KeyError):
                await self.worker.set_resources(**resources, **{resource_name("slot"): slots})
        facts = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "device": self.device,
            "why_no_gpu": problem if self.device == "gpu" else "it was started as a CPU worker",
            "slots": slots,
            "problem": problem,
            "versions": cluster_versions(),
        }
        tell(self.worker, "announce", facts=facts, memory=self.memory())
        return problem

    def _prepare_device(self) -> tuple[int, str | None]:
        """Returns how many stages the worker runs at once, or 0 and the reason."""
        try:
            if self.device == "gpu" and (problem := probe_gpu()):
                if problem.needs_restart:
                    self._restart_soon(problem.message)
                return 0, problem.message
            controller_of(self.device)
            return jobs_at_once(), None
        except JfmergeError as error:
            return 0, str(error)

    async def _keep_reporting(self, problem: str | None) -> None:
        pause = _FIRST_PAUSE
        while problem is not None:
            logger.error("This worker takes no jobs, and tries again in %g s: %s", pause, problem)
            await asyncio.sleep(pause)
            problem, pause = await self._announce(), min(2 * pause, _LONGEST_PAUSE)
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            tell(self.worker, "memory", memory=self.memory())
            if POOL.cached():
                await asyncio.to_thread(self._release_pages_if_due)

    def _release_pages_if_due(self) -> None:
        is_idle = not self.stages and time.monotonic() - self.last_stage_ended > _KEEPING_SECONDS
        if is_idle:
            POOL.release()
        else:
            # Reading what is free releases the pool if that has more than its share.
            get_device("cpu").memory.free()

    def _is_news(self, record: logging.LogRecord) -> bool:
        key = record.args[0] if isinstance(record.args, tuple) and record.args else None
        if record.levelno >= logging.ERROR and str(key) in self._reported_failures:
            self._reported_failures.discard(key)
            return False
        return True


def this_worker() -> JobWorkerPlugin:
    """Returns the plugin of the worker that runs the calling task."""
    plugin = get_worker().plugins[PLUGIN]
    assert isinstance(plugin, JobWorkerPlugin)
    return plugin


async def jfmerge_check_paths(check: SharedPaths) -> Any:
    # In a thread, since a network file system can hang.
    return await asyncio.to_thread(check.fault)


def jfmerge_free_blocks(job: str) -> None:
    """Dask's old messages can hold on to the blocks of a job long after it has ended."""
    for controller in existing_controllers().values():
        controller.forget(job)


async def _was_started_for_a_gpu(worker: Worker) -> bool:
    """A plain worker on a machine with a card leaves the card to those that were started for it."""
    modules = (type(plugin).__module__ for plugin in worker.plugins.values())
    if any(module.startswith("dask_cuda") for module in modules):
        return True
    workers = (await worker.scheduler.identity(n_workers=-1))["workers"]
    return any("GPU" in x["resources"] for x in workers.values() if x["name"] == worker.name)
