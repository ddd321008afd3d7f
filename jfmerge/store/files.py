"""Files on disk: writing and syncing, linking, numbered names, digests, and closing to other users.

Every function here raises OSError, unless it says otherwise.
"""

import errno
import hashlib
import itertools
import os
import re
import shutil
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jfmerge.records.atomic import replacing
from jfmerge.store.bulk_io import map_in_threads, share_out
from jfmerge.store.permissions import OPEN, Readers, are_nested, is_exact, restrictions_of

# Threads that wait for the disk together share its commits.
_SYNCING_THREADS, _FILES_FOR_A_THREAD = 16, 4
_DIGEST_PART = 2 << 20
_NUMBERED = re.compile(r".+\.(\d+)(\.[^.]+)?", re.DOTALL)

Stamp = list[int]


# Writing and syncing


def write_durably(
    path: Path, content: bytes, readers: Readers = OPEN, scratch: Path | None = None
) -> None:
    """Replaces a file in one step. After a power failure it has the old content or the new.

    The file is at no time open to others than `readers`. `scratch` is as in `replacing`.
    """
    with replacing(path, scratch) as new, readers.create(new) as file:
        file.write(content)
        file.flush()
        _sync_descriptor(file.fileno())
    sync(path.parent)


def make_folder(path: Path) -> None:
    """Makes a folder and its missing parents, so that they outlast a power failure."""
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


def sync_all(paths: Iterable[Path], besides: Collection[Path] = ()) -> None:
    """Syncs files, and folders with all that is in them, but for `besides` and what is in those."""
    work = [each for path in paths for each in tree(path, besides)]
    share_out(sync, work, min(_SYNCING_THREADS, len(work) // _FILES_FOR_A_THREAD + 1))


def tree(path: Path, besides: Collection[Path] = ()) -> Iterator[Path]:
    """Yields the path and everything below it, leaving out `besides`. Links are not followed."""
    if besides and path in besides:
        return
    yield path
    if stat.S_ISDIR(path.lstat().st_mode):
        with os.scandir(path) as listing:
            entries = list(listing)
        for entry in entries:
            child = path / entry.name
            yield from tree(child, besides) if entry.is_dir(follow_symlinks=False) else (child,)


def remove_path(path: Path) -> None:
    """Removes a file, link or folder as far as it can, and raises nothing."""
    with suppress(OSError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def remove_at_once(folder: Path) -> None:
    """Removes a folder as `remove_path` does, but renames it first, so that nobody finds it half
    removed.
    """
    with suppress(OSError):
        folder = folder.rename(folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:10]}"))
    remove_path(folder)


def path_through(staging: Path, folder: Path) -> Path:
    """Returns a path to `folder` that leads through `staging`, a folder below it.

    Whoever renames `staging` makes every later use of this path fail.
    """
    return staging / os.path.relpath(folder, staging)


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


# Linking and moving


def link_or_copy(source: Path, target: Path) -> None:
    """Makes a hard link, or else a copy. It is for files that are never changed in place."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def link_tree(source: Path, target: Path) -> None:
    """Links a file, or makes a new folder of links to all the files in a folder.

    The parent of `target` must exist. It is never made, since it may have been removed on purpose.
    """
    if not source.is_dir():
        link_or_copy(source, target)
        return
    target.mkdir()
    for each in source.iterdir():
        link_tree(each, target / each.name)


def numbered(path: Path, number: int) -> Path:
    """Returns the path with a number before its suffix, such as merged.1.mtz."""
    return path.with_name(f"{path.stem}.{number}{path.suffix}")


def free_number(folder: Path) -> int:
    """Returns the first number that no name in the folder has, for files that belong together."""
    found = (_NUMBERED.fullmatch(path.name) for path in folder.iterdir())
    used = {int(each[1]) for each in found if each}
    return next(number for number in itertools.count(1) if number not in used)


def keep_numbered(path: Path, number: int | None = None) -> Path:
    """Renames a file, folder or link to a numbered name, and returns that. It replaces nothing.

    It takes `number`, by default the folder's first free one, or a later one if that is taken.
    """
    number = number or free_number(path.parent)
    while True:
        with suppress(FileExistsError):
            move_to_free_name(path, target := numbered(path, number))
            return target
        number += 1


def move_to_free_name(path: Path, target: Path) -> None:
    """Renames, or raises FileExistsError if anything has the name, even a broken link."""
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


# Recognising a file: quickly by its stamp, and surely by its content


def stamp_of(path: Path) -> Stamp | None:
    """Returns the inode, size, modification time and change time, or None for a missing file.

    A link is not followed. An equal stamp shows that a file is unchanged without reading it.
    """
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def input_stamp(path: Path | str) -> list[int]:
    """Returns the size, modification time and change time behind any link; zeros if it is missing.

    rsync and cp -p cannot set the change time back. The inode is left out, as hosts may differ on
    it.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return [0, 0, 0]
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_plain_file(path: Path) -> bool:
    """Returns whether the path is a regular file, and not a link, a folder or a pipe."""
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def digest_of(path: Path) -> str | None:
    """Returns a digest of a regular file that this user may read, or else None.

    It is the SHA-256 of a small file. For a large one it is that of its parts' SHA-256, which
    threads compute side by side.
    """
    try:
        if not is_plain_file(path):
            return None
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) <= _DIGEST_PART:
                return hashlib.file_digest(file, "sha256").hexdigest()

            def of_part(start: int) -> bytes:
                return hashlib.sha256(os.pread(file.fileno(), _DIGEST_PART, start)).digest()

            parts = map_in_threads(of_part, range(0, size, _DIGEST_PART), size)
            return hashlib.sha256(b"".join(parts)).hexdigest()
    except (FileNotFoundError, PermissionError):
        return None


def bytes_of(path: Path) -> bytes | None:
    """Returns the content of a regular file that this user may read, or else None."""
    try:
        return path.read_bytes() if is_plain_file(path) else None
    except (FileNotFoundError, PermissionError):
        return None


# Closing files to other users


def close_tree(top: Path, readers: Readers, scratch: Path) -> bool:
    """Applies `Readers.restrict` to a path and all below it. Links are not followed.

    Returns False if some of the readers had to lose access too. A file that another user owns and
    leaves too open is replaced by this user's copy, which is made in `scratch`, a private folder on
    the same file system.
    """
    if top.is_symlink():
        return True
    # Another thread may be replacing a file.
    with suppress(FileNotFoundError):
        try:
            if not readers.admits_owner_of(top):
                raise PermissionError
            has_all = readers.restrict(top)
        except PermissionError:
            has_all = _make_own(top, readers, scratch / uuid.uuid4().hex)
        below = list(top.iterdir()) if top.is_dir() else []
        return all([has_all, *(close_tree(each, readers, scratch) for each in below)])
    return True


def make_guarded_folder(path: Path, inputs: Sequence[Path]) -> None:
    """Makes an output folder, if it is missing.

    One file can have only one group. So if reading the inputs needs membership of two groups, the
    new folder is restricted to one of them, which leaves the other to the files in it.
    """
    if path.is_dir():
        return
    make_folder(path)
    each = list(dict.fromkeys(restrictions_of(inputs, path).values()))
    if is_exact(each, path):
        return
    for outer in each:
        if are_nested([one for one in each if one.groups != outer.groups], path):
            if not outer.restrict(path):
                # It would keep out some whom the files can let in.
                with suppress(OSError):
                    path.rmdir()
                make_folder(path)
            return


def _make_own(path: Path, readers: Readers, new: Path) -> bool:
    try:
        if path.is_dir():
            new.mkdir()
        else:
            shutil.copyfile(path, new)
        with suppress(PermissionError):
            os.chown(new, -1, path.stat().st_gid)
        shutil.copystat(path, new)
        has_all = readers.restrict(new)
        for each in list(path.iterdir()) if path.is_dir() else []:
            each.rename(new / each.name)
        sync(new)
        new.replace(path)
    finally:
        remove_path(new)
    return has_all
