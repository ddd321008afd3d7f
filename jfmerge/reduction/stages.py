"""Timing the stages of a job and telling a watcher where it stands."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STAGES = (
    "ingest",
    "prepare",
    "frame_scales",
    "fulls",
    "shuffle",
    "corrections",
    "error_model",
    "poor_parts",
    "merge",
    "statistics",
    "write",
)

Watcher = Callable[[str], None]
"""Is given the name of each stage as it begins."""


class StageClock:
    def __init__(self, watcher: Watcher | None = None) -> None:
        self.seconds: dict[str, float] = {}
        self._watcher = watcher
        self._recalled: set[str] = set()

    def recalled(self, *names: str) -> None:
        self._recalled.update(names)

    def resumed(self) -> list[str]:
        """The stages that were taken from an earlier run, and never done in this one."""
        return [name for name in STAGES if name in self._recalled and name not in self.seconds]

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if self._watcher is not None:
            self._watcher(name)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
