"""How far the data reach: by CC½, by I/σ, and along the principal directions."""

from dataclasses import dataclass

from jfmerge.records.arrays import F64


@dataclass(frozen=True, eq=False)
class Limit:
    """Where a fitted curve falls to its threshold, and the curve."""

    d: float | None
    """Å. The edge of the data if it never falls so far; None where the data cannot say."""
    reached: bool
    """Whether it falls to the threshold within the data."""
    inverse_d2: F64
    """1/Å², ascending: the middles of thin shells of the uncut data. May be empty."""
    observed: F64
    fitted: F64


@dataclass(frozen=True, eq=False)
class Direction:
    name: str
    """Such as "c*" or "0.87 a* - 0.50 c*"."""
    axis: list[float]
    """A unit vector in the orthogonal frame of the PDB: x along a, z along c*."""
    cc_half: Limit
    """In a cone about the axis."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Limits:
    measured: float
    """Å: the edge of the data before the cut."""
    cut: float | None
    """Å: where the data were cut by CC½; None if they were not."""
    cc_half: Limit
    """At 0.3."""
    i_over_sigma: Limit
    """At 2."""
    directions: list[Direction]
    """Three."""
