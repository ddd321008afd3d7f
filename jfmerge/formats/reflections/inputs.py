"""Opening unmerged reflections in any format.

An input is one reflection file, or a DIALS .refl with its .expt. `group_inputs` makes inputs from
the files that a user names, and `open_reflections` passes each to the reader of its format.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jfmerge.errors import InputError
from jfmerge.formats.companions import complete_pair, find_companion, pair_up
from jfmerge.formats.files import blamed_on
from jfmerge.formats.recognition import FileKind, recognise
from jfmerge.formats.reflections.options import ReadOptions
from jfmerge.formats.reflections.rows import FRIEDEL_MATES_LOST
from jfmerge.records import limits
from jfmerge.records.rows import Notice, Piece, Reading, row_count
from jfmerge.store.bulk_io import map_in_threads

__all__ = [
    "ReadOptions",
    "files_read",
    "group_inputs",
    "open_reflections",
    "options_used",
    "reads_no_others",
    "refuse_unused_crystal",
]

_DIALS = (FileKind.DIALS_REFLECTIONS, FileKind.DIALS_EXPERIMENTS)


def group_inputs(paths: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Splits the files of a command line into inputs, in the order given.

    A .refl and the .expt named with it make one input, (refl, expt). Any other file is alone.
    """
    kinds = {path: recognise(path) for path in paths}
    _refuse_repeats(paths)
    tables = [path for path in paths if kinds[path] is FileKind.DIALS_REFLECTIONS]
    models = [path for path in paths if kinds[path] is FileKind.DIALS_EXPERIMENTS]
    partner = pair_up(tables, models)
    inputs: list[tuple[Path, ...]] = [
        (path, partner[path]) if path in partner else (path,)
        for path in paths
        if path not in partner.values()
    ]
    # A lone .expt brings the .refl beside it, which may have been named too.
    _refuse_repeats([files_read(files)[0] for files in inputs])
    return inputs


def files_read(paths: Sequence[Path]) -> tuple[Path, ...]:
    """Returns every file that reading this input opens, the one with the reflections first."""
    return _resolve(paths)[1]


def options_used(paths: Sequence[Path], options: ReadOptions) -> ReadOptions:
    """Returns the options that affect this input's reader, with all others at their defaults."""
    match _resolve(paths)[0]:
        case FileKind.XDS_INTEGRATE:
            return ReadOptions(polarisation_fraction=options.polarisation_fraction)
        case FileKind.MMCIF:
            return ReadOptions(average_wavelengths=options.average_wavelengths)
        case FileKind.SCALEPACK:
            return ReadOptions(cell=options.cell, references=options.references)
        case FileKind.SHELX:
            return replace(options, polarisation_fraction=None, average_wavelengths=False)
    return ReadOptions()


def refuse_unused_crystal(inputs: Sequence[Sequence[Path]], options: ReadOptions) -> None:
    """Refuses a cell or space group that no input needs.

    This is for `jfmerge ingest`, where these options serve only the files that lack them.
    """
    opened = [_resolve(paths) for paths in inputs]
    if options.cell and not any(kind.lacks_cell for kind, _ in opened):
        raise InputError("every input has its own cell; to replace it, give --cell to run")
    if options.space_group and (FileKind.SHELX, 1) not in [(k, len(x)) for k, x in opened]:
        raise InputError(
            "every input has its own space group; to replace it, give --space-group to run"
        )


def reads_no_others(paths: Sequence[Path]) -> bool:
    """Returns False if the input links to files beyond `files_read`, which may change unseen."""
    kind, files = _resolve(paths)
    if kind is not FileKind.HDF5:
        return True
    from jfmerge.formats.reflections.nexus import is_self_contained

    with blamed_on(files[0]):
        return is_self_contained(files[0])


def open_reflections(paths: Sequence[Path], options: ReadOptions, whole_rows: int = 0) -> Reading:
    """Returns the sweeps of one input, with an iterator over its rows.

    An input of up to `whole_rows` may come in one piece, which saves joining them.

    A file that cannot be used raises InputError, either now or while `pieces` is being iterated.
    """
    kind, files = _resolve(paths)
    with blamed_on(files[0]), np.errstate(all="ignore"):
        reading = _open(kind, files, options, whole_rows)
        limits.check_totals(reading.sweeps)
    notices = reading.notices
    if not all(sweep.wavelength > 0 for sweep in reading.sweeps):
        message = (
            f"{files[0].name}: the file gives no wavelength, so it is merged with the first "
            "input that has one; if none has, the results state none"
        )
        notices += (Notice("wavelength_unknown", message),)
    if any(notice.code == FRIEDEL_MATES_LOST for notice in reading.notices):
        sweeps = tuple(replace(sweep, friedel_mates_lost=True) for sweep in reading.sweeps)
        reading = replace(reading, sweeps=sweeps)
    return replace(reading, pieces=_checked_pieces(files[0], iter(reading.pieces)), notices=notices)


def _resolve(paths: Sequence[Path]) -> tuple[FileKind, tuple[Path, ...]]:
    """Returns the format of an input and its files, with any companion that lies beside it."""
    if not paths:
        raise InputError("no reflection file was given")
    kinds = {recognise(path): path for path in paths}
    if len(kinds) == len(paths) and all(kind in _DIALS for kind in kinds):
        return FileKind.DIALS_REFLECTIONS, complete_pair(*map(kinds.get, _DIALS))
    if len(paths) > 1:
        raise InputError(f"{', '.join(map(str, paths))}: these files are not one input")
    ((kind, path),) = kinds.items()
    with blamed_on(path):
        beside = find_companion(kind, path)
    return kind, (path, beside) if beside else (path,)


def _open(
    kind: FileKind, files: tuple[Path, ...], options: ReadOptions, whole_rows: int
) -> Reading:
    # Imported here so that reading one format does not load the libraries of another.
    if kind is FileKind.MTZ:
        from jfmerge.formats.reflections.mtz import read_mtz

        return read_mtz(files[0])
    if kind is FileKind.HDF5:
        from jfmerge.formats.reflections.nexus import read_nexus

        return read_nexus(files[0], whole_rows)
    if kind is FileKind.DIALS_REFLECTIONS:
        from jfmerge.formats.reflections.dials import read_dials

        return read_dials(files[0], files[1])
    if kind is FileKind.MMCIF:
        from jfmerge.formats.reflections.mmcif import read_mmcif

        return read_mmcif(files[0], options)
    beside = files[1] if len(files) > 1 else None
    if kind is FileKind.SCALEPACK:
        from jfmerge.formats.reflections.scalepack import read_scalepack

        return read_scalepack(files[0], beside, options)
    if kind is FileKind.SHELX:
        from jfmerge.formats.reflections.shelx import read_shelx

        return read_shelx(files[0], beside, options)
    from jfmerge.formats.reflections.xds import read_xds

    return read_xds(files[0], beside, options, integrate=kind is FileKind.XDS_INTEGRATE)


def _checked_pieces(path: Path, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Yields a reader's pieces, checking the limits and naming the file in any error."""
    rows = 0
    while True:
        # Files hold NaN and zero where a value is missing; arithmetic on them must not warn.
        with blamed_on(path), np.errstate(all="ignore"):
            if (piece := next(pieces, None)) is None:
                return
            limits.ROWS.check(rows := rows + (count := row_count(piece.rows)))
            map_in_threads(limits.check_indices, [piece.rows[name] for name in "hkl"], count)
        yield piece


def _refuse_repeats(paths: Sequence[Path]) -> None:
    seen: dict[tuple[int, int], Path] = {}
    for path in paths:
        with blamed_on(path):
            status = path.stat()
        identity = (status.st_dev, status.st_ino)
        if identity in seen:
            alias = "" if seen[identity] == path else f" (also as {seen[identity]})"
            raise InputError(f"{path}: the same file is named twice{alias}")
        seen[identity] = path
