"""Checks of one option's value."""

from jfmerge.errors import InputError


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_range(name: str, value: object, low: float, high: float) -> None:
    """None passes: it stands for no limit."""
    if value is not None and not (isinstance(value, int | float) and low <= value <= high):
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}")
