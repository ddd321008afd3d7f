"""The positions were read from pictures by a model, and are good to a few pixels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from jfmerge.formats.frames.reader import open_frames
from tests.beamstop.scenes import found_in, in_memory
from tests.formats.repacked import repack_as_virtual, repack_with_links


def disc(x, y, middle, radius):
    return np.hypot(x - middle[0], y - middle[1]) < radius


def box(x, y, across, down):
    return (x >= across[0]) & (x < across[1]) & (y >= down[0]) & (y < down[1])


def in16c(x, y):
    arm = (np.abs(y - 359 + 0.97 * (x - 180)) < 6) & (x < 241)
    return disc(x, y, (241, 302), 22), arm


def thaumatin(x, y):
    return disc(x, y, (1265, 1300), 31), box(x, y, (0, 1265), (1243, 1255))


def cysteine(x, y):
    return box(x, y, (714, 750), (740, 940)), box(x, y, (732, 748), (0, 730))


def smargon(x, y):
    arm = box(x, y, (0, 1200), (1185, 1215))
    return disc(x, y, (1240, 1200), 41), arm, box(x, y, (2250, 2463), (1550, 2400))


# What must be masked, and the largest share of the frame that may be.
SETS = {
    "in16c_p300k": (in16c, 0.025),
    "thaumatin_p6m": (thaumatin, 0.006),
    "lcys_sweep4_p2m": (cysteine, 0.017),
    "i03_smargon_p6m": (smargon, 0.1),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name == "thaumatin_p6m" else name
        for name in SETS
    ],
)
def test_the_stop_and_arm_are_masked_and_nothing_else(data, device, name):
    parts, most = SETS[name]
    found = found_in(open_frames([data / "frames" / name]), device)
    masked, (y, x) = found.mask != 0, np.ogrid[: found.mask.shape[0], : found.mask.shape[1]]
    regions, count = ndimage.label(masked, np.ones((3, 3)))
    stray = set(range(1, count + 1))
    for part in parts(x, y):
        stray -= set(np.unique(regions[part]).tolist())
        assert masked[part & np.isfinite(found.mean)].mean() > 0.95
    assert not stray
    assert masked.mean() < most


@pytest.mark.slow
def test_one_very_sparse_frame_gives_the_warning(data, device):
    found = found_in(open_frames([data / "frames" / "i04_eiger16m"]), device)
    assert [notice.code for notice in found.notices] == ["shadow_undecided"]
    assert not found.mask.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in16c_p300k", "lcys_sweep4_p2m"])
def test_frames_repacked_as_hdf5_give_the_same_mask(data, device, tmp_path, name):
    source = in_memory(open_frames([data / "frames" / name]))
    expected = found_in(source, device).mask
    for repack in (repack_with_links, repack_as_virtual):
        repacked = open_frames([repack(source, tmp_path / repack.__name__)])
        assert_array_equal(found_in(repacked, device).mask, expected)
