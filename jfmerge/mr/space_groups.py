"""The space groups that a search tries."""

from collections.abc import Sequence

import gemmi
import numpy as np

from jfmerge.mr.target import Normalised
from jfmerge.symmetry.screws import EXCLUDED, axial_of, family

# Trying one more group costs little, and leaving out the true one costs the structure.
_MARGIN = 3 * EXCLUDED


def allowed_groups(data: Normalised, header: str, has_translation: bool) -> list[gemmi.SpaceGroup]:
    """The header's first, then the better supported. A translation can mimic absences."""
    groups = list(family(data.crystal.space_group))
    named = gemmi.SpaceGroup(header)
    # The header's own origin is kept, where it is not the usual one.
    if all(each.xhm() != named.xhm() for each in groups):
        groups = [named, *groups]
    rows = np.flatnonzero(data.epsilon > 1)
    axial = axial_of(data.hkl[rows].astype(np.float64), data.value[rows], 2 * data.sigma[rows] ** 2)
    evidence = np.minimum(axial.evidence, 0) if has_translation else axial.evidence
    support = {each.xhm(): float(evidence @ axial.absences(each, np.eye(3))) for each in groups}
    least = max(support.values()) - _MARGIN
    return sorted(
        (each for each in groups if support[each.xhm()] > least),
        key=lambda each: (each.xhm() != named.xhm(), -support[each.xhm()]),
    )


def unsearched_groups(searched: Sequence[str]) -> list[str]:
    """Those that differ from the searched ones only in their screw axes."""
    return [each.xhm() for each in family(searched[0]) if each.xhm() not in searched]
