"""What a list of indices shows by itself: whether it is merged, or has been reduced by symmetry."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.records import limits
from jfmerge.records.source import Notice

INDICES_REDUCED = "indices_reduced"
FRIEDEL_MATES_LOST = "friedel_mates_lost"

# A sweep that holds the Friedel mates of this share of its reflections also measures some twice.
_MOST_MATES = 0.8
# Of the rows. As measured, fewer repeat an index in a sweep too short to hold any equivalents.
_MANY_REPEATS = 0.05
_LEAST_INDICES = 20


@dataclass(frozen=True, kw_only=True)
class IndexSurvey:
    distinct: int
    repeats: float
    """The share of the rows whose index an earlier row has too."""
    mates: float
    """The share of the distinct indices whose Friedel mate is listed."""
    one_sided: bool
    """Whether one of h, k and l is never negative, as in every usual asymmetric unit."""
    lacks_equivalents: bool
    """Whether the group has rotations, and none of them relates two of the indices."""

    @property
    def fills_unit(self) -> bool:
        """Whether the indices lie as in an asymmetric unit, with or without their Friedel mates."""
        return self.one_sided or self.mates > _MOST_MATES

    @property
    def lost_mates(self) -> bool:
        return self._many_repeat and self.one_sided and self.mates == 0

    @property
    def is_reduced(self) -> bool:
        return self.lost_mates or (self._many_repeat and self.lacks_equivalents)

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
            f"{path.name}: I(+) and I(-) cannot be told apart, so there are no anomalous data",
        )
        return (reduced,) * self.is_reduced + (mates,) * self.lost_mates


def survey_indices(hkl: NDArray[Any], group: gemmi.SpaceGroup | None) -> IndexSurvey:
    """`hkl` is (rows, 3), with at least one row."""
    limits.check_indices(hkl)
    # The key is linear in the index, so that of a Friedel mate is its negative.
    weights = (4 * limits.INDEX.most + 1) ** np.arange(3, dtype=np.int64)
    keys, first = np.unique(hkl @ weights, return_index=True)
    distinct = hkl[first].astype(np.int64)
    operators = group.operations().sym_ops if group else []
    rotations = [np.array(op.rot) // op.DEN for op in operators if op.det_rot() > 0]
    orbit = keys
    for rotation in rotations:
        orbit = np.maximum(orbit, distinct @ (rotation @ weights))
    return IndexSurvey(
        distinct=len(keys),
        repeats=1 - len(keys) / len(hkl),
        mates=float((np.isin(-keys, keys) & (keys != 0)).mean()),
        one_sided=bool((distinct.min(axis=0) >= 0).any()),
        lacks_equivalents=len(rotations) > 1 and len(np.unique(orbit)) == len(keys),
    )
