"""The choice between this process, local workers and an existing cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from jfmerge.cluster.placement import DeviceChoice, Placement, local_device
from jfmerge.compute.blocks import LocalBlocks
from jfmerge.compute.device import DeviceName, get_device
from jfmerge.records.source import RowSource
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.outcome import Outcome
from jfmerge.reduction.pipeline import reduce_rows
from jfmerge.reduction.stages import StageClock
from jfmerge.scaling.frame_blocks import plan_spans

Value = TypeVar("Value")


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


@contextmanager
def open_executor(placement: Placement) -> Iterator[Executor]:
    if placement.workers is None and placement.scheduler is None:
        yield InProcess(placement.device)
        return
    from jfmerge.cluster.connection import connect
    from jfmerge.cluster.on_cluster import OnCluster

    with connect(placement) as client:
        yield OnCluster(client, placement.device)
