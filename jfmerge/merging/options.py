"""The choices that shape the merge."""

from dataclasses import dataclass

from jfmerge.records.checks import check_range


@dataclass(frozen=True, kw_only=True)
class MergeOptions:
    outlier_sigmas: float = 6.0

    def __post_init__(self) -> None:
        check_range("outlier_sigmas", self.outlier_sigmas, 3, 1000)
