"""How commands take their flags: declared once in groups, and never dropped when repeated."""

import inspect
from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from typing import Any

from typer.core import TyperCommand, TyperGroup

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


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = _spread_frames(args)
        _refuse_repeats(self.params, args)
        return super().parse_args(ctx, args)


class StrictGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_repeats(self.params, list(takewhile(lambda word: word not in self.commands, args)))
        return super().parse_args(ctx, args)


def _spread_frames(args: list[str]) -> list[str]:
    """`--frames` takes every word up to the next flag, as a shell's `*.cbf` gives them."""
    spread: list[str] = []
    while args and args[0] != "--":
        word, *args = args
        paths = list(takewhile(_is_no_flag, args)) if word == "--frames" else []
        if word == "--frames" and not paths:
            raise InputError("--frames needs files, a folder or a pattern")
        spread += [f"--frames={path}" for path in paths] or [word]
        args = args[len(paths) :]
    return [*spread, *args]


def _refuse_repeats(parameters: Sequence[Any], args: list[str]) -> None:
    """Typer would keep the last value of an option that takes only one, without a word."""
    options = {
        spelling: each
        for each in parameters
        if each.param_type_name == "option"
        for spelling in (*each.opts, *each.secondary_opts)
    }
    said: dict[str, str] = {}
    words = iter(args)
    for word in takewhile(lambda word: word != "--", words):
        spelling, _, value = word.partition("=") if word[:2] == "--" else (word[:2], "", word[2:])
        if (option := options.get(spelling)) is None:
            continue
        if option.is_flag:
            text = spelling
        else:
            values = [value] if value else []
            text = " ".join([option.opts[0], *values, *islice(words, option.nargs - len(values))])
        if not option.multiple and said.setdefault(option.name, text) != text:
            raise InputError(f"both {said[option.name]} and {text} were given; give only one")


def _is_no_flag(word: str) -> bool:
    return not word.startswith("-")
