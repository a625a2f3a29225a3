"""What a person can do from a page. Nothing here takes a command, a URL or an environment."""

import asyncio
import re
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from crux_local.errors import CruxError
from crux_local.guards.http import require_launch_token
from crux_local.store import changes, retention
from crux_local.views.catalog import check_can_forget
from crux_local.web.links import with_query
from crux_local.web.pages import Page, PageRoutes, is_api
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.site import Site

if TYPE_CHECKING:
    from crux_local.project.discovery import DiscoveryResult

_SHOWN = ("id", "status", "run_id", "duration_ms", "diagnosis", "warnings", "detail", "stderr", "stdout_sample")


def _as_data(result: "DiscoveryResult") -> dict[str, Any]:
    return {name: getattr(result, name) for name in _SHOWN} | {"tool_count": len(result.listing.tools)}


def _done(request: Request, next_page: str) -> Response:
    return Response(status_code=204) if is_api(request) else RedirectResponse(next_page, 303)


class ActionRoutes:
    def __init__(self, site: Site, pages: PageRoutes, rediscovery: Rediscovery) -> None:
        self._site, self._pages, self._rediscovery = site, pages, rediscovery
        handlers = {
            "/rediscover": self._rediscover,
            "/discover-all": self._discover_all,
            "/use-config": self._use_config,
            "/forget": self._forget,
            "/drift/accept": self._review,
            "/drift/reopen": self._review,
        }
        self.routes = [
            Route(prefix + path, each, methods=["POST"]) for path, each in handlers.items() for prefix in ("", "/api")
        ]

    async def _rediscover(self, request: Request) -> Response:
        (result,) = await self._rediscovery.on_request([request.query_params.get("server", "")])
        return self._pages.respond(request, Page("rediscovered.html", _as_data(result), {"finished_at": time.time()}))

    async def _discover_all(self, request: Request) -> Response:
        results = await self._rediscovery.on_request(None)
        if is_api(request):
            return self._pages.respond(request, Page("", {"servers": [_as_data(each) for each in results]}))
        return _done(request, "/catalog")

    async def _use_config(self, request: Request) -> Response:
        # This starts nothing, but it decides which commands the other buttons can start.
        require_launch_token(request)
        await asyncio.to_thread(self._site.project.use_config, Path(request.query_params.get("path", "")))
        return _done(request, "/catalog")

    async def _forget(self, request: Request) -> Response:
        await self._site.notice_edits()
        server = await self._site.read(partial(check_can_forget, public_id=request.query_params.get("server", "")))
        await self._site.write(partial(retention.forget_server, server=server))
        await self._site.count_unreviewed()
        return _done(request, "/catalog")

    async def _review(self, request: Request) -> Response:
        query = dict(request.query_params)
        change, at = query.pop("id", ""), query.pop("at", "")
        if not re.fullmatch(r"[0-9a-f]{16}", change) or not re.fullmatch(r"[0-9]{1,19}", at) or int(at) >= 2**63:
            raise CruxError("give the id and at of a change, as id and at_ns in /api/drift")
        is_accepted = request.scope["path"].endswith("/accept")
        await self._site.write(partial(changes.mark_reviewed, change=change, at=int(at), is_accepted=is_accepted))
        await self._site.count_unreviewed()
        return _done(request, with_query("/drift", **query))
