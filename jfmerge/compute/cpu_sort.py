"""The CPU's sort: a stable radix sort from the lowest digit up, on all threads.

A key's bits and its row travel in one word. Keys that are too wide for that are sorted in two
rounds, first by their lower bits.
"""

from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import HeavyItemKernel, ItemKernel
from jfmerge.compute.threads import thread_count
from jfmerge.records.arrays import I32, I64

# With this few bits to a digit, the places being written to stay in the processor's cache.
_MOST_DIGIT_BITS = 11
_ROWS_PER_PLACE = 8
_NO_WORDS, _NO_ROWS = np.empty(0, np.int64), np.empty(0, np.int32)


class _Rows(NamedTuple):
    """The rows as a pass reads them: the words of the pass before, or else made from the keys."""

    words: I64
    keys: I64
    order: I32
    """The result of the round before, if there was one."""
    least: int
    low_bit: int
    key_mask: int
    row_bits: int


def radix_order(device: Device, keys: I64) -> I32:
    """Returns the indices that sort some hundreds of keys or more."""
    least, greatest = device.extremes(keys)
    bits, row_bits = max((greatest - least).bit_length(), 1), len(keys).bit_length()
    most = min(_MOST_DIGIT_BITS, (len(keys) // _ROWS_PER_PLACE).bit_length() - 1)
    order = _NO_ROWS
    for low_bit in range(0, bits, 63 - row_bits):
        width = min(bits - low_bit, 63 - row_bits)
        passes = -(-width // most)
        digit_bits = -(-width // passes)
        rows = _Rows(_NO_WORDS, keys, order, least, low_bit, (1 << width) - 1, row_bits)
        spare, order = _NO_WORDS, _NO_ROWS
        for shift in range(row_bits, row_bits + (passes - 1) * digit_bits, digit_bits):
            words = spare if len(spare) else device.empty(len(keys), np.int64)
            _sort_by_digit(device, rows, shift, digit_bits, words, _NO_ROWS)
            rows, spare = rows._replace(words=words, order=_NO_ROWS), rows.words
        del spare
        order = device.empty(len(keys), np.int32)
        shift = row_bits + (passes - 1) * digit_bits
        _sort_by_digit(device, rows, shift, digit_bits, _NO_WORDS, order)
        words = _NO_WORDS
    return order


def _sort_by_digit(
    device: Device, rows: _Rows, shift: int, bits: int, words: I64, order: I32
) -> None:
    """Writes the rows in the order of one digit, either as words or as bare row numbers."""
    parts = min(thread_count(), len(rows.keys) // (_ROWS_PER_PLACE << bits), len(rows.keys) >> 12)
    parts = max(parts, 1)
    # A gap keeps the threads off each other's cache lines.
    stride = (1 << bits) + 32
    places, totals = np.empty(parts * stride, np.int32), np.zeros((1 << bits) + 1, np.int32)
    _count_digits(device, parts, rows, shift, bits, stride, places)
    _count_earlier_parts(device, 1 << bits, stride, places, totals)
    totals.cumsum(out=totals)
    _scatter_by_digit(device, parts, rows, shift, bits, stride, places, totals, words, order)


def _word(rows: _Rows, i: int) -> int:
    if rows.words.size > 0:
        return int(rows.words[i])
    row = i
    if rows.order.size > 0:
        row = int(rows.order[i])
    key = ((int(rows.keys[row]) - rows.least) >> rows.low_bit) & rows.key_mask
    return (key << rows.row_bits) | row


@HeavyItemKernel
def _count_digits(part: int, rows: _Rows, shift: int, bits: int, stride: int, counts: I32) -> None:
    size, parts, base = rows.keys.size, counts.size // stride, part * stride
    for at in range(base, base + stride):
        counts[at] = 0
    for i in range(size * part // parts, size * (part + 1) // parts):
        counts[base + ((_word(rows, i) >> shift) & ((1 << bits) - 1))] += 1


@ItemKernel
def _count_earlier_parts(digit: int, stride: int, counts: I32, totals: I32) -> None:
    for part in range(counts.size // stride):
        count = int(counts[part * stride + digit])
        counts[part * stride + digit] = totals[digit + 1]
        totals[digit + 1] += count


@HeavyItemKernel
def _scatter_by_digit(
    part: int,
    rows: _Rows,
    shift: int,
    bits: int,
    stride: int,
    places: I32,
    starts: I32,
    words: I64,
    order: I32,
) -> None:
    size, parts, base = rows.keys.size, places.size // stride, part * stride
    for digit in range(1 << bits):
        places[base + digit] += starts[digit]
    for i in range(size * part // parts, size * (part + 1) // parts):
        word = _word(rows, i)
        at = base + ((word >> shift) & ((1 << bits) - 1))
        place = int(places[at])
        places[at] = place + 1
        if words.size > 0:
            words[place] = word
        else:
            order[place] = word & ((1 << rows.row_bits) - 1)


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
