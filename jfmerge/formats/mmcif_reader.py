"""Unmerged mmCIF: the scaled fulls of `_diffrn_refln`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import gemmi
import numpy as np

from jfmerge.formats import cif_file
from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.mtz_runs import LONGEST_GAP_WITHOUT_HEADERS, Run, scan_of, wrapped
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


def read_mmcif(path: Path) -> Reading:
    blocks = cif_file.read_blocks(path)
    tables = [block for block in blocks if cif_file.has(block, f"{_TABLE}.index_h")]
    if not tables:
        raise UnusableError(_what_instead(blocks))
    parts: list[_Part] = []
    dropped = {REJECTED_BY_INTEGRATOR: 0, INVALID: 0}
    for block in tables:
        rows, known = _rows(block)
        measured = np.isfinite(rows["intensity"]) & (rows["sigma"] >= 0)
        own = list(_parts([block, *blocks], rows, np.flatnonzero(measured & known)))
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


def _parts(blocks: Sequence[gemmi.cif.Block], rows: Rows, good: I64) -> Iterator[_Part]:
    """The sweeps of the first block. The others may hold what it leaves unsaid."""
    group, cell = cif_file.crystal_of(blocks)
    unknown = np.full(len(rows["h"]), np.nan)
    image, angle = (_column(blocks[0], name) for name in ("pdbx_image_id", "pdbx_scan_angle"))
    image, angle = (unknown if values is None else values for values in (image, angle))
    for wavelength, chosen in _experiments(blocks, good):
        has_images = bool(np.isfinite(image[chosen]).any())
        has_angles = bool(np.isfinite(angle[chosen]).any())
        if has_images or has_angles:
            chosen = chosen[np.isfinite((image if has_images else angle)[chosen])]
        assumed = np.floor(angle[chosen]) + 1 if has_angles else np.ones(len(chosen))
        number = whole_numbers(image[chosen] if has_images else assumed, np.int32, "image number")
        for run in _runs(np.unique(number).astype(np.int64)):
            inside = (number >= run.first) & (number <= run.last)
            frame, angles = number[inside].astype(np.int64) - run.first, angle[chosen[inside]]
            start, oscillation = scan_of(run, frame, angles)
            if has_angles and not has_images:
                start, oscillation = run.first - 1.0, 1.0
            sweep = Sweep(
                cell=cell,
                space_group=group.xhm(),
                wavelength=wavelength,
                frames=checked_frame_count(run.last - run.first + 1),
                first_frame=run.first,
                start_angle=start,
                oscillation=oscillation,
                scaled=True,
            )
            own = take_rows(rows, chosen[inside]) | {"frame": frame}
            if oscillation:
                own["delta_phi"] = wrapped(angles - middle_angles(sweep, frame))
            yield _Part(sweep, typed_rows(own), has_images)


def _experiments(blocks: Sequence[gemmi.cif.Block], good: I64) -> Iterator[tuple[float, I64]]:
    """The wavelength and the rows of each pair of diffrn_id and wavelength_id."""
    if len(good) == 0:
        return
    names, key = [], np.zeros(len(good), np.int64)
    for item in ("diffrn_id", "wavelength_id"):
        words = cif_file.words(blocks[0], f"{_TABLE}.{item}")
        words = np.strings.strip(words[good], "'\"") if len(words) else np.full(len(good), "?")
        distinct, code = np.unique(words, return_inverse=True)
        names.append(words)
        key = key * len(distinct) + code
    order = np.argsort(key, kind="stable")
    edges = np.flatnonzero(np.diff(key[order])) + 1
    limits.SWEEPS.check(len(edges) + 1)
    found = np.split(order, edges)
    # By length first, so that 10 follows 9.
    for rows in sorted(found, key=lambda rows: [(len(x[rows[0]]), x[rows[0]]) for x in names]):
        yield _wavelength(blocks, names[0][rows[0]], names[1][rows[0]]), good[rows]


def _wavelength(blocks: Sequence[gemmi.cif.Block], diffrn_id: str, wavelength_id: str) -> float:
    def lookup(block: gemmi.cif.Block, category: str, key: str, value: str) -> dict[str, str]:
        return {row.str(0): row.str(1) for row in block.find(f"{category}.", [key, value])}

    for block in blocks:
        known = lookup(block, "_diffrn_radiation_wavelength", "id", "wavelength")
        linked = lookup(block, "_diffrn_radiation", "diffrn_id", "wavelength_id").get(diffrn_id, "")
        only = next(iter(known.values())) if len(known) == 1 else ""
        if (value := gemmi.cif.as_number(known.get(wavelength_id, known.get(linked, only)))) > 0:
            return float(value)
        if known:
            break
    return 0.0


def _runs(used: I64) -> list[Run]:
    breaks = np.flatnonzero(np.diff(used) > LONGEST_GAP_WITHOUT_HEADERS) + 1
    limits.SWEEPS.check(len(breaks) + 1)
    return [Run(int(part[0]), int(part[-1]), None) for part in np.split(used, breaks)]
