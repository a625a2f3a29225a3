"""Turns a view or an error into a response: HTML for a page, and JSON for its twin under /api."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from crux_local.errors import CruxError, NotFound
from crux_local.guards.http import TokenNeeded, has_launch_token
from crux_local.store.database import StoreUnavailable
from crux_local.views.project import make_completer
from crux_local.views.run_detail import RunDetail
from crux_local.views.server import ServerDetail
from crux_local.views.tool import ToolDetail
from crux_local.web.links import with_query
from crux_local.web.rendering import render
from crux_local.web.site import Site

UNCACHED = {"cache-control": "no-store"}
_STATUS_CODES = {TokenNeeded: 401, NotFound: 404, StoreUnavailable: 503}


@dataclass
class Page:
    template: str
    # The struct that both the template and the JSON twin show.
    view: Any
    # Further variables that only the template needs.
    extras: dict[str, Any] = field(default_factory=dict)
    status_code: int = 200


def is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/api/"))


def json_response(value: Any, status_code: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status_code, UNCACHED, "application/json")


def page_response(site: Site, request: Request, page: Page, version: str = "") -> Response:
    """A page that has a `version` keeps itself up to date in the browser."""
    if is_api(request):
        return json_response(page.view, page.status_code)
    query = dict(request.query_params)
    context = {
        "view": page.view,
        "query": query,
        "version": version,
        "unreviewed": site.unreviewed,
        "refused": site.notices.count_recent(),
        "capturing": sorted(site.pipeline.privacy.capture),
        "demo": site.settings.demo,
        "project": site.project,
        "has_launch_token": has_launch_token(request),
    }
    json_path = "/api" + (quote(request.scope["path"].rstrip("/")) or "/runs")
    commands = make_completer(site.project, site.path, _find_servers_shown(page.view))
    html = render(page.template, context | page.extras, json_url=with_query(json_path, query), commands=commands)
    return HTMLResponse(html, page.status_code, UNCACHED)


def _find_servers_shown(view: object) -> tuple[str, ...]:
    if isinstance(view, ServerDetail):
        return (view.id,)
    if isinstance(view, ToolDetail):
        return (view.server,)
    if isinstance(view, RunDetail):
        return tuple(step.server for step in view.steps if step.server)
    return ()


def error_response(site: Site, request: Request, error: CruxError, version: str = "") -> Response:
    status_code = next((code for kind, code in _STATUS_CODES.items() if isinstance(error, kind)), 400)
    page = Page("error.html", {"error": str(error)}, {"status_code": status_code}, status_code)
    return page_response(site, request, page, version)


def done_response(request: Request, next_page: str) -> Response:
    """The answer to an action that has no result: nothing for a script, and the next page for a browser."""
    return Response(status_code=204) if is_api(request) else RedirectResponse(next_page, 303)
