"""The variance of a scaled full, and the inverse-variance weighted mean.

For a full that is multiplied by the factor f, of a reflection whose mean intensity is M:

  V(M) = f² v0 + f v1 M + (extra_error M)²      the counting variance
  σ′²  = a V(M) + (b M)²                        the error model; see error_model.py
  M    = Σ (I / σ′²) / Σ (1 / σ′²)

Variances are taken at the mean and not at the full's own intensity, which would bias the mean low.
All functions but `starting_model` and `wilson_cells` are called from kernels.
"""

from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.blocks import declares
from jfmerge.compute.device import Grouping
from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.rejection_codes import KEPT
from jfmerge.merging.unique_reflections import Fulls, UniqueBlock, UniqueReflections
from jfmerge.records.arrays import F32, F64, I32, U8
from jfmerge.symmetry.indices import Symmetry, cube_cell, reciprocal_vector, unpack_index

SHELLS = 32
DIRECTIONS = 27
PARITIES = 8


class NoiseModel(NamedTuple):
    """The error model, and the other limits on how far a full may lie from its equivalents."""

    a: float
    b: float
    outlier_b: float
    """The b of the outlier test. It is larger than `b` while that is not determined."""
    outlier_sigmas: float
    """The limit of the outlier test, in σ′."""
    shells_per_inverse_angstrom: float
    bijvoet: F64
    """(SHELLS,) the variance of true Bijvoet differences, divided by the intensity."""
    wilson_limit: F64
    """(SHELLS, DIRECTIONS, PARITIES) the largest believable acentric I / ε."""
    frame_error: F64
    """A further relative error of the fulls on each frame, or empty if none has any. It does not
    widen the outlier test.
    """


def starting_model(max_inverse_d2: float, frame_error: F64, outlier_sigmas: float) -> NoiseModel:
    """Returns a lenient model for the first pass, before any error has been fitted."""
    return NoiseModel(
        a=1.0,
        b=0.1,
        outlier_b=0.3,
        outlier_sigmas=outlier_sigmas,
        shells_per_inverse_angstrom=SHELLS / sqrt(max_inverse_d2),
        bijvoet=np.zeros(SHELLS),
        wilson_limit=np.full(SHELLS * DIRECTIONS * PARITIES, inf),
        frame_error=frame_error if frame_error.any() else np.zeros(0),
    )


def shell_of(uniques: UniqueReflections, u: int, model: NoiseModel) -> int:
    return min(int(sqrt(uniques.inverse_d2[u]) * model.shells_per_inverse_angstrom), SHELLS - 1)


def bijvoet_variance(uniques: UniqueReflections, u: int, model: NoiseModel, mean: float) -> float:
    """Returns the variance of the true I(+) − I(−) that is expected in this shell.

    A difference of intensities is proportional to F times one of amplitudes, so its variance grows
    as I.
    """
    if uniques.centric[u] != 0:
        return 0.0
    return model.bijvoet[shell_of(uniques, u, model)] * max(mean, 0.0)


class WilsonCells(NamedTuple):
    """The position of each unique reflection of a block in `NoiseModel.wilson_limit`.

    Reflections are binned by resolution, by direction to allow for anisotropy, and by the parity of
    the indices to allow for translational symmetry.
    """

    cell: I32
    grouping: Grouping


@declares(lambda block, _: len(block.uniques.key) * (4 + block.device.group_bytes))
def wilson_cells(block: UniqueBlock, model: NoiseModel) -> WilsonCells:
    """Returns the cells, which serve every model that has the shells of this one."""
    device, count = block.device, len(block.uniques.key)
    cell = device.empty(count, np.int32)
    _find_cells(device, count, block.uniques, block.symmetry, device.upload_record(model), cell)
    return WilsonCells(cell, device.group_by(cell, SHELLS * DIRECTIONS * PARITIES))


@ItemKernel
def _find_cells(
    u: int, uniques: UniqueReflections, symmetry: Symmetry, model: NoiseModel, cell: I32
) -> None:
    h, k, l = unpack_index(int(uniques.key[u]))
    x, y, z = reciprocal_vector(symmetry.reciprocal_axes, 0, h, k, l)
    direction = cube_cell(x, y, z, 3) % DIRECTIONS
    parity = 4 * (h & 1) + 2 * (k & 1) + (l & 1)
    cell[u] = (shell_of(uniques, u, model) * DIRECTIONS + direction) * PARITIES + parity


class Weights(NamedTuple):
    """One row per full: its scaled intensity, its variances and its rejection code."""

    factor: F32
    """The correction that multiplies it."""
    value: F32
    """Its intensity times `factor`."""
    counting_variance: F32
    """V(M), with the further error of its frame."""
    variance: F32
    """σ′²"""
    rejection: U8


def counting_variance(fulls: Fulls, weights: Weights, i: int, level: float) -> float:
    """Returns V(M) of full `i` at M = `level`."""
    factor = float(weights.factor[i])
    unrecorded = fulls.extra_error[i] * level
    return factor * (factor * fulls.v0[i] + fulls.v1[i] * level) + unrecorded * unrecorded


def set_variances(
    fulls: Fulls, weights: Weights, model: NoiseModel, first: int, stop: int, mean: float
) -> None:
    """Sets V(M) and σ′² of these fulls for a true intensity of `mean`."""
    level = max(mean, 0.0)
    systematic = model.b * level * model.b * level
    for i in range(first, stop):
        counting = counting_variance(fulls, weights, i, level)
        weights.counting_variance[i] = counting
        weights.variance[i] = model.a * counting + systematic
    # This is apart, so that the loop above is vectorised.
    for i in range(first, stop if model.frame_error.size > 0 else first):
        of_frame = model.frame_error[fulls.frame[i]] * level
        weights.counting_variance[i] = weights.counting_variance[i] + of_frame * of_frame / model.a
        weights.variance[i] = weights.variance[i] + of_frame * of_frame


def weighted_sums(weights: Weights, first: int, stop: int) -> tuple[float, float, int]:
    """Returns Σ w I, Σ w and the number of the fulls that are not rejected, with w = 1 / σ′²."""
    top = 0.0
    bottom = 0.0
    count = 0
    for i in range(first, stop):
        if weights.rejection[i] == KEPT:
            weight = 1.0 / float(weights.variance[i])
            top += weight * weights.value[i]
            bottom += weight
            count += 1
    return top, bottom, count


def quotient(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0.0 else 0.0
