import gzip
import pickle
import shutil
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.errors import InputError
from jfmerge.formats.frames.nxmx import read_nxmx_header, write_nxmx
from jfmerge.formats.frames.options import FrameOptions
from jfmerge.formats.frames.reader import open_frames
from tests.beamstop.scenes import in_memory
from tests.formats.handmade_frames import SHAPE, assert_same_detector, pixels, write_sweep
from tests.formats.repacked import axis, repack_as_virtual, repack_with_links

LAYOUTS = {
    "links": repack_with_links,
    "virtual": repack_as_virtual,
    "interleaved": partial(repack_as_virtual, interleaved=True),
}
DETECTOR = "entry/instrument/detector"


@pytest.fixture
def sweep(tmp_path):
    return open_frames([write_sweep(tmp_path / "cbf")])


def counts(source, index):
    frame = source.read(index)
    return np.where((frame >= 0) & (frame < source.detector.saturation), frame.astype(int), -1)


def assert_same_frames(found, expected):
    assert found.count == expected.count
    assert_same_detector(found.detector, expected.detector)
    assert_array_equal(found.pixel_mask(), expected.pixel_mask())
    for index in range(found.count):
        assert np.array_equal(counts(found, index), counts(expected, index))


@pytest.mark.parametrize(
    "name",
    [
        "in16c_p300k",
        "lcys_sweep4_p2m/*0[1-5].cbf.gz",
        "i03_smargon_p6m",
        pytest.param("i04_eiger16m", marks=pytest.mark.slow),
        pytest.param("thaumatin_p6m/*1.cbf.bz2", marks=pytest.mark.slow),
    ],
)
def test_real_frames_repacked(data, tmp_path, name):
    source = in_memory(open_frames([data / "frames" / name]))
    for layout in ("links", "virtual"):
        assert_same_frames(open_frames([LAYOUTS[layout](source, tmp_path / layout)]), source)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["", "*"])
def test_the_master_is_found_among_its_data_files(sweep, tmp_path, layout, name):
    LAYOUTS[layout](sweep, tmp_path / "h5", 2)
    source = pickle.loads(pickle.dumps(open_frames([tmp_path / "h5" / name])))
    assert_same_frames(source, sweep)
    assert sorted(source.files) == sorted((tmp_path / "h5").iterdir())


@pytest.mark.parametrize(
    ("master", "missing", "inner", "shape", "expected"),
    [
        # Beam position, distance and wavelength from dxtbx of DIALS 3.26.
        (
            *("Therm_6_2.nxs", "Therm_6_2_000001.h5", "data", (488, 4362, 4148)),
            (2216.0554708, 2300.4104669, 213.9589698, 0.9802736, 65535),
        ),
        # The fields of the file itself; dxtbx does not open it.
        (
            *("dectris_eiger_master.h5", "dectris_eiger_data_000001.h5", "entry/data/data"),
            *((1, 3269, 3110), (1607.415, 1586.4314, 134.255, 0.9801122, 12440)),
        ),
    ],
)
def test_real_masters(data, tmp_path, master, missing, inner, shape, expected):
    real = data / "frames/masters_without_data" / master
    with pytest.raises(InputError, match=f"{master}: its data file .*{missing} is missing"):
        open_frames([real])
    with h5py.File(tmp_path / missing, "w") as file:
        file.create_dataset(inner, shape, np.uint16, chunks=(1, *shape[1:]), compression="lzf")
        file[inner][0, 5, 7] = 9
    source = open_frames([shutil.copy(real, tmp_path)])
    d = source.detector
    assert_allclose([*d.beam_position, d.distance, d.wavelength, d.saturation], expected, 1e-7)
    assert_allclose([d.fast_axis, d.slow_axis], np.eye(2, 3), atol=1e-12)
    assert (source.count, *d.shape) == shape
    assert (source.read(0)[5, 7], source.read(0).dtype) == (9, np.uint16)
    assert not source.pixel_mask().any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_data_file_never_reads_as_zeros(sweep, tmp_path, layout):
    master = LAYOUTS[layout](sweep, tmp_path, 2)
    source = open_frames([master])
    (tmp_path / "sweep_data_000002.h5").unlink()
    with pytest.raises(InputError, match=r"sweep_data_000002.h5(: no such file| is missing)"):
        [source.read(index) for index in range(source.count)]
    with pytest.raises(InputError, match=f"{master.name}: its data file .*000002.h5 is missing"):
        open_frames([master])


@pytest.mark.parametrize(
    ("layout", "shape", "message"),
    [
        ("virtual", (1, *SHAPE), "000002.h5 is truncated: it holds 1 of 2 frames"),
        ("interleaved", (1, *SHAPE), "000002.h5 is truncated"),
        ("virtual", (2, 5, 8), "different sizes.*000002.h5"),
        ("links", (2, 5, 8), "000002.h5: frames of different sizes"),
        ("virtual", (2, *SHAPE), "000002.h5: .*frame 1 was never written"),
        ("interleaved", (2, *SHAPE), "000002.h5: .*frame 2 was never written"),
    ],
)
def test_a_short_data_file(sweep, tmp_path, layout, shape, message):
    master = LAYOUTS[layout](sweep, tmp_path, 2)
    with h5py.File(tmp_path / "sweep_data_000002.h5", "w") as file:
        name, dtype = ("entry/data/data", "u4") if layout == "links" else ("data", "i4")
        file.create_dataset(name, shape, dtype, chunks=(1, *shape[1:]))
    with pytest.raises(InputError, match=message):
        assert_same_frames(open_frames([master]), sweep)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_groups_that_lie_in_another_file(sweep, tmp_path, layout):
    inner = LAYOUTS[layout](sweep, tmp_path / "h5", 2)
    master = shutil.copy(inner, tmp_path / "master.h5")
    with h5py.File(inner, "r+") as theirs, h5py.File(master, "r+") as file:
        theirs.move("entry/data", "frames")
        theirs["entry/data"] = h5py.SoftLink("/frames")
        del file["entry/data"]
        file["entry/data"] = h5py.ExternalLink(f"h5/{inner.name}", "/frames")
    source = open_frames([master])
    assert_same_frames(source, sweep)
    assert set(source.files) >= set(inner.parent.glob("*_data_*"))


def test_a_percent_sign_in_the_source_of_a_virtual_data_set(sweep, tmp_path):
    master = repack_with_links(sweep, tmp_path)
    with h5py.File(tmp_path / "5%PEG.h5", "w") as file:
        file["5%"] = pixels()[None]
    layout = h5py.VirtualLayout((1, *SHAPE), np.int32)
    layout[:] = h5py.VirtualSource("5%%PEG.h5", "5%%", (1, *SHAPE))
    with h5py.File(master, "r+") as file:
        assert_array_equal(file["entry/data"].create_virtual_dataset("data", layout)[0], pixels())
    assert_array_equal(open_frames([master]).read(0), pixels())


def test_unchunked_frames_that_were_never_written(sweep, tmp_path):
    master = repack_with_links(sweep, tmp_path)
    with h5py.File(master, "r+") as file:
        file["entry/data"].create_dataset("data", (2, *SHAPE), np.int32)
    with pytest.raises(InputError, match="frame 1 was never written"):
        open_frames([master]).read(0)


def test_files_that_are_no_master(sweep, tmp_path):
    master = repack_with_links(sweep, tmp_path)
    with pytest.raises(InputError, match=r"000001.h5: no geometry: this is not a master file"):
        open_frames([tmp_path / "sweep_data_000001.h5"])
    (packed := tmp_path / "a.h5.gz").write_bytes(gzip.compress(master.read_bytes()))
    with pytest.raises(InputError, match=r"a.h5.gz: .*decompress"):
        open_frames([packed])
    master.write_bytes(master.read_bytes()[:3000])
    with pytest.raises(InputError, match=r"sweep_master.h5: the file is damaged or truncated"):
        open_frames([master])


def test_frames_tiled_from_modules(sweep, tmp_path):
    layout = h5py.VirtualLayout((1, *SHAPE), np.int32)
    for name, part in (("top.h5", slice(0, 3)), ("bottom.h5", slice(3, 6))):
        with h5py.File(tmp_path / name, "w") as file:
            file["data"] = pixels()[None, part]
        layout[:, part] = h5py.VirtualSource(name, "data", (1, 3, 8))
    with h5py.File(master := repack_as_virtual(sweep, tmp_path), "r+") as file:
        del file["entry/data/data"]
        file.create_virtual_dataset("entry/data/data", layout)
    assert_array_equal(open_frames([master]).read(0), pixels())


def test_a_chain_with_an_arm_and_a_tilt(sweep, tmp_path):
    with h5py.File(master := repack_as_virtual(sweep, tmp_path), "r+") as file:
        file[f"{DETECTOR}/transformations/two_theta"][()] = 25
        axis(file[DETECTOR], "transformations/tilt", np.radians(4), "rad", (0, -1, 0), "det_z")
        file[f"{DETECTOR}/module/module_offset"].attrs["depends_on"] = "../transformations/tilt"
    arm, tilt = np.radians([25, 4])
    normal = np.sin(tilt), -np.sin(arm) * np.cos(tilt), np.cos(arm) * np.cos(tilt)
    detector = open_frames([master]).detector
    assert_allclose([*detector.normal, detector.distance], [*normal, 200 * np.cos(tilt)])
    undone = FrameOptions(two_theta=0, tilt=(0, 0), distance=200)
    assert_same_detector(open_frames([master], undone).detector, sweep.detector)


@pytest.mark.parametrize(("below", "message"), [("gone", "gone is not in"), ("det_z", "a circle")])
def test_a_broken_chain_needs_the_options(sweep, tmp_path, below, message):
    with h5py.File(master := repack_as_virtual(sweep, tmp_path), "r+") as file:
        file[f"{DETECTOR}/transformations/two_theta"].attrs["depends_on"] = below
    with pytest.raises(InputError, match=f"sweep.nxs: no geometry: .*{message}.*--distance"):
        open_frames([master])
    options = FrameOptions(beam_position=(3.25, 2.5), distance=200, pixel_size=(0.172, 0.172))
    assert_same_detector(open_frames([master], options).detector, sweep.detector)


def test_modules_must_lie_in_one_grid(sweep, tmp_path):
    with h5py.File(master := repack_as_virtual(sweep, tmp_path), "r+") as file:
        group = file[DETECTOR]
        group.copy("module", "lower")
        group["lower"].attrs["NX_class"] = "NXdetector_module"
        group["lower/data_origin"][0] = 3
        assert "flat grid" in read_nxmx_header(file["entry"], SHAPE, "int32").problem
        group["lower/module_offset"].attrs["offset"] += (0, -3 * 172e-6, 0)
    assert_same_detector(open_frames([master]).detector, sweep.detector)


def test_only_the_low_bits_of_the_pixel_mask_make_a_pixel_unusable(sweep, tmp_path):
    with h5py.File(master := repack_as_virtual(sweep, tmp_path), "r+") as file:
        file[f"{DETECTOR}/pixel_mask"][0, :3] = 2**31, 2**8, 2**31 + 2
    assert open_frames([master]).pixel_mask()[0, :3].tolist() == [False, True, True]


def test_a_slanted_plane_of_polarisation(sweep, tmp_path):
    with h5py.File(master := repack_as_virtual(sweep, tmp_path), "r+") as file:
        file["entry/instrument/beam/incident_polarisation_stokes"][:] = 2, 0.8, 0.8 * 3**0.5, 0
    detector = open_frames([master]).detector
    assert_allclose(
        [detector.polarisation, *detector.polarisation_normal], [0.9, -0.5, 0.75**0.5, 0]
    )


@pytest.mark.parametrize("two_theta", [0, 30, 90])
def test_the_writer_round_trips(tmp_path, two_theta):
    options = FrameOptions(two_theta=two_theta, tilt=(3, 0), polarisation_fraction=0.2)
    source = open_frames([write_sweep(tmp_path / "cbf")], options)
    frames = map(source.read, range(source.count))
    write_nxmx(path := tmp_path / "a.nxs", source.detector, source.pixel_mask(), frames)
    assert_same_frames(open_frames([path]), source)
    with h5py.File(path) as file:
        # Bitshuffle's registered number.
        assert file["entry/data/data"].id.get_create_plist().get_filter(0)[0] == 32008


def test_the_writer_takes_any_laboratory_frame(sweep, tmp_path):
    names = ("origin", "fast_axis", "slow_axis", "beam", "polarisation_normal")
    turned = {name: tuple(np.roll(getattr(sweep.detector, name), 1)) for name in names}
    write_nxmx(path := tmp_path / "a.nxs", replace(sweep.detector, **turned), None, [pixels()])
    assert_same_detector(open_frames([path]).detector, sweep.detector)
    with pytest.raises(InputError, match="frame 2 is 8 × 5"):
        write_nxmx(path, sweep.detector, None, [pixels(), pixels(shape=(5, 8))])
