"""Blocks as Dask futures. A worker that dies takes nothing that the scheduler cannot make again."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import getitem
from typing import Any, TypeVar

from distributed import Client, Future, wait

from jfmerge.compute.blocks import Blocks, Each, arguments_for
from jfmerge.errors import ResourceError

Block = TypeVar("Block")
Value = TypeVar("Value")

WORKER_SECONDS = 30
"""How long a job waits for a worker."""
_POLL_SECONDS = 2


class Submitter:
    """Sends steps to the workers that have the job's device."""

    def __init__(self, client: Client, workers: list[str] | None) -> None:
        """`workers` is None where any will do, as will those that join later."""
        self.client = client
        self._workers = workers
        self._shared: dict[int, Future[Any]] = {}

    def share(self, value: object) -> None:
        """Sends a large argument once, instead of with every step that takes it."""
        (self._shared[id(value)],) = self.client.scatter([_Resident(value)], hash=False)

    def submit(self, step: Callable[..., Any], args: Sequence[Any], keep: bool) -> Future[Any]:
        args = [self._shared.get(id(arg), arg) for arg in args]
        futures = [arg for arg in args if isinstance(arg, Future)]
        call = _Call(step, [_FROM_FUTURE if isinstance(arg, Future) else arg for arg in args], keep)
        # A key of its own: Dask would answer an equal key with an old result.
        key = f"{step.__name__.strip('_')}-{uuid.uuid4().hex}"
        return self.client.submit(call, *futures, key=key, workers=self._workers, pure=False)

    def gather(self, futures: list[Future[Any]]) -> list[Any]:
        """Dask would wait for ever, without a word, for a task that no worker can take."""
        deserted = 0
        while not all(future.done() for future in futures):
            with suppress(TimeoutError), self.client.as_current():
                wait(futures, _POLL_SECONDS)
                continue
            present = set(self.client.nthreads())
            deserted = 0 if present & set(self._workers or present) else deserted + _POLL_SECONDS
            if deserted > WORKER_SECONDS:
                raise ResourceError(f"the job's workers are gone, and none came in {deserted} s")
        return list(self.client.gather(futures))


class RemoteBlocks(Blocks[Block]):
    def __init__(self, submitter: Submitter, blocks: Sequence[Any]) -> None:
        """Each block is a future, or a small value that travels with the first step."""
        self._submitter = submitter
        self._blocks = blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def first(self) -> RemoteBlocks[Block]:
        return RemoteBlocks(self._submitter, self._blocks[:1])

    def each(self) -> Each:
        return Each(self._blocks)

    def map(self, step: Callable[..., Value], *args: Any) -> RemoteBlocks[Value]:
        return RemoteBlocks(self._submitter, self._submit(step, args, keep=True))

    def collect(self, step: Callable[..., Value], *args: Any) -> list[Value]:
        return self._submitter.gather(self._submit(step, args, keep=False))

    def shuffle(self) -> RemoteBlocks[list[Any]]:
        # Each part is taken out where its block lies, so only the part travels.
        parts = [self._submit(getitem, (part,), keep=True) for part in range(len(self))]
        joined = [self._submitter.submit(_as_list, futures, keep=True) for futures in parts]
        return RemoteBlocks(self._submitter, joined)

    def _submit(self, step: Callable[..., Any], args: Sequence[Any], keep: bool) -> list[Any]:
        return [
            self._submitter.submit(step, [block, *arguments_for(n, args)], keep)
            for n, block in enumerate(self._blocks)
        ]


_FROM_FUTURE = ...


@dataclasses.dataclass(frozen=True, eq=False)
class _Resident:
    """Tells the scheduler a block's size, so that it moves steps to blocks and not the reverse."""

    value: Any

    def __sizeof__(self) -> int:
        return _array_bytes(self.value)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """Hides plain arguments from Dask, which would search and rebuild every tuple among them."""

    step: Callable[..., Any]
    args: list[Any]
    keep: bool

    def __call__(self, *residents: _Resident) -> Any:
        held = iter(residents)
        value = self.step(*(next(held).value if arg is _FROM_FUTURE else arg for arg in self.args))
        return _Resident(value) if self.keep else value


def _as_list(*parts: Any) -> list[Any]:
    return list(parts)


def _array_bytes(value: Any) -> int:
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        return sum(map(_array_bytes, value))
    return int(getattr(value, "nbytes", 0))
