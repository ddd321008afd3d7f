"""Blocks in this process, whose every step is admitted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jfmerge.admission.claims import Claimant
from jfmerge.admission.controller import Controller
from jfmerge.admission.residents import Resident
from jfmerge.admission.running import run_admitted
from jfmerge.compute.blocks import Blocks, Each, arguments_for

Block = TypeVar("Block")
Value = TypeVar("Value")

Runner = Callable[[Callable[..., Any], Sequence[Any], bool], Any]
"""Takes a step, its arguments, and whether the result is to stay resident."""


class AdmittedBlocks(Blocks[Block]):
    def __init__(self, run: Runner, blocks: Sequence[Any]) -> None:
        """Each block is `Resident`, or a small value in host memory."""
        self._run = run
        self._blocks = blocks

    def __len__(self) -> int:
        return len(self._blocks)

    def first(self) -> AdmittedBlocks[Block]:
        return AdmittedBlocks(self._run, self._blocks[:1])

    def each(self) -> Each:
        return Each(self._blocks)

    def map(self, step: Callable[..., Value], *args: Any) -> AdmittedBlocks[Value]:
        return AdmittedBlocks(self._run, self._on_each(step, args, keep=True))

    def collect(self, step: Callable[..., Value], *args: Any) -> list[Value]:
        return self._on_each(step, args, keep=False)

    def shuffle(self) -> AdmittedBlocks[list[Any]]:
        parts = [[block.part(n) for block in self._blocks] for n in range(len(self))]
        return AdmittedBlocks(self._run, [Resident.listed(*own) for own in parts])

    def _on_each(self, step: Callable[..., Any], args: Sequence[Any], keep: bool) -> list[Any]:
        return [
            self._run(step, [block, *arguments_for(n, args)], keep)
            for n, block in enumerate(self._blocks)
        ]


def runner(controller: Controller, claimant: Claimant) -> Runner:
    return lambda step, args, keep: run_admitted(controller, claimant, step, args, keep)
