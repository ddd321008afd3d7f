"""One miniCBF frame: the Dectris text header and byte-offset pixels."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.file_content import UnusableError, most_bytes, open_stream
from jfmerge.formats.frame_header import FrameHeader, positive, positive_pair, stated_position
from jfmerge.formats.imgcif_axes import with_imgcif
from jfmerge.records import limits

_BINARY_SECTION = b"--CIF-BINARY-FORMAT-SECTION--"
_START_OF_PIXELS = b"\x0c\x1a\x04\xd5"
_NO_PIXELS = "the frame is truncated, or holds no binary pixels"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_MILLIMETRES = {"m": 1e3, "mm": 1.0, "um": 1e-3}


def read_cbf_header(path: Path) -> FrameHeader:
    with open_stream(path) as stream:
        return _header(*_texts(stream))


def read_cbf(path: Path) -> tuple[FrameHeader, NDArray[Any]]:
    # Only the decoder: fabio's whole reader takes four times as long.
    from fabio.compression import decByteOffset

    with open_stream(path) as stream:
        text, mime = _texts(stream)
        header, size = _header(text, mime), _mime_number(mime, "X-Binary-Size")
        packed = stream.read(min(size, most_bytes(path)))
        # A compressed file's checksum is tested at its end.
        stream.read()
    if len(packed) < size:
        raise UnusableError(f"the frame is truncated: {len(packed)} of {size} bytes of pixels")
    _check_digest(mime, packed)
    count = header.shape[0] * header.shape[1]
    wide = "int32" if header.dtype == "int32" else "int64"
    pixels = np.asarray(decByteOffset(packed, min(count, size), wide))
    if len(pixels) != count:
        raise UnusableError(f"the frame is damaged: it holds {len(pixels)} of {count} pixels")
    return header, pixels.astype(header.dtype, copy=False).reshape(header.shape)


def _check_digest(mime: str, packed: bytes) -> None:
    """Each pixel is stored as a step from the last, so one wrong byte shifts all that follow."""
    if stated := re.search(r"(?i)Content-MD5:\s*([A-Z0-9+/]{22}==)", mime):
        digest = hashlib.md5(packed, usedforsecurity=False).digest()
        if digest != base64.b64decode(stated[1]):
            raise UnusableError("the frame is damaged: its pixels do not match their Content-MD5")


def _texts(stream: BinaryIO) -> tuple[str, str]:
    """The CIF text and the binary section's MIME header. Leaves the stream at the pixels."""
    # By lines, since seeking back would restart a decompressor.
    text = re.split(r"(?i)_array_data\.data\b", _lines_until(stream, _BINARY_SECTION))[0]
    mime = _lines_until(stream, b"")
    if stream.read(len(_START_OF_PIXELS)) != _START_OF_PIXELS:
        raise UnusableError(_NO_PIXELS)
    return text, mime


def _lines_until(stream: BinaryIO, last: bytes) -> str:
    lines: list[bytes] = []
    for line in iter(lambda: stream.readline(limits.LINE_BYTES.most), b""):
        if line.strip().upper() == last:
            return b"".join(lines).decode("ascii", "replace").replace("\ufffd", "?")
        lines.append(line)
    raise UnusableError(_NO_PIXELS)


def _header(text: str, mime: str) -> FrameHeader:
    if "x-cbf_byte_offset" not in mime.lower():
        raise UnusableError("only CBF frames with byte-offset compression are read")
    kind = re.search(r'(?i)X-Binary-Element-Type:\s*"?(un)?signed\s+(8|16|32)-bit\s+integer', mime)
    if not kind:
        raise UnusableError("the pixels are not integers of 8, 16 or 32 bits")
    fast, slow = (_mime_number(mime, f"X-Binary-Size-{x}-Dimension") for x in ("Fastest", "Second"))
    limits.check_frame_shape((slow, fast))
    pixel_size = positive_pair(*_lengths(text, "Pixel_size", 2))
    saturation = positive(_numbers(text, "Count_cutoff")[0])
    header = FrameHeader(
        shape=(slow, fast),
        dtype=f"{'u' if kind[1] else ''}int{kind[2]}",
        pixel_size=pixel_size,
        wavelength=positive(_numbers(text, "Wavelength")[0]),
        beam_position=stated_position(*_numbers(text, "Beam_xy", 2)),
        distance=positive(_lengths(text, "Detector_distance")[0]),
        two_theta=_numbers(text, "Detector_2theta")[0] or 0.0,
        polarisation=_numbers(text, "Polarization")[0],
        saturation=int(saturation) if saturation else None,
    )
    return with_imgcif(header, text)


def _mime_number(mime: str, name: str) -> int:
    if not (found := re.search(rf"(?i){name}:\s*0*([1-9]\d{{0,17}})", mime)):
        raise UnusableError(f"the frame's header lacks {name}")
    return int(found[1])


def _line(text: str, key: str) -> str:
    found = re.search(rf"(?i)#[ \t]*{key}\b(.*)", text)
    return found[1] if found else ""


def _numbers(text: str, key: str, count: int = 1) -> list[float | None]:
    line = _line(text, key)
    found = [float(number) for number in re.findall(_NUMBER, line)]
    if len(found) > count and re.search(r"\d,\d", line):
        raise UnusableError(f"the header's {key} has a decimal comma: {line.strip()!r}")
    return [*found, *[None] * count][:count]


def _lengths(text: str, key: str, count: int = 1) -> list[float | None]:
    """In mm. The format prescribes metres, but some beamlines write another unit and say so."""
    unit = re.search(r"[\d\s](mm|um|m)\b", _line(text, key).lower())
    factor = _MILLIMETRES[unit[1] if unit else "m"]
    return [value and round(value * factor, 9) for value in _numbers(text, key, count)]
