"""A kernel's arguments: their types, and the 8-byte words in which either device takes them.

A number is one word, and an array two: its address and its size.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args, get_type_hints

import numpy as np


@dataclass(frozen=True)
class ScalarType:
    python: type[int] | type[float]


@dataclass(frozen=True)
class ArrayType:
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class RecordType:
    python: type[Any]
    fields: tuple[tuple[str, ArgumentType], ...]


ArgumentType = ScalarType | ArrayType | RecordType
Parameters = Sequence[tuple[str, ArgumentType]]


@cache
def argument_type(hint: Any) -> ArgumentType:
    if hint in (int, float):
        return ScalarType(hint)
    if hasattr(hint, "_fields"):
        fields = get_type_hints(hint).items()
        return RecordType(hint, tuple((name, argument_type(field)) for name, field in fields))
    return ArrayType(_element_type(hint))


@cache
def column_types(record: type[Any]) -> tuple[np.dtype[Any], ...]:
    """The element types of a NamedTuple of arrays."""
    return tuple(_element_type(hint) for hint in get_type_hints(record).values())


def leaves(
    parameters: Parameters, prefix: str = ""
) -> Iterator[tuple[str, ScalarType | ArrayType]]:
    """The numbers and arrays, in the order of their words."""
    for name, kind in parameters:
        if isinstance(kind, RecordType):
            yield from leaves(kind.fields, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


class Packer:
    """Checks every argument, since a wrong type would be read as garbage."""

    def __init__(self, kernel: str, parameters: Parameters) -> None:
        self._kernel, self._parameters = kernel, parameters
        self._leaves = list(leaves(parameters))
        codes = (
            "Qq" if isinstance(kind, ArrayType) else "qd"[kind.python is float]
            for _, kind in self._leaves
        )
        self._layout = struct.Struct("".join(codes))

    def pack(
        self, args: Sequence[Any], array_class: type[Any], address: Callable[[Any], int]
    ) -> bytes:
        words: list[int | float] = []
        for value, (name, kind) in zip(_flat(args, self._parameters), self._leaves, strict=True):
            if isinstance(kind, ScalarType):
                words.append(kind.python(value))
            elif (
                isinstance(value, array_class)
                and value.dtype == kind.dtype
                and value.ndim == 1
                and value.flags.c_contiguous
            ):
                words += address(value), value.size
            else:
                wanted = f"a contiguous 1-D {kind.dtype} array on the device"
                raise TypeError(f"{self._kernel}: {name} must be {wanted}")
        return self._layout.pack(*words)


def _flat(values: Sequence[Any], parameters: Parameters) -> list[Any]:
    flat = []
    for value, (_, kind) in zip(values, parameters, strict=True):
        if isinstance(kind, RecordType):
            flat += _flat(value, kind.fields)
        else:
            flat.append(value)
    return flat


def _element_type(hint: Any) -> np.dtype[Any]:
    # NDArray[t] is ndarray[shape, dtype[t]] up to NumPy 2.4, and an alias with one argument later.
    element = get_args(hint)[-1]
    return np.dtype((get_args(element) or (element,))[0])
