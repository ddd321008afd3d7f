"""The interface that the CPU and the GPU share: arrays, sorts, sums by key, and memory.

Get a device from `hardware.get_device`.
"""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jfmerge.compute.kernel_source import KernelSource, column_types
from jfmerge.records.arrays import F64, I32, I64

DeviceName = Literal["cpu", "gpu"]
Record = TypeVar("Record", bound=tuple[Any, ...])


class Memory(ABC):
    """A device's memory, as the admission controller sees it. All sizes are in bytes."""

    kind: str
    """For messages: "GPU memory" or "host memory"."""
    identity: str
    """A name that is the same in every process of this machine that draws on this memory."""
    total: int

    @abstractmethod
    def free(self) -> int:
        """Returns what this process could allocate now, including what it has cached."""

    @abstractmethod
    def cached(self) -> int:
        """Returns what this process has freed but keeps for reuse, which others cannot have."""

    def held(self, declared: int) -> int:
        """Returns what this process's arrays take, given what its blocks and steps declare."""
        return declared

    @abstractmethod
    def release(self) -> None:
        """Gives the cached memory back to the driver or the system."""

    def usable(self, limit: int, held: int) -> int:
        """Returns how much of a memory limit is left for arrays, which take `held` now."""
        return limit

    @abstractmethod
    def caching_within(self, size: int) -> AbstractContextManager[None]:
        """Inside, what this thread allocates and what is cached stay within `size` together."""

    @abstractmethod
    def spill(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """Copies an array out of this memory, and returns a function that gives it on the host."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool:
        """Returns whether the error is a failed allocation, and if so clears it from the device."""

    @abstractmethod
    def lost(self) -> str | None:
        """Returns why this process can no longer use the device, or None if it can."""

    @abstractmethod
    def use_by_process(self) -> dict[int, int]:
        """Returns the bytes that each process takes, by pid, as far as the system tells."""

    @abstractmethod
    def measuring(self) -> AbstractContextManager[Callable[[], int]]:
        """Gives a function that returns the peak of the bytes allocated inside the context."""

    def place(self) -> str:
        """Returns a name for messages, such as "GPU memory on node7"."""
        return f"{self.kind} on {socket.gethostname()}"


@dataclass(frozen=True, eq=False)
class Grouping:
    """Rows arranged for sums by key. Make it once, with `Device.group_by` or `segments`."""

    device: Device
    rows: int
    keys: int
    arrays: tuple[NDArray[Any], ...]

    def sum_bytes(self, terms: int) -> int:
        """Returns the most bytes that a sum kernel with this many terms holds on these rows."""
        return self.device.sum_bytes(self.rows, self.keys, terms)


class Device(ABC):
    """The CPU or a GPU. Its arrays are annotated as NumPy's, whose interface CuPy's arrays share.

    Methods take and return arrays on the device, unless they say otherwise.
    """

    name: DeviceName
    xp: ModuleType
    """NumPy or CuPy."""
    memory: Memory
    sort_bytes: int
    """The most bytes per key that `sort_order` holds, including its result."""
    group_bytes: int
    """The most bytes per row that `group_by` holds. Its result takes at most 4 of them."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        """Returns an array on the device, flattened, whether or not it is there already.

        It may share memory, so do not write to it.
        """

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Uploads arrays from host memory, small ones in a single copy."""
        return list(map(self.upload, arrays))

    def upload_columns(self, columns: Sequence[Sequence[NDArray[Any]]]) -> list[NDArray[Any]]:
        """Uploads columns that are each given in pieces of one type, and returns them joined."""
        return [self.upload(np.concatenate(x) if len(x) > 1 else x[0]) for x in columns]

    @abstractmethod
    def download(self, array: NDArray[Any]) -> NDArray[Any]: ...

    @abstractmethod
    def sort_order(self, keys: I64) -> I32:
        """Returns the indices that sort non-negative keys. The sort is stable."""

    @abstractmethod
    def group_by(self, keys: I32, count: int) -> Grouping:
        """Returns the rows grouped by their keys, which are below `count`. Negative keys are left
        out.
        """

    @abstractmethod
    def segments(self, starts: I32, rows: int) -> Grouping:
        """Returns a grouping of rows that are in the order of their keys, which needs no sort.

        Key n has the rows from starts[n] up to starts[n + 1], and the last ends at `rows`.
        """

    def one_group(self, rows: int) -> Grouping:
        """Returns a grouping in which all rows have the key 0."""
        return self.segments(self.upload(np.array([0, rows], np.int32)), rows)

    @abstractmethod
    def grams(self, matrix: F64, columns: int, starts: I64) -> F64:
        """Returns MᵀM of each run of a flat matrix's rows, as flat (runs, columns, columns).

        Run n has the rows from starts[n] up to starts[n + 1], counted from starts[0].
        """

    @abstractmethod
    def run_items(self, source: KernelSource, items: int, args: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def run_sums(self, source: KernelSource, grouping: Grouping, args: tuple[Any, ...]) -> F64:
        """Runs a sum kernel, and returns its sums: [key × terms + term]."""

    @abstractmethod
    def run_counts(self, source: KernelSource, rows: int, cells: int, args: tuple[Any, ...]) -> I64:
        """Runs a count kernel, and returns its histogram."""

    @abstractmethod
    def sum_bytes(self, rows: int, keys: int, terms: int) -> int:
        """Returns the most bytes that `run_sums` holds."""

    def empty(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        return self.xp.empty(size, dtype)

    def zeros(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        return self.xp.zeros(size, dtype)

    def empty_record(self, kind: type[Record], size: int) -> Record:
        """Returns a NamedTuple of uninitialised columns, each of the type that its annotation
        names.
        """
        return kind(*(self.empty(size, dtype) for dtype in column_types(kind)))

    def join(self, records: Sequence[Record]) -> Record:
        """Returns NamedTuples of columns concatenated, column by column."""
        if len(records) == 1:
            return records[0]
        return type(records[0])(*map(self.xp.concatenate, zip(*records, strict=True)))

    def where(self, mask: NDArray[Any]) -> I32:
        """Returns the positions of the elements that are not 0."""
        return self.xp.flatnonzero(mask).astype(np.int32)

    def segment_starts(self, first_of_segment: NDArray[Any]) -> I32:
        """Returns the (segments + 1,) boundaries, given a flag on the first row of each segment."""
        end = self.xp.full(1, len(first_of_segment), np.int32)
        return self.xp.concatenate([self.where(first_of_segment), end])

    def run_starts(self, values: NDArray[Any]) -> I32:
        """Returns the (runs + 1,) boundaries of the runs of equal values."""
        changes = self.xp.ones(len(values), bool)
        changes[1:] = values[1:] != values[:-1]
        return self.segment_starts(changes)

    def unique(self, keys: I64) -> tuple[I64, I32]:
        """Returns the distinct keys in ascending order, and each row's position among them."""
        if len(keys) == 0:
            return keys, self.empty(0, np.int32)
        distinct, position = self.xp.unique(keys, return_inverse=True)
        return distinct, position.astype(np.int32)

    @abstractmethod
    def earlier_equal(self, keys: I32, count: int, reach: int) -> I32:
        """Returns, for each row, the last of the `reach` rows before it that has its key, or −1.

        The keys are below `count`. This holds as much memory as `sort_order`.
        """

    def cumsum(self, counts: I32) -> I32:
        """Returns the (n + 1,) sums of the counts before each place: from 0 to their total."""
        sums = self.zeros(len(counts) + 1, np.int32)
        self.xp.cumsum(counts, dtype=np.int32, out=sums[1:])
        return sums

    @abstractmethod
    def extremes(self, values: NDArray[Any]) -> tuple[Any, Any]:
        """Returns the least and the greatest of one or more values without NaN, on the host."""

    @abstractmethod
    def histogram(self, values: NDArray[Any], count: int) -> I64:
        """Returns how often each of 0 … count − 1 occurs, in host memory. Larger values are left
        out.
        """

    def gather(self, column: NDArray[Any], rows: I32) -> NDArray[Any]:
        """Returns these rows of an array."""
        return column.take(rows)

    def take(self, record: Record, rows: I32) -> Record:
        """Returns these rows of every column of a NamedTuple."""
        return type(record)(*(self.gather(column, rows) for column in record))

    def upload_record(self, record: Record) -> Record:
        """Returns a NamedTuple with its arrays on the device and its other fields unchanged."""
        uploaded = iter(self.upload_all([x for x in record if isinstance(x, np.ndarray)]))
        return type(record)(*[next(uploaded) if isinstance(x, np.ndarray) else x for x in record])

    def download_record(self, record: Record) -> Record:
        """Returns a NamedTuple of arrays in host memory."""
        return type(record)(*(self.download(column) for column in record))
