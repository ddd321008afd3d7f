"""Makes Click commands of functions whose parameters are annotated with `Option` or `Argument`.

Typer does the same, but imports pydantic to do so, which takes a tenth of a small job's time.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import click

from jfmerge.errors import InputError

Command = Callable[..., None]


class Option:
    """Without `names`, an option is named after its parameter, and a switch gets --no-NAME too."""

    def __init__(
        self,
        *names: str,
        help: str,
        metavar: str | None = None,
        min: int | None = None,
        show_default: bool = True,
    ) -> None:
        self.names, self.min = names, min
        self.shown: dict[str, Any] = {
            "help": help,
            "metavar": metavar,
            "show_default": show_default,
        }


@dataclass(frozen=True, kw_only=True)
class Argument:
    metavar: str
    help: str


class StrictCommand(click.Command):
    """A function as a command, which refuses an option given twice with different values."""

    def __init__(self, function: Command, **more: Any) -> None:
        declared = inspect.signature(function).parameters.values()
        parameters = list(map(_parameter, declared))
        lists = {each.name for each in parameters if each.multiple or each.nargs < 0}

        def call(**values: Any) -> None:
            function(**{n: list(x or ()) or None if n in lists else x for n, x in values.items()})

        text = inspect.getdoc(function)
        super().__init__(function.__name__, callback=call, params=parameters, help=text, **more)
        described = (get_args(each.annotation)[1] for each in declared)
        self._arguments = [(x.metavar, x.help) for x in described if isinstance(x, Argument)]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = _spread_frames(args)
        _refuse_repeats(self.params, self._own_words(args))
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self._arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(self._arguments)
        super().format_options(ctx, formatter)

    def _own_words(self, args: list[str]) -> list[str]:
        return args


class StrictGroup(StrictCommand, click.Group):
    """A function with the commands below it. Only those that are used are made."""

    def __init__(self, function: Command, **more: Any) -> None:
        super().__init__(function, **more)
        self._below: dict[str, Command | click.Command] = {}

    def add(self, command: Command, name: str | None = None) -> Command:
        """Adds a function or a group, and returns it. It serves as a decorator."""
        self._below[name or command.__name__] = command
        return command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._below)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # Click suggests a name from among those that have been made.
        for name in [cmd_name] if cmd_name in self._below else self._below:
            found = self._below[name]
            self.add_command(
                found if isinstance(found, click.Command) else StrictCommand(found), name
            )
        return super().get_command(ctx, cmd_name)

    def _own_words(self, args: list[str]) -> list[str]:
        return list(takewhile(lambda word: word not in self._below, args))


def _parameter(declared: inspect.Parameter) -> click.Parameter:
    kind, described = get_args(declared.annotation)
    if isinstance(kind, UnionType):
        (kind,) = set(get_args(kind)) - {NoneType}
    if is_list := get_origin(kind) is list:
        (kind,) = get_args(kind)
    is_required = declared.default is declared.empty
    common = {"required": True} if is_required else {"required": False, "default": declared.default}
    # The readers have the better messages for files that cannot be read.
    value = click.Path(readable=False, path_type=Path) if kind is Path else get_args(kind) or kind
    if isinstance(described, Argument):
        count = -1 if is_list else 1
        return click.Argument(
            [declared.name],
            type=value,
            nargs=count,
            metavar=described.metavar,
            required=is_required,
        )
    word, common = declared.name.replace("_", "-"), common | described.shown
    if kind is bool:
        names = described.names or [f"--{word}/--no-{word}"]
        return click.Option([declared.name, *names], is_flag=True, **common)
    value = value if described.min is None else click.IntRange(described.min)
    names = described.names or [f"--{word}"]
    return click.Option([declared.name, *names], type=value, multiple=is_list, **common)


def _spread_frames(args: list[str]) -> list[str]:
    """Lets `--frames` take every word up to the next flag, as a shell expands `*.cbf`."""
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
    """Raises InputError for a repeated option, of which Click would silently keep the last."""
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
