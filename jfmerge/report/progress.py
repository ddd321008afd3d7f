"""A progress bar over the stages of a job, for terminals and Jupyter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from jfmerge.reduction.stages import STAGES


@contextmanager
def stage_bar() -> Iterator[Callable[[str | None, str | None], None]]:
    """Gives a function that takes the stage, and what the job waits for."""
    console = Console(stderr=True)
    columns = (SpinnerColumn(), "{task.description:<14}", BarColumn(), MofNCompleteColumn())
    silent = not (console.is_terminal or console.is_jupyter)
    told: str | None = None
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=silent
    ) as bar:
        task = bar.add_task("starting", total=len(STAGES))

        def show(stage: str | None, waiting: str | None) -> None:
            nonlocal told
            if waiting is not None and waiting != told and not silent:
                console.print(f"Waiting: {waiting}", markup=False, highlight=False)
            told = waiting
            if stage is not None:
                done = STAGES.index(stage)
                bar.update(task, description=stage.replace("_", " "), completed=done)

        yield show
