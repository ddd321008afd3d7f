"""Blocks that stay on a device between steps, and are evicted when their memory is needed.

Blocks can share arrays, so it is each array, as a `Buffer`, that is counted and evicted. Arrays are
looked for in tuples, lists, dicts and dataclasses.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.device import Device, DeviceName
from jfmerge.compute.hardware import get_device


class Buffer:
    """One array of a block, on the device or evicted from it.

    It never changes, so the copy that is made at its first eviction serves all later ones.
    """

    __slots__ = (
        "__weakref__",
        "array",
        "dtype",
        "evicted_copy",
        "job",
        "nbytes",
        "pins",
        "shape",
        "used",
    )

    def __init__(self, device: Device, array: NDArray[Any], job: str) -> None:
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, int(array.nbytes)
        self.job = job
        self.pins = 0
        """How many running steps use it. While any does, it cannot be evicted."""
        self.used = 0
        """The serial number of the last step that used it."""
        self.array: NDArray[Any] | None = array
        self.evicted_copy: Callable[[], NDArray[Any]] | None = None
        if not isinstance(array, device.xp.ndarray):
            self.array, self.evicted_copy = None, lambda: array
        buffers_on(device.name).add(self)

    def fetch(self, device: Device) -> NDArray[Any]:
        """Returns the array on the device, bringing it back if it was evicted."""
        if self.array is None:
            self.array = device.upload(self.on_host(device)).reshape(self.shape)
        return self.array

    def evict(self, device: Device) -> None:
        if self.evicted_copy is None and self.array is not None:
            self.evicted_copy = device.memory.spill(self.array)
        self.array = None
        buffers_on(device.name).drop_values()

    def placeholder(self) -> NDArray[Any]:
        """Returns an array of the right shape and type, without bringing back an evicted one."""
        if (array := self.array) is not None:
            return array
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def on_host(self, device: Device) -> NDArray[Any]:
        """Returns the array in host memory, and leaves it resident or evicted as it is."""
        # Needs no lock: an eviction makes its copy before it lets go of the array.
        if (array := self.array) is not None:
            return device.download(array)
        assert self.evicted_copy is not None
        return self.evicted_copy()


class BufferRegistry:
    """The buffers of one device that some block still refers to."""

    def __init__(self) -> None:
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._values: weakref.WeakKeyDictionary[Resident, Any] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def add(self, buffer: Buffer) -> None:
        with self._lock:
            self._buffers.add(buffer)

    def all(self) -> list[Buffer]:
        with self._lock:
            return list(self._buffers)

    def value_of(self, block: Resident) -> Any:
        """Returns the block with its arrays if that has been kept, and else None."""
        return self._values.get(block)

    def keep_value(self, block: Resident, value: Any) -> None:
        """Keeps a block with its arrays until the next eviction, so no step need rebuild it."""
        with self._lock:
            if all(buffer.array is not None for buffer in block.buffers):
                self._values[block] = value

    def drop_values(self) -> None:
        """Lets go of all kept values, which would keep evicted arrays on the device."""
        with self._lock:
            self._values = weakref.WeakKeyDictionary()

    def forget(self, job: str) -> None:
        """Frees the buffers of a job that has ended. Dask's old messages can refer to them for
        long.
        """
        with self._lock:
            for buffer in [
                buffer for buffer in self._buffers if buffer.job == job and not buffer.pins
            ]:
                buffer.array = buffer.evicted_copy = None
                self._buffers.discard(buffer)
        self.drop_values()


@cache
def buffers_on(device: DeviceName) -> BufferRegistry:
    return BufferRegistry()


class Resident:
    """A block between steps: a structure of plain values and of arrays on one device."""

    def __init__(
        self, device: DeviceName, job: str, layout: Any, buffers: Sequence[Buffer]
    ) -> None:
        """`layout` is the structure, with one of `buffers` in place of each array."""
        self.device, self.job, self.buffers = device, job, buffers
        self._layout = layout

    @classmethod
    def of(cls, value: Any, device: Device, job: str, known: Iterable[Buffer]) -> Resident:
        """Returns a value as a block. It may share the `known` buffers."""
        shared = {id(buffer.array): buffer for buffer in known}
        own: dict[int, Buffer] = {}

        def buffer_of(array: NDArray[Any]) -> Buffer:
            if (key := id(array)) not in own:
                own[key] = shared.get(key) or Buffer(device, array, job)
            return own[key]

        layout = _replaced(value, device.xp.ndarray, buffer_of)
        block = cls(device.name, job, layout, list(own.values()))
        buffers_on(device.name).keep_value(block, value)
        return block

    def value(self) -> Any:
        """Returns the block with its arrays on the device. Only an admitted step may call this."""
        registry = buffers_on(self.device)
        if (value := registry.value_of(self)) is None:
            device = get_device(self.device)
            value = _replaced(self._layout, Buffer, lambda buffer: buffer.fetch(device))
            registry.keep_value(self, value)
        return value

    def placeholder(self) -> Any:
        """Returns the block with arrays of the right shape and type, but perhaps without values."""
        if (value := buffers_on(self.device).value_of(self)) is not None:
            return value
        return _replaced(self._layout, Buffer, Buffer.placeholder)

    def part(self, index: int) -> Resident:
        """Returns one item of a block that is a list, as a block that shares its buffers."""
        return self._with_layout(self._layout[index])

    @staticmethod
    def listed(*parts: Resident) -> Resident:
        """Returns one block that is the list of these blocks, and shares their buffers."""
        return parts[0]._with_layout([part._layout for part in parts])

    def __reduce__(self) -> tuple[Any, ...]:
        """A block arrives at another worker in host memory, and is uploaded when it is needed."""
        arrays = [buffer.on_host(get_device(self.device)) for buffer in self.buffers]
        places = {buffer: _Place(n) for n, buffer in enumerate(self.buffers)}
        layout = _replaced(self._layout, Buffer, places.__getitem__)
        return _unpickle_resident, (self.device, self.job, layout, arrays)

    def _with_layout(self, layout: Any) -> Resident:
        found: dict[Buffer, None] = {}
        _replaced(layout, Buffer, found.setdefault)
        return Resident(self.device, self.job, layout, list(found))


class _Place(int):
    """The number of one of a block's arrays."""


def _replaced(value: Any, kind: type[Any], change: Callable[[Any], Any]) -> Any:
    """Returns a copy of a structure with `change(item)` in place of each item of that kind."""
    if isinstance(value, kind):
        return change(value)
    own: type = type(value)
    if not _is_container(own):
        return value
    if own is dict:
        return {name: _replaced(item, kind, change) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [change(x) if isinstance(x, kind) else _replaced(x, kind, change) for x in value]
        return items if own is list else tuple.__new__(own, items)
    copy: Any = object.__new__(own)
    vars(copy).update(_replaced(vars(value), kind, change))
    return copy


@cache
def _is_container(kind: type[Any]) -> bool:
    return issubclass(kind, tuple) or kind in (list, dict) or is_dataclass(kind)


def _unpickle_resident(
    name: DeviceName, job: str, layout: Any, arrays: list[NDArray[Any]]
) -> Resident:
    buffers = [Buffer(get_device(name), array, job) for array in arrays]
    return Resident(name, job, _replaced(layout, _Place, buffers.__getitem__), buffers)
