"""The columns of a batch's page, CSV and JSON. A new one needs only its line here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

PAGE, CSV = "index.html", "datasets.csv"
FULL_PAGE = "index.all.html"
"""Has every row, where PAGE leaves out those that some of its readers may not see."""

REPORT = "report.html"
FILES = (
    REPORT,
    "merged.mtz",
    "unmerged.mtz",
    "placed.pdb",
    "partial.pdb",
    "phased.mtz",
    "summary.json",
    "jfmerge.log",
)
"""Those that a row links to, where the job has left them."""
FILES_OF_A_FAILURE = ("summary.json", "jfmerge.log")

Row = Mapping[str, Any]


def _listed(items: list[str]) -> str:
    return "; ".join(items)


def _cell(cell: list[float]) -> str:
    return " ".join(f"{round(value, 2):g}" for value in cell)


def _codes(warnings: list[dict[str, str]]) -> str:
    return _listed(list(dict.fromkeys(each["code"] for each in warnings)))


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _minute(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


@dataclass(frozen=True)
class Column:
    key: str
    heading: str | None = None
    """None keeps it off the page."""
    source: str | None = None
    """Its place in summary.json, with dots. Without one, the batch supplies it.

    Columns with one stand together, since on the page an error takes their place.
    """
    shown: Callable[[Any], str] | None = None
    """For the page, where it differs from `written`."""
    written: Callable[[Any], str] | None = None
    """For the CSV, where a value is neither text nor a number."""
    is_number: bool = False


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
    _number("r_free", "R_free", "mr.r_free", "{:.3f}"),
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
)


def page_columns(rows: Sequence[Row]) -> list[Column]:
    """Those of the search only where a data set has had one."""
    searched = any(row["search"] for row in rows)
    return [
        column
        for column in COLUMNS
        if column.heading and (searched or not (column.source or "").startswith("mr."))
    ]


def figures_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a summary that the columns show."""
    figures = {}
    for column in COLUMNS:
        if column.source is not None:
            value: Any = summary
            for key in column.source.split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
            figures[column.key] = value
    return figures


def printable(text: str) -> str:
    """With escapes for line breaks, terminal codes and bytes that are not UTF-8."""
    plain = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in plain)
