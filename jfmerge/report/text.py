"""A job's summary as the plain text that commands print and logs keep.

Every function takes summary.json, or one part of it, as a mapping.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jfmerge.report.few_pairs import MARK, mark_of, notes_on
from jfmerge.report.limits import anisotropic_lines, corner_lines, cut_text
from jfmerge.report.notes import label_of, notes_of, warnings_of
from jfmerge.report.refinement import (
    blob_cells,
    cycle_cells,
    peak_cells,
    refinement_lines,
    verdict_of,
)
from jfmerge.report.space_groups import possible_groups, space_group_text
from jfmerge.report.symmetry_text import HEADINGS, operator_cells
from jfmerge.report.wavelength_tables import difference_tables, names_text

_SOLUTIONS, _BLOBS, _PEAKS = 3, 5, 5
# In σ. The highest peak in a map of noise has 4 to 5.
_CLEAR_PEAK = 5.0
# Heading, key and format.
_COLUMNS = (
    ("d_max", "d_max", ".2f"),
    ("d_min", "d_min", ".2f"),
    ("obs", "observations", "d"),
    ("unique", "unique", "d"),
    ("mult", "multiplicity", ".1f"),
    ("compl", "completeness", ".1%"),
    ("I/sig", "i_over_sigma", ".1f"),
    ("R_merge", "r_merge", ".3f"),
    ("R_meas", "r_meas", ".3f"),
    ("R_pim", "r_pim", ".3f"),
    ("CC1/2", "cc_half", ".3f"),
    ("CC_anom", "cc_anom", ".3f"),
)
_MATES_APART = ("R_meas+-", "r_meas_anom", ".3f")
WITHIN_FORM = (
    ("form", "form", "d"),
    ("R_meas", "r_meas", ".3f"),
    ("CC", "correlation", ".3f"),
    ("dCC1/2", "delta_cc_half", "+z.4f"),
)
"""The columns of a sweep that describe it within its crystal form."""


def summary_text(summary: Mapping[str, Any], details: bool = False) -> str:
    """Returns the symmetry, the table of shells, the warnings and the verdict of a merge.

    With `details` it adds the tables of sweeps and corrections and the stages' times, for the log.
    """
    reason, signal = summary["symmetry"]["reason"], summary["diagnoses"]["anomalous_signal"]
    lines = [
        *_operators(summary["symmetry"]),
        *([reason, ""] if reason else []),
        _crystal(summary),
        *(f"Radiation: {text}" for text in radiation_text(summary)),
        f"Device: {summary['hardware']}",
    ]
    for data_set in summary["data_sets"]:
        lines += _data_set(data_set, len(summary["data_sets"]) > 1, signal["found"])
    lines += _between_wavelengths(summary) if summary.get("wavelengths") else []
    lines += [
        *([""] if len(summary["data_sets"]) > 1 else []),
        _free_set(summary["free_set"]),
        _corrections(summary["corrections"]["terms"]),
        f"Rows: {summary['rows']['input']} read, {summary['rows']['merged']} merged"
        + (f"; dropped: {_counts(summary['dropped'])}" if summary["dropped"] else ""),
    ]
    if len(forms := summary.get("crystal_forms", ())) > 1:
        lines += ["", _forms(forms), ""]
    if summary.get("shadow"):
        lines.append(shadow_text(summary["shadow"]))
    if details:
        lines += _details(summary)
    verdict = f"Verdict ({summary['verdict']['word']}): {summary['verdict']['sentence']}"
    search = _search(summary["mr"], details) if summary.get("mr") else []
    return "\n".join(
        [*lines, *_warnings(summary), verdict, *search, *_refinement(summary, details)]
    )


def radiation_text(summary: Mapping[str, Any]) -> list[str]:
    """Returns the name of the radiation, or nothing if it is not known."""
    names = {"x-ray": ["X-rays"], "electron": ["electrons"]}
    return names.get(summary.get("radiation") or "", [])


def search_job_text(summary: Mapping[str, Any], details: bool = False) -> str:
    """Returns the text of a job that begins with merged data."""
    lines = [data_text(summary), _crystal(summary), f"Device: {summary['hardware']}"]
    lines += [_seconds(summary)] if details else []
    lines += _search(summary["mr"], details) if summary["mr"] else []
    return "\n".join([*lines, *_refinement(summary, details), *_warnings(summary)])


def mask_text(summary: Mapping[str, Any]) -> str:
    """Returns the text of a job that only finds the beam stop's shadow."""
    return "\n".join(
        [f"Device: {summary['hardware']}", shadow_text(summary["shadow"]), *_warnings(summary)]
    )


def data_text(summary: Mapping[str, Any]) -> str:
    """Returns one line that describes the merged data of a job that begins with them."""
    data = summary["data"]
    kind = "amplitudes" if data["amplitudes"] else "intensities"
    flags = "the file's" if data["inherited_flags"] else "new"
    flags = "the reference's" if data.get("flags_from") == "reference" else flags
    return (
        f"{data['name']}: {data['reflections']} {kind} ({', '.join(data['labels'])}) in "
        f"{data['space_group']} to {summary['d_min']:.2f} Å, with {flags} free flags"
    )


def solution_text(search: Mapping[str, Any]) -> str:
    """Returns one line on the best solution of a solved or partial search."""
    copies = f"{search['copies']} cop{'y' if search['copies'] == 1 else 'ies'}"
    return (
        f"{copies} in {search['space_group']}: LLG {number(search['llg'], '.0f')}, "
        f"TFZ {number(search['tfz'], '.1f')}, R {number(search['r_work'], '.3f')}, "
        f"R_free {number(search['r_free'], '.3f')}"
    )


def model_notes(model: Mapping[str, Any], search: Mapping[str, Any]) -> list[str]:
    """Returns what an ensemble, a sequence or the comparison with alternatives has shown of a
    model.
    """
    notes = []
    if model.get("members"):
        notes.append(f"an ensemble of {model['members']} with a spread of {model['spread']:.1f} Å")
    if model.get("identity") is not None:
        notes.append(f"{model['identity']:.0%} identical")
    rivals = [x for x in search["models"] if x.get("component", x) == model.get("component")]
    if len(rivals) > 1:
        notes.append(
            f"rank {model['rank']} of {len(rivals)} with LLG {number(model['llg'], '.0f')}"
        )
    return notes


def searched_text(search: Mapping[str, Any]) -> str:
    """Returns one line that names the space groups and the resolution of the search."""
    text = f"Searched in {', '.join(search['space_groups'])}"
    if search["in_place"]:
        text = "The model fits in place, without a search"
    if translation := search["translation"]:
        text += f"; translational symmetry at ({', '.join(f'{x:.2f}' for x in translation)})"
    return f"{text}; likelihood to {number(search['d_min'], '.2f')} Å."


def shadow_text(shadow: Mapping[str, Any]) -> str:
    """Returns one line on the size and the source of the mask."""
    dark, dim = shadow["shadow_pixels"], shadow["transmitting_pixels"]
    share = (dark + dim) / (shadow["shape"][0] * shadow["shape"][1])
    origin = shadow["file"]
    if shadow["from"] == "frames":
        origin = f"{shadow['frames_used']} of {shadow['frames']} frames"
    return f"Shadow: {dark} dark and {dim} partly transmitting pixels ({share:.2%}), from {origin}"


def error_model_text(model: Mapping[str, Any]) -> str:
    """Returns ISa and the error model, also in the conventions of XDS and DIALS."""
    isa = "undetermined" if model["isa"] is None else f"{model['isa']:.1f}"
    own, xds, dials = (
        f"a {form['a']:.3f}, b {form['b']:.3g}" for form in (model, model["xds"], model["dials"])
    )
    return f"ISa {isa}; error model {own} (as XDS: {xds}; as DIALS: {dials})"


def notice_text(code: str, message: str) -> str:
    """Returns the line for a note or a warning."""
    return f"{label_of(code)}: {message}"


def table_text(
    headings: Sequence[str], rows: Sequence[Sequence[str]], labelled: bool = False
) -> str:
    """Returns a table with its columns aligned right. With `labelled` the first is aligned left."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        return "  ".join([cells[0].ljust(widths[0]) if labelled else padded[0], *padded[1:]])

    return "\n".join(map(line, [headings, *rows]))


def number(value: float | None, style: str) -> str:
    """Returns the value in the format `style`, or a dash for None."""
    return "-" if value is None else format(value, style)


def printable(text: str) -> str:
    """Returns the text with escapes for line breaks, terminal codes and non-UTF-8 bytes."""
    plain = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in plain)


def _operators(symmetry: Mapping[str, Any]) -> list[str]:
    if not (rows := operator_cells(symmetry)):
        return []
    figures = table_text(HEADINGS[:-1], [row[:-1] for row in rows], labelled=True).splitlines()
    return [
        f"Symmetry operators of the lattice ({symmetry['lattice_laue_group']})",
        *(f"{line}  {row[-1]}" for line, row in zip(figures, [HEADINGS, *rows], strict=True)),
        "",
    ]


def _crystal(summary: Mapping[str, Any]) -> str:
    groups, cell = possible_groups(summary), " ".join(f"{x:.2f}" for x in summary["cell"])
    which = "merged in the first" if "data_sets" in summary else "undecided"
    doubt = f" ({which})" if len(groups) > 1 else ""
    return f"Space group {space_group_text(summary)}{doubt}, cell {cell}"


def _search(search: Mapping[str, Any], details: bool) -> list[str]:
    lines = [""]
    for model in search["models"]:
        notes = [f"{model['residues_used']} of {model['residues']} residues"]
        notes += ["B from pLDDT"] * model["predicted"]
        notes += [f"{len(model['domains'])} domains"] * (len(model["domains"]) > 1)
        lines.append(f"Model {model['name']}: {', '.join([*notes, *model_notes(model, search)])}")
    lines += [] if search["error"] else [searched_text(search)]
    if details and search["rounds"]:
        rounds = [
            [
                *(f"{each['copy']} {each['body']}", each["space_group"]),
                *(number(each[key], ".1f") for key in ("rfz", "tfz", "llg")),
                "yes" if each["kept"] else "no",
            ]
            for each in search["rounds"]
        ]
        lines.append(table_text(["copy", "space group", "RFZ", "TFZ", "LLG", "kept"], rounds, True))
    if solutions := [
        [
            f"{rank} {each['space_group']}",
            str(len(each["bodies"])),
            *(number(each.get(key), ".1f") for key in ("llg", "free_llg", "tfz")),
            number(each["clashes"], ".0%"),
        ]
        for rank, each in enumerate(search["solutions"][: None if details else _SOLUTIONS], 1)
    ]:
        lines.append(
            table_text(
                ["candidate", "bodies", "LLG", "free LLG", "TFZ", "clashes"], solutions, True
            )
        )
    lines += [solution_text(search)] if search["copies"] else []
    return [*lines, f"Search ({search['verdict']}): {search['reason']}"]


def _refinement(summary: Mapping[str, Any], details: bool) -> list[str]:
    if not (refinement := summary.get("refinement")):
        return []
    peaks = summary["anomalous_peaks"]
    tables = [cycle_cells(refinement)] * details + [
        blob_cells(summary["blobs"][: None if details else _BLOBS]),
        peak_cells(peaks if details else [x for x in peaks[:_PEAKS] if x["height"] >= _CLEAR_PEAK]),
    ]
    return [
        "",
        *refinement_lines(refinement),
        *(table_text(headings, rows, labelled=True) for headings, rows in tables if rows),
        "Refinement ({}): {}".format(*verdict_of(summary)),
    ]


def _seconds(summary: Mapping[str, Any]) -> str:
    return "Seconds: " + ", ".join(
        f"{name} {time:.3f}" for name, time in summary["seconds"].items()
    )


def _data_set(data_set: Mapping[str, Any], named: bool, is_anomalous: bool) -> list[str]:
    """Anomalous signal inflates R_meas, so it is then also given with the Friedel mates apart."""
    apart = data_set["overall"].get("r_meas_anom") if is_anomalous else None
    columns = _COLUMNS if apart is None else (*_COLUMNS[:9], _MATES_APART, *_COLUMNS[9:])
    rows, notes = _marked([*data_set["shells"], data_set["overall"]], columns)
    *shells, overall = table_text([heading for heading, _, _ in columns], rows).splitlines()
    mark = mark_of(data_set["overall"], "r_meas_anom")
    name = f"{data_set['file']}: wavelength {data_set['wavelength']:.5f} Å"
    name += f", {names_text(data_set)}" if "names" in data_set else ""
    return [
        "",
        *([name] if named else []),
        *shells,
        "-" * len(overall),
        overall,
        *notes,
        "",
        *(
            []
            if apart is None
            else [f"R_meas with I(+) and I(-) apart (R_meas+-): {apart:.3f}{mark}"]
        ),
        *_resolution(data_set["resolution"]),
        *corner_lines(data_set),
        error_model_text(data_set["error_model"]),
        *_anisotropic(data_set),
    ]


def _marked(
    shells: Sequence[Mapping[str, Any]], columns: Sequence[tuple[str, str, str]]
) -> tuple[list[list[str]], list[str]]:
    """Returns the shells' figures, with daggers where pairs are few, and the note on those."""
    keys = [key for _, key, _ in columns]
    # The digits of a column stay in line.
    widths = {key: len(MARK) * any(mark_of(shell, key) for shell in shells) for key in keys}
    rows = [
        [number(x[key], style) + mark_of(x, key).ljust(widths[key]) for _, key, style in columns]
        for x in shells
    ]
    return rows, notes_on(shells, keys)


def _between_wavelengths(summary: Mapping[str, Any]) -> list[str]:
    lines = ["", f"{summary['wavelengths']['file']} has all the data sets."]
    for caption, headings, rows in difference_tables(summary):
        *shells, overall = table_text(headings, rows).splitlines()
        lines += ["", caption, *shells, "-" * len(overall), overall]
    return lines


def _forms(forms: Sequence[Mapping[str, Any]]) -> str:
    columns = [_COLUMNS[n] for n in (1, 2, 5, 6, 8, 10, 11)]
    figures, notes = _marked([form["statistics"] for form in forms], columns)
    rows = [
        [form["file"], str(len(form["sweeps"])), space_group_text(form, most=2), *own]
        for form, own in zip(forms, figures, strict=True)
    ]
    headings = ["crystal form", "sweeps", "group", *(heading for heading, _, _ in columns)]
    return "\n".join([table_text(headings, rows, labelled=True), *notes])


def _anisotropic(data_set: Mapping[str, Any]) -> list[str]:
    if not (cut := data_set.get("anisotropic")):
        return []
    columns = [*_COLUMNS[:6], ("ellips", "ellipsoidal_completeness", ".1%"), *_COLUMNS[6:]]
    parts = {"overall": cut["overall"], "inner": cut["shells"][0], "outer": cut["shells"][-1]}
    figures, notes = _marked(list(parts.values()), columns)
    rows = [[name, *own] for name, own in zip(parts, figures, strict=True)]
    headings = ["", *(heading for heading, _, _ in columns)]
    table = table_text(headings, rows, labelled=True)
    return ["", *anisotropic_lines(data_set), table, *notes, ""]


def _resolution(limits: Mapping[str, Any]) -> list[str]:
    def reach(limit: Mapping[str, Any]) -> str:
        if limit["d"] is None:
            return "undetermined"
        return f"{'at' if limit['reached'] else 'beyond'} {limit['d']:.2f} Å"

    cut = cut_text(limits)
    directions = ", ".join(f"{one['name']} {reach(one)}" for one in limits["directions"])
    return [
        f"Resolution: measured to {limits['measured']:.2f} Å, {cut}; "
        f"CC1/2 = 0.3 {reach(limits['cc_half'])}, I/sig = 2 {reach(limits['i_over_sigma'])}",
        f"CC1/2 = 0.3 by direction: {directions}",
    ]


def _free_set(free: Mapping[str, Any]) -> str:
    inherited = free["inherited_flags"]
    origin = f"; {inherited} flags are the reference's" if inherited else ""
    return f"Free set: {free['reflections']} reflections ({free['fraction']:.1%}){origin}"


def _warnings(summary: Mapping[str, Any]) -> list[str]:
    return [
        notice_text(x["code"], x["message"]) for x in (*notes_of(summary), *warnings_of(summary))
    ]


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in counts.items()) or "none"


def _corrections(terms: Mapping[str, Any]) -> str:
    kept = ", ".join(name for name, term in terms.items() if term["kept"]) or "none"
    off = ", ".join(name for name, term in terms.items() if not term["kept"])
    return f"Corrections kept: {kept}" + (f"; no help: {off}" if off else "")


def _details(summary: Mapping[str, Any]) -> list[str]:
    fulls = summary["fulls"]
    lengths = ", ".join(f"{frames}: {n}" for frames, n in summary["frames_per_event"].items())
    terms = [
        [name, f"{term['strength']:.3g}", f"{term['gain']:.0f}"]
        for name, term in summary["corrections"]["terms"].items()
    ]
    sweeps = [
        [
            f"{n} {sweep['name']}",
            sweep["recording"],
            f"{sweep['frames_used']}/{sweep['frames']}",
            f"{sweep['gain']:.3g}",
            number(sweep["scale"], ".3g"),
            number(sweep["b"], ".2f"),
            *(number(sweep.get(key), style) for _, key, style in WITHIN_FORM),
        ]
        for n, sweep in enumerate(summary["sweeps"], 1)
    ]
    of_sweeps = ["sweep", "rows are", "frames", "gain", "scale", "B"]
    strongest = number(summary["error_model"]["strongest_i_over_sigma"], ".1f")
    return [
        f"Events by their number of frames: {lengths}",
        f"Fulls rejected: {_counts(fulls['rejected'])}; clipped: {fulls['clipped']}; "
        f"discordant pairs: {fulls['discordant_pairs']}",
        f"I over the scatter of the strongest fulls: {strongest}",
        table_text([*of_sweeps, *(column[0] for column in WITHIN_FORM)], sweeps, labelled=True),
        table_text(["correction", "prior r.m.s.", "held-out gain"], terms, labelled=True),
        _seconds(summary),
    ]
