"""The HDF5 container: opening files, following links, and reading NeXus text, units and columns.

HDF5 reads data that were never written, or whose linked file is missing, as fill values and without
an error. `check_complete` finds such data before they are used.
"""

import math
import posixpath
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.host_pool import POOL
from jfmerge.formats.files import SeekableContent, UnusableError, blamed_on, damage
from jfmerge.records.text import decode_text
from jfmerge.store.bulk_io import read_at

MOST_LINKS = 16

# What a `units` attribute may say, and the factor to Å or degrees. Without one, those are meant.
WAVELENGTHS = dict.fromkeys(("a", "å", "angstrom", "angstroms", "ångström", "angstroem"), 1.0)
WAVELENGTHS |= {"nm": 10.0, "pm": 0.01, "m": 1e10}
ANGLES = dict.fromkeys(("deg", "degree", "degrees", "°"), 1.0)
ANGLES |= dict.fromkeys(("rad", "radian", "radians"), 180 / np.pi)


def load_filters() -> None:
    """Registers bitshuffle, LZ4 and the other compression filters with HDF5."""
    import hdf5plugin  # noqa: F401


def open_hdf5(path: Path, content: BinaryIO | None = None) -> AbstractContextManager[Any]:
    """Opens an HDF5 file for reading, with every filter. Damage to it raises an InputError."""
    load_filters()
    return _opened(path, content)


@contextmanager
def _opened(path: Path, content: BinaryIO | None, **options: Any) -> Iterator[Any]:
    with blamed_on(path):
        try:
            with h5py.File(content or path, "r", **options) as file:
                yield file
        except (KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            # h5py gives HDF5's errors Python's types, so only their origin tells them apart.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith("h5py"):
                raise
            raise damage(error) from error


def open_content(content: SeekableContent, **options: Any) -> AbstractContextManager[Any]:
    """Opens an HDF5 file that may be compressed as a whole, without the filters, which load slowly.

    Links from a compressed file to other files cannot be followed.
    """
    stream = None if content.decompressed is None else content.open()
    return _opened(content.path, stream, **options)


def open_without_lock(path: Path, stream: BinaryIO) -> AbstractContextManager[Any]:
    """Opens an HDF5 file through a stream, so as to take no lock that could make its writer fail.

    Links to other files cannot be followed. HDF5's own `locking=False` would conflict with any
    thread that has the same file open in the usual way.
    """
    return _opened(path, stream)


# Links and virtual data sets


def place_in(group: Any, name: str) -> tuple[Path, str]:
    """Returns the file and the full name of a group's member.

    A linked group lies in another file.
    """
    return Path(group.file.filename), posixpath.join(group.name, name)


def followed(path: Path, name: str) -> tuple[Path, str]:
    """Returns the file and the name of the data set that `name` leads to, through any links."""
    for _ in range(MOST_LINKS):
        with open_hdf5(path) as file:
            link = file.get(name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                path, name = _source_file(path, link.filename), link.path
            elif isinstance(link, h5py.SoftLink):
                name = posixpath.join(posixpath.dirname(name), link.path)
            elif isinstance(file.get(name), h5py.Dataset):
                return path, name
            else:
                raise UnusableError(f"the data set {name} is missing")
    raise UnusableError(f"the links to {name} run in a circle")


def check_complete(data: Any, depth: int = 0) -> None:
    """Refuses a data set that was not wholly written, or whose source is missing or short."""
    if data.is_virtual:
        _check_sources(data, depth)
    elif data.chunks:
        chunks = math.prod(-(-size // x) for size, x in zip(data.shape, data.chunks, strict=True))
        if data.id.get_num_chunks() < chunks:
            raise UnusableError(f"the file is truncated: part of {data.name} was never written")
    elif data.id.get_storage_size() == 0:
        raise UnusableError(f"the file is truncated: {data.name} was never written")


def _check_sources(data: Any, depth: int) -> None:
    if depth > MOST_LINKS:
        raise UnusableError(f"the sources of {data.name} run in a circle")
    mapped = 0
    for mapping in data.virtual_sources():
        path, name = followed(*virtual_source(Path(data.file.filename), mapping))
        # An unlimited selection has no size, and the data set ends where its sources do.
        if is_unlimited(mapping.vspace):
            count, needed = data.size, 0
        else:
            count = needed = mapping.vspace.get_select_npoints()
            if mapping.src_space.get_select_type() != h5py.h5s.SEL_ALL:
                needed = math.prod(last + 1 for last in mapping.src_space.get_select_bounds()[1])
        with open_hdf5(path) as file:
            if (file[name].size or 0) < needed:
                raise UnusableError(f"the file is truncated: {name} is too short for {data.name}")
            check_complete(file[name], depth + 1)
        mapped += count
    if mapped < data.size:
        raise UnusableError(f"the file is truncated: part of {data.name} was never written")


def is_unlimited(space: Any) -> bool:
    """Returns whether a selection of a virtual data set has no upper bound."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def virtual_source(path: Path, mapping: Any) -> tuple[Path, str]:
    """Returns the file and the data set that one mapping of a virtual data set reads.

    HDF5 stores both names with each % doubled.
    """
    file, name = (text.replace("%%", "%") for text in (mapping.file_name, mapping.dset_name))
    return _source_file(path, file), name


def _source_file(path: Path, name: str) -> Path:
    """Finds a linked file as HDF5 does: by its name, or else beside the file that links it."""
    if name == ".":
        return path
    candidates = (path.parent / name, path.parent / Path(name).name)
    if found := next((candidate for candidate in candidates if candidate.is_file()), None):
        return found
    raise UnusableError(f"its data file {candidates[0]} is missing")


# NeXus values and groups


def text(value: Any) -> str:
    """Returns the first string of an HDF5 value, without padding."""
    items = np.asarray("" if isinstance(value, h5py.Empty) else value).ravel()
    item = items[0] if len(items) else ""
    return (decode_text(item) if isinstance(item, bytes) else str(item)).strip("\0 \t\r\n")


def attribute(node: Any, name: str) -> str:
    """Returns the text of an attribute, or an empty string if it is absent."""
    return text(node.attrs.get(name, ""))


def names_in(group: Any) -> list[str]:
    """Returns the names of a group's members, leaving out those that are not UTF-8."""
    return [name for name in group if isinstance(name, str)]


def child(group: Any, path: str) -> Any:
    """Returns the member at `path`, or None.

    Letter case matters only where it tells two names apart.
    """
    if "/" in path and isinstance(group, h5py.Group) and (found := group.get(path)) is not None:
        return found
    for name in path.split("/"):
        if not isinstance(group, h5py.Group):
            return None
        if (found := group.get(name)) is None:
            alike = [own for own in names_in(group) if own.lower() == name]
            if alike == [name]:
                raise UnusableError(f"the link {group.name}/{name} leads nowhere")
            found = group.get(alike[0]) if len(alike) == 1 else None
        group = found
    return group


def groups_of_class(parent: Any, nx_class: str, usual_name: str) -> list[Any]:
    """Returns the subgroups of a NeXus class, and the one of the usual name whatever its class."""
    return [
        group
        for name in names_in(parent)
        if not isinstance(parent.get(name, getlink=True), h5py.ExternalLink) or name == usual_name
        if isinstance(group := parent.get(name), h5py.Group)
        if name == usual_name or attribute(group, "NX_class").lower() == nx_class.lower()
    ]


def new_group(parent: Any, name: str, nx_class: str) -> Any:
    """Creates and returns a group of a NeXus class."""
    group = parent.create_group(name)
    group.attrs["NX_class"] = nx_class
    return group


class Hdf5Column:
    """A one-dimensional data set that several threads can read at once.

    h5py serves one thread of a process at a time. So values that lie contiguously in the open
    `file` are read from it directly, and only the others through h5py.
    """

    def __init__(self, dataset: Any, file: Any) -> None:
        self._dataset, self._dtype = dataset, dataset.dtype
        self._offset: int | None = None
        is_plain = (
            file.driver == "sec2"
            and file.userblock_size == 0
            and dataset.id.fileno == file.id.fileno
            and dataset.id.get_storage_size() == dataset.nbytes
            and dataset.id.get_type() == h5py.h5t.py_create(self._dtype)
        )
        if is_plain:
            # None for one that is chunked, compact, virtual or external.
            self._offset = dataset.id.get_offset()
            self._descriptor = file.id.get_vfd_handle()

    def __getitem__(self, part: slice) -> NDArray[Any]:
        """Returns a slice of the values. `part` must lie within the data set."""
        if self._offset is None:
            return self._dataset[part]
        values = POOL.empty_for_files(part.stop - part.start, self._dtype)
        position = self._offset + part.start * values.itemsize
        if not read_at(self._descriptor, [values.view(np.uint8)], position):
            raise UnusableError("the file is truncated")
        return values
