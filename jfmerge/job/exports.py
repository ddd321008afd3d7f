"""The files for other programs and for deposition."""

from collections.abc import Sequence
from pathlib import Path

from jfmerge.job.summary import Summary
from jfmerge.reduction.outcome import Outcome


def export_names(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(words)


def write_exports(folder: Path, names: Sequence[str], outcome: Outcome, summary: Summary) -> None:
    pass
