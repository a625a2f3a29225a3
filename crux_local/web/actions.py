"""The two things that a person can do from a page. Neither takes a command, a URL or an environment."""

import re
from asyncio import wrap_future
from functools import partial

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from crux_local.errors import CruxError
from crux_local.store.evidence import mark_reviewed, mark_unreviewed
from crux_local.views.drift import unreviewed
from crux_local.web.links import with_query
from crux_local.web.pages import Page, Pages, is_api
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.site import Site

_SHOWN = ("id", "status", "run_id", "duration_ms", "diagnosis", "warnings", "detail", "stderr", "stdout_sample")


class Actions:
    def __init__(self, site: Site, pages: Pages, rediscovery: Rediscovery) -> None:
        self._site, self._pages, self._rediscovery = site, pages, rediscovery
        handlers = {"/rediscover": self._rediscover, "/drift/accept": self._review, "/drift/reopen": self._review}
        self.routes = [
            Route(prefix + path, each, methods=["POST"]) for path, each in handlers.items() for prefix in ("", "/api")
        ]

    async def _rediscover(self, request: Request) -> Response:
        (result,) = await self._rediscovery.on_request([request.query_params.get("server", "")])
        view = {name: getattr(result, name) for name in _SHOWN} | {"tool_count": len(result.listing.tools)}
        return self._pages.respond(request, Page("rediscovered.html", view))

    async def _review(self, request: Request) -> Response:
        query = dict(request.query_params)
        change, at = query.pop("id", ""), query.pop("at", "")
        if not re.fullmatch(r"[0-9a-f]{16}", change) or not re.fullmatch(r"[0-9]{1,19}", at) or int(at) >= 2**63:
            raise CruxError("give the id and at of a change, as id and at_ns in /api/drift")
        mark = mark_reviewed if request.scope["path"].endswith("/accept") else mark_unreviewed
        await wrap_future(self._site.pipeline.writer.submit(partial(mark, change=change, at=int(at))))
        self._site.unreviewed = await self._site.read(lambda reader: unreviewed(reader, reader.revisions))
        return Response(status_code=204) if is_api(request) else RedirectResponse(with_query("/drift", **query), 303)
