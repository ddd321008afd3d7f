"""Directories that appear whole or not at all."""

import errno
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_PREFIX = ".partial-"


@contextmanager
def staging(store: Path) -> Iterator[Path]:
    """A directory of this caller's own: a worker that was given up for dead may still write."""
    directory = store / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def publish(staged: Path, target: Path) -> None:
    """Rename a staged directory into place, replacing what is there."""
    while True:
        try:
            staged.rename(target)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        # Deleting it in place would show half a directory. Another writer may move it first.
        with staging(target.parent) as discarded, suppress(FileNotFoundError):
            target.rename(discarded / target.name)
