"""Users and their groups. Where the system's lists may have gaps, the answers err towards no."""

import grp
import os
import pwd
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

# A directory service may leave its accounts out of the list of all accounts.
_LISTED_SOURCES = {"files", "systemd"}
# A cluster or a watching batch must notice that someone has left a group.
_KEPT_SECONDS = 10


def user_name(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return str(user)


def groups_of(user: int) -> frozenset[int]:
    own = (os.getegid(), *os.getgroups()) if user == os.geteuid() else ()
    return _groups_of(user, _period()).union(own)


def members_of(group: int) -> frozenset[int]:
    """Those that can be found, which are all of them if `is_listed(group)`."""
    return _members_of(group, _period())


def is_listed(group: int) -> bool:
    """A group without members tells nothing, since a service can be given any group."""
    return _are_accounts_listed() and bool(members_of(group))


def lies_within(group: int, groups: frozenset[int]) -> bool:
    """Whether each of its members is surely in one of the `groups`."""
    if group in groups:
        return True
    return is_listed(group) and all(groups & groups_of(user) for user in members_of(group))


def _period() -> int:
    return int(time.monotonic() / _KEPT_SECONDS)


@lru_cache(4096)
def _groups_of(user: int, _: int) -> frozenset[int]:
    with suppress(KeyError, OSError):
        account = pwd.getpwuid(user)
        return frozenset(os.getgrouplist(account.pw_name, account.pw_gid))
    return frozenset()


@lru_cache(1024)
def _members_of(group: int, _: int) -> frozenset[int]:
    accounts = pwd.getpwall() if _are_accounts_listed() else []
    members = {account.pw_uid for account in accounts if account.pw_gid == group}
    with suppress(KeyError):
        for name in grp.getgrgid(group).gr_mem:
            with suppress(KeyError):
                members.add(pwd.getpwnam(name).pw_uid)
    return frozenset(members)


@lru_cache(1)
def _are_accounts_listed() -> bool:
    try:
        lines = Path("/etc/nsswitch.conf").read_text(errors="replace").splitlines()
    except OSError:
        return False
    fields = (line.partition("#")[0].partition(":") for line in lines)
    wanted = ("passwd", "group", "initgroups")
    sources = {word for name, _, rest in fields if name.strip() in wanted for word in rest.split()}
    return {word for word in sources if not word.startswith("[")} <= _LISTED_SOURCES
