"""The warnings in the summary of a merge, with their codes, thresholds and messages."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jfmerge.merging import rejection_codes
from jfmerge.merging.standards import standards_for
from jfmerge.records.arrays import Mask
from jfmerge.records.radiation import is_electrons
from jfmerge.records.rows import Notice, RowSource, listed
from jfmerge.records.sweep import Sweep, frame_offsets, wavelength_gaps
from jfmerge.report.wavelength_tables import subject_of
from jfmerge.scaling.frames import frame_ranges, sweeps_in_use
from jfmerge.scaling.outcome import FrameReport, Outcome
from jfmerge.symmetry.centring import is_broken

_MANY_DROPPED = 0.25
_MANY_SHADOWED = 0.001
_STRONG_ABSENCES = 0.3
_MIN_CC_HALF = 0.8
_INFLATED_R = 1.5
_CHECK_SYMMETRY = "check the space group, and that the sweeps are indexed alike"
_EXPECTED_LOSSES = (
    "excluded_frame",
    "outside_resolution",
    "rejected_by_integrator",
    "joined",
    "systematically_absent",
    "copy",
    "other_crystal_form",
)
_NEEDED_COLUMNS = {
    "min_zeta": ("zeta", "ζ"),
    "flux_from_background": ("background", "background"),
    "intensity": ("profile_intensity", "second kind of intensity"),
}
_DIAGNOSIS_OF = {"wilson_b": "wilson", "low_completeness": "completeness"}

_DROPPED_FRAMES = {
    rejection_codes.BLANK_FRAME: ("blank_frames", "the crystal does not diffract on"),
    rejection_codes.POOR_FRAME: (
        "poor_frames",
        "the intensities correlate poorly with the rest on",
    ),
    rejection_codes.ERRATIC_FRAME: (
        "erratic_frames",
        "no scale makes the intensities fit the rest on",
    ),
    rejection_codes.LOWERS_CC_HALF: ("lowers_cc_half", "CC1/2 is significantly higher without"),
    rejection_codes.STRAY_CELL: ("stray_cells", "the cell strays from the rest on"),
}


def merge_notices(outcome: Outcome, sweeps: Sequence[Sweep]) -> Iterator[Notice]:
    """Yields the warnings about a merge's frames, losses, statistics and wavelengths."""
    yield from _frame_notices(outcome.frames, sweeps)
    yield from _loss_notices(outcome)
    yield from _agreement_notices(outcome)
    used = sweeps_in_use(sweeps, outcome.frames.rejection)
    families = outcome.scale_families[used]
    apart = np.flatnonzero(used)[families != np.bincount(families).argmax()]
    if len(apart):
        message = "no strong reflection in common with the other sweeps, so not on their scale"
        yield Notice("sweeps_not_connected", f"sweep {listed(apart + 1)}: {message}")
    if not outcome.corrections.converged:
        message = f"the corrections were still changing after {outcome.corrections.rounds} rounds"
        yield Notice("not_converged", message)
    if len(outcome.ice_rings):
        rings = ", ".join(f"{d:.2f}" for d in outcome.ice_rings)
        yield Notice("ice_rings", f"ice rings at {rings} Å are merged, but kept out of the scaling")
    yield from _wavelength_notices(outcome, sweeps)
    yield from (notice for data_set in outcome.data_sets for notice in data_set.notices)


def ignored_options(given: Collection[str], source: RowSource, stored: bool) -> Iterator[Notice]:
    """Yields a warning for each given option that has no effect on this input.

    `stored` says that the input is a store, whose files were read by an earlier job.
    """
    if stored and "polarisation_fraction" in given:
        yield Notice(
            "option_ignored", "polarisation_fraction acts when a file is read, not on a store"
        )
    for option, (column, what) in _NEEDED_COLUMNS.items():
        if option in given and column not in source.read(0, 0):
            yield Notice("option_ignored", f"{option} has no effect: the input has no {what}")


def _wavelength_notices(outcome: Outcome, sweeps: Sequence[Sweep]) -> Iterator[Notice]:
    if len(outcome.data_sets) > 1:
        apart_at = listed(f"{one.merged.wavelength:.5f}" for one in outcome.data_sets)
        counts = [one.overall.observations for one in outcome.data_sets]
        yield Notice(
            "several_wavelengths",
            f"{apart_at} Å are merged apart, and merged.mtz holds the first, with "
            f"{counts[0] / sum(counts):.0%} of the observations; the others have files of their "
            "own, merged_all.mtz has them all, and --average-wavelengths would make them one",
        )
    for data_set in outcome.data_sets:
        known = [sweeps[n].wavelength for n in data_set.sweeps if sweeps[n].wavelength > 0]
        if known and wavelength_gaps(np.array([min(known), max(known)])).any():
            span = f"{min(known):.5f} to {max(known):.5f} Å"
            yield Notice("mixed_wavelengths", f"sweeps at {span} are merged into one data set")


def _loss_notices(outcome: Outcome) -> Iterator[Notice]:
    lost = {why: count for why, count in outcome.dropped.items() if why not in _EXPECTED_LOSSES}
    share = sum(lost.values()) / (sum(lost.values()) + outcome.rows_merged)
    if share > _MANY_DROPPED:
        reason = max(lost, key=lost.__getitem__)
        yield Notice("many_dropped", f"{share:.0%} of the rows were dropped, most as {reason}")
    strong = outcome.dropped.get("strong_off_lattice", 0)
    forbidden = strong + outcome.dropped.get("systematically_absent", 0)
    if is_broken(strong, forbidden):
        message = f"{strong} of the {forbidden} rows that the centring forbids are strong"
        yield Notice("wrong_centring", f"{message}; check the lattice and its setting")
    outliers = outcome.rejected_fulls.get(rejection_codes.reason(rejection_codes.OUTLIER), 0)
    most = standards_for(outcome.merged.wavelength).max_outliers
    if outliers > most * sum(one.overall.observations for one in outcome.data_sets):
        yield Notice("many_outliers", f"{outliers} fulls are outliers; {_CHECK_SYMMETRY}")
    shadowed = outcome.rejected_fulls.get(rejection_codes.reason(rejection_codes.LOST_IN_SHADOW), 0)
    if shadowed > _MANY_SHADOWED * sum(one.overall.observations for one in outcome.data_sets):
        message = f"{shadowed} fulls lie in a shadow or a dead area and were left out"
        yield Notice("unmasked_shadow", f"{message}; a mask (--frames, --mask) would be more exact")
    absent = outcome.rejected_fulls.get(
        rejection_codes.reason(rejection_codes.SYSTEMATICALLY_ABSENT), 0
    )
    # The symmetry stage judges the absences of electrons.
    by_sigmas = not is_electrons(outcome.merged.wavelength)
    if by_sigmas and outcome.strong_absences > max(_STRONG_ABSENCES * absent, 2):
        planes = " and glide planes" * outcome.symmetry.has_mirror_or_centre()
        message = f"{outcome.strong_absences} of {absent} fulls left out as absent are strong"
        yield Notice("strong_absences", f"{message}; check the screw axes{planes}")


def _agreement_notices(outcome: Outcome) -> Iterator[Notice]:
    errors, overall = outcome.errors, outcome.overall
    if not errors.fitted:
        message = (
            f"too few fulls ({errors.samples}) can be compared with a symmetry mate to fit an "
            "error model, so their sigmas are kept"
        )
        yield Notice("error_model_not_fitted", message)
        return
    if errors.isa is None:
        yield Notice("isa_undetermined", "the strongest reflections are too weak or few for ISa")
    elif errors.isa < standards_for(outcome.merged.wavelength).min_isa:
        message = f"ISa is only {errors.isa:.1f}: strong equivalents disagree; {_CHECK_SYMMETRY}"
        yield Notice("low_isa", message)
    if overall.cc_half is not None and overall.cc_half < _MIN_CC_HALF:
        message = f"CC1/2 is only {overall.cc_half:.2f}; if there is signal, {_CHECK_SYMMETRY}"
        yield Notice("low_cc_half", message)
    plain, weighted = overall.r_meas, overall.r_meas_weighted
    if plain and weighted and plain > _INFLATED_R * weighted:
        message = f"fulls of little weight inflate the R factors; weighted R_meas is {weighted:.3f}"
        yield Notice("uneven_weights", message)


def _frame_notices(frames: FrameReport, sweeps: Sequence[Sweep]) -> Iterator[Notice]:
    def named(chosen: Mask) -> str:
        return f"frame{'s' * (int(chosen.sum()) > 1)} {listed(frame_ranges(sweeps, chosen))}"

    for rejection, (code, finding) in _DROPPED_FRAMES.items():
        if (frames.rejection == rejection).any():
            yield Notice(code, f"{finding} {named(frames.rejection == rejection)}: left out")
    if (weak := frames.is_weak).any():
        lowest = frames.relative_scale[weak].min()
        message = f"{named(weak)}: down to {lowest:.2f} of the neighbours' intensity"
        yield Notice("weak_frames", message)
    if (noisy := frames.is_noisy).any():
        yield Notice("noisy_frames", f"{named(noisy)}: more scatter than the rest, so less weight")
    alone = np.add.reduceat(frames.compared, frame_offsets(sweeps)[:-1]) == 0
    alone &= sweeps_in_use(sweeps, frames.rejection)
    if alone.any():
        numbers = listed(np.flatnonzero(alone) + 1)
        yield Notice(
            "not_scaled",
            f"sweep {numbers}: no full has a strong symmetry mate to be scaled against",
        )


def diagnosis_notices(diagnoses: dict[str, Any], data_sets: Sequence[Any]) -> Iterator[Notice]:
    """Yields a warning for each finding in the summary's `diagnoses`, which names the one of its
    `data_sets` that it is of. Those for ice, convergence and reindexing come from elsewhere.
    """
    for notice in _findings(diagnoses):
        name = _DIAGNOSIS_OF.get(notice.code, notice.code)
        subject = subject_of(name, diagnoses[name], data_sets)
        yield Notice(notice.code, f"at {subject}: {notice.message}") if subject else notice


def _findings(diagnoses: dict[str, Any]) -> Iterator[Notice]:
    found = {name: figures for name, figures in diagnoses.items() if figures and figures["found"]}
    if twinning := found.get("twinning"):
        yield Notice("twinning", _twinning_text(twinning))
    if peak := found.get("translational_symmetry"):
        position = ", ".join(f"{value:.2f}" for value in peak["position"])
        yield Notice(
            "translational_symmetry",
            f"a Patterson peak of {peak['height']:.0%} of the origin lies at ({position}), with "
            f"p = {peak['p_value']:.1g}; it can mimic screw axes and mislead molecular replacement",
        )
    if anisotropy := found.get("anisotropy"):
        message = f"the Wilson B differs by {anisotropy['delta_b']:.0f} Å² between directions"
        yield Notice("anisotropy", message)
    if wilson := found.get("wilson"):
        message = "the intensities rise with resolution, as if they were sharpened"
        if wilson["slope_b"] > 0:
            message = f"{wilson['b']:.0f} Å² is too high for this resolution, so much is noise"
        yield Notice("wilson_b", message)
    if damage := found.get("radiation_damage"):
        yield Notice(
            "radiation_damage",
            f"sweep {listed(damage['damaged_sweeps'])}: B rises by {damage['b_rise']:.1f} Å², "
            f"which takes {damage['loss']:.0%} of the intensity at the resolution limit",
        )
    if completeness := found.get("completeness"):
        message = f"only {completeness['overall']:.1%} of the unique reflections were measured"
        yield Notice("low_completeness", message)
    if (indexing := diagnoses["indexing_ambiguity"])["disagree"]:
        yield Notice(
            "indexing_ambiguity",
            "equivalents disagree, and part of the data may be indexed as "
            f"{' or '.join(indexing['suspects'])}",
        )
    if anomalous := found.get("anomalous_signal"):
        reach = f", and at least 0.3 to {anomalous['d_min']:.2f} Å" if anomalous["d_min"] else ""
        message = f"the Bijvoet differences hold signal: CC_anom is {anomalous['cc_anom']:.2f}"
        yield Notice("anomalous_signal", message + reach)


def _twinning_text(twinning: dict[str, Any]) -> str:
    test = f"the mean |L| is {twinning['mean_l']:.3f} (0.5 untwinned, 0.375 for a perfect twin)"
    operators = twinning["operators"]
    if not operators:
        return f"{test}, but the lattice has no twin law: the space group may be too high"
    text = f"{test}, as for a twin fraction of {twinning['fraction']:.2f}"
    if related := [one for one in operators if one["fraction"] is not None]:
        law = max(related, key=lambda one: one["fraction"])
        return f"{text}; the twin law {law['operator']} gives {law['fraction']:.2f}"
    return f"{text}; the twin law may be {' or '.join(one['operator'] for one in operators)}"
