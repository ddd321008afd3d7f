import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import zarr

from jfmerge.errors import InputError
from jfmerge.records.rows import (
    OPTIONAL_COLUMNS,
    REQUIRED_COLUMNS,
    Notice,
    Piece,
    Reading,
    take_rows,
)
from jfmerge.records.sweep import Geometry, Recording
from jfmerge.store.checksums import crc, joined_crc
from jfmerge.store.observations import InputFile, Store
from jfmerge.store.writing import begin_store, finish_store, write_input
from jfmerge.store.zarr_nodes import CHUNK_VALUES, StoredArray
from tests.store.examples import (
    as_stored,
    assert_same_arrays,
    assert_same_sweep,
    build,
    random_rows,
    reading,
    sweep,
)


def test_every_frame_range_of_several_inputs_sweeps_and_pieces(tmp_path):
    a, b, c = (
        random_rows(count, frames, count, ["x", "flags"])
        for count, frames in [(70_000, 3), (40_000, 2), (9, 3)]
    )
    d = random_rows(50, 2, optional=["correction"])
    pieces = [Piece(1, a), Piece(0, b), Piece(0, take_rows(b, slice(0))), Piece(1, c)]
    first_input = Reading("test", (sweep(2), sweep(4)), iter(pieces))
    store = build(tmp_path, first_input, reading(1), reading(2, d))

    expected = as_stored((a, 2), (b, 0), (c, 2), (d, 7))
    frame = expected["frame"]
    assert store.rows == len(frame)
    assert [each.frames for each in store.sweeps] == [2, 4, 1, 2]
    np.testing.assert_array_equal(store.rows_per_frame(), np.bincount(frame), strict=True)
    for first in range(-1, 11):
        for stop in range(-1, 11):
            wanted = (frame >= first) & (frame < stop)
            assert_same_arrays(store.read(first, stop), take_rows(expected, wanted))


@pytest.mark.parametrize("count", [0, 1, CHUNK_VALUES - 1, CHUNK_VALUES, 2 * CHUNK_VALUES + 1])
def test_plain_zarr_reads_the_same_rows(tmp_path, count):
    rows = random_rows(count, 300, optional=OPTIONAL_COLUMNS)
    rows["intensity"][::3] = np.nan
    rows["flags"][:] = 0
    store = build(tmp_path, reading(300, rows))
    store.verify()
    assert_same_arrays(store.read(0, 300), as_stored((rows, 0)))
    group = zarr.open_group(tmp_path, mode="r")
    assert list(group) == ["input-0"]
    assert_same_arrays({name: group["input-0"][name][:] for name in rows}, as_stored((rows, 0)))


@pytest.mark.parametrize("frames", [255, 256, 257, 65_536, 70_000])
def test_sorting_with_frame_numbers_of_every_width(tmp_path, frames):
    rows = random_rows(2000, frames)
    rows["frame"][0] = frames - 1
    assert_same_arrays(build(tmp_path, reading(frames, rows)).read(0, frames), as_stored((rows, 0)))


def test_strided_and_big_endian_columns_are_stored_and_left_unchanged(tmp_path):
    rows = take_rows(as_stored((random_rows(100, 5), 0)), slice(None, None, 2))
    given = rows | {"sigma": rows["sigma"].astype(">f4")}
    for column in given.values():
        column.flags.writeable = False
    assert_same_arrays(build(tmp_path, reading(5, given)).read(0, 5), rows)


def test_sweeps_return_exactly_from_strict_json_and_few_files(tmp_path):
    random = np.random.default_rng(0)
    axis, beam = random.normal(size=(2, 3))
    mosaicity = random.random(3600)
    mosaicity[7] = np.nan
    sweeps = (
        sweep(
            np.int64(3600),
            recording=Recording.PARTIALS,
            name="Å",
            first_frame=-3,
            start_angle=0.1 + 0.2,
            oscillation=np.float32(0.1),
            scaled=True,
            geometry=Geometry(random.normal(size=(3600, 3, 3)), axis, beam),
            mosaicity=mosaicity,
            bandwidth=np.nan,
            detector_shape=(4, 5),
        ),
        sweep(2, geometry=Geometry(random.normal(size=(3, 3)), axis, beam)),
        sweep(1),
    )
    rows = random_rows(100_000, 3600, optional=OPTIONAL_COLUMNS)
    store = build(tmp_path, Reading("test", sweeps, iter([Piece(0, rows)])))
    for found, expected in zip(store.sweeps, sweeps, strict=True):
        assert_same_sweep(found, expected)
    for file in tmp_path.rglob("zarr.json"):
        json.loads(file.read_text(), parse_constant=pytest.fail)
    assert sum(file.is_file() for file in tmp_path.rglob("*")) < 50
    assert len(pickle.dumps(store)) < 500


def test_records_and_digest_survive_a_rename_and_ignore_file_times(tmp_path):
    file = tmp_path / "data.mtz"
    file.write_bytes(b"12345")
    notice = Notice("code", "message")

    def ingest(name, mtime_ns):
        os.utime(file, ns=(0, mtime_ns))
        path = tmp_path / "temporary"
        begin_store(path)
        records = []
        for index in (1, 0):
            pieces = [Piece(0, random_rows(5, 2), {"zero": np.int64(2)})] * 2
            given = Reading("mtz", (sweep(2),), iter(pieces), (notice,))
            records.append(pickle.loads(pickle.dumps(write_input(path, index, given, [file]))))
        finish_store(path, records)
        return Store.open(path.rename(tmp_path / name)), records[0]

    store, written = ingest("a", 10**9)
    for record in (written, store.inputs[1]):
        assert (record.index, record.format, record.rows) == (1, "mtz", 10)
        assert record.files == (InputFile("data.mtz", 5, 10**9),)
        assert (record.dropped, record.notices) == ({"zero": 4}, (notice,))
        assert record.columns == tuple(REQUIRED_COLUMNS)
    assert (store.rows, store.dropped, store.notices) == (20, {"zero": 8}, (notice, notice))
    assert ingest("b", 2 * 10**9)[0].digest == store.digest


def test_a_store_opened_by_a_relative_path_is_read_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = build("store", reading(2, random_rows(5, 2)))
    monkeypatch.chdir(tmp_path.parent)
    assert len(pickle.loads(pickle.dumps(store)).read(0, 2)["h"]) == 5


def test_a_frame_range_of_unsorted_input_reads_few_chunks(tmp_path, monkeypatch):
    store = build(tmp_path, reading(100, *(random_rows(300_000, 100, seed) for seed in (1, 2))))
    chunks = []
    read_chunks = StoredArray._read_chunks

    def counted(array, shard, first, out):
        chunks.extend(range(len(out) // array._chunk_bytes))
        read_chunks(array, shard, first, out)

    monkeypatch.setattr(StoredArray, "_read_chunks", counted)
    store.read(40, 42)
    assert 0 < len(chunks) <= 1 + 2 * 2 * len(REQUIRED_COLUMNS)


def test_writing_holds_about_one_piece(tmp_path):
    rows = random_rows(50_000, 10)
    pieces = (Piece(0, {name: v.copy() for name, v in rows.items()}) for _ in range(30))
    begin_store(tmp_path)
    tracemalloc.start()
    try:
        write_input(tmp_path, 0, Reading("test", (sweep(10),), pieces), [])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * sum(column.nbytes for column in rows.values())


@pytest.mark.parametrize("frame", [-1, 4])
def test_a_frame_outside_its_sweep_is_an_error(tmp_path, frame):
    rows = random_rows(10, 4)
    rows["frame"][3] = frame
    with pytest.raises(InputError, match=f"frame {frame + 1}, outside its sweep of frames 1 to 4"):
        build(tmp_path, Reading("test", (sweep(4), sweep(4)), iter([Piece(0, rows)])))
    assert [child.name for child in tmp_path.iterdir()] == ["zarr.json"]


@pytest.mark.parametrize(
    "change",
    [
        {"x": np.zeros(10, np.float32)},
        {"colour": np.zeros(10, np.float32)},
        {"h": np.zeros(10, np.int32)},
        {"sigma": np.zeros(9, np.float32)},
    ],
)
def test_a_piece_with_other_columns_is_an_error(tmp_path, change):
    rows = random_rows(10, 4)
    with pytest.raises(ValueError, match="has the columns"):
        build(tmp_path, reading(4, rows, rows | change))


@pytest.mark.parametrize("number", [-1, 1])
def test_a_piece_of_no_sweep_is_an_error(tmp_path, number):
    with pytest.raises(ValueError, match="has no sweep"):
        build(tmp_path, Reading("test", (sweep(4),), iter([Piece(number, random_rows(1, 4))])))


@pytest.mark.parametrize("in_order", [False, True])
def test_one_large_piece_is_stored_as_its_parts_would_be(tmp_path, monkeypatch, in_order):
    monkeypatch.setattr("jfmerge.store.writing.PIECE_ROWS", 100)
    rows = as_stored((random_rows(250, 7), 0)) if in_order else random_rows(250, 7)
    parts = [take_rows(rows, slice(start, start + 100)) for start in (0, 100, 200)]
    whole = build(tmp_path / "whole", reading(7, rows))
    assert whole.digest == build(tmp_path / "parts", reading(7, *parts)).digest


def test_rows_that_are_held_serve_one_read_of_all_frames(tmp_path):
    begin_store(tmp_path)
    pieces, given = [], reading(7, random_rows(50, 7), random_rows(30, 7, seed=1))
    finish_store(tmp_path, [record := write_input(tmp_path, 0, given, [], pieces.append)])
    store, opened = Store.just_written(tmp_path, [record]), Store.open(tmp_path)
    store.hold(pieces)
    assert store == opened
    assert_same_arrays(store.read(2, 5), opened.read(2, 5))
    expected = opened.read(0, 7)
    (tmp_path / "input-0" / "sigma" / "c.0").unlink()
    assert_same_arrays(store.read(0, 7), expected)
    with pytest.raises(InputError, match="is missing"):
        store.read(0, 7)


@pytest.mark.parametrize(("chunks", "size"), [(1, 5), (2, 1), (33, 1000)])
def test_the_checksum_of_chunks_in_a_row_follows_from_their_own(chunks, size):
    data = np.random.default_rng(size).integers(0, 256, (chunks, size), np.uint8)
    assert joined_crc(map(crc, data), size) == crc(data.tobytes())
