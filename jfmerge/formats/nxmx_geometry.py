"""The geometry in an NXmx file, or in the master file of an older Eiger."""

import posixpath
from dataclasses import replace
from typing import Any

import h5py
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
from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.frame_header import (
    FrameHeader,
    positive,
    positive_pair,
    stated_position,
    stated_response,
)
from jfmerge.formats.nexus_values import ANGLES, WAVELENGTHS, attribute, groups_of_class
from jfmerge.records import limits
from jfmerge.records.arrays import F64
from jfmerge.records.detector import as_vector

# NeXus has y up and x to the left; this turns it into XDS's frame, and back.
TO_XDS = np.array([-1.0, -1.0, 1.0])

_MILLIMETRES = dict.fromkeys(("m", "metre", "metres", "meter", "meters"), 1e3)
_MILLIMETRES |= dict.fromkeys(("mm", "millimetre", "millimetres", "millimeter", "millimeters"), 1.0)
_MILLIMETRES |= dict.fromkeys(("um", "µm", "μm", "micron", "microns", "micrometer"), 1e-3)
_MILLIMETRES |= {"cm": 10.0}
# Modules may lie this many pixels from their place in one flat grid.
_MODULE_TOLERANCE = 2


def detector_group(entry: Any) -> Any:
    """The entry's NXdetector, or None."""
    instruments = groups_of_class(entry, "NXinstrument", "instrument")
    found = [x for group in instruments for x in groups_of_class(group, "NXdetector", "detector")]
    return max(found, key=lambda group: group.name.endswith("/detector"), default=None)


@np.errstate(all="ignore")
def read_nxmx_header(entry: Any, shape: tuple[int, int], dtype: str) -> FrameHeader:
    """Shape and type are those of the frames: `data_size` is often written in the wrong order."""
    header = _with_beam(FrameHeader(shape=shape, dtype=dtype), entry)
    if (detector := detector_group(entry)) is None:
        return header
    header = replace(_with_plain_fields(header, detector), **_response(entry, detector))
    modules = groups_of_class(detector, "NXdetector_module", "module")
    modules = [module for module in modules if "fast_pixel_direction" in module]
    try:
        return _with_modules(header, modules) if modules else _with_dectris_axes(header, detector)
    except BrokenChainError as error:
        return unplaced(header, error)


def _with_beam(header: FrameHeader, entry: Any) -> FrameHeader:
    holders = groups_of_class(entry, "NXinstrument", "instrument")
    holders += groups_of_class(entry, "NXsample", "sample")
    beams = [beam for holder in holders for beam in groups_of_class(holder, "NXbeam", "beam")]
    stated = [_number(beam.get("incident_wavelength"), WAVELENGTHS) for beam in beams]
    stated += [_number(holder.get("monochromator/wavelength"), WAVELENGTHS) for holder in holders]
    header = replace(header, wavelength=next(filter(None, map(positive, stated)), None))
    # NXmx has changed the spelling.
    names = ("incident_polarisation_stokes", "incident_polarization_stokes")
    for stokes in (_values(beam.get(name)) for beam in beams for name in names):
        if len(stokes) >= 4 and stokes[0] > 0 and np.isfinite(stokes[:3]).all():
            q, u = stokes[1:3] / stokes[0]
            # Of the two principal planes, the one nearer to the horizontal.
            sign = -1.0 if q < 0 else 1.0
            angle = np.arctan2(sign * u, abs(q)) / 2
            return replace(
                header,
                polarisation=round(float(1 + sign * np.hypot(q, u)) / 2, 12),
                polarisation_normal=as_vector((-np.sin(angle), np.cos(angle), 0)),
            )
    return header


def _response(entry: Any, detector: Any) -> dict[str, Any]:
    """NXmx has photons as (reading + offset) × scale factor. Some writers give a gain instead."""
    groups = [*groups_of_class(entry, "NXdata", "data"), detector]

    def single(*names: str) -> float | None:
        # A value for each pixel or frame is passed over, and the frames' scatter decides.
        fields = (group.get(name) for group in groups for name in names)
        return next((_number(x) for x in fields if getattr(x, "size", 0) == 1), None)

    factor = positive(single("data_scale_factor", "scaling_factor"))
    offset = single("data_offset", "offset") or 0.0
    return stated_response(1 / factor if factor else single("gain"), -offset)


def _with_plain_fields(header: FrameHeader, detector: Any) -> FrameHeader:
    def length(name: str) -> float | None:
        return positive(_number(detector.get(name), _MILLIMETRES, "m"))

    pixel_size = positive_pair(length("x_pixel_size"), length("y_pixel_size"))

    def centre(name: str, along: int) -> float | None:
        field = detector.get(name)
        if field is not None and attribute(field, "units").lower() in _MILLIMETRES:
            value = _number(field, _MILLIMETRES)
            return value / pixel_size[along] if pixel_size and value is not None else None
        return _number(field)

    cutoffs = ("saturation_value", "detectorSpecific/countrate_correction_count_cutoff")
    stated = (positive(_number(detector.get(name))) for name in cutoffs)
    saturation = next(filter(None, stated), None)
    # The frames may have been stored in a wider type than the one whose top marks bad pixels.
    if (bits := _number(detector.get("bit_depth_image"))) in (8, 16, 32):
        saturation = min(saturation or np.inf, 2**bits - 1)
    return replace(
        header,
        pixel_size=pixel_size,
        beam_position=stated_position(centre("beam_center_x", 0), centre("beam_center_y", 1)),
        distance=length("distance") or length("detector_distance"),
        saturation=int(saturation) if saturation else None,
    )


def _with_dectris_axes(header: FrameHeader, detector: Any) -> FrameHeader:
    """`geometry/translation` is not used: it repeats the beam position, with z of either sign."""
    if len(cosines := _values(detector.get("geometry/orientation/value"))) == 6 and cosines.any():
        fast, slow = (as_vector(direction(axis)) for axis in cosines.reshape(2, 3) * TO_XDS)
        header = replace(header, fast_axis=fast, slow_axis=slow)
    for name in ("goniometer/two_theta", "goniometer/two_theta_start"):
        if (angle := _number(detector.get(name), ANGLES)) is not None:
            header = replace(header, two_theta=angle)
            if "vector" in detector[name].attrs:
                axis = direction(_vector(detector[name], "vector"))
                header = replace(header, two_theta_axis=as_vector(axis))
            break
    return header


def _with_modules(header: FrameHeader, modules: list[Any]) -> FrameHeader:
    places = [_module_place(module) for module in modules]
    corner, steps, chain = places[0]
    if len(modules) > 1:
        # Where each module would put the corners of the whole frame.
        pixels = np.array([[0, 0], [1, 0], [0, 1]]) * header.shape[::-1]
        frames = np.array([carried(c + pixels @ s, links) for c, s, links in places])
        allowed = _MODULE_TOLERANCE * np.linalg.norm(steps, axis=1).max()
        if not np.linalg.norm(frames - frames[0], axis=2).max() <= allowed:
            raise BrokenChainError("the detector's modules do not form one flat grid of pixels")
    return placed(header, corner, steps, chain)


def _module_place(module: Any) -> tuple[F64, F64, list[Axis]]:
    """The corner of the frame's first pixel, the two pixel steps, and the axes that carry them."""
    fast, slow = (_linked(module, f"{name}_pixel_direction") for name in ("fast", "slow"))
    fast_axis, slow_axis = _axis(fast), _axis(slow)
    steps = np.array([axis.setting * axis.vector for axis in (fast_axis, slow_axis)])
    start = _values(module.get("data_origin"))[::-1][:2]
    corner = fast_axis.offset - (start @ steps if len(start) == 2 else 0)
    links = [fast]
    while (name := attribute(links[-1], "depends_on")) not in ("", "."):
        links.append(_linked(links[-1].parent, name))
        if len(links) > LONGEST_CHAIN:
            raise BrokenChainError("the detector's axes depend on each other in a circle")
    # Some writers hang one pixel direction on the other.
    return corner, steps, [_axis(link) for link in links[1:] if link != slow]


def _linked(group: Any, name: str) -> Any:
    # Paths from the root are sometimes written without their first slash.
    for path in (posixpath.normpath(posixpath.join(group.name, name)), f"/{name}"):
        if isinstance(found := group.file.get(path), h5py.Dataset):
            return found
    raise BrokenChainError(f"the detector's axis {name} is not in the file")


def _axis(link: Any) -> Axis:
    kind = attribute(link, "transformation_type").lower()
    rotates = kind == "rotation" or (not kind and attribute(link, "units").lower() in ANGLES)
    setting = _number(link, ANGLES if rotates else _MILLIMETRES)
    if setting is None or "vector" not in link.attrs:
        raise BrokenChainError(f"the axis {link.name} has no value or no vector")
    offset = _vector(link, "offset")
    if offset.any():
        # Without `offset_units`, writers mean the units of the value.
        units = attribute(link, "offset_units") or ("" if rotates else attribute(link, "units"))
        offset = offset * _factor(link, units or "mm", _MILLIMETRES)
    return Axis(rotates, _vector(link, "vector"), setting, offset)


def _vector(link: Any, name: str) -> F64:
    vector = np.asarray(link.attrs.get(name, np.zeros(3))).ravel()
    if vector.shape != (3,) or vector.dtype.kind not in "iuf":
        raise BrokenChainError(f"the {name} of {link.name} is not three numbers")
    return vector * TO_XDS


def _values(field: Any) -> F64:
    """Empty where the field is absent or holds no numbers."""
    if not isinstance(field, h5py.Dataset) or not field.size or field.dtype.kind not in "iuf":
        return np.zeros(0)
    # No field that is used has more than a few values for each frame.
    limits.FRAMES.check(field.size)
    return np.asarray(field[()], np.float64).ravel()


def _number(field: Any, units: dict[str, float] | None = None, default: str = "") -> float | None:
    """The first value, where there is one for each frame."""
    values = _values(field)
    if not len(values) or not np.isfinite(values[0]):
        return None
    given = attribute(field, "units") or default
    factor = _factor(field, given, units) if units and given else 1.0
    return round(float(values[0]) * factor, 12)


def _factor(field: Any, given: str, units: dict[str, float]) -> float:
    if given.lower() not in units:
        raise UnusableError(f"{field.name} has the unknown units '{given}'")
    return units[given.lower()]
