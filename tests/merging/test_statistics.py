"""The summary and the merged values, recomputed from unmerged.mtz."""

from itertools import product

import gemmi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge import Reflections, Sweep
from jfmerge.merging.merge import compare_block, join_tables
from jfmerge.merging.scaled_fulls import scaled_fulls
from jfmerge.merging.statistics import merging_statistics
from tests.helpers import TRICLINIC, merge, mtz_columns, positions, read_unmerged
from tests.merging import blocks
from tests.simulation.sweeps import small

SIMULATED = {
    "tetragonal": {"anomalous": 0.05, "zingers": 0.002},
    "incomplete": {"frames": 50},
    "triclinic": TRICLINIC | {"photons": 30.0},
}
REAL = ["hypf.mtz", "hse11_XDS_ASCII.HKL.gz"]


@pytest.fixture(scope="module")
def results():
    """By input and device, so that each job runs once."""
    return {}


@pytest.fixture(params=[*SIMULATED, *REAL])
def result(request, device, results, tmp_path):
    name = request.param
    if (name, device) not in results:
        if name in REAL:
            given = request.getfixturevalue("data") / "reflections" / name
        else:
            given = small(**SIMULATED[name]).reflections
        results[name, device] = merge(given, tmp_path, device)
    return results[name, device]


def gemmi_statistics(mtz, kind=gemmi.DataType.Mean):
    intensities = gemmi.Intensities()
    intensities.import_mtz(mtz, gemmi.DataType.Unmerged)
    intensities.prepare_for_merging(kind)
    return intensities.calculate_merging_stats(None, use_weights="X")[0]


def ranges(result):
    """The overall figures and each shell's, with their part of unmerged.mtz."""
    mtz = read_unmerged(result)
    d = mtz.cell.calculate_d_array(mtz.make_miller_array())
    for shell in [result.summary["overall"], *result.summary["shells"]]:
        yield shell, mtz.filtered((d >= shell["d_min"]) & (d < shell["d_max"]))


def test_the_pairs_behind_the_correlations_are_counted(result):
    for shell, mtz in ranges(result):
        hkl, is_plus = mtz.make_miller_array(), mtz_columns(mtz)["M/ISYM"] % 2
        unique, row = np.unique(hkl, axis=0, return_inverse=True)
        plus, minus = (np.bincount(row, mate) for mate in (is_plus, 1 - is_plus))
        acentric = ~mtz.spacegroup.operations().centric_flag_array(unique)
        assert shell["cc_half_pairs"] == (plus + minus > 1).sum()
        assert shell["cc_anom_pairs"] == (acentric & (plus > 1) & (minus > 1)).sum()
        twice = np.where(acentric, np.maximum(plus, minus), plus + minus) > 1
        assert shell["r_meas_anom_pairs"] == twice.sum()


def test_gemmi_reproduces_the_counts_and_r_factors(result):
    for shell, mtz in ranges(result):
        found = gemmi_statistics(mtz)
        assert (shell["observations"], shell["unique"]) == (found.all_refl, found.unique_refl)
        assert shell["multiplicity"] == pytest.approx(found.all_refl / found.unique_refl)
        for name in ("r_merge", "r_meas", "r_pim"):
            assert shell[name] == pytest.approx(getattr(found, name)(), rel=1e-5), name
        mates_apart = gemmi_statistics(mtz, gemmi.DataType.Anomalous).r_meas()
        if np.isfinite(mates_apart):
            assert shell["r_meas_anom"] == pytest.approx(mates_apart, rel=1e-5)
        else:
            assert shell["r_meas_anom"] is None


def test_completeness_is_against_gemmi_s_possible_reflections(result):
    for shell, mtz in ranges(result):
        d = mtz.cell.calculate_d_array(
            gemmi.make_miller_array(mtz.cell, mtz.spacegroup, 0.99 * shell["d_min"])
        )
        possible = np.count_nonzero((d >= shell["d_min"]) & (d < shell["d_max"]))
        assert shell["completeness"] == pytest.approx(shell["unique"] / possible)


def test_cc_half_is_near_gemmi_s(result):
    overall, theirs = result.summary["overall"], gemmi_statistics(read_unmerged(result)).cc_half()
    assert overall["cc_half"] == pytest.approx(theirs, abs=0.005)


def test_merged_values_are_inverse_variance_means_of_the_fulls(result):
    mtz, merged = read_unmerged(result), result.merged
    fulls = mtz_columns(mtz)
    unique = positions(mtz.make_miller_array(), merged.hkl)
    centric = mtz.spacegroup.operations().centric_flag_array(mtz.make_miller_array())
    plus = fulls["M/ISYM"] % 2 == 1
    assert_array_equal(merged.observations, np.bincount(unique))
    for chosen, intensity, sigma in (
        (True, merged.intensity, merged.sigma),
        (plus | centric, merged.intensity_plus, merged.sigma_plus),
        (~plus | centric, merged.intensity_minus, merged.sigma_minus),
    ):
        weight = chosen / fulls["SIGI"] ** 2
        total = np.bincount(unique, weight)
        total[total == 0] = np.nan
        assert_allclose(sigma, total**-0.5, rtol=1e-5)
        mean = np.bincount(unique, weight * fulls["I"]) / total
        assert_allclose(intensity / sigma, mean / sigma, atol=1e-4)
    i_over_sigma = np.mean(merged.intensity / merged.sigma)
    assert result.summary["overall"]["i_over_sigma"] == pytest.approx(i_over_sigma)


def test_scaled_fulls_come_in_the_order_of_the_file(device):
    block, _ = blocks.block_of(device, blocks.measured(4, 1.0, 0.02))
    fulls = scaled_fulls(blocks.weighted(block, blocks.noise_model(1.0, 0.02)))
    assert len(fulls.frame) > 3900
    assert_array_equal(np.lexsort((fulls.frame, *fulls.hkl.T[::-1])), np.arange(len(fulls.frame)))


def test_anomalous_slopes_are_those_between_the_quartiles(result):
    merged = result.merged
    deviates = merged.intensity_plus - merged.intensity_minus
    deviates /= np.hypot(merged.sigma_plus, merged.sigma_minus)
    paired = np.isfinite(deviates) & ~merged.centric
    for shell in [result.summary["overall"], *result.summary["shells"]]:
        own = np.sort(deviates[paired & (merged.d >= shell["d_min"]) & (merged.d < shell["d_max"])])
        quarter = len(own) // 4
        slope = (own[-1 - quarter] - own[quarter]) / 1.349 if len(own) >= 10 else None
        assert shell["anomalous_slope"] == pytest.approx(slope, rel=1e-5)


def test_half_sets_are_balanced(device):
    """M + 3e and three times M − e give halves of M + e and M − e only if split two and two."""
    rng, e = np.random.default_rng(0), 20.0
    unique = np.array(list(product(range(1, 19), repeat=3)))
    hkl = (unique[:, None] * [[1, 1, 1], [-1, 1, -1], [-1, -1, -1], [1, -1, 1]]).reshape(-1, 3)
    mean = rng.uniform(200, 400, len(unique))
    errors = rng.permuted(np.tile([3 * e, -e, -e, -e], (len(unique), 1)), axis=1)
    sweep = Sweep(cell=(40, 50, 60, 90, 100, 90), space_group="P 1 2 1", wavelength=1.0, frames=1)
    reflections = Reflections(
        sweep,
        **dict(zip("hkl", hkl.T, strict=True)),
        frame=np.zeros(len(hkl)),
        intensity=(mean[:, None] + errors).ravel(),
        sigma=np.full(len(hkl), 2 * e),
    )
    overall = merge(reflections, device=device, corrections="none").summary["overall"]
    assert overall["observations"] == len(hkl)
    assert overall["cc_half"] == pytest.approx((mean.var() - e**2) / (mean.var() + e**2), abs=1e-3)


def test_r_factors_and_cc_half_follow_their_formulas(device):
    a, b, n = 50.0, 0.2, 4
    block, intensity = blocks.block_of(device, blocks.measured(n, a, b))
    lenient = blocks.noise_model(a, b)._replace(outlier_sigmas=1000.0)
    table = join_tables([compare_block(blocks.weighted(block, lenient))], blocks.CRYSTAL)
    found = merging_statistics(table).overall

    mean, _ = blocks.weighted_mean(intensity, a, b)
    r_merge = np.abs(intensity - mean).sum() / intensity.sum()
    assert found.r_merge == pytest.approx(r_merge)
    assert found.r_meas == pytest.approx(r_merge * np.sqrt(n / (n - 1)))
    assert found.r_pim == pytest.approx(r_merge * np.sqrt(1 / (n - 1)))
    # The hash of the index says which half set gets the first full.
    first = (np.arange(n) + device.download(block.uniques.hash_code)[:, None]) % 2 == 0
    halves = [intensity[half].reshape(-1, n // 2).mean(axis=1) for half in (first, ~first)]
    cc_half = np.corrcoef(halves)[0, 1]
    assert found.cc_half == pytest.approx(cc_half)
    assert found.cc_star == pytest.approx(np.sqrt(2 * cc_half / (1 + cc_half)))
