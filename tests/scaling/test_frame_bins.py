import numpy as np
import pytest

from tests.helpers import clean, merge, mtz_columns, read_unmerged

SHORT = {"d_min": 3.2, "anomalous": 0.0}


def test_a_bin_has_the_r_meas_of_its_fulls_and_ends_with_its_sweep(tmp_path):
    thin, thick = (
        clean(frames=600, oscillation=0.1, **SHORT),
        clean(frames=40, oscillation=2.0, **SHORT),
    )
    result = merge([thin.summed_fulls(), thick.summed_fulls()], tmp_path)
    frames, mtz = result._plotted.frames, read_unmerged(result)
    sizes = np.bincount(frames.bin)[frames.bin]
    assert sizes[:600].min() > 4 and np.ptp(sizes[:600]) <= 1 and (sizes[600:] == 1).all()
    assert frames.bin_correlation[600:] == pytest.approx(frames.correlation[600:])
    assert np.isnan(frames.correlation[:600]).mean() > 0.9
    assert frames.bin_correlation[:600].min() > 0.9

    fulls = mtz_columns(mtz)
    _, unique, counts = np.unique(
        mtz.make_miller_array(), axis=0, return_inverse=True, return_counts=True
    )
    intensity, weight, n = fulls["I"].astype(float), fulls["SIGI"] ** -2.0, counts[unique]
    mean = (np.bincount(unique, weight * intensity) / np.bincount(unique, weight))[unique]
    frame = np.searchsorted([batch.number for batch in mtz.batches], fulls["BATCH"])
    deviation = np.sqrt(n / np.maximum(n - 1, 1)) * abs(intensity - mean)
    above, below = (np.bincount(frames.bin[frame], (n > 1) * x) for x in (deviation, intensity))
    assert frames.bin_r_meas == pytest.approx((above / below)[frames.bin], rel=1e-3)
