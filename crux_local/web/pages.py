"""Each page, and its JSON twin under /api."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from crux_local.errors import CruxError, NotFound
from crux_local.guards.http import has_launch_token
from crux_local.store.call_queries import CallFilter
from crux_local.store.database import StoreUnavailable
from crux_local.store.run_queries import RunFilter, totals
from crux_local.store.steps import causes_of_calls, server_names
from crux_local.views.call_detail import CallTarget
from crux_local.views.call_form import call_form
from crux_local.views.call_list import TOP, CallSummary, list_calls, summarize_calls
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
from crux_local.web.links import TOOLS, name_in, with_query
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.rendering import render, render_standalone
from crux_local.web.setup import count_stored, describe_setup
from crux_local.web.site import Site

WATERFALL_ROWS = 250
TOOL_ROWS = 100
# A page that is open sends the version that it shows, and gets 204 while that is still the latest.
VERSION = "crux-version"
_UNCACHED = {"cache-control": "no-store"}


@dataclass
class Page:
    template: str
    view: Any
    # What only the template needs.
    extras: dict[str, Any] = field(default_factory=dict)
    status_code: int = 200


Query = Callable[[Reader, Request], Page | Response]


def is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/api/"))


def _number(request: Request, name: str, default: int) -> int:
    given = request.query_params.get(name) or str(default)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", given):
        raise CruxError(f"{name} must be a whole number above 0")
    return int(given)


def _texts(request: Request, *names: str) -> list[str]:
    return [request.query_params.get(name, "").strip() for name in names]


def _place(request: Request) -> tuple[str, int]:
    """The cursor and the limit of a list."""
    return request.query_params.get("cursor", ""), _number(request, "limit", PAGE)


def _call_filter(request: Request) -> CallFilter:
    return CallFilter(*_texts(request, *CallFilter.__struct_fields__))


def _call_summary(reader: Reader, request: Request) -> CallSummary:
    top = _number(request, "top", LARGEST_PAGE if is_api(request) else TOP)
    return summarize_calls(reader, _call_filter(request), request.query_params.get("sort", ""), top)


class PageRoutes:
    def __init__(self, site: Site, rediscovery: Rediscovery) -> None:
        self._site = site
        self._rediscovery = rediscovery
        queries: dict[tuple[str, ...], Query] = {
            ("/", "/runs", "/runs/", "/api/runs"): self._runs,
            ("/runs/{id:path}", "/api/runs/{id:path}"): self._run,
            ("/calls", "/calls/", "/api/calls"): self._calls,
            ("/api/calls/summary",): lambda reader, request: Page("", _call_summary(reader, request)),
            ("/catalog", "/catalog/", "/api/catalog"): self._catalog,
            ("/catalog/{place:path}", "/api/catalog/{place:path}"): self._server_or_tool,
            ("/drift", "/api/drift"): self._drift,
            ("/setup", "/api/setup"): self._setup,
            ("/api/status",): lambda reader, _: Page("", count_stored(reader)),
        }
        self.routes = [Route(path, partial(self._answer, each)) for paths, each in queries.items() for path in paths]

    def respond(self, request: Request, page: Page, version: str = "") -> Response:
        if is_api(request):
            return Response(msgspec.json.encode(page.view), page.status_code, _UNCACHED, "application/json")
        query = dict(request.query_params)
        twin = "/api" + (quote(request.scope["path"].rstrip("/")) or "/runs")
        html = render(
            page.template,
            commands=self._site.commands,
            view=page.view,
            query=query,
            version=version,
            unreviewed=self._site.unreviewed,
            refused=self._site.notices.count_recent(),
            capturing=sorted(self._site.pipeline.privacy.capture),
            demo=self._site.settings.demo,
            project=self._site.project,
            twin=with_query(twin, **query),
            **page.extras,
        )
        return HTMLResponse(html, page.status_code, _UNCACHED)

    def explain(self, request: Request, error: CruxError, version: str = "") -> Response:
        code = 404 if isinstance(error, NotFound) else 503 if isinstance(error, StoreUnavailable) else 400
        return self.respond(request, Page("error.html", {"error": str(error)}, {"code": code}, code), version)

    async def _answer(self, query: Query, request: Request) -> Response:
        def work(reader: Reader) -> Response:
            page = query(reader, request)
            return self.respond(request, page, version=version) if isinstance(page, Page) else page

        version = ""
        try:
            await self._site.notice_edits()
            if request.scope["path"] != "/api/status":
                self._site.last_viewed = time.monotonic()
            if not is_api(request):
                version = self._site.version()
                if request.headers.get(VERSION) == version:
                    return Response(status_code=204, headers=_UNCACHED)
            return await self._site.read(work)
        except CruxError as error:
            return self.explain(request, error, version)

    def _runs(self, reader: Reader, request: Request) -> Page:
        wanted = RunFilter(*_texts(request, *RunFilter.__struct_fields__))
        runs = partial(list_runs, reader, wanted, *_place(request))
        if is_api(request):
            return Page("", runs())
        if not totals(reader.db)[0]:
            return self._setup(reader, request, is_empty_state=True)
        choices = {"servers": server_names(reader.db)}
        try:
            return Page("runs.html", runs(), choices | {"problem": None})
        except BadFilter as problem:
            return Page("runs.html", None, choices | {"problem": str(problem)}, 400)

    def _calls(self, reader: Reader, request: Request) -> Page:
        calls = partial(list_calls, reader, _call_filter(request), *_place(request))
        if is_api(request):
            return Page("", calls())
        causes = {cause: cause_word(cause) for cause in causes_of_calls(reader.db)}
        extras = {"servers": server_names(reader.db), "causes": causes, "problem": None, "summary": None}
        try:
            view = calls()
            summary = None if view.previous else _call_summary(reader, request)
            return Page("calls.html", view, extras | {"summary": summary})
        except BadFilter as problem:
            return Page("calls.html", None, extras | {"problem": str(problem)}, 400)

    def _run(self, reader: Reader, request: Request) -> Page | Response:
        id, (span, export) = name_in(request.path_params["id"]), _texts(request, "span", "export")
        if export == "html":
            shared = shared_run(reader, id)
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", shared.run.id)[:80]
            saved = {"content-disposition": f'attachment; filename="crux-{name}.html"'}
            return HTMLResponse(render_standalone(shared), headers=_UNCACHED | saved)
        if export not in ("", "markdown"):
            raise CruxError("export must be html or markdown")
        if export:
            run = run_detail(reader, id, span, MARKDOWN_SPANS, as_excerpt=True, with_captured=False)
            return PlainTextResponse(run_markdown(run), headers=_UNCACHED)
        window = None if is_api(request) else WATERFALL_ROWS
        return Page("run.html", run_detail(reader, id, span, window, capturing=self._site.pipeline.privacy.capture))

    def _catalog(self, reader: Reader, request: Request) -> Page:
        return Page("catalog.html", catalog(reader), {"has_launch_token": has_launch_token(request)})

    def _server_or_tool(self, reader: Reader, request: Request) -> Page:
        place = request.path_params["place"]
        # Either name may itself hold "/tools/", and routing has already unquoted it.
        ends = [len(place), *(match.start() for match in re.finditer(TOOLS, place))]
        known = {reader.public_id(each) for each in reader.servers()}
        end = next((end for end in ends if name_in(place[:end]) in known), ends[:2][-1])
        id = name_in(place[:end])
        if end < len(place):
            name, choices = name_in(place[end + len(TOOLS) :]), _texts(request, "version", "old", "new")
            tool = tool_detail(reader, id, name, *choices)
            can_call = id in reader.authorship.configured and not is_api(request)
            form = call_form(reader, CallTarget(id, tool.remote_name)) if can_call else None
            return Page("tool.html", tool, {"form": form, "has_token": has_launch_token(request)})
        page = _number(request, "page", 1)
        is_whole = is_api(request) and "page" not in request.query_params
        rows = slice(None) if is_whole else slice((page - 1) * TOOL_ROWS, page * TOOL_ROWS)
        server = server_detail(reader, id, _texts(request, "q")[0], rows)
        configured = self._site.project.servers.get(id)
        extras = {
            "page": page,
            "has_more": server.matching > page * TOOL_ROWS,
            "can_rediscover": configured is not None,
            "sign_in": sign_in_state(configured, server.diagnosis) if configured else None,
            "has_launch_token": has_launch_token(request),
            "is_left_alone": configured is not None and self._rediscovery.is_left_alone(configured),
        }
        return Page("server.html", server, extras)

    def _drift(self, reader: Reader, request: Request) -> Page:
        server, reviewed, change, since, until = _texts(request, "server", "reviewed", "change", "since", "until")
        shows_reviewed = reviewed not in ("", "0", "false")
        feed = drift_feed(
            reader,
            server=server,
            reviewed=shows_reviewed,
            page=_number(request, "page", 1),
            change=change,
            since=since,
            until=until,
            in_place=re.findall(r"[0-9]{1,19}", request.query_params.get("done", "")),
            stop_at_last_page=not is_api(request),
        )
        is_watching = self._site.settings.watch is not None
        return Page("drift.html", feed, {"shows_reviewed": shows_reviewed, "is_watching": is_watching})

    def _setup(self, reader: Reader, request: Request, is_empty_state: bool = False) -> Page:
        return Page("setup.html", describe_setup(reader, self._site, request.url), {"is_empty_state": is_empty_state})
