"""Named settings: three for timing, two for a first run, and five that test a merge's quality."""

import tomllib
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from jfmerge.errors import InputError
from jfmerge.simulation.settings import SimulationSettings

PRESETS: dict[str, SimulationSettings] = {
    "lysozyme": SimulationSettings(
        d_min=1.06,
        frames=1800,
        oscillation=0.15,
        mosaicity=0.068,
        wilson_b=11.0,
        photons=4000.0,
        background=0.6,
        damage_b=1.5,
        seed=1,
        structure_seed=1,
    ),
    "demo": SimulationSettings(
        d_min=2.1,
        frames=480,
        oscillation=0.25,
        mosaicity=0.08,
        anomalous=0.04,
        ice_rings=2.0,
        overload=30_000.0,
        dead_frames=((300, 305),),
        weak_frames={120: 0.35},
        seed=2,
        structure_seed=2,
    ),
    "strong": SimulationSettings(
        d_min=2.0,
        frames=720,
        oscillation=0.25,
        photons=1300.0,
        seed=3,
        structure_seed=3,
    ),
    "weak": SimulationSettings(
        space_group="P 31 2 1",
        cell=(68.0, 68.0, 92.0, 90.0, 90.0, 120.0),
        d_min=2.2,
        frames=720,
        oscillation=0.25,
        wilson_b=35.0,
        photons=12.0,
        seed=4,
        structure_seed=4,
    ),
    "damaged": SimulationSettings(
        space_group="C 1 2 1",
        cell=(98.0, 46.0, 57.0, 90.0, 108.0, 90.0),
        d_min=2.0,
        frames=720,
        oscillation=0.5,
        mosaicity=0.15,
        wilson_b=25.0,
        photons=260.0,
        damage_b=10.0,
        specific_damage=0.04,
        seed=5,
        structure_seed=5,
    ),
    "low_symmetry": SimulationSettings(
        space_group="P 1",
        cell=(38.0, 45.0, 52.0, 78.0, 84.0, 71.0),
        d_min=1.9,
        frames=720,
        oscillation=0.5,
        mosaicity=0.12,
        photons=1500.0,
        seed=6,
        structure_seed=6,
    ),
    "anomalous": SimulationSettings(
        space_group="P 21 21 21",
        cell=(48.0, 62.0, 74.0, 90.0, 90.0, 90.0),
        d_min=2.3,
        wavelength=1.5,
        frames=1440,
        oscillation=0.25,
        photons=3000.0,
        anomalous=0.03,
        absorption=0.035,
        shape_absorption=0.035,
        seed=7,
        structure_seed=7,
    ),
}
# About as many partials as `lysozyme` has, but of five times as many unique reflections.
PRESETS["large_cell"] = replace(
    PRESETS["lysozyme"],
    space_group="P 21 21 21",
    cell=(120.0, 145.0, 190.0, 90.0, 90.0, 90.0),
    d_min=1.8,
    frames=570,
    oscillation=0.2,
    wilson_b=28.0,
    damage_b=3.0,
    seed=8,
    structure_seed=8,
)
PRESETS["ribosome"] = replace(
    PRESETS["large_cell"],
    cell=(210.0, 450.0, 620.0, 90.0, 90.0, 90.0),
    d_min=2.9,
    frames=600,
    wilson_b=65.0,
    photons=1000.0,
    background=1.0,
    damage_b=10.0,
    seed=9,
    structure_seed=9,
)
# The demo's sweep behind a beam stop, on a detector small enough to simulate its frames quickly.
PRESETS["shadowed"] = replace(
    PRESETS["demo"],
    detector_shape=(1024, 1024),
    pixel_size=0.172,
    stop_radius=55.0,
    stop_offset=(12.0, -8.0),
    arm_width=36.0,
    arm_angle=115.0,
    arm_transmission=0.6,
)


def preset_settings(name: str, changes: Sequence[str] = ()) -> SimulationSettings:
    """Returns a preset with changes written as NAME=VALUE. A value is TOML, or else plain text."""
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    known = [field.name for field in fields(SimulationSettings)]
    values: dict[str, Any] = {}
    for change in changes:
        setting, equals, text = (part.strip() for part in change.partition("="))
        if not equals or setting not in known:
            raise InputError(
                f"cannot set {change!r}: write NAME=VALUE with one of {', '.join(known)}"
            )
        try:
            values[setting] = _frozen(tomllib.loads(f"value = {text}")["value"])
        except ValueError:
            values[setting] = text
    return replace(PRESETS[name], **values)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {int(frame): factor for frame, factor in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
