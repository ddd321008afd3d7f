"""The choice between this process, local workers and an existing cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar, get_args

from jfmerge.compute.blocks import LocalBlocks
from jfmerge.compute.device import DeviceName, get_device, gpu_problem
from jfmerge.errors import InputError
from jfmerge.records.source import RowSource
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.outcome import Outcome
from jfmerge.reduction.pipeline import reduce_rows
from jfmerge.reduction.stages import StageClock
from jfmerge.scaling.frame_blocks import plan_spans
from jfmerge.scaling.options import check_choice

DeviceChoice = Literal["auto", "cpu", "gpu"]
Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Placement:
    device: DeviceChoice = "auto"
    workers: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        check_choice("device", self.device, get_args(DeviceChoice))
        if self.workers is not None and not (isinstance(self.workers, int) and self.workers > 0):
            raise InputError(f"workers must be a whole number above 0, not {self.workers!r}")
        if self.workers is not None and self.scheduler is not None:
            raise InputError("give workers, to start them here, or a scheduler, but not both")


class Executor(Protocol):
    device: DeviceName
    description: str

    def run_all(self, task: Callable[..., Value], calls: Sequence[tuple[Any, ...]]) -> list[Value]:
        """Independent tasks that need no device, with their results in order."""

    def reduce(
        self, source: RowSource, options: ReductionOptions, clock: StageClock, with_fulls: bool
    ) -> Outcome: ...


class InProcess:
    def __init__(self, choice: DeviceChoice) -> None:
        self.device = local_device(choice)
        self.description = f"{get_device(self.device).describe()}, in this process"

    def run_all(self, task: Callable[..., Value], calls: Sequence[tuple[Any, ...]]) -> list[Value]:
        return [task(*call) for call in calls]

    def reduce(
        self, source: RowSource, options: ReductionOptions, clock: StageClock, with_fulls: bool
    ) -> Outcome:
        spans = LocalBlocks(plan_spans(source, options.block_rows))
        return reduce_rows(spans, source, options, self.device, clock, with_fulls)


def local_device(choice: DeviceChoice) -> DeviceName:
    if choice == "auto":
        return "cpu" if gpu_problem() else "gpu"
    return choice


@contextmanager
def open_executor(placement: Placement) -> Iterator[Executor]:
    if placement.workers is None and placement.scheduler is None:
        yield InProcess(placement.device)
        return
    from jfmerge.cluster.connection import connect
    from jfmerge.cluster.on_cluster import OnCluster

    with connect(placement) as client:
        yield OnCluster(client, placement.device)
