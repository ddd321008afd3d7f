"""What both compilers need to know of a kernel: its signature, its callees and its cache key.

On either device a compiled kernel takes its arguments as a sequence of 8-byte words. A number is
one word, an array is two (where it is and its size), and a NamedTuple is the words of its fields.
"""

from __future__ import annotations

import hashlib
import inspect
import math
import struct
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any, get_args

import numpy as np

MATH_FUNCTIONS = tuple(
    getattr(math, name) for name in ("sqrt", "exp", "log", "erf", "sin", "cos", "atan2", "isfinite")
)

COUNTED_AT_ONCE = 128
"""How many rows' cells the CPU lists before it counts them."""


def float_bits(value: float) -> int:
    """For kernels: returns the 64 bits of a float. Both compilers have their own form of it."""
    return int(np.float64(value).view(np.int64))


class KernelSource:
    """The Python function that is a kernel's body."""

    items_per_task = 1 << 9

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
        return Packer(self.name, self.parameters, _names_used(self.body))

    def rebuilt(
        self,
        names: Mapping[Any, Any],
        wrap: Callable[[FunctionType], Any],
        known: dict[FunctionType, Any] | None = None,
    ) -> FunctionType:
        """Returns a copy of the body for a compiler.

        In it, the functions in `names` are replaced, and every plain callee is passed through
        `wrap`. `known` keeps the wrapped callees from one kernel to the next.
        """
        wrapped = {} if known is None else known

        def rebuild(function: FunctionType) -> FunctionType:
            scope: dict[str, Any] = {"__name__": function.__module__}
            scope |= {"float": np.float64, "int": np.int64, "abs": names.get(abs, abs)}
            for name, value in _globals_used(function):
                if isinstance(value, FunctionType) and value not in names:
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
        signature = (f"{name}: {_type_text(kind)}" for name, kind in self.parameters)
        return _hash(_function_digest(self.body), f"{self.terms} {self.counts}", *signature)

    def digest_with(self, *compiler: str) -> str:
        """Returns a hash that also changes with this module and the named ones of a compiler."""
        return _hash(self.digest, modules_digest(*compiler))


@cache
def modules_digest(*names: str) -> str:
    """Returns a hash of this module and the named ones beside it."""
    paths = Path(__file__), *(Path(__file__).with_name(f"{name}.py") for name in names)
    return _hash(*(path.read_text(encoding="utf-8") for path in paths))


@cache
def _function_digest(function: FunctionType) -> str:
    """Byte code, unlike a file, stays the same when other functions or comments change."""
    code = function.__code__
    facts = code.co_name, code.co_argcount, code.co_code, code.co_names, code.co_varnames
    used = [
        (name, _function_digest(value) if isinstance(value, FunctionType) else value)
        for name, value in _globals_used(function)
    ]
    return _hash(repr((sys.implementation.cache_tag, facts, code.co_consts, used)))


def _type_text(kind: ArgumentType) -> str:
    if isinstance(kind, RecordType):
        fields = " ".join(f"{name}: {_type_text(field)}" for name, field in kind.fields)
        return f"{kind.python.__name__}({fields})"
    return kind.dtype.str if isinstance(kind, ArrayType) else kind.python.__name__


def _hash(*parts: str) -> str:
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
def column_types(record: Any) -> tuple[np.dtype[Any], ...]:
    """Returns the element types of a NamedTuple of arrays."""
    return tuple(_element_type(hint) for hint in _annotations(record).values())


@cache
def _annotations(of: Any) -> dict[str, Any]:
    # `get_type_hints` rebuilds each of NumPy's nested aliases, which slows the start of every job.
    return inspect.get_annotations(of, eval_str=True)


def _element_type(hint: Any) -> np.dtype[Any]:
    # NDArray[t] is ndarray[shape, dtype[t]] up to NumPy 2.4, and an alias with one argument later.
    element = get_args(hint)[-1]
    return np.dtype((get_args(element) or (element,))[0])


@cache
def _names_used(function: FunctionType) -> frozenset[str]:
    """Returns the global and attribute names in a function and in all that it calls."""
    callees = (value for _, value in _globals_used(function) if isinstance(value, FunctionType))
    return frozenset(function.__code__.co_names).union(*map(_names_used, callees))


class Packer:
    """Packs a kernel's arguments into words. It checks each, lest it be misread.

    Most kernels read only a few columns of their records, and the others are left blank.
    """

    def __init__(self, kernel: str, parameters: Parameters, fields_used: Collection[str]) -> None:
        self._kernel, self._count, self._used = kernel, len(parameters), fields_used
        self._records: list[tuple[int, int, str]] = []
        """Where each NamedTuple lies once those before it are opened, its length and its name."""
        self._arrays: list[tuple[int, int, np.dtype[Any], tuple[int], str]] = []
        """The place of each array among the opened arguments, its first word, its type, its
        strides and its name."""
        self._numbers: list[tuple[int, int, type[int] | type[float]]] = []
        self._places, self._codes = 0, ""
        self._add(parameters, "")
        self._layout = struct.Struct(self._codes)
        self._blanks: dict[int, list[Any]] = {}

    def _add(self, parameters: Parameters, prefix: str) -> None:
        for name, kind in parameters:
            at = self._places, len(self._codes)
            if isinstance(kind, RecordType):
                self._records.append((self._places, len(kind.fields), prefix + name))
                self._add(kind.fields, f"{prefix}{name}.")
                continue
            self._places += 1
            if isinstance(kind, ScalarType):
                self._numbers.append((*at, kind.python))
                self._codes += "qd"[kind.python is float]
                continue
            if not prefix or name in self._used:
                self._arrays.append((*at, kind.dtype, (kind.dtype.itemsize,), prefix + name))
            self._codes += "Qq"

    def pack(
        self, args: Sequence[Any], array_class: type[Any], address: Callable[[Any], int], blank: int
    ) -> bytes:
        """`blank` is the address that stands for a column which the kernel does not read."""
        flat = list(args)
        if len(flat) != self._count:
            raise TypeError(f"{self._kernel} takes {self._count} arguments, in their order")
        for place, length, name in self._records:
            if not isinstance(record := flat[place], tuple) or len(record) != length:
                raise TypeError(f"{self._kernel}: {name} must be a tuple of {length} fields")
            flat[place : place + 1] = record
        if blank not in self._blanks:
            self._blanks[blank] = [blank if code == "Q" else 0 for code in self._codes]
        words = self._blanks[blank].copy()
        for place, word, dtype, strides, name in self._arrays:
            array = flat[place]
            if not (
                isinstance(array, array_class)
                and array.dtype == dtype
                and (array.strides == strides or array.shape in ((0,), (1,)))
            ):
                wanted = f"a contiguous 1-D {dtype} array on the device"
                raise TypeError(f"{self._kernel}: {name} must be {wanted}")
            words[word], words[word + 1] = address(array), array.size
        for place, word, kind in self._numbers:
            words[word] = kind(flat[place])
        return self._layout.pack(*words)
