"""The choices that shape the merge."""

from dataclasses import dataclass

from jfmerge.records.checks import check_range, check_switch


@dataclass(frozen=True, kw_only=True)
class MergeOptions:
    outlier_sigmas: float = 6.0
    average_wavelengths: bool = False
    """Whether sweeps at different wavelengths go into one data set."""

    def __post_init__(self) -> None:
        check_range("outlier_sigmas", self.outlier_sigmas, 3, 1000)
        check_switch("average_wavelengths", self.average_wavelengths)
