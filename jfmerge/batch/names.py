"""The name of a data set's folder of results."""

import itertools
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from jfmerge.batch.tree import STATE_FOLDER, Place
from jfmerge.errors import InputError
from jfmerge.job.record import as_utf8, read_record
from jfmerge.report.batch_columns import CSV, PAGE

_MOST_BYTES = 200


def new_name(place: Place, root: Path, output: Path, taken: Collection[str]) -> str:
    """`taken` is in casefold, since the results may lie on, or be copied to, such a disk."""
    return next(
        name
        for name in _proposals((root.name or "root", *place.route.parts))
        if name.casefold() not in taken
        and name.casefold() not in (PAGE, CSV, STATE_FOLDER)
        and _is_free(output / name, place)
    )


def _proposals(parts: tuple[str, ...]) -> Iterator[str]:
    """The folder's own name, then with its parents' in front, then with numbers behind."""
    for count in range(1, len(parts) + 1):
        yield _portable("-".join(parts[-count:]))
    for number in itertools.count(2):
        yield f"{_portable(parts[-1])}-{number}"


def _portable(name: str) -> str:
    """A job's record holds its folder as UTF-8, so other bytes become %XX."""
    text = "".join(
        each if each.isprintable() else "".join(f"%{byte:02X}" for byte in os.fsencode(each))
        for each in name
    )
    return text.encode()[:_MOST_BYTES].decode(errors="ignore")


def _is_free(folder: Path, place: Place) -> bool:
    """Someone's files are not written over; results from this very folder are taken up."""
    with suppress(OSError, InputError):
        if not os.path.lexists(folder) or not any(folder.iterdir()):
            return True
        own = as_utf8(str(place.path))
        return all(Path(name).is_relative_to(own) for name in read_record(folder).inputs)
    return False
