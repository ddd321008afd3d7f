"""What a result shows beyond its summary."""

from dataclasses import dataclass

from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.limits import Limits
from jfmerge.merging.rejection_map import RejectionMap
from jfmerge.reduction.outcome import FrameReport, Outcome


@dataclass(frozen=True, eq=False)
class Findings:
    frames: FrameReport
    errors: ErrorModel
    limits: Limits
    rejections: RejectionMap | None


def findings_of(outcome: Outcome) -> Findings:
    return Findings(outcome.frames, outcome.errors, outcome.limits, outcome.rejections)
