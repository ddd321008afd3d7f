"""Oddities of integrators' files, followed from the file to the merged data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.formats import handmade
from tests.helpers import merge, mtz_columns, positions, read_unmerged


def true_intensity(hkl):
    return np.random.default_rng(0).uniform(500, 5000, (16, 16, 16))[tuple(np.abs(hkl).T)]


def measured(frames, seed=0):
    spots = handmade.spots(frames=frames)
    noise = np.random.default_rng(seed).normal(0, spots.sigma)
    spots.intensity = true_intensity(spots.hkl) + noise
    return spots


def test_a_huge_intensity_with_negative_sigma_reaches_no_output(tmp_path):
    spots = measured(40)
    spots.intensity[5], spots.sigma[5] = 1e9, -10
    result = merge(handmade.write_xds_ascii(tmp_path / "XDS_ASCII.HKL", spots), tmp_path / "out")
    assert result.summary["dropped"] == {"rejected_by_integrator": 1}
    assert read_unmerged(result).nreflections == len(spots) - 1
    assert_allclose(result.merged.intensity, true_intensity(result.merged.hkl), atol=300)


def test_two_xscale_sets_on_the_same_frames_get_their_scales_and_their_own_batches(tmp_path):
    spots = measured(360)
    number = np.random.default_rng(1).integers(1, 3, len(spots))
    scale = np.where(number == 2, 3, 1)
    columns = {"IOBS": scale * spots.intensity, "SIGMA": scale * spots.sigma, "ISET": number}
    absent = dict.fromkeys(["DATA_RANGE", "UNIT_CELL_A-AXIS"])
    path = handmade.write_xds_ascii(tmp_path / "XSCALE.HKL", spots, 1, absent, RLP=None, **columns)
    result = merge(path, tmp_path / "out")
    one, three = (sweep["scale"] for sweep in result.summary["sweeps"])
    assert three / one == pytest.approx(3, rel=0.01)
    batches = [batch.number for batch in read_unmerged(result).batches]
    assert batches == [*range(1, 361), *range(1001, 1361)]


def test_a_centroid_just_before_frame_101_is_written_in_batch_101(tmp_path):
    spots = measured(20)
    early = spots.z.argmin()
    spots.z[early] = -0.3
    path = handmade.write_xds_ascii(tmp_path / "XDS_ASCII.HKL", spots, first=101)
    mtz = read_unmerged(merge(path, tmp_path / "out"))
    mtz.switch_to_original_hkl()
    assert [batch.number for batch in mtz.batches] == list(range(101, 121))
    assert mtz_columns(mtz)["BATCH"][positions([spots.hkl[early]], mtz.make_miller_array())] == 101


def test_strong_spots_without_a_profile_fit_are_merged_by_their_sums(tmp_path):
    spots = measured(40)
    strong = spots.intensity > 4000
    columns = handmade.dials_columns(spots) | {"lp": np.ones(len(spots))}
    columns["flags"][strong] = handmade.SUMMED
    columns["intensity.prf.value"][strong] = 0
    columns["intensity.prf.variance"][strong] = -1
    handmade.write_expt(tmp_path / "a.expt", handmade.dials_models(spots))
    result = merge(handmade.write_refl(tmp_path / "a.refl", columns))
    assert result.summary["dropped"] == {}
    assert_array_equal(np.unique(result.merged.hkl, axis=0), np.unique(np.abs(spots.hkl), axis=0))
    found, true = result.merged.intensity, true_intensity(result.merged.hkl)
    assert_allclose(found * true.sum() / found.sum(), true, atol=300)
