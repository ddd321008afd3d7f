"""Reading jfmerge's own merged.mtz and unmerged.mtz back into the records that they came from."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.exports.mtz import FULL_COLUMNS, MERGED_COLUMNS, UnmergedHeaders
from jfmerge.formats.files import UnusableError, blamed_on, written_to
from jfmerge.formats.mtz import MtzFile
from jfmerge.records.arrays import F32, F64, I16, Mask
from jfmerge.records.merged import MergedReflections, ScaledFulls
from jfmerge.records.sweep import Cell


def as_gemmi(write: Callable[[Path], None]) -> gemmi.Mtz:
    """Returns the MTZ file that `write` makes, which is kept only for as long as gemmi reads it."""
    with TemporaryDirectory(prefix="jfmerge-") as folder:
        with written_to(path := Path(folder) / "table.mtz"):
            write(path)
        mtz = gemmi.read_mtz_file(str(path))
    # reciprocalspaceship takes the wavelength of the indices' data set, which is 0 in a file.
    mtz.datasets[0].wavelength = mtz.datasets[1].wavelength
    return mtz


def read_merged(
    path: Path, space_group: str, cell: Cell, wavelength: float, on_ice: Callable[[F64], Mask]
) -> MergedReflections:
    """Returns the reflections of a merged file. `on_ice` marks the resolutions of ice rings."""
    with blamed_on(path):
        _, hkl, column = _opened(path, space_group, cell)
        indices, operations = hkl.astype(np.int32), gemmi.SpaceGroup(space_group).operations()
        d = gemmi.UnitCell(*cell).calculate_d_array(indices).astype(np.float64)
        values: dict[str, Any] = {
            name: column(label).astype(np.float64) for label, _, name in MERGED_COLUMNS
        }
        return MergedReflections(
            space_group=space_group,
            cell=cell,
            wavelength=wavelength,
            hkl=hkl,
            d=d,
            free_flag=column("FreeR_flag").astype(np.uint8),
            observations=column("N").astype(np.int32),
            epsilon=operations.epsilon_factor_without_centering_array(indices).astype(np.uint8),
            centric=operations.centric_flag_array(indices),
            on_ice_ring=on_ice(d),
            **values,
        )


def read_fulls(path: Path, space_group: str, cell: Cell) -> tuple[ScaledFulls, UnmergedHeaders]:
    """Returns the rows of an unmerged file, in its order, and its headers."""
    with blamed_on(path):
        file, hkl, column = _opened(path, space_group, cell)
        batches, batch = file.batches, column("BATCH")
        if not np.isin(batch, batches.numbers).all():
            raise UnusableError("a batch has no header")
        fulls = ScaledFulls(
            hkl=hkl,
            isym=column("M/ISYM").astype(np.uint8),
            frame=batches.numbers.searchsorted(batch).astype(np.int32),
            **{name: column(label) for label, _, name in FULL_COLUMNS},
        )
    words: list[NDArray[Any]] = [
        batches.integers.astype(np.int32),
        batches.floats.astype(np.float32),
    ]
    data_sets = [
        ("/".join(each.names.values()), each.wavelength) for n, each in file.datasets.items() if n
    ]
    blocks = np.hstack([np.ascontiguousarray(each).view(np.uint8) for each in words])
    numbers = batches.numbers.astype(np.int32)
    return fulls, UnmergedHeaders(space_group, cell, data_sets, numbers, blocks)


def _opened(path: Path, space_group: str, cell: Cell) -> tuple[MtzFile, I16, Callable[[str], F32]]:
    """Returns the file, its indices, and a function that gives a column by its label."""
    file = MtzFile(path)
    if file.space_group(cell).operations() != gemmi.SpaceGroup(space_group).operations():
        raise UnusableError(f"it is not in the job's space group, {space_group}")
    table = file.table(slice(0, file.rows))

    def column(label: str) -> F32:
        if (position := file.position(label)) is None:
            raise UnusableError(f"it has no column {label}")
        return table[:, position].copy()

    return file, table[:, file.index_positions()].astype(np.int16), column
