"""What a user can tell the readers."""

from dataclasses import dataclass

from jfmerge.records.checks import check_range


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    polarisation_fraction: float | None = None
    """For INTEGRATE.HKL, as XDS's FRACTION_OF_POLARIZATION: 0.5 is an unpolarised beam.
    None takes it from XDS.INP beside the file, or else a default that a notice states."""

    def __post_init__(self) -> None:
        check_range("polarisation_fraction", self.polarisation_fraction, 0, 1)
