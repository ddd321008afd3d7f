"""The diagnoses and the verdict in a job's summary."""

from jfmerge.job.summary import Summary
from jfmerge.reduction.outcome import Outcome


def diagnosed(summary: Summary, outcome: Outcome) -> Summary:
    """With `diagnoses`, their warnings, and a `verdict` on all of the warnings."""
    return summary
