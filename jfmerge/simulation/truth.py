"""What the simulator knows and a merge has to find."""

from dataclasses import dataclass

from jfmerge.records.arrays import F32, F64, I16, I32, Mask
from jfmerge.records.sweep import Cell


@dataclass(frozen=True, eq=False, kw_only=True)
class Truth:
    """A row expects I(±) × `systematic` × `partiality` / correction counts.

    The per-event error and the outliers come on top of that.
    """

    space_group: str
    cell: Cell
    isa: float
    """1 / the relative error per event; infinite where there is none."""

    # One value per unique reflection to the resolution limit, whether it was recorded or not.
    hkl: I16
    """(n, 3) sorted, in the CCP4 asymmetric unit, without systematic absences."""
    d: F64
    intensity: F64
    """The mean of the two hands."""
    intensity_plus: F64
    intensity_minus: F64

    # One value per frame.
    frame_scale: F64
    """Flux × illuminated volume; 0 on a dead frame."""
    damage_b: F64
    """Å²; the intensities fall by exp(−B / (2 d²))."""

    # One value per row of the reflections.
    systematic: F32
    """Frame scale × damage × absorption × detector response × shadow."""
    partiality: F32
    event: I32
    """Events are numbered from 0 in order of their predicted Bragg angles."""
    unique: I32
    """The row of `hkl`; −1 for a systematic absence."""
    outlier: Mask
    """The row that a zinger hit, and every row of a lost spot."""
