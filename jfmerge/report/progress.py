"""A progress bar over the stages of a job, for terminals and Jupyter."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn


@contextmanager
def stage_bar() -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that takes a job's record."""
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
