"""What `jfmerge.run` returns."""

from dataclasses import dataclass
from pathlib import Path

from jfmerge.job.summary import Summary
from jfmerge.records.merged import MergedReflections
from jfmerge.reduction.outcome import FrameReport
from jfmerge.report.text import summary_text


@dataclass(frozen=True, eq=False)
class Result:
    merged: MergedReflections
    summary: Summary
    """As in summary.json."""
    output: Path | None
    """The folder that holds the files, if there is one."""
    _frames: FrameReport

    def __str__(self) -> str:
        return summary_text(self.summary)

    def __repr__(self) -> str:
        merged = self.merged
        return f"<jfmerge.Result: {len(merged.hkl)} unique reflections in {merged.space_group}>"

    def _repr_html_(self) -> str:
        from jfmerge.report.result_html import result_html

        return result_html(self.summary, self._frames)
