import numpy as np
import pytest
from scipy.stats import chi2

from jfmerge.compute.blocks import LocalBlocks
from jfmerge.merging.error_model import converged_noise
from tests.helpers import (
    TRICLINIC,
    against_truth,
    altered,
    clean,
    merge,
    positions,
    warning_codes,
)
from tests.merging import blocks

MULTIPLICITIES = {2: TRICLINIC, 4: TRICLINIC | {"frames": 720}, 20: {"frames": 540}}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("multiplicity", MULTIPLICITIES)
def test_isa_and_the_merged_sigmas_are_within_10_percent_of_the_truth(device, multiplicity, seed):
    changes = MULTIPLICITIES[multiplicity] | {"event_error": (0.03, 0.05, 0.02)[seed]}
    simulation = clean(seed=seed, structure_seed=seed, photons=3000.0, **changes)
    result = merge(simulation.reflections, device=device)
    assert result.summary["overall"]["multiplicity"] == pytest.approx(multiplicity, rel=0.1)
    assert result.summary["error_model"]["isa"] == pytest.approx(simulation.truth.isa, rel=0.1)
    assert against_truth(simulation, result).error_over_sigma == pytest.approx(1, abs=0.1)


def test_understated_sigmas_are_raised():
    simulation = clean()
    fulls = simulation.summed_fulls()
    result = merge(altered(fulls, sigma=fulls.rows["sigma"] / 2, background_variance=None))
    model = result.summary["error_model"]
    assert model["a"] == pytest.approx(4, rel=0.1)
    assert model["isa"] == pytest.approx(simulation.truth.isa, rel=0.1)


def test_weak_data_leave_isa_undetermined():
    result = merge(clean(photons=2.0).reflections)
    assert result.summary["error_model"]["isa"] is None
    assert "isa_undetermined" in warning_codes(result)


@pytest.mark.parametrize("anomalous", [0.05, 0.1])
def test_bijvoet_differences_are_neither_error_nor_outliers_and_survive(device, anomalous):
    simulation = clean(anomalous=anomalous)
    plain, result = (merge(each.reflections, device=device) for each in (clean(), simulation))
    isa = result.summary["error_model"]["isa"]
    assert isa == pytest.approx(plain.summary["error_model"]["isa"], rel=0.05)
    rejected = [each.summary["fulls"]["rejected"].get("outlier", 0) for each in (plain, result)]
    assert abs(rejected[1] - rejected[0]) <= 2e-4 * plain.summary["overall"]["observations"]

    merged, truth = result.merged, simulation.truth
    fit = against_truth(simulation, result)
    found = merged.intensity_plus - merged.intensity_minus
    found /= fit.scale * np.exp(-fit.b / (2 * merged.d**2))
    true = (truth.intensity_plus - truth.intensity_minus)[positions(merged.hkl, truth.hkl)]
    paired = np.isfinite(found)
    assert found[paired] @ true[paired] / (true[paired] @ true[paired]) == pytest.approx(
        1, abs=0.05
    )
    assert result.summary["overall"]["cc_anom"] > 0.6
    assert abs(plain.summary["overall"]["cc_anom"]) < 0.2


def test_the_error_model_follows_its_formula(device):
    """With the fitted a and b, deviations have the median of χ² at every strength."""
    repeats = 12
    block, intensity = blocks.block_of(device, blocks.measured(repeats, a=1.5, b=0.04))
    _, errors = converged_noise(
        lambda noise: LocalBlocks([blocks.weighted(block, noise)]), blocks.noise_model(1.0, 0.1)
    )

    mean, variance = blocks.weighted_mean(intensity, errors.a, errors.b)
    deviation = (intensity - mean) ** 2 / (variance * (1 - 1 / repeats))
    for third in np.array_split(np.argsort(mean[:, 0]), 3):
        assert np.median(deviation[third]) == pytest.approx(chi2.median(1), rel=0.05)
    assert (errors.a, errors.b) == pytest.approx((1.5, 0.04), rel=0.1)
