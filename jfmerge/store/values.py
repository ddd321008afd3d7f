"""A typed Python value as one Zarr group, without pickle.

A value is made of dataclasses, NamedTuples, `Reflections`, lists, tuples, sets, dictionaries,
enums, paths, bytes, NumPy arrays and JSON's own types. Its structure goes into the group's
attributes, and it is rebuilt from its type annotations. Each large array is a Zarr array. The small
ones share one array of bytes, `packed`, because a Zarr array costs a folder and two files.
"""

import dataclasses
import re
from collections import abc
from enum import Enum
from functools import cache
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from jfmerge.records.arrays import F64
from jfmerge.records.reflections import Reflections
from jfmerge.records.sweep import Sweep
from jfmerge.store.files import bytes_of, tree
from jfmerge.store.permissions import OPEN, readers_of_one
from jfmerge.store.zarr_nodes import (
    METADATA,
    ArrayWriter,
    Json,
    StoredArray,
    UnusableStoreError,
    check_seal,
    move_group,
    partial_folder,
    read_unchecked_attributes,
    write_arrays,
    write_sealed_group,
)

Value = TypeVar("Value")

_PACKED = "packed"
# A Zarr array of its own costs about as much time as writing a megabyte.
_LARGEST_PACKED_BYTES = 2 << 20
_ARRAY, _BYTES, _ITEMS, _TYPE = "$array", "$bytes", "$items", "$type"
_JSON_SCALARS = frozenset([NoneType, bool, int, float, str])
_CONTAINERS = {abc.Sequence: tuple, abc.Collection: tuple, abc.Set: frozenset}
_DAMAGE = (UnusableStoreError, ValueError, KeyError, TypeError, AttributeError, IndexError)


class DamagedValueError(OSError):
    """A saved value fails its checksums, or is not of the type that was asked for."""


def save_value(path: Path, value: Any) -> None:
    """Saves a value as the Zarr group `path`, whose parent must exist. Raises OSError.

    The group appears whole or not at all, and replaces an earlier one. Several processes may save
    at once. It is open only to those who may enter the parent folder, and is not synced to disk.
    """
    save_encoded(path, EncodedValue(value, copy=False), in_threads=True)


def save_encoded(path: Path, value: "EncodedValue", in_threads: bool = False) -> None:
    """Does the part of `save_value` that needs the disk.

    Several threads are faster, but hold up other threads that need the GIL.
    """
    with partial_folder(path.parent) as group:
        write_sealed_group(
            group, {"value": value.content, "arrays": value.write_arrays(group, in_threads)}
        )
        # An equal group stays, so that a late writer does not disturb a process that is loading it.
        earlier = bytes_of(path / METADATA)
        if earlier and earlier == bytes_of(group / METADATA) and is_intact(path):
            return
        if (readers := readers_of_one(path.parent)) != OPEN:
            for each in tree(group):
                readers.restrict(each)
        move_group(group, path)


def load_value(path: Path, kind: type[Value]) -> Value:
    """Returns the value of type `kind` that `save_value` saved. Arrays have the same bits.

    Raises OSError: FileNotFoundError if a file is missing, or DamagedValueError.
    """
    try:
        record = check_seal(path, read_unchecked_attributes(path))
        return rebuild(kind, record["value"], _arrays_of(path, record))
    except _DAMAGE as error:
        raise DamagedValueError(f"{path} cannot be loaded: {error}") from error


def is_intact(path: Path) -> bool:
    """Returns whether a saved value is complete and passes its checksums, without loading it."""
    try:
        record = check_seal(path, read_unchecked_attributes(path))
        for array in _arrays_of(path, record).values():
            array.check_shard()
            array.check_chunks()
    except (OSError, *_DAMAGE):
        return False
    return True


def rebuild(kind: Any, value: Any, arrays: abc.Mapping[str, StoredArray]) -> Any:
    """Returns an instance of the type `kind`, made from JSON values and the arrays they name."""
    if isinstance(value, dict) and _ARRAY in value:
        return _array_from(value, arrays)
    if isinstance(value, dict) and _BYTES in value:
        return _array_from(value[_BYTES], arrays).tobytes()
    if value is None or isinstance(value, np.ndarray):
        return value
    if kind == F64:
        return np.array(value, np.float64)
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if origin in (UnionType, Union):
        return rebuild(_member_of_union(inner, value), value, arrays)
    if isinstance(kind, type) and issubclass(kind, Enum | PurePath):
        return kind(value)
    if isinstance(value, list):
        is_fixed = origin is tuple and inner and inner[-1] is not Ellipsis
        kinds = inner if is_fixed else [inner[0] if inner else Any] * len(value)
        container = list if kind is Any else _CONTAINERS.get(origin, origin)
        return container(rebuild(*pair, arrays) for pair in zip(kinds, value, strict=True))
    if not isinstance(value, dict):
        return value
    if kind is Any or issubclass(origin, abc.Mapping):
        of_key, of_item = inner or (Any, Any)
        return {
            rebuild(of_key, key, arrays): rebuild(of_item, item, arrays)
            for key, item in value.get(_ITEMS, value.items())
        }
    if value.get(_TYPE, kind.__name__) != kind.__name__:
        raise TypeError(f"it holds a {value[_TYPE]}, not a {kind.__name__}")
    if kind is Reflections:
        sweep = rebuild(Sweep, value["sweep"], arrays)
        return Reflections(sweep, **rebuild(Any, value["rows"], arrays))
    hints = _field_types(kind)
    names = (name for name in value if name != _TYPE)
    return kind(**{name: rebuild(hints[name], value[name], arrays) for name in names})


class EncodedValue:
    """A value as JSON values and the arrays that they name."""

    def __init__(self, value: Any, copy: bool) -> None:
        """With `copy`, the value's arrays may be changed before this is saved."""
        self._copy = copy
        self._large: dict[str, NDArray[Any]] = {}
        self._packed: list[NDArray[Any]] = []
        self._packed_bytes = 0
        self.content = self._encode(value, "")

    def _encode(self, value: Any, name: str) -> Any:
        """`name` is the value's path of fields, after which a large array is named."""
        if type(value) in _JSON_SCALARS:
            return value
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            return self._array(value, name)
        if isinstance(value, bytes):
            return {_BYTES: self._array(np.frombuffer(value, np.uint8), name)}
        if isinstance(value, str | Path):
            return str(value)
        if (fields := _fields_of(value)) is not None:
            return {_TYPE: type(value).__name__, **self._encode(fields, name)}
        if isinstance(value, abc.Mapping):
            items = {key: self._encode(item, f"{name}.{key}") for key, item in value.items()}
            if all(type(key) is str and not key.startswith("$") for key in items):
                return items
            return {_ITEMS: [[self._encode(key, name), item] for key, item in items.items()]}
        if isinstance(value, list | tuple | set | frozenset):
            return [self._encode(item, f"{name}.{number}") for number, item in enumerate(value)]
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def write_arrays(self, group: Path, in_threads: bool) -> dict[str, str]:
        """Writes the arrays into a group, and returns the checksum of each."""
        checksums: dict[str, str] = {}
        for arrays in [self._large] if in_threads else ({n: x} for n, x in self._large.items()):
            checksums |= write_arrays(group, arrays)
        if self._packed:
            packed = ArrayWriter(group / _PACKED, np.uint8, ["byte"])
            for array in self._packed:
                packed.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            checksums[_PACKED] = packed.finish()
        return checksums

    def _array(self, array: NDArray[Any], name: str) -> Json:
        if array.dtype.kind in "OV":
            raise TypeError(f"an array of {array.dtype} cannot be saved")
        # The order of an array in memory can change the last bits of sums over it.
        is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        array = array.T if is_transposed else array
        array = array.copy() if self._copy else array
        place: Json = {"transposed": True} if is_transposed else {}
        if array.nbytes > _LARGEST_PACKED_BYTES and array.dtype.kind in "biufc":
            name = f"{len(self._large)}{re.sub(r'[^A-Za-z0-9_.]', '_', name)[:100]}"
            self._large[name] = array
            return {_ARRAY: name, **place}
        self._packed.append(array)
        place |= {"offset": self._packed_bytes, "dtype": array.dtype.str, "shape": array.shape}
        self._packed_bytes += array.nbytes
        return {_ARRAY: _PACKED, **place}


def _fields_of(value: Any) -> dict[str, Any] | None:
    """Returns the fields of a record, or None for any other value."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return {name: getattr(value, name) for name in names}
    if isinstance(value, Reflections):
        return {"sweep": value.sweep, "rows": value.rows}
    return value._asdict() if hasattr(value, "_asdict") else None


def _arrays_of(group: Path, record: Json) -> dict[str, StoredArray]:
    return {name: StoredArray(group / name, each) for name, each in record["arrays"].items()}


def _array_from(place: Json, arrays: abc.Mapping[str, StoredArray]) -> NDArray[Any]:
    stored = arrays[place[_ARRAY]]
    if (start := place.get("offset")) is None:
        array = stored.read()
    else:
        array = np.empty(place["shape"], place["dtype"])
        stored.read_into(array.reshape(-1).view(np.uint8), [(start, start + array.nbytes)])
    return array.T if place.get("transposed") else array


def _member_of_union(members: tuple[Any, ...], value: Any) -> Any:
    """Returns the first member of a union that a saved value can be: a record of its name, a
    container or a scalar.
    """
    members = tuple(member for member in members if member is not NoneType)
    if len(members) == 1:
        return members[0]
    for member in members:
        origin = get_origin(member) or member
        if isinstance(value, dict) and _TYPE in value:
            fits = origin.__name__ == value[_TYPE]
        elif isinstance(value, list):
            fits = origin in (list, tuple, set, frozenset, *_CONTAINERS)
        elif isinstance(value, dict):
            fits = origin in (dict, abc.Mapping)
        else:
            fits = origin is type(value) or (
                isinstance(origin, type) and issubclass(origin, Enum | PurePath)
            )
        if fits:
            return member
    if isinstance(value, dict | list):
        raise TypeError(f"it holds none of {members}")
    return Any


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)
