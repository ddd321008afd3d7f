"""Commands that take `**options`, whose flags are declared once, in groups."""

import inspect
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from typer.core import TyperCommand

from jfmerge.errors import InputError

Command = Callable[..., None]


def takes(*groups: Command, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Typer reads flags from a signature, so the command is given those of these functions."""

    def decorate(command: Command) -> Command:
        offered = {n: p for group in groups for n, p in inspect.signature(group).parameters.items()}
        parameters = [parameter for name, parameter in offered.items() if name not in without]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


class ManyFrames(TyperCommand):
    """`--frames` takes every word up to the next flag, as a shell's `*.cbf` gives them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        while args:
            word, *args = args
            if word == "--":
                return super().parse_args(ctx, [*spread, word, *args])
            paths = list(takewhile(_is_no_flag, args)) if word == "--frames" else []
            if word == "--frames" and not paths:
                raise InputError("--frames needs files, a folder or a pattern")
            spread += [f"--frames={path}" for path in paths] or [word]
            args = args[len(paths) :]
        return super().parse_args(ctx, spread)


def _is_no_flag(word: str) -> bool:
    return not word.startswith("-")
