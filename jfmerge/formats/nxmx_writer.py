"""Write a detector, and frames compressed with bitshuffle and LZ4, as NXmx."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from jfmerge.errors import InputError
from jfmerge.formats.file_content import written_to
from jfmerge.formats.frame_header import shape_text
from jfmerge.formats.nexus_values import new_group
from jfmerge.formats.nxmx_geometry import TO_XDS
from jfmerge.records.arrays import F64, Mask
from jfmerge.records.detector import Detector


def write_nxmx(
    path: str | Path, detector: Detector, pixel_mask: Mask | None, frames: Iterable[NDArray[Any]]
) -> None:
    """One file, written a frame at a time in the integer type of the first."""
    import hdf5plugin

    with written_to(path), h5py.File(path, "w") as file:
        entry = new_group(file, "entry", "NXentry")
        entry["definition"] = "NXmx"
        group = write_instrument(entry, detector)
        if pixel_mask is not None:
            # Bit 0: a pixel without a sensor.
            group.create_dataset(
                "pixel_mask", data=pixel_mask.astype(np.uint32), compression="gzip"
            )
        data = new_group(entry, "data", "NXdata")
        data.attrs["signal"] = "data"
        if detector.gain != 1 or detector.pedestal:
            data["data_scale_factor"], data["data_offset"] = 1 / detector.gain, -detector.pedestal
        for index, frame in enumerate(frames):
            if index == 0:
                stack = data.create_dataset(
                    "data",
                    (0, *detector.shape),
                    frame.dtype,
                    maxshape=(None, *detector.shape),
                    chunks=(1, *detector.shape),
                    **hdf5plugin.Bitshuffle(cname="lz4"),
                )
            fits = frame.dtype.kind in "iu" and np.can_cast(frame.dtype, stack.dtype)
            if frame.shape != detector.shape or not fits:
                raise InputError(
                    f"{path}: frame {index + 1} is {shape_text(frame.shape)} of {frame.dtype}; "
                    f"all must be {shape_text(detector.shape)} integers of one type"
                )
            stack.resize(index + 1, axis=0)
            stack[index] = frame


def write_instrument(entry: Any, detector: Detector) -> Any:
    """Beam and detector, turned into the NeXus frame. Returns the NXdetector group."""
    turn = _to_nexus(detector)
    instrument = new_group(entry, "instrument", "NXinstrument")
    beam = new_group(instrument, "beam", "NXbeam")
    _field(beam, "incident_wavelength", detector.wavelength, "angstrom")
    beam["incident_polarisation_stokes"] = [1.0, 2 * detector.polarisation - 1, 0.0, 0.0]

    group = new_group(instrument, "detector", "NXdetector")
    group["saturation_value"] = detector.saturation
    _field(group, "distance", detector.distance, "mm")
    for name, size in zip("xy", detector.pixel_size, strict=True):
        _field(group, f"{name}_pixel_size", size, "mm")
    for name, pixels in zip("xy", detector.beam_position or (), strict=False):
        _field(group, f"beam_center_{name}", pixels, "pixel")

    origin = turn @ detector.origin
    length = float(np.linalg.norm(origin))
    axes = new_group(group, "transformations", "NXtransformations")
    base = _translation(axes, "translation", length, origin / length, ".")
    group["depends_on"] = base
    module = new_group(group, "module", "NXdetector_module")
    module["data_origin"], module["data_size"] = (0, 0), detector.shape
    corner = _translation(module, "module_offset", 0.0, np.array([1.0, 0.0, 0.0]), base)
    fast, slow = detector.pixel_size
    _translation(module, "fast_pixel_direction", fast, turn @ detector.fast_axis, corner)
    _translation(module, "slow_pixel_direction", slow, turn @ detector.slow_axis, corner)
    return group


def _to_nexus(detector: Detector) -> F64:
    """The rotation that puts the beam along z and the plane of polarisation horizontal."""
    x = np.cross(detector.polarisation_normal, detector.beam)
    x /= np.linalg.norm(x)
    return np.array([x, np.cross(detector.beam, x), detector.beam]) * TO_XDS[:, None]


def _field(group: Any, name: str, value: float, units: str) -> Any:
    field = group.create_dataset(name, data=float(value))
    field.attrs["units"] = units
    return field


def _translation(group: Any, name: str, length: float, vector: F64, depends_on: str) -> str:
    field = _field(group, name, length, "mm")
    field.attrs.update(transformation_type="translation", vector=vector, depends_on=depends_on)
    field.attrs.update(offset=np.zeros(3), offset_units="mm")
    return str(field.name)
