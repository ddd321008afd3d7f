"""Which corrections a job may use."""

from dataclasses import dataclass

from jfmerge.errors import InputError
from jfmerge.scaling.groups import NO_FOLD

FRAMES = "frames"
"""One more scale per frame, fitted to the fulls."""

CORRECTIONS = (FRAMES, "scale", "decay", "sweep_b", "absorption", "modules", "detector")


@dataclass(frozen=True, kw_only=True)
class CorrectionOptions:
    terms: tuple[str, ...] = CORRECTIONS
    """Those that validation may keep."""
    held_out: int = NO_FOLD
    """A fold of the unique reflections that no fit may see, for judging it afterwards."""

    def __post_init__(self) -> None:
        if unknown := [term for term in self.terms if term not in CORRECTIONS]:
            raise InputError(
                f"unknown correction {unknown[0]!r}; choose from {', '.join(CORRECTIONS)}, "
                "or all, or none"
            )
