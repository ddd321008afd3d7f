"""Frames in HDF5: NXmx, and the master and data files of Eiger detectors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from jfmerge.errors import InputError
from jfmerge.formats.file_content import UnusableError, blamed_on
from jfmerge.formats.frame_header import (
    alternatives_of,
    check_same_detector,
    check_same_shape,
    detector_of,
    shape_text,
)
from jfmerge.formats.frame_options import FrameOptions
from jfmerge.formats.hdf5_file import open_hdf5
from jfmerge.formats.hdf5_links import Stack, check_written, followed, place_in, stacks_of
from jfmerge.formats.mask_image import read_mask_image
from jfmerge.formats.nexus_values import attribute, groups_of_class, names_in
from jfmerge.formats.nxmx_geometry import detector_group, read_nxmx_header
from jfmerge.records.arrays import Mask
from jfmerge.records.detector import Detector

# The upper bits of an NXmx pixel mask describe a pixel without condemning it.
_UNUSABLE_BITS = 0xFFFF


@dataclass(frozen=True)
class Hdf5Frames:
    masters: tuple[Path, ...]
    stacks: tuple[Stack, ...]
    detector: Detector
    stored_masks: tuple[tuple[Path, str], ...]
    given_mask: Path | None
    alternatives: tuple[Detector, ...]
    sweep_lengths: tuple[int, ...]

    @property
    def count(self) -> int:
        return sum(stack.count for stack in self.stacks)

    @property
    def files(self) -> tuple[Path, ...]:
        data = [path for stack in self.stacks for path in (stack.path, *stack.sources)]
        masks = (*(path for path, _ in self.stored_masks), self.given_mask)
        return tuple(dict.fromkeys([*self.masters, *data, *filter(None, masks)]))

    def pixel_mask(self) -> Mask:
        if self.given_mask:
            return read_mask_image(self.given_mask, self.detector.shape)
        unusable = np.zeros(self.detector.shape, bool)
        for path, name in self.stored_masks:
            with open_hdf5(path) as file:
                # Of one mask for each frame, the first.
                bits = file[name][0] if file[name].ndim == 3 else file[name][()]
            unusable |= (bits if bits.itemsize <= 2 else bits & _UNUSABLE_BITS) != 0
        return unusable

    def read(self, index: int) -> NDArray[np.integer[Any]]:
        within = index
        for stack in self.stacks:
            if 0 <= within < stack.count:
                return _read(stack, stack.start + within)
            within -= stack.count
        raise IndexError(f"frame {index} of {self.count}")


def is_master(path: Path) -> bool:
    """Whether the file has both a detector and frames, as a data file or a mask does not."""
    with open_hdf5(path) as file:
        entries = groups_of_class(file, "NXentry", "entry")
        return any(detector_group(entry) is not None and _frame_places(entry) for entry in entries)


def open_masters(paths: Sequence[Path], options: FrameOptions) -> Hdf5Frames:
    """The frames of the files, one after the other. Two masters of the same frames count once."""
    if options.pedestal:
        raise InputError(f"{paths[0]}: --pedestal is for SMV frames, and this is HDF5")
    first = _open_master(paths[0], options)
    stacks = {(x.path, x.name, x.start): x for x in first.stacks}
    ends = [0, first.count]
    for path in paths[1:]:
        other = _open_master(path, options)
        with blamed_on(path):
            check_same_detector(other.detector, first.detector, paths[0].name)
            _check_alike([first.stacks[0], other.stacks[0]])
        stacks |= {(x.path, x.name, x.start): x for x in other.stacks}
        ends.append(sum(stack.count for stack in stacks.values()))
    lengths = tuple(length for length in np.diff(ends).tolist() if length)
    return replace(
        first, masters=tuple(paths), stacks=tuple(stacks.values()), sweep_lengths=lengths
    )


def _open_master(path: Path, options: FrameOptions) -> Hdf5Frames:
    with open_hdf5(path) as file:
        entries = groups_of_class(file, "NXentry", "entry")
        if (entry := next(filter(_frame_places, entries), None)) is None:
            raise UnusableError("this HDF5 file has no frames in /entry/data; give the master file")
        found = [stack for place in _frame_places(entry) for stack in stacks_of(*place)]
        if not (stacks := [stack for stack in found if stack.count]):
            raise UnusableError("the file holds no frames")
        _check_alike(stacks)
        header = read_nxmx_header(entry, stacks[0].shape, stacks[0].dtype)
        if detector_group(entry) is None:
            header = replace(
                header, problem="this is not a master file, which describes a detector"
            )
        detector = detector_of(header, options)
        masks = () if options.pixel_mask else _stored_masks(entry, detector.shape)
    others, count = alternatives_of(header, options), sum(stack.count for stack in stacks)
    return Hdf5Frames((path,), tuple(stacks), detector, masks, options.pixel_mask, others, (count,))


def _frame_places(entry: Any) -> list[tuple[Path, str]]:
    """By name alone, since a link to a missing file must be reported and not passed over."""
    for group in groups_of_class(entry, "NXdata", "data"):
        names = names_in(group)
        numbered = [name for name in names if re.fullmatch(r"data_\d+", name)]
        numbered.sort(key=lambda name: int(name[5:]))
        signal = attribute(group, "signal")
        # Where there are both, `data` is the numbered ones put together.
        chosen = ["data"] if "data" in names else numbered or [signal] * (signal in names)
        if chosen:
            return [place_in(group, name) for name in chosen]
    detector = detector_group(entry)
    return [place_in(detector, "data")] if detector is not None and "data" in list(detector) else []


def _check_alike(stacks: list[Stack]) -> None:
    first = stacks[0]
    for stack in stacks[1:]:
        with blamed_on(stack.path):
            check_same_shape(stack.shape, first.shape, first.path.name)
            if stack.dtype != first.dtype:
                raise UnusableError(
                    f"its pixels are {stack.dtype}, unlike those of {first.path.name}"
                )


def _stored_masks(entry: Any, shape: tuple[int, int]) -> tuple[tuple[Path, str], ...]:
    """NXmx lets pixel_mask_2 and so on add to pixel_mask."""
    if (detector := detector_group(entry)) is None:
        return ()
    for group in (detector, detector.get("detectorSpecific")):
        if not isinstance(group, h5py.Group):
            continue
        names = [name for name in names_in(group) if re.fullmatch(r"pixel_mask(_\d+)?", name)]
        places = (followed(*place_in(group, name)) for name in names)
        if found := tuple(place for place in places if _holds_mask(*place, shape)):
            return found
    return ()


def _holds_mask(path: Path, name: str, shape: tuple[int, int]) -> bool:
    with open_hdf5(path) as file:
        if not (stored := file[name]).size:
            return False
        if stored.shape[-2:] != shape or stored.ndim > 3 or stored.dtype.kind not in "biu":
            raise UnusableError(
                f"the pixel mask is {shape_text(stored.shape)} of {stored.dtype.name}, but "
                f"the frames have {shape_text(shape)} pixels; give --pixel-mask"
            )
    return True


def _read(stack: Stack, index: int) -> NDArray[Any]:
    with open_hdf5(stack.path) as file:
        data = file[stack.name]
        if data.is_virtual and (lost := [x for x in stack.sources if not x.is_file()]):
            raise UnusableError(f"its data file {lost[0]} is missing")
        check_written(data, index)
        frame = data[index] if data.ndim == 3 else data[()]
    return frame.astype(stack.dtype, copy=False)
