"""Lines of plain decimal numbers, parsed several times as fast as by `np.loadtxt`."""

import numpy as np

from jfmerge.compute.device import get_device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F32, F64, I64, U8

_LINE_FEED, _RETURN, _BLANK, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _SMALL_E, _LARGE_E = (
    b"\n\r +-.09eE"
)
# Within these, digits and power are exact doubles, so one operation rounds as strtod does.
_MOST_DIGITS = 15
_LARGEST_POWER = 22
_POWERS = np.array([float(10**n) for n in range(_LARGEST_POWER + 1)])


def parse_lines(text: bytes, items: int) -> F32 | None:
    """(lines, items), or None unless every line is so many plain numbers and ends in a line feed.

    A minus sign after a digit begins the next number, as in fixed-width fields that touch.
    """
    if not text.endswith(b"\n"):
        return None
    characters = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(characters == _LINE_FEED)
    if len(ends) * items > len(text):
        return None
    table, parsed = np.empty(len(ends) * items, np.float32), np.zeros(len(ends), np.uint8)
    _parse_line(get_device("cpu"), len(ends), characters, ends, items, _POWERS, table, parsed)
    return table.reshape(-1, items) if parsed.all() else None


@ItemKernel
def _parse_line(
    line: int, text: U8, ends: I64, items: int, powers: F64, table: F32, parsed: U8
) -> None:
    # No loop goes past a line feed, so none leaves the text.
    at = int(line)
    if line > 0:
        at = int(ends[line - 1]) + 1
    for item in range(items):
        while text[at] == _BLANK:
            at += 1
        sign = -1.0 if text[at] == _MINUS else 1.0
        if text[at] == _MINUS or text[at] == _PLUS:
            at += 1
        start = at
        whole, at = _digits(text, at, 0)
        digits = at - start
        power = 0
        if text[at] == _POINT:
            start = at + 1
            whole, at = _digits(text, start, whole)
            digits += at - start
            power = start - at
        if digits == 0 or digits > _MOST_DIGITS:
            return
        if text[at] == _LARGE_E or text[at] == _SMALL_E:
            at += 1
            direction = -1 if text[at] == _MINUS else 1
            if text[at] == _MINUS or text[at] == _PLUS:
                at += 1
            start = at
            exponent, at = _digits(text, at, 0)
            if at == start or at - start > _MOST_DIGITS:
                return
            power += direction * exponent
        if power > _LARGEST_POWER or power < -_LARGEST_POWER:
            return
        touches = text[at] == _MINUS and text[at - 1] != _POINT
        if not (text[at] == _BLANK or text[at] == _LINE_FEED or text[at] == _RETURN or touches):
            return
        size = float(whole) / powers[-power] if power < 0 else float(whole) * powers[power]
        table[line * items + item] = sign * size
    while text[at] == _BLANK:
        at += 1
    if text[at] == _RETURN:
        at += 1
    if at == ends[line]:
        parsed[line] = 1


def _digits(text: U8, start: int, before: int) -> tuple[int, int]:
    """The number that the digits from `start` make behind those of `before`, and their end."""
    value = int(before)
    at = int(start)
    while text[at] >= _ZERO and text[at] <= _NINE:
        value = 10 * value + int(text[at]) - _ZERO
        at += 1
    return value, at
