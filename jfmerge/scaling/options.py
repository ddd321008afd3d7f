"""The choices that shape preparation and scaling."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from jfmerge.errors import InputError
from jfmerge.records.checks import check_choice, check_range, check_switch
from jfmerge.scaling.shadow_map import NO_SHADOW, ShadowMap

IntensityKind = Literal["auto", "sum", "profile"]
IceRings = Literal["auto", "all", "none"]


@dataclass(frozen=True)
class FrameRange:
    """Frames numbered as in the file, both ends included. Sweeps count from 1; None is all."""

    first: int
    last: int
    sweep: int | None = None

    @classmethod
    def parse(cls, text: str) -> "FrameRange":
        match = re.fullmatch(r"\s*(?:(\d{1,9})\s*:\s*)?(\d{1,9})(?:\s*-\s*(\d{1,9}))?\s*", text)
        if match is None or int(match[3] or match[2]) < int(match[2]):
            raise InputError(f"cannot exclude {text!r}: write [SWEEP:]FIRST-LAST, such as 2:10-20")
        sweep = int(match[1]) if match[1] else None
        return cls(int(match[2]), int(match[3] or match[2]), sweep)

    def __str__(self) -> str:
        frames = f"{self.first}" if self.first == self.last else f"{self.first}-{self.last}"
        return frames if self.sweep is None else f"{self.sweep}:{frames}"


@dataclass(frozen=True, kw_only=True)
class PreparationOptions:
    d_min: float | None = None
    d_max: float | None = None
    intensity: IntensityKind = "auto"
    exclude: tuple[FrameRange, ...] = ()
    min_zeta: float = 0.0
    min_fraction: float = 0.7
    max_cell_deviation: float | None = None
    ice_rings: IceRings = "auto"
    shadow: ShadowMap = NO_SHADOW

    def __post_init__(self) -> None:
        check_choice("intensity", self.intensity, get_args(IntensityKind))
        check_choice("ice_rings", self.ice_rings, get_args(IceRings))
        for name in ("d_min", "d_max", "max_cell_deviation"):
            check_range(name, getattr(self, name), 1e-6, 1e6)
        check_range("min_zeta", self.min_zeta, 0, 1)
        check_range("min_fraction", self.min_fraction, 0.01, 1)
        if self.d_min and self.d_max and self.d_min >= self.d_max:
            raise InputError(f"d_min ({self.d_min}) must be below d_max ({self.d_max})")


@dataclass(frozen=True, kw_only=True)
class FrameScaleOptions:
    fit: bool = True
    """False takes the input as perfectly scaled."""
    flux_from_background: bool = False
    min_frame_correlation: float | None = None

    def __post_init__(self) -> None:
        check_switch("flux_from_background", self.flux_from_background)
        check_range("min_frame_correlation", self.min_frame_correlation, -1, 1)
