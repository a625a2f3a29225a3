"""The buttons of the Catalog and of Drift. No request here supplies a command, a URL or an environment."""

import asyncio
import re
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from crux_local.errors import CruxError
from crux_local.guards.http import require_launch_token
from crux_local.store import changes, retention
from crux_local.views.catalog import check_can_forget
from crux_local.web.links import with_query
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.rendering import Page, done_response, is_api, json_response, page_response
from crux_local.web.site import Site

if TYPE_CHECKING:
    from crux_local.project.discovery import DiscoveryResult


class ActionRoutes:
    def __init__(self, site: Site, rediscovery: Rediscovery) -> None:
        self._site = site
        self._rediscovery = rediscovery
        handlers = {
            "/rediscover": self._rediscover,
            "/discover-all": self._discover_all,
            "/use-config": self._use_config,
            "/forget": self._forget,
            "/drift/accept": self._review,
            "/drift/reopen": self._review,
        }
        self.routes = [
            Route(prefix + path, handler, methods=["POST"])
            for path, handler in handlers.items()
            for prefix in ("", "/api")
        ]

    async def _rediscover(self, request: Request) -> Response:
        [result] = await self._rediscovery.on_request([request.query_params.get("server", "")])
        page = Page("rediscovered.html", _describe_result(result), {"finished_at": time.time()})
        return page_response(self._site, request, page)

    async def _discover_all(self, request: Request) -> Response:
        results = await self._rediscovery.on_request(None)
        if is_api(request):
            return json_response({"servers": [_describe_result(result) for result in results]})
        return done_response(request, "/catalog")

    async def _use_config(self, request: Request) -> Response:
        # This starts nothing, but it decides which commands the other buttons can start.
        require_launch_token(request)
        await asyncio.to_thread(self._site.project.use_config, Path(request.query_params.get("path", "")))
        return done_response(request, "/catalog")

    async def _forget(self, request: Request) -> Response:
        await self._site.notice_edits()
        server = await self._site.read(partial(check_can_forget, public_id=request.query_params.get("server", "")))
        await self._site.write(partial(retention.forget_server, server=server))
        await self._site.count_unreviewed()
        return done_response(request, "/catalog")

    async def _review(self, request: Request) -> Response:
        """Accepts or reopens a change. The rest of the query is that of the Drift page to go back to."""
        query = dict(request.query_params)
        change = query.pop("id", "")
        at = query.pop("at", "")
        is_valid_time = re.fullmatch(r"[0-9]{1,19}", at) and int(at) < 2**63
        if not re.fullmatch(r"[0-9a-f]{16}", change) or not is_valid_time:
            raise CruxError("give the id and at of a change, as id and at_ns in /api/drift")
        is_accepted = request.scope["path"].endswith("/accept")
        await self._site.write(partial(changes.mark_reviewed, change=change, at=int(at), is_accepted=is_accepted))
        await self._site.count_unreviewed()
        return done_response(request, with_query("/drift", query))


def _describe_result(result: "DiscoveryResult") -> dict[str, Any]:
    return {
        "id": result.id,
        "status": result.status,
        "run_id": result.run_id,
        "duration_ms": result.duration_ms,
        "diagnosis": result.diagnosis,
        "warnings": result.warnings,
        "detail": result.detail,
        "stderr": result.stderr,
        "stdout_sample": result.stdout_sample,
        "tool_count": len(result.listing.tools),
    }
