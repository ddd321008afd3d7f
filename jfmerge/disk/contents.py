"""Knowing a file again: quickly by its stamp, and surely by its content."""

import hashlib
import os
import stat
from pathlib import Path

Stamp = list[int]


def stamp_of(path: Path) -> Stamp | None:
    """The inode, size, modification time and change time, of a link its own. None if missing."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def input_stamp(path: Path | str) -> list[int]:
    """The size, modification time and change time behind any link. Zeros for a missing file.

    rsync and cp -p cannot set the change time back. Hosts may differ on the inode.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return [0, 0, 0]
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_plain_file(path: Path) -> bool:
    """Not a link, a folder or a pipe, none of which jfmerge writes in place of a file."""
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def digest_of(path: Path) -> str | None:
    """The SHA-256 of a plain file that this user may read, or None."""
    try:
        if not is_plain_file(path):
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, PermissionError):
        return None


def bytes_of(path: Path) -> bytes | None:
    """The content of a plain file that this user may read, or None."""
    try:
        return path.read_bytes() if is_plain_file(path) else None
    except (FileNotFoundError, PermissionError):
        return None
