"""What both compilers need to know of a kernel: its signature, its callees and its cache key."""

from __future__ import annotations

import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

import numpy as np

if TYPE_CHECKING:
    from jfmerge.compute.device import Device

_COMPILERS = ("cpu", "cuda_source", "gpu", "kernel", "source")

MATH_FUNCTIONS = tuple(
    getattr(math, name) for name in ("sqrt", "exp", "log", "erf", "sin", "cos", "atan2", "isfinite")
)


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


class KernelSource:
    """A kernel's body. With `terms` above 0 it returns that many floats to be summed."""

    items_per_task = 1 << 12

    def __init__(self, body: Callable[..., Any]) -> None:
        assert isinstance(body, FunctionType)
        self.body = body
        self.name = body.__name__
        hints = get_type_hints(body)
        self.terms = len(get_args(hints.pop("return")))
        self.parameters = tuple((name, _argument_type(hint)) for name, hint in hints.items())[1:]

    def checked(self, args: tuple[Any, ...], device: Device) -> tuple[Any, ...]:
        """The arguments as the compiled code takes them. A wrong type would be read as garbage."""
        return tuple(
            _checked(value, kind, f"{self.name}: {name}", device.xp.ndarray)
            for value, (name, kind) in zip(args, self.parameters, strict=True)
        )

    def rebuilt(
        self, names: Mapping[Any, Any], wrap: Callable[[FunctionType], Any]
    ) -> FunctionType:
        """The body with the functions in `names` replaced and every plain callee wrapped."""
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
        """Changes with the body, its callees in any file, its constants and the compilers."""
        parts = [
            repr(self.parameters),
            *(_file_digest(Path(__file__).with_name(f"{name}.py")) for name in _COMPILERS),
        ]
        pending, seen = [self.body], set()
        while pending:
            function = pending.pop()
            seen.add(function)
            parts.append(_file_digest(Path(function.__code__.co_filename)))
            for name, value in _globals_used(function):
                if not isinstance(value, FunctionType):
                    parts.append(f"{name}={value!r}")
                elif value not in seen:
                    pending.append(value)
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]

    def cached_file(self, suffix: str, make_text: Callable[[], str]) -> Path:
        """Generated code for this kernel, made once and kept on disk."""
        path = cache_folder() / f"{self.name}_{self.digest}{suffix}"
        if not path.exists():
            text = make_text()
            handle, scratch = tempfile.mkstemp(dir=path.parent)
            with os.fdopen(handle, "w", encoding="utf-8") as file:
                file.write(text)
            Path(scratch).chmod(0o644)
            Path(scratch).replace(path)
        return path


@cache
def cache_folder() -> Path:
    """Where compiled kernels are kept: a private temporary folder if nowhere else is writable."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jfmerge"
    try:
        folder = Path(os.environ.get("JFMERGE_CACHE") or default).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):
        pass
    return Path(tempfile.mkdtemp(prefix="jfmerge-kernels-"))


@cache
def column_types(record: type[Any]) -> tuple[np.dtype[Any], ...]:
    """The element types of a NamedTuple of arrays."""
    return tuple(_element_type(hint) for hint in get_type_hints(record).values())


def _argument_type(hint: Any) -> ArgumentType:
    if hint in (int, float):
        return ScalarType(hint)
    if hasattr(hint, "_fields"):
        fields = get_type_hints(hint).items()
        return RecordType(hint, tuple((name, _argument_type(field)) for name, field in fields))
    return ArrayType(_element_type(hint))


def _element_type(hint: Any) -> np.dtype[Any]:
    # NDArray[t] is ndarray[shape, dtype[t]] up to NumPy 2.4, and an alias with one argument later.
    element = get_args(hint)[-1]
    return np.dtype((get_args(element) or (element,))[0])


def _checked(value: Any, kind: ArgumentType, name: str, array_class: type[Any]) -> Any:
    if isinstance(kind, ScalarType):
        return kind.python(value)
    if isinstance(kind, RecordType):
        return kind.python._make(
            _checked(item, field, f"{name}.{label}", array_class)
            for item, (label, field) in zip(value, kind.fields, strict=True)
        )
    if not (
        isinstance(value, array_class)
        and value.dtype == kind.dtype
        and value.ndim == 1
        and value.flags.c_contiguous
    ):
        raise TypeError(f"{name} must be a contiguous 1-D {kind.dtype} array on the device")
    return value


def _globals_used(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Functions and numbers only: `co_names` also lists attributes, which may match any global."""
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, FunctionType | int | float):
            yield name, int(value) if isinstance(value, int) else value
        elif any(value is known for known in MATH_FUNCTIONS):
            yield name, value


@cache
def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
