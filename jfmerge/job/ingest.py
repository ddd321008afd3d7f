"""From a job's inputs to a source of rows: a store, or memory where nothing is to be written."""

import filecmp
from collections.abc import Iterator, Sequence
from pathlib import Path

from jfmerge.cluster.executor import Executor
from jfmerge.errors import InputError
from jfmerge.formats.reflection_files import ReadOptions, files_read, group_inputs, open_reflections
from jfmerge.job.output_folder import STORE
from jfmerge.records.memory_source import MemorySource
from jfmerge.records.reflections import Reflections
from jfmerge.records.source import Notice, Reading
from jfmerge.store.inputs import InputRecord
from jfmerge.store.reading import Store, is_store
from jfmerge.store.writing import begin_store, finish_store, write_input

Input = tuple[Path, ...] | Reflections


def sort_inputs(given: Sequence[Path | Reflections]) -> Store | list[Input]:
    """The store that was named, or the inputs to ingest: files in their order, then arrays."""
    if not given:
        raise InputError("no input was given")
    paths = [item for item in given if isinstance(item, Path)]
    for path in paths:
        if is_store(path / STORE):
            raise InputError(f"{path}: a folder of results; to merge again, name {path / STORE}")
    if stores := [path for path in paths if is_store(path)]:
        if len(given) > 1:
            raise InputError(f"{stores[0]}: a store must be the only input of a job")
        return Store.open(stores[0].absolute())
    return [*group_inputs(paths), *(item for item in given if isinstance(item, Reflections))]


def copy_notices(inputs: Sequence[Input]) -> Iterator[Notice]:
    by_size: dict[int, list[Path]] = {}
    for path in (files_read(item)[0] for item in inputs if isinstance(item, tuple)):
        others = by_size.setdefault(path.stat().st_size, [])
        if same := [other for other in others if filecmp.cmp(path, other, shallow=False)]:
            message = f"{path} is a copy of {same[0]}, so the merged sigmas are too small"
            yield Notice("identical_inputs", message)
        others.append(path)


def ingest_to_store(
    inputs: Sequence[Input], path: Path, options: ReadOptions, executor: Executor
) -> Store:
    """Each file is one task. Arrays are written from here, where they are."""
    path = path.absolute()
    begin_store(path)
    files = [
        (path, index, tuple(file.absolute() for file in item), options)
        for index, item in enumerate(inputs)
        if isinstance(item, tuple)
    ]
    records = executor.run_all(_ingest_files, files)
    for index, item in enumerate(inputs):
        if isinstance(item, Reflections):
            records.append(write_input(path, index, item.reading(), ()))
    finish_store(path, records)
    return Store.open(path)


def ingest_to_memory(inputs: Sequence[Input], options: ReadOptions) -> MemorySource:
    opened: list[Reflections | Reading] = [
        open_reflections(item, options) if isinstance(item, tuple) else item for item in inputs
    ]
    return MemorySource.of(opened)


def _ingest_files(
    store: Path, index: int, files: tuple[Path, ...], options: ReadOptions
) -> InputRecord:
    return write_input(store, index, open_reflections(files, options), files_read(files))
