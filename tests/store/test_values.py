"""Typed values and checkpoints as Zarr groups."""

import shutil
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import zarr

from jfmerge.records.arrays import F64
from jfmerge.records.reflections import Reflections
from jfmerge.records.sweep import Recording
from jfmerge.store.checkpoints import CHECKPOINTS, CheckpointStore
from jfmerge.store.values import is_intact, load_value, save_encoded, save_value
from tests.simulation.sweeps import small
from tests.store.examples import assert_same_arrays, assert_same_sweep


class Pair(NamedTuple):
    name: str
    values: F64


@dataclass(frozen=True)
class Record:
    pairs: Sequence[Pair]
    by_number: Mapping[int, tuple[Path, Recording]]
    either: list[Pair | tuple[Path, ...] | None]
    names: frozenset[str]
    picture: bytes
    anything: Any


def test_a_record_returns_with_its_types(tmp_path):
    pair = Pair("a", np.array([np.nan]))
    record = Record(
        (pair,),
        {3: (Path("/a"), Recording.PARTIALS)},
        [pair, (Path("b"),), None],
        frozenset("xy"),
        b"\x89PNG",
        {"$array": [1, -np.inf, None, True]},
    )
    save_value(tmp_path / "value", record)
    found = load_value(tmp_path / "value", Record)
    assert repr(vars(found) | {"names": 0}) == repr(vars(record) | {"names": 0})
    assert found.names == record.names
    with pytest.raises(OSError, match="holds a Record, not a Pair"):
        load_value(tmp_path / "value", Pair)


def test_arrays_keep_their_bits_and_their_order_in_memory(tmp_path):
    large = np.random.default_rng(0).random((600, 500))
    arrays = {
        "large": large,
        "large/transposed": large.T,
        "small transposed": large[:3, :5].copy().T,
        "odd": np.array([True, False, True]),
        "strided": large[::50, 7],
        "text": np.array(["CA", "Ä"]),
        "scalar": np.array(2.5),
        "empty": np.empty((0, 3), np.int16),
    }
    save_value(tmp_path / "value", arrays)
    found = load_value(tmp_path / "value", dict[str, F64])
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
        assert np.isfortran(found[name]) == np.isfortran(array)
        assert found[name].flags.aligned
    assert (zarr.open_group(tmp_path / "value", mode="r")["0.large"][:] == large).all()


def test_reflections_return(tmp_path):
    given = small(frames=10).reflections
    save_value(tmp_path / "value", [given])
    (found,) = load_value(tmp_path / "value", list[Reflections])
    assert_same_sweep(found.sweep, given.sweep)
    assert_same_arrays(found.rows, given.rows)


@pytest.mark.parametrize("value", [object(), np.array([None])])
def test_nothing_is_pickled(tmp_path, value):
    with pytest.raises(TypeError, match="cannot be saved"):
        save_value(tmp_path / "value", value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["zarr.json", "packed/zarr.json", "packed/c.0"])
def test_a_damaged_value_is_refused_and_saving_repairs_it(tmp_path, name):
    path, value = tmp_path / "value", Pair("333", np.frombuffer(b"333", np.uint8))
    save_value(path, value)
    (path / name).write_bytes((path / name).read_bytes().replace(b"3", b"2"))
    assert not is_intact(path)
    with pytest.raises(OSError, match="cannot be loaded"):
        load_value(path, Pair)
    save_value(path, value)
    assert load_value(path, Pair).name == "333"


@pytest.fixture
def checkpoints(tmp_path):
    store = CheckpointStore(tmp_path / "working", tmp_path / "store")
    store.prepare()
    return store


def test_late_writers_never_disturb_a_reader(checkpoints):
    values = np.arange(50_000.0)
    checkpoints.save("fulls.a.0", values)
    checkpoints.finish_saving()
    paths = [checkpoints.working / f"fulls.{key}.0" for key in "ab" * 10]
    with ThreadPoolExecutor(3) as pool:
        late = [pool.submit(save_value, path, values) for path in paths]
        while not all(each.done() for each in late):
            assert (checkpoints.load("fulls.a.0", F64) == values).all()
    assert [each.exception() for each in late] == [None] * 20


def test_a_checkpoint_has_the_values_that_it_was_given_although_it_is_written_later(
    checkpoints, monkeypatch
):
    values, may_write = np.arange(5.0), threading.Event()
    monkeypatch.setattr(
        "jfmerge.store.checkpoints.save_encoded", lambda *x: may_write.wait() and save_encoded(*x)
    )
    checkpoints.save("slot.a", values)
    values[:] = 0
    assert checkpoints.load("other.a", F64) is None
    may_write.set()
    assert checkpoints.load("slot.a", F64).tolist() == [0, 1, 2, 3, 4]


def test_a_late_writer_does_not_make_a_removed_folder_again(checkpoints):
    shutil.rmtree(checkpoints.working)
    with pytest.raises(FileNotFoundError):
        checkpoints.save("slot.a", 1).result()
    assert not checkpoints.working.exists()


def publish(checkpoints):
    (new := checkpoints.published.with_name("new")).mkdir()
    (new / "zarr.json").touch()
    checkpoints.link_into(new)
    shutil.rmtree(checkpoints.published, ignore_errors=True)
    new.rename(checkpoints.published)
    checkpoints.empty_working_folder()
    return {path.name for path in checkpoints.published.glob(f"{CHECKPOINTS}/*/")}


def test_a_store_gets_the_key_of_each_slot_that_was_used_last(checkpoints):
    for name in ("one.a", "two.a", "three.a", "three.b"):
        checkpoints.save(name, name)
    assert publish(checkpoints) == {"one.a", "two.a", "three.b"}
    assert list(checkpoints.working.iterdir()) == []
    checkpoints.save("one.b", "of a job that failed").result()
    checkpoints.prepare()
    assert checkpoints.load("one.a", str) == "one.a"
    checkpoints.save("two.b", "")
    assert publish(checkpoints) == {"one.a", "two.b", "three.b"}
    checkpoints.clear()
    assert checkpoints.load("one.a", str) is None
    assert publish(checkpoints) == set()


def test_private_checkpoints_stay_out_of_the_store(checkpoints):
    checkpoints.save("one.a", 1)
    checkpoints.save("closed.a", 1).result()
    (checkpoints.working / "closed.a" / "zarr.json").chmod(0o600)
    assert publish(checkpoints) == {"one.a"}
    checkpoints.keep_private()
    checkpoints.save("two.a", 2)
    assert checkpoints.load("one.a", int) is None
    assert (publish(checkpoints), checkpoints.load("two.a", int)) == (set(), 2)
