"""Blocks as Dask futures. A worker that dies takes nothing that the scheduler cannot make again."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jfmerge.admission.residents import Resident
from jfmerge.cluster.tasks import Submitter
from jfmerge.compute.blocks import Blocks

Block = TypeVar("Block")


class RemoteBlocks(Blocks[Block]):
    def __init__(self, submitter: Submitter, blocks: Sequence[Any]) -> None:
        """Each block is a future, or a small value that travels with the first step."""
        super().__init__(blocks)
        self._submitter = submitter

    def _apply(self, step: Callable[..., Any], calls: list[list[Any]], keep: bool) -> list[Any]:
        futures = self._submitter.steps(step, calls, keep)
        return futures if keep else self._submitter.gather(futures)

    def _shuffled(self) -> list[Any]:
        # Each part is taken out where its block lies, so only the part travels.
        count, submit = len(self), self._submitter.plain
        parts = submit(Resident.part, [(block, n) for n in range(count) for block in self._blocks])
        return submit(Resident.listed, [parts[n * count : (n + 1) * count] for n in range(count)])
