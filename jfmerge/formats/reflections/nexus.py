"""Reader and writer of NeXus partials, which have one row for each frame of each reflection.

docs/formats.md gives the layout of the file.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from jfmerge.errors import InputError
from jfmerge.formats.checks import (
    checked_cell,
    checked_frame_count,
    checked_group,
    checked_shape,
    collapse_constant_ub,
    has_location,
    unit,
)
from jfmerge.formats.files import SeekableContent, UnusableError, written_to
from jfmerge.formats.hdf5 import (
    ANGLES,
    WAVELENGTHS,
    Hdf5Column,
    attribute,
    check_complete,
    child,
    load_filters,
    new_group,
    open_content,
    text,
)
from jfmerge.formats.reflections.rows import INVALID, typed_rows
from jfmerge.formats.reflections.sweeps import with_tested_geometry
from jfmerge.records import limits
from jfmerge.records.arrays import F64
from jfmerge.records.reflections import Reflections
from jfmerge.records.rows import (
    CLIPPED,
    COLUMNS,
    ON_ICE_RING,
    OVERLOADED,
    PIECE_ROWS,
    REJECTED,
    Piece,
    Reading,
    Rows,
    absent_value,
    take_rows,
)
from jfmerge.records.sweep import Geometry, Recording, Sweep
from jfmerge.store.bulk_io import map_in_threads, map_slices

# The name of each data set in /entry/reflections, and the column that it becomes.
_LOCATION = {"h": "h", "k": "k", "l": "l", "frame": "frame"}
_REQUIRED = _LOCATION | {
    "int_sum": "intensity",
    "int_sum_errors": "sigma",
    "partiality": "partiality",
    "lp": "correction",
}
_OPTIONAL = {
    "background_mean": "background",
    "background_variance": "background_variance",
    "zeta": "zeta",
    "delta_phi": "delta_phi",
    "predicted_px_x": "x",
    "predicted_px_y": "y",
}
_FLAGS = {"overloaded": OVERLOADED, "clipped": CLIPPED, "on_ice_ring": ON_ICE_RING}

_SLICE_ROWS = 1 << 18
_SAMPLE_SLICES = 8
_SAMPLE_SLICE_ROWS = 250

_ALWAYS_WRITTEN = ("partiality", "correction")


def read_nexus(path: Path, whole_rows: int = 0) -> Reading:
    """Returns the one sweep of a NeXus file, with an iterator over its partials.

    Up to `whole_rows` of them come in one piece.
    """
    content = SeekableContent(path)
    with open_content(content) as file:
        reflections = _reflections(file)
        rows = len(reflections["h"])
        entry = child(file, "entry")
        sweep = _sweep(entry, path.name)
        starts = range(0, rows, max(rows // _SAMPLE_SLICES, _SAMPLE_SLICE_ROWS))
        slices = [slice(start, min(start + _SAMPLE_SLICE_ROWS, rows)) for start in starts]
        located = {name: Hdf5Column(reflections[name], file) for name in _LOCATION}
        parts = [{name: column[part] for name, column in located.items()} for part in slices]
        sample = _located({name: np.concatenate([x[name] for x in parts]) for name in located})
        _check_frames(sample["frame"], sweep)
        sweep, notices = with_tested_geometry(sweep, _geometry(entry, sweep.frames), sample)
    pieces = _pieces(content, sweep, rows, rows if rows <= whole_rows else PIECE_ROWS)
    return Reading("NeXus partials", (sweep,), pieces, tuple(notices))


def _reflections(file: Any) -> dict[str, Any]:
    """Returns the data sets of /entry/reflections that are used, under their usual names."""
    if "dials" in file:
        raise UnusableError("DIALS tables in HDF5 are not read; save this one as msgpack")
    if not isinstance(group := child(file, "entry/reflections"), h5py.Group):
        raise UnusableError("this HDF5 file has no /entry/reflections, so it is not NeXus partials")
    names = (*_REQUIRED, *_OPTIONAL, *_FLAGS, "qe")
    columns = {name: found for name in names if (found := child(group, name)) is not None}
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise UnusableError(f"/entry/reflections lacks {', '.join(missing)}")
    for name, column in columns.items():
        is_list = isinstance(column, h5py.Dataset) and column.ndim == 1
        if not is_list or column.shape != columns["h"].shape or column.dtype.kind not in "biuf":
            raise UnusableError(f"/entry/reflections/{name} is not one number for each reflection")
    if len(columns["h"]) == 0:
        raise UnusableError("the file holds no reflections")
    limits.ROWS.check(len(columns["h"]))
    if any(column.chunks or column.is_virtual for column in columns.values()):
        load_filters()
    for name in _REQUIRED:
        # A constant factor may well be left at its fill value, as may any optional column.
        if not (name in ("partiality", "lp") and columns[name].fillvalue > 0):
            check_complete(columns[name])
    return columns


def _sweep(entry: Any, name: str) -> Sweep:
    cell = checked_cell(_numbers(entry, "sample/unit_cell", 6))
    frames = checked_frame_count(_number(entry, "scan/frames"))
    wavelength = _number(entry, "instrument/beam/incident_wavelength", WAVELENGTHS)
    if wavelength <= 0:
        raise UnusableError(f"the wavelength is {wavelength}")
    oscillation = _number(entry, "scan/oscillation", ANGLES)
    if oscillation == 0:
        raise UnusableError("the oscillation is 0: these are stills, not rotation data")
    mosaicity, spread, shape = None, 0.0, None
    if _has(entry, "scan/mosaicity"):
        count = 1 if _dataset(entry, "scan/mosaicity").size == 1 else frames
        # A frame that could not be indexed may have none.
        given = _numbers(entry, "scan/mosaicity", count, ANGLES, finite=False)
        if (known := np.isfinite(given) & (given > 0)).any():
            mosaicity = np.interp(np.arange(frames), np.flatnonzero(known), given[known])
    if _has(entry, spread_name := "instrument/beam/incident_wavelength_spread"):
        spread = _number(entry, spread_name, WAVELENGTHS)
    if _has(entry, "instrument/detector/shape"):
        shape = checked_shape(*_numbers(entry, "instrument/detector/shape", 2))
    return Sweep(
        cell=cell,
        space_group=checked_group(_symbol(entry), cell).xhm(),
        wavelength=wavelength,
        frames=frames,
        recording=Recording.PARTIALS,
        name=name,
        start_angle=_number(entry, "scan/start_angle", ANGLES),
        oscillation=oscillation,
        mosaicity=mosaicity,
        bandwidth=abs(spread) / wavelength,
        detector_shape=shape,
    )


def _symbol(entry: Any) -> str:
    if (dataset := _dataset(entry, "sample/space_group")).size != 1:
        raise UnusableError("/entry/sample/space_group should be one symbol")
    return text(dataset[()])


def _geometry(entry: Any, frames: int) -> list[Geometry]:
    vectors = ("scan/rotation_axis", "scan/beam_direction")
    if not all(_has(entry, name) for name in ("sample/ub_matrix", *vectors)):
        return []
    matrices = 1 if _dataset(entry, "sample/ub_matrix").size == 9 else frames
    ub = _numbers(entry, "sample/ub_matrix", 9 * matrices, finite=False).reshape(-1, 3, 3)
    axis, beam = (unit(_numbers(entry, name, 3)) for name in vectors)
    return [Geometry(collapse_constant_ub(ub), axis, beam)]


def _pieces(content: SeekableContent, sweep: Sweep, count: int, piece_rows: int) -> Iterator[Piece]:
    with open_content(content) as file:
        group = _reflections(file)
        names = _REQUIRED | _OPTIONAL
        columns = {names.get(name, name): Hdf5Column(data, file) for name, data in group.items()}
        to_degrees = _unit_factor(group["delta_phi"], ANGLES) if "delta_phi" in group else 1.0
        for start in range(0, count, piece_rows):
            stop = min(start + piece_rows, count)
            rows = _read(columns, slice(start, stop))
            rows["flags"] = np.empty(found := len(rows["frame"]), np.uint8)
            map_slices(partial(_complete, rows, sweep, to_degrees), found, _SLICE_ROWS)
            rows = {name: values for name, values in rows.items() if name in COLUMNS}
            yield Piece(0, rows, {INVALID: stop - start - found} if found < stop - start else {})


def _read(columns: Mapping[str, Hdf5Column], part: slice) -> Rows:
    """Returns a slice of the columns as typed rows, without those that lack an index or frame."""

    def read(name: str) -> NDArray[Any]:
        values = columns[name][part]
        # A location that is kept as a float may be NaN, and is cast once such rows are gone.
        cast_later = name in _LOCATION and values.dtype.kind == "f"
        return typed_rows({name: values})[name] if name in COLUMNS and not cast_later else values

    values = map_in_threads(read, columns, part.stop - part.start)
    return _located(dict(zip(columns, values, strict=True)))


def _located(rows: Rows) -> Rows:
    """Returns the rows that have an index and a frame, with these as whole numbers."""
    if floats := [rows[name] for name in _LOCATION if rows[name].dtype.kind == "f"]:
        rows = take_rows(rows, has_location(*floats))
    return rows | typed_rows({name: rows[name] for name in _LOCATION})


def _complete(whole: Rows, sweep: Sweep, to_degrees: float, part: slice) -> None:
    """Converts a slice of the rows in place to what the columns mean, and sets its flags."""
    rows = take_rows(whole, part)
    _check_frames(rows["frame"], sweep)
    correction, flags = rows["correction"], rows["flags"]
    if "qe" in rows:
        correction /= rows["qe"].astype(np.float32, copy=False)
    if "zeta" in rows:
        np.abs(rows["zeta"], out=rows["zeta"])
    if to_degrees != 1:
        rows["delta_phi"] *= np.float32(to_degrees)
    # Counts that cannot be corrected stay, so that their event is known to lack a part.
    uncorrectable = ~((correction > 0) & (correction < np.inf))
    correction[uncorrectable] = 1
    np.multiply(uncorrectable, np.uint8(REJECTED), out=flags)
    for name, bit in _FLAGS.items():
        if name in rows:
            flags |= (rows[name] != 0) * np.uint8(bit)


def _check_frames(frame: NDArray[Any], sweep: Sweep) -> None:
    if frame.min(initial=0) < 0 or frame.max(initial=0) >= sweep.frames:
        outside = (frame < 0) | (frame >= sweep.frames)
        raise UnusableError(
            f"a reflection is on frame {frame[outside][0]}, "
            f"but the scan has frames 0 to {sweep.frames - 1}"
        )


def _has(entry: Any, name: str) -> bool:
    return child(entry, name) is not None


def _dataset(entry: Any, name: str) -> Any:
    if not isinstance(dataset := child(entry, name), h5py.Dataset):
        raise UnusableError(f"/entry/{name} is missing")
    return dataset


def _numbers(
    entry: Any, name: str, count: int, units: dict[str, float] | None = None, finite: bool = True
) -> F64:
    """Returns the `count` numbers of a data set, in Å or degrees if `units` are given."""
    dataset = _dataset(entry, name)
    if dataset.size != count or dataset.dtype.kind not in "iuf":
        raise UnusableError(f"/entry/{name} should be {count} number(s)")
    values = np.asarray(dataset[()], np.float64).ravel()
    if finite and not np.isfinite(values).all():
        raise UnusableError(f"/entry/{name} is not finite")
    return values * _unit_factor(dataset, units) if units else values


def _number(entry: Any, name: str, units: dict[str, float] | None = None) -> float:
    return float(_numbers(entry, name, 1, units)[0])


def _unit_factor(dataset: Any, units: dict[str, float]) -> float:
    given = attribute(dataset, "units").lower()
    if given and given not in units:
        raise UnusableError(f"{dataset.name} has the unknown units '{given}'")
    return units.get(given, 1.0)


def is_self_contained(path: Path) -> bool:
    """Returns whether no link or data set in the file refers to another file."""

    # h5py's own objects would take longer to make than a small file takes to read.
    def draws_on_another(name: bytes, link: Any) -> bool | None:
        if link.type != h5py.h5l.TYPE_HARD:
            return link.type != h5py.h5l.TYPE_SOFT or None
        if not isinstance(item := h5py.h5o.open(file.id, name), h5py.h5d.DatasetID):
            return None
        made = item.get_create_plist()
        return made.get_layout() == h5py.h5d.VIRTUAL or made.get_external_count() > 0 or None

    # Links of a compressed file are not followed.
    if not h5py.is_hdf5(path):
        return True
    with open_content(SeekableContent(path)) as file:
        return not file.id.links.visit(draws_on_another, info=True)


# The writer


def write_nexus(path: str | Path, reflections: Reflections) -> None:
    """Writes one sweep of partials, uncompressed. The whole known correction goes into `lp`."""
    if reflections.sweep.recording is not Recording.PARTIALS:
        raise InputError(f"{path}: NeXus holds partials, not {reflections.sweep.recording}")
    with written_to(path), h5py.File(path, "w") as file:
        entry = new_group(file, "entry", "NXentry")
        _write_sweep(entry, reflections.sweep)
        _write_rows(new_group(entry, "reflections", "NXreflections"), reflections.rows)


def _write_sweep(entry: h5py.Group, sweep: Sweep) -> None:
    sample = new_group(entry, "sample", "NXsample")
    sample["unit_cell"] = np.array(sweep.cell, np.float64)
    sample["space_group"] = sweep.space_group

    instrument = new_group(entry, "instrument", "NXinstrument")
    beam = new_group(instrument, "beam", "NXbeam")
    beam["incident_wavelength"] = float(sweep.wavelength)
    if sweep.bandwidth:
        beam["incident_wavelength_spread"] = sweep.bandwidth * sweep.wavelength
    if sweep.detector_shape is not None:
        new_group(instrument, "detector", "NXdetector")["shape"] = sweep.detector_shape

    scan = new_group(entry, "scan", "NXcollection")
    scan["start_angle"] = float(sweep.start_angle)
    scan["oscillation"] = float(sweep.oscillation)
    scan["frames"] = sweep.frames
    if sweep.mosaicity is not None:
        scan["mosaicity"] = sweep.mosaicity
    if sweep.geometry is not None:
        sample["ub_matrix"] = sweep.geometry.ub
        scan["rotation_axis"] = sweep.geometry.axis
        scan["beam_direction"] = sweep.geometry.beam


def _write_rows(group: h5py.Group, rows: Rows) -> None:
    for dataset, column in (_REQUIRED | _OPTIONAL).items():
        if column in rows:
            group[dataset] = rows[column]
        elif column in _ALWAYS_WRITTEN:
            group[dataset] = np.full(len(rows["frame"]), absent_value(column), np.float32)
    if "flags" in rows:
        for dataset, bit in _FLAGS.items():
            group[dataset] = (rows["flags"] & bit != 0).view(np.uint8)
