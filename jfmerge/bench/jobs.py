"""Jobs in this process, with the options that only a benchmark needs."""

from collections.abc import Sequence
from dataclasses import replace

from jfmerge.cluster.executor import InProcess
from jfmerge.compute.device import DeviceName
from jfmerge.corrections.options import FRAMES, CorrectionOptions
from jfmerge.records.memory_source import MemorySource
from jfmerge.records.reflections import Reflections
from jfmerge.records.source import RowSource
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.outcome import Outcome
from jfmerge.reduction.stages import StageClock


def merge_rows(
    rows: RowSource | Sequence[Reflections], options: ReductionOptions, device: DeviceName
) -> Outcome:
    source = MemorySource.of(rows) if isinstance(rows, Sequence) else rows
    return InProcess(device).reduce(source, options, StageClock(), with_fulls=True)


def frame_scales_only(options: ReductionOptions) -> ReductionOptions:
    terms = CorrectionOptions(terms=(FRAMES,), held_out=options.corrections.held_out)
    return replace(options, corrections=terms)
