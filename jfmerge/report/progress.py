"""A progress bar over the stages of a job, for terminals and Jupyter."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from jfmerge.reduction.stages import STAGES, Watcher


@contextmanager
def stage_bar() -> Iterator[Watcher]:
    console = Console(stderr=True)
    columns = (SpinnerColumn(), "{task.description:<14}", BarColumn(), MofNCompleteColumn())
    silent = not (console.is_terminal or console.is_jupyter)
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=silent
    ) as bar:
        task = bar.add_task("starting", total=len(STAGES))
        yield lambda stage: bar.update(
            task, description=stage.replace("_", " "), completed=STAGES.index(stage)
        )
