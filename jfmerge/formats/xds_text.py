"""The syntax of XDS reflection files: a header of keywords, then lines of numbers."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jfmerge.formats.file_content import UnusableError, open_stream
from jfmerge.formats.number_lines import parse_lines
from jfmerge.records.arrays import F32, F64

_BLOCK_BYTES = 1 << 24
_END_OF_DATA = b"!END_OF_DATA"
_KEYWORD = re.compile(r"([^\s=!]+)=")
_DATA_LINE = re.compile(rb"^[ \t]*[^!\s]", re.MULTILINE)
# Fixed-width fields touch where a negative number fills its field.
_TOUCHING_SIGN = re.compile(rb"(?<=\d)-")


class Keywords(dict[str, str]):
    """The text after each KEYWORD=."""

    def read(self, line: str) -> None:
        _, *parts = _KEYWORD.split(line)
        self.update(zip(parts[::2], (text.strip() for text in parts[1::2]), strict=True))

    def numbers(self, keyword: str, count: int) -> F64 | None:
        """None where the keyword is absent."""
        if keyword not in self:
            return None
        try:
            values = np.array(self[keyword].split()[:count], np.float64)
        except ValueError:
            values = np.zeros(0)
        if len(values) != count or not np.isfinite(values).all():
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
        for number, raw in enumerate(stream, 1):
            line = raw.removeprefix(codecs.BOM_UTF8).decode("latin-1").strip()
            if line.startswith("!END_OF_HEADER"):
                return XdsHeader(keywords, sets, _items(keywords, listed), number)
            if line and not line.startswith("!"):
                raise UnusableError(f"line {number} comes before !END_OF_HEADER but lacks the '!'")
            if of_set := re.match(r"!\s*ISET=\s*(\d+)(.*)", line):
                sets.setdefault(int(of_set[1]), Keywords()).read(of_set[2])
            elif re.fullmatch(r"!\s*(\w+,)+\w*", line):
                listed += re.findall(r"\w+", line)
            else:
                keywords.read(line)
    raise UnusableError("no line reads !END_OF_HEADER: the file is truncated, or has no line feeds")


def read_columns(path: Path, header: XdsHeader, wanted: Sequence[str]) -> Iterator[dict[str, F32]]:
    """Those of the wanted items that the file has, a block of lines at a time."""
    positions = {name: header.items.index(name) for name in wanted if name in header.items}
    for block, first_line in _blocks(path, header.lines):
        if _DATA_LINE.search(block):
            table = _parse(block, len(header.items), first_line)
            yield {name: table[:, at].copy() for name, at in positions.items()}


def _items(keywords: Keywords, listed: list[str]) -> list[str]:
    positions = {
        int(keywords.number(keyword, 0)): keyword.removeprefix("ITEM_")
        for keyword in keywords
        if keyword.startswith("ITEM_")
    } or dict(enumerate(listed, 1))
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
        block = stream.read(_BLOCK_BYTES) + stream.readline()
        while (end := _end_of_data(block)) < 0:
            # Looking ahead keeps half a last line from being reported as a malformed one.
            following = stream.read(_BLOCK_BYTES) + stream.readline()
            if not following:
                raise UnusableError("the file is truncated: it has no !END_OF_DATA")
            yield block, first_line
            first_line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            block = following
        # Reading to the end also makes a decompressor verify its checksum.
        if _DATA_LINE.search((block[end:] + stream.read()).rstrip(b"\x1a\0")):
            raise UnusableError("more data follow !END_OF_DATA; give each file separately")
        yield block[:end], first_line


def _end_of_data(block: bytes) -> int:
    # One character is found many times as fast as a word.
    mark = block.find(b"!")
    return mark if mark < 0 else block.find(_END_OF_DATA, mark)


def _parse(block: bytes, items: int, first_line: int) -> F32:
    if (table := parse_lines(block, items)) is not None:
        return table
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
