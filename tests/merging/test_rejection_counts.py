"""R_meas by frame and the map of outliers, against the rows that were spoiled and the file."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.merging.rejection_counts import RejectionMap, _reach_term, join_maps
from jfmerge.pipeline.result import read_result
from tests.helpers import altered, clean, merge, mtz_columns, positions, read_unmerged


@pytest.mark.parametrize("block_rows", [100_000, 5000])
def test_outliers_are_mapped_and_frames_get_their_r_meas(device, tmp_path, block_rows):
    fulls = clean(frames=90, oscillation=1.0).summed_fulls()
    rows = fulls.rows
    spoiled = (rows["x"] // 256 == 10) & (rows["y"] // 256 == 4)
    fulls = altered(fulls, intensity=rows["intensity"] + 1e5 * spoiled)
    result = merge(fulls, tmp_path, device, block_rows=block_rows)
    outcome = read_result(tmp_path, result.summary["job"])._plotted
    found, unmerged, merged = outcome.rejections, read_unmerged(result), result.merged
    columns = mtz_columns(unmerged)

    assert found.cell_pixels == 128
    assert found.outliers[8:10, 20:22].sum() == found.outliers.sum() > 0.9 * spoiled.sum()
    edges = [128 * np.arange(side + 1) for side in found.fulls.shape]
    kept = np.histogram2d(columns["YDET"], columns["XDET"], edges)[0]
    assert_array_equal(found.fulls - found.outliers, kept)

    unique = positions(unmerged.make_miller_array(), merged.hkl)
    n, frame = merged.observations[unique], columns["BATCH"].astype(int) - 1
    deviation = np.abs(columns["I"] - merged.intensity[unique]) * np.sqrt(n / np.maximum(n - 1, 1))
    r_meas = np.bincount(frame, deviation * (n > 1)) / np.bincount(frame, columns["I"] * (n > 1))
    assert_allclose(outcome.frames.r_meas, r_meas, rtol=1e-5)


def test_maps_with_cells_of_different_sizes_are_joined():
    fine, coarse = np.random.default_rng(0).integers(1, 9, (2, 48, 48))
    joined = join_maps([RejectionMap(16, fine, fine // 2), None, RejectionMap(64, coarse, coarse)])
    expected = coarse.copy()
    expected[:12, :12] += fine.reshape(12, 4, 12, 4).sum(axis=(1, 3))
    assert joined.cell_pixels == 64
    assert_array_equal(joined.fulls, expected)
    assert joined.outliers.sum() == (fine // 2).sum() + coarse.sum()


@pytest.mark.parametrize(
    ("pixel", "bits"), [(0, 0), (47, 0), (48, 1), (95, 1), (96, 2), (65535, 11)]
)
def test_the_farthest_full_alone_sets_the_width_of_the_cells(pixel, bits):
    for nearer in (0, 2**31):
        total = _reach_term(pixel) + nearer * _reach_term(pixel - 1)
        assert int(np.log2(total)) // 32 == bits
