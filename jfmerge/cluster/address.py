"""A scheduler's address, and whether the scheduler answers there."""

import asyncio
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from distributed.comm.core import CommClosedError, FatalCommClosedError, connect

from jfmerge.cluster.tls import Role, security_of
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

    def __str__(self) -> str:
        return f"{'tcp' if self.tls is None else 'tls'}://{self.host}:{self.port}"


def tls_folder(given: Path | None) -> Path | None:
    folder = given or os.environ.get("JFMERGE_TLS")
    return Path(folder) if folder else None


def parse_address(text: str, tls: Path | None) -> Address:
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
    return Address(host, int(port), folder)


async def check_answers(address: Address, role: Role, patience: float) -> None:
    """Dask's own clients and workers wait for ever on a silent port, and blur the causes."""
    arguments = security_of(address.tls, role).get_connection_args(role)
    try:
        async with asyncio.timeout(patience + REPLY_SECONDS):
            comm = await connect(str(address), timeout=patience, **arguments)
            try:
                await comm.write({"op": "identity"})
                kind = (await comm.read())["type"]
            finally:
                comm.abort()
    except Exception as error:
        raise _explained(error, address, patience) from error
    if kind != "Scheduler":
        raise InputError(f"{address} is the address of a Dask {kind}, not of a scheduler")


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
            f"{address.port} and give its certificates with --tls DIR"
        )
    if isinstance(error, FatalCommClosedError) and "WRONG_VERSION" in str(cause):
        return InputError(f"{address} does not use TLS: write tcp:// and leave out --tls")
    return InputError(f"the cluster at {address} refused the certificate in {address.tls}")
