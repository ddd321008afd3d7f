"""Which columns of an MTZ file hold unmerged intensities, and the files that hold none."""

import re

import numpy as np

from jfmerge.formats import mtz_batches as layout
from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.index_survey import IndexSurvey, survey_indices
from jfmerge.formats.laue import laue_data, refuse_wavelength_by_row
from jfmerge.formats.mtz_file import MtzFile
from jfmerge.formats.row_building import located, whole_numbers
from jfmerge.records.source import PIECE_ROWS
from jfmerge.records.sweep import Cell

WAVELENGTH = "WAVELENGTH"

_OPTIONAL = ("LP", "QE", "SCALEUSED", "FRACTIONCALC", "XDET", "YDET", "ROT", "MPART", "FLAG")
# LAMBDA in the Daresbury programs, Wavelength in careless, wavelength in laue-dials.
_WAVELENGTH_LABEL = re.compile(r"(?!SIG|D|.*ID$).*(LAMB|LAMD|WAVE|WAVL|WVL).*|LAM|WAV|WL|WLEN")
_LAUE_DATA_TYPE = 3
_LAUE_SAMPLE_ROWS = 100_000

PARTIAL = 256  # Added to ISYM.


def column_positions(mtz: MtzFile) -> dict[str, int]:
    """Where each column is that the reader uses, under its usual label."""
    positions = dict(zip("HKL", mtz.index_positions(), strict=True))
    isym, batch = mtz.position("M/ISYM", "Y"), mtz.position("BATCH", "B")
    wavelengths = _wavelength_positions(mtz, batch)
    if batch is None:
        raise UnusableError("this MTZ file is merged (it lacks BATCH); unmerged data are needed")
    found = {"M/ISYM": isym, "BATCH": batch, WAVELENGTH: next(iter(wavelengths), None)}
    found |= {label: mtz.position(label) for label in _OPTIONAL}
    positions |= {label: at for label, at in found.items() if at is not None}
    kinds = {
        label: (value, sigma)
        for label in ("I", "ISUM", "IPR")
        if (value := mtz.position(label)) is not None
        if (sigma := mtz.position(f"SIG{label}")) is not None
    }
    if not kinds and mtz.types.count("J") == 1:
        value = mtz.types.index("J")
        kinds = {} if (sigma := mtz.sigma_position(value)) is None else {"I": (value, sigma)}
    if not kinds:
        raise UnusableError(
            f"no intensities: I and SIGI, or IPR and SIGIPR, are not among {' '.join(mtz.labels)}"
        )
    first, *others = kinds
    positions["I"], positions["SIGI"] = kinds[first]
    if "IPR" in others:
        positions["IPR"], positions["SIGIPR"] = kinds["IPR"]
    return positions


def names_operators(mtz: MtzFile) -> bool:
    """Whether M/ISYM names any operator but the identity. If not, the indices stand as listed."""
    if (at := mtz.position("M/ISYM", "Y")) is None:
        return False
    return any((table[:, at] % PARTIAL > 1).any() for table in mtz.tables(_LAUE_SAMPLE_ROWS))


def survey_listed_indices(mtz: MtzFile, cell: Cell) -> IndexSurvey:
    """For a file without symmetry numbers, which is refused if it is merged."""
    parts, positions = [np.zeros((0, 3), np.int16)], mtz.index_positions()
    for table in mtz.tables(PIECE_ROWS):
        hkl = table[:, positions]
        parts.append(whole_numbers(hkl[located(*hkl.T)], np.int16, "index"))
    if not len(hkl := np.concatenate(parts)):
        raise UnusableError("no row has an index")
    survey = survey_indices(hkl, mtz.space_group(cell).operations())
    # A narrow sweep also holds nothing twice, but it does not fill an asymmetric unit.
    if survey.repeats == 0 and survey.fills_unit and survey.unused_rotations == survey.rotations:
        raise UnusableError(
            "this MTZ file is merged (it has each reflection once, and no use for M/ISYM); "
            "unmerged data are needed"
        )
    return survey


def _wavelength_positions(mtz: MtzFile, batch: int | None) -> list[int]:
    """The columns that give each batch's wavelength. Laue data are refused."""
    if (mtz.batches.integers[:, layout.DATA_TYPE] == _LAUE_DATA_TYPE).any():
        raise laue_data("its batch headers say so")
    found = [
        at
        for at, (label, kind) in enumerate(zip(mtz.labels, mtz.types, strict=True))
        if kind not in "HBYI" and _WAVELENGTH_LABEL.fullmatch(label.upper())
    ]
    if found and (table := next(mtz.tables(_LAUE_SAMPLE_ROWS), None)) is not None:
        frame = np.zeros(len(table)) if batch is None else table[:, batch]
        for at in found:
            refuse_wavelength_by_row(table[:, at], frame, f"the column {mtz.labels[at]}")
    return found
