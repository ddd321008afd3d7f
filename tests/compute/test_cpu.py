"""The CPU's own ways with long arrays, against NumPy, and its pool of threads."""

import signal
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jfmerge.compute import cpu as cpu_module
from jfmerge.compute import cpu_arrays, cpu_pool, cpu_sort
from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import HeavyItemKernel
from jfmerge.records.arrays import I64
from tests.helpers import output_of
from tests.kernels import moments

ROWS = 100_003
WHOLE = [bool, np.uint8, np.int16, np.int32, np.int64]
TYPES = [*WHOLE, np.float32, np.float64, np.int8, np.uint32]


class One(NamedTuple):
    column: np.ndarray


def use_threads(monkeypatch, count):
    for module in (cpu_module, cpu_arrays, cpu_pool, cpu_sort):
        monkeypatch.setattr(module, "thread_count", lambda: count)


@pytest.fixture(params=[1, 7])
def cpu(request, monkeypatch):
    use_threads(monkeypatch, request.param)
    return get_device("cpu")


def values_of(dtype, low=-2):
    values = np.random.default_rng(0).integers(low, 3, ROWS).astype(dtype)
    # Half of the zeros of floats are negative.
    return values * np.resize([1.5, -1], ROWS).astype(dtype) if values.dtype.kind == "f" else values


@pytest.mark.parametrize("dtype", TYPES)
def test_flags_runs_and_extremes_match_numpy(cpu, dtype):
    mixed = values_of(dtype)
    for values in (mixed, mixed[::2], np.zeros_like(mixed), -np.ones(ROWS).astype(int), mixed[1:]):
        flagged = np.flatnonzero(values).astype(np.int32)
        assert_array_equal(cpu.where(values), flagged, strict=True)
        assert_array_equal(cpu.segment_starts(values), np.r_[flagged, len(values)])
        changes = np.flatnonzero(values[1:] != values[:-1]) + 1
        assert_array_equal(cpu.run_starts(values), np.r_[0, changes, len(values)])
        assert cpu.extremes(values) == (values.min(), values.max())


@pytest.mark.parametrize("dtype", WHOLE)
def test_prefix_sums_and_histograms_match_numpy(cpu, dtype):
    counts = values_of(dtype, low=0)
    assert_array_equal(cpu.cumsum(counts), np.r_[0, counts.cumsum()].astype(np.int32), strict=True)
    for cells in (0, 2, 70_000):
        expected = np.bincount(counts, minlength=cells)[:cells]
        assert_array_equal(cpu.histogram(counts, cells), expected, strict=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_rows_are_taken_joined_and_cleared_as_by_numpy(cpu, dtype):
    values = values_of(dtype)
    rows = np.random.default_rng(1).integers(-ROWS, ROWS, 50_000, np.int32)
    assert_array_equal(cpu.take(One(values), rows).column, values[rows], strict=True)
    for stray in (ROWS, -ROWS - 1):
        rows[-1] = stray
        with pytest.raises(IndexError):
            cpu.take(One(values), rows)
    pieces = values[:3], values, values[:0], values[::-1], values[1:]
    joined = cpu.join(list(map(One, pieces))).column
    assert_array_equal(joined, np.concatenate(pieces), strict=True)
    del joined
    assert_array_equal(cpu.zeros(3 * ROWS, dtype), np.zeros(3 * ROWS, dtype), strict=True)


@pytest.mark.parametrize("rows", [1024, ROWS])
@pytest.mark.parametrize("bits", [0, 1, 11, 12, 33, 47, 57, 58, 60, 62])
def test_sorted_and_distinct_keys_match_numpy(cpu, rows, bits):
    random = np.random.default_rng(bits)
    keys = random.choice(random.integers(0, 1 << bits, rows // 3), rows) + 12345
    assert_array_equal(cpu.sort_order(keys), np.argsort(keys, kind="stable"))
    for found, expected in zip(cpu.unique(keys), np.unique(keys, return_inverse=True), strict=True):
        assert_array_equal(found, expected)


@pytest.mark.parametrize("count", [1, 300, 5000, 80_000])
def test_the_number_of_threads_changes_no_bit_of_a_sum(monkeypatch, count):
    cpu, random, found = get_device("cpu"), np.random.default_rng(0), set()
    x, keys = random.random(ROWS, np.float32), random.integers(-1, count, ROWS, np.int32)
    starts = np.searchsorted(np.sort(keys), np.arange(count + 1))
    for threads in (1, 3, 16):
        use_threads(monkeypatch, threads)
        groupings = cpu.group_by(keys, count), cpu.segments(starts, ROWS)
        found.add(b"".join(moments(grouping, x).tobytes() for grouping in groupings))
    assert len(found) == 1


@HeavyItemKernel
def count_once(i: int, steps: I64, counts: I64) -> None:
    """A step of 0 raises an exception."""
    for _ in range(0, 1, steps[i]):
        counts[i] += 1


def test_threads_that_launch_at_once_each_get_every_item_once(cpu):
    def launch_often(items):
        steps, counts = np.ones(items, np.int64), np.zeros(items, np.int64)
        for done in range(1, 500):
            count_once(cpu, items, steps, counts)
            assert (counts == done).all()

    with ThreadPoolExecutor(4) as jobs:
        list(jobs.map(launch_often, [1, 2, 9, 1000]))


def test_a_kernel_that_fails_is_reported_and_the_next_one_runs(cpu):
    counts = np.zeros(20, np.int64)
    with pytest.raises(RuntimeError, match="count_once failed"):
        count_once(cpu, 20, np.arange(20) % 11, counts)
    counts[:] = 0
    count_once(cpu, 20, np.ones(20, np.int64), counts)
    assert (counts == 1).all()


def test_an_interrupt_leaves_no_launch_half_done(cpu):
    def interrupt(*_):
        raise KeyboardInterrupt

    steps, counts = np.ones(ROWS, np.int64), np.zeros(ROWS, np.int64)
    count_once(cpu, ROWS, steps, counts)
    usual = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                while True:
                    count_once(cpu, ROWS, steps, counts)
            assert counts.min() == counts.max()
    finally:
        signal.signal(signal.SIGVTALRM, usual)


FORK = """
import os, threading
import numpy as np
from jfmerge.compute.hardware import get_device

def count():
    return len(get_device("cpu").where(np.arange(100_000) % 2))

count()
if os.fork() == 0:
    print(count(), threading.active_count())
else:
    print(os.wait()[1], count())
"""


def test_a_forked_process_has_threads_of_its_own_and_both_exit():
    assert output_of("-c", FORK, JFMERGE_THREADS="3").split() == ["50000", "3", "0", "50000"]
