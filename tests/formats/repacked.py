"""Frames packed again as detectors store them in HDF5, without the writer under test."""

from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

# From XDS's frame, which the readers return, to that of NeXus.
TO_NEXUS = np.array([-1, -1, 1])


def repack_with_links(source, folder: Path, per_file: int = 4) -> Path:
    """As an older Eiger: numbered external links, unsigned pixels, plain geometry fields."""
    detector = source.detector
    files = _data_files(source, folder, per_file, "entry/data/data", np.uint32)
    with h5py.File(master := folder / "sweep_master.h5", "w") as file:
        for number, (name, _) in enumerate(files, 1):
            file[f"entry/data/data_{number:06}"] = h5py.ExternalLink(name, "entry/data/data")
        group = _instrument(file, detector)
        for axis, size, at in zip("xy", detector.pixel_size, detector.beam_position, strict=True):
            field(group, f"{axis}_pixel_size", size / 1000, units="m")
            field(group, f"beam_center_{axis}", at, units="pixel")
        field(group, "detector_distance", detector.distance / 1000, units="m")
        axes = np.array([detector.fast_axis, detector.slow_axis]) * TO_NEXUS
        group["geometry/orientation/value"] = axes.ravel()
        group["detectorSpecific/countrate_correction_count_cutoff"] = detector.saturation
        _mask(group, "detectorSpecific/pixel_mask", source)
    return master


def repack_as_virtual(source, folder: Path, per_file: int = 4, interleaved: bool = False) -> Path:
    """As NXmx: a virtual data set, and a chain of axes in mixed units."""
    detector = source.detector
    files = _data_files(source, folder, per_file, "data", None, interleaved)
    layout = h5py.VirtualLayout((source.count, *detector.shape), source.read(0).dtype)
    for name, frames in files:
        shape = (len(frames), *detector.shape)
        layout[frames.start : frames.stop : frames.step] = h5py.VirtualSource(name, "data", shape)
    with h5py.File(master := folder / "sweep.nxs", "w") as file:
        file.create_virtual_dataset("entry/data/data", layout, fillvalue=0)
        group = _instrument(file, detector)
        group["saturation_value"] = detector.saturation
        _mask(group, "pixel_mask", source)
        x, y, z = detector.origin * TO_NEXUS
        axis(group, "transformations/two_theta", 0, "deg", (-1, 0, 0), ".")
        axis(group, "transformations/det_z", z, "mm", (0, 0, 1), "two_theta")
        below = f"{group.name}/transformations/det_z"
        axis(group, "module/module_offset", 0, "m", (1, 0, 0), below, (x / 1000, y / 1000, 0))
        vectors = np.array([detector.fast_axis, detector.slow_axis]) * TO_NEXUS
        for name, size, vector in zip(("fast", "slow"), detector.pixel_size, vectors, strict=True):
            axis(group, f"module/{name}_pixel_direction", size / 1000, "m", vector, "module_offset")
        group["module/data_origin"], group["module/data_size"] = (0, 0), detector.shape
    return master


def field(group, name, value, **attributes):
    group[name] = value
    group[name].attrs.update(attributes)


def axis(group, name, value, units, vector, depends_on, offset=(0, 0, 0)):
    kind = "rotation" if units in ("deg", "rad") else "translation"
    place = {"vector": vector, "offset": offset, "depends_on": depends_on}
    field(group, name, float(value), units=units, transformation_type=kind, **place)


def _data_files(source, folder, per_file, name, dtype, interleaved=False):
    """Each file's name, and the frames that it holds."""
    folder.mkdir(exist_ok=True)
    count, every = -(-source.count // per_file), range(source.count)
    files = []
    for number in range(count):
        frames = every[number::count] if interleaved else every[number * per_file :][:per_file]
        stack = np.array([source.read(index) for index in frames])
        if dtype:
            stack = np.maximum(stack, -1).astype(dtype)
        files.append((f"sweep_data_{number + 1:06}.h5", frames))
        with h5py.File(folder / files[-1][0], "w") as file:
            chunks = (1, *stack.shape[1:])
            file.create_dataset(name, data=stack, chunks=chunks, **hdf5plugin.Bitshuffle())
    return files


def _instrument(file, detector):
    beam = file.create_group("entry/instrument/beam")
    field(beam, "incident_wavelength", detector.wavelength, units="angstrom")
    beam["incident_polarisation_stokes"] = [1, 2 * detector.polarisation - 1, 0, 0]
    return file.create_group("entry/instrument/detector")


def _mask(group, name, source):
    group.create_dataset(name, data=source.pixel_mask().astype(np.uint32), compression="lzf")
