"""Running jobs as a user does, and reading what they leave."""

import json
import os
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import gemmi
import numpy as np
from numpy.testing import assert_array_equal

import jfmerge
from jfmerge.records.merged import MergedReflections
from jfmerge.records.rows import take_rows
from jfmerge.simulation.simulate import simulate
from jfmerge.simulation.truth import compare_with_truth
from tests.simulation.sweeps import SMALL, indices

ROOT = Path(__file__).resolve().parents[1]
TRICLINIC = {"space_group": "P 1", "cell": (38.0, 45.0, 52.0, 78.0, 84.0, 71.0)}
STEADY = {"scale_drift": 0.0, "scale_jitter": 0.0}

# Only a guard against a hang: a first run compiles every kernel.
_MOST_SECONDS = 900


def clean(**changes):
    """A small sweep with frame scales, noise and no other error but those named."""
    return simulate(replace(SMALL.only_frame_scales_and_noise(), **changes))


def altered(reflections, *, keep=slice(None), sweep=None, **columns):
    """A copy with other columns (None removes one), fewer rows, or other facts of the sweep."""
    rows = {name: new for name, new in (reflections.rows | columns).items() if new is not None}
    return jfmerge.Reflections(replace(reflections.sweep, **sweep or {}), **take_rows(rows, keep))


def in_other_units(reflections, gain):
    """As from a file that is not in photons and does not say what its background was."""
    rows = reflections.rows
    return altered(
        reflections,
        intensity=gain * rows["intensity"],
        sigma=gain * rows["sigma"],
        background=None,
        background_variance=None,
    )


def merge(inputs, output=None, device=None, **options):
    """`jfmerge.run` on the CPU or a given device, with the checks that every result must pass.

    Unless told otherwise it keeps the input's space group and every reflection.
    """
    if not str(inputs).endswith(".toml") and "reference" not in options:
        options = {"space_group": "input", "d_min": "all"} | options
    name = "cpu" if device is None else device.name
    result = jfmerge.run(inputs, output, device=name, **options)
    summary, merged = result.summary, result.merged
    assert (summary["status"], summary["device"]) == ("ok", name)
    assert summary["rows"]["merged"] + sum(summary["dropped"].values()) == summary["rows"]["input"]
    if isinstance(inputs, jfmerge.Reflections):
        assert summary["rows"]["input"] == len(inputs)
    assert len(merged.hkl) == summary["overall"]["unique"] > 0
    assert merged.observations.sum() == summary["overall"]["observations"]
    assert np.isfinite(merged.intensity + merged.sigma).all()
    assert (merged.sigma > 0).all()
    json.dumps(summary, allow_nan=False)
    return result


def against_truth(simulation, result):
    merged = result.merged
    return compare_with_truth(simulation.truth, merged.hkl, merged.intensity, merged.sigma)


def warning_codes(result):
    return {warning["code"] for warning in result.summary["warnings"]}


def frames_noted(summary):
    """What the summary says of frames, without the kinds of finding that are empty."""
    return {kind: found for kind, found in summary["frames"].items() if found}


def positions(wanted, among):
    """For each row of whole numbers in `wanted`, where it stands in `among`."""
    known = {tuple(row): at for at, row in enumerate(np.asarray(among).tolist())}
    return np.array([known[tuple(row)] for row in np.asarray(wanted).tolist()])


def mtz_columns(mtz):
    return {column.label: column.array.astype(np.float64) for column in mtz.columns}


def read_unmerged(result):
    return gemmi.read_mtz_file(str(result.output / "unmerged.mtz"))


def merged_fulls(simulation, result):
    """The columns of unmerged.mtz, and the simulated `row` and `event` that each full came from."""
    mtz, rows = read_unmerged(result), simulation.reflections.rows
    mtz.switch_to_original_hkl()
    fulls = mtz_columns(mtz)
    frame = fulls["BATCH"].astype(int) - simulation.reflections.sweep.first_frame
    row = positions(
        np.column_stack([mtz.make_miller_array(), frame]),
        np.column_stack([indices(rows), rows["frame"]]),
    )
    return fulls | {"row": row, "event": simulation.truth.event[row]}


def assert_identical(result, other):
    for name in MergedReflections.__dataclass_fields__:
        assert_array_equal(getattr(result.merged, name), getattr(other.merged, name), err_msg=name)
    for key in ("overall", "shells", "error_model", "dropped", "frames"):
        assert result.summary[key] == other.summary[key]


def assert_agree(result, other, factor=1.0):
    """The promise across devices and block sizes: 99.9 % of the intensities within 0.01 σ."""
    ours, theirs = result.merged, other.merged
    assert_array_equal(ours.hkl, theirs.hkl)
    sigmas = np.abs(theirs.intensity / factor - ours.intensity) / ours.sigma
    assert np.mean(sigmas <= 0.01) >= 0.999, f"median {np.median(sigmas)}, most {sigmas.max()} σ"


def child_environment():
    """In which the package is found whether or not it is installed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}


def python(*args, cwd=None, **environment):
    """A new interpreter that finds the package whether or not it is installed."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env=child_environment() | environment,
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=_MOST_SECONDS,
    )


def output_of(*args, **options):
    """What a new interpreter prints. It must succeed."""
    finished = python(*args, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def printed_by(*args, **environment):
    """What a command prints when it runs in this process. It must succeed."""
    from click.testing import CliRunner

    from jfmerge.cli.app import app

    finished = CliRunner().invoke(
        app, list(map(str, args)), env=environment, catch_exceptions=False
    )
    assert finished.exit_code == 0, finished.output
    return finished.stdout


def read_summary(folder, name="summary.json"):
    return json.loads((folder / name).read_text(encoding="utf-8"))


def unpack(path, folder):
    with tarfile.open(path) as archive:
        # Debian 12's Python has no filters yet.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
