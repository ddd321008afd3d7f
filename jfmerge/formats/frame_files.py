"""The way in for detector frames of every format."""

from collections.abc import Sequence
from pathlib import Path

from jfmerge.errors import InputError
from jfmerge.formats.frame_kinds import FrameKind, frame_kind
from jfmerge.formats.frame_options import FrameOptions
from jfmerge.formats.frame_paths import folder_files, matching_files, natural_order, template_of
from jfmerge.records.detector import StoredFrames

_FORMATS = "jfmerge reads NXmx and Eiger HDF5, miniCBF and SMV"


def open_frames(paths: Sequence[str | Path], options: FrameOptions | None = None) -> StoredFrames:
    """The frames of one detector position, in natural order. No pixel is read yet.

    Each path is a file, a folder that holds one sweep, or a pattern with *, ? or ####.
    """
    options = options or FrameOptions()
    if not paths:
        raise InputError("no frames were given")
    found: set[Path] = set()
    for path in (Path(path).absolute() for path in paths):
        found.update(_sweep_in(path) if path.is_dir() else matching_files(path))
    source = _open(sorted(found, key=natural_order), options)
    if options.pixel_mask:
        # A mask that does not fit should fail now, and not on a worker.
        source.pixel_mask()
    return source


def _open(files: list[Path], options: FrameOptions) -> StoredFrames:
    if (kind := frame_kind(files[0])) is None:
        cause = "not a file of frames" if files[0].stat().st_size else "the file is empty"
        raise InputError(f"{files[0]}: {cause}; {_FORMATS}")
    if kind is not FrameKind.HDF5:
        from jfmerge.formats.frame_series import open_series

        return open_series(files, kind, options)

    from jfmerge.formats.nxmx_reader import is_master, open_masters

    if stray := next((path for path in files if frame_kind(path) is not kind), None):
        raise InputError(f"{stray}: this is not HDF5, as {files[0].name} is")
    # A pattern such as *.h5 also matches the data files that the master leads to.
    return open_masters([path for path in files if is_master(path)] or files, options)


def _sweep_in(folder: Path) -> list[Path]:
    """Looks into one file of each numbered series, and passes over whatever is not frames."""
    series: dict[str, list[Path]] = {}
    for path in folder_files(folder):
        series.setdefault(template_of(path), []).append(path)
    sweeps: dict[str, list[Path]] = {}
    hdf5: list[Path] = []
    for template, files in series.items():
        if (kind := frame_kind(files[0])) is FrameKind.HDF5:
            hdf5 += files
        elif kind is not None:
            sweeps[template.replace("#", "*")] = files
    # XDS leaves its tables in the folder as CBF files without numbers.
    if any("*" in name for name in sweeps) or hdf5:
        sweeps = {name: files for name, files in sweeps.items() if "*" in name}
    if hdf5:
        sweeps |= _masters(hdf5)
    if not sweeps:
        cause = "no master file among its HDF5 files" if hdf5 else "no frames"
        raise InputError(f"{folder}: this folder has {cause}; {_FORMATS}")
    if len(sweeps) > 1:
        names = ", ".join([*sweeps][:4]) + ", …" * (len(sweeps) > 4)
        raise InputError(f"{folder}: this folder has {len(sweeps)} sweeps ({names}); name one")
    return next(iter(sweeps.values()))


def _masters(files: list[Path]) -> dict[str, list[Path]]:
    from jfmerge.formats.nxmx_reader import is_master

    masters = [path for path in files if is_master(path)]
    # Diamond writes each sweep's header twice, as x.nxs and as x_master.h5.
    twins = {f"{x.stem}_master.h5".lower() for x in masters if x.suffix.lower() == ".nxs"}
    return {path.name: [path] for path in masters if path.name.lower() not in twins}
