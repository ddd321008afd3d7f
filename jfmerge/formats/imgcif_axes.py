"""The imgCIF categories that some beamlines add to a miniCBF header.

They know what the short header cannot say: a detector on its side, a tilt, the 2θ arm's axis.
"""

from dataclasses import replace
from itertools import product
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
from jfmerge.formats.frame_header import FrameHeader, positive, stated_response
from jfmerge.records.arrays import F64

Row = dict[str, Any]

# imgCIF's z points at the source.
_TO_XDS = np.array([1.0, -1.0, -1.0])


@np.errstate(all="ignore")
def with_imgcif(header: FrameHeader, text: str) -> FrameHeader:
    """`text` is the file up to its `_array_data.data`."""
    has_axes = "_array_structure_list_axis." in text.lower()
    if not has_axes and "_array_intensities." not in text.lower():
        return header
    try:
        block = gemmi.cif.read_string(text)[0]
        wavelengths = _rows(block, "diffrn_radiation_wavelength") or [{}]
        intensities = _rows(block, "array_intensities") or [{}]
        header = replace(
            header,
            wavelength=header.wavelength or positive(_number(wavelengths[0], "wavelength")),
            saturation=header.saturation or int(_number(intensities[0], "overload")) or None,
            **_response(intensities[0]),
        )
        return _placed(header, block) if has_axes else header
    except BrokenChainError as error:
        return unplaced(header, error)
    except (LookupError, ValueError, TypeError, OverflowError, RuntimeError) as error:
        if not has_axes:
            return header
        return unplaced(header, BrokenChainError(f"its imgCIF axes cannot be followed ({error})"))


def _response(row: Row) -> dict[str, Any]:
    """Photons are (reading × scaling + offset) / gain, where the linearity names those terms."""
    linearity = str(row.get("linearity")).lower()
    scaling = (_number(row, "scaling") if "scaling" in linearity else 0) or 1.0
    offset = _number(row, "offset") if "offset" in linearity else 0.0
    return stated_response((_number(row, "gain") or 1.0) / scaling, -offset / scaling)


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
    vectors = np.array([direction(_vector(axes[name], "vector")) for name in names])
    inner = sum(name in names for name in chain)
    base = carried(np.zeros(3), links[:inner])
    found = []
    for runs in product(*map(_pixel_runs, dimensions, own, header.shape[::-1])):
        edges, steps = np.transpose(runs)
        found.append(
            placed(header, base + edges @ vectors, steps[:, None] * vectors, links[inner:])
        )
    first = next(filter(_faces_crystal, found), found[0])
    return replace(first, alternatives=tuple(each for each in found if each is not first))


def _pixel_runs(dimension: Row, pixels: Row, count: int) -> list[tuple[float, float]]:
    """Along one axis in mm: the outer edge of the first stored pixel, and the step to the next.

    Pixels stay in the stored order, in which integrators give their positions. The displacement is
    that of the first stored pixel, but for a decreasing index the dictionary leaves open whether
    the increment follows the storage or the index. The last answer mirrors the first, for a writer
    that gives the displacement of index 1.
    """
    step = _number(pixels, "displacement_increment")
    # With a displacement of 0 the offsets lead to the corner, as the same files' Beam_xy shows.
    centre = _number(pixels, "displacement") or step / 2
    edge = centre - step / 2
    if str(dimension.get("direction")).lower() != "decreasing":
        return [(edge, step)]
    return [(edge, step), (edge + step, -step), (edge + count * step, -step)]


def _faces_crystal(header: FrameHeader) -> bool:
    """Whether the normal from the crystal falls on the pixels."""
    assert header.origin is not None and header.pixel_size is not None
    foot = -np.array([header.fast_axis, header.slow_axis]) @ header.origin / header.pixel_size
    return bool(((foot >= 0) & (foot <= header.shape[::-1])).all())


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
    # gemmi gives None for ? and False for a full stop. An uncertainty may follow in brackets.
    return float(str(row.get(name) or 0).partition("(")[0])


def _vector(row: Row, name: str) -> F64:
    return np.array([_number(row, f"{name}[{index}]") for index in (1, 2, 3)]) * _TO_XDS
