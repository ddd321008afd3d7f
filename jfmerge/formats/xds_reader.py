"""XDS_ASCII.HKL from CORRECT or XSCALE, and INTEGRATE.HKL."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.read_options import ReadOptions
from jfmerge.formats.row_building import (
    INVALID,
    REJECTED_BY_INTEGRATOR,
    applied_factor,
    pieces_by_sweep,
    recorded_fraction,
    to_detector_units,
    typed_rows,
    whole_numbers,
)
from jfmerge.formats.sweep_checks import gathered, sweep_name, with_tested_geometry
from jfmerge.formats.xds_polarisation import Polarisation, find_polarisation
from jfmerge.formats.xds_sweeps import (
    describe_sweep,
    frames_of,
    geometry_candidates,
    space_group_of,
)
from jfmerge.formats.xds_text import Keywords, XdsHeader, read_columns, read_header
from jfmerge.formats.xds_variance import VarianceModel
from jfmerge.records import limits
from jfmerge.records.arrays import F32
from jfmerge.records.rows import Rows, take_rows
from jfmerge.records.source import Notice, Piece, Reading
from jfmerge.records.sweep import Sweep

_REQUIRED = ("H", "K", "L", "IOBS", "SIGMA", "ZD")
_BEAM_ANGLES = ("ALF0", "BET0", "ALF1", "BET1")
_WANTED = (*_REQUIRED, "XD", "YD", "RLP", "PEAK", "ISET", *_BEAM_ANGLES)
_INTEGRATE_NAMES = {"XCAL": "XD", "YCAL": "YD", "ZCAL": "ZD"}
# XSCALE repeats these for each set as they were before it reindexed them.
_COMMON_TO_ALL_SETS = ("UNIT_CELL_CONSTANTS",)

Columns = dict[str, F32]
Blocks = Iterable[tuple[Columns, int]]
"""Each with the number of its lines that were left out."""


@dataclass(frozen=True, eq=False)
class _Meaning:
    """How to turn this file's columns into rows."""

    sweeps: tuple[Sweep, ...]
    sweep_of_set: dict[int, int]
    variance_model: VarianceModel | None
    polarisation: Polarisation | None


def read_xds(path: Path, options: ReadOptions, *, integrate: bool) -> Reading:
    header = _checked_header(path, integrate)
    keywords, several_sets = header.keywords, "ISET" in header.items
    seen, blocks = _look_ahead(path, header, "DATA_RANGE" in keywords and not several_sets)
    hkl = whole_numbers(np.stack([seen[name][:10_000] for name in "HKL"], 1), np.int32, "index")
    space_group = space_group_of(keywords, hkl)
    sets = _rows_of_each_set(seen)
    tested, frames = [], 0
    for index, (number, rows) in enumerate(sets.items()):
        own = header.sets.get(number, Keywords())
        known = Keywords(keywords | {k: v for k, v in own.items() if k not in _COMMON_TO_ALL_SETS})
        name = sweep_name(path, index, len(sets))
        sweep = describe_sweep(known, space_group, rows["ZD"], name, scaled=not integrate)
        limits.FRAMES.check(frames := frames + sweep.frames)
        tested.append(
            with_tested_geometry(sweep, geometry_candidates(known), _located(rows, sweep))
        )
    sweeps, notices = gathered(tested)
    model, model_notices = _variance_model(path, keywords, seen)
    polarisation = None
    if integrate:
        beam = keywords.numbers("INCIDENT_BEAM_DIRECTION", 3)
        given = options.polarisation_fraction
        polarisation, assumed = find_polarisation(path, given, sweeps[0].wavelength, beam)
        notices += tuple(assumed)
    pieces = _pieces(
        blocks, _Meaning(sweeps, {n: at for at, n in enumerate(sets)}, model, polarisation)
    )
    name = "INTEGRATE.HKL" if integrate else "XSCALE" if several_sets else "XDS_ASCII"
    return Reading(name, sweeps, pieces, (*notices, *model_notices))


def _checked_header(path: Path, integrate: bool) -> XdsHeader:
    header = read_header(path)
    if header.keywords.get("MERGE", "").upper().startswith("TRUE"):
        raise UnusableError("this file is merged (MERGE=TRUE); unmerged data are needed")
    header.items[:] = [_INTEGRATE_NAMES.get(name, name) for name in header.items]
    needed = _REQUIRED + (_BEAM_ANGLES if integrate else ())
    if missing := [name for name in needed if name not in header.items]:
        raise UnusableError(f"the header names no item {', '.join(missing)}")
    if twice := [name for name in _WANTED if header.items.count(name) > 1]:
        raise UnusableError(f"the header names the item {twice[0]} twice")
    return header


def _look_ahead(path: Path, header: XdsHeader, stream: bool) -> tuple[Columns, Blocks]:
    """The rows that describe the sweeps, and all blocks.

    A header that does not give the frames leaves them to the rows, so all must be parsed first.
    """
    blocks = read_columns(path, header, _WANTED)
    parsed, rows = [], 0
    for block in blocks:
        parsed.append(block)
        if (rows := rows + len(block[0]["H"])) and stream:
            break
    if rows == 0:
        raise UnusableError(f"the file holds no {'usable ' if parsed else ''}reflections")
    if len(parsed) == 1:
        return parsed[0][0], chain(parsed, blocks)
    names = [name for name in (*_REQUIRED, "ISET") if name in header.items]
    seen = {name: np.concatenate([columns[name] for columns, _ in parsed]) for name in names}
    return seen, chain(parsed, blocks)


def _rows_of_each_set(columns: Columns) -> dict[int, Columns]:
    if "ISET" not in columns or len(columns["ISET"]) == 0:
        return {1: columns}
    numbers = whole_numbers(columns["ISET"], np.int32, "ISET")
    order = np.argsort(numbers, kind="stable")
    present, starts = np.unique(numbers[order], return_index=True)
    limits.SWEEPS.check(len(present))
    parts = np.split(order, starts[1:])
    return {int(n): take_rows(columns, part) for n, part in zip(present, parts, strict=True)}


def _variance_model(
    path: Path, keywords: Keywords, seen: Columns
) -> tuple[VarianceModel | None, list[Notice]]:
    values = keywords.numbers("VARIANCE_MODEL", 2)
    if values is None:
        return None, []
    model = VarianceModel(*values.tolist())
    if model.was_applied(seen["IOBS"], seen["SIGMA"]):
        return model, []
    message = (
        f"{path.name}: the sigmas contradict the header's VARIANCE_MODEL and are kept as given"
    )
    return None, [Notice("variance_model_kept", message)]


def _located(columns: Columns, sweep: Sweep) -> Rows:
    rows: Rows = {name.lower(): columns[name] for name in "HKL"}
    return rows | {"frame": frames_of(columns["ZD"], sweep)}


def _pieces(blocks: Blocks, meaning: _Meaning) -> Iterator[Piece]:
    for block, lost in blocks:
        for number, columns in _rows_of_each_set(block).items():
            # A block that has lost all its lines has no set.
            index = meaning.sweep_of_set.get(number, 0)
            rejected = np.signbit(columns["SIGMA"])
            kept = np.flatnonzero(~rejected) if rejected.any() else slice(None)
            rows = _rows(take_rows(columns, kept), meaning.sweeps[index], meaning)
            dropped = {REJECTED_BY_INTEGRATOR: int(rejected.sum()), INVALID: lost}
            lost = 0
            yield from pieces_by_sweep(rows, np.full(len(rows["frame"]), index), dropped)


def _rows(columns: Columns, sweep: Sweep, meaning: _Meaning) -> Rows:
    rows = _located(columns, sweep)
    rows |= {"intensity": columns["IOBS"], "sigma": columns["SIGMA"]}
    if meaning.variance_model:
        rows["sigma"] = meaning.variance_model.undo(columns["IOBS"], columns["SIGMA"])
    ones = np.ones(len(rows["frame"]), np.float32)
    rows["correction"] = applied_factor(columns.get("RLP", ones))
    rows["partiality"] = recorded_fraction(columns.get("PEAK", 100 * ones) / 100)
    to_detector_units(rows, rows["correction"].astype(np.float64) / rows["partiality"])
    if meaning.polarisation:
        rows["correction"] = rows["correction"] * meaning.polarisation.unpolarised_over_true(
            columns
        )
    from_middle = columns["ZD"] - (rows["frame"] + sweep.first_frame - 0.5)
    rows["delta_phi"] = from_middle * (sweep.oscillation or np.nan)
    if "XD" in columns and "YD" in columns:
        # XDS puts the centre of the first pixel at 1.
        rows |= {"x": columns["XD"] - 0.5, "y": columns["YD"] - 0.5}
    return typed_rows(rows)
