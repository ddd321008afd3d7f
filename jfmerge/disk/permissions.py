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
_NAMED_USER, _OWN_GROUP, _NAMED_GROUP, _MASK, _OTHERS = 0x02, 0x04, 0x08, 0x10, 0x20
_ACL_VERSION, _ACL_ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
_READ, _SEARCH = 4, 1


@dataclass(frozen=True)
class Readers:
    """Those beside the owner. `a & b` are the readers that both allow."""

    groups: frozenset[int] | None = None
    """The members of any of these groups, or with None everyone."""
    users: frozenset[int] = frozenset()
    """Those whom ACLs name. They keep what the ACL of the results' folder gives them."""

    def __and__(self, other: "Readers") -> "Readers":
        if self.groups is None or other.groups is None:
            return other if self.groups is None else self
        return Readers(self.groups & other.groups, self.users & other.users)

    def restrict(self, path: Path | int) -> None:
        """Takes from one file, folder or descriptor what it has too much. It never adds."""
        if self.groups is None:
            return
        self._trim_acl(path, _DEFAULT_ACL)
        if self._trim_acl(path, _ACL):
            return
        status = os.stat(path)  # noqa: PTH116
        mode, group = stat.S_IMODE(status.st_mode), status.st_gid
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
            if self._trim_acl(descriptor, _ACL):
                os.fchmod(descriptor, 0o660)
            elif any(_give_to(descriptor, each) for each in sorted(self.groups)):
                os.fchmod(descriptor, 0o600 | 0o060 & ~_umask())
        except BaseException:
            file.close()
            raise
        return file

    def _trim_acl(self, path: Path | int, name: str) -> bool:
        """An inherited ACL may name anyone. Gives whether it still names someone afterwards."""
        if (entries := _acl(path, name)) is None:
            return False
        allowed = {_NAMED_USER: self.users, _NAMED_GROUP: self.groups or frozenset()}
        kept = [each for each in entries if each[0] not in allowed or each[2] in allowed[each[0]]]
        if has_names := any(tag in allowed for tag, _, _ in kept):
            may_group = os.stat(path).st_gid in allowed[_NAMED_GROUP]  # noqa: PTH116
            limits = {_OTHERS: 0, _OWN_GROUP: 7 * may_group}
        else:
            # Without a mask the rest is no ACL but a mode, and the kernel keeps it as one.
            limits = {_OWN_GROUP: next((bits for tag, bits, _ in kept if tag == _MASK), 7)}
            kept = [each for each in kept if each[0] != _MASK]
        kept = [(tag, bits & limits.get(tag, 7), who) for tag, bits, who in kept]
        if kept != entries:
            os.setxattr(path, name, _ACL_VERSION + b"".join(_ACL_ENTRY.pack(*e) for e in kept))
        return has_names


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
    users = frozenset(who for tag, _, who in entries if tag == _NAMED_USER)
    if len(entries) > 1 and status.st_uid != os.geteuid():
        users |= {status.st_uid}
    return Readers(frozenset(group for group, may in groups.items() if may), users)


def _acl(path: Path | int, name: str = _ACL) -> list[tuple[int, int, int]] | None:
    """The tag, the permission bits and the user or group of each entry."""
    try:
        return list(_ACL_ENTRY.iter_unpack(os.getxattr(path, name)[len(_ACL_VERSION) :]))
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
