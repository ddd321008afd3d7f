"""The report's tables of merging statistics: Table 1, and the table of shells.

A figure that rests on too few pairs of half sets is marked, and a note under the table says so.
"""

from collections.abc import Iterator, Sequence

from jfmerge.report.limits import quoted
from jfmerge.report.space_groups import space_group_text
from jfmerge.report.tables import Figures, Row, Table
from jfmerge.report.text import number, radiation_text

# Between so many pairs of unrelated values, one correlation in ten reaches 0.3.
_MIN_PAIRS = 20
_PAIRS_OF = dict.fromkeys(("r_merge", "r_meas", "r_pim", "cc_half", "cc_star"), "cc_half_pairs")
_PAIRS_OF |= {"cc_anom": "cc_anom_pairs"}
_MOST_NAMED = 4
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


def few_pairs(shell: Figures, key: str) -> int | None:
    """Returns the number of pairs behind a figure if they are too few, and else None."""
    pairs = shell.get(_PAIRS_OF.get(key, ""))
    return pairs if shell[key] is not None and pairs and pairs < _MIN_PAIRS else None


def figure(shell: Figures, key: str, style: str) -> str:
    """Returns a shell's figure, with a dagger if it rests on too few pairs."""
    return number(shell[key], style) + "†" * bool(few_pairs(shell, key))


def notes_on(shells: Sequence[Figures]) -> list[str]:
    """Returns the note that explains the daggers among the figures of these shells, if any."""
    found = dict.fromkeys(
        f"{name} at {_limits(shell)} Å from {pairs}"
        for shell in shells
        for name, key in (("CC½ and R", "cc_half"), ("CC_anom", "cc_anom"))
        if (pairs := few_pairs(shell, key))
    )
    named = "; ".join([*found][:_MOST_NAMED] + ["and others"] * (len(found) > _MOST_NAMED))
    return [f"† From fewer than {_MIN_PAIRS} pairs, too few to rely on: {named}."] * bool(found)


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
    return Table(headings, rows, "figures shells", notes=[*notes_on(shells), *_on_dashes(rows)])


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
    if is_first and "diagnoses" in form:
        rows.append(Row(["Wilson B (Å²)", _wilson_b(form["diagnoses"]["wilson"])]))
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
    notes = [*notes_on(parts), *_on_dashes(rows)]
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


def _wilson_b(wilson: Figures | None) -> str:
    if wilson is None or wilson["slope_b"] is None:
        return _NOT_MEASURED
    return f"{wilson['slope_b']:.1f} (plain slope)" if wilson["b"] is None else f"{wilson['b']:.1f}"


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
