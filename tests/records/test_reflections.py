from dataclasses import replace

import numpy as np
import pytest

from jfmerge import Geometry, InputError, Reflections, Sweep
from jfmerge.records.reflections import MemorySource
from tests.helpers import altered, assert_agree, clean, merge


@pytest.fixture(scope="module")
def reflections():
    return clean(d_min=4.0, frames=120).reflections


def test_plain_python_values_give_the_same_result(reflections, tmp_path):
    sweep, geometry = reflections.sweep, reflections.sweep.geometry
    loose = replace(
        sweep,
        cell=list(sweep.cell),
        frames=np.int64(sweep.frames),
        recording="partials",
        mosaicity=float(sweep.mosaicity[0]),
        detector_shape=list(sweep.detector_shape),
        geometry=Geometry(geometry.ub.tolist(), 3 * geometry.axis, geometry.beam.tolist()),
    )
    columns = {name: column.tolist() for name, column in reflections.rows.items()}
    assert_agree(merge(reflections), merge(Reflections(loose, **columns), tmp_path))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"sweep": {"recording": "stills"}}, "recording"),
        ({"sweep": {"frames": 0}}, "frames"),
        ({"sweep": {"frames": 60, "mosaicity": None}}, "frame runs from"),
        ({"sweep": {"cell": (1, 2, 3)}}, "cell"),
        ({"sweep": {"wavelength": None}}, "wavelength"),
        ({"sweep": {"mosaicity": [0.1, 0.2]}}, "mosaicity"),
        ({"sweep": {"geometry": Geometry(np.eye(3), [0, 0, 0], [0, 0, 1])}}, "axis"),
        ({"partiality": None}, "partiality"),
        ({"sigma": None}, "sigma"),
    ],
)
def test_what_cannot_be_used_is_named(reflections, changes, named):
    with pytest.raises(InputError, match=named):
        altered(reflections, **changes)


def test_a_step_back_between_two_scanned_parts_is_seen(monkeypatch):
    monkeypatch.setattr("jfmerge.records.reflections._SCANNED_ROWS", 2)
    sweep = Sweep(cell=(30, 40, 50, 90, 90, 90), space_group="P 1", wavelength=1.0, frames=3)
    source = MemorySource((sweep,), {"frame": np.array([1, 2, 0, 1], np.int32)})
    assert source.rows_per_frame().tolist() == [1, 2, 1]
