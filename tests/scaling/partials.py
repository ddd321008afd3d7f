"""A block of partials made straight from arrays, for comparing the kernels with their formulas."""

import numpy as np

from jfmerge import Sweep
from jfmerge.scaling.events import Events
from jfmerge.scaling.frames import frame_table
from jfmerge.scaling.options import PreparationOptions
from jfmerge.scaling.photons import FrameBlock, Photons


class RandomPartials:
    """Events of three partials, six for each unique reflection. Arrays are (events, 3)."""

    FRAMES, UNIQUES, REPEATS, BACKGROUND = 12, 400, 6, 20.0

    def __init__(self, mean_intensity):
        random, events = np.random.default_rng(0), self.UNIQUES * self.REPEATS
        self.unique = np.arange(events * 3).reshape(-1, 3) // (3 * self.REPEATS)
        self.frame = random.integers(0, self.FRAMES - 2, (events, 1)) + np.arange(3)
        self.p = random.dirichlet([6, 12, 6], events) * random.uniform(0.8, 1, (events, 1))
        self.c = random.uniform(0.5, 2, (events, 1)).repeat(3, axis=1)
        self.scale = random.lognormal(0, 0.2, self.FRAMES)
        true = random.exponential(mean_intensity, self.UNIQUES)[self.unique]
        expected = self.p * self.scale[self.frame] * true / self.c
        self.counts = random.poisson(expected + self.BACKGROUND) - self.BACKGROUND

    def block(self, device, recording="partials"):
        sweep = Sweep(
            cell=(40, 50, 60, 90, 90, 90),
            space_group="P 1",
            wavelength=1.0,
            frames=self.FRAMES,
            oscillation=0.1,
            recording=recording,
        )
        columns = {"frame": self.frame, "counts": self.counts, "correction": self.c}
        columns |= {"partiality": self.p}
        columns["background_variance"] = self.BACKGROUND
        photons = _filled(device, Photons, self.p.size, columns)
        return FrameBlock(
            device,
            device.upload_record(frame_table([sweep], PreparationOptions())),
            device.upload(np.arange(0, self.p.size + 1, 3, dtype=np.int32)),
            photons,
            _filled(device, Events, len(self.p), {"unique_key": self.unique[:, 0]}),
        )


def _filled(device, kind, rows, given):
    record = device.download_record(device.empty_record(kind, rows))
    for name, column in record._asdict().items():
        column[:] = np.ravel(given.get(name, 0))
    return device.upload_record(record)
