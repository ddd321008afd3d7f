"""Building summary.json from the outcome of a merge. docs/outputs.md describes its keys."""

from collections.abc import Mapping
from itertools import pairwise
from math import isfinite, sqrt
from typing import Any

import numpy as np

from jfmerge import __version__
from jfmerge.merging import rejection_codes
from jfmerge.merging.data_sets import DataSet
from jfmerge.merging.diagnoses import find_anomalous_signal, find_damage, overall_verdict
from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.free_flags import FREE
from jfmerge.merging.resolution_limits import ResolutionLimit, ResolutionLimits
from jfmerge.merging.signal_surface import SIGNAL_LIMIT
from jfmerge.merging.standards import standards_for
from jfmerge.pipeline.notices import diagnosis_notices, merge_notices
from jfmerge.pipeline.output.names import anisotropic_file, result_name
from jfmerge.pipeline.wavelength_summary import wavelength_summary
from jfmerge.records.data_set_names import Names
from jfmerge.records.radiation import is_electrons, radiation_of
from jfmerge.records.rows import Notice, RowSource
from jfmerge.records.sweep import frame_offsets
from jfmerge.scaling.frames import frame_ranges
from jfmerge.scaling.outcome import Outcome
from jfmerge.symmetry.report import SymmetryReport

Summary = dict[str, Any]

FORMAT_VERSION = 1
# Stands in for an infinite I/σ, which JSON cannot hold.
_MAX_CROSSOVER = 1e6

_SCALARS = frozenset([float, int, str, bool, type(None)])


def summarise(
    outcome: Outcome, source: RowSource, device: str, hardware: str, form: int = 1
) -> Summary:
    """Returns the summary of the merge of one crystal form, counted from 1.

    The caller adds the symmetry, the diagnoses and the timings.
    """
    data_sets = [_data_set(merged_file(n, form), x) for n, x in enumerate(outcome.data_sets)]
    notices = [*source.notices, *merge_notices(outcome, source.sweeps)]
    return heading("ok", None, device) | {
        "hardware": hardware,
        "space_group": outcome.merged.space_group,
        "cell": list(outcome.merged.cell),
        "wavelength": outcome.merged.wavelength,
        "radiation": radiation_of(outcome.merged.wavelength),
        "d_min": outcome.data_sets[0].quoted.d_min,
        "d_max": outcome.overall.d_max,
        "overall": fields_of(outcome.overall),
        "shells": [dict(shell) for shell in data_sets[0]["shells"]],
        "error_model": _error_model(outcome.errors),
        "resolution": _resolution(outcome.limits),
        "without_corners": fields_of(outcome.data_sets[0].without_corners),
        "anisotropic": _anisotropic(merged_file(0, form), outcome.data_sets[0]),
        "free_set": _free_set(outcome.data_sets[0]),
        "data_sets": data_sets,
        "wavelengths": wavelength_summary(outcome, form),
        "corrections": _corrections(outcome),
        "rows": {
            "input": source.rows + sum(source.dropped.values()),
            "merged": outcome.rows_merged,
        },
        "dropped": dict(outcome.dropped),
        "fulls": {
            "rejected": dict(outcome.rejected_fulls),
            "clipped": outcome.clipped_fulls,
            "discordant_pairs": outcome.discordant_pairs,
        },
        "frames_per_event": {
            str(frames): int(count) for frames, count in enumerate(outcome.event_lengths) if count
        },
        "frames": _frames(outcome, source),
        "sweeps": _sweeps(outcome, source),
        "ice_rings": outcome.ice_rings.tolist(),
        "blocks": outcome.blocks,
        "warnings": [fields_of(notice) for notice in dict.fromkeys(notices)],
    }


def summarise_failure(
    status: str, message: str, device: str | None, seconds: Mapping[str, float]
) -> Summary:
    """Returns the summary of a job that failed or was cancelled."""
    return heading(status, message, device) | {"warnings": [], "seconds": dict(seconds)}


NO_REFINEMENT: Summary = {"refinement": None, "blobs": [], "anomalous_peaks": []}
"""The keys of a refinement, as a job without one has them."""
SEARCH_FAILED, REFINEMENT_FAILED = "search_failed", "refinement_failed"


def heading(status: str, error: str | None, device: str | None) -> Summary:
    """Returns the keys with which every summary begins."""
    return {
        "status": status,
        "error": error,
        "format_version": FORMAT_VERSION,
        "jfmerge": __version__,
        "device": device,
    }


def for_json(value: Any) -> Any:
    """Returns the value with lists for arrays and tuples, and None for numbers that are
    not finite.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def fields_of(value: Any) -> Any:
    """Returns what `dataclasses.asdict` does, ten times as fast, since it copies no number."""
    if type(value) in _SCALARS:
        return value
    if hasattr(value, "__dataclass_fields__"):
        own = {name: getattr(value, name) for name in value.__dataclass_fields__}
        return own if _SCALARS.issuperset(map(type, own.values())) else fields_of(own)
    if type(value) is dict:
        return {key: fields_of(item) for key, item in value.items()}
    return type(value)(map(fields_of, value)) if type(value) in (list, tuple) else value


def merged_file(data_set: int, form: int = 1) -> str:
    """Returns the name of the MTZ file of a data set, counted from 0, of a crystal form."""
    return result_name("merged.mtz", data_set, form)


def symmetry_summary(report: SymmetryReport) -> tuple[dict[str, object], list[Notice]]:
    """Returns the summary's `symmetry`, and the warnings that go with it."""
    summary = fields_of(report)
    del summary["notices"]
    summary["reason"] = f"{summary.pop('laue_reason')} {summary.pop('screw_reason')}".strip()
    return summary, report.notices


def diagnosed(summary: Summary, outcome: Outcome) -> Summary:
    """Returns the summary with `diagnoses`, their warnings, and a `verdict` that weighs all the
    warnings.
    """
    diagnoses = _diagnoses(outcome, {warning["code"] for warning in summary["warnings"]})
    notices = diagnosis_notices(diagnoses, summary["data_sets"])
    warnings = [*summary["warnings"], *map(fields_of, notices)]
    verdict = overall_verdict(warning["code"] for warning in warnings)
    return summary | {"diagnoses": diagnoses, "warnings": warnings, "verdict": fields_of(verdict)}


def _data_set(file: str, data_set: DataSet) -> Summary:
    return {
        "file": file,
        "names": Names.of(data_set.merged.name)._asdict(),
        "wavelength": data_set.merged.wavelength,
        "sweeps": [sweep + 1 for sweep in data_set.sweeps],
        "d_min": data_set.quoted.d_min,
        "overall": fields_of(data_set.overall),
        "shells": [fields_of(shell) for shell in data_set.shells],
        "error_model": _error_model(data_set.errors),
        "resolution": _resolution(data_set.limits),
        "without_corners": fields_of(data_set.without_corners),
        "anisotropic": _anisotropic(file, data_set),
    }


def _anisotropic(file: str, data_set: DataSet) -> Summary | None:
    if (cut := data_set.anisotropic) is None:
        return None
    beyond = int(np.count_nonzero(cut.merged.d < data_set.overall.d_min))
    return {
        "file": anisotropic_file(file),
        "local_i_over_sigma": SIGNAL_LIMIT,
        **{key: fields_of(getattr(cut, key)) for key in ("limits", "tensor", "overall", "shells")},
        "added": beyond,
        "removed": data_set.overall.unique - (cut.overall.unique - beyond),
    }


def _resolution(limits: ResolutionLimits) -> Summary:
    def described(limit: ResolutionLimit) -> Summary:
        return {"d": limit.d, "reached": limit.reached}

    return {
        "measured": limits.measured,
        "cut": limits.cut,
        "criterion": limits.criterion,
        "criteria": fields_of(limits.criteria),
        "cc_half": described(limits.cc_half),
        "i_over_sigma": described(limits.i_over_sigma),
        "directions": [
            {"name": direction.name, "axis": direction.axis, **described(direction.cc_half)}
            for direction in limits.directions
        ],
    }


def _free_set(data_set: DataSet) -> Summary:
    free = data_set.merged.free_flag == FREE
    return {
        "reflections": int(free.sum()),
        "fraction": float(free.mean()),
        "inherited_flags": data_set.inherited_flags,
    }


def _error_model(errors: ErrorModel) -> Summary:
    a, b = errors.a, errors.b
    return {
        "a": a,
        "b": b,
        "isa": errors.isa,
        "xds": {"a": a, "b": b * b / a},
        "dials": {"a": sqrt(a), "b": b / sqrt(a)},
        "strongest_i_over_sigma": errors.strongest_i_over_sigma,
        "samples": errors.samples,
    }


def _corrections(outcome: Outcome) -> Summary:
    report = outcome.corrections
    terms = {
        name: {"kept": verdict.strength > 0, **fields_of(verdict)}
        for name, verdict in report.verdicts.items()
    }
    return {
        "terms": terms,
        "profile_to_sum_at": None
        if report.crossover is None
        else min(report.crossover, _MAX_CROSSOVER),
        "parameters": report.parameters,
        "rounds": report.rounds,
        "converged": report.converged,
    }


def _frames(outcome: Outcome, source: RowSource) -> Summary:
    rejection = outcome.frames.rejection
    dropped = {
        rejection_codes.reason(code): [
            str(found) for found in frame_ranges(source.sweeps, rejection == code)
        ]
        for code in np.unique(rejection[rejection != rejection_codes.KEPT]).tolist()
    }
    weak = [str(found) for found in frame_ranges(source.sweeps, outcome.frames.is_weak)]
    return {"dropped": dropped, "weak": weak, "lower_cc_half": _poor_parts(outcome, source)}


def _poor_parts(outcome: Outcome, source: RowSource) -> list[Summary]:
    offsets, described = frame_offsets(source.sweeps), []
    for part in outcome.poor_parts:
        number = int(np.searchsorted(offsets, part.first, side="right"))
        sweep = source.sweeps[number - 1]
        shift = int(sweep.first_frame - offsets[number - 1])
        described.append(
            {
                "sweep": number,
                "name": sweep.name,
                "first": part.first + shift,
                "last": part.stop - 1 + shift,
                "whole_sweep": part.stop - part.first == sweep.frames,
                "left_out": part.hopeless,
                "delta_cc_half": part.delta_cc_half,
                "chi_squared": part.chi_squared,
            }
        )
    return described


def _sweeps(outcome: Outcome, source: RowSource) -> list[Summary]:
    used, described = np.flatnonzero(outcome.frames.rejection == rejection_codes.KEPT), []
    scales, b = outcome.frames.scale[used], outcome.frames.b[used]
    edges = np.searchsorted(used, frame_offsets(source.sweeps)).tolist()
    for sweep, (start, stop), gain in zip(
        source.sweeps, pairwise(edges), outcome.gains, strict=False
    ):
        count, ascending = stop - start, np.sort(scales[start:stop])
        described.append(
            {
                "name": sweep.name,
                "recording": str(sweep.recording),
                "arrived_scaled": bool(sweep.scaled),
                "first_frame": int(sweep.first_frame),
                "frames": int(sweep.frames),
                "frames_used": count,
                "wavelength": float(sweep.wavelength),
                "gain": float(gain),
                "scale": float(ascending[count // 2] + ascending[~(count // 2)]) / 2
                if count
                else None,
                "b": float(b[start:stop].sum() / count) if count else None,
            }
        )
    return described


def _diagnoses(outcome: Outcome, warned: set[str]) -> Summary:
    merged, frames, symmetry = outcome.merged, outcome.frames, outcome.symmetry
    faults = fields_of(outcome.faults)
    if twinning := faults["twinning"]:
        related = {like.operator: like.fraction for like in symmetry.twin_like}
        twinning["operators"] = [
            {"operator": operator, "fraction": related.get(operator)}
            for operator in symmetry.alternative_indexings
        ]
    offsets = frame_offsets(outcome.sweeps).tolist()
    damage = find_damage(
        frames.b, frames.rejection == rejection_codes.KEPT, offsets, outcome.overall.d_min
    )
    return faults | {
        "ice": {
            "found": bool(len(outcome.ice_rings)),
            "rings": outcome.ice_rings.tolist(),
            "share": float(merged.on_ice_ring.mean()),
        },
        "radiation_damage": fields_of(damage),
        "anomalous_signal": max(
            map(_anomalous, outcome.data_sets), key=lambda one: (one["found"], one["slope"] or 0)
        ),
        "completeness": min(map(_completeness, outcome.data_sets), key=lambda one: one["overall"]),
        "indexing_ambiguity": _indexing(outcome, warned),
        "convergence": {
            "found": not outcome.corrections.converged,
            "rounds": outcome.corrections.rounds,
        },
    }


def _indexing(outcome: Outcome, warned: set[str]) -> Summary:
    """Diagnoses inconsistent indexing. It makes intensities correlate under an alternative
    indexing, which non-isomorphism does not.
    """
    suspects = [like.operator for like in outcome.symmetry.twin_like]
    disagree = bool(suspects and warned & {"low_isa", "many_outliers"})
    reindexed, undetermined = "sweeps_reindexed" in warned, "indexing_undetermined" in warned
    return {
        "found": disagree or reindexed or undetermined,
        "alternatives": outcome.symmetry.alternative_indexings,
        "suspects": suspects if disagree else [],
        "reindexed": reindexed,
        "undetermined": undetermined,
        "disagree": disagree,
    }


def _anomalous(data_set: DataSet) -> Summary:
    merged = data_set.merged
    pairs = np.isfinite(merged.intensity_plus + merged.intensity_minus) & ~merged.centric
    signal = find_anomalous_signal(data_set.overall, data_set.shells, int(pairs.sum()))
    # Multiple scattering makes the Friedel mates of electrons differ, but gives no phases.
    mimicked = {"found": False, "d_min": None} if is_electrons(merged.wavelength) else {}
    return fields_of(signal) | mimicked | {"wavelength": merged.wavelength}


def _completeness(data_set: DataSet) -> Summary:
    overall = data_set.quoted.completeness or 0.0
    return {
        "found": overall < standards_for(data_set.merged.wavelength).min_completeness,
        "overall": overall,
        "inner": data_set.shells[0].completeness,
        "outer": data_set.quoted_shells[-1].completeness,
        "wavelength": data_set.merged.wavelength,
    }
