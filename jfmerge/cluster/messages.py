"""How clients and workers talk to jfmerge's scheduler plugin.

A question goes through `Client.run_on_scheduler`, and news that needs no answer is a Dask event.
"""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, KilledWorker, Scheduler, Worker
from distributed.client import ClosedClientError, FutureCancelledError, FuturesCancelledError
from distributed.comm.core import CommClosedError

from jfmerge.errors import LostWorkerError

PLUGIN = "jfmerge"
"""The name of both plugins, of the scheduler's metadata, and of the topic of events."""
SPAN = {"name": (PLUGIN,), "ids": (PLUGIN,)}
"""The annotation that puts all of jfmerge's tasks into one of Dask's spans."""


def ask(client: Client, method: str, **arguments: Any) -> Any:
    """Calls a method of the scheduler plugin and returns its answer. Raises OSError."""
    answer = client.run_on_scheduler(jfmerge_answer, method, arguments)
    if isinstance(answer, ConnectionError):
        raise answer
    return answer


def tell(worker: Worker, action: str, **content: Any) -> None:
    """Sends plain values to the scheduler plugin. A worker's events arrive in order."""
    worker.log_event(PLUGIN, {"action": action, "address": worker.address, **content})


async def jfmerge_answer(method: str, arguments: dict[str, Any], dask_scheduler: Scheduler) -> Any:
    plugin: Any = dask_scheduler.plugins[PLUGIN]
    await plugin.ready.wait()
    if plugin.is_closing and method in ("check_paths", "submit"):
        # It is returned, since Dask would log a traceback for an error that is raised.
        return ConnectionError("the scheduler is shutting down")
    answer = getattr(plugin, method)(**arguments)
    return await answer if inspect.isawaitable(answer) else answer


@contextmanager
def cluster_faults() -> Iterator[None]:
    """Turns the ways in which Dask reports lost work into a LostWorkerError."""
    try:
        yield
    except KilledWorker as error:
        name = str(error.task).partition("-")[0]
        raise LostWorkerError(f"workers kept dying in {name}") from error
    # `gather` raises the first kind and `wait` the second, which is no subclass of it.
    except (FutureCancelledError, FuturesCancelledError) as error:
        raise LostWorkerError("the cluster lost a part of the job and cancelled it") from error
    except (ClosedClientError, CommClosedError) as error:
        raise LostWorkerError(f"the cluster lost a part of the job ({error})") from error


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A filter for Dask's log, which has a line for every function that `run` calls."""
    arguments = record.args if isinstance(record.args, tuple) else ()
    is_ours = bool(arguments) and str(arguments[0]).startswith("jfmerge_")
    return record.levelno > logging.INFO or not is_ours
