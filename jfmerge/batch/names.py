"""What a data set is called: its label, which users see, and the name of its folder of results.

The label is its path from FOLDER, and so depends on no other data set. The folder's name is given
once and never changes, since users' scripts and links lead to it.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jfmerge.batch.finder import STATE_FOLDER, FoundDataSet, Location
from jfmerge.batch.results import owning_record
from jfmerge.batch.state_file import StoredState
from jfmerge.pipeline.output.record import as_utf8
from jfmerge.records.path_names import is_common
from jfmerge.report.batch import CSV, FULL_PAGE, PAGE

_MAX_NAME_BYTES = 200
_SUFFIXES = re.compile(r"(?<=.)\.(mtz|cif|ent)(\.(gz|bz2|xz))?$", re.IGNORECASE)


def label_of(location: Location, root: Path) -> str:
    """Returns a data set's path from FOLDER, such as "insulin/x1/xds"."""
    return "/".join(_parts(location, root))


def label_of_key(key: Path, root: Path) -> str:
    """Returns the label of a data set that is no longer found, or "" if it was another FOLDER's."""
    if not key.is_relative_to(root):
        return ""
    return label_of(Location(key, key.relative_to(root)), root)


class FolderNames:
    """Names new folders of results. `data_sets` are all that the pass has found."""

    def __init__(
        self, root: Path, output: Path, state: StoredState, data_sets: Sequence[FoundDataSet] = ()
    ) -> None:
        self._root, self._output = root, output
        self._taken = state.names | {PAGE, FULL_PAGE, CSV, STATE_FOLDER}
        labels = {key: entry.label or key for key, entry in state.entries.items()}
        labels |= {each.key: label_of(each.location, root) for each in data_sets}
        self._own_names = Counter(x.rpartition("/")[2].casefold() for x in labels.values())

    def take(self, location: Location) -> str:
        """Returns a name that is not in use, and from now on counts as used."""
        name = next(
            name
            for name in self._proposals(location)
            if name.casefold() not in self._taken and _is_free(self._output / name, location)
        )
        self._taken.add(name.casefold())
        return name

    def _proposals(self, location: Location) -> Iterator[str]:
        """Yields the data set's own name if that tells it apart, and then its whole path."""
        parts = _parts(location, self._root)
        ends = [_portable(parts[start:]) for start in range(len(parts))]
        with_root = _portable([self._root.name or "root", *parts])
        # If the state was removed, results may be there under a name that would not be given now.
        yield from (x for x in (*ends, with_root) if _holds(self._output / x, location))
        if self._own_names[parts[-1].casefold()] <= 1 and not is_common(parts[-1]):
            yield ends[-1]
        yield ends[0]
        if location.relative.parts or location.is_shared:
            yield with_root
        for number in itertools.count(2):
            yield f"{ends[0]}-{number}"


def _parts(location: Location, root: Path) -> list[str]:
    own = [_SUFFIXES.sub("", location.key.name)] if location.is_shared else []
    return [*location.relative.parts, *own] or [root.name or "root"]


def _portable(parts: Sequence[str]) -> str:
    """Joins the parts, with unprintable bytes as %XX, since a job's record must be UTF-8."""
    text = "".join(
        each if each.isprintable() else "".join(f"%{byte:02X}" for byte in os.fsencode(each))
        for each in "-".join(parts)
    )
    # Long paths differ at their ends.
    content = text.encode()
    kept = content[-_MAX_NAME_BYTES:] if len(parts) > 1 else content[:_MAX_NAME_BYTES]
    return kept.decode(errors="ignore")


def _holds(folder: Path, location: Location) -> bool:
    """Returns whether the folder holds a batch's results of this data set."""
    with suppress(OSError):
        if folder.is_dir() and not folder.is_symlink() and (record := owning_record(folder)):
            return record.batch == as_utf8(str(location.key))
    return False


def _is_free(folder: Path, location: Location) -> bool:
    """Returns whether the folder is absent or empty, or is this data set's already."""
    with suppress(OSError):
        if not os.path.lexists(folder) or _holds(folder, location):
            return True
        return not folder.is_symlink() and not any(folder.iterdir())
    return False
