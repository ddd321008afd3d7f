"""Which Wilson B is quoted for a crystal form, and what must be said with it.

A form is the summary, or one of its further `crystal_forms`.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import gemmi

from jfmerge.records.space_groups import is_small_molecule

Figures = Mapping[str, Any]


def quoted_b(form: Figures) -> tuple[float, bool] | None:
    """Returns the Wilson B in Å², and whether it is the plain slope, or None if there is none."""
    wilson = form["diagnoses"].get("wilson")
    if wilson is None or wilson["slope_b"] is None:
        return None
    is_plain = wilson["b"] is None or not is_macromolecule(form)
    return wilson["slope_b" if is_plain else "b"], is_plain


def is_macromolecule(form: Figures) -> bool:
    """Returns whether the cell has room for one, so that the curve of a protein applies."""
    operations = gemmi.SpaceGroup(form["space_group"]).operations()
    rotations = len(operations.sym_ops) // (2 if operations.is_centrosymmetric() else 1)
    volume = gemmi.UnitCell(*form["cell"]).volume / (rotations * len(operations.cen_ops))
    return not is_small_molecule(volume, form["data_sets"][0]["overall"]["d_min"])


def mean_b_note(form: Figures) -> list[str]:
    """Returns the note that other wavelengths have had a part in the Wilson B, if they have."""
    first, *others = form["data_sets"]
    if not others or quoted_b(form) is None:
        return []
    note = f"The Wilson B is that of {first['file']}, which is scaled to the wavelengths' mean B."
    # The summary has the relative B only of the main form's sweeps.
    own = [form["sweeps"][n - 1]["b"] for n in first["sweeps"]] if "corrections" in form else []
    if known := [b for b in own if b is not None]:
        slope = form["diagnoses"]["wilson"]["slope_b"]
        alone = slope + fmean(known)
        note += f" Its plain slope is {slope:.1f} Å², and was {alone:.1f} Å² before scaling."
    return [note]
