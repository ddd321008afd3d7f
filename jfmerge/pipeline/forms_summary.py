"""The crystal forms in summary.json, with their warnings and their columns of the sweeps."""

from collections.abc import Iterator
from math import isfinite

import numpy as np

from jfmerge.pipeline.summary import (
    Summary,
    diagnosed,
    fields_of,
    summarise,
    symmetry_summary,
)
from jfmerge.records.radiation import is_electrons
from jfmerge.records.rows import Notice, RowSource, listed
from jfmerge.records.sweep import sweep_label
from jfmerge.scaling.frames import sweeps_in_use
from jfmerge.scaling.outcome import Outcome, Stray
from jfmerge.symmetry.crystal import cell_text
from jfmerge.symmetry.sweep_differences import r_iso

# Sweeps of one form that differ by more than this R_iso are worth a warning.
_NON_ISOMORPHOUS = 0.1
# The summary has these of the main form at its top.
_OF_FURTHER_FORMS = "data_sets", "wavelengths", "diagnoses", "warnings", "verdict"


def with_crystal_forms(summary: Summary, outcome: Outcome, source: RowSource) -> Summary:
    """Returns the summary of the main form with `crystal_forms`, `strays` and their warnings."""
    forms, operators = [_form(summary, outcome, None)], list(summary["symmetry"]["reindexing"])
    for number, other in enumerate(outcome.other_forms, 2):
        own = summarise(other, source, summary["device"], summary["hardware"], number)
        own["symmetry"], of_symmetry = symmetry_summary(other.symmetry)
        own["warnings"] += map(fields_of, [*of_symmetry, *_form_notices(other, source)])
        own = diagnosed(own, other)
        found = _form(own, other, _with_main(outcome, other.decisions.form))
        forms.append(found | {key: own[key] for key in _OF_FURTHER_FORMS})
        for sweep in other.decisions.form:
            operators[sweep] = other.symmetry.reindexing[sweep]
    strays = [
        {
            "sweep": stray.sweep + 1,
            "correlation": _with_main(outcome, [stray.sweep]),
            "reason": _stray_reason(stray, outcome, source),
        }
        for stray in outcome.strays
    ]
    notices = [*_left_out_notices(forms, strays, source), *_form_notices(outcome, source)]
    columns = _sweep_columns(outcome, source)
    return summary | {
        "crystal_forms": forms,
        "strays": strays,
        "sweeps": [row | more for row, more in zip(summary["sweeps"], columns, strict=True)],
        "symmetry": summary["symmetry"] | {"reindexing": operators},
        "warnings": [*map(fields_of, notices), *summary["warnings"]],
    }


def _form(summary: Summary, outcome: Outcome, correlation: float | None) -> Summary:
    return {
        "sweeps": [sweep + 1 for sweep in outcome.decisions.form],
        "file": summary["data_sets"][0]["file"],
        "space_group": summary["space_group"],
        "candidates": list(summary["symmetry"]["candidates"]),
        "cell": list(summary["cell"]),
        "statistics": dict(summary["overall"]),
        "correlation": correlation,
        "r_iso": None if correlation is None else r_iso(1 - correlation),
    }


def _with_main(main: Outcome, sweeps: list[int]) -> float | None:
    found = main.correlations
    return None if found is None else found.between(main.decisions.form, sweeps)


def _sweep_columns(main: Outcome, source: RowSource) -> list[Summary]:
    """Returns the figures of each sweep within its own form."""
    unknown = dict.fromkeys(("r_meas", "correlation", "delta_cc_half"))
    rows: list[Summary] = [{"form": None, "cell": list(x.cell)} | unknown for x in source.sweeps]
    for number, outcome in enumerate((main, *main.other_forms), 1):
        clustering, figures = outcome.decisions.clustering, outcome.by_sweep
        correlation = clustering.with_the_others if clustering else np.full(len(rows), np.nan)
        columns = np.transpose([figures.r_meas, correlation, figures.delta_cc_half]).tolist()
        for n in outcome.decisions.form:
            known = (value if isfinite(value) else None for value in columns[n])
            rows[n] = {"form": number, "cell": list(outcome.sweeps[n].cell)}
            rows[n] |= zip(unknown, known, strict=True)
    return rows


def _stray_reason(stray: Stray, main: Outcome, source: RowSource) -> str:
    if stray.reason:
        return f"it is not of the main form, and {stray.reason}"
    if (correlation := _with_main(main, [stray.sweep])) is not None:
        return f"its correlation with the main form is {correlation:.2f}"
    cell = cell_text(source.sweeps[stray.sweep].cell)
    return f"it fits no crystal form, and has the cell {cell}"


def _named(sweeps: list[int], source: RowSource) -> str:
    """Returns the words for sweeps that are counted from 1."""
    if len(sweeps) == 1:
        return sweep_label(source.sweeps, sweeps[0] - 1)
    return f"sweeps {listed(sweeps)}"


def _left_out_notices(
    forms: list[Summary], strays: list[Summary], source: RowSource
) -> Iterator[Notice]:
    def described(form: Summary) -> str:
        text = f"{form['file']} holds {_named(form['sweeps'], source)}"
        if form["correlation"] is None:
            return f"{text}, with the cell {cell_text(form['cell'])}"
        return f"{text}, with correlation {form['correlation']:.2f} and R_iso {form['r_iso']:.0%}"

    if len(forms) > 1:
        one_cell = all(each["correlation"] is not None for each in (*forms[1:], *strays))
        advice = "; --crystal-forms one would merge those that do not lower CC1/2" * one_cell
        yield Notice(
            "several_crystal_forms",
            f"the sweeps are of {len(forms)} crystal forms: "
            f"{'; '.join(map(described, forms))}{advice}",
        )
    if strays:
        each = (f"{_named([x['sweep']], source)} is left out: {x['reason']}" for x in strays)
        yield Notice("stray_sweeps", listed(each, "; "))


def _form_notices(outcome: Outcome, source: RowSource) -> Iterator[Notice]:
    """Yields the warnings about the sweeps that one form holds."""
    if (clustering := outcome.decisions.clustering) is None:
        return
    used = sweeps_in_use(source.sweeps, outcome.frames.rejection)
    parts = [own for part in clustering.parts if (own := [n + 1 for n in part if used[n]])]
    dynamical = is_electrons(outcome.merged.wavelength)
    if len(parts) > 1:
        apart = listed((_named(part, source) for part in parts), "; ")
        yield Notice("mixed_crystal_forms", f"different crystal forms are merged together: {apart}")
    elif (scatter := r_iso(clustering.scatter)) > _NON_ISOMORPHOUS and not dynamical:
        message = f"the sweeps differ from each other by an R_iso of {scatter:.0%} or more"
        if len(clustering.parts) == 1:
            message += ", but fall into no distinct crystal forms"
        else:
            message += ", counting those of another crystal form that were left out"
        yield Notice("non_isomorphous", message)
    unknown = np.flatnonzero(used & np.isnan(clustering.with_the_others)) + 1
    if len(unknown) and used.sum() > 1:
        message = "too few reflections in common with the others to test the crystal form"
        yield Notice("form_undetermined", f"{_named(unknown.tolist(), source)}: {message}")
