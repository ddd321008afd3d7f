"""Who may see a scheduler's pages, which name jobs, files and errors.

The cluster's owner may, from this machine. Anyone else needs the token, which the scheduler gives
to the clients that it admits.
"""

import ipaddress
import os
import secrets
import socket
from collections.abc import Collection
from typing import Any, cast
from urllib.parse import quote
from weakref import WeakKeyDictionary

from distributed import Scheduler
from tornado.http1connection import HTTP1Connection
from tornado.httputil import HTTPServerRequest
from tornado.routing import PathMatches, Rule
from tornado.web import RequestHandler

from jfmerge.cluster.socket_owners import owner_of_client

ALL_BUT_GAUGES = r"(?s)(?!/(?:metrics|health)$).*"
_TOKENS: WeakKeyDictionary[Scheduler, str] = WeakKeyDictionary()
_REFUSAL = (
    "This dashboard is private. If you may use its cluster, `jfmerge status --dashboard` prints a "
    "link that lets you in.\n"
)


def guard_pages(
    scheduler: Scheduler, paths: str, *, names: Collection[str] = (), any_user: bool = False
) -> None:
    """Guards the paths that match a regular expression. Call it before adding routes of your own.

    `names` are further host names by which browsers reach the server.
    """
    token = _TOKENS[scheduler] = secrets.token_urlsafe()
    own_names = {name.lower() for name in ("localhost", socket.gethostname(), *names)}
    # Browsers do not keep the cookies of a host's ports apart.
    cookie = f"jfmerge-{scheduler.http_server.port}"  # type: ignore[attr-defined]

    def is_token(text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), token.encode())

    def admits(request: HTTPServerRequest) -> bool:
        if _is_from_another_site(request):
            return False
        if cookie in request.cookies and is_token(request.cookies[cookie].value):
            return True
        # A web page can point its own host name at loopback, and so read through the browser.
        if not (request.host_name in own_names or _is_ip_address(request.host_name)):
            return False
        stream = cast(HTTP1Connection, request.connection).stream
        return any_user or (not stream.closed() and owner_of_client(stream.socket) == os.geteuid())

    class Stopped(PathMatches):
        def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
            if (found := super().match(request)) is None:
                return None
            return found if "token" in request.query_arguments or not admits(request) else None

    class Entrance(RequestHandler):
        def prepare(self) -> None:
            if is_token(self.get_query_argument("token", "")):
                # Both are relative, since a proxy may have put a prefix before the path.
                self.set_cookie(cookie, token, path="", httponly=True, samesite="Lax")
                self.redirect(f"./{quote(self.request.path.rpartition('/')[2])}")
            else:
                self.set_status(403)
                self.set_header("Content-Type", "text/plain")
                self.finish(_REFUSAL)

    rules: list[Any] = [Rule(Stopped(paths), Entrance)]
    scheduler.http_application.add_handlers(".*", rules)


def token_of(scheduler: Scheduler) -> str | None:
    """None if its pages are not guarded."""
    return _TOKENS.get(scheduler)


def _is_from_another_site(request: HTTPServerRequest) -> bool:
    """Dask lets any web page open the websockets that carry its plots and logs."""
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2].lower() != request.host.lower()


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True
