"""The route of each page, which also serves the page's JSON twin under /api."""

import re
import time
from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from crux_local.errors import CruxError
from crux_local.store.call_queries import CallFilter
from crux_local.store.run_queries import RunFilter, totals
from crux_local.store.steps import causes_of_calls, server_names
from crux_local.views.call_detail import CallTarget
from crux_local.views.call_form import call_form
from crux_local.views.call_list import TOP, CallSummary, list_and_summarize_calls, list_calls, summarize_calls
from crux_local.views.catalog import catalog
from crux_local.views.drift import drift_feed
from crux_local.views.lists import LARGEST_PAGE, PAGE, BadFilter
from crux_local.views.reader import Reader
from crux_local.views.run_detail import run_detail, shared_run
from crux_local.views.run_list import list_runs
from crux_local.views.run_markdown import MARKDOWN_SPANS, run_markdown
from crux_local.views.server import server_detail, sign_in_state
from crux_local.views.tool import tool_detail
from crux_local.views.words import cause_word
from crux_local.web.links import TOOL_SEPARATOR, parse_name
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.rendering import (
    UNCACHED,
    Page,
    error_response,
    is_api,
    json_response,
    page_response,
    render_standalone,
)
from crux_local.web.setup import count_stored, describe_setup
from crux_local.web.site import Site

WATERFALL_ROWS = 250
TOOL_ROWS = 100
CHANGED_TOOL_ROWS = 50
# A page that is open sends the version that it shows in this header, and gets 204 while that is still the latest.
VERSION_HEADER = "crux-version"

# It runs on the reader's thread, inside one snapshot of the database.
PageHandler = Callable[[Reader, Request], Page | Response]


class PageRoutes:
    def __init__(self, site: Site, rediscovery: Rediscovery) -> None:
        self._site = site
        self._rediscovery = rediscovery
        handlers: dict[tuple[str, ...], PageHandler] = {
            ("/", "/runs", "/runs/", "/api/runs"): self._runs,
            ("/runs/{id:path}", "/api/runs/{id:path}"): self._run,
            ("/calls", "/calls/", "/api/calls"): self._calls,
            ("/api/calls/summary",): lambda reader, request: json_response(_call_summary(reader, request)),
            ("/catalog", "/catalog/", "/api/catalog"): lambda reader, _: Page("catalog.html", catalog(reader)),
            ("/catalog/{rest:path}", "/api/catalog/{rest:path}"): self._server_or_tool,
            ("/drift", "/api/drift"): self._drift,
            ("/setup", "/api/setup"): self._setup,
            ("/api/status",): lambda reader, _: json_response(count_stored(reader)),
        }
        self.routes = [
            Route(path, partial(self._answer, handler)) for paths, handler in handlers.items() for path in paths
        ]

    async def _answer(self, handler: PageHandler, request: Request) -> Response:
        site = self._site
        version = ""

        def make_response(reader: Reader) -> Response:
            result = handler(reader, request)
            return page_response(site, request, result, version) if isinstance(result, Page) else result

        try:
            await site.notice_edits()
            # Scripts poll this path to learn that the app is up, which does not mean that anyone is looking.
            if request.scope["path"] != "/api/status":
                site.last_viewed = time.monotonic()
            if not is_api(request):
                version = site.version()
                if request.headers.get(VERSION_HEADER) == version:
                    return Response(status_code=204, headers=UNCACHED)
            return await site.read(make_response)
        except CruxError as error:
            return error_response(site, request, error, version)

    def _runs(self, reader: Reader, request: Request) -> Page | Response:
        wanted = RunFilter(**{name: _text(request, name) for name in RunFilter.__struct_fields__})
        read_runs = partial(list_runs, reader, wanted, _text(request, "cursor"), _number(request, "limit", PAGE))
        if is_api(request):
            return json_response(read_runs())
        run_count, _ = totals(reader.db)
        if not run_count:
            return self._setup(reader, request, is_empty_state=True)
        extras = {"servers": server_names(reader.db), "problem": None}
        try:
            return Page("runs.html", read_runs(), extras)
        except BadFilter as problem:
            # The filters stay on the page, so that the person can correct them.
            return Page("runs.html", None, extras | {"problem": str(problem)}, status_code=400)

    def _calls(self, reader: Reader, request: Request) -> Page | Response:
        wanted = _call_filter(request)
        cursor = _text(request, "cursor")
        limit = _number(request, "limit", PAGE)
        if is_api(request):
            return json_response(list_calls(reader, wanted, cursor, limit))
        causes = {cause: cause_word(cause) for cause in causes_of_calls(reader.db)}
        extras = {"servers": server_names(reader.db), "causes": causes, "problem": None, "summary": None}
        try:
            sort = _text(request, "sort")
            top = _number(request, "top", TOP)
            calls, summary = list_and_summarize_calls(reader, wanted, cursor=cursor, limit=limit, sort=sort, top=top)
            return Page("calls.html", calls, extras | {"summary": summary})
        except BadFilter as problem:
            return Page("calls.html", None, extras | {"problem": str(problem)}, status_code=400)

    def _run(self, reader: Reader, request: Request) -> Page | Response:
        id = parse_name(request.path_params["id"])
        span = _text(request, "span")
        export = _text(request, "export")
        if export == "html":
            shared = shared_run(reader, id)
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", shared.run.id)[:80]
            headers = UNCACHED | {"content-disposition": f'attachment; filename="crux-{name}.html"'}
            return HTMLResponse(render_standalone(shared), headers=headers)
        if export == "markdown":
            run = run_detail(reader, id, span, MARKDOWN_SPANS, as_excerpt=True, with_captured=False)
            return PlainTextResponse(run_markdown(run), headers=UNCACHED)
        if export:
            raise CruxError("export must be html or markdown")
        window = None if is_api(request) else WATERFALL_ROWS
        return Page("run.html", run_detail(reader, id, span, window, capturing=self._site.pipeline.privacy.capture))

    def _server_or_tool(self, reader: Reader, request: Request) -> Page:
        server_id, tool_name = _split_catalog_path(reader, request.path_params["rest"])
        if tool_name is None:
            return self._server(reader, request, server_id)
        return self._tool(reader, request, server_id, tool_name)

    def _server(self, reader: Reader, request: Request, id: str) -> Page:
        rows = _rows_of_page(request, "page", TOOL_ROWS)
        server = server_detail(reader, id, _text(request, "q"), rows)
        configured = self._site.project.servers.get(id)
        extras = {
            "page": _number(request, "page", 1),
            "rows_before": rows.start,
            "can_rediscover": configured is not None,
            "sign_in": sign_in_state(configured, server.diagnosis) if configured else None,
            "is_left_alone": configured is not None and self._rediscovery.is_left_alone(configured),
        }
        return Page("server.html", server, extras)

    def _tool(self, reader: Reader, request: Request, server_id: str, name: str) -> Page:
        versions = {which: _text(request, which) for which in ("version", "old", "new")}
        tool = tool_detail(reader, server_id, name, **versions)
        form = None
        if server_id in reader.declared.configured and not is_api(request):
            form = call_form(reader, CallTarget(server_id, tool.remote_name))
        return Page("tool.html", tool, {"form": form})

    def _drift(self, reader: Reader, request: Request) -> Page:
        shows_reviewed = _text(request, "reviewed") not in ("", "0", "false")
        tools = _rows_of_page(request, "tool_page", CHANGED_TOOL_ROWS)
        feed = drift_feed(
            reader,
            server=_text(request, "server"),
            reviewed=shows_reviewed,
            page=_number(request, "page", 1),
            change=_text(request, "change"),
            tools=tools,
            since=_text(request, "since"),
            until=_text(request, "until"),
            in_place=re.findall(r"[0-9]{1,19}", _text(request, "done")),
            stop_at_last_page=not is_api(request),
        )
        extras = {
            "shows_reviewed": shows_reviewed,
            "is_watching": self._site.settings.watch is not None,
            "tool_page": _number(request, "tool_page", 1),
            "tools_before": tools.start,
        }
        return Page("drift.html", feed, extras)

    def _setup(self, reader: Reader, request: Request, is_empty_state: bool = False) -> Page:
        return Page("setup.html", describe_setup(reader, self._site, request.url), {"is_empty_state": is_empty_state})


def _text(request: Request, name: str) -> str:
    return request.query_params.get(name, "").strip()


def _number(request: Request, name: str, default: int) -> int:
    given = request.query_params.get(name) or str(default)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", given):
        raise CruxError(f"{name} must be a whole number above 0")
    return int(given)


def _rows_of_page(request: Request, name: str, page_size: int) -> slice:
    """The rows on the page that the named parameter asks for. A script that asks for no page gets every row."""
    if is_api(request) and name not in request.query_params:
        return slice(0, None)
    page = _number(request, name, 1)
    return slice((page - 1) * page_size, page * page_size)


def _call_filter(request: Request) -> CallFilter:
    return CallFilter(**{name: _text(request, name) for name in CallFilter.__struct_fields__})


def _call_summary(reader: Reader, request: Request) -> CallSummary:
    top = _number(request, "top", LARGEST_PAGE)
    return summarize_calls(reader, _call_filter(request), _text(request, "sort"), top)


def _split_catalog_path(reader: Reader, path: str) -> tuple[str, str | None]:
    """Returns the server's id and the tool's name, or None in its place for the server's own page.

    Either name may itself hold "/tools/", and routing has already unquoted it. So the first reading that names a known
    server is taken.
    """
    readings: list[tuple[str, str | None]] = [(parse_name(path), None)]
    for separator in re.finditer(TOOL_SEPARATOR, path):
        readings.append((parse_name(path[: separator.start()]), parse_name(path[separator.end() :])))
    known = {reader.public_id(server) for server in reader.servers()}
    for server_id, tool_name in readings:
        if server_id in known:
            return server_id, tool_name
    # No reading names a known server, so the error is to name the likeliest one.
    return readings[1] if len(readings) > 1 else readings[0]
