"""The names of the data sets and the tables that compare them, for both the text and the page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]

EXPLANATION = (
    "Each column of noise is what the figure to its left would be without signal; for the "
    "anomalous correlation that is its scatter about 0. |ΔI|/σ is 0.8 for noise."
)
# These make six pairs.
_MOST_SHOWN = 4
# Heading, key and format.
_COLUMNS = (
    ("d_max", "d_max", "{:.2f}"),
    ("d_min", "d_min", "{:.2f}"),
    ("pairs", "anomalous_pairs", "{:d}"),
    ("CC_anom", "cc_anom", "{:z.3f}"),
    ("noise", "cc_anom_noise", "±{:.3f}"),
    ("common", "dispersive_pairs", "{:d}"),
    ("scale", "scale", "{:.3f}"),
    ("R_disp", "r_dispersive", "{:.3f}"),
    ("noise", "r_dispersive_noise", "{:.3f}"),
    ("|dI|/sig", "dispersive_over_sigma", "{:.2f}"),
    ("dF/F", "dispersive_ratio", "{:.3f}"),
)
_AGAINST_BASE = (
    ("CC_disp", "cc_dispersive", "{:z.3f}"),
    ("noise", "cc_dispersive_noise", "{:.3f}"),
)


def names_text(data_set: Figures) -> str:
    """Returns the names of a data set in words."""
    return "project {project}, crystal {crystal}, data set {data_set}".format_map(data_set["names"])


def shown_pairs(summary: Figures) -> list[tuple[str, Figures]]:
    """Returns the comparisons among the first four data sets, each with a short name."""
    return [
        (" – ".join(_name(summary, n) for n in pair["data_sets"]), pair)
        for pair in summary["wavelengths"]["pairs"]
        if max(pair["data_sets"]) <= _MOST_SHOWN
    ]


def difference_tables(summary: Figures) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yields the caption, the headings and the rows for each pair. The last row is overall."""
    for _, pair in shown_pairs(summary):
        one, other = (
            f"{_name(summary, n)} ({summary['data_sets'][n - 1]['wavelength']:.5f} Å)"
            for n in pair["data_sets"]
        )
        caption = f"Anomalous and dispersive differences of {one} and {other}"
        columns = [*_COLUMNS]
        if pair["base"]:
            caption += f"; CC_disp against {_name(summary, pair['base'])}"
            columns += _AGAINST_BASE
        rows = [
            ["-" if shell[key] is None else style.format(shell[key]) for _, key, style in columns]
            for shell in (*pair["shells"], pair["overall"])
        ]
        yield caption, [heading for heading, _, _ in columns], rows


def _name(summary: Figures, number: int) -> str:
    return str(summary["data_sets"][number - 1]["names"]["data_set"])


def subject_of(diagnosis: str, figures: Figures | None, data_sets: Sequence[Figures]) -> str:
    """Returns the wavelength and the file that a diagnosis describes, or "" if it is of all."""
    if len(data_sets) == 1:
        return ""
    if figures and "wavelength" in figures:
        own = min(data_sets, key=lambda each: abs(each["wavelength"] - figures["wavelength"]))
    elif diagnosis in ("wilson", "twinning", "translational_symmetry", "anisotropy"):
        own = data_sets[0]
    else:
        return ""
    return f"{own['wavelength']:.5f} Å, {own['file']}"
