"""The outcome of scaling and merging, in host memory.

The field names of `FrameReport` are stored with a job's results, so renaming one changes the store.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from jfmerge.errors import InputError
from jfmerge.merging.data_sets import DataSet
from jfmerge.merging.delta_cc_half import PoorPart
from jfmerge.merging.diagnoses import CrystalFaults
from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.rejection_codes import ERRATIC_FRAME, KEPT, by_reason
from jfmerge.merging.rejection_counts import RejectionCounts, RejectionMap
from jfmerge.merging.resolution_limits import ResolutionLimits
from jfmerge.merging.statistics import ShellStatistics
from jfmerge.merging.wavelengths import frames_of_sweeps
from jfmerge.records.arrays import F64, I32, I64, U8, Mask
from jfmerge.records.merged import MergedReflections, ScaledFulls
from jfmerge.records.rows import RowSource
from jfmerge.records.sweep import Sweep
from jfmerge.scaling.cross_validation import TermValidation
from jfmerge.scaling.frame_bins import bin_frames
from jfmerge.scaling.frame_scales import FrameFindings
from jfmerge.scaling.scaling_model import ScalingModel
from jfmerge.symmetry.crystal_forms import Clustering, Correlations
from jfmerge.symmetry.indexing import Indexing
from jfmerge.symmetry.report import SymmetryReport

STORED_FRAME_NAMES = {"rejection": "fate"}
"""The arrays of the store's `result-frames` whose names differ from the fields of `FrameReport`."""
_WEAK, _NOISY = 0.6, 0.03


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameReport:
    """One row per frame, numbered straight through the sweeps."""

    scale: F64
    """What the frame's intensities were divided by, at the data's mean resolution; 0 if blank."""
    relative_scale: F64
    """The frame's own scale over that of its neighbours."""
    b: F64
    """The relative B in Å², about the mean of the job."""
    correlation: F64
    extra_error: F64
    """The relative error that its fulls were given beyond the error model."""
    compared: F64
    """How many of its fulls have equivalents to be scaled against."""
    rejection: U8
    """The frame's rejection code; see `merging/rejection_codes.py`."""
    r_meas: F64
    """R_meas of its fulls against the means of all their equivalents; NaN if none has any."""
    bin: I32 | None = None
    """Thin frames share a bin with their neighbours. An earlier version's store has no bins."""
    bin_r_meas: F64 | None = None
    bin_correlation: F64 | None = None
    """`r_meas` and `correlation` of all the frames of its bin together."""

    @property
    def is_weak(self) -> Mask:
        """Whether it diffracts much more weakly than its neighbours, without being blank."""
        return (self.relative_scale < _WEAK) & np.isin(self.rejection, (KEPT, ERRATIC_FRAME))

    @property
    def is_noisy(self) -> Mask:
        """Whether it was merged with less weight, since it scatters more than the rest."""
        return (self.extra_error > _NOISY) & (self.rejection == KEPT)

    @property
    def finding(self) -> I64:
        """0 for a sound frame, and equal for frames that are left out or warned of alike."""
        return 4 * self.rejection.astype(np.int64) + 2 * self.is_weak + self.is_noisy


@dataclass(frozen=True, kw_only=True)
class CorrectionReport:
    """What cross-validation made of each correction term, and how the fit went."""

    verdicts: Mapping[str, TermValidation]
    crossover: float | None
    """The I/σ above which intensities are summed; None where there was no choice."""
    parameters: int
    rounds: int
    converged: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Decisions:
    """What a job decided over its passes. With these, one pass repeats its final scaling."""

    scaled_in: Indexing
    merged_in: Indexing
    """The indexing of the merged data. It differs from `scaled_in` at most in screw axes."""
    left_out: U8
    """The rejection code of each frame that is a copy, of another form, or lowers CC½."""
    keep_laue_group: bool
    """Whether the input's Laue group was kept because the crystal is twinned."""
    form: list[int]
    """The sweeps of this crystal form, counted from 0."""
    series: int
    """That of its checkpoints."""
    clustering: Clustering | None
    """The comparison of these sweeps, if there are several."""


@dataclass(frozen=True, eq=False)
class SweepFigures:
    """How each sweep of the job agrees with the others of a crystal form; NaN if not known."""

    r_meas: F64
    delta_cc_half: F64
    """CC½ with the sweep minus CC½ without it, as a mean over resolution."""


@dataclass(frozen=True)
class Stray:
    """A sweep, counted from 0, that belongs to no merged crystal form."""

    sweep: int
    reason: str = ""
    """Why it is no form of its own, if a merge was tried."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Outcome:
    """Everything that scaling and merging found for one crystal form.

    The properties `merged`, `overall`, `shells`, `errors` and `limits` are those of the first data
    set.
    """

    data_sets: list[DataSet]
    """One per wavelength, on a common scale, in the order of their first sweeps."""
    unmerged: ScaledFulls | None
    """The scaled fulls of all data sets, if they were asked for. `fulls_of` gives those of one."""
    sweeps: tuple[Sweep, ...]
    """The input's sweeps, in the indexing of the merged data."""
    symmetry: SymmetryReport
    faults: CrystalFaults
    """The diagnoses of the first data set."""
    frames: FrameReport
    rejections: RejectionMap | None
    """None where the input has no detector positions."""
    corrections: CorrectionReport
    scale_families: I32
    """A label for each sweep. Sweeps with different labels are on unrelated scales."""
    strong_absences: int
    poor_parts: list[PoorPart]
    rows_merged: int
    dropped: Mapping[str, int]
    """Input rows by reason. With `rows_merged` they add up to the input."""
    rejected_fulls: Mapping[str, int]
    clipped_fulls: int
    discordant_pairs: int
    event_lengths: I64
    ice_rings: F64
    gains: F64
    blocks: int
    decisions: Decisions
    by_sweep: SweepFigures
    absences: ScaledFulls | None = None
    """The scaled fulls that screw axes and glide planes forbid, if they were asked for."""
    other_forms: "list[Outcome]" = field(default_factory=list)
    """The further crystal forms, the largest first. This and the rest are only on the main form."""
    strays: list[Stray] = field(default_factory=list)
    correlations: Correlations | None = None
    """Those between the sweeps of all forms."""

    @property
    def merged(self) -> MergedReflections:
        return self.data_sets[0].merged

    @property
    def overall(self) -> ShellStatistics:
        return self.data_sets[0].overall

    @property
    def shells(self) -> list[ShellStatistics]:
        return self.data_sets[0].shells

    @property
    def errors(self) -> ErrorModel:
        return self.data_sets[0].errors

    @property
    def limits(self) -> ResolutionLimits:
        return self.data_sets[0].limits

    def fulls_of(self, data_set: DataSet) -> ScaledFulls:
        """Returns the fulls of one data set, with frames numbered through all sweeps."""
        assert self.unmerged is not None
        if len(self.data_sets) == 1:
            return self.unmerged
        own = frames_of_sweeps(self.sweeps, data_set.sweeps)[self.unmerged.frame]
        return ScaledFulls(**{name: column[own] for name, column in vars(self.unmerged).items()})


def describe_frames(
    found: FrameFindings, model: ScalingModel, counts: RejectionCounts, offsets: I64
) -> FrameReport:
    scale, b = model.by_frame()
    frames = FrameReport(
        scale=np.where(found.scales.blank, 0, found.applied * scale),
        relative_scale=found.scales.relative,
        b=b,
        correlation=found.scales.correlation,
        extra_error=np.hypot(found.scales.misfit, model.frame_error),
        compared=model.fitted_per_frame,
        rejection=found.rejection,
        r_meas=counts.frame_r_meas(),
    )
    bins = bin_frames(offsets, frames.finding, frames.compared, found.scales, counts)
    return replace(
        frames, bin=bins.number, bin_r_meas=bins.r_meas, bin_correlation=bins.correlation
    )


def describe_corrections(model: ScalingModel) -> CorrectionReport:
    return CorrectionReport(
        verdicts=model.verdicts(),
        crossover=model.crossover,
        parameters=int(np.count_nonzero(model.fit.prior)),
        rounds=model.rounds,
        converged=model.converged,
    )


def dropped_rows(source: RowSource, rows_by_code: I64) -> Mapping[str, int]:
    """Returns the rows that the reader or a later stage left out, by reason, commonest first."""
    return dict((Counter(source.dropped) + Counter(by_reason(rows_by_code))).most_common())


def nothing_left(source: RowSource, rows_by_code: I64) -> InputError:
    """Returns the error for a job of which no row can be merged."""
    dropped = dropped_rows(source, rows_by_code)
    reasons = ", ".join(f"{count} {why}" for why, count in dropped.items())
    return InputError(f"none of the {sum(dropped.values())} rows can be merged: {reasons}")
