"""An earlier data set or model of the same crystal form."""

from dataclasses import dataclass, field

from jfmerge.records.arrays import F64, I32
from jfmerge.records.sweep import Cell


@dataclass(frozen=True, kw_only=True)
class Reference:
    digest: str
    """Of the file. It stands for the arrays wherever options are compared or hashed."""
    name: str
    space_group: str
    cell: Cell
    hkl: I32 = field(repr=False, compare=False)
    """(n, 3). No unique reflection has an intensity twice."""
    intensity: F64 = field(repr=False, compare=False)
    """Measured, or calculated from the model; NaN where there is none."""
    free_flag: I32 | None = field(repr=False, compare=False)
    """As the file has them, in whatever convention; −1 where there is none."""
    flags_name: str = ""
    """The file that the flags are from, if it is another."""
