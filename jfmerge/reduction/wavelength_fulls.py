"""The fulls of one wavelength: on the common scale, but judged against each other alone.

So what differs between wavelengths is taken neither for error, nor for outliers or a poor sweep.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from jfmerge.compute.blocks import Blocks
from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.noise_model import NoiseModel
from jfmerge.merging.tally import cut_block
from jfmerge.merging.wavelengths import fulls_on_frames, weigh_scaled
from jfmerge.merging.weighing import WeighedBlock
from jfmerge.records.arrays import Mask
from jfmerge.reduction.error_fit import settled_noise


@dataclass(frozen=True, eq=False, kw_only=True)
class WavelengthFulls:
    sweeps: list[int]
    weighed_with: Callable[[NoiseModel], Blocks[WeighedBlock]]
    noise: NoiseModel
    errors: ErrorModel

    def weighed(self) -> Blocks[WeighedBlock]:
        return self.weighed_with(self.noise)

    def only(self, sweeps: list[int], frames: Mask) -> Self:
        own = self.weighed().map(fulls_on_frames, frames)
        chosen = replace(self, sweeps=sweeps)
        return chosen._refitted(lambda noise: own.map(weigh_scaled, noise))

    def cut(self, d_min: float) -> Self:
        """Noise shells can hold most of the fulls, and must not set the others' σ."""
        return self._refitted(lambda noise: self.weighed_with(noise).map(cut_block, d_min**-2))

    def _refitted(self, weighed_with: Callable[[NoiseModel], Blocks[WeighedBlock]]) -> Self:
        noise, errors = settled_noise(weighed_with, self.noise)
        if not errors.fitted:
            noise, errors = self.noise, self.errors
        return replace(self, weighed_with=weighed_with, noise=noise, errors=errors)
