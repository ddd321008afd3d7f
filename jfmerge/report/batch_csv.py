"""The data sets of a batch as CSV, safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from jfmerge.report.batch_columns import COLUMNS, Column, Row, printable

# Where the decimal mark is a comma, spreadsheets begin a new cell at each semicolon.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@])""")


def batch_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(column.key for column in COLUMNS)
    writer.writerows([_field(column, row[column.key]) for column in COLUMNS] for row in rows)
    return text.getvalue()


def _field(column: Column, value: Any) -> Any:
    if value is not None and column.written:
        value = column.written(value)
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    return f"{value:.6g}" if isinstance(value, float) else value
