"""The structure factors of a rigid body, and the LLG that it brings, at many poses at once.

A pose is twelve numbers: the rotation from the body's principal axes, by rows, and then the
position of its centre in Å.
"""

from math import pi
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.mr.likelihood import LikelihoodTerms, gain_of
from jfmerge.mr.molecule import Transform, interpolate
from jfmerge.records.arrays import F32, F64, I64, U8

POSE = 12
GRADIENT_TERMS = 7
"""The LLG, and its derivatives by a rotation and by a translation."""
# One item of a kernel sums a slice. A GPU needs many items to hide the wait for each look-up.
_MATES_PER_SLICE = {"cpu": 128, "gpu": 12}
MAX_SUMS = 1 << 19
"""The most partial sums in one kernel launch, which limits their memory."""


class Mates(NamedTuple):
    """The symmetry mates of the reflections: each reflection under each rotation of the space
    group.
    """

    s: F32
    """The Cartesian reciprocal-space vector of each mate, in Å⁻¹."""
    factor: F32
    """The real and imaginary parts of each mate's phase factor, from its operator's translation and
    any tNCS.
    """
    operators: int
    reflections: int


def poses_of(rotations: F64, centres: F64) -> F64:
    """Returns (n, 12) poses from (n, 3, 3) rotations and (n, 3) centres in Å."""
    return np.concatenate([rotations.reshape(-1, 9), centres.reshape(-1, 3)], axis=1)


def rotations_of(poses: F64) -> F64:
    """Returns the (n, 3, 3) rotations of (n, 12) poses."""
    return poses[:, :9].reshape(-1, 3, 3)


def phase_factor(turns: float) -> tuple[float, float]:
    """Returns cos and sin of 2π `turns` to 1e-6, several times faster than `math` does. For
    kernels.
    """
    x = (turns - (float(int(turns + 4096.5)) - 4096.0)) * (pi / 2)
    xx = x * x
    sin = x * (1 + xx * (-1 / 6 + xx * (1 / 120 - xx * (1 / 5040))))
    cos = 1 + xx * (-0.5 + xx * (1 / 24 + xx * (-1 / 720 + xx * (1 / 40320))))
    twice_cos, twice_sin = cos * cos - sin * sin, 2 * sin * cos
    return twice_cos * twice_cos - twice_sin * twice_sin, 2 * twice_sin * twice_cos


def _mate_geometry(
    mates: Mates, m: int, poses: F64, at: int
) -> tuple[float, float, float, float, float, float, float, float]:
    """Returns the vector s of mate m, the same vector on the body's axes, and the phase factor of
    the body's position.
    """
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


def _one_mate(
    transform: Transform, mates: Mates, m: int, poses: F64, at: int
) -> tuple[float, float]:
    """Returns the real and imaginary contribution of one symmetry mate of the body."""
    _x, _y, _z, qx, qy, qz, cos, sin = _mate_geometry(mates, m, poses, at)
    re, im, _a, _b, _c, _d, _e, _f = interpolate(transform, qx, qy, qz)
    return re * cos - im * sin, re * sin + im * cos


def _all_mates(
    transform: Transform, mates: Mates, h: int, poses: F64, at: int
) -> tuple[float, float]:
    total_re, total_im = 0.0, 0.0
    for m in range(h * mates.operators, (h + 1) * mates.operators):
        re, im = _one_mate(transform, mates, m, poses, at)
        total_re += re
        total_im += im
    return total_re, total_im


@ItemKernel
def sum_mates(
    i: int, transform: Transform, mates: Mates, poses: F64, chosen: I64, scale: F64, out: F64
) -> None:
    """Computes the body's E at the chosen poses, summed over its mates and times `scale`."""
    n, h = int(chosen[i // mates.reflections]), i % mates.reflections
    re, im = _all_mates(transform, mates, h, poses, POSE * n)
    out[2 * (n * mates.reflections + h)] = re * scale[h]
    out[2 * (n * mates.reflections + h) + 1] = im * scale[h]


@LongItemKernel
def _gain_of_slice(
    i: int,
    transform: Transform,
    mates: Mates,
    terms: LikelihoodTerms,
    poses: F64,
    slices: int,
    out: F64,
) -> None:
    at, part = POSE * (i // slices), i % slices
    total = 0.0
    for h in range(mates.reflections * part // slices, mates.reflections * (part + 1) // slices):
        re, im = _all_mates(transform, mates, h, poses, at)
        gain, _by_re, _by_im = gain_of(terms, h, re, im)
        total += gain
    out[i] = total


@LongItemKernel
def _gradient_of_slice(
    i: int,
    transform: Transform,
    mates: Mates,
    terms: LikelihoodTerms,
    poses: F64,
    is_wanted: U8,
    slices: int,
    out: F64,
) -> None:
    at, part = POSE * (i // slices), i % slices
    total, turn_x, turn_y, turn_z, move_x, move_y, move_z = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    count = mates.reflections if is_wanted[i // slices] else 0
    for h in range(count * part // slices, count * (part + 1) // slices):
        whole_re, whole_im = _all_mates(transform, mates, h, poses, at)
        gain, by_re, by_im = gain_of(terms, h, whole_re, whole_im)
        total += gain
        for m in range(h * mates.operators, (h + 1) * mates.operators):
            x, y, z, qx, qy, qz, cos, sin = _mate_geometry(mates, m, poses, at)
            re, im, re_x, im_x, re_y, im_y, re_z, im_z = interpolate(transform, qx, qy, qz)
            # The derivatives by the real and imaginary parts of the transform.
            u, v = by_re * cos + by_im * sin, by_im * cos - by_re * sin
            gx, gy, gz = u * re_x + v * im_x, u * re_y + v * im_y, u * re_z + v * im_z
            turn_x += gy * qz - gz * qy
            turn_y += gz * qx - gx * qz
            turn_z += gx * qy - gy * qx
            by_turns = 2 * pi * (v * re - u * im)
            move_x += by_turns * x
            move_y += by_turns * y
            move_z += by_turns * z
    first = GRADIENT_TERMS * (i - part) + part
    out[first] = total
    out[first + slices] = turn_x
    out[first + 2 * slices] = turn_y
    out[first + 3 * slices] = turn_z
    out[first + 4 * slices] = move_x
    out[first + 5 * slices] = move_y
    out[first + 6 * slices] = move_z


class Scorer(NamedTuple):
    """Computes the LLG of a partial solution plus one more body, at many poses at once."""

    device: Device
    transform: Transform
    mates: Mates
    terms: LikelihoodTerms

    def llg(self, poses: F64) -> F64:
        """Returns the LLG for each of the (n, 12) poses."""
        return self.llg_by_shell(poses, 1)[:, 0] + self.terms.constant

    def llg_by_shell(self, poses: F64, shells: int) -> F64:
        """Returns the (n, shells) parts of the LLG that depend on the pose. There may be fewer
        shells.
        """
        device, slices = self.device, self._slices(len(poses))
        shells = min(shells, slices)
        slices -= slices % shells
        out = device.empty(len(poses) * slices, np.float64)
        arguments = self.transform, self.mates, self.terms, device.upload(poses), slices, out
        _gain_of_slice(device, len(out), *arguments)
        return device.download(out.reshape(len(poses), shells, slices // shells).sum(axis=2))

    def with_gradient(self, poses: F64, is_wanted: U8) -> F64:
        """Returns seven values for each wanted pose: the LLG without its constant, and its
        derivatives by a rotation about the body's own axes in radians, and by a translation in Å.

        All three arrays are flat and on the device.
        """
        device, count = self.device, len(is_wanted)
        slices = self._slices(GRADIENT_TERMS * count)
        out = device.empty(GRADIENT_TERMS * count * slices, np.float64)
        arguments = self.transform, self.mates, self.terms, poses, is_wanted, slices, out
        _gradient_of_slice(device, count * slices, *arguments)
        return out.reshape(-1, slices).sum(axis=1)

    def _slices(self, sums: int) -> int:
        """Returns into how many slices the reflections are cut, if each has so many sums."""
        count, operators = self.mates.reflections, self.mates.operators
        wanted = -(-count * operators // _MATES_PER_SLICE[self.device.name])
        return max(min(wanted, count, MAX_SUMS // max(sums, 1)), 1)
