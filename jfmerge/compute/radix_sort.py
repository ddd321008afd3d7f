"""A stable sort for the CPU. On millions of keys it is several times as fast as NumPy's."""

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import HeavyItemKernel
from jfmerge.records.arrays import I64

# The places being written to then stay in the cache.
_MOST_DIGIT_BITS = 11
_PARTS = 16


def sort_by_bits(device: Device, values: I64, low: int, high: int) -> I64:
    """By bits low ≤ n < high of non-negative values, which it may overwrite."""
    passes = -(-(high - low) // _MOST_DIGIT_BITS)
    bits, spare = -(-(high - low) // max(passes, 1)), np.empty_like(values)
    for shift in range(low, low + passes * bits, max(bits, 1)):
        places = np.zeros(_PARTS << bits, np.int64)
        _count_digits(device, _PARTS, values, shift, bits, places)
        by_digit = places.reshape(_PARTS, -1).T
        by_digit[:] = (by_digit.cumsum() - by_digit.ravel()).reshape(by_digit.shape)
        _deal_by_digit(device, _PARTS, values, shift, bits, places, spare)
        values, spare = spare, values
    return values


@HeavyItemKernel
def _count_digits(part: int, values: I64, shift: int, bits: int, counts: I64) -> None:
    for i in range(values.size * part // _PARTS, values.size * (part + 1) // _PARTS):
        counts[(part << bits) + ((values[i] >> shift) & ((1 << bits) - 1))] += 1


@HeavyItemKernel
def _deal_by_digit(part: int, values: I64, shift: int, bits: int, places: I64, out: I64) -> None:
    for i in range(values.size * part // _PARTS, values.size * (part + 1) // _PARTS):
        value = int(values[i])
        at = (part << bits) + ((value >> shift) & ((1 << bits) - 1))
        place = int(places[at])
        out[place] = value
        places[at] = place + 1
