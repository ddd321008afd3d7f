"""Where a cluster may listen. Off loopback, nothing but TLS can tell who is connecting."""

import errno
import ipaddress
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from jfmerge.errors import InputError, ResourceError

LOCAL_HOST = "127.0.0.1"
SCHEDULER_PORT = 8786
DASHBOARD_PORT = 8787


def is_loopback(host: str) -> bool:
    """No name is looked up: what it stands for may change before it is bound."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def check_host(name: str, host: str) -> None:
    if not re.fullmatch(r"\w[\w-]{0,62}(\.[\w-]{1,63})*", host, re.ASCII):
        raise InputError(f"{name} must be a host name or an IPv4 address, not {host!r}")


def check_exposure(what: str, host: str, *, allowed: bool) -> None:
    if not (allowed or is_loopback(host)):
        raise InputError(
            f"{what} {host} is not loopback, and whoever reaches a cluster can run code on it; "
            "give --tls DIR (see `jfmerge certificates`), or --insecure on a network you trust"
        )


@dataclass(frozen=True, kw_only=True)
class Network:
    """The scheduler's sockets. Making one binds nothing."""

    host: str = LOCAL_HOST
    port: int = SCHEDULER_PORT
    dashboard: str | None = None
    """[HOST:]PORT"""
    tls: Path | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise InputError(f"--port must be from 0 to 65535, not {self.port}")
        for name, host in (("--host", self.host), ("--dashboard", self.dashboard_socket[0])):
            check_host(name, host)
            check_exposure(name, host, allowed=self.tls is not None or self.insecure)

    @property
    def dashboard_socket(self) -> tuple[str, int]:
        if self.dashboard is None:
            return LOCAL_HOST, DASHBOARD_PORT if self.port else 0
        host, _, port = self.dashboard.rpartition(":")
        if not (port.isdecimal() and int(port) < 2**16):
            raise InputError(f"--dashboard must be PORT or HOST:PORT, not {self.dashboard!r}")
        return host or LOCAL_HOST, int(port)

    def free_dashboard_socket(self) -> tuple[str, int]:
        """Dask would take another port unasked, which is right only for the default."""
        host, port = self.dashboard_socket
        try:
            check_free("--dashboard", host, port)
        except ResourceError:
            if self.dashboard is not None:
                raise
            return host, 0
        return host, port


def check_free(flag: str, host: str, port: int) -> None:
    try:
        socket.create_server((socket.gethostbyname(host), port)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ResourceError(
                f"port {port} of {host} is in use; choose another with {flag}"
            ) from error
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
