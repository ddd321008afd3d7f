"""A sweep as a caller wrote it, checked and brought to the types that the rest expects."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jfmerge.errors import InputError
from jfmerge.records import limits
from jfmerge.records.arrays import F64
from jfmerge.records.sweep import Geometry, Recording, Sweep


def checked_sweep(sweep: Sweep) -> Sweep:
    if not isinstance(sweep, Sweep):
        raise InputError(f"Reflections takes a Sweep first, not {type(sweep).__name__}")
    most = limits.FRAMES.most
    if not (isinstance(sweep.frames, Integral) and 0 < sweep.frames <= most):
        raise InputError(f"frames must be a whole number from 1 to {most}, not {sweep.frames!r}")
    if sweep.recording not in list(Recording):
        raise InputError(
            f"recording must be one of {', '.join(Recording)}, not {sweep.recording!r}"
        )
    frames = int(sweep.frames)
    changes: dict[str, Any] = {
        name: float(_numbers(name, getattr(sweep, name), ()))
        for name in ("wavelength", "start_angle", "oscillation", "bandwidth")
    }
    if changes["wavelength"] < 0:
        raise InputError("wavelength must be in Å, or 0 if it is not known")
    if sweep.mosaicity is not None:
        mosaicity = _numbers("mosaicity", sweep.mosaicity, (), (frames,), finite=False)
        changes["mosaicity"] = np.broadcast_to(mosaicity, frames).copy()
    if sweep.detector_shape is not None:
        shape = _numbers("detector_shape", sweep.detector_shape, (2,))
        changes["detector_shape"] = tuple(shape.astype(int).tolist())
        limits.check_frame_shape(changes["detector_shape"])
    cell = tuple(_numbers("cell", sweep.cell, (6,)).tolist())
    if is_cell(cell):
        limits.check_cell_size(cell)
    if (geometry := sweep.geometry) is not None:
        ub = _numbers("ub", geometry.ub, (3, 3), (frames, 3, 3))
        changes["geometry"] = Geometry(
            ub, _unit("axis", geometry.axis), _unit("beam", geometry.beam)
        )
    return replace(
        sweep,
        cell=cell,
        space_group=str(sweep.space_group),
        frames=frames,
        first_frame=int(_numbers("first_frame", sweep.first_frame, ())),
        recording=Recording(sweep.recording),
        name=str(sweep.name),
        **changes,
    )


def _numbers(name: str, value: Any, *shapes: tuple[int, ...], finite: bool = True) -> F64:
    try:
        numbers = np.asarray(value, np.float64)
        if numbers.shape in shapes and (not finite or np.isfinite(numbers).all()):
            return numbers
    except (TypeError, ValueError):
        pass
    wanted = " or ".join(f"numbers of shape {shape}" if shape else "a number" for shape in shapes)
    raise InputError(f"{name} must be {wanted}")


def _unit(name: str, value: Any) -> F64:
    vector = _numbers(name, value, (3,))
    if not vector.any():
        raise InputError(f"{name} must not be the zero vector")
    return vector / np.linalg.norm(vector)


def is_cell(values: ArrayLike) -> bool:
    cell = np.asarray(values, np.float64)
    if cell.shape != (6,) or not (np.isfinite(cell) & (cell > 0)).all() or cell[3:].max() >= 180:
        return False
    cosines = np.cos(np.radians(cell[3:]))
    return bool(1 - (cosines**2).sum() + 2 * cosines.prod() > 1e-6)
