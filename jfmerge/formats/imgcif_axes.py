"""The imgCIF categories that some beamlines add to a miniCBF header.

They know what the short header cannot say: a detector on its side, a tilt, the 2θ arm's axis.
"""

from dataclasses import replace
from typing import Any

import gemmi
import numpy as np

from jfmerge.formats.axis_chain import (
    LONGEST_CHAIN,
    Axis,
    BrokenChainError,
    carried,
    direction,
    placed,
    unplaced,
)
from jfmerge.formats.frame_header import FrameHeader, positive
from jfmerge.records.arrays import F64

Row = dict[str, Any]

# imgCIF's z points at the source.
_TO_XDS = np.array([1.0, -1.0, -1.0])


@np.errstate(all="ignore")
def with_imgcif(header: FrameHeader, text: str) -> FrameHeader:
    """`text` is the file up to its `_array_data.data`."""
    if "_array_structure_list_axis." not in text.lower():
        return header
    try:
        block = gemmi.cif.read_string(text)[0]
        wavelengths = _rows(block, "diffrn_radiation_wavelength") or [{}]
        intensities = _rows(block, "array_intensities") or [{}]
        header = replace(
            header,
            wavelength=header.wavelength or positive(_number(wavelengths[0], "wavelength")),
            saturation=header.saturation or int(_number(intensities[0], "overload")) or None,
        )
        return _placed(header, block)
    except BrokenChainError as error:
        return unplaced(header, error)
    except (LookupError, ValueError, TypeError, OverflowError, RuntimeError) as error:
        return unplaced(header, BrokenChainError(f"its imgCIF axes cannot be followed ({error})"))


def _placed(header: FrameHeader, block: Any) -> FrameHeader:
    dimensions = sorted(_rows(block, "array_structure_list"), key=lambda row: row["precedence"])
    if len(dimensions) != 2:
        raise BrokenChainError("the detector is not one flat array")
    pixels = {row["axis_set_id"]: row for row in _rows(block, "array_structure_list_axis")}
    axes = {row["id"]: row for row in _rows(block, "axis")}
    settings = {row["axis_id"]: row for row in _rows(block, "diffrn_scan_frame_axis")}
    own = [pixels[row["axis_set_id"]] for row in dimensions]
    names = [row["axis_id"] for row in own]
    # One pixel axis rides on the other, so the longer chain has both.
    chain = max((_chain(name, axes) for name in names), key=len)
    links = [_axis(axes[name], settings.get(name, {})) for name in chain]
    steps = np.array(
        [
            direction(_vector(axes[row["axis_id"]], "vector"))
            * _number(row, "displacement_increment")
            for row in own
        ]
    )
    if any(str(row.get("direction")).lower() == "decreasing" for row in dimensions):
        raise BrokenChainError("pixels are stored in decreasing order")
    # The offsets lead to the first pixel's corner: that agrees with the same files' Beam_xy.
    inner = sum(name in names for name in chain)
    return placed(header, carried(np.zeros(3), links[:inner]), steps, links[inner:])


def _chain(name: str, axes: dict[str, Row]) -> list[str]:
    chain = [name]
    while below := axes[chain[-1]].get("depends_on"):
        chain.append(below)
        if len(chain) > LONGEST_CHAIN:
            raise BrokenChainError("the detector's axes depend on each other in a circle")
    return chain


def _axis(row: Row, setting: Row) -> Axis:
    rotates = str(row["type"]).lower() == "rotation"
    value = _number(setting, "angle" if rotates else "displacement")
    return Axis(rotates, _vector(row, "vector"), value, _vector(row, "offset"))


def _rows(block: Any, category: str) -> list[Row]:
    columns = {tag.lower(): x for tag, x in block.get_mmcif_category(f"_{category}.").items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _number(row: Row, name: str) -> float:
    # gemmi gives None for ? and False for a full stop.
    return float(row.get(name) or 0)


def _vector(row: Row, name: str) -> F64:
    return np.array([_number(row, f"{name}[{index}]") for index in (1, 2, 3)]) * _TO_XDS
