"""What an attempt gives the work of a job."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jfmerge.job.executor import Executor
from jfmerge.job.log import JobLog
from jfmerge.job.output_folder import OutputFolder
from jfmerge.job.settings import Settings
from jfmerge.reduction.checkpoints import Checkpoint
from jfmerge.reduction.stages import StageClock


@dataclass(frozen=True, kw_only=True)
class Context:
    job: str
    command: str
    settings: Settings
    folder: OutputFolder | None
    log: JobLog
    clock: StageClock
    executor: Executor
    origin: Checkpoint
    """Its key stands for the software."""
    check: Callable[[], None]
    """Raises if the job must stop."""
    start: float = field(default_factory=time.perf_counter)

    def closing_facts(self) -> dict[str, Any]:
        """The end of the summary. From here on the job can no longer be cancelled."""
        self.check()
        if resumed := self.clock.resumed():
            self.log.line(f"taken from an earlier run: {', '.join(resumed)}")
        self.log.libraries()
        seconds = self.clock.seconds | {"total": time.perf_counter() - self.start}
        return {"job": self.job, "resumed": resumed, "seconds": seconds}
