"""What both compilers need to know of a kernel: its signature, its callees and its cache key."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import Any, get_args, get_type_hints

import numpy as np

from jfmerge.compute.arguments import Packer, Parameters, argument_type

MATH_FUNCTIONS = tuple(
    getattr(math, name) for name in ("sqrt", "exp", "log", "erf", "sin", "cos", "atan2", "isfinite")
)


class KernelSource:
    """A kernel's body. With `terms` above 0 it returns that many floats to be summed."""

    items_per_task = 1 << 12

    def __init__(self, body: Callable[..., Any]) -> None:
        assert isinstance(body, FunctionType)
        self.body = body
        self.name = body.__name__

    @cached_property
    def terms(self) -> int:
        return len(get_args(get_type_hints(self.body)["return"]))

    @cached_property
    def parameters(self) -> Parameters:
        """After the index."""
        *hints, _ = get_type_hints(self.body).items()
        return tuple((name, argument_type(hint)) for name, hint in hints[1:])

    @cached_property
    def packer(self) -> Packer:
        return Packer(self.name, self.parameters)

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
        """Changes with the body, its callees in any file, and its constants."""
        parts = [self.name, repr(self.parameters)]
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

    def digest_with(self, *compiler: str) -> str:
        """Changes also with these modules of this package."""
        files = (
            Path(__file__).with_name(f"{name}.py") for name in (*compiler, "arguments", "source")
        )
        parts = [self.digest, *map(_file_digest, files)]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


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
