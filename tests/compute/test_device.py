import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.kernels import IndexFacts


@pytest.mark.parametrize("count", [0, 5, 1_300_001])
def test_arrays_are_unchanged_by_a_copy_to_the_device(device, count):
    given = np.arange(4 * count, dtype=np.int32).reshape(-1, 4)[:, ::2]
    given.flags.writeable = False
    assert_array_equal(device.download(device.upload(given)), given.ravel(), strict=True)


def test_columns_given_in_pieces_arrive_joined(device):
    columns = [np.arange(2_500_003, dtype=np.int32), np.arange(7, dtype=np.int16), np.zeros(0)]
    pieces = [np.split(column, [3, 3, 1_200_000, 2_500_000]) for column in columns]
    for arrived, column in zip(device.upload_columns(pieces), columns, strict=True):
        assert_array_equal(device.download(arrived), column, strict=True)


@pytest.mark.parametrize("count", [0, 1, 70_000])
@pytest.mark.parametrize("bits", [0, 39, 40, 56])
def test_the_sort_is_stable_for_keys_of_any_size(device, count, bits):
    keys = np.random.default_rng(0).integers(0, 128, count) << bits
    order = device.download(device.sort_order(device.upload(keys.copy())))
    assert_array_equal(order, np.argsort(keys, kind="stable").astype(np.int32), strict=True)


@pytest.mark.parametrize("count", [0, 1000])
def test_distinct_keys_runs_and_histograms_match_numpy(device, count):
    keys = np.random.default_rng(0).integers(0, 50, count)
    expected, counts = np.unique(keys, return_counts=True)
    distinct, position = map(device.download, device.unique(device.upload(keys)))
    assert_array_equal(distinct, expected)
    assert_array_equal(distinct[position], keys)
    starts = device.download(device.run_starts(device.upload(np.sort(keys))))
    assert_array_equal(starts, [0, *np.cumsum(counts)])
    histogram = device.histogram(device.upload(keys), 30)
    assert_array_equal(histogram, np.bincount(keys[keys < 30], minlength=30))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.int64, np.float32, float])
def test_flags_runs_and_extremes_of_every_type(device, dtype):
    for count in (1, 255, 257, 600_001):
        values = np.random.default_rng(count).integers(-2, 3, count).astype(dtype)
        if values.dtype.kind == "f":
            values[::2] *= -1
        on_device, flagged = device.upload(values), np.flatnonzero(values)
        assert_array_equal(device.download(device.where(on_device)), flagged)
        assert_array_equal(device.download(device.segment_starts(on_device)), np.r_[flagged, count])
        changes = np.flatnonzero(values[1:] != values[:-1]) + 1
        assert_array_equal(device.download(device.run_starts(on_device)), np.r_[0, changes, count])
        assert device.extremes(on_device) == (values.min(), values.max())


def test_records_keep_their_column_types_when_joined_and_taken_from(device):
    record = device.empty_record(IndexFacts, 4)
    for column in record:
        column[:] = device.upload(np.arange(4).astype(column.dtype))
    rows = device.upload(np.array([7, 0, 5], np.int32))
    found = device.download_record(device.take(device.join([record, record]), rows))
    assert [column.tolist() for column in found] == [[3, 0, 1]] * len(found)
    types = (found.key.dtype, found.isym.dtype, found.inverse_d2.dtype)
    assert types == (np.int64, np.uint8, np.float64)


@pytest.mark.parametrize("reach", [1, 40, 10_000])
def test_earlier_rows_with_the_same_key(device, reach):
    keys, last = np.random.default_rng(0).integers(0, 50, 5000, np.int32), {}
    expected = []
    for row, key in enumerate(keys.tolist()):
        expected.append(last[key] if row - last.get(key, -np.inf) <= reach else -1)
        last[key] = row
    assert (
        device.download(device.earlier_equal(device.upload(keys), 50, reach)).tolist() == expected
    )


@pytest.mark.parametrize("columns", [7, 64, 150])
def test_grams_of_runs_of_rows(device, columns):
    matrix = np.random.default_rng(0).normal(size=(90, columns))
    starts = np.array([5, 6, 6, 40, 95])
    expected = [run.T @ run for run in np.split(matrix, starts[1:-1] - 5)]
    found = device.download(device.grams(device.upload(matrix), columns, device.upload(starts)))
    assert np.allclose(found.reshape(-1, columns, columns), expected, rtol=1e-12, atol=1e-12)
