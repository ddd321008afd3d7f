"""The columns of a batch's data sets, and its rows as CSV and as lines of text.

`COLUMNS` defines the CSV, the JSON and what `batch_page` can show.
"""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jfmerge.report.campaign import blob_figures
from jfmerge.report.space_groups import groups_text, possible_groups
from jfmerge.report.text import printable

PAGE, CSV = "index.html", "datasets.csv"
FULL_PAGE = "index.all.html"
"""The page with every row, when PAGE leaves out rows that some of its readers may not see."""

Row = Mapping[str, Any]


# Where the decimal mark is a comma, spreadsheets begin a new cell at each semicolon.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@])""")


_FIGURES = ("d_min", "completeness", "i_over_sigma", "cc_half")


@dataclass(frozen=True)
class Column:
    key: str
    heading: str | None = None
    source: str | None = None
    """The dotted path of its value in summary.json, or several to try in turn. Without one, the
    batch supplies the value.
    """
    shown: Callable[[Any], str] | None = None
    """Formats a value for the page, if that differs from `written`."""
    written: Callable[[Any], str] | None = None
    """Formats a value for the CSV, if it is neither text nor a number."""
    is_number: bool = False

    def text(self, value: Any) -> str:
        """Returns a value as the page shows it."""
        return printable((self.shown or self.written or str)(value))


def _listed(items: list[str]) -> str:
    return "; ".join(items)


def _cell(cell: list[float]) -> str:
    return " ".join(f"{round(value, 2):g}" for value in cell)


def _position(xyz: list[float]) -> str:
    # A spreadsheet would take a leading minus for a formula.
    return "({:.1f}, {:.1f}, {:.1f})".format(*xyz)


def _codes(warnings: list[dict[str, str]]) -> str:
    return _listed(list(dict.fromkeys(each["code"] for each in warnings)))


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _minute(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def _number(key: str, heading: str, source: str | None, form: str) -> Column:
    return Column(key, heading, source, shown=form.format, is_number=True)


COLUMNS = (
    Column("name", "Data set"),
    Column("state", "State"),
    Column("verdict", "Verdict", "verdict.word"),
    Column("verdict_sentence", source="verdict.sentence"),
    Column("space_group", "Space group", "space_group"),
    Column("cell", "Cell", "cell", written=_cell),
    _number("d_min", "d_min (Å)", "d_min", "{:.2f}"),
    _number("completeness", "Complete", "overall.completeness", "{:.1%}"),
    _number("multiplicity", "Mult.", "overall.multiplicity", "{:.1f}"),
    _number("i_over_sigma", "I/σ", "overall.i_over_sigma", "{:.1f}"),
    _number("r_meas", "R_meas", "overall.r_meas", "{:.3f}"),
    _number("cc_half", "CC½", "overall.cc_half", "{:.3f}"),
    _number("isa", "ISa", "error_model.isa", "{:.1f}"),
    Column("search", "Search", "mr.verdict"),
    Column("search_reason", source="mr.reason"),
    _number("copies", "Copies", "mr.copies", "{:d}"),
    _number("llg", "LLG", "mr.llg", "{:.0f}"),
    _number("tfz", "TFZ", "mr.tfz", "{:.1f}"),
    _number("r_free", "R_free", "refinement.r_free mr.r_free", "{:.3f}"),
    Column("fit", "Fit", "blobs"),
    _number("blob_score", "Best blob", "blobs", "{:.1f}"),
    Column("blob_site", "Site", "blobs"),
    Column("blob_position", source="blobs", written=_position),
    Column("recurring_blobs", "Recurring blobs", "blobs", written=_listed),
    Column("warnings", "Warnings", "warnings", written=_codes),
    Column("ended", "Ended", shown=_minute, written=_time, is_number=True),
    _number("seconds", "Time (s)", None, "{:.1f}"),
    Column("files", "Files", written=_listed),
    Column("error"),
    Column("fault"),
    Column("failures"),
    Column("job"),
    Column("folder", "From"),
    Column("inputs", written=_listed),
    Column("passed_over", written=_listed),
    Column("label", "Data set"),
    Column("other_space_groups", written=_listed),
)

_FIRST_HEADER = (
    "name,state,verdict,verdict_sentence,space_group,cell,d_min,completeness,multiplicity,"
    "i_over_sigma,r_meas,cc_half,isa,search,search_reason,copies,llg,tfz,r_free,warnings,ended,"
    "seconds,files,error,fault,failures,job,folder,inputs,passed_over"
)
_BY_KEY = {column.key: column for column in COLUMNS}
FIRST_COLUMNS = tuple(_BY_KEY[key] for key in _FIRST_HEADER.split(","))
"""The columns of the first release. They keep their places in the CSV."""
_CSV_COLUMNS = (*FIRST_COLUMNS, *(column for column in COLUMNS if column not in FIRST_COLUMNS))


def figures_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of a summary that the columns show, by column key, and its blobs."""
    figures = {}
    if quoted := summary.get("without_corners"):
        summary = {**summary, "overall": quoted}
    for column in COLUMNS:
        if column.source is not None and column.source != "blobs":
            values = (_value_at(summary, path) for path in column.source.split())
            figures[column.key] = next((value for value in values if value is not None), None)
    return figures | {"other_space_groups": possible_groups(summary)[1:]} | blob_figures(summary)


def groups_of(row: Row) -> list[str]:
    """Returns a row's space group, followed by those that fit as well."""
    return [row["space_group"], *(row["other_space_groups"] or ())] if row["space_group"] else []


def _value_at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def batch_csv(rows: Sequence[Row], columns: Sequence[Column] = _CSV_COLUMNS) -> str:
    """Returns the rows as CSV, with any text that a spreadsheet would run as a formula disarmed."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(column.key for column in columns)
    writer.writerows([_field(column, row[column.key]) for column in columns] for row in rows)
    return text.getvalue()


def _field(column: Column, value: Any) -> Any:
    if value is not None and column.written:
        value = column.written(value)
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    return f"{value:.6g}" if isinstance(value, float) else value


def row_text(row: Row) -> str:
    """Returns the line that a pass prints when a data set has ended."""
    if row["state"] != "ok":
        verdict = "failed" if row["state"] == "failed" else "failed, and will be tried again"
        return printable(f"{row['label']}: {verdict}: {row['error']}")
    figures = [
        f"{column.heading} {column.shown(row[column.key])}"
        for column in COLUMNS
        if column.key in _FIGURES and column.shown and row[column.key] is not None
    ]
    figures += [row["search"]] if row["search"] else []
    if row["blob_score"] is not None:
        figures += [] if row["r_free"] is None else [f"R_free {row['r_free']:.3f}"]
        figures += [f"best blob {row['blob_score']:.1f}" if row["blob_score"] else "no blob"]
    figures += [f"verdict {row['verdict']}"] if row["verdict"] else []
    text = f"{row['label']}: ok: {', '.join([groups_text(groups_of(row), 2), *figures])}"
    return printable(f"{text}; from {_choice(row)}" if row["passed_over"] else text)


def totals_text(totals: Mapping[str, int], output: Path) -> str:
    """Returns the line with the number of data sets in each state."""
    counts = ", ".join(f"{count} {state}" for state, count in sorted(totals.items()))
    return printable(f"{output / PAGE}: {counts or 'no data sets'}")


def survey_text(found: Row) -> str:
    """Returns the line that a dry run prints for a data set."""
    text = f"would fail: {found['error']}" if found["error"] else _choice(found)
    return printable(f"{found['folder']}: {text}")


def _choice(row: Row) -> str:
    taken, left = (", ".join(Path(n).name for n in row[key]) for key in ("inputs", "passed_over"))
    return f"{taken} (not {left})" if left else taken
