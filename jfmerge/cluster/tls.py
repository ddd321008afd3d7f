"""Mutual TLS from a folder of certificates. Each role reads only its own two files and ca.pem."""

import ssl
from pathlib import Path
from typing import Literal

from distributed.security import Security

from jfmerge.errors import InputError

Role = Literal["scheduler", "worker", "client"]
AUTHORITY = "ca.pem"


def files_of(role: Role) -> tuple[str, str]:
    """The names of its certificate and its key."""
    return f"{role}.pem", f"{role}.key"


def security_of(folder: Path, role: Role) -> Security:
    # Dask takes any text with a line break for the certificate itself.
    if "\n" in str(folder.absolute()):
        raise InputError(f"the path of the certificates has a line break: {str(folder)!r}")
    authority, certificate, key = (
        _readable(folder.absolute() / name, role) for name in (AUTHORITY, *files_of(role))
    )
    # Workers open clients of their own, so every role is a client too.
    files = {f"tls_{each}_cert": certificate for each in (role, "client")}
    files |= {f"tls_{each}_key": key for each in (role, "client")}
    security = Security(require_encryption=True, tls_ca_file=authority, **files)
    try:
        security.get_connection_args(role)
    except ssl.SSLError as error:
        raise InputError(
            f"{folder}: {AUTHORITY}, {' and '.join(files_of(role))} are damaged or do not belong "
            f"together ({error.reason or 'not PEM'})"
        ) from error
    return security


def _readable(path: Path, role: Role) -> str:
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}; a {role} needs {AUTHORITY}, "
            f"{' and '.join(files_of(role))} as `jfmerge certificates` makes them"
        ) from error
    return str(path)
