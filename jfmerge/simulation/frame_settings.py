"""Everything that decides simulated frames."""

from dataclasses import dataclass, field

from jfmerge.records.checks import check_range
from jfmerge.simulation.shadow import Shadow

_RANGES = {
    "frames": (1, 1e6),
    "pixel_size": (1e-3, 10),
    "distance": (1, 1e4),
    "wavelength": (0.01, 10),
    "polarisation": (0, 1),
    "header_polarisation": (0, 1),
    "background": (0, 1e4),
    "air_scatter": (0, 1e3),
    "solvent_ring": (0, 1e3),
    "ice_rings": (0, 1e3),
    "leak": (0, 1e6),
    "leak_width": (0.1, 1e4),
    "spots": (0, 1e6),
    "spot_photons": (0, 1e9),
    "dead_pixels": (0, 1),
}


@dataclass(frozen=True, kw_only=True)
class FrameSettings:
    """Positions and widths are pixels, as (fast, slow); shapes are (slow, fast)."""

    frames: int = 50
    shape: tuple[int, int] = (1043, 981)
    pixel_size: float = 0.172
    distance: float = 150.0
    """Millimetres, along the beam."""
    wavelength: float = 0.9763
    beam_position: tuple[float, float] | None = None
    """None: the middle of the detector."""
    tilt: tuple[float, float] = (0.0, 0.0)
    """Degrees about the fast and the slow axis, through the beam position."""
    module_shape: tuple[int, int] | None = (195, 487)
    """None: no gaps."""
    module_gaps: tuple[int, int] = (17, 7)
    dead_pixels: float = 1e-4
    """The share of pixels that read 0 and that the header's mask names."""
    polarisation: float = 0.99

    header_polarisation: float | None = None
    """None: the true one."""
    header_beam_error: tuple[float, float] = (0.0, 0.0)

    background: float = 1.0
    """Counts per pixel and frame, averaged over the detector without its shadow."""
    air_scatter: float = 1.0
    """Height of the peak at zero angle, over the diffuse scatter there."""
    solvent_ring: float = 0.7
    """Height of the broad ring at 3.3 Å, likewise."""
    ice_rings: float = 0.0
    """Height of the strongest ice ring over the background beside it."""
    spots: int = 100
    """Bragg spots on each frame, at random places."""
    spot_photons: float = 300.0
    """Their mean at zero angle, in units of `background`."""

    shadow: Shadow = field(default_factory=Shadow)
    leak: float = 0.0
    """Peak of direct beam that passes the stop, in units of `background`."""
    leak_offset: tuple[float, float] = (0.0, 0.0)
    """From the direct beam."""
    leak_width: float = 3.0
    """Standard deviation."""

    seed: int = 0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_range(f"simulated frames: {name}", getattr(self, name), low, high)
