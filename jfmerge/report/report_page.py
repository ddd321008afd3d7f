"""report.html."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jfmerge.reduction.outcome import Outcome


def write_report(
    path: Path, summary: Mapping[str, Any], outcome: Outcome, mask_picture: bytes | None
) -> None:
    pass
