"""What a pass prints: a line for each data set that it ended, and one for the whole batch."""

from collections.abc import Mapping
from pathlib import Path

from jfmerge.report.batch_columns import COLUMNS, PAGE, Row, printable

_FIGURES = ("d_min", "completeness", "i_over_sigma", "cc_half")


def row_text(row: Row) -> str:
    if row["state"] != "ok":
        verdict = "failed" if row["state"] == "failed" else "failed, and will be tried again"
        return printable(f"{row['name']}: {verdict}: {row['error']}")
    figures = [
        f"{column.heading} {column.shown(row[column.key])}"
        for column in COLUMNS
        if column.key in _FIGURES and column.shown and row[column.key] is not None
    ]
    figures += [row["search"]] if row["search"] else []
    text = f"{row['name']}: ok: {', '.join([str(row['space_group']), *figures])}"
    return printable(f"{text}; from {_choice(row)}" if row["passed_over"] else text)


def totals_text(totals: Mapping[str, int], output: Path) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sorted(totals.items()))
    return printable(f"{output / PAGE}: {counts or 'no data sets'}")


def survey_text(found: Row) -> str:
    """For a dry run."""
    text = f"would fail: {found['error']}" if found["error"] else _choice(found)
    return printable(f"{found['folder']}: {text}")


def _choice(row: Row) -> str:
    taken, left = (", ".join(Path(n).name for n in row[key]) for key in ("inputs", "passed_over"))
    return f"{taken} (not {left})" if left else taken
