"""A simulated sweep as the files that an integrator would leave, and its truth."""

from pathlib import Path

import gemmi

from jfmerge.formats.dials_writer import write_dials
from jfmerge.formats.nexus_writer import write_nexus
from jfmerge.formats.nxmx_writer import write_nxmx
from jfmerge.formats.truth_writer import write_truth_mtz
from jfmerge.job.output_folder import staged_file
from jfmerge.simulation.frames import frames_of_sweep
from jfmerge.simulation.result import Simulation


def write_partials(simulation: Simulation, folder: Path) -> Path:
    path = folder / "partials.nxs"
    with staged_file(path) as scratch:
        write_nexus(scratch, simulation.reflections)
    return path


def write_fulls(simulation: Simulation, folder: Path) -> tuple[Path, Path]:
    table, models = folder / "fulls.refl", folder / "fulls.expt"
    detector = simulation.detector
    with staged_file(table) as new_table, staged_file(models) as new_models:
        write_dials(
            new_table,
            new_models,
            simulation.summed_fulls(),
            distance=detector.distance,
            pixel_size=detector.pixel_size,
            beam_centre=detector.beam_centre,
            polarisation=simulation.settings.polarisation,
        )
    return table, models


def write_truth(simulation: Simulation, folder: Path) -> Path:
    path, truth = folder / "truth.mtz", simulation.truth
    with staged_file(path) as scratch:
        write_truth_mtz(
            scratch,
            truth.space_group,
            truth.cell,
            truth.hkl,
            truth.intensity,
            truth.intensity_plus,
            truth.intensity_minus,
        )
    return path


def write_search_model(molecule: gemmi.Structure, folder: Path) -> Path:
    path = folder / "model.pdb"
    with staged_file(path) as scratch:
        scratch.write_text(molecule.make_pdb_string(), "utf-8")
    return path


def write_frames(simulation: Simulation, folder: Path, count: int) -> Path:
    """So many of the sweep's frames, spread over it."""
    path, frames = folder / "frames.h5", frames_of_sweep(simulation, count)
    with staged_file(path) as scratch:
        images = map(frames.read, range(frames.count))
        write_nxmx(scratch, frames.detector, frames.pixel_mask(), images)
    return path
