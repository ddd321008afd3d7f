"""The other files that an HDF5 file names, found without opening any of them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jfmerge.formats.file_content import SeekableContent, UnusableError, blamed_on, open_stream

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class References:
    linked: tuple[str, ...] = ()
    """The HDF5 files of external links and virtual data sets, as they are named."""
    raw: tuple[str, ...] = ()
    """The files of external raw storage. HDF5 takes these names from the working folder."""
    may_hold_reflections: bool = False
    """Whether /entry/reflections is there, or could be behind a link."""


def references_of(path: Path) -> References | None:
    """None for a file that is not HDF5."""
    with blamed_on(path):
        if not _is_hdf5(path):
            return None
        from jfmerge.formats.hdf5_file import open_stream_of_hdf5

        with SeekableContent(path).open() as stream, open_stream_of_hdf5(path, stream) as file:
            return _references_in(file)


def _is_hdf5(path: Path) -> bool:
    with open_stream(path) as stream:
        if stream.read(len(_SIGNATURE)) == _SIGNATURE:
            return True
    # After a user block, the signature is at a power of two from 512.
    with path.open("rb") as file:
        offsets = range(9, path.stat().st_size.bit_length())
        return any(os.pread(file.fileno(), 8, 1 << power) == _SIGNATURE for power in offsets)


def _references_in(file: Any) -> References:
    from h5py import h5d, h5l, h5o

    links: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    linked, raw = [], []
    for name, kind in links:
        if kind == h5l.TYPE_EXTERNAL:
            linked.append(os.fsdecode(file.id.links.get_val(name)[0]))
        elif kind == h5l.TYPE_HARD and isinstance(item := h5o.open(file.id, name), h5d.DatasetID):
            plist = item.get_create_plist()
            raw += [
                os.fsdecode(plist.get_external(n)[0]) for n in range(plist.get_external_count())
            ]
            if plist.get_layout() == h5d.VIRTUAL:
                linked += map(
                    _plain, map(plist.get_virtual_filename, range(plist.get_virtual_count()))
                )
    names = {name.lower() for name, _ in links}
    entries = [kind for name, kind in links if name.lower() == b"entry"]
    return References(
        tuple(dict.fromkeys(name for name in linked if name != ".")),
        tuple(dict.fromkeys(raw)),
        any(name.endswith(b"/reflections") for name in names)
        or any(kind != h5l.TYPE_HARD for kind in entries),
    )


def _plain(name: str) -> str:
    """A virtual data set doubles each % of its sources' names, and %b stands for any number."""
    if "%" in name.replace("%%", ""):
        raise UnusableError("virtual data sets with a pattern for their files are not read")
    return name.replace("%%", "%")
