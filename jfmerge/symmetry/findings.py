"""What the intensities say of single operators and axes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OperatorScore:
    operator: str
    """Such as "k,h,-l". It stands for its inverse too."""
    order: int
    pairs: int
    correlation: float | None
    """Of normalised intensities that it relates; None with too few pairs."""
    expected: float | None
    """What the correlation of a true operator would be at the noise of these pairs."""
    agreement: float | None
    """The correlation without noise: 1 for symmetry, 0 for unrelated intensities."""
    error: float | None
    """Of the agreement."""
    in_group: bool


@dataclass(frozen=True, kw_only=True)
class ScrewAxis:
    reflections: str
    """h00, 0k0 or 00l."""
    order: int
    verdict: str
    """present, absent or undetermined."""
    period: int | None
    """Only every nth reflection along the axis is seen; None where undetermined."""
    measured: int
    """Unique reflections that some screw along this axis would forbid."""


@dataclass(frozen=True, kw_only=True)
class TwinLike:
    """An operator outside the group that relates intensities in part."""

    operator: str
    agreement: float
    fraction: float
    """The twin fraction that would explain it."""
