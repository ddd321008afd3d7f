"""What a list of indices shows by itself: whether it is merged, or has been reduced by symmetry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.records import limits
from jfmerge.records.arrays import I64, Mask
from jfmerge.records.source import Notice

INDICES_REDUCED = "indices_reduced"
FRIEDEL_MATES_LOST = "friedel_mates_lost"

# A sweep that holds the Friedel mates of this share of its reflections also measures some twice.
_MOST_MATES = 0.8
# Of the rows. As measured, fewer repeat an index in a sweep too short to hold any equivalents.
_MANY_REPEATS = 0.05
_LEAST_INDICES = 20
_SAMPLE = 50_000


@dataclass(frozen=True, kw_only=True)
class IndexSurvey:
    distinct: int
    repeats: float
    """The share of the rows whose index an earlier row has too."""
    mates: float
    """The share of the distinct indices whose Friedel mate is listed."""
    one_sided: bool
    """Whether one of h, k and l is never negative, as in every usual asymmetric unit."""
    unused_rotations: int
    """How many of the group's rotations relate no two indices, other than Friedel mates."""
    rotations: int
    """How many the group has, besides the identity."""

    @property
    def lacks_equivalents(self) -> bool:
        return self.unused_rotations == self.rotations > 0

    @property
    def fills_unit(self) -> bool:
        """Whether the indices lie as in an asymmetric unit, with or without their Friedel mates."""
        return self.one_sided or self.mates > _MOST_MATES

    @property
    def lost_mates(self) -> bool:
        return self._many_repeat and self.one_sided and self.mates == 0

    @property
    def is_reduced(self) -> bool:
        # Several passes over a narrow wedge also repeat indices, but hold few Friedel mates.
        in_unit = self.lacks_equivalents and (self.one_sided or self.mates > 0.5)
        return self.lost_mates or (self._many_repeat and in_unit)

    @property
    def _many_repeat(self) -> bool:
        return self.distinct >= _LEAST_INDICES and self.repeats > _MANY_REPEATS

    def notices(self, path: Path) -> tuple[Notice, ...]:
        reduced = Notice(
            INDICES_REDUCED,
            f"{path.name}: the indices are reduced to the asymmetric unit and the measured ones "
            "are lost, so the file's symmetry cannot be tested and its geometry is not used",
        )
        mates = Notice(
            FRIEDEL_MATES_LOST,
            f"{path.name}: I(+) and I(-) cannot be told apart, so a data set with these rows has "
            "no anomalous data",
        )
        return (reduced,) * self.is_reduced + (mates,) * self.lost_mates


def survey_indices(hkl: NDArray[Any], operations: gemmi.GroupOps | None) -> IndexSurvey:
    """`hkl` is (rows, 3), with at least one row."""
    limits.check_indices(hkl)
    # The key is linear in the index, so that of a Friedel mate is its negative.
    weights = (4 * limits.INDEX.most + 1) ** np.arange(3, dtype=np.int64)
    keys, first = np.unique(hkl @ weights, return_index=True)
    sample = hkl[first[:: 1 + len(first) // _SAMPLE]].astype(np.int64)
    own = sample @ weights

    def is_listed(wanted: I64) -> Mask:
        return keys[np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)] == wanted

    proper = [op for op in operations.sym_ops[1:] if op.det_rot() > 0] if operations else []
    unused = 0
    for operator in proper:
        turned = sample @ (np.array(operator.rot) // operator.DEN @ weights)
        unused += not is_listed(turned[np.abs(turned) != np.abs(own)]).any()
    return IndexSurvey(
        distinct=len(keys),
        repeats=1 - len(keys) / len(hkl),
        mates=float((is_listed(-own) & (own != 0)).mean()),
        one_sided=bool((hkl.min(axis=0) >= 0).any()),
        unused_rotations=unused,
        rotations=len(proper),
    )
