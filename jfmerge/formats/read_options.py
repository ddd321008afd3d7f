"""What a user can tell the readers."""

from dataclasses import dataclass

from jfmerge.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    polarisation_fraction: float | None = None
    """For INTEGRATE.HKL, as XDS's FRACTION_OF_POLARIZATION: 0.5 is an unpolarised beam.
    None takes it from XDS.INP beside the file, or else a default that a notice states."""

    def __post_init__(self) -> None:
        fraction = self.polarisation_fraction
        if fraction is not None and not 0 <= fraction <= 1:
            raise InputError(f"the polarisation fraction must be from 0 to 1, not {fraction}")
