"""Structure factors of a body at many poses, and their likelihood beside what is already placed.

A pose is twelve numbers: the rotation from the body's axes by rows, then its centre in Å.
"""

from math import pi, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.mr.likelihood import BESSEL_END, BESSEL_STEPS
from jfmerge.mr.transform import Transform, interpolate
from jfmerge.records.arrays import C128, F32, F64

POSE = 12
_MATES_PER_SLICE = 128
# Items in one launch, which bounds their partial sums.
MOST_SLICES = 1 << 19
TERM_COLUMNS = 6


class Mates(NamedTuple):
    """Each reflection under each rotation of the space group."""

    s: F32
    """Cartesian, 1/Å."""
    factor: F32
    """Real and imaginary: the phase of the operator's translation, and of any repeats."""
    operators: int
    reflections: int


class Terms(NamedTuple):
    """What turns a body's E into the likelihood."""

    columns: F32
    """Per reflection: its weight, the placed part (two), a, b, and where its Bessel rows begin."""
    bessel: F64
    constant: float


def poses_of(rotations: F64, centres: F64) -> F64:
    return np.concatenate([rotations.reshape(-1, 9), centres.reshape(-1, 3)], axis=1)


def rotations_of(poses: F64) -> F64:
    return poses[:, :9].reshape(-1, 3, 3)


def phase_factor(turns: float) -> tuple[float, float]:
    """For kernels: cos and sin to 1e-6, several times as fast as the library's."""
    x = (turns - (float(int(turns + 4096.5)) - 4096.0)) * (pi / 2)
    xx = x * x
    sin = x * (1 + xx * (-1 / 6 + xx * (1 / 120 - xx * (1 / 5040))))
    cos = 1 + xx * (-0.5 + xx * (1 / 24 + xx * (-1 / 720 + xx * (1 / 40320))))
    twice_cos, twice_sin = cos * cos - sin * sin, 2 * sin * cos
    return twice_cos * twice_cos - twice_sin * twice_sin, 2 * twice_sin * twice_cos


def _locate(
    mates: Mates, m: int, poses: F64, at: int
) -> tuple[float, float, float, float, float, float, float, float]:
    """s, the same on the body's axes, and the phase factor of its place."""
    x = float(mates.s[3 * m])
    y = float(mates.s[3 * m + 1])
    z = float(mates.s[3 * m + 2])
    cos, sin = phase_factor(x * poses[at + 9] + y * poses[at + 10] + z * poses[at + 11])
    re, im = float(mates.factor[2 * m]), float(mates.factor[2 * m + 1])
    return (
        x,
        y,
        z,
        x * poses[at] + y * poses[at + 3] + z * poses[at + 6],
        x * poses[at + 1] + y * poses[at + 4] + z * poses[at + 7],
        x * poses[at + 2] + y * poses[at + 5] + z * poses[at + 8],
        cos * re - sin * im,
        cos * im + sin * re,
    )


def one_mate(
    transform: Transform, mates: Mates, m: int, poses: F64, at: int
) -> tuple[float, float]:
    """For kernels: what one symmetry copy of the body adds."""
    _x, _y, _z, qx, qy, qz, cos, sin = _locate(mates, m, poses, at)
    re, im, _a, _b, _c, _d, _e, _f = interpolate(transform, qx, qy, qz)
    return re * cos - im * sin, re * sin + im * cos


def _all_mates(
    transform: Transform, mates: Mates, h: int, poses: F64, at: int
) -> tuple[float, float]:
    total_re, total_im = 0.0, 0.0
    for m in range(h * mates.operators, (h + 1) * mates.operators):
        re, im = one_mate(transform, mates, m, poses, at)
        total_re += re
        total_im += im
    return total_re, total_im


def _gain(terms: Terms, h: int, re: float, im: float) -> tuple[float, float, float]:
    """Of one reflection, with its derivatives by the two parts of the body's E."""
    at = TERM_COLUMNS * h
    weight, a, b = (
        float(terms.columns[at]),
        float(terms.columns[at + 3]),
        float(terms.columns[at + 4]),
    )
    total_re = weight * re + float(terms.columns[at + 1])
    total_im = weight * im + float(terms.columns[at + 2])
    square = total_re * total_re + total_im * total_im + 1e-24
    size = sqrt(square)
    position = min(b * size, float(BESSEL_END)) * BESSEL_STEPS
    row = int(position)
    entry = 2 * (row + int(terms.columns[at + 5]))
    low = float(terms.bessel[entry + 1])
    merit = low + (position - row) * (terms.bessel[entry + 3] - low)
    phi = terms.bessel[entry] + (b * size - row / BESSEL_STEPS) * (low + merit) / 2
    slope = weight * (merit * b / size - 2 * a)
    return phi - a * square, slope * total_re, slope * total_im


@ItemKernel
def _sum_mates(i: int, transform: Transform, mates: Mates, poses: F64, out: F64) -> None:
    at = POSE * (i // mates.reflections)
    re, im = _all_mates(transform, mates, i % mates.reflections, poses, at)
    out[2 * i] = re
    out[2 * i + 1] = im


@LongItemKernel
def _gain_of_slice(
    i: int, transform: Transform, mates: Mates, terms: Terms, poses: F64, slices: int, out: F64
) -> None:
    at, part = POSE * (i // slices), i % slices
    total = 0.0
    for h in range(mates.reflections * part // slices, mates.reflections * (part + 1) // slices):
        re, im = _all_mates(transform, mates, h, poses, at)
        gain, _by_re, _by_im = _gain(terms, h, re, im)
        total += gain
    out[i] = total


@LongItemKernel
def _gradient_of_slice(
    i: int, transform: Transform, mates: Mates, terms: Terms, poses: F64, slices: int, out: F64
) -> None:
    at, part = POSE * (i // slices), i % slices
    total, turn_x, turn_y, turn_z, move_x, move_y, move_z = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    for h in range(mates.reflections * part // slices, mates.reflections * (part + 1) // slices):
        whole_re, whole_im = _all_mates(transform, mates, h, poses, at)
        gain, by_re, by_im = _gain(terms, h, whole_re, whole_im)
        total += gain
        for m in range(h * mates.operators, (h + 1) * mates.operators):
            x, y, z, qx, qy, qz, cos, sin = _locate(mates, m, poses, at)
            re, im, re_x, im_x, re_y, im_y, re_z, im_z = interpolate(transform, qx, qy, qz)
            # The derivatives by the two parts of the transform itself.
            u, v = by_re * cos + by_im * sin, by_im * cos - by_re * sin
            gx, gy, gz = u * re_x + v * im_x, u * re_y + v * im_y, u * re_z + v * im_z
            turn_x += gy * qz - gz * qy
            turn_y += gz * qx - gx * qz
            turn_z += gx * qy - gy * qx
            by_turns = 2 * pi * (v * re - u * im)
            move_x += by_turns * x
            move_y += by_turns * y
            move_z += by_turns * z
    out[7 * i] = total
    out[7 * i + 1] = turn_x
    out[7 * i + 2] = turn_y
    out[7 * i + 3] = turn_z
    out[7 * i + 4] = move_x
    out[7 * i + 5] = move_y
    out[7 * i + 6] = move_z


def structure_factors(device: Device, transform: Transform, mates: Mates, poses: F64) -> C128:
    """(poses, reflections) sums over the symmetry copies, in host memory."""
    items = len(poses) * mates.reflections
    out = device.empty(2 * items, np.float64)
    _sum_mates(device, items, transform, mates, device.upload(poses), out)
    return device.download(out).view(np.complex128).reshape(len(poses), mates.reflections)


class Scorer(NamedTuple):
    """The likelihood of one more body."""

    device: Device
    transform: Transform
    mates: Mates
    terms: Terms

    def llg(self, poses: F64) -> F64:
        return self._sums(poses, 1)[:, 0]

    def with_gradient(self, poses: F64) -> tuple[F64, F64]:
        """By a turn about the body's own axes, in radians, and by a move in Å."""
        sums = self._sums(poses, 7)
        return sums[:, 0], sums[:, 1:]

    def _sums(self, poses: F64, width: int) -> F64:
        device, kernel = self.device, _gain_of_slice if width == 1 else _gradient_of_slice
        slices = slice_count(self.mates.reflections, self.mates.operators)
        sums, most = np.empty((len(poses), width)), max(MOST_SLICES // (slices * width), 1)
        for start in range(0, len(poses), most):
            some = poses[start : start + most]
            out = device.empty(len(some) * slices * width, np.float64)
            arguments = self.transform, self.mates, self.terms, device.upload(some), slices, out
            kernel(device, len(some) * slices, *arguments)
            sums[start : start + most] = device.download(out.reshape(-1, slices, width).sum(axis=1))
        sums[:, 0] += self.terms.constant
        return sums


def slice_count(reflections: int, operators: int) -> int:
    return min(-(-reflections * operators // _MATES_PER_SLICE), reflections)
