"""The cell and space group of a Scalepack or SHELX file, which it does not hold itself."""

from pathlib import Path
from typing import NamedTuple

import gemmi

from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.read_options import ReadOptions
from jfmerge.formats.sweep_checks import checked_cell, checked_group
from jfmerge.records.source import Notice
from jfmerge.records.sweep import Cell

CELL_FROM_REFERENCE = "cell_from_reference"


class GivenCell(NamedTuple):
    cell: Cell
    reference_group: gemmi.SpaceGroup | None = None
    """Where the cell is the reference's."""
    notices: tuple[Notice, ...] = ()


def find_cell(path: Path, beside: Cell | None, options: ReadOptions, advice: str) -> GivenCell:
    """That of the option, else of a file beside this one, else of the reference."""
    if (cell := options.cell or beside) is not None:
        return GivenCell(checked_cell(cell))
    if not options.references:
        raise UnusableError(advice)
    from jfmerge.formats.reference_file import read_reference

    reference = read_reference(options.references[0])
    message = (
        f"{path.name}: the file has no cell, so that of {reference.name} is taken, on the same "
        "axes; --cell gives the crystal's own"
    )
    group = checked_group(reference.space_group, reference.cell)
    return GivenCell(reference.cell, group, (Notice(CELL_FROM_REFERENCE, message),))
