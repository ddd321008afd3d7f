"""Slices of long HDF5 data sets. h5py serves one thread of a process at a time."""

from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from jfmerge.disk.transfer import read_at
from jfmerge.formats.file_content import UnusableError


class Column:
    """One dimension. Values that lie plainly in the open `file` are read without h5py."""

    def __init__(self, dataset: Any, file: Any) -> None:
        self._dataset, self._dtype = dataset, dataset.dtype
        self._offset: int | None = None
        is_plain = (
            file.driver == "sec2"
            and file.userblock_size == 0
            and dataset.id.fileno == file.id.fileno
            and dataset.id.get_storage_size() == dataset.nbytes
            and dataset.id.get_type() == h5py.h5t.py_create(self._dtype)
        )
        if is_plain:
            # None for one that is chunked, compact, virtual or external.
            self._offset = dataset.id.get_offset()
            self._descriptor = file.id.get_vfd_handle()

    def __getitem__(self, part: slice) -> NDArray[Any]:
        """`part` must lie within the data set."""
        if self._offset is None:
            return self._dataset[part]
        values = np.empty(part.stop - part.start, self._dtype)
        position = self._offset + part.start * values.itemsize
        if not read_at(self._descriptor, [values.view(np.uint8)], position):
            raise UnusableError("the file is truncated")
        return values
