import gemmi
import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jfmerge.errors import InputError
from jfmerge.formats.reflections import nexus
from jfmerge.formats.reflections.probe import probe_file
from jfmerge.records.rows import CLIPPED, ON_ICE_RING, OVERLOADED, REJECTED
from jfmerge.records.sweep import Recording
from tests.formats.handmade import UB, corrected, read, spots, write_nexus


def test_counts_stay_and_efficiency_divides(tmp_path, monkeypatch):
    monkeypatch.setattr(nexus, "PIECE_ROWS", 100)
    s = spots()
    result = read(write_nexus(tmp_path / "a.nxs", s, {"reflections/qe": np.full(len(s), 0.8)}))
    assert result.sweeps[0].recording is Recording.PARTIALS
    assert max(len(piece.rows["h"]) for piece in result.pieces) == 100
    assert_array_equal(result.hkl, s.hkl)
    assert_array_equal(result.rows["intensity"], s.intensity)
    assert_allclose(corrected(result.rows), s.intensity * s.lp / 0.8 / 0.5, rtol=2e-7)


def test_flags(tmp_path):
    s = spots()
    row = np.arange(len(s))
    names = ["overloaded", "clipped", "on_ice_ring"]
    changes = {f"reflections/{name}": row == at for at, name in enumerate(names)}
    rows = read(write_nexus(tmp_path / "a.nxs", s, changes | {"reflections/qe": row != 3})).rows
    assert rows["flags"][:5].tolist() == [OVERLOADED, CLIPPED, ON_ICE_RING, REJECTED, 0]


def test_values_for_each_frame(tmp_path):
    ub = UB * (1 + np.arange(20) / 1e4)[:, None, None]
    mosaicity = np.linspace(0.1, 0.2, 20)
    changes = {
        "sample/ub_matrix": ub,
        "scan/mosaicity": np.where(np.arange(20) == 7, np.nan, mosaicity),
        "instrument/beam/incident_wavelength_spread": 0.002,
        "instrument/detector/shape": (50, 100),
    }
    (sweep,) = read(write_nexus(tmp_path / "a.nxs", spots(), changes)).sweeps
    assert_array_equal(sweep.geometry.ub, ub)
    assert_allclose(sweep.mosaicity, mosaicity)
    assert (sweep.bandwidth, sweep.detector_shape) == (0.002, (50, 100))


@pytest.mark.parametrize(("ub", "code"), [(None, "geometry_missing"), (UB.T, "geometry_unusable")])
def test_no_usable_orientation(tmp_path, ub, code):
    result = read(write_nexus(tmp_path / "a.nxs", spots(), {"sample/ub_matrix": ub}))
    assert result.sweeps[0].geometry is None
    assert list(result.notices) == [code]


def test_units_are_honoured(tmp_path):
    wavelength = "instrument/beam/incident_wavelength"
    path = write_nexus(
        tmp_path / "a.nxs", spots(), {wavelength: 0.1, "scan/oscillation": np.pi / 180}
    )
    with h5py.File(path, "r+") as file:
        file["entry"][wavelength].attrs["units"] = "nm"
        file["entry/scan/oscillation"].attrs["units"] = "rad"
    (sweep,) = read(path).sweeps
    assert (sweep.wavelength, sweep.oscillation) == pytest.approx((1, 1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reflections/lp": None}, "lacks lp"),
        ({"reflections/zeta": [1.0]}, "zeta is not one number for each"),
        ({"reflections/h": spots().hkl[:, 0] + 70000}, "as the size of an index"),
        ({"reflections/frame": spots().frame + 1}, "on frame 20"),
        ({"reflections/frame": spots().frame - 1}, "on frame -1"),
        ({"scan/oscillation": 0.0}, "stills"),
        ({"scan/frames": None}, "scan/frames is missing"),
        ({"sample/space_group": "Q 5"}, "'Q 5' is not known"),
        ({"sample/unit_cell": np.zeros(6)}, "not a unit cell"),
    ],
)
def test_bad_content_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read(write_nexus(tmp_path / "a.nxs", spots(), changes))


def test_the_example_is_proportional_to_its_truth(data):
    result = read(data / "reflections/simulated_partials.nxs")
    assert result.sweeps[0].geometry
    truth = gemmi.read_mtz_file(str(data / "reflections/simulated_truth.mtz"))
    true = dict(zip(map(tuple, truth.make_miller_array().tolist()), truth.array[:, 3], strict=True))
    asu, operations = gemmi.ReciprocalAsu(truth.spacegroup), truth.spacegroup.operations()
    rows = result.rows
    strong = (rows["partiality"] > 0.3) & (rows["intensity"] > 20 * rows["sigma"])
    expected = [true[tuple(asu.to_asu(h, operations)[0])] for h in result.hkl[strong].tolist()]
    assert np.polyfit(np.log(expected), np.log(corrected(rows)[strong]), 1)[0] == pytest.approx(
        1, abs=0.05
    )


@pytest.mark.filterwarnings("error")
def test_a_probe_of_counts_beyond_single_precision_is_no_warning(tmp_path):
    s = spots(frames=3)
    path = write_nexus(tmp_path / "a.nxs", s, {"reflections/int_sum": np.full(len(s), 1e300)})
    assert probe_file(path).spans[0].source


@pytest.mark.parametrize("kind", ["soft link", "external link", "raw file", "virtual"])
def test_a_file_that_draws_on_another_is_known(tmp_path, kind):
    with h5py.File(path := tmp_path / "a.nxs", "w") as file:
        group = file.create_group("entry/reflections")
        group["h"] = [1, 2]
        if kind == "raw file":
            group.create_dataset("k", (2,), "i4", external=[("other", 0, 8)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((2,), "i4")
            layout[:] = h5py.VirtualSource("other", "k", (2,))
            group.create_virtual_dataset("k", layout)
        else:
            group["k"] = h5py.SoftLink("h") if kind == "soft link" else h5py.ExternalLink("b", "k")
    assert nexus.is_self_contained(path) == (kind == "soft link")
