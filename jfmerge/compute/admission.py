"""Running steps on blocks in this process, each after the admission controller has let it start."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from jfmerge.compute.blocks import Blocks, array_bytes, declaration_of, run_step
from jfmerge.compute.buffers import Buffer, Resident
from jfmerge.compute.claims import Claimant
from jfmerge.compute.controller import Controller, Request
from jfmerge.errors import (
    JfmergeError,
    LostWorkerError,
    OutOfMemoryError,
    address_space_error,
    address_space_limit,
)
from jfmerge.records.checks import size_text
from jfmerge.records.reflections import MemorySource

Block = TypeVar("Block")

Runner = Callable[[Callable[..., Any], Sequence[Any], bool], Any]
"""Runs a step on its arguments. The flag says whether the result stays on the device."""

# Added to every declaration, for tables by resolution shell and the rounding up of each array.
_OVERHEAD_BYTES = 3 << 19


class AdmittedBlocks(Blocks[Block]):
    """Blocks in this process. Each is a `Resident`, or a small value in host memory."""

    def __init__(self, run: Runner, blocks: Sequence[Any]) -> None:
        super().__init__(blocks)
        self._run = run

    def _apply(self, step: Callable[..., Any], calls: list[list[Any]], keep: bool) -> list[Any]:
        return [self._run(step, args, keep) for args in calls]

    def _shuffled(self) -> list[Any]:
        parts = [[block.part(n) for block in self._blocks] for n in range(len(self))]
        return [Resident.listed(*own) for own in parts]

    def _listed(self) -> Any:
        return Resident.listed(*self._blocks)


def runner(controller: Controller, claimant: Claimant) -> Runner:
    """Returns `run_admitted` for one job on one device."""
    return partial(run_admitted, controller, claimant)


def request_for(step: Callable[..., Any], args: Sequence[Any], claimant: Claimant) -> Request:
    """Returns the request for what the step declares, its blocks and its uploaded arguments."""
    buffers = set[Buffer]().union(*(arg.buffers for arg in args if isinstance(arg, Resident)))
    placeholders = [arg.placeholder() if isinstance(arg, Resident) else arg for arg in args]
    uploads = sum(array_bytes(arg) for arg in args if not isinstance(arg, MemorySource | Resident))
    allocates = int(declaration_of(step).allocates(*placeholders)) + uploads + _OVERHEAD_BYTES
    return Request(claimant, step.__name__.strip("_"), buffers, allocates)


def run_admitted(
    controller: Controller,
    claimant: Claimant,
    step: Callable[..., Any],
    args: Sequence[Any],
    keep: bool,
) -> Any:
    """Waits for the step's memory, runs it and returns its result, as a `Resident` if `keep`.

    Arguments that are `Resident` reach the step as their values on the device.
    """
    claimant.check()
    request, declared = request_for(step, args, claimant), declaration_of(step)
    controller.refuse_if_too_large(request)
    if controller.device.name == "cpu":
        return _run_with_retry(controller, request, partial(run_step, step), args, keep)
    # Files take host memory and time, so they are read and written while others have the card.
    if declared.load:
        claimant.on_files()
        args = [declared.load(*args), *args[1:]]
    result = _run_with_retry(controller, request, step, args, keep)
    if declared.store:
        claimant.on_files()
        return declared.store(result, *args[1:])
    return result


def _run_with_retry(
    controller: Controller,
    request: Request,
    step: Callable[..., Any],
    args: Sequence[Any],
    keep: bool,
) -> Any:
    """After a failed allocation, evicts all idle blocks and runs the step once more, alone."""
    memory = controller.memory
    for attempt in (request, replace(request, alone=True)):
        try:
            with controller.admitted(attempt):
                return _run(controller, attempt, step, args, keep)
        except Exception as error:
            if isinstance(error, JfmergeError) or attempt.is_withdrawn:
                raise
            if not memory.is_out_of_memory(error):
                if reason := memory.lost():
                    raise LostWorkerError(f"the GPU failed in {request.step}: {reason}") from error
                raise
            cause = str(error) or type(error).__name__
        # Here the traceback is gone, and with it what the step had allocated.
        controller.evict_idle()
    if controller.device.name == "cpu" and address_space_limit() is not None:
        raise address_space_error(f"{request.step}: {cause}")
    raise OutOfMemoryError(
        f"out of memory: {request.step} was admitted with {size_text(request.peak)} of "
        f"{memory.place()} ({controller.state_text()}), and twice an allocation failed "
        f"({cause}); end the program that takes the memory, or lower --block-rows"
    )


def _run(
    controller: Controller,
    request: Request,
    step: Callable[..., Any],
    args: Sequence[Any],
    keep: bool,
) -> Any:
    result = step(*(arg.value() if isinstance(arg, Resident) else arg for arg in args))
    if not keep:
        return result
    return Resident.of(result, controller.device, request.claimant.job, request.buffers)
