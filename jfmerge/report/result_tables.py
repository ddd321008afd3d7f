"""A summary as tables of text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jfmerge.report.text import number

Figures = Mapping[str, Any]

_MOST_SWEEPS = 200
# Heading, short heading, key and format.
_STATISTICS = (
    ("Observations", "Observations", "observations", ",d"),
    ("Unique reflections", "Unique", "unique", ",d"),
    ("Multiplicity", "Multiplicity", "multiplicity", ".1f"),
    ("Completeness", "Complete", "completeness", ".1%"),
    ("Mean I/σ", "I/σ", "i_over_sigma", ".1f"),
    ("R_merge", "R_merge", "r_merge", ".3f"),
    ("R_meas", "R_meas", "r_meas", ".3f"),
    ("R_meas, hands apart", None, "r_meas_anom", ".3f"),
    ("R_pim", "R_pim", "r_pim", ".3f"),
    ("CC½", "CC½", "cc_half", ".3f"),
    ("Anomalous completeness", None, "anomalous_completeness", ".1%"),
    ("Anomalous multiplicity", None, "anomalous_multiplicity", ".1f"),
    ("CC_anom", "CC_anom", "cc_anom", ".3f"),
)
_CORRECTIONS = {
    "frames": "Scale of each frame",
    "scale": "Smooth scale",
    "decay": "Decay",
    "sweep_b": "B of each sweep",
    "absorption": "Absorption",
    "modules": "Detector modules",
    "detector": "Detector response",
}


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    look: str = ""
    """A class of style.css."""
    bar: float | None = None
    """From 0 to 1, drawn after the last cell."""


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Row]
    look: str = "figures"
    caption: str = ""


def table_one(data_set: Figures, caption: str) -> Table:
    parts = [data_set["overall"], data_set["shells"][0], data_set["shells"][-1]]
    rows = [Row(["Resolution (Å)", *map(_limits, parts)])]
    for heading, _, key, style in _STATISTICS:
        rows.append(Row([heading, *(number(part[key], style) for part in parts)]))
    return Table(["", "Overall", "Inner shell", "Outer shell"], rows, caption=caption)


def shell_table(data_set: Figures) -> Table:
    columns = [(heading, key, style) for _, heading, key, style in _STATISTICS if heading]

    def cells(shell: Figures) -> list[str]:
        return [_limits(shell), *(number(shell[key], style) for _, key, style in columns)]

    rows = [Row(cells(shell)) for shell in data_set["shells"]]
    rows.append(Row(cells(data_set["overall"]), "overall"))
    return Table(["Resolution (Å)", *(column[0] for column in columns)], rows, "figures shells")


def limit_table(resolution: Figures) -> Table:
    def row(name: str, limit: Figures) -> Row:
        remark = "" if limit["reached"] or limit["d"] is None else "the edge of the data"
        return Row([name, number(limit["d"], ".2f"), remark])

    rows = [row("CC½ = 0.3", resolution["cc_half"]), row("I/σ = 2", resolution["i_over_sigma"])]
    rows += [row(f"CC½ = 0.3 along {one['name']}", one) for one in resolution["directions"]]
    return Table(["Limit", "Å", ""], rows)


def correction_table(corrections: Figures) -> Table:
    terms = corrections["terms"]
    most = max([1.0, *(term["gain"] for term in terms.values())])
    rows = [
        Row(
            [_CORRECTIONS.get(name, name), f"{term['strength']:.2g}", f"{term['gain']:,.0f}"],
            bar=term["gain"] / most,
        )
        if term["kept"]
        else Row([_CORRECTIONS.get(name, name), "no help", "-"], "dim", 0)
        for name, term in terms.items()
    ]
    return Table(["Correction", "Prior r.m.s.", "Gain in held-out χ²", ""], rows)


def sweep_table(sweeps: Sequence[Figures], reindexing: Sequence[str]) -> Table:
    operators = reindexing or ["h,k,l"] * len(sweeps)
    rows = [
        Row(
            [
                f"{n} {sweep['name']}",
                f"{sweep['frames_used']} of {sweep['frames']}",
                f"{sweep['wavelength']:.5f}",
                number(sweep["scale"], "#.3g"),
                number(sweep["b"], "z.2f"),
                operator,
            ]
        )
        for n, (sweep, operator) in enumerate(
            zip(sweeps[:_MOST_SWEEPS], operators, strict=False), 1
        )
    ]
    caption = f"The first {len(rows)} of {len(sweeps)}" if len(rows) < len(sweeps) else ""
    headings = ["Sweep", "Frames used", "λ (Å)", "Scale", "B (Å²)", "Indices"]
    return Table(headings, rows, caption=caption)


def row_table(summary: Figures) -> Table:
    total = summary["rows"]["input"]
    counts = {"merged": summary["rows"]["merged"], **summary["dropped"]}
    rows = [
        Row([fate.replace("_", " ").capitalize(), f"{count:,}", f"{count / total:.2%}"])
        for fate, count in counts.items()
    ]
    return Table(["Input rows", "Count", "Share"], rows)


def symmetry_tables(symmetry: Figures) -> Iterator[Table]:
    if rows := [
        Row(
            [
                score["operator"],
                str(score["order"]),
                "yes" if score["in_group"] else "no",
                f"{score['pairs']:,}",
                *(number(score[key], ".2f") for key in ("correlation", "expected", "agreement")),
            ],
            "" if score["in_group"] else "dim",
            min(max(score["agreement"] or 0, 0), 1),
        )
        for score in symmetry["operators"]
    ]:
        headings = ["Operator", "Order", "In group", "Pairs", "CC", "CC if true", "Agreement", ""]
        yield Table(headings, rows)
    if rows := [
        Row(
            [
                axis["reflections"],
                str(axis["order"]),
                str(axis["measured"]),
                axis["verdict"],
                number(axis["period"], "d"),
            ]
        )
        for axis in symmetry["screw_axes"]
    ]:
        yield Table(["Axis", "Order", "Tested", "Screw", "Period"], rows)


def _limits(shell: Figures) -> str:
    return f"{shell['d_max']:.2f} – {shell['d_min']:.2f}"
