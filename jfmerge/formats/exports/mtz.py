"""Writer of MTZ files: merged.mtz, merged_all.mtz, unmerged.mtz, phased.mtz and refined.mtz.

gemmi writes the headers. The table is written here, a slice at a time and on several threads,
because gemmi would need all of it in memory. The file has the bytes that gemmi would write.
"""

import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge import __version__
from jfmerge.compute.host_pool import POOL
from jfmerge.errors import InputError
from jfmerge.formats import mtz as layout
from jfmerge.formats.checks import cell_of_axes, unit
from jfmerge.formats.reflections.rows import sorting_order
from jfmerge.records.arrays import C128, F32, F64, I16, I32, I64, U8
from jfmerge.records.data_set_names import Names, default_names
from jfmerge.records.merged import MergedReflections, Phased, ScaledFulls, common_rows
from jfmerge.records.sweep import Cell, Geometry, Sweep, frame_offsets
from jfmerge.store.bulk_io import map_slices, write_at

if TYPE_CHECKING:
    from jfmerge.records.search import Measured

# The header lists batch numbers in fields of six digits.
_LARGEST_BATCH = 999_999

Column = tuple[str, str, NDArray[Any]]
"""The label, the MTZ type and the values of a column."""

MERGED_COLUMNS = (
    ("IMEAN", "J", "intensity"),
    ("SIGIMEAN", "Q", "sigma"),
    ("I(+)", "K", "intensity_plus"),
    ("SIGI(+)", "M", "sigma_plus"),
    ("I(-)", "K", "intensity_minus"),
    ("SIGI(-)", "M", "sigma_minus"),
    ("F", "F", "amplitude"),
    ("SIGF", "Q", "amplitude_sigma"),
    ("F(+)", "G", "amplitude_plus"),
    ("SIGF(+)", "L", "amplitude_sigma_plus"),
    ("F(-)", "G", "amplitude_minus"),
    ("SIGF(-)", "L", "amplitude_sigma_minus"),
)
"""The label, the MTZ type and the field of `MergedReflections`."""
FULL_COLUMNS = (
    ("I", "J", "intensity"),
    ("SIGI", "Q", "sigma"),
    ("SCALEUSED", "R", "scale"),
    ("FRACTIONCALC", "R", "fraction"),
    ("XDET", "R", "x"),
    ("YDET", "R", "y"),
    ("ROT", "R", "angle"),
)
"""The same for `ScaledFulls`."""

# A label has at most 30 characters, of which SIGIMEAN_ takes 9.
_LABEL_END = re.compile(r"[A-Za-z0-9_]{1,21}")

_RECORD = 80
_ROWS_AT_ONCE = 1 << 16
# A file takes one write at a time, and further threads would spin while they wait for it.
_WRITERS = 4


def write_merged_mtz(path: Path, merged: MergedReflections) -> None:
    """Writes the merged intensities and amplitudes, with their Friedel mates and free flags."""
    mtz = _merged_mtz([merged])
    _write_unique(path, mtz, merged.hkl, [_free_column(merged.free_flag), *_merged_columns(merged)])


def write_all_merged_mtz(path: Path, sets: Sequence[MergedReflections]) -> None:
    """Writes data sets side by side, with the reflections that any of them has.

    A reflection has the free flag of the first data set that has it.
    """
    hkl, rows = common_rows(sets)
    mtz, free_flag = _merged_mtz(sets), np.empty(len(hkl), np.uint8)
    for merged, own in zip(sets[::-1], rows[::-1], strict=True):
        free_flag[own] = merged.free_flag
    mtz.add_column("FreeR_flag", "I", dataset_id=0, expand_data=False)
    table: list[NDArray[Any]] = [free_flag]
    for number, (merged, own, end) in enumerate(zip(sets, rows, label_ends(sets), strict=True), 1):
        for label, kind, values in _merged_columns(merged):
            mtz.add_column(label + end, kind, dataset_id=number, expand_data=False)
            table.append(column := np.full(len(hkl), np.nan, np.float32))
            column[own] = values
    mtz.sort_order = [1, 2, 3, 0, 0]
    write_table(path, mtz, hkl, table, np.arange(len(hkl)))


def label_ends(sets: Sequence[MergedReflections]) -> list[str]:
    """Returns what follows each data set's labels in merged_all.mtz, such as _peak in F_peak.

    That is its name, or its number if any name is too long or has signs that programs take apart.
    """
    names = [Names.of(merged.name).data_set for merged in sets]
    if not all(map(_LABEL_END.fullmatch, names)):
        names = [default_names(number).data_set for number in range(len(sets))]
    return [f"_{name}" for name in names]


def _merged_mtz(sets: Sequence[MergedReflections]) -> gemmi.Mtz:
    headers = [(merged.name, merged.wavelength) for merged in sets]
    return _empty_mtz("Merged by jfmerge", sets[0].space_group, sets[0].cell, headers)


def _free_column(free_flag: U8) -> Column:
    return "FreeR_flag", "I", free_flag


def _merged_columns(merged: MergedReflections) -> list[Column]:
    # As in CCP4, a centric reflection's difference is exactly 0.
    difference_sigma = np.hypot(merged.amplitude_sigma_plus, merged.amplitude_sigma_minus)
    return [
        *((label, kind, getattr(merged, name)) for label, kind, name in MERGED_COLUMNS),
        ("DANO", "D", merged.amplitude_plus - merged.amplitude_minus),
        ("SIGDANO", "Q", np.where(merged.centric, 0, difference_sigma)),
        ("N", "I", merged.observations),
    ]


def write_phased_mtz(path: Path, phased: Phased) -> None:
    """Writes amplitudes, phases and map coefficients, with the labels that Coot opens by itself."""
    _write_with_maps(path, "Phased by jfmerge", phased, [])


def write_refined_mtz(path: Path, phased: Phased, anomalous: C128 | None) -> None:
    """Writes the columns of phased.mtz, the anomalous map's coefficients, and all that a further
    refinement needs of the data.
    """
    observed, more = phased.observed, list[Column]()
    if observed.intensity is not None and observed.intensity_sigma is not None:
        more += [("IMEAN", "J", observed.intensity), ("SIGIMEAN", "Q", observed.intensity_sigma)]
    if observed.anomalous is not None and observed.anomalous_sigma is not None:
        more += [("DANO", "D", observed.anomalous), ("SIGDANO", "Q", observed.anomalous_sigma)]
    if anomalous is not None:
        more += [("FAN", "F", np.abs(anomalous)), ("PHAN", "P", np.angle(anomalous, deg=True))]
    _write_with_maps(path, "Refined by jfmerge", phased, more)


def _write_with_maps(path: Path, title: str, phased: Phased, more: list[Column]) -> None:
    observed = phased.observed
    columns: list[Column] = [
        _free_column(observed.free_flag),
        ("F", "F", observed.amplitude),
        ("SIGF", "Q", observed.sigma),
        ("FC", "F", np.abs(phased.calculated)),
        ("PHIC", "P", np.angle(phased.calculated, deg=True)),
        ("FWT", "F", np.abs(phased.best_map)),
        ("PHWT", "P", np.angle(phased.best_map, deg=True)),
        ("DELFWT", "F", np.abs(phased.difference_map)),
        ("PHDELWT", "P", np.angle(phased.difference_map, deg=True)),
        ("FOM", "W", phased.figure_of_merit),
        *more,
    ]
    mtz = _empty_mtz(
        title, observed.space_group, observed.cell, [(observed.name, observed.wavelength)]
    )
    _write_unique(path, mtz, observed.hkl, columns)


def write_measured_mtz(path: Path, data: "Measured") -> None:
    """Writes mean intensities and their sigmas alone, as the search benchmark simulates them."""
    columns: list[Column] = [("IMEAN", "J", data.intensity), ("SIGIMEAN", "Q", data.sigma)]
    mtz = _empty_mtz("Simulated by jfmerge", data.space_group, data.cell, [("", 0.0)])
    _write_unique(path, mtz, data.hkl, columns)


def _write_unique(path: Path, mtz: gemmi.Mtz, hkl: I16 | I32, columns: list[Column]) -> None:
    mtz.sort_order = [1, 2, 3, 0, 0]
    _write(path, mtz, hkl, columns, sorting_order(*hkl.T))


def write_unmerged_mtz(
    path: Path,
    fulls: ScaledFulls,
    sweeps: Sequence[Sweep],
    space_group: str,
    cell: Cell,
    data_sets: Sequence[tuple[MergedReflections, Sequence[int]]] = (),
) -> None:
    """Writes the scaled fulls, with a batch header for each frame. SCALEUSED is already applied.

    The sweeps' geometry must be in the indexing of the fulls. `data_sets` pairs each merged data
    set with its sweeps, from 0. Any other sweep goes into the first data set.
    """
    write_fulls(path, fulls, unmerged_headers(sweeps, space_group, cell, data_sets))


class UnmergedHeaders(NamedTuple):
    """All that an unmerged file has beside its rows."""

    space_group: str
    cell: Cell
    data_sets: list[tuple[str, float]]
    """The names and the wavelength of each."""
    batches: I32
    """The batch number of each frame, through all sweeps."""
    blocks: U8
    """(frames, bytes): the numbers in each batch header."""


def unmerged_headers(
    sweeps: Sequence[Sweep],
    space_group: str,
    cell: Cell,
    data_sets: Sequence[tuple[MergedReflections, Sequence[int]]],
) -> UnmergedHeaders:
    """Returns the headers for the arguments of `write_unmerged_mtz`."""
    numbers = [
        offset + sweep.first_frame + np.arange(sweep.frames)
        for sweep, offset in zip(sweeps, batch_offsets(sweeps), strict=True)
    ]
    unnamed = "", next((sweep.wavelength for sweep in sweeps if sweep.wavelength > 0), 0.0)
    named = [(merged.name, merged.wavelength) for merged, _ in data_sets] or [unnamed]
    data_set_of = {sweep: n for n, (_, own) in enumerate(data_sets, 1) for sweep in own}
    blocks = [
        _orientation_blocks(_batch_floats(sweeps[n], cells), n + 1, data_set_of.get(n, 1))
        for n, cells in enumerate(_batch_cells(sweeps, cell))
    ]
    batches = np.concatenate(numbers).astype(np.int32)
    return UnmergedHeaders(space_group, cell, named, batches, np.concatenate(blocks))


def write_fulls(path: Path, fulls: ScaledFulls, headers: UnmergedHeaders) -> None:
    """Writes an unmerged file with these headers."""
    if len(fulls.frame) and not 0 <= fulls.frame.min() <= fulls.frame.max() < len(headers.batches):
        raise ValueError("a full lies on a frame that none of the sweeps has")
    batch = headers.batches.take(fulls.frame)
    columns: list[Column] = [
        ("M/ISYM", "Y", fulls.isym),
        ("BATCH", "B", batch),
        *((label, kind, getattr(fulls, name)) for label, kind, name in FULL_COLUMNS),
    ]
    mtz = _empty_mtz("Scaled by jfmerge", headers.space_group, headers.cell, headers.data_sets)
    mtz.sort_order = [1, 2, 3, 4, 5]
    blank = gemmi.Mtz.Batch()
    blank.axes, add_batch = ["PHI"], mtz.batches.append
    for number in headers.batches.tolist():
        blank.number, blank.title = number, f"Batch {number}"
        add_batch(blank)
    order = sorting_order(*fulls.hkl.T, fulls.isym, batch)
    _write(path, mtz, fulls.hkl, columns, order, headers.blocks)


def batch_offsets(sweeps: Sequence[Sweep]) -> I64:
    """Returns the (sweeps,) offsets that turn the input's frame numbers into BATCH.

    An offset is 0 as long as the numbers are positive and ascend with a gap between sweeps.
    Otherwise it is a multiple of 1000, or of less if the numbers would outgrow the format.
    """
    for step in (1000, 100, 1):
        offsets, lowest_free = [], 1
        for sweep in sweeps:
            offset = max(0, -((sweep.first_frame - lowest_free) // step)) * step
            if step == 1:
                offset = lowest_free - sweep.first_frame
            offsets.append(offset)
            # The unused number tells other programs that a new sweep begins.
            lowest_free = offset + sweep.first_frame + sweep.frames + 1
        if lowest_free - 2 <= _LARGEST_BATCH:
            return np.array(offsets, np.int64)
    raise InputError(f"{frame_offsets(sweeps)[-1]} frames are more than an MTZ file can number")


def _empty_mtz(
    title: str, space_group: str, cell: Cell, data_sets: list[tuple[str, float]]
) -> gemmi.Mtz:
    """Returns a file without columns, given the names and the wavelength of each data set."""
    mtz = gemmi.Mtz(with_base=True)
    mtz.title = title
    mtz.history = [f"From jfmerge {__version__}"]
    mtz.spacegroup = gemmi.SpaceGroup(space_group)
    for number, (name, wavelength) in enumerate(data_sets):
        names = Names.of(name).over(default_names(number))
        data_set = mtz.add_dataset(names.data_set)
        data_set.project_name, data_set.crystal_name = names.project, names.crystal
        data_set.wavelength = wavelength
    mtz.set_cell_for_all(gemmi.UnitCell(*cell))
    return mtz


def _orientation_blocks(floats: F64, crystal: int, data_set: int) -> U8:
    """Returns the bytes of the integers and the real numbers in each batch header of a sweep."""
    integers = np.zeros((len(floats), layout.INTEGERS), np.int32)
    integers[:, :3] = layout.INTEGERS + layout.FLOATS, layout.INTEGERS, layout.FLOATS
    integers[:, layout.CRYSTAL], integers[:, layout.DATASET] = crystal, data_set
    integers[:, layout.DATA_TYPE] = 2  # Integrated in three dimensions.
    integers[:, [layout.SCAN_AXIS_NUMBER, layout.GONIOSTAT_AXES, layout.DETECTORS]] = 1
    # A number that is 0 throughout has no sign.
    reals = np.where(floats.any(axis=0), floats, 0).astype(np.float32)
    return np.hstack([integers.view(np.uint8), reals.view(np.uint8)])


def _batch_cells(sweeps: Sequence[Sweep], cell: Cell) -> list[F64]:
    """Returns each sweep's (frames, 6) cells from its UB, shifted so that the mean of all is
    `cell`.

    gemmi takes that mean for the cell of the data, and a deposition needs it to equal the merged
    cell.
    """
    cells = [np.tile(np.array(cell, np.float64), (sweep.frames, 1)) for sweep in sweeps]
    for own, sweep in zip(cells, sweeps, strict=True):
        if sweep.geometry:
            own[:] = cell_of_axes(np.linalg.inv(sweep.geometry.ub).astype(np.float64))
    shift = np.array(cell) - np.concatenate(cells).mean(axis=0)
    return [own + shift for own in cells]


def _batch_floats(sweep: Sweep, cells: F64) -> F64:
    """Returns the (frames, FLOATS) real numbers of a sweep's batch headers."""
    floats = np.zeros((sweep.frames, layout.FLOATS))
    edges = sweep.start_angle + np.arange(sweep.frames + 1) * sweep.oscillation
    floats[:, layout.CELL] = cells
    floats[:, layout.PHI_START] = edges[:-1]
    floats[:, layout.PHI_END] = edges[1:]
    floats[:, layout.PHI_RANGE] = sweep.oscillation
    floats[:, layout.BATCH_SCALE] = 1
    floats[:, layout.WAVELENGTH] = sweep.wavelength
    floats[:, layout.SCAN_AXIS] = floats[:, layout.FIRST_AXIS] = layout.CAMBRIDGE_AXIS
    floats[:, layout.IDEAL_SOURCE] = floats[:, layout.SOURCE] = layout.CAMBRIDGE_SOURCE
    if sweep.detector_shape:
        floats[:, [layout.Y_LIMIT, layout.X_LIMIT]] = sweep.detector_shape
    if sweep.geometry:
        to_cambridge = _rotation_to_cambridge(sweep.geometry)
        ub = to_cambridge @ sweep.geometry.ub.reshape(-1, 3, 3)
        # The product stays exact, so U is a pure rotation only as far as the shift is small.
        u = ub @ np.linalg.inv(layout.b_matrices(cells))
        floats[:, layout.U_BY_COLUMNS] = u.transpose(0, 2, 1).reshape(-1, 9)
        floats[:, layout.SOURCE] = -to_cambridge @ sweep.geometry.beam
    return floats


def _rotation_to_cambridge(geometry: Geometry) -> F64:
    y = unit(np.cross(geometry.axis, geometry.beam))
    return np.array([np.cross(y, geometry.axis), y, geometry.axis])


def _write(
    path: Path,
    mtz: gemmi.Mtz,
    hkl: I16 | I32,
    columns: list[Column],
    order: I64,
    blocks: U8 | None = None,
) -> None:
    for label, kind, _ in columns:
        shared = kind in "YB" or label == "FreeR_flag"
        mtz.add_column(label, kind, dataset_id=0 if shared else 1, expand_data=False)
    write_table(path, mtz, hkl, [values for _, _, values in columns], order, blocks)


# The table


def write_table(
    path: Path,
    mtz: gemmi.Mtz,
    hkl: I16 | I32,
    columns: Sequence[NDArray[Any]],
    order: I64,
    blocks: U8 | None = None,
) -> None:
    """Writes an MTZ file with the headers of `mtz`, which has no rows, and the rows in `order`.

    `order` must bring equal indices together. `blocks` has the bytes of each batch's numbers, which
    gemmi could be given only one by one.
    """
    width, is_in_order = 3 + len(columns), bool((order[1:] > order[:-1]).all())
    with Path(path).open("wb", buffering=0) as file:

        def write_slice(part: slice) -> F32:
            rows = order[part]
            space = POOL.empty_for_files(2 * width * len(rows), np.float32).reshape(2, -1)
            by_column, by_row = space[0].reshape(width, -1), space[1].reshape(-1, width)
            for own, values in zip([by_column[:3].T, *by_column[3:]], [hkl, *columns], strict=True):
                own[:] = values[part] if is_in_order else values.take(rows, axis=0)
            by_row[:] = by_column.T
            write_at(file.fileno(), [by_row], _RECORD + 4 * width * part.start)
            return _extremes(by_column, mtz.cell)

        extremes = (
            map_slices(write_slice, len(order), _ROWS_AT_ONCE, _WRITERS) if len(order) else []
        )
        mtz.set_data(np.concatenate([np.zeros((0, width), np.float32), *extremes]))
        opening, headers = _resized(mtz, len(order))
        if blocks is not None:
            # Each block follows two records and is followed by one, and a last record ends all.
            size = 3 * _RECORD + blocks.shape[1]
            batches = np.frombuffer(headers, np.uint8)[-_RECORD - len(blocks) * size : -_RECORD]
            batches.reshape(-1, size)[:, 2 * _RECORD : -_RECORD] = blocks
        write_at(file.fileno(), [opening], 0)
        write_at(file.fileno(), [headers], _RECORD + 4 * width * len(order))


def _extremes(by_column: F32, cell: gemmi.UnitCell) -> F32:
    """Returns a few rows with the same range of resolution and of each column as this slice.

    gemmi works out from them the ranges that the headers state.
    """
    hkl = by_column[:3]
    first = np.flatnonzero(np.append(True, (hkl[:, 1:] != hkl[:, :-1]).any(axis=0)))
    distinct = np.ascontiguousarray(hkl[:, first].T, np.int32)
    inverse_d2 = cell.calculate_1_d2_array(distinct)
    ends = np.column_stack([distinct, inverse_d2])
    rows = np.empty((2, ends.shape[1], len(by_column)), np.float32)
    rows[:, :, :3] = distinct[np.stack([ends.argmin(axis=0), ends.argmax(axis=0)])]
    rows[0, :, 3:] = np.fmin.reduce(by_column[3:], axis=1)
    rows[1, :, 3:] = np.fmax.reduce(by_column[3:], axis=1)
    return rows.reshape(-1, len(by_column))


def _resized(mtz: gemmi.Mtz, rows: int) -> tuple[bytearray, bytearray]:
    """Returns the bytes before and after the table, as they would be for this many rows."""
    width, content = len(mtz.columns), mtz.write_to_bytes()
    opening = bytearray(content[:_RECORD])
    # The position counts 4-byte words from 1. Beyond 32 bits it is stored in another field.
    headers_at = _RECORD // 4 + width * rows + 1
    if headers_at < 2**31:
        struct.pack_into("=i", opening, 4, headers_at)
    else:
        struct.pack_into("=i", opening, 4, -1)
        struct.pack_into("=q", opening, 12, headers_at)
    headers = bytearray(content[_RECORD + 4 * width * mtz.nreflections :])
    at = next(n for n in range(0, len(headers), _RECORD) if headers.startswith(b"NCOL", n))
    counts = f"NCOL {width:8d} {rows:12d} {len(mtz.batches):8d}"
    headers[at : at + _RECORD] = counts.ljust(_RECORD).encode()
    return opening, headers
