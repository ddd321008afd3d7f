"""The tables of a merge's result: data sets, scaled observations and frames.

docs/python.md describes their columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.exports.mtz import UnmergedHeaders, write_fulls, write_merged_mtz
from jfmerge.formats.exports.reading_back import as_gemmi
from jfmerge.formats.mtz import inverse_rotations, measured_indices
from jfmerge.formats.reflections.rows import sorting_order
from jfmerge.merging import rejection_codes
from jfmerge.pipeline.summary import Summary
from jfmerge.records.arrays import F32, F64, I16, I32, U8, Mask
from jfmerge.records.merged import MergedReflections, ScaledFulls
from jfmerge.records.sweep import Cell
from jfmerge.scaling.outcome import FrameReport

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MergedDataSet(MergedReflections):
    """The merged reflections of one wavelength of one crystal form."""

    file: str
    """The name of its MTZ file in an output folder."""
    form: int
    """Its crystal form, counted from 1."""
    summary: Summary
    """Its entry in the summary's `data_sets`, with its sweeps and statistics."""

    def __len__(self) -> int:
        return len(self.hkl)

    def __repr__(self) -> str:
        found = f"{len(self)} unique reflections at {self.wavelength:.5f} Å"
        return f"<jfmerge data set {self.file}: {found}>"

    def to_pandas(self) -> "DataFrame":
        """Returns a copy of the arrays, with the columns h, k and l for `hkl`."""
        return _data_frame(self, space_group=self.space_group, cell=self.cell)

    def to_mtz(self) -> gemmi.Mtz:
        """Returns the table as merged.mtz has it."""
        return as_gemmi(lambda path: write_merged_mtz(path, self))


class DataSets(list[MergedDataSet]):
    """The data sets of a merge: the wavelengths of the main form, then those of each other form."""

    @overload
    def __getitem__(self, index: SupportsIndex) -> MergedDataSet: ...

    @overload
    def __getitem__(self, index: slice) -> "DataSets": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "MergedDataSet | DataSets":
        if isinstance(index, slice):
            return DataSets(super().__getitem__(index))
        return super().__getitem__(index)

    def to_pandas(self) -> "DataFrame":
        """Returns the reflections of all, with `data_set` for the position in this list."""
        import pandas as pd

        parts = [
            each.to_pandas().assign(data_set=n, form=each.form, wavelength=each.wavelength)
            for n, each in enumerate(self)
        ]
        return pd.concat(parts, ignore_index=True)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ScaledObservations:
    """One row per full that was merged into the main crystal form, as in unmerged.mtz."""

    space_group: str
    cell: Cell
    hkl: I16
    """(n, 3) indices of the unique reflection."""
    intensity: F32
    sigma: F32
    d: F64
    plus: Mask
    """Whether it is I(+) or I(−)."""
    isym: U8
    data_set: I32
    """The position in the result's `data_sets`."""
    sweep: I32
    """Counted from 1."""
    frame: I32
    """As the input numbers it."""
    batch: I32
    scale: F32
    fraction: F32
    angle: F32
    x: F32
    y: F32
    _headers: UnmergedHeaders = field(repr=False)

    @cached_property
    def measured_hkl(self) -> I32:
        """(n, 3) indices before they were reduced, on the axes of the merged data."""
        inverses = inverse_rotations(gemmi.SpaceGroup(self.space_group).operations().sym_ops)
        reduced = list(self.hkl.T.astype(np.int32))
        return np.column_stack(measured_indices(reduced, self.isym.astype(np.int32), inverses))

    def __len__(self) -> int:
        return len(self.hkl)

    def __repr__(self) -> str:
        return f"<jfmerge observations: {len(self)} scaled fulls>"

    def to_pandas(self) -> "DataFrame":
        """Returns a copy of the arrays, with three columns for each kind of index."""
        measured = _index_columns(self.measured_hkl, "measured_")
        return _data_frame(self, space_group=self.space_group, cell=self.cell).assign(**measured)

    def to_mtz(self) -> gemmi.Mtz:
        """Returns the table as unmerged.mtz has it, with batch headers."""
        columns = {name: getattr(self, name) for name in ScaledFulls.__dataclass_fields__}
        columns["frame"] = self._headers.batches.searchsorted(self.batch)
        fulls = ScaledFulls(**columns)
        return as_gemmi(lambda path: write_fulls(path, fulls, self._headers))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Frames:
    """One row per frame of every sweep. See `FrameReport`."""

    sweep: I32
    frame: I32
    used: Mask
    rejection: NDArray[np.str_]
    """Why it was left out, as in the summary's `dropped`, or else empty."""
    scale: F64
    relative_scale: F64
    b: F64
    r_meas: F64
    correlation: F64
    extra_error: F64
    compared: F64

    def __len__(self) -> int:
        return len(self.frame)

    def __repr__(self) -> str:
        return f"<jfmerge frames: {int(self.used.sum())} of {len(self)} used>"

    def to_pandas(self) -> "DataFrame":
        """Returns a copy of the arrays."""
        return _data_frame(self)


def listed_data_sets(summary: Summary) -> list[tuple[int, Summary]]:
    """Returns the crystal form and the summary's entry of every data set."""
    forms = [summary, *summary.get("crystal_forms", ())[1:]]
    return [(form, each) for form, own in enumerate(forms, 1) for each in own["data_sets"]]


def data_sets_of(merged: list[MergedReflections], summary: Summary) -> DataSets:
    """Returns the data sets, given their reflections in the order of `listed_data_sets`."""
    return DataSets(
        MergedDataSet(**vars(own), file=entry["file"], form=form, summary=entry)
        for own, (form, entry) in zip(merged, listed_data_sets(summary), strict=True)
    )


def observations_of(
    fulls: ScaledFulls, headers: UnmergedHeaders, summary: Summary
) -> ScaledObservations:
    """Returns the fulls in the order of unmerged.mtz, each with its sweep, frame and data set."""
    order = sorting_order(*fulls.hkl.T, fulls.isym, fulls.frame)
    columns = {name: values.take(order, axis=0) for name, values in vars(fulls).items()}
    position, (sweep, frame) = columns.pop("frame"), _sweeps_and_frames(summary)
    data_set = np.zeros(len(summary["sweeps"]) + 1, np.int32)
    for number, entry in enumerate(summary["data_sets"]):
        data_set[entry["sweeps"]] = number
    d = gemmi.UnitCell(*headers.cell).calculate_d_array(columns["hkl"].astype(np.int32))
    return ScaledObservations(
        space_group=headers.space_group,
        cell=headers.cell,
        d=d.astype(np.float64),
        plus=columns["isym"] % 2 == 1,
        data_set=data_set[sweep][position],
        sweep=sweep[position],
        frame=frame[position],
        batch=headers.batches[position],
        _headers=headers,
        **columns,
    )


def frames_of(report: FrameReport, summary: Summary) -> Frames:
    """Returns the frames, each with its sweep and its number in the input."""
    own = Frames.__dataclass_fields__.keys() - {"rejection"}
    columns = {name: values.copy() for name, values in vars(report).items() if name in own}
    codes, position = np.unique(report.rejection, return_inverse=True)
    reasons = [rejection_codes.reason(code) if code else "" for code in codes.tolist()]
    sweep, frame = _sweeps_and_frames(summary)
    used = report.rejection == rejection_codes.KEPT
    return Frames(
        sweep=sweep, frame=frame, used=used, rejection=np.array(reasons)[position], **columns
    )


def _sweeps_and_frames(summary: Summary) -> tuple[I32, I32]:
    """Returns each frame's sweep, counted from 1, and its number in the input."""
    first, counts = np.array([(x["first_frame"], x["frames"]) for x in summary["sweeps"]]).T
    sweep = np.arange(len(counts)).repeat(counts)
    frame = np.arange(len(sweep)) + (first + counts - counts.cumsum())[sweep]
    return (sweep + 1).astype(np.int32), frame.astype(np.int32)


def _index_columns(hkl: NDArray[Any], prefix: str = "") -> Mapping[str, I32]:
    # Squares and products of 16-bit indices would overflow.
    return {prefix + name: each for name, each in zip("hkl", hkl.T.astype(np.int32), strict=True)}


def _data_frame(table: object, **facts: object) -> "DataFrame":
    import pandas as pd

    arrays = {name: x for name, x in vars(table).items() if isinstance(x, np.ndarray)}
    indices = _index_columns(arrays["hkl"]) if "hkl" in arrays else {}
    frame = pd.DataFrame({**indices, **{name: x for name, x in arrays.items() if x.ndim == 1}})
    frame.attrs = facts
    return frame
