"""Turns a view or an error into a response: HTML for a page, and JSON for its twin under /api.

In HTML every value is escaped, and its invisible characters are spelled out.
"""

import re
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from secrets import token_hex
from typing import Any
from urllib.parse import quote

import msgspec
from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from jinja2.bccache import Bucket
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from crux_local import paths
from crux_local.advised_commands import CommandCompleter
from crux_local.errors import CruxError, NotFound
from crux_local.guards.http import TokenNeeded, has_launch_token
from crux_local.privacy.escaping import visible
from crux_local.runs.call_values import parsed_if_json
from crux_local.store.database import StoreUnavailable
from crux_local.views import run_words, words
from crux_local.views.drift import COUNTED_CALLS
from crux_local.views.project import make_completer
from crux_local.views.run_detail import RunDetail, SharedRun
from crux_local.views.run_steps import PHASES
from crux_local.views.server import ServerDetail
from crux_local.views.side_by_side import side_by_side
from crux_local.views.tool import ToolDetail
from crux_local.web import STATIC, TEMPLATES, filters, links
from crux_local.web.catalog_graph import lay_out_graph
from crux_local.web.json_tree import json_tree
from crux_local.web.site import Site

UNCACHED = {"cache-control": "no-store"}
_STATUS_CODES = {TokenNeeded: 401, NotFound: 404, StoreUnavailable: 503}
# This is in the address of each static file, so that a browser never keeps the file of an older release.
_STATIC_VERSION = token_hex(4)
# The address of the page's JSON twin. Macros cannot see a page's variables, so they get it from here.
_json_url: ContextVar[str] = ContextVar("json_url")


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
    html = _render(page.template, context | page.extras, json_url=links.with_query(json_path, query), commands=commands)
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


def _render(template: str, context: dict[str, Any], *, json_url: str, commands: CommandCompleter | None) -> str:
    _json_url.set(json_url)
    filters.command_completer.set(commands)
    return _environment.get_template(template).render(context)


def render_standalone(shared: SharedRun) -> str:
    """A run as one HTML file that needs no server."""
    styles = "".join((STATIC / name).read_text("utf-8") for name in ("app.css", "run.css", "catalog.css"))
    context = {"shared": shared, "styles": Markup(styles), "saved_at": datetime.now(UTC)}
    page = _render("export.html", context, json_url="/", commands=None)
    # Links into this server would lead nowhere. Outside text cannot match, as its quotes are escaped.
    return re.sub(r' href="/[^"]*"', "", page)


def compile_templates() -> None:
    for name in _environment.list_templates():
        _environment.get_template(name)


class _TemplateCache(FileSystemBytecodeCache):
    """Keeps compiled templates in the user's state folder, since compiling takes longer than the rest of a first page.

    Where that folder cannot be used, templates are compiled at each start.
    """

    def __init__(self) -> None:
        super().__init__(directory="", pattern="%s")

    def get_source_checksum(self, source: str) -> str:
        # Compiled code also depends on the environment and its filters.
        setup = Path(__file__).read_text("utf-8") + Path(filters.__file__).read_text("utf-8")
        return super().get_source_checksum(source + setup)

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError):
            self._find_folder()
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            self._find_folder()
            super().dump_bytecode(bucket)

    def _find_folder(self) -> None:
        folder = paths.state_folder() / "templates"
        folder.mkdir(exist_ok=True)
        self.directory = str(folder)


def _finalize(value: Any) -> Any:
    """Jinja passes every value through this before it escapes it. `Markup` has been made safe already."""
    if type(value) is str:
        # A page has thousands of values, and this check is much quicker than the search that it saves.
        return value if value.isascii() and value.isprintable() else visible(value)
    return "" if value is None else value


_environment = Environment(
    loader=FileSystemLoader(TEMPLATES),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    bytecode_cache=_TemplateCache(),
)
_environment.filters.update(filters.FILTERS)
_environment.globals.update(
    COUNTED_CALLS=COUNTED_CALLS,
    PHASES=PHASES,
    find_client_config=filters.find_client_config,
    from_base64=filters.from_base64,
    is_base64=filters.is_base64,
    json_tree=json_tree,
    json_url=_json_url.get,
    lay_out_graph=lay_out_graph,
    parsed_if_json=parsed_if_json,
    repeat_url=links.repeat_url,
    run_url=links.run_url,
    run_words=run_words,
    server_url=links.server_url,
    side_by_side=side_by_side,
    static_url=lambda name: f"/static/{name}?{_STATIC_VERSION}",
    timedelta=timedelta,
    tool_url=links.tool_url,
    with_query=links.with_query,
    words=words,
)
