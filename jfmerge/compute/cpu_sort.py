"""The CPU's sort: a stable radix sort from the lowest digit up, on all threads.

After the first pass, a row and the digits that it has left travel in one word. Keys that are too
wide for that are sorted in two rounds, first by their lower bits.
"""

from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import HeavyItemKernel, ItemKernel
from jfmerge.compute.threads import thread_count
from jfmerge.records.arrays import I32, I64

# With this few bits to a digit, the places being written to stay in the processor's cache.
_MOST_DIGIT_BITS = 11
_ROWS_PER_PLACE, _ROWS_PER_PART = 8, 1 << 12
_LEAST_FOR_WORDS, _LEAST_FOR_RADIX = 1 << 10, 1 << 15
_NO_WORDS, _NO_ROWS = np.empty(0, np.int64), np.empty(0, np.int32)


class _Rows(NamedTuple):
    """The rows as a pass reads them: the words of the pass before, or else the keys."""

    values: I64
    are_words: int
    least: int
    key_mask: int
    row_bits: int


def sort_order(device: Device, keys: I64) -> I32:
    """Returns the result of `Device.sort_order`."""
    if len(keys) < _LEAST_FOR_WORDS:
        return keys.argsort(kind="stable").astype(np.int32)
    least, greatest = device.extremes(keys)
    bits, row_bits = max((greatest - least).bit_length(), 1), len(keys).bit_length()
    if len(keys) < _LEAST_FOR_RADIX and bits + row_bits <= 63:
        # NumPy sorts plain values with vector instructions.
        words = (keys - least) << row_bits
        words |= np.arange(len(keys))
        words.sort()
        words &= (1 << row_bits) - 1
        return words.astype(np.int32)
    most = min(_MOST_DIGIT_BITS, (len(keys) // _ROWS_PER_PLACE).bit_length() - 1)
    low = min(bits, 63 - row_bits + most)
    order = _order(device, [_Rows(keys, False, least, (1 << low) - 1, row_bits)], low, most)
    if low == bits:
        return order
    rows = [_Rows(device.empty(len(keys), np.int64), True, 0, 0, row_bits)]
    _upper_words(device, len(keys), keys, order, least, low, bits, rows[0])
    del order
    return _order(device, rows, bits - low, most)


def _order(device: Device, given: list[_Rows], bits: int, most: int) -> I32:
    """Sorts by digits of up to `most` bits. It empties the list, so that the words can be freed."""
    rows, passes = given.pop(), -(-bits // most)
    size = len(rows.values)
    for left in range(passes, 1, -1):
        # The first digit must be wide enough for the rest of a key to fit into a word.
        digit_bits = max(-(-bits // left), bits + rows.row_bits - 63)
        words = device.empty(size, np.int64)
        _sort_by_digit(device, rows, digit_bits, words, _NO_ROWS)
        rows, bits = rows._replace(values=words, are_words=True), bits - digit_bits
    order = device.empty(size, np.int32)
    _sort_by_digit(device, rows, bits, _NO_WORDS, order)
    return order


def _sort_by_digit(device: Device, rows: _Rows, bits: int, words: I64, order: I32) -> None:
    """Writes the rows in the order of their lowest digit, as words or as bare row numbers."""
    worthwhile = len(rows.values) // max(_ROWS_PER_PLACE << bits, _ROWS_PER_PART)
    parts = max(min(thread_count(), worthwhile), 1)
    # A gap keeps the threads off each other's cache lines.
    stride = (1 << bits) + 32
    places, totals = np.empty(parts * stride, np.int32), np.zeros((1 << bits) + 1, np.int32)
    _count_digits(device, parts, rows, bits, stride, places)
    _count_earlier_parts(device, 1 << bits, stride, places, totals)
    totals.cumsum(out=totals)
    _scatter_by_digit(device, parts, rows, bits, stride, places, totals, words, order)


@ItemKernel
def _upper_words(
    i: int, keys: I64, order: I32, least: int, low: int, high: int, out: _Rows
) -> None:
    key = ((keys[order[i]] - least) >> low) & ((1 << (high - low)) - 1)
    out.values[i] = (key << out.row_bits) | order[i]


def _key_and_row(rows: _Rows, i: int) -> tuple[int, int]:
    value = int(rows.values[i])
    if rows.are_words > 0:
        return value >> rows.row_bits, value & ((1 << rows.row_bits) - 1)
    return (value - rows.least) & rows.key_mask, i


@HeavyItemKernel
def _count_digits(part: int, rows: _Rows, bits: int, stride: int, counts: I32) -> None:
    size, parts, base = rows.values.size, counts.size // stride, part * stride
    for at in range(base, base + stride):
        counts[at] = 0
    for i in range(size * part // parts, size * (part + 1) // parts):
        counts[base + (_key_and_row(rows, i)[0] & ((1 << bits) - 1))] += 1


@ItemKernel
def _count_earlier_parts(digit: int, stride: int, counts: I32, totals: I32) -> None:
    for part in range(counts.size // stride):
        count = int(counts[part * stride + digit])
        counts[part * stride + digit] = totals[digit + 1]
        totals[digit + 1] += count


@HeavyItemKernel
def _scatter_by_digit(
    part: int, rows: _Rows, bits: int, stride: int, places: I32, starts: I32, words: I64, order: I32
) -> None:
    size, parts, base = rows.values.size, places.size // stride, part * stride
    for digit in range(1 << bits):
        places[base + digit] += starts[digit]
    for i in range(size * part // parts, size * (part + 1) // parts):
        key, row = _key_and_row(rows, i)
        at = base + (key & ((1 << bits) - 1))
        place = int(places[at])
        places[at] = place + 1
        if words.size > 0:
            words[place] = (key >> bits << rows.row_bits) | row
        else:
            order[place] = row


def earlier_equal(device: Device, keys: I32, count: int, reach: int) -> I32:
    """Returns the result of `Device.earlier_equal`, for which a table of keys spares the sort."""
    parts = min(max(len(keys) // (4 * max(reach, count)), 1), 2 * thread_count())
    earlier, latest = device.empty(len(keys), np.int32), device.empty(parts * count, np.int32)
    _link_by_table(device, parts, keys, count, reach, latest, earlier)
    return earlier


@HeavyItemKernel
def _link_by_table(part: int, keys: I32, count: int, reach: int, latest: I32, earlier: I32) -> None:
    parts = latest.size // count
    first = keys.size * part // parts
    for at in range(part * count, (part + 1) * count):
        latest[at] = -1
    for row in range(max(first - reach, 0), keys.size * (part + 1) // parts):
        at = part * count + keys[row]
        if row >= first:
            earlier[row] = int(latest[at]) if row - latest[at] <= reach else -1
        latest[at] = row
