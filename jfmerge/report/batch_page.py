"""The data sets of a batch as one page that filters and sorts, and needs no network.

Each data set has a line of columns. What finds no room there on a laptop's screen goes into a
second line, with its warnings.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any
from urllib.parse import quote

import gemmi

from jfmerge.report.batch import COLUMNS, CSV, Column, Row, groups_of
from jfmerge.report.listing import MAIN_FILES
from jfmerge.report.notes import is_note
from jfmerge.report.templating import render
from jfmerge.report.verdicts import LOOKS

_REPORT = "report.html"

# The columns in their order on the page, each with its least width in pixels.
_WIDTHS = {
    "label": 150,
    "state": 68,
    "verdict": 66,
    "space_group": 98,
    "cell": 150,
    "d_min": 46,
    "completeness": 72,
    "multiplicity": 44,
    "i_over_sigma": 44,
    "r_meas": 52,
    "cc_half": 48,
    "isa": 42,
    "search": 62,
    "copies": 54,
    "llg": 50,
    "tfz": 42,
    "r_free": 48,
    "fit": 46,
    "blob_score": 46,
    "blob_site": 150,
    "ended": 124,
    "seconds": 50,
    "files": 156,
}
# A screen of 1,280 pixels, less the margins and a scroll bar.
_ROOM = 1236
_FIRST_TO_MOVE = ("seconds", "ended", "cell", "blob_site", "copies")
_ALWAYS = ("label", "state", "files")
_RANKS = {
    "state": ("ok", "running", "pending", "settling", "retry", "failed", "gone"),
    **{key: tuple(words) for key, words in LOOKS.items()},
}
"""The words of a column from the best to the worst, which is how it sorts."""
_MOST_MAIN_FILES = 4


def batch_page(title: str, rows: Sequence[Row], full_page: str | None = None) -> str:
    """Returns the page. `full_page` names the page with the rows that this one leaves out."""
    columns, second_line = _layout(rows)
    counts = {key: Counter(row[key] for row in rows) for key in _RANKS}
    return render(
        "batch_page.html",
        **_heading(title, rows),
        full_page=full_page,
        is_campaign=any(row["blob_score"] is not None for row in rows),
        rows=[_shown(row, columns, second_line) for row in rows],
        columns=columns,
        second_line=second_line,
        widths=[_WIDTHS[column.key] for column in columns],
        choices={
            key: [(word, counts[key][word]) for word in words if counts[key][word]]
            for key, words in _RANKS.items()
        },
        ranks=_RANKS,
        looks=LOOKS,
    )


def _layout(rows: Sequence[Row]) -> tuple[list[Column], list[Column]]:
    """Returns the columns in which any data set has a value: the table's, and the second line's."""
    keys = [key for key in _WIDTHS if key in _ALWAYS or any(x[key] is not None for x in rows)]
    moved = []
    for key in _FIRST_TO_MOVE:
        if key in keys and sum(map(_WIDTHS.__getitem__, keys)) > _ROOM:
            keys.remove(key)
            moved.append(key)
    by_key = {column.key: column for column in COLUMNS}
    return [by_key[key] for key in keys], [by_key[key] for key in _WIDTHS if key in moved]


def _shown(row: Row, columns: Sequence[Column], second_line: Sequence[Column]) -> dict[str, Any]:
    """Returns a row with what the template shows of it."""
    groups, files, notices = groups_of(row), row["files"] or [], row["warnings"] or []
    codes = list(dict.fromkeys(each["code"] for each in notices))
    texts = {
        column.key: column.text(row[column.key])
        for column in (*columns, *second_line)
        if row[column.key] is not None and column.key != "files"
    }
    words = [
        *(row[key] or "" for key in ("label", "name", "error", "blob_site", *_RANKS)),
        *(row["inputs"] or ()),
        *codes,
        *(code.replace("_", " ") for code in codes),
        *map(_symbols, groups),
    ]
    main = [name for name in files if MAIN_FILES.fullmatch(name)]
    # With many wavelengths and forms, the model must not be crowded out.
    refined = [name for name in main if name.startswith("refined")]
    merged = [name for name in main if name not in refined][: _MOST_MAIN_FILES - len(refined)]
    return {
        **row,
        "texts": texts,
        "groups": groups,
        "warning_names": [code.replace("_", " ") for code in codes if not is_note(code)],
        "note_names": [code.replace("_", " ") for code in codes if is_note(code)],
        "notices": [(is_note(each["code"]), each["message"]) for each in notices],
        "words": " ".join(words),
        "address": _link(row["name"], ""),
        "report": _REPORT if _REPORT in files else None,
        "main_files": [*merged, *refined] or [name for name in files if name.endswith(".log")],
    }


@cache
def _symbols(group: str) -> str:
    """Returns a space group's full symbol and its short one, such as P21 or H32, without spaces."""
    known = gemmi.find_spacegroup_by_name(group)
    return f"{group.replace(' ', '')} {known.short_name() if known else ''}"


def _heading(title: str, rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "title": title,
        "totals": sorted(Counter(row["state"] for row in rows).items()),
        "now": f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "csv": CSV,
    }


def _link(name: str, file: str) -> str:
    """Returns a link that is always relative, even for a folder called "javascript:"."""
    return f"./{quote(name, safe='')}/{file}"
