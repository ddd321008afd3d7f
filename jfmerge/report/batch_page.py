"""The data sets of a batch as one sortable page that needs no network."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote

from jfmerge.report.batch_columns import CSV, REPORT, Column, Row, page_columns, printable
from jfmerge.report.templating import render


def batch_page(title: str, rows: Sequence[Row], full_page: str | None = None) -> str:
    """`full_page` is the name of the page that has the rows which this one lacks."""
    return render(
        "batch_page.html",
        title=title,
        rows=rows,
        columns=page_columns(rows),
        totals=sorted(Counter(row["state"] for row in rows).items()),
        now=f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}",
        csv=CSV,
        full_page=full_page,
        report=REPORT,
        shown=_shown,
        link=_link,
    )


def _shown(column: Column, value: Any) -> str:
    return printable((column.shown or column.written or str)(value))


def _link(name: str, file: str) -> str:
    """Always relative, even for a folder called javascript:."""
    return f"./{quote(name, safe='')}/{file}"
