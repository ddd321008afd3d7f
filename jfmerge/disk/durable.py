"""Files that appear whole, and are on the disk before they have their name. All raise OSError."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from jfmerge.disk.permissions import OPEN, Readers

# Threads that wait for the disk together share its commits.
_SYNCING_THREADS = 16


def write_durably(
    path: Path, content: bytes, readers: Readers = OPEN, scratch: Path | None = None
) -> None:
    """Replaces whatever has the name. After a power failure it has the old content or the new.

    The holder of a lock can name one `scratch` file, so that kills leave no growing litter.
    """
    scratch = scratch or path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        scratch.unlink(missing_ok=True)
        with readers.create(scratch) as file:
            file.write(content)
            file.flush()
            _sync_descriptor(file.fileno())
        scratch.replace(path)
    finally:
        remove_path(scratch)
    sync(path.parent)


def make_folder(path: Path) -> None:
    """Makes it and its parents where they are missing, so that they outlast a power failure."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def sync(path: Path) -> None:
    """Waits until the disk has a file's content, or the names in a folder."""
    # A folder may let files be put into it without letting itself be opened.
    with suppress(PermissionError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def sync_all(paths: Iterable[Path]) -> None:
    """Syncs files, and folders with all that is in them."""
    for share in begin_sync(paths):
        share.result()


def begin_sync(paths: Iterable[Path]) -> list[Future[None]]:
    """As `sync_all`, in the background. Take every result, since an error is reported only once."""

    def sync_each(share: list[Path]) -> None:
        for path in share:
            sync(path)

    work = [each for path in paths for each in tree(path)]
    shares = [work[n::_SYNCING_THREADS] for n in range(min(_SYNCING_THREADS, len(work)))]
    pool = ThreadPoolExecutor(_SYNCING_THREADS, "jfmerge-sync")
    begun = [pool.submit(sync_each, share) for share in shares]
    pool.shutdown(wait=False)
    return begun


def tree(path: Path) -> Iterator[Path]:
    """The path and everything below it. Links are not followed."""
    yield path
    if stat.S_ISDIR(path.lstat().st_mode):
        with os.scandir(path) as listing:
            entries = list(listing)
        for entry in entries:
            child = path / entry.name
            yield from tree(child) if entry.is_dir(follow_symlinks=False) else (child,)


def remove_path(path: Path) -> None:
    """As far as it can be. Of a link, only the link."""
    with suppress(OSError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
