"""Masks as plain images, which is how pyFAI keeps them: not zero where a pixel is unusable."""

import struct
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.file_content import UnusableError, blamed_on, open_stream, written_to
from jfmerge.formats.frame_header import shape_text
from jfmerge.records.arrays import U8, Mask
from jfmerge.records.detector import CLEAR

_FORMATS = "a pixel mask should be an EDF, TIFF, CBF or NumPy image"


def write_pyfai_mask(path: Path, mask: U8, unusable: Mask | None = None) -> None:
    """EDF, with 1 under either kind of shadow and at the `unusable` pixels."""
    from fabio.edfimage import EdfImage

    masked = mask != CLEAR if unusable is None else (mask != CLEAR) | unusable
    with written_to(path):
        EdfImage(data=masked.view(np.uint8)).write(str(path))


def read_mask_image(path: Path, shape: tuple[int, int]) -> Mask:
    with blamed_on(path):
        if not path.is_file():
            raise UnusableError("no such file")
        with open_stream(path) as stream:
            content = stream.read()
        try:
            pixels = _decoded(content)
        # fabio's many readers each fail in their own way.
        except (
            OSError,
            EOFError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RuntimeError,
            AssertionError,
            struct.error,
        ) as error:
            raise UnusableError(_FORMATS) from error
        if pixels.shape != shape:
            raise UnusableError(
                f"the pixel mask has {shape_text(pixels.shape)} pixels, "
                f"but the frames have {shape_text(shape)}"
            )
        return pixels != 0


def _decoded(content: bytes) -> NDArray[Any]:
    """From memory, since `fabio.open` follows a file's name and content to other files."""
    from fabio import fabioutils
    from fabio.cbfimage import CbfImage
    from fabio.edfimage import EdfImage
    from fabio.tifimage import TifImage

    if content.startswith(b"\x93NUMPY"):
        return np.asarray(np.load(BytesIO(content), allow_pickle=False))
    readers = {b"{": EdfImage, b"###CBF": CbfImage, b"II*\0": TifImage, b"MM\0*": TifImage}
    start = content[:64].lstrip().upper()
    reader = next((each for magic, each in readers.items() if start.startswith(magic)), None)
    if reader is None:
        raise UnusableError(_FORMATS)
    if reader is EdfImage and b"EDF_BINARYFILENAME" in content.upper():
        raise UnusableError("this EDF image keeps its pixels in another file; save it as one")
    with reader() as image:
        return np.asarray(image.read(fabioutils.BytesIO(content)).data)
