import json

import pytest

from jfmerge.bench.quality import (
    QUALITY_SWEEPS,
    against_truth,
    held_out_agreement,
    merge_rows,
    quality_text,
)
from jfmerge.formats.reflections.inputs import ReadOptions, group_inputs
from jfmerge.pipeline.ingest import read_into_memory
from jfmerge.scaling.options import FrameScaleOptions, ReductionOptions
from jfmerge.simulation.simulate import simulate
from jfmerge.simulation.truth import compare_with_truth
from tests.helpers import merge, printed_by
from tests.simulation.sweeps import small


def over_limit_and_pull_spread(simulation, device):
    """The limit is the R of a merge that is given every true correction."""

    def compare(reflections, options):
        merged = merge_rows([reflections], options, device.name).merged
        return compare_with_truth(simulation.truth, merged.hkl, merged.intensity, merged.sigma)

    unscaled = ReductionOptions(frame_scales=FrameScaleOptions(fit=False))
    ours = compare(simulation.reflections, ReductionOptions())
    return ours.r / compare(simulation.corrected(), unscaled).r, ours.error_over_sigma


@pytest.mark.parametrize("name", ["strong", "weak", "damaged", "low_symmetry", "anomalous"])
def test_merged_intensities_are_near_the_limit_and_their_sigmas_correct(name, device):
    over_limit, pull_spread = over_limit_and_pull_spread(simulate(QUALITY_SWEEPS[name]), device)
    assert 0.98 < over_limit <= 1.12
    assert 0.85 <= pull_spread <= 1.2


def test_the_benchmark_reports_the_same_measures(device):
    simulation = small(d_min=3.0, frames=180)
    found = against_truth(simulation, device.name, with_dials=False)
    expected = over_limit_and_pull_spread(simulation, device)
    assert (found["over_limit"], found["pull_spread"]) == expected
    assert f"{found['jfmerge']:.4f}" in quality_text([{"name": "small"} | found])


@pytest.mark.parametrize(
    ("name", "space_group", "unscaled"),
    [
        ("hypf.mtz", "H32", True),
        ("brap_peak.mtz", None, True),
        pytest.param("cysteine_4sweeps.refl", None, True, marks=pytest.mark.slow),
        pytest.param("c2_INTEGRATE.HKL.gz", None, True, marks=pytest.mark.slow),
        ("insulin_i23.mtz.gz", None, False),
        pytest.param("thaumatin.mtz.gz", None, False, marks=pytest.mark.slow),
        pytest.param("hse11_XDS_ASCII.HKL.gz", None, False, marks=pytest.mark.slow),
    ],
)
def test_corrections_improve_held_out_observations(data, name, space_group, unscaled):
    source = read_into_memory(group_inputs([data / "reflections" / name]), ReadOptions())
    found = held_out_agreement(source, ReductionOptions(space_group=space_group), "cpu")
    assert found.deviation_ratio <= 1
    if unscaled:
        assert found.r_corrected < found.r_frame_scales


def test_the_anomalous_signal_of_hypf_is_recovered_without_help(data, device):
    result = merge(data / "reflections" / "hypf.mtz", device=device, space_group="H32")
    assert result.summary["overall"]["cc_anom"] >= 0.81
    assert result.summary["frames"]["dropped"] == {"erratic_frame": ["74"]}


def test_the_command_reports_held_out_agreement(partials):
    (found,) = json.loads(printed_by("bench", "quality", partials, "--json"))
    assert found["name"] == partials.name
    assert 0 < found["r_corrected"] < found["r_frame_scales"]
