"""jfmerge's page and gauges on a scheduler's HTTP server.

The page is plain HTML and not a Bokeh application: those cannot be added to a running server, and
keep a session on the scheduler for every viewer.
"""

import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import distributed.http
from distributed import Client, Scheduler
from distributed.comm.addressing import get_address_host
from distributed.utils import format_dashboard_link
from tornado.web import RequestHandler

from jfmerge.cluster.board import Board
from jfmerge.cluster.dashboard_access import guard_pages, token_of
from jfmerge.report.jobs_html import overview_html
from jfmerge.report.templating import render

_PAGE = "jfmerge"
_METADATA = "jfmerge-page"
_DASK_TEMPLATES = Path(distributed.http.__file__).with_name("templates")
_STATICS = "statics/(.*)$"
_FRESH_SECONDS = 0.5


def add_monitoring(scheduler: Scheduler, board: Board) -> None:
    """Each part is left out where the site has turned off the route of Dask's that it builds on."""
    server: Any = scheduler.http_application
    routes = {rule.matcher.regex.pattern: rule.target for rule in server.wildcard_router.rules}
    for pattern, handler in routes.items():
        # Without prometheus_client, Dask serves a note through another class.
        if handler.__name__ == "PrometheusHandler":
            from jfmerge.cluster.gauges import MetricsHandler

            arguments = {"dask_server": scheduler, "extra": {"board": board}}
            server.add_handlers(".*", [(pattern, MetricsHandler, arguments)])
        elif pattern.endswith(_STATICS):
            _add_page(scheduler, board, prefix=pattern.removesuffix(_STATICS))


def page_link(client: Client, *, with_token: bool = False) -> str | None:
    """The token lets anyone in, so it is left out of what may be saved, such as a notebook."""
    if (page := client.get_metadata(_METADATA, None)) is None:
        return None
    assert client.scheduler is not None
    everywhere = page["host"] in ("0.0.0.0", "::")
    host = get_address_host(str(client.scheduler.address)) if everywhere else page["host"]
    # A site can set Dask's link to go through a proxy, and may have put the prefix into it.
    folder = urljoin(format_dashboard_link(host, page["port"]), ".")
    query = f"?token={page['token']}" if with_token and page.get("token") else ""
    return f"{folder.removesuffix(page['prefix']).rstrip('/')}{page['prefix']}{_PAGE}{query}"


def _add_page(scheduler: Scheduler, board: Board, prefix: str) -> None:
    overview, navigation = _Overview(board), _navigation(scheduler)
    navigation["pages"].append(_PAGE)

    class Page(RequestHandler):
        def get(self) -> None:
            html = overview.html()
            self.write(render("dashboard.html", _DASK_TEMPLATES, overview=html, **navigation))

    class Refresh(RequestHandler):
        def get(self) -> None:
            self.write(overview.html())

    # Whoever reaches someone's plain scheduler can ask it for the jobs anyway.
    if scheduler.address.startswith("tls://") and token_of(scheduler) is None:
        guard_pages(scheduler, f"{re.escape(prefix)}{_PAGE}.*")
    routes: list[Any] = [(f"{prefix}{_PAGE}", Page), (f"{prefix}{_PAGE}/overview", Refresh)]
    scheduler.http_application.add_handlers(".*", routes)
    server: Any = scheduler.http_server
    place = {
        "host": server.address,
        "port": server.port,
        "prefix": prefix,
        "token": token_of(scheduler),
    }
    scheduler.set_metadata([_METADATA], place)


def _navigation(scheduler: Scheduler) -> dict[str, Any]:
    if not any(hasattr(app, "app_paths") for app in scheduler.http_application.applications):
        return {"pages": ["info"], "plots": [], "jupyter": False}
    from distributed.dashboard.scheduler import template_variables

    # Dask keeps one for each scheduler, and its Bokeh pages read this very list of pages.
    return template_variables(scheduler)


class _Overview:
    """Drawn at most twice a second, however many are watching, and never while nobody is."""

    def __init__(self, board: Board) -> None:
        self._board, self._html, self._drawn = board, "", -float("inf")

    def html(self) -> str:
        if time.monotonic() - self._drawn > _FRESH_SECONDS:
            jobs = [vars(record) for record in self._board.records()]
            self._html, self._drawn = overview_html(jobs, self._board.workers()), time.monotonic()
        return self._html
