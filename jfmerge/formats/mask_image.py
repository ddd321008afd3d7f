"""Masks as plain images, which is how pyFAI keeps them: not zero where a pixel is unusable."""

import struct
from pathlib import Path

import numpy as np

from jfmerge.formats.file_content import UnusableError, blamed_on, written_to
from jfmerge.formats.frame_header import shape_text
from jfmerge.records.arrays import U8, Mask
from jfmerge.records.detector import CLEAR


def write_pyfai_mask(path: Path, mask: U8, unusable: Mask | None = None) -> None:
    """EDF, with 1 under either kind of shadow and at the `unusable` pixels."""
    from fabio.edfimage import EdfImage

    masked = mask != CLEAR if unusable is None else (mask != CLEAR) | unusable
    with written_to(path):
        EdfImage(data=masked.view(np.uint8)).write(str(path))


def read_mask_image(path: Path, shape: tuple[int, int]) -> Mask:
    import fabio

    with blamed_on(path):
        if not path.is_file():
            raise UnusableError("no such file")
        try:
            with fabio.open(str(path)) as image:
                pixels = np.asarray(image.data)
        # fabio's many readers each fail in their own way.
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RuntimeError,
            AssertionError,
            struct.error,
        ) as error:
            raise UnusableError(
                "a pixel mask should be an EDF, TIFF, CBF or NumPy image"
            ) from error
        if pixels.shape != shape:
            raise UnusableError(
                f"the pixel mask has {shape_text(pixels.shape)} pixels, "
                f"but the frames have {shape_text(shape)}"
            )
        return pixels != 0
