import json
import re
import shutil

import numpy as np
import pytest

import jfmerge
from jfmerge.bench.growth import growth_text
from tests.cli.demo import assert_demo_is_right
from tests.helpers import merge, output_of, printed_by, read_summary

SMALL_SWEEP = ("--preset", "strong", "--set", "d_min=3.5", "--set", "frames=200")


def command(*args, **options):
    return output_of("-m", "jfmerge", *args, **options)


def test_help_lists_the_commands_and_the_version_is_shown():
    listed = command("--help").split()
    assert {"run", "ingest", "mr", "simulate", "demo", "bench", "doctor"} <= set(listed)
    assert command("--version") == f"jfmerge {jfmerge.__version__}\n"


def test_run_passes_its_options_on_and_prints_the_statistics(device, partials, tmp_path):
    options = {
        "space_group": "P4",
        "d_min": 3.2,
        "d_max": 20,
        "min_zeta": 0.1,
        "min_fraction": 0.8,
        "outlier_sigmas": 4,
        "corrections": "scale,decay",
        "ice_rings": "all",
        "block_rows": 9000,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    cell = (50.5, 50.5, 38, 90, 90, 90)
    flags += ["--cell", *cell, "--exclude", "1-3", "--exclude", "1:90", "--device", device.name]
    printed = command("run", partials, "-o", tmp_path, *flags)
    expected = merge(partials, device=device, cell=cell, exclude="1-3 90", **options).summary
    summary = read_summary(tmp_path)
    for key in ("device", "space_group", "cell", "overall", "dropped", "blocks"):
        assert summary[key] == expected[key]
    assert str(summary["overall"]["observations"]) in printed
    assert str(tmp_path) in printed


def test_a_job_file_runs_from_a_store_that_ingest_wrote(partials, tmp_path):
    again = shutil.copy(partials, tmp_path)
    printed = printed_by("ingest", partials, again, "-o", tmp_path / "both.zarr")
    (tmp_path / "job.toml").write_text('inputs = "both.zarr"\noutput = "out"\n')
    printed_by("run", tmp_path / "job.toml")
    assert f"{read_summary(tmp_path / 'out')['rows']['input']} rows in 2 sweeps" in printed


def test_simulate_writes_partials_and_fulls_that_merge_alike(tmp_path):
    printed = printed_by("simulate", "-o", tmp_path, "--seed", 5, *SMALL_SWEEP)
    names = {"truth.mtz", "partials.nxs", "fulls.refl", "fulls.expt"}
    assert {path.name for path in tmp_path.glob("[!.]*")} == names
    partials, fulls = (merge(tmp_path / name).summary for name in ("partials.nxs", "fulls.refl"))
    assert f"{partials['rows']['input']} partials of {fulls['rows']['input']} events" in printed
    assert partials["d_min"] == pytest.approx(3.5, abs=0.01)
    assert fulls["overall"]["unique"] == pytest.approx(partials["overall"]["unique"], rel=0.01)


def test_the_demo_finds_its_faults_and_comes_near_the_truth(gpu, tmp_path):
    assert_demo_is_right(tmp_path / "demo", command("demo", "--device", gpu.name, cwd=tmp_path))


def test_bench_reports_each_stage(device):
    arguments = ("bench", *SMALL_SWEEP, "--repeats", 1, "--device", device.name, "--no-dials")
    found, table = json.loads(printed_by(*arguments, "--json")), printed_by(*arguments)
    assert (found["device"], found["repeats"]) == (device.name, 1)
    assert found["partials"] > found["fulls"] > found["unique"] > 0
    assert found["seconds"].keys() >= {"prepare", "frame_scales", "merge", "statistics", "total"}
    assert all(stage in table for stage in found["seconds"])
    assert found["r_against_truth"] < 0.05
    assert found["floor_seconds"].keys() == found["seconds"].keys() - {"ingest"}
    assert found["least_bytes"]["prepare"] > 18 * found["partials"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grow", "ratios"),
    [
        ("rows", {"rows": 2, "sweeps": 1}),
        ("unique", {"rows": 1, "sweeps": 1}),
        ("sweeps", {"rows": 2, "sweeps": 2}),
    ],
)
def test_bench_sets_a_larger_job_beside_the_preset(grow, ratios):
    arguments = ("bench", "growth", *SMALL_SWEEP, "--times", 2, "--repeats", 1, "--device=cpu")
    cases = json.loads(printed_by(*arguments, "--grow", grow, "--sweeps", 2, "--json"))
    small, large = cases["1 ×"], cases["2 ×"]
    assert {name: large[name] / small[name] for name in ratios} == pytest.approx(ratios, rel=0.1)
    assert large["unique"] > (1.4 if grow == "unique" else 1) * small["unique"]
    assert small["peak_bytes"]["host memory"] > 20 * small["rows"]
    assert growth_text(cases).count("total") == 1


def test_bench_measures_the_memory_of_a_job_and_not_its_own(partials):
    ballast = np.ones(2**26)
    (found,) = json.loads(
        command("bench", "whole", partials, "--repeats", 1, "--json", "--device=cpu")
    )
    assert 50e6 < found["peak_bytes"] < ballast.nbytes
    assert found["stages"].keys() >= {"ingest", "write"}
    assert found["dials"] is None


def test_doctor_tries_the_device(device):
    printed = command("doctor")
    assert re.search(rf"^ok +{device.name}: .*compiles and runs kernels$", printed, re.MULTILINE)
    assert "FAIL" not in printed
