"""A sweep as attributes, with its per-frame values as arrays."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from jfmerge.records.arrays import F64
from jfmerge.records.sweep import Geometry, Recording, Sweep
from jfmerge.store.metadata import Json
from jfmerge.store.refusal import UnusableError


def encode_sweep(sweep: Sweep, prefix: str) -> tuple[Json, dict[str, F64]]:
    """The attributes, which name each array in place of its values, and those arrays."""
    attributes = {field.name: getattr(sweep, field.name) for field in fields(sweep)}
    # Without it version 0.1.0 can read the store too.
    if not sweep.friedel_mates_lost:
        del attributes["friedel_mates_lost"]
    arrays = {}

    def as_array(name: str, values: F64) -> str:
        arrays[prefix + name] = np.asarray(values, np.float64)
        return prefix + name

    if (geometry := sweep.geometry) is not None:
        ub = as_array("ub", geometry.ub) if geometry.ub.ndim == 3 else geometry.ub
        attributes["geometry"] = {"ub": ub, "axis": geometry.axis, "beam": geometry.beam}
    if sweep.mosaicity is not None:
        attributes["mosaicity"] = as_array("mosaicity", sweep.mosaicity)
    return attributes, arrays


def decode_sweep(attributes: Json, read_array: Callable[[str], F64]) -> Sweep:
    def array(value: Any) -> F64:
        return read_array(value) if isinstance(value, str) else np.array(value, np.float64)

    decoders: dict[str, Callable[[Any], Any]] = {
        "cell": tuple,
        "recording": Recording,
        "geometry": lambda parts: Geometry(**{key: array(part) for key, part in parts.items()}),
        "mosaicity": array,
        "detector_shape": tuple,
    }
    if unknown := sorted(set(attributes) - {field.name for field in fields(Sweep)}):
        raise UnusableError(f"its sweeps have {unknown}, which need a newer jfmerge")
    decoded = {
        name: decode(attributes[name])
        for name, decode in decoders.items()
        if attributes[name] is not None
    }
    return Sweep(**(attributes | decoded))
