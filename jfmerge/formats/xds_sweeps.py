"""The sweeps that the header of an XDS file describes."""

import gemmi
import numpy as np

from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.sweep_checks import checked_cell, checked_frame_count, checked_shape, unit
from jfmerge.formats.xds_text import Keywords
from jfmerge.records.arrays import F32, I32, I64
from jfmerge.records.sweep import Geometry, Sweep

# A centre can lie outside the sweep by part of a rocking width; further means a wrong header.
_OVERHANG_DEGREES = 10
_OVERHANG_FRAMES = 10


def describe_sweep(keywords: Keywords, space_group: str, z: F32, name: str, scaled: bool) -> Sweep:
    """`z` is used where the header has no DATA_RANGE, and must then be that of every row."""
    oscillation = keywords.number("OSCILLATION_RANGE", 0)
    if "OSCILLATION_RANGE" in keywords and oscillation == 0:
        raise UnusableError("OSCILLATION_RANGE is 0: these are stills, not rotation data")
    starting_frame = int(keywords.number("STARTING_FRAME", 1))
    if (data_range := keywords.numbers("DATA_RANGE", 2)) is not None:
        first, last = map(int, data_range)
    else:
        first, last = (int(number) for number in _frame_numbers(np.array([z.min(), z.max()])))
        if starting_frame - _overhang(oscillation) <= first < starting_frame <= last:
            first = starting_frame
        first = max(first, min(starting_frame, 1))
        last = max(first, last)
    frames = checked_frame_count(last - first + 1)
    if abs(first) > 1e9:
        raise UnusableError(f"a sweep cannot begin with frame {first}")
    mosaicity = keywords.number("REFLECTING_RANGE_E.S.D.", 0)
    return Sweep(
        cell=checked_cell(_required(keywords, "UNIT_CELL_CONSTANTS", 6)),
        space_group=space_group,
        wavelength=max(keywords.number("X-RAY_WAVELENGTH", 0), 0.0),
        frames=frames,
        name=name,
        first_frame=first,
        start_angle=keywords.number("STARTING_ANGLE", 0) + (first - starting_frame) * oscillation,
        oscillation=oscillation,
        scaled=scaled,
        mosaicity=np.full(frames, mosaicity) if mosaicity > 0 else None,
        detector_shape=checked_shape(keywords.number("NY", 0), keywords.number("NX", 0)),
    )


def frames_of(z: F32, sweep: Sweep) -> I64:
    """The frame of each centre, from 0. One just outside the sweep goes to the nearest end."""
    frame = _frame_numbers(z) - sweep.first_frame
    inside = np.clip(frame, 0, sweep.frames - 1)
    if (far := np.abs(frame - inside) > _overhang(sweep.oscillation)).any():
        raise UnusableError(
            f"a reflection at frame position {z[far][0]:.1f} is far outside the sweep, "
            f"frames {sweep.first_frame} to {sweep.first_frame + sweep.frames - 1}"
        )
    return inside


def geometry_candidates(keywords: Keywords) -> list[Geometry]:
    names = [f"UNIT_CELL_{axis}-AXIS" for axis in "ABC"]
    names += ["ROTATION_AXIS", "INCIDENT_BEAM_DIRECTION"]
    if any(name not in keywords for name in names):
        return []
    vectors = np.array([_required(keywords, name, 3) for name in names])
    return [Geometry(np.linalg.pinv(vectors[:3]), unit(vectors[3]), unit(vectors[4]))]


def space_group_of(keywords: Keywords, hkl: I32) -> str:
    """The header has only a number: take the usual setting unless cell or centring deny it."""
    number = int(_required(keywords, "SPACE_GROUP_NUMBER", 1)[0]) or 1
    if not 1 <= number <= 230:
        raise UnusableError(f"SPACE_GROUP_NUMBER={number} is not a space group")
    cell = gemmi.UnitCell(*checked_cell(_required(keywords, "UNIT_CELL_CONSTANTS", 6)))
    usual = gemmi.find_spacegroup_by_number(number)
    others = (group for group in gemmi.spacegroup_table_itb() if group.number == number)
    for group in (usual, *others):
        centring = np.array(group.operations().cen_ops)
        allowed = not (hkl @ centring.T % gemmi.Op.DEN).any()
        if allowed and cell.is_compatible_with_spacegroup(group, 0.01 * cell.volume ** (2 / 3)):
            return group.xhm()
    return usual.xhm()


def _required(keywords: Keywords, keyword: str, count: int) -> list[float]:
    if (values := keywords.numbers(keyword, count)) is None:
        raise UnusableError(f"the header lacks {keyword}")
    return values.tolist()


def _frame_numbers(z: F32) -> I64:
    if not (np.abs(z) < 1e9).all():
        raise UnusableError("the frame position of a reflection is not a usable number")
    return np.floor(z).astype(np.int64) + 1


def _overhang(oscillation: float) -> float:
    # XSCALE may not tell the oscillation; frames are seldom finer than 0.05°.
    return max(_OVERHANG_FRAMES, _OVERHANG_DEGREES / (abs(oscillation) or 0.05))
