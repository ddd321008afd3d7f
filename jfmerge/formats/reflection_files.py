"""The way in for reflection files of every format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jfmerge.errors import InputError
from jfmerge.formats.dials_pairs import complete_pair, pair_up
from jfmerge.formats.file_content import blamed_on
from jfmerge.formats.read_options import ReadOptions
from jfmerge.formats.recognition import FileKind, recognise
from jfmerge.formats.xds_polarisation import xds_inp_beside
from jfmerge.records import limits
from jfmerge.records.source import Piece, Reading

__all__ = ["ReadOptions", "files_read", "group_inputs", "open_reflections", "reads_no_others"]

_DIALS = (FileKind.DIALS_REFLECTIONS, FileKind.DIALS_EXPERIMENTS)


def group_inputs(paths: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Split the files of a command line into inputs, in the order given.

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
    """Every file that one input's reading depends on; the one with the reflections is first."""
    return _resolve(paths)[1]


def reads_no_others(paths: Sequence[Path]) -> bool:
    """False where the input links to files beyond `files_read`, which could change unnoticed."""
    kind, files = _resolve(paths)
    if kind is not FileKind.HDF5:
        return True
    from jfmerge.formats.nexus_reader import is_self_contained

    with blamed_on(files[0]):
        return is_self_contained(files[0])


def open_reflections(paths: Sequence[Path], options: ReadOptions) -> Reading:
    """Open one input. A file that cannot be used raises InputError, now or from `pieces`."""
    kind, files = _resolve(paths)
    with blamed_on(files[0]), np.errstate(all="ignore"):
        reading = _open(kind, files, options)
        limits.check_totals(reading.sweeps)
    return replace(reading, pieces=_guarded(files[0], reading.pieces))


def _resolve(paths: Sequence[Path]) -> tuple[FileKind, tuple[Path, ...]]:
    if not paths:
        raise InputError("no reflection file was given")
    kinds = {recognise(path): path for path in paths}
    if len(kinds) == len(paths) and all(kind in _DIALS for kind in kinds):
        return FileKind.DIALS_REFLECTIONS, complete_pair(*map(kinds.get, _DIALS))
    if len(paths) > 1:
        raise InputError(f"{', '.join(map(str, paths))}: these files are not one input")
    ((kind, path),) = kinds.items()
    if kind is FileKind.XDS_INTEGRATE and (xds_inp := xds_inp_beside(path)):
        return kind, (path, xds_inp)
    return kind, (path,)


def _open(kind: FileKind, files: tuple[Path, ...], options: ReadOptions) -> Reading:
    # Imported here so that no format pays for another's libraries.
    if kind is FileKind.MTZ:
        from jfmerge.formats.mtz_reader import read_mtz

        return read_mtz(files[0])
    if kind is FileKind.HDF5:
        from jfmerge.formats.nexus_reader import read_nexus

        return read_nexus(files[0])
    if kind is FileKind.DIALS_REFLECTIONS:
        from jfmerge.formats.dials_reader import read_dials

        return read_dials(files[0], files[1])
    if kind is FileKind.MMCIF:
        from jfmerge.formats.mmcif_reader import read_mmcif

        return read_mmcif(files[0])
    from jfmerge.formats.xds_reader import read_xds

    return read_xds(files[0], options, integrate=kind is FileKind.XDS_INTEGRATE)


def _guarded(path: Path, pieces: Iterator[Piece]) -> Iterator[Piece]:
    rows = 0
    while True:
        # Files hold NaN and zero where a value is missing; arithmetic on them is no event.
        with blamed_on(path), np.errstate(all="ignore"):
            if (piece := next(pieces, None)) is None:
                return
            limits.ROWS.check(rows := rows + len(piece.rows["frame"]))
            limits.check_indices(*(piece.rows[name] for name in "hkl"))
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
