"""A beam stop on an arm, as the detector sees it."""

import math
from dataclasses import dataclass

import numpy as np

from jfmerge.records.arrays import F64


@dataclass(frozen=True, kw_only=True)
class Shadow:
    """Lengths are pixels. The default casts no shadow."""

    stop_radius: float = 0.0
    stop_offset: tuple[float, float] = (0.0, 0.0)
    """(fast, slow), from the direct beam to the middle of the stop."""
    stop_transmission: float = 0.0
    arm_width: float = 0.0
    arm_angle: float = 180.0
    """Degrees from the fast axis toward the slow one. The arm runs from the stop off the edge."""
    arm_transmission: float = 0.0
    penumbra: float = 1.0
    """The width over which an edge goes from dark to clear."""

    def transmission(self, fast: F64, slow: F64) -> F64:
        """The share of the rays that arrives at these positions, measured from the direct beam."""
        fast, slow = fast - self.stop_offset[0], slow - self.stop_offset[1]
        passed = np.ones(np.broadcast_shapes(fast.shape, slow.shape))
        if self.stop_radius:
            inside = self.stop_radius - np.hypot(fast, slow)
            passed *= 1 - (1 - self.stop_transmission) * self._covered(inside)
        if self.arm_width:
            angle = math.radians(self.arm_angle)
            along = fast * math.cos(angle) + slow * math.sin(angle)
            across = slow * math.cos(angle) - fast * math.sin(angle)
            inside = np.minimum(self.arm_width / 2 - np.abs(across), along)
            passed *= 1 - (1 - self.arm_transmission) * self._covered(inside)
        return passed

    def _covered(self, inside: F64) -> F64:
        return np.clip(0.5 + inside / self.penumbra, 0, 1)
