"""Marks the figures that rest on too few pairs of observations, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]

MARK = "†"
# Between so many pairs of unrelated values, one correlation in ten reaches 0.3.
_MIN_PAIRS = 20
_PAIRS_OF = dict.fromkeys(("r_merge", "r_meas", "r_pim", "cc_half", "cc_star"), "cc_half_pairs")
_PAIRS_OF |= {"cc_anom": "cc_anom_pairs", "r_meas_anom": "r_meas_anom_pairs"}
_NAMES = {
    "cc_half_pairs": "CC½ and R",
    "r_meas_anom_pairs": "R_meas with I(+) and I(−) apart",
    "cc_anom_pairs": "CC_anom",
}
_MOST_NAMED = 4


def few_pairs(shell: Figures, key: str) -> int | None:
    """Returns the number of pairs behind a figure if they are too few, and else None."""
    pairs = shell.get(_PAIRS_OF.get(key, ""))
    return pairs if pairs and pairs < _MIN_PAIRS and shell[key] is not None else None


def mark_of(shell: Figures, key: str) -> str:
    """Returns the dagger for a figure that rests on too few pairs, and else nothing."""
    return MARK * bool(few_pairs(shell, key))


def notes_on(shells: Sequence[Figures], keys: Sequence[str]) -> list[str]:
    """Returns the note that explains the daggers among these figures of the shells, if any."""
    found = dict.fromkeys(
        f"{_NAMES[_PAIRS_OF[key]]} at {shell['d_max']:.2f} – {shell['d_min']:.2f} Å from {pairs}"
        for shell in shells
        for key in keys
        if (pairs := few_pairs(shell, key))
    )
    named = "; ".join([*found][:_MOST_NAMED] + ["and others"] * (len(found) > _MOST_NAMED))
    note = f"{MARK} From fewer than {_MIN_PAIRS} pairs, too few to rely on: {named}."
    return [note] * bool(found)
