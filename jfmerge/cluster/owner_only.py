"""Plain TCP for Dask that is spoken only with processes of the same user.

Dask unpickles whatever it reads, from the first message on. So both ends look up the other's user
before they read anything. The check is a backend in Dask's registry of transports. It acts only on
servers and clients that were given an `OwnerOnly`, and leaves others in the process as they were.
"""

# Dask's classes have no types.
# mypy: allow-untyped-calls

import logging
import os
from typing import Any, cast

from distributed.comm.core import Comm, CommClosedError, FatalCommClosedError
from distributed.comm.registry import backends
from distributed.comm.tcp import TCP, TCPBackend, TCPConnector, TCPListener
from distributed.security import Security

from jfmerge.cluster.socket_owners import (
    is_within_machine,
    owner_of_client,
    owner_of_server,
)
from jfmerge.disk.accounts import user_name

log = logging.getLogger(__name__)

_USERS = "jfmerge_users"


class ForeignServerError(FatalCommClosedError):
    """The server is not known to be of a trusted user. Dask does not try such a one again."""

    user: int | None = None


class OwnerOnly(Security):
    """Servers admit only their own user. Clients also connect to servers of `trusted`."""

    def __init__(self, trusted: int | None = None) -> None:
        super().__init__()
        self.trusted = trusted

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return self._for_users(super().get_listen_args(role), {os.geteuid()})

    def get_connection_args(self, role: str) -> dict[str, Any]:
        users = {os.geteuid()} if self.trusted is None else {os.geteuid(), self.trusted}
        return self._for_users(super().get_connection_args(role), users)

    def _for_users(self, arguments: dict[str, Any], users: set[int]) -> dict[str, Any]:
        # A site that forbids plain TCP in Dask's settings keeps Dask's refusal.
        if self.require_encryption:
            return arguments
        backends["tcp"] = _Backend()
        # Only our backend lifts this demand, so any other one fails instead of admitting everybody.
        return arguments | {"require_encryption": True, _USERS: users}


class _Listener(TCPListener):
    async def on_connection(
        self, comm: Comm, handshake_overrides: dict[str, Any] | None = None
    ) -> None:
        connection = cast(TCP, comm).stream.socket  # type: ignore[union-attr]
        if (user := owner_of_client(connection)) != os.geteuid():
            comm.abort()
            if user is not None:
                log.warning("refused a connection from the user %s", user_name(user))
            raise CommClosedError("the connection is not from the cluster's owner")
        await super().on_connection(comm, handshake_overrides)


class _Connector(TCPConnector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Comm:
        if (users := arguments.pop(_USERS, None)) is None:
            return await super().connect(address, deserialize, **arguments)
        comm = await super().connect(address, deserialize, **_unencrypted(arguments))
        try:
            if (connection := comm.stream.socket) is None:
                raise CommClosedError(f"{address} hung up")
            # Nothing here can tell who runs a server on another machine.
            if is_within_machine(connection) and (user := owner_of_server(connection)) not in users:
                refusal = ForeignServerError(f"the server at {address} is not this user's")
                refusal.user = user
                raise refusal
        except OSError:
            comm.abort()
            raise
        return comm


class _Backend(TCPBackend):
    def get_connector(self) -> TCPConnector:
        return _Connector()

    def get_listener(
        self, loc: str, handle_comm: Any, deserialize: bool, **arguments: Any
    ) -> TCPListener:
        if arguments.pop(_USERS, None) is None:
            return super().get_listener(loc, handle_comm, deserialize, **arguments)
        return _Listener(loc, handle_comm, deserialize, **_unencrypted(arguments))


def _unencrypted(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {"require_encryption": False}
