"""Keeping a file under a numbered name, such as merged.1.mtz. Nothing here replaces a file."""

import errno
import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

_NUMBERED = re.compile(r".+\.(\d+)(\.[^.]+)?", re.DOTALL)


def numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}")


def free_number(folder: Path) -> int:
    """The first that no name in the folder has, so that files which share it belong together."""
    found = (_NUMBERED.fullmatch(path.name) for path in folder.iterdir())
    used = {int(each[1]) for each in found if each}
    return next(number for number in itertools.count(1) if number not in used)


def keep_numbered(path: Path, number: int | None = None) -> Path:
    """Renames a file, folder or link, and gives its new path. Raises OSError.

    It gets `number`, by default the folder's first free one, or a later one if that is taken.
    """
    number = number or free_number(path.parent)
    while True:
        with suppress(FileExistsError):
            move_to_free_name(path, target := numbered(path, number))
            return target
        number += 1


def move_to_free_name(path: Path, target: Path) -> None:
    """Renames, or raises FileExistsError if anything has the name, be it a broken link."""
    # A rename replaces without a word, and GPFS and NFS lack the flag that forbids it.
    try:
        os.link(path, target, follow_symlinks=False)
    except OSError as error:
        # Folders have no hard links, nor have some file systems, nor other users' files.
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from error
        path.rename(target)
        return
    try:
        path.unlink()
    except PermissionError:
        target.unlink()
        raise
