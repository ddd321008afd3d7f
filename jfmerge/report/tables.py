"""The tables of the HTML report, as rows of formatted text taken from a job's summary."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jfmerge.records.rows import listed
from jfmerge.report.limits import criterion_text
from jfmerge.report.text import WITHIN_FORM, number

Figures = Mapping[str, Any]

_MAX_SWEEPS = 200
_CORRECTIONS = {
    "frames": "Scale of each frame",
    "scale": "Smooth scale",
    "decay": "Decay",
    "sweep_b": "B of each sweep",
    "absorption": "Absorption",
    "modules": "Detector modules",
    "detector": "Detector response",
}
_MAX_ROUNDS = 60
_MIN_PROBABILITY = 0.005


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    css_class: str = ""
    """A class in style.css."""
    bar: float | None = None
    """The length of a bar after the last cell, from 0 to 1."""
    zoom: tuple[int, int] | None = None
    """The first and the last index of the frames to which a click on the first cell zooms."""


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Row]
    css_class: str = "figures"
    caption: str = ""
    notes: Sequence[str] = ()
    """Lines below the table."""


def ellipsoid_table(anisotropic: Figures) -> Table:
    """Returns the limits along the axes of the anisotropic file's ellipsoid."""
    rows = [
        Row(
            [
                one["name"],
                f"{one['d']:.2f} ± {one['error']:.2f}",
                "" if one["reached"] else "extrapolated",
            ]
        )
        for one in anisotropic["limits"]
    ]
    return Table(["Axis of the ellipsoid", "Å", ""], rows)


def limit_table(resolution: Figures) -> Table:
    """Returns the resolution limits by CC½ and I/σ, and by CC½ along each direction."""

    def row(name: str, limit: Figures) -> Row:
        remark = "" if limit["reached"] or limit["d"] is None else "the edge of the data"
        return Row([name, number(limit["d"], ".2f"), remark])

    rows = [row("CC½ = 0.3", resolution["cc_half"]), row("I/σ = 2", resolution["i_over_sigma"])]
    rows += [row(f"CC½ = 0.3 along {one['name']}", one) for one in resolution["directions"]]
    rows += [
        row(f"Criterion: {criterion_text(one)}".replace("1/2", "½").replace("sig", "σ"), one)
        for one in resolution.get("criteria", ())
    ]
    return Table(["Limit", "Å", ""], rows)


def correction_table(corrections: Figures) -> Table:
    """Returns each correction with its prior width and its gain in cross-validation."""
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
    """Returns the frames, scale and indexing of each sweep, and how it agrees with its form."""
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
                *([] if len(sweeps) == 1 else _within_form(sweep)),
            ],
            "" if sweep["frames_used"] else "dim",
        )
        for n, (sweep, operator) in enumerate(zip(sweeps[:_MAX_SWEEPS], operators, strict=False), 1)
    ]
    caption = f"The first {len(rows)} of {len(sweeps)}" if len(rows) < len(sweeps) else ""
    headings = ["Sweep", "Frames used", "λ (Å)", "Scale", "B (Å²)", "Indices"]
    headings += ["Form", "R_meas", "CC with form", "ΔCC½", "Cell"] * (len(sweeps) > 1)
    return Table(headings, rows, caption=caption)


def _within_form(sweep: Figures) -> list[str]:
    cell = " ".join(f"{value:.2f}" for value in sweep.get("cell", ()))
    return [*(number(sweep.get(key), style) for _, key, style in WITHIN_FORM), cell]


def row_table(summary: Figures) -> Table:
    """Returns how many input rows were merged, and how many were dropped for each reason."""
    total = summary["rows"]["input"]
    counts = {"merged": summary["rows"]["merged"], **summary["dropped"]}
    rows = [
        Row([reason.replace("_", " ").capitalize(), f"{count:,}", f"{count / total:.2%}"])
        for reason, count in counts.items()
    ]
    return Table(["Input rows", "Count", "Share"], rows)


def symmetry_tables(symmetry: Figures) -> Iterator[Table]:
    """Yields the scores of the symmetry operators, and the tests of screw axes and glide planes."""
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
    if rows := [
        Row(
            [
                f"{each['reflections']}: {each['condition']}",
                "yes" if each["in_group"] else "no",
                str(each["measured"]),
                f"{each['e_squared']:z.3f}",
                f"{each['i_over_sigma']:z.1f}",
            ],
            "" if each["in_group"] else "dim",
        )
        for each in (symmetry.get("small_molecule") or {}).get("conditions", [])
    ]:
        yield Table(["Condition", "In group", "Forbidden", "Their E²", "Their I/σ"], rows)


def search_tables(search: Figures) -> Iterator[Table]:
    """Yields the tables of molecular replacement that have rows, from the summary's part `mr`."""
    tables = [
        _solutions(search),
        _copies(search),
        _models(search),
        _rounds(search),
        _content(search),
    ]
    return (table for table in tables if table.rows)


def _solutions(search: Figures) -> Table:
    most = max([1.0, *(each["llg"] or 0 for each in search["solutions"])])
    rows = [
        Row(
            [
                f"{rank}. {each['space_group']}",
                str(len(each["bodies"])),
                number(each["clashes"], ".0%"),
                number(each["tfz"], ".1f"),
                number(each.get("free_llg"), ",.0f"),
                number(each["llg"], ",.0f"),
            ],
            bar=max(each["llg"] or 0, 0) / most,
        )
        for rank, each in enumerate(search["solutions"], 1)
    ]
    headings = ["Space group", "Bodies", "Clashes", "TFZ", "Free LLG", "LLG", ""]
    return Table(headings, rows, caption="Solutions")


def _copies(search: Figures) -> Table:
    rows = [
        Row(
            [
                copy["body"],
                number(copy["tfz"], ".1f"),
                number(copy["gain"], ",.0f"),
                number(copy["b_shift"], "z.0f"),
                listed(copy.get("pruned", []), " "),
            ]
        )
        for best in search["solutions"][:1]
        for copy in best["bodies"]
    ]
    return Table(["Body", "TFZ", "Gain", "ΔB (Å²)", "Pruned"], rows, caption="The best solution")


def _models(search: Figures) -> Table:
    rows = [
        Row(
            [
                domain["name"],
                "pLDDT" if model["predicted"] else "B",
                f"{domain['residues']} of {model['residues']}",
                listed(domain["range"], " "),
                number(domain.get("expected_llg"), ",.0f"),
                number(domain["rmsd"], ".2f"),
                str(domain["copies"]),
            ]
        )
        for model in search["models"]
        for domain in model["domains"]
    ]
    headings = ["Body", "B column", "Residues", "Range", "Expected LLG", "Error (Å)", "Placed"]
    return Table(headings, rows, caption="Models")


def _rounds(search: Figures) -> Table:
    rounds = search["rounds"]
    rows = [
        Row(
            [
                f"{each['copy']}. {each['body']}",
                each["space_group"],
                *(number(each[key], ".1f") for key in ("rfz", "tfz")),
                number(each["llg"], ",.0f"),
                "yes" if each["kept"] else "no",
            ],
            "" if each["kept"] else "dim",
        )
        for each in rounds[:_MAX_ROUNDS]
    ]
    caption = f"The first {len(rows)} of {len(rounds)} rounds" if rounds[len(rows) :] else "Rounds"
    return Table(["Copy", "Space group", "RFZ", "TFZ", "LLG", "Kept"], rows, caption=caption)


def _content(search: Figures) -> Table:
    rows = [
        Row(
            [
                str(each["copies"]),
                number(each["coefficient"], ".2f"),
                *(number(each[key], ".0%") for key in ("solvent", "probability")),
            ]
        )
        for each in search["content"]
        if (each["probability"] or 0) >= _MIN_PROBABILITY
    ]
    headings = ["Copies", "Å³/Da", "Solvent", "Probability"]
    return Table(headings, rows, caption="Matthews coefficient")
