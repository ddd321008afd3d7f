import time

import numpy as np
import psutil
import pytest

from jfmerge.compute import host_pool
from jfmerge.compute.host_pool import HostPool

MIB = 1 << 20


def test_memory_is_used_again_only_once_the_last_view_has_died():
    pool = HostPool()
    array = pool.empty(MIB, np.int32)
    address, view = array.ctypes.data, array.reshape(2, -1)[1:].view(np.uint8)[0, 5:].data
    del array
    assert not np.shares_memory(pool.empty(MIB, np.int32), view)
    del view
    assert pool.empty(MIB, np.int32).ctypes.data == address


def test_arrays_keep_their_values_while_others_come_and_go(monkeypatch):
    monkeypatch.setattr(host_pool, "_REGION_BYTES", 16 * MIB)
    monkeypatch.setattr(host_pool, "_SPARE_BYTES", 0)
    pool, random, alive = HostPool(), np.random.default_rng(0), {}
    for mark in range(1, 200):
        alive[mark] = pool.empty(int(2 ** random.uniform(16, 24.2)), np.uint8)
        alive[mark][:] = mark
        if len(alive) > 8:
            leaving = random.choice(list(alive))
            assert (alive.pop(leaving) == leaving).all()
        if mark % 40 == 0:
            pool.release()
    alive.clear()
    pool.release()
    assert pool.cached() == 0


def test_gaps_that_are_too_narrow_go_back_to_the_system():
    pool, process = HostPool(), psutil.Process()
    arrays = [pool.empty(12 * MIB, np.uint8) for _ in range(12)]
    del arrays[::2]
    assert pool.cached() == 72 * MIB
    arrays.append(pool.empty(72 * MIB, np.uint8))
    assert pool.cached() == 16 * MIB
    arrays[-1][:] = 1
    before = process.memory_info().rss
    arrays.pop()
    pool.release(keep_a_few=True)
    assert pool.cached() == 16 * MIB
    pool.release()
    assert pool.cached() == 0
    assert before - process.memory_info().rss > 64 * MIB


def test_an_array_that_cannot_be_had_raises_a_memory_error():
    with pytest.raises(MemoryError):
        HostPool().empty(1 << 60, np.uint8)


def test_pages_that_were_touched_ahead_serve_the_next_array():
    pool = HostPool()
    with pool.touching(40 * MIB):
        while sum(region.used() for region in pool._regions) < 32 * MIB:
            time.sleep(0.001)
    assert pool.cached() == 32 * MIB
    array = pool.empty(20 * MIB, np.uint8)
    assert pool.cached() == 32 * MIB - array.nbytes
