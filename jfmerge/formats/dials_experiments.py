"""The JSON of a DIALS experiment list."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gemmi
import numpy as np

from jfmerge.formats.file_content import UnusableError, blamed_on, open_stream
from jfmerge.formats.sweep_checks import (
    cell_of_axes,
    checked_cell,
    checked_frame_count,
    one_if_constant,
    sweep_name,
    unit,
)
from jfmerge.records.arrays import F64, I64
from jfmerge.records.geometry import rotate
from jfmerge.records.sweep import Geometry, Sweep

Model = dict[str, Any]

_STILLS = "these are stills, not rotation data"


@dataclass(frozen=True, eq=False)
class Experiment:
    identifier: str
    sweep: Sweep
    geometry: Geometry
    """Not yet tested against the reflections."""
    panel_offsets: I64
    """(panels, 2) where each panel's first pixel lies in one image, as (fast, slow)."""


def read_experiments(path: Path, table: Path) -> list[Experiment]:
    """The sweeps are named after the reflection table."""
    with blamed_on(path):
        with open_stream(path) as stream:
            models = json.load(stream)
        listed = models["experiment"]
        if not listed:
            raise UnusableError("the file holds no experiments")
        return [
            _experiment(models, entry, sweep_name(table, index, len(listed)))
            for index, entry in enumerate(listed)
        ]


def _experiment(models: Model, entry: Model, name: str) -> Experiment:
    def model(kind: str) -> Model:
        return {} if entry.get(kind) is None else models[kind][entry[kind]]

    crystal, scan, beam, goniometer = map(model, ("crystal", "scan", "beam", "goniometer"))
    if not crystal:
        raise UnusableError("an experiment has no crystal; give the files of dials.integrate")
    if not scan or not goniometer:
        raise UnusableError(f"an experiment has no scan or no goniometer: {_STILLS}")
    if "wavelength" not in beam:
        raise UnusableError("the beam is not monochromatic")
    first, last = scan["image_range"]
    frames = checked_frame_count(last - first + 1)
    start, oscillation = _angles(scan)
    axes = np.array([crystal[f"real_space_{axis}"] for axis in "abc"], np.float64)
    offsets, shape = _panel_layout(model("detector").get("panels", []))
    sweep = Sweep(
        cell=checked_cell(cell_of_axes(axes).round(6)),
        space_group=_space_group(crystal["space_group_hall_symbol"]),
        wavelength=float(beam["wavelength"]),
        frames=frames,
        name=name,
        first_frame=first,
        start_angle=start,
        oscillation=oscillation,
        mosaicity=_mosaicity(model("profile"), frames),
        detector_shape=shape,
    )
    setting, axis, fixed = _goniometer(goniometer)
    ub = np.linalg.inv(axes)
    if len(points := crystal.get("A_at_scan_points", [])) == frames + 1:
        at_edges = np.reshape(points, (-1, 3, 3))
        ub = one_if_constant((at_edges[:-1] + at_edges[1:]) / 2)
    # DIALS stores the direction from the sample to the source.
    geometry = Geometry(setting @ fixed @ ub, unit(setting @ axis), -unit(beam["direction"]))
    return Experiment(entry.get("identifier") or "", sweep, geometry, offsets)


def _angles(scan: Model) -> tuple[float, float]:
    """Start and width in degrees. Newer files list the start of every frame."""
    if "properties" not in scan:
        start, width = scan["oscillation"]
    else:
        starts = scan["properties"].get("oscillation", [0.0])
        start, width = starts[0], scan["properties"].get("oscillation_width", [0.0])[0]
        if len(starts) > 1:
            width = (starts[-1] - start) / (len(starts) - 1)
    if not abs(width) > 0:
        raise UnusableError(f"the oscillation is 0: {_STILLS}")
    return float(start), round(float(width), 10)


def _space_group(hall: str) -> str:
    group = gemmi.find_spacegroup_by_ops(gemmi.symops_from_hall(hall))
    if not group:
        raise UnusableError(
            f"the space group '{hall.strip()}' is in an unusual setting; run dials.reindex"
        )
    return group.xhm()


def _goniometer(goniometer: Model) -> tuple[F64, F64, F64]:
    """(S, axis, F) such that the crystal is turned by S · R(axis, φ) · F."""
    if "axes" not in goniometer:
        setting, fixed = (
            np.reshape(goniometer.get(name, np.eye(3)), (3, 3))
            for name in ("setting_rotation", "fixed_rotation")
        )
        return setting, unit(goniometer["rotation_axis"]), fixed
    # The axes are listed from the crystal to the base.
    axes, scanned = unit(goniometer["axes"]), goniometer["scan_axis"]
    setting, fixed = np.eye(3), np.eye(3)
    for index, (axis, angle) in enumerate(zip(axes, goniometer["angles"], strict=True)):
        turn = rotate(np.eye(3), axis, angle).T
        if index < scanned:
            fixed = turn @ fixed
        elif index > scanned:
            setting = turn @ setting
    return setting, axes[scanned], fixed


def _mosaicity(profile: Model, frames: int) -> F64 | None:
    sigma = np.atleast_1d(np.asarray(profile.get("sigma_m") or 0, np.float64))
    if len(sigma) not in (1, frames) or not (sigma > 0).all():
        return None
    return np.broadcast_to(sigma, frames).copy()


def _panel_layout(panels: list[Model]) -> tuple[I64, tuple[int, int] | None]:
    """Panels keep their place in the raw image, or are stacked where those places overlap."""
    if not panels:
        return np.zeros((1, 2), np.int64), None
    sizes = np.array([panel["image_size"] for panel in panels], np.int64)
    starts = np.array([panel.get("raw_image_offset", (0, 0)) for panel in panels], np.int64)
    starts_before_end = (starts[:, None] < (starts + sizes)[None]).all(axis=2)
    if (starts_before_end & starts_before_end.T).sum() > len(panels):
        starts = np.stack([np.zeros(len(panels), np.int64), sizes[:, 1].cumsum() - sizes[:, 1]], 1)
    fast, slow = (starts + sizes).max(axis=0).tolist()
    return starts, (slow, fast) if slow > 0 and fast > 0 else None
