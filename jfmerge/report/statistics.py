"""The report's tables of merging statistics: Table 1, and the table of shells.

A figure that rests on too few pairs of half sets is marked, and a note under the table says so.
"""

from collections.abc import Iterator, Sequence

from jfmerge.report.few_pairs import mark_of, notes_on
from jfmerge.report.limits import quoted
from jfmerge.report.space_groups import space_group_text
from jfmerge.report.tables import Figures, Row, Table
from jfmerge.report.text import number, radiation_text
from jfmerge.report.wilson import mean_b_note, quoted_b

# Heading in Table 1, heading in the table of shells, key and format.
_STATISTICS = (
    ("Observations", "Observations", "observations", ",d"),
    ("Unique reflections", "Unique", "unique", ",d"),
    ("Multiplicity", "Multiplicity", "multiplicity", ".1f"),
    ("Completeness", "Complete", "completeness", ".1%"),
    ("Ellipsoidal completeness", "Ellipsoidal", "ellipsoidal_completeness", ".1%"),
    ("Mean I/σ", "I/σ", "i_over_sigma", ".1f"),
    ("R_merge", "R_merge", "r_merge", ".3f"),
    ("R_meas", "R_meas", "r_meas", ".3f"),
    ("R_meas, I(+) and I(−) apart", None, "r_meas_anom", ".3f"),
    ("R_pim", "R_pim", "r_pim", ".3f"),
    ("CC½", "CC½", "cc_half", ".3f"),
    ("CC*", None, "cc_star", ".3f"),
    ("Anomalous completeness", None, "anomalous_completeness", ".1%"),
    ("Anomalous multiplicity", None, "anomalous_multiplicity", ".1f"),
    ("CC_anom", "CC_anom", "cc_anom", ".3f"),
)
_NOT_MEASURED = "not measured"


def figure(shell: Figures, key: str, style: str) -> str:
    """Returns a shell's figure, with a dagger if it rests on too few pairs."""
    return number(shell[key], style) + mark_of(shell, key)


def shell_table(data_set: Figures) -> Table:
    """Returns the statistics of each resolution shell, with the overall ones in the last row."""
    columns = [
        (heading, key, style) for _, heading, key, style in _statistics_of(data_set) if heading
    ]
    shells = [*data_set["shells"], data_set["overall"]]
    *cells, overall = (
        [_limits(shell), *(figure(shell, key, style) for _, key, style in columns)]
        for shell in shells
    )
    rows = [*map(Row, cells), Row(overall, "overall")]
    headings = ["Resolution (Å)", *(column[0] for column in columns)]
    notes = [*notes_on(shells, [key for _, key, _ in columns]), *_on_dashes(rows)]
    return Table(headings, rows, "figures shells", notes=notes)


def table_one(form: Figures, data_set: Figures, caption: str, cut: Figures | None = None) -> Table:
    """Returns Table 1 of a data set, or of its anisotropic `cut`.

    `form` is the summary, or one of its further `crystal_forms`. The first data set's table ends
    with the refinement, if there is one.
    """
    is_first, shown = data_set is form["data_sets"][0], quoted(cut or data_set)
    parts = [shown["overall"], shown["shells"][0], shown["shells"][-1]]
    rows = _crystal_rows(space_group_text(form), form["cell"])
    rows.append(_wavelength_row(data_set["wavelength"], form))
    # Only a form's first data set is examined.
    notes = []
    if is_first and "diagnoses" in form:
        rows.append(Row(["Wilson B (Å²)", _wilson_b(form)]))
        notes = mean_b_note(form)
    isa = data_set["error_model"]["isa"]
    rows += [
        Row(["ISa", _NOT_MEASURED if isa is None else f"{isa:.1f}"]),
        Row(["", "Overall", "Inner shell", "Outer shell"], "columns"),
        Row(["Resolution (Å)", *map(_limits, parts)]),
        *(
            Row([heading, *(figure(part, key, style) for part in parts)])
            for heading, _, key, style in _statistics_of(shown)
        ),
    ]
    notes += [*notes_on(parts, [each[2] for each in _statistics_of(shown)]), *_on_dashes(rows)]
    if is_first and cut is None and form.get("refinement"):
        rows += _refinement_rows(form)
    return Table(["Data", "", "", ""], rows, "one", caption, notes)


def merged_table_one(summary: Figures) -> Table:
    """Returns Table 1 of a job that begins with merged data, and so has no merging statistics."""
    data = summary["data"]
    rows = [
        *_crystal_rows(space_group_text(summary), summary["cell"]),
        _wavelength_row(data.get("wavelength"), summary),
        Row(["Resolution limit (Å)", f"{summary['d_min']:.2f}"]),
        Row(["Unique reflections", f"{data['reflections']:,}"]),
        *(_refinement_rows(summary) if summary.get("refinement") else ()),
    ]
    note = "Take the merging statistics and the Wilson B from the merge that made the data."
    return Table(["Data", ""], rows, "one", notes=[note])


def _crystal_rows(groups: str, cell: Sequence[float]) -> list[Row]:
    return [
        Row(["Space group", groups]),
        Row(["a, b, c (Å)", ", ".join(f"{edge:.2f}" for edge in cell[:3])]),
        Row(["α, β, γ (°)", ", ".join(f"{angle:.2f}".removesuffix(".00") for angle in cell[3:])]),
    ]


def _wavelength_row(wavelength: float | None, summary: Figures) -> Row:
    known = ", ".join([f"{wavelength:.5f}", *radiation_text(summary)]) if wavelength else ""
    return Row(["Wavelength (Å)", known or "not in the input"])


def _wilson_b(form: Figures) -> str:
    if (found := quoted_b(form)) is None:
        return _NOT_MEASURED
    b, is_plain = found
    remarks = ["plain slope"] * is_plain + ["at the wavelengths' mean B"] * bool(mean_b_note(form))
    return f"{b:.1f}" + f" ({', '.join(remarks)})" * bool(remarks)


def _refinement_rows(summary: Figures) -> Iterator[Row]:
    refinement = summary["refinement"]
    free, waters = refinement["free_set"], refinement["waters"]
    yield Row(["Refinement", ""], "columns")
    # The model's frame may have other axes than the data.
    own = _crystal_rows(refinement["space_group"], refinement["cell"])
    if own != _crystal_rows(summary["space_group"], summary["cell"]):
        yield from own
    r_free = _NOT_MEASURED
    if refinement["r_free"] is not None:
        r_free = f"{refinement['r_free']:.3f}" + " (new flags: may be too low)" * free["is_biased"]
    yield from map(
        Row,
        [
            ["Resolution (Å)", _limits(refinement)],
            ["Reflections, working set", f"{refinement['reflections'] - free['reflections']:,}"],
            ["Reflections, free set", f"{free['reflections']:,}"],
            ["R_work", f"{refinement['r_work']:.3f}"],
            ["R_free", r_free],
            ["Atoms, without waters", f"{refinement['atoms'] - waters:,}"],
            ["Waters", f"{waters:,}"],
            ["Mean B (Å²)", f"{refinement['mean_b']:.1f}"],
            ["R.m.s. bonds (Å)", f"{refinement['rms_bonds']:.3f}"],
            ["R.m.s. angles (°)", f"{refinement['rms_angles']:.2f}"],
        ],
    )
    if twin := refinement["twin"]:
        yield Row(["Twin law, fraction", f"{twin['law']}, {twin['fraction']:.2f}"])


def _statistics_of(data_set: Figures) -> list[tuple[str, str | None, str, str]]:
    return [each for each in _STATISTICS if each[2] in data_set["overall"]]


def _on_dashes(rows: Sequence[Row]) -> list[str]:
    return ["A dash: the data give no figure."] * any("-" in row.cells for row in rows)


def _limits(shell: Figures) -> str:
    # The refinement in an earlier version's summary has no d_max.
    return " – ".join(f"{shell[key]:.2f}" for key in ("d_max", "d_min") if key in shell)
