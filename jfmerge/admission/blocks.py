"""Blocks in this process, whose every step is admitted."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jfmerge.admission.claims import Claimant
from jfmerge.admission.controller import Controller
from jfmerge.admission.residents import Resident
from jfmerge.admission.running import run_admitted
from jfmerge.compute.blocks import Blocks

Block = TypeVar("Block")

Runner = Callable[[Callable[..., Any], Sequence[Any], bool], Any]
"""Takes a step, its arguments, and whether the result is to stay resident."""


class AdmittedBlocks(Blocks[Block]):
    def __init__(self, run: Runner, blocks: Sequence[Any]) -> None:
        """Each block is `Resident`, or a small value in host memory."""
        super().__init__(blocks)
        self._run = run

    def _apply(self, step: Callable[..., Any], calls: list[list[Any]], keep: bool) -> list[Any]:
        return [self._run(step, args, keep) for args in calls]

    def _shuffled(self) -> list[Any]:
        parts = [[block.part(n) for block in self._blocks] for n in range(len(self))]
        return [Resident.listed(*own) for own in parts]


def runner(controller: Controller, claimant: Claimant) -> Runner:
    return lambda step, args, keep: run_admitted(controller, claimant, step, args, keep)
