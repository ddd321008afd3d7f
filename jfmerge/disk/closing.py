"""Closing files and folders to all but their readers, whoever made them. All raise OSError."""

import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jfmerge.disk.durable import make_folder, remove_path, sync
from jfmerge.disk.permissions import Readers, are_nested, is_exact, restrictions_of


def close_tree(top: Path, readers: Readers, scratch: Path) -> bool:
    """As `Readers.restrict`, with all that is below. Links are not followed.

    What another user owns and leaves too open is made anew as this user's, by way of `scratch`, a
    private folder on the same file system.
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
    """Where the inputs lie behind two groups, a new folder takes one and its files the other."""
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
