"""What a refinement leaves: its parts of summary.json, its warnings, its files and its pictures.

docs/refinement.md describes them.
"""

from dataclasses import asdict, dataclass
from math import hypot
from pathlib import Path

import gemmi
import numpy as np

from jfmerge.formats.exports.ccp4_map import write_ccp4_map
from jfmerge.formats.exports.mtz import write_refined_mtz
from jfmerge.formats.models.whole import write_whole_model
from jfmerge.merging.free_flags import FREE
from jfmerge.pipeline.context import Context
from jfmerge.pipeline.output.names import MAP_FILES, REFINED_FILES
from jfmerge.pipeline.summary import Summary, for_json
from jfmerge.records.arrays import C128
from jfmerge.records.blobs import AnomalousPeak, Blob
from jfmerge.records.refinement import Refined
from jfmerge.records.rows import Notice, listed
from jfmerge.report.blob_pictures import blob_picture

# Limits on R_free. Randomly placed atoms give 0.59 (Wilson, Acta Cryst. 3 (1950) 397), and hardly
# any finished structure has more than 0.40.
_POOR_FIT, _NO_FIT = 0.40, 0.50


def r_of(refined: Refined) -> float:
    """Returns the higher of R and R_free, as it would be without a twin."""
    phased, fraction = refined.phased, refined.twin_fraction or 0.0
    # A small free set can have the lower R by chance. Twinning lowers both, as it narrows the
    # spread of the amplitudes.
    return max(phased.r_free or 0, phased.r_work) / hypot(fraction, 1 - fraction)


def fit_of(refined: Refined) -> str:
    """Returns how well the model explains the data: "good", "poor" or "none"."""
    r = r_of(refined)
    return "none" if not (refined.fits and r < _NO_FIT) else "poor" if r >= _POOR_FIT else "good"


def is_biased(flags_from: str, in_model_frame: bool) -> bool:
    """Returns whether the model is likely to have been refined against the free reflections."""
    return flags_from == "new" and in_model_frame


@dataclass(frozen=True, eq=False, kw_only=True)
class Refinement:
    """The result of the stage `refine`."""

    refined: Refined
    blobs: list[Blob]
    anomalous: C128 | None
    """The coefficients of the anomalous difference map."""
    peaks: list[AnomalousPeak]
    reindexing: str
    in_model_frame: bool
    """Whether the model is of this crystal form, so that the results have its indexing and origin.
    """
    flags_from: str
    held: list[str]
    notes: list[str]
    unused_restraints: list[str]
    """A clause for each of the user's restraints that could not be applied."""
    is_searched: bool = False
    files: tuple[str, ...] = ()
    """The names of the model files that a search has placed."""
    doubt: str | None = None
    """What speaks against the placement, as a clause."""

    @property
    def fit(self) -> str:
        fit = fit_of(self.refined)
        return "poor" if self.doubt and fit == "good" else fit

    @property
    def is_r_free_biased(self) -> bool:
        return is_biased(self.flags_from, self.in_model_frame)

    def summary(self, context: Context) -> Summary:
        """Returns the summary's `refinement`, `blobs` and `anomalous_peaks`."""
        refined, phased, observed = self.refined, self.refined.phased, self.refined.phased.observed
        kept, twin = refined.cycles[refined.kept], None
        if refined.twin_law is not None:
            twin = {"law": refined.twin_law, "fraction": refined.twin_fraction}
        d = gemmi.UnitCell(*observed.cell).calculate_d_array(observed.hkl)
        refinement = {
            "model": ", ".join(
                self.files or (path.name for path in context.settings.search.models)
            ),
            "fit": self.fit,
            "r_work": phased.r_work,
            "r_free": phased.r_free,
            "correlation": refined.correlation,
            "rms_bonds": kept.rms_bonds,
            "rms_angles": kept.rms_angles,
            "inverted_centres": refined.inverted_centres,
            "cycles": [{"cycle": n} | asdict(each) for n, each in enumerate(refined.cycles)],
            "kept_cycle": refined.kept,
            "kept_earlier": refined.kept < len(refined.cycles) - 1,
            "free_set": {
                "from": self.flags_from,
                "reflections": np.count_nonzero(observed.free_flag == FREE),
                "is_biased": self.is_r_free_biased,
            },
            "in_place": not self.is_searched,
            "in_model_frame": self.in_model_frame,
            "reindexing": self.reindexing,
            "space_group": observed.space_group,
            "cell": observed.cell,
            "d_max": d.max(),
            "d_min": d.min(),
            "reflections": len(d),
            "atoms": len(refined.model.atoms),
            "waters": kept.waters,
            "mean_b": refined.model.atoms.b_factor.mean(),
            "mean_fom": phased.figure_of_merit.mean(),
            "bulk_solvent": {"k": phased.k_solvent, "b": phased.b_solvent},
            "twin": twin,
            "anomalous": observed.anomalous is not None,
            "held": self.held,
            "notes": self.notes,
            "files": [*REFINED_FILES, *self._map_files(context)] if context.folder else [],
        }
        return for_json(
            {
                "refinement": refinement,
                "blobs": [blob.summary() for blob in self.blobs],
                "anomalous_peaks": [peak.summary() for peak in self.peaks],
            }
        )

    def notices(self) -> list[Notice]:
        """Returns the warnings about the fit, the free set and the restraints."""
        phased, notices = self.refined.phased, []
        r = f"R is {phased.r_work:.3f}" + (
            f" and R_free {phased.r_free:.3f}" if phased.r_free else ""
        )
        if self.fit == "none":
            message = (
                f"{r}, so the model does not explain these data, and no blobs are listed; it may "
                "be wrongly placed, far from the structure, or only a part of it"
            )
            notices.append(Notice("model_does_not_fit", message))
        elif self.fit == "poor":
            cause = f"{self.doubt}, and {r}" if self.doubt else r
            message = f"{cause}, so blobs may be errors of the model, or parts that it lacks"
            notices.append(Notice("poor_fit", message))
        if phased.r_free is None:
            message = "there are too few free reflections for R_free, so nothing shows overfitting"
            notices.append(Notice("no_r_free", message))
        elif self.is_r_free_biased:
            message = (
                "the free set is new, and the model is of this crystal form: if it was refined "
                "against these reflections, R_free is too low; give its free flags with --reference"
            )
            notices.append(Notice("r_free_biased", message))
        if self.unused_restraints:
            held = f"; held at the geometry they came with: {listed(self.held)}" * bool(self.held)
            notices.append(Notice("restraints_unused", "; ".join(self.unused_restraints) + held))
        return notices

    def write_files(self, context: Context, folder: Path, structure: gemmi.Structure) -> None:
        model, phased = self.refined.model, self.refined.phased
        observed, anomalous = phased.observed, self.anomalous
        write_whole_model(folder / Path(REFINED_FILES[0]).stem, structure, self.refined)
        write_refined_mtz(folder / REFINED_FILES[2], phased, anomalous)
        maps = [
            each for each in (phased.best_map, phased.difference_map, anomalous) if each is not None
        ]
        for name, coefficients in zip(self._map_files(context), maps, strict=False):
            crystal = observed.space_group, observed.cell
            write_ccp4_map(folder / name, *crystal, observed.hkl, coefficients, model.atoms.xyz)

    def pictures(self) -> list[str]:
        """Returns the pictures of the best blobs, as SVG."""
        return [blob_picture(blob) for blob in self.blobs if blob.view is not None]

    def _map_files(self, context: Context) -> tuple[str, ...]:
        assert context.settings.refinement is not None
        count = 2 + (self.anomalous is not None)
        return MAP_FILES[: count * context.settings.refinement.maps]
