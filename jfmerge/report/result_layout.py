"""The HTML around a result's tables and plots. All text is escaped here.

Every job writes this, and importing Jinja would take several times as long as the whole page.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from jfmerge.report.result_tables import Figures, Row, Table
from jfmerge.report.text import data_text, number

_SUBSCRIPT = re.compile(r"^(R|CC)_(merge|meas|pim|anom|free)\b")
_SEARCH_LOOKS = {"solved": "good", "partial": "caution", "not solved": "poor"}
# In a notebook that is not trusted, Jupyter removes SVG's tags and leaves their text.
_UNTRUSTED = '<svg style="display: none"><text>Trust this notebook to see its plots.</text></svg>'


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    pictures: Sequence[str] = ()
    """HTML."""
    look: str = ""
    """A class of style.css."""
    tables: Sequence[Table] = ()


def laid_out(summary: Figures, sections: Iterable[Section]) -> str:
    return _styled([*_heading(summary), *_verdict(summary), _UNTRUSTED, *map(_section, sections)])


def search_laid_out(summary: Figures, section: Section) -> str:
    """For a job that only searches."""
    heading = _titled(summary, [], f"{data_text(summary)}. Searched")
    return _styled([*heading, _search_verdict(summary["mr"]), _section(section)])


def _styled(parts: Iterable[str]) -> str:
    style = (Path(__file__).with_name("templates") / "style.css").read_text("utf-8")
    return f"<style>{style}</style>\n" + _div("jfm result", "\n".join(parts))


def _div(look: str, html: str) -> str:
    return f'<div class="{escape(look)}">{html}</div>'


def _heading(summary: Figures) -> list[str]:
    facts = [
        f"λ {summary['wavelength']:.5f} Å",
        f"ISa {number(summary['error_model']['isa'], '.1f')}",
    ]
    (first, *others), rows = summary["sweeps"], summary["rows"]
    origin = (
        f"{first['name'] or 'Arrays'}{' and more' * bool(others)}: {rows['merged']:,} of "
        f"{rows['input']:,} rows merged"
    )
    return _titled(summary, facts, origin)


def _titled(summary: Figures, facts: Sequence[str], origin: str) -> list[str]:
    title = escape(f"{summary['space_group']} to {summary['d_min']:.2f} Å")
    facts = ["cell " + " ".join(f"{value:.2f}" for value in summary["cell"]), *facts]
    origin += (
        f" by jfmerge {summary['jfmerge']} in {summary['seconds']['total']:.1f} s on "
        f"{summary['hardware']}."
    )
    if summary["resumed"]:
        origin += f" Taken from an earlier run: {', '.join(summary['resumed']).replace('_', ' ')}."
    return [
        _div("heading", title + "".join(f" <span>{fact}</span>" for fact in facts)),
        _div("line dim", escape(origin)),
    ]


def _verdict(summary: Figures) -> Iterable[str]:
    verdict = summary["verdict"]
    word, informs = verdict["word"], verdict["informs"]
    yield _div(f"verdict {word}", f"<b>{escape(word)}</b> {escape(verdict['sentence'])}")
    if summary.get("mr"):
        yield _search_verdict(summary["mr"])
    for warning in sorted(summary["warnings"], key=lambda warning: warning["code"] in informs):
        look = "notice informs" if warning["code"] in informs else "notice"
        yield _div(look, f"<b>{escape(warning['code'])}</b>: {escape(warning['message'])}")


def _search_verdict(search: Figures) -> str:
    word = search["verdict"]
    return _div(f"verdict {_SEARCH_LOOKS[word]}", f"<b>{word}</b> {escape(search['reason'])}")


def _section(section: Section) -> str:
    content = _div("plots", "\n".join(section.pictures)) + "".join(map(_table, section.tables))
    lines = "".join(_div("line", escape(line)) for line in section.lines)
    return _div("heading", escape(section.title)) + lines + _div(f"section {section.look}", content)


def _table(table: Table) -> str:
    rows = "\n".join(map(_row, table.rows))
    return _div(
        "scroll",
        f'<table class="{table.look}"><caption>{escape(table.caption)}</caption>'
        f"<thead><tr>{_cells('th', table.headings)}</tr></thead><tbody>{rows}</tbody></table>",
    )


def _row(row: Row) -> str:
    cells = _cells("td", row.cells)
    if row.bar is not None:
        bar = _div("bar running", f'<span style="width:{row.bar:.1%}"></span>')
        cells += f"<td>{bar}</td>"
    return f'<tr class="{row.look}">{cells}</tr>'


def _cells(tag: str, texts: Sequence[str]) -> str:
    marked = (_SUBSCRIPT.sub(r"\1<sub>\2</sub>", escape(text)) for text in texts)
    return "".join(f"<{tag}>{html}</{tag}>" for html in marked)
