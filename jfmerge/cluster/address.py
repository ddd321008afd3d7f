"""A scheduler's address, and whether the scheduler answers there."""

import asyncio
import os
import pwd
import re
import ssl
from dataclasses import dataclass, replace
from pathlib import Path

from distributed.comm.core import CommClosedError, FatalCommClosedError, connect
from distributed.security import Security

from jfmerge.cluster.owner_only import ForeignServerError, OwnerOnly
from jfmerge.cluster.tls import Role, security_of
from jfmerge.disk.accounts import user_name
from jfmerge.errors import InputError, ResourceError

# A scheduler that is busy may take this long to reply once it has picked up.
REPLY_SECONDS = 10

_ADDRESS = re.compile(r"(?:(tcp|tls)://)?(\w[\w.-]*|\[[0-9a-fA-F:.]+\]):(\d{1,5})/?", re.ASCII)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: Path | None
    """The folder of certificates, for a cluster that uses TLS."""
    insecure: bool = False
    """Without TLS: whether any user may be at the other end of a connection."""
    trusted: int | None = None
    """Without TLS: another user whose scheduler a client may use."""

    def security(self, role: Role) -> Security:
        if self.tls is not None:
            return security_of(self.tls, role)
        return Security() if self.insecure else OwnerOnly(self.trusted)

    def __str__(self) -> str:
        return f"{'tcp' if self.tls is None else 'tls'}://{self.host}:{self.port}"


def tls_folder(given: Path | None) -> Path | None:
    folder = given or os.environ.get("JFMERGE_TLS")
    return Path(folder) if folder else None


def parse_address(text: str, tls: Path | None, *, insecure: bool = False) -> Address:
    """Without a protocol it is TLS if there are certificates. tcp:// disregards JFMERGE_TLS."""
    match = _ADDRESS.fullmatch(str(text).strip())
    if not match or not 0 < int(match[3]) < 2**16:
        raise InputError(f"{text!r} is not a scheduler's address, such as tcp://127.0.0.1:8786")
    protocol, host, port = match.groups()
    if protocol == "tcp" and tls is not None:
        raise InputError(f"{text} does not use TLS: write tls://{host}:{port}, or leave out --tls")
    folder = None if protocol == "tcp" else tls_folder(tls)
    if protocol == "tls" and folder is None:
        raise InputError(f"{text} needs the cluster's certificates: give --tls DIR or JFMERGE_TLS")
    return Address(host, int(port), folder, insecure)


def with_trusted_owner(address: Address) -> Address:
    """For a client, which may name another user, or * for any, in JFMERGE_CLUSTER_OWNER."""
    if address.tls is not None or not (name := os.environ.get("JFMERGE_CLUSTER_OWNER")):
        return address
    if name == "*":
        return replace(address, insecure=True)
    try:
        return replace(
            address, trusted=int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
        )
    except KeyError as error:
        raise InputError(f"JFMERGE_CLUSTER_OWNER: there is no user {name!r}") from error


async def check_answers(address: Address, role: Role, patience: float) -> None:
    """Dask's own clients and workers wait for ever on a silent port, and blur the causes."""
    arguments = address.security(role).get_connection_args(role)
    try:
        async with asyncio.timeout(patience + REPLY_SECONDS):
            comm = await connect(str(address), timeout=patience, **arguments)
            try:
                await comm.write({"op": "identity"})
                kind = (await comm.read())["type"]
            finally:
                comm.abort()
    except ForeignServerError as error:
        raise _foreign(address, error.user, role) from error
    except Exception as error:
        raise _explained(error, address, patience) from error
    if kind != "Scheduler":
        raise InputError(f"{address} is the address of a Dask {kind}, not of a scheduler")


def _foreign(address: Address, user: int | None, role: Role) -> InputError:
    name = "'*'" if user is None else user_name(user)
    consent = f"set JFMERGE_CLUSTER_OWNER={name}" if role == "client" else "give --insecure"
    if user is None:
        return InputError(
            f"this system does not say whose server is at {address}, so nothing was sent to it; "
            f"use a cluster with --tls, or {consent} if you trust every user of the machine"
        )
    return InputError(
        f"{address} belongs to the user {name}, so nothing was sent to it; start a cluster of "
        f"your own with `jfmerge cluster --port N`, or if {name} shares this one, use its "
        f"certificates with tls:// and --tls, or {consent}"
    )


def _explained(error: Exception, address: Address, patience: float) -> Exception:
    cause = error.__cause__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return InputError(
            f"the certificates in {address.tls} do not fit the cluster at {address} "
            f"({cause.verify_message})"
        )
    if isinstance(error, TimeoutError):
        return ResourceError(f"{address} took the connection, but no scheduler replied")
    if not isinstance(error, OSError):
        return InputError(f"what answers at {address} is not a Dask scheduler")
    if not isinstance(error, CommClosedError):
        return ResourceError(f"no scheduler answered at {address} within {patience:g} s")
    if address.tls is None:
        return InputError(
            f"{address} hung up; if the cluster uses TLS, write tls://{address.host}:"
            f"{address.port} and give its certificates with --tls DIR. Without TLS it admits only "
            "its owner, unless it was started with --insecure"
        )
    if isinstance(error, FatalCommClosedError) and "WRONG_VERSION" in str(cause):
        return InputError(f"{address} does not use TLS: write tcp:// and leave out --tls")
    return InputError(f"the cluster at {address} refused the certificate in {address.tls}")
