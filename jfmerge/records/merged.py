"""The arrays that a merge returns."""

from dataclasses import dataclass

from jfmerge.records.arrays import F32, F64, I16, I32, U8, Mask
from jfmerge.records.sweep import Cell


@dataclass(frozen=True, eq=False, kw_only=True)
class MergedReflections:
    """One row per unique reflection, sorted by index in the CCP4 asymmetric unit.

    A hand that was not measured is NaN. Both hands of a centric reflection equal its mean.
    """

    space_group: str
    cell: Cell
    wavelength: float
    hkl: I16
    """(n, 3)"""
    d: F64
    """Å."""
    intensity: F64
    sigma: F64
    intensity_plus: F64
    sigma_plus: F64
    intensity_minus: F64
    sigma_minus: F64
    amplitude: F64
    """French-Wilson's: finite and positive wherever the intensity was measured."""
    amplitude_sigma: F64
    amplitude_plus: F64
    amplitude_sigma_plus: F64
    amplitude_minus: F64
    amplitude_sigma_minus: F64
    free_flag: U8
    """0 to 19; 0 is the free set."""
    observations: I32
    epsilon: U8
    """The statistical weight, without the factor for centring."""
    centric: Mask
    on_ice_ring: Mask


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledFulls:
    """One row per full that was merged, in no particular order."""

    hkl: I16
    """(n, 3) in the CCP4 asymmetric unit."""
    isym: U8
    """2 j + 1 where operator j of gemmi's `sym_ops` takes the measured index to `hkl`, and
    2 j + 2 where it takes it to −`hkl`."""
    frame: I32
    """Numbered straight through the job's sweeps."""
    intensity: F32
    sigma: F32
    scale: F32
    """The factor that scaling multiplied into intensity and sigma."""
    fraction: F32
    """The part of the rocking event that was recorded."""
    angle: F32
    """Rotation angle of the event's centre, in degrees."""
    x: F32
    y: F32
    """Pixels as in `records.rows`; NaN where not known."""
