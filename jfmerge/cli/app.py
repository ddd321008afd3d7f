"""The commands of `jfmerge`. Each imports its work when it runs, so that help is quick."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import click

from jfmerge import __version__
from jfmerge.cli import batch, bench, cluster, installation, jobs, run, simulate
from jfmerge.cli.commands import StrictGroup
from jfmerge.compute.address_space import guard_address_space
from jfmerge.errors import JfmergeError, resource_faults
from jfmerge.pipeline.interrupts import keep_ctrl_c_from_children

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class _InterruptedError(Exception):
    """Carries a KeyboardInterrupt past Click, which would take it for its own."""


class _Commands(StrictGroup):
    def make_context(self, *args: Any, **more: Any) -> click.Context:
        with _past_click():
            return super().make_context(*args, **more)

    def invoke(self, ctx: click.Context) -> Any:
        with _past_click():
            return super().invoke(ctx)


@contextmanager
def _past_click() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise _InterruptedError from interrupt


@click.version_option(__version__, message="jfmerge %(version)s")
@partial(_Commands, context_settings={"help_option_names": ["-h", "--help"]})
def app() -> None:
    """Scale and merge X-ray reflections from rotation experiments, and refine models in them."""


for command in (
    *(run.run, run.ingest, run.mask, run.mr, run.refine),
    *(jobs.submit, jobs.status, jobs.wait, jobs.cancel, jobs.logs),
    batch.batch,
    *(cluster.cluster, cluster.worker, cluster.certificates),
    *(simulate.simulate, simulate.demo, installation.doctor, installation.compile),
):
    app.add(command)
app.add(bench.speed, "bench")


def _shorten_start_and_end() -> None:
    # Imports make a few hundred thousand lasting objects, and hardly any garbage.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # At exit, frozen objects are left to the system instead of being freed one by one.
    atexit.register(gc.freeze)
    # BLAS runs on one thread anyway, and its idle ones spin after they have started.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def run_command() -> int:
    """Runs the command that the arguments name, and returns its exit code."""
    _shorten_start_and_end()
    if sys.argv[1:2] in (["cluster"], ["worker"]):
        keep_ctrl_c_from_children()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # Faults of a cluster are reported in one message, without Dask's own account of them.
    if os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical") == "critical":
        # Dask gives this one a level of its own.
        logging.getLogger("distributed.client").disabled = True
    try:
        with resource_faults():
            guard_address_space()
            app(prog_name="jfmerge")
    except JfmergeError as error:
        print(f"jfmerge: {error}", file=sys.stderr)
        return error.exit_code
    except _InterruptedError as error:
        raise error.__cause__ or error from None
    except SystemExit as end:
        return int(end.code or 0)
    finally:
        # A signal during the exit skips Python's own flush, which also reports any fault.
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
    return 0
