"""What both compilers need to know of a kernel: its signature, its callees and its cache key.

On either device a compiled kernel takes its arguments as a sequence of 8-byte words. A number is
one word, an array is two (its address and its size), and a NamedTuple is the words of its fields.
"""

from __future__ import annotations

import hashlib
import inspect
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any, get_args

import numpy as np

MATH_FUNCTIONS = tuple(
    getattr(math, name) for name in ("sqrt", "exp", "log", "erf", "sin", "cos", "atan2", "isfinite")
)


class KernelSource:
    """The Python function that is a kernel's body."""

    items_per_task = 1 << 12

    def __init__(self, body: Callable[..., Any]) -> None:
        assert isinstance(body, FunctionType)
        self.body = body
        self.name = body.__name__

    @cached_property
    def terms(self) -> int:
        """How many floats the body returns to be summed. It is 0 for an item kernel."""
        return len(get_args(_annotations(self.body)["return"]))

    @cached_property
    def counts(self) -> bool:
        """Whether the body returns the cell of a histogram."""
        return _annotations(self.body)["return"] is int

    @cached_property
    def parameters(self) -> Parameters:
        """The names and types of the body's parameters after the index."""
        *hints, _ = _annotations(self.body).items()
        return tuple((name, argument_type(hint)) for name, hint in hints[1:])

    @cached_property
    def packer(self) -> Packer:
        return Packer(self.name, self.parameters)

    def rebuilt(
        self, names: Mapping[Any, Any], wrap: Callable[[FunctionType], Any]
    ) -> FunctionType:
        """Returns a copy of the body for a compiler.

        In it, the functions in `names` are replaced, and every plain callee is passed through
        `wrap`.
        """
        wrapped: dict[FunctionType, Any] = {}

        def rebuild(function: FunctionType) -> FunctionType:
            scope: dict[str, Any] = {"__name__": function.__module__}
            scope |= {"float": np.float64, "int": np.int64, "abs": names.get(abs, abs)}
            for name, value in _globals_used(function):
                if isinstance(value, FunctionType):
                    if value not in wrapped:
                        wrapped[value] = wrap(rebuild(value))
                    scope[name] = wrapped[value]
                else:
                    scope[name] = names.get(value, value)
            return FunctionType(function.__code__, scope, function.__name__)

        return rebuild(self.body)

    @cached_property
    def digest(self) -> str:
        """A hash that changes with the body, its callees in any file, and its constants."""
        parts = [self.name, repr(self.parameters)]
        pending, seen = [self.body], set()
        while pending:
            function = pending.pop()
            seen.add(function)
            parts.append(_file_digest(function.__code__.co_filename))
            for name, value in _globals_used(function):
                if not isinstance(value, FunctionType):
                    parts.append(f"{name}={value!r}")
                elif value not in seen:
                    pending.append(value)
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]

    def digest_with(self, compiler: str) -> str:
        """Returns a hash that also changes with this module and the named compiler's."""
        files = str(Path(__file__).with_name(f"{compiler}.py")), __file__
        parts = [self.digest, *map(_file_digest, files)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _globals_used(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yields the functions and numbers that a function names.

    Other globals are left out, because `co_names` also lists attributes, which may match any of
    them.
    """
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, FunctionType | int | float):
            yield name, int(value) if isinstance(value, int) else value
        elif isinstance(value, BuiltinFunctionType) and value in MATH_FUNCTIONS:
            yield name, value


@cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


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
    """Returns the type of a kernel's argument, given its annotation."""
    if hint in (int, float):
        return ScalarType(hint)
    if hasattr(hint, "_fields"):
        fields = _annotations(hint).items()
        return RecordType(hint, tuple((name, argument_type(field)) for name, field in fields))
    return ArrayType(_element_type(hint))


@cache
def column_types(record: type[Any]) -> tuple[np.dtype[Any], ...]:
    """Returns the element types of a NamedTuple of arrays."""
    return tuple(_element_type(hint) for hint in _annotations(record).values())


def _annotations(of: Any) -> dict[str, Any]:
    # `get_type_hints` rebuilds each of NumPy's nested aliases, which slows the start of every job.
    return inspect.get_annotations(of, eval_str=True)


def _element_type(hint: Any) -> np.dtype[Any]:
    # NDArray[t] is ndarray[shape, dtype[t]] up to NumPy 2.4, and an alias with one argument later.
    element = get_args(hint)[-1]
    return np.dtype((get_args(element) or (element,))[0])


def leaves(
    parameters: Parameters, prefix: str = ""
) -> Iterator[tuple[str, ScalarType | ArrayType]]:
    """Yields the dotted name and type of each number and array, in the order of their words."""
    for name, kind in parameters:
        if isinstance(kind, RecordType):
            yield from leaves(kind.fields, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


class Packer:
    """Packs a kernel's arguments into words. It checks each, lest it be misread."""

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
