"""The space group of a summary, with the alternatives that nothing has ruled out yet."""

from collections.abc import Mapping, Sequence
from typing import Any

import gemmi
import numpy as np

# Twelve orders along each axis show every screw axis.
_AXIAL = np.concatenate([n * np.eye(3, dtype=np.int32) for n in range(1, 13)])


def possible_groups(summary: Mapping[str, Any]) -> list[str]:
    """Returns the summary's `space_group`, followed by the groups that fit as well.

    `summary` is that of any job, or one of its `crystal_forms`. A group that was given, or that a
    reference or a solved search has settled, stands alone. A job without a group gives none.
    """
    if not (group := summary.get("space_group")):
        return []
    others = (summary.get("symmetry") or summary).get("candidates", [])
    search = summary.get("mr")
    if search and search["verdict"] != "solved":
        if "symmetry" not in summary:
            others = [each for each in search["space_groups"] if _same_absences(each, group)]
        if "rival_space_group" in search.get("doubts", ()):
            others = [*others, *(each["space_group"] for each in search["solutions"][:2])]
    return list(dict.fromkeys([group, *others]))


def space_group_text(summary: Mapping[str, Any], most: int | None = None) -> str:
    """Returns `possible_groups` as `groups_text` words them."""
    return groups_text(possible_groups(summary), most)


def groups_text(groups: Sequence[str], most: int | None = None) -> str:
    """Returns text such as "P 41 21 2 or P 43 21 2". Of more than `most` groups, those after the
    first are only counted.
    """
    if most is not None and len(groups) > max(most, 2):
        return f"{groups[0]} or {len(groups) - 1} others"
    return " or ".join(filter(None, [", ".join(groups[:-1]), *groups[-1:]]))


def _same_absences(one: str, other: str) -> bool:
    """Compares two groups that differ at most in their screw axes."""
    absent = [gemmi.SpaceGroup(x).operations().systematic_absences(_AXIAL) for x in (one, other)]
    return bool(np.array_equal(*absent))
