"""Random scenes for the shadow finder, and the score of a mask against their truth."""

from dataclasses import dataclass

import numpy as np

from jfmerge.records.arrays import U8
from jfmerge.records.detector import CLEAR
from jfmerge.simulation.frame_settings import FrameSettings
from jfmerge.simulation.frames import SimulatedFrames
from jfmerge.simulation.randomness import stream
from jfmerge.simulation.shadow import Shadow

ARM_TRANSMISSION = 0.6
_SHAPES = ((619, 487), (831, 981), (1043, 981))
_DARK = 0.1
_CLEAR = 0.999


@dataclass(frozen=True)
class MaskScore:
    """The share of each kind of usable pixel that is masked; NaN where there is none."""

    dark: float
    transmitting: float
    clear: float


def score_mask(frames: SimulatedFrames, mask: U8) -> MaskScore:
    usable = frames.usable()
    passed, masked = frames.transmission()[usable], mask[usable] != CLEAR
    arm = np.isclose(passed, frames.settings.shadow.arm_transmission) & (passed > _DARK)
    kinds = passed <= _DARK, arm, passed >= _CLEAR
    return MaskScore(*(float(masked[kind].mean()) if kind.any() else np.nan for kind in kinds))


def random_scene(seed: int, arm_transmission: float | None) -> FrameSettings:
    """With no stop at all for None. Half of the scenes have each fault.

    Backgrounds are 0.1 to 10 counts per pixel and frame, over at most 200 frames, which add up to
    10 counts or more.
    """
    random = stream(seed, "scene")

    def sometimes(low: float, high: float) -> float:
        return random.uniform(low, high) * (random.random() < 0.5)

    def pair(reach: float) -> tuple[float, float]:
        return random.uniform(-reach, reach), random.uniform(-reach, reach)

    slow, fast = _SHAPES[random.integers(len(_SHAPES))]
    background, radius = 10 ** random.uniform(-1, 1), random.uniform(18, 50)
    shadow = Shadow(
        stop_radius=radius,
        stop_offset=pair(sometimes(0, 0.6) * radius),
        stop_transmission=sometimes(0, 0.05),
        arm_width=random.uniform(10, 30),
        arm_angle=random.uniform(0, 360),
        arm_transmission=arm_transmission or 0.0,
        penumbra=0.01 + sometimes(1, 5),
    )
    leak = sometimes(5, 300)
    return FrameSettings(
        frames=min(int(np.ceil(random.uniform(10, 60) / background)), 200),
        shape=(slow, fast),
        distance=fast * 0.172 * random.uniform(0.55, 2),
        beam_position=(fast * random.uniform(0.35, 0.65), slow * random.uniform(0.35, 0.65)),
        tilt=pair(sometimes(5, 20)),
        header_polarisation=float(random.choice([0.99, 0.99, 0.5, 0.01])),
        header_beam_error=pair(sometimes(0, 2)),
        background=background,
        air_scatter=sometimes(0, 8),
        solvent_ring=random.uniform(0, 1.5),
        ice_rings=sometimes(0.5, 4),
        spots=int(slow * fast * random.uniform(0, 3e-4)),
        shadow=Shadow() if arm_transmission is None else shadow,
        leak=0.0 if arm_transmission is None else leak,
        leak_offset=pair(0.2 * radius),
        leak_width=random.uniform(0.05, 0.15) * radius,
        seed=seed,
    )
