"""Sorting and direct reads give what the usual calls of NumPy and h5py give."""

import os
from functools import partial

import h5py
import numpy as np
import pytest

from jfmerge.formats.hdf5 import Hdf5Column
from jfmerge.formats.reflections.rows import sorted_groups, sorting_order
from jfmerge.store import bulk_io as transfer


@pytest.mark.parametrize("bits", [2, 19, 40])
def test_rows_sort_as_by_lexsort_however_wide_their_keys(bits):
    keys = np.random.default_rng(bits).integers(-(2**bits), 2**bits, (3, 500)).repeat(2, axis=1)
    assert np.array_equal(sorting_order(*keys), np.lexsort(keys[::-1]))


def test_a_column_is_the_same_however_hdf5_keeps_it(tmp_path):
    values = np.arange(100, dtype=np.float32)
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["values"] = -values
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["plain"], file["swapped"], file["flags"] = values, values.astype(">f8"), values > 20
        file.create_dataset("packed", data=values, compression="gzip")
        file.create_dataset("unwritten", (100,), "f4", fillvalue=7)
        file["linked"] = h5py.ExternalLink("other.h5", "values")
    with h5py.File(tmp_path / "own.h5") as file:
        for name in file:
            assert np.array_equal(Hdf5Column(file[name], file)[10:30], file[name][10:30]), name
        assert Hdf5Column(file["plain"], file)._offset is not None


def test_transfers_go_on_where_the_system_cuts_them_short(tmp_path, monkeypatch):
    def three_bytes(call, descriptor, buffers, position):
        return call(descriptor, [buffers[0][:3]], position)

    for name in ("pwritev", "preadv"):
        monkeypatch.setattr(os, name, partial(three_bytes, getattr(os, name)))
    with (tmp_path / "file").open("w+b") as file:
        transfer.write_at(file.fileno(), [b"abcdefg", b"", b"hij"], 2)
        parts = [bytearray(4), bytearray(5)]
        assert transfer.read_at(file.fileno(), parts, 3)
        assert parts == [b"bcde", b"fghij"]
        assert not transfer.read_at(file.fileno(), parts, 4)


@pytest.mark.parametrize("swapped", [None, 5, (1 << 16) - 1])
def test_rows_in_order_or_nearly_so_are_sorted_and_grouped_across_slices(swapped):
    key = np.arange(140_000) // 2
    if swapped is not None:
        key[[swapped, swapped + 1]] = key[[swapped + 1, swapped]]
    order, is_first = sorted_groups(key)
    assert np.array_equal(order, np.argsort(key, kind="stable"))
    assert np.array_equal(np.flatnonzero(is_first), np.arange(0, len(key), 2))


def test_work_that_is_shared_out_may_nest_and_raises_the_first_error():
    def squares(count):
        return transfer.share_out(lambda n: n * n, range(count), 4)

    assert transfer.share_out(squares, range(200), 200) == [squares(n) for n in range(200)]
    with pytest.raises(ValueError, match="'first'"):
        transfer.share_out(int, ["1", "first", "second"], 3)
