"""A sweep with one file for each frame: miniCBF or SMV."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.errors import InputError
from jfmerge.formats.cbf_frame import read_cbf, read_cbf_header
from jfmerge.formats.file_content import UnusableError, blamed_on
from jfmerge.formats.frame_header import (
    FrameHeader,
    alternatives_of,
    check_same_detector,
    check_same_shape,
    detector_of,
)
from jfmerge.formats.frame_kinds import FrameKind, frame_kind
from jfmerge.formats.frame_options import FrameOptions
from jfmerge.formats.frame_paths import template_of
from jfmerge.formats.mask_image import read_mask_image
from jfmerge.formats.smv_frame import read_smv, read_smv_header
from jfmerge.records.arrays import Mask
from jfmerge.records.detector import Detector

_HEADER_READERS = {FrameKind.CBF: read_cbf_header, FrameKind.SMV: read_smv_header}
_READERS = {FrameKind.CBF: read_cbf, FrameKind.SMV: read_smv}


@dataclass(frozen=True)
class FrameSeries:
    """The first frame gives the geometry; every other is compared with it when it is read."""

    kind: FrameKind
    prefix: str
    endings: tuple[str, ...]
    """What follows the prefix in each path: thousands of whole paths would swell every task."""
    header: FrameHeader
    options: FrameOptions
    detector: Detector

    @property
    def count(self) -> int:
        return len(self.endings)

    @property
    def files(self) -> tuple[Path, ...]:
        given = (self.options.pixel_mask,) if self.options.pixel_mask else ()
        return (*(self._path(index) for index in range(self.count)), *given)

    @property
    def alternatives(self) -> tuple[Detector, ...]:
        return alternatives_of(self.header, self.options)

    @property
    def sweep_lengths(self) -> tuple[int, ...]:
        """The files of a sweep share a folder, and a name but for the number."""
        paths = map(self._path, range(self.count))
        sweeps = groupby(paths, lambda path: (path.parent, template_of(path)))
        return tuple(len(list(files)) for _, files in sweeps)

    def pixel_mask(self) -> Mask:
        if self.options.pixel_mask:
            return read_mask_image(self.options.pixel_mask, self.detector.shape)
        return self.read(0) < 0

    def read(self, index: int) -> NDArray[np.integer[Any]]:
        if not 0 <= index < self.count:
            raise IndexError(f"frame {index} of {self.count}")
        with blamed_on(path := self._path(index)):
            header, frame = _READERS[self.kind](path)
            self._compare(header)
        return frame

    def check_header(self, index: int) -> None:
        path = self._path(index)
        with blamed_on(path):
            if frame_kind(path) is not self.kind:
                raise UnusableError(f"this is no {self.kind} frame, as {self._path(0).name} is")
            self._compare(_HEADER_READERS[self.kind](path))

    def _path(self, index: int) -> Path:
        return Path(self.prefix + self.endings[index])

    def _compare(self, header: FrameHeader) -> None:
        if header != self.header:
            first = self._path(0).name
            check_same_shape(header.shape, self.header.shape, first)
            if header.dtype != self.header.dtype:
                raise UnusableError(f"its pixels are {header.dtype}, unlike those of {first}")
            check_same_detector(detector_of(header, self.options), self.detector, first)


def open_series(paths: Sequence[Path], kind: FrameKind, options: FrameOptions) -> FrameSeries:
    """Reads three headers, however many frames there are."""
    if options.pedestal and kind is not FrameKind.SMV:
        raise InputError(f"{paths[0]}: --pedestal is for SMV frames, and this is {kind}")
    with blamed_on(paths[0]):
        header = _HEADER_READERS[kind](paths[0])
        detector = detector_of(header, options)
    names = [str(path) for path in paths]
    prefix = os.path.commonprefix(names)  # noqa: RUF071
    endings = tuple(name.removeprefix(prefix) for name in names)
    series = FrameSeries(kind, prefix, endings, header, options, detector)
    if detector.pedestal >= detector.saturation:
        raise InputError(
            f"{paths[0]}: the pedestal, {detector.pedestal}, is not below the saturation, "
            f"{detector.saturation}; give --pedestal or --saturation"
        )
    for index in sorted({series.count // 2, series.count - 1} - {0}):
        series.check_header(index)
    return series
