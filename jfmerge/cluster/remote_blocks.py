"""Blocks as Dask futures. A worker that dies takes nothing that the scheduler cannot make again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jfmerge.admission.residents import Resident
from jfmerge.cluster.tasks import Submitter
from jfmerge.compute.blocks import Blocks, Each, arguments_for

Block = TypeVar("Block")
Value = TypeVar("Value")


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
        count, submit = len(self), self._submitter.plain
        parts = submit(Resident.part, [(block, n) for n in range(count) for block in self._blocks])
        by_block = [parts[n * count : (n + 1) * count] for n in range(count)]
        return RemoteBlocks(self._submitter, submit(Resident.listed, by_block))

    def _submit(self, step: Callable[..., Any], args: Sequence[Any], keep: bool) -> list[Any]:
        calls = [[block, *arguments_for(n, args)] for n, block in enumerate(self._blocks)]
        return self._submitter.steps(step, calls, keep)
