"""Which user is at the other end of a TCP connection within this machine.

The kernel's tables of sockets say so, on Linux and under gVisor. Every function returns None when
they do not, and callers treat that as a stranger.
"""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any, NamedTuple

# Not /proc/net, which systemd's ProcSubset hides.
_TABLES = (Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6"))
_USER_MAP = Path("/proc/self/uid_map")
_ESTABLISHED, _LISTENING = "01", "0A"
# A table is read in pieces, so a row can be missed while other sockets come and go.
_READINGS = 3
# The kernel reports this for every user who has no number in the reader's user namespace.
_UNMAPPED_USER = 65534
_ALL_USERS = 2**32 - 1


class _End(NamedTuple):
    host: IPv4Address | IPv6Address
    port: int


def owner_of_client(accepted: socket.socket) -> int | None:
    """The user who opened a connection that a server of this process has accepted."""
    with suppress(OSError):
        ours, theirs = _end(accepted.getsockname()), _end(accepted.getpeername())
        for _ in range(_READINGS):
            for local, remote, user in _sockets(theirs.port, _ESTABLISHED):
                if (local, remote) == (theirs, ours):
                    # This fails after a reset, when the row could be that of a later connection.
                    accepted.getpeername()
                    return user
    return None


def owner_of_server(connected: socket.socket) -> int | None:
    """The user who listens on the port that this process has connected to.

    The server's end of the connection itself has no owner until the server has accepted it.
    """
    with suppress(OSError):
        theirs = _end(connected.getpeername())
        for _ in range(_READINGS):
            users = {}
            for local, _, user in _sockets(theirs.port, _LISTENING):
                if local == theirs:
                    return user
                users[local.host] = user
            # Those that listen on every address, in the order in which the kernel chooses.
            for host in (type(theirs.host)(0), IPv6Address(0)):
                if host in users:
                    return users[host]
    return None


def is_within_machine(connected: socket.socket) -> bool:
    ours, theirs = _end(connected.getsockname()), _end(connected.getpeername())
    return theirs.host.is_loopback or theirs.host == ours.host


def owners_are_known() -> bool:
    """Whether this system names this process's user at both ends of a connection to itself."""
    with (
        suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as connected,
        server.accept()[0] as accepted,
    ):
        return owner_of_server(connected) == owner_of_client(accepted) == os.geteuid()
    return False


def _sockets(port: int, state: str) -> Iterator[tuple[_End, _End, int | None]]:
    """The local end, the remote end and the user of each socket with this local port and state."""
    wanted = f":{port:04X}"
    for table in _TABLES:
        with suppress(FileNotFoundError), table.open(encoding="ascii") as lines:
            for line in (line for line in lines if wanted in line):
                _, local, remote, its_state, _, _, _, user, _, inode, *_ = line.split()
                # A socket that no process holds has no inode, and is listed as root's.
                if local.endswith(wanted) and its_state == state and inode != "0":
                    yield _listed_end(local), _listed_end(remote), _unambiguous(int(user))


def _unambiguous(user: int) -> int | None:
    if user != _UNMAPPED_USER:
        return user
    # A kernel without user namespaces has no map.
    with suppress(FileNotFoundError):
        if sum(map(int, _USER_MAP.read_text(encoding="ascii").split()[2::3])) < _ALL_USERS:
            return None
    return user


def _listed_end(text: str) -> _End:
    """The tables give an address as 32-bit words in the processor's byte order."""
    host, port = text.split(":")
    words = (int(host[at : at + 8], 16) for at in range(0, len(host), 8))
    return _end((b"".join(word.to_bytes(4, sys.byteorder) for word in words), int(port, 16)))


def _end(address: tuple[Any, ...]) -> _End:
    host = ip_address(address[0])
    return _End(getattr(host, "ipv4_mapped", None) or host, address[1])
