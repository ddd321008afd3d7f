"""A job's graph on Dask workers."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from distributed import Client, KilledWorker, get_worker
from distributed.client import FutureCancelledError
from distributed.comm.core import CommClosedError

from jfmerge.cluster.executor import InProcess
from jfmerge.cluster.placement import DeviceChoice
from jfmerge.cluster.remote_blocks import WORKER_SECONDS, RemoteBlocks, Submitter
from jfmerge.compute.device import DeviceName, get_device, gpu_problem
from jfmerge.errors import ResourceError
from jfmerge.records.memory_source import MemorySource
from jfmerge.records.source import RowSource
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.outcome import Outcome
from jfmerge.reduction.pipeline import reduce_rows
from jfmerge.reduction.stages import StageClock
from jfmerge.scaling.frame_blocks import FrameSpan, plan_spans

Value = TypeVar("Value")


class OnCluster:
    def __init__(self, client: Client, choice: DeviceChoice) -> None:
        try:
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except TimeoutError as error:
            raise ResourceError(f"no worker joined the cluster in {WORKER_SECONDS} s") from error
        problems: dict[str, str | None] = dict.fromkeys(client.nthreads(), "not asked")
        if choice != "cpu":
            problems = client.run(gpu_problem)
        with_gpu = sorted(address for address, problem in problems.items() if problem is None)
        if choice == "gpu" and not with_gpu:
            reasons = "; ".join(sorted({str(problem) for problem in problems.values()}))
            raise ResourceError(f"no worker of the cluster can use a GPU: {reasons}")
        self.device: DeviceName = "gpu" if with_gpu else "cpu"
        self._client = client
        self._workers = with_gpu if 0 < len(with_gpu) < len(problems) else None
        usable = with_gpu or sorted(problems)
        (hardware,) = client.run(_describe, self.device, workers=usable[:1]).values()
        self.description = f"{hardware}, on {len(usable)} Dask worker{'s' * (len(usable) > 1)}"

    def run_all(self, task: Callable[..., Value], calls: Sequence[tuple[Any, ...]]) -> list[Value]:
        anywhere = Submitter(self._client, None)
        with _cluster_faults():
            return anywhere.gather([anywhere.submit(task, call, keep=False) for call in calls])

    def reduce(
        self, source: RowSource, options: ReductionOptions, clock: StageClock, with_fulls: bool
    ) -> Outcome:
        submitter = Submitter(self._client, self._workers)
        spans = plan_spans(source, options.block_rows)
        with _cluster_faults():
            if isinstance(source, MemorySource):
                submitter.share(source)
            if len(spans) > 1:
                blocks: RemoteBlocks[FrameSpan] = RemoteBlocks(submitter, spans)
                return reduce_rows(blocks, source, options, self.device, clock, with_fulls)
            # A Dask step costs more than a pass over one block, so the whole job is one task.
            topic = f"jfmerge-{uuid.uuid4().hex}"
            self._client.subscribe_topic(topic, lambda event: clock.announce(event[1]))
            try:
                call = (source, options, self.device, with_fulls, topic)
                task = submitter.submit(_reduce_whole, call, keep=False)
                ((outcome, seconds),) = submitter.gather([task])
            finally:
                self._client.unsubscribe_topic(topic)
        clock.seconds |= seconds
        return outcome


def _describe(device: DeviceName) -> str:
    return get_device(device).describe()


def _reduce_whole(
    source: RowSource, options: ReductionOptions, device: DeviceName, with_fulls: bool, topic: str
) -> tuple[Outcome, dict[str, float]]:
    worker = get_worker()
    clock = StageClock(lambda stage: worker.log_event(topic, stage))
    return InProcess(device).reduce(source, options, clock, with_fulls), clock.seconds


@contextmanager
def _cluster_faults() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        raise ResourceError(
            f"workers kept dying in {error.task}; if for lack of memory, lower --block-rows"
        ) from error
    except (FutureCancelledError, CommClosedError) as error:
        raise ResourceError(f"the cluster lost the job: {error}") from error
