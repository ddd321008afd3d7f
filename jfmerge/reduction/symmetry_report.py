"""How the space group and the indexing were decided."""

from dataclasses import dataclass, field

from jfmerge.records.source import Notice
from jfmerge.symmetry.findings import OperatorScore, ScrewAxis, TwinLike


@dataclass(frozen=True, kw_only=True)
class SymmetryReport:
    """Operators are written for the merged indices. docs/symmetry.md explains each field."""

    chosen_by: str = "input"
    """data, input, name or reference."""
    input_space_group: str = ""
    space_group: str = ""
    laue_group: str = ""
    lattice_laue_group: str = ""
    operators: list[OperatorScore] = field(default_factory=list)
    """Empty where nothing was scored; otherwise the identity is first."""
    screw_axes: list[ScrewAxis] = field(default_factory=list)
    candidates: list[str] = field(default_factory=list)
    reindexing: list[str] = field(default_factory=list)
    """By sweep, the merged indices in terms of the input's."""
    alternative_indexings: list[str] = field(default_factory=list)
    twin_like: list[TwinLike] = field(default_factory=list)
    reason: str = ""
    notices: list[Notice] = field(default_factory=list)
