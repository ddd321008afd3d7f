"""How a store that cannot be trusted, or cannot be written, is reported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jfmerge.errors import NO_ROOM, InputError, ResourceError, lack_behind


class UnusableError(Exception):
    """Why a store cannot be used. `refusing` adds which store it is and what to do."""


@contextmanager
def refusing(store: Path) -> Iterator[None]:
    try:
        yield
    except (UnusableError, OSError) as error:
        if lack := lack_behind(error):
            raise ResourceError(f"the store {store} cannot be read: {lack}") from error
        cause = str(error)
        if isinstance(error, FileNotFoundError):
            cause = f"it is incomplete, {error.filename} is missing"
        raise InputError(
            f"the store {store} cannot be used: {cause}; ingest the reflections again"
        ) from error


@contextmanager
def reporting_full_disk(store: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if (lack := lack_behind(error)) is None:
            raise
        failure = "no room to write" if error.errno in NO_ROOM else "cannot write"
        raise ResourceError(f"{failure} the store {store}: {lack}") from error
