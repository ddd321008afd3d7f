"""Telling notes from warnings.

The summary's `warnings` hold both. They are told apart by code, so older summaries have notes too.
"""

from collections.abc import Mapping
from typing import Any

# Good news, and plain facts that ask nothing of the user.
_NOTES = frozenset(
    {
        "anomalous_signal",
        "earlier_scaling_ignored",
        "export_rounded",
        "reindexed_to_reference",
        "space_group_changed",
        "sweeps_reindexed",
        "two_references",
    }
)


def is_note(code: str) -> bool:
    """Returns whether an entry of the summary's `warnings` with this code is only a note."""
    return code in _NOTES


def label_of(code: str) -> str:
    """Returns the words before the message of a note or a warning."""
    return f"{'Note' if is_note(code) else 'Warning'} ({code})"


def notes_of(summary: Mapping[str, Any]) -> list[dict[str, str]]:
    """Returns the notes of a summary, each with its `code` and `message`."""
    return [each for each in summary.get("warnings", ()) if is_note(each["code"])]


def warnings_of(summary: Mapping[str, Any]) -> list[dict[str, str]]:
    """Returns the summary's `warnings` without the notes."""
    return [each for each in summary.get("warnings", ()) if not is_note(each["code"])]
