"""A progress bar over the stages of a job, for terminals and Jupyter."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# With these rich draws where there is no terminal.
_FORCING = ("FORCE_COLOR", "TTY_COMPATIBLE")


@contextmanager
def stage_bar() -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that takes a job's record."""
    if not _may_be_seen():
        yield lambda job: None
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        SpinnerColumn,
        TimeElapsedColumn,
    )

    console = Console(stderr=True)
    columns = (SpinnerColumn(), "{task.description:<14}", BarColumn(), MofNCompleteColumn())
    silent = not (console.is_terminal or console.is_jupyter)
    told: str | None = None
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=silent
    ) as bar:
        task = bar.add_task("starting", total=None)

        def show(job: Mapping[str, Any]) -> None:
            nonlocal told
            stages, stage, waiting = job["stages"], job["stage"], job["waiting"]
            if waiting is not None and waiting != told and not silent:
                console.print(f"Waiting: {waiting}", markup=False, highlight=False)
            told = waiting
            if stage is not None:
                name, done = stage.replace("_", " "), stages.index(stage)
                bar.update(task, description=name, completed=done, total=len(stages))

        yield show


def _may_be_seen() -> bool:
    """Asked before rich is, which takes 50 ms to import."""
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return is_terminal or "IPython" in sys.modules or any(name in os.environ for name in _FORCING)
