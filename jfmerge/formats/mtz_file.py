"""The MTZ container: header records, batch headers and the table of numbers.

Parsed here because gemmi cannot stream the table, read from memory, or swap the bytes of the batch
headers in a big-endian file.
"""

import io
import shlex
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import gemmi
import numpy as np

from jfmerge.formats.file_content import SeekableContent, UnusableError
from jfmerge.formats.mtz_batches import FLOATS, INTEGERS, BatchHeaders
from jfmerge.records.arrays import F32

_RECORD = 80
_TABLE_START = 80
_TRUNCATED = "the MTZ file is truncated: its header, which comes last, is missing or incomplete"


@dataclass
class Dataset:
    cell: list[float] = field(default_factory=list)
    wavelength: float = 0.0


class MtzFile:
    def __init__(self, path: Path) -> None:
        self.title = ""
        self.history: list[str] = []
        self.labels: list[str] = []
        self.types: list[str] = []
        self.rows = 0
        self.cell: list[float] = []
        self.operators: list[gemmi.Op] = []
        self.datasets: dict[int, Dataset] = {}
        self._symbol = ""
        self._missing = float("nan")
        self._content = SeekableContent(path)
        with self._content.open() as file:
            header_start = self._read_start(file.read(_TABLE_START))
            if not _TABLE_START <= header_start < file.seek(0, io.SEEK_END):
                raise UnusableError(_TRUNCATED)
            file.seek(header_start)
            header = io.BytesIO(file.read())
        while (record := _next_record(header)).strip() != "END":
            self._read_main_record(record)
        self.batches = self._read_history_and_batches(header)
        if _TABLE_START + 4 * self.rows * len(self.labels) != header_start:
            raise UnusableError("the MTZ file is damaged: its table and its header differ in size")

    def space_group(self) -> gemmi.SpaceGroup:
        """By the operators where they are a known setting, since symbols are ambiguous."""
        group = self.operators and gemmi.find_spacegroup_by_ops(gemmi.GroupOps(self.operators))
        group = group or gemmi.find_spacegroup_by_name(self._symbol, self.cell[3], self.cell[5])
        if not group:
            raise UnusableError(f"the space group '{self._symbol}' is not known")
        return group

    def tables(self, most_rows: int) -> Iterator[F32]:
        """(rows, columns) slices of the table, with NaN for what is missing."""
        with self._content.open() as file:
            file.seek(_TABLE_START)
            for start in range(0, self.rows, most_rows):
                shape = (min(most_rows, self.rows - start), len(self.labels))
                stored = np.frombuffer(file.read(4 * shape[0] * shape[1]), self._order + "f4")
                table = stored.astype(np.float32, copy=False).reshape(shape)
                if not np.isnan(self._missing):
                    table = np.where(table == np.float32(self._missing), np.float32("nan"), table)
                yield table

    def _read_start(self, start: bytes) -> int:
        if len(start) < _TABLE_START:
            raise UnusableError(_TRUNCATED)
        # The upper half of this byte of the machine stamp is 1 for big-endian, 4 for little.
        self._order = ">" if start[9] >> 4 == 1 else "<"
        (word,) = struct.unpack_from(self._order + "i", start, 4)
        if word == -1:  # Beyond 8 GB the position takes 64 bits.
            (word,) = struct.unpack_from(self._order + "q", start, 12)
        return 4 * (word - 1)

    def _read_main_record(self, record: str) -> None:
        keyword, _, text = record.partition(" ")
        words = text.split()
        match keyword[:4].upper():
            case "TITL":
                self.title = text.strip()
            case "NCOL":
                self.rows = int(words[1])
            case "CELL":
                self.cell = [float(word) for word in words]
            case "SYMI":
                self._symbol = "".join(shlex.split(text)[4:5])
            case "SYMM":
                self.operators.append(gemmi.Op("".join(words)))
            case "VALM":
                self._missing = float(words[0])
            case "COLU":
                self.labels.append(words[0])
                self.types.append(words[1])
            case "DCEL":
                self._dataset(words[0]).cell = [float(word) for word in words[1:]]
            case "DWAV":
                self._dataset(words[0]).wavelength = float(words[1])

    def _dataset(self, number: str) -> Dataset:
        return self.datasets.setdefault(int(number), Dataset())

    def _read_history_and_batches(self, header: io.BytesIO) -> BatchHeaders:
        numbers: list[int] = []
        blocks: list[bytes] = []
        while not (record := _next_record(header)).startswith("MTZENDOFHEADERS"):
            if record.startswith("MTZHIST"):
                self.history = [_next_record(header) for _ in range(int(record.split()[1]))]
            elif record.startswith("BH "):
                number, _, integers, floats = map(int, record.split()[1:5])
                _next_record(header)  # The title.
                block = header.read(4 * (integers + floats))
                # Any other size is not an orientation block, so there is nothing to use.
                if (integers, floats) == (INTEGERS, FLOATS):
                    numbers.append(number)
                    blocks.append(block)
        words = np.frombuffer(b"".join(blocks), self._order + "i4").reshape(-1, INTEGERS + FLOATS)
        number_array, first = np.unique(np.array(numbers, np.int64), return_index=True)
        if len(first) < len(numbers):
            raise UnusableError("two batch headers have the same number")
        return BatchHeaders(
            number_array,
            words[first, :INTEGERS].astype(np.int64),
            words.view(self._order + "f4")[first, INTEGERS:].astype(np.float64),
        )


def _next_record(header: io.BytesIO) -> str:
    record = header.read(_RECORD)
    if len(record) < _RECORD and not record.startswith(b"MTZENDOFHEADERS"):
        raise UnusableError(_TRUNCATED)
    return record.decode("latin-1").replace("\0", " ")
