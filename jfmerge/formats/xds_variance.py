"""Taking XDS's variance model, σ² = a (σ₀² + b I²), back out of a file's sigmas."""

from dataclasses import dataclass

import numpy as np

from jfmerge.records.arrays import F32, F64

# I and σ are printed with four digits, so each square is uncertain by up to this share.
_ROUNDING = 1e-3
_MOST_CONTRADICTIONS = 0.01


@dataclass(frozen=True)
class VarianceModel:
    a: float
    b: float

    def was_applied(self, intensity: F32, sigma: F32) -> bool:
        """False where sigmas are smaller than the model allows, as after another program's edit."""
        if self.a <= 0:
            return False
        share = self._counting_share(intensity, sigma)[sigma > 0]
        return bool((share < -3 * _ROUNDING).sum() <= _MOST_CONTRADICTIONS * len(share))

    def undo(self, intensity: F32, sigma: F32) -> F64:
        """σ₀. Where rounding has swallowed it, the least that the printed digits can resolve."""
        share = self._counting_share(intensity, sigma)
        undone = sigma * np.sqrt(np.maximum(share, _ROUNDING) / self.a)
        return np.where(share >= -3 * _ROUNDING, undone, sigma)

    def _counting_share(self, intensity: F32, sigma: F32) -> F64:
        return 1 - self.a * self.b * (intensity.astype(np.float64) / sigma) ** 2
