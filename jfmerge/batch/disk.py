"""Versioned JSON, files that are replaced whole, and locks that end with their process."""

import fcntl
import json
import os
from pathlib import Path
from typing import IO, Any

from jfmerge.errors import InputError, ResourceError
from jfmerge.formats.file_content import written_to
from jfmerge.records.checks import check_format_version


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Empty if there is no such file. Damage raises ValueError, KeyError or TypeError."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    check_format_version(path, content["format_version"], newest)
    return content


def replace_text(path: Path, text: str, scratch: Path) -> None:
    """For the holder of a lock. With one name for `scratch`, kills leave no growing litter."""
    with written_to(path):
        with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)


def lock(path: Path) -> IO[str] | None:
    """Held until the file is closed. None if another process has it."""
    with written_to(path):
        file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            return None
        raise ResourceError(
            f"{path}: cannot be locked ({error.strerror}); a batch needs a file system with locks"
        ) from error
    return file
