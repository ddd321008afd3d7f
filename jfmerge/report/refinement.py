"""A refinement's part of the summary as sentences and tables, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from jfmerge.report.verdicts import fit_words

Figures = Mapping[str, Any]
Cells = tuple[list[str], list[list[str]]]
"""The headings and the rows of a table."""

_FREE_SETS = {"file": "the file's", "reference": "the reference's", "new": "new"}
_MOST_HELD = 6


def verdict_of(summary: Figures) -> tuple[str, str]:
    """Returns a word for the fit, and a sentence with the R factors and what the maps show."""
    refinement, blobs = summary["refinement"], summary["blobs"]
    sentence = r_factor_text(refinement)
    if refinement["fit"] == "none":
        is_placed = (summary.get("mr") or {}).get("verdict") == "solved"
        advice = " as it is: it is placed, but needs rebuilding" * is_placed
        return fit_words("none"), f"{sentence}. The model does not explain the data{advice}."
    found = "There are no blobs"
    if blobs:
        found = f"The best blob has a score of {blobs[0]['score']:.1f}"
        found += "".join(f", near {residue}" for residue in blobs[0]["residues"][:1])
    return fit_words(refinement["fit"]), f"{sentence}. {found}."


def r_factor_text(refinement: Figures) -> str:
    """Returns R and R_free, with a word on a free set that the model has probably seen."""
    text = f"R {refinement['r_work']:.3f}"
    if refinement["r_free"] is None:
        return f"{text}, and no R_free"
    bias = " (from new flags, so it may be too low)" * refinement["free_set"]["is_biased"]
    return f"{text}, R_free {refinement['r_free']:.3f}{bias}"


def refinement_lines(refinement: Figures) -> list[str]:
    """Returns the sentences on the frame, the model and the course of a refinement."""
    start, free = refinement["cycles"][0], refinement["free_set"]
    where = "is refined in place" if refinement["in_place"] else "was placed by a search"
    if not refinement["in_model_frame"]:
        where += ", and the results are in the frame of the data"
    if refinement["reindexing"] != "h,k,l":
        where += f"; the data are reindexed by {refinement['reindexing']} to match it"
    key, name = ("r_work", "R") if start["r_free"] is None else ("r_free", "R_free")
    lines = [
        f"{refinement['model']} {where}.",
        f"In {refinement['space_group']} to {refinement['d_min']:.2f} Å, from {name} "
        f"{start[key]:.3f}, with {_FREE_SETS[free['from']]} flags for {free['reflections']} free "
        "reflections.",
        f"{refinement['atoms']} atoms with {refinement['waters']} waters ({start['waters']} at the "
        f"start); r.m.s. bonds {refinement['rms_bonds']:.3f} Å, angles "
        f"{refinement['rms_angles']:.2f}°.",
    ]
    if twin := refinement["twin"]:
        lines.append(f"Twinned by {twin['law']}, with a fraction of {twin['fraction']:.2f}.")
    if refinement["kept_earlier"]:
        kept = refinement["kept_cycle"]
        lines.append(f"Later cycles made {name} worse, so the model of cycle {kept} is kept.")
    if held := refinement["held"]:
        more = f" and {len(held) - _MOST_HELD} more" * (len(held) > _MOST_HELD)
        lines.append(f"Held at the geometry they came with: {', '.join(held[:_MOST_HELD])}{more}.")
    return [*lines, *refinement["notes"]]


def cycle_cells(refinement: Figures) -> Cells:
    rows = [
        [
            f"{each['cycle']} {each['step']}" + ", kept" * (n == refinement["kept_cycle"]),
            f"{each['r_work']:.4f}",
            "-" if each["r_free"] is None else f"{each['r_free']:.4f}",
            f"{each['rms_bonds']:.4f}",
            f"{each['rms_angles']:.2f}",
            str(each["waters"]),
        ]
        for n, each in enumerate(refinement["cycles"])
    ]
    return ["Cycle", "R", "R_free", "Bonds (Å)", "Angles (°)", "Waters"], rows


def blob_cells(blobs: Sequence[Figures]) -> Cells:
    rows = [
        [str(rank), f"{each['score']:.1f}", *_place(each), ", ".join(each["residues"][:3])]
        for rank, each in enumerate(blobs, 1)
    ]
    headings = ["Blob", "Score", *_PLACE, "Near"]
    if any(each["remark"] for each in blobs):
        rows = [[*row, each["remark"] or ""] for row, each in zip(rows, blobs, strict=True)]
        headings.append("Remark")
    return headings, rows


def peak_cells(peaks: Sequence[Figures]) -> Cells:
    rows = [
        [
            str(rank),
            *_place(each),
            f"{each['distance']:.1f} Å from {each['atom']}" if each["atom"] else "-",
        ]
        for rank, each in enumerate(peaks, 1)
    ]
    return ["Anomalous peak", *_PLACE, "Nearest atom"], rows


_PLACE = ("Height (σ)", "Volume (Å³)", "x", "y", "z")


def _place(found: Figures) -> list[str]:
    position = (f"{value:.1f}" for value in found["position"])
    return [f"{found['height']:.1f}", f"{found['volume']:.0f}", *position]
