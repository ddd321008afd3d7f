"""Which format a file of frames has, judged by its first bytes and never by its name."""

import re
from enum import StrEnum
from pathlib import Path

from jfmerge.formats.file_content import UnusableError, blamed_on, open_stream

_HDF5 = b"\x89HDF\r\n\x1a\n"


class FrameKind(StrEnum):
    HDF5 = "HDF5"
    CBF = "CBF"
    SMV = "SMV"


def frame_kind(path: Path) -> FrameKind | None:
    with blamed_on(path):
        if path.exists() and not path.is_file():
            raise UnusableError("this is not a regular file")
        with open_stream(path) as stream:
            head = stream.read(256)
        if head.startswith(_HDF5):
            with path.open("rb") as file:
                if file.read(len(_HDF5)) != _HDF5:
                    raise UnusableError("HDF5 frames are read in place; decompress the file")
            return FrameKind.HDF5
    if head.lstrip().upper().startswith(b"###CBF"):
        return FrameKind.CBF
    if re.match(rb"\{\s*HEADER_BYTES", head.upper()):
        return FrameKind.SMV
    return None
