import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import erf

from jfmerge.compute.kernel import mix_hash
from tests.kernels import Line, apply_functions, divide_and_hash, evaluate_line, exponents, moments


def normal(count, dtype=np.float32):
    return np.random.default_rng(count).normal(size=count).astype(dtype)


def line_on(device, x, offsets, items=None):
    out = device.zeros(len(x), np.float64)
    line = device.upload_record(Line(x, offsets, 1 / 3, -2))
    evaluate_line(device, len(x) if items is None else items, line, out)
    return device.download(out)


@pytest.mark.parametrize("count", [0, 1, 129, 100_003])
def test_every_item_is_computed_in_double_precision_with_numpy_s_rounding(device, count):
    x, offsets = normal(count), normal(count)[::-1]
    assert_array_equal(line_on(device, x, offsets), 1 / 3 * x.astype(float) - 2 + offsets)


def test_nothing_is_written_beyond_the_last_item(device):
    x = normal(200)
    assert_array_equal(np.flatnonzero(line_on(device, x, x, items=130)), np.arange(130))


def test_an_absent_column_gives_its_fallback(device):
    x = normal(10)
    assert_array_equal(line_on(device, x, x[:0]), 1 / 3 * x.astype(float) - 2 + 0.1)


def test_mathematical_functions_match_numpy(device):
    x, out = normal(1000, np.float64), device.empty(7000, np.float64)
    apply_functions(device, len(x), device.upload(x), out)
    size = np.abs(x)
    expected = [size**0.5, np.exp(x), np.log(size), erf(x), np.sin(x), np.cos(x)]
    expected.append(np.arctan2(x, -0.3))
    assert_allclose(device.download(out).reshape(-1, 7).T, expected, rtol=1e-14)


def test_the_binary_exponent_is_the_floor_of_the_logarithm(device):
    x = np.array([1, np.nextafter(1, 0), -8, 7.9, 1e-300, 1e300, 0, np.inf, np.nan])
    exponents(device, len(x), device.upload(x), out := device.empty(len(x), np.int64))
    assert device.download(out).tolist() == [0, -1, 3, 2, -997, 996, -1023, 1024, 1024]


def test_whole_numbers_divide_and_hash_as_in_python(device):
    x = [*range(-20, 20), 2**31 - 1, -(2**31)]
    out = device.empty(3 * len(x), np.int64)
    divide_and_hash(device, len(x), device.upload(np.array(x, np.int32)), out)
    expected = [[value // 7, value % 7, mix_hash(12345, value)] for value in x]
    assert device.download(out).reshape(-1, 3).tolist() == expected


@pytest.mark.parametrize(
    ("rows", "count"), [(0, 0), (0, 3), (1, 1), (50, 400), (5000, 7), (300_001, 2), (300_001, 5000)]
)
def test_sums_by_key_match_bincount_and_leave_out_negative_keys(device, rows, count):
    x = normal(rows) + np.float32(5)
    keys = np.random.default_rng(0).integers(-2, count, rows, np.int32)
    grouping = device.group_by(device.upload(keys), count)
    found = moments(grouping, device.upload(x))
    used = keys >= 0
    expected = [np.bincount(keys[used], x[used].astype(float) ** n, count) for n in range(3)]
    assert found.shape == (3, count)
    assert_allclose(found, expected, rtol=1e-12)
    assert_array_equal(moments(grouping, device.upload(x)), found)


def test_sums_are_zero_where_every_key_is_negative(device):
    grouping = device.group_by(device.upload(np.full(100, -1, np.int32)), 2)
    assert_array_equal(moments(grouping, device.upload(normal(100))), np.zeros((3, 2)))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int32),
        lambda x: x[::2],
        lambda x: x.reshape(2, -1),
        lambda x: x.tolist(),
    ],
    ids=["wider", "whole", "strided", "two dimensions", "list"],
)
def test_a_column_that_would_be_misread_is_refused_by_name(device, spoil):
    x = device.upload(normal(8))
    with pytest.raises(TypeError, match=r"evaluate_line: line\.offsets must be .* float32"):
        evaluate_line(device, 2, Line(x, spoil(x), 1.0, 0), device.empty(2, np.float64))


@pytest.mark.parametrize(
    ("rows", "count"), [(0, 0), (0, 3), (50, 400), (70_001, 1), (70_001, 9), (70_001, 90_000)]
)
def test_sums_over_segments_match_bincount_however_long_or_empty_they_are(device, rows, count):
    x = normal(rows) + np.float32(5)
    keys = np.sort((np.random.default_rng(0).random(rows) ** 4 * count).astype(np.int32))
    starts = np.searchsorted(keys, np.arange(count + 1)).astype(np.int32)
    found = moments(device.segments(device.upload(starts), rows), device.upload(x))
    expected = [np.bincount(keys, x.astype(float) ** n, count) for n in range(3)]
    assert_allclose(found, expected, rtol=1e-12)
