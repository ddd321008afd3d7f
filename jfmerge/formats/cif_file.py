"""The CIF container: blocks, their crystal, and columns of numbers."""

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.file_content import UnusableError, open_stream
from jfmerge.formats.row_building import whole_numbers
from jfmerge.formats.sweep_checks import checked_cell
from jfmerge.records.arrays import F64, I32
from jfmerge.records.sweep import Cell

CELL_ITEMS = ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma")
_SYMBOLS = ("_symmetry.space_group_name_H-M", "_space_group.name_H-M_alt")
_NUMBERS = ("_symmetry.Int_Tables_number", "_space_group.IT_number")
_OPERATORS = ("_space_group_symop.operation_xyz", "_symmetry_equiv.pos_as_xyz")


def mentions(path: Path, tag: str) -> bool:
    """Without parsing the file, or holding it."""
    wanted, tail = tag.lower().encode(), b""
    with open_stream(path) as stream:
        while piece := stream.read(1 << 20):
            if wanted in (tail + piece).lower():
                return True
            tail = piece[-len(wanted) :]
    return False


def read_blocks(path: Path, whole_lines: bool = False) -> list[gemmi.cif.Block]:
    """CIF has no end mark, so `whole_lines` takes an unfinished last line for a cut."""
    with open_stream(path) as stream:
        content = stream.read().removeprefix(codecs.BOM_UTF8)
    last_line = content[content.rfind(b"\n") + 1 :]
    if whole_lines and last_line and not last_line.startswith(b"#"):
        raise UnusableError("the mmCIF file is truncated: its last line does not end")
    try:
        return list(gemmi.cif.read_string(content))
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split()).removeprefix("data:").removeprefix("string:")
        raise UnusableError(f"the mmCIF file is damaged or truncated ({cause})") from error


def has(block: gemmi.cif.Block, tag: str) -> bool:
    return bool(block.find_values(tag))


def texts(block: gemmi.cif.Block, tag: str) -> list[str]:
    """The values of a short column without their quotes; empty strings for ? and ."""
    return [gemmi.cif.as_string(value) for value in block.find_values(tag)]


def words(block: gemmi.cif.Block, tag: str) -> NDArray[Any]:
    """The values of a long column, as they are written."""
    return np.array(list(block.find_values(tag)), np.str_)


def numbers(block: gemmi.cif.Block, tag: str) -> F64:
    """NaN for what is not a number; empty without the tag."""
    column = block.find_values(tag)
    return np.fromiter(map(gemmi.cif.as_number, column), np.float64, len(column))


def indices(block: gemmi.cif.Block, category: str) -> I32:
    hkl = [numbers(block, f"{category}.index_{name}") for name in "hkl"]
    if not len(hkl[0]) == len(hkl[1]) == len(hkl[2]) > 0:
        raise UnusableError(f"{category} lacks index_h, index_k or index_l")
    return whole_numbers(np.stack(hkl, axis=1), np.int32, "index")


def crystal_of(blocks: Sequence[gemmi.cif.Block]) -> tuple[gemmi.SpaceGroup, Cell]:
    """Each from the first block that has it, since deposited files often say it only once."""
    cells = ([numbers(block, f"_cell.{name}")[:1] for name in CELL_ITEMS] for block in blocks)
    found = (values for values in map(np.concatenate, cells) if np.isfinite(values).any())
    if (values := next(found, None)) is None:
        raise UnusableError("the file gives no unit cell")
    cell = checked_cell(values)
    group = next(filter(None, (_space_group(block, cell) for block in blocks)), None)
    if group is None:
        raise UnusableError("the file gives no space group")
    return group, cell


def _space_group(block: gemmi.cif.Block, cell: Cell) -> gemmi.SpaceGroup | None:
    for tag in _OPERATORS:
        operators = [gemmi.Op(text) for text in texts(block, tag) if text]
        if operators and (group := gemmi.find_spacegroup_by_ops(gemmi.GroupOps(operators))):
            return group
    for tag in (*_SYMBOLS, *_NUMBERS):
        for symbol in filter(None, texts(block, tag)):
            # The angles tell rhombohedral axes from hexagonal ones.
            if group := gemmi.find_spacegroup_by_name(symbol, cell[3], cell[5]):
                return group
            raise UnusableError(f"the space group '{symbol}' is not known")
    return None
