import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from jfmerge.errors import InputError
from jfmerge.formats.reflections.dials_table import read_table
from jfmerge.records.rows import ON_ICE_RING
from tests.formats.handmade import (
    AXIS,
    FITTED,
    SUMMED,
    UB,
    corrected,
    dials_columns,
    dials_models,
    read,
    spots,
    write_expt,
    write_refl,
)

OVERLOADED, IN_POWDER_RING = 1 << 10, 1 << 13


@pytest.fixture
def read_back(tmp_path):
    def write_and_read(columns, *models, identifiers=()):
        write_expt(tmp_path / "a.expt", *(models or [dials_models(spots())]))
        return read(write_refl(tmp_path / "a.refl", columns, identifiers))

    return write_and_read


def first_rows(count, **changes):
    """A few rows, all of one reflection unless partial_id says otherwise."""
    columns = {name: column[[0] * count] for name, column in dials_columns(spots()).items()}
    columns |= {"lp": np.ones(count), "qe": np.ones(count)}
    long = {"sum": "intensity.sum.value", "prf": "intensity.prf.value"}
    long |= {"sum_variance": "intensity.sum.variance", "prf_variance": "intensity.prf.variance"}
    return columns | {long.get(name, name): np.array(value) for name, value in changes.items()}


@pytest.mark.parametrize("efficiency", ["qe", "dqe"])
def test_only_the_sum_is_divided_by_partiality(read_back, efficiency):
    s = spots()
    columns = dials_columns(s, first=101) | {"partiality": np.full(len(s), 0.5)}
    columns[efficiency] = columns.pop("qe")
    result = read_back(columns, dials_models(s, first=101))
    (sweep,), rows = result.sweeps, result.rows
    assert (sweep.first_frame, sweep.frames, sweep.scaled) == (101, 20, False)
    assert_allclose(sweep.geometry.ub, UB)
    assert_array_equal(result.hkl, s.hkl)
    assert_array_equal(rows["frame"], s.frame)
    assert_array_equal(rows["intensity"], s.intensity)
    assert_allclose(corrected(rows), s.intensity * s.lp / 0.8 / 0.5, rtol=1e-7)
    assert_allclose(corrected(rows, "profile_intensity"), (s.intensity + 1) * s.lp / 0.8, rtol=1e-7)
    assert_allclose(corrected(rows, "profile_sigma"), s.sigma / 2 * s.lp / 0.8, rtol=1e-7)


def test_each_kind_has_its_own_flag_and_every_row_is_counted(read_back):
    flags = [SUMMED, FITTED | IN_POWDER_RING, 0, SUMMED | FITTED, SUMMED | OVERLOADED]
    columns = first_rows(
        5, flags=flags, id=[0, 0, 0, -1, 0], partial_id=range(5), sum=[10] * 5, prf=[20] * 5
    )
    result = read_back(columns)
    assert result.dropped == {"rejected_by_integrator": 1, "no_sweep": 1, "overloaded": 1}
    assert_array_equal(result.rows["intensity"], [10, np.nan])
    assert_array_equal(result.rows["profile_intensity"], [np.nan, 20])
    assert result.rows["flags"].tolist() == [0, ON_ICE_RING]


def test_a_lone_profile_fit_is_the_intensity(read_back):
    rows = read_back(first_rows(1, flags=[FITTED], prf=[20], partiality=[0.5])).rows
    assert corrected(rows).tolist() == [20]
    assert "profile_intensity" not in rows


def test_parts_are_summed_and_their_profile_fits_are_not_trusted(read_back):
    columns = first_rows(
        2, partiality=[0.2, 0.7], sum=[200, 700], sum_variance=[9, 16], prf=[0, 500]
    )
    result = read_back(columns)
    assert result.dropped == {"joined": 1}
    assert corrected(result.rows) == pytest.approx([1000])
    assert result.rows["sigma"].tolist() == [5]
    assert np.isnan(result.rows["profile_intensity"]).all()


def test_without_a_sum_the_largest_part_gives_the_fit(read_back):
    columns = first_rows(2, flags=[SUMMED | FITTED, FITTED], partiality=[0.1, 0.9], prf=[0, 500])
    rows = read_back(columns).rows
    assert np.isnan(rows["intensity"]).all()
    assert corrected(rows, "profile_intensity") == pytest.approx([500])


def test_an_overloaded_part_spoils_its_reflection(read_back):
    result = read_back(first_rows(3, flags=[SUMMED, OVERLOADED, SUMMED], partial_id=[0, 0, 1]))
    assert result.dropped == {"overloaded": 1, "rejected_by_integrator": 1}


def test_sweeps_are_matched_by_identifier_and_never_joined(read_back):
    a, b = spots(), spots(start=100.0, frames=10)
    both = dials_columns(a), dials_columns(b, number=1)
    columns = {name: np.concatenate([part[name] for part in both]) for name in both[0]}
    models = dials_models(b) | {"identifier": "b"}, dials_models(a) | {"identifier": "a"}
    result = read_back(columns, *models, identifiers={0: "a", 1: "b"})
    assert not result.dropped
    assert not result.notices
    assert_array_equal(result.by_sweep[0]["intensity"], b.intensity)
    with pytest.raises(InputError, match="does not belong"):
        read_back(columns, *models, identifiers={0: "a", 1: "c"})
    with pytest.raises(InputError, match="has no experiment 1"):
        read_back(columns, models[0])


def test_an_experiment_without_reflections_is_left_out(read_back):
    s = spots()
    result = read_back(dials_columns(s, number=1), dials_models(spots(start=99.0)), dials_models(s))
    assert [sweep.start_angle for sweep in result.sweeps] == [10]
    assert list(result.notices) == ["empty_sweep"]


def test_a_goniometer_with_axes_on_both_sides_of_the_scan(read_back):
    s = spots()
    axes = np.array([[1.0, 0, 0], [0, 0.6, 0.8], [0, 0, 0], [0, 1, 0]])
    first, second, _, base = Rotation.from_rotvec(axes * [[30], [50], [0], [70]], degrees=True)
    axes[2] = base.inv().apply(AXIS)
    models = dials_models(s)
    models["goniometer"] = {"axes": axes.tolist(), "angles": [30, 50, 10, 70], "scan_axis": 2}
    real = np.linalg.inv((base * second * first).inv().as_matrix() @ UB)
    models["crystal"] |= {f"real_space_{n}": v for n, v in zip("abc", real.tolist(), strict=True)}
    geometry = read_back(dials_columns(s), models).sweeps[0].geometry
    assert_allclose(geometry.ub, UB, atol=1e-12)
    assert_allclose(geometry.axis, AXIS, atol=1e-12)


def test_a_varying_crystal_is_taken_at_the_middle_of_each_frame(read_back):
    s = spots()
    models = dials_models(s)
    models["crystal"]["A_at_scan_points"] = [
        (UB.ravel() * (1 + i / 1e4)).tolist() for i in range(21)
    ]
    ub = read_back(dials_columns(s), models).sweeps[0].geometry.ub
    assert_allclose(ub[3], UB * 1.00035)


@pytest.mark.parametrize(
    ("offset", "position", "shape"),
    [((0, 0), (10.5, 70.5), (100, 100)), ((107, 0), (117.5, 20.5), (50, 207))],
)
def test_panels_do_not_overlap(read_back, offset, position, shape):
    models = dials_models(spots())
    models["detector"]["panels"].append({"image_size": [100, 50], "raw_image_offset": offset})
    result = read_back(first_rows(2, partial_id=[0, 1], panel=[0, 1]), models)
    assert list(zip(result.rows["x"], result.rows["y"], strict=True)) == [(10.5, 20.5), position]
    assert result.sweeps[0].detector_shape == shape


def test_tables_that_cannot_be_scaled_are_refused(read_back):
    columns = dials_columns(spots())
    with pytest.raises(InputError, match="lacks lp"):
        read_back({name: column for name, column in columns.items() if name != "lp"})
    with pytest.raises(InputError, match="is integrated"):
        read_back(columns | {"flags": 0 * columns["flags"]})
    with pytest.raises(InputError, match=r"a\.expt: .*stills"):
        read_back(columns, {k: v for k, v in dials_models(spots()).items() if k != "scan"})


@pytest.mark.parametrize(
    ("name", "rows", "frames"),
    [
        ("reflections/cysteine_4sweeps.refl", 17334, [1800, 1700, 1700, 1700]),
        ("formats/narrow_wedge.refl", 92, [10]),
        ("formats/quartz_scaled.refl", 1620, [100]),
    ],
)
def test_real_tables(data, name, rows, frames):
    result = read(data / name)
    assert len(result.hkl) + sum(result.dropped.values()) == rows
    assert [sweep.frames for sweep in result.sweeps] == frames
    assert all(sweep.geometry for sweep in result.sweeps)


def test_real_corrections_agree_with_those_of_dials_scale(data):
    path = data / "formats/quartz_scaled.refl"
    result = read(path)
    assert "earlier_scaling_ignored" in result.notices
    wanted = ["xyzcal.px", "intensity.scale.value", "flags"]
    columns = read_table(path, wanted).columns
    scaled = columns["flags"] & (1 << 26) > 0
    positions = map(tuple, columns["xyzcal.px"][scaled, :2].astype(np.float32))
    theirs = dict(zip(positions, columns["intensity.scale.value"][scaled], strict=True))
    rows = result.rows
    expected = np.array([theirs.get(at, np.nan) for at in zip(rows["x"], rows["y"], strict=True)])
    # That run of dials.scale used the profile fits, and keeps its own scale in another column.
    ours = corrected(rows, "profile_intensity")
    compared = np.isfinite(expected + ours)
    assert compared.sum() > 1300
    assert_allclose(ours[compared], expected[compared], rtol=1e-6)
