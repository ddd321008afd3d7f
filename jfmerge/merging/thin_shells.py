"""Resolution shells of merged intensities, their means, and curves that run through them."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device, Grouping
from jfmerge.compute.kernel import ItemKernel, SumKernel
from jfmerge.merging.intensities import Columns, Intensities, reduced_intensity
from jfmerge.records.arrays import F64, I32, I64, U8

_STEPS = 2048


class Members(NamedTuple):
    """The rows of `Intensities` that some shells hold. In kernels, `j` counts them."""

    rows: I32
    starts: I32
    """Shell n has rows[starts[n] : starts[n + 1]]."""


class ShellMeans(NamedTuple):
    """Means by shell."""

    inverse_d2: F64
    i_over_sigma: F64
    magnitude: F64
    """|I|"""
    reduced_magnitude: F64
    """|I| / ε"""
    log_error: F64
    """ln(σ / ε), if it was asked for."""


class Shells:
    """Shells on a device, none of which is empty."""

    def __init__(self, device: Device, rows: I32, starts: list[int]) -> None:
        """`starts` are the positions in `rows` at which the shells begin, and the last ends."""
        within = np.array(starts, np.int32) - np.int32(starts[0])
        self.count: I32 = within[1:] - within[:-1]
        self.members = Members(rows[starts[0] : starts[-1]], device.upload(within))
        self.grouping: Grouping = device.segments(self.members.starts, starts[-1] - starts[0])

    def means(self, data: Intensities, log_error: bool) -> ShellMeans:
        sums = _mean_terms(self.grouping, self.members.rows, data.columns, int(log_error))
        return ShellMeans(*(sums / self.count))


@SumKernel
def _mean_terms(
    j: int, rows: I32, data: Columns, log_error: int
) -> tuple[float, float, float, float, float]:
    u = int(rows[j])
    mean = float(data.mean[u])
    value, variance = reduced_intensity(data, u)
    logarithm = 0.5 * log(variance) if log_error != 0 else 0.0
    return float(data.inverse_d2[u]), mean * sqrt(data.weight[u]), abs(mean), abs(value), logarithm


@dataclass(frozen=True, eq=False)
class Subset:
    """Some of the reflections, as a run in a list of rows that other subsets share."""

    before: I64
    """Its range of 1/d² is cut into 2048 steps. These are the positions in the list at which each
    begins, and the last ends.
    """
    highest: float
    """Its greatest 1/d², or 0 if it is empty."""

    def __len__(self) -> int:
        return int(self.before[-1] - self.before[0])

    def thin_shells(self, least: int, most: int) -> list[int]:
        """Returns the bounds in the list of up to `most` shells of equal width in 1/d², which are
        widened to hold `least` reflections each.

        Shells of equal volume would mostly lie in the noise of data that were integrated too far.
        """
        before, width = self.before.data, -(-_STEPS // most)
        starts, step, stop = [before[0]], width, before[_STEPS]
        while step < _STEPS:
            if before[step] < starts[-1] + least:
                step = bisect_left(before, starts[-1] + least, step)
            if step >= _STEPS or stop - before[step] < least:
                break
            starts.append(before[step])
            step += width
        return [*starts, stop]


def subset_bytes(subsets: int) -> int:
    """Returns the most bytes for each reflection that so many subsets and their shells take."""
    return 17 * subsets


def subsets_of(data: Intensities, chosen: U8) -> tuple[I32, list[Subset]]:
    """Returns a list of rows on the device, and the subsets that follow each other in it.

    `chosen` is a flat (subsets, reflections) array that marks the reflections of each.
    """
    device, count = data.device, len(chosen) // len(data)
    marks = device.where(chosen)
    rows = device.empty(len(marks), np.int32)
    steps = device.empty(count * (_STEPS + 2), np.float64)
    inverse_d2 = data.columns.inverse_d2
    _find_steps(device, max(len(marks), len(steps)), marks, inverse_d2, rows, steps)
    found = device.download(steps).reshape(count, -1)
    return rows, [Subset(each[:-1].astype(np.int64), float(each[-1])) for each in found]


@ItemKernel
def _find_steps(i: int, marks: I32, inverse_d2: F64, rows: I32, steps: F64) -> None:
    """Gives the row of mark i, and element i of the subsets' `before` and `highest`."""
    size = inverse_d2.size
    if i < marks.size:
        row = int(marks[i])
        while row >= size:
            row -= size
        rows[i] = row
    if i < steps.size:
        offset, step = i // (_STEPS + 2) * size, i % (_STEPS + 2)
        first, stop = count_up_to(marks, offset - 1), count_up_to(marks, offset + size - 1)
        low, high = 0.0, 0.0
        if first < stop:
            low = float(inverse_d2[marks[first] - offset])
            high = float(inverse_d2[marks[stop - 1] - offset])
        per_unit = (_STEPS - 1) / (high - low if high > low else 1.0)
        while first < stop:
            half_way = (first + stop) >> 1
            if int((inverse_d2[marks[half_way] - offset] - low) * per_unit) < step:
                first = half_way + 1
            else:
                stop = half_way
        steps[i] = high if step > _STEPS else float(first)


def count_up_to(ascending: I32 | F64, value: float) -> int:
    """For kernels: returns how many elements are no greater than the value."""
    first, stop = 0, int(ascending.size)
    while first < stop:
        half_way = (first + stop) >> 1
        if ascending[half_way] <= value:
            first = half_way + 1
        else:
            stop = half_way
    return first


def locate(middles: F64, inverse_d2: float) -> tuple[int, float]:
    """For kernels: returns the last of the shells' middles below a 1/d², and how far towards the
    next it lies. Beyond either end it lies at that end.
    """
    below = count_up_to(middles, inverse_d2) - 1
    part = 0.0
    if below >= 0 and below < middles.size - 1:
        part = (inverse_d2 - middles[below]) / (middles[below + 1] - middles[below])
    return max(below, 0), part


def on_curve(values: F64, below: int, part: float) -> float:
    """For kernels: interpolates values by shell at a place that `locate` has given."""
    return values[below] + part * (values[min(below + 1, values.size - 1)] - values[below])


def without_spikes(values: F64) -> F64:
    """Returns a running median of values by shell, which takes out ice rings.

    It is taken about the local slope, since on a steep curve a spike would shift its neighbours.
    """
    if len(values) < 3:
        return values
    reach, trend = 2 if len(values) >= 20 else 1, np.zeros(len(values))
    running_median(values[1:] - values[:-1], 2 * reach).cumsum(out=trend[1:])
    return trend + running_median(values - trend, reach)


def running_median(values: F64, reach: int) -> F64:
    """Returns the median of each value and its `reach` neighbours on either side."""
    windows = values.take(_windows(len(values), reach), mode="clip")
    windows.sort()
    return windows[:, reach]


@lru_cache(maxsize=256)
def _windows(count: int, reach: int) -> I64:
    return np.arange(count)[:, None] + np.arange(-reach, reach + 1)
