"""Unmerged mmCIF: the scaled fulls of `_diffrn_refln`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.formats import cif_file
from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.frame_gaps import median_by_frame, sweep_starts, wrapped
from jfmerge.formats.index_survey import survey_indices
from jfmerge.formats.laue import MOST_WAVELENGTHS, refuse_wavelength_by_row
from jfmerge.formats.mmcif_scans import continued_images, scans_in_row_order
from jfmerge.formats.mmcif_wavelengths import Wavelengths, find_wavelength
from jfmerge.formats.mtz_runs import runs_without_headers, scan_of
from jfmerge.formats.read_options import ReadOptions
from jfmerge.formats.row_building import (
    INVALID,
    REJECTED_BY_INTEGRATOR,
    applied_factor,
    pieces_by_sweep,
    to_detector_units,
    typed_rows,
    whole_numbers,
)
from jfmerge.formats.sweep_checks import (
    checked_frame_count,
    gathered,
    sweep_name,
    with_tested_geometry,
)
from jfmerge.records import limits
from jfmerge.records.arrays import F64, I64, Mask
from jfmerge.records.geometry import middle_angles
from jfmerge.records.rows import Rows, join_rows, take_rows
from jfmerge.records.source import Notice, Reading
from jfmerge.records.sweep import Sweep

_TABLE = "_diffrn_refln"
_OPTIONAL = {"x": "pdbx_detector_x", "y": "pdbx_detector_y"}


@dataclass(frozen=True, eq=False)
class _Part:
    sweep: Sweep
    rows: Rows
    has_images: bool


class _Scan(NamedTuple):
    wavelength: float
    has_images: bool
    rows: I64
    """Positions in the table."""
    number: I64
    """Of each row's image."""


def read_mmcif(path: Path, options: ReadOptions) -> Reading:
    blocks = cif_file.read_blocks(path)
    tables = [block for block in blocks if cif_file.has(block, f"{_TABLE}.index_h")]
    if not tables:
        raise UnusableError(_what_instead(blocks))
    parts: list[_Part] = []
    dropped = {REJECTED_BY_INTEGRATOR: 0, INVALID: 0}
    wavelengths = [Wavelengths(block) for block in blocks]
    for block in tables:
        rows, known = _rows(block)
        measured = np.isfinite(rows["intensity"]) & (rows["sigma"] >= 0)
        good, told = np.flatnonzero(measured & known), [Wavelengths(block), *wavelengths]
        experiments = _experiments(block, told, good, options.average_wavelengths)
        own = list(_parts([block, *blocks], rows, experiments))
        limits.SWEEPS.check(len(parts) + len(own))
        dropped[REJECTED_BY_INTEGRATOR] += int((~measured).sum())
        dropped[INVALID] += int(measured.sum()) - sum(len(part.rows["frame"]) for part in own)
        parts += own
    if not parts:
        count = sum(dropped.values())
        raise UnusableError(f"none of its {count} reflections has an index, intensity and sigma")
    tested = []
    for index, part in enumerate(parts):
        named = replace(part.sweep, name=sweep_name(path, index, len(parts)))
        sweep, notices = with_tested_geometry(named, [], part.rows)
        if not part.has_images:
            taken = "each degree is" if sweep.oscillation else "the sweep is"
            message = f"{sweep.name}: the file numbers no images, so {taken} taken as one frame"
            notices.append(Notice("frames_assumed", message))
        tested.append((sweep, notices))
    sweeps, found = gathered(tested)
    sweep_of_row = np.repeat(np.arange(len(parts)), [len(part.rows["frame"]) for part in parts])
    rows = join_rows([part.rows for part in parts])
    hkl, group = np.stack([rows[name] for name in "hkl"], axis=1), sweeps[0].space_group
    found += survey_indices(hkl, gemmi.SpaceGroup(group).operations()).notices(path)
    pieces = pieces_by_sweep(rows, sweep_of_row, dropped)
    return Reading("unmerged mmCIF", sweeps, pieces, found)


def _what_instead(blocks: Sequence[gemmi.cif.Block]) -> str:
    def any_has(*tags: str) -> bool:
        return any(cif_file.has(block, tag) for block in blocks for tag in tags)

    if any_has("_pdbx_diffrn_unmerged_refln.index_h"):
        return (
            f"its reflections are in _pdbx_diffrn_unmerged_refln, not {_TABLE}; "
            "give DIALS's .refl file, or export it with mmcif.pdb_version=v5"
        )
    if any_has("_refln.index_h", "_refln_index_h"):
        return f"this CIF file is merged (it lacks {_TABLE}); unmerged data are needed"
    if any_has("_atom_site.Cartn_x", "_atom_site_fract_x"):
        return "this CIF file is a model, not a reflection file"
    return f"this CIF file holds no unmerged reflections ({_TABLE}.index_h)"


def _column(block: gemmi.cif.Block, name: str) -> F64 | None:
    values = cif_file.numbers(block, f"{_TABLE}.{name}")
    return values if np.isfinite(values).any() else None


def _rows(block: gemmi.cif.Block) -> tuple[Rows, Mask]:
    """Also which of them have an index."""
    hkl, known = cif_file.indices(block, _TABLE)
    h, k, l = hkl.T
    intensity, sigma = _column(block, "intensity_net"), _column(block, "intensity_sigma")
    sigma = _column(block, "intensity_u") if sigma is None else sigma
    if intensity is None or sigma is None:
        raise UnusableError(f"no intensities: {_TABLE} lacks intensity_net or intensity_sigma")
    rows: Rows = {"h": h, "k": k, "l": l, "intensity": intensity, "sigma": sigma}
    for ours, theirs in _OPTIONAL.items():
        if (values := _column(block, theirs)) is not None:
            rows[ours] = values
    if (scale := _column(block, "pdbx_scale_value")) is not None:
        rows["correction"] = applied_factor(scale)
        to_detector_units(rows, rows["correction"])
    return rows, known


def _parts(
    blocks: Sequence[gemmi.cif.Block], rows: Rows, experiments: Iterator[tuple[float, I64]]
) -> Iterator[_Part]:
    """The sweeps of the first block. The others may hold what it leaves unsaid."""
    group, cell = cif_file.crystal_of(blocks)
    crystal = Sweep(cell=cell, space_group=group.xhm(), wavelength=0, frames=1, scaled=True)
    unknown = np.full(len(rows["h"]), np.nan)
    image, angle = (_column(blocks[0], name) for name in ("pdbx_image_id", "pdbx_scan_angle"))
    image, angle = (unknown if values is None else values for values in (image, angle))
    scans = [_scan(wavelength, chosen, image, angle) for wavelength, chosen in experiments]
    if not _is_from("jfmerge", blocks[0]):
        scans = [whole for _, alike in groupby(scans, _kind) for whole in _joined([*alike], angle)]
    for scan in scans:
        sweep, angles = replace(crystal, wavelength=scan.wavelength), angle[scan.rows]
        parts = [np.arange(len(angles))]
        if scan.has_images and _is_from("dials", blocks[0]):
            parts = scans_in_row_order(scan.number, angles)
        for part in parts:
            own = take_rows(rows, scan.rows[part]) | {"frame": scan.number[part]}
            yield from _runs(sweep, own, angles[part], scan.has_images)


def _scan(wavelength: float, chosen: I64, image: F64, angle: F64) -> _Scan:
    has_images = bool(np.isfinite(image[chosen]).any())
    has_angles = bool(np.isfinite(angle[chosen]).any())
    if has_images or has_angles:
        chosen = chosen[np.isfinite((image if has_images else angle)[chosen])]
    assumed = np.floor(angle[chosen]) + 1 if has_angles else np.ones(len(chosen))
    number = whole_numbers(image[chosen] if has_images else assumed, np.int32, "image number")
    return _Scan(wavelength, has_images, chosen, number.astype(np.int64))


def _kind(scan: _Scan) -> tuple[float, bool]:
    return scan.wavelength, scan.has_images


def _joined(scans: list[_Scan], angle: F64) -> list[_Scan]:
    """Scans of one kind, with the fragments of each sweep put together again."""
    if not scans[0].has_images:
        return scans
    offsets = continued_images([x.number for x in scans], [angle[x.rows] for x in scans])
    sweeps: list[list[_Scan]] = []
    for scan, offset in zip(scans, offsets, strict=True):
        if offset is None:
            sweeps.append([])
        sweeps[-1].append(scan._replace(number=scan.number + (offset or 0)))
    return [
        parts[0]._replace(
            rows=np.concatenate([part.rows for part in parts]),
            number=np.concatenate([part.number for part in parts]),
        )
        for parts in sweeps
    ]


def _runs(crystal: Sweep, rows: Rows, angle: F64, has_images: bool) -> Iterator[_Part]:
    """The continuous rotations among rows whose `frame` is still the image number."""
    number = rows["frame"]
    # Numbers that were made from the angles go on with them across any gap, so prove nothing.
    used, typical = median_by_frame(number, angle if has_images else None)
    runs = runs_without_headers(used, sweep_starts(used, typical))
    run_of_row = np.searchsorted([run.first for run in runs], number, side="right") - 1
    order = np.argsort(run_of_row, kind="stable")
    edges = np.searchsorted(run_of_row[order], np.arange(1, len(runs)))
    for run, inside in zip(runs, np.split(order, edges), strict=True):
        frame, angles = number[inside] - run.first, angle[inside]
        start, oscillation = scan_of(run, frame, angles)
        if not has_images and np.isfinite(angles).any():
            start, oscillation = run.first - 1.0, 1.0
        sweep = replace(
            crystal,
            frames=checked_frame_count(run.last - run.first + 1),
            first_frame=run.first,
            start_angle=start,
            oscillation=oscillation,
        )
        own = take_rows(rows, inside) | {"frame": frame}
        if oscillation:
            own["delta_phi"] = wrapped(angles - middle_angles(sweep, frame))
        yield _Part(sweep, typed_rows(own), has_images)


def _is_from(program: str, block: gemmi.cif.Block) -> bool:
    texts = [*cif_file.texts(block, "_entry.id"), *cif_file.texts(block, "_audit.creation_method")]
    return any(text.lower().startswith(program) for text in [block.name, *texts])


def _experiments(
    block: gemmi.cif.Block, told: Sequence[Wavelengths], good: I64, average: bool
) -> Iterator[tuple[float, I64]]:
    """The wavelength and the rows of each pair of diffrn_id and wavelength_id."""
    if len(good) == 0:
        return
    names, key = [], np.zeros(len(good), np.int64)
    for item in ("diffrn_id", "wavelength_id"):
        words = cif_file.words(block, f"{_TABLE}.{item}")
        names.append(
            np.strings.strip(words[good], "'\"") if len(words) else np.full(len(good), "?")
        )
    by_row = _wavelength_by_row(block, told[0], names, good)
    for column in (*names, by_row):
        distinct, code = np.unique(column, return_inverse=True)
        key = np.unique(key * len(distinct) + code, return_inverse=True)[1]
    order = np.argsort(key, kind="stable")
    edges = np.flatnonzero(np.diff(key[order])) + 1
    limits.SWEEPS.check(len(edges) + 1)
    found = np.split(order, edges)
    # By length first, so that 10 follows 9.
    for rows in sorted(found, key=lambda rows: [(len(x[rows[0]]), x[rows[0]]) for x in names]):
        diffrn_id, wavelength_id = (str(column[rows[0]]) for column in names)
        told[0].refuse_laue(diffrn_id)
        own = float(by_row[rows[0]])
        yield own or find_wavelength(told, diffrn_id, wavelength_id, average), good[rows]


def _wavelength_by_row(
    block: gemmi.cif.Block, told: Wavelengths, names: Sequence[NDArray[Any]], good: I64
) -> F64:
    """What the table's own column of wavelengths says, or 0. Laue data are refused."""
    columns = (_column(block, name) for name in ("wavelength", "pdbx_wavelength"))
    given = next((values[good] for values in columns if values is not None), np.zeros(len(good)))
    given = np.where(given > 0, given, 0)
    identifiers, which = np.unique(names[1], return_inverse=True)
    linked = np.array([told.of_identifier(name) for name in identifiers.tolist()])[which]
    values = np.where(given > 0, given, linked)
    if len(np.unique(values)) <= MOST_WAVELENGTHS:
        return given
    image = _column(block, "pdbx_image_id")
    sweep = np.unique(names[0], return_inverse=True)[1]
    frame = sweep + (sweep.max() + 1) * (0 if image is None else image[good])
    refuse_wavelength_by_row(values, frame, _TABLE)
    # The wavelength drifts from image to image, or each diffrn_id has its own.
    known = np.maximum(np.bincount(sweep, given > 0), 1)
    return (np.bincount(sweep, given) / known)[sweep].round(6)
