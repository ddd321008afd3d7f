"""R_free, geometry and time of refinements, from files to files, beside servalcat's."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import gemmi
import numpy as np

from jfmerge.api import refine
from jfmerge.compute.threads import thread_count
from jfmerge.errors import InputError
from jfmerge.mr.phasing import phase_by
from jfmerge.records.merged import Amplitudes, Phased
from jfmerge.report.text import number, table_text

_SERVALCAT = ("refine_xtal_norefmac", "-s", "xray", "--hydrogen", "no", "--ncycle", "10")


def measure_refinements(
    folders: Sequence[Path], repeats: int, device: str | None
) -> dict[str, Any]:
    """Returns the figures of each folder with data.* and model.*, after one run that warms the
    caches.
    """
    jobs = []
    for data, model in [case for folder in folders for case in _cases(folder)]:
        with TemporaryDirectory(prefix="jfmerge-bench-") as name:
            out, times = Path(name, "out"), []
            for _ in range(repeats + 1):
                start = time.perf_counter()
                summary = refine(data, model, out, resume=False, device=device).summary
                times.append(time.perf_counter() - start)
            if not (found := summary["refinement"]):
                raise InputError(f"{model}: does not fit {data}, and a search does not place it")
            keys = ("r_work", "r_free", "rms_bonds", "rms_angles", "inverted_centres", "waters")
            placed = model if found["in_place"] else out / "placed.pdb"
            jobs.append(
                {"name": data.parent.name, "in_place": found["in_place"]}
                | {key: found[key] for key in keys}
                | {"start_r_free": found["cycles"][0]["r_free"], "gemmi_r_free": _gemmi_r_free(out)}
                | {"seconds": median(times[1:]), "refine_seconds": summary["seconds"]["refine"]}
                | {"servalcat": _servalcat(data, placed, Path(name))}
            )
    return {"hardware": summary["hardware"], "repeats": repeats, "jobs": jobs}


def _cases(folder: Path) -> list[tuple[Path, Path]]:
    files = sorted([*folder.glob("data.*"), *folder.glob("*/data.*")])
    cases = [(data, model) for data in files for model in sorted(data.parent.glob("model.*"))]
    if not cases:
        raise InputError(f"{folder}: no data.* with a model.*, here or in the folders below")
    return cases


def _gemmi_r_free(folder: Path) -> float | None:
    """Returns R_free of the written files by gemmi's structure factors, mask and scales."""
    mtz, structure = (
        gemmi.read_mtz_file(str(folder / "refined.mtz")),
        gemmi.read_structure(str(folder / "refined.cif")),
    )
    amplitude, sigma, flags = (mtz.columns_with_type(kind)[0].array for kind in "FQI")
    observed = Amplitudes(
        space_group=mtz.spacegroup.xhm(),
        cell=mtz.cell.parameters,
        wavelength=0.0,
        hkl=mtz.make_miller_array(),
        amplitude=amplitude.astype(np.float64),
        sigma=sigma.astype(np.float64),
        free_flag=flags.astype(np.uint8),
    )
    return phased_by_gemmi(observed.only(np.isfinite(amplitude)), structure).r_free


def phased_by_gemmi(observed: Amplitudes, structure: gemmi.Structure) -> Phased:
    """Returns the phases and R factors that gemmi's structure factors and solvent mask give."""
    hkl, spacing = observed.hkl, structure.cell.calculate_d_array(observed.hkl)
    density = gemmi.DensityCalculatorX()
    # With the matching blur, F is accurate to about 0.2 %.
    density.d_min, density.rate, density.cutoff = float(spacing.min()), 1.2, 1e-4
    density.set_refmac_compatible_blur(structure[0])
    density.set_grid_cell_and_spacegroup(structure)
    density.put_model_density_on_grid(structure[0])
    transform = gemmi.transform_map_to_f_phi(density.grid, half_l=True)
    of_atoms = transform.get_value_by_hkl(hkl, unblur=density.blur).astype(np.complex128)
    # The solvent adds nothing beyond 3 Å, so its grid need only be finer than the 0.9 Å by which
    # gemmi shrinks it.
    grid, low, of_mask = gemmi.FloatGrid(), spacing > 3.0, np.zeros(len(hkl), np.complex128)
    grid.setup_from(structure, spacing=0.85)
    gemmi.SolventMasker(gemmi.AtomicRadiiSet.Cctbx).put_mask_on_float_grid(grid, structure[0])
    of_mask[low] = gemmi.transform_map_to_f_phi(grid, half_l=True).get_value_by_hkl(hkl[low])
    return phase_by(observed, of_atoms, of_mask)


def _servalcat(data: Path, model: Path, scratch: Path) -> dict[str, Any] | None:
    """Returns servalcat's R_free and time on as many threads, or None if it or its library of
    restraints is not installed.
    """
    if not (program := shutil.which("servalcat")) or "CLIBD_MON" not in os.environ:
        return None
    files = ["--hklin", str(data.absolute()), "--model", str(model.absolute()), "-o", "peer"]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(thread_count()))
    start = time.perf_counter()
    ended = subprocess.run(
        [program, *_SERVALCAT, *files],
        cwd=scratch,
        env=os.environ | threads,
        capture_output=True,
        text=True,
    )
    if ended.returncode != 0:
        return {"error": (ended.stderr.strip() or "no message").splitlines()[-1]}
    seconds = time.perf_counter() - start
    last = json.loads((scratch / "peer_stats.json").read_text(encoding="utf-8"))[-1]["data"][
        "summary"
    ]
    # From intensities it gives R only of those above 2 σ, which is not comparable.
    return {"r_free": last.get("Rfree"), "seconds": seconds}


def refinements_text(found: Mapping[str, Any]) -> str:
    rows, errors = [], []
    for job in found["jobs"]:
        peer = job["servalcat"] or {}
        factors = [job[key] for key in ("start_r_free", "r_work", "r_free", "gemmi_r_free")]
        rows.append(
            [
                job["name"] + ("" if job["in_place"] else " (searched)"),
                *(number(value, ".3f") for value in (*factors, job["rms_bonds"])),
                *(number(job["rms_angles"], ".1f"), str(job["inverted_centres"])),
                *(str(job["waters"]), f"{job['refine_seconds']:.2f}", f"{job['seconds']:.2f}"),
                *(number(peer.get("r_free"), ".3f"), number(peer.get("seconds"), ".1f")),
            ]
        )
        errors += [f"servalcat failed on {job['name']}: {peer['error']}"] if "error" in peer else []
    headings = ["job", "start", "R_work", "R_free", "by gemmi", "bonds", "angles", "inverted"]
    headings += ["waters", "refine s", "job s", "servalcat", "s"]
    first = f"{found['hardware']}; warm runs: {found['repeats']}"
    return "\n".join([first, table_text(headings, rows, True), *errors])
