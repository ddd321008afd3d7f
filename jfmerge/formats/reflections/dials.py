"""Reader of DIALS reflection tables (.refl), which are msgpack files.

`dials_table` reads the columns. `read_dials` pairs the rows with the experiments of the .expt file
(`dials_experiments`), and joins the parts of reflections that integration has split.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jfmerge.formats.files import UnusableError
from jfmerge.formats.reflections.dials_experiments import Experiment, read_experiments
from jfmerge.formats.reflections.dials_table import DialsTable, read_table
from jfmerge.formats.reflections.rows import (
    REJECTED_BY_INTEGRATOR,
    pieces_by_sweep,
    refuse_wavelength_by_row,
    rows_by_slices,
    sorted_groups,
)
from jfmerge.formats.reflections.sweeps import collect_sweeps, with_tested_geometry
from jfmerge.records.arrays import F64, I32, I64, Mask
from jfmerge.records.rows import ON_ICE_RING, Notice, Reading, Rows, take_rows
from jfmerge.store.bulk_io import map_slices

# Bits of the `flags` column.
_INTEGRATED = {"sum": 1 << 8, "prf": 1 << 9}
_FAILED = {"sum": 1 << 19, "prf": 1 << 20}
_OVERLOADED = 1 << 10
_IN_POWDER_RING = 1 << 13
_SCALED = 1 << 26

_REQUIRED = ("miller_index", "id", "flags", "xyzcal.px", "lp")
_WAVELENGTHS = ("wavelength", "wavelength_cal", "Wavelength")
_OPTIONAL = (
    *(f"intensity.{kind}.{part}" for kind in _INTEGRATED for part in ("value", "variance")),
    *("qe", "dqe", "partiality", "partial_id", "panel", "zeta", "background.mean"),
)


class _Layout(NamedTuple):
    """The scan and the panels of each experiment, and the (fast, slow) offsets of all panels."""

    first_frame: I64
    frames: I64
    oscillation: F64
    panels: I64
    first_panel: I64
    panel_offsets: F64

    @classmethod
    def of(cls, experiments: list[Experiment]) -> "_Layout":
        panels = np.array([len(each.panel_offsets) for each in experiments])
        return cls(
            np.array([each.sweep.first_frame for each in experiments]),
            np.array([each.sweep.frames for each in experiments]),
            np.array([each.sweep.oscillation for each in experiments]),
            panels,
            panels.cumsum() - panels,
            np.concatenate([each.panel_offsets for each in experiments]),
        )


def read_dials(table_path: Path, experiments_path: Path) -> Reading:
    """Returns a sweep for each experiment with usable reflections, and the fulls of all of them."""
    table = read_table(table_path, _REQUIRED + _OPTIONAL + _WAVELENGTHS)
    columns = table.columns
    # Before the experiments, which laue-dials describes as stills in a monochromatic beam.
    for name in columns.keys() & _WAVELENGTHS if "id" in columns else ():
        refuse_wavelength_by_row(columns[name], columns["id"], "the table")
    experiments = read_experiments(experiments_path, table_path)
    valid = _valid_intensities(table)
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise UnusableError(f"the table lacks {', '.join(missing)}; give that of dials.integrate")
    experiment = _experiment_of_rows(table, experiments, experiments_path)
    usable = np.concatenate(map_slices(partial(_usable, columns, valid), table.rows))
    indexed = experiment >= 0
    parts, is_first = _join(columns, experiment, np.flatnonzero(indexed & usable))
    if not is_first.all():
        # The largest part comes first, and stands for its full.
        parts = np.sort(parts)
        parts = parts[np.argsort(-_partiality(columns, parts), kind="stable")]
        parts, is_first = _join(columns, experiment, parts)
    starts = np.flatnonzero(np.append(is_first, True))
    main_part, layout = parts[is_first], _Layout.of(experiments)

    def convert(fulls: slice) -> Rows:
        own, main = slice(starts[fulls.start], starts[fulls.stop]), main_part[fulls]
        rows = _intensities(columns, valid, parts[own], np.cumsum(is_first[own]) - 1, main)
        rows["correction"] = _correction(columns, main)
        return rows | _positions(columns, main, experiment[main], layout)

    rows, of_full = rows_by_slices(convert, len(main_part)), experiment[main_part]
    overloaded = _overloaded_fulls(columns, experiment, main_part)
    dropped = {
        "no_sweep": table.rows - int(np.count_nonzero(indexed)),
        REJECTED_BY_INTEGRATOR: int(np.count_nonzero(indexed & ~usable)),
        "joined": len(parts) - len(main_part),
        "overloaded": int(np.count_nonzero(overloaded)),
    }
    if overloaded.any():
        rows, of_full = take_rows(rows, kept := np.flatnonzero(~overloaded)), of_full[kept]
    if len(of_full) == 0:
        counts = ", ".join(f"{count} {reason}" for reason, count in dropped.items() if count)
        raise UnusableError(f"none of its {table.rows} reflections is usable ({counts})")

    # The fulls are in the order of their experiments.
    edges = np.searchsorted(of_full, np.arange(len(experiments) + 1, dtype=of_full.dtype))
    present = np.flatnonzero(lengths := np.diff(edges))
    sweep = np.arange(len(present), dtype=np.int32).repeat(lengths[present])
    sweeps, notices = collect_sweeps(
        with_tested_geometry(
            experiments[at].sweep,
            [experiments[at].geometry],
            take_rows(rows, slice(edges[at], edges[at + 1])),
        )
        for at in present
    )
    notices += _other_notices(table_path, table, len(experiments) - len(present))
    return Reading("DIALS", sweeps, pieces_by_sweep(rows, sweep, dropped), notices)


def _valid_intensities(table: DialsTable) -> dict[str, Mask]:
    """Returns a mask of the valid rows for each kind of intensity, summed and profile-fitted."""
    if table.rows == 0:
        raise UnusableError("the file holds no reflections")
    columns, valid = table.columns, {}

    def is_valid(kind: str, part: slice) -> Mask:
        good = columns["flags"][part] & (_INTEGRATED[kind] | _FAILED[kind]) == _INTEGRATED[kind]
        good &= np.isfinite(columns[f"intensity.{kind}.value"][part])
        variance = columns[f"intensity.{kind}.variance"][part]
        # A part without counts adds nothing to a sum, but a fit without variance has failed.
        return good & (variance >= 0 if kind == "sum" else variance > 0)

    for kind in _INTEGRATED:
        if {"flags", f"intensity.{kind}.value", f"intensity.{kind}.variance"} <= columns.keys():
            good = np.concatenate(map_slices(partial(is_valid, kind), table.rows))
            if good.any():
                valid[kind] = good
    if not valid:
        raise UnusableError(
            f"none of its {table.rows} reflections is integrated; give the files of dials.integrate"
        )
    return valid


def _usable(columns: Rows, valid: dict[str, Mask], part: slice) -> Mask:
    """Returns which rows of a slice have an intensity, and all that is needed to use it."""
    usable = np.any([each[part] for each in valid.values()], axis=0)
    correction = _correction(columns, part)
    usable &= (_partiality(columns, part) > 0) & np.isfinite(correction) & (correction > 0)
    return usable & np.isfinite(columns["xyzcal.px"][part, 2])


def _correction(columns: Rows, rows: slice | I64) -> F64:
    efficiency = columns.get("qe", columns.get("dqe"))
    return columns["lp"][rows] / (1.0 if efficiency is None else efficiency[rows])


def _partiality(columns: Rows, rows: slice | I64) -> F64:
    given = columns.get("partiality")
    return np.ones_like(columns["lp"][rows]) if given is None else given[rows]


def _experiment_of_rows(table: DialsTable, experiments: list[Experiment], path: Path) -> I32:
    """Returns the position of each row's experiment in the list, or −1 if it has none."""
    by_identifier = {each.identifier: at for at, each in enumerate(experiments) if each.identifier}
    # The numbers come in long runs.
    given = table.columns["id"]
    starts = np.flatnonzero(np.append(True, given[1:] != given[:-1]))
    ids, id_of_run = np.unique(given[starts], return_inverse=True)
    positions = []
    for number in ids.tolist():
        if number < 0:
            positions.append(-1)
        elif by_identifier and (identifier := table.identifiers.get(number)):
            if identifier not in by_identifier:
                raise UnusableError(f"it does not belong to {path}: the identifiers differ")
            positions.append(by_identifier[identifier])
        elif number < len(experiments):
            positions.append(number)
        else:
            raise UnusableError(f"it does not belong to {path}, which has no experiment {number}")
    return np.array(positions, np.int32)[id_of_run].repeat(np.diff(starts, append=len(given)))


def _join(columns: Rows, experiment: I32, chosen: I64) -> tuple[I64, Mask]:
    """Returns the chosen rows sorted by their fulls, and which of them is the first of its full."""
    # partial_id alone will not do: it starts again in every table that was combined into this one.
    part_of = (
        columns["partial_id"][chosen].astype(np.int64, copy=False)
        if "partial_id" in columns
        else chosen
    )
    keys = experiment[chosen], part_of
    order, is_first = sorted_groups(*keys)
    if not is_first.all():
        order, is_first = sorted_groups(
            *keys, *columns["miller_index"].take(chosen, axis=0).T[::-1]
        )
    return chosen[order], is_first


def _overloaded_fulls(columns: Rows, experiment: I32, main_part: I64) -> Mask:
    """Returns a mask of the fulls with an overloaded part, even one that DIALS did
    not integrate.
    """
    if not _has_flag(columns, _OVERLOADED):
        return np.zeros(len(main_part), bool)
    overloaded = np.flatnonzero(columns["flags"] & _OVERLOADED)
    rows, is_first = _join(columns, experiment, np.concatenate([main_part, overloaded]))
    # An overloaded part comes right after the main part of its full.
    found = np.zeros(len(experiment), bool)
    found[rows[:-1][~is_first[1:]]] = True
    return found[main_part]


def _has_flag(columns: Rows, bit: int) -> bool:
    return bool(np.bitwise_or.reduce(columns["flags"]) & bit)


def _intensities(
    columns: Rows, valid: dict[str, Mask], parts: I64, full: I64, main_part: I64
) -> Rows:
    """Returns the intensities, sigmas and partiality of the fulls.

    The summed intensities of the parts add up. A profile fit estimates the whole from one part
    alone, and in a split shoebox it can be near zero with a small variance. So a reflection in
    several parts keeps the fit of its largest part only if that part has no sum.
    """
    fraction = _partiality(columns, main_part)
    summed = np.zeros(len(main_part), bool)
    pairs = []
    if "sum" in valid:
        summed, counts = valid["sum"][main_part], valid["sum"][parts]

        def total(values: F64) -> F64:
            sums = np.bincount(full, np.where(counts, values, 0), len(main_part))
            return np.where(summed, sums, np.nan)

        fraction = np.where(summed, total(_partiality(columns, parts)), fraction)
        variance = total(columns["intensity.sum.variance"][parts])
        pairs.append((total(columns["intensity.sum.value"][parts]), np.sqrt(variance)))
    fraction = np.minimum(fraction, 1)
    if "prf" in valid:
        split = np.bincount(full, minlength=len(main_part)) > 1
        share = np.where(valid["prf"][main_part] & ~(split & summed), fraction, np.nan)
        sigma = np.sqrt(columns["intensity.prf.variance"][main_part])
        pairs.append((columns["intensity.prf.value"][main_part] * share, sigma * share))
    rows: Rows = {"partiality": fraction}
    for prefix, (value, sigma) in zip(("", "profile_"), pairs, strict=False):
        rows |= {f"{prefix}intensity": value, f"{prefix}sigma": sigma}
    return rows


def _positions(columns: Rows, main_part: I64, experiment: I32, layout: _Layout) -> Rows:
    """Returns each full's index, frame, position and flags, from the row of its main part."""
    h, k, l = columns["miller_index"].take(main_part, axis=0).T
    x, y, z = columns["xyzcal.px"].take(main_part, axis=0).T
    # z counts frames from the start of image 1, whichever image the sweep begins with.
    # Most slices lie within one experiment, whose values then need no array.
    at = experiment[0] if len(experiment) and experiment[0] == experiment[-1] else experiment
    z = z - (layout.first_frame[at] - 1)
    frame = np.clip(np.floor(z), 0, layout.frames[at] - 1)
    panel = columns["panel"][main_part].astype(np.int64) if "panel" in columns else 0
    if np.any((panel < 0) | (panel >= layout.panels[at])):
        raise UnusableError("a reflection is on a panel that the detector does not have")
    fast, slow = layout.panel_offsets.take(layout.first_panel[at] + panel, axis=0).T
    rows: Rows = {"h": h, "k": k, "l": l, "frame": frame, "x": x + fast, "y": y + slow}
    rows["delta_phi"] = (z - frame - 0.5) * layout.oscillation[at]
    rows["flags"] = np.uint8(ON_ICE_RING) * (columns["flags"][main_part] & _IN_POWDER_RING != 0)
    if "zeta" in columns:
        rows["zeta"] = np.abs(columns["zeta"][main_part])
    if "background.mean" in columns:
        rows["background"] = columns["background.mean"][main_part]
    return rows


def _other_notices(path: Path, table: DialsTable, empty: int) -> tuple[Notice, ...]:
    notices = []
    if empty:
        message = f"{path.name}: {empty} experiment(s) have no usable reflections and are left out"
        notices.append(Notice("empty_sweep", message))
    if _has_flag(table.columns, _SCALED):
        message = (
            f"{path.name}: the integrated intensities are used; "
            "the scales, outliers and exclusions of dials.scale are not"
        )
        notices.append(Notice("earlier_scaling_ignored", message))
    return tuple(notices)
