"""The sections of the HTML report: which it has, and what goes into each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.rejection_counts import RejectionMap
from jfmerge.merging.resolution_limits import ResolutionLimits
from jfmerge.report.crystal_forms import correlations_html, form_table
from jfmerge.report.diagnoses import diagnosis_table
from jfmerge.report.frames import FrameViews
from jfmerge.report.limits import anisotropic_lines, corner_lines, cut_text
from jfmerge.report.notes import notes_of, warnings_of
from jfmerge.report.plots import (
    cycle_plot,
    difference_plots,
    error_plots,
    intensity_plots,
    limit_plots,
    resolution_plots,
)
from jfmerge.report.refinement import (
    Cells,
    blob_cells,
    cycle_cells,
    peak_cells,
    refinement_lines,
)
from jfmerge.report.statistics import merged_table_one, shell_table, table_one
from jfmerge.report.svg import Plot, plot_html, rejections_html
from jfmerge.report.tables import (
    Figures,
    Row,
    Table,
    correction_table,
    ellipsoid_table,
    limit_table,
    row_table,
    search_tables,
    sweep_table,
    symmetry_tables,
)
from jfmerge.report.text import (
    error_model_text,
    model_notes,
    notice_text,
    searched_text,
    shadow_text,
    solution_text,
)
from jfmerge.report.wavelength_tables import EXPLANATION, difference_tables, names_text
from jfmerge.scaling.outcome import FrameReport
from jfmerge.symmetry.crystal_forms import Correlations

_MAX_DATA_SETS = _MAX_FORMS = 5
_ZOOM_HINT = "To zoom in, drag across any plot, or choose frames in the table below."


@dataclass(frozen=True, eq=False)
class PlottedArrays:
    """The arrays that the report plots, which summary.json does not hold."""

    frames: FrameReport
    errors: ErrorModel
    limits: ResolutionLimits
    rejections: RejectionMap | None
    correlations: Correlations | None = None


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    hint: str = ""
    """A line that is shown only where the script runs."""
    plots: Sequence[str] = ()
    """Markup from `report.svg`, which has escaped its text. The template inserts it as it is."""
    mask_image: str | None = None
    css_class: str = ""
    tables: Sequence[Table] = ()


def search_sections(summary: Figures, blob_pictures: Sequence[str]) -> Iterator[Section]:
    """Yields the sections of a job that begins with merged data."""
    yield Section(title="Table 1", tables=[merged_table_one(summary)])
    yield from _model_sections(summary, blob_pictures)


def _model_sections(summary: Figures, blob_pictures: Sequence[str]) -> Iterator[Section]:
    if refinement := summary.get("refinement"):
        if blobs := summary["blobs"]:
            yield _blob_section(blobs, blob_pictures)
        if peaks := summary["anomalous_peaks"]:
            yield Section(title="Anomalous peaks", tables=[_table(peak_cells(peaks))])
        yield Section(
            title="Refinement",
            lines=refinement_lines(refinement),
            plots=_drawn([cycle_plot(refinement["cycles"])]),
            css_class="beside",
            tables=[_table(cycle_cells(refinement))],
        )
    if summary.get("mr"):
        yield _search_section(summary["mr"])


def _blob_section(blobs: Sequence[Figures], pictures: Sequence[str]) -> Section:
    # A job without a model need not import what draws them.
    from jfmerge.report.blob_pictures import CAPTION

    return Section(
        title="Blobs",
        lines=[CAPTION] if pictures else [],
        plots=[
            f'<div class="plot"><div class="title"><b>Blob {rank}</b></div>{picture}</div>'
            for rank, picture in enumerate(pictures, 1)
        ],
        css_class="blobs",
        tables=[_table(blob_cells(blobs))],
    )


def _table(cells: Cells) -> Table:
    return Table(cells[0], list(map(Row, cells[1])))


def _search_section(search: Figures) -> Section:
    lines = [f"{solution_text(search)}."] if search["copies"] else []
    lines.append(search["error"] or searched_text(search))
    for model in search["models"]:
        lines += [f"{model['name']}: {', '.join(x)}." for x in [model_notes(model, search)] if x]
    return Section(title="Molecular replacement", lines=lines, tables=list(search_tables(search)))


def merge_sections(
    summary: Figures, plotted: PlottedArrays, mask_image: str | None, blob_pictures: Sequence[str]
) -> Iterator[Section]:
    """Yields the sections of a merge."""
    data_sets = summary["data_sets"][:_MAX_DATA_SETS]
    several = len(data_sets) > 1
    names = [f"{one['wavelength']:.5f} Å, {one['file']}" if several else "" for one in data_sets]
    more = len(summary["data_sets"]) - len(data_sets)
    first, *further = map(partial(table_one, summary), data_sets, names)
    yield Section(
        title="Table 1",
        lines=[
            *(f"{one['file']}: {names_text(one)}" for one in data_sets if "names" in one),
            *(x for one in data_sets for x in (*corner_lines(one), *anisotropic_lines(one)[:1])),
            *([f"summary.json has {more} more data sets."] if more else []),
        ],
        tables=[first, diagnosis_table(summary), *further],
    )
    yield from _model_sections(summary, blob_pictures)
    # A summary of version 0.1.0 has no crystal forms.
    if len(summary["sweeps"]) > 1 and "crystal_forms" in summary:
        found = plotted.correlations
        yield Section(
            title="Crystal forms",
            plots=[correlations_html(found, summary["sweeps"])] if found else [],
            css_class="beside",
            tables=[form_table(summary)],
        )
    frames = FrameViews(plotted.frames, summary["sweeps"])
    tables = [frames.worst(), sweep_table(summary["sweeps"], summary["symmetry"]["reindexing"])]
    yield Section(
        title="By frame",
        lines=frames.legend(),
        hint=_ZOOM_HINT,
        plots=_drawn(frames.plots()),
        css_class="wide",
        tables=[table for table in tables if table.rows],
    )
    for data_set, name in zip(data_sets, names, strict=True):
        yield Section(
            title=f"By resolution: {name}" if name else "By resolution",
            lines=[f"{data_set['file']} is {cut_text(data_set['resolution'])}."],
            plots=_drawn(resolution_plots(data_set["shells"])),
            tables=[shell_table(data_set), limit_table(data_set["resolution"])],
        )
        if cut := data_set.get("anisotropic"):
            yield Section(
                title=f"Anisotropic cut: {cut['file']}",
                lines=anisotropic_lines(data_set),
                tables=[
                    table_one(summary, data_set, "", cut),
                    ellipsoid_table(cut),
                    shell_table(cut),
                ],
            )
    if summary.get("wavelengths"):
        yield Section(
            title="Between wavelengths",
            lines=[f"{summary['wavelengths']['file']} has all the data sets.", EXPLANATION],
            plots=_drawn(difference_plots(summary)),
            tables=[
                Table(headings, [*map(Row, shells), Row(overall, "overall")], caption=caption)
                for caption, headings, (*shells, overall) in difference_tables(summary)
            ],
        )
    of_first = f": {names[0]}" if several else ""
    if plots := [*limit_plots(plotted.limits), *intensity_plots(summary["diagnoses"])]:
        yield Section(title=f"Limits, Wilson plot and twinning{of_first}", plots=_drawn(plots))
    yield Section(
        title="Error model and corrections",
        lines=[error_model_text(summary["error_model"]) + (f"; of {names[0]}" if several else "")],
        plots=_drawn(error_plots(plotted.errors)),
        css_class="beside",
        tables=[correction_table(summary["corrections"])],
    )
    rejections = plotted.rejections
    lines = [] if rejections else ["The input has no detector positions."]
    yield Section(
        title="Rejections and shadow" if summary["shadow"] else "Rejections",
        lines=[*lines, shadow_text(summary["shadow"])] if summary["shadow"] else lines,
        plots=[rejections_html(rejections)] if rejections else [],
        mask_image=mask_image,
        css_class="beside",
        tables=[row_table(summary)],
    )
    symmetry = summary["symmetry"]
    tables = list(symmetry_tables(symmetry))
    yield Section(title="Symmetry", lines=[symmetry["reason"]], tables=tables)
    yield from map(_form_section, summary.get("crystal_forms", [])[1:_MAX_FORMS])


def _form_section(form: Figures) -> Section:
    """Returns the verdict, the warnings and the statistics of a further crystal form."""
    data_sets = form["data_sets"][:_MAX_DATA_SETS]
    return Section(
        title=f"Crystal form: {form['file']}",
        lines=[
            f"Verdict ({form['verdict']['word']}): {form['verdict']['sentence']}",
            *(notice_text(x["code"], x["message"]) for x in (*warnings_of(form), *notes_of(form))),
        ],
        tables=[
            table
            for each in data_sets
            for table in (table_one(form, each, each["file"]), shell_table(each))
        ],
    )


def _drawn(plots: Iterable[Plot]) -> list[str]:
    return [plot_html(plot) for plot in plots]
