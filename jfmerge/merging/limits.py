"""How far the data reach: by CC½, by I/σ, and along the principal directions."""

from dataclasses import dataclass

import numpy as np

from jfmerge.merging.falling_curves import fit_cc_half, fit_falling
from jfmerge.merging.merge import MergedTable
from jfmerge.merging.principal_axes import Cone
from jfmerge.merging.statistics import cc_half_of_shells
from jfmerge.merging.thin_shells import thin_shells
from jfmerge.records.arrays import F64, Mask

CC_HALF_LIMIT = 0.3
I_OVER_SIGMA_LIMIT = 2.0
_MOST_SHELLS = 50
_LEAST_PER_SHELL = 40
# Nothing is cut by a cone's limit, so a rougher one will do.
_LEAST_IN_CONE = 20
# One more than the curve has parameters.
_LEAST_SHELLS = 4
# In standard errors: below it, CC½ inside the limit could be chance.
_SIGNIFICANCE = 4.0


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


_UNKNOWN = Limit(None, False, np.zeros(0), np.zeros(0), np.zeros(0))


def find_limits(table: MergedTable, cones: list[Cone], cuts: bool) -> Limits:
    """`cuts` says whether the data are to be cut where CC½ reaches its limit."""
    clear = table.groups.on_ice_ring == 0
    measured = float(table.groups.inverse_d2.max() ** -0.5)
    cc_half = _cc_half_limit(table, clear, _LEAST_PER_SHELL, measured)
    # A figure that can be quoted, and given again as an option.
    cut = round(cc_half.d, 2) if cuts and cc_half.reached and cc_half.d else None

    def along(cone: Cone) -> Limit:
        if cone.holds.all():
            return cc_half
        edge = table.groups.inverse_d2[cone.holds].max(initial=1e-300) ** -0.5
        return _cc_half_limit(table, clear & cone.holds, _LEAST_IN_CONE, float(edge))

    return Limits(
        measured=measured,
        cut=cut if cut and cut > measured else None,
        cc_half=cc_half,
        i_over_sigma=_i_over_sigma_limit(table, clear, measured),
        directions=[
            Direction(cone.name, (cone.axis.round(6) + 0.0).tolist(), along(cone)) for cone in cones
        ],
    )


def _cc_half_limit(table: MergedTable, chosen: Mask, least: int, edge: float) -> Limit:
    rows = np.flatnonzero(chosen & np.isfinite(table.agreement.half_variance))
    if len(rows) < _LEAST_SHELLS * least:
        return _UNKNOWN
    inverse_d2 = table.groups.inverse_d2[rows]
    shells = thin_shells(inverse_d2, least, _MOST_SHELLS)
    cc = cc_half_of_shells(table, rows, shells.shell, len(shells.count))
    known = np.isfinite(cc)
    if known.sum() < _LEAST_SHELLS:
        return _UNKNOWN
    x, cc, count = shells.middle[known], cc[known], shells.count[known]
    fitted, crossing = fit_cc_half(x, cc, count, CC_HALF_LIMIT)
    inside = x <= crossing
    if cc[inside] @ count[inside] <= _SIGNIFICANCE * np.sqrt(count[inside].sum()):
        return Limit(None, False, x, cc, fitted)
    # Nothing is thrown away on an extrapolation that the last shell does not bear out.
    last = inverse_d2.max() if cc[-1] < CC_HALF_LIMIT else x[-1]
    return _limit(x, cc, fitted, crossing, float(last), edge)


def _i_over_sigma_limit(table: MergedTable, chosen: Mask, edge: float) -> Limit:
    if chosen.sum() < _LEAST_SHELLS * _LEAST_PER_SHELL:
        return _UNKNOWN
    shells = thin_shells(table.groups.inverse_d2[chosen], _LEAST_PER_SHELL, _MOST_SHELLS)
    ratio = shells.mean((table.means.mean * np.sqrt(table.means.weight))[chosen])
    fitted, crossing = fit_falling(shells.middle, ratio, I_OVER_SIGMA_LIMIT)
    return _limit(shells.middle, ratio, fitted, crossing, edge**-2, edge)


def _limit(x: F64, observed: F64, fitted: F64, crossing: float, last: float, edge: float) -> Limit:
    if crossing < x[0]:
        return Limit(None, False, x, observed, fitted)
    reached = bool(crossing < last)
    return Limit(float(crossing**-0.5) if reached else edge, reached, x, observed, fitted)
