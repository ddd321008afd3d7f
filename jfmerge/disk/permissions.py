"""Who may read the results of given inputs: those who can read all of these, and nobody else."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_, or_
from pathlib import Path
from typing import BinaryIO

from jfmerge.disk.accounts import groups_of, is_listed, lies_within, members_of
from jfmerge.disk.acl import DEFAULT, Acl

_READ, _WRITE, _SEARCH = 4, 2, 1
_ROOT = 0


@dataclass(frozen=True)
class Readers:
    """Those beside the writer and root. `a & b` are those who are surely among both."""

    groups: frozenset[int] | None = None
    """The members of any of these groups, or with None everyone."""
    users: frozenset[int] = frozenset()
    """And these, such as the owner of the data."""

    def __and__(self, other: "Readers") -> "Readers":
        if self.groups is None or other.groups is None:
            return other if self.groups is None else self
        groups = {each for each in self.groups if lies_within(each, other.groups)}
        groups |= {each for each in other.groups if lies_within(each, self.groups)}
        users = set(self.users | other.users)
        if self.groups - groups and other.groups - groups:
            # No group stands for the members of two, so they are named one by one.
            users.update(*map(members_of, (self.groups | other.groups) - groups))
        both = (user for user in users if self.admits(user) and other.admits(user))
        return Readers(frozenset(groups), frozenset(both) - {_ROOT})

    def admits(self, user: int) -> bool:
        if self.groups is None or user == _ROOT or user in self.users:
            return True
        return bool(self.groups & groups_of(user))

    def admits_owner_of(self, path: Path) -> bool:
        """No mode keeps a file from its owner."""
        return (owner := path.stat().st_uid) == os.geteuid() or self.admits(owner)

    def covers(self, other: "Readers") -> bool:
        """Whether all of the others, apart from this process's user, are surely among these."""
        if self.groups is None or other.groups is None:
            return self.groups is None
        return all(map(self.admits, other.users - {os.geteuid()})) and all(
            each in self.groups or (is_listed(each) and all(map(self.admits, members_of(each))))
            for each in other.groups
        )

    def restrict(self, path: Path | int) -> bool:
        """Closes one file, folder or descriptor to all others. Nobody gains a permission.

        False if some of these readers had to lose theirs too. Raises OSError.
        """
        if self.groups is None:
            return True
        if default := Acl.read(path, DEFAULT):
            users = {who: bits for who, bits in default.users.items() if self.admits(who)}
            groups = {who: bits for who, bits in default.groups.items() if who in self.groups}
            if (trimmed := replace(default, users=users, groups=groups)) != default:
                trimmed.write(path, DEFAULT)
        return self._grant(path, _permissions(path)[1])

    def create(self, path: Path) -> BinaryIO:
        """A new file, which is at no time open to others. Raises FileExistsError."""
        if self.groups is None:
            return path.open("xb")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        file = os.fdopen(descriptor, "wb")
        try:
            usual = Acl.read(path.parent, DEFAULT, _READ | _WRITE) or Acl.of_mode(0o666 & ~_umask())
            # A umask that lets a group read is taken to mean the group of the data.
            self._grant(descriptor, replace(usual, others=usual.others | usual.group & _READ))
        except BaseException:
            file.close()
            raise
        return file

    def _grant(self, path: Path | int, usual: Acl) -> bool:
        """Gives these readers what they have under `usual`, and all others nothing."""
        assert self.groups is not None
        status, present = _permissions(path)
        group, had = status.st_gid, _by_group(usual, status.st_gid)
        groups = {each: _bits_of_group(each, usual, had) for each in self.groups}
        users = {
            user: _bits_of(user, usual, had)
            for user in {*self.users, *filter(self.admits, usual.users)} - {status.st_uid}
        }
        if group not in groups:
            group = next((each for each in sorted(groups) if _give_to(path, each)), group)
        # An entry is needed only for those who would not get as much through a group.
        users = {
            user: bits
            for user, bits in users.items()
            if bits & ~reduce(or_, (groups.get(each, 0) for each in groups_of(user)), 0)
        }
        named = {each: bits for each, bits in groups.items() if bits and each != group}
        if any(groups.values()):
            users |= {user: bits for user, bits in usual.users.items() if not bits}
        wanted = Acl(usual.owner, groups.get(group, 0), 0, users, named)
        if wanted == present:
            return True
        if wanted.has_names:
            # The file system may have no ACLs, or no room for so long a one.
            with suppress(OSError):
                wanted.write(path)
                return True
        if Acl.read(path) is not None:
            replace(wanted, users={}, groups={}).write(path)
        elif wanted.mode != present.mode:
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~0o777 | wanted.mode)  # noqa: PTH101
        if len(users) == 1 and _hand_over(path, *users):
            return not named
        return not wanted.has_names


OPEN = Readers()
OWNER_ONLY = Readers(frozenset())


def readers_of(inputs: Iterable[Path], output: Path | None = None) -> Readers:
    """Those who can read every input, by its mode, group and ACL and those of the folders above.

    Folders that also lie above the folder `output`, or are it, guard the results as they guard the
    inputs, and do not count. Of a missing input only the folders count.
    """
    return common_readers(restrictions_of(inputs, output).values(), output)


def restrictions_of(inputs: Iterable[Path], output: Path | None) -> dict[Path, Readers]:
    """The files and folders that count for `readers_of` and are not open, the outermost first."""
    paths = {Path(os.path.realpath(path)) for path in inputs}
    folders = {folder for path in paths for folder in path.parents} - set(_folders_to(output))
    found = {path: readers_of_one(path) for path in sorted(paths | folders)}
    return {path: readers for path, readers in found.items() if readers != OPEN}


def common_readers(each: Iterable[Readers], output: Path | None = None) -> Readers:
    """As `&`. Of groups that do not nest, it leaves one to a folder that guards `output` by it."""
    return reduce(and_, _left_to_files(set(each), output), OPEN)


def are_nested(each: Iterable[Readers], output: Path | None = None) -> bool:
    """Whether `common_readers` has the whole of the groups of one of them."""
    left = _left_to_files(set(each), output)
    common = reduce(and_, left, OPEN)
    return not left or any(common.covers(Readers(one.groups)) for one in left)


def is_exact(each: Iterable[Readers], output: Path | None = None) -> bool:
    """Whether `common_readers` has all who are among each of them, be it by name."""
    left = _left_to_files(set(each), output)
    return are_nested(left) or any(all(map(is_listed, one.groups or ())) for one in left)


def readers_of_one(path: Path, listing: bool = False) -> Readers:
    """Who may read a file or enter a folder, and with `listing` list it, once they reach it."""
    try:
        status, acl = _permissions(path)
    except (FileNotFoundError, NotADirectoryError):
        return OPEN
    except OSError:
        return OWNER_ONLY
    need = _SEARCH | _READ * listing if stat.S_ISDIR(status.st_mode) else _READ
    by_group = _by_group(acl, status.st_gid)
    groups = frozenset(who for who, bits in by_group.items() if bits & need == need)
    users = frozenset(who for who, bits in acl.users.items() if bits & need == need)
    if len(users) < len(acl.users):
        # Someone whom the ACL shuts out may be in any of the groups.
        groups = frozenset()
    elif acl.others & need == need and len(groups) == len(by_group):
        return OPEN
    owner = {status.st_uid} if acl.owner & need == need else set()
    return Readers(groups, (users | owner) - {_ROOT})


def _left_to_files(each: set[Readers], output: Path | None) -> list[Readers]:
    left = sorted(each - {OPEN}, key=lambda one: (sorted(one.groups or ()), sorted(one.users)))
    if output is None or len({one.groups for one in left}) < 2 or are_nested(left):
        return left
    gates = [gate for gate in map(_most_who_enter, _folders_to(output)) if gate.groups]
    return [one for one in left if not any(map(one.covers, gates))]


def _most_who_enter(folder: Path) -> Readers:
    """Errs towards too many, where `readers_of_one` errs towards too few."""
    try:
        status, acl = _permissions(folder)
    except OSError:
        return OPEN
    if acl.others & _SEARCH:
        return OPEN
    groups = (who for who, bits in _by_group(acl, status.st_gid).items() if bits & _SEARCH)
    return Readers(frozenset(groups), frozenset([status.st_uid, *acl.users]) - {_ROOT})


def _folders_to(output: Path | None) -> list[Path]:
    if output is None:
        return []
    real = Path(os.path.realpath(output))
    return [real, *real.parents]


def _permissions(path: Path | int) -> tuple[os.stat_result, Acl]:
    status = os.stat(path)  # noqa: PTH116
    return status, Acl.read(path) or Acl.of_mode(status.st_mode)


def _by_group(acl: Acl, own_group: int) -> dict[int, int]:
    return acl.groups | {own_group: acl.group | acl.groups.get(own_group, 0)}


def _bits_of(user: int, acl: Acl, by_group: dict[int, int]) -> int:
    if user in acl.users:
        return acl.users[user]
    matching = [by_group[each] for each in groups_of(user) & by_group.keys()]
    return reduce(or_, matching) if matching else acl.others


def _bits_of_group(group: int, acl: Acl, by_group: dict[int, int]) -> int:
    matching = [bits for who, bits in by_group.items() if lies_within(group, frozenset([who]))]
    return reduce(or_, matching) if matching else acl.others


def _give_to(path: Path | int, group: int) -> bool:
    # Only its members can give a file to a group.
    with suppress(OSError):
        os.chown(path, -1, group)
        return True
    return False


def _hand_over(path: Path | int, user: int) -> bool:
    """Only root's own plain files. The owner of a folder could turn root's writes elsewhere."""
    if os.geteuid() != _ROOT:
        return False
    with suppress(OSError):
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.dup(path) if isinstance(path, int) else os.open(path, flags)
        try:
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and status.st_uid == _ROOT:
                os.fchown(descriptor, user, -1)
                return True
        finally:
            os.close(descriptor)
    return False


def _umask() -> int:
    """Asking through os.umask would change it for a moment, for every thread."""
    lines = Path("/proc/self/status").read_bytes().splitlines()
    return next((int(line.split()[1], 8) for line in lines if line.startswith(b"Umask:")), 0o022)
