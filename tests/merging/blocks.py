"""A block made straight from an array, for comparing the kernels with their formulas."""

from itertools import product

import numpy as np

from jfmerge.merging.means import compute_means
from jfmerge.merging.unique_reflections import Fulls, gather_uniques
from jfmerge.merging.weights import starting_model, wilson_cells
from jfmerge.symmetry.crystal import Crystal

CRYSTAL = Crystal("P 1", (40.0, 45.0, 50.0, 80.0, 85.0, 95.0))
V0, V1 = 100.0, 1.0
HKL = np.array(list(product(range(1, 11), repeat=3)))
TRUE = np.random.default_rng(0).exponential(2000, (len(HKL), 1))


def variance(mean, a, b):
    return a * (V0 + V1 * mean.clip(0)) + (b * mean.clip(0)) ** 2


def measured(repeats, a, b):
    """(reflections, repeats) intensities whose errors follow the error model."""
    return np.random.default_rng(1).normal(TRUE, variance(TRUE, a, b) ** 0.5, (len(HKL), repeats))


def block_of(device, intensity):
    """The block of these fulls in P1, all of them I(+), and their intensities in its order."""
    repeats = intensity.shape[1]
    fulls = device.download_record(device.empty_record(Fulls, intensity.size))
    given = dict(zip("hkl", HKL.repeat(repeats, axis=0).T, strict=True))
    given |= {"intensity": intensity.ravel(), "v0": V0, "v1": V1}
    given["frame"] = np.tile(np.arange(repeats), len(HKL))
    for name, column in fulls._asdict().items():
        column[:] = given.get(name, 0)
    symmetry = CRYSTAL.symmetry
    frames = np.arange(repeats, dtype=np.int32)
    block = gather_uniques([device.upload_record(fulls)], device.name, symmetry, frames)
    return block, device.download(block.fulls.intensity).reshape(-1, repeats).astype(float)


def noise_model(a, b):
    return starting_model(1.0, np.zeros(100), 6.0)._replace(a=a, b=b, outlier_b=b)


def weighted(block, noise):
    unscaled = block.device.upload(np.ones(len(block.unique), np.float32))
    return compute_means(block, wilson_cells(block, noise), unscaled, noise)


def weighted_mean(intensity, a, b):
    """(reflections, 1): the mean, and the variance of one full. Equal variances cancel in it."""
    mean = intensity.mean(axis=1, keepdims=True)
    return mean, variance(mean, a, b)
