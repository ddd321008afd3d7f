"""One SMV frame, as ADSC detectors write it: KEY=value; lines, then plain pixels."""

import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.file_content import UnusableError, open_stream
from jfmerge.formats.frame_header import FrameHeader, positive, positive_pair, stated_position
from jfmerge.formats.sweep_checks import checked_shape

_SHORTEST_HEADER = 512
# TYPE, or d*TREK's Data_type.
_TYPES = {
    "unsigned_short": "uint16",
    "unsigned short int": "uint16",
    "signed_short": "int16",
    "short int": "int16",
    "unsigned_long": "uint32",
    "unsigned long int": "uint32",
    "signed_long": "int32",
    "long_integer": "int32",
    "long int": "int32",
}


def read_smv_header(path: Path) -> FrameHeader:
    with open_stream(path) as stream:
        return _header(_keywords(stream))


def read_smv(path: Path) -> tuple[FrameHeader, NDArray[Any]]:
    with open_stream(path) as stream:
        keywords = _keywords(stream)
        content = stream.read()
    header = _header(keywords)
    big_endian = keywords.get("BYTE_ORDER", "").lower().startswith("big")
    stored = np.dtype(header.dtype).newbyteorder(">" if big_endian else "<")
    count = header.shape[0] * header.shape[1]
    if len(content) < (size := count * stored.itemsize):
        raise UnusableError(f"the frame is truncated: {len(content)} of {size} bytes of pixels")
    return header, np.frombuffer(content, stored, count).astype(header.dtype).reshape(header.shape)


def _keywords(stream: BinaryIO) -> dict[str, str]:
    """Leaves the stream at the pixels."""
    head = stream.read(_SHORTEST_HEADER)
    stated = re.search(rb"HEADER_BYTES\s*=\s*(\d{1,7})", head.upper())
    if not stated or (size := int(stated[1])) < _SHORTEST_HEADER:
        raise UnusableError(f"HEADER_BYTES should be at least {_SHORTEST_HEADER}")
    head += stream.read(size - len(head))
    if len(head) < size:
        raise UnusableError("the frame is truncated within its header")
    # A brace within a value does not close the header.
    text = re.split(r"[;\n]\s*\}", head.decode("utf-8", "replace"))[0]
    pairs = re.findall(r"\b(\w++)[ \t]*=([^;\n]*)", text)
    return {key.upper(): value.strip() for key, value in pairs}


def _header(keywords: dict[str, str]) -> FrameHeader:
    def number(*keys: str) -> float | None:
        for key in keys:
            try:
                return value if np.isfinite(value := float(keywords[key])) else None
            except (KeyError, ValueError):
                continue
        return None

    kind = keywords.get("DATA_TYPE") or keywords.get("TYPE", "unsigned_short")
    if kind.lower() not in _TYPES:
        raise UnusableError(f"SMV pixels of the type '{kind}' are not read")
    if keywords.get("COMPRESSION", "none").lower() != "none":
        raise UnusableError(f"SMV pixels compressed as '{keywords['COMPRESSION']}' are not read")
    if not (shape := checked_shape(number("SIZE2") or 0, number("SIZE1") or 0)):
        raise UnusableError("the frame's header lacks SIZE1 or SIZE2")
    pixel = positive(number("PIXEL_SIZE"))
    # In mm, and as MOSFLM has it: X is the slow direction. Beamlines differ in this.
    centre = stated_position(number("BEAM_CENTER_Y"), number("BEAM_CENTER_X"))
    saturation = positive(number("CCD_IMAGE_SATURATION", "SATURATED_VALUE"))
    return FrameHeader(
        shape=shape,
        dtype=_TYPES[kind.lower()],
        pixel_size=positive_pair(pixel, pixel),
        wavelength=positive(number("WAVELENGTH")),
        beam_position=(centre[0] / pixel, centre[1] / pixel) if centre and pixel else None,
        distance=positive(number("DISTANCE")),
        two_theta=number("TWOTHETA", "TWO_THETA") or 0.0,
        saturation=int(saturation) if saturation else None,
        pedestal=int(positive(number("IMAGE_PEDESTAL")) or 0),
    )
