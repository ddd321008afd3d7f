"""The syntax of XDS reflection files: a header of keywords, then lines of numbers."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jfmerge.formats.file_content import UnusableError, open_stream
from jfmerge.formats.number_lines import parse_lines
from jfmerge.formats.row_building import located
from jfmerge.records import limits
from jfmerge.records.arrays import F32, F64

_BLOCK_BYTES = 1 << 24
_END_OF_DATA = re.compile(rb"![ \t]*END_OF_DATA", re.IGNORECASE)
_KEYWORD = re.compile(r"(?<![^\s=!])([^\s=!]++)[ \t]*+=")
_LOCATION = ("H", "K", "L", "ZD", "ISET")
_DATA_LINE = re.compile(rb"^[ \t]*[^!\s]", re.MULTILINE)
# Fixed-width fields touch where a negative number fills its field.
_TOUCHING_SIGN = re.compile(rb"(?<=\d)-")
# Fortran fills a field with stars where the number does not fit.
_STARRED_LINE = re.compile(rb"^[^\n!*]*+\*[^\n!]*", re.MULTILINE)


class Keywords(dict[str, str]):
    """The text after each KEYWORD=, which is kept in upper case."""

    def read(self, line: str) -> None:
        _, *parts = _KEYWORD.split(line)
        self.update(zip(map(str.upper, parts[::2]), map(str.strip, parts[1::2]), strict=True))

    def numbers(self, keyword: str, count: int) -> F64 | None:
        """None where the keyword is absent."""
        if keyword not in self:
            return None
        try:
            values = np.array(re.split(r",?\s+", self[keyword])[:count], np.float64)
        except ValueError:
            values = np.zeros(0)
        if len(values) != count or not (np.abs(values) < 1e30).all():
            raise UnusableError(f"{keyword}={self[keyword]} should be {count} number(s)")
        return values

    def number(self, keyword: str, default: float) -> float:
        values = self.numbers(keyword, 1)
        return default if values is None else float(values[0])


@dataclass(frozen=True)
class XdsHeader:
    keywords: Keywords
    sets: dict[int, Keywords]
    """What XSCALE says of each ISET."""
    items: list[str]
    """The name of each number in a line; empty where the header gives none."""
    lines: int


def read_header(path: Path) -> XdsHeader:
    keywords = Keywords()
    listed: list[str] = []
    sets: dict[int, Keywords] = {}
    with open_stream(path) as stream:
        for number, raw in enumerate(iter(lambda: _line(stream), b""), 1):
            line = raw.decode("utf-8-sig", "replace").strip()
            if re.match(r"!\s*END_OF_HEADER", line, re.IGNORECASE):
                return XdsHeader(keywords, sets, _items(keywords, listed), number)
            if line and not line.startswith("!"):
                raise UnusableError(f"line {number} comes before !END_OF_HEADER but lacks the '!'")
            if of_set := re.match(r"!\s*ISET\s*=\s*(\d{1,9})(.*)", line, re.IGNORECASE):
                sets.setdefault(int(of_set[1]), Keywords()).read(of_set[2])
            elif re.fullmatch(r"!\s*+(\w++,\s*+)++\w*", line) and (listed or _lists_index(line)):
                listed += re.findall(r"\w+", line.upper())
            else:
                keywords.read(line)
    raise UnusableError("the file is truncated: it has no !END_OF_HEADER")


def read_columns(
    path: Path, header: XdsHeader, wanted: Sequence[str]
) -> Iterator[tuple[dict[str, F32], int]]:
    """By blocks: the wanted items that the file has, and how many lines located no reflection."""
    positions = {name: header.items.index(name) for name in wanted if name in header.items}
    for block, first_line in _blocks(path, header.lines):
        if not _DATA_LINE.search(block):
            continue
        table = parse_lines(block, len(header.items))
        is_plain = table is not None
        if table is None:
            table = _parse_odd_lines(block, len(header.items), first_line)
        columns = {name: table[:, at].copy() for name, at in positions.items()}
        lost = np.flatnonzero(columns["H"] == 0)
        lost = lost[(columns["K"][lost] == 0) & (columns["L"][lost] == 0)]
        if not is_plain:
            known = located(*(columns[name] for name in _LOCATION if name in columns))
            lost = np.union1d(lost, np.flatnonzero(~known))
        if len(lost):
            columns = {name: np.delete(column, lost) for name, column in columns.items()}
        yield columns, len(lost)


def _line(stream: BinaryIO) -> bytes:
    line = stream.readline(limits.LINE_BYTES.most + 1)
    if b"\r!" in line.lstrip() or (len(line) > limits.LINE_BYTES.most and b"\r" in line):
        raise UnusableError("its lines end in CR alone; give the file as XDS wrote it")
    limits.LINE_BYTES.check(len(line))
    return line


def _lists_index(line: str) -> bool:
    """Tells the list of items from a remark with commas."""
    return bool({"H", "K", "L", "IOBS"} & set(re.findall(r"\w+", line.upper())))


def _items(keywords: Keywords, listed: list[str]) -> list[str]:
    named = [keyword for keyword in keywords if keyword.startswith("ITEM_")]
    positions = {int(keywords.number(each, 0)): each.removeprefix("ITEM_") for each in named}
    if len(positions) < len(named):
        raise UnusableError("the header gives two items the same position")
    positions = positions or dict(enumerate(listed, 1))
    count = int(keywords.number("NUMBER_OF_ITEMS_IN_EACH_DATA_RECORD", max(positions, default=0)))
    if not 0 <= count < 100:
        raise UnusableError(f"a line cannot have {count} items")
    names = [positions.get(at + 1, "") for at in range(count)]
    return ["SIGMA" if name == "SIGMA(IOBS)" else name for name in names]


def _blocks(path: Path, header_lines: int) -> Iterator[tuple[bytes, int]]:
    """Whole lines between the header and !END_OF_DATA, and the number of the first of them."""
    with open_stream(path) as stream:
        for _ in range(header_lines):
            stream.readline()
        first_line = header_lines + 1
        block = stream.read(_BLOCK_BYTES) + _line(stream)
        while (end := _end_of_data(block)) < 0:
            # Looking ahead keeps half a last line from being reported as a malformed one.
            following = stream.read(_BLOCK_BYTES) + _line(stream)
            if not following:
                raise UnusableError("the file is truncated: it has no !END_OF_DATA")
            yield block, first_line
            first_line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            block = following
        # Reading to the end also makes a decompressor verify its checksum.
        rest = block[end:]
        while rest:
            if _DATA_LINE.search(rest.rstrip(b"\x1a\0")):
                raise UnusableError("more data follow !END_OF_DATA; give each file separately")
            rest = stream.read(_BLOCK_BYTES) + _line(stream)
        yield block[:end], first_line


def _end_of_data(block: bytes) -> int:
    # One character is found many times as fast as a word.
    mark = block.find(b"!")
    found = _END_OF_DATA.search(block, mark) if mark >= 0 else None
    return found.start() if found else -1


def _parse_odd_lines(block: bytes, items: int, first_line: int) -> F32:
    def without_stars(line: re.Match[bytes]) -> bytes:
        fields = _TOUCHING_SIGN.sub(b" -", re.sub(rb"\*+", b" nan ", line[0])).split()
        # Two such fields side by side look like one, and then nothing on the line has a place.
        return b" ".join(fields if len(fields) >= items else [b"nan"] * items)

    if b"*" in block:
        block = _STARRED_LINE.sub(without_stars, block)
    table = _table(block, items)
    if table is None:
        block = _TOUCHING_SIGN.sub(b" -", block)
        table = _table(block, items)
    if table is not None:
        return table
    lines = block.split(b"\n")
    good, bad = 0, len(lines)
    while bad - good > 1:
        middle = (good + bad) // 2
        half = b"\n".join(lines[good:middle])
        if _DATA_LINE.search(half) and _table(half, items) is None:
            bad = middle
        else:
            good = middle
    text = " ".join(lines[good].decode("latin-1").split())[:160]
    raise UnusableError(f"line {first_line + good} is not {items} numbers: {text!r}")


def _table(block: bytes, items: int) -> F32 | None:
    try:
        # Every column is parsed, since a line with one too few would shift the others unseen.
        table = np.loadtxt(io.BytesIO(block), np.float32, comments="!", ndmin=2, encoding="latin-1")
    except ValueError:
        return None
    return table if table.shape[1] == items else None
