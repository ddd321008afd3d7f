"""Following a job: in place in a notebook's cell, or as a bar in a terminal."""

import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jfmerge.errors import JfmergeError
from jfmerge.report.jobs_html import Record, job_html
from jfmerge.report.jobs_text import jobs_text


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def watch(first: Record, changes: Iterator[Record]) -> None:
    """Returns when the changes end."""
    if in_notebook():
        _View(first).follow(changes)
        return
    from jfmerge.report.progress import stage_bar

    job = first
    with stage_bar() as show:
        for job in changes:
            show(job)
    print(jobs_text([job]))


def show_live(first: Record, changes: Iterator[Record]) -> None:
    """In a notebook. Returns at once, and a thread keeps the view current."""
    view = _View(first)

    def follow() -> None:
        # The view says what happened. A traceback would land in some other cell.
        with suppress(Exception):
            view.follow(changes)

    threading.Thread(target=follow, name="jfmerge-view", daemon=True).start()


class _View:
    def __init__(self, job: Record) -> None:
        from IPython.display import DisplayHandle

        self._job = job
        self._handle: Any = DisplayHandle()
        self._handle.display(self._bundle(), raw=True)

    def follow(self, changes: Iterator[Record]) -> None:
        try:
            for job in changes:
                self._job = job
                self._handle.update(self._bundle(), raw=True)
        except BaseException as error:
            why = f": {error}" if isinstance(error, JfmergeError) else ""
            self._handle.update(self._bundle(f"No longer updated{why}"), raw=True)
            raise

    def _bundle(self, note: str | None = None) -> dict[str, str]:
        text = "\n".join(filter(None, [jobs_text([self._job]), note]))
        return {"text/html": job_html(self._job, note), "text/plain": text}
