"""Diffuse scatter and ice rings, in counts per pixel and frame."""

from dataclasses import dataclass

import numpy as np

from jfmerge.records.arrays import F64, Mask
from jfmerge.simulation.settings import Settings

ICE_RINGS = {
    3.897: 1.0,
    3.669: 0.7,
    3.441: 0.6,
    2.671: 0.3,
    2.249: 0.7,
    2.072: 0.5,
    1.948: 0.1,
    1.918: 0.4,
    1.883: 0.1,
}
"""Spacings of hexagonal ice in Å, with rough relative heights."""
_ICE_WIDTH = 0.0015
"""Standard deviation in 1/Å."""
_FLAGGED_WIDTHS = 2.5
# The pixels around a spot span more of the radius than the spot, so they see an ice ring blurred.
_RING_BLUR = 1.2


@dataclass(frozen=True, eq=False)
class Background:
    under_spot: F64
    around_spot: F64
    on_ice_ring: Mask


def expected_background(settings: Settings, inverse_d2: F64) -> Background:
    cos_two_theta = 1 - settings.wavelength**2 * inverse_d2 / 2
    # The solid angle of a flat detector's pixel goes with the cube of the cosine.
    diffuse = settings.background * cos_two_theta**3 * (0.3 + 0.7 * np.exp(-6 * inverse_d2))
    inverse_d = np.sqrt(inverse_d2)
    under = ice_factor(settings.ice_rings, inverse_d)
    around = ice_factor(settings.ice_rings, inverse_d, _RING_BLUR)
    on_ring = np.zeros(len(diffuse), bool)
    if settings.ice_rings:
        for spacing in ICE_RINGS:
            on_ring |= np.abs((inverse_d - 1 / spacing) / _ICE_WIDTH) < _FLAGGED_WIDTHS
    return Background(diffuse * under, diffuse * around, on_ring)


def ice_factor(strongest: float, inverse_d: F64, blur: float = 1.0) -> F64:
    """The factor on the background from rings of which the highest adds `strongest`."""
    factor = np.ones(inverse_d.shape)
    if strongest:
        for spacing, height in ICE_RINGS.items():
            widths = (inverse_d - 1 / spacing) / _ICE_WIDTH
            factor += strongest * height / blur * np.exp(-((widths / blur) ** 2) / 2)
    return factor
