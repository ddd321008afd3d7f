import gc

import numpy as np
import pytest

from jfmerge.compute.grids import analysis, keeping_plans, synthesis


def halves_of(device, maps):
    halves = np.fft.rfftn(maps, axes=(1, 2, 3), norm="forward").astype(np.complex64)
    return device.xp.asarray(halves)


@pytest.mark.parametrize("shape", [(6, 10, 9), (8, 1, 12), (1, 5, 4), (15, 4, 1)])
def test_a_synthesis_gives_back_the_maps(device, shape):
    maps = np.random.default_rng(0).normal(size=(3, *shape))
    found = device.download(synthesis(device, halves_of(device, maps), shape))
    np.testing.assert_allclose(found, maps, atol=1e-5)


def test_kept_plans_follow_the_shapes(device):
    shapes = [(6, 10, 9), (6, 10, 9), (6, 10, 8), (8, 1, 12), (1, 1, 6), (15, 4, 1), (6, 10, 9)]
    with keeping_plans():
        for seed, shape in enumerate(shapes):
            maps = np.random.default_rng(seed).normal(size=(1 + seed % 3 // 2, *shape))
            found = synthesis(device, halves_of(device, maps), shape)
            np.testing.assert_allclose(device.download(found), maps, atol=1e-5)
            halves = device.download(analysis(device, found[0], [slice(0, shape[0])]))
            np.testing.assert_allclose(halves, np.fft.rfftn(maps[0]), atol=1e-4)


def test_a_synthesis_keeps_no_memory_and_collects_no_garbage(gpu):
    # A prime size makes cuFFT ask for a work area.
    maps = np.ones((4, 8, 8, 1031))
    pool, plans = gpu.xp.get_default_memory_pool(), gpu.xp.fft.config.get_plan_cache()
    gc.collect()
    before = pool.used_bytes(), plans.get_size(), gc.get_stats()[-1]["collections"]
    synthesis(gpu, halves_of(gpu, maps), maps.shape[1:])
    assert (pool.used_bytes(), plans.get_size(), gc.get_stats()[-1]["collections"]) == before
