"""Puts the routes together, behind the guard."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from crux_local.errors import CruxError, NotFound
from crux_local.guards.http import Guard, RefusedRequest, TokenNeeded, plain_refusal
from crux_local.web.actions import ActionRoutes
from crux_local.web.assets import STATIC
from crux_local.web.background import background_tasks
from crux_local.web.pages import PageRoutes
from crux_local.web.receiver import Receiver, wrong_path
from crux_local.web.rediscovery import Rediscovery
from crux_local.web.sign_in import SignInRoutes
from crux_local.web.site import Site
from crux_local.web.tool_calls import CallRoutes


def make_app(site: Site) -> ASGIApp:
    rediscovery = Rediscovery(site)
    receiver, pages = Receiver(site.pipeline, site.notices), PageRoutes(site, rediscovery)
    sign_ins = SignInRoutes(site, pages)
    calling = CallRoutes(site, pages)
    ingest = {route.path for route in receiver.routes}

    async def unrouted(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if request.method == "POST":
            return receiver.refuse(request, wrong_path(request.scope["path"], f"http://{request.url.netloc}"))
        if error.status_code == 405:
            return Response(f"This path does not take {request.method}.\n", 405, error.headers, "text/plain")
        return pages.explain(request, NotFound("there is no such page"))

    async def explain(request: Request, error: Exception) -> Response:
        assert isinstance(error, CruxError)
        response = pages.explain(request, error)
        if isinstance(error, TokenNeeded):
            response.status_code = 401
        return response

    def refuse(request: Request, refused: RefusedRequest) -> Response:
        is_sending = request.method != "GET" and (request.scope["path"] in ingest or "/v1/" in request.scope["path"])
        return (receiver.refuse if is_sending else plain_refusal)(request, refused)

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        async with background_tasks(site, rediscovery), aclosing(sign_ins), aclosing(calling):
            yield

    app = Starlette(
        routes=[
            *receiver.routes,
            *pages.routes,
            *ActionRoutes(site, pages, rediscovery).routes,
            *sign_ins.routes,
            *calling.routes,
            Mount("/static", StaticFiles(directory=STATIC)),
        ],
        exception_handlers={HTTPException: unrouted, CruxError: explain},
        lifespan=lifespan,
    )
    # An exporter does not follow a redirect. It gets the fix instead.
    app.router.redirect_slashes = False
    return Guard(app, site.settings.access, ingest, refuse, links=True)
