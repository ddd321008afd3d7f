"""The table of symmetry operators with which a merge's text opens."""

from collections.abc import Mapping
from typing import Any

from jfmerge.symmetry.report import TWIN_ERRORS, TWIN_LIKE

HEADINGS = ("operator", "order", "pairs", "CC", "CC if true", "verdict")
# The share of a true operator's CC below which one of the group is marked.
_POOR_SHARE = 0.5


def operator_cells(symmetry: Mapping[str, Any]) -> list[list[str]]:
    """Returns a row under `HEADINGS` for each of the summary's `symmetry.operators`."""
    return [
        [
            score["operator"],
            str(score["order"]),
            str(score["pairs"]),
            *("-" if score[k] is None else f"{score[k]:z.2f}" for k in ("correlation", "expected")),
            operator_verdict(score),
        ]
        for score in symmetry["operators"]
    ]


def operator_verdict(score: Mapping[str, Any]) -> str:
    """Returns whether the merge uses an operator, and where its CC speaks against that."""
    verdict = "in the group" if score["in_group"] else "not in the group"
    verdict = "identity" if score["order"] == 1 else verdict
    if (agreement := score["agreement"]) is None:
        return f"{verdict}; too few pairs to test"
    margin = TWIN_ERRORS * score["error"]
    if score["in_group"]:
        return f"{verdict}, but the CC is low" if agreement + margin < _POOR_SHARE else verdict
    return f"{verdict}, but correlated" if agreement > max(TWIN_LIKE, margin) else verdict
