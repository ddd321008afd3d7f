"""How the space group and the indexing were decided."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SymmetryReport:
    pass
