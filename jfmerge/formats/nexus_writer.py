"""Write partials in the NeXus layout that jfmerge reads."""

from pathlib import Path

import h5py
import numpy as np

from jfmerge.errors import InputError
from jfmerge.formats.file_content import written_to
from jfmerge.formats.nexus_values import new_group
from jfmerge.records.reflections import Reflections
from jfmerge.records.rows import CLIPPED, ON_ICE_RING, OVERLOADED, Rows, absent_value
from jfmerge.records.sweep import Recording, Sweep

_DATASETS = {
    "h": "h",
    "k": "k",
    "l": "l",
    "frame": "frame",
    "intensity": "int_sum",
    "sigma": "int_sum_errors",
    "partiality": "partiality",
    "correction": "lp",
    "background": "background_mean",
    "background_variance": "background_variance",
    "zeta": "zeta",
    "delta_phi": "delta_phi",
    "x": "predicted_px_x",
    "y": "predicted_px_y",
}
_ALWAYS_WRITTEN = ("partiality", "correction")
_FLAGS = {"overloaded": OVERLOADED, "clipped": CLIPPED, "on_ice_ring": ON_ICE_RING}


def write_nexus(path: str | Path, reflections: Reflections) -> None:
    """Write one sweep, uncompressed. The whole known correction goes into `lp`."""
    if reflections.sweep.recording is not Recording.PARTIALS:
        raise InputError(f"{path}: NeXus holds partials, not {reflections.sweep.recording}")
    with written_to(path), h5py.File(path, "w") as file:
        entry = new_group(file, "entry", "NXentry")
        _write_sweep(entry, reflections.sweep)
        _write_rows(new_group(entry, "reflections", "NXreflections"), reflections.rows)


def _write_sweep(entry: h5py.Group, sweep: Sweep) -> None:
    sample = new_group(entry, "sample", "NXsample")
    sample["unit_cell"] = np.array(sweep.cell, np.float64)
    sample["space_group"] = sweep.space_group

    instrument = new_group(entry, "instrument", "NXinstrument")
    beam = new_group(instrument, "beam", "NXbeam")
    beam["incident_wavelength"] = float(sweep.wavelength)
    if sweep.bandwidth:
        beam["incident_wavelength_spread"] = sweep.bandwidth * sweep.wavelength
    if sweep.detector_shape is not None:
        new_group(instrument, "detector", "NXdetector")["shape"] = sweep.detector_shape

    scan = new_group(entry, "scan", "NXcollection")
    scan["start_angle"] = float(sweep.start_angle)
    scan["oscillation"] = float(sweep.oscillation)
    scan["frames"] = sweep.frames
    if sweep.mosaicity is not None:
        scan["mosaicity"] = sweep.mosaicity
    if sweep.geometry is not None:
        sample["ub_matrix"] = sweep.geometry.ub
        scan["rotation_axis"] = sweep.geometry.axis
        scan["beam_direction"] = sweep.geometry.beam


def _write_rows(group: h5py.Group, rows: Rows) -> None:
    for column, dataset in _DATASETS.items():
        if column in rows:
            group[dataset] = rows[column]
        elif column in _ALWAYS_WRITTEN:
            group[dataset] = np.full(len(rows["frame"]), absent_value(column), np.float32)
    if "flags" in rows:
        for dataset, bit in _FLAGS.items():
            group[dataset] = (rows["flags"] & bit != 0).view(np.uint8)
