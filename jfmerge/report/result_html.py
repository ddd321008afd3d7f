"""A result as a piece of HTML: its verdict, tables and plots."""

from collections.abc import Iterable, Iterator

from jfmerge.report.detector_map import rejections_html
from jfmerge.report.diagnosis_plots import error_plots, intensity_plots, limit_plots
from jfmerge.report.diagnosis_table import diagnosis_table
from jfmerge.report.findings import Findings
from jfmerge.report.plot import Plot, plot_html
from jfmerge.report.result_layout import Section, laid_out, search_laid_out
from jfmerge.report.result_plots import frame_plots, resolution_plots
from jfmerge.report.result_tables import (
    Figures,
    correction_table,
    limit_table,
    row_table,
    shell_table,
    sweep_table,
    symmetry_tables,
    table_one,
)
from jfmerge.report.search_tables import search_tables
from jfmerge.report.text import error_model_text, searched_text, shadow_text, solution_text

_MOST_DATA_SETS = 5


def result_html(summary: Figures, findings: Findings, shadow_picture: str | None = None) -> str:
    """`shadow_picture` is HTML."""
    return laid_out(summary, _sections(summary, findings, shadow_picture))


def search_html(summary: Figures) -> str:
    """For a job that only searches."""
    return search_laid_out(summary, _search(summary["mr"]))


def _search(search: Figures) -> Section:
    lines = [f"{solution_text(search)}."] if search["copies"] else []
    lines.append(search["error"] or searched_text(search))
    lines += [f"Files: {', '.join(search['files'])}."] if search["files"] else []
    return Section(title="Molecular replacement", lines=lines, tables=list(search_tables(search)))


def _sections(summary: Figures, findings: Findings, shadow: str | None) -> Iterator[Section]:
    data_sets = summary["data_sets"][:_MOST_DATA_SETS]
    several = len(data_sets) > 1
    names = [f"{one['wavelength']:.5f} Å, {one['file']}" if several else "" for one in data_sets]
    more = len(summary["data_sets"]) - len(data_sets)
    yield Section(
        title="Table 1",
        lines=[f"summary.json has {more} more data sets."] if more else [],
        tables=[*map(table_one, data_sets, names), diagnosis_table(summary["diagnoses"])],
    )
    if summary.get("mr"):
        yield _search(summary["mr"])
    yield Section(
        title="By frame",
        pictures=_drawn(frame_plots(findings.frames, summary["sweeps"])),
        look="wide",
        tables=[sweep_table(summary["sweeps"], summary["symmetry"]["reindexing"])],
    )
    for data_set, name in zip(data_sets, names, strict=True):
        yield Section(
            title=f"By resolution: {name}" if name else "By resolution",
            pictures=_drawn(resolution_plots(data_set["shells"])),
            tables=[shell_table(data_set), limit_table(data_set["resolution"])],
        )
    of_first = f": {names[0]}" if several else ""
    if plots := [*limit_plots(findings.limits), *intensity_plots(summary["diagnoses"])]:
        yield Section(title=f"Limits, Wilson plot and twinning{of_first}", pictures=_drawn(plots))
    yield Section(
        title="Error model and corrections",
        lines=[error_model_text(summary["error_model"]) + (f"; of {names[0]}" if several else "")],
        pictures=_drawn(error_plots(findings.errors)),
        look="beside",
        tables=[correction_table(summary["corrections"])],
    )
    rejections = findings.rejections
    pictures = [rejections_html(rejections)] if rejections else []
    lines = [] if rejections else ["The input has no detector positions."]
    yield Section(
        title="Rejections and shadow" if summary["shadow"] else "Rejections",
        lines=[*lines, shadow_text(summary["shadow"])] if summary["shadow"] else lines,
        pictures=[*pictures, shadow] if shadow else pictures,
        look="beside",
        tables=[row_table(summary)],
    )
    symmetry = summary["symmetry"]
    tables = list(symmetry_tables(symmetry))
    yield Section(title="Symmetry", lines=[symmetry["reason"]], tables=tables)


def _drawn(plots: Iterable[Plot]) -> list[str]:
    return [plot_html(plot) for plot in plots]
