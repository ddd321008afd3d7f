"""The diagnoses as a table, one line for each."""

from collections.abc import Callable

from jfmerge.report.result_tables import Figures, Row, Table
from jfmerge.report.text import number

_INDEXING = {
    "reindexed": "sweeps were reindexed",
    "undetermined": "it could not be fixed",
    "disagree": "equivalents disagree",
}


def diagnosis_table(diagnoses: Figures) -> Table:
    rows = []
    for key, (name, describe) in _LINES.items():
        if (figures := diagnoses[key]) is None:
            rows.append(Row([name, "the data cannot say"], "unknown"))
        else:
            mended = key == "indexing_ambiguity" and not (
                figures["undetermined"] or figures["disagree"]
            )
            alarm = "remark" if mended or key == "anomalous_signal" else "alarm"
            rows.append(Row([name, describe(figures)], alarm if figures["found"] else "clear"))
    return Table(["Diagnosis", ""], rows, "diagnoses")


def _wilson(figures: Figures) -> str:
    if figures["slope_b"] is None:
        return "too little signal beyond 4.5 Å"
    slope = f"{figures['slope_b']:.1f} Å² from the plain slope"
    return slope if figures["b"] is None else f"{figures['b']:.1f} Å² for a protein; {slope}"


def _twinning(figures: Figures) -> str:
    text = f"⟨|L|⟩ {figures['mean_l']:.3f}, ⟨I²⟩/⟨I⟩² {figures['second_moment']:.2f}"
    return text + (f", fraction {figures['fraction']:.2f}" if figures["found"] else "")


def _peak(figures: Figures) -> str:
    return f"highest Patterson peak {figures['height']:.0%}, p = {figures['p_value']:.2g}"


def _ice(figures: Figures) -> str:
    rings = f"{len(figures['rings'])} rings, on {figures['share']:.1%} of the reflections"
    return rings if figures["found"] else "no rings"


def _anomalous(figures: Figures) -> str:
    text = f"CC_anom {number(figures['cc_anom'], '.2f')}, slope {number(figures['slope'], '.2f')}"
    return text + (f", useful to {figures['d_min']:.2f} Å" if figures["d_min"] else "")


def _indexing(figures: Figures) -> str:
    others = " or ".join(figures["alternatives"])
    text = f"the lattice also allows {others}" if others else "the lattice allows no other"
    return "; ".join([text, *(words for key, words in _INDEXING.items() if figures[key])])


def _convergence(figures: Figures) -> str:
    return f"{'still changing' if figures['found'] else 'settled'} after {figures['rounds']} rounds"


_LINES: dict[str, tuple[str, Callable[[Figures], str]]] = {
    "wilson": ("Wilson B", _wilson),
    "twinning": ("Twinning", _twinning),
    "translational_symmetry": ("Translational symmetry", _peak),
    "anisotropy": ("Anisotropy", "B differs by {delta_b:.1f} Å² between directions".format_map),
    "ice": ("Ice", _ice),
    "radiation_damage": (
        "Radiation damage",
        "B changes by {b_rise:+z.1f} Å² in a sweep".format_map,
    ),
    "anomalous_signal": ("Anomalous signal", _anomalous),
    "completeness": ("Completeness", "{overall:.1%}".format_map),
    "indexing_ambiguity": ("Indexing", _indexing),
    "convergence": ("Fit", _convergence),
}
