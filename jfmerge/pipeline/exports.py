"""Choosing and writing the files of `--export`, for other programs and for deposition."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from jfmerge.formats.exports.data_set import ExportedCut, ExportedSet
from jfmerge.formats.exports.ispyb import auto_proc_record, write_ispyb_json, write_ispyb_xml
from jfmerge.formats.exports.mmcif import write_deposition
from jfmerge.formats.exports.scalepack import write_merged_scalepack, write_unmerged_scalepack
from jfmerge.formats.exports.shelx import write_hklf4, write_instructions
from jfmerge.formats.exports.small_molecule_cif import write_small_molecule_cif
from jfmerge.formats.exports.text_fields import (
    LARGEST_INDEX,
    coarse_fulls,
    common_factor,
    indices_fit,
)
from jfmerge.merging.scaled_fulls import join_scaled_fulls
from jfmerge.pipeline.output.folder import OutputFolder
from jfmerge.pipeline.output.names import ALL_DATA_SETS, LOG, UNMERGED, is_export, result_name
from jfmerge.pipeline.summary import Summary, merged_file
from jfmerge.records.rows import Notice
from jfmerge.report.limits import quoted
from jfmerge.report.wilson import is_macromolecule
from jfmerge.scaling.outcome import Outcome

_FIXED_WIDTH = ("scalepack", "shelx")


def plan_exports(names: Sequence[str], outcome: Outcome) -> Summary:
    """Returns the summary's `exports`: the `formats` that can be written, the scale `factor` of the
    fixed-width ones, and `warnings`.
    """
    formats, factor, notices = list(names), None, []
    fixed = [name for name in names if name in _FIXED_WIDTH]
    if outcome.unmerged is None:
        formats = []
        notices.append(Notice("export_skipped", "exports need a folder for results"))
    elif fixed:
        sets, listed = _sets(_with_absences(outcome)), " and ".join(fixed)
        if indices_fit(sets):
            factor = common_factor(sets)
            if count := coarse_fulls(sets, factor):
                message = (
                    f"{listed}: the intensities span more than the fields can hold, so {count} "
                    "weak ones may be rounded by over a tenth of their sigma; use MTZ or mmCIF"
                )
                notices.append(Notice("export_rounded", message))
        else:
            formats = [name for name in names if name not in fixed]
            message = f"{listed}: not written, since an index lies beyond ±{LARGEST_INDEX}"
            notices.append(Notice("export_skipped", message))
    return {"formats": formats, "factor": factor, "warnings": list(map(asdict, notices))}


def write_exports(folder: OutputFolder, summary: Summary, outcome: Outcome, command: str) -> None:
    """Writes the formats that the summary's `exports` lists into the folder's staging directory."""
    plan = summary["exports"]
    formats, factor, staging = plan["formats"], plan["factor"], folder.staging
    sets, with_absences = _sets(outcome), _sets(_with_absences(outcome))
    described = list(zip(sets, outcome.data_sets, summary["data_sets"], strict=True))
    if "mmcif" in formats:
        wilson = summary["diagnoses"].get("wilson")
        wilson_b = wilson and wilson["b" if is_macromolecule(summary) else "slope_b"]
        with_cuts = [
            replace(data, anisotropic=ExportedCut(own.anisotropic.merged, figures["anisotropic"]))
            if own.anisotropic
            else data
            for data, own, figures in described
        ]
        write_deposition(staging / "deposition.cif", with_cuts, wilson_b)
    for number, data in enumerate(sets):
        if "scalepack" in formats:
            write_merged_scalepack(staging / result_name("merged.sca", number), data, factor)
            write_unmerged_scalepack(staging / result_name("unmerged.sca", number), data, factor)
        if "shelx" in formats:
            write_hklf4(staging / result_name("shelx.hkl", number), with_absences[number], factor)
            write_instructions(staging / result_name("shelx.ins", number), data)
            if outcome.symmetry.small_molecule:
                absorption = summary["corrections"]["terms"].get("absorption", {}).get("kept")
                path = staging / result_name("small_molecule.cif", number)
                write_small_molecule_cif(path, data, absorption)
    if "ispyb" in formats:
        attachments = _attachments(staging, len(sets))
        cuts = [figures["anisotropic"] for *_, figures in described]
        attachments |= {cut["file"]: "Result" for cut in cuts if cut}
        as_quoted = [replace(data, **quoted(figures)) for data, _, figures in described]
        record = auto_proc_record(as_quoted, command, folder.path.absolute(), attachments)
        write_ispyb_xml(staging / "ispyb.xml", record)
        write_ispyb_json(staging / "ispyb.json", record)


def _with_absences(outcome: Outcome) -> Outcome:
    """Returns the outcome with the systematic absences among its fulls, if it has them."""
    if outcome.unmerged is None or outcome.absences is None:
        return outcome
    return replace(outcome, unmerged=join_scaled_fulls([outcome.unmerged, outcome.absences]))


def _sets(outcome: Outcome) -> list[ExportedSet]:
    return [
        ExportedSet(
            merged=each.merged,
            fulls=outcome.fulls_of(each),
            sweeps=outcome.sweeps,
            own_sweeps=each.sweeps,
            overall=asdict(each.overall),
            shells=[asdict(shell) for shell in each.shells],
        )
        for each in outcome.data_sets
    ]


def _attachments(staging: Path, data_sets: int) -> dict[str, str]:
    exported = sorted(path.name for path in staging.iterdir() if is_export(path.name))
    merged = [*map(merged_file, range(data_sets)), *[ALL_DATA_SETS] * (data_sets > 1)]
    results = [*merged, UNMERGED, *exported]
    return dict.fromkeys(results, "Result") | {"report.html": "Log", LOG: "Log"}
