"""The report's table of diagnoses: what each found, or why it could not be measured."""

from collections.abc import Callable
from typing import NamedTuple

from jfmerge.merging.ice_spots import ICE_SPACINGS
from jfmerge.merging.patterson import MAX_P_VALUE
from jfmerge.merging.twinning import MAX_HIDDEN_L, MAX_TWINNED_L
from jfmerge.merging.wilson import MIN_CHI_SQUARED, MIN_DELTA_B
from jfmerge.report.few_pairs import few_pairs
from jfmerge.report.tables import Figures, Row, Table
from jfmerge.report.wavelength_tables import subject_of
from jfmerge.report.wilson import is_macromolecule, mean_b_note

# The classes of style.css. Only a fault that was looked for and not found gets a tick.
_CLEAR, _ALARM, _REMARK, _ABSENT, _UNKNOWN = "clear", "alarm", "remark", "absent", "unknown"
# Å. Where the signal reaches so far, only a small cell leaves the Wilson plot too few shells.
_AMPLE_RESOLUTION = 3.0
_INDEXING = {
    "reindexed": "sweeps were reindexed",
    "undetermined": "it could not be fixed",
    "disagree": "equivalents disagree",
}


class _Finding(NamedTuple):
    text: str
    css_class: str | None = None
    """None is an alarm if the fault was found, and else a tick."""


def diagnosis_table(summary: Figures) -> Table:
    """Returns one line for each diagnosis of a merge."""
    rows = []
    for key, (name, describe) in _DIAGNOSES.items():
        figures = summary["diagnoses"][key]
        text, css_class = describe(figures, summary) if figures else _unmeasured(_why_none(key))
        if subject := subject_of(key, figures, summary["data_sets"]):
            text += f" ({subject})"
        rows.append(Row([name, text], css_class or (_ALARM if figures["found"] else _CLEAR)))
    return Table(["Diagnosis", ""], rows, "diagnoses")


def _unmeasured(why: str) -> _Finding:
    return _Finding(f"not measured: {why}", _UNKNOWN)


def _judged(text: str, figures: Figures, is_suspect: bool, doubt: str) -> _Finding:
    """Gives no tick to a figure that lies beyond its limit without counting as a fault."""
    is_open = is_suspect and not figures["found"]
    return _Finding(f"undecided: {text}, but {doubt}", _UNKNOWN) if is_open else _Finding(text)


def _why_none(key: str) -> str:
    small = "the cell is too small, or " * (key == "translational_symmetry")
    return f"{small}too few reflections can be used"


def _wilson(figures: Figures, summary: Figures) -> _Finding:
    if figures["slope_b"] is None:
        if max(figures["inverse_d2"], default=0) > _AMPLE_RESOLUTION**-2:
            return _unmeasured("the reflections fill too few resolution shells")
        return _unmeasured("too little signal beyond 4.5 Å")
    text = f"{figures['slope_b']:.1f} Å² from the plain slope"
    if figures["b"] is not None and is_macromolecule(summary):
        text = f"{figures['b']:.1f} Å² for a protein; {text}"
    return _Finding(text + ", at the wavelengths' mean B" * bool(mean_b_note(summary)))


def _twinning(figures: Figures, _: Figures) -> _Finding:
    text = f"⟨|L|⟩ {figures['mean_l']:.3f}, ⟨I²⟩/⟨I⟩² {figures['second_moment']:.2f}"
    text += f", fraction {figures['fraction']:.2f}" if figures["found"] else ""
    is_low = figures["mean_l"] < (MAX_TWINNED_L if figures["operators"] else MAX_HIDDEN_L)
    doubt = "chance, heavy atoms or multiple scattering may have lowered ⟨|L|⟩"
    return _judged(text, figures, is_low, doubt)


def _peak(figures: Figures, _: Figures) -> _Finding:
    text = f"highest Patterson peak {figures['height']:.0%}, p = {figures['p_value']:.2g}"
    is_high = figures["p_value"] < MAX_P_VALUE
    return _judged(text, figures, is_high, "chance or heavy atoms may have raised it")


def _anisotropy(figures: Figures, _: Figures) -> _Finding:
    text = f"B differs by {figures['delta_b']:.1f} Å² between directions"
    is_unsure = figures["delta_b"] > MIN_DELTA_B and figures["chi_squared"] <= MIN_CHI_SQUARED
    return _judged(text, figures, is_unsure, "that is within its error")


def _ice(figures: Figures, summary: Figures) -> _Finding:
    if figures["found"]:
        share = f"{figures['share']:.1%} of the reflections"
        return _Finding(f"{len(figures['rings'])} rings, on {share}")
    if not figures.get("searched", True):
        return _unmeasured("the search for rings was turned off")
    if summary["resolution"]["measured"] > max(ICE_SPACINGS):
        return _unmeasured(f"the first ring lies at {max(ICE_SPACINGS):.1f} Å")
    if summary["diagnoses"]["wilson"] is None:
        return _unmeasured(_why_none("ice"))
    return _Finding("no rings")


def _damage(figures: Figures, summary: Figures) -> _Finding:
    decay = summary["corrections"]["terms"].get("decay")
    if not figures["found"]:
        if decay is None or not _is_fit(summary):
            return _unmeasured("no decay was fitted")
        if not decay["kept"]:
            return _unmeasured("a decay was tried, but these data do not show one or rule it out")
    return _Finding(f"B changes by {figures['b_rise']:+z.1f} Å² in a sweep")


def _anomalous(figures: Figures, summary: Figures) -> _Finding:
    if figures["cc_anom"] is None or figures["slope"] is None:
        return _unmeasured("too few reflections have I(+) and I(−) twice each")
    text = f"CC_anom {figures['cc_anom']:z.2f}, slope {figures['slope']:.2f}"
    if figures["found"]:
        reach = f", useful to {figures['d_min']:.2f} Å" if figures["d_min"] else ""
        return _Finding(f"present: {text}{reach}", _REMARK)
    if summary.get("radiation") == "electron":
        return _unmeasured("with electrons, multiple scattering mimics it")
    own = [x["overall"] for x in summary["data_sets"] if x["wavelength"] == figures["wavelength"]]
    if own and (pairs := few_pairs(own[0], "cc_anom")):
        return _unmeasured(f"only {pairs} reflections have I(+) and I(−) twice each")
    return _Finding(f"none found: {text}", _ABSENT)


def _completeness(figures: Figures, _: Figures) -> _Finding:
    return _Finding(f"{figures['overall']:.1%}")


def _indexing(figures: Figures, _: Figures) -> _Finding:
    if not (figures["alternatives"] or figures["found"]):
        return _Finding("the lattice allows no other")
    others = " or ".join(figures["alternatives"])
    parts = [f"the lattice also allows {others}"] * bool(others)
    parts += [words for key, words in _INDEXING.items() if figures[key]]
    is_open = figures["undetermined"] or figures["disagree"]
    return _Finding("; ".join(parts), _ALARM if is_open else _REMARK)


def _convergence(figures: Figures, summary: Figures) -> _Finding:
    if not (figures["found"] or _is_fit(summary)):
        return _unmeasured("nothing was fitted")
    state = "still changing" if figures["found"] else "settled"
    return _Finding(f"{state} after {figures['rounds']} round{'s' * (figures['rounds'] != 1)}")


def _is_fit(summary: Figures) -> bool:
    """Returns whether corrections were fitted, to enough equivalents to show something."""
    codes = {each["code"] for each in summary["warnings"]}
    return bool(summary["corrections"]["rounds"]) and "error_model_not_fitted" not in codes


_DIAGNOSES: dict[str, tuple[str, Callable[[Figures, Figures], _Finding]]] = {
    "wilson": ("Wilson B", _wilson),
    "twinning": ("Twinning", _twinning),
    "translational_symmetry": ("Translational symmetry", _peak),
    "anisotropy": ("Anisotropy", _anisotropy),
    "ice": ("Ice", _ice),
    "radiation_damage": ("Radiation damage", _damage),
    "anomalous_signal": ("Anomalous signal", _anomalous),
    "completeness": ("Completeness", _completeness),
    "indexing_ambiguity": ("Indexing", _indexing),
    "convergence": ("Fit", _convergence),
}
