"""NeXus partials: one row for each frame of each reflection. docs/formats.md has the layout."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gemmi
import h5py
import numpy as np
from numpy.typing import NDArray

from jfmerge.disk.threads import side_by_side
from jfmerge.formats.file_content import SeekableContent, UnusableError
from jfmerge.formats.hdf5_columns import Column
from jfmerge.formats.nexus_values import ANGLES, WAVELENGTHS, attribute, text
from jfmerge.formats.row_building import typed_rows
from jfmerge.formats.sweep_checks import (
    checked_cell,
    checked_frame_count,
    one_if_constant,
    unit,
    with_tested_geometry,
)
from jfmerge.records.arrays import F64
from jfmerge.records.rows import (
    CLIPPED,
    COLUMNS,
    ON_ICE_RING,
    OVERLOADED,
    REJECTED,
    Rows,
    join_rows,
)
from jfmerge.records.source import PIECE_ROWS, Piece, Reading
from jfmerge.records.sweep import Geometry, Recording, Sweep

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

_SAMPLE_SLICES = 8
_SAMPLE_SLICE_ROWS = 250


def read_nexus(path: Path) -> Reading:
    content = SeekableContent(path)
    with _open(content) as file:
        reflections = _reflections(file)
        rows = len(reflections["h"])
        entry = file["entry"]
        sweep = _sweep(entry, path.name)
        starts = range(0, rows, max(rows // _SAMPLE_SLICES, _SAMPLE_SLICE_ROWS))
        slices = [slice(start, start + _SAMPLE_SLICE_ROWS) for start in starts]
        located = {name: reflections[name] for name in _LOCATION}
        sample = join_rows([_read(located, _LOCATION, part, sweep) for part in slices])
        sweep, notices = with_tested_geometry(sweep, _geometry(entry, sweep.frames), sample)
    return Reading("NeXus partials", (sweep,), _pieces(content, sweep, rows), tuple(notices))


def _open(content: SeekableContent) -> Any:
    # By name where possible, so that links to other files resolve.
    return h5py.File(content.path if content.decompressed is None else content.open(), "r")


def _reflections(file: Any) -> Any:
    if "dials" in file:
        raise UnusableError("DIALS tables in HDF5 are not read; save this one as msgpack")
    if not isinstance(group := file.get("entry/reflections"), h5py.Group):
        raise UnusableError("this HDF5 file has no /entry/reflections, so it is not NeXus partials")
    if missing := [name for name in _REQUIRED if name not in group]:
        raise UnusableError(f"/entry/reflections lacks {', '.join(missing)}")
    for name in (*_REQUIRED, *_OPTIONAL, *_FLAGS, "qe"):
        if name not in group:
            continue
        column = group[name]
        if column.ndim != 1 or column.shape != group["h"].shape or column.dtype.kind not in "biuf":
            raise UnusableError(f"/entry/reflections/{name} is not one number for each reflection")
    if len(group["h"]) == 0:
        raise UnusableError("the file holds no reflections")
    return group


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
    if "scan/mosaicity" in entry:
        count = 1 if entry["scan/mosaicity"].size == 1 else frames
        # A frame that could not be indexed may have none.
        given = _numbers(entry, "scan/mosaicity", count, ANGLES, finite=False)
        if (known := np.isfinite(given) & (given > 0)).any():
            mosaicity = np.interp(np.arange(frames), np.flatnonzero(known), given[known])
    if (spread_name := "instrument/beam/incident_wavelength_spread") in entry:
        spread = _number(entry, spread_name, WAVELENGTHS)
    if "instrument/detector/shape" in entry:
        slow, fast = _numbers(entry, "instrument/detector/shape", 2)
        shape = (int(slow), int(fast))
    return Sweep(
        cell=cell,
        space_group=_space_group(entry, alpha=cell[3], gamma=cell[5]),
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


def _space_group(entry: Any, alpha: float, gamma: float) -> str:
    symbol = text(_dataset(entry, "sample/space_group")[()])
    if not (group := symbol and gemmi.find_spacegroup_by_name(symbol, alpha, gamma)):
        raise UnusableError(f"the space group '{symbol}' is not known")
    return group.xhm()


def _geometry(entry: Any, frames: int) -> list[Geometry]:
    vectors = ("scan/rotation_axis", "scan/beam_direction")
    if any(name not in entry for name in ("sample/ub_matrix", *vectors)):
        return []
    matrices = 1 if entry["sample/ub_matrix"].size == 9 else frames
    ub = _numbers(entry, "sample/ub_matrix", 9 * matrices, finite=False).reshape(-1, 3, 3)
    axis, beam = (unit(_numbers(entry, name, 3)) for name in vectors)
    return [Geometry(one_if_constant(ub), axis, beam)]


def _pieces(content: SeekableContent, sweep: Sweep, count: int) -> Iterator[Piece]:
    with _open(content) as file:
        group = file["entry/reflections"]
        names = _REQUIRED | {name: column for name, column in _OPTIONAL.items() if name in group}
        names |= {name: name for name in (*_FLAGS, "qe") if name in group}
        columns = {name: Column(group[name], file) for name in names}
        for start in range(0, count, PIECE_ROWS):
            rows = _read(columns, names, slice(start, min(start + PIECE_ROWS, count)), sweep)
            if "qe" in rows:
                rows["correction"] /= rows.pop("qe").astype(np.float32)
            if "zeta" in rows:
                np.abs(rows["zeta"], out=rows["zeta"])
            if "delta_phi" in rows:
                rows["delta_phi"] *= np.float32(_unit_factor(group["delta_phi"], ANGLES))
            # Counts that cannot be corrected stay, so that their event is known to lack a part.
            uncorrectable = ~(np.isfinite(rows["correction"]) & (rows["correction"] > 0))
            rows["correction"][uncorrectable] = 1
            rows["flags"] = uncorrectable * np.uint8(REJECTED)
            for name, bit in _FLAGS.items():
                if name in rows:
                    rows["flags"] |= (rows.pop(name) != 0) * np.uint8(bit)
            yield Piece(0, rows)


def _read(columns: Mapping[str, Any], names: dict[str, str], part: slice, sweep: Sweep) -> Rows:
    def read(name: str) -> NDArray[Any]:
        column, values = names[name], columns[name][part]
        return typed_rows({column: values})[column] if column in COLUMNS else values

    rows = dict(zip(names.values(), side_by_side(read, names, part.stop - part.start), strict=True))
    frame = rows["frame"]
    if frame.min() < 0 or frame.max() >= sweep.frames:
        outside = (frame < 0) | (frame >= sweep.frames)
        raise UnusableError(
            f"a reflection is on frame {frame[outside][0]}, "
            f"but the scan has frames 0 to {sweep.frames - 1}"
        )
    return rows


def _dataset(entry: Any, name: str) -> Any:
    if not isinstance(dataset := entry.get(name), h5py.Dataset):
        raise UnusableError(f"/entry/{name} is missing")
    return dataset


def _numbers(
    entry: Any, name: str, count: int, units: dict[str, float] | None = None, finite: bool = True
) -> F64:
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
    """Whether no link or data set of the file draws on another."""

    def draws_on_another(name: str, link: Any) -> bool | None:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        elsewhere = isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)
        return bool(elsewhere) or isinstance(link, h5py.ExternalLink) or None

    # Links of a compressed file are not followed.
    if not h5py.is_hdf5(path):
        return True
    with h5py.File(path, "r") as file:
        return not file.visititems_links(draws_on_another)
