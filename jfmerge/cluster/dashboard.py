"""jfmerge's page on a scheduler's HTTP server, and who may see that server's pages.

The page is plain HTML. A Bokeh application cannot be added to a running server, and keeps a session
on the scheduler for every viewer.

Pages name jobs, files and errors. The cluster's owner may see them from this machine. Anyone else
needs the token, which the scheduler gives to the clients that it admits. Where the pages are open
to all, it still takes one of the two to see jobs' paths and results.

No job's file is served, since whoever holds the link could then read it as the cluster's owner.
"""

import heapq
import ipaddress
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urljoin
from weakref import WeakKeyDictionary

import distributed.http
from distributed import Client, Scheduler
from distributed.comm.addressing import get_address_host
from distributed.utils import format_dashboard_link
from tornado.http1connection import HTTP1Connection
from tornado.httputil import HTTPServerRequest
from tornado.routing import PathMatches, Rule
from tornado.web import RequestHandler

from jfmerge.cluster.scheduler_plugin import JobSchedulerPlugin
from jfmerge.cluster.security import owner_of_client
from jfmerge.pipeline.job_outcome import with_later_job
from jfmerge.report.jobs import MOST_ON_DASHBOARD, overview_html
from jfmerge.report.templating import render

_PAGE = "jfmerge"
_METADATA = "jfmerge-page"
_DASK_TEMPLATES = Path(distributed.http.__file__).with_name("templates")
_STATICS = "statics/(.*)$"
_FRESH_SECONDS = 0.5

ALL_BUT_GAUGES = r"(?s)(?!/(?:metrics|health)$).*"
_GUARDS: WeakKeyDictionary[Scheduler, "_Guard"] = WeakKeyDictionary()
_REFUSAL = (
    "This dashboard is private. If you may use its cluster, `jfmerge status --dashboard` prints a "
    "link that lets you in.\n"
)


def add_monitoring(scheduler: Scheduler, plugin: JobSchedulerPlugin) -> None:
    """Adds the page and the gauges to a running scheduler.

    Each is left out if the site has turned off the route of Dask's that it builds on.
    """
    server: Any = scheduler.http_application
    routes = {rule.matcher.regex.pattern: rule.target for rule in server.wildcard_router.rules}
    for pattern, handler in routes.items():
        # Without prometheus_client, Dask serves a note through another class.
        if handler.__name__ == "PrometheusHandler":
            from jfmerge.cluster.gauges import MetricsHandler

            arguments = {"dask_server": scheduler, "extra": {"plugin": plugin}}
            server.add_handlers(".*", [(pattern, MetricsHandler, arguments)])
        elif pattern.endswith(_STATICS):
            _add_page(scheduler, plugin, prefix=pattern.removesuffix(_STATICS))


def page_link(client: Client, *, with_token: bool = False) -> str | None:
    """Returns the link to jfmerge's page, or None if the scheduler does not serve it.

    The token lets anyone in, so leave it out of whatever may be saved, such as a notebook.
    """
    if (page := client.get_metadata(_METADATA, None)) is None:
        return None
    assert client.scheduler is not None
    everywhere = page["host"] in ("0.0.0.0", "::")
    host = get_address_host(str(client.scheduler.address)) if everywhere else page["host"]
    # A site can set Dask's link to go through a proxy, and may have put the prefix into it.
    folder = urljoin(format_dashboard_link(host, page["port"]), ".")
    query = f"?token={page['token']}" if with_token and page.get("token") else ""
    return f"{folder.removesuffix(page['prefix']).rstrip('/')}{page['prefix']}{_PAGE}{query}"


def _add_page(scheduler: Scheduler, plugin: JobSchedulerPlugin, prefix: str) -> None:
    overview, navigation = _Overview(plugin), _navigation(scheduler)
    navigation["pages"].append(_PAGE)

    pages = f"{re.escape(prefix)}{_PAGE}.*"
    if scheduler not in _GUARDS:
        # Whoever reaches someone's plain scheduler can ask it for the jobs anyway.
        guard_pages(scheduler, pages, is_open=not scheduler.address.startswith("tls://"))
    guard = _GUARDS[scheduler]

    class Refresh(RequestHandler):
        def get(self) -> None:
            self.set_header("Cache-Control", "no-store")
            self.write(self.framed(overview.html(guard.may_see_details(self.request))))

        def framed(self, html: str) -> str:
            return html

    class Page(Refresh):
        def framed(self, html: str) -> str:
            return render("dashboard.html", _DASK_TEMPLATES, overview=html, **navigation)

    routes: list[Any] = [(f"{prefix}{_PAGE}", Page), (f"{prefix}{_PAGE}/overview", Refresh)]
    scheduler.http_application.add_handlers(".*", routes)
    server: Any = scheduler.http_server
    place = {
        "host": server.address,
        "port": server.port,
        "prefix": prefix,
        "token": guard.token,
    }
    scheduler.set_metadata([_METADATA], place)


def _navigation(scheduler: Scheduler) -> dict[str, Any]:
    """Returns the values from which Dask's template draws its navigation bar."""
    if not any(hasattr(app, "app_paths") for app in scheduler.http_application.applications):
        return {"pages": ["info"], "plots": [], "jupyter": False}
    from distributed.dashboard.scheduler import template_variables

    # Dask keeps one for each scheduler, and its Bokeh pages read this very list of pages.
    return template_variables(scheduler)


class _Overview:
    """The tables of workers and jobs, drawn on demand and at most twice a second."""

    def __init__(self, plugin: JobSchedulerPlugin) -> None:
        self._plugin = plugin
        self._drawn: dict[bool, tuple[float, str]] = {}
        self._later_jobs: dict[str, str | None] = {}
        self._reading: threading.Thread | None = None

    def html(self, details: bool) -> str:
        if (
            details not in self._drawn
            or time.monotonic() - self._drawn[details][0] > _FRESH_SECONDS
        ):
            later = self._later_jobs
            jobs = [vars(x) | {"later_job": later.get(x.id)} for x in self._plugin.records()]
            self._read_folders(jobs)
            html = overview_html(jobs, self._plugin.workers(), details)
            self._drawn[details] = time.monotonic(), html
        return self._drawn[details][1]

    def _read_folders(self, jobs: list[dict[str, Any]]) -> None:
        """Looks for later jobs, for the next drawing. A slow disk must not stop the scheduler."""

        def read() -> None:
            last = heapq.nlargest(MOST_ON_DASHBOARD, jobs, key=lambda job: job["ended"] or 0)
            self._later_jobs = {job["id"]: with_later_job(job)["later_job"] for job in last}

        if not (self._reading and self._reading.is_alive()):
            self._reading = threading.Thread(target=read, name="jfmerge-folders", daemon=True)
            self._reading.start()


class _Guard:
    """Decides who sees the pages of one scheduler. The arguments are those of `guard_pages`."""

    def __init__(self, port: int, names: Collection[str], any_user: bool, is_open: bool) -> None:
        self.token = secrets.token_urlsafe()
        # Browsers do not keep the cookies of a host's ports apart.
        self.cookie = f"jfmerge-{port}"
        self._names = {name.lower() for name in ("localhost", socket.gethostname(), *names)}
        self._any_user, self._is_open = any_user, is_open

    def is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), self.token.encode())

    def intercepts(self, request: HTTPServerRequest) -> bool:
        """Returns whether a request is to be refused, or has a token to be kept as a cookie."""
        tokens = request.query_arguments.get("token", [])
        if self._is_open:
            # Another token may be meant for a proxy.
            return any(self.is_token(each.decode(errors="replace")) for each in tokens[-1:])
        return bool(tokens) or not self._admits(request, self._any_user)

    def may_see_details(self, request: HTTPServerRequest) -> bool:
        """Returns whether an admitted request is the owner's, or has the token."""
        return not (self._any_user or self._is_open) or self._admits(request, any_user=False)

    def _admits(self, request: HTTPServerRequest, any_user: bool) -> bool:
        if _is_from_another_site(request):
            return False
        if self.cookie in request.cookies and self.is_token(request.cookies[self.cookie].value):
            return True
        # A web page can point its own host name at loopback, and so read through the browser.
        if not (request.host_name in self._names or _is_ip_address(request.host_name)):
            return False
        stream = cast(HTTP1Connection, request.connection).stream
        return any_user or (not stream.closed() and owner_of_client(stream.socket) == os.geteuid())


def guard_pages(
    scheduler: Scheduler,
    paths: str,
    *,
    names: Collection[str] = (),
    any_user: bool = False,
    is_open: bool = False,
) -> None:
    """Guards the paths that match a regular expression. Call it before adding routes of your own.

    `names` are further host names by which browsers reach the server. `any_user` admits all users
    who come by such a name, and `is_open` refuses nobody.
    """
    guard = _Guard(scheduler.service_ports["dashboard"], names, any_user, is_open)
    _GUARDS[scheduler] = guard

    class Intercepted(PathMatches):
        def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
            found = super().match(request)
            return found if found is not None and guard.intercepts(request) else None

    class TokenHandler(RequestHandler):
        def prepare(self) -> None:
            if guard.is_token(self.get_query_argument("token", "")):
                # Both are relative, since a proxy may have put a prefix before the path.
                self.set_cookie(guard.cookie, guard.token, path="", httponly=True, samesite="Lax")
                self.redirect(f"./{quote(self.request.path.rpartition('/')[2])}")
            else:
                self.set_status(403)
                self.set_header("Content-Type", "text/plain")
                self.finish(_REFUSAL)

    rules: list[Any] = [Rule(Intercepted(paths), TokenHandler)]
    scheduler.http_application.add_handlers(".*", rules)


def _is_from_another_site(request: HTTPServerRequest) -> bool:
    """Returns whether another site's page sent the request. Dask's websockets admit any site."""
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2].lower() != request.host.lower()


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True
