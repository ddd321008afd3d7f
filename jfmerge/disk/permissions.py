"""Who may read the results of given inputs: nobody who could not read all of those."""

import errno
import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import and_
from pathlib import Path
from typing import BinaryIO

_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# The tags of an ACL's entries, as in linux/posix_acl.h.
_NAMED_USER, _OWN_GROUP, _NAMED_GROUP = 0x02, 0x04, 0x08
_READ, _SEARCH = 4, 1


@dataclass(frozen=True)
class Readers:
    """Those beside the owner. `a & b` are the readers that both allow."""

    groups: frozenset[int] | None = None
    """The members of any of these groups, or with None everyone."""

    def __and__(self, other: "Readers") -> "Readers":
        if self.groups is None or other.groups is None:
            return other if self.groups is None else self
        return Readers(self.groups & other.groups)

    @property
    def group(self) -> int | None:
        """The group that a result may be given, if only some may read it."""
        return min(self.groups) if self.groups else None

    @property
    def mode(self) -> int:
        """The widest mode of a result that has `group`. The umask narrows it further."""
        return 0o777 if self.groups is None else 0o770 if self.groups else 0o700

    def restrict(self, path: Path | int) -> None:
        """Takes from one file, folder or descriptor what it has too much. It never adds."""
        if self.groups is None:
            return
        status = os.stat(path)  # noqa: PTH116
        mode, group = stat.S_IMODE(status.st_mode), status.st_gid
        # An inherited ACL may name anyone. Without it the group's bits no longer are its mask.
        if (entries := _acl(path)) is not None:
            mode &= ~0o070 | next(bits for tag, bits, _ in entries if tag == _OWN_GROUP) << 3
            os.removexattr(path, _ACL)
        if stat.S_ISDIR(status.st_mode) and _acl(path, _DEFAULT_ACL) is not None:
            os.removexattr(path, _DEFAULT_ACL)
        if group not in self.groups:
            # To another group, this file was what it was to everyone.
            mode &= ~0o070 | (mode & 0o007) << 3
            if not any(_give_to(path, each) for each in sorted(self.groups)):
                mode &= ~0o070
        if mode & ~0o007 != stat.S_IMODE(status.st_mode):
            os.chmod(path, mode & ~0o007)  # noqa: PTH101

    def create(self, path: Path) -> BinaryIO:
        """A new file, which is at no time open to others. Raises FileExistsError."""
        if self.groups is None:
            return path.open("xb")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        file = os.fdopen(descriptor, "wb")
        try:
            OWNER_ONLY.restrict(descriptor)
            if any(_give_to(descriptor, each) for each in sorted(self.groups)):
                os.fchmod(descriptor, 0o600 | 0o060 & ~_umask())
        except BaseException:
            file.close()
            raise
        return file


OPEN = Readers()
OWNER_ONLY = Readers(frozenset())


def readers_of(inputs: Iterable[Path], output: Path | None = None) -> Readers:
    """Those who can read every input, by its mode, group and ACL and those of the folders above.

    Folders that also lie above the folder `output`, or are it, guard the results as they guard the
    inputs, and do not count. Of a missing input only the folders count.
    """
    paths = {Path(os.path.realpath(path)) for path in inputs}
    folders = {folder for path in paths for folder in path.parents}
    if output is not None:
        real = Path(os.path.realpath(output))
        folders -= {real, *real.parents}
    return reduce(and_, map(readers_of_one, paths | folders), OPEN)


def readers_of_one(path: Path, listing: bool = False) -> Readers:
    """Who may read a file or enter a folder, and with `listing` list it, once they reach it."""
    try:
        status, entries = path.stat(), _acl(path)
    except (FileNotFoundError, NotADirectoryError):
        return OPEN
    except OSError:
        return OWNER_ONLY
    need = _SEARCH | _READ * listing if stat.S_ISDIR(status.st_mode) else _READ
    # With an ACL, the mode's bits for the group are the mask of all of these entries.
    mask = status.st_mode >> 3 & need
    entries = entries or [(_OWN_GROUP, mask, 0)]
    if any(tag == _NAMED_USER and bits & mask != need for tag, bits, _ in entries):
        return OWNER_ONLY
    groups = {
        status.st_gid if tag == _OWN_GROUP else name: bits & mask == need
        for tag, bits, name in entries
        if tag in (_OWN_GROUP, _NAMED_GROUP)
    }
    if status.st_mode & need == need and all(groups.values()):
        return OPEN
    return Readers(frozenset(group for group, may in groups.items() if may))


def _acl(path: Path | int, name: str = _ACL) -> list[tuple[int, int, int]] | None:
    """The tag, the permission bits and the user or group of each entry."""
    try:
        return list(struct.iter_unpack("<HHI", os.getxattr(path, name)[4:]))
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP, errno.ENOSYS):
            return None
        raise


def _give_to(path: Path | int, group: int) -> bool:
    # Only its members can give a file to a group.
    with suppress(OSError):
        os.chown(path, -1, group)
        return True
    return False


def _umask() -> int:
    """Asking through os.umask would change it for a moment, for every thread."""
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return next((int(line.split()[1], 8) for line in lines if line.startswith(b"Umask:")), 0o022)
