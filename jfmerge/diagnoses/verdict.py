"""One verdict on all of a job's warnings."""

from collections.abc import Iterable
from dataclasses import dataclass

GOOD, CAUTION, POOR = "good", "caution", "poor"

# Facts about the data, and faults that the job has dealt with.
_INFORMS = frozenset(
    {
        "anomalous_signal",
        "blank_frames",
        "cell_changed",
        "earlier_scaling_ignored",
        "empty_sweep",
        "erratic_frames",
        "export_rounded",
        "export_skipped",
        "files_kept",
        "frames_assumed",
        "free_set_replaced",
        "friedel_mates_lost",
        "geometry_missing",
        "geometry_unusable",
        "header_corrected",
        "identical_inputs",
        "indices_reduced",
        "isa_undetermined",
        "lowers_cc_half",
        "mask_turned",
        "mixed_wavelengths",
        "noisy_frames",
        "option_ignored",
        "polarisation_assumed",
        "poor_frames",
        "readers_shut_out",
        "reindexed_to_reference",
        "several_wavelengths",
        "shadow_sparse",
        "space_group_changed",
        "stray_cells",
        "sweeps_reindexed",
        "two_references",
        "uneven_weights",
        "variance_model_kept",
        "wavelength_unknown",
        "weak_frames",
    }
)
# The merged intensities themselves may be wrong.
_SPOILS = {
    "indexing_ambiguity": "an indexing that may be inconsistent",
    "low_cc_half": "a low CC1/2",
    "low_isa": "strong equivalents that disagree",
    "not_scaled": "a sweep that could not be scaled",
    "sweeps_not_connected": "sweeps on unrelated scales",
    "wrong_centring": "a centring that the data break",
}
# A code that is in none of the three lists harms too.
_HARMS = {
    "cell_forced": "a cell that the symmetry bends",
    "cell_from_reference": "a cell that is the reference's",
    "error_model_not_fitted": "unchecked sigmas",
    "indexing_undetermined": "an undetermined indexing",
    "low_completeness": "low completeness",
    "many_dropped": "many dropped observations",
    "mask_geometry": "a mask that may lie wrongly",
    "mask_empty": "a mask that is empty",
    "mask_not_applied": "sweeps without a mask",
    "not_converged": "a fit that did not converge",
    "reference_disagrees": "a reference that does not agree",
    "shadow_large": "a shadow that may be false",
    "shadow_not_at_beam": "a stop that was not found",
    "shadow_undecided": "a shadow that could not be found",
    "strong_absences": "absences that are strong",
    "symmetry_undetermined": "undetermined symmetry",
    "wilson_b": "an implausible Wilson B",
}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    word: str
    sentence: str
    harms: list[str]
    """Codes, the worst first."""
    informs: list[str]


def weigh_warnings(codes: Iterable[str]) -> Verdict:
    distinct = list(dict.fromkeys(codes))
    informs = [code for code in distinct if code in _INFORMS]
    harms = [code for code in distinct if code not in _INFORMS]
    harms.sort(key=lambda code: code not in _SPOILS)
    if not harms:
        word, sentence = GOOD, "Nothing was found that harms the merged data."
    elif harms[0] in _SPOILS:
        word, sentence = POOR, f"The merged data may be wrong, given {_in_words(harms)}."
    else:
        word, sentence = CAUTION, f"The merged data can be used, but allow for {_in_words(harms)}."
    return Verdict(word=word, sentence=sentence, harms=harms, informs=informs)


def _in_words(codes: list[str]) -> str:
    *others, last = ((_SPOILS | _HARMS).get(code, code.replace("_", " ")) for code in codes)
    return f"{', '.join(others)} and {last}" if others else last
